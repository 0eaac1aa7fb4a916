"""Holds what the dashboard shows, and sends each open page only what has changed since its last frame."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy, Halt, HaltReason, halt
from gpufleet.api.repair import GPURepair
from gpufleet.explain.dashboard.entries import (
    UNSCHEDULED_PODS,
    Entry,
    check_entry,
    degraded_entries,
    failing_entry,
    hold_entry,
    pending_entry,
    repair_entry,
    shrink_pending,
)
from gpufleet.explain.dashboard.forecast import Forecast
from gpufleet.explain.dashboard.forecaster import Forecaster
from gpufleet.explain.dashboard.idle import NO_PROMETHEUS, read_idle
from gpufleet.explain.dashboard.windows import NextWindow, next_windows
from gpufleet.explain.live import LiveFleet
from gpufleet.explain.remote_capacity import AskHub
from gpufleet.explain.report.prometheus import Prometheus
from gpufleet.explain.rollouts import Rollout, firmware_rollout, stack_rollout
from gpufleet.explain.why.explain import NO_FLAGS, Answer, Flags, answer_of
from gpufleet.explain.why.policy import follow_halt
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.fleet.capacity import Account, Capacity
from gpufleet.fleet.model import ZONE_LABEL, GPUStatus, NodeModel, NodeStatus
from gpufleet.kube.client import Client, T
from gpufleet.kube.informer import Informer
from gpufleet.kube.types.pod import Pod
from gpufleet.vendors.registry import VENDOR_DRIVERS

V = TypeVar("V")

# How often these are read again, while a page is open.
FORECAST_SECONDS = 2.0
PROMETHEUS_SECONDS = 30.0
# The watch of all pods outlasts the last page by this long, so that a reload does not list them again.
LINGER_SECONDS = 60.0

_READING = "Reading…"
_NO_PODS = (
    "The fleet's pods have not been read yet, so only those that block a drain can be listed. If this lasts, ask for "
    "the right to list and watch pods and gpuleases."
)


class Cluster(msgspec.Struct):
    context: str | None
    server: str


class Overview(msgspec.Struct):
    """What the page shows of the fleet as a whole. `unread` names the panels whose objects cannot be read."""

    cluster: Cluster
    # The mode or the halt, and what it means.
    policy: tuple[str, str] | None
    # Set while the circuit breaker is tripped, whatever else also halts the fleet.
    breaker: Answer | None
    rollouts: list[Rollout]
    windows: list[NextWindow]
    unread: list[str]
    # By panel: why it is unread, or what its list lacks.
    notes: dict[str, str]


class MapNode(msgspec.Struct):
    name: str
    zone: str
    allocator: str
    gpus: list[GPUStatus]
    account: Account
    # The pods that have a GPU from a vendor's allocator, where it is not known which one.
    pods: list[str]
    # The names of the health sources that cannot be read.
    unread: list[str]


class Frame(msgspec.Struct, omit_defaults=True, rename="camel"):
    """One update of the page. A removed node or entry is None. Ages count from `now`, not by the browser's clock."""

    capacity: Capacity
    gaps: list[str]
    now: datetime
    nodes: dict[str, MapNode | None]
    entries: dict[str, Entry | None]
    outdated_since: datetime | None = None
    overview: Overview | None = None
    # The stream ends here, and the page is to open another at once.
    last: bool = False


class Board:
    """The state that all open pages share. Use it inside `running()`.

    `flags` are added to every command that the page offers. `name` replaces the kubeconfig's context in the header.
    """

    def __init__(
        self,
        client: Client,
        ask_hub: AskHub | None,
        flags: Flags = NO_FLAGS,
        prometheus: Prometheus | None = None,
        name: str = "",
    ) -> None:
        self.live = live = LiveFleet(client, ask_hub)
        self.flags = flags
        self.entries: dict[str, Entry] = {}
        self._cluster = Cluster(name or client.context, client.server)
        self._prometheus = prometheus
        self._viewers: set[Viewer] = set()
        self._has_viewers = asyncio.Event()
        self._map: dict[str, tuple[NodeStatus, MapNode]] = {}
        self._overview: tuple[list[bool], Overview] | None = None
        self._windows_change_at: datetime | None = None
        self._policies = live.policies
        self._forecaster = Forecaster(client, live)
        self._stacks, self._updates = self._forecaster.stacks, self._forecaster.updates
        self._forecast = Forecast({}, [])
        # None while it is not known.
        self._idle: list[Entry] | None = None
        self._notes = {"idle": _READING if prometheus else NO_PROMETHEUS, "jobs": _READING}
        self._lists: dict[str, Informer[Any]] = {"degraded": live.gpu_nodes}
        self._list("repairs", live.watch(GPURepair), repair_entry)
        self._list("checks", live.check_runs, check_entry)
        self._list("failing", live.keeps_failing, failing_entry)
        self._list("holds", live.holds, hold_entry)
        self._list("pending", live.watch(Pod, shrink_pending, fields=UNSCHEDULED_PODS), pending_entry)
        live.gpu_nodes.subscribe(
            lambda old, new: self._replace(degraded_entries(old) if old else (), degraded_entries(new) if new else ())
        )
        for informer in (self._policies, self._stacks, self._updates):
            informer.subscribe(self._forget_overview)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.live.running():
            try:
                async with asyncio.TaskGroup() as tasks:
                    loops = [tasks.create_task(self._follow_rollouts(tasks))]
                    if self._prometheus:
                        loops.append(tasks.create_task(self._follow_idle_gpus(self._prometheus)))
                    yield
                    self._forecaster.stop()
                    for loop in loops:
                        loop.cancel()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _follow_rollouts(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                async with asyncio.timeout(LINGER_SECONDS):
                    await self._has_viewers.wait()
            except TimeoutError:
                self._forecaster.stop()
                self._show_forecast(Forecast({}, []), _READING)
                await self._has_viewers.wait()
            began = time.monotonic()
            found = await self._forecaster.read(tasks)
            self._show_forecast(found, _NO_PODS if self._forecaster.lacks_pods else "")
            # However large the fleet is, forecasts take at most a tenth of the time.
            await asyncio.sleep(max(FORECAST_SECONDS, 9 * (time.monotonic() - began)))

    def _show_forecast(self, found: Forecast, note: str) -> None:
        self._replace(self._forecast.jobs, found.jobs)
        if (found.waves, note) != (self._forecast.waves, self._notes["jobs"]):
            self._forget_overview()
        self._forecast, self._notes["jobs"] = found, note

    async def _follow_idle_gpus(self, prometheus: Prometheus) -> None:
        while await self._has_viewers.wait():
            self.live.refresh()
            found, self._notes["idle"] = await read_idle(prometheus, self.live.statuses, time.time())
            self._replace(self._idle or (), found or ())
            self._idle = found
            self._forget_overview()
            await asyncio.sleep(PROMETHEUS_SECONDS)

    def _list(self, panel: str, informer: Informer[T], entry_of: Callable[[T], Entry | None]) -> None:
        def on_change(old: T | None, new: T | None) -> None:
            changed = new or old
            assert changed
            self._put(f"{panel}/{changed.key}", entry_of(new) if new else None)

        self._lists[panel] = informer
        informer.subscribe(on_change)

    def _replace(self, old: Sequence[Entry], new: Sequence[Entry]) -> None:
        changes: dict[str, Entry | None] = {f"{entry.panel}/{entry.name}": None for entry in old}
        changes.update({f"{entry.panel}/{entry.name}": entry for entry in new})
        for key, entry in changes.items():
            self._put(key, entry)

    def _put(self, key: str, entry: Entry | None) -> None:
        if entry == self.entries.get(key):
            return
        if entry:
            self.entries[key] = entry
        else:
            del self.entries[key]
        for viewer in self._viewers:
            viewer.touched_entries.add(key)

    def _forget_overview(self, *_: object) -> None:
        self._overview = None

    @contextmanager
    def viewer(self) -> Iterator["Viewer"]:
        viewer = Viewer(self)
        self._viewers.add(viewer)
        self._has_viewers.set()
        self.live.followers[viewer] = viewer.touched_nodes
        try:
            yield viewer
        finally:
            self._viewers.remove(viewer)
            del self.live.followers[viewer]
            if not self._viewers:
                self._has_viewers.clear()
                self._map.clear()

    def map_node(self, name: str) -> MapNode | None:
        """Returns the node as the map shows it. All viewers get the same object until the node changes."""
        status = self.live.statuses.get(name)
        if not (status and status.gpus):
            self._map.pop(name, None)
            return None
        if name not in self._map or self._map[name][0] is not status:
            self._map[name] = status, _map_node(status, self.live.model_of(name))
        return self._map[name][1]

    def overview(self, now: datetime) -> Overview:
        informers: list[Informer[Any]] = [self._policies, self._stacks, self._updates, *self._lists.values()]
        readable = [informer.synced.is_set() for informer in informers]
        window_changed = self._windows_change_at and self._windows_change_at <= now
        if not self._overview or self._overview[0] != readable or window_changed:
            self._overview = readable, self._read_overview(now)
        return self._overview[1]

    def _read_overview(self, now: datetime) -> Overview:
        policy = self._policies.get(POLICY_NAME)
        mode = halt(policy) or ("Enforce", "gpufleet may evict and repair")
        ahead = self._forecast.waves
        rollouts = [stack_rollout(stack, ahead.get(stack.metadata.uid, {})) for stack in self._stacks.all()]
        rollouts += [firmware_rollout(update, ahead.get(update.metadata.uid, {})) for update in self._updates.all()]
        rollouts.sort(key=lambda rollout: (rollout.finished, rollout.kind != "Stack", rollout.name))
        windows, self._windows_change_at = next_windows(policy.spec, now) if policy else ([], None)
        known = {panel: informer.synced.is_set() for panel, informer in self._lists.items()}
        known["rollouts"] = self._stacks.synced.is_set() and self._updates.synced.is_set()
        known["jobs"] = known["rollouts"] and known["holds"] and not self._notes["jobs"]
        known["windows"], known["idle"] = self._policies.synced.is_set(), self._idle is not None
        unread = [panel for panel, is_known in known.items() if not is_known]
        known_mode = mode if self._policies.synced.is_set() else None
        return Overview(self._cluster, known_mode, self._breaker(policy), rollouts, windows, unread, dict(self._notes))

    def _breaker(self, policy: FleetPolicy | None) -> Answer | None:
        if not (policy and policy.status.breaker.tripped_at):
            return None
        found = follow_halt(
            NodeSnapshot("", policy=policy), Halt(HaltReason.BREAKER_TRIPPED, ""), "every repair and rollout"
        )
        return answer_of(f"fleetpolicy/{POLICY_NAME}", found, [], self.flags)


class Viewer:
    """One open page. Its first frame has everything."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self.touched_nodes, self.touched_entries = set(board.live.statuses), set(board.entries)
        self._nodes: dict[str, MapNode] = {}
        self._entries: dict[str, Entry] = {}
        self._overview: Overview | None = None

    def next_frame(self) -> Frame:
        live, now = self._board.live, datetime.now(UTC)
        overview = self._board.overview(now)
        capacity, gaps = live.refresh()
        nodes = _differences(self._nodes, {name: self._board.map_node(name) for name in self.touched_nodes})
        current = {key: self._entry(key, now) for key in self.touched_entries}
        entries = _differences(self._entries, current)
        self.touched_nodes.clear()
        # The outcome of a repair expires without any event, so it is looked at again.
        self.touched_entries = {key for key, entry in current.items() if entry and entry.ended}
        frame = Frame(capacity, gaps, now, nodes, entries, live.outdated_since)
        if overview != self._overview:
            frame.overview = self._overview = overview
        return frame

    def _entry(self, key: str, now: datetime) -> Entry | None:
        entry = self._board.entries.get(key)
        return entry if entry and not entry.expired(now) else None


def _map_node(status: NodeStatus, model: NodeModel) -> MapNode:
    by_claim = (pod for (driver, _), pods in model.users.items() if driver in VENDOR_DRIVERS for pod in pods)
    pods = {*by_claim, *(pod.key for pod in model.pods)}.difference(*(gpu.pods for gpu in status.gpus))
    zone, unread = model.labels.get(ZONE_LABEL, ""), sorted(status.unknown_sources)
    return MapNode(status.name, zone, status.allocator, status.gpus, status.account, sorted(pods), unread)


def _differences(sent: dict[str, V], current: dict[str, V | None]) -> dict[str, V | None]:
    """Returns the items of `current` that differ from those in `sent`, and records them there."""
    changed = {key: value for key, value in current.items() if value != sent.get(key)}
    for key, value in changed.items():
        if value is None:
            del sent[key]
        else:
            sent[key] = value
    return changed
