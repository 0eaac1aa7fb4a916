"""Resets an NVIDIA GPU with the host's own nvidia-smi, which matches its driver."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpufleet.api.errors import FleetError
from gpufleet.devices.nvidia.driver import find_driver
from gpufleet.rollout.host.transcript import Transcript


def reset(host_root: Path, pci: str, transcript: Transcript) -> None:
    driver = find_driver(host_root)
    if not driver:
        raise FleetError(f"there is no NVIDIA driver below {host_root}")
    programs = (Path(directory, "nvidia-smi") for directory in ("usr/bin", "bin", "usr/sbin"))
    program = next((each for each in programs if os.path.lexists(driver.root / each)), None)
    if not program:
        raise FleetError(f"there is no nvidia-smi below {driver.root}")
    # In a whole system it finds its own C library and the persistence daemon's socket.
    if os.path.lexists(driver.root / "bin/sh"):
        _reset(lambda *arguments: transcript.run("/" / program, *arguments, "-i", pci, root=driver.root), transcript)
        return
    # GKE and Talos have only a folder of the driver's files. Any C library among them would not suit our loader.
    with tempfile.TemporaryDirectory() as libraries:
        Path(libraries, "libnvidia-ml.so.1").symlink_to(driver.library)
        run = partial(transcript.run, driver.root / program, environment={"LD_LIBRARY_PATH": libraries})
        _reset(lambda *arguments: run(*arguments, "-i", pci), transcript)


def _reset(smi: Callable[..., str], transcript: Transcript) -> None:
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
