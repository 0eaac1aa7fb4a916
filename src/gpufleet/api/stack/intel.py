"""The `intel` section of a GPUStack."""

from gpufleet.api.meta import Model


class IntelStack(Model):
    """The vendor's operands."""
