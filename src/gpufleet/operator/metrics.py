"""Exports the fleet-wide metrics that the alerts need, from the operator's caches."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.model import NodeModel


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        nodes = GaugeMetricFamily("gpufleet_node_gpus", "GPUs of each node that has any.", labels=["node"])
        for gpu_node in self._fleet.gpu_nodes.all():
            if gpu_node.status.gpus:
                nodes.add_metric([gpu_node.name], len(gpu_node.status.gpus))
        yield nodes
        labels = ["hold", "node", "phase", "reason"]
        overdue = GaugeMetricFamily(
            "gpufleet_hold_overdue", "1 for each hold that is past its deadline.", labels=labels
        )
        for hold in self._fleet.holds.all():
            if hold.status.overdue:
                reason = next((each.reason for each in hold.status.conditions if each.type == "Ready"), "")
                overdue.add_metric([hold.name, hold.spec.node, hold.status.phase or "", reason], 1)
        yield overdue
        yield from self._health()

    def _health(self) -> Iterator[Metric]:
        fleet, labels = self._fleet, ["node", "subject", "source", "code", "action", "severity"]
        incidents = GaugeMetricFamily("gpufleet_incidents", "Open incidents that keep new work off.", labels=labels)
        unknown = GaugeMetricFamily(
            "gpufleet_health_source_unknown", "1 for each health source that cannot be read.", labels=["node", "source"]
        )
        for gpu_node in fleet.gpu_nodes.all():
            status, node = gpu_node.status, fleet.nodes.get(name := gpu_node.name)
            if not status.gpus or (node and node.ready and not (status.incidents or status.unknown_sources)):
                continue
            model = NodeModel(name, node, gpu_node, fleet.holds_by_node[name])
            kinds = Counter(
                (found.subject, found.source, found.code, found.action, "degraded" if found.degraded else "fatal")
                for found in model.incidents
                if found.action.fences
            )
            for kind, count in kinds.items():
                incidents.add_metric([name, *kind], count)
            for source in model.unknown_sources:
                unknown.add_metric([name, source], 1)
        yield from (incidents, unknown)
