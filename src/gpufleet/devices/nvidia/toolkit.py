"""What a container needs for an NVIDIA GPU, as the NVIDIA Container Toolkit describes it in a CDI spec."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gpufleet.devices.nvidia.driver import Driver
from gpufleet.devices.subprocesses import kill

Edits = dict[str, list[Any]]

_HOST_SPECS = ("run/cdi/nvidia.yaml", "run/cdi/nvidia.json", "etc/cdi/nvidia.yaml", "etc/cdi/nvidia.json")
# The operand's nvidia-ctk is a script that works only in the host's own root; the program is beside it.
_PROGRAMS = ("usr/local/nvidia/toolkit/nvidia-ctk.real", "usr/local/nvidia/toolkit/nvidia-ctk", "usr/bin/nvidia-ctk")
# CUDA needs it, and the toolkit leaves it out until its module has been loaded.
_CUDA_DEVICE = "/dev/nvidia-uvm"
RETRY_SECONDS = 60


def _device_files(edits: Edits) -> list[str]:
    return [node.get("path") for node in edits.get("deviceNodes", ())]


class _SpecDevice(msgspec.Struct, rename="camel"):
    name: str
    container_edits: Edits


class Spec(msgspec.Struct, rename="camel"):
    devices: list[_SpecDevice] = []
    container_edits: Edits = {}

    def edits(self, uuid: str, device_file: str, driver_version: str) -> Edits | None:
        """None unless the spec is current: one from before a reboot or an upgrade could give another GPU."""
        edits = next((device.container_edits for device in self.devices if device.name == uuid), None)
        libraries = (str(mount.get("hostPath")) for mount in self.container_edits.get("mounts", ()))
        if (
            edits
            and device_file in _device_files(edits)
            and _CUDA_DEVICE in _device_files(self.container_edits)
            and any(library.endswith(f".so.{driver_version}") for library in libraries)
        ):
            return edits
        return None


class Toolkit:
    """Keeps `spec` current: the host's own if that covers the devices, or else one from running nvidia-ctk.

    A generated spec is kept in `saved`, a file for this boot, since under a hold it could not be made again.
    """

    def __init__(self, host: Path, saved: Path, timeout_seconds: float) -> None:
        self.spec = Spec()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self.spec = msgspec.json.decode(saved.read_bytes(), type=Spec)
        self._saved = saved
        self.problem = ""
        self._host = host
        self._timeout_seconds = timeout_seconds
        self._inputs: object = None
        self._retry_at = 0.0

    async def refresh(self, driver: Driver, devices: Mapping[str, str], *, may_generate: bool) -> None:
        """`devices` gives the device file for each UUID. Generating opens every GPU."""

        def covered(spec: Spec) -> int:
            return sum(spec.edits(uuid, file, driver.version) is not None for uuid, file in devices.items())

        files = [path for name in _HOST_SPECS if (path := self._host / name).is_file()]
        program = next((path for name in _PROGRAMS if (path := self._host / name).is_file()), None)
        inputs = (driver, devices, program, may_generate, [(file, file.stat().st_mtime_ns) for file in files])
        if inputs == self._inputs and (not self.problem or time.monotonic() < self._retry_at):
            return
        self._inputs, self._retry_at = inputs, time.monotonic() + RETRY_SECONDS
        specs, problems = [], []
        for file in files:
            try:
                specs.append(msgspec.yaml.decode(file.read_bytes(), type=Spec))
            except (OSError, msgspec.DecodeError) as error:
                problems.append(f"/{file.relative_to(self._host)} cannot be read: {error}")
        if max(map(covered, specs), default=0) < len(devices):
            if not program:
                problems.append("install the NVIDIA Container Toolkit")
            elif may_generate:
                try:
                    specs.append(await self._generate(program, driver))
                except (OSError, msgspec.DecodeError) as error:
                    problems.append(f"nvidia-ctk failed: {str(error) or 'it did not finish in time'}")
        # A lost GPU can make nvidia-ctk fail, and the others must not lose their spec over that.
        self.spec = max([*specs, self.spec], key=covered)
        problem = "; ".join(problems) or f"the toolkit's is out of date, or lacks {_CUDA_DEVICE}"
        self.problem = problem if covered(self.spec) < len(devices) else ""

    async def _generate(self, program: Path, driver: Driver) -> Spec:
        device_root = driver.root if (driver.root / "dev/nvidiactl").exists() else self._host
        process = await asyncio.create_subprocess_exec(
            program,
            *("cdi", "generate", "--format=json", "--device-name-strategy=uuid"),
            f"--driver-root={driver.root}",
            f"--dev-root={device_root}",
            f"--nvidia-cdi-hook-path=/{program.parent.relative_to(self._host)}/nvidia-cdi-hook",
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            async with asyncio.timeout(self._timeout_seconds):
                output, errors = await process.communicate()
        finally:
            await kill(process)
        if process.returncode:
            raise OSError(errors.decode(errors="replace").strip()[-300:] or f"exit status {process.returncode}")
        spec = msgspec.json.decode(output, type=Spec)
        for edits in (spec.container_edits, *(device.container_edits for device in spec.devices)):
            for item in (*edits.get("mounts", ()), *edits.get("deviceNodes", ())):
                # The toolkit saw the host below our mount of it; the container runtime sees it at /.
                if (path := Path(item.get("hostPath", ""))).is_relative_to(self._host):
                    item["hostPath"] = str("/" / path.relative_to(self._host))
        shutil.rmtree(self._saved.parent, ignore_errors=True)
        self._saved.parent.mkdir(parents=True)
        self._saved.write_bytes(msgspec.json.encode(spec))
        return spec
