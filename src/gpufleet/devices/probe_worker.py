"""The process that talks to drivers: `python -m gpufleet.devices.probe_worker HOST_ROOT`.

Each line of input is a Question, and each line of output its Answer.
"""

import functools
import os
import sys
from pathlib import Path

import msgspec

from gpufleet.api.names import Vendor
from gpufleet.devices import amd, intel
from gpufleet.devices.nvidia.driver import find_driver
from gpufleet.devices.pci import PciDevice
from gpufleet.devices.reading import Reading


class Question(msgspec.Struct):
    device: PciDevice
    attach_all: bool


class Answer(msgspec.Struct):
    reading: Reading
    # Every GPU that the vendor's library knew when it started.
    listed: tuple[str, ...] = ()


@functools.cache
def _start_nvml(host: Path, attach_all: bool) -> tuple[str, tuple[str, ...]]:
    driver = find_driver(host)
    if not driver:
        return "no NVML library on the host matches the loaded driver", ()
    from gpufleet.devices.nvidia import nvml

    problem = nvml.start(driver.library, attach_all)
    return problem, tuple(nvml.addresses()) if attach_all and not problem else ()


def answer(host: Path, question: Question) -> Answer:
    device = question.device
    if device.vendor is not Vendor.NVIDIA:
        return Answer((amd if device.vendor is Vendor.AMD else intel).read(host, device))
    problem, listed = _start_nvml(host, question.attach_all)
    if problem:
        return Answer(Reading(silence=problem))
    from gpufleet.devices.nvidia import nvml

    return Answer(nvml.read(device.address), listed)


def main(host: Path) -> None:
    Path("/proc/self/comm").write_text("gpufleet-probe")
    # A vendor's library may print, so answers get a descriptor of their own.
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        for line in sys.stdin.buffer:
            answers.write(msgspec.json.encode(answer(host, msgspec.json.decode(line, type=Question))) + b"\n")
            answers.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
