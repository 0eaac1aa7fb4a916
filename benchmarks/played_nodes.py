"""Plays what surrounds the operator on a busy fleet: kubelets, gpufleet's nodes, Kubernetes' controllers and users."""

import asyncio
import itertools
import json
import random
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import fleet_objects as objects
from benchmarks.fleet import MERGE, MODEL, raw_list, set_status
from gpufleet.api.gpunode import WITHDRAWN, CheckResult, GPUNode, GPUNodeStatus, HoldReport, Incident
from gpufleet.api.health import Action, Health
from gpufleet.api.meta import Manifest, condition, stamp_conditions
from gpufleet.api.names import device_name
from gpufleet.api.nodehold import NodeHold, Scope
from gpufleet.api.sharing import SHARING_CONDITION, Sharing
from gpufleet.api.stack.labels import REVISION, STACK
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.controller import Controller
from gpufleet.kube.informer import IDLE_SECONDS, Feed, Informer
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import DaemonSet, Job
from gpufleet.operator.actions.jobs import ACTION_LABEL, target_node
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet_lab.release import NAMESPACE

# How long the things take that are not API requests.
GRACE_SECONDS, RESET_SECONDS, DRIVER_SECONDS = 10, 5, 30
WORKERS = 8


class Training(NamedTuple):
    """A user's pod, which has half of a node's GPUs."""

    pod: str
    claim: str


class PlayedNodes:
    """It reacts to holds, evictions, Jobs and labels while `run` runs. The caller starts everything else."""

    def __init__(self, client: Client, nodes: int) -> None:
        self.done: Counter[str] = Counter()
        self.holds = Informer(client, NodeHold)
        self._client = client
        self._names = [objects.node_name(number) for number in range(nodes)]
        self._holds_by_node = self.holds.index(lambda hold: [hold.spec.node])
        self._jobs = Informer(client, Job, NAMESPACE, labels=ACTION_LABEL)
        self._jobs_by_node = self._jobs.index(lambda job: [target_node(job)])
        self._controller = Controller("nodes", self._play, workers=WORKERS)
        self._random, self._serials = random.Random(0), itertools.count()
        # The nodes that have had a hold or a fault.
        self._touched: set[str] = set()
        self._gpu_nodes: dict[str, GPUNode] = {}
        self._faulty: dict[str, Incident] = {}
        self._trainings: dict[str, list[Training | None]] = {}
        self._finishing: set[tuple[str, int]] = set()
        self._replaced: dict[tuple[str, int], asyncio.Event] = {}
        self._allocations: list[Manifest] = []
        self._daemon_sets: list[Manifest] = []
        self._labels: dict[str, dict[str, str]] = {}
        # The nodes whose operands may differ from what their labels ask for.
        self._unsettled: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._ended_jobs: set[str] = set()

    async def run(self, started: asyncio.Event) -> None:
        client, wake = self._client, self._controller.queue.add
        claims = await raw_list(client, ResourceClaim.KIND, objects.USERS)
        claims = sorted((claim for claim in claims if MODEL in claim["metadata"]["name"]), key=_name)
        self._allocations = [claim["status"]["allocation"] for claim in claims]
        for name in self._names:
            self._trainings[name] = [
                Training(f"train-{half}-{name}", _name(claim).replace(MODEL, name)) for half, claim in enumerate(claims)
            ]
        daemon_sets = Informer(client, DaemonSet, NAMESPACE, labels=STACK)
        daemon_sets.subscribe(lambda old, new: self._daemon_sets.clear())
        self.holds.subscribe(lambda old, new: self._touch((new or old).spec.node))
        self._jobs.subscribe(lambda old, new: wake(target_node(new or old)))
        watches = [
            *(self.holds, self._jobs, daemon_sets),
            Feed(client, Node, self._node_changed, lambda: None, idle_seconds=IDLE_SECONDS),
            Feed(client, Pod, self._pod_changed, lambda: None, idle_seconds=IDLE_SECONDS),
        ]
        async with asyncio.TaskGroup() as tasks:
            for each in (*watches, self._controller):
                tasks.create_task(each.run())
            for watch in watches:
                await watch.synced.wait()
            started.set()

    def _touch(self, name: str) -> None:
        self._touched.add(name)
        self._controller.queue.add(name)

    def _node_changed(self, node: Node, _: bool) -> None:
        if node.name in self._touched and self._labels.get(node.name) != node.metadata.labels:
            self._labels[node.name] = node.metadata.labels
            self._unsettled.add(node.name)
            self._controller.queue.add(node.name)

    def _pod_changed(self, pod: Pod, gone: bool) -> None:
        if pod.deleting and not gone and (node := pod.spec.node_name) in self._touched:
            self._first_seen.setdefault(pod.name, time.monotonic())
            if STACK in pod.metadata.labels:
                self._unsettled.add(node)
            self._controller.queue.add(node)

    def _untouched(self) -> str:
        while (name := self._random.choice(self._names)) in self._touched:
            pass
        return name

    async def report_status(self, turn: int) -> None:
        """A kubelet's periodic report, in which nothing but the heartbeats has changed."""
        kinds = ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
        changes = {
            "status": {"conditions": [{"type": kind, "lastHeartbeatTime": SYSTEM_CLOCK.now()} for kind in kinds]}
        }
        path = path_of(Node.KIND, "", self._names[turn % len(self._names)], "status")
        query, content_type = {"fieldManager": "kubelet"}, "application/strategic-merge-patch+json"
        await self._client.request("PATCH", path, query, changes, content_type)
        self.done["Node status updates"] += 1

    async def replace_a_pod(self, _: int) -> None:
        """Returns when the new pod runs, so that no backlog builds up on a slow API server."""
        self._finishing.add(place := (self._untouched(), self._random.randrange(2)))
        self._controller.queue.add(place[0])
        await self._replaced.setdefault(place, asyncio.Event()).wait()

    async def share_gpus(self, name: str) -> None:
        """Makes the node report that it offers memory shares."""
        gpu_node = await self._client.get(GPUNode, name)
        status = gpu_node.status
        shared = stamp_conditions([condition(SHARING_CONDITION, True, "Shared")], (), SYSTEM_CLOCK.now())
        gpus = tuple(replace(gpu, sharing=Sharing.MEMORY) for gpu in status.gpus)
        await self._client.replace_status(gpu_node, replace(status, conditions=status.conditions + shared, gpus=gpus))

    async def fail_a_gpu(self, on_report: Callable[[str], None]) -> float:
        """Calls `on_report` with the node just before it reports the fault. Returns the seconds that the write took."""
        self._touched.add(name := self._untouched())
        gpu_node, now = await self._client.get(GPUNode, name), SYSTEM_CLOCK.now()
        gpu = self._random.choice(gpu_node.status.gpus)
        fault = Incident(
            gpu.pci, "xid", "119", Action.RESET, 1, now, now, "GSP timeout", True, gpu.uuid, owner="kernel"
        )
        self._faulty[name] = fault
        on_report(name)
        started = time.monotonic()
        await self._client.replace_status(gpu_node, self._status_of(gpu_node))
        self.done["faults"] += 1
        return time.monotonic() - started

    async def _play(self, name: str) -> float | None:
        waits = [*await self._end_trainings(name), *await self._run_jobs(name)]
        if name in self._unsettled:
            waits += await self._run_operands(name)
        if name in self._touched:
            gpu_node = self._gpu_nodes.pop(name, None) or await self._client.get(GPUNode, name)
            if (status := self._status_of(gpu_node)) != gpu_node.status:
                gpu_node = await self._client.replace_status(gpu_node, status)
            self._gpu_nodes[name] = gpu_node
        for half, training in enumerate(self._trainings[name]):
            if not (training or self._holds_by_node[name] or name in self._faulty):
                await self._start_training(name, half)
            if (name, half) not in self._finishing and (replaced := self._replaced.pop((name, half), None)):
                replaced.set()
        return min(waits, default=None)

    def _left(self, key: str, seconds: float) -> float:
        """Returns what is left of `seconds`, counted from when `key` was first seen."""
        return max(0, self._first_seen.setdefault(key, time.monotonic()) + seconds - time.monotonic())

    def _status_of(self, gpu_node: GPUNode) -> GPUNodeStatus:
        """As on a real node, a hold is first reported when the pods on its GPUs have ended."""
        name, status = gpu_node.name, gpu_node.status
        holds = [hold for hold in self._holds_by_node[name] if hold.admitted and hold.scope is not Scope.CLOSE]
        busy = {
            result["device"]
            for allocation, training in zip(self._allocations, self._trainings[name], strict=True)
            for result in (allocation["devices"]["results"] if training else ())
        }
        reports = []
        for hold in holds:
            if not any(hold.withdraws(gpu) and device_name(gpu.pci) in busy for gpu in status.gpus):
                check = hold.spec.check and CheckResult(hold.spec.check.id, True, "the GPU is healthy")
                reports.append(HoldReport(hold.metadata.uid, hold.name, handles_closed=True, check=check))
        history = status.history
        if any(report.check for report in reports) and (cured := self._faulty.pop(name, None)):
            history += (replace(cured, cleared_at=SYSTEM_CLOCK.now(), cleared_by="a check after Reset"),)
            self.done["repairs"] += 1
        incidents = (self._faulty[name],) if name in self._faulty else ()
        gpus = tuple(
            replace(gpu, health=Health.UNHEALTHY, reason="xid 119")
            if any(map(gpu.suffers, incidents))
            else replace(gpu, health=Health.HEALTHY, reason=WITHDRAWN if any(h.withdraws(gpu) for h in holds) else "")
            for gpu in status.gpus
        )
        changed = replace(status, gpus=gpus, incidents=incidents, history=history, holds=tuple(reports))
        return changed if (incidents, changed.holds) != (status.incidents, status.holds) else status

    async def _end_trainings(self, name: str) -> list[float]:
        waits = []
        for half, training in enumerate(self._trainings[name]):
            evicted = training and training.pod in self._first_seen
            if evicted and (left := self._left(training.pod, GRACE_SECONDS)):
                waits.append(left)
            elif training and (evicted or (name, half) in self._finishing):
                pod = {"metadata": {"name": training.pod, "namespace": objects.USERS}}
                await set_status(self._client, pod, {"phase": "Succeeded"})
                await self._delete(pod)
                claim = path_of(ResourceClaim.KIND, objects.USERS, training.claim)
                await self._client.request("PATCH", claim, None, {"metadata": {"finalizers": None}}, MERGE)
                await self._client.request("DELETE", claim)
                self._trainings[name][half] = None
                self._finishing.discard((name, half))
                self.done["pods ended"] += 1
        return waits

    async def _start_training(self, name: str, half: int) -> None:
        """The requests of a user, the scheduler and the kubelet. Each pod belongs to a PyTorchJob of its own."""
        training = Training(*[f"job-{next(self._serials)}"] * 2)
        claim = {"metadata": {"name": training.claim, "namespace": objects.USERS}}
        await self._client.create(ResourceClaim, claim | objects.claim_template()["spec"])
        manifest = objects.gpu_pod(training.pod)
        owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": training.pod, "controller": True}
        manifest["metadata"]["ownerReferences"] = [owner | {"uid": str(uuid.uuid4())}]
        manifest["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": training.claim}]
        pod = await self._client.create(Pod, manifest)
        status = {
            "allocation": json.loads(json.dumps(self._allocations[half]).replace(MODEL, name)),
            "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.metadata.uid}],
        }
        claim_status = path_of(ResourceClaim.KIND, objects.USERS, training.claim, "status")
        await self._client.request("PATCH", claim_status, None, {"status": status}, MERGE)
        binding = {"metadata": {"name": pod.name}, "target": {"name": name}}
        await self._client.request("POST", path_of(Pod.KIND, objects.USERS, pod.name, "binding"), body=binding)
        await set_status(self._client, manifest, objects.running(manifest, _number(name)))
        self._trainings[name][half] = training
        self.done["pods started"] += 1

    async def _run_jobs(self, name: str) -> list[float]:
        waits = []
        for job in self._jobs_by_node[name]:
            if left := self._left(job.name, RESET_SECONDS):
                waits.append(left)
            elif job.name not in self._ended_jobs:
                stored = json.loads(await self._client.request("GET", path_of(Job.KIND, NAMESPACE, job.name)))
                pod = await self._create_pod(stored, name)
                status = objects.running(pod, _number(name))
                for container in status["containerStatuses"]:
                    container |= {"state": {"terminated": {"exitCode": 0}}, "ready": False, "started": False}
                await set_status(self._client, pod, status | {"phase": "Succeeded"})
                self._ended_jobs.add(job.name)
        return waits

    async def _run_operands(self, name: str) -> list[float]:
        """Does the work of the DaemonSet controller and the kubelet. No operand starts before the driver."""
        self._unsettled.discard(name)
        if not self._daemon_sets:
            self._daemon_sets = await raw_list(self._client, DaemonSet.KIND, NAMESPACE, labelSelector=STACK)
        labels = self._labels[name].items()
        missing = {
            _name(each): each | {"apiVersion": "apps/v1", "kind": "DaemonSet"}
            for each in self._daemon_sets
            if each["spec"]["template"]["spec"]["nodeSelector"].items() <= labels
        }
        pods = []
        on_node = {"labelSelector": STACK, "fieldSelector": f"spec.nodeName={name}"}
        for pod in await raw_list(self._client, Pod.KIND, NAMESPACE, **on_node):
            owner = pod["metadata"]["ownerReferences"][0]["name"]
            if "deletionTimestamp" not in pod["metadata"] and missing.pop(owner, None):
                pods.append(pod)
            else:
                await self._delete(pod)
        pods += [await self._create_pod(daemon_set, name) for daemon_set in missing.values()]
        pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
        driver = next((pod for pod in pending if REVISION in pod["metadata"]["labels"]), None)
        if driver and (left := self._left(_name(driver), DRIVER_SECONDS)):
            self._unsettled.add(name)
            return [left]
        for pod in pending:
            await set_status(self._client, pod, objects.running(pod, _number(name)))
        self.done["drivers loaded"] += bool(driver)
        return []

    async def _create_pod(self, owner: Manifest, node: str) -> Manifest:
        template, named = owner["spec"]["template"], {key: owner["metadata"][key] for key in ("name", "uid")}
        reference = named | {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
        metadata = template["metadata"] | {"generateName": f"{_name(owner)}-", "ownerReferences": [reference]}
        pod = {"metadata": metadata, "spec": template["spec"] | {"nodeName": node}}
        return json.loads(await self._client.request("POST", path_of(Pod.KIND, NAMESPACE), body=pod))

    async def _delete(self, pod: Manifest) -> None:
        path = path_of(Pod.KIND, pod["metadata"]["namespace"], _name(pod))
        await self._client.request("DELETE", path, body={"gracePeriodSeconds": 0})


def _name(item: Manifest) -> str:
    return item["metadata"]["name"]


def _number(node: str) -> int:
    return int(node.rpartition("-")[2])
