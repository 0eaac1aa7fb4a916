"""GPUs that pods reach over the network."""
