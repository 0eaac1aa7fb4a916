"""The node's GPUs and incidents as they are now, and from these the verdict on each GPU: offered, or fenced.

The survey and the health sources write here and call `Inventory.changed`. Everything else reads. There is no I/O.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.api.gpunode import GPU, UNTESTED, WITHDRAWN, GPUNodeStatus, MigMode, Partition
from gpufleet.api.health import Health
from gpufleet.api.names import UNHEALTHY_TAINT, UNKNOWN_TAINT, UNTESTED_TAINT, Vendor, made_up_uuid
from gpufleet.api.sharing import Sharing
from gpufleet.kube.types.dra import HELD, CounterSet, Device, Taint
from gpufleet.node.health.incidents import Ledger
from gpufleet.support.clock import SYSTEM_CLOCK, Clock
from gpufleet.vendors.common.pci import PciDevice
from gpufleet.vendors.common.reading import MigDevice, NVLinks, Reading, Traits
from gpufleet.vendors.common.software import Edits

KERNEL_LINES = 2000
# How NVIDIA's driver names the GPU instance in which an error has happened.
_INSTANCE = re.compile(r"Xid \([^()]* GPU-I:(\d{1,4})")


class Offer(NamedTuple):
    """A device that claims can get: a whole GPU, or a part of one."""

    device: Device
    vendor: Vendor
    # What a container needs for this device. Without it, the device cannot be prepared.
    edits: Edits | None
    # What a container needs once for all of the vendor's devices.
    common_edits: Edits
    # Whether it gets its edits only when its division has prepared it.
    made_at_prepare: bool = False
    # What it consumes a part of, together with the other devices of its GPU.
    counters: CounterSet | None = None

    @property
    def usable(self) -> bool:
        return bool(self.edits) or self.made_at_prepare


class Verdict(NamedTuple):
    """Whether a GPU may take new work. `fence` is the taint that keeps new work off it."""

    gpu: GPU
    offers: tuple[Offer, ...]
    fence: Taint | None
    held: bool = False


@dataclass
class Card:
    """What is known of one physical GPU."""

    device: PciDevice
    # The vendor's UUID, once the driver, the kernel log or the last status has given it.
    uuid: str = ""
    on_bus: bool = True
    latest: Reading = field(default_factory=lambda: Reading(silence="it has not been read yet"))
    # The last reading that described the GPU, so that it keeps its name while it does not answer.
    described: Reading = field(default_factory=Reading)
    # An Offer's `edits` and `common_edits`, by the UUID of the GPU or of its MIG device.
    injections: Mapping[str, tuple[Edits, Edits]] = field(default_factory=dict)
    # Why an injection is missing, if one is.
    spec_problem: str = ""
    offers: tuple[Offer, ...] = ()
    # Its NVLinks as they last were outside MIG mode, which turns them off.
    links: NVLinks | None = None
    # The attributes that say how it is connected.
    topology: Mapping[str, str] = field(default_factory=dict)
    enforces_shares: bool = False
    # The divisions set the rest as they publish it.
    sharing: Sharing | None = None
    sharing_problem: str = ""
    mig_mode_wanted: MigMode | None = None
    # The devices' names of the MIG instances that gpufleet has made, by their ids.
    partition_names: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def remembered(cls, gpu: GPU, node: str, *, same_boot: bool) -> "Card":
        """Makes a card from its entry in the last status."""
        described = Reading(
            model=gpu.model,
            serial=gpu.serial,
            device_files=gpu.device_files if same_boot else (),
            integrated=gpu.integrated,
            resets_with_others=gpu.resets_with_others,
            cannot_reset=gpu.cannot_reset if same_boot else "",
        )
        vendors_uuid = "" if gpu.uuid == made_up_uuid(node, gpu.pci) else gpu.uuid
        device = PciDevice(gpu.pci, gpu.vendor, gpu.device_id, gpu.driver, virtual_function=gpu.virtual_function)
        return cls(device, vendors_uuid, described=described)

    @property
    def traits(self) -> Traits:
        return self.described.traits or Traits()

    @property
    def memory_bytes(self) -> int:
        return self.traits.capacity.get("memory", 0)

    def name_of(self, mig: MigDevice) -> str:
        return self.partition_names.get(mig.instance) or partition_name(mig.uuid)

    def partition_in(self, kernel_line: str) -> str:
        """Returns the MIG device that a line of the kernel log is about, if it is about exactly one."""
        found = _INSTANCE.search(kernel_line)
        named = [mig for mig in self.described.mig_devices if found and mig.instance == int(found[1])]
        return self.name_of(named[0]) if len(named) == 1 else ""

    def take(self, reading: Reading) -> None:
        self.latest = reading
        if reading.traits:
            # One call that fails must not take a GPU's MIG placements away.
            layout = reading.mig or (self.described.mig if reading.failed_calls else None)
            self.described, self.uuid = replace(reading, mig=layout), reading.uuid
        if reading.nvlinks and reading.nvlinks.active:
            self.links = reading.nvlinks

    def report(self, node: str) -> GPU:
        """Returns the card's entry in the GPUNode, before incidents are considered."""
        why_unanswered = "" if self.latest.traits else "; ".join(finding.message for finding in self.latest.findings)
        return GPU(
            uuid=self.uuid or made_up_uuid(node, self.device.address),
            pci=self.device.address,
            vendor=self.device.vendor,
            device_id=self.device.device_id,
            health=Health.HEALTHY if self.latest.answered else Health.UNKNOWN,
            reason=self.latest.silence or ("" if self.offers else self.latest.obstacle) or why_unanswered,
            model=self.described.model,
            serial=self.described.serial,
            memory_bytes=self.memory_bytes,
            driver=self.device.driver,
            driver_version=self.traits.versions.get("driverVersion", ""),
            device_files=self.described.device_files,
            integrated=self.described.integrated,
            virtual_function=self.device.virtual_function,
            resets_with_others=self.described.resets_with_others,
            cannot_reset=self.described.cannot_reset,
            partitions=tuple(Partition(mig.uuid, mig.profile, self.name_of(mig)) for mig in self.described.mig_devices),
            sharing=self.sharing,
            mig_enabled=self.described.mig_enabled,
            mig_mode_wanted=self.mig_mode_wanted,
        )


def partition_name(mig_uuid: str) -> str:
    """Returns a MIG device's name in ResourceSlices."""
    return re.sub("[^a-z0-9]", "-", mig_uuid.lower())


class Inventory:
    """Starts from the node's last status and a scan of the PCI bus."""

    def __init__(
        self, node: str, boot_id: str, last: GPUNodeStatus, devices: list[PciDevice], clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.node = node
        self.boot_id = boot_id
        self.clock = clock
        self.rebooted = last.boot_id != boot_id
        # Whether the kernel log may hold old lines that no gpufleet which knew them has read.
        self.first_run = False
        # Kernel log records below this number are already counted.
        self.log_sequence = 0 if self.rebooted else last.log_sequence
        self.ledger = Ledger(last, clock)
        self.cards = {gpu.pci: Card.remembered(gpu, node, same_boot=not self.rebooted) for gpu in last.gpus}
        # The NICs' ports and the chassis' sensors that have been seen working. Their health sources keep these.
        self.ports, self.sensors = last.ports, last.sensors
        # The addresses that holds have withdrawn.
        self.held: frozenset[str] = frozenset()
        self.checks = last.checks
        # The addresses of the cards that are new here, until it is known whether they are quarantined.
        self.not_looked_up: frozenset[str] = frozenset()
        # The kernel's latest records about GPUs and faults, which are saved as evidence.
        self.kernel_lines: deque[str] = deque(maxlen=KERNEL_LINES)
        # Why no claim at all can be prepared. Empty when all is well.
        self.storage_problem = ""
        self.verdicts: dict[str, Verdict] = {}
        self.subscribers: list[Callable[[], None]] = []
        if self.rebooted:
            self._forget_renumbered(devices)
        self.take_scan(devices)

    @property
    def health(self) -> GPUNodeStatus:
        """The part of the GPUNode's status that the next start needs."""
        return GPUNodeStatus(
            boot_id=self.boot_id,
            log_sequence=self.log_sequence,
            gpus=tuple(verdict.gpu for verdict in self.verdicts.values()),
            incidents=self.ledger.open,
            history=tuple(self.ledger.history),
            checks=self.checks,
            ports=self.ports,
            sensors=self.sensors,
        )

    def changed(self) -> None:
        """Judges each GPU again, and wakes those who publish the result."""
        before, self.verdicts = self.verdicts, {}
        for pci, card in sorted(self.cards.items()):
            verdict = self._judge(card)
            if self.storage_problem:
                gpu = replace(verdict.gpu, reason=verdict.gpu.reason or self.storage_problem)
                verdict = Verdict(gpu, (), verdict.fence)
            self.verdicts[pci] = _under_hold(verdict, before.get(pci)) if pci in self.held else verdict
        for on_change in self.subscribers:
            on_change()

    def _judge(self, card: Card) -> Verdict:
        """Fences a GPU that has a hardware fault, or that does not answer."""
        gpu = card.report(self.node)
        if gpu.health is Health.HEALTHY and gpu.pci in self.not_looked_up:
            gpu = replace(gpu, health=Health.UNKNOWN, reason="the card is new here, and its GPUHistory is being read")
        faults = [incident for incident in self.ledger.open if gpu.suffers(incident) and incident.action.fences]
        is_fatal = any(not incident.degraded for incident in faults)
        if is_fatal or (faults and gpu.health is not Health.UNKNOWN):
            worst = max(faults, key=lambda incident: (incident.action.severity, not incident.degraded))
            health = Health.UNHEALTHY if is_fatal else Health.DEGRADED
            gpu = replace(gpu, health=health, reason=f"{worst.title} needs {worst.action.remedy}")
            return Verdict(gpu, card.offers, Taint(UNHEALTHY_TAINT, "NoSchedule", worst.action.value))
        if gpu.health is Health.UNKNOWN:
            return Verdict(gpu, card.offers, Taint(UNKNOWN_TAINT, "NoSchedule"))
        usable = tuple(offer for offer in card.offers if offer.usable)
        if len(usable) < len(card.offers):
            gpu = replace(gpu, reason=f"there is no CDI spec for it: {card.spec_problem}")
        if self.checks and any(request.pci == gpu.pci for request in self.checks.requests):
            return Verdict(replace(gpu, reason=gpu.reason or UNTESTED), usable, Taint(UNTESTED_TAINT, "NoSchedule"))
        return Verdict(gpu, usable, None)

    def take_scan(self, devices: list[PciDevice]) -> None:
        """Updates the cards from a scan of the PCI bus. A GPU that has left the bus keeps its card."""
        for device in devices:
            if device.for_virtual_machines and device.address in self.cards:
                self._forget(device.address, "it is a virtual function for virtual machines")
        present = {device.address: device for device in devices if not device.for_virtual_machines}
        for pci, device in present.items():
            self.cards.setdefault(pci, Card(device)).device = device
        for pci, card in list(self.cards.items()):
            card.on_bus = pci in present
            # An administrator adds and removes virtual functions, so the loss of one is no fault.
            if card.device.virtual_function and not card.on_bus:
                self._forget(pci, "the virtual function was removed")

    def forget_absent(self) -> None:
        for pci in [pci for pci, card in self.cards.items() if not card.on_bus]:
            self._forget(pci, "the GPUNode was deleted while the GPU was absent")
        # Their sources find those that work again, and end the incidents of the others.
        self.ports, self.sensors = (), {}
        self.changed()

    def _forget_renumbered(self, devices: list[PciDevice]) -> None:
        """Drops the old address of each GPU that a reboot may have moved: one of its model is at a new address."""
        present = {device.address for device in devices}
        newcomers = Counter(device.device_id for device in devices if device.address not in self.cards)
        for pci, card in list(self.cards.items()):
            if pci not in present and newcomers[card.device.device_id]:
                newcomers[card.device.device_id] -= 1
                del self.cards[pci]

    def _forget(self, pci: str, why: str) -> None:
        del self.cards[pci]
        self.ledger.end([incident for incident in self.ledger.open if incident.pci == pci], why)


def _under_hold(verdict: Verdict, before: Verdict | None) -> Verdict:
    """Fences a held GPU. It keeps any taint that it has until the hold ends, since changing it would cost a write."""
    gpu = verdict.gpu if verdict.gpu.health.faulty else replace(verdict.gpu, reason=WITHDRAWN)
    return Verdict(gpu, verdict.offers, (before.fence if before else None) or verdict.fence or HELD, held=True)
