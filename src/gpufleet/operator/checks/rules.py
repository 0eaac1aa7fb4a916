"""Decides which runs a node needs, when a scheduled run has to give way, and which old runs can go. It does no I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gpufleet.api.checks import (
    INCIDENT_SOURCE,
    MAX_AGE_SECONDS,
    RUN_LABEL,
    GPUCheck,
    GPUCheckRun,
    GPUCheckRunSpec,
    Preset,
    card_of,
    latest_results,
)
from gpufleet.api.fleetpolicy import Halt
from gpufleet.api.gpunode import GPU, GPUNode, Trigger
from gpufleet.api.health import Health
from gpufleet.api.history import QUARANTINE_SOURCE
from gpufleet.api.meta import Metadata, is_true
from gpufleet.api.names import bounded_name, digest
from gpufleet.api.nodehold import BUDGET_WAITS, Blocker, BlockerReason, NodeHold
from gpufleet.fleet.cards import cards_of
from gpufleet.fleet.serving import is_pooled
from gpufleet.fleet.users import Occupants, find_usage
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.vendors.registry import gives_gpu_access

# For each check and node, beside the runs that have a card's latest result.
KEPT_RUNS = 3
# How soon the schedule tries again after a run that gave no result.
RETRY = timedelta(hours=1)
_IN_USE = (BlockerReason.IN_USE, BlockerReason.HAS_GPU_OPEN, BlockerReason.CANNOT_EVICT, BlockerReason.LEASED)


@dataclass(frozen=True)
class NodeView:
    """The cached objects that the rules for one node look at."""

    now: datetime
    node: Node | None
    gpu_node: GPUNode | None
    checks: Mapping[str, GPUCheck]
    runs: Sequence[GPUCheckRun] = ()
    holds: Sequence[NodeHold] = ()
    halt: Halt | None = None
    # In the whole fleet: the pods that wait for a GPU, and the other features' holds that wait for the budget.
    waiting_pods: Sequence[Pod] = field(default=(), kw_only=True)
    waiting_holds: Sequence[NodeHold] = field(default=(), kw_only=True)
    # The names of the unfinished runs that have partners, which still need their pairs' results.
    open_requests: Collection[str] = field(default=(), kw_only=True)

    @property
    def gpus(self) -> Sequence[GPU]:
        return self.gpu_node.status.gpus if self.gpu_node else ()

    @property
    def allocating(self) -> bool:
        return self.gpu_node is not None and is_true(self.gpu_node.status.conditions, "Allocating")

    @property
    def held_as_dead(self) -> bool:
        """Whether a repair has taken the node because it does not answer. No test on it can end until that has run."""
        is_down = self.node is not None and not self.node.ready
        return is_down and any(hold.spec.node_down and hold.admitted for hold in self.holds)

    def runs_of(self, check: str) -> list[GPUCheckRun]:
        return sorted((run for run in self.runs if run.spec.check == check), key=lambda run: run.order)

    def testable(self, check: GPUCheck) -> list[GPU]:
        """Returns the check's GPUs that answer, and have no fault other than a failed check or a quarantine."""
        if not (self.node and self.gpu_node and check.selects(self.node)) or check.unreadable:
            return []
        faults = [incident for incident in self.gpu_node.status.incidents if incident.action.fences]

        def is_fit(gpu: GPU) -> bool:
            if sources := {fault.source for fault in faults if gpu.suffers(fault)}:
                return sources <= {INCIDENT_SOURCE, QUARANTINE_SOURCE}
            return gpu.health is Health.HEALTHY and (not gpu.reason or gpu.withdrawn or gpu.untested)

        return [gpu for gpu in self.gpus if check.spec.covers(gpu) and is_fit(gpu)]


def new_run(check: GPUCheck, spec: GPUCheckRunSpec, *occasion: str) -> GPUCheckRun:
    """The same occasion gives the same name, so a request that is repeated makes no second run."""
    name = bounded_name(f"{check.name}-{spec.node}", digest(check.metadata.uid, spec.node, *occasion)[:8])
    return GPUCheckRun(metadata=Metadata(name=name, owner_references=(check.as_owner(),)), spec=spec)


def requested_runs(view: NodeView) -> Iterator[GPUCheckRun]:
    """Yields a run for each check that the node's untested GPUs wait for, once no hold works on them."""
    if not (view.gpu_node and view.gpu_node.status.checks):
        return
    for check in view.checks.values():
        answered = {request for run in view.runs_of(check.name) for request in run.spec.requests}
        ready = {gpu.pci for gpu in view.testable(check) if not gpu.withdrawn}
        requests = [
            request
            for request in view.gpu_node.status.checks.requests
            if check.spec.runs_on(request.trigger) and request.pci in ready and request.id not in answered
        ]
        if requests:
            ids, devices = (tuple(sorted({getattr(each, name) for each in requests})) for name in ("id", "pci"))
            spec = GPUCheckRunSpec(check.name, view.gpu_node.name, devices, requests[0].trigger, ids)
            yield new_run(check, spec, *ids)


def due_times(view: NodeView, check: GPUCheck) -> dict[str, datetime]:
    """Returns when the schedule next wants each GPU, by address. The pool's demand cannot be seen, so it wants none."""
    schedule = check.spec.schedule
    if not (schedule and view.gpu_node) or is_pooled(view.gpu_node):
        return {}
    every, runs = timedelta(seconds=schedule.every_seconds), view.runs_of(check.name)
    due: dict[str, datetime] = {}
    for run in runs:
        for result in run.status.gpus:
            if ended := run.status.finished_at:
                again = ended + (every if result.tested else min(every, RETRY))
                due[result.card] = max(again, due.get(result.card, again))
    # A run may also have ended before it chose its GPUs.
    ends = (run.status.finished_at for run in runs if run.status.finished_at and not run.status.gpus)
    earliest = max((ended + min(every, RETRY) for ended in ends), default=view.now)
    return {gpu.pci: max(due.get(card_of(gpu), earliest), earliest) for gpu in view.testable(check)}


def may_schedule(view: NodeView) -> bool:
    """Whether nothing else has a claim on the node, so that it is worth looking for idle GPUs."""
    quiet = not (view.halt or view.holds) and all(run.finished for run in view.runs)
    open_node = view.node is not None and view.node.ready and not view.node.spec.unschedulable
    return quiet and open_node and not reason_to_yield(view, None)


def scheduled_run(
    view: NodeView, check: GPUCheck, occupants: Occupants, gpu_resources: Sequence[str] = ()
) -> GPUCheckRun | None:
    """Returns a run on the idle GPUs that are due, if there are any."""
    assert view.node
    times = due_times(view, check)
    due = [address for address, time in times.items() if time <= view.now]

    def is_idle(address: str | None) -> bool:
        cards = [card for card in cards_of(view.gpu_node, ()) if address in card.names] if address else None
        usage = find_usage(occupants, cards, None, gpu_resources)
        return not (usage.pods or usage.claims)

    if view.allocating and check.spec.preset is not Preset.NCCL:
        devices = list(filter(is_idle, due))
    else:
        devices = list(times) if due and is_idle(None) else []
    spec = GPUCheckRunSpec(check.name, view.node.name, tuple(devices), Trigger.SCHEDULE)
    return new_run(check, spec, view.now.isoformat()) if devices else None


def waits_for_gpu(pod: Pod, gpu_resources: Sequence[str]) -> bool:
    """Whether the scheduler has found no place for a pod that may want a GPU. Any claim may be one for a GPU."""
    if pod.deleting or RUN_LABEL in pod.metadata.labels or pod.condition("PodScheduled").reason != "Unschedulable":
        return False
    return bool(pod.spec.resource_claims) or any(
        gives_gpu_access(name, gpu_resources) for name in pod.extended_resources
    )


def waits_for_budget(hold: NodeHold) -> bool:
    blocked = any(blocker.cause in BUDGET_WAITS for blocker in hold.status.blockers)
    return blocked and RUN_LABEL not in hold.metadata.labels


def in_use(hold: NodeHold) -> Blocker | None:
    """Returns a user of the GPUs that the hold waits for."""
    return next((blocker for blocker in hold.status.blockers if blocker.cause in _IN_USE), None)


def reason_to_yield(view: NodeView, run: GPUCheckRun | None) -> str:
    """Returns what a scheduled run has to give way to, or an empty string."""
    labels, uid = view.node.metadata.labels if view.node else {}, run.metadata.uid if run else None
    for pod in view.waiting_pods:
        if pod.spec.node_selector.items() <= labels.items():
            return f"pod {pod.key} waits for a GPU"
    for hold in (*view.holds, *view.waiting_holds):
        if hold.metadata.labels.get(RUN_LABEL, "") != uid:
            return f"NodeHold {hold.name} goes first"
        if blocker := in_use(hold):
            return f"{blocker.kind} {blocker.name} uses the GPUs"
    others = (other for other in view.runs if not other.finished and other.spec.trigger is not Trigger.SCHEDULE)
    return next((f"GPUCheckRun {other.name} goes first" for other in others), "")


def outdated_runs(view: NodeView) -> list[GPUCheckRun]:
    """Returns the finished runs to delete. The latest result of a card that is still in the node always stays."""
    present, oldest = set(map(card_of, view.gpus)), view.now - timedelta(seconds=MAX_AGE_SECONDS)
    state = view.gpu_node.status.checks if view.gpu_node else None
    awaited = {request.id for request in state.requests} if state else set()
    finished = [run for run in view.runs if run.finished]
    recent = {run.name for run in finished if run.order[0] > oldest}
    kept = {run.name for run in finished if not awaited.isdisjoint(run.spec.requests)}
    kept |= {run.name for run in finished if run.spec.pair and run.spec.pair.request in view.open_requests}
    kept |= {
        run.name for (_, card), (run, _) in latest_results(finished).items() if card in present or run.name in recent
    }
    for check in {run.spec.check for run in finished}:
        kept |= recent.intersection([run.name for run in view.runs_of(check) if run.finished][-KEPT_RUNS:])
    return [run for run in finished if run.name not in kept]
