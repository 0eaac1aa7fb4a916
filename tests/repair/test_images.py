"""The check of an action's images, against a real registry."""

import pytest

from tests.oci.registries import running_registry
from tests.repair.test_controller import operator, plane, world
from tests.support import eventually, free_port

__all__ = ["operator", "plane", "world"]

pytestmark = pytest.mark.cluster


async def needs_reflash(world, address, **plan):
    images = {"xpuSmi": {"image": f"{address}/xpu-smi:1"}, "firmware": {"image": f"{address}/fw:1", "file": "gpu.bin"}}
    common = {"selector": {"deviceIds": ["0xe20b"]}, "registry": {"plainHttp": True}}
    await world.create("intel", approvals=[{"id": "once", "actions": ["reflash"]}], **common | images | plan)
    await world.fault("intel survivability", "replace")


async def test_a_failed_check_takes_no_hold_and_costs_neither_approval_nor_attempt(world, tmp_path):
    with running_registry(tmp_path) as registry:
        registry.push("xpu-smi:1", {"usr/bin/xpu-smi": b"tool"})
        registry.push("fw:1", {"fwupdate/gpu.bin": b"firmware"}, {"fwupdate/.wh.gpu.bin": b""})
        registry.push("fw:2", {"fwupdate/gpu.bin": b"firmware"})
        await needs_reflash(world, registry.address)
        repair = await world.repair("Waiting", saying="missing")
        assert "gpu.bin" in repair.status.message
        assert (repair.status.attempts, await world.holds()) == ((), [])
        await world.client.patch(world.plan, {"spec": {"firmware": {"image": f"{registry.address}/fw:2"}}})
        await world.attempt()
    (attempt,) = (await world.repair("Succeeded")).status.attempts
    assert attempt.approval == "plan/once"


@pytest.mark.parametrize("way_out", ["BestEffort", "Skip"])
async def test_a_registry_that_the_operator_cannot_reach_blocks_only_if_the_check_is_required(world, way_out):
    await needs_reflash(world, f"127.0.0.1:{free_port()}", imageCheck="Required")
    await world.repair("Waiting", saying="unreachable")
    await world.client.patch(world.plan, {"spec": {"imageCheck": way_out}})
    await eventually(world.holds)


async def test_a_refusal_blocks_only_a_plan_that_names_a_login(world, tmp_path):
    with running_registry(tmp_path, password=True) as registry:
        tool = {"image": f"{registry.address}/xpu-smi:1", "pullSecret": "absent"}
        await needs_reflash(world, registry.address, xpuSmi=tool)
        await world.repair("Waiting", saying="unauthorised")
        await world.client.patch(world.plan, {"spec": {"xpuSmi": {"pullSecret": None}}})
        await eventually(world.holds)
