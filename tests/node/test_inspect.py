import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from gpufleet_lab.hardware.machine import Machine
from tests.support import gpufleet

RECORDINGS = sorted(Path(__file__).with_name("recordings").glob("*.recording.json"))


def inspect(machine, *flags):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(machine.root / "opt/standins"), "PATH": path}
    with machine.kernel_log.serving():
        return gpufleet("inspect", "--host-root", machine.root, *flags, env=environment)


def files_of(machine):
    files = (file for file in machine.root.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file: file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A server with one of everything, what `inspect` said there, and its recording."""
    directory = tmp_path_factory.mktemp("inspect")
    machine = Machine.create(directory / "host", "n1", ["h100"] * 4 + ["mi300x", "b580"], layout="gke")
    with machine.editing() as state:
        state.cards[1].mig_profiles = ["3g.40gb", "3g.40gb"]
    machine.fault(2, "lost")
    machine.fault(3, "unlisted")
    machine.kernel_log.append(
        f"NVRM: GPU at PCI:0000:1e:00: {state.cards[2].uuid}\nNVRM: GPU Board Serial Number: {state.cards[2].serial}\n"
        f"NVRM: GPU 0000:1e:00.0: GPU serial number is {state.cards[2].serial}.\n"
        f"amdgpu 0000:24:00.0: amdgpu: card {state.cards[4].serial} is up\n"
        "Kernel command line: token=keyboard7 nvidia-drm.modeset=1\nusb 1-1: SerialNumber: keyboard7"
    )
    before = files_of(machine)
    done = inspect(machine, "-o", "json", "--record", directory / "recording.json")
    assert done.returncode == 0, done.stderr
    assert files_of(machine) == before
    return machine, json.loads(done.stdout), directory / "recording.json"


def test_it_reports_each_gpu_the_software_and_open_faults(recorded):
    machine, report, _ = recorded
    assert [(gpu["pci"], gpu["health"], gpu["allocatable"], gpu["reason"]) for gpu in report["gpus"]] == [
        ("0000:18:00.0", "Healthy", True, ""),
        ("0000:1b:00.0", "Healthy", True, ""),
        ("0000:1e:00.0", "Unhealthy", False, "xid 79 needs a reboot"),
        ("0000:21:00.0", "Unhealthy", False, "inventory missing-from-library needs a reboot"),
        ("0000:24:00.0", "Healthy", True, ""),
        ("0000:27:00.0", "Healthy", True, ""),
    ]
    assert [gpu["uuid"] for gpu in report["gpus"][:3]] == [card.uuid for card in machine.cards[:3]]
    assert [(fault["pci"], fault["source"], fault["code"], fault["action"]) for fault in report["incidents"]] == [
        ("0000:1e:00.0", "xid", "79", "reboot"),
        ("0000:21:00.0", "inventory", "missing-from-library", "reboot"),
    ]
    assert (report["nvidia"]["driverRoot"], report["nvidia"]["toolkitVersion"]) == (
        "/home/kubernetes/bin/nvidia",
        "1.20.0",
    )


def test_a_recording_names_no_card_and_replays_without_the_machine(recorded, tmp_path):
    machine, report, file = recorded
    text = file.read_text()
    secrets = [secret for card in machine.cards for secret in (card.uuid[-12:], card.serial)]
    assert [secret for secret in (*secrets, "keyboard7") if secret in text] == []
    moved = shutil.move(machine.root, tmp_path / "gone")
    try:
        replayed = json.loads(gpufleet("inspect", "--replay", file, "-o", "json").stdout)
    finally:
        shutil.move(moved, machine.root)
    assert len({gpu.pop("uuid") for gpu in replayed["gpus"]}) == 6
    assert [len(gpu.pop("devices")) for gpu in replayed["gpus"]] == [1, 2, 0, 0, 1, 1]
    expected = [{key: value for key, value in gpu.items() if key not in ("uuid", "devices")} for gpu in report["gpus"]]
    assert replayed == report | {"gpus": expected}


def test_the_table_says_the_same(recorded):
    lines = gpufleet("inspect", "--replay", recorded[2]).stdout.splitlines()
    assert [line.split()[-1] for line in lines[:7]] == ["OFFERED", "yes", "yes", "no", "no", "yes", "yes"]
    assert {"0000:1e:00.0: xid 79 needs a reboot", "Open faults:", "CDI spec:       nvidia-ctk cdi generate"} < set(
        lines
    )


def test_a_recording_that_an_editor_saved_again_still_opens(recorded, tmp_path):
    (tmp_path / "saved.json").write_text(recorded[2].read_text(), "utf-8-sig", newline="\r\n")
    assert (
        gpufleet("inspect", "--replay", tmp_path / "saved.json").stdout
        == gpufleet("inspect", "--replay", recorded[2]).stdout
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace("0x2330", "0x2331"), "its checksum does not match"),
        (lambda text: text.replace('"answers"', '"replies"'), "is damaged: Object missing required field `answers`"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format version 2, from a newer gpufleet"),
        (lambda _: '{"gpus": []}', "is not a recording"),
        (lambda _: "[" * 100_000, "is damaged"),
        (lambda _: " " * (33 << 20), "is larger than 32 MiB"),
    ],
)
def test_a_bad_recording_is_refused_by_name(recorded, tmp_path, change, words):
    (file := tmp_path / "bad.json").write_text(change(recorded[2].read_text()))
    done = gpufleet("inspect", "--replay", file)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith(f"gpufleet: {file} ")
    assert words in done.stderr


def test_a_gpu_that_hung_hangs_in_the_replay_too(tmp_path):
    machine = Machine.create(tmp_path / "host", "n1", ["h100", "h100"])
    machine.fault(1, "hang")
    inspect(machine, "--vendor-timeout-seconds=5", "--record", tmp_path / "recording.json")
    gpus = json.loads(gpufleet("inspect", "--replay", tmp_path / "recording.json", "-o", "json").stdout)["gpus"]
    assert [gpu["reason"] for gpu in gpus] == ["", "the driver did not answer within 30 s"]


def test_a_kernel_log_that_cannot_be_read_is_named(tmp_path):
    machine = Machine.create(tmp_path / "host", "n1", ["mi300x"])
    (machine.root / "dev/kmsg").unlink()
    done = gpufleet("inspect", "--host-root", machine.root)
    assert done.returncode == 0
    assert "Problem: cannot read the kernel log" in done.stdout


def test_a_directory_that_is_no_host_is_refused(tmp_path):
    done = gpufleet("inspect", "--host-root", tmp_path)
    assert (done.returncode, "sys/bus/pci/devices does not exist" in done.stderr) == (2, True)


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda file: file.name.partition(".")[0])
def test_each_recorded_machine_still_reads_as_it_did(recording):
    expected = json.loads(recording.with_name(recording.name.replace(".recording.", ".expected.")).read_text())
    found = json.loads(gpufleet("inspect", "--replay", recording, "-o", "json").stdout)
    for part, fields in (("gpus", ("uuid", "pci", "health", "allocatable")), ("incidents", ("pci", "code", "action"))):
        assert [[each[name] for name in fields] for each in found[part]] == [
            [each[name] for name in fields] for each in expected[part]
        ]
