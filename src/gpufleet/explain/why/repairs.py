"""Follows a faulty GPU to its repair, and on to what the repair waits for. No I/O."""

from dataclasses import replace

from gpufleet.api.gpunode import GPU, Incident, Subject
from gpufleet.api.health import Action
from gpufleet.api.recoveryplan import Remedy, plan_for
from gpufleet.api.repair import GPURepair, RepairPhase, Step
from gpufleet.explain.why import holds, policy, work
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.fleet.why import machine
from gpufleet.fleet.why.finding import Finding, Link, Verdict, at, counted, ends_at, gpufleet, kubectl, link, unreadable
from gpufleet.operator.repair.outage import find_outage, is_outage
from gpufleet.vendors.common.actions.reboot import REBOOT


def follow_fault(snapshot: NodeSnapshot, gpu: GPU, fault: Link, need: Action | None) -> Finding:
    """`fault` is the GPU's own link. `need` is None for a vendor's taint."""
    repair = next((found for found in snapshot.repairs if found.spec.pci == gpu.pci and not found.finished), None)
    if repair:
        return _follow_repair(snapshot, gpu, repair, snapshot.title(gpu)).after(fault)
    if snapshot.unread & {"gpurepairs", "gpurecoveryplans"}:
        return unreadable(f"{snapshot.title(gpu)} is faulty, and its repair").after(fault)
    if plan := plan_for(snapshot.plans, gpu, snapshot.labels):
        if down := machine.not_ready(snapshot):
            return down.after(fault)
        here = link(plan, "selects this GPU, and has opened no repair")
        then = "A running operator opens one within seconds, or after the time that an AMD GPU gets to reset itself."
        if need is None:
            then = "It opens one only for the taints that the plan lists."
        verdict = Verdict.WAITING if need else Verdict.BLOCKED
        return ends_at(here, verdict, f"{snapshot.title(gpu)} is faulty, and has no repair yet", then).after(fault)
    return _by_hand(snapshot, gpu, fault, need)


def follow_outage(snapshot: NodeSnapshot) -> Finding | None:
    """Explains what is done about a node that has stopped answering. Returns None if no plan can do anything."""
    down = machine.not_ready(snapshot)
    for repair in (repair for repair in snapshot.repairs if not repair.finished):
        attempt, gpu = repair.status.attempt, next((gpu for gpu in snapshot.gpus if gpu.pci == repair.spec.pci), None)
        if gpu and (down or (attempt and attempt.remote)) and any(map(is_outage, repair.status.faults)):
            return _follow_repair(snapshot, gpu, repair, f"node {snapshot.name}").after(*(down.chain if down else ()))
    plans = {gpu.pci: plan for gpu in snapshot.gpus if (plan := plan_for(snapshot.plans, gpu, snapshot.labels))}
    if down and snapshot.node and (outage := find_outage(snapshot.node, plans, snapshot.repairs, snapshot.holds)):
        then = f"If it is still NotReady at {at(outage.due_at)}, plan {plans[outage.pci].name} opens a repair."
        return replace(down, verdict=Verdict.WAITING, next=then)
    return None


def follow_inspection(snapshot: NodeSnapshot, gpu: GPU, fault: Link, incident: Incident) -> Finding:
    """Explains a fault that no reset or reboot cures."""
    cause = f"{snapshot.title(gpu)} has the fault {incident.title}, and a person should look at {incident.where}"
    then = "gpufleet runs no reset or reboot for it. The GPU returns to service when the fault has gone."
    found = _noting_vendor(snapshot, gpu, ends_at(fault, Verdict.BLOCKED, cause, then))
    drain = ("hold", snapshot.name, "--scope", "node", "--wait")
    return found.offering(gpufleet("drain the node, if the work needs that", *drain))


def follow_quarantine(snapshot: NodeSnapshot, gpu: GPU, fault: Link, incident: Incident) -> Finding:
    """Explains a card or a node that is kept out because it keeps failing."""
    of_node = incident.subject is Subject.NODE
    name = f"node/{snapshot.name}" if of_node else f"{snapshot.name}/{gpu.pci}"
    cause = f"{snapshot.name if of_node else snapshot.title(gpu)} keeps failing, and is quarantined"
    then = f"It takes no new work until a person returns it{'' if of_node else ', in this node or in any other'}."
    commands = (
        gpufleet("see its failures", "history", name),
        gpufleet("write the archive for the vendor", "bundle", name),
        gpufleet("return it to service", "return", name),
    )
    return _noting_vendor(snapshot, gpu, ends_at(fault, Verdict.BLOCKED, cause, then, *commands))


def _noting_vendor(snapshot: NodeSnapshot, gpu: GPU, found: Finding) -> Finding:
    """Says so if nothing fences the GPU."""
    if snapshot.left_to_vendor and "gpurecoveryplans" not in snapshot.unread:
        if not plan_for(snapshot.plans, gpu, snapshot.labels):
            found = found.noting("the vendor's allocator still hands it out, because no GPURecoveryPlan selects it")
        elif (stop := policy.halt_in(snapshot)) and stop.observing:
            found = found.noting(f"the vendor's allocator still hands it out: {stop.message}")
    return found


def _by_hand(snapshot: NodeSnapshot, gpu: GPU, fault: Link, need: Action | None) -> Finding:
    need = need or Action.RESET
    skips_reset = need is Action.RESET and bool(gpu.cannot_reset)
    remedies = {Action.REBOOT: "reboot the node", Action.REPLACE: "replace the card"}
    harsher = remedies.get(Action.REBOOT if skips_reset else need)
    cause = f"{snapshot.title(gpu)} is faulty, and no GPURecoveryPlan selects it"
    then = f"Nothing repairs it. Apply a plan, or {harsher or 'reset it'} by hand."
    found = ends_at(fault, Verdict.BLOCKED, cause, then)
    if skips_reset:
        found = found.noting(f"a reset cannot work: {gpu.cannot_reset}")
    check = "after the reset, check it and put it back"
    if held := next((hold for hold in snapshot.holds if hold.targets(gpu) and not hold.spec.evacuates), None):
        found = found.noting(holds.follow_hold(snapshot, held).cause)
        ready = held.ready and held.manual and not harsher
        if_done = f"{check}, if {held.spec.owner} is done with it"
        return found.offering(gpufleet(if_done, "release", held.name, "--check")) if ready else found
    if stop := policy.halt_in(snapshot):
        return found.noting(f"a hold would not start: {stop.message}")
    if harsher:
        return found.offering(gpufleet("drain the node first", "hold", snapshot.name, "--scope", "node", "--wait"))
    found = found.offering(gpufleet("free the GPU for a reset", "hold", snapshot.name, gpu.pci, "--wait"))
    # By the node's name, it would release other people's holds too.
    if snapshot.holds or "nodeholds" in snapshot.unread:
        return found
    return found.offering(gpufleet(check, "release", snapshot.name, "--check"))


def _follow_repair(snapshot: NodeSnapshot, gpu: GPU, repair: GPURepair, title: str) -> Finding:
    status = repair.status
    made = status.made
    since = status.since or (made[-1].finished_at if made else repair.metadata.creation_timestamp)
    tried = [f"{attempt.action} #{attempt.number}: {attempt.outcome}: {attempt.message}" for attempt in made[-3:]]
    if gpu.cannot_reset:
        tried.insert(0, f"a reset cannot work: {gpu.cannot_reset}")
    declined = [f"{past.action} cannot work: {past.message}" for past in status.attempts if past.declined_by]
    stop = policy.halt_in(snapshot)
    if stop and status.phase is RepairPhase.NEEDS_APPROVAL:
        here = link(repair, f"wants a {status.action}, which nothing has approved", since, *declined, *tried)
        found = policy.follow_halt(snapshot, stop, f"the {status.action} for {title}").after(here)
        approve = gpufleet(f"approve one {status.action}, which starts only after that", "approve", repair.name)
        return found.noting(f"the {status.action} also waits for approval").offering(approve)
    if status.phase is RepairPhase.NEEDS_APPROVAL:
        return ends_at(
            link(repair, f"wants a {status.action}, which nothing has approved", since, *declined, *tried),
            Verdict.BLOCKED,
            f"the {status.action} for {title} waits for approval",
            f"Once approved, gpufleet evicts what the {status.action} would disturb, runs it, and checks the GPU.",
            gpufleet(f"approve one {status.action}", "approve", repair.name),
        )
    reboot_may_cure = all(fault.need in REBOOT.cures for fault in status.faults)
    reason = REBOOT.why_impossible(snapshot.node) if snapshot.node else ""
    if status.phase is RepairPhase.NEEDS_REPLACEMENT and reboot_may_cure and reason:
        return ends_at(
            link(repair, "has no action left that can work", since, status.message, *tried),
            Verdict.BLOCKED,
            f"{title} needs a reboot by hand",
            f"{reason}. If the fault outlasts that, replace the card.",
            gpufleet("drain the node first", "hold", snapshot.name, "--scope", "node", "--wait"),
        )
    if status.phase is RepairPhase.NEEDS_REPLACEMENT:
        serial = f" (serial number {gpu.serial})" if gpu.serial else ""
        found = ends_at(
            link(repair, f"has given up after {counted(len(made), 'attempt')}", since, status.message, *tried),
            Verdict.BLOCKED,
            f"{title} needs replacement{serial}",
            "It stays fenced until the fault goes or another card takes its slot.",
            gpufleet("write the archive for the vendor", "bundle", f"{snapshot.name}/{gpu.pci}"),
            gpufleet("or try a reboot, which drains the node", "approve", repair.name, "--action", "reboot"),
        )
        if any(plan.name == repair.spec.plan and plan.spec.replace_node for plan in snapshot.plans):
            words = ("approve", repair.name, "--action", Remedy.REPLACE_NODE.value)
            return found.offering(gpufleet("or replace the whole machine", *words))
        return found
    if status.attempt:
        hold = snapshot.hold(status.attempt.name)
        if "nodeholds" in snapshot.unread:
            here = link(repair, f"has begun a {status.action}", status.attempt.started_at, status.message, *tried)
            return unreadable(f"{title} is faulty, and the hold for its repair").after(here)
        if hold is None or hold.ready:
            return work.attempt_of(snapshot, repair, *tried)
        here = link(repair, f"waits for the hold for its {status.action}", status.attempt.started_at, *tried)
        return holds.follow_hold(snapshot, hold).after(here)
    if stop and status.action and status.step in (None, Step.RETRY):
        here = link(repair, f"would run a {status.action}", since, status.message, *tried)
        return policy.follow_halt(snapshot, stop, f"the {status.action} for {title}").after(here)
    here = link(repair, f"is {status.phase or 'new'}", since, status.message, *tried)
    if status.phase is RepairPhase.NEEDS_INSPECTION and any(map(is_outage, status.faults)) and snapshot.silence:
        then = "Look at its power, console and kubelet. The repair ends when the node is Ready again."
        return ends_at(here, Verdict.BLOCKED, f"node {snapshot.name} is NotReady, and its repair has given up", then)
    if down := machine.not_ready(snapshot) or machine.silent(snapshot):
        return down.after(here)
    cause = f"the repair of {title}: {status.message or 'the operator has yet to look at it'}"
    if status.step or status.phase is None:
        return ends_at(here, Verdict.WAITING, cause, f"It goes on at {at(status.deadline)}." if status.deadline else "")
    return ends_at(
        here, Verdict.BLOCKED, cause, "", kubectl("see the plan", "describe", "gpurecoveryplan", repair.spec.plan)
    )
