"""The `nvidia` section of a GPUStack."""

from gpufleet.api.meta import Model


class NvidiaStack(Model):
    """The vendor's operands."""
