"""Asks the PCI bus and the drivers about the GPUs.

The answers go to the inventory, to the health sources, which find faults in them, and to the divisions, which make
devices of them.
"""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

from msgspec.structs import replace

from gpufleet.api.errors import FleetError
from gpufleet.api.names import Vendor
from gpufleet.node import health
from gpufleet.node.context import NodeContext
from gpufleet.node.dra import sharing
from gpufleet.node.dra.division import Division
from gpufleet.node.health.source import HealthSource
from gpufleet.node.inventory import Card
from gpufleet.node.probe import Probe
from gpufleet.node.topology import topology_of
from gpufleet.vendors import registry
from gpufleet.vendors.common import pci
from gpufleet.vendors.common.reading import Finding, MigChange, MigStep, ReaderOptions, Reading
from gpufleet.vendors.common.software import HostSoftware
from gpufleet.vendors.registry import VENDORS

_OFF_THE_BUS = Reading(findings=(Finding("inventory", "missing-from-bus", "the PCI bus does not list it"),))
_INSTALL = "Install the vendor's driver on the host, or add a GPUStack"


class Survey:
    def __init__(
        self, context: NodeContext, probe: Probe, state_dir: Path | None, may_change_host: Callable[[], bool]
    ) -> None:
        context.state_dir = state_dir
        self.sources = HealthSource.load_all(health, context)
        self.divisions = Division.load_all(sharing, context)
        self.software = {vendor: _software_of(vendor, context, state_dir) for vendor in VENDORS}
        # The GPUs that holds have withdrawn. They are not opened, and their absence is no incident.
        self.withdrawn: frozenset[str] = frozenset()
        # Those of them whose active check may open them now.
        self.under_test: frozenset[str] = frozenset()
        # The GPUs that were missing from the last reading of them.
        self.missing: set[str] = set()
        self._context = context
        self._inventory = context.inventory
        self._probe = probe
        self._may_change_host = may_change_host
        self._turn = asyncio.Lock()
        self._devices: list[pci.PciDevice] = []
        self._last_options: dict[Vendor, ReaderOptions] = {}
        context.drivers = self

    @property
    def handles_closed(self) -> bool:
        return self._probe.closed

    async def close_handles(self) -> None:
        async with self._turn:
            await self._probe.close()

    def vendor_pauses(self) -> dict[Vendor, str]:
        """Returns the vendors whose own operator wants their GPUs closed, and why. An open GPU would stall its work."""
        return {
            name: f"{vendor.title}'s operator has paused this node for {work}"
            for name, vendor in VENDORS.items()
            if vendor.switches
            for suffix, work in vendor.switches.pauses.items()
            for key, value in self._context.node.metadata.labels.items()
            if key.startswith(vendor.switches.prefix) and value.endswith(suffix)
        }

    async def refresh(self, checking: Collection[str] = ()) -> None:
        """Reads the GPUs. Of the withdrawn ones, it reads only those in `checking`, and those that a test needs."""
        async with self._turn:
            await self._scan()
            cards = self._inventory.cards
            # After a restart of this process, the test's claim cannot be prepared until its GPUs have been read.
            needed = {address for address in self.under_test & cards.keys() if not cards[address].injections}
            left_alone = self.withdrawn - set(checking) - needed
            readings = await self._read([card for address, card in cards.items() if address not in left_alone])
            for address, vendor in self._probe.listed.items():
                if address not in cards:
                    device = pci.PciDevice(address, vendor, "", VENDORS[vendor].kernel_drivers[0])
                    cards[address], readings[address] = Card(device, on_bus=False), _OFF_THE_BUS
            restart_reader = self._take(readings) or bool(self.withdrawn)
            for vendor, software in self.software.items():
                own = await self._refresh_specs(vendor, may_open_all=not left_alone)
                if own and software.reader_options.library and not any(card.latest.traits for card in own):
                    restart_reader = True
            self.offer_again()
            if restart_reader:
                await self._probe.close()

    def offer_again(self) -> None:
        """Makes the GPUs' devices anew from the last readings."""
        cards = self._inventory.cards
        for address, topology in topology_of(cards, self._inventory.ports).items():
            cards[address].topology = topology
            self._make_offers(cards[address], self.software[cards[address].device.vendor])
        self._inventory.changed()

    async def read_again(self, card: Card) -> None:
        """Reads one GPU, even if it is withdrawn."""
        async with self._turn:
            await self._read_one(card)

    async def change_mig(self, card: Card, change: MigChange) -> None:
        """Makes the change, and reads the GPU again. Raises a FleetError with the driver's refusal."""
        async with self._turn:
            refusal = await self._probe.change_mig(card.device, self._last_options[card.device.vendor], change)
            if change.step in (MigStep.ENABLE, MigStep.DISABLE):
                # The driver may have bound the GPU anew, which makes its handles stale.
                await self._probe.close()
            await self._read_one(card)
        if refusal:
            raise FleetError(f"cannot {change.step} on GPU {card.device.address}: {refusal}")

    async def _read_one(self, card: Card) -> None:
        await self._restart_if_changed(self._devices)
        restart_reader = self._take(await self._read([card])) or bool(self.withdrawn)
        await self._refresh_specs(card.device.vendor, may_open_all=not self.withdrawn)
        self.offer_again()
        if restart_reader:
            await self._probe.close()

    async def _refresh_specs(self, vendor: Vendor, *, may_open_all: bool) -> list[Card]:
        """Returns the vendor's cards."""
        own = [card for card in self._inventory.cards.values() if card.device.vendor is vendor]
        await self.software[vendor].refresh_specs(
            own, may_open_all=may_open_all, may_change_host=self._may_change_host()
        )
        return own

    def _options(self) -> dict[Vendor, ReaderOptions]:
        options = {vendor: software.reader_options for vendor, software in self.software.items()}
        for division in self.divisions:
            options = {vendor: division.reader_options(own) for vendor, own in options.items()}
        return options

    async def _scan(self) -> None:
        """Finds the GPUs on the PCI bus, and the vendors' drivers."""
        devices = await asyncio.to_thread(pci.scan, self._context.host)
        for software in self.software.values():
            software.find_driver()
        await self._restart_if_changed(devices)
        self._inventory.take_scan(devices)

    async def _restart_if_changed(self, devices: list[pci.PciDevice]) -> None:
        """A vendor's library learns its GPUs once, as it starts, and so does its reader its options."""
        if (devices, options := self._options()) != (self._devices, self._last_options):
            self._devices, self._last_options = devices, options
            await self._probe.close()

    async def _read(self, cards: list[Card]) -> dict[str, Reading]:
        readings = {card.device.address: self._without_driver(card) for card in cards}
        to_ask = [card.device for card in cards if readings[card.device.address] is None]
        options = {vendor: replace(own, attach_all=not self.withdrawn) for vendor, own in self._last_options.items()}
        async for device, reading in self._probe.read(to_ask, options):
            readings[device.address] = reading
            card = self._inventory.cards[device.address]
            # The next GPU may hang too, and this one's fence must not wait for that.
            if reading.silence and reading != card.latest:
                card.take(reading)
                self._inventory.changed()
        return {address: reading for address, reading in readings.items() if reading}

    def _without_driver(self, card: Card) -> Reading | None:
        """Returns the reading of a GPU whose driver cannot, or must not, be asked. Returns None for any other."""
        if not card.on_bus:
            return _OFF_THE_BUS
        if not card.device.driver:
            return Reading(silence=f"it has no driver yet. {_INSTALL}")
        if not card.device.driven:
            advice = "" if "vfio" in card.device.driver else f". {_INSTALL}"
            return Reading(silence=f"it is bound to {card.device.driver}{advice}")
        problem = self.vendor_pauses().get(card.device.vendor) or self.software[card.device.vendor].driver_problem
        return Reading(silence=problem) if problem else None

    def _take(self, readings: dict[str, Reading]) -> bool:
        """Passes the readings on, and returns whether a GPU is missing for the first time."""
        cards = self._inventory.cards
        readings = {address: reading for address, reading in readings.items() if address in cards}
        missing = {address for address, reading in readings.items() if any(map(means_missing, reading.findings))}
        newly_missing = missing - self.missing
        self.missing = (self.missing - readings.keys()) | missing
        self._inventory.ledger.follow_cards({address: found.uuid for address, found in readings.items() if found.uuid})
        # A GPU is also missing while its driver loads, so the first such reading only makes it Unknown.
        for address in newly_missing:
            readings[address] = Reading(silence=readings[address].findings[0].message)
        for address, reading in readings.items():
            cards[address].take(reading)
        for source in self.sources:
            source.take_readings(readings)
        return bool(newly_missing)

    def _make_offers(self, card: Card, software: HostSoftware) -> None:
        """Gives the card the offers of the first division that publishes any."""
        card.injections = software.injections(card.described) if card.described.traits else {}
        card.spec_problem, card.offers = software.spec_problem, ()
        card.enforces_shares = software.enforces_shares(card.described)
        card.sharing, card.sharing_problem, card.mig_mode_wanted, card.partition_names = None, "", None, {}
        able = (division for division in self.divisions if card.device.driven and division.can_publish(card))
        card.offers = tuple(next(filter(None, (division.publish(card) for division in able)), ()))


def means_missing(finding: Finding) -> bool:
    return finding.source == "inventory"


def _software_of(vendor: Vendor, context: NodeContext, state_dir: Path | None) -> HostSoftware:
    kind = registry.load(vendor, "software").Software if registry.has_part(vendor, "software") else HostSoftware
    saved = state_dir / f"{vendor}-cdi" / f"{context.inventory.boot_id}.json" if state_dir else None
    return kind(context.host, VENDORS[vendor], context.settings, saved)
