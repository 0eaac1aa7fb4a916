"""Follows a hold to what it waits for, or to the work that is done under it. No I/O."""

from gpufleet.api.firmware import failure_of
from gpufleet.api.fleetpolicy import Halt, HaltReason
from gpufleet.api.names import SAFE_TO_EVICT
from gpufleet.api.nodehold import PROTECTIONS, Blocker, BlockerReason, NodeHold, Scope
from gpufleet.api.stack.labels import STACK
from gpufleet.explain.installation import OPERATOR
from gpufleet.explain.why import policy, work
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.fleet.why import machine
from gpufleet.fleet.why.finding import Finding, Link, Verdict, at, counted, ends_at, kubectl, link, patch

_ON_THE_NODE = (BlockerReason.NODE_NOT_READY, BlockerReason.AWAITING_NODE, BlockerReason.NO_GPU_NODE)


def follow_hold(scene: NodeSnapshot, hold: NodeHold, pod: str = "") -> Finding:
    """Explains the hold. If `pod` is one of its blockers, that one is followed first."""
    found = _at_work(scene, hold) if hold.ready else _waiting(scene, hold, pod)
    return found.offering(policy.release(hold)) if hold.manual else found


def link_of(hold: NodeHold) -> Link:
    node = hold.spec.node
    what = {
        Scope.CLOSE: f"{node}, closed to new pods",
        Scope.DEVICES: f"{counted(len(hold.spec.devices), 'GPU')} of {node}",
        Scope.GPUS: f"all GPUs of {node}",
        Scope.NODE: f"all of {node}",
    }[hold.scope]
    does = "holds" if hold.ready else "is draining" if hold.admitted else "is queued to hold"
    since = hold.status.admitted_at or hold.metadata.creation_timestamp
    return link(hold, f"{does} {what}, for {hold.spec.owner}", since, hold.spec.reason, hold.status.widened)


def _at_work(scene: NodeSnapshot, hold: NodeHold) -> Finding:
    here = link_of(hold)
    if failure_of(hold):
        return work.failed_flash(hold).after(here)
    # A stack closes the node with one hold, and drains it with another.
    for other in scene.holds:
        if STACK in hold.metadata.labels and other.spec.owner == hold.spec.owner and not other.ready:
            return follow_hold(scene, other).after(here)
    if found := work.under(scene, hold):
        return found.after(here)
    cause = f"{hold.spec.owner} holds {hold.spec.node}" + (f": {hold.spec.reason}" if hold.spec.reason else "")
    if hold.manual:
        return ends_at(here, Verdict.BLOCKED, cause, "A hold lasts until it is released.")
    return ends_at(here, Verdict.WAITING, cause, f"It is released when {hold.spec.owner} has finished.")


def _waiting(scene: NodeSnapshot, hold: NodeHold, pod: str) -> Finding:
    here, blockers = link_of(hold), hold.status.blockers
    if not blockers:
        look = kubectl("see whether the operator runs", "get", "pods", "-A", "-l", OPERATOR)
        cause = f"the operator has yet to look at hold {hold.name}"
        return ends_at(here, Verdict.WAITING, cause, "A running operator does so within seconds.", look)
    first, *rest = sorted(
        blockers, key=lambda each: (each.reason == BlockerReason.POSTPONED, each.name != pod, not each.needs_person)
    )
    rest = [each for each in rest if not (each.reason in PROTECTIONS and each.name == first.name)]
    found = _follow_blocker(scene, hold, first).after(here)
    if hold.status.deadline and hold.status.overdue:
        found = found.noting(f"hold {hold.name} has been overdue since {at(hold.status.deadline)}")
    more = f"the hold has {counted(len(rest) - 3, 'more blocker')}" if rest[3:] else ""
    return found.noting(*(f"the hold waits for {each}" for each in rest[:3]), more)


def _follow_blocker(scene: NodeSnapshot, hold: NodeHold, blocker: Blocker) -> Finding:
    reason, task = blocker.cause, work.name_of(hold)
    if isinstance(reason, HaltReason):
        would = (f"Enforce would {each}" for each in hold.status.would_do[:8])
        return policy.follow_halt(scene, Halt(reason, blocker.message), task, *would)
    if reason is BlockerReason.BUDGET:
        return policy.follow_budget(scene, hold, blocker, task)
    if reason is BlockerReason.TOO_MANY_DOWN:
        return policy.follow_too_many_down(scene, hold, blocker, task)
    if reason is BlockerReason.WINDOW:
        return policy.follow_window(scene, hold, blocker, task)
    if reason is BlockerReason.POD_DISRUPTION_BUDGET:
        return _kept_by_budget(hold, blocker)
    if blocker.until and reason in (BlockerReason.FINISHING, BlockerReason.CHECKPOINTING):
        return _given_time(hold, blocker, at(blocker.until))
    if reason in PROTECTIONS:
        return _protected(hold, blocker)
    other = scene.hold(blocker.name) if reason is BlockerReason.TURN else None
    if other and other.ready and STACK not in other.metadata.labels:
        return follow_hold(scene, other)
    subject = f"{blocker.kind.lower()}/{blocker.name}"
    here = link(subject, f"is in the way ({blocker.reason})", blocker.since, blocker.message)
    if reason in _ON_THE_NODE and (down := machine.not_ready(scene) or machine.silent(scene)):
        return down.after(here)
    cause = f"{task} waits for {blocker.kind} {blocker.name}"
    if not blocker.needs_person:
        return ends_at(here, Verdict.WAITING, cause, _deadline(hold))
    found = ends_at(here, Verdict.BLOCKED, cause, _deadline(hold))
    if blocker.kind == "Pod":
        namespace, _, name = blocker.name.partition("/")
        return found.offering(kubectl("see what keeps the pod there", "describe", "pod", name, namespace=namespace))
    return found


def _given_time(hold: NodeHold, blocker: Blocker, until: str) -> Finding:
    here = link(f"pod/{blocker.name}", f"has to leave, and is given time ({blocker.reason})", blocker.since)
    if blocker.cause is BlockerReason.FINISHING:
        cause = f"pod {blocker.name} may finish until {until}, so {work.name_of(hold)} waits"
        then = "If it still runs then, it is evicted. A job that has asked for notice gets that first."
    else:
        here.evidence.append(blocker.message)
        cause = f"the job of pod {blocker.name} is saving a checkpoint, so {work.name_of(hold)} waits"
        then = (
            f"The pod is evicted when all of the job's pods have answered their notice, and at the latest at {until}."
        )
    return ends_at(here, Verdict.WAITING, cause, then)


def _protected(hold: NodeHold, blocker: Blocker) -> Finding:
    namespace, _, name = blocker.name.partition("/")
    own = [each for each in hold.status.blockers if each.name == blocker.name and each.reason in PROTECTIONS]
    protections = [each.reason for each in own]
    says = f"has to leave, and is protected ({', '.join(protections)})"
    allow: dict[str, object] = {"allowEviction": {PROTECTIONS[each]: True for each in protections}}
    commands = [patch("let this hold evict all such pods, which ends their work", "nodehold", hold.name, allow)]
    if BlockerReason.DO_NOT_DISRUPT not in protections:
        does = "let only this pod be evicted, once its work is saved"
        commands.insert(0, kubectl(does, "annotate", "pod", name, f"{SAFE_TO_EVICT}=true", namespace=namespace))
    return ends_at(
        link(f"pod/{blocker.name}", says, blocker.since, *(each.message for each in own)),
        Verdict.BLOCKED,
        f"pod {blocker.name} is protected from eviction, so {work.name_of(hold)} waits",
        f"The drain goes on when the pod ends or its eviction is allowed. {_deadline(hold)}",
        *commands,
    )


def _kept_by_budget(hold: NodeHold, blocker: Blocker) -> Finding:
    namespace, _, name = blocker.name.partition("/")
    named = blocker.disruption_budget
    pod = link(f"pod/{blocker.name}", "has to leave, and its eviction is refused", blocker.since)
    budget = f"PodDisruptionBudget {namespace}/{named}" if named else "a PodDisruptionBudget"
    subject = f"poddisruptionbudget/{namespace}/{named}" if named else "poddisruptionbudget"
    return ends_at(
        link(subject, "allows no disruption", blocker.since, blocker.message),
        Verdict.BLOCKED,
        f"{budget} keeps pod {name} on {hold.spec.node}, so {work.name_of(hold)} waits",
        f"The eviction is tried until the budget allows it, as when another of its pods is ready. {_deadline(hold)}",
        kubectl("see what the budget needs", "get", "pdb", *([named] if named else []), namespace=namespace),
        kubectl("or override the budget, which ends the pod's work", "delete", "pod", name, namespace=namespace),
    ).after(pod)


def _deadline(hold: NodeHold) -> str:
    deadline = hold.status.deadline
    if deadline is None or hold.status.overdue:
        return "Nothing is forced."
    if hold.manual or hold.spec.evacuates:
        return f"At {at(deadline)} the hold is marked Overdue. Nothing is forced."
    then = f"{hold.spec.owner} may then release the hold without doing its work"
    return f"At {at(deadline)} the hold is marked Overdue, and {then}. Nothing is forced."
