"""NodeHold: one entry in the ledger of disruption."""

from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec import field

from gpufleet.api.gpunode import GPU
from gpufleet.api.meta import Conditions, Kind, Model, Object, Time, doc
from gpufleet.api.names import API_VERSION


class Scope(StrEnum):
    CLOSE = "Close"
    DEVICES = "Devices"
    GPUS = "GPUs"
    NODE = "Node"


class HoldPhase(StrEnum):
    QUEUED = "Queued"
    DRAINING = "Draining"
    READY = "Ready"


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
    settle_seconds: Annotated[int, doc("How long the GPUs must stay well.", ge=0, le=3600)] = 5
    timeout_seconds: Annotated[int, doc("How long they may take to answer.", ge=1, le=3600)] = 120


class NodeHoldSpec(Model):
    node: Annotated[str, doc("The node's name.")]
    owner: Annotated[str, doc("Who asks.")]
    scope: Annotated[Scope, doc("What is closed, and who is evicted.")]
    reason: Annotated[str, doc("Why.")] = ""
    devices: Annotated[tuple[str, ...], doc("For scope Devices: the GPUs, by UUID or PCI address.")] = ()
    check: Check | None = None


class NodeHoldStatus(Model):
    observed_generation: Annotated[int, doc("The generation that this status describes.")] = 0
    conditions: Conditions = ()
    phase: Annotated[HoldPhase | None, doc("Work may start at Ready.")] = None
    scope: Annotated[Scope | None, doc("The scope in force, which may be wider than the one asked for.")] = None


class NodeHold(Object, kw_only=True):
    """Takes a node, or some of its GPUs, out of service. Deleting it releases them."""

    KIND = Kind(API_VERSION, "NodeHold", "nodeholds")
    COLUMNS: ClassVar = {"Node": ".spec.node", "Scope": ".spec.scope", "Phase": ".status.phase"}
    SELECTABLE: ClassVar = (".spec.node",)
    spec: NodeHoldSpec
    status: NodeHoldStatus = field(default_factory=NodeHoldStatus)

    @property
    def admitted(self) -> bool:
        return self.status.phase in (HoldPhase.DRAINING, HoldPhase.READY)

    @property
    def scope(self) -> Scope:
        return self.status.scope or self.spec.scope

    def targets(self, gpu: GPU) -> bool:
        """Whether the owner means to work on this GPU."""
        if self.spec.scope is Scope.DEVICES:
            return gpu.pci in self.spec.devices or gpu.uuid in self.spec.devices
        return self.spec.scope is not Scope.CLOSE

    def withdraws(self, gpu: GPU) -> bool:
        """Whether this GPU is to lose its users, which a widened hold asks of all."""
        return self.admitted and (self.targets(gpu) or self.scope in (Scope.GPUS, Scope.NODE))
