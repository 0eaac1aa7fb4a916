"""GPUFirmwareUpdate: one firmware rollout."""

from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec import Meta, field

from gpufleet.api.images import MAX_REFERENCE_LENGTH, REFERENCE_PATTERN, RegistryAccess
from gpufleet.api.meta import MAX_NODES, Conditions, Kind, Manifest, Model, Object, Time, doc, rule
from gpufleet.api.names import API_VERSION, GROUP, OBJECT_NAME_PATTERN
from gpufleet.api.nodehold import HoldGroup, NodeHold
from gpufleet.api.reasons import Ends, Reason
from gpufleet.api.recoveryplan import FIRMWARE_FILE_PATTERN, GPUSelector

# The update's UID, on everything that it creates. Nothing has an owner reference, so no deletion cascades to a flash.
UPDATE_LABEL = f"{GROUP}/firmware-update"
# A hold with these two outlives its update, until a person releases it.
FAILURE_ANNOTATION = f"{GROUP}/firmware-failure"
LOG_ANNOTATION = f"{GROUP}/firmware-log"

# These keep the status small, however large the fleet.
LARGEST_WAVE = 200
MAX_FAILURES_LISTED = 10
MAX_SKIPS_LISTED = 50

_DAY = 24 * 3600
_IMAGE = {"pattern": REFERENCE_PATTERN, "max_length": MAX_REFERENCE_LENGTH}
_SECRET = {"pattern": OBJECT_NAME_PATTERN, "max_length": 253}
_Command = tuple[Annotated[str, Meta(max_length=4096)], ...]
_HAS_COMMAND = "has(self.updater.command)"


class FirmwareType(StrEnum):
    GFX = "GFX"
    GFX_DATA = "GFX_DATA"
    GFX_CODE_DATA = "GFX_CODE_DATA"
    GFX_PSCBIN = "GFX_PSCBIN"
    AMC = "AMC"
    FAN_TABLE = "FAN_TABLE"
    VR_CONFIG = "VR_CONFIG"
    OPROM_CODE = "OPROM_CODE"
    OPROM_DATA = "OPROM_DATA"


def _frozen(name: str) -> Manifest:
    new, old = f"self.spec.{name}", f"oldSelf.spec.{name}"
    unstarted = "!has(oldSelf.status) || !has(oldSelf.status.startedAt)"
    same = f"has({new}) == has({old}) && (!has({new}) || {new} == {old})"
    return rule(f".spec.{name}", f"{unstarted} || {same}", "cannot be changed once the rollout has started")


class FirmwareFile(Model):
    name: Annotated[str, doc("Its name in /fwupdate.", pattern=FIRMWARE_FILE_PATTERN, max_length=255)]
    type: Annotated[FirmwareType | None, doc("Intel's name for what it holds.")] = None
    checksum: Annotated[str, doc("sha256: and 64 hex digits.", pattern=r"^sha256:[0-9a-f]{64}$", max_length=71)] = ""
    version: Annotated[
        str,
        doc("What each GPU must report afterwards.", pattern=r"^[-+.\w]+( [-+.\w]+)*$", max_length=128),
    ] = ""


class Content(Model):
    """The firmware to write."""

    RULES: ClassVar = (
        rule(".files", "self.files.all(a, self.files.exists_one(b, b.name == a.name))", "names a file twice"),
    )
    image: Annotated[str, doc("An image with cp, and the files in /fwupdate.", **_IMAGE)]
    files: Annotated[tuple[FirmwareFile, ...], doc("In the order of flashing.", min_length=1, max_length=16)]


class Updater(Model):
    """The tool that writes the firmware."""

    image: Annotated[str, doc("An image with /bin/sh, mkdir, tail, and xpu-smi or the commands below.", **_IMAGE)]
    command: Annotated[
        _Command,
        doc(
            "Runs for each {file}, and for each GPU if it names {pci}, in place of the content image's update.sh.",
            min_length=1,
            max_length=32,
        ),
    ] = ()
    version_command: Annotated[
        _Command, doc("Prints the version of GPU {pci}, in place of xpu-smi.", min_length=1, max_length=32)
    ] = ()


class FirmwareTimeouts(Model):
    ready_seconds: Annotated[int, doc("For a node to be Ready with healthy GPUs, or be skipped.", ge=1, le=_DAY)] = 600
    drain_seconds: Annotated[int, doc("For its drain, or it is skipped.", ge=1, le=30 * _DAY)] = 1800
    start_seconds: Annotated[int, doc("For the Job to be created, and again for its pod to start.", ge=1, le=_DAY)] = (
        600
    )
    flash_seconds: Annotated[int, doc("For the flash. A slower one stops the rollout, and runs on.", ge=1, le=_DAY)] = (
        3600
    )
    check_seconds: Annotated[int, doc("For the GPUs to answer afterwards.", ge=1, le=3600)] = 120
    settle_seconds: Annotated[int, doc("How long they must then stay well.", ge=0, le=3600)] = 5


class GPUFirmwareUpdateSpec(Model):
    RULES: ClassVar = (
        rule(
            ".content.files",
            f"{_HAS_COMMAND} || self.content.files.all(f, has(f.type))",
            "each needs a type, unless updater.command is given",
        ),
        rule(
            ".selector.deviceIds",
            "has(self.selector) && has(self.selector.deviceIds) && size(self.selector.deviceIds) > 0 "
            f"|| !{_HAS_COMMAND} && self.content.files.all(f, has(f.type) && f.type == 'AMC')",
            "must name the devices that the firmware is for",
        ),
        rule(
            ".updater.command",
            f"{_HAS_COMMAND} || !has(self.selector) || !has(self.selector.vendor) || self.selector.vendor == 'intel'",
            "is needed for any vendor but Intel",
        ),
        rule(
            ".amcCredentialsSecret",
            f"has(self.amcCredentialsSecret) || {_HAS_COMMAND} "
            "|| !self.content.files.exists(f, has(f.type) && f.type == 'AMC')",
            "is needed for a file of type AMC",
        ),
        rule(
            ".updater.versionCommand",
            "has(self.updater.versionCommand) || self.content.files.all(f, !has(f.version) "
            f"|| !{_HAS_COMMAND} && has(f.type) && !(f.type in ['FAN_TABLE', 'VR_CONFIG']))",
            "is needed to check the version after updater.command, or that of FAN_TABLE or VR_CONFIG",
        ),
        rule(
            ".waveSize",
            "!has(self.waveSize) || (type(self.waveSize) == int ? self.waveSize >= 1 "
            ": self.waveSize.matches('^(100|[1-9][0-9]?)%$'))",
            "must be a count of at least 1, or a share from 1% to 100%",
        ),
        rule(
            ".canaries",
            "!has(self.canaries) || self.canaries > 0 || !(has(self.holdAfterCanary) && self.holdAfterCanary "
            "|| has(self.pauseSeconds) && self.pauseSeconds > 0)",
            "must be at least 1 for holdAfterCanary or pauseSeconds",
        ),
    )
    content: Content
    updater: Updater
    selector: GPUSelector = field(default_factory=GPUSelector)
    pull_secret: Annotated[str, doc("A Secret in gpufleet's namespace, for both images.", **_SECRET)] = ""
    registry: RegistryAccess = field(default_factory=RegistryAccess)
    amc_credentials_secret: Annotated[
        str, doc("A Secret in gpufleet's namespace, with the keys username and password.", **_SECRET)
    ] = ""
    canaries: Annotated[int, doc("How many nodes go first. 0 is a direct rollout.", ge=0, le=20)] = 1
    pause_seconds: Annotated[int, doc("How long they take real work before the waves.", ge=0, le=30 * _DAY)] = 0
    hold_after_canary: Annotated[bool, doc("The waves wait until this is set to false.")] = False
    wave_size: Annotated[
        int | str, doc(f"Nodes in a wave: a count or a share, and never more than {LARGEST_WAVE}.")
    ] = "10%"
    tolerated_failures: Annotated[
        int, doc("The rollout stops when more nodes have failed, or a canary has. Raise it to go on.", ge=0)
    ] = 0
    timeouts: FirmwareTimeouts = field(default_factory=FirmwareTimeouts)


class UpdatePhase(StrEnum):
    VERIFYING = "Verifying"
    WAITING = "Waiting"
    RUNNING = "Running"
    PAUSED = "Paused"
    FAILED = "Failed"
    ABORTING = "Aborting"
    SUCCEEDED = "Succeeded"
    INCOMPLETE = "Incomplete"


class UpdateBlocker(Reason):
    """Why an update does not flash a node."""

    FAILED = "Failed", Ends.BY_A_PERSON
    CANARY_UNHEALTHY = "Paused", Ends.BY_A_PERSON
    HOLD_AFTER_CANARY = "HoldAfterCanary", Ends.BY_A_PERSON
    NODE_UNHEALTHY = "NodeUnwell", Ends.BY_A_PERSON
    NO_CREDENTIALS = "NoCredentials", Ends.BY_A_PERSON


class NodeStep(StrEnum):
    STOPPED = "Stopped"
    YIELD = "Yield"
    UNFIT = "Unfit"
    QUEUE = "Queue"
    DRAIN = "Drain"
    PREPARE = "Prepare"
    START = "Start"
    CANCEL = "Cancel"
    FLASH = "Flash"
    CHECK = "Check"

    @property
    def committed(self) -> bool:
        """Whether the node's Job may have been resumed, so that a flash may have begun."""
        return self in (NodeStep.START, NodeStep.CANCEL, NodeStep.FLASH, NodeStep.CHECK)


class NodeAtWork(Model):
    node: Annotated[str, doc("Its name.")]
    step: Annotated[NodeStep, doc("What it waits for.")]
    since: Annotated[Time, doc("When that step began.")]
    deadline: Annotated[Time | None, doc("When that step's time is up.")] = None
    message: Annotated[str, doc("What blocks it.")] = ""
    overdue: Annotated[bool, doc("Its pod has overrun, so it counts as failed until that ends.")] = False
    group: HoldGroup | None = None


class NodeOutcome(Model):
    node: Annotated[str, doc("Its name.")]
    message: Annotated[str, doc("What happened.")]
    hold: Annotated[str, doc("The NodeHold that was left on it, and its Job. Empty if no flash began.")] = ""
    log: Annotated[str, doc("The end of the Job's output.")] = ""


class GPUFirmwareUpdateStatus(Model):
    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Conditions = ()
    phase: Annotated[UpdatePhase | None, doc("The last two are final. Incomplete: some nodes were not updated.")] = None
    message: Annotated[str, doc("What it waits for and what happens next, or how it ended.")] = ""
    content_image: Annotated[str, doc("The content image that was verified, by digest.")] = ""
    updater_image: Annotated[str, doc("The updater's image, by digest.")] = ""
    started_at: Annotated[Time | None, doc("When the first node's turn came.")] = None
    finished_at: Annotated[Time | None, doc("When it reached a final phase.")] = None
    canaries: Annotated[tuple[str, ...], doc("The canaries that are done.")] = ()
    paused_at: Annotated[Time | None, doc("When the pause after them began.")] = None
    wave: Annotated[int, doc("The current wave. The canaries are wave 0.")] = 0
    reached: Annotated[str, doc("All nodes whose names sort up to this one have had their turn.")] = ""
    ahead: Annotated[
        str, doc("The later nodes that have had their turn: `1:`, then their names in zlib and base64.")
    ] = ""
    total: Annotated[int, doc("Nodes in the rollout.", le=MAX_NODES)] = 0
    done: Annotated[int, doc("Nodes that were flashed and passed their check.", le=MAX_NODES)] = 0
    failed: Annotated[int, doc("Nodes that failed.", le=MAX_NODES)] = 0
    skipped: Annotated[int, doc("Nodes that were left as they were.", le=MAX_NODES)] = 0
    working: Annotated[tuple[NodeAtWork, ...], doc("The nodes whose turn it is.")] = ()
    failures: Annotated[tuple[NodeOutcome, ...], doc(f"The first {MAX_FAILURES_LISTED} that failed.")] = ()
    skips: Annotated[tuple[NodeOutcome, ...], doc(f"The first {MAX_SKIPS_LISTED} that were skipped.")] = ()


class GPUFirmwareUpdate(Object, kw_only=True):
    """One firmware rollout. Deleting it aborts it, and never interrupts a flash.

    Condition `Verified` is true once the images have been checked and pinned. `Complete` is true when every node has
    been updated.
    """

    KIND = Kind(API_VERSION, "GPUFirmwareUpdate", "gpufirmwareupdates")
    COLUMNS: ClassVar = {
        "Phase": ".status.phase",
        "Done": ".status.done",
        "Total": ".status.total",
        "Message": ".status.message",
    }
    RULES: ClassVar = tuple(map(_frozen, ("content", "updater", "selector", "amcCredentialsSecret", "canaries")))
    spec: GPUFirmwareUpdateSpec
    status: GPUFirmwareUpdateStatus = field(default_factory=GPUFirmwareUpdateStatus)


def failure_of(hold: NodeHold | None) -> str:
    """Returns why the flash under this hold failed, or an empty string."""
    return hold.metadata.annotations.get(FAILURE_ANNOTATION, "") if hold else ""
