"""The sequence that repairs and firmware updates share: hold, run a Job, check the GPUs, release.

`Operation.advance` looks at the cached objects and the time, and says what the operation waits for or how it ended. It
does no I/O. The caller stores that answer first, and only then applies the `Changes` that come with it, so the operator
may be killed at any point. Once an end is stored, the caller no longer wants the hold, and it is released.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import ClassVar, NamedTuple

import msgspec

from gpufleet.api.firmware import NodeStep
from gpufleet.api.fleetpolicy import Halt
from gpufleet.api.gpunode import CheckResult, GPUNode
from gpufleet.api.meta import Object
from gpufleet.api.names import GROUP
from gpufleet.api.nodehold import Check, NodeHold, Treatment
from gpufleet.api.repair import Outcome, Step
from gpufleet.kube.client import Body
from gpufleet.kube.types import manifests
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions import jobs
from gpufleet.vendors.common.repair_actions import Proof

# The node has the check's own timeout to reach a verdict. This is the extra time for its answer to arrive.
ANSWER_SECONDS = 30
# `gpufleet act` exits with one of these if it could not ask for the reboot. Any other end may be the shutdown itself.
_REBOOT_FAILED = (1, 126)
# On a hold: the Job of its flash exists, and may have been resumed.
_COMMITTED_ANNOTATION = f"{GROUP}/flash-committed"
_STILL_SUSPENDED = "its Job is still suspended; if resuming it is refused, a Warning Event says why"
REMOVED_BY_FORCE = "its pod or Job was removed by force, so the result is unknown"


@dataclass
class Changes:
    """Writes to the cluster, which `Runner.apply` makes in the order of these fields."""

    patch: list[tuple[Object, Body]] = field(default_factory=list)
    # Jobs to delete with their pods. That stops a pod that has not started, and a flash that has begun runs on.
    cancel: list[Job] = field(default_factory=list)
    # Jobs and pods whose result is stored, so that their finalizer can go.
    recorded: list[Job | Pod] = field(default_factory=list)
    # Objects that lose the feature's finalizer, but stay.
    unprotect: list[Object] = field(default_factory=list)
    # Objects that lose the feature's finalizer and are deleted.
    release: list[Object] = field(default_factory=list)
    # Each is created only if those before it were.
    create: list[Body] = field(default_factory=list)
    # The resource that gets a Warning Event if the API server refuses one of these writes.
    owner: Object | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Wait:
    """The operation goes on. `changes` are applied only after the step is stored."""

    step: Step | NodeStep
    message: str = ""
    deadline: datetime | None = None
    overdue: bool = False
    changes: Changes = field(default_factory=Changes)


@dataclass(frozen=True)
class End:
    """The operation is over. After ABANDONED and NOT_DONE, no GPU was touched."""

    outcome: Outcome
    message: str = ""
    # Whether an immediate retry would meet the same obstacle.
    retry_later: bool = False


class Limits(NamedTuple):
    """The seconds that each step may take."""

    drain: int
    create_job: int
    check: int
    settle: int


@dataclass(kw_only=True)
class Operation(ABC):
    """One Job on one node, under one NodeHold of the same name. A feature subclasses it."""

    # The steps that the feature's status shows while the Job is created, and while it runs.
    CREATING: ClassVar[Step | NodeStep] = Step.ACTION
    RUNNING: ClassVar[Step | NodeStep] = Step.ACTION
    # The outcome if the Job cannot be created in time.
    WITHOUT_JOB: ClassVar[Outcome] = Outcome.ABANDONED

    name: str
    # How messages refer to it, such as "reset".
    title: str
    limits: Limits
    treatment: Treatment
    proof: Proof = Proof.EXIT_STATUS
    # The boot in which it must run. Empty means any.
    boot_id: str = ""
    # The stored step, and when it began.
    step: Step | NodeStep | None
    since: datetime | None
    now: datetime
    halt: Halt | None
    node: Node | None
    gpu_node: GPUNode | None
    hold: NodeHold | None
    job: Job | None
    pods: Sequence[Pod]

    @abstractmethod
    def obstacle(self) -> Wait | End | None:
        """Returns why the operation should not go ahead now. This is asked again until it has started."""

    @abstractmethod
    def job_manifest(self) -> manifests.Job: ...

    def advance(self) -> Wait | End:
        if not self.started:
            return self.obstacle() or self.wait_for_hold() or self.start()
        if not self.node:
            return End(Outcome.FAILED, "the node is gone")
        # A check shows that the Job has ended, whatever has happened to the Job and its pod since.
        if self.check_requested or self.step == Step.CHECK:
            return self.check()
        return self.wait_for_job() or self.check()

    def wait_for_hold(self) -> Wait | End | None:
        """Returns None once the hold is Ready, which means that nothing uses the GPUs."""
        hold = self.hold
        if not (hold and hold.admitted) or hold.deleting:
            # Waiting in the queue disrupts nothing, so it has no deadline here. The hold reports when it is overdue.
            return Wait(Step.QUEUE, self.describe_hold("admitted"))
        if hold.ready:
            return None
        # The time that jobs get to finish or to save their work comes on top of the drain's own.
        grace = (hold.status.grace_until - self.began(Step.DRAIN)).total_seconds() if hold.status.grace_until else 0
        seconds = self.limits.drain + max(int(grace), 0)
        return self.wait(Step.DRAIN, seconds, self.describe_hold("Ready"), Outcome.ABANDONED)

    def start(self) -> Wait | End:
        if self.halt:
            return Wait(Step.QUEUE, f"{self.title} does not start: {self.halt.message}")
        # A quota or an admission policy may refuse the Job for ever, and the node must not stay held for that.
        message = f"{self.title} waits for its Job to be created; if it is refused, a Warning Event says why"
        create = Changes(create=[] if self.job else [self.job_manifest()])
        return self.wait(self.CREATING, self.limits.create_job, message, self.WITHOUT_JOB, create)

    def wait_for_job(self) -> Wait | End | None:
        """Returns None once the action has taken place, and the GPUs are to be checked."""
        job, result = self.job, self.result
        if not job:
            # The pod may outlive its Job, so the next action must not follow at once.
            return self.wait(self.RUNNING, int(jobs.FLASH_SILENCE.total_seconds()), REMOVED_BY_FORCE, Outcome.FAILED)
        if jobs.awaits_resume(job) and not (result or self.pods or job.deleting):
            return self._launch_flash(job)
        if result and result.refused:
            return End(Outcome.ABANDONED, result.summary, retry_later=True)
        if self.proof is Proof.NEW_BOOT_ID:
            return None if self.rebooted else self._wait_for_boot(job)
        if not result:
            due_at = jobs.flash_due_at(job)
            # The record is lacking if the first release began the flash, or if the hold was created again.
            record = self._record_flash() if due_at else Changes()
            if due_at and self.now >= due_at and any(map(jobs.has_begun, self.pods)):
                message = f"the flash in Job {job.name} has overrun, and is left to end"
                return Wait(self.RUNNING, message, overdue=True, changes=record)
            deadline = jobs.give_up_at(job, self.pods) or due_at
            message = f"{self.title} runs in Job {job.name}: {jobs.progress(self.pods)}"
            return Wait(self.RUNNING, message, deadline, changes=record)
        if result.succeeded or self.rebooted:
            return None
        if not result.started:
            return End(Outcome.NOT_DONE, result.last_words)
        return End(Outcome.FAILED, f"the Job failed: {result.summary}")

    def _launch_flash(self, job: Job) -> Wait | End:
        """Records in the hold that the Job exists, and only then resumes it. So no second Job is ever created."""
        deadline = jobs.give_up_at(job, ()) or jobs.flash_due_at(job)
        # Once it is recorded, a resume may be on its way, so the hold must stay whatever else has changed.
        if not self.committed and (obstacle := self.obstacle()):
            return obstacle
        if self.halt:
            return Wait(Step.QUEUE, f"{self.title} does not start: {self.halt.message}", deadline)
        if not (self.hold and self.hold.ready):
            return Wait(self.RUNNING, self.describe_hold("Ready"), deadline)
        if self.committed:
            return self.resume_flash(job, self.RUNNING, deadline)
        return Wait(self.RUNNING, _STILL_SUSPENDED, deadline, changes=self._record_flash())

    def _record_flash(self) -> Changes:
        record = {"metadata": {"annotations": {_COMMITTED_ANNOTATION: "true"}}}
        return Changes(patch=[(self.hold, record)] if self.hold and not self.committed else [])

    def resume_flash(self, job: Job, step: Step | NodeStep, deadline: datetime | None) -> Wait:
        """Lets the flash begin. Either the hold or `step`, which is stored first, must say that its Job exists."""
        return Wait(step, _STILL_SUSPENDED, deadline, changes=Changes(patch=[(job, jobs.resume_patch(self.now))]))

    def _wait_for_boot(self, job: Job) -> Wait | End:
        result, seconds = self.result, job.spec.active_deadline_seconds
        if result and result.exit_code in _REBOOT_FAILED:
            return End(Outcome.NOT_DONE, result.last_words)
        assert job.metadata.creation_timestamp
        deadline = job.metadata.creation_timestamp + timedelta(seconds=seconds)
        if self.now >= deadline:
            detail = result.last_words if result else jobs.progress(self.pods)
            return End(Outcome.NOT_DONE, f"the node showed no new boot id in {seconds} s ({detail})")
        return Wait(Step.BOOT, f"waits for the node to return from boot {self.boot_id}", deadline)

    def check(self) -> Wait | End:
        """Asks the node to check the GPUs, and waits for its answer. An exit status of 0 does not prove health."""
        hold = self.hold
        if not (hold and (self.check_requested or hold.ready)):
            return self.wait_for_check(f"NodeHold {self.name} is not Ready for the check")
        if not self.check_requested:
            request = {"spec": {"check": msgspec.to_builtins(self._check_request())}}
            message = f"{self.title} has ended, and a check is requested; if that is refused, a Warning Event says why"
            return self.request_check(message, Changes(patch=[(hold, request)]))
        for report in self.gpu_node.status.holds if self.gpu_node else ():
            if report.uid == hold.metadata.uid and report.check and report.check.id == self.name:
                return self.judge(report.check)
        return self.wait_for_check("the node has not answered the check")

    def request_check(self, message: str, request: Changes) -> Wait | End:
        """The API server may refuse the request for ever, so the check's time includes it."""
        return self.wait_for_check(message, request)

    def _check_request(self) -> Check:
        treatment, since = Treatment.NONE, None
        if self.result and self.result.succeeded and not self.rebooted:
            treatment, since = self.treatment, self.result.ended_at
        return Check(self.name, treatment, since, self.limits.settle, self.limits.check)

    def judge(self, answer: CheckResult) -> Wait | End:
        """Turns the node's answer into the outcome."""
        if answer.passed:
            return End(Outcome.HEALED, answer.message)
        return End(Outcome.NOT_HEALED, f"the health check failed: {answer.message}")

    def wait_for_check(self, message: str, changes: Changes | None = None) -> Wait | End:
        seconds = self.limits.check + self.limits.settle + ANSWER_SECONDS
        return self.wait(Step.CHECK, seconds, message, Outcome.NOT_HEALED, changes)

    def wait(
        self, step: Step | NodeStep, seconds: int, message: str, otherwise: Outcome, changes: Changes | None = None
    ) -> Wait | End:
        """Waits in `step` for up to `seconds`, and then ends with the outcome `otherwise`."""
        deadline = self.began(step) + timedelta(seconds=seconds)
        if self.now >= deadline:
            timeout = f"step {step} timed out after {seconds} s: {message}"
            return End(otherwise, timeout, retry_later=otherwise is Outcome.ABANDONED)
        return Wait(step, message, deadline, changes=changes or Changes())

    def began(self, step: Step | NodeStep) -> datetime:
        return self.since if self.step == step and self.since else self.now

    def describe_hold(self, state: str) -> str:
        blockers = "; ".join(map(str, self.hold.status.blockers[:3])) if self.hold else ""
        return f"{self.title} waits for NodeHold {self.name} to be {state}" + (f": {blockers}" if blockers else "")

    @property
    def started(self) -> bool:
        """Whether the Job may have run. From then on the operation is followed to its end."""
        return self.job is not None or self.committed or self.check_requested

    @property
    def committed(self) -> bool:
        """Whether the hold records a flash. A firmware update needs no such record, because it stores every step."""
        return bool(self.hold and _COMMITTED_ANNOTATION in self.hold.metadata.annotations)

    @property
    def check_requested(self) -> bool:
        """Whether the hold carries this operation's check. A person may have requested another."""
        return bool(self.hold and self.hold.spec.check and self.hold.spec.check.id == self.name)

    @property
    def rebooted(self) -> bool:
        return bool(self.boot_id and self.gpu_node and self.gpu_node.status.boot_id not in ("", self.boot_id))

    @property
    def result(self) -> jobs.Result | None:
        return jobs.result_of(self.job, self.pods, self.now) if self.job else None
