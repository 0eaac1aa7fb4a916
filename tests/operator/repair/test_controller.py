"""The controller, with a real API server, Job controller and garbage collector."""

import asyncio
from itertools import groupby
from types import SimpleNamespace

import pytest

from gpufleet.api.errors import InputError
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.nodehold import HoldPhase
from gpufleet.api.recoveryplan import DEFAULT_KEEP_SECONDS, GPURecoveryPlan
from gpufleet.api.remote_actions import Provider
from gpufleet.api.repair import MachineReference
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.types.config import ConfigMap, Secret
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.repair.errands import Errand, Tools
from gpufleet.operator.repair.remote.power_cycle import CountEndingPods, Switch
from gpufleet.operator.repair.remote.replacement import FindSuccessorInGroup
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet.vendors.common.host_session import MAX_LOG_BYTES
from gpufleet_lab.control_plane import ControlPlane
from tests.bmc import PASSWORD, running_bmc
from tests.machine_apis import ClusterApi, Karpenter
from tests.oci.conftest import registry
from tests.operator.disruption import objects
from tests.operator.repair.builders import EVERYTHING, INTEL_TOOLS, OTHER_PCI, PCI, RESETS, incident
from tests.operator.repair.world import NAMESPACE, Operator, World
from tests.support import eventually, gpufleet, install_crds, kubectl

__all__ = ["registry"]

pytestmark = pytest.mark.cluster

ONE_OF_EACH = [{"action": "reset"}, {"action": "reboot"}]
SURVIVABILITY = "health-xpumd-gpu.survivability"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("api"), inert=True) as plane:
        install_crds(plane.kubeconfig)
        yield plane


@pytest.fixture
async def operator(plane):
    operator = Operator(plane.kubeconfig)
    await operator.start()
    yield operator
    await operator.stop()


@pytest.fixture
async def world(plane, operator):
    async with Client("tests", plane.kubeconfig) as client:
        world = World(client)
        await world.policy()
        yield world
        await world.remove()


def outcomes(repair):
    return [(each.action, each.outcome) for each in repair.status.attempts]


async def test_a_reset_goes_through_hold_action_check_and_release_in_eight_writes(world, operator):
    await operator.start(show_after_seconds=3600)
    await world.create(approvals=[RESETS])
    await world.fault()
    hold = await world.attempt(log="x" * 4000 + "\nthe end\nended at 2026-01-01T12:00:00.250000+00:00")
    repair = await world.repair("Succeeded")
    await world.released()

    assert (hold.spec.scope, hold.spec.devices, hold.spec.priority) == ("Devices", (PCI,), "Repair")
    assert (hold.spec.check.after, hold.spec.check.since.microsecond) == ("reset", 250000)
    (attempt,) = repair.status.attempts
    assert (attempt.approval, attempt.outcome, world.actions) == ("plan/resets", "Healed", ["reset"])
    assert len(attempt.log) == MAX_LOG_BYTES and "the end" in attempt.log
    creates = [each for each in operator.writes if each.startswith("POST")]
    updates = [each for each in operator.writes if f"{world.name}-0000" in each]
    assert len(creates) + len(updates) <= 8, operator.writes


async def test_a_reset_that_exits_0_and_heals_nothing_is_no_success(world, plane):
    await world.create(approvals=[RESETS], ladder=ONE_OF_EACH)
    await world.fault()
    await world.attempt(heals=False)
    repair = await world.repair("NeedsApproval")
    assert (outcomes(repair), repair.status.action) == ([("reset", "NotHealed")], "reboot")
    await world.released()

    done = await asyncio.to_thread(gpufleet, "approve", repair.name, "--kubeconfig", plane.kubeconfig)
    assert done.stdout == f"approved one reboot for GPU {PCI} of {world.name}\n", done.stderr
    hold = await world.attempt()
    repair = await world.repair("Succeeded")
    assert (hold.spec.scope, hold.spec.check.after, world.actions) == ("Node", "none", ["reset", "reboot"])
    assert repair.status.attempts[-1].approval == f"repair/{repair.spec.approval.id}"
    await world.released()


async def test_killed_after_every_write_it_runs_each_action_once(world, operator):
    await operator.start(dies=True)
    await world.create(approvals=[EVERYTHING], ladder=ONE_OF_EACH)
    await world.fault()
    await world.attempt(heals=False)
    await world.attempt()
    repair = await world.repair("Succeeded")
    await world.released()

    assert outcomes(repair) == [("reset", "NotHealed"), ("reboot", "Healed")]
    assert world.actions == ["reset", "reboot"]
    assert sum(each.startswith("POST") and each.endswith("/jobs") for each in operator.writes) == 2
    assert operator.lives > 15


async def test_a_job_deleted_while_the_operator_is_down_is_not_run_again(world, operator):
    await world.create(approvals=[RESETS])
    await world.fault()
    await world.admit()
    pod = await world.start_pod()
    await operator.stop()
    await world.end_pod(pod)
    await world.client.delete(*await world.jobs())
    await operator.start()
    await world.answer()
    assert outcomes(await world.repair("Succeeded")) == [("reset", "Healed")]
    await world.released()
    assert await world.jobs() == []


async def test_two_fatal_faults_and_a_restart_make_one_reboot(world, operator):
    await world.create(approvals=[EVERYTHING])
    await world.report(incidents=(incident("xid 79", "reboot"), incident("xid 79", "reboot", OTHER_PCI)))

    async def both_queue():
        return len(await world.holds()) == 2

    await eventually(both_queue)
    await world.admit()
    pod = await world.start_pod()
    # The operator runs on this node, so it goes down with it. So does the Job's pod.
    await operator.stop()
    await world.end_pod(pod, code=137)
    await world.boot()
    await operator.start()
    await world.answer()

    async def both_end():
        return sorted(each.status.phase for each in await world.repairs()) == ["Recovered", "Succeeded"]

    await eventually(both_end)
    await world.released()
    await operator.start()
    # A later repair shows that the new operator has looked at this node.
    await world.fault("xid 109")
    await world.attempt()
    await world.repair("Succeeded", number=2)
    assert world.actions == ["reboot", "reset"]


async def test_a_fault_that_always_returns_stops_at_the_cap_and_pages_once(world, operator):
    await world.create(approvals=[EVERYTHING], ladder=ONE_OF_EACH, allocator="vendor")
    await world.publish()
    for number in (1, 2):
        await world.fault()
        await world.attempt()
        await world.repair("Succeeded", number)
    await operator.start(dies=True)
    await world.fault()
    await world.repair("NeedsReplacement", 3, saying="reset x1, reboot x1")
    await world.fault("xid 120")
    await world.repair("NeedsReplacement", 3, saying="xid 120")

    async def only_the_fence_is_left():
        return not await world.holds() and [each.name for each in await world.rules() if "-00-0-3-" in each.name]

    await eventually(only_the_fence_is_left)
    assert world.actions == ["reset", "reboot"]
    (page,) = await world.events("NeedsReplacement")
    assert page.type == "Warning" and "serial number S18" in page.note


async def test_a_new_fault_between_reboot_and_completion_is_not_dropped(world):
    await world.create(approvals=[EVERYTHING])
    await world.fault("xid 79", "reboot")
    await world.attempt(incidents=(incident("xid 109"),))
    await world.attempt()
    repair = await world.repair("Succeeded")
    assert outcomes(repair) == [("reboot", "NotHealed"), ("reset", "Healed")]
    assert [each.title for each in repair.status.faults] == ["xid 79", "xid 109"]


async def test_a_vendors_taint_is_fenced_by_a_rule_and_must_go_for_success(world):
    await world.create("intel", "vendor", approvals=[RESETS | {"resetType": "slot"}], **INTEL_TOOLS)
    await world.publish("health-xpumd-gpu.wedged")
    hold = await world.attempt()
    await world.repair("Repairing", saying="still sets health-xpumd-gpu.wedged")
    assert len(await world.rules()) == 1
    await world.publish()
    (attempt,) = (await world.repair("Succeeded")).status.attempts
    assert (attempt.action, attempt.rung, hold.spec.scope) == ("slot", "sbr", "GPUs")
    await world.released()


async def test_a_selector_is_used_once_and_the_spec_is_left_alone(world):
    await world.create(approvals=[{"id": "once", "node": world.name}])
    await world.fault()
    await world.attempt(heals=False)
    repair = await world.repair("NeedsApproval", saying="reset for xid 119 waits for `gpufleet approve")
    await world.released()
    plan = await world.client.get(GPURecoveryPlan, world.name)
    (use,) = plan.status.used_approvals
    assert (use.id, [each.repair for each in use.grants], plan.metadata.generation) == ("once", [repair.name], 1)
    assert world.actions == ["reset"]


async def test_observe_records_what_it_would_do_and_touches_nothing(world):
    await world.policy(mode="Observe")
    await world.create(allocator="vendor", approvals=[RESETS])
    await world.fault()
    await world.repair("Observed", saying="and run reset for xid 119, approved by plan/resets")
    await world.fault("xid 79", "reboot")
    await world.repair("Observed", saying=f"scope Node (evicting every pod on {world.name}) and run reboot")
    assert (await world.holds(), await world.jobs(), await world.rules()) == ([], [], [])


async def test_a_freeze_stops_a_job_whose_hold_is_already_ready(world):
    await world.create(approvals=[RESETS])
    await world.fault()
    await world.repair("Repairing")
    await world.policy(frozen=True)
    # Only an operator that has seen the freeze holds this one back.
    await world.fault(pci=OTHER_PCI)

    async def held_back():
        return any(each.status.phase == "Waiting" for each in await world.repairs())

    await eventually(held_back)
    await world.admit()
    await world.repair("Repairing", saying="does not start: the fleet is frozen")
    assert await world.jobs() == []
    await world.policy()
    await world.start_pod()


async def test_a_drain_that_never_ends_gives_its_hold_back_and_costs_no_attempt(world, operator):
    await world.create(approvals=[RESETS], ladder=[{"action": "reset"}], timeouts={"drainSeconds": 100})
    await world.fault()
    await world.admit(HoldPhase.DRAINING)
    await world.repair("Repairing", saying="to be Ready")
    operator.clock.skip(101)
    await world.repair("Waiting", saying="tries again later")
    await world.released()
    operator.clock.skip(100)
    await world.attempt()
    repair = await world.repair("Succeeded")
    assert outcomes(repair) == [("reset", "Abandoned"), ("reset", "Healed")]
    assert "step Drain timed out after 100 s" in repair.status.attempts[0].message


async def test_a_finished_repair_expires(world, operator):
    await world.create(approvals=[RESETS])
    await world.fault()
    await world.attempt()
    await world.repair("Succeeded")
    operator.clock.skip(DEFAULT_KEEP_SECONDS)

    async def gone():
        return not await world.repairs()

    await eventually(gone)
    assert world.actions == ["reset"]


async def test_a_node_that_goes_away_mid_action_leaves_nothing(world):
    await world.create(allocator="vendor", approvals=[EVERYTHING])
    await world.fault("xid 79", "reboot")
    await world.admit()
    await world.start_pod()
    await world.client.delete(world.node)
    await world.client.delete(await world.client.get(GPUNode, world.name))
    await world.repair("Cancelled", saying="the node is gone")
    await world.released()


async def delete(world, what):
    found = {"plan": [world.plan], "repair": await world.repairs(), "hold": await world.holds()}
    for each in found[what] if what in found else await world.jobs():
        await world.client.delete(each)


@pytest.mark.parametrize(
    ("what", "step"),
    [(what, step) for what in ("plan", "repair", "hold") for step in ("queued", "flashing", "checking")]
    + [("job", "flashing"), ("job", "checking")],
)
async def test_deleting_anything_leaves_nothing_behind_and_kills_no_flash(world, operator, what, step):
    await world.create("intel", "vendor", approvals=[EVERYTHING], **INTEL_TOOLS)
    await world.publish(SURVIVABILITY)
    await eventually(world.rules)
    await eventually(world.holds)
    if step == "queued":
        await delete(world, what)
        if what != "plan":
            await world.publish()
        await world.released()
        assert await world.jobs() == []
        return

    hold = await world.admit()
    pod = await world.start_pod()
    if step == "checking":
        await world.end_pod(pod)
        await world.asked()
    await delete(world, what)
    if step == "flashing":
        # A change that the repair records shows that the operator has seen the deletion too.
        await world.publish(SURVIVABILITY, "health-Survivability")

        async def noticed():
            return any(len(each.status.faults) == 2 for each in await world.repairs())

        await eventually(noticed)
        assert [(each.name, each.deleting) for each in await world.pods()] == [(pod.name, False)]
        assert [each.metadata.uid for each in await world.holds() if each.admitted] == [hold.metadata.uid]
        await world.end_pod(pod)
    await world.publish()
    await world.answer()
    await world.released()
    assert sum(each.startswith("POST") and each.endswith("/jobs") for each in operator.writes) == 1


@pytest.mark.parametrize("what", ["repair", "hold"])
async def test_deleting_during_a_reset_starts_no_second_one_beside_it(world, what):
    await world.create(approvals=[RESETS])
    await world.fault()
    await world.admit()
    pod = await world.start_pod()
    await delete(world, what)
    await world.admit()
    await world.repair("Repairing", saying="waits for Job" if what == "repair" else "runs in Job")
    assert len(await world.jobs()) == 1
    await world.report(incidents=())
    await world.end_pod(pod)
    if what == "hold":
        await world.answer()
    await world.released()


async def test_a_job_deleted_with_its_pod_gives_a_flash_a_year(world):
    await world.create("intel", "vendor", approvals=[EVERYTHING], **INTEL_TOOLS)
    await world.publish(SURVIVABILITY)
    await world.admit()
    pod = await world.start_pod()
    (job,) = await world.jobs()
    options = {"propagationPolicy": "Foreground"}
    await world.client.request("DELETE", path_of(Job.KIND, NAMESPACE, job.name), body=options)

    async def terminating():
        return [each for each in await world.pods() if each.deleting]

    (pod,) = await eventually(terminating)
    assert (pod.metadata.deletion_timestamp - pod.metadata.creation_timestamp).days >= 365
    await world.end_pod(pod)
    await world.publish()
    await world.answer()
    await world.repair("Succeeded")
    await world.released()


async def test_a_reflash_waits_for_its_file_at_no_cost_runs_by_digest_and_is_left_to_overrun(
    world, operator, plane, registry
):
    tool = registry.push("xpu-smi:1", {"usr/bin/xpu-smi": b"tool"})
    registry.push("fw:1", {"fwupdate/other.bin": b"firmware"})
    firmware = registry.push("fw:2", {"fwupdate/gpu.bin": b"firmware"})
    plan = INTEL_TOOLS | {
        "xpuSmi": {"image": f"{registry.address}/xpu-smi:1"},
        "firmware": {"image": f"{registry.address}/fw:1", "file": "gpu.bin"},
        "imageCheck": "BestEffort",
        "registry": {"plainHttp": True},
    }
    await world.create("intel", approvals=[{"id": "once", "actions": ["reflash"]}], **plan)
    await world.fault("intel survivability", "replace")
    repair = await world.repair("Waiting", saying="has no file /fwupdate/gpu.bin")
    assert (repair.status.attempts, await world.holds()) == ((), [])
    await world.client.patch(world.plan, {"spec": {"firmware": {"image": f"{registry.address}/fw:2"}}})
    await world.admit()
    pod = await world.start_pod()
    (job,) = await world.jobs()
    images = kubectl(plane.kubeconfig, "get", "job", job.name, "-ojsonpath={..image}").stdout
    assert sorted(images.split()) == [firmware, tool]

    await world.repair("Repairing", saying="its pod is Running")
    operator.clock.skip(600)
    await world.repair("Repairing", saying="left to end")
    assert await world.events("Overdue") and not (await world.jobs())[0].spec.active_deadline_seconds
    await world.end_pod(pod)
    await world.answer()
    (attempt,) = (await world.repair("Succeeded")).status.attempts
    assert attempt.approval == "plan/once"


async def test_a_reflash_whose_job_is_removed_by_force_is_not_run_again(world, operator):
    await world.create("intel", approvals=[{"id": "once", "actions": ["reflash"]}], **INTEL_TOOLS)
    await world.fault("intel survivability", "replace")
    await world.admit()
    await world.start_pod()
    (job,) = await world.jobs()
    await world.client.patch(job, {"metadata": {"finalizers": None}})
    await world.client.delete(job)
    await world.repair("Repairing", saying="removed by force")
    assert (await world.jobs(), len(await world.holds())) == ([], 1)
    operator.clock.skip(3600)
    assert outcomes(await world.repair("NeedsReplacement")) == [("reflash", "Failed")]
    assert await world.jobs() == []


async def test_a_reflash_that_does_not_begin_in_time_is_ended(world):
    await world.create("intel", approvals=[EVERYTHING], timeouts={"reflashSeconds": 1}, **INTEL_TOOLS)
    await world.fault("intel survivability", "replace")
    await world.admit()

    async def stopped_as_a_kubelet_would():
        for pod in (each for each in await world.pods() if each.deleting):
            await world.patch_status(Pod, pod.name, {"phase": "Failed"}, NAMESPACE)
        return [each for each in await world.repairs() if each.status.phase == "NeedsApproval"]

    (repair,) = await eventually(stopped_as_a_kubelet_would)
    assert outcomes(repair) == [("reflash", "NotDone")]
    await world.released()


async def test_without_taint_rules_a_hold_is_the_fence(stock_control_plane):
    operator = Operator(stock_control_plane.kubeconfig)
    async with Client("tests", stock_control_plane.kubeconfig) as client:
        world = await World(client).create(allocator="vendor")
        await world.policy()
        await world.publish()
        await world.fault("nvml row-remap-failed", "replace")
        await operator.start()
        try:
            await world.repair("NeedsReplacement")
            assert [each.spec.scope for each in await eventually(world.holds)] == ["Close"]
            await client.delete(world.plan)
            await world.repair("Cancelled")
            await world.released()
        finally:
            await operator.stop()


@pytest.fixture
def quick_errands(monkeypatch):
    for errand in (Errand, Switch, CountEndingPods):
        monkeypatch.setattr(errand, "PERIOD_SECONDS", 0.1)


def standing(*actions):
    return [{"id": "remote", "standing": True, "actions": list(actions)}]


async def connect_bmc(world, rack, system_uuid):
    """Returns the plan's powerCycle. The Secret's values end as those from a Windows file do."""
    metadata = {"name": f"bmc-{world.name}", "namespace": NAMESPACE}
    login = {"username": "admin\r\n", "password": f"{PASSWORD}\r\n"}
    await world.client.create(Secret, {"metadata": metadata, "stringData": login})
    await world.client.create(ConfigMap, {"metadata": metadata, "data": {"ca.crt": rack.ca.replace("\n", "\r\n")}})
    settings = {"addresses": {world.name: rack.url}, "credentialsSecret": "bmc-{node}", "caConfigMap": metadata["name"]}
    await world.create(powerCycle=settings, approvals=standing("power-cycle"))
    await world.patch_status(Node, world.name, {"nodeInfo": {"systemUUID": system_uuid}})


@pytest.mark.usefixtures("quick_errands")
async def test_killed_after_every_write_and_order_it_power_cycles_a_hung_node_once(world, operator, tmp_path):
    async def ordered(reset_type):
        await eventually(lambda: rack.orders and rack.orders[-1][1] == reset_type)
        await operator.start(dies=True)

    async def released_pods():
        return (await world.holds())[0].spec.powered_off

    with running_bmc(tmp_path, "machine") as rack:
        await connect_bmc(world, rack, rack.uuids["machine"])
        manifest = objects.pod(world.name, world.name)
        pod = await world.client.create(Pod, manifest)
        await world.client.delete(pod)
        await operator.start(dies=True)
        await world.set_ready("Unknown")
        assert (await world.admit()).spec.node_down

        await ordered("ForceOff")
        await world.repair("Repairing", saying="waits for the BMC to report")
        assert not await released_pods()
        rack.settle()
        await eventually(released_pods)
        # Neither of these may leave the machine off.
        await world.client.delete(world.plan)
        await world.policy(frozen=True)
        await world.client.request("DELETE", path_of(Pod.KIND, NAMESPACE, pod.name), {"gracePeriodSeconds": "0"})
        await ordered("On")
        rack.settle()
        await world.repair("Repairing", saying="to return from boot")
        assert not await released_pods()
        await world.set_ready("True")
        await world.boot()
        await world.answer()
        repair = await world.repair("Succeeded")
        await world.released()
    assert outcomes(repair) == [("power-cycle", "Healed")]
    assert [reset_type for (_, reset_type), _ in groupby(rack.orders)] == ["ForceOff", "On"]
    assert operator.lives > 10 and PASSWORD not in str(repair)


async def test_a_bmc_of_another_machine_gets_no_order_and_the_node_no_hold(world, operator, tmp_path):
    with running_bmc(tmp_path, "machine") as rack:
        await connect_bmc(world, rack, "4c4c4544-0042-3510-8052-b4c04f564433")
        await world.set_ready("Unknown")
        repair = await world.repair("NeedsApproval", saying="not known to be the same machine")
    assert (outcomes(repair), rack.orders) == ([("power-cycle", "NotDone")], [])
    assert not [write for write in operator.writes if write.endswith("nodeholds")]


async def join(world, **labels):
    """Returns a new node that is Ready, with healthy GPUs."""
    new = await World(world.client).create()
    await world.client.delete(new.plan)
    await world.client.patch(new.node, {"metadata": {"labels": labels}})
    await new.set_ready("True")
    return new


@pytest.mark.usefixtures("quick_errands")
@pytest.mark.parametrize("dies", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["steady", "killed"])
@pytest.mark.parametrize("provider", [Karpenter, ClusterApi])
async def test_it_replaces_only_its_own_machine(world, operator, plane, provider, dies):
    await asyncio.to_thread(provider.install, plane.kubeconfig)
    api, older = provider(world.client), await join(world)
    await world.create(replaceNode=api.settings, approvals=standing("replace-node"))
    own, other = [await api.create(each.name, each.provider_id) for each in (world, older)]
    await world.client.patch(world.node, {"metadata": {"annotations": {"cluster.x-k8s.io/machine": other.name}}})
    # The API server dates objects in whole seconds.
    await eventually(lambda: SYSTEM_CLOCK.now() > older.node.metadata.creation_timestamp)
    await operator.start(dies=dies)
    await world.fault("xid 64", "replace")
    assert not (await world.admit()).spec.node_down

    await eventually(lambda: api.is_deleting(own))
    for cls in (Node, GPUNode):
        await world.client.delete(await world.client.get(cls, world.name))
    await world.repair("Repairing", saying=f"{own.name} to go")
    await api.finish(own)
    # The budget is one node, and that one has no successor yet.
    second = await World(world.client).create(replaceNode=api.settings, approvals=standing("replace-node"))
    second_machine = await api.create(second.name, second.provider_id, labels=own.metadata.labels | api.other_group)
    await second.fault("xid 64", "replace")
    await second.admit()
    await second.repair("Repairing", saying="waits for new nodes")
    stranger = await join(world)
    await world.repair("Repairing", saying="waits for a new node")
    new = await join(world)
    await api.create(new.name, new.provider_id)
    repair = await world.repair("Succeeded")
    await world.released()
    assert (outcomes(repair), repair.status.attempts[0].remote.successor) == ([("replace-node", "Healed")], new.name)
    assert not await api.is_deleting(other)
    assert len([write for write in operator.writes if write.startswith("DELETE") and own.name in write]) == 1
    await eventually(lambda: api.is_deleting(second_machine))
    await world.client.delete(second.node)
    await api.finish(second_machine)
    await second.repair("Repairing", saying="waits for a new node")

    async def given_up():
        operator.clock.skip(1800)
        return (await second.repairs())[0].finished

    await eventually(given_up)
    for each in (older, stranger, new, second):
        await each.remove()


@pytest.mark.parametrize(
    ("provider", "machines", "saying"),
    [
        (Karpenter, [], "0 NodeClaims name this node"),
        (Karpenter, [{}, {}], "2 NodeClaims name this node"),
        (Karpenter, [{"provider_id": "test://another"}], "different provider IDs"),
        (Karpenter, [{"labels": {}}], "belongs to no NodePool"),
        (ClusterApi, [{"ownerReferences": []}], "belongs to no MachineSet"),
        (ClusterApi, [{"labels": {"cluster.x-k8s.io/cluster-name": "another"}}], "0 Machines name this node"),
    ],
)
async def test_a_machine_that_is_in_doubt_is_not_deleted(world, plane, provider, machines, saying):
    api = provider(world.client)
    if not await world.client.discover(api.cls.KIND):
        await asyncio.to_thread(provider.install, plane.kubeconfig)
    await world.create(replaceNode=api.settings, approvals=standing("replace-node"))
    made = [await api.create(world.name, **{"provider_id": world.provider_id} | machine) for machine in machines]
    await world.set_ready("Unknown")
    assert outcomes(await world.repair("NeedsApproval", saying=saying)) == [("replace-node", "NotDone")]
    assert not any([await api.is_deleting(machine) for machine in made])


async def test_machines_are_looked_up_in_the_management_cluster(world, plane):
    async def successors(kubeconfig):
        settings = OperatorSettings(NAMESPACE, "image", management_kubeconfig=kubeconfig)
        fleet = SimpleNamespace(nodes={world.name: "the new node"})
        return await errand.candidates(Tools(SimpleNamespace(client=without_rights), fleet, settings, None))

    api = ClusterApi(world.client)
    if not await world.client.discover(api.cls.KIND):
        await asyncio.to_thread(api.install, plane.kubeconfig)
    await api.create(world.name, world.provider_id)
    old = MachineReference(
        Provider.CLUSTER_API, "old", "uid", f"cluster.x-k8s.io/deployment-name={api.group}", NAMESPACE
    )
    errand = FindSuccessorInGroup("attempt", SYSTEM_CLOCK.now(), "nvidia", {}, old)
    async with Client("tests", plane.kubeconfig_for("nobody", "nobody")) as without_rights:
        assert await successors(plane.kubeconfig) == ["the new node"]
        with pytest.raises(InputError, match=r"operator\.replaceNodes grants that"):
            await successors(None)


@pytest.mark.usefixtures("quick_errands")
@pytest.mark.parametrize("effect", [pytest.param("Reboot", marks=pytest.mark.thorough), "Replace"])
async def test_killed_after_every_write_it_runs_the_users_job_once(world, operator, effect):
    await world.create(runJob={"image": "cloud", "effect": effect}, approvals=standing("run-job"))
    await operator.start(dies=True)
    await world.set_ready("Unknown")
    await world.admit()
    pod = await world.start_pod()
    assert pod.spec.node_name != world.name
    if effect == "Replace":
        await world.client.delete(world.node)
    await world.end_pod(pod, log="request 42 was accepted")
    await world.repair("Repairing", saying="to return from boot" if effect == "Reboot" else "waits for a new node")
    if effect == "Replace":
        new = await join(world, test=world.name)
    else:
        await world.set_ready("True")
        await world.boot()
        await world.answer()
    repair = await world.repair("Succeeded")
    await world.released()
    assert (outcomes(repair), repair.status.attempts[0].log) == ([("run-job", "Healed")], "request 42 was accepted")
    assert len([write for write in operator.writes if write.endswith("/jobs")]) == 1
    if effect == "Replace":
        await new.remove()
