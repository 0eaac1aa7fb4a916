"""Adds up GPU-hours from the series that the chart's recording rules write.

The rules record how many GPUs are in each state at one moment. The period is cut into steps. In each step, a state's
mean is multiplied by the time that has samples, and what the fleet owns by the whole step. The difference is unknown.
"""

import asyncio
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, pairwise
from statistics import median
from typing import Self

import msgspec

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.names import is_label_key
from gpufleet.explain.report.prometheus import Prometheus
from gpufleet.support.durations import unit_for

FLEET, NODES, PODS = "gpufleet:gpus:owned", "gpufleet:node_gpus:state", "gpufleet:pod_gpus:state"
# The groups for hours in which no pod had the GPU, for pods without the label, and for GPUs that never answered.
NO_POD, NO_LABEL, NO_MODEL = "(no pod)", "(no label)", "(unknown model)"

_STEP_SECONDS = (300, 900, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400)
_MOST_STEPS = 48
_QUERIES_AT_ONCE = 4
RULES_ADVICE = (
    "Install them with the chart's values monitoring.report=true and monitoring.podMonitor=true, and check that "
    "Prometheus scrapes gpufleet's operator. See docs/tasks/report-gpu-hours.md."
)

# Amounts of GPUs or of GPU-hours, each with its group's name and its state.
_Amounts = list[tuple[str, str, float]]


class Hours(msgspec.Struct):
    """GPU-hours. The six states add up to `total`."""

    name: str
    total: float
    busy: float
    idle: float
    free: float
    faults: float
    maintenance: float
    unknown: float

    @classmethod
    def of(cls, name: str, hours: Mapping[str, float]) -> Self:
        """What the known states leave of the state "owned" is unknown."""
        known = {state: max(0, round(hours.get(state, 0), 6)) for state in STATES[:-1]}
        unknown = round(max(0, hours.get("owned", 0) - sum(known.values())), 6)
        return cls(name, round(sum(known.values()) + unknown, 6), unknown=unknown, **known)

    @property
    def by_state(self) -> dict[str, float]:
        return {state: getattr(self, state) for state in STATES}


STATES = Hours.__struct_fields__[2:]


@dataclass(frozen=True)
class Grouping:
    # As the user wrote it, such as label:team.
    name: str
    # The Prometheus label that holds a group's name.
    label: str

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, key = text.strip().partition(":")
        if kind.lower() in ("namespace", "model", "node") and not key:
            return cls(kind.lower(), kind.lower())
        if kind.lower() != "label":
            raise InputError(f"--by takes namespace, model, node or label:KEY, not {text!r}")
        if not is_label_key(key):
            raise InputError(f"--by label:KEY needs the key of a pod's label, and {key!r} cannot be one")
        # This is how kube-state-metrics names a label.
        snake_case = re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"\W", "_", key)).lower()
        return cls(f"label:{key}", f"label_{snake_case}")

    @property
    def of_pods(self) -> bool:
        return self.label not in ("model", "node")

    @property
    def pod_label(self) -> str:
        return self.name.partition(":")[2]


@dataclass(frozen=True)
class Step:
    start: float
    end: float
    # How often the rules ran in it, and how many of its seconds those samples stand for.
    samples: int
    observed: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Accounting:
    total: Hours
    groups: list[Hours]
    # Each is named by the time at which its step starts.
    timeline: list[Hours]
    last_sample: float


async def read_hours(prometheus: Prometheus, grouping: Grouping, start: int, end: int) -> Accounting:
    times = await _sample_times(prometheus, start, end)
    if grouping.pod_label:
        await _require_pod_label(prometheus, grouping, start, end)
    steps, at_once = cut_into_steps(times, start, end), asyncio.Semaphore(_QUERIES_AT_ONCE)

    async def means(step: Step, summed: str, label: str) -> _Amounts:
        if not step.samples:
            return []
        async with at_once:
            found = await prometheus.query(f"sum by (state, {label}) ({summed})", step.end)
        return [(one.labels.get(label, ""), one.labels["state"], one.value / step.samples) for one in found]

    label = "model" if grouping.of_pods else grouping.label
    of_nodes = await asyncio.gather(*(means(step, _sum_over(prometheus, NODES, step), label) for step in steps))
    by_step = list(_hours_of_nodes(steps, of_nodes))
    timeline = [_total(_stamp(step.start), hours) for step, hours in zip(steps, by_step, strict=True)]
    hours = list(chain(*by_step))
    total = _total("total", hours)
    if not total.total:
        raise FleetError("the fleet had no GPUs in this period")
    if grouping.of_pods:
        asked = (means(step, _pods_query(prometheus, grouping, step), grouping.label) for step in steps)
        hours = list(_hours_of_pods(steps, await asyncio.gather(*asked), hours))
    groups = sorted(_by_name(hours), key=lambda group: (group.name == NO_POD, -group.total, group.name))
    return Accounting(total, groups, timeline, times[-1])


def cut_into_steps(times: Sequence[float], start: int, end: int) -> list[Step]:
    """Cuts the period at whole steps of UTC time. `times` are those at which the rules recorded the fleet."""
    size = next((size for size in _STEP_SECONDS if end - start <= size * _MOST_STEPS), _STEP_SECONDS[-1])
    steps, usual = [], _interval(times)
    for first, last in pairwise((start, *range(start - start % size + size, end, size), end)):
        within = times[bisect_right(times, first) : bisect_right(times, last)]
        # The rules' interval may have been changed within the period.
        interval = _interval(within) if len(within) > 10 else usual
        observed = len(within) * interval
        has_gap = not within or last - first - observed >= interval
        steps.append(Step(first, last, len(within), observed if has_gap else last - first))
    return steps


def _interval(times: Sequence[float]) -> float:
    return round(median(later - earlier for earlier, later in pairwise(times)), 3)


def _hours_of_nodes(steps: Sequence[Step], means: Sequence[_Amounts]) -> Iterator[_Amounts]:
    """In a step with no samples, the fleet is taken to own what it owned in the nearest step before it."""
    nearest = next(found for step, found in zip(steps, means, strict=True) if step.samples)
    for step, found in zip(steps, means, strict=True):
        nearest = found if step.samples else nearest
        yield [
            (name or NO_MODEL, state, gpus * (step.seconds if state == "owned" else step.observed) / 3600)
            for name, state, gpus in nearest
        ]


def _hours_of_pods(
    steps: Sequence[Step], means: Sequence[_Amounts], of_fleet: _Amounts
) -> Iterator[tuple[str, str, float]]:
    """Starts with all of the fleet's hours in one group, and moves those of the pods out of it."""
    yield from ((NO_POD, state, hours) for _, state, hours in of_fleet)
    for step, found in zip(steps, means, strict=True):
        for name, state, gpus in found:
            for group, hours in (
                (name or NO_LABEL, gpus * step.observed / 3600),
                (NO_POD, -gpus * step.observed / 3600),
            ):
                yield from ((group, state, hours), (group, "owned", hours))


def _by_name(amounts: Iterable[tuple[str, str, float]]) -> list[Hours]:
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, state, hours in amounts:
        groups[name][state] += hours
    return [Hours.of(name, hours) for name, hours in groups.items()]


def _total(name: str, amounts: _Amounts) -> Hours:
    return next(iter(_by_name((name, state, hours) for _, state, hours in amounts)), Hours.of(name, {}))


def _stamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _sum_over(prometheus: Prometheus, metric: str, step: Step) -> str:
    return f"sum_over_time({prometheus.select(metric)}[{step.seconds:.0f}s])"


def _pods_query(prometheus: Prometheus, grouping: Grouping, step: Step) -> str:
    pods = _sum_over(prometheus, PODS, step)
    if not grouping.pod_label:
        return pods
    # The labels may be scraped a little before or after the pod's GPUs are.
    labels = (
        f"topk by (namespace, pod) (1, max_over_time({_pod_labels(prometheus, grouping)}[{step.seconds + 300:.0f}s]))"
    )
    return f"{pods} * on (namespace, pod) group_left ({grouping.label}) {labels} or on (namespace, pod) {pods}"


def _pod_labels(prometheus: Prometheus, grouping: Grouping) -> str:
    return prometheus.select("kube_pod_labels", f'{grouping.label}!=""')


async def _require_pod_label(prometheus: Prometheus, grouping: Grouping, start: int, end: int) -> None:
    if not await prometheus.query(f"count(last_over_time({_pod_labels(prometheus, grouping)}[{end - start}s]))", end):
        raise FleetError(
            f"{prometheus.name} knows no pod with the label {grouping.pod_label} in this period. It gets labels from "
            f"kube-state-metrics, which needs the flag --metric-labels-allowlist=pods=[{grouping.pod_label}]."
        )


async def _sample_times(prometheus: Prometheus, start: int, end: int) -> list[float]:
    """Returns when the rules recorded the fleet. Raises an error unless their samples reach back to `start`."""
    fleet = prometheus.select(FLEET)
    found = await prometheus.query(f"{fleet}[{end - start}s]", end)
    if len(found) > 1:
        differing = sorted({name for series in found for name, _ in series.labels.items() - found[0].labels.items()})
        raise InputError(
            f"{prometheus.name} has {len(found)} fleets, which differ in the labels {', '.join(differing)}. "
            "Choose one with --match LABEL=VALUE."
        )
    times = [time for series in found for time, _ in series.samples]
    if len(times) < 2:
        raise FleetError(
            f"{prometheus.name} has no samples of gpufleet's recording rules in this period. {RULES_ADVICE}"
        )
    # A gap at the start is unknown time like any other, if there are samples before it.
    starts_late = times[0] - start > 2 * _interval(times)
    if starts_late and not await prometheus.query(f"last_over_time({fleet}[30d])", start):
        held = int(end - times[0])
        unit, size = unit_for(held, at_least=1)
        raise FleetError(
            f"{prometheus.name} has gpufleet's samples only since {_stamp(times[0])}. "
            f"Use --since {held // size}{unit}. "
            "If the rules are older than that, raise Prometheus's retention to get longer periods."
        )
    return times
