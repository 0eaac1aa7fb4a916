"""One node's flash on the engine: its hold, its Job, and the release afterwards. These are pure functions.

Nothing that Kubernetes does by itself may end a flash or run it twice. So the Job has no owner, deadline or time to
live. It is created suspended, and resumed only after the update's status says that it exists.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from gpufleet.api.firmware import (
    FAILURE_ANNOTATION,
    LOG_ANNOTATION,
    UPDATE_LABEL,
    GPUFirmwareUpdate,
    NodeAtWork,
    NodeStep,
    failure_of,
)
from gpufleet.api.meta import Manifest, Metadata, is_true
from gpufleet.api.names import GROUP, bounded_name, digest
from gpufleet.api.nodehold import NodeHold, NodeHoldSpec, Priority, Scope, Treatment
from gpufleet.api.repair import Outcome
from gpufleet.kube.types import manifests
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions import jobs
from gpufleet.operator.actions.engine import REMOVED_BY_FORCE, Changes, End, Limits, Operation, Wait
from gpufleet.operator.firmware import script
from gpufleet.operator.firmware.view import View

FEATURE = "firmware"
# On an update and its holds, for as long as a flash may run.
AT_WORK_FINALIZER = f"{GROUP}/firmware-at-work"
_UNCHECKED = "the update was removed by force, so nothing has checked this flash"


class Flash(Operation):
    """The flash of one node. With `stopped`, it may end but not begin. With `awaits_canary`, it only drains."""

    CREATING, RUNNING, WITHOUT_JOB = NodeStep.PREPARE, NodeStep.FLASH, Outcome.NOT_DONE

    def __init__(
        self, update: GPUFirmwareUpdate, entry: NodeAtWork, view: View, stopped: bool, awaits_canary: bool = False
    ) -> None:
        self.awaits_canary = awaits_canary
        self.update, self.entry, self.view, self.stopped = update, entry, view, stopped
        self.timeouts = timeouts = update.spec.timeouts
        super().__init__(
            name=work_name(update, entry.node),
            title="the flash",
            limits=Limits(
                timeouts.drain_seconds, timeouts.start_seconds, timeouts.check_seconds, timeouts.settle_seconds
            ),
            treatment=Treatment.REFLASH,
            step=entry.step,
            since=entry.since,
            now=view.now,
            halt=view.halt,
            node=view.nodes.get(entry.node),
            gpu_node=view.gpu_nodes.get(entry.node),
            hold=view.holds.get(entry.node),
            job=view.jobs.get(entry.node),
            pods=view.pods.get(entry.node, ()),
        )
        self.pod = max(
            self.pods, key=lambda pod: (jobs.result_of_pod(pod).succeeded, jobs.has_begun(pod)), default=None
        )

    @property
    def started(self) -> bool:
        return self.entry.step.committed or bool(self.pods)

    @property
    def result(self) -> jobs.Result | None:
        if self.pod:
            return jobs.result_of_pod(self.pod) if all(map(jobs.has_ended, self.pods)) else None
        return jobs.Result(True, "Complete") if self.job and is_true(self.job.status.conditions, "Complete") else None

    @property
    def log(self) -> str:
        if self.hold and failure_of(self.hold):
            return self.hold.metadata.annotations.get(LOG_ANNOTATION, "")
        return self.result.log if self.result else ""

    def advance(self) -> Wait | End:
        return End(Outcome.FAILED, failure) if (failure := failure_of(self.hold)) else super().advance()

    def obstacle(self) -> Wait | End | None:
        view, node = self.view, self.entry.node
        if self.update.deleting:
            return End(Outcome.ABANDONED, "the update was deleted")
        if not view.targets(self.update.spec, node):
            return End(Outcome.ABANDONED, "the node is gone, or no longer matches")
        if self.stopped:
            return Wait(NodeStep.STOPPED)
        if upgrade := view.upgrades.get(node):
            # An upgrade validates the GPUs after its drain's hold has gone, which is just when ours would be Ready.
            return self.wait(NodeStep.YIELD, self.limits.drain, f"NodeHold {upgrade.name}", Outcome.ABANDONED)
        if trouble := view.trouble(node):
            # This step has no hold, so that a repair can have the node.
            return self.wait(NodeStep.UNFIT, self.timeouts.ready_seconds, trouble, Outcome.ABANDONED)
        return Wait(NodeStep.QUEUE, self.halt.message) if self.halt else None

    def describe_hold(self, state: str) -> str:
        # The status lists a whole wave, so this is kept short.
        first = self.hold.status.blockers[0] if self.hold and self.hold.status.blockers else None
        return f"{first.reason}: {first.kind} {first.name}" if first else ""

    def start(self) -> Wait | End:
        if self.awaits_canary and not self.job:
            return Wait(NodeStep.QUEUE, "it was drained with the canary's job, and waits for the canary")
        return self._wait_for_pod() if self.job and not self.job.deleting else super().start()

    def job_manifest(self) -> manifests.Job:
        update, node, settings = self.update, self.entry.node, self.view.settings
        pod = jobs.action_pod(node, script.program(update, self.view.targets(update.spec, node)), settings)
        (container,) = pod["containers"]
        container["name"] = jobs.FLASH_CONTAINER
        if secret := update.spec.amc_credentials_secret:
            container["env"] = [
                {"name": f"AMC_{key.upper()}", "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
                for key in ("username", "password")
            ]
        job = jobs.action_job(self.name, settings.namespace, _labels(update), pod)
        # This keeps the pod's exit status readable, whoever deletes the pod.
        job["spec"]["template"]["metadata"]["finalizers"] = [jobs.RECORD_FINALIZER]
        return job

    def wait_for_job(self) -> Wait | End | None:
        entry, pod, result = self.entry, self.pod, self.result
        begun = entry.step is NodeStep.FLASH or bool(pod and jobs.has_begun(pod))
        if pod and not result:
            return self._wait_for_flash() if begun else self._wait_for_pod()
        if result and result.succeeded:
            return None
        if not begun and entry.step is NodeStep.CANCEL and (pod or has_settled(self.job, self.now)):
            return End(Outcome.NOT_DONE if entry.overdue else Outcome.ABANDONED, entry.message)
        if pod and result:
            if not begun and (result.refused or _copy_failed(pod)):
                return End(Outcome.NOT_DONE, f"the flash did not start: {result.summary}")
            if result.exit_code == script.WRONG_VERSION:
                return End(Outcome.FAILED, "a GPU does not report the version")
            return End(Outcome.FAILED, f"the flash failed: {result.summary}")
        if begun or not self.job or is_true(self.job.status.conditions, "Failed"):
            return End(Outcome.FAILED, REMOVED_BY_FORCE)
        return self._wait_for_pod()

    def request_check(self, message: str, request: Changes) -> Wait:
        """A request that is refused for long makes the node overdue. It stays held, and the request is repeated."""
        entry = self.entry
        flashed = self.result.ended_at if self.result and self.result.ended_at else entry.since
        deadline = max(flashed, entry.since) + timedelta(seconds=self.timeouts.start_seconds)
        # The stored deadline shows that it has been tried. An operator that was down has not been refused.
        overdue = self.now >= deadline and entry.deadline == deadline
        step = NodeStep.CHECK if entry.step is NodeStep.CHECK else NodeStep.FLASH
        return Wait(step, message, deadline, overdue, request)

    def _wait_for_pod(self) -> Wait:
        """Resumes the Job and waits for the flash to begin, or cancels it."""
        entry, job, now = self.entry, self.job, self.now
        patience = timedelta(seconds=self.timeouts.start_seconds)
        if entry.step is NodeStep.CANCEL:
            # Only the kubelet can tell that no flash has begun, so the node stays held while the kubelet is silent.
            deadline = entry.since + patience
            return Wait(NodeStep.CANCEL, entry.message, deadline, entry.overdue or now >= deadline)
        if self.stopped or not job or job.deleting or not (self.hold and self.hold.ready):
            return Wait(NodeStep.CANCEL, "it was stopped before its flash began")
        if resumed := jobs.resumed_at(job):
            wait = Wait(NodeStep.START, jobs.progress(self.pods), resumed + patience)
        elif self.halt:
            return Wait(NodeStep.START, self.halt.message)
        else:
            # The time does not count from the step's beginning, which may lie before a freeze.
            deadline = (entry.step is NodeStep.START and entry.deadline) or now + patience
            wait = self.resume_flash(job, NodeStep.START, deadline)
        if wait.deadline and now >= wait.deadline:
            return Wait(NodeStep.CANCEL, f"no start in {self.timeouts.start_seconds} s: {wait.message}", overdue=True)
        return wait

    def _wait_for_flash(self) -> Wait:
        deadline = self.began(NodeStep.FLASH) + timedelta(seconds=self.timeouts.flash_seconds)
        if self.now < deadline:
            return Wait(NodeStep.FLASH, deadline=deadline)
        return Wait(NodeStep.FLASH, "it has overrun its time, and is left to end", deadline, overdue=True)


def _copy_failed(pod: Pod) -> bool:
    ends = (container.state.terminated for container in pod.status.init_container_statuses)
    return any(end and end.finished_at and end.exit_code for end in ends)


def work_name(update: GPUFirmwareUpdate, node: str) -> str:
    """Returns the name of the node's hold and of its Job, which must fit in a label."""
    return bounded_name(f"{update.name}-{node}".replace(".", "-"), digest(update.metadata.uid, node), 63)


def _labels(update: GPUFirmwareUpdate) -> dict[str, str]:
    return {jobs.ACTION_LABEL: FEATURE, UPDATE_LABEL: update.metadata.uid}


def hold_for(update: GPUFirmwareUpdate, node: str) -> NodeHold:
    return NodeHold(
        metadata=Metadata(name=work_name(update, node), labels=_labels(update), finalizers=(AT_WORK_FINALIZER,)),
        spec=NodeHoldSpec(
            node=node,
            owner=f"{FEATURE}/{update.name}",
            # The vendor's tool opens every card, and a management controller serves several.
            scope=Scope.GPUS,
            reason=f"firmware update {update.name}",
            priority=Priority.ROLLOUT,
            group=next((entry.group for entry in update.status.working if entry.node == node), None),
            deadline_seconds=update.spec.timeouts.drain_seconds,
        ),
    )


def failure_patch(message: str, log: str) -> Manifest:
    return {
        "metadata": {"annotations": {FAILURE_ANNOTATION: message, LOG_ANNOTATION: log}},
        "spec": {"reason": f"its firmware update failed: {message}"},
    }


def has_settled(job: Job | None, now: datetime) -> bool:
    """Returns whether the Job can no longer create a pod."""
    if not job:
        return True
    deleted_at = job.metadata.deletion_timestamp
    return deleted_at is not None and (not jobs.resumed_at(job) or now >= deleted_at + jobs.POD_LAG)


def hold_changes(update: GPUFirmwareUpdate | None, view: View, node: str, step: NodeStep | None) -> Changes:
    """Creates the hold that the node's stored step needs, and releases what is left over: Job, then pod, then hold.

    It uses only live objects and stored status, so it is right after any crash or deletion.
    """
    hold, job, pods = view.holds.get(node), view.jobs.get(node), view.pods.get(node, ())
    changes, failed = Changes(owner=update), bool(failure_of(hold))
    wants_hold = step not in (None, NodeStep.STOPPED, NodeStep.YIELD, NodeStep.UNFIT)
    if update and wants_hold and not hold:
        changes.create.append(hold_for(update, node).manifest())
    if (step and step.committed) or (node in view.nodes and not all(map(jobs.has_ended, pods))):
        unwanted = step is NodeStep.CANCEL or not (step or any(map(jobs.has_begun, pods)))
        if job and unwanted and not job.deleting:
            changes.cancel.append(job)
        return changes
    unrecorded = [pod for pod in pods if jobs.RECORD_FINALIZER in pod.metadata.finalizers]
    if hold and not (update or failed) and (flashed := next(filter(jobs.has_begun, unrecorded), None)):
        return replace(changes, patch=[(hold, failure_patch(_UNCHECKED, jobs.result_of_pod(flashed).log))])
    if job and not (failed or job.deleting or step is NodeStep.PREPARE):
        return replace(changes, release=[job])
    if job and jobs.RECORD_FINALIZER in job.metadata.finalizers:
        if not (failed or (job.deleting and pods) or has_settled(job, view.now)):
            return changes
        changes.recorded.append(job)
    changes.recorded += unrecorded
    if hold and failed:
        changes.unprotect.append(hold)
    elif hold and (hold.deleting or not wants_hold):
        changes.release.append(hold)
    return changes


def is_released(view: View) -> bool:
    """Returns whether all that is left, which is only the holds of failed nodes, can do without the update."""
    recording = (*view.jobs.values(), *(pod for pods in view.pods.values() for pod in pods))
    return not any(jobs.RECORD_FINALIZER in item.metadata.finalizers for item in recording) and all(
        failure_of(hold) and AT_WORK_FINALIZER not in hold.metadata.finalizers for hold in view.holds.values()
    )
