"""Explains the work under a Ready hold: a repair's action, a firmware step or a stack's change. No I/O."""

from gpufleet.api.firmware import LOG_ANNOTATION, UPDATE_LABEL, GPUFirmwareUpdate, NodeAtWork, NodeStep, failure_of
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.repair import GPURepair, Step
from gpufleet.api.stack.labels import STACK
from gpufleet.explain.why import policy, stacks
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.fleet.why import machine
from gpufleet.fleet.why.finding import Finding, Verdict, at, ends_at, gpufleet, link
from gpufleet.vendors.common.repair_actions import RemoteAction, find_action

_FIRMWARE_STEPS = {
    NodeStep.STOPPED: "is stopped before",
    NodeStep.YIELD: "waits for a driver upgrade on",
    NodeStep.UNFIT: "waits for the health of",
    NodeStep.QUEUE: "waits for its turn on",
    NodeStep.DRAIN: "is draining",
    NodeStep.PREPARE: "is creating its Job for",
    NodeStep.START: "waits for its Job to start on",
    NodeStep.CANCEL: "is withdrawing its Job from",
    NodeStep.FLASH: "is flashing",
    NodeStep.CHECK: "is checking the GPUs of",
}


def name_of(hold: NodeHold) -> str:
    if STACK in hold.metadata.labels:
        return f"the stack's change of {hold.spec.node}"
    if UPDATE_LABEL in hold.metadata.labels:
        return f"the firmware update of {hold.spec.node}"
    if hold.spec.evacuates:
        return f"the move of pods off a faulty GPU of {hold.spec.node}"
    repairs = any(owner.kind == GPURepair.KIND.name for owner in hold.metadata.owner_references)
    return f"the {'repair' if repairs else 'hold'} on {hold.spec.node}"


def under(snapshot: NodeSnapshot, hold: NodeHold) -> Finding | None:
    if STACK in hold.metadata.labels:
        return stacks.stack_trouble(snapshot)
    for update in snapshot.updates:
        if update.metadata.uid == hold.metadata.labels.get(UPDATE_LABEL):
            entry = next((entry for entry in update.status.working if entry.node == snapshot.name), None)
            return _firmware_step(snapshot, update, entry) if entry else None
    return next((attempt_of(snapshot, repair) for repair in snapshot.repairs if repair.owns(hold)), None)


def attempt_of(snapshot: NodeSnapshot, repair: GPURepair, *evidence: str) -> Finding:
    """Explains a repair's attempt that no longer waits for its hold."""
    status = repair.status
    action = status.action or "repair"
    since = status.since or (status.attempt.started_at if status.attempt else None)
    here = link(repair, f"is running its {action}", since, status.message, *evidence)
    if status.step is Step.QUEUE and (stop := policy.halt_in(snapshot)):
        return policy.follow_halt(snapshot, stop, f"the {action}").after(here)
    target = f"GPU {repair.spec.pci} of {snapshot.name}"
    then = f"The GPU returns if it passes the check after the {action}."
    if isinstance(find_action(action, repair.spec.vendor), RemoteAction):
        target, then = f"node {snapshot.name}", "The repair ends when this machine, or a new one, shows healthy GPUs."
    limit = f" This step has until {at(status.deadline)}." if status.deadline else ""
    then += f" Otherwise the plan's next action follows.{limit}"
    return ends_at(here, Verdict.WAITING, f"a {action} for {target} is under way", then)


def _firmware_step(snapshot: NodeSnapshot, update: GPUFirmwareUpdate, entry: NodeAtWork) -> Finding:
    doing = f"{_FIRMWARE_STEPS[entry.step]} {snapshot.name}"
    progress = f"step {entry.step}; {update.status.done} of {update.status.total} nodes are done"
    here = link(update, f"{doing} ({progress})", entry.since, entry.message)
    # A halt keeps a node in Queue, or in Start without a deadline.
    waits_to_start = entry.step is NodeStep.QUEUE or (entry.step is NodeStep.START and not entry.deadline)
    if waits_to_start and (stop := policy.halt_in(snapshot)):
        return policy.follow_halt(snapshot, stop, "the flash").after(here)
    limit = f" This step has until {at(entry.deadline)}." if entry.deadline and not entry.overdue else ""
    then = f"The node reopens when it has been flashed and its GPUs pass their check.{limit}"
    if entry.overdue:
        then = "The step has overrun its time. A flash is never interrupted, so the node stays held until the pod ends."
    verdict = Verdict.BLOCKED if entry.overdue else Verdict.WAITING
    pods = [pod for pod in snapshot.pods if pod.metadata.labels.get(UPDATE_LABEL) == update.metadata.uid]
    looks = (machine.look_at(pod) for pod in pods[:1])
    return ends_at(here, verdict, f"firmware update {update.name} {doing}", then, *looks)


def failed_flash(hold: NodeHold) -> Finding:
    log = hold.metadata.annotations.get(LOG_ANNOTATION, "").splitlines()[-5:]
    update = f"{GPUFirmwareUpdate.KIND.name.lower()}/{hold.spec.owner.partition('/')[2]}"
    return ends_at(
        link(update, f"failed on {hold.spec.node}", None, failure_of(hold), *log),
        Verdict.BLOCKED,
        f"the firmware update of {hold.spec.node} failed: {failure_of(hold)}",
        "The node stays closed until a person has looked at its GPUs and releases it.",
        gpufleet("reopen the node, once its GPUs are known to be sound", "release", hold.name),
    )
