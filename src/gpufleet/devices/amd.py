"""AMD GPUs, from sysfs."""

from pathlib import Path

from gpufleet.devices.pci import PciDevice, device_directory, drm_files, read_attribute
from gpufleet.devices.reading import Reading, Traits

COMPUTE_DEVICE = "/dev/kfd"


def read(host: Path, device: PciDevice) -> Reading:
    directory = device_directory(host, device.address)
    files = drm_files(directory)
    if not files:
        return Reading(silence="amdgpu has made no DRM device for it")
    model = read_attribute(directory / "product_name") or f"AMD GPU {device.device_id}"
    compute, memory = (
        read_attribute(directory / f"current_{part}_partition").lower() for part in ("compute", "memory")
    )
    attributes: dict[str, str | int | bool] = {
        "type": "amdgpu",
        "deviceID": device.device_id,
        "productName": model,
        "partitionProfile": f"{compute}_{memory}" if compute and memory else "",
    }
    if device.numa_node is not None:
        attributes["numaNode"] = device.numa_node
    capacity = {
        "memory": int(read_attribute(directory / "mem_info_vram_total") or 0),
        "computeUnits": _compute_units(host, files),
    }
    unique_id = read_attribute(directory / "unique_id")
    return Reading(
        traits=Traits(attributes, {"driverVersion": read_attribute(host / "sys/module/amdgpu/version")}, capacity),
        uuid=f"GPU-{unique_id}" if unique_id.strip("0") else "",
        model=model,
        serial=read_attribute(directory / "serial_number"),
        device_files=files,
        resets_with_others=(directory / "xgmi_hive_info").exists(),
        obstacle=_obstacle(host, compute),
    )


def _obstacle(host: Path, compute_partition: str) -> str:
    if compute_partition not in ("", "spx", "unknown"):
        return f"compute partition mode {compute_partition.upper()} is not supported"
    return "" if (host / COMPUTE_DEVICE.lstrip("/")).exists() else f"{COMPUTE_DEVICE} is missing"


def _compute_units(host: Path, files: tuple[str, ...]) -> int:
    for file in host.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        words = read_attribute(file).split()
        properties = dict(zip(words[::2], words[1::2], strict=False))
        if f"/dev/dri/renderD{properties.get('drm_render_minor')}" in files:
            return int(properties.get("simd_count", 0)) // max(1, int(properties.get("simd_per_cu", 1)))
    return 0
