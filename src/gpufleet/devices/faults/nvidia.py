"""The NVIDIA driver's lines: Xid, SXid, a GPU off the bus, and a GPU's UUID."""

import re
from collections import deque

from gpufleet.api.health import Action
from gpufleet.devices.faults.events import Identity, Recovery, Sighting
from gpufleet.devices.pci_address import PATTERN, normalise

_PCI = rf"(?P<pci>{PATTERN})"
# kernel_rc.c, krcReportXid_IMPL and _krcLogUuidOnce. GPU-I and GPU-CI name a MIG instance.
_XID = re.compile(rf"NVRM: Xid \({_PCI}(?: GPU-C?I:\d+)*\): (?P<code>[0-9]{{1,6}})\b(?P<text>.*)")
_UUID = re.compile(rf"NVRM: GPU at {_PCI}: (?P<uuid>GPU-[0-9a-fA-F-]{{1,36}})$")
_SXID = re.compile(
    rf"(?:nvidia-nvswitch\d+:? )?SXid \({_PCI}\): (?P<code>[0-9]{{1,6}})\b(?:, (?P<verdict>Fatal|Non-fatal)\b)?"
)

# The process name comes before the driver's text and may hold anything, so these three read from the line's end.
_NVLINK_VERDICT = re.compile(r".*\b(Fatal|Nonfatal) +XC\d")
_WAS_DRAINING = re.compile(r" from 0x3 \([^()]*\)$")
_NEW_RECOVERY_ACTION = re.compile(r" to 0x([0-9a-fA-F]+) \([^()]*\)\.?$")
_CAUSE = re.compile(r" caused by previous Xid ([0-9]{1,6})$")

_CLEANUP, _OFF_THE_BUS, _RECOVERY_ACTION_CHANGED = 45, 79, 154
_NVLINK_CODES = range(144, 151)
_RECOVERY_ACTIONS = {1: "reset", 2: "reboot", 3: "drain-p2p", 4: "drain-and-reset"}

_FALLEN = re.compile(rf"NVRM: GPU (?:at )?{_PCI}:? (?:GPU )?has fallen off the bus")
LONG_FALLEN_OPENING = "NVRM: The NVIDIA GPU "
_LONG_FALLEN_START = re.compile(
    rf"{LONG_FALLEN_OPENING}{_PCI}(?: NVRM:)?(?: \(PCI ID: [0-9a-fA-F:]+\))?(?: NVRM:)?"
    r"(?: installed in this system has)?(?:$|(?: NVRM:)? (?P<end>fallen off the bus))"
)
_LONG_FALLEN_END = re.compile(r"NVRM: (?:.*installed in this system has )?fallen off the bus")
# The driver opens its message about an unsupported GPU with the same words.
_OTHER_LONG_END = re.compile(r"NVRM: .*installed in this system (?!has)")
_LONG_MESSAGE_SPAN = 100


def read(message: str) -> Sighting | Recovery | Identity | None:
    if found := _XID.match(message):
        return _read_xid(normalise(found["pci"]), int(found["code"]), found["text"], message)
    if found := _SXID.match(message):
        verdict = found["verdict"] and found["verdict"].lower().replace("-", "")
        return Sighting(normalise(found["pci"]), "sxid", str(int(found["code"])), verdict, headline=bool(verdict))
    if found := _FALLEN.match(message):
        return _fallen_off_the_bus(found["pci"])
    if found := _UUID.match(message):
        return Identity(normalise(found["pci"]), found["uuid"])
    return None


def _read_xid(pci: str, code: int, text: str, message: str) -> Sighting | Recovery:
    verdict = cause = None
    if code == _RECOVERY_ACTION_CHANGED and (found := _NEW_RECOVERY_ACTION.search(text)):
        wanted = int(found[1], 16)
        if wanted == 0:
            # A wish for a reset or reboot ends only with one. A wish to drain peer traffic ends without either.
            cures = Action.NONE if _WAS_DRAINING.search(text, 0, found.start()) else Action.REBOOT
            return Recovery(pci, "xid", str(code), cures, message)
        verdict = _RECOVERY_ACTIONS.get(wanted)
    elif code in _NVLINK_CODES and (found := _NVLINK_VERDICT.match(text)):
        verdict = found[1].lower()
    elif code == _CLEANUP and (found := _CAUSE.search(text)):
        cause = found[1]
    return Sighting(pci, "xid", str(code), verdict, cause=cause)


def _fallen_off_the_bus(address: str) -> Sighting:
    return Sighting(normalise(address), "xid", str(_OFF_THE_BUS), headline=False)


class LongFallenMessage:
    """Joins the three-line message whose first line has the address and whose last says what happened."""

    def __init__(self) -> None:
        self._started: deque[tuple[int, str]] = deque(maxlen=32)

    def read(self, message: str, line_number: int) -> Sighting | None:
        while self._started and line_number - self._started[0][0] > _LONG_MESSAGE_SPAN:
            self._started.popleft()
        if found := _LONG_FALLEN_START.match(message):
            if found["end"]:
                return _fallen_off_the_bus(found["pci"])
            self._started.append((line_number, found["pci"]))
        elif self._started and _LONG_FALLEN_END.match(message):
            return _fallen_off_the_bus(self._started.popleft()[1])
        elif self._started and _OTHER_LONG_END.match(message):
            self._started.popleft()
        return None
