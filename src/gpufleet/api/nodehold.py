"""NodeHold: a request to take a node, or some of its GPUs, out of service."""

from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec import Meta, Struct, field

from gpufleet.api.budgets import Priority as Priority
from gpufleet.api.fleetpolicy import AllowEviction, HaltReason
from gpufleet.api.gpunode import GPU
from gpufleet.api.meta import MAX_NODES, Conditions, Kind, Manifest, Model, Object, Time, doc, is_true, rule
from gpufleet.api.names import API_VERSION, OBJECT_NAME_PATTERN
from gpufleet.api.reasons import Ends, Reason

MAX_CHECK_SECONDS = 3600
MAX_DEADLINE_SECONDS = 30 * 24 * 3600
OVERDUE = "Overdue"
UNIT_PATTERN = r"^[a-zA-Z0-9][-a-zA-Z0-9:_.@]*\.service$"
HostUnit = Annotated[str, Meta(max_length=255, pattern=UNIT_PATTERN)]


class Scope(StrEnum):
    CLOSE = "Close"
    DEVICES = "Devices"
    GPUS = "GPUs"
    NODE = "Node"


class HoldPhase(StrEnum):
    QUEUED = "Queued"
    DRAINING = "Draining"
    READY = "Ready"


class Evacuation(StrEnum):
    """The state of a faulty GPU whose pods are to move to healthy ones."""

    # It cannot work.
    FAILED = "Failed"
    # Work on it may still go on.
    DEGRADED = "Degraded"


class NoticeCause(StrEnum):
    """Why a job's pods are to be evicted. Jobs read these words."""

    GPU_FAILED = "GPUFailed"
    GPU_DEGRADED = "GPUDegraded"
    REPAIR = "Repair"
    MANUAL = "Manual"
    ROLLOUT = "Rollout"


class Treatment(StrEnum):
    """What was done to a GPU before it is checked."""

    NONE = "none"
    RESET = "reset"
    REFLASH = "reflash"


class Check(Model):
    """Asks the node to open the held GPUs again and judge them. It answers in its GPUNode."""

    id: Annotated[str, doc("A new id asks for a new check.", min_length=1, max_length=63)]
    after: Annotated[Treatment, doc("What was done, and ended without error.")] = Treatment.NONE
    since: Annotated[Time | None, doc("When that ended, by the node's clock. Later faults fail the check.")] = None
    settle_seconds: Annotated[int, doc("How long the GPUs must stay healthy.", ge=0, le=3600)] = 5
    timeout_seconds: Annotated[int, doc("How long they may take to answer.", ge=1, le=MAX_CHECK_SECONDS)] = 120


def _immutable(name: str) -> Manifest:
    return {
        "rule": f"has(self.{name}) == has(oldSelf.{name}) && (!has(self.{name}) || self.{name} == oldSelf.{name})",
        "message": "cannot be changed: create another hold",
        "fieldPath": f".{name}",
    }


_ADDRESS_OR_UUID = r"^([0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]|[A-Za-z0-9][-_.A-Za-z0-9]*)$"
_GPUName = Annotated[str, Meta(max_length=128, pattern=_ADDRESS_OR_UUID)]


class HoldGroup(Struct, frozen=True):
    """Holds of one owner that are admitted at the same moment, such as those on the nodes of one job."""

    name: Annotated[str, doc("The same in all of them.", min_length=1, max_length=63)]
    size: Annotated[
        int, doc("How many nodes they hold. They wait a minute for any that are missing.", ge=2, le=MAX_NODES)
    ]


class NodeHoldSpec(Model):
    RULES: ClassVar = (
        *map(_immutable, ("node", "owner", "scope", "devices", "evacuates")),
        {
            "rule": "(self.scope == 'Devices') == (has(self.devices) && size(self.devices) > 0)",
            "message": "is required for scope Devices, and not allowed for any other",
            "fieldPath": ".devices",
        },
        {
            "rule": "!has(self.check) || self.scope != 'Close'",
            "message": "is not allowed for scope Close, which holds no GPU",
            "fieldPath": ".check",
        },
        {
            "rule": "!has(self.reboots) || !self.reboots || self.scope == 'Node'",
            "message": "needs scope Node",
            "fieldPath": ".reboots",
        },
        {
            "rule": "!has(self.evacuates) || (self.scope == 'Devices' && !has(self.check))",
            "message": "needs scope Devices, and allows no check",
            "fieldPath": ".evacuates",
        },
        rule(
            ".nodeDown", "!has(self.nodeDown) || !self.nodeDown || has(self.reboots) && self.reboots", "needs reboots"
        ),
        rule(
            ".poweredOff",
            "!has(self.poweredOff) || !self.poweredOff || has(self.nodeDown) && self.nodeDown",
            "needs nodeDown",
        ),
    )
    node: Annotated[str, doc("The node's name.", max_length=253, pattern=OBJECT_NAME_PATTERN)]
    owner: Annotated[str, doc("Who placed the hold. Owners of one priority take turns.", min_length=1, max_length=320)]
    scope: Annotated[Scope, doc("What is closed, and who is evicted.")]
    reason: Annotated[str, doc("Why the hold was placed.", max_length=1024)] = ""
    devices: Annotated[
        tuple[_GPUName, ...], doc("For scope Devices: the GPUs, by UUID or PCI address.", max_length=64)
    ] = ()
    priority: Annotated[Priority, doc("Its place in the queue for the budget.")] = Priority.MANUAL
    deadline_seconds: Annotated[
        int, doc("How long it may be Queued, and then Draining, before it is Overdue.", ge=1, le=MAX_DEADLINE_SECONDS)
    ] = 1800
    check: Check | None = None
    fenced_by_owner: Annotated[
        bool, doc("For scope Devices: the owner's DeviceTaintRules withdraw them from a vendor's DRA driver.")
    ] = False
    reboots: Annotated[
        bool, doc("For scope Node: the owner will reboot it, so host processes and DaemonSets do not block.")
    ] = False
    node_down: Annotated[
        bool,
        doc("The owner will stop the machine from outside. While it is NotReady, evicted pods are not waited for."),
    ] = False
    powered_off: Annotated[
        bool,
        doc("The owner has seen that the machine is off or gone. The out-of-service taint then releases its pods."),
    ] = False
    when_idle: Annotated[
        bool, doc("It evicts nobody, and stays Queued until no pod would have to leave. New pods may still come.")
    ] = False
    evacuates: Annotated[
        Evacuation | None,
        doc("It only evicts the pods that claim these faulty GPUs. It never widens, and Ready does not allow work."),
    ] = None
    host_units: Annotated[
        tuple[HostUnit, ...],
        doc("The host's systemd services that the owner will stop, so their processes do not block.", max_length=16),
    ] = ()
    allow_eviction: Annotated[
        AllowEviction, doc("The kinds of protected pod that this hold may evict, beside those the FleetPolicy allows.")
    ] = field(default_factory=AllowEviction)
    group: HoldGroup | None = None


class BlockerReason(Reason):
    """Why a hold waits. When the FleetPolicy stops it, the blocker has a `HaltReason` instead."""

    # These two wait for other holds or nodes, which may in turn need a person. `why` and `plan` follow them.
    BUDGET = "Budget", Ends.BY_ITSELF
    TURN = "Turn", Ends.BY_ITSELF

    WINDOW = "Window", Ends.BY_ITSELF
    FINISHING = "Finishing", Ends.BY_ITSELF
    CHECKPOINTING = "Checkpointing", Ends.BY_ITSELF
    EVICTING = "Evicting", Ends.BY_ITSELF
    PAUSING = "Pausing", Ends.BY_ITSELF
    STOPS_LAST = "StopsLast", Ends.BY_ITSELF
    POSTPONED = "Postponed", Ends.BY_ITSELF
    ACTION_RUNNING = "ActionRunning", Ends.BY_ITSELF
    RESERVED = "Reserved", Ends.BY_ITSELF
    LEASED = "Leased", Ends.BY_ITSELF
    SERVING = "Serving", Ends.BY_ITSELF
    AWAITING_NODE = "AwaitingNode", Ends.BY_ITSELF
    CLOSING = "Closing", Ends.BY_ITSELF

    DO_NOT_DISRUPT = "DoNotDisrupt", Ends.BY_A_PERSON
    UNMANAGED = "Unmanaged", Ends.BY_A_PERSON
    EMPTY_DIR = "EmptyDir", Ends.BY_A_PERSON
    POD_DISRUPTION_BUDGET = "PodDisruptionBudget", Ends.BY_A_PERSON
    EVICTION_FAILED = "EvictionFailed", Ends.BY_A_PERSON
    CANNOT_EVICT = "CannotEvict", Ends.BY_A_PERSON
    IN_USE = "InUse", Ends.BY_A_PERSON
    HAS_GPU_OPEN = "HasGPUOpen", Ends.BY_A_PERSON
    SERVER_RUNNING = "ServerRunning", Ends.BY_A_PERSON
    NODE_NOT_READY = "NodeNotReady", Ends.BY_A_PERSON
    TOO_MANY_DOWN = "TooManyDown", Ends.BY_A_PERSON
    NO_GPU_NODE = "NoGPUNode", Ends.BY_A_PERSON
    NO_SUCH_NODE = "NoSuchNode", Ends.BY_A_PERSON
    NO_SUCH_GPU = "NoSuchGPU", Ends.BY_A_PERSON
    NOT_WITHDRAWN = "NotWithdrawn", Ends.BY_A_PERSON
    UNREADABLE = "Unreadable", Ends.BY_A_PERSON


# The reasons of a hold that is in the budget's queue.
BUDGET_WAITS = (BlockerReason.BUDGET, BlockerReason.TOO_MANY_DOWN)
# The reasons for which a pod is protected from eviction, each with the field of `spec.allowEviction` that lifts it.
PROTECTIONS: dict[str, str] = {
    BlockerReason.DO_NOT_DISRUPT: "doNotDisrupt",
    BlockerReason.UNMANAGED: "unmanaged",
    BlockerReason.EMPTY_DIR: "emptyDir",
}


class Blocker(Model):
    """Something that a hold waits for."""

    kind: Annotated[
        str, doc("Pod, ResourceClaim, Process, Node, GPU, GPUNode, NodeHold, GPULease, PoolClient or FleetPolicy.")
    ]
    name: Annotated[str, doc("Which one, as name or namespace/name.")]
    reason: Annotated[str, doc("Why it blocks, in one word.")]
    message: Annotated[str, doc("What happens next, or what a person can do.")]
    since: Annotated[Time | None, doc("When it was first seen to block.")] = None
    disruption_budget: Annotated[str, doc("The PodDisruptionBudget that refused the pod's eviction.")] = ""
    until: Annotated[Time | None, doc("When the window opens, or the pod's time to finish or to save is over.")] = None
    budget: Annotated[int | None, doc("The index of the entry in the FleetPolicy's `budgets` that is used up.")] = None

    @property
    def cause(self) -> BlockerReason | HaltReason | None:
        """The typed reason, or None if this release does not know it."""
        halt = HaltReason.parse(self.reason) if self.kind == "FleetPolicy" else None
        return halt or BlockerReason.parse(self.reason)

    @property
    def needs_person(self) -> bool:
        """Whether someone must act before it clears. An unknown reason counts as one that needs a person."""
        cause = self.cause
        return cause is None or cause.needs_person

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.message}"


class JobNotice(Model):
    """Tells a job that its pods are to be evicted. The operator copies it to an annotation on each of them."""

    job: Annotated[str, doc("The job, or the pod if it belongs to none.")]
    cause: Annotated[NoticeCause, doc("Why its pods are to be evicted.")]
    given_at: Annotated[Time, doc("When it was given. Pods that are created later do not get it.")]
    deadline: Annotated[Time, doc("When the eviction goes ahead without an answer.")]


class NodeHoldStatus(Model):
    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Conditions = ()
    phase: Annotated[HoldPhase | None, doc("Work may start at Ready.")] = None
    scope: Annotated[Scope | None, doc("The scope in force, which may be wider. Close while jobs finish.")] = None
    widened: Annotated[str, doc("Why the scope is wider.")] = ""
    charged: Annotated[bool, doc("Whether it counts against the budget. A free hold does not.")] = False
    admitted_at: Annotated[Time | None, doc("When it left the queue.")] = None
    deadline: Annotated[Time | None, doc("When this wait becomes Overdue. Nothing is forced then.")] = None
    grace_until: Annotated[
        Time | None, doc("When the time that pods got to finish or to save their work ends. Deadlines count from then.")
    ] = None
    notices: Annotated[tuple[JobNotice, ...], doc("The notices that jobs have been given.")] = ()
    blockers: Annotated[tuple[Blocker, ...], doc("What it waits for.")] = ()
    would_do: Annotated[tuple[str, ...], doc("In Observe mode: what Enforce would do.")] = ()

    @property
    def overdue(self) -> bool:
        return is_true(self.conditions, OVERDUE)


class NodeHold(Object, kw_only=True):
    """Takes a node, or some of its GPUs, out of service. Deleting it releases them.

    Condition `Ready` is true when work may start, and otherwise names the first blocker. `Overdue` is true when a
    wait has passed its deadline.
    """

    KIND = Kind(API_VERSION, "NodeHold", "nodeholds")
    COLUMNS: ClassVar = {
        "Node": ".spec.node",
        "Scope": ".status.scope",
        "Owner": ".spec.owner",
        "Phase": ".status.phase",
        "Reason": '.status.conditions[?(@.type=="Ready")].reason',
    }
    SELECTABLE: ClassVar = (".spec.node", ".status.charged")
    spec: NodeHoldSpec
    status: NodeHoldStatus = field(default_factory=NodeHoldStatus)

    @property
    def admitted(self) -> bool:
        """Whether it is in force. A deleted hold stays in force only if it is Ready, as its owner may be at work."""
        return self.ready or (self.status.phase is HoldPhase.DRAINING and not self.deleting)

    @property
    def ready(self) -> bool:
        return self.status.phase is HoldPhase.READY

    @property
    def manual(self) -> bool:
        """Whether a person placed it, so that no controller of gpufleet will release it."""
        return self.spec.priority is Priority.MANUAL and not self.metadata.owner_references

    @property
    def fences(self) -> bool:
        """Whether a repair closes the node with it, because the node's allocator cannot withdraw one faulty GPU."""
        return self.spec.scope is Scope.CLOSE and any(
            each.kind == "GPURepair" for each in self.metadata.owner_references
        )

    @property
    def scope(self) -> Scope:
        return self.status.scope or self.spec.scope

    def targets(self, gpu: GPU) -> bool:
        """Whether the owner means to work on this GPU."""
        if self.spec.scope is Scope.DEVICES:
            return gpu.pci in self.spec.devices or gpu.uuid in self.spec.devices
        return self.spec.scope is not Scope.CLOSE

    def withdraws(self, gpu: GPU) -> bool:
        """Whether this GPU's users have to leave. A widened hold takes all of the node's GPUs."""
        return self.admitted and (self.targets(gpu) or self.scope in (Scope.GPUS, Scope.NODE))
