"""Resets an AMD GPU through amdgpu's own recovery, which stops and restarts the driver's use of it."""

from pathlib import Path

from gpufleet.api.errors import FleetError
from gpufleet.rollout.host.transcript import Transcript


def reset(host_root: Path, pci: str, transcript: Transcript) -> None:
    device = host_root / "sys/bus/pci/devices" / pci
    # Newer kernels name the directory for the address, and older ones for the card's minor number.
    names = [pci, *(card.name.removeprefix("card") for card in device.glob("drm/card*"))]
    triggers = (host_root / "sys/kernel/debug/dri" / name / "amdgpu_gpu_recover" for name in names)
    try:
        if trigger := next((each for each in triggers if each.exists()), None):
            transcript.say(f"reading {trigger}")
            transcript.say(trigger.read_text().strip())
        else:
            transcript.say(f"debugfs has no amdgpu_gpu_recover; writing to {device / 'reset'}")
            (device / "reset").write_text("1")
    except OSError as error:
        raise FleetError(f"cannot reset {pci}: {error.strerror}") from None
