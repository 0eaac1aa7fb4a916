"""GPUFirmwareUpdate."""

from gpufleet.api.meta import Kind, Object
from gpufleet.api.names import API_VERSION


class GPUFirmwareUpdate(Object, kw_only=True):
    """One firmware rollout."""

    KIND = Kind(API_VERSION, "GPUFirmwareUpdate", "gpufirmwareupdates")
