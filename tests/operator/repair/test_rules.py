from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest

from gpufleet.api.errors import InputError
from gpufleet.api.fleetpolicy import Halt
from gpufleet.api.gpunode import CheckResult, HoldReport
from gpufleet.api.meta import Condition, condition
from gpufleet.api.nodehold import Check, NodeHold
from gpufleet.api.recoveryplan import Need, Remedy
from gpufleet.api.repair import Fault, RepairApproval, RepairPhase, Step
from gpufleet.kube.types.pod import Pod, PodStatus
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.engine import Changes
from gpufleet.operator.actions.jobs import EXPECTED_ANNOTATION, RECORD_FINALIZER, resume_patch
from gpufleet.operator.repair import rules
from gpufleet.operator.repair.attempt import RepairAttempt, hold_changes
from gpufleet.operator.repair.controller import QuickSteps
from gpufleet.operator.repair.ladder import plan_status
from gpufleet.operator.repair.rules import openings
from gpufleet.operator.repair.view import LABELS, Case
from gpufleet.vendors.common.repair_actions import DECLINED
from tests.operator.repair.builders import (
    EVERYTHING,
    INTEL_TOOLS,
    NOW,
    OTHER_PCI,
    PCI,
    RESETS,
    attempt,
    gpu,
    incident,
    plan,
    repair,
    vendor_slice,
    view,
)

LOST = incident("xid 79", "reboot")


def at_work(action="reset", **status):
    fields = {"phase": RepairPhase.REPAIRING, "action": Remedy(action), "boot_id": "boot-1"}
    return repair(attempts=(attempt(action, None),), **fields | status)


def hold(scope="Devices", checking=False):
    owner = msgspec.to_builtins(repair().as_owner())
    spec = {"node": "n1", "owner": "repair", "scope": scope} | ({"check": {"id": "attempt-1"}} if checking else {})
    metadata = {"name": "attempt-1", "uid": "hold", "ownerReferences": [owner]}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": "Ready"}}, NodeHold)


def ran(code=0):
    metadata = {"name": "attempt-1", "uid": "job", "creationTimestamp": NOW}
    job = msgspec.convert({"metadata": metadata, "spec": {"activeDeadlineSeconds": 300}}, Job)
    ended = {"name": "action", "state": {"terminated": {"exitCode": code, "message": "the log"}}}
    status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
    pod = {"metadata": {"ownerReferences": [msgspec.to_builtins(job.as_owner())]}, "status": status}
    return {"jobs": [job], "pods": [msgspec.convert(pod, Pod)]}


def answered(passed, scope="Devices"):
    report = HoldReport("hold", "attempt-1", check=CheckResult("attempt-1", passed, "the evidence"))
    return ran() | {"holds": [hold(scope, checking=True)], "reports": [report]}


def decide(case):
    """Returns the next status, and the Job and the check that are asked for."""
    status, wait, _ = rules.decide(case)
    changes = wait.changes if wait else Changes()
    check = next((msgspec.convert(patch["spec"]["check"], Check) for _, patch in changes.patch), None)
    return SimpleNamespace(status=status, job=next(iter(changes.create), None), check=check)


def hold_manifest(case, attempt):
    return RepairAttempt(case, attempt).wanted_hold().manifest()


def status_of(subject, seen):
    return decide(Case(subject, seen)).status


@pytest.mark.parametrize(
    ("vendor", "fault", "expected"),
    [
        ("nvidia", incident(), ["reset", "reset", "reboot"]),
        ("nvidia", LOST, ["reboot"]),
        ("nvidia", incident("nvml row-remap-failed", "replace"), []),
        ("amd", incident("amd reset-disabled"), ["reset", "reset", "reboot"]),
        ("intel", incident("intel wedged"), ["sbr", "sbr", "reboot"]),
        ("intel", incident("intel survivability", "replace"), ["reflash"]),
    ],
)
def test_the_default_ladder_ends_in_replacement(vendor, fault, expected):
    made = []
    while started := status_of(repair(vendor=vendor, attempts=tuple(made)), view(fault, vendor=vendor)).attempt:
        made.append(attempt(started.action, number=started.number))
    assert [each.action for each in made] == expected
    assert (
        status_of(repair(vendor=vendor, attempts=tuple(made)), view(fault, vendor=vendor)).phase == "NeedsReplacement"
    )


def unresettable():
    card = gpu()
    card.cannot_reset = "nvidia_drm is loaded."
    return [card]


def test_a_reset_that_cannot_work_is_skipped_and_its_approval_does_not_cover_the_reboot():
    seen = view(incident(), gpus=unresettable(), plans=[plan(approvals=[RESETS])])
    for subject in (repair(), at_work()):
        status = status_of(subject, seen)
        assert (status.phase, status.action, status.attempt, status.made) == ("NeedsApproval", "reboot", None, [])
        assert status.message.endswith("; reset is skipped: nvidia_drm is loaded")
    assert status_of(repair(), view(incident(), gpus=unresettable())).attempt.action == "reboot"


def test_a_persons_approval_of_a_reset_that_cannot_work_starts_nothing():
    status = status_of(repair(approval=RepairApproval("x", Remedy.RESET)), view(incident(), gpus=unresettable()))
    assert (status.phase, status.attempts) == ("Waiting", ()) and "cannot work: nvidia_drm" in status.message


def test_a_talos_node_is_not_drained_for_a_reboot_that_cannot_work():
    seen = view(LOST)
    seen.node.status.node_info.os_image = "Talos (v1.13.0)"
    status = status_of(repair(), seen)
    assert (status.phase, status.attempts) == ("NeedsReplacement", ()) and "talosctl reboot" in status.message
    assert status.message.startswith("xid 79: reboot the node by hand")


def test_an_action_that_the_tool_declined_costs_no_attempt_and_waits_for_another_image():
    def seen(image, **more):
        spec = INTEL_TOOLS | {"ladder": [{"action": "amc", "attempts": 2}, {"action": "reboot"}]}
        plans = [plan(approvals=[RESETS], **spec | {"xpuSmi": {"image": image}})]
        return view(incident("intel wedged"), vendor="intel", plans=plans, **more)

    subject = repair(vendor="intel", attempts=(attempt("amc", None, approval="plan/resets"),), boot_id="boot-1")
    ended = ran(DECLINED)
    created = decide(Case(subject, seen("old", holds=[hold("GPUs")]))).job
    ended["jobs"][0].metadata.annotations = created["metadata"]["annotations"]
    status = status_of(subject, seen("old", holds=[hold("GPUs")], **ended))
    assert (status.phase, status.action, status.made) == ("NeedsApproval", "reboot", [])
    assert status.message.endswith("amc is skipped: the log")
    assert status_of(msgspec.structs.replace(subject, status=status), seen("new")).attempt.action == "amc"
    assert status_of(subject, seen("new", holds=[hold("GPUs")], **ended)).attempt.action == "amc"


def test_the_hold_and_the_job_get_the_same_host_units_and_the_job_gets_the_drivers_root():
    seen = view(incident(), holds=[hold()], plans=[plan(approvals=[EVERYTHING], hostUnits=["nvsm.service"])])
    seen.gpu_node.status.nvidia_driver_root = "/opt/nvidia"
    edited = decide(Case(at_work(), seen))
    assert (edited.job, edited.status.made, edited.status.attempt.number) == (None, [], 2)
    assert list(hold_manifest(Case(at_work(), seen), edited.status.attempt)["spec"]["hostUnits"]) == ["nvsm.service"]
    seen.holds[0].spec.host_units = ("nvsm.service",)
    (container,) = decide(Case(at_work(), seen)).job["spec"]["template"]["spec"]["containers"]
    assert container["args"][-2:] == ["--nvidia-driver-root=/opt/nvidia", "--host-unit=nvsm.service"]


def test_a_plan_without_firmware_says_what_it_lacks():
    seen = view(incident("intel survivability", "replace"), vendor="intel", plans=[plan()])
    assert "has no spec.xpuSmi" in status_of(repair(vendor="intel"), seen).message
    approved = status_of(repair(vendor="intel", approval=RepairApproval("x", Remedy.REFLASH)), seen)
    assert (approved.phase, approved.attempts) == ("Waiting", ())


def test_an_attempt_is_recorded_before_anything_is_done():
    decision = decide(Case(repair(), view(incident())))
    assert decision.status.attempt.boot_id == "boot-1" and decision.job is None


def test_job_names_fit_a_label_and_stay_distinct():
    names = {status_of(repair("node." * 40 + end), view(incident())).attempt.name for end in "ab"}
    assert len(names) == 2 and all(len(name) <= 63 and "." not in name for name in names)


@pytest.mark.parametrize(
    ("seen", "phase", "action"),
    [
        (view(holds=[hold()]), "Recovered", None),
        (view(incident(), LOST, holds=[hold()]), "Repairing", "reboot"),
        (view(incident(), holds=[hold()], plans=[plan()]), "NeedsApproval", "reset"),
        (view(incident(), holds=[hold()], plans=[]), "Cancelled", None),
        (view(incident(), holds=[hold()], gpus=[gpu(serial="another")]), "Cancelled", None),
        (view(incident(), holds=[hold()], boot="boot-2"), "Waiting", "reset"),
        (view(incident(), holds=[hold()], halt=Halt("Observe", "")), "Observed", "reset"),
    ],
)
def test_an_attempt_that_the_present_state_does_not_justify_never_starts(seen, phase, action):
    decision = decide(Case(at_work(), seen))
    assert (decision.job, decision.status.attempts[0].outcome) == (None, "Abandoned")
    assert (decision.status.phase, decision.status.action) == (phase, action)


@pytest.mark.parametrize("obstacle", [{"halt": Halt("BreakerTripped", "tripped")}, {"kubelet_boot": "boot-2"}])
def test_no_job_starts_during_a_halt_or_on_stale_news(obstacle):
    assert decide(Case(at_work(), view(incident(), holds=[hold()]))).job
    assert decide(Case(at_work(), view(incident(), holds=[hold()], **obstacle))).job is None


SUSPENDED = {"suspend": True, "podReplacementPolicy": "Failed"}


def flash_job(annotations=(), **spec):
    metadata = {
        "name": "attempt-1",
        "uid": "job",
        "creationTimestamp": NOW,
        "labels": LABELS,
        "annotations": {EXPECTED_ANNOTATION: "600", **dict(annotations)},
    }
    return msgspec.convert({"metadata": metadata, "spec": spec}, Job)


def flash_view(held, **objects):
    return view(incident("intel survivability", "replace"), vendor="intel", holds=[held], **objects)


def flash_decision(held, **objects):
    return rules.decide(Case(at_work("reflash", vendor="intel"), flash_view(held, **objects)))


def record_flash(held, **objects):
    ((recorded_in, record),) = flash_decision(held, **objects).wait.changes.patch
    assert recorded_in is held
    held.metadata.annotations = record["metadata"]["annotations"]


def test_a_flash_is_resumed_only_after_its_hold_records_it_and_never_during_a_halt():
    held, job = hold(), flash_job(**SUSPENDED)
    record_flash(held, jobs=[job])
    assert flash_decision(held, jobs=[job], halt=Halt("BreakerTripped", "tripped")).wait.changes == Changes()
    ((resumed, patch),) = flash_decision(held, jobs=[job]).wait.changes.patch
    assert resumed is job and patch["spec"]["suspend"] is False
    assert flash_decision(held).wait.changes == Changes()


@pytest.mark.parametrize(("suspend", "phase"), [(False, "Running"), (False, ""), (True, "")])
def test_a_flash_of_the_first_release_is_recorded_and_never_resumed_or_created_again(suspend, phase):
    held, (pod,) = hold(), ran()["pods"]
    pod.status = PodStatus(phase=phase)
    objects = {"jobs": [flash_job(suspend=suspend)], "pods": [pod] if phase else []}
    record_flash(held, **objects)
    assert flash_decision(held, **objects).wait.changes == flash_decision(held).wait.changes == Changes()


def test_a_flash_that_is_no_longer_wanted_before_its_record_is_abandoned_and_its_job_deleted():
    job = flash_job(**SUSPENDED)
    status = flash_decision(hold(), jobs=[job], boot="boot-2").status
    assert (status.attempts[0].outcome, status.attempts[0].message) == ("Abandoned", "the node has rebooted")
    for subject, deleted in ((at_work("reflash", vendor="intel"), []), (repair(vendor="intel"), [job])):
        assert hold_changes(flash_view(hold(), jobs=[job], repairs=[subject]))[0].release == deleted


def test_a_flash_that_was_never_resumed_does_not_count_against_the_card():
    job = flash_job(activeDeadlineSeconds=600, **SUSPENDED)
    assert flash_decision(hold(), jobs=[job], now=NOW + timedelta(hours=2)).status.attempts[0].outcome == "NotDone"


def test_the_deadline_of_a_late_flash_counts_from_its_resume_as_in_kubernetes():
    resumed = NOW + timedelta(days=1)
    job = flash_job(resume_patch(resumed)["metadata"]["annotations"])
    seen = flash_view(hold(), jobs=[job], now=resumed + timedelta(seconds=600))
    assert hold_changes(seen)[0].patch == [(job, {"spec": {"activeDeadlineSeconds": 600}})]


def test_a_job_that_is_refused_for_too_long_gives_the_hold_back():
    seen = view(incident(), holds=[hold()], now=NOW + timedelta(seconds=1800))
    status = status_of(at_work(step=Step.ACTION, since=NOW), seen)
    assert (status.phase, status.step, status.attempts[-1].outcome) == ("Waiting", "Retry", "Abandoned")


def test_a_halt_lets_a_running_attempt_finish():
    assert decide(Case(at_work(), view(incident(), holds=[hold()], halt=Halt("Frozen", ""), **ran()))).check


def test_a_failed_job_is_not_checked_and_its_log_is_kept():
    decision = decide(Case(at_work(), view(incident(), holds=[hold()], **ran(1))))
    first, second = decision.status.attempts
    assert (decision.check, first.outcome, first.log, second.number) == (None, "Failed", "the log", 2)


@pytest.mark.parametrize("code", [0, 137])
def test_only_a_new_boot_id_proves_a_reboot(code):
    def decision(**changes):
        return decide(Case(at_work("reboot"), view(LOST, holds=[hold("Node")], **ran(code), **changes)))

    assert (decision().status.step, decision().check) == (Step.BOOT, None)
    assert decision(boot="boot-2").check.after == "none"
    assert decision(now=NOW + timedelta(seconds=300)).status.attempts[0].outcome == "NotDone"


def test_a_reboot_that_cannot_be_done_says_why_costs_no_attempt_and_waits_for_a_new_approval():
    ended = ran(1)
    said = "$ systemctl reboot\nFailed to connect to bus\nsystemctl exited with 1\nended at 2026-01-01T12:00:00+00:00"
    ended["pods"][0].status.container_statuses[0].state.terminated.message = said
    status = status_of(at_work("reboot"), view(LOST, holds=[hold("Node")], **ended))
    assert (status.phase, status.action, status.attempt, status.counted) == ("NeedsApproval", "reboot", None, [])
    assert status.message.startswith("Could not reboot n1: $ systemctl reboot; Failed to connect to bus; systemctl")

    waiting = repair(**msgspec.structs.asdict(status))
    assert status_of(waiting, view(LOST, now=NOW + timedelta(days=1))) == status
    waiting.spec.approval = RepairApproval("again", Remedy.REBOOT)
    assert status_of(waiting, view(LOST)).attempt.action == "reboot"
    waiting.status.phase = RepairPhase.CANCELLED
    assert next(openings(view(LOST, repairs=[waiting]))).repair.spec.earlier_attempts == ()


NOT_PULLED = {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]}


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (NOT_PULLED | {"phase": "Pending"}, "ImagePullBackOff"),
        (NOT_PULLED | {"phase": "Failed"}, "ImagePullBackOff"),
        ({"phase": "Failed", "initContainerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}, "exit 1"),
        (
            {"phase": "Failed", "containerStatuses": [{"name": "action", "state": {"terminated": {"exitCode": 127}}}]},
            "exit 127",
        ),
        (None, "past its deadline"),
    ],
)
def test_a_job_whose_program_never_ran_does_not_count_against_the_gpu(pod, words):
    ended = ran(1)
    if pod:
        ended["pods"][0].status = msgspec.convert(pod, PodStatus)
    else:
        ended["pods"] = []
        ended["jobs"][0].status.conditions = (Condition("Failed", "True", message="past its deadline"),)
    status = status_of(at_work(), view(incident(), holds=[hold()], now=NOW + timedelta(hours=1), **ended))
    assert (status.phase, status.action, status.counted) == ("NeedsApproval", "reset", [])
    assert status.message.startswith(f"Could not run the reset of GPU {PCI}") and words in status.message


def test_only_the_nodes_that_depend_on_an_unreadable_plan_or_repair_wait():
    ours, others, subject = plan(), plan("amd", selector={"vendor": "amd"}), repair()
    seen = view(incident(), plans=[ours, others], repairs=[subject])
    others.unreadable = ("spec.ladder[0].action",)
    assert seen.readable
    for item in (ours, subject, seen.gpu_node):
        item.unreadable = ("status",)
        assert not seen.readable
        item.unreadable = ()


def test_an_action_that_this_release_lacks_makes_the_node_wait_and_the_plan_say_so():
    newer = plan(ladder=[{"action": "degauss"}, {"action": "reboot"}])
    assert not view(incident(), plans=[newer]).readable
    assert not view(incident(), repairs=[repair(attempts=(attempt("degauss", None),))]).readable
    (ready,) = plan_status(newer, [], NOW).conditions
    assert (ready.status, ready.reason) == ("False", "UnknownAction") and "degauss" in ready.message


@pytest.mark.parametrize(("pci", "boot"), [(f"{PCI};id", "boot-1"), (f"{PCI}\n", "boot-1"), (PCI, "$(A)")])
def test_a_malformed_address_or_boot_id_reaches_no_command(pci, boot):
    subject = at_work()
    subject.spec.pci, subject.status.attempt.boot_id = pci, boot
    with pytest.raises(InputError):
        decide(Case(subject, view(incident(pci=pci), gpus=[gpu(pci, serial="S18")], boot=boot, holds=[hold()])))


def test_anothers_reboot_serves_for_this_one():
    decision = decide(Case(at_work("reboot"), view(LOST, holds=[hold("Node")], boot="boot-2")))
    assert decision.job is None and decision.check


def test_incidents_that_a_new_boot_inherits_start_no_reboot_until_they_have_lasted():
    def phase(seconds):
        waiting = repair(boot_id="boot-1", step=Step.BOOT, since=NOW)
        return status_of(waiting, view(LOST, boot="boot-2", now=NOW + timedelta(seconds=seconds))).phase

    assert (phase(119), phase(120)) == ("Waiting", "Repairing")


def test_a_node_that_never_answers_the_check_is_no_success():
    seen = view(incident(), holds=[hold(checking=True)], now=NOW + timedelta(seconds=155), **ran())
    first = status_of(at_work(step=Step.CHECK, since=NOW), seen).attempts[0]
    assert (first.outcome, first.message) == (
        "NotHealed",
        "step Check timed out after 155 s: the node has not answered the check",
    )


def test_a_check_that_is_refused_for_too_long_ends_the_attempt():
    first = decide(Case(at_work(), view(incident(), holds=[hold()], **ran())))
    assert first.check and first.status.deadline == NOW + timedelta(seconds=155)
    waiting = msgspec.structs.replace(at_work(), status=first.status)

    def after(seconds):
        return decide(Case(waiting, view(incident(), holds=[hold()], now=NOW + timedelta(seconds=seconds), **ran())))

    assert after(154).check
    assert (after(155).check, after(155).status.attempts[0].outcome) == (None, "NotHealed")


def test_holds_stay_as_they_are_while_a_repair_cannot_be_understood():
    held = hold()
    held.metadata.labels = LABELS
    foreign, unreadable = at_work("sbr"), repair()
    assert any(changes.release for changes in hold_changes(view(repairs=[unreadable], holds=[held])))
    unreadable.unreadable = ("status.attempts",)
    for subject in (foreign, unreadable):
        assert hold_changes(view(repairs=[subject], holds=[held])) == []


def test_a_gpu_that_gives_no_answer_has_not_recovered():
    assert status_of(repair(), view(gpus=[gpu(health="Unknown")])).phase == "Waiting"
    assert status_of(repair(), view(gpu_node=None)).phase == "Waiting"


def test_a_neighbours_fault_does_not_fail_a_wide_check():
    gpus = [gpu(PCI), gpu(OTHER_PCI, health="Unhealthy")]
    assert status_of(at_work("reboot"), view(gpus=gpus, **answered(False, "Node"))).phase == "Succeeded"
    assert status_of(at_work(), view(gpus=gpus, **answered(False))).attempts[0].outcome == "NotHealed"


def test_a_taint_that_goes_with_its_slice_is_not_taken_for_health():
    faults = (Fault("example.com/unhealthy", Need.RESET, driver="gpu.amd.com"),)
    assert decide(Case(at_work(faults=faults), view(allocator="vendor", holds=[hold()]))).job
    status = status_of(at_work(faults=faults), view(allocator="vendor", **answered(True)))
    assert (status.phase, status.attempt, status.attempts[0].outcome) == ("Waiting", None, "Unconfirmed")
    later = msgspec.structs.replace(repair(), status=status)
    assert status_of(later, view(allocator="vendor", slices=[vendor_slice()])).phase == "Succeeded"


def test_needs_replacement_ends_when_the_fault_does():
    status = status_of(repair(phase=RepairPhase.NEEDS_REPLACEMENT), view(plans=[plan(approvals=[EVERYTHING])]))
    assert (status.phase, status.expires_at) == ("Recovered", NOW + timedelta(days=7))


def test_a_quick_step_is_not_written_and_a_slow_one_is_with_its_true_start():
    stored = msgspec.structs.replace(repair(), status=status_of(repair(), view(incident())))
    progress = QuickSteps(30)
    for seconds in (0, 10, 30):
        now = NOW + timedelta(seconds=seconds)
        status = status_of(progress.recall(stored), view(incident(), now=now))
        assert (status.step, status.since) == (Step.QUEUE, NOW)
        assert progress.write_at(stored, status, now) == NOW + timedelta(seconds=30)


def test_anothers_check_is_no_sign_that_the_action_has_ended():
    running = ran()
    running["pods"][0].status.phase = "Running"
    held = hold(checking=True)
    held.spec.check.id = "by-hand"
    assert status_of(at_work(), view(incident(), holds=[held], **running)).step is Step.ACTION


@pytest.mark.parametrize("action", ["reset", "reboot"])
def test_a_pod_that_the_kubelet_refused_costs_no_attempt(action):
    refused = ran(1)
    refused["pods"][0].status.container_statuses = ()
    refused["pods"][0].status.message = "Pod was rejected: Node didn't have enough resource: pods"
    status = status_of(at_work(action), view(incident(), holds=[hold()], **refused))
    assert (status.made, status.step) == ([], Step.RETRY)


def test_a_new_approval_replaces_an_attempt_that_is_stuck_and_skips_the_pause():
    approval = RepairApproval("now", Remedy.REBOOT)
    stuck = at_work()
    stuck.spec.approval = approval
    assert status_of(stuck, view(incident())).attempt.action == "reboot"
    pause = {"step": Step.RETRY, "since": NOW, "deadline": NOW + timedelta(hours=1)}
    paused = repair(attempts=(attempt("reset", "Abandoned"),), **pause)
    assert status_of(paused, view(incident())).attempt is None
    paused.spec.approval = approval
    assert status_of(paused, view(incident())).attempt.action == "reboot"


@pytest.mark.parametrize(
    ("action", "hive", "allocator", "scope", "protected"),
    [
        ("reset", False, "gpufleet", "Devices", False),
        ("reset", True, "gpufleet", "GPUs", True),
        ("reset", False, "vendor", "Devices", True),
        ("reboot", False, "gpufleet", "Node", True),
    ],
)
def test_the_hold_covers_all_that_the_action_disturbs(action, hive, allocator, scope, protected):
    card = gpu(vendor="amd")
    card.resets_with_others = hive
    subject = at_work(action)
    made = hold_manifest(Case(subject, view(incident(), gpus=[card], allocator=allocator)), subject.status.attempt)
    assert (made["spec"]["scope"], "finalizers" in made["metadata"]) == (scope, protected)
    assert made["spec"].get("reboots", False) == (action == "reboot")


def test_what_a_deleted_repair_left_without_an_owner_is_released_once_its_job_ends():
    left = ran() | {"holds": [hold()]}
    for each in (*left["jobs"], *left["holds"]):
        each.metadata.owner_references, each.metadata.labels = (), LABELS
    left["jobs"][0].metadata.finalizers = (RECORD_FINALIZER,)
    assert hold_changes(view(**left)) == [Changes(release=left["holds"], recorded=left["jobs"])]
    left["pods"][0].status.phase = "Running"
    assert hold_changes(view(**left)) == [Changes()]


@pytest.mark.parametrize(
    ("allocator", "more", "would"),
    [
        ("gpufleet", {}, "would hold scope Devices and"),
        ("pool", {}, "would hold scope Devices and"),
        ("vendor", {}, "would close n1 to new pods at once, then hold scope GPUs (evicting every GPU pod on n1) and"),
        ("vendor", {"slices": [vendor_slice(driver="gpu.nvidia.com")]}, "then hold scope GPUs"),
        ("vendor", {"slices": [vendor_slice(driver="gpu.nvidia.com")], "taint_rules": []}, "would hold scope Devices"),
    ],
)
def test_observe_mode_names_the_scope_that_the_hold_would_have(allocator, more, would):
    seen = view(incident(), allocator=allocator, halt=Halt("Observe", ""), **more)
    seen.gpu_node.status.conditions = (condition("Allocating", allocator == "gpufleet", ""),)
    assert would in decide(Case(repair(), seen)).status.message


def test_observe_mode_knows_the_policys_own_gpu_resources():
    more = {"slices": [vendor_slice(driver="gpu.nvidia.com")], "taint_rules": [], "gpu_resources": ["example.com/*"]}
    seen = view(incident(), allocator="vendor", halt=Halt("Observe", ""), **more)
    seen.gpu_node.status.conditions = (condition("Allocating", False, ""),)
    seen.node.status.capacity = seen.node.status.allocatable = {"example.com/h100": "4"}
    assert "would hold scope GPUs (evicting every GPU pod on n1)" in decide(Case(repair(), seen)).status.message
