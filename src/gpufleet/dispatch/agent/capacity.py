"""What is left of one GPU type after the agent's own instances."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpufleet.api.workload import InstanceState, WorkloadRequest, WorkloadRequestSpec
from gpufleet.dispatch.agent.instance_types import instances_in


@dataclass(frozen=True)
class Room:
    free: dict[str, int] | None  # by node, before instances that are not bound yet; unknown for a static list
    available: int
    own: int

    def instances(self, gpus: int, nodes: int) -> int:
        in_total = self.available // gpus
        return in_total if self.free is None else min(in_total, instances_in(self.free.values(), gpus, nodes))


def room(
    usable: Mapping[str, int] | int, requests: Iterable[WorkloadRequest], admitted: Iterable[WorkloadRequestSpec] = ()
) -> Room:
    """An instance has its GPUs until its pod is gone, however long that takes."""
    bound: Counter[str] = Counter()
    unbound = sum(spec.gpus * spec.instance_count for spec in admitted)
    for request in requests:
        if not request.status.instances:
            unbound += request.spec.gpus * request.spec.instance_count
        for instance in request.status.instances:
            if instance.state is not InstanceState.TERMINATED:
                if instance.gpus_by_node:
                    bound.update(instance.gpus_by_node)
                unbound += max(0, request.spec.gpus - sum(instance.gpus_by_node.values()))
    own = unbound + bound.total()
    if isinstance(usable, int):
        return Room(None, max(0, usable - own), own)
    free = {node: max(0, gpus - bound[node]) for node, gpus in usable.items()}
    return Room(free, max(0, sum(free.values()) - unbound), own)
