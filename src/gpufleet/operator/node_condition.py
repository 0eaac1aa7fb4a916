"""Keeps the condition `GPUsHealthy` on each GPU node, for tools that read only Nodes.

The operator writes it, because a node cannot say that it has stopped answering.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from gpufleet.api.health import Health
from gpufleet.api.meta import Condition, condition_of, stamp_conditions
from gpufleet.api.names import GPUS_HEALTHY, NODE_PODS_SELECTOR
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.model import NodeModel
from gpufleet.kube.client import path_of
from gpufleet.kube.controller import Controller
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod, PodSpec, PodStatus
from gpufleet.operator.actions.runner import follow

WORKERS = 4
# An upgrade restarts gpufleet's pod on every node, and that should not cost each node two writes.
UNKNOWN_AFTER_SECONDS = 30
MOST_NAMED = 4
# The cached pods share these, to save memory.
_NONE: dict[str, str] = {}
_SPEC, _READY, _NOT_READY = PodSpec(), PodStatus(conditions=(Condition("Ready", "True"),)), PodStatus()


def wanted_condition(model: NodeModel) -> Condition | None:
    """Returns what the node's condition should say, or None if it should have none."""
    present = model.node is not None and condition_of(model.node.status.conditions, GPUS_HEALTHY) is not None
    if not model.gpus:
        lost = present and not model.gpu_node
        return Condition(GPUS_HEALTHY, "Unknown", "NotReporting", "the node has no GPUNode") if lost else None
    healths = [gpu.health for gpu in model.gpus]
    # A fault is open until something shows that it is over, even if the node has gone silent since.
    if faulty := sum(health.faulty for health in healths):
        reason = "GPUUnhealthy" if Health.UNHEALTHY in healths else "GPUDegraded"
        reported = model.gpu_node.status.incidents if model.gpu_node else ()
        faults = (f"{found.title} on {found.where}" for found in reported if found.action.fences)
        return Condition(GPUS_HEALTHY, "False", reason, f"{faulty} of {len(healths)} GPUs have faults: {_few(faults)}")
    if model.silence:
        # A node that is still starting gets its first condition when it has something to say.
        return Condition(GPUS_HEALTHY, "Unknown", "NotReporting", model.silence) if present else None
    if unknown := healths.count(Health.UNKNOWN):
        return Condition(GPUS_HEALTHY, "Unknown", "GPUNotAnswering", f"{unknown} of {len(healths)} GPUs do not answer")
    return Condition(GPUS_HEALTHY, "True", "AllHealthy", f"{len(healths)} of {len(healths)} GPUs are healthy")


def _few(faults: Iterable[str]) -> str:
    names = sorted(set(faults))
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else "")


def _keep_node_and_readiness(pod: Pod) -> None:
    pod.metadata.labels, pod.metadata.annotations, pod.metadata.owner_references = _NONE, _NONE, ()
    pod.spec, pod.status = replace(_SPEC, node_name=pod.spec.node_name), _READY if pod.ready else _NOT_READY


class NodeConditions:
    """Create it before the caches have started to fill."""

    def __init__(self, process: Process, fleet: Fleet, namespace: str) -> None:
        self._process, self._fleet = process, fleet
        self._controller = Controller("node-condition", self._reconcile, workers=WORKERS, clock=process.clock)
        self._agents = process.watch(Pod, namespace, labels=NODE_PODS_SELECTOR, shrink=_keep_node_and_readiness)
        self._agents_on = self._agents.index(lambda pod: [pod.spec.node_name])
        self._unknown_since: dict[str, float] = {}

    async def run(self) -> None:
        await self._process.synced()
        wake = self._controller.queue.add
        follow(self._fleet.nodes, lambda node: [node.name], wake)
        follow(self._fleet.gpu_nodes, lambda gpu_node: [gpu_node.name], wake)
        follow(self._agents, lambda pod: [pod.spec.node_name], wake)
        await self._controller.run()

    async def _reconcile(self, name: str) -> float | None:
        clock, node, gpu_node = self._process.clock, self._fleet.nodes.get(name), self._fleet.gpu_nodes.get(name)
        unknown_since = self._unknown_since.pop(name, clock.monotonic())
        if node is None or node.unreadable:
            return None
        stored = condition_of(node.status.conditions, GPUS_HEALTHY)
        wanted = wanted_condition(NodeModel(name, node, gpu_node, agents=self._agents_on[name]))
        if wanted == (stored and replace(stored, last_transition_time=None)):
            return None
        if wanted and wanted.status == "Unknown" and node.ready:
            self._unknown_since[name] = unknown_since
            if (wait := unknown_since + UNKNOWN_AFTER_SECONDS - clock.monotonic()) > 0:
                return wait
        change: object = {"type": GPUS_HEALTHY, "$patch": "delete"}
        if wanted:
            [change] = stamp_conditions([wanted], node.status.conditions, clock.now())
        # A strategic merge changes this one condition, whatever the kubelet has written meanwhile.
        client, path = self._process.client, path_of(Node.KIND, "", name, "status")
        patch, content_type = {"status": {"conditions": [change]}}, "application/strategic-merge-patch+json"
        written = await client.request("PATCH", path, {"fieldManager": client.manager}, patch, content_type)
        await self._fleet.nodes.catch_up(client.decode(written, Node))
        return None
