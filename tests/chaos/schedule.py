"""Which disturbance comes when. It follows from the seed and the length alone."""

import random
from typing import NamedTuple

# For each disturbance: what it can hit, and the range of its length in seconds.
MENU = {
    "kill": (("operator", "node", "offload", "site", "gate", "hub"), (0, 3)),
    "restart": (("kubelet", "api-server"), (0, 1)),
    "stall": (("operator", "node", "offload", "gate"), (4, 10)),
    "pause": (("operator",), (0, 2)),
}
ROUND_SECONDS = 45
# Past the 90 s after which a silent watch is opened again. Only long runs have room for it.
LONG_STALL_SECONDS = 100


def is_long(seconds):
    """Only a long run has the kinds of work that take minutes."""
    return seconds > ROUND_SECONDS


class Step(NamedTuple):
    at: float
    verb: str
    target: str
    seconds: float
    # Picks among the nodes that have the target.
    choice: int

    def __str__(self):
        return f"at {self.at:6.1f} s: {self.verb} {self.target} (choice {self.choice}) for {self.seconds:.1f} s"


def schedule(seed, seconds):
    """Rounds, each of which has every disturbance once. Those may overlap, and their times count from its start."""
    chance = random.Random(seed)
    span = min(seconds, ROUND_SECONDS)
    rounds = []
    for start in range(0, seconds, span):
        steps = []
        for verb, (targets, lengths) in MENU.items():
            for target in targets:
                at, length = chance.uniform(0, span), chance.uniform(*lengths)
                if verb == "stall" and start + at + LONG_STALL_SECONDS < seconds and chance.random() < 0.1:
                    length = LONG_STALL_SECONDS
                steps.append(Step(at, verb, target, length, chance.randrange(6)))
        rounds.append(sorted(steps))
    return rounds
