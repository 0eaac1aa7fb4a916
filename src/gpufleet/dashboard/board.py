"""What the page shows, and what has changed since a viewer's last frame."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import msgspec

from gpufleet.api.firmware import GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy, Halt, halt
from gpufleet.api.meta import is_true
from gpufleet.api.nodehold import HoldPhase, NodeHold
from gpufleet.api.repair import GPURepair, RepairPhase
from gpufleet.api.stack.resource import GPUStack
from gpufleet.insight.capacity import Account, Capacity
from gpufleet.insight.elsewhere import AskHub
from gpufleet.insight.live import LiveFleet
from gpufleet.insight.rollouts import Rollout, firmware_rollout, stack_rollout
from gpufleet.insight.status import GPUStatus
from gpufleet.kube.client import Client
from gpufleet.kube.informer import Informer

MOST_ENTRIES = 100
# These wait for a person, so they come first.
_URGENT = (RepairPhase.NEEDS_APPROVAL, RepairPhase.NEEDS_REPLACEMENT)


class Entry(msgspec.Struct):
    """A repair or a hold. A click on it asks why of `subject`."""

    subject: str
    node: str
    detail: str
    phase: str
    message: str
    since: datetime | None
    urgent: bool


class Queue(msgspec.Struct):
    total: int
    first: list[Entry]


class Work(msgspec.Struct):
    """None stands for what cannot be read."""

    policy: Halt | None
    repairs: Queue | None
    holds: Queue | None
    rollouts: list[Rollout] | None


class MapNode(msgspec.Struct):
    name: str
    zone: str
    allocator: str
    gpus: list[GPUStatus]
    account: Account


class Frame(msgspec.Struct, omit_defaults=True):
    capacity: Capacity
    gaps: list[str]
    changed: list[MapNode]
    gone: list[str]
    work: Work | None = None


class Board:
    def __init__(self, client: Client, ask_hub: AskHub | None) -> None:
        self.live = live = LiveFleet(client, ask_hub)
        self._policies, self._repairs = live.watch(FleetPolicy), live.watch(GPURepair)
        self._stacks, self._updates = live.watch(GPUStack), live.watch(GPUFirmwareUpdate)
        self._kinds: list[Informer[Any]] = [self._policies, self._repairs, self._stacks, self._updates, live.holds]
        self._work: tuple[list[bool], Work] | None = None
        for each in self._kinds:
            each.subscribe(self._forget_work)

    def _forget_work(self, *_: object) -> None:
        self._work = None

    @contextmanager
    def viewer(self) -> Iterator["Viewer"]:
        touched = set(self.live.statuses)
        viewer = Viewer(self, touched)
        self.live.followers[viewer] = touched
        try:
            yield viewer
        finally:
            del self.live.followers[viewer]

    def work(self) -> Work:
        readable = [each.synced.is_set() for each in self._kinds]
        if not self._work or self._work[0] != readable:
            self._work = readable, self._read_work()
        return self._work[1]

    def _read_work(self) -> Work:
        policy = halt(self._policies.get(POLICY_NAME)) or Halt("Enforce", "gpufleet may evict and repair")
        repairs = [_repair(each) for each in self._repairs.all() if not each.finished]
        rollouts = [*map(stack_rollout, self._stacks.all()), *map(firmware_rollout, self._updates.all())]
        rollouts.sort(key=lambda each: (each.finished, each.kind != "Stack", each.name))
        return Work(
            policy if self._policies.synced.is_set() else None,
            _queue(repairs) if self._repairs.synced.is_set() else None,
            _queue(list(map(_hold, self.live.holds.all()))) if self.live.holds.synced.is_set() else None,
            rollouts if rollouts or (self._stacks.synced.is_set() and self._updates.synced.is_set()) else None,
        )


class Viewer:
    """One open page. Its first frame has everything."""

    def __init__(self, board: Board, touched: set[str]) -> None:
        self._board, self._touched = board, touched
        self._nodes: dict[str, MapNode] = {}
        self._work: Work | None = None

    def next_frame(self) -> Frame:
        live, work = self._board.live, self._board.work()
        frame = Frame(*live.refresh(), changed=[], gone=[], work=None if work == self._work else work)
        self._work = work
        for name in self._touched:
            if (status := live.statuses.get(name)) and status.gpus:
                node = MapNode(name, live.zone_of(name), status.allocator, status.gpus, status.account)
                if node != self._nodes.get(name):
                    frame.changed.append(node)
                self._nodes[name] = node
            elif self._nodes.pop(name, None):
                frame.gone.append(name)
        self._touched.clear()
        return frame


def _queue(entries: list[Entry]) -> Queue:
    entries.sort(key=lambda each: (not each.urgent, each.since.timestamp() if each.since else 0, each.subject))
    return Queue(len(entries), entries[:MOST_ENTRIES])


def _repair(repair: GPURepair) -> Entry:
    spec, status = repair.spec, repair.status
    subject, since = f"gpu/{spec.node}/{spec.pci}", repair.metadata.creation_timestamp
    return Entry(subject, spec.node, spec.pci, status.phase or "New", status.message, since, status.phase in _URGENT)


def _hold(hold: NodeHold) -> Entry:
    spec, status = hold.spec, hold.status
    overdue = is_true(status.conditions, "Overdue")
    phase = "Overdue" if overdue else status.phase or HoldPhase.QUEUED
    message = str(status.blockers[0]) if status.blockers else spec.reason
    return Entry(f"node/{spec.node}", spec.node, spec.owner, phase, message, hold.metadata.creation_timestamp, overdue)
