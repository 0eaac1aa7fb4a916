"""Asks Prometheus which GPUs are allocated and idle. Nodes export their GPUs' use, and never write it to the API."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from gpufleet.api.errors import FleetError
from gpufleet.explain.dashboard.entries import Entry
from gpufleet.explain.report.hours import FLEET, NODES, RULES_ADVICE, Hours
from gpufleet.explain.report.prometheus import Prometheus
from gpufleet.fleet.model import NodeStatus, State
from gpufleet.fleet.why.finding import counted

IDLE_SINCE = "gpufleet:gpu_idle_since:timestamp_seconds"
# A pod that loads its data is idle for a while too. The page's text for an empty list names this time.
LEAST_IDLE_SECONDS = 600
ANSWER_SECONDS = 20
NO_PROMETHEUS = (
    "Only Prometheus knows which GPUs are idle. Start gpufleet dashboard with --prometheus URL, or set "
    "dashboard.prometheus.url in the chart."
)


class IdleGPUs(NamedTuple):
    # None if it is not known. `note` then says why.
    entries: list[Entry] | None
    note: str = ""


async def read_idle(prometheus: Prometheus, statuses: Mapping[str, NodeStatus], now: float) -> IdleGPUs:
    earlier = now - LEAST_IDLE_SECONDS
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            states = await prometheus.query(f"sum by (state) ({prometheus.select(NODES)})", now)
            idle = await prometheus.query(f"{prometheus.select(IDLE_SINCE)} <= {earlier:.0f}", now)
            reaches_back = idle or await prometheus.query(f"last_over_time({prometheus.select(FLEET)}[1h])", earlier)
    except FleetError as error:
        return IdleGPUs(None, str(error))
    except TimeoutError:
        advice = "Check that it runs, can be reached and is not overloaded."
        return IdleGPUs(None, f"{prometheus.name} has not answered within {ANSWER_SECONDS} s. {advice}")
    if not states:
        return IdleGPUs(None, f"{prometheus.name} has no recent samples of gpufleet's recording rules. {RULES_ADVICE}")
    if not reaches_back:
        lack = f"has recorded gpufleet's rules for less than the last {LEAST_IDLE_SECONDS // 60} minutes"
        return IdleGPUs(None, f"{prometheus.name} {lack}. Wait that long, and check that it does not keep restarting.")

    by_pod: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for series in idle:
        node, uuid, namespace, pod = (series.labels.get(name, "") for name in ("node", "uuid", "namespace", "pod"))
        # Prometheus is a minute or two behind, so the pod may have ended. Or the GPU is another cluster's.
        if node in statuses and any(gpu.uuid == uuid and gpu.state is not State.FREE for gpu in statuses[node].gpus):
            by_pod[namespace, pod, node][uuid] = series.value
    unknown = round(Hours.of("", {series.labels.get("state", ""): series.value for series in states}).unknown)
    note = f"The use of {counted(unknown, 'GPU')} is unknown." if unknown else ""
    return IdleGPUs([_entry(*names, since) for names, since in by_pod.items()], note)


def _entry(namespace: str, pod: str, node: str, since: Mapping[str, float]) -> Entry:
    """Returns the page's entry for one pod. `since` has the time at which each of its idle GPUs became idle."""
    return Entry(
        panel="idle",
        name=f"{namespace}/{pod}/{node}",
        subject=f"pod/{namespace}/{pod}",
        title=pod,
        detail=namespace,
        phase="Idle",
        message=f"{counted(len(since), 'GPU')} on {node}",
        since=datetime.fromtimestamp(max(since.values()), UTC),
        node=node,
        gpus=tuple(sorted(since)),
    )
