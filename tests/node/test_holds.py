from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.api.checks import RUN_LABEL
from gpufleet.api.nodehold import NodeHold
from gpufleet.node.dra import protocol
from tests.support import unique

POD_UID = "0b5f2c1e-7c1d-4f3a-9e55-3d1c2b4a5f60"


async def ask_for_hold(rig, index):
    spec = {"node": rig.name, "owner": "tests", "scope": "Devices", "devices": [rig.pci(index)]}
    manifest = {
        "apiVersion": NodeHold.KIND.api_version,
        "kind": "NodeHold",
        "metadata": {"name": unique("h")},
        "spec": spec,
    }
    return await rig.client.create(NodeHold, manifest)


async def hold_gpu(rig, index, phase):
    hold = await ask_for_hold(rig, index)
    await rig.set_status(hold, {"phase": phase})
    await rig.when(lambda status: status.holds and status.holds[0].handles_closed)
    return hold


async def check(rig, hold, after, since=None):
    asked = {
        "id": unique("c"),
        "after": after,
        "since": since or datetime.now(UTC),
        "settleSeconds": 0,
        "timeoutSeconds": 1,
    }
    await rig.client.patch(hold, {"spec": {"check": asked}})
    status = await rig.when(lambda status: status.holds[0].check and status.holds[0].check.id == asked["id"])
    return status.holds[0].check


def open_in_process(rig, pid, command, file, cgroup):
    process = rig.machine.root / "proc" / str(pid)
    (process / "fd").mkdir(parents=True)
    (process / "fd/7").symlink_to(file)
    (process / "comm").write_text(f"{command}\n")
    (process / "cgroup").write_text(f"0::{cgroup}\n")


async def test_a_held_gpu_is_withdrawn_let_go_and_its_users_are_named(rig, client):
    user, neighbour = await rig.claim(1), await rig.claim(2)
    for claim in (user, neighbour, await rig.claim(1, admin=True)):
        await rig.prepare(claim)
    in_pod = f"/kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice/cri-containerd-{'c' * 64}.scope"
    open_in_process(rig, 100, "train", "/dev/nvidia1", in_pod)
    open_in_process(rig, 101, "train", "/dev/nvidia1", in_pod)
    open_in_process(rig, 200, "nvtop", "/run/nvidia/driver/dev/nvidia1", "/user.slice")
    open_in_process(rig, 300, "other", "/dev/nvidia2", "/user.slice")
    open_in_process(rig, 400, "nvidia-persiste", "/dev/nvidia1", "/system.slice")
    [probe] = rig.children()
    hold = await hold_gpu(rig, 1, "Draining")
    [report] = (await rig.status()).holds
    assert report.claims == (user.key,)
    assert [(each.pid, each.pod_uid, each.container_id) for each in report.holders] == [
        (100, POD_UID, "c" * 64),
        (200, "", ""),
    ]
    assert probe not in rig.children()
    await rig.offers(0, 2, 3)
    await rig.unprepare(user)
    await rig.when(lambda status: not status.holds[0].claims)
    assert "NodeHold" in (await rig.prepare(await rig.claim(1))).error

    # A reset takes the GPU off the bus for a while, and the node's process may restart meanwhile.
    await rig.set_status(hold, {"phase": "Ready"})
    with rig.machine.editing() as state:
        state.cards[1].on_bus = False
    await rig.restart()
    await rig.offers(0, 2, 3)
    with rig.machine.editing() as state:
        state.cards[1].on_bus = True
    await client.delete(hold)
    await rig.offers(0, 1, 2, 3)
    status = await rig.when(lambda status: not status.holds)
    assert (status.incidents, status.history) == ((), ())


async def test_a_virtual_machine_is_found_by_its_vfio_files(rig):
    gpu, neighbour = (rig.machine.root / "sys/bus/pci/devices" / rig.pci(index) for index in (1, 2))
    mediated = gpu / "virtfn0/4b20d080-1b54-4048-85b3-a6a62d165c01"
    for directory in (mediated, gpu / "vfio-dev/vfio3"):
        directory.mkdir(parents=True)
    for group, device in enumerate((gpu, gpu / "virtfn0", mediated, neighbour), 41):
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
    for pid, file in enumerate(("41", "42", "43", "devices/vfio3", "44", "vfio"), 100):
        open_in_process(rig, pid, "qemu-kvm", f"/dev/vfio/{file}", "/machine.slice")
    await hold_gpu(rig, 1, "Draining")
    [report] = (await rig.status()).holds
    assert [(each.pid, each.pci) for each in report.holders] == [(pid, rig.pci(1)) for pid in range(100, 104)]


async def test_the_fence_clears_only_after_a_checked_reset(rig, client):
    """Case 12."""
    rig.xid(1, 109)
    hold = await hold_gpu(rig, 1, "Ready")
    assert (await check(rig, hold, "none")).message == f"{rig.pci(1)}: xid 109 is still open"

    reset_ended = datetime.now(UTC)
    rig.xid(1, 109)
    await rig.settle()
    assert (await check(rig, hold, "reset", reset_ended)).message == f"{rig.pci(1)}: xid 109 was logged again"

    assert (await check(rig, hold, "reset")).passed
    await client.delete(hold)
    await rig.offers(0, 1, 2, 3)
    await rig.restart()
    status = await rig.settle()
    assert (status.summary, status.history[0].count, status.history[0].cleared_by) == ("4/4", 2, "a check after reset")


@pytest.mark.parametrize(
    ("model", "fault", "words"), [("h100", "stuck", "recovery-reset"), ("b580", "wedged", "still open")]
)
async def test_a_reset_that_healed_nothing_fails_the_check(make_rig, client, model, fault, words):
    rig = await (await make_rig(model, model)).start()
    rig.machine.fault(0, fault)
    hold = await hold_gpu(rig, 0, "Ready")
    result = await check(rig, hold, "reset")
    assert not result.passed
    assert words in result.message
    await client.delete(hold)
    assert (await rig.when(lambda status: not status.holds)).gpus[0].health == "Unhealthy"
    await rig.offers(1)


async def test_a_narrow_link_fails_no_check_and_keeps_only_new_work_off(rig, client):
    running = await rig.claim(1)
    await rig.prepare(running)
    for index in (0, 1):
        rig.machine.fault(index, "pcie-width")
    rig.xid(0, 109)
    await rig.when(lambda status: len(status.incidents) == 3)
    await rig.offers(2, 3)
    hold = await hold_gpu(rig, 0, "Ready")
    assert (await check(rig, hold, "reset")).passed
    await client.delete(hold)
    status = await rig.when(lambda status: status.gpus[0].reason == "pcie narrow-link needs an inspection")
    assert [gpu.health for gpu in status.gpus] == ["Degraded", "Degraded", "Healthy", "Healthy"]
    assert not (await rig.prepare(running)).error
    assert "is fenced: pcie narrow-link" in (await rig.prepare(await rig.claim(0))).error
    async with rig.channel() as channel:
        stream = protocol.WATCH_HEALTH.stub(channel)(protocol.WATCH_HEALTH.request(), timeout=60)
        assert [each.health for each in (await stream.read()).devices] == [1, 1, 1, 1]


async def test_neighbours_are_still_watched_and_keep_a_generated_spec_through_a_restart(make_rig):
    rig = await make_rig(*["h100"] * 4)
    (rig.cdi_dir / "nvidia.yaml").unlink()
    await rig.start()
    await rig.prepare(await rig.claim(3))
    await hold_gpu(rig, 0, "Ready")
    await rig.restart()
    await rig.offers(1, 2, 3)
    assert len(rig.leftovers()) == 2
    rig.machine.fault(1, "needs-reset")
    with rig.machine.editing() as state:
        state.cards[2].on_bus = False
    await rig.offers(3)


@pytest.mark.parametrize("generates_specs", [False, True])
async def test_the_claim_of_an_active_check_is_prepared_after_a_restart(make_rig, client, generates_specs):
    rig = await make_rig(*["h100"] * 3)
    if generates_specs:
        (rig.cdi_dir / "nvidia.yaml").unlink()
    await rig.start()
    labels = {"metadata": {"labels": {RUN_LABEL: "run"}}}
    await client.patch(await hold_gpu(rig, 0, "Ready"), labels)
    await hold_gpu(rig, 1, "Ready")
    claims = [await client.patch(await rig.claim(index), labels) for index in (0, 1)]
    await rig.restart()
    await rig.offers(2)
    assert not (await rig.prepare(claims[0])).error
    assert "is not ready" in (await rig.prepare(claims[1])).error


async def test_a_check_clears_need_of_replacement_only_after_a_reboot_without_it(rig):
    rig.xid(0, 54, "Auxiliary power is not connected to the GPU board")
    hold = await hold_gpu(rig, 0, "Ready")
    await rig.settle()
    assert "xid 54 is still open" in (await check(rig, hold, "reflash")).message
    await rig.reboot()
    assert not (await check(rig, hold, "none")).passed
    assert (await check(rig, hold, "reset")).passed


async def test_a_plain_drain_is_reported_once_and_a_slow_one_names_its_claims(rig, client):
    claims = [await rig.claim(index) for index in (0, 1)]
    holds = []
    for index, (claim, minutes_ago) in enumerate(zip(claims, (-10, 10), strict=True)):
        await rig.prepare(claim)
        holds.append(await ask_for_hold(rig, index))
        admitted_at = datetime.now(UTC) - timedelta(minutes=minutes_ago)
        await rig.set_status(holds[-1], {"phase": "Draining", "admittedAt": admitted_at})
    assert [each.claims for each in (await rig.when(lambda status: status.holds)).holds] == [(claims[1].key,)]
    await rig.unprepare(claims[0])
    await rig.when(lambda status: [each.claims for each in status.holds] == [(), (claims[1].key,)])


async def test_a_claim_that_tolerates_faults_does_not_get_a_held_gpu(rig):
    rig.xid(0, 109)
    await rig.offers(1, 2, 3)
    await hold_gpu(rig, 0, "Ready")
    tolerant = await rig.claim(0, tolerations=[{"key": "gpufleet.dev/unhealthy", "operator": "Exists"}])
    assert "is fenced" in (await rig.prepare(tolerant)).error
