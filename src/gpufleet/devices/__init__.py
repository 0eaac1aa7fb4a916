"""Vendors' hardware and its faults."""
