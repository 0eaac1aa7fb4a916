"""Chooses the unit in which a length of time is written."""

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def unit_for(seconds: float, at_least: int = 2) -> tuple[str, int]:
    """Returns the largest unit that fits `at_least` times into `seconds`, such as ("h", 3600) for 7200."""
    return next(((unit, size) for unit, size in _UNITS if seconds >= at_least * size), ("s", 1))
