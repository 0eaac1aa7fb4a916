"""Builds the Job that runs one program on a node or away from it, and reads its result from cached objects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import PurePosixPath

import msgspec

from gpufleet.api.meta import Manifest, Object
from gpufleet.api.names import GROUP
from gpufleet.kube.types import manifests
from gpufleet.kube.types.pod import ContainerStatus, Pod, Terminated
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.support.kubernetes_messages import rejected_by_kubelet
from gpufleet.vendors.common.host_session import ENDED_AT, NO_PROGRAM, log_tail
from gpufleet.vendors.common.repair_actions import FIRMWARE_COPY, FIRMWARE_SOURCE, HOST_MOUNT, Program, act_program

# A label on each Job, pod and hold. Its value names the feature that made them.
ACTION_LABEL = f"{GROUP}/action"
# A Job is the proof that its action has started, so this keeps it until its result is recorded.
RECORD_FINALIZER = f"{GROUP}/record-result"
# A flash's Job has this in place of a deadline: the seconds in which it should end.
EXPECTED_ANNOTATION = f"{GROUP}/expected-seconds"
# When a flash's Job was resumed.
_RESUMED_ANNOTATION = f"{GROUP}/resumed-at"
# On a Job that runs away from the node that it is for, and on its pod: that node.
TARGET_ANNOTATION = f"{GROUP}/target-node"
ACTION_CONTAINER, FLASH_CONTAINER = "action", "flash"
# An interrupted flash can ruin the card. It ignores SIGTERM, so with this grace period a deleted pod flashes on.
FLASH_GRACE_SECONDS = 365 * 24 * 3600
GRACE_SECONDS = 60
KEEP_SECONDS = 3600
# How long after its deadline and grace period a silent pod is given up on.
SILENCE = timedelta(seconds=60)
# The same for a flash that was cancelled before it began, as far as its kubelet has reported.
FLASH_SILENCE = timedelta(hours=1)
# A pod that was being created while its Job was deleted appears within this time.
POD_LAG = timedelta(seconds=5)

_KEEP_THE_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_READY_FILE = "/tmp/units-stopped"
# The kubelet's reasons for a container that could not start, and for one that it stopped before creating it.
_NEVER_STARTED = ("StartError", "ContainerStatusUnknown")
_LAST_LINES, _LAST_CHARACTERS = 3, 500


def action_pod(
    node: str, program: Program, settings: OperatorSettings, units: Sequence[str] = (), boot_id: str = ""
) -> manifests.PodSpec:
    """Returns the pod that runs `program`. If it has its own image, a sidecar keeps the host's `units` stopped."""
    # A volume has no size limit, because the kubelet enforces one by killing the pod.
    volumes: dict[str, manifests.Volume] = {}

    def mount(path: str, host_path: str = "", kind: str = "Directory") -> manifests.VolumeMount:
        name = PurePosixPath(path).name
        volumes[name] = {"name": name, "emptyDir": {}}
        if host_path:
            source = str(PurePosixPath(settings.host_root, host_path))
            volumes[name] = {"name": name, "hostPath": {"path": source, "type": kind}}
        return {"name": name, "mountPath": path}

    def container(name: str, runs: Program) -> manifests.Container:
        mounts = [mount(path, source, "DirectoryOrCreate") for path, source in runs.directories.items()]
        return {
            "name": name,
            "image": runs.image or settings.image,
            "imagePullPolicy": runs.pull_policy,
            # The kubelet would put a variable's value in place of $(NAME).
            "command": [word.replace("$", "$$") for word in runs.command],
            "args": [word.replace("$", "$$") for word in runs.args],
            "volumeMounts": [mount("/sys", "sys") if runs.image else mount(HOST_MOUNT, "."), *mounts],
            "securityContext": {"privileged": True, "runAsUser": 0},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        }

    main, first = container(ACTION_CONTAINER, program), list[manifests.Container]()
    if program.firmware_image:
        main["volumeMounts"].append(mount(FIRMWARE_COPY))
        first.append(_firmware_copier(program, mount(FIRMWARE_COPY)))
    if program.image and units:
        sidecar = container("stop-units", act_program("stop-units", boot_id, [f"--ready-file={_READY_FILE}"], units))
        sidecar["restartPolicy"] = "Always"
        # The kubelet starts the action only after this passes, and ends the sidecar only after the action.
        sidecar["startupProbe"] = {
            "exec": {"command": ["python3", "-c", f"open({_READY_FILE!r})"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 3600,
        }
        first.append(sidecar)
    runs_gpufleet = bool(units) or not program.image
    secrets = dict.fromkeys([program.pull_secret, *(settings.pull_secrets if runs_gpufleet else ())])
    return {
        "nodeName": node,
        # A full node must still admit it, and memory pressure must not end a flash.
        "priorityClassName": "system-node-critical",
        "restartPolicy": "Never",
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # systemd answers only callers that it can see, and nvidia-smi names the processes that block a reset.
        "hostPID": runs_gpufleet,
        "terminationGracePeriodSeconds": FLASH_GRACE_SECONDS if program.firmware_image else GRACE_SECONDS,
        "imagePullSecrets": [{"name": name} for name in secrets if name],
        "initContainers": first,
        "containers": [main],
        "volumes": list(volumes.values()),
    }


def _firmware_copier(program: Program, destination: manifests.VolumeMount) -> manifests.Container:
    return {
        "name": "copy-firmware",
        "image": program.firmware_image,
        "imagePullPolicy": program.pull_policy,
        "command": ["cp", "-RL", f"{FIRMWARE_SOURCE}/{program.firmware_file}", FIRMWARE_COPY],
        "volumeMounts": [destination],
        # The image's files may belong to any user.
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def action_job(name: str, namespace: str, labels: Mapping[str, str], pod: manifests.PodSpec) -> manifests.Job:
    """Returns a Job that runs `pod` once. It has no owner, deadline or time to live: each could delete its pod.

    The Job of a flash is suspended. It is resumed only once another object records that it exists, so that a Job that
    was removed by force is never taken for one that is yet to be created.
    """
    labels = {**labels, "app.kubernetes.io/name": "gpufleet", "app.kubernetes.io/component": "action"}
    annotations = _KEEP_THE_NODE if _flashes(pod) else {}
    job: manifests.Job = {
        "apiVersion": Job.KIND.api_version,
        "kind": Job.KIND.name,
        "metadata": {"name": name, "namespace": namespace, "labels": labels, "finalizers": [RECORD_FINALIZER]},
        "spec": {
            "backoffLimit": 0,
            "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
        },
    }
    if _flashes(pod):
        job["spec"].update({"suspend": True, "podReplacementPolicy": "Failed"})
    return job


def resume_patch(now: datetime) -> Manifest:
    """Returns the patch that lets a flash begin. It drops a deadline that was set while the Job was suspended."""
    spec = {"suspend": False, "activeDeadlineSeconds": None}
    return {"metadata": {"annotations": {_RESUMED_ANNOTATION: now.isoformat()}}, "spec": spec}


def resumed_at(job: Job) -> datetime | None:
    time = job.metadata.annotations.get(_RESUMED_ANNOTATION)
    return datetime.fromisoformat(time) if time else None


def awaits_resume(job: Job) -> bool:
    """Returns whether the Job is a flash that has never been let run.

    A reflash of the first release has another replacement policy. If someone has suspended one, it may have run.
    """
    return job.spec.suspend and job.spec.pod_replacement_policy == "Failed" and not resumed_at(job)


def keep_away(job: manifests.Job, node: str) -> None:
    """Makes the Job one for `node` that runs on any other node."""
    template = job["spec"]["template"]
    elsewhere: manifests.NodeSelectorTerm = {
        "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [node]}]
    }
    template["spec"]["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}}
    }
    for metadata in (job["metadata"], template["metadata"]):
        metadata["annotations"] = {**metadata.get("annotations", {}), TARGET_ANNOTATION: node}


def target_node(item: Job | Pod) -> str:
    """Returns the node that an action's Job or pod is for."""
    runs_on = item.node if isinstance(item, Job) else item.spec.node_name
    return item.metadata.annotations.get(TARGET_ANNOTATION) or runs_on


def set_lifetime(job: manifests.Job, owner: Object, seconds: int) -> None:
    """Gives the Job an owner, a time to live and a deadline. For a flash the deadline is only recorded."""
    job["metadata"]["ownerReferences"] = [msgspec.to_builtins(owner.as_owner())]
    job["spec"]["ttlSecondsAfterFinished"] = KEEP_SECONDS
    if _flashes(job["spec"]["template"]["spec"]):
        job["metadata"]["annotations"] = {EXPECTED_ANNOTATION: str(seconds)}
    else:
        job["spec"]["activeDeadlineSeconds"] = seconds


def _flashes(pod: manifests.PodSpec) -> bool:
    return pod["terminationGracePeriodSeconds"] == FLASH_GRACE_SECONDS


@dataclass(frozen=True)
class Result:
    """How a Job ended."""

    succeeded: bool
    summary: str
    log: str = ""
    exit_code: int | None = None
    ended_at: datetime | None = None  # by the node's clock
    refused: bool = False  # by the kubelet, so the program never ran
    started: bool = True  # False if the program is known never to have run

    @property
    def last_words(self) -> str:
        """The end of the program's output on one line, or the summary if it wrote nothing."""
        lines = [line.strip() for line in self.log.splitlines() if line.strip() and not line.startswith(ENDED_AT)]
        return "; ".join(lines[-_LAST_LINES:])[-_LAST_CHARACTERS:] or self.summary


def result_of(job: Job, pods: Sequence[Pod], now: datetime) -> Result | None:
    """Returns how the Job ended, or None while its program may still be running."""
    if pods and all(pod.finished for pod in pods):
        return result_of_pod(pods[0])
    for condition in () if pods else job.status.conditions:
        if condition.status == "True" and condition.type in ("Complete", "Failed"):
            complete = condition.type == "Complete"
            return Result(complete, condition.message or condition.type, started=complete or job.status.failed > 0)
    if (limit := give_up_at(job, pods)) and now >= limit:
        summary = "its Job was deleted" if job.deleting else f"no result in time ({progress(pods)})"
        return Result(False, summary, started=any(map(has_begun, pods)) if pods else not awaits_resume(job))
    return None


def result_of_pod(pod: Pod) -> Result:
    """Returns the result of the pod's program or, if that never ran, of the init container that failed."""
    own = _own_container(pod).state.terminated
    earlier = (container.state.terminated for container in pod.status.init_container_statuses)
    end = own or next((end for end in earlier if end and end.exit_code), None)
    if not end:
        succeeded = pod.status.phase == "Succeeded"
        refused = not succeeded and rejected_by_kubelet(pod.status.message)
        return Result(succeeded, pod.status.message or progress([pod]), refused=refused, started=has_begun(pod))
    started = end is own and end.reason not in _NEVER_STARTED and end.exit_code not in NO_PROGRAM
    summary = f"exit {end.exit_code} {end.reason}".strip()
    return Result(not end.exit_code, summary, log_tail(end.message), end.exit_code, _ended_at(end), started=started)


def has_begun(pod: Pod) -> bool:
    """Returns whether the pod's program has started."""
    container = _own_container(pod)
    # The kubelet also reports a container that it never started as terminated, but without times.
    end = container.state.terminated
    ran = container.last_state.terminated or (end and (end.started_at or end.finished_at or not end.exit_code))
    return bool(ran or container.state.running) or pod.status.phase in ("Running", "Succeeded")


def has_ended(pod: Pod) -> bool:
    return pod.finished or _own_container(pod).state.terminated is not None


def flash_due_at(job: Job) -> datetime | None:
    """Returns when the Job should have ended, if it is a flash."""
    seconds = job.metadata.annotations.get(EXPECTED_ANNOTATION)
    return counts_from(job) + timedelta(seconds=int(seconds)) if seconds else None


def give_up_at(job: Job, pods: Sequence[Pod]) -> datetime | None:
    """Returns when to stop waiting for a result. A flash that runs, or could still begin, is never given up."""
    if job.metadata.deletion_timestamp and not pods:
        return job.metadata.deletion_timestamp + POD_LAG
    deadline = counts_from(job) + timedelta(seconds=job.spec.active_deadline_seconds)
    if flash_due_at(job):
        return deadline + FLASH_SILENCE if job.spec.active_deadline_seconds and not any(map(has_begun, pods)) else None
    return deadline + timedelta(seconds=job.spec.template.spec.termination_grace_period_seconds) + SILENCE


def counts_from(job: Job) -> datetime:
    """Returns when the Job's time began. Kubernetes too counts a Job's deadline from when it was resumed."""
    assert job.metadata.creation_timestamp
    return resumed_at(job) or job.metadata.creation_timestamp


def progress(pods: Sequence[Pod]) -> str:
    """Describes what the Job's pod is waiting for."""
    if not pods:
        return "the Job has no pod"
    waiting = next(filter(None, (container.state.waiting for container in pods[0].container_statuses)), None)
    return f"{waiting.reason} {waiting.message}".strip() if waiting else f"its pod is {pods[0].status.phase}"


def _own_container(pod: Pod) -> ContainerStatus:
    """Returns the status of the container that runs the program. An admission webhook may have added others."""
    ours = (status for status in pod.status.container_statuses if status.name in (ACTION_CONTAINER, FLASH_CONTAINER))
    return next(ours, ContainerStatus())


def _ended_at(end: Terminated) -> datetime | None:
    last_line = end.message.strip().rpartition("\n")[2]
    if last_line.startswith(ENDED_AT):
        with suppress(ValueError):
            if (time := datetime.fromisoformat(last_line.removeprefix(ENDED_AT))).tzinfo:
                return time
    return end.finished_at
