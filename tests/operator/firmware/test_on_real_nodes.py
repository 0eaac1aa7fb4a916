"""Whole rollouts, from the chart, with real kubelets. Only the hardware and the vendor's images are stand-ins."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import pytest

from gpufleet.api.firmware import LOG_ANNOTATION, UPDATE_LABEL, GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.names import DRIVER
from gpufleet.api.nodehold import NodeHold
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet_lab.hardware import firmware, recovery
from gpufleet_lab.lab import LabOptions
from gpufleet_lab.release import NAMESPACE
from tests.oci.registries import sha256
from tests.operator.firmware.builders import GFX, manifest
from tests.support import eventually, kubectl, running_lab, unique

pytestmark = pytest.mark.slow

PATIENCE = 150
NODES, CARDS = ("n1", "n2"), ("0000:18:00.0", "0000:1b:00.0")
FILES = {"gfx.bin": "2.0", "amc.bin": "6.8", "bad.bin": "ruinous"}
GFX_ONCE = [f"flash {pci} GFX" for pci in CARDS]


@pytest.fixture(scope="module")
def lab():
    values = {"policy": {"maxUnavailable": 2}}
    with running_lab(LabOptions(gpus=("b580", "b580"), values=values, simulated=False)) as lab:
        lab.push_image("xpu-smi", recovery.XPU_SMI_IMAGE)
        lab.push_image("firmware", firmware.content_image(FILES))
        slow_copy = {"/usr/bin/cp": "#!/bin/sh\ntrap 'exit 1' TERM\nsleep 600 & wait\n"}
        lab.push_image("slow-firmware", firmware.content_image(FILES) | slow_copy)
        yield lab


class Rig:
    def __init__(self, lab, client):
        self.lab, self.client = lab, client
        self._earlier = {node: len(lab.machine(node).actions()) for node in NODES}
        self.pause = recovery.flash_pause(lab.machine("n1"))

    def actions(self, node, word="flash"):
        return [each for each in self.lab.machine(node).actions()[self._earlier[node] :] if each.split()[0] == word]

    def kubectl(self, *arguments):
        return kubectl(self.lab.kubeconfig, *arguments).stdout

    async def create(self, content="firmware", only=None, **options):
        if only:
            options["selector"] = {"deviceIds": ["0xe20b"], "nodeLabels": {"kubernetes.io/hostname": only}}
        library = f"{self.lab.registry_for_pods}/library"
        defaults = {"registry": {"plainHttp": True}, "timeouts": {"settleSeconds": 0}}
        images = {"content": f"{library}/{content}", "updater": f"{library}/xpu-smi"}
        self.update = await self.client.create(GPUFirmwareUpdate, manifest(unique("u"), **images | defaults | options))

    async def until(self, phase, *steps):
        async def reached():
            status = (await self.client.get(GPUFirmwareUpdate, self.update.name)).status
            assert (status.phase, tuple(each.step for each in status.working)) == (phase, steps), status
            return status

        return await eventually(reached, PATIENCE)

    async def made(self, cls):
        return await self.client.list(cls, "" if cls is NodeHold else NAMESPACE, labels=UPDATE_LABEL)

    async def released(self):
        async def nothing_is_left():
            for cls in (NodeHold, Job, Pod):
                assert await self.made(cls) == []
            return not any(each.spec.taints for each in await self.client.list(Node))

        await eventually(nothing_is_left, PATIENCE)

    async def abort(self):
        path = path_of(GPUFirmwareUpdate.KIND, name=self.update.name)
        await self.client.request("DELETE", path, body={"propagationPolicy": "Foreground"})

    async def gone(self):
        async def is_gone():
            return not await self.client.get(GPUFirmwareUpdate, self.update.name)

        await eventually(is_gone, PATIENCE)

    async def aborted(self):
        await self.abort()
        await self.gone()
        await self.released()

    async def run_pod(self, node, **labels):
        metadata = {"name": unique("user"), "namespace": "default", "labels": labels}
        claim = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}
        await self.client.create(ResourceClaim, {"metadata": metadata, "spec": claim})
        container = {"name": "main", "image": "busybox", "command": ["sleep", "3600"]}
        spec = {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "terminationGracePeriodSeconds": 1,
            "resourceClaims": [{"name": "gpu", "resourceClaimName": metadata["name"]}],
            "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
        }
        pod = await self.client.create(Pod, {"metadata": metadata, "spec": spec})
        return await eventually(lambda: self.running(pod), PATIENCE)

    async def running(self, pod):
        pod = await self.client.get(Pod, pod.name, "default")
        return pod if pod and pod.ready and not pod.deleting else None

    async def kill_operator(self):
        (pod,) = await self.client.list(Pod, NAMESPACE, labels="app.kubernetes.io/component=operator")
        container = pod.status.container_statuses[0].container_id.rpartition("/")[2]
        assert len(container) == 64
        killed = []
        for groups in Path("/proc").glob("[0-9]*/cgroup"):
            with contextlib.suppress(OSError):
                if container in groups.read_text():
                    os.kill(int(groups.parent.name), signal.SIGKILL)
                    killed.append(groups)
        assert killed


@pytest.fixture
async def rig(lab):
    async with Client("tests", lab.kubeconfig) as client:
        rig = Rig(lab, client)
        yield rig
        rig.pause.unlink(missing_ok=True)


async def test_a_canary_takes_work_before_the_rest_and_the_operator_is_killed_during_a_flash(rig):
    secret = (f"--from-literal=username={firmware.AMC_USERNAME}", f"--from-literal=password={firmware.AMC_PASSWORD}")
    rig.kubectl("create", "secret", "generic", "amc", "-n", NAMESPACE, *secret)
    user = await rig.run_pod("n2")
    files = [GFX | {"version": "2.0", "checksum": sha256(b"2.0")}, {"name": "amc.bin", "type": "AMC", "version": "6.8"}]
    rig.pause.touch()
    await rig.create(files=files, amcCredentialsSecret="amc", holdAfterCanary=True)
    await eventually(lambda: rig.actions("n1"), PATIENCE)
    await rig.kill_operator()
    rig.pause.unlink()
    await rig.until("Paused")
    on_the_canary = await rig.run_pod("n1")
    assert rig.actions("n2") == [] and await rig.running(user)

    await rig.client.patch(rig.update, {"spec": {"holdAfterCanary": False}})
    await rig.until("Succeeded")
    await rig.released()
    assert [rig.actions(node) for node in NODES] == [[*GFX_ONCE, "flash amc AMC"]] * 2
    assert await rig.running(on_the_canary) and not await rig.running(user)
    await rig.client.delete(on_the_canary)


@pytest.mark.thorough
async def test_a_failed_canary_stays_held_with_its_log_which_shows_no_credentials(rig):
    secret = (f"--from-literal=username={firmware.AMC_USERNAME}", "--from-literal=password=outdated")
    rig.kubectl("create", "secret", "generic", "old-amc", "-n", NAMESPACE, *secret)
    await rig.create(files=[{"name": "amc.bin", "type": "AMC"}], amcCredentialsSecret="old-amc")
    (failure,) = (await rig.until("Failed")).failures
    assert rig.actions("n2") == []
    assert failure.node == "n1" and "refuses *** with password ***" in failure.log
    shown = rig.kubectl("get", "gpufirmwareupdates,nodeholds,jobs,pods,events", "-A", "-oyaml")
    shown += rig.kubectl("logs", "-n", NAMESPACE, f"job/{failure.hold}")
    assert "outdated" not in shown and firmware.AMC_USERNAME not in shown

    await rig.abort()
    await rig.gone()
    (hold,) = await rig.made(NodeHold)
    assert hold.ready and hold.metadata.annotations[LOG_ANNOTATION] == failure.log
    assert [bool(each.spec.taints) for each in await rig.client.list(Node)] == [True, False]
    rig.lab.run(["gpufleet", "release", hold.name], check=True)
    await rig.released()


@pytest.mark.thorough
async def test_an_abort_before_the_flash_flashes_nothing(rig):
    await rig.create(registry={})
    await rig.until("Verifying")
    await rig.aborted()

    policy = await rig.client.get(FleetPolicy, "default")
    await rig.client.patch(policy, {"spec": {"maxUnavailable": 0}})
    await rig.create()
    await rig.until("Running", "Queue")
    await rig.aborted()
    await rig.client.patch(policy, {"spec": {"maxUnavailable": 2}})

    rig.kubectl("create", "pdb", "keep", "--selector=keep=me", "--min-available=1")
    user = await rig.run_pod("n1", keep="me")
    await rig.create()
    await rig.until("Running", "Drain")
    await rig.aborted()
    assert await rig.running(user)
    await rig.client.delete(user)

    rig.kubectl("create", "quota", "no-jobs", "-n", NAMESPACE, "--hard=count/jobs.batch=0")
    await rig.create()
    await eventually(lambda: "no-jobs" in rig.kubectl("get", "events", "--field-selector=reason=Refused"), PATIENCE)
    await rig.until("Running", "Prepare")
    await rig.aborted()
    rig.kubectl("delete", "quota", "no-jobs", "-n", NAMESPACE)

    async def copying():
        return [x for pod in await rig.made(Pod) for x in pod.status.init_container_statuses if x.state.running]

    await rig.create("slow-firmware")
    await eventually(copying, PATIENCE)
    await rig.until("Running", "Start")
    await rig.aborted()
    assert rig.actions("n1") == rig.actions("n2") == []


async def test_a_flash_outlasts_an_abort_an_eviction_and_the_deletion_of_its_hold_and_job(rig):
    rig.pause.touch()
    await rig.create()
    await eventually(lambda: rig.actions("n1"), PATIENCE)
    await rig.abort()
    (hold,), (pod,) = await rig.made(NodeHold), await rig.made(Pod)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    await rig.client.request("POST", path_of(pod.KIND, NAMESPACE, pod.name, "eviction"), body=eviction)
    await rig.client.request(
        "DELETE", path_of(Job.KIND, NAMESPACE, hold.name), body={"propagationPolicy": "Foreground"}
    )
    await rig.client.delete(hold)
    told_to_stop = ("get", "events", "-n", NAMESPACE, "--field-selector=reason=Killing")
    await eventually(lambda: pod.name in rig.kubectl(*told_to_stop), PATIENCE)
    assert (await rig.client.get(Node, "n1")).spec.taints
    rig.pause.unlink()
    await rig.gone()
    await rig.released()
    assert (rig.actions("n1"), len(rig.actions("n1", "flashed")), rig.actions("n2")) == (GFX_ONCE, 2, [])
    assert "NodeFailed" not in rig.kubectl("get", "events", f"--field-selector=involvedObject.name={rig.update.name}")


@pytest.mark.thorough
async def test_an_abort_in_the_check_or_the_pause_flashes_no_more(rig):
    other = Rig(rig.lab, rig.client)
    await rig.create(holdAfterCanary=True)
    await other.create(only="n2", timeouts={"settleSeconds": 3})

    async def abort_at(each, *state):
        await each.until(*state)
        await each.abort()
        await each.gone()

    await asyncio.gather(abort_at(rig, "Paused"), abort_at(other, "Running", "Check"))
    await rig.released()
    assert rig.actions("n1") == rig.actions("n2") == GFX_ONCE


async def test_a_flash_that_exits_0_fails_on_the_wrong_version_or_an_unwell_gpu(rig):
    async def fails(node, file, why):
        each = Rig(rig.lab, rig.client)
        await each.create(only=node, files=[file], canaries=0, timeouts={"settleSeconds": 1})
        (failure,) = (await each.until("Failed")).failures
        assert why in failure.message + failure.log
        await rig.client.delete(await rig.client.get(NodeHold, failure.hold))
        await each.abort()
        await each.gone()

    await asyncio.gather(
        fails("n1", GFX | {"version": "3.0"}, "not 3.0, but 2.0"), fails("n2", GFX | {"name": "bad.bin"}, "wedged")
    )
    await rig.released()
