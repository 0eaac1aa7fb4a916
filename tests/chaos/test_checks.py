"""Each check passes a sound run, and names the violation that is planted in it."""

import subprocess
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
import pytest

from gpufleet.api.names import HELD_TAINT, device_name
from gpufleet_lab.hardware.state import State
from tests.chaos import checks, leftovers, long_checks, pods
from tests.chaos.evidence import AFTER_REPAIR, DESTROYED, WHOLE, Beat, Change, Evidence, Fence, Remains, SlurmJob
from tests.chaos.schedule import MENU, schedule

FIRST, SECOND = "0000:18:00.0", "0000:1b:00.0"
EVICTED = [{"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}]


def item(kind, name, spec=None, status=None, **metadata):
    metadata = {"name": name, "uid": name, "namespace": "default", **metadata}
    return {"kind": kind, "metadata": metadata, "spec": spec or {}, "status": status or {}}


def node(name, *taints, **metadata):
    return item("Node", name, {"taints": [{"key": each} for each in taints]}, **metadata)


def hold(name, node, *devices, scope="GPUs", owner="a person", phase="Draining", charged=False):
    spec = {"node": node, "owner": owner, "scope": "Devices" if devices else scope, "devices": devices}
    return item("NodeHold", name, spec, {"phase": phase, "charged": charged})


def pod(name, container="c1", restarts=0, metadata=None, state="running", **status):
    statuses = [{"containerID": container, "restartCount": restarts, "state": {state: {"startedAt": "then"}}}]
    return item("Pod", name, {}, {"phase": "Running", "containerStatuses": statuses, **status}, **metadata or {})


def claim(user, node, pci):
    results = [{"pool": node, "device": device_name(pci)}]
    status = {"reservedFor": [{"uid": user}], "allocation": {"devices": {"results": results}}}
    return item("ResourceClaim", f"{user}-gpu", {}, status)


def job_pod(name, job):
    return item("Pod", name, namespace="gpufleet-system", labels={"batch.kubernetes.io/job-name": job})


def happen(evidence, *objects, deleted=False):
    for each in objects:
        evidence.changes.append(Change(len(evidence.changes) + 1, each["kind"], each, deleted))


@pytest.fixture
def run():
    """Pod a is evicted for a reset, b follows it on that GPU, and both nodes are upgraded. Pods c and d run on."""
    actions = {"n1": ["load 1", f"reset {FIRST}", "load 2"], "n2": ["load 1", "load 2"]}
    evidence = Evidence(actions=actions, slurm_jobs={1: SlurmJob("x", "COMPLETED"), 2: SlurmJob("y", "CANCELLED")})
    evidence.called_for |= {name: Counter(each) for name, each in actions.items()}
    neighbour = [Beat("e", "e1", SECOND, 1), Beat("e", "e1", SECOND, 2)]
    evidence.beats = {"n1": [*[Beat("a", "a1", FIRST, 1)] * 2, *neighbour, Beat("b", "b1", FIRST, 2)]}
    evidence.beats["n2"] = [Beat("f", "f1", FIRST, 1), Beat("g", "g1", FIRST, 2)]
    repair = hold("repair", "n1", FIRST, owner="repair", charged=True)
    happen(evidence, claim("a", "n1", FIRST), pod("a"), repair, pod("a", conditions=EVICTED), job_pod("p1", "reset"))
    happen(evidence, pod("a", conditions=EVICTED, phase="Failed"), repair, deleted=True)
    for name in actions:
        drain = hold(f"{name}-drain", name, owner="stack/nvidia", charged=True)
        happen(evidence, drain, node(name, HELD_TAINT))
        happen(evidence, drain, deleted=True)
        happen(evidence, node(name))
    evidence.deleted_pods.add("b")
    happen(evidence, pod("b"), pod("b", phase="Failed", metadata={"deletionTimestamp": "now"}))
    happen(evidence, claim("c", "n1", FIRST), pod("c"), claim("d", "n2", FIRST), pod("d"))
    return evidence


def test_a_sound_run_passes(run):
    assert (checks.violations(run), checks.lack_of_progress(run), list(checks.gaps(run))) == ([], [], [])


def test_a_run_in_which_nothing_happens_does_not():
    idle = Evidence(actions={"n1": ["load 1"]}, slurm_jobs={2: SlurmJob("x", "PENDING")})
    idle.called_for["n1"] = Counter(["load 1", "load 2"])
    assert (checks.violations(idle), len(checks.lack_of_progress(idle))) == ([], 6)
    assert list(checks.gaps(idle)) == ["n1 never did `load 2`", "Slurm job 1 was never seen"]


@pytest.mark.parametrize(
    ("beat", "violation"),
    [
        (Beat("a", "a1", FIRST, 1), f"GPU {FIRST} of n1 had two owners: a and b"),
        (Beat("b", "b1", FIRST, 3), f"n1 did `load 2` while b had GPU {FIRST}"),
        (Beat("b", "b2", FIRST, 2), "pod b lost its GPU while it ran"),
    ],
)
def test_a_beat_that_should_not_be(run, beat, violation):
    run.beats["n1"].append(beat)
    assert checks.violations(run) == [violation]


def test_a_pooled_pod_may_connect_again_only_after_its_gate_was_killed(run):
    run.starts_of_killed_gates.add("g1")
    run.beats["n2"].append(Beat("g", "g2", FIRST, 2))
    assert checks.violations(run) == []
    run.beats["n2"].append(Beat("g", "g3", FIRST, 2))
    assert checks.violations(run) == ["pod g lost its GPU while it ran"]


def test_a_pooled_pod_that_is_cut_off_and_never_let_in_again(run):
    run.cuts.add("g1")
    assert checks.violations(run) == ["pod g lost its GPU while it ran"]
    assert checks.violations(replace(run, starts_of_killed_gates={"g1"})) == []
    assert checks.violations(replace(run, forced_pods={"g"})) == []


def test_a_killed_kubelet_may_make_a_container_again_only_if_it_was_not_yet_running(run):
    happen(run, pod("g", state="terminated"), pod("g", container="c2", restarts=1))
    run.beats["n2"].append(Beat("g", "g2", FIRST, 2))
    violations = ["the container of pod g was restarted", "pod g lost its GPU while it ran"]
    assert checks.violations(run) == violations
    run.caught_starting.add("g")
    assert checks.violations(run) == []
    happen(run, pod("g", container="c3", restarts=2))
    run.beats["n2"].append(Beat("g", "g3", FIRST, 2))
    assert checks.violations(run) == violations


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_a_local_pod_counts_the_hardwares_actions(count):
    state = msgspec.json.encode(State([], actions=[f"reset {FIRST}"] * count))
    script = f'{pods.COUNT_ACTIONS}count_actions; echo "$actions"'
    assert int(subprocess.run(["sh", "-c", script], input=state, capture_output=True).stdout) == count


def test_a_pod_that_miscounts_them_is_noticed(run):
    run.beats["n2"].append(Beat("h", "h1", FIRST, 3))
    assert list(checks.gaps(run)) == ["a pod on n2 counted actions that the hardware has no record of"]


@pytest.mark.parametrize(("held", "violations"), [(SECOND, 0), (FIRST, 1)])
def test_a_pooled_pod_is_evicted_only_for_the_gpu_that_it_has_leased(run, held, violations):
    run.addresses["GPU-2"] = SECOND
    lease = item("GPULease", "l", {"consumers": [{"uid": "p"}], "servers": [{"node": "n2", "gpus": ["GPU-2"]}]})
    happen(run, lease, hold("h", "n2", held), pod("p", conditions=EVICTED))
    assert len(checks.violations(run)) == violations


def test_a_hold_that_starts_outside_its_window(run):
    run.window_seconds = 45
    for name, second in (("early", 10), ("late", 50)):
        started = hold(name, "n1", FIRST)
        started["status"]["admittedAt"] = f"2026-01-01T00:00:{second}Z"
        happen(run, started)
    assert checks.violations(run) == ["hold late started outside its window, at 2026-01-01T00:00:50Z"]


def test_a_reset_under_a_running_pod(run):
    run.beats["n1"].insert(2, Beat("a", "a1", FIRST, 2))
    assert checks.violations(run) == [f"n1 did `reset {FIRST}` while a had GPU {FIRST}"]


@pytest.mark.parametrize(
    ("objects", "violation"),
    [
        ([node("n1", HELD_TAINT), node("n2", HELD_TAINT)], "n1, n2 were out of service"),
        ([node("n1", HELD_TAINT), hold("h", "n2", FIRST, charged=True)], "n1, n2 were out of service"),
        ([node("n1", HELD_TAINT), hold("free", "n2", FIRST), pod("d", conditions=EVICTED)], "n1, n2 were out of"),
        ([job_pod("p2", "reset")], "Job reset had 2 pods"),
        ([hold("again", "n1", FIRST, owner="repair")], "repair drained n1 2 times"),
        ([hold("again", "n2", owner="stack/nvidia")], "stack drained n2 2 times"),
        ([pod("c", container="c2")], "the container of pod c was restarted"),
        ([pod("c", restarts=1)], "the container of pod c was restarted"),
        ([pod("c", phase="Failed", reason="JobLost")], "pod c failed: JobLost"),
        ([pod("c", metadata={"deletionTimestamp": "now"})], "pod c was deleted, and not by its user"),
        ([pod("c", conditions=EVICTED)], "pod c was evicted with no hold"),
        ([hold("h", "n2"), pod("c", conditions=EVICTED)], "pod c was evicted with no hold"),
        ([hold("h", "n1", SECOND), pod("c", conditions=EVICTED)], "pod c was evicted with no hold"),
        ([hold("h", "n1", phase="Queued"), pod("c", conditions=EVICTED)], "pod c was evicted with no hold"),
        ([hold("h", "n1", scope="Close"), pod("c", conditions=EVICTED)], "pod c was evicted with no hold"),
    ],
)
def test_a_change_that_should_not_be(run, objects, violation):
    happen(run, *objects)
    [found] = checks.violations(run)
    assert found.startswith(violation)


@pytest.mark.parametrize("action", [f"reset {FIRST}", f"reset {SECOND}", "load 2"])
def test_an_action_that_nothing_called_for(run, action):
    run.actions["n1"].append(action)
    assert checks.violations(run) == [f"n1 did `{action}` 1 more often than was called for"]


@pytest.mark.parametrize(("untested", "violations"), [([SECOND], 0), ([], 1)])
def test_only_a_node_without_a_working_gpu_is_closed_for_free(run, untested, violations):
    gpus = [{"pci": FIRST, "health": "Unhealthy"}, {"pci": SECOND, "health": "Healthy"}]
    happen(run, item("GPUNode", "n1", status={"gpus": gpus, "checks": {"requests": [{"pci": it} for it in untested]}}))
    happen(run, *(hold("h", "n1", scope="Close", phase=phase) for phase in ("Queued", "Ready")))
    happen(run, node("n1", HELD_TAINT), hold("other", "n2", FIRST, charged=True))
    assert len(checks.violations(run)) == violations


def test_claims_may_change_the_mig_mode_and_instances_of_an_unused_gpu(run):
    run.actions["n1"] += [f"mig-mode 1 {FIRST}", f"create-gpu-instance {FIRST}", f"destroy-compute-instance {FIRST}"]
    assert checks.violations(run) == []


def test_a_reboot_loads_the_driver_once_and_is_not_repeated(run):
    run.called_for["n2"]["reboot"] = 1
    run.actions["n2"].append("load 2")
    happen(run, item("Node", "n2", status={"nodeInfo": {"bootID": "second"}}))
    assert checks.violations(run) == []
    run.actions["n2"].append("load 2")
    assert checks.violations(run) == ["n2 did `load 2` 2 more often than was called for"]
    run.actions["n2"].pop()
    happen(run, item("Node", "n2", status={"nodeInfo": {"bootID": "third"}}))
    assert checks.violations(run) == ["n2 did `reboot` 1 more often than was called for"]


@pytest.mark.parametrize(
    ("job", "violation"),
    [
        (SlurmJob("x", "PENDING"), "pod x had the Slurm jobs [1, 3]"),
        (SlurmJob("z", "RUNNING", restarts=1), "Slurm job 3 was started again"),
    ],
)
def test_a_job_that_runs_twice(run, job, violation):
    run.slurm_jobs[3] = job
    assert checks.violations(run) == [violation]


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def use(evidence, name, began, ended, part=WHOLE, actions=0, pci=FIRST, created=None):
    """A pod on n1 has a GPU between these times."""
    beats = [Beat(name, name, pci, actions, time, part) for time in (began, ended)]
    evidence.beats["n1"] = sorted([*evidence.beats["n1"], *beats], key=lambda beat: beat.time)
    happen(evidence, pod(name, metadata={"creationTimestamp": timestamp(created or began - 1)}))


def check_run(name, began, ended, check=AFTER_REPAIR, requests=("r",), **result):
    gpu = {"pci": FIRST, "tested": True, "figures": {"began": began, "ended": ended}, **result}
    spec = {"node": "n1", "check": check, "requests": requests}
    return item("GPUCheckRun", name, spec, {"finishedAt": timestamp(ended), "gpus": [gpu]})


@pytest.fixture
def long_run():
    """One GPU is shared in both ways, is reset, fails and passes its check, is fenced, and is reset again."""
    evidence = Evidence(gpu_mebibytes=80, actions={"n1": [f"reset {FIRST}"] * 2}, beats={"n1": []})
    evidence.called_for["n1"] = Counter(evidence.actions["n1"])
    evidence.checked_nodes.add("n1")
    use(evidence, "a", 10, 20, "50M")
    use(evidence, "b", 12, 14, "30M")
    use(evidence, "c", 16, 22, "30M")
    use(evidence, "d", 30, 40, "MIG-1")
    use(evidence, "e", 32, 42, "MIG-2")
    use(evidence, "f", 50, 60)
    happen(evidence, check_run("failed", 70, 72, failures=["slow"]), check_run("passed", 80, 82))
    use(evidence, "g", 90, 105, actions=1)
    evidence.fences.append(Fence("n1", FIRST, 100, 120))
    use(evidence, "h", 125, 130, actions=1, created=110)
    evidence.power_orders["n1"], evidence.hangs["n1"] = ["ForceOff", "ForceOff", "On"], [0]
    return evidence


def test_a_sound_long_run_passes_and_has_every_kind_of_work(long_run):
    assert checks.violations(long_run) == []
    assert list(long_checks.tally(long_run).values()) == [2, 1, 1, 1, 1, 1, 1]
    assert set(long_checks.tally(Evidence()).values()) == {0}


@pytest.mark.parametrize(
    ("times", "fields", "violation"),
    [
        ((17, 18), {"part": "1M"}, f"GPU {FIRST} of n1 had 81 MiB promised to a and c and x"),
        ((52, 54), {"part": "1M"}, f"GPU {FIRST} of n1 had two owners: f and x"),
        ((21, 25), {}, f"GPU {FIRST} of n1 had two owners: c and x"),
        ((41, 45), {}, f"GPU {FIRST} of n1 had two owners: e and x"),
        ((34, 36), {"part": "MIG-2"}, f"GPU {FIRST} of n1 had one MIG device given twice among d and e and x"),
        ((41, 45), {"part": "1M"}, f"GPU {FIRST} of n1 had both MIG devices and memory shares for e and x"),
        ((44, 46), {"part": DESTROYED}, "the MIG device of pod x was destroyed"),
        ((75, 76), {"actions": 1}, f"x got GPU {FIRST} of n1, which had failed failed"),
        ((110, 115), {"actions": 1}, f"x got GPU {FIRST} of n1, which was fenced for its NIC"),
        ((140, 150), {"actions": 2}, f"x got GPU {FIRST} of n1, which had passed no check since `reset {FIRST}`"),
    ],
)
def test_a_pod_that_should_not_have_had_its_gpu(long_run, times, fields, violation):
    use(long_run, "x", *times, **fields)
    assert checks.violations(long_run) == [violation]


def test_a_fence_stops_neither_a_pod_that_was_on_its_way_nor_one_on_another_gpu(long_run):
    use(long_run, "x", 110, 115, actions=1, created=99)
    use(long_run, "y", 110, 115, actions=1, pci=SECOND)
    assert checks.violations(long_run) == []


def test_a_reset_under_a_sharer(long_run):
    long_run.beats["n1"] = [Beat("x", "x", FIRST, count, part="1M") for count in (0, 1)]
    assert checks.violations(long_run) == [f"n1 did `reset {FIRST}` while x had GPU {FIRST}"]


@pytest.mark.parametrize("times", [(55, 57), (59, 62), (45, 65)])
def test_a_check_on_a_gpu_that_a_pod_has(long_run, times):
    happen(long_run, check_run("early", *times, check="by-hand"))
    assert checks.violations(long_run) == [f"early tested GPU {FIRST} of n1 while f had it"]


@pytest.mark.parametrize(
    ("ended", "violations"),
    [
        (check_run("passed-again", 133, 135), 0),
        (check_run("could-not-run", 133, 135, tested=False), 0),
        (check_run("could-not-run-before", 121, 123, tested=False), 1),
        (check_run("not-waited-for", 133, 135, tested=False, requests=()), 1),
        (check_run("another-check", 133, 135, check="by-hand"), 1),
        (check_run("another-gpu", 133, 135, pci=SECOND), 1),
        (check_run("too-late", 153, 155), 1),
    ],
)
def test_which_run_lets_a_gpu_return_after_its_reset(long_run, ended, violations):
    use(long_run, "x", 140, 150, actions=2)
    happen(long_run, ended)
    assert len(checks.violations(long_run)) == violations


@pytest.mark.parametrize(
    ("orders", "hangs", "violation"),
    [
        (["ForceOff"], [], "the BMC of n1 was sent ForceOff for 0 hangs"),
        (["ForceOff", "On", "ForceOff"], [0], "the BMC of n1 was sent ForceOff, On, ForceOff for 1 hangs"),
        (["ForceRestart"], [0], "the BMC of n1 was sent ForceRestart for 1 hangs"),
        (["ForceOff", "On"], [1], "n1 was switched off while the budget was full"),
        (["ForceOff", "On"] * 2, [0, 3], "n1 was switched off while the budget was full"),
    ],
)
def test_a_power_cycle_that_should_not_be(long_run, orders, hangs, violation):
    long_run.power_orders["n1"], long_run.hangs["n1"] = orders, hangs
    assert checks.violations(long_run) == [violation]


TAINTED_SLICE = item("ResourceSlice", "s", {"devices": [{"taints": [{"key": "gpufleet.dev/unhealthy"}]}]})
EMPTY_SLICE = item("ResourceSlice", "empty", {"devices": None})
HELD_JOB = item("Job", "j", status={"succeeded": 1}, finalizers=["gpufleet.dev/record-result"])
OUTSIDE_THE_API = [
    (Remains(files=["run/cdi/a.json"]), "file run/cdi/a.json"),
    (Remains(slurm_jobs={7: SlurmJob("x", "RUNNING")}), "Slurm job 7, RUNNING"),
    (Remains(tokens=["t"]), "token t"),
    (Remains(on_gpus=["MPS daemon for GPU-1"]), "MPS daemon for GPU-1"),
]


@pytest.mark.parametrize(
    ("remains", "leftover"),
    [
        (Remains([hold("h", "n1")]), "NodeHold h"),
        (Remains([claim("a", "n1", FIRST)]), "ResourceClaim a-gpu"),
        (Remains([pod("a")]), "Pod a"),
        (Remains([item("GPULease", "l")]), "GPULease l"),
        (Remains([node("n1", HELD_TAINT, "theirs")]), f"taint {HELD_TAINT} on Node n1"),
        (Remains([EMPTY_SLICE, TAINTED_SLICE]), "taint gpufleet.dev/unhealthy on ResourceSlice s"),
        (Remains([node("n1", labels={"a": "paused-by-gpufleet"})]), "label a=paused-by-gpufleet on Node n1"),
        (Remains([item("Job", "j")]), "Job j, unfinished"),
        (Remains([HELD_JOB]), "finalizer gpufleet.dev/record-result on Job j"),
        (Remains([item("GPURepair", "r")]), "GPURepair r, unfinished"),
        (Remains([item("GPUCheckRun", "r")]), "GPUCheckRun r, unfinished"),
        *OUTSIDE_THE_API,
    ],
)
def test_a_leftover_of_work(remains, leftover):
    assert list(leftovers.left_by_work(remains)) == [leftover]


@pytest.mark.parametrize(
    ("remains", "leftover"),
    [
        (Remains([node("n1", HELD_TAINT, "theirs")]), f"taint {HELD_TAINT} on Node n1"),
        (Remains([node("n1", labels={"nvidia.com/gpu.present": "true"})]), "label nvidia.com/gpu.present=true on"),
        (Remains([node("n1", annotations={"stack.gpufleet.dev/a": ""})]), "annotation stack.gpufleet.dev/a on"),
        (Remains([HELD_JOB]), "finalizer gpufleet.dev/record-result on Job j"),
        (Remains([item("ClusterRole", "r", labels={"stack.gpufleet.dev/name": "nvidia"})]), "ClusterRole r"),
        *OUTSIDE_THE_API,
    ],
)
def test_a_leftover_of_the_uninstall(remains, leftover):
    [found] = leftovers.left_by_uninstall(remains)
    assert found.startswith(leftover)


@pytest.mark.parametrize("seconds", [1, 45, 3600])
def test_a_schedule_follows_from_its_seed_and_has_all_disturbances(seconds):
    rounds, menu = schedule(7, seconds), [(verb, each) for verb, (targets, _) in MENU.items() for each in targets]
    assert rounds == schedule(7, seconds) != schedule(8, seconds)
    assert [sorted(step[1:3] for step in steps) for steps in rounds] == [sorted(menu)] * max(1, seconds // 45)
    assert max(steps[-1].at for steps in rounds) <= min(seconds, 45)
