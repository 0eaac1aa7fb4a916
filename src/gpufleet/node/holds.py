"""The node's side of a NodeHold: it withdraws the GPUs, closes them, reports who still has them, and checks them.

The check comes after a repair, since an action's exit status proves nothing. If the GPUs answer and stay healthy, it
ends the incidents that the repair cures. The GPUs return to the scheduler when the hold is released.
"""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from gpufleet.api.checks import RUN_LABEL
from gpufleet.api.gpunode import GPU, CheckResult, Holder, HoldReport, Incident
from gpufleet.api.nodehold import Check, HoldPhase, NodeHold, Scope, Treatment
from gpufleet.fleet.serving import read_use
from gpufleet.kube.controller import Controller
from gpufleet.kube.informer import Informer
from gpufleet.node.context import NodeContext
from gpufleet.node.dra.checkpoint import Checkpoint
from gpufleet.node.holders import find_holders, vfio_files
from gpufleet.node.survey import Survey, means_missing

DRAIN_POLL_SECONDS = 0.5
CHECK_POLL_SECONDS = 1.0
MAX_HOLDERS = 64
# What the kernel keeps of the names of an MPS control daemon and its server.
MPS_COMMAND = "nvidia-cuda-mps"
# Longer than a pod's usual grace period.
FIRST_REPORT_DELAY = timedelta(seconds=45)


class HoldResponder:
    def __init__(
        self,
        context: NodeContext,
        holds: Informer[NodeHold],
        survey: Survey,
        checkpoint: Checkpoint,
        gate_dir: Path,
        last_reports: tuple[HoldReport, ...],
        on_report: Callable[[], None],
    ) -> None:
        self.reports = {report.uid: report for report in last_reports}
        self._context = context
        self._inventory = context.inventory
        self._clock = context.inventory.clock
        self._holds = holds
        self._survey = survey
        self._checkpoint = checkpoint
        self._gate_dir = gate_dir
        self._on_report = on_report
        self._checks: dict[tuple[str, str], asyncio.Task[CheckResult]] = {}
        self.controller = Controller("holds", self._reconcile, clock=self._clock)

    def withdraw(self) -> None:
        """Fences the held GPUs at once. A released GPU returns only later, after a fresh reading."""
        holds = self._active_holds()
        self._survey.withdrawn = self._addresses(lambda gpu: any(hold.withdraws(gpu) for hold in holds))
        tests = [hold for hold in holds if hold.ready and RUN_LABEL in hold.metadata.labels]
        self._survey.under_test = self._addresses(lambda gpu: any(hold.targets(gpu) for hold in tests))
        if self._survey.withdrawn - self._inventory.held:
            self._inventory.held |= self._survey.withdrawn
            self._inventory.changed()
        self._wake()

    def _active_holds(self) -> list[NodeHold]:
        return [hold for hold in self._holds.all() if hold.admitted and hold.scope is not Scope.CLOSE]

    def _addresses(self, selects: Callable[[GPU], bool]) -> frozenset[str]:
        cards = self._inventory.cards.items()
        return frozenset(pci for pci, card in cards if selects(card.report(self._inventory.node)))

    def _wake(self, *_: object) -> None:
        self.controller.queue.add("holds")

    async def _reconcile(self, _: str) -> float | None:
        if released := self._inventory.held - self._survey.withdrawn:
            await self._survey.refresh(checking=released)
            self._inventory.held -= released - self._survey.withdrawn
            self._inventory.changed()
        holds = self._active_holds()
        asked = {(hold.metadata.uid, hold.spec.check.id) for hold in holds if hold.spec.check}
        for key in self._checks.keys() - asked:
            self._checks.pop(key).cancel()
        reports = {hold.metadata.uid: report for hold in holds if (report := await self._report(hold))}
        if reports != self.reports:
            self.reports = reports
            self._on_report()
        return DRAIN_POLL_SECONDS if any(hold.status.phase is HoldPhase.DRAINING for hold in holds) else None

    async def _report(self, hold: NodeHold) -> HoldReport | None:
        report = self.reports.get(hold.metadata.uid)
        # Once a hold is Ready its owner's tools open the GPUs, and those are no blockers.
        if report is None or hold.status.phase is HoldPhase.DRAINING:
            first, report = report is None, await self._drain_report(hold)
            if report is None or (first and self._can_wait(hold, report)):
                return None
        check = hold.spec.check
        if check is None or hold.status.phase is not HoldPhase.READY or (report.check and report.check.id == check.id):
            return report
        key = (hold.metadata.uid, check.id)
        if key not in self._checks:
            self._checks[key] = asyncio.create_task(self._check(check, self._addresses(hold.targets)))
            self._checks[key].add_done_callback(self._wake)
        return replace(report, check=self._checks.pop(key).result()) if self._checks[key].done() else report

    def _can_wait(self, hold: NodeHold, report: HoldReport) -> bool:
        """Returns whether to save a write by delaying the report: it names only pods that the API shows too."""
        admitted_at = hold.status.admitted_at
        if not (report.claims and admitted_at and hold.status.phase is HoldPhase.DRAINING):
            return False
        claims = (claim for claim in self._checkpoint.claims.values() if claim.key in report.claims)
        pods = {uid for claim in claims for uid in claim.pod_uids}
        is_early = self._clock.now() < admitted_at + FIRST_REPORT_DELAY
        return is_early and all(holder.pod_uid in pods for holder in report.holders)

    async def _drain_report(self, hold: NodeHold) -> HoldReport | None:
        """Reports what still uses the GPUs. Returns None while the pool's gate may still let new clients onto them."""
        addresses = self._addresses(hold.withdraws)
        uuids, pool = {self._inventory.cards[pci].uuid for pci in addresses}, read_use(self._gate_dir)
        if pool and hold.status.phase is HoldPhase.DRAINING and not pool.has_withdrawn(hold.metadata.uid, uuids):
            return None
        await self._survey.close_handles()
        files = {file: pci for pci in addresses for file in self._inventory.cards[pci].described.device_files}
        return HoldReport(
            uid=hold.metadata.uid,
            name=hold.name,
            handles_closed=self._survey.handles_closed,
            claims=tuple(sorted({claim.key for claim in self._checkpoint.claims.values() if claim.gpus & addresses})),
            holders=await asyncio.to_thread(self._find_holders, addresses, files),
            widened=hold.scope is not hold.spec.scope,
            # A server that is stuck in the driver must not block the reboot that would end it.
            clients=pool.clients_on(uuids, ending=not hold.spec.reboots) if pool else (),
        )

    def _find_holders(self, addresses: frozenset[str], files: dict[str, str]) -> tuple[Holder, ...]:
        """Returns one process for each container or service, since a training job has hundreds that come and go."""
        host = self._context.host.root
        passed_through = {file: pci for pci in sorted(addresses) for file in vfio_files(host, pci)}
        holders = find_holders(host, files | passed_through)
        # The MPS servers of our own claims end with those claims, which the report names.
        served = {
            device.pci for claim in list(self._checkpoint.claims.values()) for device in claim.devices if device.mps
        }
        holders = [holder for holder in holders if not (holder.command == MPS_COMMAND and holder.pci in served)]
        one_each = {holder.container_id or holder.unit or str(holder.pid): holder for holder in reversed(holders)}
        return tuple(sorted(one_each.values(), key=lambda holder: holder.pid)[:MAX_HOLDERS])

    async def _check(self, check: Check, addresses: frozenset[str]) -> CheckResult:
        """Checks the GPUs after work on them. If they pass, it ends the incidents that the work has cured."""
        if not addresses:
            return CheckResult(check.id, False, "the hold names no GPU of this node")
        ledger, sources = self._inventory.ledger, {source.NAME: source for source in self._survey.sources}
        since = check.since or ledger.now()
        if trouble := await self._await_clean_readings(check, addresses):
            return CheckResult(check.id, False, trouble)
        await asyncio.gather(*(source.refresh() for source in sources.values()))

        def is_cured(incident: Incident) -> bool:
            was_treated = incident.last_seen < since and check.after is not Treatment.NONE
            owner = sources.get(incident.owner)
            return was_treated and owner is not None and owner.is_cured_by(check.after, incident)

        gpus = [verdict.gpu for pci, verdict in self._inventory.verdicts.items() if pci in addresses]
        incidents = [incident for incident in ledger.open if any(gpu.suffers(incident) for gpu in gpus)]
        for incident in incidents:
            # A fault that no repair cures says nothing about this one. It keeps its own fence.
            if incident.action.needs_repair and not is_cured(incident):
                where = incident.pci or incident.where
                how = "was logged again" if incident.last_seen >= since else "is still open"
                return CheckResult(check.id, False, f"{where}: {incident.title} {how}")
        ledger.end(filter(is_cured, incidents), f"a check after {check.after}")
        self._inventory.changed()
        passed = f"{', '.join(sorted(addresses))} responded and stayed healthy for {check.settle_seconds} seconds"
        return CheckResult(check.id, True, passed)

    async def _await_clean_readings(self, check: Check, addresses: frozenset[str]) -> str:
        """Returns what is wrong, or "" once the readings have been clean for the settling time."""
        deadline, catalogue = self._clock.monotonic() + check.timeout_seconds, self._context.settings.catalogue
        clean_since: float | None = None
        while True:
            await self._survey.refresh(checking=addresses)
            cards = {pci: card for pci, card in self._inventory.cards.items() if pci in addresses}
            for pci, card in cards.items():
                for finding in card.latest.findings:
                    # A GPU that is missing may still be on its way back from the reset. Any other fault is final.
                    action = catalogue.lookup(finding.source, finding.code).action
                    if action.needs_repair and not means_missing(finding):
                        return f"{pci}: {finding.source} {finding.code}: {finding.message}"
            if silent := [pci for pci, card in cards.items() if not card.latest.answered]:
                clean_since = None
                if self._clock.monotonic() > deadline:
                    return f"{silent[0]}: {cards[silent[0]].report(self._inventory.node).reason}"
            else:
                clean_since = clean_since or self._clock.monotonic()
                if self._clock.monotonic() - clean_since >= check.settle_seconds:
                    return ""
            await self._clock.sleep(CHECK_POLL_SECONDS)
