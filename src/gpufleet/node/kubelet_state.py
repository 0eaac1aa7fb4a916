"""Reads from the kubelet's own files which claims and devices its pods still use.

The API cannot tell. A pod that is deleted by force leaves it at once, and pods keep the GPUs that a vendor's allocator
gave them after that allocator has gone.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from gpufleet.node.holders import running_pods
from gpufleet.vendors.common.host import Host
from gpufleet.vendors.registry import VENDOR_DRIVERS, gives_gpu_access

# The kubelet keeps it here whatever its root directory is.
DEVICE_CHECKPOINT = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
# The kubelet's state is JSON inside a JSON string, and has each claim's drivers as keys.
_VENDOR_DRIVER = re.compile(rf'"({"|".join(map(re.escape, VENDOR_DRIVERS))})\\?":')


class _Entry(msgspec.Struct):
    pod: str = msgspec.field(name="PodUID")
    resource: str = msgspec.field(name="ResourceName")


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


def kubelet_has(kubelet_dir: Path, claim_uid: str, pod_uids: Iterable[str]) -> bool:
    """Returns whether containers may still use the claim."""
    if any((kubelet_dir / "pods" / uid).exists() for uid in pod_uids):
        return True
    # A pod that joins a shared claim later is known only here. The format is private, so only the UID is looked for.
    with suppress(FileNotFoundError):
        return claim_uid.encode() in (kubelet_dir / "dra_manager_state").read_bytes()
    return False


def vendor_use(host: Path, kubelet_dir: Path, gpu_resources: Sequence[str] = ()) -> str:
    """Returns a message that names a pod which still has a GPU from a vendor's allocator, or "" if none has."""
    try:
        with suppress(FileNotFoundError):
            if found := _VENDOR_DRIVER.search((kubelet_dir / "dra_manager_state").read_text(errors="replace")):
                return f"a pod on this node still has a claim of {found[1]}"
        # The file goes on naming pods that have ended, and one that has completed keeps its directory.
        given = _plugin_pods(host, gpu_resources)
        pods = {uid: name for uid, name in given.items() if (kubelet_dir / "pods" / uid).exists()}
    except (OSError, msgspec.DecodeError) as error:
        return f"the kubelet's record of the devices that it has given out cannot be read: {error}"
    if pods and (running := pods.keys() & running_pods(host)):
        return f"the pod with UID {min(running)} still has {pods[min(running)]} from a device plugin"
    return ""


@cache
def _device_checkpoint(host: Path) -> Path:
    """The kubelet's directory is often an absolute link to another disk. It cannot move while the kubelet runs."""
    machine, (directory, _, name) = Host(host), DEVICE_CHECKPOINT.rpartition("/")
    return machine.mounted(machine.locate(directory) or directory) / name


def _plugin_pods(host: Path, gpu_resources: Sequence[str]) -> dict[str, str]:
    """Returns the GPU resource that a device plugin gave each pod, by the pod's UID."""
    file = _device_checkpoint(host)
    if not os.access(file, os.F_OK):
        return {}
    checkpoint = msgspec.json.decode(file.read_bytes(), type=_Checkpoint)
    return {
        entry.pod: entry.resource
        for entry in checkpoint.data.pod_device_entries or ()
        if gives_gpu_access(entry.resource, gpu_resources)
    }
