"""How long to wait before trying again."""

import random

FIRST_DELAY_SECONDS = 0.05


def backoff_seconds(failures: int, ceiling: float) -> float:
    """Doubles with each failure. The jitter keeps thousands of nodes from retrying in step."""
    return min(FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 30), ceiling) * random.uniform(0.75, 1)
