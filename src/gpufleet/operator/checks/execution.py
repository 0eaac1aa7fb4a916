"""Takes one run through its steps: hold the GPUs, run the test, judge its output, and release. It does no I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from gpufleet.api.checks import INCIDENT_SOURCE, CardResult, GPUCheck, GPUCheckRun, GPUCheckRunStatus, RunPhase
from gpufleet.api.gpunode import Trigger
from gpufleet.api.nodehold import NodeHold, Scope, Treatment
from gpufleet.api.repair import Outcome, Step
from gpufleet.kube.types import manifests
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions import jobs
from gpufleet.operator.actions.engine import ANSWER_SECONDS, Changes, End, Limits, Operation, Wait
from gpufleet.operator.checks import objects
from gpufleet.operator.checks.outputs import NoVerdict, read_output
from gpufleet.operator.checks.rules import NodeView, in_use, reason_to_yield
from gpufleet.operator.checks.verdicts import MAX_MESSAGE, judge

CREATE_JOB_SECONDS = 120
# How long the kubelet may take to hand over a finished test's output.
READ_OUTPUT_SECONDS = 60
LOG_LINES, LOG_CHARACTERS = 10, 1000


@dataclass
class Parts:
    """The objects that exist for one run."""

    hold: NodeHold | None = None
    claim: ResourceClaim | None = None
    job: Job | None = None
    pods: list[Pod] = field(default_factory=list)

    def ended_pod(self) -> Pod | None:
        """Returns the pod whose test has exited by itself, so that its output can be read."""
        for pod in self.pods:
            result = jobs.result_of_pod(pod)
            if pod.finished and not pod.deleting and result.started and result.exit_code is not None:
                return pod
        return None


@dataclass(kw_only=True)
class Execution(Operation):
    """The engine's steps up to the Job's end. The test's output then takes the place of the node's own check."""

    run: GPUCheckRun
    definition: GPUCheck
    namespace: str
    claim: ResourceClaim | None
    allocating: bool
    has_output: bool

    @property
    def by_claim(self) -> bool:
        return self.hold.spec.scope is Scope.DEVICES if self.hold else self.allocating

    def obstacle(self) -> Wait | End | None:
        if not self.node:
            return End(Outcome.ABANDONED, "the node is gone")
        if self.hold is None:
            create = Changes(create=[objects.hold_manifest(self.run, self.by_claim)])
            return Wait(Step.QUEUE, self.describe_hold("admitted"), changes=create)
        if not self.hold.admitted and in_use(self.hold):
            # The hold would stay queued for as long as the pods run, and this node's other runs with it.
            return self.wait(Step.DRAIN, self.limits.drain, self.describe_hold("admitted"), Outcome.ABANDONED)
        if self.hold.ready and self.by_claim and not self.halt and not (self.claim and self.claim.devices):
            create = Changes(create=[] if self.claim else [objects.claim_manifest(self.run, self.namespace)])
            message = "the test waits for its ResourceClaim; if it is refused, a Warning Event says why"
            return self.wait(Step.ACTION, self.limits.create_job, message, Outcome.ABANDONED, create)
        return None

    def job_manifest(self) -> manifests.Job:
        return objects.job_manifest(self.run, self.definition.spec, self.namespace, self.by_claim)

    def wait_for_job(self) -> Wait | End | None:
        if self.has_output:
            return None
        result = self.result
        if result is None:
            return super().wait_for_job()
        if result.started and result.exit_code is not None:
            message = "the kubelet has not handed over the test's output"
            return self.wait(Step.CHECK, READ_OUTPUT_SECONDS, message, Outcome.FAILED)
        # A Job that timed out has no pod left to say why, such as an image that could not be pulled.
        earlier = "" if result.log or self.pods else f" (before that, {self.run.status.message})"
        return End(Outcome.NOT_DONE, result.last_words + earlier)

    def check(self) -> Wait | End:
        return End(Outcome.HEALED) if self.has_output else self.wait_for_job() or End(Outcome.NOT_DONE, "no output")

    def verdict(
        self, status: GPUCheckRunStatus, output: bytes, code: int, others: Sequence[GPUCheckRun]
    ) -> GPUCheckRunStatus:
        """Returns the run's last status, or raises `NoVerdict`. `others` are the check's other runs."""
        return _judged(status, self.definition, output, code, others, self.now)


def current_run(view: NodeView) -> GPUCheckRun | None:
    """Returns the run whose turn it is. A node runs one test at a time, since two could slow each other down."""
    unfinished = (run for run in view.runs if not (run.finished or run.spec.partners))
    return min(unfinished, key=lambda run: (not run.status.gpus, run.order), default=None)


def advance(
    run: GPUCheckRun,
    view: NodeView,
    parts: Parts,
    namespace: str,
    output: bytes | None,
    fleet: Iterable[GPUCheckRun],
    steps: Callable[..., Execution] = Execution,
) -> tuple[GPUCheckRunStatus, Changes]:
    """Returns the run's next status, and the writes to make once that is stored.

    `output` is that of `parts.ended_pod()`, if it could be read. `fleet` has the runs of all nodes.
    """
    status, check, now = run.status, view.checks.get(run.spec.check), view.now

    def end(phase: RunPhase, message: str) -> tuple[GPUCheckRunStatus, Changes]:
        return ended(status, phase, message, now), Changes()

    if check is None:
        return end(RunPhase.COULD_NOT_RUN, f"there is no GPUCheck {run.spec.check}")
    if (check.spec.pairs is None) != (run.spec.pair is None):
        return end(RunPhase.COULD_NOT_RUN, wrong_number_of_nodes(check))
    if output is None and (reason := _reason_to_cancel(run, view, parts)):
        return end(RunPhase.CANCELLED, reason)
    if (first := current_run(view)) and first.name != run.name:
        return replace(status, phase=RunPhase.WAITING, message=f"GPUCheckRun {first.name} goes first"), Changes()
    if not status.gpus:
        # Where gpufleet does not hand out the GPUs, it cannot give a test only some of them.
        devices = run.spec.devices if view.allocating else ()
        chosen = (gpu for gpu in view.testable(check) if not devices or gpu.pci in devices)
        gpus = tuple(CardResult(gpu.pci, gpu.uuid, gpu.serial, gpu.model) for gpu in chosen)
        if run.spec.requests and not {gpu.pci for gpu in gpus}.issuperset(run.spec.devices):
            # Its end would send a GPU to work untested. The requests get new runs once their GPUs can be tested.
            return run.status, Changes(release=[run])
        if not gpus:
            return end(RunPhase.COULD_NOT_RUN, "the check is for none of these GPUs, or they have another fault")
        status = replace(status, gpus=gpus)
    if parts.job is None:
        status = replace(status, recipe=check.spec.recipe)
    execution = steps(
        name=objects.name_of(run),
        title="the test",
        limits=Limits(check.spec.wait_seconds, CREATE_JOB_SECONDS, 0, 0),
        treatment=Treatment.NONE,
        step=status.step,
        since=status.since,
        now=now,
        halt=view.halt,
        node=view.node,
        gpu_node=view.gpu_node,
        hold=parts.hold,
        job=parts.job,
        pods=parts.pods,
        run=replace(run, status=status),
        definition=check,
        namespace=namespace,
        claim=parts.claim,
        allocating=view.allocating,
        has_output=output is not None,
    )
    step = execution.advance()
    if isinstance(step, Wait):
        step.changes.owner = run
        phase = RunPhase.RUNNING if parts.job else RunPhase.WAITING
        since = status.since if step.step == status.step else now
        status = replace(status, phase=phase, message=step.message, since=since, deadline=step.deadline)
        return replace(status, step=Step(step.step)), step.changes
    if output is None or (pod := parts.ended_pod()) is None:
        return end(RunPhase.COULD_NOT_RUN, step.message)
    others = [other for other in fleet if other.spec.check == check.name and other.name != run.name]
    lines = output[-4 * LOG_CHARACTERS :].decode(errors="replace").strip().splitlines()
    status = replace(status, log="\n".join(lines[-LOG_LINES:])[-LOG_CHARACTERS:])
    try:
        return execution.verdict(status, output, jobs.result_of_pod(pod).exit_code or 0, others), Changes()
    except NoVerdict as error:
        return end(RunPhase.COULD_NOT_RUN, str(error))


def wrong_number_of_nodes(check: GPUCheck) -> str:
    needs = "runs between pairs: name two or more nodes" if check.spec.pairs else "has no `pairs`: name one node"
    return f"GPUCheck {check.name} {needs}"


def _reason_to_cancel(run: GPUCheckRun, view: NodeView, parts: Parts) -> str:
    if run.spec.dismissed:
        return "a person dismissed it"
    if (parts.job or run.status.step in (Step.DRAIN, Step.ACTION)) and (parts.hold is None or parts.hold.deleting):
        return "its NodeHold was released"
    if view.held_as_dead and parts.hold and parts.hold.ready:
        return "the node does not answer, and its repair goes first"
    if run.spec.trigger is not Trigger.SCHEDULE:
        return ""
    return view.halt.message if view.halt and not parts.job else reason_to_yield(view, run)


def ended(status: GPUCheckRunStatus, phase: RunPhase, message: str, now: datetime) -> GPUCheckRunStatus:
    message = message[: 2 * MAX_MESSAGE]
    return replace(status, phase=phase, message=message, step=None, since=None, deadline=None, finished_at=now)


def _judged(
    status: GPUCheckRunStatus, check: GPUCheck, output: bytes, code: int, others: Sequence[GPUCheckRun], now: datetime
) -> GPUCheckRunStatus:
    reports = read_output(check.spec.preset, output, code, status.gpus)
    status = replace(status, gpus=judge(check, status.gpus, reports, others))
    if failed := [f"{gpu.pci}: {gpu.failures[0].message}" for gpu in status.gpus if gpu.failures]:
        return ended(status, RunPhase.FAILED, "; ".join(failed), now)
    for gpu in status.gpus:
        if not gpu.tested:
            why = reports[gpu.pci].obstacle or "the figure that failed before is missing" if gpu.pci in reports else ""
            return ended(status, RunPhase.COULD_NOT_RUN, f"{gpu.pci}: {why or 'the test gave no result'}", now)
    return ended(replace(status, log=""), RunPhase.PASSED, "every GPU passed", now)


def clean_up(run: GPUCheckRun | None, view: NodeView, parts: Parts) -> tuple[Changes, datetime | None]:
    """Removes what a finished or deleted run has left. Also returns when to look again if nothing changes.

    The hold goes last: after the test's pod, and after the node has fenced the GPUs that failed. A dead node ends
    no pod, and the hold of its repair, which waits for this one, keeps the GPUs from work.
    """
    if parts.job:
        if not parts.job.deleting:
            return Changes(cancel=[parts.job]), None
        if jobs.RECORD_FINALIZER in parts.job.metadata.finalizers:
            return Changes(recorded=[parts.job]), None
    if (parts.job or not all(pod.finished for pod in parts.pods)) and not view.held_as_dead:
        return Changes(), None
    if run and run.status.finished_at and not run.spec.dismissed and parts.hold:
        incidents = view.gpu_node.status.incidents if view.gpu_node else ()
        fenced = {each.pci for each in incidents if (each.source, each.code) == (INCIDENT_SOURCE, run.spec.check)}
        limit = run.status.finished_at + timedelta(seconds=ANSWER_SECONDS)
        if view.now < limit and any(gpu.failures and gpu.pci not in fenced for gpu in run.status.gpus):
            return Changes(), limit
    return Changes(release=[item for item in (parts.claim, parts.hold) if item and not item.deleting]), None
