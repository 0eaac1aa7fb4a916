"""Explains a pod that has a node: why it does not start, whether its GPUs are at risk, or why it ended. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from gpufleet.api.gpunode import GPU, Incident, Subject
from gpufleet.api.lookup import HOLD_ANNOTATION
from gpufleet.api.nodehold import NodeHold, Priority
from gpufleet.api.notice import NOTICE_ANNOTATION
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.explain.why import gpus, holds
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.fleet.shares import amount_of_pod
from gpufleet.fleet.users import claim_keys
from gpufleet.fleet.why import machine
from gpufleet.fleet.why.finding import (
    Finding,
    Verdict,
    at,
    counted,
    doubted,
    ends_at,
    first_of,
    kubectl,
    link,
    some,
    unreadable,
)
from gpufleet.kube.types.core import CoreEvent
from gpufleet.kube.types.dra import AllocatedDevice, ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.support.kubernetes_messages import waits_for_an_earlier_claim
from gpufleet.vendors.registry import VENDOR_DRIVERS, gives_gpu_access

# Without any one of these kinds, a fault or a hold could go unseen.
TELLING = frozenset({"gpunodes", "nodeholds", "resourceclaims"})
# Times in the API are whole seconds, from different clocks.
_ROUNDING = timedelta(seconds=2)
_RETRIED = "The kubelet keeps trying."


def follow_eviction(snapshot: NodeSnapshot | None, key: str, event: CoreEvent) -> Finding:
    """Explains an eviction. `snapshot` is that of the hold's node, or None if the hold no longer exists."""
    name = event.metadata.annotations.get(HOLD_ANNOTATION, "")
    here = link(f"pod/{key}", "was evicted", event.time)
    then = "If the pod has a controller, that creates a new pod. A bare pod is not recreated."
    hold = snapshot.hold(name) if snapshot else None
    created = hold.metadata.creation_timestamp if hold else None
    if not (snapshot and hold and created and created <= event.time + _ROUNDING):
        return Finding(Verdict.ENDED, event.message, (here, link(f"nodehold/{name}", "has since been released")), then)
    held = holds.link_of(hold)
    if hold.spec.priority is Priority.REPAIR:
        incidents = [incident for gpu in filter(hold.targets, snapshot.gpus) for incident in snapshot.incidents_of(gpu)]
        held.evidence += [incident.message for incident in incidents[:2]]
    found = Finding(Verdict.ENDED, event.message, (here, held), then)
    return found.noting(f"now {holds.follow_hold(snapshot, hold).cause}")


def follow_bound(
    snapshot: NodeSnapshot, pod: Pod, claims: Sequence[ResourceClaim], events: Sequence[CoreEvent]
) -> Finding:
    phase = "Terminating" if pod.deleting else pod.status.phase
    since = pod.status.start_time or pod.metadata.creation_timestamp
    here = link(pod, f"is {phase} on {snapshot.name}", None if pod.deleting or pod.finished else since)
    if pod.finished:
        return _finished(snapshot, pod).after(here)
    if down := machine.not_ready(snapshot):
        return down.after(here)
    if pod.deleting:
        return _terminating(snapshot, pod).after(here)
    devices = [device for claim in claims for device in claim.devices]
    allocated = [snapshot.gpu_of(device.driver, device.device) for device in devices]
    own = [gpu for gpu in snapshot.gpus if gpu in allocated]
    started = any(not container.state.waiting or container.restart_count for container in pod.container_statuses)
    refusal = next((event for event in reversed(events) if event.reason == "FailedPrepareDynamicResources"), None)
    if refusal and not started and not _fails_to_start(pod):
        return _unprepared(snapshot, pod, own, claims, refusal).after(here)
    if found := threat_to(snapshot, pod, own):
        return found.after(here)
    notes = app_faults(snapshot, pod, own)
    if pod.ready and (nearby := _fault_under_vendor(snapshot, pod, own, devices)):
        return nearby.after(here).noting(*notes)
    notes = notes or ([] if claims else _faults_nearby(snapshot, pod))
    if notice := pod.metadata.annotations.get(NOTICE_ANNOTATION):
        notes.append(f"its job has been given notice of an eviction: {notice}")
    if pod.ready:
        found = ends_at(here, Verdict.FINE, _how_it_runs(snapshot, pod, own, devices)).noting(*notes)
    else:
        found = _unready(pod, events, notes)
    return doubted(found, snapshot.unread & TELLING) if _asks_for_gpus(snapshot, pod) else found


def threat_to(snapshot: NodeSnapshot, pod: Pod, own: Sequence[GPU]) -> Finding | None:
    """Returns a fault of one of the pod's `own` GPUs, or a hold that needs the pod to leave."""
    # What happens to the pod matters more to its owner than what happens to the GPU afterwards.
    moving = (hold for hold in snapshot.holds if hold.spec.evacuates and _waits_for(hold, pod))
    threats: list[Finding | None] = [holds.follow_hold(snapshot, hold, pod.key) for hold in moving]
    threats += [gpus.follow_gpu(snapshot, gpu) for gpu in own if snapshot.faults_of(gpu)]
    for hold in snapshot.holds:
        if _waits_for(hold, pod) or (not hold.admitted and any(map(hold.targets, own))):
            threats.append(holds.follow_hold(snapshot, hold, pod.key))
    return first_of(threats) or first_of(gpus.follow_gpu(snapshot, gpu) for gpu in own)


def app_faults(snapshot: NodeSnapshot, pod: Pod, own: Sequence[GPU]) -> list[str]:
    """Describes incidents during the pod's life that may have ended its processes, on `own` GPUs or else on any."""
    start, status = pod.status.start_time, snapshot.gpu_node.status if snapshot.gpu_node else None
    if not (start and status and (own or _asks_for_gpus(snapshot, pod))):
        return []
    exits = filter(None, (container.state.terminated for container in pod.container_statuses if pod.finished))
    end = max((exit.finished_at for exit in exits if exit.finished_at), default=None)
    return [
        f"{incident.title} hit {snapshot.title(gpu)} at {at(incident.last_seen)}, while the pod ran: {incident.message}"
        for incident in (*status.incidents, *status.history)
        for gpu in own or snapshot.gpus
        if not _in_other_partition(snapshot, pod, incident)
        if gpu.suffers(incident) and incident.last_seen >= start and not (end and incident.first_seen > end + _ROUNDING)
    ][:3]


def _in_other_partition(snapshot: NodeSnapshot, pod: Pod, incident: Incident) -> bool:
    """Returns whether the error was contained in a MIG device that the pod is known not to have."""
    claims = (claim for claim in snapshot.claims if claim.key in claim_keys(pod))
    own = {device.device for claim in claims for device in claim.devices}
    return bool(own and incident.part) and incident.subject is Subject.GPU and incident.part not in own


def _waits_for(hold: NodeHold, pod: Pod) -> bool:
    return any(blocker.name == pod.key for blocker in hold.status.blockers)


def _asks_for_gpus(snapshot: NodeSnapshot, pod: Pod) -> bool:
    by_plugin = any(gives_gpu_access(name, snapshot.gpu_resources) for name in pod.extended_resources)
    return by_plugin or bool(pod.spec.resource_claims)


def _fails_to_start(pod: Pod) -> bool:
    """Returns whether a container waits for a bad reason, such as an image that cannot be pulled."""
    container = machine.troubled_container(pod)
    return bool(container and container.state.waiting and container.state.waiting.reason not in machine.STARTING)


def _fault_under_vendor(
    snapshot: NodeSnapshot, pod: Pod, own: Sequence[GPU], devices: Sequence[AllocatedDevice]
) -> Finding | None:
    """Returns a fault of any GPU on a vendor's node. The pod may have that GPU, or the repair may evict the pod."""
    drivers = {device.driver for device in devices}
    has_local_gpu = not drivers.isdisjoint(VENDOR_DRIVERS) if drivers else _asks_for_gpus(snapshot, pod)
    for gpu in snapshot.gpus if has_local_gpu and snapshot.left_to_vendor else ():
        if (faults := snapshot.faults_of(gpu)) and (found := gpus.follow_gpu(snapshot, gpu)):
            risk = "the pod runs on another GPU, but the repair may evict it" if own else "the pod may be using it"
            if not any(fault.action.needs_repair and not fault.degraded for fault in faults) and own:
                continue
            cause = f"{snapshot.title(gpu)} is faulty ({faults[0].title}), and {risk}"
            return replace(found, cause=cause).noting(found.cause)
    return None


def _faults_nearby(snapshot: NodeSnapshot, pod: Pod) -> list[str]:
    """Describes the node's faults. A device plugin may have given the pod any GPU, even an already faulty one."""
    return [
        f"{snapshot.title(gpu)}, which it may have, is faulty: {fault.message}"
        for gpu in (snapshot.gpus if _asks_for_gpus(snapshot, pod) else ())
        for fault in snapshot.faults_of(gpu)
    ][:3]


def _unready(pod: Pod, events: Sequence[CoreEvent], notes: Sequence[str]) -> Finding:
    """Explains a pod that is not ready although its GPUs are in service. `notes` are faults that may have hit it."""
    container, here = machine.troubled_container(pod), machine.unready(pod)
    warnings = [event.message for event in events if event.type == "Warning" and event.reason != "FailedScheduling"]
    warning = warnings[-1] if warnings else ""
    if warning and warning not in here.evidence:
        here.evidence.append(warning)
    cause = f"its {machine.trouble_of(container)}" if container else "its kubelet has yet to start it"
    starting = not (warning or (container and container.restart_count) or _fails_to_start(pod))
    verdict = Verdict.WAITING if starting else Verdict.UNKNOWN if notes else Verdict.NOT_ABOUT_GPUS
    return ends_at(here, verdict, cause, _RETRIED, machine.look_at(pod)).noting(*notes)


def _how_it_runs(snapshot: NodeSnapshot, pod: Pod, own: Sequence[GPU], devices: Sequence[AllocatedDevice]) -> str:
    if own:
        names = [
            snapshot.subject(gpu).removeprefix("gpu/") + amount_of_pod(pod.key, snapshot.shares_of(gpu)) for gpu in own
        ]
        return f"it runs on healthy GPUs: {some(names, 8)}"
    if pooled := [device for device in devices if device.driver == POOL_DRIVER]:
        return f"it runs with {counted(len(pooled), 'GPU')} of pool {pooled[0].pool}"
    if devices or _asks_for_gpus(snapshot, pod):
        return "it runs and is ready, but gpufleet does not know the health of its devices"
    return "it runs, and asks for no GPU"


def _finished(snapshot: NodeSnapshot, pod: Pod) -> Finding:
    if pod.status.phase == "Succeeded":
        return Finding(Verdict.FINE, "it has finished")
    container = machine.troubled_container(pod)
    cause = pod.status.message or (f"its {machine.trouble_of(container)}" if container else "it has failed")
    return Finding(Verdict.ENDED, cause, commands=(machine.look_at(pod),)).noting(*app_faults(snapshot, pod, ()))


def _terminating(snapshot: NodeSnapshot, pod: Pod) -> Finding:
    target = pod.condition("DisruptionTarget")
    for hold in snapshot.holds:
        if target.status != "Unknown" and _waits_for(hold, pod):
            cause = f"NodeHold {hold.name} of {hold.spec.owner} evicts it from {snapshot.name}"
            return ends_at(holds.link_of(hold), Verdict.ENDED, cause, "It has its grace period to end.")
    by = f": {target.message}" if target.message else ""
    finalizers = f", and for the finalizer {some(pod.metadata.finalizers)}" if pod.metadata.finalizers else ""
    return Finding(Verdict.WAITING, f"it is being deleted{by}", next=f"It waits for its containers to end{finalizers}.")


def _unprepared(
    snapshot: NodeSnapshot, pod: Pod, own: Sequence[GPU], claims: Sequence[ResourceClaim], refusal: CoreEvent
) -> Finding:
    named = [claim for claim in claims if claim.name in refusal.message] or claims
    subject = named[0] if named else f"node/{snapshot.name}"
    says = "is allocated, and the kubelet cannot prepare it" if named else "cannot prepare its claim"
    here = link(subject, says, refusal.metadata.creation_timestamp, refusal.message)
    if own and (found := first_of(gpus.follow_gpu(snapshot, gpu) for gpu in own) or gpus.software_trouble(snapshot)):
        then = (
            "so that its replacement gets another GPU" if pod.metadata.owner_references else "which nothing recreates"
        )
        again = kubectl(f"or delete the pod, {then}", "delete", "pod", pod.name, namespace=pod.metadata.namespace)
        return found.after(here).offering(again)
    if waits_for_an_earlier_claim(refusal.message):
        then = "The kubelet tries again, and succeeds once that claim's pod has been cleaned up."
        return ends_at(here, Verdict.WAITING, "its GPU still belongs to an earlier claim", then)
    if snapshot.unread and not own:
        return unreadable(f"its claim is not prepared, and the state of {snapshot.name}").after(here)
    cause = f"its claim cannot be prepared on {snapshot.name}: {refusal.message}"
    return ends_at(here, Verdict.BLOCKED, cause, _RETRIED, machine.look_at(pod))
