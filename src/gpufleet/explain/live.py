"""Keeps the fleet's status current with watches, for the dashboard and `gpufleet status --watch`.

A change costs only the work of the nodes that it touches.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

import msgspec
import structlog

from gpufleet.api.checks import GPUCheckRun
from gpufleet.api.errors import FleetError
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.history import KEEPS_FAILING, GPUHistory
from gpufleet.api.kinds import OPTIONAL_KINDS
from gpufleet.api.lease import GPULease
from gpufleet.api.names import NODE_PODS_SELECTOR, Allocator
from gpufleet.api.nodehold import NodeHold
from gpufleet.explain.check_runs import NOTABLE_RUNS, recent_checks
from gpufleet.explain.remote_capacity import AskHub, read_remote_capacity
from gpufleet.explain.status import FleetStatus, failing_of, inventory_error, relevant_gaps, stops_of
from gpufleet.fleet.caches import ChangedNodes, share_gpu_node, share_node, share_slice
from gpufleet.fleet.capacity import Account, Capacity, Source, capacity_of, own_sources
from gpufleet.fleet.model import (
    OTHER_SLICES,
    NodeModel,
    NodeStatus,
    nodes_of_claim,
    nodes_of_lease,
    nodes_of_pod,
    nodes_of_slice,
)
from gpufleet.fleet.reader import Cause, Gap, Reader, gap_for
from gpufleet.kube.client import ApiError, Client, T
from gpufleet.kube.informer import Informer
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim, ResourceSlice, VendorSlice
from gpufleet.kube.types.pod import BOUND_PODS, Pod, SlimPod, shrink_pod
from gpufleet.pool.capacity import POOL_SLICES, other_hosts
from gpufleet.support.clock import SYSTEM_CLOCK, Clock

# How often the hub and the Slurm sites' Leases are read again.
REMOTE_SECONDS = 10
# A dead watch looks like a quiet one, so the API server is also sent a small request this often.
PROBE_SECONDS = 2.0
# After this long without an answer, the figures count as out of date.
SILENT_SECONDS = 7.0


class LiveFleet:
    """The fleet's status. Add further kinds with `watch`, and then use it inside `running()`."""

    def __init__(self, client: Client, ask_hub: AskHub | None, clock: Clock = SYSTEM_CLOCK) -> None:
        self.statuses: dict[str, NodeStatus] = {}
        # The name of every node that may have changed is added to each of these sets.
        self.followers: dict[object, set[str]] = {}
        # When the figures were last known to be true. None while they are current.
        self.outdated_since: datetime | None = None
        self._client = client
        self._ask_hub = ask_hub
        self._clock = clock
        self._informers: list[Informer[Any]] = []
        self._watching: dict[Informer[Any], asyncio.Task[None]] = {}
        self._synced: list[bool] = []
        self._serving: set[str] = set()
        # The NotReady GPU nodes that have no incident for it yet. No event says when they get one.
        self._going_down: set[str] = set()
        self._by_allocator: dict[str, Account] = {}
        self._remote: tuple[list[Source], list[Gap]] = ([], [])
        self._remote_read = asyncio.Event()
        # These use the wall clock, which also runs while this machine sleeps.
        self._answered_at, self._confirmed_at = clock.time(), clock.now()

        self.gpu_nodes, self.nodes = self.watch(GPUNode, share_gpu_node), self.watch(Node, share_node)
        self._agents = self.watch(Pod, labels=NODE_PODS_SELECTOR)
        self._claims, self._leases, self.holds = self.watch(ResourceClaim), self.watch(GPULease), self.watch(NodeHold)
        self.policies = self.watch(FleetPolicy)
        self.check_runs = self.watch(GPUCheckRun, fields=NOTABLE_RUNS)
        self.keeps_failing = self.watch(GPUHistory, fields=KEEPS_FAILING)
        self._pool_slices = self.watch(ResourceSlice, fields=POOL_SLICES)
        # These two watches are costly, so they start only when some node is left to a vendor's allocator.
        self._pods = self.watch(SlimPod, shrink_pod, fields=BOUND_PODS)
        self._vendor_slices = self.watch(VendorSlice, share_slice, fields=OTHER_SLICES)
        self._vendor_seen = asyncio.Event()
        self.gpu_nodes.subscribe(self._look_for_vendor)

        self._changed = changed = ChangedNodes()
        changed.follow(self.gpu_nodes, lambda gpu_node: [gpu_node.name])
        changed.follow(self.nodes, lambda node: [node.name])
        self._agents_on = changed.index(self._agents, lambda pod: [pod.spec.node_name])
        self._holds_on = changed.index(self.holds, lambda hold: [hold.spec.node])
        self._claims_on = changed.index(self._claims, nodes_of_claim)
        self._leases_on = changed.index(self._leases, nodes_of_lease)
        self._pods_on = changed.index(self._pods, nodes_of_pod)
        self._slices_on = changed.index(self._vendor_slices, nodes_of_slice)

    def watch(
        self, cls: type[T], shrink: Callable[[T], None] = lambda _: None, *, labels: str = "", fields: str = ""
    ) -> Informer[T]:
        optional = cls in OPTIONAL_KINDS
        self._informers.append(
            Informer(self._client, cls, labels=labels, fields=fields, shrink=shrink, optional=optional)
        )
        return self._informers[-1]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once each kind has been listed or has failed. Raises if there is no cluster, or no gpufleet in it."""
        # A failing watch is shown as a gap, and its log would only scroll the screen.
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        try:
            async with asyncio.TaskGroup() as group:
                self._watching = {informer: group.create_task(self._run(informer)) for informer in self._informers}
                polling = group.create_task(self._poll_remote())
                await self._first_answers()
                self._answered_at, self._confirmed_at = self._clock.time(), self._clock.now()
                probing = group.create_task(self._probe(group))
                yield
                for task in (polling, probing, *self._watching.values()):
                    task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def model_of(self, name: str) -> NodeModel:
        needed: list[Informer[Any]] = [self.nodes, self._agents, self._claims, self._leases]
        return NodeModel(
            name,
            self.nodes.get(name),
            self.gpu_nodes.get(name),
            self._holds_on[name],
            self._slices_on[name],
            self._claims_on[name],
            self._leases_on[name],
            self._agents_on[name],
            self._pods_on[name],
            pods_known=self._pods.synced.is_set(),
            unread={informer.kind.plural for informer in needed if not informer.synced.is_set()},
            now=self._clock.now(),
        )

    def status(self) -> FleetStatus:
        """Returns the current status. A node that has not changed keeps the same NodeStatus object."""
        capacity, gaps = self.refresh()
        nodes = [status for _, status in sorted(self.statuses.items())]
        checks = recent_checks(self.check_runs.all(), self._clock.now())
        stops, failing = stops_of(self.policies.get(POLICY_NAME)), failing_of(self.keeps_failing.all())
        return FleetStatus(nodes, gaps, capacity, len(nodes), stops, checks, failing)

    def refresh(self) -> tuple[Capacity, list[str]]:
        """Brings `statuses` up to date, and returns the capacity and the gaps."""
        self._update_nodes()
        failing = self._failing()
        self.outdated_since = self._confirmed_at if self._is_behind(failing) else None
        sources, remote_gaps = self._remote
        if self.gpu_nodes.synced.is_set():
            own = own_sources(self._by_allocator.items(), self.outdated_since or self._clock.now())
            leases = self._leases.all() if self._leases.synced.is_set() else None
            sources = [*own, *other_hosts(own, self._serving, self._pool_slices.all(), leases), *sources]
        gaps = {gap.source: gap for gap in (*remote_gaps, *failing)}.values()
        # An API server that is down is one gap, not one for each kind.
        messages = {gap.message if gap.cause is Cause.DOWN and gap.source != "hub" else str(gap) for gap in gaps}
        return capacity_of(sources), sorted(messages)

    def _update_nodes(self) -> None:
        changed = self._changed.take() | {name for name in self._going_down if self.model_of(name).outage}
        synced = [informer.synced.is_set() for informer in self._informers]
        if synced != self._synced:
            self._synced = synced
            changed.update(self.statuses)
        for names in self.followers.values():
            names |= changed
        self._going_down -= changed
        for name in changed:
            if old := self.statuses.pop(name, None):
                self._count(old.allocator, -old.account)
                self._serving.discard(name)
            if self.gpu_nodes.get(name):
                model = self.model_of(name)
                if model.gpus and model.node and not (model.node.ready or model.outage):
                    self._going_down.add(name)
                new = self.statuses[name] = model.status()
                self._count(new.allocator, new.account)
                if new.allocator == Allocator.POOL:
                    self._serving.add(name)
        if not self._serving:
            self._by_allocator.pop(Allocator.POOL, None)

    def _count(self, allocator: str, change: Account) -> None:
        self._by_allocator[allocator] = Account.sum([self._by_allocator.get(allocator, Account()), change])

    def _look_for_vendor(self, _: GPUNode | None, new: GPUNode | None) -> None:
        if new and NodeModel(new.name, gpu_node=new).left_to_vendor:
            self._vendor_seen.set()

    def _is_deferred(self, informer: Informer[Any]) -> bool:
        return informer in (self._pods, self._vendor_slices) and not self._vendor_seen.is_set()

    async def _run(self, informer: Informer[Any]) -> None:
        if self._is_deferred(informer):
            await self._vendor_seen.wait()
        await informer.run()

    async def _first_answers(self) -> None:
        await self._remote_read.wait()
        while not all(watch.synced.is_set() or watch.error or self._is_deferred(watch) for watch in self._informers):
            await asyncio.sleep(0.05)
        if not self.gpu_nodes.synced.is_set() and (gap := _gap(self.gpu_nodes)) and gap.cause is not Cause.FORBIDDEN:
            raise inventory_error(gap)

    async def _poll_remote(self) -> None:
        while True:
            reader = Reader(self._client)
            self._remote = (await read_remote_capacity(reader, self._ask_hub), reader.gaps)
            self._remote_read.set()
            await self._clock.sleep(REMOTE_SECONDS)

    async def _probe(self, group: asyncio.TaskGroup) -> None:
        """Records when the API server last answered. After a silence it reopens the watches, which may be dead."""
        while True:
            await self._clock.sleep(PROBE_SECONDS)
            if not await self._server_answers():
                continue
            if self._server_is_silent():
                for informer, task in self._watching.items():
                    if not self._is_deferred(informer):
                        task.cancel()
                        informer.error = informer.error or ApiError(0, "reconnecting to the API server")
                        self._watching[informer] = group.create_task(self._run(informer))
            self._answered_at = self._clock.time()
            if not self._is_behind(self._failing()):
                self._confirmed_at = self._clock.now()

    async def _server_answers(self) -> bool:
        """Returns whether the API server answers. A refusal is an answer too."""
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                await self._client.latest(GPUNode.KIND)
        except (FleetError, TimeoutError, msgspec.DecodeError) as error:
            return gap_for("gpunodes", error).cause is not Cause.DOWN
        return True

    def _server_is_silent(self) -> bool:
        return self._clock.time() - self._answered_at >= SILENT_SECONDS

    def _failing(self) -> list[Gap]:
        pooling = bool(self._serving or self._pool_slices.all())
        gaps = relevant_gaps(filter(None, map(_gap, self._informers)), pooling=pooling)
        if self._server_is_silent() and not any(gap.cause is Cause.DOWN for gap in gaps):
            gaps.append(Gap("cluster", Cause.DOWN, f"no answer from the API server at {self._client.server}"))
        return gaps

    def _is_behind(self, failing: list[Gap]) -> bool:
        """Returns whether the figures have stopped following the cluster."""
        lost_inventory = self.gpu_nodes.synced.is_set() and self.gpu_nodes.error is not None
        return lost_inventory or any(gap.cause is Cause.DOWN for gap in failing)


def _gap(informer: Informer[Any]) -> Gap | None:
    return gap_for(informer.kind.plural, informer.error) if informer.error else None
