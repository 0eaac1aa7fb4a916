"""One control plane for every GPU that a Kubernetes team can reach. Only `gpufleet.api` is for importing."""

__version__ = "0.1.0"
