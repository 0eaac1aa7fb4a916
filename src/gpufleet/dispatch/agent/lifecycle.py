"""Decides an instance's next state from its pods, when to give up on it, and what the hub is told. It does no I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.api.meta import Condition, condition
from gpufleet.api.workload import (
    Cause,
    Form,
    Instance,
    InstanceState,
    RequestPhase,
    RequestReason,
    WorkloadRequest,
    WorkloadRequestSpec,
    WorkloadType,
)
from gpufleet.dispatch import protocol
from gpufleet.dispatch.agent.labels import GPUS, SIDECARS
from gpufleet.dispatch.agent.settings import Timeouts
from gpufleet.dispatch.messages import TERMINATE_ACTION
from gpufleet.kube.types.pod import ContainerStatus, Pod
from gpufleet.support.kubernetes_messages import cache_timed_out

NO_FAILURE = ("", Cause.COMPLETED, Cause.TERMINATED_BY_USER)
_SOURCES = {"task": "task_container", "utils": "utils", "init": "init"}
MAX_RESTARTS = 3
MAX_EXCERPT_LINES = 20
MAX_EXCERPT_BYTES = 1024

PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class Ending(NamedTuple):
    """A deadline: the instance ends at `due` with this cause, unless its state changes before then."""

    due: datetime
    cause: Cause
    message: str
    pod: str = ""
    container: str = ""


@dataclass(frozen=True)
class Observation:
    """What exists of one instance."""

    exists: bool
    deleting: bool
    pods: Sequence[Pod]
    lost_pod: str = ""  # a pod of its namespace that nothing will replace
    evicted_by: str = ""


def observed(request: WorkloadRequest, instance: Instance, seen: Observation, now: datetime) -> Instance:
    """Returns a live instance, updated with its pods' nodes and readiness. Any change is marked to be reported."""
    if seen.deleting or not seen.exists:
        return instance
    pods = [pod for pod in seen.pods if not pod.deleting]
    done = {*instance.succeeded_pods, *(pod.name for pod in pods if succeeded(pod))}
    places: Counter[str] = Counter()
    # A Job's pods follow one another on the same GPUs.
    for pod in (pod for pod in pods if request.spec.form is Form.CONTAINER or not succeeded(pod)):
        if pod.spec.node_name and (gpus := pod.metadata.annotations.get(GPUS, "")).isdecimal():
            places[pod.spec.node_name] += int(gpus)
    serves = len(done | {pod.name for pod in pods if pod.ready}) >= request.status.serving_pods
    ips = tuple(filter(None, (pods[0].status.host_ip, pods[0].status.pod_ip))) if pods and serves else instance.ips
    new = replace(instance, gpus_by_node=dict(+places), ips=ips)
    if serves and instance.state is InstanceState.STARTING:
        new = replace(new, state=InstanceState.RUNNING, since=now)
    elif new != instance:
        new.reported = None
    short = not serves and new.state is InstanceState.RUNNING and request.spec.form is not Form.CONTAINER
    new.succeeded_pods = tuple(sorted(done))
    new.short_since = (instance.short_since or now) if short else None
    return new


def next_ending(
    request: WorkloadRequest,
    instance: Instance,
    seen: Observation,
    limits: Timeouts,
    now: datetime,
    *,
    purge_degraded: bool = True,
) -> Ending | None:
    """Returns the first ending that is due, or else the one that will be due first."""
    endings = _endings(request, instance, seen, limits, now)
    found = [ending for ending in endings if purge_degraded or ending.cause is not Cause.DEGRADED]
    for pod in (pod for pod in seen.pods if not pod.deleting and not succeeded(pod)):
        found += _overrun(pod, request.spec, limits)
    return next((ending for ending in found if ending.due <= now), min(found, default=None))


def _endings(
    request: WorkloadRequest, instance: Instance, seen: Observation, limits: Timeouts, now: datetime
) -> Iterator[Ending]:
    spec, status = request.spec, request.status
    if seen.evicted_by:
        yield Ending(now, Cause.MAINTENANCE, f"it was evicted by {seen.evicted_by}")
    if seen.deleting or not seen.exists:
        yield Ending(now, Cause.NOT_FOUND, "something other than the agent deleted it")
    if seen.lost_pod:
        cause = Cause.UTILS_NOT_FOUND if seen.lost_pod == "utils" else Cause.NOT_FOUND
        yield Ending(now, cause, f"its pod {seen.lost_pod} was deleted")
    pods = [pod for pod in seen.pods if not pod.deleting]
    done = [pod for pod in pods if succeeded(pod)]
    if spec.type is WorkloadType.TASK and done and len(instance.succeeded_pods) >= status.finishing_pods:
        names = [container.name for container in _working_containers(done[0])]
        yield Ending(now, Cause.COMPLETED, "", done[0].name, "task" if "task" in names else "".join(names[:1]))
    # In a chart a pod may be a newcomer to a running instance, so there it is the count of ready pods that is timed.
    was_running = instance.state is InstanceState.RUNNING and spec.form is Form.CONTAINER
    for pod in pods:
        yield from _pod_endings(pod, spec, was_running, limits, now)
    too_few = f"fewer than {status.serving_pods} of its pods are ready"
    if instance.short_since:
        yield Ending(_after(instance.short_since, limits.degraded_seconds), Cause.DEGRADED, too_few)
    elif instance.state is InstanceState.STARTING and not pods:
        due = _after(instance.since, spec.max_queued_seconds or limits.scheduling_seconds)
        yield Ending(due, Cause.NO_CAPACITY, "it has no pods: see the Events in its namespace")
    elif instance.state is InstanceState.STARTING and len(pods) < status.serving_pods:
        yield Ending(_after(instance.since, limits.startup_seconds), Cause.DEGRADED, too_few)


def ended(instance: Instance, cause: Cause, message: str, now: datetime, container: str = "") -> Instance:
    return replace(
        instance,
        state=InstanceState.SHUTTING_DOWN,
        since=now,
        cause=cause,
        message=excerpt(message),
        container=container,
        succeeded_pods=(),
        short_since=None,
    )


def phase_of(old: RequestPhase | None, instances: Sequence[Instance]) -> RequestPhase:
    if failed := [instance for instance in instances if instance.cause not in NO_FAILURE]:
        told = all(instance.reported is InstanceState.TERMINATED for instance in failed)
        return RequestPhase.FAILURE_ACKNOWLEDGED if told else RequestPhase.FAILED
    if all(instance.state is not InstanceState.STARTING for instance in instances):
        told = old is RequestPhase.COMPLETION_ACKNOWLEDGED or all(
            instance.reported is instance.state for instance in instances
        )
        return RequestPhase.COMPLETION_ACKNOWLEDGED if told else RequestPhase.COMPLETED
    if old is RequestPhase.INSTANCES_IN_PROGRESS or any(instance.reported for instance in instances):
        return RequestPhase.INSTANCES_IN_PROGRESS
    return RequestPhase.IN_PROGRESS


def readiness(instances: Sequence[Instance], waits: dict[str, Ending], spared: dict[str, Ending]) -> Condition:
    """Returns the condition `Ready`. `spared` are the degraded instances that the settings keep."""
    for name, ending in spared.items():
        message = f"{name}: {ending.message}. It keeps its GPUs until you terminate it, as purgeDegradedWorkers is off."
        return condition("Ready", False, RequestReason.DEGRADED, excerpt(message))
    for instance in instances:
        if instance.state is InstanceState.SHUTTING_DOWN:
            message = (
                f"{instance.id} keeps its GPUs until it is gone. Look for a finalizer or a lost node if this lasts."
            )
            return condition("Ready", False, RequestReason.TERMINATING, message)
    for instance in instances:
        if instance.state is InstanceState.STARTING:
            wait = waits.get(instance.id)
            message = f"{instance.id}: {wait.message}. It ends at {wait.due:%FT%TZ}." if wait else instance.id
            return condition("Ready", False, RequestReason.STARTING, excerpt(message))
    for instance in instances:
        if instance.cause:
            return condition("Ready", False, RequestReason.ENDED, f"{instance.id}: {instance.cause}")
    return condition("Ready", True, RequestReason.RUNNING)


def report_of(request: WorkloadRequest, instance: Instance, log: str = "") -> protocol.InstanceReport:
    task = request.spec.type is WorkloadType.TASK
    report = protocol.InstanceReport(
        protocol.FULFILLED, "starting", "active", "RequestSpotInstancesForTask" if task else "RequestSpotInstances"
    )
    if not instance.live:
        report = report_of_ended(instance.cause)
    if instance.cause and (instance.message or log):
        # The message comes last, as it is the start of an excerpt that is cut.
        source = _SOURCES.get(instance.container, "k8s")
        report.health_info = protocol.HealthInfo(excerpt(f"{log.rstrip()}\n{instance.message}".strip()), source)
    return replace(
        report,
        instance_state=instance.state.value,
        instance_ips=instance.ips,
        message_batch_id=request.spec.message_batch_id,
        gpus_by_node=instance.gpus_by_node,
    )


def report_of_ended(cause: str) -> protocol.InstanceReport:
    """Returns the report of an instance that has ended."""
    if cause == Cause.TERMINATED_BY_USER:
        return protocol.InstanceReport(cause, "terminated", "closed", TERMINATE_ACTION)
    failure = "" if cause == Cause.COMPLETED else cause
    return protocol.InstanceReport(
        protocol.TERMINATED_BY_SERVICE, "terminated", "closed", TERMINATE_ACTION, cause, failure
    )


def _after(start: datetime, seconds: float) -> datetime:
    return start + timedelta(seconds=seconds)


def excerpt(text: str) -> str:
    """Returns the end of the text, within the hub's limits."""
    lines = "\n".join(text.rstrip().splitlines()[-MAX_EXCERPT_LINES:])
    return lines.encode()[-MAX_EXCERPT_BYTES:].decode(errors="ignore")


def succeeded(pod: Pod) -> bool:
    """Returns whether a pod has done its work. One that always restarts has this phase too, if its node shuts down."""
    if pod.spec.restart_policy == "Always":
        return False
    if SIDECARS in pod.metadata.annotations and (working := _working_containers(pod)):
        return all(container.state.terminated and container.state.terminated.exit_code == 0 for container in working)
    return pod.status.phase == "Succeeded"


def _working_containers(pod: Pod) -> list[ContainerStatus]:
    sidecars = pod.metadata.annotations.get(SIDECARS, "").split(",")
    return [container for container in pod.status.container_statuses if container.name not in sidecars]


def evicted(pod: Pod) -> bool:
    target = pod.condition("DisruptionTarget")
    return target.status == "True" and target.reason == "EvictionByEvictionAPI"


def _pod_endings(
    pod: Pod, spec: WorkloadRequestSpec, was_running: bool, limits: Timeouts, now: datetime
) -> Iterator[Ending]:
    """Yields the ways in which a pod may end its instance, the most specific first."""
    status = pod.status
    created = pod.metadata.creation_timestamp or now
    started = status.start_time or created
    if succeeded(pod):
        return
    if status.phase == "Failed" and status.reason:
        cause = Cause.ADMISSION if status.reason == "UnexpectedAdmissionError" else Cause.FAILED
        yield Ending(created, cause, f"{status.reason}: {status.message}", pod.name)
    for container in pod.container_statuses:
        for seconds, cause, message in _container_faults(pod, container, limits):
            due = _after(started, seconds) if seconds else created
            yield Ending(due, cause, f"container {container.name} {message}", pod.name, container.name)
    if status.phase == "Failed":
        yield Ending(created, Cause.FAILED, status.message or "the pod failed", pod.name)
    elif status.phase == "Succeeded":
        yield Ending(created, Cause.FAILED, status.message or "the pod was stopped, and will not run again", pod.name)
    elif not pod.spec.node_name:
        why = pod.condition("PodScheduled").message or "no scheduler has answered"
        due = _after(created, spec.max_queued_seconds or limits.scheduling_seconds)
        yield Ending(due, Cause.NO_CAPACITY, f"the pod is not scheduled: {why}", pod.name)
    elif pod.condition("Initialized").status == "False":
        stuck = next((container.name for container in status.init_container_statuses if not container.ready), "")
        yield Ending(
            _after(started, limits.init_seconds), Cause.INIT_STUCK, "the pod is not initialised", pod.name, stuck
        )
    elif not pod.ready:
        unready = next((container.name for container in status.container_statuses if not container.ready), "")
        if was_running:
            lost = pod.condition("Ready").last_transition_time or created
            yield Ending(
                _after(lost, limits.degraded_seconds), Cause.DEGRADED, "the pod is no longer ready", pod.name, unready
            )
        else:
            due = _after(started, limits.startup_seconds)
            yield Ending(due, Cause.DEGRADED, "the pod has not become ready", pod.name, unready)


def _container_faults(pod: Pod, container: ContainerStatus, limits: Timeouts) -> Iterator[tuple[float, Cause, str]]:
    waiting, ended = container.state.waiting, container.state.terminated
    if waiting and waiting.reason in PULL_REASONS:
        yield limits.image_pull_seconds, Cause.IMAGE_PULL, f"has no image: {waiting.reason}: {waiting.message}"
    if waiting and waiting.reason in ("CreateContainerError", "CreateContainerConfigError"):
        patience = limits.image_pull_seconds if cache_timed_out(waiting.message) else 0
        yield patience, Cause.CREATE_CONTAINER, f"cannot be created: {waiting.message}"
    crashed = ended and ended.exit_code != 0
    if ended and crashed and pod.spec.restart_policy == "Never":
        yield 0, Cause.DEGRADED, f"exited with status {ended.exit_code} ({ended.reason})"
    # Restarts add up over a long life, so only a container that is down now is in a loop.
    if container.restart_count >= MAX_RESTARTS and (crashed or (waiting and waiting.reason == "CrashLoopBackOff")):
        cause = Cause.INIT_RESTART_LOOP if container in pod.status.init_container_statuses else Cause.RESTART_LOOP
        yield limits.restart_loop_seconds, cause, f"has restarted {container.restart_count} times"


def _overrun(pod: Pod, spec: WorkloadRequestSpec, limits: Timeouts) -> Iterator[Ending]:
    containers = pod.status.container_statuses
    runs = ((container.state.running or container.state.terminated, container.name) for container in containers)
    starts = [(run.started_at, name) for run, name in runs if run and run.started_at]
    if spec.max_runtime_seconds and starts:
        # A utils container ends the task itself, and needs time to upload its results.
        grace = limits.runtime_grace_seconds if any(container.name == "utils" for container in containers) else 0
        start, name = min(starts)
        message = f"the task ran longer than its limit of {spec.max_runtime_seconds} s"
        yield Ending(_after(start, spec.max_runtime_seconds + grace), Cause.DEGRADED, message, pod.name, name)
