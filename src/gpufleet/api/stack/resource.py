"""GPUStack."""

from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from gpufleet.api.fleetpolicy import AllowEviction
from gpufleet.api.images import RegistryAccess
from gpufleet.api.meta import MAX_NODES, Conditions, Kind, Manifest, Model, Object, doc
from gpufleet.api.names import API_VERSION, Vendor
from gpufleet.api.reasons import Ends, Reason
from gpufleet.api.stack.amd import AmdStack
from gpufleet.api.stack.component import ObjectName, PodToleration
from gpufleet.api.stack.intel import IntelStack
from gpufleet.api.stack.nvidia import NvidiaStack

MAX_NAME_LENGTH = 63
# The most entries that a list in the status has.
MAX_PROBLEMS = 50
SHARE_PATTERN = "^(100|[1-9][0-9]?)%$"
LabelValue = Annotated[str, Meta(max_length=63, pattern=r"^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$")]


class StackAllocator(StrEnum):
    GPUFLEET = "gpufleet"
    DEVICE_PLUGIN = "devicePlugin"
    DRA = "dra"


def _count_or_share(name: str, least: int = 1) -> Manifest:
    value, share = f"self.{name}", SHARE_PATTERN
    return {
        "rule": f"!has({value}) || (type({value}) == int ? {value} >= {least} : {value}.matches('{share}'))",
        "message": f"must be a count of at least {least}, or a share from 1% to 100%",
        "fieldPath": f".{name}",
    }


class NodeExpression(Model):
    key: Annotated[str, doc("A node label.", min_length=1, max_length=317)]
    operator: Annotated[Literal["In", "NotIn", "Exists", "DoesNotExist"], doc("As in a label selector.")]
    values: Annotated[tuple[LabelValue, ...], doc("The label's values, for In and NotIn.")] = ()


class PodSettings(Model):
    """Settings for the pods of all operands."""

    RULES: ClassVar = (_count_or_share("maxUnavailable"),)
    labels: Annotated[dict[str, LabelValue], doc("Labels for the pods. An operand's own labels win.")] = {}
    annotations: Annotated[dict[str, str], doc("Annotations for the pods. An operand's own annotations win.")] = {}
    tolerations: Annotated[
        tuple[PodToleration, ...], doc("Tolerations besides those for gpufleet's and the vendor's taints.")
    ] = ()
    priority_class_name: Annotated[str, doc("As in a pod spec.", max_length=253)] = "system-node-critical"
    security_context: Annotated[Manifest | None, doc("As in a pod spec.")] = None
    image_pull_secrets: Annotated[tuple[ObjectName, ...], doc("Secrets in the operands' namespace.")] = ()
    update_strategy: Annotated[
        Literal["RollingUpdate", "OnDelete"], doc("How operands other than drivers are restarted after a change.")
    ] = "RollingUpdate"
    max_unavailable: Annotated[int | str, doc("For RollingUpdate: pods of one operand that restart at a time.")] = 1


class WaitForJobs(Model):
    """A node is closed to new pods, and is drained only when the selected pods have ended."""

    pod_selector: Annotated[str, doc("A label selector, as for kubectl.", min_length=1, max_length=1024)]
    timeout_seconds: Annotated[int, doc("After this long the drain starts anyway. 0 waits for ever.", ge=0)] = 0


class Upgrade(Model):
    """How nodes move to a new driver or allocator. Each does so under a NodeHold, within the FleetPolicy's budget."""

    RULES: ClassVar = (_count_or_share("maxParallel"), _count_or_share("maxFailures", 0))
    paused: Annotated[bool, doc("Start no further node. Nodes in progress still finish.")] = False
    canary: Annotated[int, doc("Nodes that must validate before any other starts.", ge=0)] = 1
    max_parallel: Annotated[
        int | str,
        doc("Nodes in a wave: a count, or a share of the stack's nodes. It grows for one job that is larger."),
    ] = "25%"
    max_failures: Annotated[
        int | str, doc("Halt when a canary, or more nodes than this count or share, fail or have new faults.")
    ] = 1
    drain: Annotated[Literal["GPUs", "Node"], doc("The holds' scope: evict the users of GPUs, or all pods.")] = "GPUs"
    allow_eviction: Annotated[
        AllowEviction, doc("The kinds of protected pod that its holds may evict, beside those the FleetPolicy allows.")
    ] = field(default_factory=AllowEviction)
    wait_for_jobs: WaitForJobs | None = None
    drain_timeout_seconds: Annotated[
        int, doc("After this long, a node that has not drained is reopened and is tried last.", ge=1, le=2592000)
    ] = 1800
    validation_timeout_seconds: Annotated[
        int, doc("How long a drained node may take to validate before it has failed.", ge=1, le=86400)
    ] = 1800
    verify_images: Annotated[bool, doc("Find a driver's images in their registry before any node is held.")] = True


class Monitoring(Model):
    """The operator's own metrics about stacks."""

    enabled: Annotated[bool, doc("Make a Service and, given their CRDs, a ServiceMonitor and a PrometheusRule.")] = True
    labels: Annotated[dict[str, LabelValue], doc("Labels for the ServiceMonitor and the PrometheusRule.")] = {}


class GPUStackSpec(Model):
    RULES: ClassVar = (
        {
            "rule": "[has(self.nvidia), has(self.intel), has(self.amd)].filter(given, given).size() == 1",
            "message": "needs exactly one of nvidia, intel and amd",
        },
        {
            "rule": "has(self.nvidia) == has(oldSelf.nvidia) && has(self.intel) == has(oldSelf.intel)",
            "message": "the vendor cannot be changed: create another stack",
        },
    )
    nvidia: NvidiaStack | None = None
    intel: IntelStack | None = None
    amd: AmdStack | None = None
    node_selector: Annotated[
        dict[str, LabelValue], doc("Labels that a node with this vendor's GPUs must have.", max_length=64)
    ] = {}
    node_expressions: Annotated[
        tuple[NodeExpression, ...], doc("Further conditions on its labels, all of which must hold.", max_length=64)
    ] = ()
    allocator: Annotated[
        StackAllocator, doc("Who hands out the GPUs: gpufleet, or the vendor's device plugin or DRA driver.")
    ] = StackAllocator.GPUFLEET
    pods: PodSettings = field(default_factory=PodSettings)
    upgrade: Upgrade = field(default_factory=Upgrade)
    startup_taint: Annotated[
        bool, doc("Lift the taint gpufleet.dev/starting, which nodes register with, when a node validates.")
    ] = False
    pod_security_labels: Annotated[bool, doc("Label the operands' namespace as privileged for Pod Security.")] = False
    monitoring: Monitoring = field(default_factory=Monitoring)
    registry: RegistryAccess = field(default_factory=RegistryAccess)


class StackReason(Reason):
    """The reasons of a stack's conditions. `Progressing` can also have the FleetPolicy's `HaltReason`."""

    # Applied
    APPLIED = "Applied", Ends.BY_ITSELF
    APPLY_FAILED = "ApplyFailed", Ends.BY_ITSELF
    INVALID_SPEC = "InvalidSpec", Ends.BY_A_PERSON
    NOT_PERMITTED = "NotPermitted", Ends.BY_A_PERSON
    DELETING = "Deleting", Ends.BY_ITSELF
    # Progressing
    CURRENT = "Current", Ends.BY_ITSELF
    MOVING = "Moving", Ends.BY_ITSELF
    NOT_APPLIED = "NotApplied", Ends.BY_ITSELF
    CHECKING_IMAGES = "CheckingImages", Ends.BY_ITSELF
    NODES_NOT_READY = "NodesNotReady", Ends.BY_ITSELF
    IMAGE_NOT_FOUND = "ImageNotFound", Ends.BY_A_PERSON
    PAUSED = "Paused", Ends.BY_A_PERSON
    HALTED = "Halted", Ends.BY_A_PERSON
    # Ready, which also repeats the reasons above
    VALIDATED = "Validated", Ends.BY_ITSELF
    NO_GPU_NODES = "NoGPUNodes", Ends.BY_ITSELF
    NODES_NOT_VALIDATED = "NodesNotValidated", Ends.BY_ITSELF
    OPERAND_NOT_READY = "OperandNotReady", Ends.BY_ITSELF
    NODES_REFUSED = "NodesRefused", Ends.BY_A_PERSON


class ProblemReason(Reason):
    """Why a node is not validated."""

    NODE_NOT_READY = "NodeNotReady", Ends.BY_ITSELF
    JOINING = "Joining", Ends.BY_ITSELF
    OPERAND_NOT_READY = "OperandNotReady", Ends.BY_ITSELF
    ALLOCATOR_NOT_READY = "AllocatorNotReady", Ends.BY_ITSELF
    GPUS_NOT_READY = "GPUsNotReady", Ends.BY_ITSELF
    WAITING_FOR_HOLD = "WaitingForHold", Ends.BY_ITSELF
    WAITING_FOR_PODS = "WaitingForPods", Ends.BY_ITSELF
    UNKNOWN_OS = "UnknownOS", Ends.BY_A_PERSON
    NEW_FAULT = "NewFault", Ends.BY_A_PERSON
    REFUSED = "Refused", Ends.BY_A_PERSON


class NodeProblem(Model):
    node: Annotated[str, doc("The node's name.")]
    link: Annotated[str, doc("The first readiness check that fails, such as driver.")]
    message: Annotated[str, doc("What is wrong with it.")]
    reason: Annotated[str, doc(f"One of {', '.join(ProblemReason)}.")] = ""
    pod: Annotated[str, doc("The operand's pod that it concerns, if there is one.")] = ""
    hold: Annotated[str, doc("The NodeHold that it concerns, if there is one.")] = ""


class RolloutStatus(Model):
    """Nodes on their way to the spec's driver and allocator."""

    pending: Annotated[int, doc("Nodes that have yet to start.")] = 0
    in_progress: Annotated[int, doc("Nodes that are held for the upgrade.")] = 0
    failed: Annotated[int, doc("Nodes that did not validate, or have new faults.")] = 0
    failed_nodes: Annotated[tuple[str, ...], doc("Up to 50 failed nodes, including any since removed.")] = ()


class GPUStackStatus(Model):
    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Conditions = ()
    vendor: Annotated[str, doc("The vendor that the spec is for.")] = ""
    namespace: Annotated[str, doc("Where the operands run.")] = ""
    nodes: Annotated[int, doc("Nodes that it manages.", le=MAX_NODES)] = 0
    validated: Annotated[int, doc("Managed nodes that pass every readiness check.")] = 0
    refused: Annotated[int, doc("Nodes that it selects, and leaves to another stack or to a vendor's operator.")] = 0
    problems: Annotated[tuple[NodeProblem, ...], doc("Up to 50 nodes that are refused, failed or not validated.")] = ()
    skipped: Annotated[tuple[str, ...], doc("Absent kinds, others' objects, and plugins yet to be pruned.")] = ()
    rollout: RolloutStatus = field(default_factory=RolloutStatus)
    default_versions: Annotated[
        dict[str, str], doc("The versions of drivers for which the spec gives none. Fixed when it is first applied.")
    ] = {}


class GPUStack(Object, kw_only=True):
    """One vendor's software for a set of nodes.

    Condition `Applied` says whether the operands match the spec, and why not. `Progressing` says whether nodes are
    moving to a new driver or allocator, or what stops them. `Ready` is true when every node is current and validated.
    """

    KIND = Kind(API_VERSION, "GPUStack", "gpustacks")
    COLUMNS: ClassVar = {
        "Vendor": ".status.vendor",
        "Nodes": ".status.nodes",
        "Validated": ".status.validated",
        "Ready": '.status.conditions[?(@.type=="Ready")].status',
        "Reason": '.status.conditions[?(@.type=="Ready")].reason',
    }
    RULES: ClassVar = (
        {
            "rule": f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
            "message": f"metadata.name may have at most {MAX_NAME_LENGTH} characters, as it is a label's value",
        },
    )
    spec: GPUStackSpec
    status: GPUStackStatus = field(default_factory=GPUStackStatus)

    @property
    def vendor(self) -> Vendor:
        if self.spec.nvidia is not None:
            return Vendor.NVIDIA
        return Vendor.INTEL if self.spec.intel is not None else Vendor.AMD
