"""One attempt of a repair on the engine: its hold, its Job, the verdict on the GPU, and the release afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from gpufleet.api.firmware import NodeStep
from gpufleet.api.gpunode import CheckResult
from gpufleet.api.health import Health
from gpufleet.api.meta import Metadata, is_true
from gpufleet.api.names import GROUP, Allocator
from gpufleet.api.nodehold import MAX_CHECK_SECONDS, MAX_DEADLINE_SECONDS, NodeHold, NodeHoldSpec, Priority, Scope
from gpufleet.api.recoveryplan import Need
from gpufleet.api.remote_actions import Effect
from gpufleet.api.repair import Attempt, Outcome, Step
from gpufleet.fleet.cards import cards_of, vendor_can_withdraw
from gpufleet.fleet.serving import is_pooled
from gpufleet.kube.client import Body
from gpufleet.kube.types import manifests
from gpufleet.kube.types.dra import DeviceTaintRule
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions import jobs
from gpufleet.operator.actions.engine import Changes, End, Limits, Operation, Wait
from gpufleet.operator.repair import fence, ladder, triggers
from gpufleet.operator.repair.errands import Errand
from gpufleet.operator.repair.outage import not_ready
from gpufleet.operator.repair.view import FEATURE, LABELS, Case, NodeView
from gpufleet.vendors.common.repair_actions import (
    DECLINED,
    Proof,
    RemoteAction,
    RemoteJobAction,
    RepairAction,
    checked_boot_id,
    checked_pci,
    host_units,
)

# On the hold and the repair of an action that would do harm if its hold were deleted early.
AT_WORK_FINALIZER = f"{GROUP}/repair-at-work"
# On a Job: the tool's image as the plan named it, since the plan may be edited while the Job runs.
_TOOL_ANNOTATION = f"{GROUP}/xpu-smi-image"


class RepairAttempt(Operation):
    """An action that runs in a Job on the node. The remote actions subclass it, and share its hold and its verdict."""

    # What `advance` wants to be sent outside the cluster, once its answer is stored.
    errand: Errand[Any] | None = None

    def __init__(self, case: Case, attempt: Attempt) -> None:
        self.case, self.attempt, self.action = case, attempt, case.action(attempt.action)
        self.reboots = self.action.proof is Proof.NEW_BOOT_ID
        self.is_remote = isinstance(self.action, RemoteAction)
        view, timeouts = case.view, case.plan_spec.timeouts
        # After a reboot, a driver that runs in a container may need many minutes to build and load.
        for_the_driver = min(timeouts.reboot_seconds // 2, MAX_CHECK_SECONDS) if self.reboots else 0
        check_seconds = max(timeouts.check_seconds, for_the_driver)
        job = next((job for job in view.jobs if job.name == attempt.name), None)
        super().__init__(
            name=attempt.name,
            title=attempt.action,
            limits=Limits(timeouts.drain_seconds, timeouts.drain_seconds, check_seconds, timeouts.settle_seconds),
            treatment=self.action.treatment,
            proof=self.action.proof,
            boot_id=attempt.boot_id,
            step=case.repair.status.step,
            since=case.repair.status.since,
            now=view.now,
            halt=view.halt,
            node=view.node,
            gpu_node=view.gpu_node,
            hold=next((hold for hold in view.holds if hold.name == attempt.name and case.repair.owns(hold)), None),
            job=job,
            pods=view.pods_of(job) if job else (),
        )

    @property
    def wants_hold(self) -> bool:
        """A remote action drains the node only once its machine is identified, and never holds a later one."""
        if not self.is_remote:
            return True
        progress, node = self.attempt.remote, self.node
        if not progress or progress.effect is Effect.NOTIFY:
            return False
        # A machine that is power-cycled may register a new Node, whose GPUs are then checked.
        return bool(progress.bmc or (node and node.metadata.uid == progress.node_uid))

    def wanted_hold(self) -> NodeHold:
        repair, scope = self.case.repair, scope_of(self.case, self.action)
        node_down = self.is_remote and self.case.view.node_down
        return NodeHold(
            metadata=Metadata(
                name=self.name,
                labels=LABELS,
                owner_references=(repair.as_owner(),),
                finalizers=(AT_WORK_FINALIZER,) if self.needs_finalizer else (),
            ),
            spec=NodeHoldSpec(
                node=repair.spec.node,
                owner=FEATURE,
                scope=scope,
                reason=f"{self.title} for {'a node that does not answer' if node_down else f'GPU {repair.spec.pci}'}",
                devices=(repair.spec.pci,) if scope is Scope.DEVICES else (),
                priority=Priority.REPAIR,
                deadline_seconds=MAX_DEADLINE_SECONDS if self.case.must_not_evict else self.limits.drain,
                when_idle=self.case.must_not_evict,
                fenced_by_owner=scope is Scope.DEVICES and bool(fence.taint_rules(self.case)),
                reboots=self.reboots,
                node_down=node_down,
                host_units=host_units(self.action, self.case.plan_spec),
            ),
        )

    @property
    def needs_finalizer(self) -> bool:
        """False only for the reset of one GPU that its node keeps fenced, with or without the hold."""
        plain_reset = self.action.is_reset and scope_of(self.case, self.action) is Scope.DEVICES
        return not (plain_reset and self.case.view.allocator_is(Allocator.GPUFLEET))

    def obstacle(self) -> End | None:
        reason = self.case.why_cancelled or self._why_outdated()
        return End(Outcome.ABANDONED, reason) if reason else None

    def _why_outdated(self) -> str:
        case, attempt = self.case, self.attempt
        if not case.faults:
            return "the fault went away before the action started"
        if case.view.boot_id != attempt.boot_id and (self.is_remote or not self.reboots):
            return "the node has rebooted"
        if self.halt and self.halt.observing:
            return f"nothing may be disrupted: {self.halt.message}"
        if reason := ladder.why_impossible(case, attempt.action):
            return reason
        if self.hold and self.hold.spec.host_units != host_units(self.action, case.plan_spec):
            return "the plan's hostUnits have changed"
        if self.hold and self.hold.spec.when_idle != case.must_not_evict:
            return "only degraded faults are left" if case.must_not_evict else "the GPU now has a fatal fault"
        if self.hold and self.is_remote and self.hold.spec.node_down != case.view.node_down:
            return "the node has stopped answering" if case.view.node_down else "the node is no longer taken to be down"
        if ladder.choose(case)[1] != (attempt.action, attempt.rung, attempt.approval):
            return "the fault, the ladder or the approval has changed"
        return case.images(self.action).problem

    def began(self, step: Step | NodeStep) -> datetime:
        # A step is stored only after it has lasted a while, but the hold knows when its drain began.
        admitted_at = self.hold.status.admitted_at if self.hold and step is Step.DRAIN else None
        return admitted_at or super().began(step)

    def start(self) -> Wait | End:
        view = self.case.view
        if view.boot_id != self.boot_id:
            return self.check()  # Another repair's reboot serves for this one.
        if not view.current:
            return Wait(Step.QUEUE, f"{self.title} waits for the GPUNode to describe the node's current boot")
        if not self.case.images(self.action).program:
            return Wait(Step.QUEUE, f"{self.title} waits for its images to be checked")
        return self.wait_for_other_jobs() or super().start()

    def wait_for_other_jobs(self) -> Wait | None:
        """Holds take turns, but a hold that was deleted early no longer protects its Job."""
        other = next((job for job in self.case.view.jobs if jobs.RECORD_FINALIZER in job.metadata.finalizers), None)
        return Wait(Step.QUEUE, f"{self.title} waits for Job {other.name} to end") if other else None

    def job_manifest(self) -> manifests.Job:
        case, settings = self.case, self.case.view.settings
        # Both reach a command that runs as root.
        checked_pci(case.repair.spec.pci)
        checked_boot_id(self.boot_id)
        program, units = case.images(self.action).program, host_units(self.action, case.plan_spec)
        assert program
        pod = jobs.action_pod(case.repair.spec.node, program, settings, units, self.boot_id)
        job = jobs.action_job(self.name, settings.namespace, LABELS, pod)
        jobs.set_lifetime(job, case.repair, self.action.seconds(case.plan_spec.timeouts))
        if tool := case.program(self.action).image:
            job["metadata"].setdefault("annotations", {})[_TOOL_ANNOTATION] = tool
        return job

    @property
    def declined_by(self) -> str:
        """The image of the tool, if it found that the action cannot work here."""
        declined = self.result and self.result.exit_code == DECLINED
        return self.job.metadata.annotations.get(_TOOL_ANNOTATION, "") if self.job and declined else ""

    def wait_for_job(self) -> Wait | End | None:
        if self.result and self.declined_by:
            return End(Outcome.ABANDONED, self.result.log.rpartition("\n")[2])
        answer, spec = super().wait_for_job(), self.case.repair.spec
        if isinstance(answer, End) and answer.outcome is Outcome.NOT_DONE:
            what = f"reboot {spec.node}" if self.reboots else f"run the {self.title} of GPU {spec.pci}"
            return replace(answer, message=f"Could not {what}: {answer.message.removesuffix('.')}")
        return answer

    def judge(self, answer: CheckResult) -> Wait | End:
        """The GPU is healed if it passed the check, has no open incident, and has no taint from its vendor."""
        case, gpu = self.case, self.case.gpu
        if not gpu:
            return End(Outcome.NOT_HEALED, "the node no longer lists the GPU")
        incidents = case.view.incidents_of(gpu)
        if triggers.repairable(case.repair.status.faults):
            # The action was not meant for a fault that only a person can cure.
            incidents = [found for found in incidents if triggers.need_of_incident(found) is not Need.INSPECT]
        if incidents:
            still_open = f"{', '.join(incident.title for incident in incidents)} is open"
            return End(Outcome.NOT_HEALED, still_open if answer.passed else f"{still_open}: {answer.message}")
        # A wide hold's check covers every GPU, and a neighbour's fault says nothing about this one.
        wide = self.hold and self.hold.spec.scope is not Scope.DEVICES
        others_failed = wide and any(other.health is not Health.HEALTHY for other in case.view.gpus if other is not gpu)
        if not (answer.passed or (others_failed and gpu.health is Health.HEALTHY)):
            return End(Outcome.NOT_HEALED, answer.message)
        if case.unlisted_taints:
            # The hold itself may keep the driver stopped.
            return End(Outcome.UNCONFIRMED, "the node's check passed, but the vendor's driver does not list the GPU")
        if self.is_remote and not_ready(self.node):
            return self.wait_for_check("the node is NotReady")
        if taints := ", ".join(fault.title for fault in triggers.repairable(case.faults)):
            return self.wait_for_check(f"the vendor's driver still sets {taints}")
        return End(Outcome.HEALED, answer.message if answer.passed else "this GPU is healthy, though another is not")


def scope_of(case: Case, action: RepairAction) -> Scope:
    """Returns the scope that the action's hold asks for. Some GPUs can only be reset together."""
    return Scope.GPUS if action.scope is Scope.DEVICES and case.gpu and case.gpu.resets_with_others else action.scope


def only_notifies(case: Case, action: RepairAction) -> bool:
    """Returns whether the action leaves the node alone, and so needs no hold."""
    job = action.settings(case.plan_spec) if isinstance(action, RemoteJobAction) else None
    return job is not None and job.effect is Effect.NOTIFY


def describe_holds(case: Case, action: RepairAction) -> str:
    """Says what would be closed and evicted for the action, with the wider scope under a vendor's allocator."""
    scope, node = scope_of(case, action), case.repair.spec.node
    if scope is Scope.DEVICES and not _can_withdraw_alone(case):
        scope = Scope.GPUS
    evicts = {Scope.GPUS: f" (evicting every GPU pod on {node})", Scope.NODE: f" (evicting every pod on {node})"}
    first = f"close {node} to new pods at once, then " if fence.closing_hold(case) else ""
    if only_notifies(case, action):
        return f"{first}evict nothing"
    return f"{first}hold scope {scope}{' once it is idle' if case.must_not_evict else evicts.get(scope, '')}"


def _can_withdraw_alone(case: Case) -> bool:
    node, gpu_node = case.view.node, case.view.gpu_node
    if not (node and gpu_node):
        return False
    if is_true(gpu_node.status.conditions, "Allocating") or is_pooled(gpu_node):
        return True
    cards = [card for card in cards_of(gpu_node, case.view.slices) if case.repair.spec.pci in card.names]
    return vendor_can_withdraw(node, cards, bool(fence.taint_rules(case)), case.view.gpu_resources)


def hold_changes(view: NodeView) -> list[Changes]:
    """Releases what the node's repairs no longer need, and then creates the fences and holds that they lack.

    It uses only live objects and stored status, so it is right after any crash or deletion.
    """
    if not view.readable:
        return []
    cases = [Case(repair, view) for repair in view.repairs if not repair.finished]
    wanted = [(case.repair, list(_wanted(case))) for case in cases]
    names = {manifest["metadata"]["name"] for _, needed in wanted for manifest in needed}
    marks: list[NodeHold | DeviceTaintRule] = [*view.holds, *(view.taint_rules or ())]
    present = {item.name: item for item in marks if LABELS.items() <= item.metadata.labels.items()}
    ours = [job for job in view.jobs if LABELS.items() <= job.metadata.labels.items()]
    running = {attempt.name for case in cases if (attempt := case.repair.status.attempt)}
    unrecorded = [job for job in ours if jobs.RECORD_FINALIZER in job.metadata.finalizers]
    at_work = {job.name for job in unrecorded if job.name in names | running or _outlives_its_repair(view, job)}
    attempts = (case.repair.status.attempt for case in cases)
    at_work |= names & {attempt.name for attempt in attempts if attempt and attempt.remote and attempt.remote.begun_at}

    def stays(item: NodeHold | DeviceTaintRule) -> bool:
        if item.deleting:
            return isinstance(item, NodeHold) and item.ready and item.name in at_work
        # A fence stays until its repair ends, even while the node or the vendor's driver reports nothing.
        is_fence = isinstance(item, DeviceTaintRule) or item.spec.scope is Scope.CLOSE
        fences = is_fence and any(case.repair.owns(item) and not case.repair.deleting for case in cases)
        return fences or item.name in names or item.name in at_work

    # A suspended Job never ends, so its time to live would never remove it.
    never_run = [job for job in ours if jobs.awaits_resume(job) and job.name not in at_work | running]
    leftovers = Changes(
        patch=[(job, patch) for job in view.jobs if (patch := _stop_if_late(view, job))],
        recorded=[job for job in unrecorded if job.name not in at_work],
        release=[*never_run, *(item for item in present.values() if not stays(item))],
    )
    missing = [
        Changes(create=[manifest for manifest in needed if manifest["metadata"]["name"] not in present], owner=repair)
        for repair, needed in wanted
    ]
    return [leftovers] if view.halt and view.halt.observing else [leftovers, *missing]


def _wanted(case: Case) -> Iterator[Body]:
    """Yields the fences first, because an attempt's hold may say that they exist."""
    if case.repair.status.phase and not case.repair.deleting:
        yield from fence.taint_rules(case)
        if closing := fence.closing_hold(case):
            yield closing.manifest()
    if (attempt := case.repair.status.attempt) and (operation := RepairAttempt(case, attempt)).wants_hold:
        yield operation.wanted_hold().manifest()


def _outlives_its_repair(view: NodeView, job: Job) -> bool:
    orphaned = not any(repair.owns(job) for repair in view.repairs)
    return bool(view.node) and orphaned and not jobs.result_of(job, view.pods_of(job), view.now)


def _stop_if_late(view: NodeView, job: Job) -> manifests.Job | None:
    """Returns a patch that makes Kubernetes end a flash that did not begin in time. One that just began runs on."""
    due_at, pods = jobs.flash_due_at(job), view.pods_of(job)
    if not (due_at and view.now >= due_at) or job.spec.active_deadline_seconds:
        return None
    if any(map(jobs.has_begun, pods)) or jobs.result_of(job, pods, view.now):
        return None
    return {"spec": {"activeDeadlineSeconds": int((view.now - jobs.counts_from(job)).total_seconds())}}
