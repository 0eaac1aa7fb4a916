"""Pods that NVIDIA's allocators have served. They keep their GPUs after the allocator has gone from the API's view."""

from contextlib import suppress
from pathlib import Path

import msgspec

from gpufleet.api.names import is_gpu_resource
from gpufleet.devices.holders import running_pods

# The kubelet keeps it here whatever its root directory is.
DEVICE_CHECKPOINT = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
_DRA_DRIVER = "gpu.nvidia.com"


class _Entry(msgspec.Struct):
    pod: str = msgspec.field(name="PodUID")
    resource: str = msgspec.field(name="ResourceName")


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


def vendor_use(host: Path, kubelet_dir: Path) -> str:
    """Why the GPUs cannot go to the pool yet, from the kubelet's own files."""
    with suppress(FileNotFoundError):
        if _DRA_DRIVER.encode() in (kubelet_dir / "dra_manager_state").read_bytes():
            return f"a pod on this node still has a claim of {_DRA_DRIVER}"
    # The file goes on naming pods that have ended, and one that has completed keeps its directory.
    pods = {uid for uid in _plugin_pods(host) if (kubelet_dir / "pods" / uid).exists()}
    if pods and (running := pods & running_pods(host)):
        return f"the pod with UID {min(running)} still has a GPU from NVIDIA's device plugin"
    return ""


def _plugin_pods(host: Path) -> set[str]:
    try:
        checkpoint = msgspec.json.decode((host / DEVICE_CHECKPOINT).read_bytes(), type=_Checkpoint)
    except (OSError, msgspec.DecodeError):
        return set()
    entries = checkpoint.data.pod_device_entries or ()
    return {each.pod for each in entries if each.resource.startswith("nvidia.com/") and is_gpu_resource(each.resource)}
