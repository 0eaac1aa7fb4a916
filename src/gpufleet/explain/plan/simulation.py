"""Runs the holds that a change would create through the operator's own admission and decisions. It does no I/O.

The rules are all in `operator.disruption`. This module only plays the rest of the cluster: evicted pods go, and a
repair or a rollout releases its hold. So only a node that stays unavailable can use up the budget.
`schedule` plays the waves of rollouts.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from itertools import groupby

from msgspec.structs import replace

from gpufleet.api.checks import RUN_LABEL
from gpufleet.api.firmware import failure_of
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicySpec
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.nodehold import PROTECTIONS, BlockerReason, NodeHold, Scope
from gpufleet.api.stack.labels import STACK
from gpufleet.explain.plan import result
from gpufleet.explain.plan.disruption_budgets import Allowances
from gpufleet.explain.plan.result import Assumptions, Blocker, Eviction, NodeNote
from gpufleet.explain.plan.schedule import Schedule
from gpufleet.explain.plan.snapshot import Snapshot, grouped
from gpufleet.explain.plan.work import Rollout, Turn, Work
from gpufleet.fleet.placement import Placement, clients_of, tenant_of
from gpufleet.fleet.serving import replaces_gate
from gpufleet.fleet.why.finding import some
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.actions.batches import Batcher
from gpufleet.operator.actions.jobs import ACTION_LABEL
from gpufleet.operator.disruption.admission import Admission, Budget, Ticket
from gpufleet.operator.disruption.decision import decide
from gpufleet.operator.disruption.grace import waits_of
from gpufleet.operator.disruption.protection import ALLOW_ALL

WITHHELD = "the operator lacks the rights to disrupt: set the chart's value operator.allowDisruption to true"
# A pod that a hold waits for with one of these reasons is on its way out.
_LEAVING = (BlockerReason.EVICTING, BlockerReason.PAUSING, BlockerReason.ACTION_RUNNING)
# These go too, once a person has acted or the node is back.
_STUCK = (BlockerReason.CANNOT_EVICT, BlockerReason.NODE_NOT_READY)


@dataclass
class _Drained:
    """How one hold's drain ends."""

    scope: Scope
    widened: str = ""
    needs_budget: bool = False
    # The pods that it evicts, each with the blocker that holds its eviction back.
    pods: list[tuple[Pod, Blocker | None]] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)


@dataclass
class Forecast:
    """What the holds of one resource would do."""

    evictions: list[Eviction] = field(default_factory=list)
    # The turn of each eviction.
    evicted_in: list[Turn] = field(default_factory=list)
    # Whether some turn waits for a person, or for pods with no time limit.
    open_ended: bool = False
    blockers: list[Blocker] = field(default_factory=list)
    scopes: set[Scope] = field(default_factory=set)
    node_notes: list[NodeNote] = field(default_factory=list)

    def add(self, work: Work, turn: Turn, drained: _Drained, stops: Sequence[Blocker], policy: FleetPolicySpec) -> None:
        """`stops` keep the whole drain from starting."""
        self.blockers += [*stops, *(refusal for _, refusal in drained.pods if refusal)]
        for pod, refusal in drained.pods:
            reason = stops[0].reason if stops else refusal.reason if refusal else ""
            waits = [result.Wait(*wait) for wait in waits_of(turn.hold, pod, policy)]
            self.evictions.append(Eviction(pod.key, pod.spec.node_name, work.title, turn.wave, reason, waits=waits))
            self.evicted_in.append(turn)


def hold_work(snapshot: Snapshot) -> list[Work]:
    """Returns the holds of people, of other tools, and for the pool's gates."""
    holds = (hold for hold in snapshot.all(NodeHold) if not (_is_a_controllers(hold) or hold.deleting))
    return [Work(hold, [Turn(hold, stands=_stands(hold))]) for hold in holds]


def _is_a_controllers(hold: NodeHold) -> bool:
    return STACK in hold.metadata.labels or ACTION_LABEL in hold.metadata.labels


def _stands(hold: NodeHold) -> bool:
    """Whether it stays until a person, or a tool of theirs, releases it."""
    ends_by_itself = _is_a_controllers(hold) or replaces_gate(hold) or RUN_LABEL in hold.metadata.labels
    return bool(failure_of(hold)) or not ends_by_itself


def _round(work: Work) -> tuple[int, bool]:
    """Groups work by priority. Within one priority, the holds that stay come first."""
    return Ticket.of(work.turns[0].hold).rank, not (isinstance(work.owner, NodeHold) and work.turns[0].stands)


class Simulation:
    def __init__(self, snapshot: Snapshot, assumptions: Assumptions) -> None:
        self.assumptions = assumptions
        self._snapshot = snapshot
        self._schedule = Schedule(snapshot.now.replace(microsecond=0))
        # Every hold is in the queue before a place is given out, so no group has to gather.
        self._budget = Budget(self._schedule.wake, self._schedule.clock, gather_seconds=0)
        self._batcher = cache(self._make_batcher)
        self._admission = Admission(self._budget, snapshot.policy_spec)
        for name in {*snapshot.nodes, *snapshot.gpu_nodes, *snapshot.slices} - {""}:
            node, gpu_node = snapshot.nodes.get(name), snapshot.gpu_nodes.get(name)
            self._admission.observe(name, node, gpu_node, snapshot.slices.get(name, ()), snapshot.now)
        halt = self._admission.apply(snapshot.policy, "" if snapshot.permitted else WITHHELD, snapshot.now)
        # A policy that cannot be read is not taken to protect anything.
        known_halt = halt if snapshot.knows_policy else None
        self._halt = known_halt and Blocker(known_halt.reason, "FleetPolicy", POLICY_NAME, known_halt.message)
        if snapshot.policy is None:
            self._budget.limit = len(snapshot.nodes)
        admitted = [hold for hold in snapshot.all(NodeHold) if hold.admitted]
        for hold in admitted:
            name = hold.spec.node
            if _stands(hold) and hold.status.charged and name in snapshot.nodes:
                self._budget.charge(name)
            elif not _stands(hold) and hold.ready and hold.spec.reboots and name in self._admission.gpu_nodes:
                # It is NotReady only until the reboot is over.
                self._budget.set_down(name, snapshot.nodes[name].spec.unschedulable)
        self._standing = grouped((hold for hold in admitted if hold.ready and _stands(hold)), lambda h: h.spec.node)
        self._charged = {hold.spec.node for hold in admitted if hold.status.charged}
        self.allowances = Allowances(snapshot.disruption_budgets)
        # Drains that are held back count against these, so that they do not use up what is left for the others.
        self._trial_allowances = Allowances(snapshot.disruption_budgets)

    def run(self, works: Sequence[Work]) -> dict[str, Forecast]:
        """Returns the forecast for each work, by its title."""
        asking = sorted((work for work in works if work.turns), key=lambda work: Ticket.of(work.turns[0].hold))
        forecasts = {work.title: Forecast() for work in works}
        for turn in (turn for work in works if work.rollout for turn in work.turns):
            turn.grace += self._longest_grace(turn.hold)
        for (_, passing), group in groupby(sorted(asking, key=_round), _round):
            alike = list(group)
            if not passing:
                self._line_up(work.turns[0].hold for work in alike)
            self._schedule.play(alike, self._budget, self._batcher, self._needs_budget, self._duration)
            forecasts |= {work.title: self._forecast(work) for work in alike}
        for work in works:
            for turn in work.if_well:
                if (drained := self._drain(turn.hold)).pods and turn.stop:
                    forecasts[work.title].add(work, turn, drained, [turn.stop], self._snapshot.policy_spec)
        return forecasts

    def budget(self) -> result.Budget | None:
        if not (self._snapshot.knows_policy and self._snapshot.knows("nodes", "gpunodes")):
            return None
        limit, halt = self._budget.limit if self._snapshot.policy else 0, self._halt.reason if self._halt else ""
        return result.Budget(len(self._admission.gpu_nodes), limit, self._budget.unavailable, halt)

    def fits(self, rollout: Rollout, nodes: Sequence[str]) -> bool:
        return self._batcher(rollout.drains_all_pods).fits(nodes, self._schedule.now, rollout.pace.largest_wave)

    def first_window(self, works: Sequence[Work]) -> datetime | None:
        """Returns when the first of the holds that have yet to start may do so, if that is not now."""
        holds = [self._stored(turn.hold) for work in works for turn in work.turns]
        windows = [self._budget.outside_window(hold) for hold in holds if not hold.admitted]
        return None if None in windows else min((each.until for each in windows if each and each.until), default=None)

    def notes(self) -> list[str]:
        """Names the nodes that a budget hardly limits, which a misspelt label would cause."""
        budgets = self._snapshot.policy_spec.budgets
        return [
            f"spec.budgets[{index}] counts each node without the label {budgets[index].topology_key} as a group of its "
            f"own: {some(nodes)}"
            for index, nodes in self._budget.limits.unlabelled().items()
        ]

    def _make_batcher(self, all_pods: bool) -> Batcher:
        snapshot, resources = self._snapshot, self._snapshot.policy_spec.gpu_resources
        tenants = {pod.key: tenant_of(pod, resources) for pods in snapshot.pods.values() for pod in pods}
        leases = {user.lease.name: user.lease for users in snapshot.remote.values() for user in users}
        everyone = (*filter(None, tenants.values()), *clients_of(leases.values(), tenants.get))
        return Batcher(Placement(everyone, all_pods=all_pods), self._budget.limits)

    def _needs_budget(self, hold: NodeHold) -> bool:
        node = hold.spec.node
        view = self._snapshot.view(node, self._snapshot.gpu_nodes.get(node))
        return bool(view and view.closes_working_gpu(hold, hold.scope)) or self._drain(hold).needs_budget

    def _longest_grace(self, hold: NodeHold) -> timedelta:
        """Returns the most time that the node's pods may take to finish and to save their work."""
        snapshot, node = self._snapshot, hold.spec.node
        pods = (*snapshot.pods.get(node, ()), *(pod for user in snapshot.remote.get(node, ()) for pod in user.pods))
        waits = [(sum(seconds for _, seconds in waits_of(hold, pod, snapshot.policy_spec)), pod) for pod in pods]
        if not any(seconds for seconds, _ in waits):
            return timedelta()
        leaving = {pod.key for pod, _ in self._drain(hold).pods}
        return timedelta(seconds=max((seconds for seconds, pod in waits if pod.key in leaving), default=0))

    def _duration(self, turn: Turn | None) -> timedelta:
        return timedelta(minutes=self.assumptions.node_minutes) + (turn.grace if turn else timedelta())

    def _stored(self, hold: NodeHold) -> NodeHold:
        stored = self._snapshot.written[NodeHold].get(hold.name)
        return stored if stored and not stored.deleting else hold

    def _line_up(self, holds: Iterable[NodeHold]) -> None:
        """Queues the holds that would keep their places, so that the budget chooses among them."""
        # A node queues with the last ticket that it is given, which must be that of its most urgent hold.
        for hold in reversed(list(holds)):
            if not hold.ready and self._drain(hold).needs_budget:
                self._budget.line_up(hold.spec.node, Ticket.of(hold))

    def _forecast(self, work: Work) -> Forecast:
        forecast = Forecast()
        for turn in work.turns:
            if (hold := self._stored(turn.hold)).ready:
                forecast.scopes.add(hold.scope)
                continue
            others = self._standing.get(hold.spec.node, ())
            drained = self._drain(hold, others, turn.awaited, self._trial_allowances.refusal)
            if not work.rollout:
                turn.waits_for = self._admit(hold, drained.needs_budget, keep=turn.stands)
            stops = [
                stop for stop in (*(use.stop for use in turn.images), turn.stop, self._halt, turn.waits_for) if stop
            ]
            if not stops and self._snapshot.disruption_budgets:
                drained = self._drain(hold, others, turn.awaited, self.allowances.refusal)
            forecast.scopes.add(drained.scope)
            if drained.widened:
                forecast.node_notes.append(NodeNote(hold.spec.node, f"the hold widens to GPUs: {drained.widened}"))
            forecast.add(work, turn, drained, stops, self._snapshot.policy_spec)
            forecast.blockers += drained.blockers
            forecast.open_ended |= bool(forecast.blockers or turn.awaited)
        return forecast

    def _admit(self, hold: NodeHold, needs_budget: bool, keep: bool) -> Blocker | None:
        """Returns what the hold would wait for without end. It gives its place back, unless it is to `keep` it."""
        node, window = hold.spec.node, None if hold.admitted else self._budget.outside_window(hold)
        had, blocker = self._budget.has_spent(node), window if window and window.needs_person else None
        if needs_budget and not (blocker or self._budget.ask(node, Ticket.of(hold)) or node in self._charged):
            blocker = self._budget.blocker(hold)
        if needs_budget:
            stays = keep and not blocker
            fenced = stays if hold.fences else None
            self._budget.settle(node, charged=had or (stays and not hold.fences), waiting=False, fenced=fenced)
        return Blocker.of(blocker) if blocker else None

    def _drain(
        self,
        hold: NodeHold,
        others: Sequence[NodeHold] = (),
        ended: Set[str] = frozenset(),
        refusal: Callable[[Pod], Blocker | None] = lambda _: None,
    ) -> _Drained:
        """Runs a drain to its end. `others` are the node's Ready holds, and `ended` the pods that finish before it."""
        drained = self._repeat_decision(hold, others, ended, refusal, _LEAVING)
        if obstacle := next(filter(None, (*(refused for _, refused in drained.pods), *drained.blockers)), None):
            # Further pods would be evicted once the obstacle has gone, so they are listed as held back.
            seen = {pod.key for pod, _ in drained.pods}
            protected = {each.name: each for each in reversed(drained.blockers) if each.reason in PROTECTIONS}
            allowing = replace(hold, spec=replace(hold.spec, allow_eviction=ALLOW_ALL))
            later = self._repeat_decision(allowing, (), ended, lambda _: None, (*_LEAVING, *_STUCK)).pods
            drained.pods += [(pod, protected.get(pod.key, obstacle)) for pod, _ in later if pod.key not in seen]
        return drained

    def _repeat_decision(
        self,
        hold: NodeHold,
        others: Sequence[NodeHold],
        ended: Set[str],
        refusal: Callable[[Pod], Blocker | None],
        leaving_reasons: Sequence[BlockerReason],
    ) -> _Drained:
        """Decides, removes the pods that would leave, and decides again. Plugins go only after their users."""
        name, drained = hold.spec.node, _Drained(hold.scope)
        if not self._snapshot.knows("nodes") and name not in self._snapshot.nodes:
            return drained
        gpu_node = self._snapshot.gpu_nodes.get(name)
        gone: set[str] = set()
        refusals: dict[str, Blocker | None] = {}
        # Only a real attempt shows that an eviction fails, so these come from the hold's status.
        failed = {
            each.name: Blocker.of(each) for each in hold.status.blockers if each.cause is BlockerReason.EVICTION_FAILED
        }
        while True:
            decision = decide([*others, hold], self._snapshot.view(name, gpu_node, ended, gone), None, lambda _: True)
            verdict = next(verdict for verdict in decision.verdicts if verdict.hold is hold)
            if not gone:
                drained.scope, drained.widened, drained.needs_budget = verdict.scope, verdict.widened, verdict.charged
            for blocker in verdict.blockers:
                # Only a person releases `others`. The node's report still lists the processes of pods that have gone.
                lasts = blocker.needs_person or blocker.cause is BlockerReason.TURN
                if lasts and not (gone and blocker.kind == "Process") and Blocker.of(blocker) not in drained.blockers:
                    drained.blockers.append(Blocker.of(blocker))
            for pod in decision.evict.values():
                if pod.key not in refusals:
                    refusals[pod.key] = failed.get(pod.key) or refusal(pod)
                    drained.pods.append((pod, refusals[pod.key]))
            leaving = {each.name for each in verdict.blockers if each.kind == "Pod" and each.reason in leaving_reasons}
            if not (leaving := {key for key in leaving - gone if not refusals.get(key)}):
                return drained
            gone |= leaving
            status = replace(hold.status, phase=verdict.phase, scope=verdict.scope, widened=verdict.widened)
            hold, gpu_node = replace(hold, status=status), _without_claims(gpu_node)


def _without_claims(gpu_node: GPUNode | None) -> GPUNode | None:
    """Removes the claims and clients from the node's reports on its holds, since they go with their pods."""
    if not (gpu_node and gpu_node.status.holds):
        return gpu_node
    reports = tuple(replace(report, claims=(), clients=()) for report in gpu_node.status.holds)
    return replace(gpu_node, status=replace(gpu_node.status, holds=reports))
