import io
import tracemalloc
from pathlib import Path

import pytest

from gpufleet.devices.faults.diagnosis import INCIDENT_LIMIT, diagnose
from gpufleet.devices.faults.saved_log import read_lines

CORPUS = Path(__file__).parents[4] / "shared/corpus/nvidia/logs"
XID = "NVRM: Xid (PCI:0000:9b:00): "


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of outside logs is not at ../shared/corpus")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dmesg-iso-xid-13.log", [("0000:38:00.0", "13", "restart-app", 16), ("0000:38:00.0", "43", "none", 1)]),
        ("kmsg-peermem-no-xid.log", []),
        ("fabricmanager.log", []),
    ],
)
def test_real_logs(catalogue, name, expected):
    with (CORPUS / name).open("rb") as stream:
        found = diagnose(read_lines(stream, name), catalogue)
    assert [(each.pci, each.code, each.action, each.count) for each in found.incidents] == expected
    assert found.quotations == 0


def test_an_incident_keeps_its_harshest_action_and_first_message(catalogue):
    lines = [f"{XID}145, RLW {verdict} XC0 i0 Link 02" for verdict in ("Nonfatal", "Fatal", "Nonfatal")]
    [incident] = diagnose(lines, catalogue).incidents
    assert (incident.action, incident.count, incident.message) == ("reset", 3, lines[0])


def test_a_boot_ends_all_but_what_needs_replacing(incidents):
    fallen, boot = "NVRM: GPU 0000:9b:00.0: GPU has fallen off the bus.", "[    0.000000] Linux version 6.8.0"
    assert incidents(fallen, XID + "54, x", boot) == [("79", "reboot", 1, True), ("54", "replace", 1, False)]
    assert incidents(fallen, boot, fallen) == [("79", "reboot", 2, False)]


def test_bad_bytes_and_the_zeros_of_a_crash_do_not_stop_the_reading(incidents):
    log = b"caf\xe9\n" + b"\0" * 4096 + XID.encode() + b"31, name=\xff\xfe, x\n" + XID.encode() + b"31, no newline"
    assert incidents(*read_lines(io.BytesIO(log), "log")) == [("31", "restart-app", 2, False)]


def measure(lines, catalogue):
    tracemalloc.start()
    try:
        return diagnose(lines, catalogue), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_line_is_not_held_and_its_tail_is_no_line(catalogue):
    stream = io.BytesIO(b"x" * 2**24 + f"{XID}79, x\n{XID}31, x\n".encode())
    found, peak = measure(read_lines(stream, "log"), catalogue)
    assert [incident.code for incident in found.incidents] == ["31"]
    assert peak < 200_000


def test_endless_addresses_stop_taking_memory(catalogue):
    def lines(addresses):
        for domain in range(addresses):
            yield f"NVRM: GPU at PCI:{domain:04x}:9b:00: GPU-{domain:08x}"
            yield f"NVRM: The NVIDIA GPU {domain:04x}:9b:00.0"
            yield f"NVRM: Xid (PCI:{domain:04x}:9b:00): 31, x"

    _, peak_when_full = measure(lines(INCIDENT_LIMIT), catalogue)
    found, peak = measure(lines(3 * INCIDENT_LIMIT), catalogue)
    assert (len(found.incidents), found.left_out) == (INCIDENT_LIMIT, 2 * INCIDENT_LIMIT)
    assert peak < peak_when_full * 1.5
