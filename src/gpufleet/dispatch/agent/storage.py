"""The volumes that the agent adds to pods."""

from gpufleet.api.meta import Manifest
from gpufleet.dispatch.agent.writes import manifest

MODEL_VOLUME = "model-data"
MODEL_MOUNTS = tuple({"name": MODEL_VOLUME, "mountPath": f"/config/{each}"} for each in ("models", "resources"))
TASK_DIRECTORY = "/var/task"
SHARED_CLAIM = "gpufleet-shared"
READ_ONLY_PREFIX = "ro-pvc-"


def claim(name: str, class_name: str, size: object, access: str) -> Manifest:
    spec = {"storageClassName": class_name, "accessModes": [access], "resources": {"requests": {"storage": size}}}
    return manifest("v1", "PersistentVolumeClaim", name, spec=spec)


def containers_of(pod: Manifest) -> list[Manifest]:
    return [*(pod.get("initContainers") or ()), *pod["containers"]]


def mount_everywhere(pod: Manifest, volume: Manifest, *paths: str) -> None:
    """Replaces the pod's volume of that name. A container that has something else at a path keeps it."""
    pod["volumes"] = [*(each for each in pod.get("volumes") or () if each["name"] != volume["name"]), volume]
    for container in containers_of(pod):
        mounts = container.get("volumeMounts") or []
        taken = {each["mountPath"] for each in mounts}
        container["volumeMounts"] = mounts + [
            {"name": volume["name"], "mountPath": at} for at in paths if at not in taken
        ]


def mount_models(pod: Manifest, cache: str) -> None:
    """The cache's read-only claim or, with none, a directory for an init container to fill."""
    source: Manifest = {"emptyDir": {}}
    if cache:
        source = {"persistentVolumeClaim": {"claimName": READ_ONLY_PREFIX + cache, "readOnly": True}}
    mount_everywhere(pod, {"name": MODEL_VOLUME, **source}, *(each["mountPath"] for each in MODEL_MOUNTS))


def mount_shared(pod: Manifest) -> None:
    mount_everywhere(pod, {"name": SHARED_CLAIM, "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}, TASK_DIRECTORY)
