"""GPUStack."""

from gpufleet.api.meta import Kind, Object
from gpufleet.api.names import API_VERSION


class GPUStack(Object, kw_only=True):
    """One vendor's software for a set of nodes."""

    KIND = Kind(API_VERSION, "GPUStack", "gpustacks")
