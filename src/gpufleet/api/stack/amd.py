"""The `amd` section of a GPUStack."""

from gpufleet.api.meta import Model


class AmdStack(Model):
    """The vendor's operands."""
