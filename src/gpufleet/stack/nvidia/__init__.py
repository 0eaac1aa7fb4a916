"""NVIDIA's operands."""
