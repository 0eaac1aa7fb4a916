"""Lists the FleetPolicy's maintenance windows, each with its present or next occurrence. No I/O."""

from datetime import datetime

import msgspec

from gpufleet.api.budgets import Window
from gpufleet.api.fleetpolicy import FleetPolicySpec
from gpufleet.operator.disruption.limits import Limits
from gpufleet.operator.disruption.windows import Schedule

# A window that is still open after this many of its occurrences is shown without an end.
_MOST_OCCURRENCES = 200


class NextWindow(msgspec.Struct):
    """A window with a `problem` never opens, and has no times. Only an open window that will close has an `end`."""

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
        field, start = f"spec.windows[{index}]", spans[index].start if index in spans else None
        end = _closing(Schedule(window, now), now) if index in open_now else None
        windows.append(NextWindow(field, window, start, end, index in open_now, limits.problems.get(field, "")))
    return sorted(windows, key=lambda window: (not window.problem, window.start or now)), limits.next_change(now)


def _closing(schedule: Schedule, now: datetime) -> datetime | None:
    """Occurrences that touch or overlap are one opening, as for a window on both Saturday and Sunday."""
    moment = now
    for _ in range(_MOST_OCCURRENCES):
        span = schedule.span(moment)
        if span.start > moment:
            return moment
        moment = span.end
    return None
