import asyncio
import json
import shutil
import threading

import pytest

from gpufleet.node import nics, recording
from gpufleet.node.health.incidents import without_removed_gpus
from gpufleet.node.health.nic_ports import NicPorts
from gpufleet.node.health.source import HealthSource
from gpufleet.vendors.common.host import Host, RecordingHost
from tests.machines import source_of
from tests.node.sources import Watcher, link, write
from tests.support import CORPUS

GPUS = [f"0000:{bus}:00.0" for bus in (13, 23, 33, 43)]
DOWN = {"state": "1: DOWN", "rate": "10 Gb/sec (4X SDR)"}
UP = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)"}
SLOW = {"rate": "200 Gb/sec (2X NDR)"}
COUNTERS = ("link_downed", "symbol_error", "local_link_integrity_errors", "excessive_buffer_overrun_errors")
GID, NO_GID = "fe80:0000:0000:0000:a288:c203:00ab:cdef", ":".join(["0000"] * 8)
IPV4_GID = "0000:0000:0000:0000:0000:ffff:c000:0207"
ROUTES = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"


class Server:
    """Four PCIe switches under two root complexes, each with a GPU."""

    def __init__(self, root):
        self.root, self.sys = root, root / "sys"
        for switch, gpu in enumerate(GPUS):
            self.function(gpu, switch)

    def function(self, address, switch):
        bridges = f"pci0000:0{switch // 2}/0000:0{switch // 2}:0{switch}.0/0000:{switch + 1}0:00.0"
        place = self.sys / "devices" / bridges / f"0000:{switch + 1}1:0{address[6]}.0" / address
        place.mkdir(parents=True)
        link(self.sys / "bus/pci/devices" / address, f"../../../{place.relative_to(self.sys)}")
        return place

    def nic(self, name, switch, layer="InfiniBand", bus=4, interface="", **files):
        address = f"0000:{switch + 1}{bus}:00.0"
        place = self.function(address, switch)
        link(place / f"infiniband/{name}/device", f"../../../{address}")
        link(place / "driver", "../mlx5_core")
        link(self.sys / "class/infiniband" / name, f"../../{place.relative_to(self.sys)}/infiniband/{name}")
        write(place, {f"infiniband/{name}/board_id": "MT_0000000838"})
        if interface:
            write(place / "net" / interface, {"carrier": 1, "flags": "0x1003"})
        counters = {f"counters/{counter}": 0 for counter in (*COUNTERS, "port_rcv_data")}
        self.port(name, UP | counters | {"link_layer": layer, "gids/0": GID} | files)
        return place

    def fabric(self, layer="InfiniBand"):
        return [self.nic(f"mlx5_{n}", n, layer, interface=f"eth{n}" * (layer != "InfiniBand")) for n in range(4)]

    def port(self, name, files):
        write(self.sys / f"class/infiniband/{name}/ports/1", files)

    def address(self, number, index=1, owner=""):
        self.port(f"mlx5_{number}", {f"gids/{index}": IPV4_GID, f"gid_attrs/ndevs/{index}": owner or f"eth{number}"})

    def unlist(self, name):
        (self.sys / "class/infiniband" / name).unlink()

    async def watch(self):
        watcher = Watcher(NicPorts, self.root, GPUS)
        assert (await watcher.after(), watcher.source.problem) == ([], "")
        return watcher


def nics_in_use(root):
    found = nics.scan(Host(root), GPUS)
    return [nic for nic in found if not nic.management and any(port.link is nics.Link.UP for port in nic.ports)]


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


@pytest.mark.corpus
async def test_a_real_h100_server_raises_nothing_until_a_port_fails(tmp_path):
    """It has saturated counters, and an Ethernet bond that is slower by design."""
    tree = tmp_path / "sys/class/infiniband"
    write(tree, json.loads((CORPUS / "network/sys-class-infiniband-h100.json").read_text()))
    watcher = Watcher(NicPorts, tmp_path, GPUS)
    assert (await watcher.after(13), watcher.source.problem) == ([], "")
    assert [port.nic for port in watcher.inventory.ports] == [f"mlx5_{n}" for n in (0, 1, 4, 5, 6, 7, 8, 9)]
    for name, files in {"mlx5_4": DOWN, "mlx5_5": SLOW, "mlx5_bond_0": DOWN}.items():
        write(tree / name / "ports/1", files)
    once = Watcher(NicPorts, tmp_path, GPUS)
    await once.source.inspect()
    assert await watcher.after() == once.found == [("mlx5_4/1", "down"), ("mlx5_5/1", "slow")]
    assert {verdict.gpu.health for verdict in watcher.inventory.verdicts.values()} == {"Unhealthy"}


async def test_a_dead_port_fences_the_gpu_beside_it_until_it_is_up(server):
    server.fabric()
    watcher = await server.watch()
    server.port("mlx5_2", DOWN)
    assert await watcher.after(1) == []
    assert await watcher.after(1) == [("mlx5_2/1", "down")]
    [incident] = watcher.inventory.ledger.open
    assert (incident.subject, incident.pci, incident.action) == ("NIC", "0000:34:00.0", "inspect")
    assert [pci for pci, verdict in watcher.inventory.verdicts.items() if verdict.gpu.health == "Unhealthy"] == [
        GPUS[2]
    ]
    watcher.restart(reboot=True)
    assert await watcher.after() == [("mlx5_2/1", "down")]
    server.port("mlx5_2", UP)
    assert await watcher.after(1) == []


@pytest.mark.parametrize("reboot", [False, True])
async def test_a_port_that_died_while_nobody_watched_is_found(server, reboot):
    server.fabric()
    watcher = await server.watch()
    server.port("mlx5_2", DOWN)
    watcher.restart(reboot)
    assert await watcher.after() == ([] if reboot else [("mlx5_2/1", "down")])
    assert await watcher.after(every=180) == [("mlx5_2/1", "down")]


async def test_nothing_changes_at_rest(server):
    server.fabric()
    watcher, changes = await server.watch(), []
    watcher.inventory.subscribers.append(lambda: changes.append(1))
    assert (await watcher.after(7), changes) == ([], [])


async def test_ports_that_do_not_count_raise_nothing(server):
    server.fabric()
    server.nic("uncabled", 0, bus=5, **DOWN)
    link(server.nic("virtual", 1, bus=5) / "physfn", "../0000:24:00.0")
    server.nic("routed", 2, "Ethernet", bus=5, interface="eno1")
    server.nic("far", 7, "Ethernet", interface="eno2")
    write(server.sys / "class/net", {"vlan7/lower_bond0": "", "bond0/lower_eno1": ""})
    routes = "vlan7 00000000 010200C0 0003 0 0 100 00000000 0 0 0\nvlan9 00000000 010200C0 0003 0 0 900 00000000 0 0 0"
    write(server.root, {"proc/1/net/route": ROUTES + routes})
    in_use = nics_in_use(server.root)
    assert [(nic.name, nic.gpus) for nic in in_use] == [(f"mlx5_{n}", (gpu,)) for n, gpu in enumerate(GPUS)]
    watcher = await server.watch()
    for name in ("virtual", "routed", "far"):
        server.port(name, DOWN)
    assert await watcher.after(every=600) == []


async def test_deleting_the_gpunode_accepts_a_cable_that_was_pulled_for_good(server):
    server.fabric()
    watcher = await server.watch()
    server.port("mlx5_2", DOWN | {"counters/port_rcv_data": 7})
    assert await watcher.after()
    watcher.inventory.forget_absent()
    assert await watcher.after() == []
    watcher.restart()
    assert (await watcher.after(), len(watcher.inventory.ports)) == ([], 3)


async def test_a_new_node_on_an_old_disk_keeps_only_the_faulty_ports(server):
    server.fabric()
    watcher = await server.watch()
    server.port("mlx5_2", DOWN)
    await watcher.after()
    assert [port.nic for port in without_removed_gpus(watcher.inventory.health, GPUS).ports] == ["mlx5_2"]


async def test_efa_goes_by_its_carrier_and_an_idle_interface_is_no_fault(server):
    places = server.fabric("Unspecified")
    watcher = await server.watch()
    write(places[0], {"net/eth0/carrier": 0})
    write(places[1], {"net/eth1/carrier": "", "net/eth1/flags": "0x1002"})
    server.port("mlx5_1", DOWN)
    assert await watcher.after() == [("mlx5_0/1", "down")]


@pytest.mark.parametrize("saturated", [False, True])
async def test_three_drops_are_flapping_until_the_link_has_been_quiet(server, saturated):
    server.fabric()
    server.port("mlx5_1", {"counters/link_downed": 255 if saturated else 40})
    watcher = await server.watch()
    for drop in range(3):
        assert watcher.found == []
        server.port("mlx5_1", DOWN if saturated else {"counters/link_downed": 41 + drop})
        await watcher.after(1)
        server.port("mlx5_1", UP)
        await watcher.after(1)
    assert watcher.found == [("mlx5_1/1", "flapping")]
    watcher.restart()
    assert await watcher.after(every=200) == [("mlx5_1/1", "flapping")]
    assert await watcher.after(every=300) == []


@pytest.mark.parametrize(
    ("counters", "codes"),
    [
        ({"symbol_error": 1120}, []),
        ({"symbol_error": 1121}, ["symbol-errors"]),
        ({"symbol_error": 0}, []),
        ({"symbol_error": 9000, "link_downed": 1}, []),
        ({"local_link_integrity_errors": 1}, ["link-errors"]),
        ({"excessive_buffer_overrun_errors": 1}, ["link-errors"]),
    ],
)
async def test_only_a_rise_of_an_error_counter_counts(server, counters, codes):
    server.nic("mlx5_0", 0, **{"counters/symbol_error": 1000})
    watcher = await server.watch()
    server.port("mlx5_0", {f"counters/{name}": value for name, value in counters.items()})
    assert [code for _, code in await watcher.after(6)] == codes


async def test_a_port_that_is_slow_from_the_start_is_degraded(server):
    server.fabric()
    server.port("mlx5_3", SLOW)
    watcher = Watcher(NicPorts, server.root, GPUS)
    assert await watcher.after() == [("mlx5_3/1", "slow")]
    assert watcher.inventory.ledger.open[0].degraded


async def test_a_slower_storage_network_and_a_changed_fabric_raise_nothing(server):
    server.fabric()
    server.nic("storage", 0, bus=5, **SLOW)
    watcher = await server.watch()
    server.port("mlx5_1", DOWN)
    assert await watcher.after() == [("mlx5_1/1", "down")]
    for n in range(4):
        server.port(f"mlx5_{n}", UP | SLOW)
    assert await watcher.after() == []


async def test_a_lone_port_is_compared_with_its_own_past(server):
    server.nic("mlx5_0", 0)
    watcher = await server.watch()
    watcher.restart(reboot=True)
    server.port("mlx5_0", SLOW)
    assert await watcher.after() == [("mlx5_0/1", "slow")]


async def test_bad_gids(server):
    places = server.fabric("Ethernet")
    server.nic("mlx5_4", 0, "Ethernet", bus=5, interface="eth4")
    # No port has an address, which is how a fabric with virtual functions looks.
    watcher = await server.watch()
    assert await watcher.after(12) == []
    for n in range(3):
        server.port(f"mlx5_{n}", {"gids/1": NO_GID})
        server.address(n, 2)
    server.port("mlx5_4", {"gids/0": NO_GID})
    assert await watcher.after(12) == [("mlx5_3/1", "no-address"), ("mlx5_4/1", "no-address")]
    server.address(3)
    # A pod has taken this interface, and its GIDs with it.
    shutil.rmtree(places[0] / "net/eth0")
    server.port("mlx5_0", {"gids/0": NO_GID, "gids/2": NO_GID})
    assert await watcher.after(12) == [("mlx5_4/1", "no-address")]
    server.port("mlx5_0", DOWN)
    assert await watcher.after() == [("mlx5_4/1", "no-address")]


async def addressed_fabric(server):
    places = server.fabric("Ethernet")
    for n in range(4):
        server.address(n)
    return places, await server.watch()


async def test_a_roce_port_that_loses_its_address_is_fenced_also_after_a_reboot(server):
    _, watcher = await addressed_fabric(server)
    server.port("mlx5_1", {"gids/1": NO_GID})
    watcher.restart(reboot=True)
    assert await watcher.after(17) == []
    assert await watcher.after(12) == [("mlx5_1/1", "bad-gid")]
    assert [(found.action.fences, found.gpus) for found in watcher.source.incidents] == [(True, (GPUS[1],))]
    server.address(1)
    assert await watcher.after(6) == []


@pytest.mark.parametrize(("owner", "fences"), [("eth1", True), ("vlan7", True), ("net1", False), ("eth0", False)])
async def test_only_an_address_that_the_host_had_on_the_port_can_be_lost(server, owner, fences):
    """A pod's interface may have the name of one that the host has on another NIC."""
    server.fabric("Ethernet")
    write(server.sys / "class/net", {"vlan7/lower_eth1": "", "eth0/flags": "0x1003"})
    server.address(0)
    for index in range(1, 20):
        server.address(1, index, "net1")
    server.address(1, 20, owner)
    watcher = await server.watch()
    server.port("mlx5_1", {f"gids/{index}": NO_GID for index in range(1, 21)})
    assert await watcher.after(30) == [("mlx5_1/1", "bad-gid")] * fences


@pytest.mark.parametrize("cause", ["bond", "pod", "new network"])
async def test_a_roce_address_that_was_taken_away_on_purpose_fences_nothing(server, cause):
    places, watcher = await addressed_fabric(server)
    await watcher.after(20)
    for n in range(4 if cause == "new network" else 1):
        server.port(f"mlx5_{n}", {"gids/1": NO_GID})
    if cause == "bond":
        link(places[0] / "net/eth0/master", "../bond0")
    if cause == "pod":
        (places[0] / "net/eth0").rename(server.sys / "eth0")
        await watcher.after(1)
        (server.sys / "eth0").rename(places[0] / "net/eth0")
    await watcher.after(24)
    assert not any(found.action.fences for found in watcher.source.incidents)


async def test_a_lost_nic_is_named_although_the_others_are_renumbered(server):
    places = server.fabric()
    watcher = await server.watch()
    server.port("mlx5_3", DOWN)
    await watcher.after()
    shutil.rmtree(places[2])
    server.unlist("mlx5_2")
    (server.sys / "class/infiniband/mlx5_3").rename(server.sys / "class/infiniband/mlx5_2")
    watcher.restart(reboot=True)
    await watcher.after(every=200)
    found = {(incident.code, incident.part, *incident.gpus) for incident in watcher.inventory.ledger.open}
    assert found == {("gone", "mlx5_2/1", GPUS[2]), ("down", "mlx5_2/1", GPUS[3])}
    server.nic("mlx5_9", 2, bus=6)
    assert await watcher.after() == [("mlx5_2/1", "down")]


@pytest.mark.parametrize("why", ["crashed", "in a pod", "passed through", "driver upgrade"])
async def test_a_nic_that_is_only_out_of_sight_is_not_gone(server, why):
    places = server.fabric()
    watcher = await server.watch()
    for n in range(4 if why == "driver upgrade" else 1):
        server.unlist(f"mlx5_{n}")
    write(server.sys, {"module/ib_core/parameters/netns_mode": "N" if why == "in a pod" else "Y"})
    if why == "passed through":
        (places[0] / "driver").unlink()
        link(places[0] / "driver", "../vfio-pci")
    assert await watcher.after(4) == ([("mlx5_0/1", "gone")] if why == "crashed" else [])


@pytest.mark.parametrize("file", ["state", "rate", "counters/link_downed", "counters/symbol_error"])
@pytest.mark.parametrize("text", ["", "garbled"])
async def test_an_unreadable_file_is_unknown_and_hides_no_other_port(server, file, text):
    server.fabric()
    watcher = await server.watch()
    server.port("mlx5_0", {file: text})
    server.port("mlx5_1", DOWN)
    assert await watcher.after(6) == [("mlx5_1/1", "down")]
    assert watcher.source.problem == f"cannot read /sys/class/infiniband/mlx5_0/ports/1/{file}"


async def test_a_recording_replays_and_holds_no_guid_or_address(server, tmp_path):
    server.fabric("Ethernet")
    server.nic("rocex0a88c20300abcdef", 0, "Ethernet", bus=5, interface="enx0a88c2abcdef")
    server.address(0)
    server.port("mlx5_1", DOWN | {"counters/port_rcv_data": 7})
    write(server.root, {"proc/1/net/route": ROUTES + "enx0a88c2abcdef 00000000 010200C0 0003 0 0 0 00000000 0 0 0"})
    live = Watcher(NicPorts, server.root, GPUS, RecordingHost(server.root))
    await live.source.inspect()
    recording.save(file := tmp_path / "recording.json", live.host, "", "")
    assert [secret for secret in ("cdef", "c000:0207", "010200C0") if secret in file.read_text()] == []
    shutil.rmtree(server.sys)
    replayed = Watcher(NicPorts, server.root, GPUS, recording.load(file)[0])
    await replayed.source.inspect()
    assert (replayed.found, replayed.inventory.ports) == ([("mlx5_1/1", "down")], live.inventory.ports)


async def test_a_read_that_hangs_takes_only_one_thread():
    release, threads = threading.Event(), []

    class Hung(HealthSource):
        NAME = "hung"

        async def poll(self):
            await self.in_thread(lambda: (threads.append(1), release.wait()))

    source = source_of(Hung, timeout_seconds=0.01)
    for _ in range(3):
        await source.refresh()
    release.set()
    await asyncio.get_running_loop().shutdown_default_executor()
    assert (source.problem, threads) == ("it did not answer within 0.01 s", [1])


async def test_an_iwarp_port_has_a_gid(server):
    server.nic("irdma0", 0, "Ethernet", interface="eth0", **{"gids/0": "3cfd:feab:cdef:0000:0000:0000:0000:0000"})
    assert await (await server.watch()).after(12) == []


@pytest.mark.parametrize("fast", [1, 2])
async def test_a_slower_port_beside_a_few_fast_ones_raises_nothing(server, fast):
    for n in range(fast):
        server.nic(f"mlx5_{n}", n)
    server.nic("storage", 0, bus=5, **SLOW)
    assert len((await server.watch()).inventory.ports) == fast + 1


@pytest.mark.parametrize(("down", "found"), [(1, [("mlx5_0/1", "down")]), (2, [])])
async def test_old_traffic_counts_only_after_the_boots_grace_and_if_most_peers_are_up(server, down, found):
    server.fabric()
    for n in range(down):
        server.port(f"mlx5_{n}", {"state": "2: INIT", "counters/port_rcv_data": 72})
    assert await (await server.watch()).after(every=180) == found


async def test_ports_may_train_after_a_new_driver_beside_another_makers_nic(server):
    places = server.fabric()
    write(server.nic("irdma0", 0, "Ethernet", bus=5, interface="eno1"), {"vendor": "0x8086"})
    watcher, listed = await server.watch(), server.sys / "class/infiniband"
    for n, place in enumerate(places):
        write(place, {"vendor": "0x15b3"})
        server.port(f"mlx5_{n}", DOWN)
        (listed / f"mlx5_{n}").rename(server.sys / f"mlx5_{n}")
    assert await watcher.after(every=300) == []
    for n in range(4):
        (server.sys / f"mlx5_{n}").rename(listed / f"mlx5_{n}")
        assert await watcher.after(3) == []
    assert [code for _, code in await watcher.after(every=60)] == ["down"] * 4


def test_on_azure_only_infiniband_is_watched(tmp_path):
    for name, layer in (("mlx5_an0", "Ethernet"), ("mlx5_ib0", "InfiniBand")):
        place = f"devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/MSFT1000:00/{name}"
        write(tmp_path / "sys" / place / "ports/1", UP | {"link_layer": layer})
        link(tmp_path / "sys/class/infiniband" / name, f"../../{place}")
    assert [nic.name for nic in nics_in_use(tmp_path)] == ["mlx5_ib0"]
