"""Failures that a person can act on. A command prints their message, with no traceback."""


class FleetError(Exception):
    """The work could not be done. Exit status 1."""


class InputError(FleetError):
    """What the user gave is wrong. Exit status 2."""
