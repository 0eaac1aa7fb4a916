"""Decides the next step for all the holds on one node. It does no I/O.

A hold is Queued until the FleetPolicy and the budget admit it. It is then Draining until nothing uses its GPUs and the
node has confirmed that. Then it is Ready, and its owner may start work. `decide` moves holds through these phases, and
`Drain` works out which pods have to leave, and in which order. `grace` says how much time they get first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.api.fleetpolicy import POLICY_NAME, Halt
from gpufleet.api.gpunode import Holder
from gpufleet.api.names import HELD_TAINT
from gpufleet.api.nodehold import (
    BUDGET_WAITS,
    PROTECTIONS,
    Blocker,
    BlockerReason,
    HoldPhase,
    NodeHold,
    Priority,
    Scope,
)
from gpufleet.fleet.faulty import claimants
from gpufleet.fleet.serving import never_evicts, remote_blockers, serves_remote_users
from gpufleet.fleet.users import Occupants, is_pinned, job_key
from gpufleet.kube.types.dra import HELD
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.disruption import dead_node, operands
from gpufleet.operator.disruption.admission import NO_BUDGET, Budget, Ticket, continues_work
from gpufleet.operator.disruption.grace import Grace, time_to_finish, time_to_save
from gpufleet.operator.disruption.protection import pods_without_retries, protection_blockers
from gpufleet.operator.disruption.scope import NodeView, is_closed
from gpufleet.vendors.registry import host_service

# Says whether the budget has a place for the hold's node, and takes the place if so.
Afford = Callable[[NodeHold], bool]


@dataclass
class Verdict:
    """What one hold's status is to say."""

    hold: NodeHold
    phase: HoldPhase
    scope: Scope
    widened: str
    charged: bool
    blockers: list[Blocker] = field(default_factory=list)
    would_do: list[str] = field(default_factory=list)
    grace: Grace = field(default_factory=Grace)


@dataclass
class Decision:
    """The verdict on each of a node's holds, and the one drain that serves them all."""

    verdicts: list[Verdict]
    # The pods to evict now, by UID.
    evict: dict[str, Pod] = field(default_factory=dict)
    # The node labels of the operands to pause now.
    pause: set[str] = field(default_factory=set)

    @property
    def in_force(self) -> set[Scope]:
        """The scopes of the holds that have been admitted."""
        return {verdict.scope for verdict in self.verdicts if verdict.phase is not HoldPhase.QUEUED}

    @property
    def waits_for_budget(self) -> bool:
        return any(each.reason in BUDGET_WAITS for verdict in self.verdicts for each in verdict.blockers)


def live(holds: Sequence[NodeHold]) -> list[NodeHold]:
    """Returns the holds that count, in the order in which they are served."""
    return sorted((hold for hold in holds if hold.ready or not hold.deleting), key=Ticket.of)


def needs_occupants(hold: NodeHold, view: NodeView, halt: Halt | None, has_place: bool) -> bool:
    """Whether the node's pods could change the verdict. Reading them for a whole queue would fill the memory."""
    if hold.ready or hold.spec.scope is Scope.CLOSE:
        return False
    if hold.admitted or (halt and halt.observing):
        return True
    if halt:
        return False
    if has_place or hold.spec.when_idle or hold.spec.evacuates:
        return True
    return not view.closes_working_gpu(hold, view.scope_in_force(hold)[0])


def jobs_needed(holds: Sequence[NodeHold], view: NodeView) -> set[str]:
    """Returns the Jobs whose retries could change the verdict: those of the pods that may yet have to be evicted."""
    occupants = view.occupants
    if not (occupants and (occupants.remote or any(map(job_key, occupants.pods)))):
        return set()
    drains = (Drain(hold, view.scope_in_force(hold)[0], view) for hold in live(holds) if not hold.ready)
    return {key for drain in drains for pod in drain.users if not pod.deleting and (key := job_key(pod))}


def decide(
    holds: Sequence[NodeHold], view: NodeView | None, halt: Halt | None, afford: Afford, budget: Budget | None = None
) -> Decision:
    """Returns the next step. `view` is None if the node does not exist. Without `budget`, no window applies."""
    holds = live(holds)
    decision = Decision(
        [
            Verdict(hold, hold.status.phase or HoldPhase.QUEUED, hold.scope, hold.status.widened, hold.status.charged)
            for hold in holds
        ]
    )
    waiting = [verdict for verdict in decision.verdicts if not verdict.hold.ready]
    if view is None:
        for verdict in waiting:
            message = "there is no such node. The hold waits until it joins, or until you release the hold"
            verdict.blockers = [Blocker("Node", verdict.hold.spec.node, BlockerReason.NO_SUCH_NODE, message)]
        return decision
    at_work = next((hold for hold in holds if hold.ready and _allows_work(hold)), None)
    view = replace(view, at_work=at_work is not None)
    unreadable = _unreadable(holds, view)
    for verdict in waiting:
        verdict.blockers = list(unreadable)
        if unreadable or not _admit(verdict, view, halt, afford, budget, decision):
            continue
        if _allows_work(verdict.hold) and at_work:
            message = "it works on this node first. This hold goes on when that one is released"
            verdict.blockers.append(Blocker("NodeHold", at_work.name, BlockerReason.TURN, message))
        if not (verdict.blockers or verdict.hold.spec.evacuates):
            verdict.blockers = _missing_confirmations(verdict, view)
        if not verdict.blockers:
            verdict.phase = HoldPhase.READY
            at_work = verdict.hold if _allows_work(verdict.hold) else at_work
    return decision


def _allows_work(hold: NodeHold) -> bool:
    """Whether its owner may work on the GPUs when it is Ready. Only one such hold is Ready at a time."""
    return hold.spec.scope is not Scope.CLOSE and not hold.spec.evacuates


def _unreadable(holds: Sequence[NodeHold], view: NodeView) -> list[Blocker]:
    """Names the objects that could not be decoded. While there is one, no hold advances and nothing is evicted."""
    users = (*view.occupants.pods, *view.occupants.claims.values()) if view.occupants else ()
    return [
        Blocker(item.KIND.name, item.key, BlockerReason.UNREADABLE, item.why_unreadable)
        for item in (*holds, view.node, view.gpu_node, *view.slices, *users)
        if item and item.unreadable
    ]


def _admit(
    verdict: Verdict, view: NodeView, halt: Halt | None, afford: Afford, budget: Budget | None, decision: Decision
) -> bool:
    """Admits the hold and adds its share of the drain to `decision`. Returns False if it may not go on."""
    hold = verdict.hold
    if not hold.admitted and (unknown := view.unknown_devices(hold)):
        message = "the node has no such GPU. Release the hold, and see `gpufleet status`"
        verdict.blockers = [Blocker("GPU", name, BlockerReason.NO_SUCH_GPU, message) for name in unknown]
        return False
    scope, widened = view.scope_in_force(hold)
    if scope is Scope.DEVICES and not view.can_withdraw(hold):
        message = "nothing keeps new pods off these GPUs any more. If that lasts, release the hold and create it again"
        verdict.blockers = [Blocker("Node", view.node.name, BlockerReason.NOT_WITHDRAWN, message)]
        return False
    drain = Drain(hold, scope, view)
    if hold.spec.when_idle and scope is not Scope.CLOSE and not (halt or hold.admitted):
        # A job may run for days, so the hold waits where it closes nothing and has no place in the budget.
        users = [each for each in drain.blockers if each.cause in (BlockerReason.IN_USE, BlockerReason.NODE_NOT_READY)]
        if users or view.occupants is None:
            verdict.scope, verdict.widened, verdict.blockers = scope, widened, users
            return False
    finishing = time_to_finish(hold, [pod for pod in drain.leaving if not pod.deleting], view)
    if finishing.blockers and hold.spec.evacuates and not halt:
        verdict.blockers, verdict.grace = finishing.blockers, finishing
        return False
    costs = drain.evicts or view.closes_working_gpu(hold, scope)
    # A node that was closed inside a window does not stay closed until the next, unless a pod would have to leave.
    begun = hold.admitted or (not drain.evicts and continues_work(hold, (each.hold for each in decision.verdicts)))
    window = budget.outside_window(hold) if budget and not begun else None
    # Only the node's most urgent hold asks the budget, so that the node queues with that hold's ticket.
    if halt or window or (costs and not verdict.charged and (decision.waits_for_budget or not afford(hold))):
        stop = Blocker("FleetPolicy", POLICY_NAME, *halt) if halt else window
        verdict.blockers = [stop or (budget.blocker(hold) if budget else NO_BUDGET)]
        if not hold.admitted:
            verdict.scope, verdict.widened = scope, widened
        if halt and halt.observing:
            verdict.would_do = [*([f"wait for {window}"] if window else ()), *drain.describe(costs)]
        return False
    verdict.phase, verdict.scope, verdict.widened = HoldPhase.DRAINING, scope, widened
    verdict.charged |= costs
    if finishing.blockers:
        # The node is only closed for now, so that it goes on checking the GPUs, and its monitoring keeps running.
        verdict.scope, verdict.blockers, verdict.grace = Scope.CLOSE, finishing.blockers, finishing
        return True
    verdict.grace = time_to_save(hold, drain.evict_now, drain.leaving, view)
    saving = {blocker.name for blocker in verdict.grace.blockers}
    verdict.blockers = [*verdict.grace.blockers, *(each for each in drain.blockers if each.name not in saving)]
    verdict.blockers = dead_node.remaining(hold, view, verdict.blockers)
    decision.evict |= {pod.metadata.uid: pod for pod in drain.evict_now if pod.key not in saving}
    decision.pause |= drain.pause_now
    return True


def _missing_confirmations(verdict: Verdict, view: NodeView) -> list[Blocker]:
    """Ready needs two observations: the node reports that the GPUs are closed, and the taint is on the Node."""
    name = view.node.name
    must_confirm = verdict.scope is not Scope.CLOSE and not dead_node.is_dead(verdict.hold, view)
    if must_confirm and not view.gpu_node and view.should_report:
        message = (
            f"the gpufleet-node pod on {name} has not reported, so a process may still have a GPU open. Get that pod "
            "running, or leave the node out with the chart's node.nodeSelector"
        )
        return [Blocker("Node", name, BlockerReason.NO_GPU_NODE, message)]
    if must_confirm and view.gpu_node:
        report, spec = view.report(verdict.hold), verdict.hold.spec
        # A probe that is stuck in the driver never closes its GPU, and must not block the reboot that would free it.
        closed = report and (report.handles_closed or spec.reboots)
        if not (report and closed and report.widened == (verdict.scope is not spec.scope)):
            message = f"the gpufleet-node pod on {name} has yet to confirm that no process has these GPUs open"
            message += ", and that the pool no longer offers them" if view.pooled else ""
            return [Blocker("GPUNode", name, BlockerReason.AWAITING_NODE, message)]
    if verdict.scope is not Scope.DEVICES and not is_closed(view.node):
        return [Blocker("Node", name, BlockerReason.CLOSING, f"it is being tainted {HELD_TAINT}")]
    return []


class Drain:
    """What stands between one hold and Ready, and what can be done about it now."""

    def __init__(self, hold: NodeHold, scope: Scope, view: NodeView) -> None:
        self.blockers: list[Blocker] = []
        # The pods whose loss is counted against their Jobs' retries.
        self.users: list[Pod] = []
        self.evict_now: list[Pod] = []
        # The pods that the hold is to evict, with those that are protected or are ending already.
        self.leaving: list[Pod] = []
        self.pause_now: set[str] = set()
        # Whether any pod has to be evicted, now or later.
        self.evicts = False
        self._hold, self._scope, self._view = hold, scope, view
        if scope is Scope.CLOSE or (occupants := view.occupants) is None:
            return
        if hold.spec.evacuates:
            self._evacuate(occupants)
            return
        usage, remote = view.usage(hold, scope), view.remote_users(hold, scope)
        remote_uids = {pod.metadata.uid for user in remote for pod in user.pods}
        local = (pod for pod in occupants.pods if scope is Scope.NODE or pod.metadata.uid in usage.pods or pod.deleting)
        users = {pod.key: pod for pod in (*local, *(pod for user in remote for pod in user.pods))}
        self.users = list(users.values())
        self._without_retries = pods_without_retries(self.users, occupants.jobs)
        self.pause_now = set(filter(operands.is_monitor, operands.switches(view.node, operands.RUNNING)))

        for user in remote:
            for pod in user.pods:
                self._remove_remote(pod, user.use)
        self.blockers += remote_blockers(remote, view.report(hold))
        pods = sorted((pod for pod in occupants.pods if pod.metadata.uid not in remote_uids), key=lambda pod: pod.key)
        self._remove_local(pods, usage.pods, others_remain=bool(self.blockers or usage.claims))
        if hold.spec.priority is not Priority.MANUAL and any(each.reason in PROTECTIONS for each in self.blockers):
            self._postpone_evictions()
        for key in usage.claims:
            message = "it stays reserved or prepared until its pod is cleaned up"
            self.blockers.append(Blocker("ResourceClaim", key, BlockerReason.RESERVED, message))
        for process in usage.processes:
            name = f"{process.pid} ({process.command})"
            self.blockers.append(Blocker("Process", name, BlockerReason.HAS_GPU_OPEN, _advice_on(process, hold)))
        if self.pause_now and not self.blockers:
            message = "its monitoring operands are being paused"
            self.blockers.append(Blocker("Node", view.node.name, BlockerReason.PAUSING, message))

    def describe(self, costs: bool) -> list[str]:
        """Lists the steps that Enforce mode would take."""
        spec, acted_on = self._hold.spec, (BlockerReason.EVICTING, BlockerReason.PAUSING)
        return [
            "wait for a place in the budget" if costs else "start at once, as the hold is free",
            f"withdraw {', '.join(spec.devices)}" if self._scope is Scope.DEVICES else f"taint node {spec.node}",
            *(f"pause {switch}" for switch in sorted(self.pause_now)),
            *(f"evict pod {pod.key}" for pod in self.evict_now),
            *(f"wait for {blocker}" for blocker in self.blockers if blocker.reason not in acted_on),
        ]

    def _evacuate(self, occupants: Occupants) -> None:
        """Evicts the pods that claim the GPUs. No work follows, so operands and the host's processes can stay."""
        view, targets = self._view, self._view.targets(self._hold)
        # Each faulty GPU has its own hold, and together they may evict several pods of one Job.
        faulty = [*targets, *(card for card in view.cards if card.broken)]
        self.users = claimants(occupants, faulty, view.namespace)
        self._without_retries = pods_without_retries(self.users, occupants.jobs)
        for pod in claimants(occupants, targets, view.namespace):
            self._remove(pod, f"uses the faulty GPU {', '.join(self._hold.spec.devices)}")

    def _remove_remote(self, pod: Pod, use: str) -> None:
        if is_pinned(pod):
            self._wait(pod, BlockerReason.CANNOT_EVICT, f"it {use}, and would return if evicted: delete it yourself")
        else:
            self._evict(pod, use, BlockerReason.EVICTING, f"it {use}, so it is evicted from {pod.spec.node_name}")

    def _remove_local(self, pods: Sequence[Pod], uses: dict[str, str], others_remain: bool) -> None:
        """Removes workloads first. Plugins and operands go last, because a workload may need them in order to end."""
        workloads: list[Pod] = []
        plugins: list[Pod] = []
        for pod in pods:
            if self._must_leave(pod, uses.get(pod.metadata.uid, "")):
                goes_last = is_pinned(pod) or (operands.is_kubelet_plugin(pod) and not pod.deleting)
                (plugins if goes_last else workloads).append(pod)
        stuck = any(blocker.reason == BlockerReason.CANNOT_EVICT for blocker in self.blockers)
        users_remain = workloads or others_remain or stuck or any(map(operands.stops_first, pods))
        for pod in workloads if users_remain else plugins:
            self._remove(pod, uses.get(pod.metadata.uid, "runs on the node"))
        for pod in plugins if users_remain else ():
            self.evicts |= not (is_pinned(pod) or never_evicts(self._hold))
            self._wait(pod, BlockerReason.STOPS_LAST, "it is stopped once the pods that may need it have gone")

    def _must_leave(self, pod: Pod, use: str) -> bool:
        """Whether the drain is to remove the pod. If it can only wait for the pod, this adds a blocker."""
        if is_pinned(pod):
            return self._daemon_must_leave(pod, use)
        if any(toleration.tolerates(HELD) for toleration in pod.spec.tolerations):
            if pod.metadata.namespace == self._view.namespace:
                # These are the operator and the action Jobs. A Job may be flashing under a hold that has been deleted.
                if any(owner.kind == "Job" for owner in pod.metadata.owner_references):
                    message = "an action is at work on this node, and is never evicted"
                    self._wait(pod, BlockerReason.ACTION_RUNNING, message)
                    return False
                if not use:
                    return False
            if self._view.at_work:
                # It may be a tool of the hold that is Ready. This hold has to wait for that one anyway.
                return False
            created, admitted = pod.metadata.creation_timestamp, self._hold.status.admitted_at
            if self._scope is not Scope.DEVICES and created and admitted and created > admitted:
                if use:
                    message = f"it {use}, and came in spite of the taint: remove its toleration"
                    self._wait(pod, BlockerReason.CANNOT_EVICT, message)
                return False
        return bool(use) or self._scope is Scope.NODE

    def _daemon_must_leave(self, pod: Pod, use: str) -> bool:
        """A DaemonSet's pod returns if it is evicted, so only an operand can be removed, by pausing its label."""
        switch = operands.switch_of(pod)
        if operands.is_monitor(switch) or operands.stops_first(pod):
            self._pause(pod)
            return False
        if use and serves_remote_users(pod, self._view.namespace):
            self._wait(pod, BlockerReason.SERVING, f"one of its servers {use}, and ends when its client is revoked")
        elif use and not switch:
            self._wait(pod, BlockerReason.CANNOT_EVICT, f"it {use}, and would return if evicted: take it off this node")
        # The driver's own daemons are for the hold's owner to stop.
        return bool(use and switch) and not operands.is_driver(pod)

    def _remove(self, pod: Pod, use: str) -> None:
        if is_pinned(pod):
            self._pause(pod)
        elif self._view.node.ready:
            message = f"it {use}, so it is evicted and given its grace period to end"
            self._evict(pod, use, BlockerReason.EVICTING, message)
        else:
            message = "only its kubelet can confirm that it has ended, and the node is NotReady"
            self._evict(pod, use, BlockerReason.NODE_NOT_READY, message)

    def _pause(self, pod: Pod) -> None:
        switch = operands.switch_of(pod)
        self.pause_now |= {switch} & operands.switches(self._view.node, operands.RUNNING)
        self._wait(pod, BlockerReason.PAUSING, f"its DaemonSet removes it, as the node label {switch} is paused")

    def _evict(self, pod: Pod, use: str, reason: BlockerReason, message: str) -> None:
        """Evicts the pod and waits for it with this reason, unless it is protected."""
        allowed = self._view.policy.allow_eviction, self._hold.spec.allow_eviction
        if never_evicts(self._hold):
            if reason is BlockerReason.EVICTING:
                reason, message = BlockerReason.IN_USE, f"it {use}, and is left to finish"
            self._wait(pod, reason, message)
            return
        self.leaving.append(pod)
        if protected := protection_blockers(pod, use, pod.metadata.uid in self._without_retries, *allowed):
            self.blockers += protected
            return
        if not pod.deleting:
            self.evicts = True
            self.evict_now.append(pod)
        self._wait(pod, reason, message)

    def _wait(self, pod: Pod, reason: BlockerReason, message: str) -> None:
        self.blockers.append(Blocker("Pod", pod.key, reason, message))

    def _postpone_evictions(self) -> None:
        """Evicts nothing yet. A repair or rollout gives up a blocked drain, and its evictions would then be in vain."""
        keys = [pod.key for pod in self.evict_now]
        self.blockers = [blocker for blocker in self.blockers if blocker.name not in keys]
        for pod in self.evict_now:
            self._wait(pod, BlockerReason.POSTPONED, "it is evicted once no protected pod blocks the drain")
        self.evict_now = []


def _advice_on(process: Holder, hold: NodeHold) -> str:
    """Says what to do about a process outside any pod that has a held GPU open."""
    if (service := host_service(process.command)) and service.serves_resets:
        return (
            f"{service.title} has {process.pci} open. A reset needs it running, and it does not block "
            "a hold of scope Devices. Stop it only for other work, such as a change of driver or firmware"
        )
    if not process.unit:
        where = "in a container of no running pod" if process.pod_uid or process.container_id else "on the host"
        return f"it has {process.pci} open {where}, and must end or be stopped there"
    found = f"the host's {process.unit} has {process.pci} open"
    if hold.spec.priority is Priority.REPAIR:
        return f"{found}. Add it to spec.hostUnits of the GPURecoveryPlan, and the repair will stop and restart it"
    return f"{found}. Run `systemctl stop {process.unit}` on the node, and start it again after the hold"
