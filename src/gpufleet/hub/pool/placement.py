"""Which GPUs a new client gets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.pool.protocol import slots


class Offer(NamedTuple):
    """A GPU that takes new clients."""

    users: int
    host: str
    uuid: str


def shortfall(offers: Sequence[Offer], count: int, target: float) -> str:
    """Why there is no room, if there is none.

    Only the pool's total is limited. The scheduler counts nothing else, so a limit on each GPU would strand claims.
    """
    if count > len(offers):
        return f"it needs {count} distinct GPUs, and hosts offer {len(offers)}"
    used, room = sum(offer.users for offer in offers), slots(len(offers), target)
    return f"it needs {count}, and {used} of {room} slots are in use" if used + count > room else ""


def choose(offers: Sequence[Offer], count: int, target: float) -> list[Offer]:
    """The least shared GPUs of one host, if one has enough that are under the target. Otherwise those of several."""
    by_host: dict[str, list[Offer]] = defaultdict(list)
    for offer in sorted(offers):
        if offer.users < math.ceil(target):
            by_host[offer.host].append(offer)
    if whole := [each for each in by_host.values() if len(each) >= count]:
        # Of equals the fullest, which leaves whole hosts for large claims.
        return min(whole, key=lambda each: (sum(offer.users for offer in each[:count]), len(each)))[:count]
    spread = sorted(offers, key=lambda offer: (offer.users, -len(by_host.get(offer.host, ())), offer))
    return sorted(spread[:count], key=lambda offer: offer.host)
