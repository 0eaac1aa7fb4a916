"""The NVML reader on a real card, compared with nvidia-smi."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest

from gpufleet.api.names import Vendor
from gpufleet.devices import pci
from gpufleet.devices.pci import PciDevice
from gpufleet.devices.pci_address import normalise
from gpufleet.devices.probe import Probe
from gpufleet.node.attributes import describe, semver

pytestmark = pytest.mark.gpu


@pytest.fixture
def cards():
    query = [
        "nvidia-smi",
        "--query-gpu=pci.bus_id,uuid,name,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ]
    found = subprocess.run(query, capture_output=True, text=True) if shutil.which("nvidia-smi") else None
    if not found or found.returncode:
        pytest.skip("no NVIDIA GPU")
    return {normalise(row[0]): row[1:] for row in csv.reader(found.stdout.splitlines(), skipinitialspace=True)}


async def read(addresses, attach_all):
    probe, devices = Probe(Path("/"), 60), [PciDevice(address, Vendor.NVIDIA, "", "nvidia") for address in addresses]
    try:
        return [each async for each in probe.read(devices, attach_all=attach_all)]
    finally:
        await probe.close()


@pytest.mark.parametrize("attach_all", [True, False])
async def test_readings_agree_with_nvidia_smi(cards, attach_all):
    for device, reading in await read(cards, attach_all):
        uuid, name, mebibytes, version = cards[device.address]
        assert (reading.silence, reading.uuid, reading.model) == ("", uuid, name)
        assert reading.traits.capacity["memory"] >> 20 == int(mebibytes)
        assert Path(reading.device_files[0]).is_char_device()
        published = describe("gpu", device, uuid, name, reading.traits)
        assert published.attributes["driverVersion"].version == semver(version)


async def test_an_address_without_a_gpu_is_missing_from_the_library(cards):
    [(_, reading)] = await read(["fffe:fe:1f.0"], attach_all=True)
    assert [finding.code for finding in reading.findings] == ["missing-from-library"]


def test_the_pci_scan_finds_what_the_driver_has(cards):
    assert {device.address for device in pci.scan(Path("/")) if device.driver == "nvidia"} >= cards.keys()
