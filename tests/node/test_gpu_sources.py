"""The health sources that judge a driver's readings: NVLink, slowdown, memory and AMD's RAS counters."""

import re

import pynvml
import pytest

from gpufleet.api.errors import InputError
from gpufleet.node.health.memory import MemoryWear
from gpufleet.node.health.nvlinks import NVLinkHealth
from gpufleet.node.health.ras import RasCounters
from gpufleet.node.health.slowdown import Slowdown
from gpufleet.vendors.amd import reader as amd
from gpufleet.vendors.common import pci
from gpufleet.vendors.common.faults.catalogue import Catalogue
from gpufleet.vendors.common.host import Host
from gpufleet.vendors.common.reading import NVLinks, ReaderOptions, Reading, Traits
from gpufleet_lab.hardware.machine import Machine
from gpufleet_lab.hardware.standins import nvml
from tests.machines import examine, offered
from tests.node.sources import Watcher

FIRST = "0000:18:00.0"
DOWN, SLOWED = [(FIRST, "nvlink down")], [(FIRST, "clocks slowdown")]


def watch(kind, count=1):
    return Watcher(kind, None, [f"0000:{0x18 + index:x}:00.0" for index in range(count)])


def reading(**fields):
    return Reading(traits=Traits(), **fields)


def linked(*counts, of=18, **fields):
    """Readings of GPUs that have these many links up."""
    return [
        reading(uuid=f"GPU-{index}", nvlinks=NVLinks(active=count, inactive=tuple(range(count, of)), **fields))
        for index, count in enumerate(counts)
    ]


@pytest.fixture
def machine(tmp_path):
    machine = Machine.create(tmp_path / "host", "n1", ["h100"] * 5 + ["t4", "mi300x"])
    (machine.root / "usr/bin/nvidia-ctk").unlink()
    return machine


async def test_inspect_finds_the_labs_faults_on_the_right_gpus(machine):
    for index, kind in enumerate(["pcie-width", "nvlink-down", "fabric", "spare-rows"]):
        machine.fault(index, kind)
    report, _ = await examine(machine)
    assert offered(report) == [4, 5, 6]
    assert [(gpu.health, gpu.reason) for gpu in report.gpus[:4]] == [
        ("Degraded", "pcie narrow-link needs an inspection"),
        ("Degraded", "nvlink down needs an inspection"),
        ("Unhealthy", "nvlink fabric-unhealthy needs an inspection"),
        ("Degraded", "memory spare-rows needs an inspection"),
    ]
    with pytest.raises(InputError, match="cannot have fault nvlink-down"):
        machine.fault(5, "nvlink-down")


async def test_one_reading_shows_no_lasting_fault_and_a_link_that_sleeps_is_up(machine, monkeypatch):
    machine.fault(0, "throttled")
    machine.fault(1, "ecc-rate")
    sleeps = machine.cards[2].pci
    monkeypatch.setattr(
        nvml, "_is_link_up", lambda card, _: pynvml.NVML_NVLINK_STATE_SLEEP if card.pci == sleeps else 1
    )
    report, inventory = await examine(machine)
    throttled, worn, idle, *_, t4, _ = (card.latest for card in inventory.cards.values())
    assert len(offered(report)) == 7
    assert (throttled.slowed_by, worn.slowed_by, worn.corrected_errors > 0) == ("the power supply's brake", "", True)
    assert (idle.nvlinks.active, t4.nvlinks, t4.banks_without_spare_rows, t4.unread) == (18, None, None, {})


async def test_a_failed_call_makes_its_source_unknown_and_ends_no_incident(machine):
    with machine.editing() as state:
        state.nvml_errors = {"nvmlDeviceGetRowRemapperHistogram": (FIRST, pynvml.NVML_ERROR_UNKNOWN)}
    report, inventory = await examine(machine)
    assert len(offered(report)) == 7
    memory, slowdown = watch(MemoryWear), watch(Slowdown)
    memory.read(reading(banks_without_spare_rows=1))
    for each in (memory, slowdown):
        each.read(inventory.cards[FIRST].latest)
        await each.poll()
    assert memory.faults == [(FIRST, "memory spare-rows")]
    assert memory.source.problem == f"GPU {FIRST}: nvmlDeviceGetRowRemapperHistogram failed with NVML_ERROR_UNKNOWN"
    assert slowdown.source.problem == ""


@pytest.mark.parametrize(
    ("readings", "faults"),
    [
        pytest.param(linked(17, 18, 18, switched=True), DOWN, id="one link to a switch"),
        pytest.param([*linked(0), linked(0, 18, switched=True)[1]], DOWN, id="all links to the switches"),
        pytest.param(linked(16, 18, 18, 18), DOWN, id="direct links"),
        pytest.param(linked(0, 0, of=12), [], id="PCIe cards with no bridge"),
        pytest.param(linked(0, 12, 12, of=12), [], id="a third card beside a bridged pair"),
        pytest.param(linked(8, 8, switched=True), [], id="a model that uses some of its links"),
        pytest.param(linked(4, 4, 5, 5, of=6), [], id="half of a mesh in a virtual machine"),
        pytest.param([*linked(12, 18), reading(nvlinks=NVLinks(mig=True))], [], id="a peer in MIG mode"),
        pytest.param([*linked(12, 18), Reading(silence="lost")], [], id="a lost peer"),
    ],
)
def test_a_link_is_missed_only_if_the_peers_show_that_it_should_be_up(readings, faults):
    assert watch(NVLinkHealth, len(readings)).read(*readings, seconds=60) == faults


def test_links_that_go_down_on_all_gpus_stay_a_fault_through_a_restart():
    links = watch(NVLinkHealth, 2)
    links.read(*linked(18, 18, switched=True))
    assert links.read(*linked(13, 13, switched=True)) == []
    assert len(links.read(*linked(13, 13, switched=True), seconds=20)) == 2
    links.restart()
    assert len(links.read(*linked(13, 13, switched=True), seconds=60)) == 2
    assert links.read(*linked(18, 18, switched=True)) == []


def test_links_that_wait_to_be_trained_after_a_new_driver_raise_nothing():
    links = watch(NVLinkHealth, 2)
    links.read(*linked(18, 18, switched=True))
    links.read(*[Reading(silence="no driver")] * 2)
    assert links.read(*linked(0, 0), seconds=300) == []


def test_each_links_errors_count_from_its_first_reading():
    links = watch(NVLinkHealth)
    assert links.read(*linked(18, crc_errors={"NVLink 0": 10**9})) == []
    old = {"NVLink 0": 10**9, "NVLink 1": 2**32 - 1}
    assert links.read(*linked(18, crc_errors=old, recoveries={"NVLink 1": 7})) == []
    assert links.read(*linked(18, crc_errors=old, recoveries={"NVLink 1": 8})) == []
    assert links.read(*linked(18, crc_errors=old | {"NVLink 0": 10**9 + 60001}, recoveries={"NVLink 1": 10})) == [
        (FIRST, "nvlink crc-errors"),
        (FIRST, "nvlink recoveries"),
    ]
    assert links.source.incidents[1].message.startswith("3 recoveries on NVLink 1 within 600 s")


@pytest.mark.parametrize(("slowed", "well", "faults"), [(70, 10, SLOWED), (50, 10, SLOWED), (50, 50, []), (10, 10, [])])
def test_a_slowdown_must_last_or_keep_coming_back(slowed, well, faults):
    clocks = watch(Slowdown)
    for _ in range(12):
        clocks.read(reading(slowed_by="heat"), seconds=slowed)
        clocks.read(reading(), seconds=well)
    assert clocks.faults == faults


def test_a_gpu_that_cools_down_stays_fenced_for_a_while_and_nothing_changes_meanwhile():
    clocks = watch(Slowdown)
    clocks.read(reading(slowed_by="heat"), seconds=70)
    revision = clocks.inventory.ledger.revision
    clocks.read(reading(slowed_by="heat"), seconds=600)
    assert clocks.read(reading(), seconds=1790) == SLOWED
    assert clocks.inventory.ledger.revision == revision
    assert clocks.read(reading(), seconds=20) == []


def test_corrected_memory_errors_count_by_their_rise_and_by_the_users_limit(tmp_path):
    memory = watch(MemoryWear)
    for count in (10**6, 10**6 + 500, 0, 500):
        assert memory.read(reading(corrected_errors=count)) == []
    (override := tmp_path / "faults.yaml").write_text(
        "memory: {corrected-errors: {degraded: false, limits: {count: 9}}}"
    )
    memory.restart(catalogue=Catalogue.load(override))
    assert memory.read(reading(corrected_errors=600)) == []
    assert memory.read(reading(corrected_errors=610)) == [(FIRST, "memory corrected-errors")]
    assert not memory.source.incidents[0].degraded


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("limits: {rows: 1}", "memory spare-rows: unknown limit 'rows'; expected one of banks"),
        ("limits: {banks: -1}", "the limit banks must be a number from 0 up"),
        ("limits: {banks: .nan}", "the limit banks must be a number from 0 up"),
        ("degraded: maybe", "unknown value of degraded 'maybe'; expected one of true, false"),
    ],
)
def test_a_bad_limit_is_refused_by_name(tmp_path, entry, words):
    (override := tmp_path / "faults.yaml").write_text(f"memory: {{spare-rows: {{{entry}}}}}")
    with pytest.raises(InputError, match=re.escape(words)):
        Catalogue.load(override)


async def test_amds_counters_are_read_as_amdgpu_prints_them(machine):
    host = Host(machine.root)
    device = pci.scan(host)[-1]
    (directory := host.mounted(f"{device.directory}/ras")).mkdir()
    ras, memory = (Watcher(kind, None, [device.address]) for kind in (RasCounters, MemoryWear))

    def faults(umc, xgmi):
        (directory / "umc_err_count").write_text(umc)
        (directory / "aca_xgmi_wafl").write_text(xgmi)
        found = amd.Reader(host, ReaderOptions()).read(device)
        return [title for _, title in ras.read(found) + memory.read(found)]

    assert faults("ue: 3\nce: 90000\nde: 1\n", "ue: 1\nce: 5000\nde: 0\n") == []
    assert faults(*["Query currently inaccessible\n"] * 2) == []
    assert (await ras.poll(), ras.source.problem) == ([], "")
    assert faults("ue: 3\nce: 90001\n", "?") == []
    assert (await ras.poll(), ras.source.problem) == (
        [],
        f"GPU {device.address}: the RAS block xgmi_wafl gives no counts",
    )
    assert faults("ue: 4\nce: 99000\nde: 1\n", "ue: 1\nce: 9000\nde: 0\n") == [
        "ras uncorrected-errors",
        "ras xgmi-errors",
        "memory corrected-errors",
    ]
    host.mounted(f"{device.directory}/current_compute_partition").unlink()
    assert amd.Reader(host, ReaderOptions()).read(device).ras.uncorrected == {"umc": 4}


def test_a_gpu_with_spare_links_is_well_if_its_link_came_back_while_nobody_watched():
    links = watch(NVLinkHealth)
    links.read(*linked(12))
    assert links.read(*linked(11), seconds=30) == DOWN
    links.restart()
    assert links.read(*linked(12)) == []
