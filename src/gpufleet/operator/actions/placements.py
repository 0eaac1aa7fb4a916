"""Gives rollouts their `Batcher`. Pods are watched only while a rollout has nodes to choose, and never at rest."""

import asyncio
from collections.abc import Callable

from gpufleet.api.fleetpolicy import FleetPolicySpec
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.model import nodes_of_slice
from gpufleet.fleet.placement import Placement, TenantCache
from gpufleet.kube.process import Process
from gpufleet.operator.actions.batches import Batcher
from gpufleet.operator.actions.runner import follow
from gpufleet.operator.disruption.limits import Limits, has_gpus

# The pods of a job come and go one by one, so their changes are gathered for this long.
GATHER_SECONDS = 2


class Placements:
    """Calls `wake(rollout, seconds)` for each rollout that needs pods, when work has come to a node or has left it."""

    def __init__(self, process: Process, fleet: Fleet, wake: Callable[[str, float], None]) -> None:
        self._process = process
        self._fleet = fleet
        self._wake = wake
        # The rollouts that need the cache, and whether each has been given a Batcher yet.
        self._rollouts: dict[str, bool] = {}
        self._cache: TenantCache | None = None
        self._unneeded = asyncio.Event()
        # While pods are watched: the limits, and the nodes that have changed since they were last given out.
        self._limits = Limits()
        self._changed_nodes: set[str] = set()
        follow(fleet.nodes, lambda node: [node.name], self._node_changed)
        follow(fleet.gpu_nodes, lambda gpu_node: [gpu_node.name], self._node_changed)
        follow(fleet.slices, nodes_of_slice, self._node_changed)

    def need(self, rollout: str, needed: bool) -> None:
        """Starts to watch pods for the first rollout that needs them, and stops after the last."""
        if not needed:
            self._rollouts.pop(rollout, None)
        elif rollout not in self._rollouts:
            self._rollouts[rollout] = False
            self._wake(rollout, 0)
        resources = self._fleet.gpu_resources
        if self._cache and not (self._rollouts and self._cache.gpu_resources == resources):
            self._unneeded.set()
            self._cache, self._limits, self._changed_nodes = None, Limits(), set()
        if self._rollouts and not self._cache:
            self._cache, self._unneeded = TenantCache(self._process.client, resources, self._changed), asyncio.Event()
            self._process.spawn(_run_until(self._cache, self._unneeded))
            self._changed_nodes = {node.name for node in self._fleet.nodes.all()}

    def batcher(self, rollout: str, *, all_pods: bool = False) -> Batcher | None:
        """Returns None until the rollout has said that it needs the pods, and they have been read."""
        if not (rollout in self._rollouts and self._cache and self._cache.synced):
            return None
        self._rollouts[rollout] = True
        return Batcher(Placement(self._cache.tenants(), all_pods=all_pods), self._current_limits())

    def _current_limits(self) -> Limits:
        fleet, limits = self._fleet, self._limits
        spec = fleet.policy.spec if fleet.policy else FleetPolicySpec()
        limits.configure(spec, self._process.clock.now())
        while self._changed_nodes:
            node = fleet.nodes.get(name := self._changed_nodes.pop())
            if node and has_gpus(node, fleet.gpu_nodes.get(name), name in fleet.slices_by_node, spec.gpu_resources):
                limits.set_node(name, node.metadata.labels, True)
            else:
                limits.set_node(name, None, False)
        limits.overall = spec.limit(len(limits.gpu_nodes))
        return limits

    def _node_changed(self, name: str) -> None:
        if self._cache:
            self._changed_nodes.add(name)

    def _changed(self) -> None:
        for rollout, served in self._rollouts.items():
            self._wake(rollout, GATHER_SECONDS if served else 0)


async def _run_until(cache: TenantCache, unneeded: asyncio.Event) -> None:
    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(cache.run())
        await unneeded.wait()
        watching.cancel()
