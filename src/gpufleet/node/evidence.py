"""Saves a report on each new fault, and hands the node's reports to `gpufleet bundle`.

The kernel's log and a driver's crash dump do not last until a repair is approved, or until a person asks for them. So
they are saved when the fault is found. The vendor's tools run later, in the repair's Job, when the GPU has no users.
"""

import asyncio
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import BinaryIO

import structlog

from gpufleet.api.gpunode import Incident
from gpufleet.api.history import QUARANTINE_SOURCE
from gpufleet.api.names import Vendor
from gpufleet.kube.controller import Controller
from gpufleet.node.context import NodeContext
from gpufleet.support.threads import detached
from gpufleet.vendors.common.host_session import HostSession
from gpufleet.vendors.common.reports import NODE_FOLDER, REPORTS, Report, Tools, folder_of, prune, take_report

# The fence goes out first.
_DELAY_SECONDS = 0.2
# By then the driver has logged the rest of a fault, and has made its crash dump.
SECOND_LOOK = timedelta(seconds=30)
# Further faults of the part within this time share one report.
_SAME_REPORT = timedelta(seconds=30)
# The same for degraded ones, which may come and go, and must not push out the reports of fatal ones.
_SAME_DEGRADED_REPORT = timedelta(days=1)
_SAVE_SECONDS = 60
_KEY, _KERNEL_LOG = "evidence", "kernel.log"

_log = structlog.get_logger()


class EvidenceKeeper:
    def __init__(self, context: NodeContext, state_dir: Path) -> None:
        self.controller = Controller(_KEY, self._reconcile, clock=context.inventory.clock)
        self._root, self._inventory, self._reports = context.host.root, context.inventory, state_dir / "reports"
        self._revision = -1
        self._known: set[tuple[object, ...]] = set()
        self._faulty: set[str] = set()
        # By address, which is empty for the node: when the fault of its latest report began.
        self._latest: dict[str, datetime] = {}
        self._due: list[tuple[datetime, str, Incident]] = []

    def wake(self) -> None:
        ledger = self._inventory.ledger
        if self._revision == ledger.revision:
            return
        self._revision = ledger.revision
        faults = (found for found in ledger.open if found.action.fences and found.source != QUARANTINE_SOURCE)
        current = {(*fault.key, fault.first_seen): fault for fault in faults}
        for fault in (fault for key, fault in current.items() if key not in self._known):
            pci = fault.pci if fault.pci in self._inventory.cards else ""
            quiet = _SAME_DEGRADED_REPORT if fault.degraded else _SAME_REPORT
            if pci not in self._latest or fault.first_seen - self._latest[pci] >= quiet:
                self._latest[pci] = fault.first_seen
                self._due.append((ledger.now(), pci, fault))
                self.controller.queue.add_after(_KEY, _DELAY_SECONDS)
        self._known = set(current)
        self._faulty = {fault.pci if fault.pci in self._inventory.cards else "" for fault in current.values()}
        if any(pci not in self._faulty for _, pci, _ in self._due):
            self.controller.queue.add_after(_KEY, _DELAY_SECONDS)

    async def _reconcile(self, _: str) -> float | None:
        now = self._inventory.ledger.now()
        # Once a part has recovered, there is nothing more to wait for.
        due = [item for item in self._due if item[0] <= now or item[1] not in self._faulty]
        self._due = [item for item in self._due if item not in due]
        for _at, pci, fault in due:
            if pci in self._faulty and now < fault.first_seen + SECOND_LOOK:
                self._due.append((fault.first_seen + SECOND_LOOK, pci, fault))
            try:
                await self._save(pci, fault, may_update=now < fault.first_seen + 2 * SECOND_LOOK)
            except OSError as error:
                _log.warning("cannot save a report on a fault", fault=fault.title, error=str(error))
        now = self._inventory.ledger.now()
        return min((max(0, (at - now).total_seconds()) for at, *_ in self._due), default=None)

    async def _save(self, pci: str, fault: Incident, *, may_update: bool) -> None:
        """A report from before a restart is left as it is, since the kernel's log may be another boot's by now."""
        card = self._inventory.cards.get(pci)
        gpu = card.report(self._inventory.node) if card else None
        report = Report.of(self._reports, gpu.uuid if gpu else NODE_FOLDER, fault.first_seen, "fault")
        lines = [f"{line}\n" for line in self._inventory.kernel_lines]
        readings = {"fault": fault, "gpu": gpu, "reading": card and card.latest, "lastAnswer": card and card.described}

        def write() -> None:
            is_new = not report.has(_KERNEL_LOG)
            if not (is_new or may_update):
                return
            report.save(_KERNEL_LOG, lines)
            if is_new:
                report.save_json("readings.json", readings)
            if gpu and is_new:
                report.save_sysfs(self._root, gpu.vendor, pci)
            if gpu:
                report.save_dump(self._root, gpu.vendor, pci)
            prune(self._reports)

        # A read of a broken GPU may hang, and must not stop the reports on other faults.
        async with asyncio.timeout(_SAVE_SECONDS):
            await detached(write)


def export(
    host: HostSession,
    state_dir: Path,
    uuids: Sequence[str],
    present: Mapping[str, Vendor],
    tool_seconds: float,
    output: BinaryIO,
) -> str:
    """Writes a tar of the saved reports on these GPUs and on the node, and of a new one on those that are `present`.

    Returns what went wrong with the new one, or "".
    """
    with tempfile.TemporaryDirectory() as scratch:
        new = Report.of(Path(scratch), NODE_FOLDER, datetime.now(UTC), "bundle")
        tools = Tools.ALL if tool_seconds else Tools.NONE
        problem = take_report(host, present, new, tool_seconds or 10, tools=tools) if present else ""
        files = {
            str(file.relative_to(reports)): file
            for reports in (state_dir / "reports", host.root / REPORTS, Path(scratch))
            for folder in (NODE_FOLDER, *map(folder_of, uuids))
            for file in (reports / folder).glob("*/*.gz")
        }
        with tarfile.open(fileobj=output, mode="w|") as archive:
            for name, file in sorted(files.items()):
                archive.add(file, name)
    return problem
