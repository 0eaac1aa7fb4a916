"""The branches that the lab's tests do not reach, on objects as the controllers write them."""

import io
import shlex
import sys
from datetime import timedelta

import msgspec
import pytest

from gpufleet.api.errors import InputError
from gpufleet.api.firmware import UPDATE_LABEL, GPUFirmwareUpdate, NodeStep
from gpufleet.api.fleetpolicy import FleetPolicy, halt
from gpufleet.api.gpunode import GPUNode, Partition
from gpufleet.api.lease import GPULease
from gpufleet.api.meta import Metadata
from gpufleet.api.names import DRIVER, device_name
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.repair import GPURepair
from gpufleet.api.stack.labels import OPERAND, STACK
from gpufleet.api.stack.resource import GPUStack
from gpufleet.api.workload import WorkloadRequest
from gpufleet.cli.why import print_answer
from gpufleet.dispatch import why as dispatch
from gpufleet.dispatch.hub.types import Instance, Request
from gpufleet.explain.why import pods, servers
from gpufleet.explain.why.demand import Demand
from gpufleet.explain.why.explain import answer_of, parse_subject
from gpufleet.explain.why.gpus import judge_gpu, judge_node
from gpufleet.explain.why.pending import follow_outage, judge_supply, weigh_other_nodes
from gpufleet.explain.why.snapshot import NodeSnapshot
from gpufleet.explain.why.supply import supply_of
from gpufleet.fleet.why.finding import Finding, Link, Verdict, ends_at, gpufleet, link
from gpufleet.fleet.why.selectors import Selection
from gpufleet.kube.types.core import CoreEvent, Node, NodeTaint
from gpufleet.kube.types.dra import DetailedClaim, VendorSlice
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.firmware.flash import failure_patch
from gpufleet.slurm import why as slurm
from tests.explain.fleet import READY, XID_79, ago, gpu_uuid, incident, inventory, pci
from tests.operator.firmware import test_rules as firmware
from tests.operator.firmware.builders import manifest as firmware_update

THEN, SOON = ago(minutes=20), ago(minutes=-20)
AGENT_LABELS = {"app.kubernetes.io/name": "gpufleet", "app.kubernetes.io/component": "node"}


def made(cls, name, metadata=None, **fields):
    metadata = {"name": name, "uid": name, "creationTimestamp": THEN} | (metadata or {})
    return msgspec.convert({"metadata": metadata, **fields}, cls)


def a_pod(name="train", labels=None, annotations=None, spec=None, deleting=None, **status):
    metadata = {"namespace": "team", "labels": labels or {}, "annotations": annotations or {}}
    status = {"phase": "Running", "startTime": THEN} | status
    return made(Pod, name, metadata | {"deletionTimestamp": deleting}, spec=spec or {}, status=status)


def waiting(reason, message=""):
    return [{"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}]


def a_scene(status=None, node=READY, pods=None, **more):
    gpu_node = GPUNode(metadata=Metadata(name="n1"), status=status or inventory("n1", 2))
    agent = a_pod("agent", AGENT_LABELS, spec={"nodeName": "n1"}, **READY)
    more.setdefault("policy", made(FleetPolicy, "default", spec={"mode": "Enforce"}))
    return NodeSnapshot("n1", made(Node, "n1", status=node), gpu_node, pods=[agent] if pods is None else pods, **more)


def a_hold(*blockers, name="h", metadata=None, phase="Draining", owner="ana", **spec):
    listed = [dict(zip(("kind", "name", "reason", "message"), (*each, "its words"), strict=False)) for each in blockers]
    spec = {"node": "n1", "owner": owner, "scope": "GPUs"} | spec
    return made(NodeHold, name, metadata, spec=spec, status={"phase": phase, "blockers": listed, "deadline": SOON})


def a_repair(**status):
    return made(GPURepair, "r", spec={"node": "n1", "pci": pci(0), "vendor": "nvidia", "plan": "p"}, status=status)


def commands(found):
    return [" ".join(each.words) for each in found.commands]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pods/a.b", ("pod", "team/a.b")),
        (" po/other/a\n", ("pod", "other/a")),
        ("nodes/n1", ("node", "n1")),
        ("GPU/n1/0000:9B:00.0", ("gpu", "n1/0000:9B:00.0")),
        ("workloadrequest/sr-1", ("request", "sr-1")),
    ],
)
def test_subjects_are_spelled_as_for_kubectl(text, expected):
    assert parse_subject(text, "team") == expected


@pytest.mark.parametrize(
    "text", ["", "train", "pod/", "pod/..", "pod/a/b/c", "node/a,b=c", "gpu/a b", "node/" + "n" * 254]
)
def test_a_malformed_subject_is_refused(text):
    with pytest.raises(InputError):
        parse_subject(text)


@pytest.mark.parametrize(
    ("blocker", "verdict", "cause"),
    [
        (("Pod", "team/a", "Evicting"), "Waiting", "the hold on n1 waits for Pod team/a"),
        (("Pod", "team/a", "CannotEvict"), "Blocked", "the hold on n1 waits for Pod team/a"),
        (("Process", "7 (x)", "HasGPUOpen"), "Blocked", "the hold on n1 waits for Process 7 (x)"),
        (("Pod", "team/a", "PodDisruptionBudget"), "Blocked", "a PodDisruptionBudget keeps pod a on n1"),
        (("FleetPolicy", "default", "NotPermitted"), "Blocked", "the operator may not disrupt"),
        (("Thing", "t", "OfALaterRelease"), "Blocked", "the hold on n1 waits for Thing t"),
    ],
)
def test_a_holds_blockers(blocker, verdict, cause):
    found = judge_node(a_scene(holds=[a_hold(blocker)]))
    assert found.verdict == verdict and found.cause.startswith(cause) and "gpufleet release h" in commands(found)


def test_the_blocker_that_needs_a_person_comes_first_and_a_turn_leads_to_the_other_hold():
    found = judge_node(a_scene(holds=[a_hold(("Pod", "team/a", "Evicting"), ("Process", "7", "HasGPUOpen"))]))
    assert found.chain[-1].subject == "process/7" and "Pod team/a" in found.also[0]
    holds = [a_hold(("NodeHold", "first", "Turn")), a_hold(name="first", phase="Ready", owner="bo")]
    assert judge_node(a_scene(holds=holds)).cause == "bo holds n1"


def test_observe_mode_offers_no_patch_that_would_not_be_enough():
    withheld = {"conditions": [{"type": "Permitted", "status": "False"}]}
    hold = a_hold(("FleetPolicy", "default", "Observe"), phase="Queued")
    found = judge_node(a_scene(holds=[hold], policy=made(FleetPolicy, "default", status=withheld)))
    assert "--set policy.mode=Enforce" in found.next and commands(found) == ["gpufleet release h"]


@pytest.mark.parametrize(("priority", "verdict"), [("Manual", "Blocked"), ("Rollout", "Waiting")])
def test_a_budget_frees_itself_only_if_a_controller_has_it(priority, verdict):
    policy = made(FleetPolicy, "default", spec={"mode": "Enforce"}, status={"gpuNodes": 9, "maxUnavailable": 1})
    queued, other = (
        a_hold(("FleetPolicy", "default", "Budget"), phase="Queued"),
        a_hold(name="o", node="n2", priority=priority),
    )
    found = judge_node(a_scene(holds=[queued], charged_holds=[other], policy=policy))
    assert found.verdict == verdict and ("gpufleet release o" in commands(found)) == (priority == "Manual")


ATTEMPT = {
    "number": 1,
    "action": "reset",
    "rung": "reset",
    "approval": "a",
    "name": "h",
    "bootId": "b",
    "startedAt": THEN,
}
FROZEN = made(FleetPolicy, "default", spec={"mode": "Enforce", "frozen": True})
TRIPPED = made(FleetPolicy, "default", spec={"mode": "Enforce"}, status={"breaker": {"trippedAt": THEN}})


@pytest.mark.parametrize(
    ("status", "more", "verdict", "cause"),
    [
        ({"phase": "NeedsReplacement"}, {}, "Blocked", "GPU 0 of n1 needs replacement"),
        ({"phase": "Repairing", "attempts": [ATTEMPT]}, {}, "Waiting", "is under way"),
        ({"phase": "Waiting", "step": "Retry", "message": "later", "deadline": SOON}, {}, "Waiting", "later"),
        ({"phase": "Waiting", "message": "sbr needs spec.xpuSmi"}, {}, "Blocked", "sbr needs spec.xpuSmi"),
        ({"phase": "Waiting", "message": f"no: {halt(FROZEN).message}"}, {"policy": FROZEN}, "Blocked", "is frozen"),
        ({"phase": "NeedsApproval"}, {}, "Blocked", "waits for approval"),
        ({"phase": "NeedsApproval"}, {"policy": TRIPPED}, "Blocked", "the breaker has tripped"),
        ({"phase": "Waiting", "step": "Retry"}, {"policy": TRIPPED}, "Blocked", "the breaker has tripped"),
        ({"phase": "Observed", "message": halt(None).message}, {"policy": None}, "Blocked", "only observes"),
        ({"phase": "Waiting", "step": "Check"}, {"node": {}}, "Blocked", "node n1 is NotReady"),
        ({"phase": "Succeeded"}, {}, "Blocked", "no GPURecoveryPlan selects it"),
    ],
)
def test_a_repairs_phases(status, more, verdict, cause):
    scene = a_scene(inventory("n1", 2, faulty=[0]), repairs=[a_repair(action="reset", **status)], **more)
    found = judge_gpu(scene, scene.gpus[0])
    assert found.verdict == verdict and cause in found.cause and found.chain[0].evidence == [XID_79]


def test_notready_nodes_are_named_and_the_budget_is_raised_only_by_what_is_known_to_do():
    def why(*names, **more):
        status = {"gpuNodes": 20, "maxUnavailable": 2, "notReady": names}
        policy = made(FleetPolicy, "default", spec={"mode": "Enforce"}, status=status)
        queued = a_hold(("FleetPolicy", "default", "Budget"), phase="Queued", priority="Repair")
        return judge_node(a_scene(holds=[queued], policy=policy, **more))

    three = why("a", "b", "c", cordoned_nodes=["a"])
    assert "b is NotReady" in three.chain[-1].evidence and "in place of 10%" in three.commands[-1].does
    assert commands(three)[0] == "gpufleet why node/a" and commands(three)[1].endswith('{"maxUnavailable":4}}')
    assert commands(why(*"abcdefgh")) == ["gpufleet why node/a"]
    blind = why(unread=frozenset({"nodes"}))
    assert (blind.verdict, blind.commands) == ("Unknown", ())


def test_without_the_holds_a_gpu_is_not_called_free_nor_its_repair_under_way():
    def why(status, **more):
        scene = a_scene(status, unread=frozenset({"nodeholds"}), **more)
        return judge_gpu(scene, scene.gpus[0])

    faulty = inventory("n1", 2, faulty=[0])
    faulty.incidents = (incident(0, "119", "reset"),)
    attempt = {"number": 1, "action": "reset", "rung": "reset", "approval": "", "name": "h", "bootId": ""}
    repair = a_repair(phase="Repairing", action="reset", attempts=[attempt | {"startedAt": THEN}])
    assert why(None).verdict == why(faulty, repairs=[repair]).verdict == "Unknown"
    assert commands(why(faulty)) == [f"gpufleet hold n1 {pci(0)} --wait"]


def test_a_reset_by_hand_releases_nobody_elses_hold():
    def offered(*holds):
        scene = a_scene(inventory("n1", 2, faulty=[0]), holds=holds)
        scene.gpu_node.status.incidents = (incident(0, "119", "reset"),)
        return commands(judge_gpu(scene, scene.gpus[0]))

    assert offered(a_hold(scope="Close", phase="Ready")) == [f"gpufleet hold n1 {pci(0)} --wait"]
    assert offered(a_hold(phase="Ready")) == ["gpufleet release h --check"]
    assert offered(a_hold(phase="Ready", priority="Rollout")) == []


def test_a_vendors_taint_is_followed_with_or_without_an_inventory():
    device = {
        "name": "gpu-0",
        "attributes": {"uuid": {"string": gpu_uuid("n1", 0)}},
        "taints": [{"key": "xid", "effect": "NoSchedule"}],
    }
    pool = {"name": "n1", "generation": 1, "resourceSliceCount": 1}
    slices = [made(VendorSlice, "s", spec={"driver": "gpu.nvidia.com", "pool": pool, "devices": [device]})]
    found = judge_node(
        a_scene(
            inventory("n1", 1, allocator="vendor"),
            slices=slices,
            repairs=[a_repair(phase="NeedsApproval", action="reset")],
        )
    )
    assert (found.chain[1].says, commands(found)) == ("is tainted by gpu.nvidia.com", ["gpufleet approve r"])
    assert (
        judge_node(NodeSnapshot("n1", made(Node, "n1", status=READY), slices=slices)).cause
        == "gpu.nvidia.com has fenced gpu-0 of n1"
    )


def test_a_silent_node_is_not_called_well():
    crashing = a_pod("agent", AGENT_LABELS, containerStatuses=[waiting("CrashLoopBackOff")[0] | {"restartCount": 3}])
    found = judge_node(a_scene(pods=[crashing]))
    assert (found.cause, commands(found)) == (
        "gpufleet is not ready on n1",
        ["kubectl logs agent -c main --tail=50 -n team"],
    )
    assert judge_node(a_scene(pods=[])).cause == "gpufleet does not run on n1"
    assert judge_node(a_scene(inventory("n1", 0))).verdict == "NotAboutGPUs"


def test_an_operand_is_found_on_a_node_for_which_the_stacks_status_has_no_room():
    problems = [{"node": f"other-{n}", "link": "driver", "message": ""} for n in range(50)]
    stack = made(GPUStack, "nv", spec={"nvidia": {}}, status={"problems": problems})
    operands = [
        a_pod(name, {STACK: "nv", OPERAND: name}, containerStatuses=waiting(reason))
        for name, reason in (("toolkit", "PodInitializing"), ("driver", "ImagePullBackOff"))
    ]
    found = judge_node(a_scene(pods=[*a_scene().pods, *operands], stacks=[stack]))
    assert (found.verdict, found.cause) == ("Blocked", "the driver pod of stack nv is not ready on n1")


def test_a_stacks_closing_hold_leads_to_its_drain():
    ours = {"metadata": {"labels": {STACK: "nv"}}, "owner": "stack/nv", "priority": "Rollout"}
    close = a_hold(name="close", scope="Close", phase="Ready", **ours)
    found = judge_node(a_scene(holds=[close, a_hold(("Pod", "team/a", "CannotEvict"), phase="Queued", **ours)]))
    assert found.cause == "the stack's change of n1 waits for Pod team/a"
    assert not any("release" in each for each in commands(found))


def test_an_overdue_flash_is_never_offered_for_release():
    entry = {"node": "n1", "step": "Flash", "since": THEN, "overdue": True}
    update = made(GPUFirmwareUpdate, "u", spec=firmware_update()["spec"], status={"working": [entry]})
    hold = a_hold(phase="Ready", metadata={"labels": {UPDATE_LABEL: "u"}}, owner="firmware/u", priority="Rollout")
    found = judge_node(a_scene(holds=[hold], updates=[update]))
    assert (found.verdict, commands(found)) == ("Blocked", []) and "never interrupted" in found.next


def test_a_suspended_flash_job_waits_for_the_freeze_that_the_controller_saw():
    policy = made(FleetPolicy, "default", spec={"mode": "Enforce", "frozen": True})
    update, hold, job = firmware.at_step(NodeStep.START)
    update = firmware.advanced(update, firmware.view(["a"], holds={"a": hold}, jobs={"a": job}, halt=halt(policy)))
    hold.spec.node = update.status.working[0].node = "n1"
    found = judge_node(a_scene(holds=[hold], updates=[update], policy=policy))
    assert (found.cause, commands(found)) == ("the fleet is frozen, so the flash waits", ["gpufleet freeze --off"])


def test_a_failed_flash_outlives_its_update():
    failure = failure_patch("the flash failed: exit 1", "one\ntwo")
    hold = a_hold(phase="Ready", metadata=failure["metadata"], owner="firmware/u", priority="Rollout")
    found = judge_node(a_scene(holds=[hold]))
    assert (found.verdict, commands(found)) == ("Blocked", ["gpufleet release h"])
    assert found.chain[-1].evidence == ["the flash failed: exit 1", "one", "two"]


def a_claim(device):
    results = [{"request": "gpu", "driver": DRIVER, "pool": "n1", "device": device}]
    return made(DetailedClaim, "c", {"namespace": "team"}, status={"allocation": {"devices": {"results": results}}})


def test_a_pod_that_has_a_node():
    def why(pod, scene=None, **event):
        events = [made(CoreEvent, "e", type="Warning", **event)] if event else []
        return pods.follow_bound(scene or a_scene(), pod, [a_claim(device_name(pci(0)))], events)

    creating = a_pod(phase="Pending", containerStatuses=waiting("ContainerCreating"))
    refused = {"reason": "FailedPrepareDynamicResources", "message": "is still prepared for claim team/old"}
    assert why(creating).verdict == "Waiting"
    assert why(creating, **refused).cause == "its GPU still belongs to an earlier claim"
    assert why(creating, a_scene(pods=[]), **refused).cause == "gpufleet does not run on n1"
    assert why(creating, reason="FailedMount", message="no such Secret").verdict == "NotAboutGPUs"
    assert why(a_pod(phase="Pending", containerStatuses=waiting("ErrImagePull")), **refused).verdict == "NotAboutGPUs"

    hit = inventory("n1", 2)
    hit.incidents = (incident(0, "31", "restart-app"),)
    crashing = why(a_pod(containerStatuses=waiting("CrashLoopBackOff")), a_scene(hit))
    assert crashing.verdict == "Unknown" and crashing.also[0].startswith("xid 31 hit GPU 0 of n1")

    evicted = a_pod(deleting=SOON, conditions=[{"type": "DisruptionTarget", "status": "True"}])
    assert why(evicted, a_scene(holds=[a_hold(("Pod", "team/train", "Evicting"))])).cause.startswith(
        "NodeHold h of ana"
    )
    assert why(evicted).cause == "it is being deleted"


def test_the_gpus_are_cleared_of_blame_only_on_evidence():
    claiming = {"resourceClaims": [{"name": "gpu"}]}
    crashing = {"containerStatuses": waiting("CrashLoopBackOff")}
    blind = NodeSnapshot("n1", unread=frozenset({"gpunodes"}))
    for status in (READY, crashing):
        assert pods.follow_bound(blind, a_pod(spec=claiming, **status), [], []).verdict == "Unknown"
    assert pods.follow_bound(blind, a_pod(**READY), [], []).verdict == "Fine"

    by_plugin = {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
    late = a_pod(spec=by_plugin, startTime=ago(), **crashing)
    found = pods.follow_bound(a_scene(inventory("n1", 2, faulty=[1], allocator="vendor")), late, [], [])
    assert found.verdict == "Unknown" and found.also[0].startswith("GPU 1 of n1, which it may have, is faulty")


def test_a_fault_under_a_vendors_allocator_is_the_first_thing_said_of_a_running_gpu_pod():
    by_plugin = {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
    scene = a_scene(inventory("n1", 2, faulty=[1], allocator="vendor"))
    found = pods.follow_bound(scene, a_pod(spec=by_plugin, **READY), [], [])
    assert (found.verdict, found.cause) == ("Blocked", "GPU 1 of n1 is faulty (xid 79), and the pod may be using it")
    assert pods.follow_bound(scene, a_pod(**READY), [], []).verdict == "Fine"


def test_a_pooled_pod_is_explained_from_its_server():
    def why(scene, uuid=gpu_uuid("n1", 0)):  # noqa: B008
        pod = a_pod(containerStatuses=waiting("CrashLoopBackOff"))
        spec = {"claim": {"namespace": "team", "name": "c", "uid": "c"}, "node": "cpu", "zone": "a", "gpuType": "h100"}
        lease = made(GPULease, "l", spec=spec | {"gpuCount": 1})
        return servers.judge_servers(pod, [(lease, [uuid], scene)], pods.follow_bound(NodeSnapshot("cpu"), pod, [], []))

    faulty = why(a_scene(inventory("n1", 2, faulty=[0], allocator="pool")))
    assert [each.subject for each in faulty.chain] == ["pod/team/train", "gpulease/l", "gpu/n1/0"]
    assert why(a_scene(inventory("n1", 2, faulty=[1], allocator="pool"))).verdict == "NotAboutGPUs"
    hit = inventory("n1", 2, allocator="pool")
    hit.incidents = (incident(0, "31", "restart-app"),)
    doubts = (why(a_scene(hit)), why(a_scene(), "GPU-lost"), why(NodeSnapshot("n1", unread=frozenset({"gpunodes"}))))
    assert {each.verdict for each in doubts} == {"Unknown"}


NO_GPU = "0/9 nodes are available: 6 cannot allocate all claims, 3 node(s) had untolerated taint {a: b}."


def a_supply(*taints, cordoned=False):
    scene = a_scene()
    scene.node.spec.unschedulable = cordoned
    scene.node.spec.taints = (*taints, *[NodeTaint("node.kubernetes.io/unschedulable", "NoSchedule")] * cordoned)
    supply = supply_of(scene, a_pod(), Demand(link("claim", ""), 1, Selection()))
    supply.free, supply.out = 2, []
    return supply


def test_one_closed_node_is_the_cause_only_if_no_other_will_take_the_pod():
    def why(*others, said=NO_GPU, complete=True):
        best = a_supply(cordoned=True)
        found = weigh_other_nodes(
            follow_outage(best.snapshot, best), a_pod(), best, [best, *others], said, complete=complete
        )
        return found.verdict, commands(found)

    busy, look = a_supply(), ["gpufleet why node/n1"]
    busy.free, busy.in_use = 0, 2
    assert why() == ("Blocked", ["kubectl uncordon n1"])
    assert why(complete=False) == ("Unknown", look)
    assert why(busy) == ("Waiting", look)
    assert why(busy, said="0/9 nodes are available: 8 Insufficient cpu.") == ("NotAboutGPUs", look)


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        (NO_GPU, "Waiting"),
        ("0/9 nodes are available: 6 cannot allocate all claims, 3 Insufficient cpu.", "NotAboutGPUs"),
        ('running "DynamicResources" filter plugin: CEL runtime error: no such key: memroy', "Unknown"),
        ("no nodes with enough resources were found: 3 node(s) didn't have enough resources: GPUs.", "Unknown"),
    ],
)
def test_the_schedulers_word_on_a_pod_for_which_gpus_are_free(said, verdict):
    best = a_supply()
    assert judge_supply(a_pod(), best.demand, best, said, complete=True).verdict == verdict


def test_a_toleration_is_narrow_and_not_offered_for_a_sick_node_or_from_a_sample():
    def why(key, complete=True):
        best = a_supply(NodeTaint(key, "NoSchedule", "a"))
        found = judge_supply(a_pod(), best.demand, best, NO_GPU, complete=complete)
        return found.verdict, commands(found)[0]

    assert '{"key":"team","value":"a","effect":"NoSchedule"}' in why("team")[1]
    assert why("team", complete=False) == ("Unknown", "gpufleet status")
    for key in ("node.kubernetes.io/disk-pressure", "ToBeDeletedByClusterAutoscaler"):
        assert why(key) == ("NotAboutGPUs", "kubectl describe node n1")


def test_a_later_hold_of_the_same_name_is_not_blamed_for_an_eviction():
    event = made(CoreEvent, "e", {"annotations": {"gpufleet.dev/hold": "h"}}, eventTime=ago(minutes=50))
    assert pods.follow_eviction(a_scene(holds=[a_hold()]), "team/a", event).chain[-1].says == "has since been released"


def test_partitions_count_one_by_one_and_init_containers_do_not_add_up():
    status = inventory("n1", 1)
    status.gpus[0].partitions = msgspec.convert(
        [{"uuid": n, "profile": "1g", "device": n} for n in "ab"], tuple[Partition, ...]
    )
    user = a_pod(spec={"resourceClaims": [{"resourceClaimName": "c"}]})
    scene = a_scene(status, pods=[user], claims=[a_claim("a")])
    supply = supply_of(scene, a_pod(), Demand(link("x", ""), 1, Selection((f"device.driver == '{DRIVER}'",))))
    assert (supply.total, supply.users) == (2, ["team/train"])
    two = {"resources": {"limits": {"x/gpu": "2"}}}
    assert a_pod(spec={"initContainers": [two, two], "containers": [two]}).limit("x/gpu") == 2
    assert a_pod(spec={"initContainers": [two | {"restartPolicy": "Always"}], "containers": [two]}).limit("x/gpu") == 4


@pytest.mark.parametrize(
    ("job", "reason", "verdict", "offered"),
    [
        ("7", "Priority", "Waiting", ["scontrol show job 7"]),
        ("7", "QOSMaxGRESPerUser", "Waiting", ["scontrol show job 7"]),
        ("7", "QOSMaxGRESPerJob", "Blocked", ["scontrol show job 7"]),
        ("7", "JobHeldUser", "Blocked", ["scontrol release 7", "scontrol show job 7"]),
        ("--all", "SomethingNew", "Waiting", []),
    ],
)
def test_slurms_reasons(job, reason, verdict, offered):
    annotations = {"JobID": job, "gpufleet.dev/slurm-reason": reason}
    message = "Slurm job 7 is PENDING: SomethingNew"
    pod = a_pod(annotations=annotations, phase="Pending", reason="SlurmPending", message=message)
    found = slurm.follow_offloaded(a_scene(), pod)
    assert (found.verdict, commands(found)) == (verdict, offered) and reason in found.cause


def test_a_site_that_is_away_and_a_job_that_slurm_ended():
    assert "does not answer" in slurm.follow_offloaded(a_scene(node={}), a_pod()).cause
    found = slurm.follow_offloaded(
        a_scene(), a_pod(phase="Failed", reason="Preempted", message="job 7 ended: PREEMPTED")
    )
    assert (found.verdict, found.cause) == ("Ended", "job 7 ended: PREEMPTED")


@pytest.mark.parametrize(
    ("state", "reason", "verdict"),
    [
        ("Queued", "east refused: the agent's mode is Cordon; west has no room", "Waiting"),
        ("Queued", "no matching cluster has GPU B200", "Blocked"),
        ("Unknown", "east is silent", "Unknown"),
        ("Failed", "image-pull-issues", "Ended"),
    ],
)
def test_the_hubs_word_on_the_instance_that_is_furthest_behind(state, reason, verdict):
    instances = [
        Instance("i-1", "r", "", "Running", THEN, "", "", "east", "", "", {}, ()),
        Instance(
            "i-2", "r", "", state, THEN, reason, "", "", "", "", {}, (), "NoMatchingCluster" if "B200" in reason else ""
        ),
    ]
    found = dispatch.follow_hub(Request("r", "", "ana", "task", "busybox", 2, THEN, state, instances))
    assert (found.verdict, found.chain[-1].subject) == (verdict, "instance/i-2") and reason in found.cause
    fixes = answer_of("request/r", found, [], {"cluster": ["--context=c"], "hub": ["--hub=h"]}).fixes
    assert all(each.command.endswith(" --hub=h") for each in fixes)


def test_an_instance_that_the_agent_ended():
    ended = {"id": "0-sr-1", "state": "terminated", "since": THEN, "cause": "no-capacity", "message": "it waited 600 s"}
    batch = made(WorkloadRequest, "sr-1", spec={"type": "Task", "requestId": "r"}, status={"instances": [ended]})
    assert dispatch.follow_batch(batch, "0-sr-1").cause == "this cluster ended it: it waited 600 s"


def test_cluster_text_stays_text(capsys, monkeypatch):
    hostile = "[bold]a\x1b]0;x\x07\nb\u202e\x9b:smile:" + "c" * 10_000
    found = ends_at(Link(hostile, hostile, THEN, [hostile]), Verdict.BLOCKED, hostile, hostile)
    found = found.noting(hostile).offering(gpufleet("x\nrm", "release", "a b;$(c)'"), gpufleet("", "release", "a\x1b"))
    answer = answer_of("pod/a", found, [], {"cluster": ["--context=my own"]})
    assert [shlex.split(each.command) for each in answer.fixes] == [
        ["gpufleet", "release", "a b;$(c)'", "--context=my own"]
    ]
    print_answer(answer, THEN + timedelta(minutes=20))
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable() and len(printed) < 5000
    assert "[bold]a" in printed and ":smile:" in printed and "(20m ago)" in printed and "\n# x rm\n" in printed

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    print_answer(answer_of("pod/a", Finding(Verdict.FINE, "so", (link("a", "b"), link("c", "d"))), []), ago())
    sys.stdout.seek(0)
    assert "`-- c d" in sys.stdout.read()


def test_a_reset_that_cannot_work_is_never_advised():
    status = inventory("n1", 1, faulty=[0], cannot_reset="nvidia_drm is loaded")
    status.incidents = (incident(0, "119", "reset"),)
    by_hand = judge_node(a_scene(status))
    assert commands(by_hand) == ["gpufleet hold n1 --scope node --wait"]
    waiting = judge_node(a_scene(status, repairs=[a_repair(phase="NeedsApproval", action="reboot")]))
    assert "a reset cannot work: nvidia_drm is loaded" in waiting.chain[-1].evidence


def test_a_talos_node_needs_a_reboot_by_hand_before_another_card():
    talos = READY | {"nodeInfo": {"osImage": "Talos (v1.13.0)"}}
    repair = a_repair(phase="NeedsReplacement", faults=[{"title": "xid 79", "need": "reboot"}])
    found = judge_node(a_scene(inventory("n1", 1, faulty=[0]), talos, repairs=[repair]))
    assert found.cause.endswith("needs a reboot by hand")
