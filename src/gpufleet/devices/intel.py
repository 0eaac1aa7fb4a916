"""Intel GPUs, from sysfs."""

from pathlib import Path

from gpufleet.devices.pci import PciDevice, device_directory, drm_files, read_attribute
from gpufleet.devices.reading import Finding, Reading, Traits

_MODELS = {
    "0x56c0": ("Flex 170", "Data Center Flex"),
    "0x56c1": ("Flex 140", "Data Center Flex"),
    "0x0bd5": ("Max 1550", "Data Center Max"),
    "0x0bda": ("Max 1100", "Data Center Max"),
    "0x56a0": ("A770", "Arc"),
    "0x56a1": ("A750", "Arc"),
    "0xe20b": ("B580", "Arc"),
    "0xe211": ("B60", "Arc Pro"),
}
_WHOLE_GPU_MILLICORES = 1000


def read(host: Path, device: PciDevice) -> Reading:
    directory = device_directory(host, device.address)
    # xe creates this file only on entering the mode.
    if (directory / "survivability_mode").exists():
        return Reading(findings=(Finding("intel", "survivability", "sysfs shows survivability mode"),))
    files = drm_files(directory)
    if not files:
        return Reading(silence=f"{device.driver} has made no DRM device for it")
    model, family = _MODELS.get(device.device_id, (device.device_id, "Unknown"))
    attributes: dict[str, str | int | bool] = {
        "type": "vf" if device.virtual_function else "gpu",
        "model": model,
        "family": family,
        "driver": device.driver,
        "sriov": read_attribute(directory / "sriov_totalvfs") not in ("", "0"),
        "pciId": device.device_id,
        "pciAddress": device.address,
    }
    capacity = {"memory": _memory_bytes(directory), "millicores": _WHOLE_GPU_MILLICORES}
    versions = {"driverVersion": read_attribute(host / "sys/module" / device.driver / "version")}
    return Reading(
        traits=Traits(attributes, versions, capacity),
        model=f"Intel {family} {model}" if device.device_id in _MODELS else f"Intel GPU {model}",
        device_files=files,
        obstacle="its virtual functions are handed out in its place" if any(directory.glob("virtfn*")) else "",
    )


def _memory_bytes(directory: Path) -> int:
    """Zero where the driver does not say."""
    files = [*directory.glob("tile*/physical_vram_size_bytes"), *directory.glob("drm/card*/lmem_total_bytes")]
    return sum(int(read_attribute(file) or "0", 0) for file in files)
