"""The whole report, and its figures as text."""

import csv
import io
from datetime import UTC, datetime
from itertools import pairwise

import msgspec

from gpufleet.explain.report.faults import Durations, Faults, read_faults
from gpufleet.explain.report.hours import STATES, Grouping, Hours, read_hours
from gpufleet.explain.report.prometheus import Source, connect
from gpufleet.support.durations import unit_for

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


class Report(msgspec.Struct):
    start: datetime
    end: datetime
    by: str
    total: Hours
    groups: list[Hours]
    timeline: list[Hours]
    faults: Faults

    @property
    def period(self) -> str:
        return f"{self.start:%Y-%m-%d %H:%M} to {self.end:%Y-%m-%d %H:%M} UTC"

    @property
    def step_seconds(self) -> list[float]:
        """The length of each step of the timeline."""
        bounds = (*(datetime.fromisoformat(step.name) for step in self.timeline), self.end)
        return [(end - start).total_seconds() for start, end in pairwise(bounds)]

    def share(self, hours: float) -> str:
        return f"{hours / self.total.total:.1%}"

    def hours_text(self, hours: float) -> str:
        """Writes hours with as many decimals as suit the report's size."""
        return f"{hours:,.{sum(self.total.total < limit for limit in (10_000, 100, 1))}f}"

    def csv(self) -> str:
        """Returns a row for each group. There is no row of totals, so that a column can be summed."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow((self.by, "total", *STATES))
        for group in self.groups:
            name = f"'{group.name}" if group.name.lstrip().startswith(_FORMULA_STARTS) else group.name
            writer.writerow((name, *(f"{hours:.6f}" for hours in (group.total, *group.by_state.values()))))
        return text.getvalue()


async def read_report(source: Source, grouping: Grouping, seconds: int, now: datetime) -> Report:
    end = int(now.timestamp())
    start = end - seconds
    async with connect(source) as prometheus:
        hours = await read_hours(prometheus, grouping, start, end)
        faults = await read_faults(prometheus, start, end, hours.last_sample)
    first, last = (datetime.fromtimestamp(time, UTC) for time in (start, end))
    return Report(first, last, grouping.name, hours.total, hours.groups, hours.timeline, faults)


def duration_text(seconds: float) -> str:
    unit, size = unit_for(seconds)
    return f"{seconds / size:.1f}".removesuffix(".0") + (" min" if unit == "m" else f" {unit}")


def durations_text(durations: Durations) -> str:
    return f"{duration_text(durations.median)} at the median, and {duration_text(durations.longest)} at most"
