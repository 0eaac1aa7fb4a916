"""GPUStack: one vendor's software for a set of nodes."""
