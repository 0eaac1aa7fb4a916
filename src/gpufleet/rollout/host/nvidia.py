"""Resets an NVIDIA GPU with the host's own nvidia-smi, which matches its driver."""

from contextlib import suppress
from pathlib import Path

from gpufleet.api.errors import FleetError
from gpufleet.devices.nvidia.driver import find_driver
from gpufleet.rollout.host.transcript import Transcript


def reset(host_root: Path, pci: str, transcript: Transcript) -> None:
    driver = find_driver(host_root)
    if not driver:
        raise FleetError(f"there is no NVIDIA driver below {host_root}")
    programs = (driver.root / directory / "nvidia-smi" for directory in ("usr/bin", "bin", "usr/sbin"))
    program = next((each for each in programs if each.is_file()), None)
    if not program:
        raise FleetError(f"there is no nvidia-smi below {driver.root}")

    def smi(*arguments: str) -> str:
        return transcript.run(program, *arguments, "-i", pci, environment=environment)

    environment = {"LD_LIBRARY_PATH": str(driver.library.parent)}
    persistent = False
    # A GPU that cannot answer a query may still take a reset.
    with suppress(FleetError):
        persistent = smi("--query-gpu=persistence_mode", "--format=csv,noheader") == "Enabled"
    try:
        if persistent:
            smi("-pm", "0")
        smi("--gpu-reset")
    finally:
        if persistent:
            try:
                smi("-pm", "1")
            except FleetError as error:
                transcript.say(f"persistence mode may be left off: {error}")
