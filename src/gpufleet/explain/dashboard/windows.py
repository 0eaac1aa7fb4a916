"""Lists the FleetPolicy's maintenance windows, each with its present or next occurrence. No I/O."""

from datetime import datetime

import msgspec

from gpufleet.api.budgets import Window
from gpufleet.api.fleetpolicy import FleetPolicySpec
from gpufleet.operator.disruption.limits import Limits


class NextWindow(msgspec.Struct):
    """A window with a `problem` never opens, and has no times."""

    field: str
    spec: Window
    start: datetime | None
    end: datetime | None
    is_open: bool = msgspec.field(name="open")
    problem: str


def next_windows(policy: FleetPolicySpec, now: datetime) -> tuple[list[NextWindow], datetime | None]:
    """Returns the windows, with those that need correcting and then the soonest first, and when that list changes."""
    limits, windows = Limits.of(policy, (), now), []
    spans, open_now = limits.spans(now), limits.open_windows(now)
    for index, window in enumerate(policy.windows):
        field, (start, end) = f"spec.windows[{index}]", spans.get(index, (None, None))
        windows.append(NextWindow(field, window, start, end, index in open_now, limits.problems.get(field, "")))
    return sorted(windows, key=lambda window: (not window.problem, window.start or now)), limits.next_change(now)
