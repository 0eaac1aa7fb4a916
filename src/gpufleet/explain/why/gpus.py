"""Explains a node, a GPU or a hold: why it takes no work, or that it is fine.

The `follow_named` functions read the cluster. The others decide from a snapshot, and also serve to explain pods.
"""

from contextlib import suppress
from dataclasses import replace

from gpufleet.api.checks import INCIDENT_SOURCE
from gpufleet.api.errors import FleetError
from gpufleet.api.gpunode import GPU, GPUNode, Incident, Subject
from gpufleet.api.health import Action, Health
from gpufleet.api.history import QUARANTINE_SOURCE
from gpufleet.api.lease import GPULease, server_label
from gpufleet.api.lookup import uuid_label
from gpufleet.api.names import Allocator
from gpufleet.api.nodehold import NodeHold, Scope
from gpufleet.api.recoveryplan import Need
from gpufleet.explain.why import checks, holds, policy, repairs, stacks
from gpufleet.explain.why.snapshot import MAX_EXAMPLES, NodeSnapshot, read_node_with_causes
from gpufleet.fleet.cards import has_device_plugin, is_virtual
from gpufleet.fleet.model import DeviceKey
from gpufleet.fleet.reader import Gap, Reader
from gpufleet.fleet.shares import sharing_problem, with_amounts
from gpufleet.fleet.why import machine
from gpufleet.fleet.why.finding import Finding, Verdict, at, counted, doubted, ends_at, first_of, link, some, unreadable
from gpufleet.kube.types.dra import DatedTaint
from gpufleet.operator.repair.triggers import need_of_incident
from gpufleet.vendors.common import pci_address

# Unless all of these kinds were read, a node or a GPU cannot be called fine.
_NEEDED = {"nodes", "gpunodes", "nodeholds", "pods", "gpustacks"}


async def follow_named_node(reader: Reader, name: str) -> Finding:
    snapshot = await read_node_with_causes(reader, name)
    if snapshot.node or snapshot.gpu_node or snapshot.holds:
        return judge_node(snapshot)
    if "nodes" in snapshot.unread:
        return unreadable(f"node {name}")
    raise FleetError(f"there is no node {name}; `kubectl get nodes` lists them")


async def follow_named_hold(reader: Reader, name: str) -> Finding:
    hold = await reader.get(NodeHold, name)
    if isinstance(hold, Gap):
        return unreadable(f"hold {name}")
    if hold is None:
        raise FleetError(f"there is no hold {name}. It may have been released; `kubectl get nodeholds` lists the rest")
    found = holds.follow_hold(await read_node_with_causes(reader, hold.spec.node), hold)
    # The command to release this hold comes before the one for a hold that it waits for.
    return replace(found, commands=tuple(sorted(found.commands, key=lambda command: command != policy.release(hold))))


async def follow_named_gpu(reader: Reader, name: str) -> Finding:
    """Explains the GPU with this UUID, NODE/INDEX, NODE/ADDRESS or NODE/UUID."""
    node, _, which = name.rpartition("/")
    if not (node := node or await _node_with(reader, which)):
        return unreadable("the GPUNodes")
    snapshot = await read_node_with_causes(reader, node)
    if "gpunodes" in snapshot.unread:
        return unreadable(f"the GPUNode {node}")
    gpu = _gpu_named(snapshot, which)
    if snapshot.allocator == Allocator.POOL:
        leases = await reader.sample(GPULease, labels=server_label(node))
        snapshot = replace(snapshot, leases=leases, unread=snapshot.unread | reader.unread)
    return judge_gpu(snapshot, gpu)


async def _node_with(reader: Reader, uuid: str) -> str:
    """Finds a GPU's node by the label on its GPUNode. Returns an empty name if the GPUNodes cannot be read."""
    labelled = await reader.sample(GPUNode, MAX_EXAMPLES, labels=uuid_label(uuid))
    names = [node.name for node in labelled if any(gpu.uuid.lower() == uuid.lower() for gpu in node.status.gpus)]
    if len(names) > 1:
        raise FleetError(f"{some(names)} all list a GPU {uuid}; name one, such as gpu/{names[0]}/{uuid}")
    if not names and "gpunodes" not in reader.unread:
        raise FleetError(f"no node has a GPU {uuid}; `gpufleet history` knows cards that were taken out")
    return names[0] if names else ""


def _gpu_named(snapshot: NodeSnapshot, name: str) -> GPU:
    address = ""
    with suppress(ValueError):
        address = pci_address.normalise(name)
    for index, gpu in enumerate(snapshot.gpus):
        if name.lower() in (str(index), gpu.uuid.lower()) or address == gpu.pci:
            return gpu
    known = some([f"{index} ({gpu.pci})" for index, gpu in enumerate(snapshot.gpus)], 16)
    raise FleetError(f"{snapshot.name} has no GPU {name}; " + (f"it has {known}" if known else "it reports none"))


def judge_node(snapshot: NodeSnapshot) -> Finding:
    return _judge_node(snapshot).noting(*_unknown_sources(snapshot), sharing_problem(snapshot.gpu_node))


def _unknown_sources(snapshot: NodeSnapshot) -> list[str]:
    return [f"the health source {name} cannot be read: {cause}" for name, cause in snapshot.unknown_sources.items()]


def _judge_node(snapshot: NodeSnapshot) -> Finding:
    name, node, cards = snapshot.name, snapshot.node, snapshot.cards
    has = f"has {counted(len(cards), 'GPU')}"
    if snapshot.users_known and (snapshot.allocator == Allocator.GPUFLEET or snapshot.vendor_slices):
        has += f", {sum(not card.devices.isdisjoint(snapshot.users) for card in cards)} in use"
    elif snapshot.allocator != Allocator.GPUFLEET:
        has += f", handed out by the {snapshot.allocator or 'vendor'}"
    here = link(f"node/{name}", has if cards else "lists no GPU")
    if found := node_troubles(snapshot):
        return found if found.chain and found.chain[0].subject == here.subject else found.after(here)
    if hidden := sorted(snapshot.unread & _NEEDED):
        return unreadable(f"nothing is wrong as far as can be seen, but its {some(hidden)}").after(here)
    if node and is_virtual(node):
        return ends_at(link(node, "is a virtual node"), Verdict.FINE, f"the site behind {name} answers")
    if cards:
        return ends_at(here, Verdict.FINE, f"{name} is open and {has}")
    if node and has_device_plugin(node, snapshot.gpu_resources):
        return ends_at(here, Verdict.FINE, f"{name} is open, with a device plugin")
    why = "has no GPU" if snapshot.gpu_node else "offers no GPU, and gpufleet does not report on it"
    return ends_at(here, Verdict.NOT_ABOUT_GPUS, f"{name} {why}")


def judge_gpu(snapshot: NodeSnapshot, gpu: GPU) -> Finding:
    users = with_amounts(snapshot.users_of(gpu), snapshot.shares_of(gpu))
    use = f"in use by {some(users)}" if users else ""
    notes = [
        f"{incident.title} was seen at {at(incident.last_seen)}, which needs no repair: {incident.message}"
        for incident in snapshot.incidents_of(gpu)
        if not incident.action.fences
    ]
    notes += _unknown_sources(snapshot)
    if found := follow_gpu(snapshot, gpu):
        return found.noting(use and f"it is still {use}", *notes)
    here = link(snapshot.subject(gpu), f"({gpu.model or gpu.vendor}, {gpu.pci}) is healthy" + (use and f", and {use}"))
    if not users:
        if found := closed(snapshot) or software_trouble(snapshot):
            return found.after(here).noting(*notes)
        if snapshot.users_known and (snapshot.allocating or snapshot.vendor_slices):
            use = "free"
        elif snapshot.allocator == Allocator.GPUFLEET:
            use = "handed out by gpufleet"
        else:
            use = f"handed out by the {snapshot.allocator}"
    queued = (f"NodeHold {hold.name} of {hold.spec.owner} is queued for it" for hold in snapshot.holds_on(gpu))
    healthy = ends_at(here, Verdict.FINE, f"{snapshot.title(gpu)} is healthy, and {use}")
    return doubted(healthy, snapshot.unread & _NEEDED).noting(*queued, *notes)


def node_troubles(snapshot: NodeSnapshot) -> Finding | None:
    """Returns the node's worst problem, with the others as notes. Faulty GPUs come first."""
    faulty = [gpu for gpu in snapshot.gpus if gpu.health.faulty or _taints_of(snapshot, gpu)]
    found = [
        repairs.follow_outage(snapshot),
        *(follow_gpu(snapshot, gpu) for gpu in faulty),
        closed(snapshot),
        *(holds.follow_hold(snapshot, hold) for hold in snapshot.holds),
        software_trouble(snapshot),
        *(follow_gpu(snapshot, gpu) for gpu in snapshot.gpus if gpu not in faulty),
    ]
    if not snapshot.gpu_node:
        found += [follow_device(snapshot, device) for device in _taints(snapshot)]
    return first_of(found)


def closed(snapshot: NodeSnapshot) -> Finding | None:
    """Returns what keeps new pods off the node, if anything does."""
    held = [holds.follow_hold(snapshot, hold) for hold in snapshot.closing_holds]
    down, cordon = machine.not_ready(snapshot), machine.cordoned(snapshot)
    # A node is expected to be down while it is drained and held.
    expected = any(hold.ready and hold.scope is Scope.NODE for hold in snapshot.holds)
    return first_of([*held, down, cordon] if expected else [down, *held, cordon])


def software_trouble(snapshot: NodeSnapshot) -> Finding | None:
    """Returns the first problem of the kubelet, gpufleet's pod, the vendor stack or a second allocator."""
    return (
        machine.not_ready(snapshot)
        or machine.silent(snapshot)
        or stacks.stack_trouble(snapshot)
        or machine.rival_allocator(snapshot)
    )


def follow_gpu(snapshot: NodeSnapshot, gpu: GPU) -> Finding | None:
    """Returns why the GPU takes no work, or None if the GPU itself is fit for work."""
    subject, title = snapshot.subject(gpu), snapshot.title(gpu)
    if outage := repairs.follow_outage(snapshot):
        return outage.after(link(subject, "is on a node that stopped answering"))
    if faults := snapshot.faults_of(gpu):
        return _follow_faults(snapshot, gpu, faults)
    if hold := next((hold for hold in snapshot.holds if hold.withdraws(gpu)), None):
        return holds.follow_hold(snapshot, hold).after(link(subject, "is withdrawn by a hold"))
    for driver, taint in _taints_of(snapshot, gpu):
        here = link(subject, f"is tainted by {driver}", taint.time_added, f"{taint.key}={taint.value}:{taint.effect}")
        return repairs.follow_fault(snapshot, gpu, here, None)
    healthy = gpu.health is Health.HEALTHY and not snapshot.silence
    if healthy and not gpu.reason:
        return None
    here = link(subject, "takes no work" if healthy else "is of unknown health", None, gpu.reason)
    if cause := software_trouble(snapshot):
        return cause.after(here)
    if gpu.untested:
        return checks.follow_untested(snapshot, gpu)
    if gpu.withdrawn and "nodeholds" not in snapshot.unread:
        then = "The node offers it again within seconds, once it has read the GPU's health."
        return ends_at(here, Verdict.WAITING, f"{title} is returning from a hold that was released", then)
    then = "The node keeps checking the GPU, and offers it again once that has changed."
    logs = map(machine.look_at, snapshot.agents[:1])
    return ends_at(here, Verdict.BLOCKED, f"{title} takes no work: {gpu.reason}", then, *logs)


def _follow_faults(snapshot: NodeSnapshot, gpu: GPU, faults: list[Incident]) -> Finding:
    """Follows the fault that a repair would treat. Those that only a person can cure come first if there is none."""
    for_a_person = [fault for fault in faults if need_of_incident(fault) is Need.INSPECT]
    to_repair = [fault for fault in faults if fault not in for_a_person]
    worst = max(to_repair or faults, key=lambda fault: (not fault.degraded, fault.action.severity))
    here = link(snapshot.subject(gpu), _describe_fault(snapshot, gpu, worst), worst.first_seen, worst.message)
    if to_repair:
        need = worst.action if worst.subject is Subject.GPU else Action.REBOOT
        found = repairs.follow_fault(snapshot, gpu, here, need)
    elif worst.source == QUARANTINE_SOURCE:
        found = repairs.follow_quarantine(snapshot, gpu, here, worst)
    elif worst.source == INCIDENT_SOURCE:
        found = checks.follow_failed_gpu(snapshot, gpu, here, worst.code)
    else:
        found = repairs.follow_inspection(snapshot, gpu, here, worst)
    quarantines = [fault for fault in faults if fault.source == QUARANTINE_SOURCE]
    for quarantine in (fault for fault in quarantines if fault is not worst):
        kept_out = repairs.follow_quarantine(snapshot, gpu, here, quarantine)
        found = found.noting(f"{kept_out.cause}: {quarantine.message}").offering(*kept_out.commands)
    rest = (fault for fault in for_a_person if fault is not worst and fault not in quarantines)
    others = (f"also look at {fault.where}: {fault.message}" for fault in rest)
    evacuation = next((hold for hold in snapshot.holds_on(gpu) if hold.spec.evacuates), None)
    if evacuation:
        return found.noting(holds.follow_hold(snapshot, evacuation).cause, *others)
    stays = worst.degraded and not (snapshot.policy and snapshot.policy.spec.jobs.degraded_finish_seconds is not None)
    return found.noting("no pod is evicted for a degraded GPU" if stays else "", *others)


def follow_device(snapshot: NodeSnapshot, device: DeviceKey) -> Finding | None:
    """Explains a vendor's device that is not in gpufleet's inventory. Returns None unless it is tainted."""
    if not (taint := _taints(snapshot).get(device)):
        return None
    (driver, name), evidence = device, f"{taint.key}={taint.value}:{taint.effect}"
    here = link(f"device/{snapshot.name}/{name}", "is tainted", taint.time_added, evidence)
    then = "Only that driver can remove the taint."
    return ends_at(here, Verdict.BLOCKED, f"{driver} has fenced {name} of {snapshot.name}", then)


def _taints(snapshot: NodeSnapshot) -> dict[DeviceKey, DatedTaint]:
    """Returns the first taint of each device that a vendor's driver has fenced."""
    devices = ((listing.spec.driver, device) for listing in snapshot.vendor_slices for device in listing.spec.devices)
    return {(driver, device.name): device.faults[0] for driver, device in devices if device.faults}


def _taints_of(snapshot: NodeSnapshot, gpu: GPU) -> list[tuple[str, DatedTaint]]:
    return [(device[0], taint) for device, taint in _taints(snapshot).items() if device in snapshot.devices_of(gpu)]


def _describe_fault(snapshot: NodeSnapshot, gpu: GPU, fault: Incident) -> str:
    state = "fenced" if snapshot.allocating else "faulty"
    if gpu.health is Health.DEGRADED:
        state = "degraded and fenced" if snapshot.allocating else "degraded"
    times = f", {fault.count} times" if fault.count > 1 else ""
    return f"({gpu.model or gpu.vendor}, {gpu.pci}) is {state}: {fault.title}{times}, which needs {fault.action.remedy}"
