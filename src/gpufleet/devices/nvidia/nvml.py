"""Reads NVIDIA GPUs through NVML. Any call here can hang for good, so only the probe's process imports this."""

import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml

from gpufleet.devices.pci_address import normalise
from gpufleet.devices.reading import Finding, MigDevice, Reading, Traits

_ARCHITECTURES = {
    2: "Kepler", 3: "Maxwell", 4: "Pascal", 5: "Volta", 6: "Turing", 7: "Ampere", 8: "Ada Lovelace", 9: "Hopper",
    10: "Blackwell", 13: "Rubin",
}  # fmt: skip
_BRANDS = {
    1: "Quadro", 2: "Tesla", 3: "NVS", 4: "Grid", 5: "GeForce", 6: "Titan", 7: "NvidiaVApps", 8: "NvidiaVPC",
    9: "NvidiaVCS", 10: "NvidiaVWS", 11: "NvidiaCloudGaming", 12: "QuadroRTX", 13: "NvidiaRTX", 14: "Nvidia",
    15: "GeForceRTX", 16: "TitanRTX",
}  # fmt: skip
# NVML's recovery actions. 5 concerns a multi-node memory domain, which no action on this GPU mends.
_RECOVERIES = {1: "reset", 2: "reboot", 3: "drain-p2p", 4: "reset", 6: "reset", 7: "reboot"}
_SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "thermal-slowdown",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power-brake",
}
_ERROR_FINDINGS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: ("nvml", "lost"),
    pynvml.NVML_ERROR_RESET_REQUIRED: ("nvml", "recovery-reset"),
    pynvml.NVML_ERROR_NOT_FOUND: ("inventory", "missing-from-library"),
    pynvml.NVML_ERROR_GPU_NOT_FOUND: ("inventory", "missing-from-library"),
}
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)


def start(library: Path, attach_all: bool) -> str:
    """Returns why NVML cannot be used, or nothing."""
    try:
        # The binding asks for the library by its short name, which the loader then finds already loaded.
        ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
        pynvml.nvmlInitWithFlags(0 if attach_all else pynvml.NVML_INIT_FLAG_NO_ATTACH)
    except (OSError, pynvml.NVMLError) as error:
        return f"NVML does not start: {error}"
    return ""


def addresses() -> Iterator[str]:
    """Of the GPUs that answer. One that does not is found out when it is read by its address."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield normalise(pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByIndex(index)).busId)
        except pynvml.NVMLError:
            continue


def read(address: str) -> Reading:
    try:
        return _describe(pynvml.nvmlDeviceGetHandleByPciBusId(address))
    except pynvml.NVMLError as error:
        if error.value in _ERROR_FINDINGS:
            return Reading(findings=(Finding(*_ERROR_FINDINGS[error.value], f"NVML answers: {error}"),))
        return Reading(silence=f"NVML answers: {error}")


def _optional(call: Callable[..., Any], *arguments: object, absent: tuple[int, ...] = ()) -> Any:
    """None for what this card or driver does not have."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED or error.value in absent:
            return None
        raise


def _describe(handle: object) -> Reading:
    uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    traits = Traits(
        attributes={
            "type": "gpu",
            "uuid": uuid,
            "productName": model,
            "brand": _BRANDS.get(_optional(pynvml.nvmlDeviceGetBrand, handle), "Unknown"),
            "architecture": _ARCHITECTURES.get(_optional(pynvml.nvmlDeviceGetArchitecture, handle), "Unknown"),
        },
        versions={
            "driverVersion": pynvml.nvmlSystemGetDriverVersion(),
            "cudaDriverVersion": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
            "cudaComputeCapability": ".".join(map(str, capability or ())),
        },
        capacity={"memory": memory.total if memory else 0},
    )
    mig_enabled = (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    mig_devices = tuple(_mig_devices(handle, traits)) if mig_enabled else ()
    return Reading(
        traits=traits,
        findings=(*_memory_findings(handle), *_driver_findings(handle)),
        obstacle="MIG is on, and there is no MIG device" if mig_enabled and not mig_devices else "",
        uuid=uuid,
        model=model,
        serial=_optional(pynvml.nvmlDeviceGetSerial, handle) or "",
        device_files=(f"/dev/nvidia{pynvml.nvmlDeviceGetMinorNumber(handle)}",),
        mig_devices=mig_devices,
    )


def _mig_devices(parent: object, whole: Traits) -> Iterator[MigDevice]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        handle = _optional(
            pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index, absent=(pynvml.NVML_ERROR_NOT_FOUND,)
        )
        if handle is None:
            continue
        uuid, size = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetAttributes(handle)
        profile = pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")[2]
        own = {"type": "mig", "uuid": uuid, "parentUUID": whole.attributes["uuid"], "profile": profile}
        capacity = {"memory": size.memorySizeMB << 20, "multiprocessors": size.multiprocessorCount}
        yield MigDevice(uuid, profile, Traits(whole.attributes | own, whole.versions, capacity))


def _memory_findings(handle: object) -> Iterator[Finding]:
    if rows := _optional(pynvml.nvmlDeviceGetRemappedRows, handle):
        # These GPUs can confine an uncorrected error to one program, so the error count alone is no reason to fence.
        _, uncorrectable, pending, failed = rows
        if failed or pending:
            code = "row-remap-failed" if failed else "row-remap-pending"
            yield Finding("nvml", code, f"{uncorrectable} rows remapped for uncorrectable errors")
        return
    if _optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle):
        yield Finding("nvml", "page-retirement-pending", "pages wait to be retired")
    counter = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *counter):
        yield Finding("nvml", "ecc-uncorrected", f"{errors} uncorrected ECC errors since the driver was loaded")


def _driver_findings(handle: object) -> Iterator[Finding]:
    fields = _optional(
        pynvml.nvmlDeviceGetFieldValues,
        handle,
        [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION],
        absent=(pynvml.NVML_ERROR_INVALID_ARGUMENT,),
    )
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and (asked := fields[0].value.uiVal) in _RECOVERIES:
        yield Finding("nvml", f"recovery-{_RECOVERIES[asked]}", f"the recovery action is {asked}")
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
    for bit, code in _SLOWDOWNS.items():
        if reasons & bit:
            yield Finding("nvml", code, f"the clock event reasons are {reasons:#x}")
