"""A hold from its creation to its release, against a real API server."""

import json
from pathlib import Path

import pytest
import yaml
from prometheus_client import REGISTRY

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.lease import GPULease
from gpufleet.api.meta import is_true
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.notice import ANSWER_ANNOTATION, NOTICE_ANNOTATION, NOTICE_LABEL
from gpufleet.explain.why.explain import explain
from gpufleet.fleet.serving import GATE_LABELS
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.kube.types.core import CoreEvent, Event, Node
from gpufleet.kube.types.dra import ResourceClaim, VendorSlice
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.pool.operator.gate_upgrade import Revision
from tests.operator.disruption import objects
from tests.operator.disruption.objects import PCI
from tests.operator.disruption.rig import MERGE, NAMESPACE, OPERATORS_ACCOUNT
from tests.support import CHART, eventually, gpufleet, kubectl, unique

pytestmark = pytest.mark.cluster

ONE_GPU = {"nvidia.com/gpu": "1"}
EXPORTER, PLUGIN, DCGM = (f"nvidia.com/gpu.deploy.{name}" for name in ("dcgm-exporter", "device-plugin", "dcgm"))


@pytest.fixture(autouse=True)
async def enforce(rig):
    await rig.policy(maxUnavailable=10)


def holder(pod=None, pid=7):
    return {"pid": pid, "command": "python", "pci": PCI[0], "podUid": pod.metadata.uid if pod else ""}


def evictions_asked_for():
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "gpufleet_evictions_total")


async def pod_from(rig, case, node):
    *_, manifest = yaml.safe_load_all((Path(__file__).parent / "cases" / f"{case}.yaml").read_text())
    manifest["metadata"] |= {"name": unique(case), "namespace": "default"}
    manifest["spec"] |= {"nodeName": node, "nodeSelector": {}}
    pod = await rig.client.create(Pod, manifest)
    await rig.set_status(Pod, pod.name, {"phase": "Running"}, "default")
    return pod


async def labels(rig, node):
    return (await rig.client.get(Node, node)).metadata.labels


async def until_label(rig, node, key, value):
    async def has_it():
        return (await labels(rig, node))[key] == value

    await eventually(has_it)


async def test_devices_evicts_only_their_users_and_waits_for_pod_claim_and_node(rig):
    node = await rig.node()
    user, neighbour, plain = await rig.pod(node, gpu=0), await rig.pod(node, gpu=1), await rig.pod(node)
    hold = await rig.hold(node, "Devices", [0])

    status = await rig.until(hold, "Draining", "Evicting")
    assert [each.name for each in status.blockers] == [user.key]
    assert status.blockers[0].since and status.deadline > status.admitted_at
    await rig.eventually(lambda: rig.evicted(user))
    await rig.finish(user, unreserve=False)
    await rig.until(hold, "Draining", "Reserved")
    await rig.unreserve(user)
    await rig.report(hold, handlesClosed=False)
    await rig.until(hold, "Draining", "AwaitingNode")
    await rig.report(hold)

    await rig.until(hold, "Ready")
    assert not (await rig.evicted(neighbour) or await rig.evicted(plain) or await rig.closed(node))


async def test_a_hold_on_one_of_four_busy_gpus_reads_at_most_twice_and_evicts_once(rig, real_process):
    node = await rig.node()
    user = await rig.pod(node, gpu=0)
    # Their Jobs are not read, since these pods stay.
    for index in range(1, 4):
        await rig.pod(node, gpu=index, owner="Job")

    def requests():
        # PUT and PATCH would include the FleetPolicy and the Lease, which are written on timers.
        return {method: rig.operator.metric("gpufleet_api_requests_total", method=method) for method in ("GET", "POST")}

    before = requests()
    hold = await rig.hold(node, "Devices", [0])
    await eventually(lambda: rig.evicted(user))
    await rig.report(hold)
    await rig.finish(user)
    await rig.until(hold, "Ready")
    sent = {method: count - before[method] for method, count in requests().items()}
    # The claim is read only if the watch has yet to show it. The second POST is the Event that tells the pod's owner.
    assert sent in ({"GET": 1, "POST": 2}, {"GET": 2, "POST": 2})


async def test_every_kind_of_holder_is_stopped_or_named_and_the_plugin_goes_last(rig):
    node = await rig.node(allocating=False)
    users = [
        await rig.pod(node, limits=ONE_GPU),
        await rig.pod(node, initContainers=[objects.container(ONE_GPU, "init")]),
        await rig.pod(node, gpu=1),
        sneak := await rig.pod(node),
    ]
    daemon, plugin = await rig.pod(node, owner="DaemonSet"), await rig.pod(node, volumes=objects.plugin_volumes())
    plain = await rig.pod(node)
    hold = await rig.hold(node)
    await rig.report(hold, holders=[holder(sneak), holder(daemon), holder(plugin), holder(pid=99)])

    status = await rig.until(hold, "Draining", "Evicting", "CannotEvict", "StopsLast", "HasGPUOpen")
    assert {each.name for each in status.blockers} == {*(pod.key for pod in (*users, daemon, plugin)), "99 (python)"}
    for pod in users:
        await rig.eventually(lambda pod=pod: rig.evicted(pod))
    assert await rig.closed(node)
    assert not (await rig.evicted(plugin) or await rig.evicted(daemon))

    for pod in (*users, daemon):
        await rig.finish(pod)
    await rig.eventually(lambda: rig.evicted(plugin))
    await rig.finish(plugin)
    await rig.report(hold)
    await rig.until(hold, "Ready")
    assert not await rig.evicted(plain)


async def test_a_disruption_budget_is_named_and_obeyed_past_the_deadline(rig):
    node, name = await rig.node(), unique("quorum")
    pod = await rig.pod(node, limits=ONE_GPU, labels={"app": name})
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}}
    await rig.client.request("POST", budgets, body={"metadata": {"name": name}, "spec": spec})

    async def allow(count):
        status = {"observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1, "desiredHealthy": 1}
        await rig.client.request("PATCH", f"{budgets}/{name}/status", None, {"status": status}, MERGE)

    await allow(0)
    hold = await rig.hold(node, deadlineSeconds=2)
    status = await rig.until(hold, "Draining", "PodDisruptionBudget")
    assert name in status.blockers[0].message and status.blockers[0].disruption_budget == name

    async def overdue():
        events = await rig.client.list(Event, "default", fields=f"regarding.name={hold.name}")
        return is_true((await rig.until(hold, "Draining")).conditions, "Overdue") and events

    assert [event.reason for event in await rig.eventually(overdue)] == ["Overdue"]
    assert not await rig.evicted(pod)
    await allow(1)
    await rig.eventually(lambda: rig.evicted(pod))


async def test_a_pod_on_a_node_that_is_not_ready_is_named_and_never_forced(rig):
    node = await rig.node(ready=False)
    pod = await rig.pod(node, limits=ONE_GPU)
    await rig.until(await rig.hold(node), "Draining", "NodeNotReady")
    assert await rig.eventually(lambda: rig.evicted(pod))
    assert (await rig.client.get(Pod, pod.name, "default")).status.phase == "Running"


async def test_holds_share_one_drain_work_in_turn_and_the_last_reopens_the_node(rig):
    node = await rig.node()
    pod = await rig.pod(node, limits=ONE_GPU)
    evictions = evictions_asked_for()
    rollout, repair = await rig.hold(node, priority="Rollout"), await rig.hold(node, priority="Repair")
    await rig.eventually(lambda: rig.evicted(pod))
    await rig.report(rollout, repair)
    await rig.finish(pod)
    await rig.until(repair, "Ready")
    await rig.until(rollout, "Draining", "Turn")

    await rig.client.delete(repair)
    await rig.until(rollout, "Ready")
    assert await rig.closed(node)
    await rig.client.delete(rollout)
    await rig.until_open(node)
    assert evictions_asked_for() == evictions + 1


async def test_scope_node_spares_daemons_and_waits_for_a_running_action(rig):
    node = await rig.node(gpu_node=False)
    plain, daemon = await rig.pod(node), await rig.pod(node, owner="DaemonSet")
    flash = await rig.pod(node, namespace=NAMESPACE, owner="Job", tolerations=[{"operator": "Exists"}])
    hold = await rig.hold(node, "Node")
    await rig.until(hold, "Draining", "Evicting", "ActionRunning")
    await rig.eventually(lambda: rig.evicted(plain))
    await rig.finish(plain)
    assert not (await rig.evicted(flash) or await rig.evicted(daemon))
    await rig.set_status(Pod, flash.name, {"phase": "Succeeded"}, NAMESPACE)
    assert (await rig.until(hold, "Ready")).conditions[0].reason == "DrainedUninspected"


async def test_a_node_that_should_report_is_waited_for_and_one_that_should_not_is_not(rig):
    linux = {"kubernetes.io/os": "linux"}
    silent, left_out = [await rig.node(gpu_node=False, labels=linux) for _ in range(2)]
    virtual = await rig.node(gpu_node=False, labels=linux | {"type": "virtual-kubelet"})
    first, second = await rig.hold(silent), await rig.hold(left_out)
    for hold in (first, second):
        await rig.until(hold, "Draining", "NoGPUNode")
    await rig.until(await rig.hold(virtual), "Ready")

    await rig.client.create(GPUNode, GPUNode(metadata={"name": silent}).manifest())
    await rig.report(first)
    assert (await rig.until(first, "Ready")).conditions[0].reason == "Drained"
    await rig.patch(Node, left_out, {"metadata": {"labels": {"kubernetes.io/os": "windows"}}})
    assert (await rig.until(second, "Ready")).conditions[0].reason == "DrainedUninspected"


async def test_the_pod_of_a_job_with_no_retries_blocks_the_hold_plan_and_why_until_it_has_one(rig, tmp_path):
    await rig.policy(allowEviction={"unmanaged": False})
    node = await rig.node()
    template = {"spec": {"restartPolicy": "Never", "containers": [objects.container()]}}
    manifest = {"metadata": {"name": node, "namespace": "default"}, "spec": {"backoffLimit": 0, "template": template}}
    job = await rig.client.create(Job, manifest)
    pod = await rig.pod(node, limits=ONE_GPU)
    await rig.client.patch(pod, {"metadata": {"ownerReferences": [job.as_owner()]}})
    status = await rig.until(await rig.hold(node), "Draining", "Unmanaged")
    reason = f"its Job default/{node} would fail"
    assert reason in status.blockers[0].message and not await rig.evicted(pod)
    (tmp_path / "hold.yaml").write_text(json.dumps(objects.hold("planned", node)))
    for command in (["plan", "-f", str(tmp_path / "hold.yaml")], ["why", f"node/{node}"]):
        assert reason in gpufleet(*command, "-o", "json", "--kubeconfig", rig.plane.kubeconfig).stdout

    await rig.client.patch(job, {"spec": {"backoffLimit": 1}})
    await rig.eventually(lambda: rig.evicted(pod))


async def test_a_cordon_and_other_taints_outlive_a_hold(rig):
    theirs = {"key": "example.com/theirs", "value": "x", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}
    node = await rig.node(unschedulable=True, taints=[theirs])
    before = (await rig.client.get(Node, node)).spec
    pod = await rig.pod(node, limits=ONE_GPU)
    hold = await rig.hold(node, "Close")
    await rig.until(hold, "Ready")
    assert await rig.closed(node) and not await rig.evicted(pod)
    await rig.client.delete(hold)
    await rig.until_open(node)
    assert before.unschedulable and (await rig.client.get(Node, node)).spec == before


async def test_devices_widens_unless_the_vendors_driver_has_withdrawn_them(rig):
    node = await rig.node(gpu_node=False)
    await rig.client.create(VendorSlice, objects.vendor_slice(node, tainted=[0]))
    await rig.until_policy(lambda status: status.gpu_nodes == 1)
    pod = await rig.pod(node, limits={"gpu.intel.com/xe": "1"})
    wedged = await rig.until(await rig.hold(node, "Devices", [0]), "Ready")
    assert (wedged.scope, wedged.charged, await rig.closed(node)) == ("Devices", False, False)

    working = await rig.until(await rig.hold(node, "Devices", [1]), "Draining")
    assert (working.scope, working.charged) == ("GPUs", True) and "cannot withdraw" in working.widened
    await rig.eventually(lambda: rig.evicted(pod))


async def test_a_widened_hold_waits_for_the_nodes_word_on_all_gpus(rig):
    hold = await rig.hold(await rig.node(allocating=False), "Devices", [0])
    await rig.report(hold)
    assert (await rig.until(hold, "Draining", "AwaitingNode")).scope == "GPUs"
    await rig.report(hold, widened=True)
    await rig.until(hold, "Ready")


async def test_operands_pause_monitors_first_and_resume_though_the_operator_missed_the_release(rig):
    switches = {EXPORTER: "true", PLUGIN: "true", DCGM: "false"}
    node = await rig.node(allocating=False, labels=switches)
    user = await rig.pod(node, limits=ONE_GPU)
    exporter = await rig.pod(node, owner="DaemonSet", nodeSelector={EXPORTER: "true"})
    plugin = await rig.pod(node, owner="DaemonSet", nodeSelector={PLUGIN: "true"})
    hold = await rig.hold(node)
    await rig.report(hold, holders=[holder(plugin)])
    await rig.eventually(lambda: rig.evicted(user))
    assert await labels(rig, node) == switches | {EXPORTER: "paused-by-gpufleet"}

    await rig.finish(user)
    await until_label(rig, node, PLUGIN, "paused-by-gpufleet")
    await rig.finish(plugin)
    await rig.report(hold)
    await rig.finish(exporter)
    await rig.until(hold, "Ready")

    await rig.operator.stop()
    await rig.client.delete(hold)
    rig.operator.start()
    await rig.until_open(node)
    assert await labels(rig, node) == switches


async def test_a_finalizer_keeps_only_a_ready_hold_in_force(rig):
    nodes = [await rig.node(), await rig.node()]
    working, draining = holds = [await rig.hold(node) for node in nodes]
    await rig.report(working)
    await rig.until(working, "Ready")
    await rig.eventually(lambda: rig.closed(nodes[1]))
    for hold in holds:
        await rig.patch(NodeHold, hold.name, {"metadata": {"finalizers": ["example.com/at-work"]}})
        await rig.client.delete(hold)
    await rig.until_open(draining.spec.node)
    assert await rig.closed(working.spec.node)
    await rig.patch(NodeHold, working.name, {"metadata": {"finalizers": None}})
    await rig.until_open(working.spec.node)


async def test_a_missing_node_or_gpu_is_named(rig):
    await rig.until(await rig.hold("nowhere"), "Queued", "NoSuchNode")
    hold = await rig.hold(await rig.node(), "Devices", devices=["GPU-missing"])
    assert (await rig.until(hold, "Queued", "NoSuchGPU")).blockers[0].name == "GPU-missing"


async def pooled_node(rig, **options):
    node = await rig.node(allocating=False, labels={"gpufleet.dev/allocator": "pool"}, **options)
    await rig.set_status(GPUNode, node, {"allocator": "pool"})
    return node


async def remote_pod(rig, server, gpu, **options):
    """A pod on another node, and its lease on that GPU."""
    pod = await rig.pod("elsewhere", gpu=0, **options)
    claim = await rig.client.get(ResourceClaim, pod.name, "default")
    return pod, await rig.client.create(GPULease, objects.lease(pod.name, claim.metadata.uid, server, gpu))


async def test_a_serving_nodes_hold_evicts_its_remote_users_and_waits_for_lease_and_gate(rig):
    server, other = await pooled_node(rig), await pooled_node(rig)
    guarded = {"app": unique("guarded")}
    user, lease = await remote_pod(rig, server, 0, labels=guarded)
    (neighbour, its_lease), (stranger, _) = await remote_pod(rig, server, 1), await remote_pod(rig, other, 0)
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    budget = {"metadata": {"name": guarded["app"]}, "spec": {"minAvailable": 1, "selector": {"matchLabels": guarded}}}
    await rig.client.request("POST", budgets, body=budget)
    hold = await rig.hold(server, "Devices", [0])

    status = await rig.until(hold, "Draining", "PodDisruptionBudget")
    assert ([each.name for each in status.blockers], status.scope, status.charged) == ([user.key], "Devices", True)
    await rig.client.request("DELETE", f"{budgets}/{guarded['app']}")
    await rig.eventually(lambda: rig.evicted(user))
    # A client that was assigned as the hold was admitted: the gate knows of it before its lease is written.
    await rig.report(hold, clients=["client-of-late"])
    await rig.finish(user)
    await rig.client.delete(lease)
    late, lease = await remote_pod(rig, server, 0)
    await rig.eventually(lambda: rig.evicted(late))
    await rig.finish(late)
    await rig.client.delete(lease)
    await rig.report(hold, clients=[])
    await rig.until(hold, "Ready")
    assert not (await rig.evicted(neighbour) or await rig.evicted(stranger) or await rig.closed(server))

    await rig.client.delete(hold)
    await rig.hold(server, "Node")
    await rig.eventually(lambda: rig.evicted(neighbour))
    assert not await rig.evicted(stranger)
    await rig.client.delete(its_lease)


async def test_the_pods_of_a_group_are_evicted_though_their_claim_names_only_the_group(rig):
    server = await pooled_node(rig)
    (member, lease), stranger = await remote_pod(rig, server, 0), await rig.pod("elsewhere", gpu=1)
    reserved = {"status": {"reservedFor": [objects.POD_GROUP]}}
    path = path_of(ResourceClaim.KIND, "default", member.name, "status")
    await rig.client.request("PATCH", path, body=reserved, content_type="application/merge-patch+json")
    await rig.hold(server, "Devices", [0])
    await rig.eventually(lambda: rig.evicted(member))
    assert not await rig.evicted(stranger)
    await rig.client.delete(lease)


async def test_an_outdated_gate_is_replaced_under_a_hold_once_its_node_is_idle(rig, real_process):
    server = await pooled_node(rig)

    async def gate(revision):
        labels = GATE_LABELS | {"controller-revision-hash": revision}
        return await rig.pod(server, "gate", namespace=NAMESPACE, owner="DaemonSet", labels=labels)

    async def revise(number):
        metadata = {"name": unique("gate"), "namespace": NAMESPACE}
        metadata["labels"] = GATE_LABELS | {"controller-revision-hash": f"r{number}"}
        return await rig.client.create(Revision, {"metadata": metadata, "revision": number, "data": {}})

    async def holds():
        return await rig.client.list(NodeHold, fields=f"spec.node={server}")

    async def released():
        return not await holds()

    first, old = await revise(1), await gate("r1")
    second = await revise(2)
    [hold] = await eventually(holds)
    await rig.until(hold, "Draining")
    user, lease = await remote_pod(rig, server, 0)
    await eventually(released)
    assert not (await rig.evicted(user) or await rig.evicted(old))

    await rig.client.delete(lease)
    [hold] = await eventually(holds)
    await rig.report(hold)
    await eventually(lambda: rig.evicted(old))
    await rig.finish(old)
    assert await holds()
    await gate("r2")
    await eventually(released)
    for revision in (first, second):
        await rig.client.delete(revision)


async def test_holds_work_without_the_lease_crd(rig):
    crd = CHART / "crds/gpuleases.gpufleet.dev.yaml"
    kubectl(rig.plane.kubeconfig, "delete", "-f", crd)
    try:
        await rig.operator.stop()
        rig.operator.start()
        hold = await rig.hold(await rig.node(gpu_node=False))
        await rig.until(hold, "Ready")
    finally:
        kubectl(rig.plane.kubeconfig, "apply", "--server-side", "-f", crd)
        kubectl(rig.plane.kubeconfig, "wait", "--for=condition=Established", "-f", crd)


async def test_protected_pods_block_until_they_end_consent_or_are_allowed(rig):
    await rig.policy(allowEviction={"unmanaged": False})
    node = await rig.node()
    cases = ("bare-pod", "bare-pod", "emptydir", "do-not-disrupt")
    done, bare, scratch, refusing = [await pod_from(rig, f"drain-{case}", node) for case in cases]
    hold = await rig.hold(node, "Node")
    status = await rig.until(hold, "Draining", "Unmanaged", "EmptyDir", "DoNotDisrupt")
    assert {each.name for each in status.blockers} == {pod.key for pod in (done, bare, scratch, refusing)}

    async def evicted():
        return [pod for pod in (done, bare, scratch, refusing) if await rig.evicted(pod)]

    async def until_evicted(*pods):
        async def look():
            assert await evicted() == list(pods)
            return True

        await rig.eventually(look)

    assert await evicted() == []
    await rig.set_status(Pod, done.name, {"phase": "Succeeded"}, "default")
    consent = {"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}}
    await rig.client.patch(bare, consent)
    await until_evicted(bare)
    await rig.policy(allowEviction={"unmanaged": True, "emptyDir": True})
    await until_evicted(bare, scratch)
    await rig.until(hold, "Draining", "Evicting", "DoNotDisrupt")
    await rig.client.patch(hold, {"spec": {"allowEviction": {"doNotDisrupt": True}}})
    await until_evicted(bare, scratch, refusing)


async def test_users_of_other_plugins_resources_are_drained(rig):
    await rig.policy(gpuResources=["example.com/vgpu-*"])
    node = await rig.node()
    users = [await pod_from(rig, f"resource-{case}", node) for case in ("kubevirt", "volcano")]
    users.append(await rig.pod(node, limits={"example.com/vgpu-small": "1"}))
    await rig.pod(node, limits={"example.com/nic": "1"})
    status = await rig.until(await rig.hold(node), "Draining", "Evicting")
    assert {each.name for each in status.blockers} == {pod.key for pod in users}
    await rig.node(gpu_node=False, capacity={"example.com/vgpu-small": "8"})
    await rig.until_policy(lambda status: status.gpu_nodes == 2)
    await rig.policy()
    await rig.until_policy(lambda status: status.gpu_nodes == 1)


async def rank(rig, node, job, gpu=0):
    """A pod of a JobSet that asks for notice."""
    labels = {NOTICE_LABEL: "600", "jobset.sigs.k8s.io/jobset-name": job}
    return await rig.pod(node, gpu=gpu, labels=labels, owner="ReplicaSet")


async def notice_of(rig, pod):
    return (await rig.client.get(Pod, pod.name, "default")).metadata.annotations.get(NOTICE_ANNOTATION)


async def test_a_pod_leaves_a_failed_gpu_under_the_budget_without_a_repair_and_its_job_is_told(rig):
    await rig.policy(maxUnavailable=0)
    node, elsewhere, job = await rig.node(broken=[0]), await rig.node(), unique("set")
    user, peer = await rank(rig, node, job), await rank(rig, elsewhere, job)
    neighbour = await rig.pod(node, gpu=1)
    await rig.set_status(GPUNode, node, {"incidents": [objects.incident()], "bootId": "boot"})
    (hold,) = await rig.eventually(lambda: rig.client.list(NodeHold))
    await rig.until(hold, "Queued", "Budget")
    assert not await rig.evicted(user)

    await rig.policy(maxUnavailable=1)
    await rig.eventually(lambda: rig.evicted(user))
    assert (await eventually(lambda: notice_of(rig, peer))).endswith(" GPUFailed")
    await rig.finish(user)

    async def released_and_told():
        assert await rig.client.list(NodeHold) == []
        events = await rig.client.list(CoreEvent, "default", fields=f"involvedObject.name={job}")
        assert {event.involved_object.kind for event in events} == {"JobSet"}
        notes = {event.reason: event.message for event in events}
        assert notes.keys() == {"GPUUnhealthy", "EvictionNotice", "EvictedByHold"}
        assert all(PCI[0] in note and "xid 119" in note for note in notes.values())
        return notes

    assert "will be evicted" in (await rig.eventually(released_and_told))["GPUUnhealthy"]
    assert not (await rig.evicted(neighbour) or await rig.evicted(peer) or await rig.closed(node))


async def test_a_job_on_a_degraded_gpu_may_finish_and_then_saves_across_a_restart_of_the_operator(rig):
    await rig.policy(jobs={"degradedFinishSeconds": 3600})
    node, elsewhere, job = await rig.node(broken=[0]), await rig.node(), unique("set")
    user, peer = await rank(rig, node, job), await rank(rig, elsewhere, job)
    fault = objects.incident(action="inspect") | {"source": "pcie", "code": "narrow-link", "degraded": True}
    await rig.set_status(GPUNode, node, {"incidents": [fault], "bootId": "boot"})
    (hold,) = await rig.eventually(lambda: rig.client.list(NodeHold))
    await rig.until(hold, "Queued", "Finishing")

    async def why_says(words):
        answer = await explain(rig.client, f"job/{job}")
        assert any(words in text for text in (answer.summary, *answer.also)), answer
        return answer

    answer = await rig.eventually(lambda: why_says(f"pod {user.key} may finish until"))
    assert answer.chain[0].says == "(JobSet) has 2 pods on 2 nodes"
    assert any("is degraded (pcie narrow-link)" in note for note in answer.also)

    rig.operator.clock.skip(3600)
    notice = await rig.eventually(lambda: notice_of(rig, peer))
    await rig.operator.stop()
    rig.operator.start()
    await rig.client.patch(user, {"metadata": {"annotations": {ANSWER_ANNOTATION: notice}}})

    async def waits_only_for_the_peer():
        return (await rig.until(hold, "Draining", "Checkpointing")).blockers[0].message.endswith(f"by {peer.name}")

    await rig.eventually(waits_only_for_the_peer)
    await rig.eventually(lambda: why_says("is saving a checkpoint"))
    assert await notice_of(rig, user) == notice and not await rig.evicted(user)
    await rig.client.patch(peer, {"metadata": {"annotations": {ANSWER_ANNOTATION: notice}}})
    await rig.eventually(lambda: rig.evicted(user))
    await rig.finish(user)

    async def withdrawn():
        return await notice_of(rig, peer) is None

    await rig.eventually(withdrawn)


async def test_the_operator_can_change_only_the_notice_of_a_pod_that_asks_for_one(rig):
    node = await rig.node()
    asking, other = await rank(rig, node, "set"), await rig.pod(node)
    notice = {"metadata": {"annotations": {NOTICE_ANNOTATION: "text"}}}
    forbidden = [
        (other, notice),
        (asking, {"metadata": {"annotations": {ANSWER_ANNOTATION: "text"}}}),
        (asking, {"metadata": {"labels": {"app": "other"}}}),
        (asking, {"spec": {"containers": [objects.container() | {"image": "other"}]}}),
    ]
    async with Client("tests", rig.plane.kubeconfig_for("notices", OPERATORS_ACCOUNT)) as operator:
        for pod, changes in forbidden:
            with pytest.raises(ApiError, match="only the annotation"):
                await operator.patch(pod, changes)
        await operator.patch(asking, notice)
