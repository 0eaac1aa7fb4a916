"""What every benchmark prints: a table, then one line of JSON."""

import json
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpufleet.cli.output import print_table

_STARTED = time.monotonic()


class Figure(NamedTuple):
    """`target` is the most that the ratio may be or, if `absolute`, that `ours` may be. None means it has none."""

    name: str
    ours: float
    baseline: float
    target: float | None
    absolute: bool = False
    # The target is then the least.
    at_least: bool = False

    @property
    def ratio(self) -> float | None:
        return round(self.ours / self.baseline, 2) if self.baseline else None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        limit = self.target * (1 if self.absolute else self.baseline)
        return self.ours >= limit if self.at_least else self.ours <= limit


def say(text: str) -> None:
    """Tells how far a long benchmark has come."""
    print(f"{time.monotonic() - _STARTED:4.0f} s  {text}", file=sys.stderr, flush=True)


def print_figures(figures: Sequence[Figure]) -> None:
    verdicts = {True: "met", False: "MISSED", None: "-"}
    rows, results = [], {}
    for each in figures:
        ours, baseline = round(each.ours, 2), round(each.baseline, 2)
        bound = f"{'ours' if each.absolute else 'ratio'} {'>=' if each.at_least else '<='}"
        target = "-" if each.target is None else f"{bound} {each.target:g}"
        rows.append((each.name, ours, baseline, each.ratio or "-", target, verdicts[each.met]))
        results[each.name] = {
            "ours": ours,
            "baseline": baseline,
            "ratio": each.ratio,
            "target": each.target,
            "met": each.met,
        }
    print_table(("FIGURE", "OURS", "BASELINE", "RATIO", "TARGET", "RESULT"), rows)
    print(json.dumps(results))
