"""GPURecoveryPlan: which GPUs are repaired, how, and what is approved."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from gpufleet.api.gpunode import GPU
from gpufleet.api.images import RegistryAccess
from gpufleet.api.meta import Conditions, Kind, Model, Object, Time, doc, rule
from gpufleet.api.names import API_VERSION, Vendor
from gpufleet.api.nodehold import HostUnit
from gpufleet.api.remote_actions import PowerCycle, ReplaceNode, RunJob

FIRMWARE_FILE_PATTERN = r"^[a-zA-Z0-9_][a-zA-Z0-9._-]*$"
_IMAGE_PATTERN = r"^[a-zA-Z0-9][a-zA-Z0-9._:/@-]*$"
_DAY = 24 * 3600


class Remedy(StrEnum):
    """The names of the actions that come with gpufleet."""

    RESET = "reset"
    SBR = "sbr"
    SLOT = "slot"
    AMC = "amc"
    REFLASH = "reflash"
    REBOOT = "reboot"
    POWER_CYCLE = "power-cycle"
    RUN_JOB = "run-job"
    REPLACE_NODE = "replace-node"


# The name of an action. `make generate` takes the CRD's enum from the registry in vendors/common/repair_actions.py.
ActionName = Annotated[str, Meta(extra={"enum": "repair actions"})]
# A CEL list of the actions that need spec.xpuSmi.
INTEL_ACTIONS = "['sbr', 'slot', 'amc', 'reflash']"


class Need(StrEnum):
    """The mildest action that cures a fault, from mildest to harshest."""

    # No action cures it. It comes first, so that it hides no other fault's need.
    INSPECT = "inspect"
    RESET = "reset"
    REBOOT = "reboot"
    POWER_CYCLE = "power-cycle"
    REFLASH = "reflash"
    REPLACE = "replace"


class ImageCheck(StrEnum):
    BEST_EFFORT = "BestEffort"
    REQUIRED = "Required"
    SKIP = "Skip"


NodeLabels = Annotated[dict[str, str], doc("Labels that the node must have.", max_length=32)]


class GPUSelector(Model):
    """Selects GPUs. An empty field matches all."""

    vendor: Annotated[Vendor | None, doc("Their vendor.")] = None
    device_ids: Annotated[
        tuple[Annotated[str, Meta(pattern=r"^0x[0-9a-f]{4}$")], ...],
        doc("PCI device ids, such as 0xe20b.", max_length=64),
    ] = ()
    node_labels: NodeLabels = {}


class Rung(Model):
    action: Annotated[ActionName, doc("reset is for NVIDIA and AMD; sbr, slot, amc and reflash are for Intel.")]
    attempts: Annotated[int, doc("How often it is tried on one GPU within `windowSeconds`.", ge=1, le=5)] = 1


# The actions that work on a node from outside, each with the field of the plan that configures it.
_REMOTE_FIELDS = {Remedy.POWER_CYCLE: "powerCycle", Remedy.RUN_JOB: "runJob", Remedy.REPLACE_NODE: "replaceNode"}
# A rung is left out if the plan lacks a field that its action needs.
DEFAULT_LADDER = (
    Rung(Remedy.RESET, 2),
    Rung(Remedy.SBR, 2),
    *map(Rung, (Remedy.REFLASH, Remedy.REBOOT, *_REMOTE_FIELDS)),
)


class Approval(Model):
    """Allows actions to start."""

    RULES: ClassVar = (
        rule(
            ".resetType", "!has(self.resetType) || self.resetType in ['sbr', 'slot', 'amc']", "must be sbr, slot or amc"
        ),
    )
    id: Annotated[str, doc("Its name in status.", pattern=r"^[a-z0-9][a-z0-9-]*$", max_length=63)]
    standing: Annotated[bool, doc("If false it is used once, by all the repairs that wait when it first matches.")] = (
        False
    )
    actions: Annotated[
        tuple[ActionName, ...], doc("Empty means every kind of reset. Any other action must be named.", max_length=16)
    ] = ()
    node: Annotated[str, doc("Only on this node.", max_length=253)] = ""
    node_labels: NodeLabels = {}
    reset_type: Annotated[ActionName | None, doc("On Intel GPUs, the reset to run in place of the ladder's.")] = None
    comment: Annotated[str, doc("A note for other admins.", max_length=1024)] = ""


class TaintTrigger(Model):
    key: Annotated[str, doc("The key of a taint in a vendor driver's ResourceSlices.", min_length=1, max_length=317)]
    need: Annotated[Need, doc("The mildest action that cures it.")]


class XpuSmi(Model):
    """The image that runs Intel's resets and reflash."""

    image: Annotated[str, doc("An image with xpu-smi and /bin/sh.", pattern=_IMAGE_PATTERN, max_length=512)]
    pull_policy: Annotated[Literal["Always", "IfNotPresent", "Never"], doc("For the firmware image too.")] = (
        "IfNotPresent"
    )
    pull_secret: Annotated[
        str, doc("A Secret in gpufleet's namespace, for both images.", pattern=r"^[a-z0-9.-]*$", max_length=253)
    ] = ""


class Firmware(Model):
    """What a reflash writes."""

    image: Annotated[str, doc("An image with cp, and the file in /fwupdate.", pattern=_IMAGE_PATTERN, max_length=512)]
    file: Annotated[str, doc("The file's name.", pattern=FIRMWARE_FILE_PATTERN, max_length=255)]


class Timeouts(Model):
    self_recovery_seconds: Annotated[int, doc("For amdgpu's own reset, before a repair opens.", ge=0, le=3600)] = 30
    drain_seconds: Annotated[int, doc("For a drain, and for the pause after one has timed out.", ge=1, le=_DAY)] = 1800
    reset_seconds: Annotated[int, doc("For a reset's Job.", ge=1, le=_DAY)] = 300
    report_seconds: Annotated[
        int, doc("For the vendor's bug report, and at most a quarter of its Job's time. 0 takes none.", ge=0, le=3600)
    ] = 60
    reflash_seconds: Annotated[
        int, doc("For a reflash to begin and end. One that has begun runs on.", ge=1, le=_DAY)
    ] = 600
    reboot_seconds: Annotated[int, doc("For the node to return with a new boot id.", ge=1, le=_DAY)] = 1800
    not_ready_seconds: Annotated[int, doc("How long a node is NotReady before its repair opens.", ge=1, le=_DAY)] = 300
    power_seconds: Annotated[
        int, doc("For a BMC or a provider of machines to answer, and for the power to go off.", ge=1, le=_DAY)
    ] = 300
    job_seconds: Annotated[int, doc("For the Job of `runJob`.", ge=1, le=_DAY)] = 600
    replace_seconds: Annotated[int, doc("For the old machine to go, and again for a new one.", ge=1, le=_DAY)] = 1800
    check_seconds: Annotated[int, doc("For the GPU to answer afterwards.", ge=1, le=3600)] = 120
    settle_seconds: Annotated[int, doc("How long it must then stay well.", ge=0, le=3600)] = 5


def _listed_by(key: str) -> dict[str, object]:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


DEFAULT_WINDOW_SECONDS, DEFAULT_KEEP_SECONDS = 3 * _DAY, 7 * _DAY


class GPURecoveryPlanSpec(Model):
    RULES: ClassVar = (
        rule(
            ".xpuSmi",
            f"has(self.xpuSmi) || !has(self.ladder) || !self.ladder.exists(r, r.action in {INTEL_ACTIONS})",
            "is needed for sbr, slot, amc and reflash",
        ),
        rule(".xpuSmi", "has(self.xpuSmi) || !has(self.firmware)", "is needed to write firmware"),
        rule(
            ".firmware",
            "has(self.firmware) || !has(self.ladder) || self.ladder.all(r, r.action != 'reflash')",
            "is needed for reflash",
        ),
        *(
            rule(
                f".{name}",
                f"has(self.{name}) || !has(self.ladder) || self.ladder.all(r, r.action != '{action}')",
                f"is needed for {action}",
            )
            for action, name in _REMOTE_FIELDS.items()
        ),
        rule(
            ".selector.deviceIds",
            "!has(self.firmware) || has(self.selector) && has(self.selector.deviceIds) "
            "&& size(self.selector.deviceIds) > 0",
            "must name the devices that the firmware is for",
        ),
        rule(
            ".keepSeconds",
            f"(has(self.keepSeconds) ? self.keepSeconds : {DEFAULT_KEEP_SECONDS}) >= "
            f"(has(self.windowSeconds) ? self.windowSeconds : {DEFAULT_WINDOW_SECONDS})",
            "must be at least windowSeconds, since attempts are counted from the repairs that are kept",
        ),
        rule(
            ".hostUnits",
            "!has(self.hostUnits) || !('nvidia-fabricmanager.service' in self.hostUnits)",
            "must not name nvidia-fabricmanager.service: the other GPUs need it, and so does an A100's reset. "
            "It does not block a repair's drain",
        ),
    )
    selector: GPUSelector = field(default_factory=GPUSelector)
    ladder: Annotated[
        tuple[Rung, ...],
        doc(
            "Actions in the order of trying. Empty means reset or sbr twice, and then one each of reflash, reboot, "
            "power-cycle, run-job and replace-node, as far as the plan configures them.",
            max_length=16,
            extra_json_schema=_listed_by("action"),
        ),
    ] = ()
    approvals: Annotated[
        tuple[Approval, ...],
        doc("No action starts without one. The first match wins.", max_length=64, extra_json_schema=_listed_by("id")),
    ] = ()
    taints: Annotated[
        tuple[TaintTrigger, ...],
        doc("Health taints besides the built-in ones.", max_length=32, extra_json_schema=_listed_by("key")),
    ] = ()
    host_units: Annotated[
        tuple[HostUnit, ...],
        doc(
            "The host's systemd services that keep GPUs open, such as nvidia-dcgm.service. "
            "They are stopped for a reset or a reflash, and started again after it.",
            max_length=16,
        ),
    ] = ()
    xpu_smi: XpuSmi | None = None
    firmware: Firmware | None = None
    power_cycle: PowerCycle | None = None
    run_job: RunJob | None = None
    replace_node: ReplaceNode | None = None
    image_check: Annotated[
        ImageCheck | None,
        doc(
            "The check of those two images in their registry, before a hold. By default a reflash waits until it "
            "passes. With Required, resets wait too. With BestEffort, only a missing firmware file stops a reflash."
        ),
    ] = None
    registry: RegistryAccess = field(default_factory=RegistryAccess)
    timeouts: Timeouts = field(default_factory=Timeouts)
    window_seconds: Annotated[int, doc("How long an attempt counts against its GPU.", ge=1, le=365 * _DAY)] = (
        DEFAULT_WINDOW_SECONDS
    )
    keep_seconds: Annotated[int, doc("How long a finished repair is kept.", ge=1, le=365 * _DAY)] = DEFAULT_KEEP_SECONDS


class Grant(Model):
    repair: Annotated[str, doc("The GPURepair's name.")]
    uid: Annotated[str, doc("Its UID.")]
    action: Annotated[ActionName, doc("The action that it was waiting to run.")]
    after_attempts: Annotated[int, doc("How many attempts it had made by then.")] = 0


class ApprovalUse(Model):
    id: Annotated[str, doc("The approval.")]
    used_at: Annotated[Time, doc("When it was used.")]
    grants: Annotated[tuple[Grant, ...], doc("The repairs that it lets make one attempt each.")]


class GPURecoveryPlanStatus(Model):
    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Conditions = ()
    used_approvals: Annotated[
        tuple[ApprovalUse, ...], doc("Spent approvals. A standing one's use is recorded in each repair.")
    ] = ()


class GPURecoveryPlan(Object, kw_only=True):
    """Says which GPUs are repaired, with which actions, and which of them are approved.

    Of the plans that select a GPU, the first by name applies. A GPU that no plan selects is fenced and left alone.
    """

    KIND = Kind(API_VERSION, "GPURecoveryPlan", "gpurecoveryplans")
    COLUMNS: ClassVar = {"Vendor": ".spec.selector.vendor", "Ready": '.status.conditions[?(@.type=="Ready")].status'}
    spec: GPURecoveryPlanSpec = field(default_factory=GPURecoveryPlanSpec)
    status: GPURecoveryPlanStatus = field(default_factory=GPURecoveryPlanStatus)

    def selects(self, gpu: GPU, node_labels: dict[str, str]) -> bool:
        selector = self.spec.selector
        return (
            selector.vendor in (None, gpu.vendor)
            and (not selector.device_ids or gpu.device_id in selector.device_ids)
            and selector.node_labels.items() <= node_labels.items()
        )


def plan_for(plans: Sequence[GPURecoveryPlan], gpu: GPU, labels: dict[str, str]) -> GPURecoveryPlan | None:
    """Returns the plan that applies to a GPU: the first by name of those that select it."""
    selecting = (plan for plan in plans if not plan.deleting and plan.selects(gpu, labels))
    return min(selecting, key=lambda plan: plan.name, default=None)
