"""Firmware rollouts."""
