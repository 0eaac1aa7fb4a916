"""Real controllers on a real API server, with its Job controller and garbage collector. The nodes are played."""

import asyncio
import contextlib
from collections import Counter
from datetime import UTC, datetime

import msgspec
import pytest

from gpufleet.api.firmware import UPDATE_LABEL, GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Metadata
from gpufleet.api.nodehold import NodeHold
from gpufleet.fleet.caches import Fleet
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.jobs import ACTION_LABEL
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.disruption import controller as holds
from gpufleet.operator.firmware import controller as firmware
from gpufleet_lab.control_plane import ControlPlane
from tests.clock import SkippingClock
from tests.oci.registries import running_registry
from tests.operator.firmware.builders import manifest
from tests.operator.repair.builders import gpu
from tests.operator.repair.world import MERGE, NAMESPACE, MortalClient
from tests.support import eventually, install_crds, unique

SETTINGS = OperatorSettings(NAMESPACE, "gpufleet:test")
CONTENT = {"fwupdate/update.sh": b"script", "fwupdate/gfx.bin": b"firmware"}


async def stop(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


class Cluster:
    def __init__(self, plane, client, registry, namespace=NAMESPACE):
        self.namespace = namespace
        self.plane, self.client, self.registry, self.name = plane, client, registry, unique("t")
        self.writes, self.lives, self._operator = [], 0, None
        self.clock = SkippingClock()
        # By node: the pods that have begun there, and how the node behaves.
        self.flashes, self.exit_codes = Counter(), {}
        self.no_drain, self.no_start, self.no_end, self.no_answer, self.unwell = set(), set(), set(), set(), set()

    async def patch_status(self, cls, name, status, namespace=""):
        path = path_of(cls.KIND, namespace, name, "status")
        await self.client.request("PATCH", path, None, {"status": status}, MERGE)

    async def policy(self, **spec):
        spec = {"mode": "Enforce", "maxUnavailable": "100%"} | spec
        await self.client.apply(FleetPolicy, FleetPolicy(metadata=Metadata(name="default")).manifest() | {"spec": spec})

    async def add_nodes(self, count, gpus=None, labels=None, **status):
        names = [f"{self.name}-n{number}" for number in range(count)]
        for name in names:
            metadata = {"name": name, "labels": {"test": self.name} | (labels or {})}
            ready = {"conditions": [{"type": "Ready", "status": "True"}]}
            node = await self.client.create(Node, {"metadata": metadata, "status": ready | status})
            await self.client.patch(node, {"spec": {"taints": []}})
            await self.client.create(GPUNode, GPUNode(metadata=Metadata(name=name)).manifest())
            listed = msgspec.to_builtins(gpus or [gpu(vendor="intel")])
            allocating = [{"type": "Allocating", "status": "True"}]
            described = {"gpus": listed, "bootId": "boot", "allocator": "gpufleet", "conditions": allocating}
            await self.patch_status(GPUNode, name, described)
        return names

    async def create(self, **options):
        defaults = {
            "content": f"{self.registry.address}/firmware:1",
            "updater": f"{self.registry.address}/xpu-smi:1",
            "registry": {"plainHttp": True},
            "selector": {"deviceIds": ["0xe20b"], "nodeLabels": {"test": self.name}},
        }
        self.update = await self.client.create(GPUFirmwareUpdate, manifest(unique("update"), **defaults | options))
        return self.update

    async def edit(self, **spec):
        await self.client.patch(self.update, {"spec": spec})

    async def until(self, phase, saying="", steps=None):
        async def reached():
            update = await self.client.get(GPUFirmwareUpdate, self.update.name)
            status = update.status
            assert status.observed_generation == update.metadata.generation
            assert status.phase == phase and saying in status.message, status
            assert steps is None or [each.step for each in status.working] == steps, status
            return status

        return await eventually(reached, 120)

    async def made(self, cls=NodeHold):
        namespace = "" if cls is NodeHold else self.namespace
        return await self.client.list(cls, namespace, labels=f"{UPDATE_LABEL}={self.update.metadata.uid}")

    async def released(self, deleted=False):
        async def nothing_is_left():
            for cls in (NodeHold, Job, Pod):
                assert await self.made(cls) == []
            assert not any(each.spec.taints for each in await self.client.list(Node, labels=f"test={self.name}"))
            update = await self.client.get(GPUFirmwareUpdate, self.update.name)
            return update is None if deleted else not update.metadata.finalizers

        await eventually(nothing_is_left)

    async def start_operator(self, dies=False):
        """With `dies`, the firmware controller is killed by each of its writes."""
        await self.stop_operator()

        async def live():
            async with MortalClient(self.plane.kubeconfig, self.writes, dies) as client, asyncio.TaskGroup() as tasks:
                process = Process(client, tasks, 90, self.clock)
                firmware.start(process, Fleet.watch(process), SETTINGS)

        async def run():
            while not asyncio.current_task().cancelling():
                self.lives += 1
                with contextlib.suppress(BaseExceptionGroup):
                    await asyncio.create_task(live())

        self._operator = asyncio.create_task(run())

    async def stop_operator(self):
        if task := self._operator:
            self._operator = None
            await stop(task)

    async def run_holds(self):
        async with Client("gpufleet-operator", self.plane.kubeconfig) as client, asyncio.TaskGroup() as tasks:
            process = Process(client, tasks, 90)
            holds.start(process, Fleet.watch(process), NAMESPACE)

    async def play(self, pause=0.1):
        while True:
            with contextlib.suppress(ApiError):
                all_holds = await self.client.list(NodeHold)
                for gpu_node in await self.client.list(GPUNode):
                    await self._play_node(gpu_node, [each for each in all_holds if each.spec.node == gpu_node.name])
                for pod in await self.client.list(Pod, self.namespace, labels=ACTION_LABEL):
                    await self._play_kubelet(pod, pod.spec.node_name)
            await asyncio.sleep(pause)

    async def _play_node(self, gpu_node, its_holds):
        name, reports, healed = gpu_node.name, [], {}
        for hold in (each for each in its_holds if each.admitted and name not in self.no_drain):
            reports.append({"uid": hold.metadata.uid, "name": hold.name, "handlesClosed": True})
            if hold.spec.check and name not in self.no_answer:
                reports[-1]["check"] = {"id": hold.spec.check.id, "passed": name not in self.unwell, "message": "so"}
                healed = {"incidents": []}
        if reports != list(msgspec.to_builtins(gpu_node.status.holds)):
            await self.patch_status(GPUNode, name, {"holds": reports} | healed)

    async def _play_kubelet(self, pod, node):
        def with_state(phase, **state):
            container = {"name": "flash", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
            return {"phase": phase, "containerStatuses": [container | {"state": state}]}

        time, status = f"{datetime.now(UTC):%FT%TZ}", None
        if pod.status.phase == "Pending" and pod.deleting:
            status = with_state("Failed", terminated={"exitCode": 137, "reason": "ContainerStatusUnknown"})
        elif pod.status.phase == "Pending" and node in self.no_start:
            status = None if pod.status.container_statuses else with_state("Pending", waiting={"reason": "NoImage"})
        elif pod.status.phase == "Pending":
            status = with_state("Running", running={"startedAt": time})
        elif pod.status.phase == "Running" and node not in self.no_end:
            code = self.exit_codes.get(node, 0)
            # A good flash leaves no message here, so no test passes by way of a log.
            ended = {"exitCode": code, "message": "Error: no fit" * bool(code), "startedAt": time, "finishedAt": time}
            status = with_state("Failed" if code else "Succeeded", terminated=ended)
        elif pod.finished and pod.deleting:
            await self.client.request(
                "DELETE", path_of(pod.KIND, self.namespace, pod.name), {"gracePeriodSeconds": "0"}
            )
        if status:
            await self.patch_status(Pod, pod.name, status, self.namespace)
            self.flashes[node] += status["phase"] == "Running" and UPDATE_LABEL in pod.metadata.labels

    async def clear(self):
        for cls in (GPUFirmwareUpdate, NodeHold, GPUNode, Node):
            await self.client.request("DELETE", path_of(cls.KIND))
            for each in await self.client.list(cls):
                await self.client.patch(each, {"metadata": {"finalizers": None}})


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("api"), inert=True) as plane:
        install_crds(plane.kubeconfig)
        yield plane


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        registry.push("xpu-smi:1", {"usr/bin/xpu-smi": b"tool"})
        registry.push("firmware:1", CONTENT)
        yield registry


@pytest.fixture
async def cluster(plane, registry, monkeypatch):
    monkeypatch.setattr(firmware, "GATHER_SECONDS", 0.01)
    async with Client("tests", plane.kubeconfig) as client:
        cluster = Cluster(plane, client, registry)
        await cluster.policy()
        tasks = [asyncio.create_task(each) for each in (cluster.run_holds(), cluster.play())]
        await cluster.start_operator()
        yield cluster
        await cluster.stop_operator()
        for task in tasks:
            await stop(task)
        await cluster.clear()
