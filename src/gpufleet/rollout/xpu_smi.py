"""Intel's resets and reflash, run by xpu-smi in the user's image."""

from gpufleet.api.meta import Manifest
from gpufleet.api.recoveryplan import Firmware, Remedy, XpuSmi
from gpufleet.rollout.arguments import checked_file_name, checked_pci
from gpufleet.rollout.jobs import RESULT_FILE, Program
from gpufleet.rollout.result import MAX_LOG_BYTES

# A flash that is cut short can ruin the card, so nothing that deletes its pod may end it any sooner.
FLASH_GRACE_SECONDS = 3600

# The script is a constant: values arrive as "$@". xpu-smi inherits the ignored signals.
_WRAPPER = f"""\
trap '' TERM INT HUP
output=$("$@" 2>&1)
code=$?
printf '%s\\n' "$output"
printf '%s\\n' "$output" | tail -c {MAX_LOG_BYTES} > {RESULT_FILE}
exit $code
"""
_SYSFS = {"name": "sys", "hostPath": {"path": "/sys", "type": "Directory"}}


def reset_program(tool: XpuSmi, action: Remedy, pci: str) -> Program:
    device = ["-d", checked_pci(pci)]
    arguments = {
        Remedy.SBR: ["config", *device, "--reset"],
        Remedy.SLOT: ["config", *device, "--coldreset", "--force-reset-gpus"],
        Remedy.AMC: ["amc", "--gpureset", *device, "-y"],
    }[action]
    container = _container(tool, arguments) | {"volumeMounts": [{"name": "sys", "mountPath": "/sys"}]}
    return Program(container, pod=_pull_secrets(tool) | {"volumes": [_SYSFS]})


def reflash_program(tool: XpuSmi, firmware: Firmware, pci: str) -> Program:
    file = checked_file_name(firmware.file)
    mounts = {"volumeMounts": [{"name": "update", "mountPath": "/update"}]}
    copy = {
        "name": "copy-firmware",
        "image": firmware.image,
        "imagePullPolicy": tool.pull_policy,
        "command": ["cp", f"/fwupdate/{file}", f"/update/{file}"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    arguments = ["updatefw", "-d", checked_pci(pci), "-t", "FDO", "-f", f"/update/{file}", "-y", "--force"]
    # No size limit on the volume: the kubelet enforces one by killing the pod.
    pod = {"initContainers": [copy | mounts], "volumes": [{"name": "update", "emptyDir": {}}]}
    return Program(_container(tool, arguments) | mounts, FLASH_GRACE_SECONDS, _pull_secrets(tool) | pod)


def _container(tool: XpuSmi, arguments: list[str]) -> Manifest:
    return {
        "image": tool.image,
        "imagePullPolicy": tool.pull_policy,
        "command": ["/bin/sh", "-c", _WRAPPER, "sh"],
        "args": ["xpu-smi", *arguments],
    }


def _pull_secrets(tool: XpuSmi) -> Manifest:
    return {"imagePullSecrets": [{"name": tool.pull_secret}]} if tool.pull_secret else {}
