"""Sums up a whole kernel log as incidents."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from gpufleet.api.health import Action
from gpufleet.devices.faults.catalogue import Catalogue
from gpufleet.devices.faults.events import Fault, Recovery
from gpufleet.devices.faults.parser import KernelLogParser

INCIDENT_LIMIT = 2000


class Incident(Struct, kw_only=True, omit_defaults=True):
    pci: str
    uuid: str | None = None
    source: str
    code: str
    action: Action
    count: int
    recovered: bool
    summary: str
    message: str


class Diagnosis(Struct):
    incidents: list[Incident]
    # Fault lines that found no room under INCIDENT_LIMIT.
    left_out: int
    # Lines that held a fault's text but were not the kernel's own report of it.
    quotations: int


def diagnose(lines: Iterable[str], catalogue: Catalogue) -> Diagnosis:
    parser = KernelLogParser(catalogue)
    tally = _Tally()
    boots = 0
    for line in lines:
        for event in parser.feed(line):
            if isinstance(event, Fault):
                tally.count(event)
            elif isinstance(event, Recovery):
                tally.cure(event.ends)
            else:
                tally.identify(event.pci, event.uuid)
        if parser.boots != boots:
            boots = parser.boots
            tally.cure(lambda _pci, _source, _code, action: action is not Action.REPLACE)
    return Diagnosis(tally.incidents(), tally.left_out, parser.quotations)


class _Tally:
    def __init__(self) -> None:
        self._incidents: dict[tuple[str, str, str], Incident] = {}
        self._uuids: dict[str, str] = {}
        self.left_out = 0

    def count(self, fault: Fault) -> None:
        key = (fault.pci, fault.source, fault.code)
        if incident := self._incidents.get(key):
            incident.count += not fault.repeat
            incident.recovered = False
            if fault.action.severity > incident.action.severity:
                incident.action = fault.action
        elif len(self._incidents) < INCIDENT_LIMIT:
            self._incidents[key] = Incident(
                pci=fault.pci,
                source=fault.source,
                code=fault.code,
                action=fault.action,
                count=1,
                recovered=False,
                summary=fault.summary,
                message=fault.message,
            )
        else:
            self.left_out += 1

    def cure(self, ends: Callable[[str, str, str, Action], bool]) -> None:
        for incident in self._incidents.values():
            incident.recovered |= ends(incident.pci, incident.source, incident.code, incident.action)

    def identify(self, pci: str, uuid: str) -> None:
        if pci in self._uuids or len(self._uuids) < INCIDENT_LIMIT:
            self._uuids[pci] = uuid

    def incidents(self) -> list[Incident]:
        for incident in self._incidents.values():
            incident.uuid = self._uuids.get(incident.pci)
        return list(self._incidents.values())
