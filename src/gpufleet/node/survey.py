"""Asks the PCI bus and the drivers about the GPUs, and compares their answers."""

import asyncio
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from gpufleet.api.names import Vendor
from gpufleet.devices import pci
from gpufleet.devices.nvidia.driver import find_driver
from gpufleet.devices.nvidia.toolkit import Toolkit
from gpufleet.devices.pci import PciDevice
from gpufleet.devices.probe import Probe
from gpufleet.devices.reading import Finding, Reading
from gpufleet.node.cards import Card
from gpufleet.node.inventory import Inventory

_OFF_THE_BUS = Reading(findings=(Finding("inventory", "missing-from-bus", "the PCI bus does not list it"),))


class Survey:
    def __init__(self, host: Path, inventory: Inventory, state_dir: Path, timeout_seconds: float) -> None:
        # GPUs that someone is working on. They are not opened, and their absence is no incident.
        self.resting: frozenset[str] = frozenset()
        # Why NVIDIA's driver must be left alone altogether, if it must.
        self.suspension = ""
        self._host = host
        self._inventory = inventory
        self._probe = Probe(host, timeout_seconds)
        self._toolkit = Toolkit(host, state_dir / "nvidia-cdi" / f"{inventory.boot_id}.json", timeout_seconds)
        self._turn = asyncio.Lock()
        self._setting: object = None
        self._doubted: set[str] = set()

    @property
    def handles_closed(self) -> bool:
        return self._probe.closed

    async def close_handles(self) -> None:
        async with self._turn:
            await self._probe.close()

    async def refresh(self, checking: Collection[str] = ()) -> None:
        """Reads the GPUs. Of those that rest, only the ones in `checking` are read."""
        async with self._turn:
            devices = await asyncio.to_thread(pci.scan, self._host)
            driver = find_driver(self._host)
            # NVML learns its GPUs once, as it starts.
            if (devices, driver) != self._setting:
                self._setting = (devices, driver)
                await self._probe.close()
            self._inventory.take_scan(devices)
            cards = self._inventory.cards
            untouchable = self.resting - set(checking)
            readings = await self._read([card for address, card in cards.items() if address not in untouchable])
            for address in set(self._probe.listed) - cards.keys():
                cards[address] = Card(PciDevice(address, Vendor.NVIDIA, "", "nvidia"), on_bus=False)
                readings[address] = _OFF_THE_BUS
            newly_doubted = self._take(readings)
            nvidia = [card for card in cards.values() if card.device.vendor is Vendor.NVIDIA]
            units = {unit: card.latest.device_files[0] for card in nvidia if card.latest.traits for unit in card.units}
            if driver and units:
                await self._toolkit.refresh(driver, units, may_generate=not untouchable)
            self._inventory.spec_problem = self._toolkit.problem
            for card in cards.values():
                card.offers = card.make_offers(self._inventory.node, self._toolkit.spec)
            self._inventory.changed()
            if self.resting or newly_doubted or (nvidia and not units):
                await self._probe.close()

    async def _read(self, cards: list[Card]) -> dict[str, Reading]:
        readings = {card.device.address: self._without_driver(card) for card in cards}
        to_ask = [card.device for card in cards if readings[card.device.address] is None]
        async for device, reading in self._probe.read(to_ask, attach_all=not self.resting):
            readings[device.address] = reading
            card = self._inventory.cards[device.address]
            # The next GPU may hang too, and this one's fence must not wait for that.
            if reading.silence and reading != card.latest:
                card.take(reading)
                self._inventory.changed()
        return {address: reading for address, reading in readings.items() if reading}

    def _without_driver(self, card: Card) -> Reading | None:
        """The reading of a GPU whose driver cannot, or must not, be asked."""
        if not card.on_bus:
            return _OFF_THE_BUS
        if not card.device.driven:
            return Reading(
                silence=f"it is bound to {card.device.driver}" if card.device.driver else "it has no driver yet"
            )
        return Reading(silence=self.suspension) if self.suspension and card.device.vendor is Vendor.NVIDIA else None

    def _take(self, readings: dict[str, Reading]) -> bool:
        """A GPU is also missing while its driver loads, so the first such reading only makes it Unknown."""
        now, ledger, cards = datetime.now(UTC), self._inventory.ledger, self._inventory.cards
        missing = {address for address, each in readings.items() if any(f.source == "inventory" for f in each.findings)}
        newly_doubted = missing - self._doubted
        self._doubted = (self._doubted - readings.keys()) | missing
        ledger.follow_cards({address: each.uuid for address, each in readings.items() if each.uuid}, now)
        for address in readings.keys() & cards.keys():
            reading = readings[address]
            if address in newly_doubted:
                reading = Reading(silence=reading.findings[0].message)
            cards[address].take(reading)
            ledger.observe(address, cards[address].uuid, reading.findings, now, complete=reading.traits is not None)
        return bool(newly_doubted)
