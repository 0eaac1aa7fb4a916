"""Plans are made, then applied with kubectl under the real operator, which must do just what they said."""

import asyncio
import contextlib
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import yaml

from benchmarks.jobs import Cluster, Scenario
from gpufleet.api.errors import InputError
from gpufleet.api.firmware import GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.lease import GPULease
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.api.repair import GPURepair
from gpufleet.api.stack.labels import STACK
from gpufleet.explain.plan.disruption_budgets import Allowances, PodDisruptionBudget
from gpufleet.explain.plan.edits import PLANNED
from gpufleet.explain.plan.planner import make_plan
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.jobs import resumed_at
from gpufleet.operator.stack.objects import type_of
from gpufleet.operator.stack.offline import read_stacks, render_all
from gpufleet.support.documents import parse_documents
from gpufleet.vendors.common.operands import kinds
from gpufleet_lab.processes import reserve_port
from tests.explain.plan.support import GPU, NEW, OLD, document, pods_of
from tests.explain.plan.training import Training, schedulable_nodes
from tests.oci.registries import running_registry
from tests.operator.disruption import objects
from tests.operator.disruption.rig import NAMESPACE, operator, own_control_plane
from tests.operator.firmware import builders as firmware
from tests.operator.firmware.cluster import stop
from tests.operator.stack.rig import PATIENCE, UBUNTU, nvidia, stacks
from tests.support import EVICT_BARE_PODS, ROOT, eventually, gpufleet, kubectl, unique

__all__ = ["operator", "own_control_plane", "stacks"]
pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        for name in (f"driver:{NEW}-ubuntu22.04", "tool:1", "firmware:1"):
            registry.push(name, {"fwupdate/gfx.bin": b"firmware"})
        yield registry


@pytest.fixture
async def rig(stacks):
    playing = asyncio.create_task(play_the_rest(stacks))
    yield stacks
    await stop(playing)
    for cls in (GPUFirmwareUpdate, GPURecoveryPlan, GPURepair, GPULease):
        await stacks.client.request("DELETE", path_of(cls.KIND))
    await stacks.client.request("DELETE", path_of(PodDisruptionBudget.KIND, "default"))


async def play_the_rest(rig):
    """Claims and leases end with their pods, flashes succeed, and their checks pass."""
    client = rig.client
    while True:
        await asyncio.sleep(0.1)
        with contextlib.suppress(ApiError):
            # Nothing here happens before the first hold.
            if not rig.actors.holds.all():
                continue
            gone = set(rig.actors.evicted)
            for claim in await client.list(ResourceClaim):
                if claim.name in gone and claim.status.reserved_for:
                    await rig.set_status(ResourceClaim, claim.name, {"reservedFor": None}, "default")
            for lease in await client.list(GPULease):
                if lease.spec.claim.name in gone:
                    await client.delete(lease)
            for job in await client.list(Job, NAMESPACE, labels="gpufleet.dev/firmware-update"):
                now = f"{datetime.now(UTC):%FT%TZ}"
                done = [{"type": each, "status": "True"} for each in ("SuccessCriteriaMet", "Complete")]
                if resumed_at(job) and not job.status.conditions:
                    status = {"conditions": done, "startTime": now, "completionTime": now, "succeeded": 1}
                    await rig.set_status(Job, job.name, status, NAMESPACE)
            for hold in rig.actors.holds.all():
                if hold.spec.check:
                    await rig.report(hold, check={"id": hold.spec.check.id, "passed": True, "message": "well"})


async def plan(rig, *documents, client=None, images=False):
    return await make_plan(client or rig.client, documents, "change.yaml", images=images)


async def apply(rig, *documents):
    text = yaml.safe_dump_all(documents)
    return await asyncio.to_thread(kubectl, rig.plane.kubeconfig, "apply", "-f", "-", input=text)


def evicted(rig):
    return sorted(f"default/{name}" for name in rig.actors.evicted)


def keys(*pods):
    return sorted(pod.key for pod in pods)


def stack(registry, version, **spec):
    """Every image is in the tests' own registry."""
    tool = {"image": f"{registry}/tool", "version": "1"}
    driver = {"image": f"{registry}/driver", "version": version}
    section = nvidia(driver=driver, driverManager=tool, toolkit=tool, validator=tool, migManager={"enabled": False})
    section |= {"dcgmExporter": dict(tool), "devicePlugin": tool}
    made = document("GPUStack", "gpus", {"nvidia": section, "registry": {"plainHttp": True}} | spec)
    node = {
        "metadata": {"name": "n", "labels": spec.get("nodeSelector", {})},
        "status": {"nodeInfo": {"osImage": UBUNTU}},
    }
    images = render_all(read_stacks([made], ""), [objects.typed(Node, node)], NAMESPACE).images
    assert {image.partition("/")[0] for image in images} == {registry}
    return made


def update(registry, **spec):
    images = {"content": f"{registry}/firmware:1", "updater": f"{registry}/tool:1", "registry": {"plainHttp": True}}
    flash = {"files": [{"name": "gfx.bin"}], "tool": {"command": ["flash", "{file}"]}}
    return firmware.manifest(unique("update"), **images | flash | {"selector": {"deviceIds": ["0x2330"]}} | spec)


async def made_by_stacks(rig):
    served = [kinds.BY_NAME[name] for name in ("DaemonSet", "ConfigMap", "Service", "ServiceAccount", "RuntimeClass")]
    listed = [each for kind in served for each in await rig.client.list(type_of(kind), labels=STACK)]
    return {(each.KIND.name, each.key): each.metadata.generation or each.metadata.resource_version for each in listed}


async def guard(rig, name, selector, allowed=0, healthy=1, **spec):
    manifest = {
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"minAvailable": 1, "selector": selector} | spec,
    }
    await rig.client.create(PodDisruptionBudget, manifest)
    status = {"observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": 1}
    await rig.set_status(PodDisruptionBudget, name, status | {"expectedPods": healthy}, "default")


async def test_a_driver_upgrade_evicts_and_writes_what_the_plan_printed(rig, registry, tmp_path):
    for name in ("n1", "n2", "n3", "other"):
        await rig.gpu_node(name, labels={"pool": "other" if name == "other" else "ours"})
    chosen = {"nodeSelector": {"pool": "ours"}, "upgrade": {"maxParallel": 2}}
    await apply(rig, stack(registry.address, OLD, **chosen))
    await rig.until_stack("Validated")
    users = [
        await rig.pod("n1", limits=GPU),
        await rig.pod("n2", gpu=0),
        await rig.pod("n3", runtimeClassName="nvidia"),
    ]
    users.append(remote := await rig.pod("other", "remote"))
    claim, consumer = (
        {"namespace": "default", "name": remote.name, "uid": "c"},
        {"name": remote.name, "uid": remote.metadata.uid},
    )
    leased = {"claim": claim, "node": "other", "zone": "z", "gpuType": "H100", "gpuCount": 1, "consumers": [consumer]}
    await rig.client.create(
        GPULease, document("GPULease", "lease", leased | {"servers": [{"node": "n3", "gpus": ["GPU-1"]}]})
    )
    bystanders = [await rig.pod("n1"), await rig.pod("n2", owner="DaemonSet"), await rig.pod("other", limits=GPU)]
    change = stack(registry.address, NEW, **chosen)
    # Nodes validate without the exporter. The restart of another operand would race with the choice of the canary.
    change["spec"]["nvidia"]["dcgmExporter"]["env"] = [{"name": "KEY", "value": "s3cret"}]
    (file := tmp_path / "change.yaml").write_text(yaml.safe_dump(change))
    before = await made_by_stacks(rig)

    done = await asyncio.to_thread(gpufleet, "plan", "-f", file, "-o", "json", f"--kubeconfig={rig.plane.kubeconfig}")
    assert (done.returncode, done.stderr) == (0, "")
    printed = json.loads(done.stdout)
    assert "s3cret" not in done.stdout
    assert {"path": "spec.nvidia.driver.version", "before": OLD, "after": NEW} in printed["objects"][0]["fields"]
    assert printed["disruptions"][0]["waves"] == [{"number": 0, "nodes": ["n1"]}, {"number": 1, "nodes": ["n2", "n3"]}]
    assert {each["state"] for each in printed["images"]} == {"found"}
    assert (printed["heldBack"], printed["blockers"], printed["gaps"]) == ([], [], [])
    assert (await rig.until_stack("Validated")).observed_generation == 1
    assert await made_by_stacks(rig) == before

    rig.actors.lingering.add(users[0].name)
    await apply(rig, change)
    await eventually(lambda: rig.actors.pods.get(users[0].key).deleting)
    midway = await plan(rig, change)
    assert msgspec.to_builtins(midway.disruptions) == printed["disruptions"]
    assert pods_of(midway.evictions) == keys(*users[1:])
    rig.actors.lingering.clear()
    await rig.until_stack("Validated")
    assert evicted(rig) == sorted(each["pod"] for each in printed["evictions"]) == keys(*users)
    assert all([await rig.client.get(Pod, each.name, "default") for each in bystanders])
    assert next(node for node, image in rig.actors.loads if NEW in image) == "n1"
    assert rig.actors.ever_closed == {"n1", "n2", "n3"}

    async def objects_match():
        after = await made_by_stacks(rig)
        happened = {("create", *key) for key in after.keys() - before.keys()}
        happened |= {("remove", *key) for key in before.keys() - after.keys()}
        happened |= {("change", *key) for key in before.keys() & after.keys() if before[key] != after[key]}
        assert happened == {(each["action"], each["kind"], each["name"]) for each in printed["objects"][1:]}
        return {each[0] for each in happened} == {"create", "change", "remove"}

    await eventually(objects_match)


async def test_a_firmware_update_evicts_what_the_plan_printed(rig, registry):
    for name in ("n1", "n2", "n3", "other"):
        await rig.gpu_node(name, labels={"pool": "other" if name == "other" else "ours"})
    await rig.set_status(GPUNode, "n1", objects.gpu_status(broken=[0]))
    users = [await rig.pod("n2", gpu=1), await rig.pod("n3", limits=GPU)]
    # A plugin's pod goes only after the others, so one look at the node would miss it.
    users.append(await rig.pod("n3", "plugin", limits=GPU, volumes=objects.plugin_volumes()))
    for node, limits in (("n1", GPU), ("n2", None), ("other", GPU)):
        await rig.pod(node, "bystander", limits=limits)
    selector = {"deviceIds": ["0x2330"], "nodeLabels": {"pool": "ours"}}
    change = update(registry.address, selector=selector, timeouts={"readySeconds": 1})

    made = await plan(rig, change, images=True)
    assert [(wave.number, wave.nodes) for wave in made.disruptions[0].waves] == [(0, ["n2"]), (1, ["n3"])]
    assert [(each.node, each.note.split(",")[0]) for each in made.disruptions[0].notes] == [("n1", "is skipped")]
    assert await rig.client.list(GPUFirmwareUpdate) == []

    await apply(rig, change)
    status = await until_flashed(rig, change)
    assert (status.canaries, status.done, status.skipped) == (("n2",), 2, 1)
    assert evicted(rig) == pods_of(made.evictions) == keys(*users)


async def test_a_policy_change_evicts_what_the_plan_printed(rig):
    await rig.policy(mode="Observe")
    await rig.gpu_nodes(5)
    await rig.patch(Node, "n5", {"spec": {"unschedulable": True}})
    faulty = objects.gpu_status(broken=[0]) | {"incidents": [objects.incident()], "bootId": "boot"}
    await rig.set_status(GPUNode, "n1", faulty)
    on_faulty, on_held, waiting = await rig.pod("n1", gpu=0), await rig.pod("n2"), await rig.pod("n3", limits=GPU)
    guarded = await rig.pod("n2", labels={"app": "guarded"})
    await guard(rig, "guard", {"matchLabels": {"app": "guarded"}})
    for node, options in (("n1", {"gpu": 1}), ("n3", {}), ("n4", {"limits": GPU})):
        await rig.pod(node, "bystander", **options)
    held, queued = await rig.hold("n2", "Node", name="a"), await rig.hold("n3", name="b")
    repairs = document("GPURecoveryPlan", "all", {"approvals": [{"id": "once"}]})

    observing = await plan(rig, repairs)
    assert (observing.evictions, pods_of(observing.held_back)) == ([], keys(on_faulty))
    enforce = document("FleetPolicy", "default", {"mode": "Enforce", "maxUnavailable": 3} | EVICT_BARE_PODS)
    made = await plan(rig, repairs, enforce)
    assert {each.pod: each.blocked_by for each in made.held_back} == {guarded.key: "PodDisruptionBudget"}
    assert pods_of(made.evictions) == keys(on_faulty, on_held, waiting)

    tight = document("FleetPolicy", "default", {"mode": "Enforce", "maxUnavailable": 2} | EVICT_BARE_PODS)
    assert pods_of((await plan(rig, tight)).evictions) == keys(on_faulty, on_held)
    # That pod's hold is created only in Enforce mode, and would race the waiting holds for the one place.
    tight["spec"]["jobs"] = {"evictFromFailedGPUs": False}
    made = await plan(rig, tight)
    assert {each.reason for each in made.blockers} == {"Budget", "PodDisruptionBudget"}
    await apply(rig, tight)
    await rig.until(held, "Draining", "PodDisruptionBudget")
    await rig.until(queued, "Queued", "Budget")
    assert evicted(rig) == pods_of(made.evictions) == keys(on_held)

    rig.actors.evicted.clear()
    enforce["spec"]["maxUnavailable"] = 4
    made = await plan(rig, repairs, enforce)
    await apply(rig, repairs, enforce)
    await rig.until(queued, "Ready")
    await eventually(lambda: any(each.ready and each.spec.owner == "repair" for each in rig.actors.holds.all()))
    assert evicted(rig) == pods_of(made.evictions) == keys(on_faulty, waiting)
    assert [each.name for each in await rig.client.list(GPURepair)] == [each.name for each in made.objects if each.by]


async def test_disruption_budgets_are_judged_as_the_eviction_api_judges_them(rig):
    tiers = {"matchExpressions": [{"key": "tier", "operator": "In", "values": ["a"]}]}
    await guard(rig, "none-left", {"matchLabels": {"app": "full"}}, healthy=0)
    await guard(rig, "healthy", {"matchLabels": {"app": "healthy"}})
    await guard(rig, "roomy", {"matchLabels": {"app": "roomy"}}, allowed=5)
    await guard(rig, "always", {"matchLabels": {"app": "always"}}, healthy=0, unhealthyPodEvictionPolicy="AlwaysAllow")
    await guard(rig, "tiers", tiers, allowed=5)
    await guard(rig, "nobody", None)
    unready = {"conditions": [{"type": "Ready", "status": "False"}]}
    for labels in (
        {},
        *({"app": app} for app in ("full", "healthy", "roomy", "always")),
        {"app": "roomy", "tier": "a"},
    ):
        for status in ({}, unready, {"phase": "Pending"}):
            await rig.set_status(Pod, (await rig.pod("n1", labels=labels)).name, status, "default")

    async def refused(pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        path = path_of(Pod.KIND, "default", pod.name, "eviction")
        try:
            async with rig.client.stream("POST", path, {"dryRun": "All"}, body, wait_if_throttled=False):
                return False
        except ApiError:
            return True

    for expected in (6, 11):
        budgets, pods = await rig.client.list(PodDisruptionBudget), await rig.client.list(Pod, "default")
        ours = [Allowances(budgets).refusal(pod) is not None for pod in pods]
        assert ours == [await refused(pod) for pod in pods]
        assert sum(ours) == expected
        await guard(rig, unique("everybody"), {})


async def test_a_reader_gets_the_same_plan_and_one_who_may_read_less_sees_the_gaps(rig):
    await rig.gpu_nodes(1)
    user = await rig.pod("n1", limits=GPU)
    first = document("FleetPolicy", "default", {"mode": "Enforce", "maxUnavailable": 1, "breaker": {"enabled": False}})
    await apply(rig, first)
    await rig.patch(FleetPolicy, "default", {"spec": {"frozen": True}})
    change = [document("FleetPolicy", "default", {"mode": "Enforce", "maxUnavailable": 2})]
    change.append(objects.hold("work", "n1"))
    made = await plan(rig, *change)
    assert [(each.path, each.after) for each in made.objects[0].fields] == [
        ("spec.breaker.enabled", None),
        ("spec.maxUnavailable", 2),
    ]
    assert "spec.frozen" in made.objects[0].note
    assert [(each.pod, each.blocked_by) for each in made.held_back] == [(user.key, "Frozen")]

    async def as_user(name, *resources):
        rule = {"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list"]}
        rbac = "/apis/rbac.authorization.k8s.io/v1"
        await rig.client.request("POST", f"{rbac}/clusterroles", body={"metadata": {"name": name}, "rules": [rule]})
        binding = {"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": name}]}
        await rig.client.request("POST", f"{rbac}/clusterrolebindings", body={"metadata": {"name": name}} | binding)
        async with Client("tests", rig.plane.kubeconfig_for(name, name)) as client:

            async def with_its_rights():
                found = await plan(rig, *change, client=client)
                return "nodes" not in {each.source for each in found.gaps} and found

            return await eventually(with_its_rights)

    read = await as_user("reader", "*")
    assert [(each.source, each.cause) for each in read.gaps] == [("dry run", "Forbidden")]
    assert msgspec.structs.replace(read, gaps=[]) == made
    partly = await as_user("partial", "nodes", "gpunodes", "nodeholds")
    assert {"pods", "fleetpolicies", "poddisruptionbudgets"} < {each.source for each in partly.gaps}
    assert (partly.evictions, partly.objects[0].action, partly.disruptions) == (None, "unknown", made.disruptions)

    await apply(rig, change[0])
    spec = json.loads(await rig.client.request("GET", path_of(FleetPolicy.KIND, "", "default")))["spec"]
    assert spec == {"mode": "Enforce", "maxUnavailable": 2, "frozen": True} | EVICT_BARE_PODS
    assert (await plan(rig, change[0])).objects[0].action == "none"


def windowed(**fields):
    return document("FleetPolicy", "default", {"windows": [{"schedule": "@daily", "durationSeconds": 60} | fields]})


async def test_what_the_api_server_or_the_operator_would_refuse_is_refused(rig):
    await rig.gpu_nodes(1)
    held = await rig.hold("n1", "Close")
    bad_limit = nvidia(validator={"resources": {"limits": {"cpu": "much"}}})
    for change, cause in [
        (objects.hold(held.name, "n2", "Close"), "spec.node.*cannot be changed"),
        (update("127.0.0.1:1", selector={}), "must name the devices"),
        (document("FleetPolicy", "default", {"maxUnavailable": "lots"}), "maxUnavailable"),
        (windowed(schedule="0 0 31 4 *"), r"spec.windows\[0\]: schedule '0 0 31 4 \*' cannot be read"),
        (windowed(timeZone="Mars/Olympus"), "Mars/Olympus"),
        (document("FleetPolicy", "default", {"frosen": True}), r"unknown field spec.frosen \(is it frozen\?\)"),
        (document("GPUStack", "gpus", {"nvidia": {"driver": {"version": 535.1}}}), "driver.version: .*in quotes"),
        (update("127.0.0.1:1", selector={"deviceIds": [0xE20B]}), r"deviceIds\[0\]: .*in quotes"),
        (document("GPUStack", "gpus", {"nodeSelector": {"gpu": False}, "intel": {}}), "nodeSelector.*in quotes"),
        (document("GPUStack", "gpus", {"nvidia": bad_limit}), "DaemonSet .* would be refused"),
        (stack("127.0.0.1:1", NEW, upgrade={"waitForJobs": {"podSelector": "a b"}}), "podSelector"),
    ]:
        with pytest.raises(InputError, match=f"change.yaml: .*{cause}"):
            await plan(rig, change)
    assert (await rig.client.get(NodeHold, held.name)).spec.node == "n1"


async def test_every_example_has_a_plan(rig):
    await rig.gpu_nodes(1)
    intel = [each | {"vendor": "intel", "deviceId": "0xe20b"} for each in objects.gpu_status()["gpus"]]
    await rig.gpu_node("intel")
    await rig.set_status(GPUNode, "intel", {"gpus": intel})
    files = [parse_documents(each.read_bytes(), "", as_kubectl=True) for each in (ROOT / "examples").glob("*.yaml")]
    ours = [each for documents in files for each in documents if each["kind"] in PLANNED]
    # A cluster has only one FleetPolicy, so each example of one is planned in turn.
    others = [each for each in ours if each["kind"] != "FleetPolicy"]
    for policy in (each for each in ours if each["kind"] == "FleetPolicy"):
        made = await plan(rig, policy, *others)
        assert {each.kind for each in made.objects} > {*PLANNED, "ResourceClaimTemplate"}
    assert len(others) < len(ours)


def test_unquoted_values_have_the_types_that_kubectl_gives_them(own_control_plane):
    values = (
        "535.10 535.0 595.91.07 0xe20b 0X1F 0o17 010 08 1_000 1e3 .5 -1 12:30 n Y no On 'n' \"1.10\" 2026-01-01 ~ 5%"
    )
    text = "apiVersion: a/v1\nkind: A\nmetadata: {name: a}\nvalues:\n" + "".join(f"- {x}\n" for x in values.split())
    sent = kubectl(own_control_plane.kubeconfig, "label", "--local", "-f", "-", "a=b", "-o", "json", input=text)
    (ours,) = parse_documents(text.encode(), "file", as_kubectl=True)
    assert list(map(repr, ours["values"])) == list(map(repr, json.loads(sent.stdout)["values"]))


async def test_jobs_that_a_stack_awaits_without_a_limit_are_not_evicted(rig, registry):
    await rig.gpu_nodes(1)
    job, other = await rig.pod("n1", limits=GPU, labels={"kind": "job"}), await rig.pod("n1", limits=GPU)
    for seconds, expected in ((0, [other]), (60, [job, other])):
        upgrade = {"waitForJobs": {"podSelector": "kind=job", "timeoutSeconds": seconds}}
        made = await plan(rig, stack(registry.address, NEW, upgrade=upgrade))
        assert pods_of(made.evictions) == keys(*expected)
        assert any(job.key in each.note for each in made.disruptions[0].notes)


async def test_a_missing_image_stops_a_rollout_and_a_silent_registry_is_a_gap(rig, registry):
    await rig.gpu_nodes(1)
    user = await rig.pod("n1", limits=GPU)
    made = await plan(rig, stack(registry.address, "999.1.2"), images=True)
    missing = f"{registry.address}/driver:999.1.2-ubuntu22.04"
    assert [(each.image, each.state) for each in made.images] == [
        (missing, "missing"),
        (f"{registry.address}/tool:1", "found"),
    ]
    assert (made.evictions, [each.blocked_by for each in made.held_back]) == ([], ["ImageMissing"])

    made = await plan(rig, update(registry.address, files=[{"name": "other.bin"}]), images=True)
    assert [(each.reason, "other.bin" in each.message) for each in made.blockers] == [("ImageUnusable", True)]

    with reserve_port() as reserved:
        silent = f"127.0.0.1:{reserved.getsockname()[1]}"
        made = await plan(rig, stack(silent, NEW), images=True)
    assert {each.state for each in made.images} == {"unknown"}
    assert [(each.source, each.cause) for each in made.gaps] == [(f"registry {silent}", "Down")]
    assert (made.blockers, pods_of(made.evictions)) == ([], keys(user))


def outdated(rig):
    return sorted(node.name for node in rig.actors.nodes.all() for taint in node.spec.taints if "outdated" in taint.key)


@pytest.mark.parametrize("kind", ["stack", pytest.param("firmware", marks=pytest.mark.thorough)])
async def test_a_rollout_interrupts_the_jobs_that_its_plan_and_the_simulation_say(rig, registry, kind):
    nodes = await schedulable_nodes(rig, 9)
    jobs = {"large": ["n1", "n4", "n7"], "small": ["n2", "n8"], "single": ["n5"]}
    await apply(rig, stack(registry.address, OLD, allocator="devicePlugin"))
    await rig.until_stack("Validated")
    await rig.policy(maxUnavailable=3)
    change = stack(registry.address, NEW, allocator="devicePlugin", upgrade={"maxParallel": "100%"})
    change = change if kind == "stack" else update(registry.address, waveSize="100%")
    held = []
    rig.actors.holds.subscribe(lambda old, new: new and not old and held.append(new.spec.node))

    async with Training.running(rig, jobs) as training:
        made = await plan(rig, change)
        await apply(rig, change)
        if kind == "stack":
            await rig.until_stack("Validated")
        else:
            await until_flashed(rig, change)
        await eventually(lambda: training.all_run() and not outdated(rig))

    scenario = Scenario(nodes, jobs, {"maxUnavailable": 3}, {"maxParallel": "100%"}, upgrade_minutes=(15, 15))
    simulated = Cluster(scenario, spares_jobs=True).roll_out()
    planned = {job.name.removeprefix("default/"): job.interruptions for job in made.jobs}
    assert training.interruptions == simulated.interruptions == planned == Counter(jobs.keys())
    planned_order = [node for wave in made.disruptions[0].waves for node in wave.nodes]
    assert planned_order == simulated.order == ["n3", "n6", "n9", "n5", "n2", "n8", "n1", "n4", "n7"]
    # A firmware update creates the holds of one step in any order.
    assert list(dict.fromkeys(held)) == planned_order or (kind == "firmware" and set(held[:3]) == {"n3", "n6", "n9"})
    assert rig.actors.most_closed <= simulated.most_held == 3
    assert made.cost.lost_work == 6 * 4 * 0.5


async def until_flashed(rig, change):
    async def ended():
        status = (await rig.client.get(GPUFirmwareUpdate, change["metadata"]["name"])).status
        assert status.finished_at, status.working
        return status

    return await eventually(ended, PATIENCE)


@pytest.mark.thorough
async def test_a_job_prefers_nodes_that_are_done_and_its_new_nodes_are_taken_together(rig, registry):
    await schedulable_nodes(rig, 5)
    await apply(rig, stack(registry.address, OLD, allocator="devicePlugin"))
    await rig.until_stack("Validated")
    later = ["n1", "n2", "n4", "n5"]
    for node in later:
        await rig.label(node, {"pool": "later"})
    opens = datetime.now(UTC) + timedelta(hours=5)
    window = {"nodeSelector": {"pool": "later"}, "schedule": f"0 {opens.hour} * * *", "durationSeconds": 60}
    await rig.policy(maxUnavailable=2, windows=[window])
    await apply(rig, stack(registry.address, NEW, allocator="devicePlugin", upgrade={"maxParallel": "100%"}))

    def queued():
        return {hold.spec.node: hold.spec.group for hold in rig.actors.holds.all() if hold.status.phase == "Queued"}

    await eventually(lambda: outdated(rig) == later and queued() == dict.fromkeys(later), PATIENCE)
    async with Training.running(rig, {}) as training:
        for _ in range(4):
            assert await training.submit("short", 1) == ["n3"]
            await training.finish("short")
        # It arrives while its nodes already wait, each alone, for the window.
        waiting = set(await training.submit("long", 3)) - {"n3"}
        assert len(waiting) == 2
        await eventually(lambda: waiting.isdisjoint(node for node, group in queued().items() if not group))
        await rig.policy(maxUnavailable=2)
        await rig.until_stack("Validated")
        await eventually(lambda: training.all_run() and not outdated(rig))
    assert training.interruptions == {"long": 1}
