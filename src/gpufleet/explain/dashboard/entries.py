"""Turns repairs, checks, histories, incidents, holds and pending pods into the rows of the page's lists. No I/O."""

from datetime import datetime

import msgspec

from gpufleet.api.checks import GPUCheckRun, RunPhase
from gpufleet.api.gpunode import GPUNode, Subject
from gpufleet.api.health import Action
from gpufleet.api.history import GPUHistory
from gpufleet.api.meta import is_true
from gpufleet.api.nodehold import HoldPhase, NodeHold, Scope
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.api.repair import GPURepair
from gpufleet.explain.check_runs import OUTCOME_SHOWN, check_status
from gpufleet.fleet.why.finding import counted
from gpufleet.kube.types.pod import Pod, PodSpec, PodStatus
from gpufleet.vendors.registry import is_gpu_resource

UNSCHEDULED_PODS = "spec.nodeName=,status.phase=Pending"


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One row of a panel. A click on it runs `why` for `subject`."""

    panel: str
    name: str
    subject: str
    title: str
    detail: str
    phase: str
    message: str
    since: datetime | None
    # Whether it waits for a person.
    urgent: bool = False
    ended: bool = False
    node: str = ""
    # The node's GPUs that it is about, by address or UUID. Empty for all of them.
    gpus: tuple[str, ...] = ()
    # Shown beside the message.
    note: str = ""
    # A lower number is higher in the list, whatever the age.
    order: int = 0

    def expired(self, now: datetime) -> bool:
        return self.ended and (self.since is None or now - self.since > OUTCOME_SHOWN)


def repair_entry(repair: GPURepair) -> Entry:
    spec, status = repair.spec, repair.status
    return Entry(
        panel="repairs",
        name=repair.name,
        subject=f"gpu/{spec.node}/{spec.pci}",
        title=spec.node,
        detail=spec.pci,
        phase=status.phase or "New",
        message=status.message,
        since=status.finished_at if repair.finished else repair.metadata.creation_timestamp,
        urgent=bool(status.phase and status.phase.needs_person),
        ended=repair.finished,
        node=spec.node,
        gpus=(spec.pci,),
    )


def check_entry(run: GPUCheckRun) -> Entry | None:
    if not (found := check_status(run)):
        return None
    return Entry(
        panel="checks",
        name=run.name,
        subject=f"check/{run.spec.node}",
        title=", ".join(found.nodes),
        detail=found.check,
        phase=found.phase,
        message=found.message,
        since=found.finished_at or run.metadata.creation_timestamp,
        urgent=found.phase == RunPhase.FAILED,
        ended=run.finished,
        node=run.spec.node,
        gpus=run.spec.devices,
    )


def failing_entry(history: GPUHistory) -> Entry | None:
    """Returns None for a card or a node that is no longer in the cluster."""
    spec = history.spec
    if spec.removed or not spec.state:
        return None
    return Entry(
        panel="failing",
        name=history.name,
        subject=spec.place if spec.of_node else f"gpu/{spec.place}",
        title=spec.node,
        detail=spec.pci or "the whole node",
        phase=spec.state,
        message=spec.message,
        since=max((entry.time for entry in spec.entries if entry.failed or spec.of_node), default=None),
        urgent=True,
        node=spec.node,
        gpus=() if spec.of_node else (spec.pci,),
        note=spec.serial and f"Serial number {spec.serial}",
    )


def degraded_entries(gpu_node: GPUNode) -> list[Entry]:
    """Returns a row for each degraded incident, and for each bad reading that is only reported, such as lost power."""
    entries = []
    for incident in gpu_node.status.incidents:
        if incident.degraded or (incident.action is Action.NONE and not incident.logged):
            gpus = tuple(gpu.pci for gpu in gpu_node.status.gpus if gpu.suffers(incident))
            of_gpu = incident.subject is Subject.GPU and gpus == (incident.pci,)
            entry = Entry(
                panel="degraded",
                name="/".join((gpu_node.name, *incident.key)),
                subject=f"gpu/{gpu_node.name}/{incident.pci}" if of_gpu else f"node/{gpu_node.name}",
                title=gpu_node.name,
                detail=incident.where,
                phase="Degraded",
                message=f"{incident.title}: {incident.message}",
                since=incident.began or incident.first_seen,
                node=gpu_node.name,
                gpus=gpus,
                note=f"No new work goes to {counted(len(gpus), 'GPU')}." if gpus and incident.action.fences else "",
            )
            entries.append(entry)
    return entries


def hold_entry(hold: NodeHold) -> Entry:
    spec, status = hold.spec, hold.status
    overdue = is_true(status.conditions, "Overdue")
    return Entry(
        panel="holds",
        name=hold.name,
        subject=f"hold/{hold.name}",
        title=spec.node,
        detail=spec.owner,
        phase="Overdue" if overdue else status.phase or HoldPhase.QUEUED,
        message=spec.reason or hold.name,
        since=hold.metadata.creation_timestamp,
        urgent=overdue,
        node=spec.node,
        gpus=spec.devices if hold.scope is Scope.DEVICES else (),
        note=f"Waits for {status.blockers[0]}" if status.blockers else "",
    )


def pending_entry(pod: Pod) -> Entry | None:
    """Returns None for a pod that has no ResourceClaim and asks for no GPU."""
    if not _may_want_gpu(pod):
        return None
    return Entry(
        panel="pending",
        name=pod.key,
        subject=f"pod/{pod.key}",
        title=pod.name,
        detail=pod.metadata.namespace,
        phase="Pending",
        message=pod.condition("PodScheduled").message,
        since=pod.metadata.creation_timestamp,
    )


def shrink_pending(pod: Pod) -> None:
    pod.metadata.labels, pod.metadata.annotations, pod.metadata.owner_references = {}, {}, ()
    if not _may_want_gpu(pod):
        pod.spec, pod.status = PodSpec(), PodStatus()


def _may_want_gpu(pod: Pod) -> bool:
    asks = any(is_gpu_resource(name) or name.startswith(f"{POOL_DRIVER}/") for name in pod.extended_resources)
    return asks or bool(pod.spec.resource_claims)
