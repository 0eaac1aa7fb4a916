"""Intel's resets and reflash, run by xpu-smi in the user's image."""

from pathlib import PurePosixPath

from gpufleet.api.meta import Manifest
from gpufleet.api.recoveryplan import Firmware, Remedy, XpuSmi
from gpufleet.rollout.arguments import checked_file_name, checked_pci
from gpufleet.rollout.jobs import FLASH_GRACE_SECONDS, RESULT_FILE, JobSettings, Program
from gpufleet.rollout.result import MAX_LOG_BYTES

# The script is a constant: values arrive as "$@". xpu-smi inherits the ignored signals.
_WRAPPER = f"""\
trap '' TERM INT HUP
output=$("$@" 2>&1)
code=$?
printf '%s\\n' "$output"
printf '%s\\n' "$output" | tail -c {MAX_LOG_BYTES} > {RESULT_FILE}
exit $code
"""


def reset_program(settings: JobSettings, tool: XpuSmi, action: Remedy, pci: str) -> Program:
    device = ["-d", checked_pci(pci)]
    arguments = {
        Remedy.SBR: ["config", *device, "--reset"],
        Remedy.SLOT: ["config", *device, "--coldreset", "--force-reset-gpus"],
        Remedy.AMC: ["amc", "--gpureset", *device, "-y"],
    }[action]
    return Program(_container(tool, arguments), pod=_pod(settings, tool))


def reflash_program(settings: JobSettings, tool: XpuSmi, firmware: Firmware, pci: str) -> Program:
    file = checked_file_name(firmware.file)
    mount = {"name": "update", "mountPath": "/update"}
    copy = {
        "name": "copy-firmware",
        "image": firmware.image,
        "imagePullPolicy": tool.pull_policy,
        "command": ["cp", f"/fwupdate/{file}", f"/update/{file}"],
        "volumeMounts": [mount],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    arguments = ["updatefw", "-d", checked_pci(pci), "-t", "FDO", "-f", f"/update/{file}", "-y", "--force"]
    # No size limit on the volume: the kubelet enforces one by killing the pod.
    pod = _pod(settings, tool, {"name": "update", "emptyDir": {}}) | {"initContainers": [copy]}
    return Program(_container(tool, arguments, mount), FLASH_GRACE_SECONDS, pod)


def _container(tool: XpuSmi, arguments: list[str], *mounts: Manifest) -> Manifest:
    return {
        "image": tool.image,
        "imagePullPolicy": tool.pull_policy,
        "command": ["/bin/sh", "-c", _WRAPPER, "sh"],
        "args": ["xpu-smi", *arguments],
        "volumeMounts": [{"name": "sys", "mountPath": "/sys"}, *mounts],
    }


def _pod(settings: JobSettings, tool: XpuSmi, *volumes: Manifest) -> Manifest:
    sysfs = {"name": "sys", "hostPath": {"path": str(PurePosixPath(settings.host_root, "sys")), "type": "Directory"}}
    secrets = [{"name": tool.pull_secret}] if tool.pull_secret else []
    return {"volumes": [sysfs, *volumes], "imagePullSecrets": secrets}
