import asyncio
import json
import shutil

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpufleet.api.gpunode import GPUNode
from gpufleet.node.dra import protocol
from gpufleet.support.kubernetes_messages import waits_for_an_earlier_claim
from gpufleet_lab.hardware import nvidia_files
from tests.node.rig import request_for
from tests.node.sharing import GIB, config, instances, label, needs_root, part, request, supervisor, variables_of
from tests.support import eventually

# Runs the node, and kills it just before the Nth change to a claim's files.
DIE_AT_STEP = """
import os, pathlib, sys
from gpufleet.cli.main import main
armed = pathlib.Path(os.environ["STEPS_FILE"])
def hook(event, arguments):
    changes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_CREAT)
    if changes and "claim" in str(arguments[0]) and armed.exists():
        steps = int(armed.read_text())
        if steps == 0:
            armed.unlink()
            os.kill(os.getpid(), 9)
        armed.write_text(str(steps - 1))
sys.addaudithook(hook)
main()
"""


def injected(rig, device):
    """What a container runtime would give a container for one prepared device: its files and variables."""
    known = {}
    for path in rig.cdi_dir.glob("gpu.gpufleet.dev*.json"):
        spec = json.loads(path.read_text())
        known |= {f"{spec['kind']}={each['name']}": each["containerEdits"] for each in spec["devices"]}
    edits = [known[name] for name in device.cdi_device_ids]
    return {node["path"] for each in edits for node in each["deviceNodes"]}, {
        v for each in edits for v in each.get("env", ())
    }


async def shares(rig):
    """The bytes that the node's metrics give for each claim, GPU and kind of share."""
    families = text_string_to_metric_families((await rig.http("/metrics"))[1])
    [samples] = [family.samples for family in families if family.name == "gpufleet_gpu_share_bytes"]
    return {(labels["claim"], labels["pci"], labels["kind"]): value for _, labels, value, *_ in samples}


async def test_each_request_gets_only_its_own_gpu(make_rig):
    rig = await (await make_rig("h100", "h100", "mi300x", "b580")).start()
    claim = await rig.claim(1, 2, 3)
    prepared = await rig.prepare(claim)
    assert [(list(each.request_names), each.pool_name, each.device_name) for each in prepared.devices] == [
        ([f"r{n}"], rig.name, rig.device(n + 1)) for n in range(3)
    ]
    nvidia, amd, intel = (injected(rig, each) for each in prepared.devices)
    assert nvidia == (
        {"/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"},
        {
            f"GPUFLEET_GPU_0000_1B_00_0={rig.machine.cards[1].uuid}",
            "NVIDIA_VISIBLE_DEVICES=void",
            "NVIDIA_CTK_LIBCUDA_DIR=/usr/lib64",
        },
    )
    assert amd[0] == {"/dev/dri/card2", "/dev/dri/renderD130", "/dev/kfd"}
    assert intel[0] == {"/dev/dri/card3", "/dev/dri/renderD131"}

    assert await rig.prepare(claim) == prepared
    for _ in range(2):
        assert not (await rig.unprepare(claim)).error
        assert rig.leftovers() == []


async def test_a_gpu_waits_for_its_last_claim_to_be_released(rig, client):
    """Case 9: the first pod was deleted by force, and its containers still run."""
    first, second = await rig.claim(0, pods=2), await rig.claim(1, 0)
    assert not (await rig.prepare(first)).error
    await client.delete(first)
    await rig.restart()
    refusal = (await rig.prepare(second)).error
    assert f"still prepared for claim {first.key}" in refusal and waits_for_an_earlier_claim(refusal)
    assert not (await rig.prepare(await rig.claim(0, 1, admin=True))).error
    await rig.unprepare(first)
    assert not (await rig.prepare(second)).error


async def test_of_claims_that_race_for_a_gpu_one_wins(rig):
    claims = [await rig.claim(2) for _ in range(8)]
    results = await asyncio.gather(*map(rig.prepare, claims))
    assert sum(not each.error for each in results) == 1


async def test_a_whole_gpu_and_its_mig_devices_exclude_each_other(rig):
    whole = await rig.claim(0)
    await rig.prepare(whole)
    with rig.machine.editing() as state:
        state.cards[0].mig_profiles = ["3g.40gb", "3g.40gb"]
    nvidia_files.write_host_spec(rig.machine.root, state)
    halves = [state.cards[0].mig_uuid(n).lower() for n in range(2)]
    await rig.offers(*halves, 1, 2, 3)
    claims = [await rig.claim(half) for half in halves]
    assert "still prepared" in (await rig.prepare(claims[0])).error
    await rig.unprepare(whole)
    assert [(await rig.prepare(claim)).error for claim in claims] == ["", ""]


async def test_a_gpu_fenced_after_scheduling_goes_only_to_those_who_accept_that(rig):
    running = await rig.claim(0)
    await rig.prepare(running)
    rig.xid(0, 109)
    rig.xid(1, 109)
    await rig.offers(2, 3)
    assert not (await rig.prepare(running)).error
    assert (await rig.prepare(await rig.claim(1))).error == f"GPU {rig.pci(1)} is fenced: xid 109 needs a reset"
    assert not (await rig.prepare(await rig.claim(1, admin=True))).error
    tolerant = await rig.claim(1, tolerations=[{"key": "gpufleet.dev/unhealthy", "operator": "Exists"}])
    assert not (await rig.prepare(tolerant)).error


async def test_a_bad_claim_fails_alone_and_by_name(rig, client):
    good, gone, stranger, forged = [await rig.claim(device) for device in (0, 1, "gpu-0000-ee-00-0", 2)]
    await client.delete(gone)
    forged.metadata.uid = "../../escape"
    results = (await rig.call(protocol.PREPARE, request_for(gone, stranger, forged, good))).claims
    assert "no longer exists" in results[gone.metadata.uid].error
    assert "this node no longer has it" in results[stranger.metadata.uid].error
    assert "is not a UID" in results[forged.metadata.uid].error
    assert len(results[good.metadata.uid].devices) == 1
    assert len(rig.leftovers()) == 2


@pytest.mark.parametrize("model", ["mi300x", "h100"])
async def test_after_a_reboot_the_spec_has_the_same_gpu_at_its_new_path(make_rig, model):
    """Case 10."""
    rig = await (await make_rig(model, model)).start()
    claim = await rig.claim(0)
    [device] = (await rig.prepare(claim)).devices
    old_files, variables = injected(rig, device)
    assert old_files >= set(rig.machine.cards[0].device_files)
    rig.kill()
    with rig.machine.editing() as state:
        state.cards[0].minor, state.cards[1].minor = 1, 0
    await rig.reboot()
    files, same_variables = injected(rig, device)
    assert files >= set(state.cards[0].device_files)
    assert not files & set(state.cards[1].device_files)
    assert same_variables == variables
    assert list((await rig.prepare(claim)).devices) == [device]


async def test_a_toolkit_spec_from_before_the_numbers_changed_is_not_used(rig):
    (rig.machine.root / "usr/bin/nvidia-ctk").unlink()
    claim = await rig.claim(0)
    await rig.prepare(claim)
    rig.kill()
    with rig.machine.editing() as state:
        state.cards[0].minor, state.cards[1].minor = 1, 0
    await rig.start()
    await rig.offers(2, 3)
    assert "no CDI spec" in (await rig.prepare(claim)).error
    assert rig.leftovers() == [f"{claim.metadata.uid}.json"]


async def test_a_damaged_checkpoint_is_set_aside_and_live_claims_are_recovered(rig, client):
    """Case 11."""
    live, ended, untouched = [await rig.claim(index) for index in range(3)]
    for claim in (live, ended, untouched):
        await rig.prepare(claim)
    rig.kill()
    await client.delete(ended)
    rig.pod_ended(ended)
    for claim in (live, ended):
        file = rig.checkpoint_dir / f"{claim.metadata.uid}.json"
        file.write_bytes(file.read_bytes().replace(b"gpu-0000", b"gpu-0001"))
    await rig.start()
    await rig.restart()
    [event] = await rig.events("CheckpointDamaged")
    assert event.type == "Warning"
    assert b"gpu-0001" in (rig.checkpoint_dir / f"{live.metadata.uid}.corrupt").read_bytes()
    assert len(rig.leftovers()) == 4
    assert ended.metadata.uid not in str(rig.leftovers())
    assert "still prepared" in (await rig.prepare(await rig.claim(0))).error
    assert not (await rig.prepare(await rig.claim(1))).error


async def test_a_lost_checkpoint_is_recovered_from_the_specs(rig):
    await rig.prepare(await rig.claim(0))
    rig.kill()
    shutil.rmtree(rig.checkpoint_dir)
    await rig.start()
    assert "still prepared" in (await rig.prepare(await rig.claim(0))).error


async def test_a_kill_at_any_step_is_mended_by_a_retry_or_leaves_nothing(make_rig, client):
    """Case 11: four steps of prepare, each retried and each abandoned, and the two of unprepare."""
    rig = await make_rig("h100", "h100")
    steps = rig.directory / "steps"
    rig.launcher, rig.environment = ["-c", DIE_AT_STEP], {"STEPS_FILE": str(steps)}
    await rig.start()

    async def die_during(call, claim, step):
        steps.write_text(str(step))
        with pytest.raises(grpc.aio.AioRpcError):
            await call(claim)
        assert await rig.exited() == -9

    for step in range(4):
        claim = await rig.claim(0)
        await die_during(rig.prepare, claim, step)
        await client.delete(claim)
        rig.pod_ended(claim)
        await rig.restart()
        await eventually(lambda: not rig.leftovers())

        claim = await rig.claim(0)
        await die_during(rig.prepare, claim, step)
        await rig.restart()
        assert "/dev/nvidia0" in injected(rig, (await rig.prepare(claim)).devices[0])[0]
        if step < 2:
            await die_during(rig.unprepare, claim, step)
            await rig.restart()
        assert not (await rig.unprepare(claim)).error
        assert rig.leftovers() == []


async def test_a_claim_that_is_allocated_anew_gets_its_new_gpu(rig):
    claim = await rig.claim(0)
    await rig.prepare(claim)
    await rig.set_status(claim, {"allocation": None, "reservedFor": None})
    await rig.allocate(claim, [1])
    [device] = (await rig.prepare(claim)).devices
    assert "/dev/nvidia1" in injected(rig, device)[0]
    assert "still prepared" in (await rig.prepare(await rig.claim(1))).error


async def test_a_shared_claim_is_kept_for_a_pod_that_joined_later(rig, client):
    shared = await rig.claim(0)
    await rig.prepare(shared)
    (rig.directory / "dra_manager_state").write_text(json.dumps({"ClaimUID": shared.metadata.uid}))
    await client.delete(shared)
    rig.pod_ended(shared)
    following = await rig.claim(0)
    assert "still prepared" in (await rig.prepare(following)).error
    (rig.directory / "dra_manager_state").write_text("{}")
    assert not (await rig.prepare(following)).error


@needs_root
async def test_shares_fill_a_gpu_under_mps_whose_daemons_outlive_the_node(make_rig):
    rig = await make_rig("h100", "b580")
    await label(rig, "memory")
    await rig.start()
    devices = await rig.devices()
    assert [devices[rig.device(index)].attributes["sharesEnforced"].bool for index in range(2)] == [True, False]
    with supervisor(rig) as mps:
        first, second = await request(rig, 0, memory="40Gi", compute="25"), await request(rig, 0, memory="30Gi")
        counted, too_many, whole = [await request(rig, *asked, memory="10Gi") for asked in ([1], [0])] + [
            await rig.claim(0)
        ]
        assert [(await rig.prepare(claim)).error for claim in (first, second, counted)] == [""] * 3
        limits = ["active_thread_percentage 25", "device_pinned_mem_limit 0 30720M", "device_pinned_mem_limit 0 40960M"]
        assert mps.commands() == [f"set_default_{limit}" for limit in limits]
        assert variables_of(rig, first)["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=40960M"
        assert not any("MPS" in name for name in variables_of(rig, counted))
        daemons = mps.daemons()
        await rig.restart()
        assert (len(daemons), mps.daemons()) == (2, daemons)
        for claim in (too_many, whole):
            assert "still prepared" in (await rig.prepare(claim)).error
        assert await shares(rig) == {
            (first.name, rig.pci(0), "mps"): 40 * GIB,
            (second.name, rig.pci(0), "mps"): 30 * GIB,
            (counted.name, rig.pci(1), "counted"): 10 * GIB,
        }

        rig.xid(0, 109)
        await rig.offers(1)
        assert [(await rig.unprepare(claim)).error for claim in (first, second, counted)] == [""] * 3
        await eventually(lambda: not mps.leftovers())
    assert (rig.leftovers(), await shares(rig)) == ([], {})


async def test_mig_instances_come_and_go_with_their_claims(make_rig):
    rig = await make_rig("h100", "h100")
    with rig.machine.editing() as state:
        state.cards[1].mig_profiles = ["3g.40gb"]
    await label(rig, "MIG")
    await rig.start()
    before = [found.metadata.resource_version for found in await rig.slices()]
    large, small, overlapping = [
        await rig.claim(part(rig, *place)) for place in (("3g.40gb", 4), ("1g.10gb+me", 0), ("1g.10gb", 6))
    ]
    whole, bad = (
        await rig.claim(0),
        await request(rig, part(rig, "2g.20gb", 2), config({"strategy": "Fast"}, "MigDeviceConfig")),
    )
    results = await asyncio.gather(rig.prepare(large), rig.prepare(small))
    assert ([result.error for result in results], instances(rig)) == (["", ""], [("1g.10gb+me", 0), ("3g.40gb", 4)])
    files = [injected(rig, result.devices[0])[0] for result in results]
    assert files[0] & files[1] == {"/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
    assert len(files[0] ^ files[1]) == 4
    sizes = (await rig.status()).mig_profiles
    profiles = {large.name: "3g.40gb", small.name: "1g.10gb+me"}
    assert await shares(rig) == {(name, rig.pci(0), profile): sizes[profile] for name, profile in profiles.items()}
    for claim in (overlapping, whole):
        assert "still prepared" in (await rig.prepare(claim)).error
    assert "must be TimeSlicing or MPS" in (await rig.prepare(bad)).error

    number = next(made.id for made in rig.machine.cards[0].mig_made if made.start == 4)
    rig.machine.kernel_log.append(f"NVRM: Xid (PCI:{rig.pci(0)[:-2]} GPU-I:{number:02}): 94, pid=7194, Contained: CE")
    status = await rig.when(lambda status: status.incidents)
    assert (status.incidents[0].part, status.gpus[0].health) == (part(rig, "3g.40gb", 4), "Healthy")

    for claim in (large, small):
        assert not (await rig.unprepare(claim)).error
    assert (rig.machine.cards[0].mig_profiles, instances(rig, 1), rig.leftovers()) == (None, [("3g.40gb", 0)], [])
    assert not (await rig.prepare(whole)).error
    assert [found.metadata.resource_version for found in await rig.slices()] == before


async def test_a_rebuilt_claim_whose_gpu_is_missing_still_keeps_that_card(make_rig):
    rig = await make_rig("h100", "h100")
    await label(rig, "mig")
    await rig.start()
    assert not (await rig.prepare(await rig.claim(0))).error
    rig.kill()
    shutil.rmtree(rig.checkpoint_dir.parent)
    await rig.client.delete(await rig.client.get(GPUNode, rig.name))
    with rig.machine.editing() as state:
        state.cards[0].on_bus = False
    await rig.start()
    with rig.machine.editing() as state:
        state.cards[0].on_bus = True
    await rig.when(lambda status: [gpu.sharing for gpu in status.gpus] == ["mig"] * 2)
    assert "still prepared" in (await rig.prepare(await rig.claim(part(rig, "1g.10gb", 0)))).error
