"""Summarizes each node of a stack, and decides from the summaries which nodes start to upgrade next. No I/O."""

from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from gpufleet.api.fleetpolicy import Halt, HaltReason
from gpufleet.api.nodehold import HoldGroup, NodeHold, Scope
from gpufleet.api.stack.resource import GPUStack, ProblemReason, StackAllocator, StackReason, Upgrade
from gpufleet.operator.actions.batches import Batcher
from gpufleet.operator.actions.waves import (
    NO_JOBS,
    NodeState,
    Pace,
    Request,
    Verdict,
    canaries_among,
    count_of,
    step_after,
    tally_of,
)
from gpufleet.operator.stack.membership import Outcome, Standing, vendor_stack
from gpufleet.operator.stack.node_view import NodeView
from gpufleet.operator.stack.validation import Problem, first_problem
from gpufleet.vendors.common.operands.names import keys_under
from gpufleet.vendors.common.operands.system import System
from gpufleet.vendors.common.operands.vendor import Census, Driver, Site


class Gate(Enum):
    """Whether nodes may change their driver or allocator."""

    OPEN = auto()
    # Nodes that are already closed continue. Those that wait for the budget leave the queue.
    PAUSED = auto()
    # The mode is Observe: only nodes that have never been in service may change.
    UNUSED_ONLY = auto()
    # Nodes stay as they are, held or not.
    WAIT = auto()
    # The new driver or allocator is faulty. Nodes that have not changed yet reopen.
    STOP = auto()


class DriverImage(NamedTuple):
    image: str
    pull_secrets: tuple[str, ...]
    architecture: str


class NodeSummary(NamedTuple):
    """What the stack as a whole needs to know about one node. Similar nodes have equal summaries."""

    standing: Standing
    # The other stack, or the vendor's operator, that manages the node.
    rival: str = ""
    system: System | None = None
    allocator: StackAllocator | None = None
    capacity: frozenset[tuple[str, int]] = frozenset()
    # The driver revision that the node has, and the driver that it should have.
    revision: str = ""
    driver: Driver | None = None
    # None if the node has no part in the current rollout.
    state: NodeState | None = None
    up: bool = False
    in_service: bool = False
    deferred: bool = False
    new_fault: str = ""
    validated: bool = False
    problem: Problem | None = None
    has_nfd_labels: bool = False
    validating: bool = False

    @property
    def failing(self) -> bool:
        return self.state is NodeState.FAILED or bool(self.new_fault)

    @property
    def in_rollout(self) -> bool:
        return self.state not in (None, NodeState.DONE)


def summarize(view: NodeView, waiting: Problem | None = None) -> NodeSummary:
    standing, rival = view.place
    refusal = Problem(ProblemReason.REFUSED, "refused", f"the node is managed by {rival}") if rival else None
    if standing is Standing.REFUSED:
        return NodeSummary(standing, rival, problem=refusal)
    system, allocator = view.unlabelled.system, view.unlabelled.allocator
    if standing is Standing.LEAVING:
        revision = view.node.metadata.labels.get(view.record.driver_label, "")
        return NodeSummary(standing, "", system, allocator, revision=revision, problem=waiting)
    unlabelled = Problem(ProblemReason.JOINING, "labels", "the node has not been labelled yet")
    problem = unlabelled if standing is Standing.JOINING else first_problem(view)
    move = view.record.move
    return NodeSummary(
        standing,
        rival,
        system,
        allocator,
        capacity=frozenset(vendor_stack(view.vendor).capacity(view.site, view.member, view.slices).items()),
        revision=view.revision,
        driver=view.driver,
        state=None if standing is Standing.JOINING or rival else _state(view),
        up=view.node.ready,
        in_service=view.record.in_service,
        deferred=view.record.deferred == view.target,
        new_fault=view.new_fault if move and move.target == view.target else "",
        validated=not problem and not (move and move.outcome is not Outcome.DONE),
        problem=refusal or waiting or problem,
        has_nfd_labels=bool(keys_under(view.node.metadata.labels, "feature.node.kubernetes.io/")),
        validating=bool(move and move.outcome is Outcome.VALIDATING),
    )


def _state(view: NodeView) -> NodeState | None:
    move = view.record.move
    current = move is not None and move.target == view.target
    if move and current and move.outcome is Outcome.FAILED:
        return NodeState.FAILED
    if view.holds or (move and move.outcome is Outcome.VALIDATING):
        return NodeState.WORKING
    if view.behind:
        return NodeState.PENDING
    return NodeState.DONE if current else None


@lru_cache(1024)
def _shared(summary: NodeSummary) -> NodeSummary:
    return summary


class NodeSummaries(UserDict[str, NodeSummary]):
    """The summaries by node name. It keeps tallies, so that one node's change needs no pass over the fleet."""

    def __init__(self, summaries: Mapping[str, NodeSummary] | None = None) -> None:
        self.counts: Counter[NodeSummary] = Counter()
        # The nodes that have a problem, or an unfinished part in a rollout.
        self.notable: dict[str, NodeSummary] = {}
        super().__init__(summaries)

    def __setitem__(self, node: str, summary: NodeSummary) -> None:
        self._uncount(node)
        self.data[node] = summary = _shared(summary)
        self.counts[summary] += 1
        if summary.problem or summary.rival or summary.new_fault or summary.in_rollout:
            self.notable[node] = summary

    def __delitem__(self, node: str) -> None:
        self._uncount(node)
        del self.data[node]

    def _uncount(self, node: str) -> None:
        self.notable.pop(node, None)
        if old := self.data.get(node):
            self.counts[old] -= 1
            if not self.counts[old]:
                del self.counts[old]

    @property
    def in_rollout(self) -> bool:
        return any(summary.in_rollout for summary in self.counts)

    def count(self, wanted: Callable[[NodeSummary], object]) -> int:
        return sum(nodes for summary, nodes in self.counts.items() if wanted(summary))

    def census(self, site: Site) -> Census:
        capacity: Counter[str] = Counter()
        for summary, nodes in self.counts.items():
            capacity.update({name: amount * nodes for name, amount in summary.capacity})
        # A joining node may keep its allocator for now. It is counted once it has joined.
        present = {node.allocator for node in self.counts if node.allocator and node.standing is not Standing.JOINING}
        systems = sorted({summary.system for summary in self.counts if summary.system})
        return Census(systems, frozenset({site.stack.spec.allocator, *present}), dict(capacity))

    def driver_images(self, *, to_verify: bool = False) -> set[DriverImage]:
        """Returns the images of the nodes' drivers. With `to_verify`, only of drivers that a member has yet to get."""
        return {
            DriverImage(image, node.driver.pull_secrets, node.system.architecture)
            for node in self.counts
            if node.driver and node.system and (not to_verify or (node.state and node.revision != node.driver.revision))
            for image in node.driver.images
        }


class RolloutDecision(NamedTuple):
    """The stack's condition `Progressing`, and the nodes that start now."""

    gate: Gate
    reason: StackReason | HaltReason
    message: str = ""
    start: tuple[str, ...] = ()
    groups: Mapping[str, HoldGroup] = {}
    withdraw: tuple[str, ...] = ()
    # The only nodes that may be given the new driver or allocator yet, or None for all.
    canaries: frozenset[str] | None = None
    # Whether nodes are being chosen, for which the fleet's pods have to be known.
    needs_pods: bool = False


def states_of(summaries: Mapping[str, NodeSummary]) -> dict[str, NodeState]:
    """Returns each node's state. A new fault counts as a failure only while other nodes could still be spared."""
    states = {name: node.state for name, node in summaries.items() if node.state}
    if {NodeState.PENDING, NodeState.WORKING} & set(states.values()):
        states |= {name: NodeState.FAILED for name, node in summaries.items() if node.new_fault and node.state}
    return states


def replaced_failures(stack: GPUStack, summaries: Mapping[str, NodeSummary]) -> list[str]:
    """Returns the nodes that failed on this spec and are gone. Without them, each node would be the canary in turn."""
    if stack.status.observed_generation != stack.metadata.generation:
        return []
    failed = stack.status.rollout.failed_nodes
    return [name for name in failed if name not in summaries or summaries[name].state in (None, NodeState.PENDING)]


def plan_rollout(
    stack: GPUStack,
    summaries: NodeSummaries,
    halt: Halt | None,
    now: datetime,
    holds: Iterable[NodeHold] = (),
    batcher: Batcher | None = NO_JOBS,
) -> RolloutDecision:
    """`holds` are the stack's own. No node starts while `batcher` is None, which means that the pods are not known."""
    if not summaries.in_rollout:
        return RolloutDecision(Gate.OPEN, StackReason.CURRENT)
    upgrade, states = stack.spec.upgrade, states_of(summaries.data)
    pace = pace_of(upgrade, len(summaries))
    pending = [name for name, state in states.items() if state is NodeState.PENDING]
    if not pending and NodeState.WORKING not in states.values():
        # Even now, a node that joins must not be given a target that has failed.
        step = step_after(tally_of(states), pace, now)
        if step.verdict is Verdict.HALT:
            return RolloutDecision(Gate.STOP, StackReason.HALTED, step.message)
        return RolloutDecision(Gate.OPEN, StackReason.CURRENT)
    queue = next_in_line(pending, summaries.data, NodeState.WORKING in states.values())
    started = {name: state for name, state in states.items() if state is not NodeState.PENDING}
    started |= {f"{name} (since removed)": NodeState.FAILED for name in replaced_failures(stack, summaries)}
    closing = (hold for hold in holds if hold.spec.scope is Scope.CLOSE and not hold.deleting)
    requests = (Request(hold.spec.node, hold.spec.group, hold.admitted) for hold in closing)
    tally = tally_of(started | dict.fromkeys(queue, NodeState.PENDING), requests)
    step = step_after(tally, pace, now, batcher=batcher or NO_JOBS)
    start, withdraw = (step.start, step.withdraw) if batcher and not (halt or upgrade.paused) else ((), ())
    working = sorted((*tally.working, *start), key=lambda name: (not summaries[name].validating, name))
    canaries = canaries_among(working, tally.done, pace)
    if step.verdict is Verdict.HALT:
        return RolloutDecision(Gate.STOP, StackReason.HALTED, f"{step.message}. Revert the spec, or relax spec.upgrade")
    if halt:
        return RolloutDecision(
            Gate.UNUSED_ONLY if halt.observing and not upgrade.paused else Gate.WAIT, halt.reason, halt.message
        )
    if upgrade.paused:
        return RolloutDecision(Gate.PAUSED, StackReason.PAUSED, "spec.upgrade.paused is true", canaries=canaries)
    if step.verdict is Verdict.FINISHED and any(summaries[name].up for name in pending):
        return RolloutDecision(
            Gate.OPEN, StackReason.MOVING, "nodes that have never been in service change without a hold"
        )
    if step.verdict is Verdict.FINISHED:
        return RolloutDecision(
            Gate.OPEN, StackReason.NODES_NOT_READY, f"the remaining nodes are NotReady, such as {min(pending)}"
        )
    return RolloutDecision(Gate.OPEN, StackReason.MOVING, step.message, start, step.groups, withdraw, canaries, True)


def next_in_line(pending: Sequence[str], summaries: Mapping[str, NodeSummary], others_work: bool) -> list[str]:
    """Returns the pending nodes that may start, without those that are down and cannot drain."""
    able = [name for name in pending if summaries[name].up and summaries[name].in_service]
    # A node that did not drain in time must not hold up a second wave.
    able = [name for name in able if not summaries[name].deferred] or ([] if others_work else able)
    # Broken nodes go first: they have the least to lose, and a rollback is meant to repair them.
    return sorted(able, key=lambda name: (summaries[name].validated, name))


def pace_of(upgrade: Upgrade, nodes: int) -> Pace:
    """Converts the spec's shares to counts, because they are shares of the whole stack and not of the rollout."""
    wave_size = count_of(upgrade.max_parallel, nodes, round_up=True)
    return Pace(upgrade.canary, wave_size, count_of(upgrade.max_failures, nodes, round_up=False))
