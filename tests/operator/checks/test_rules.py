"""Which runs start, how one goes through its steps, and which are kept."""

import dataclasses
from datetime import timedelta

import msgspec
import pytest
from msgspec.structs import replace

from gpufleet.api.checks import RUN_LABEL
from gpufleet.api.fleetpolicy import Halt, HaltReason
from gpufleet.api.gpunode import UNTESTED, WITHDRAWN, CheckRequest, CheckState, Incident, Trigger
from gpufleet.api.health import Action, Health
from gpufleet.api.names import DRIVER, device_name
from gpufleet.api.nodehold import Blocker, HoldPhase, NodeHold, NodeHoldStatus
from gpufleet.fleet.serving import never_evicts
from gpufleet.fleet.users import Occupants
from gpufleet.kube.types.core import NodeStatus
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.checks import objects, rules
from gpufleet.operator.checks.execution import Parts, advance, clean_up
from tests.operator.checks.builders import HOUR, NOW, address, card, cards, check, gpu, line, run, view

DAILY = {"schedule": {"everySeconds": 86400}}
FROZEN = Halt(HaltReason.FROZEN, "the fleet is frozen")
NOBODY = Occupants((), {})


def stored(manifest, cls):
    fields = msgspec.json.decode(msgspec.json.encode(manifest))
    fields["metadata"]["creationTimestamp"] = NOW.isoformat()
    return msgspec.convert(fields, cls)


def hold_of(current, phase=HoldPhase.READY, *blockers):
    hold = stored(objects.hold_manifest(current, True), NodeHold)
    return replace(hold, status=NodeHoldStatus(phase=phase, blockers=blockers))


def running(current, **pod_status):
    job = stored(objects.job_manifest(current, check().spec, "system", True), Job)
    pod = stored({"metadata": {"name": "test"}, "status": pod_status or {"phase": "Running"}}, Pod)
    return Parts(hold_of(current), None, job, [pod])


def exited(current, code, **end):
    state = {"terminated": {"exitCode": code, "finishedAt": NOW.isoformat()} | end}
    return running(
        current, phase="Failed" if code else "Succeeded", containerStatuses=[{"name": "action", "state": state}]
    )


def step(current, parts, output=None, **seen):
    status, changes = advance(current, view(**{"runs": [current]} | seen), parts, "system", output, ())
    return replace(current, status=status), changes


def waiting_pod(**spec):
    unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    spec = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]} | spec
    metadata = {"namespace": "team", "name": "train"}
    return stored({"metadata": metadata, "spec": spec, "status": {"conditions": [unschedulable]}}, Pod)


def incident(source, code, index=0):
    return Incident(address(index), source, code, Action.INSPECT, 1, NOW, NOW, "")


def test_a_request_is_answered_once_and_only_when_its_gpu_can_be_tested():
    gpus = [gpu(0, reason=UNTESTED), gpu(1, reason=WITHDRAWN), gpu(2, health=Health.UNKNOWN)]
    state = {"checks": CheckState(tuple(CheckRequest(f"r{n}", address(n), Trigger.JOIN) for n in range(3)))}
    (new,) = rules.requested_runs(view(check(onJoin=True), gpus, status=state))
    assert (new.spec.devices, new.spec.requests, new.spec.trigger) == ((address(0),), ("r0",), "Join")
    assert not list(rules.requested_runs(view(check(onJoin=True), gpus, status=state, runs=[new])))
    assert not list(rules.requested_runs(view(check(afterRepair=True), gpus, status=state)))


def test_a_gpu_that_failed_a_check_can_be_tested_again_but_no_other_faulty_one():
    gpus = [gpu(index, health=Health.UNHEALTHY, reason="fenced") for index in range(2)]
    incidents = {"incidents": (incident("check", "burn"), incident("xid", "79", 1))}
    assert view(gpus=gpus, status=incidents).testable(check()) == gpus[:1]


def test_the_schedule_takes_the_idle_gpus_that_are_due():
    result = {"request": "gpu", "driver": DRIVER, "pool": "n1", "device": device_name(address(0))}
    claim = {"metadata": {"namespace": "a", "name": "c"}, "status": {"allocation": {"devices": {"results": [result]}}}}
    pod = {"metadata": {"namespace": "a", "name": "p"}, "spec": {"resourceClaims": [{"resourceClaimName": "c"}]}}
    busy = Occupants([stored(pod, Pod)], {"a/c": stored(claim, ResourceClaim)})
    gpus, tested = [gpu(index) for index in range(3)], [run("last", [card(2, tested=True)], NOW - 2 * HOUR)]
    assert rules.scheduled_run(view(gpus=gpus, runs=tested), check(**DAILY), busy).spec.devices == (address(1),)
    # These can test only a whole node.
    assert rules.scheduled_run(view(), check(preset="NCCL", **DAILY), busy) is None
    assert rules.scheduled_run(view(allocating=False), check(**DAILY), busy) is None
    assert len(rules.scheduled_run(view(allocating=False), check(**DAILY), NOBODY).spec.devices) == 2


def test_the_schedule_tries_again_an_hour_after_a_run_without_a_result():
    runs = [run("last", [card(0, tested=True), card(1)], NOW)]
    assert list(rules.due_times(view(runs=runs), check(**DAILY)).values()) == [NOW + 24 * HOUR, NOW + HOUR]


def test_the_schedule_starts_nothing_while_halted_or_while_anything_else_wants_the_node():
    assert rules.may_schedule(view(waiting_pods=[waiting_pod(nodeSelector={"pool": "other"})]))
    other = hold_of(run("other", cards(1)))
    for seen in ({"halt": FROZEN}, {"waiting_pods": [waiting_pod()]}, {"holds": [other]}, {"runs": [run()]}):
        assert not rules.may_schedule(view(**seen))
    assert rules.waits_for_gpu(waiting_pod(), ()) and not rules.waits_for_gpu(waiting_pod(containers=[]), ())


def test_only_a_scheduled_run_yields_to_a_pod():
    for trigger, phase in ((Trigger.SCHEDULE, "Cancelled"), (Trigger.JOIN, "Running")):
        current = run(gpus=cards(2), trigger=trigger)
        assert step(current, running(current), waiting_pods=[waiting_pod()])[0].status.phase == phase


def test_a_scheduled_run_gives_up_gpus_that_a_pod_took_first_and_no_run_evicts():
    current = run(gpus=cards(2), trigger=Trigger.SCHEDULE)
    hold = hold_of(current, HoldPhase.DRAINING, Blocker("Pod", "team/train", "InUse", ""))
    assert step(current, Parts(hold), holds=[hold])[0].status.message == "Pod team/train uses the GPUs"
    assert never_evicts(hold)


def test_a_run_gets_its_hold_then_its_claim_then_its_job():
    current, changes = step(run(devices=(address(1),)), Parts())
    assert changes.create[0]["spec"]["devices"] == (address(1),)
    parts = Parts(hold_of(current))
    assert step(current, parts, halt=FROZEN)[1].create == []
    (claim,) = step(current, parts)[1].create
    parts.claim = stored(claim, ResourceClaim)
    assert step(current, parts)[1].create == []
    parts.claim = stored(objects.allocation(current, parts.claim), ResourceClaim)
    (job,) = step(current, parts)[1].create
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert [device.device for device in parts.claim.devices] == [device_name(address(1))]
    assert container["resources"]["claims"] and "securityContext" not in container


def test_under_another_allocator_the_hold_and_the_test_take_all_gpus():
    current, changes = step(run(devices=(address(1),)), Parts(), allocating=False)
    hold = replace(stored(changes.create[0], NodeHold), status=NodeHoldStatus(phase=HoldPhase.READY))
    (job,) = step(current, Parts(hold), definition=check(runtimeClassName="nvidia"), allocating=False)[1].create
    pod = job["spec"]["template"]["spec"]
    assert (hold.spec.scope, len(current.status.gpus), pod["runtimeClassName"]) == ("GPUs", 2, "nvidia")


def test_a_test_that_could_not_run_fails_no_gpu_and_keeps_its_last_lines():
    current = run(gpus=cards(2))
    output = "".join(f"line {number}\n" for number in range(50)).encode()
    crashed, _ = step(current, exited(current, 1), output)
    assert crashed.status.log.splitlines() == [f"line {number}" for number in range(40, 50)]

    unread, _ = step(current, exited(current, 10))
    assert not unread.finished
    unread, _ = step(unread, exited(current, 10), now=NOW + HOUR)
    no_program, _ = step(current, exited(current, 128, reason="StartError", message="no such file"))
    timed_out, _ = step(current, running(current, phase="Pending"), now=NOW + HOUR)
    queued = Parts(hold_of(current, HoldPhase.QUEUED, Blocker("Pod", "team/train", "InUse", "")))
    busy, _ = step(step(current, queued)[0], queued, now=NOW + HOUR)
    for ended in (crashed, unread, no_program, timed_out, busy):
        assert (ended.status.phase, list(ended.status.gpus)) == ("CouldNotRun", cards(2))


def test_the_hold_goes_only_after_the_pod_and_after_the_node_has_fenced_what_failed():
    current = run(gpus=cards(2))
    output = (line(0, figures={"speed": 1}) + line(1, figures={"speed": 9})).encode()
    failed, _ = step(current, exited(current, 0), output, definition=check(limits=[{"figure": "speed", "min": 5}]))
    assert (failed.status.phase, failed.status.message) == ("Failed", f"{address(0)}: speed is 1, below the limit of 5")
    parts, fenced = running(current), view(status={"incidents": (incident("check", "burn"),)})
    assert clean_up(failed, fenced, parts)[0].cancel == [parts.job]
    assert clean_up(failed, fenced, Parts(parts.hold, pods=parts.pods))[0].release == []
    assert clean_up(failed, view(), Parts(parts.hold))[0].release == []
    assert clean_up(failed, fenced, Parts(parts.hold))[0].release == [parts.hold]
    assert parts.hold.metadata.labels == {RUN_LABEL: current.metadata.uid}


def test_a_test_on_a_node_that_has_hung_gives_way_to_the_nodes_repair():
    current = run(gpus=cards(2))
    parts, repair = running(current), hold_of(run("other"), HoldPhase.DRAINING)
    repair = replace(repair, spec=replace(repair.spec, node_down=True))
    answering = view(runs=[current], holds=[parts.hold, repair])
    silent = replace(answering.node, status=NodeStatus())
    dead = dataclasses.replace(answering, node=silent)
    status, _ = advance(current, dead, parts, "system", None, ())
    assert status.phase == "Cancelled"
    cancelled, stuck = replace(current, status=status), Parts(parts.hold, pods=parts.pods)
    assert clean_up(cancelled, dead, parts)[0].cancel == [parts.job]
    assert clean_up(cancelled, dead, stuck)[0].release == [parts.hold]

    queued = replace(repair, status=NodeHoldStatus(phase=HoldPhase.QUEUED))
    for other in (answering, dataclasses.replace(dead, holds=[parts.hold, queued])):
        assert clean_up(cancelled, other, stuck)[0].release == []


@pytest.mark.parametrize("faulty", [(0,), (0, 1)])
def test_a_gpu_that_gets_a_fault_before_its_run_starts_keeps_waiting_for_its_check(faulty):
    current = run(devices=(address(0), address(1)), trigger=Trigger.REPAIR, requests=("r0", "r1"))
    after, changes = step(current, Parts(), status={"incidents": tuple(incident("nic", "down", at) for at in faulty)})
    assert (after.finished, changes.release, changes.create) == (False, [current], [])
    assert step(current, Parts())[1].release == []


def test_releasing_the_hold_or_dismissing_the_run_stops_the_test():
    current = run(gpus=cards(2))
    assert step(current, Parts(job=running(current).job))[0].status.phase == "Cancelled"
    assert step(run(gpus=cards(2), dismissed=True), running(current))[0].status.phase == "Cancelled"


def test_a_node_runs_one_test_at_a_time():
    first, second = run("z", cards(2)), run("a")
    waiting, changes = step(second, Parts(), runs=[first, second])
    assert (waiting.status.message, changes.create) == ("GPUCheckRun z goes first", [])


@pytest.mark.parametrize(("days", "deleted"), [(1, ["r0", "r1"]), (100, ["r0", "r1", "r2", "r3", "r4", "removed"])])
def test_three_runs_and_each_cards_latest_result_are_kept(days, deleted):
    then = NOW - timedelta(days=days)
    runs = [
        run("present", [card(0, tested=True)], then - HOUR),
        run("removed", [card(7, tested=True)], then - HOUR),
        *(run(f"r{number}", [card(0)], then + number * HOUR) for number in range(5)),
        run("unfinished"),
    ]
    assert sorted(old.name for old in rules.outdated_runs(view(runs=runs))) == deleted
