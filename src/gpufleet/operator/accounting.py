"""Exports what `gpufleet report` needs from the operator: what the fleet owns, what is out of service, and the faults.

These come from the operator because a node that is dead, or that reboots, cannot report them.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpufleet.api.gpunode import GPU, GPUNode, Incident
from gpufleet.api.health import Health
from gpufleet.api.history import QUARANTINE_SOURCE
from gpufleet.api.nodehold import Priority, Scope
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.model import NOT_READY_PATIENCE, NodeModel
from gpufleet.kube.types.core import Node
from gpufleet.support.clock import Clock

# A fault is exported for this long after its end, so that Prometheus gets it even after an outage of its own.
ENDED_FAULTS_KEPT = timedelta(hours=6)


class Loss(NamedTuple):
    """Why a GPU takes no new work."""

    state: str
    # Whether a pod that still has the GPU can work with it. Then only the rest of the GPU is lost.
    usable: bool


def loss_of(model: NodeModel, gpu: GPU) -> Loss | None:
    faults = [incident for incident in model.incidents_of(gpu) if incident.action.fences]
    holds = [hold for hold in model.holds if hold.withdraws(gpu) or (hold.admitted and hold.scope is Scope.CLOSE)]
    emptied = any(hold.ready and hold.scope is not Scope.CLOSE for hold in holds)
    usable = not emptied and all(incident.degraded for incident in faults)
    # A healthy GPU that is drained for the repair of its neighbour is lost to that fault too.
    if faults or any(hold.spec.priority is Priority.REPAIR for hold in holds):
        return Loss("faults", usable)
    not_offered = gpu.reason and gpu.health is Health.HEALTHY and model.allocating
    return Loss("maintenance", usable) if holds or model.cordoned or not_offered else None


def outage_of(model: NodeModel) -> Incident | None:
    """Returns the incident of a NotReady node. Unlike `model.outage`, it lasts while the node is being repaired."""
    if model.outage or not (model.holds and (outage := replace(model, holds=()).outage)):
        return model.outage
    created = (hold.metadata.creation_timestamp for hold in model.holds if hold.ready)
    return outage if all(time and time > outage.first_seen for time in created) else None


class AccountingMetrics(Collector):
    def __init__(self, fleet: Fleet, clock: Clock) -> None:
        self._fleet, self._clock = fleet, clock
        # When this process learned of each incident, by node.
        self._detected: dict[str, dict[tuple[object, ...], float]] = {}
        fleet.gpu_nodes.subscribe(self._note_incidents)

    def describe(self) -> list[Metric]:
        return []

    def _note_incidents(self, before: GPUNode | None, gpu_node: GPUNode | None) -> None:
        known = self._detected.pop(before.name, {}) if before else {}
        if gpu_node and (keys := [_identity(incident) for incident in self._recent_faults(gpu_node)]):
            self._detected[gpu_node.name] = {key: known.get(key, self._clock.time()) for key in keys}

    def _recent_faults(self, gpu_node: GPUNode) -> list[Incident]:
        status, since = gpu_node.status, self._clock.now() - ENDED_FAULTS_KEPT
        ended = (incident for incident in status.history if incident.cleared_at and incident.cleared_at > since)
        # A quarantine follows from faults, and is not one more.
        return [one for one in (*status.incidents, *ended) if one.action.fences and one.source != QUARANTINE_SOURCE]

    def collect(self) -> Iterator[Metric]:
        fleet, now = self._fleet, self._clock.now()
        if not all(cache.synced.is_set() for cache in (fleet.gpu_nodes, fleet.nodes, fleet.holds)):
            return
        owned = GaugeMetricFamily("gpufleet_owned_gpus", "Each node's GPUs, by model.", labels=["node", "model"])
        labels = ["node", "model", "uuid", "state", "usable"]
        lost = GaugeMetricFamily("gpufleet_gpu_out_of_service", "1 for each GPU that takes no new work.", labels=labels)
        labels = ["node", "part", "fault", "began", "card", "open"]
        detected = GaugeMetricFamily(
            "gpufleet_fault_detected_timestamp_seconds", "When the operator learned of a fault.", labels=labels
        )
        last_open = GaugeMetricFamily(
            "gpufleet_fault_last_open_timestamp_seconds", "When a fault ended, or now if it is open.", labels=labels
        )
        for gpu_node in fleet.gpu_nodes.all():
            node, models = fleet.nodes.get(name := gpu_node.name), [gpu.model for gpu in gpu_node.status.gpus]
            for gpu_model in dict.fromkeys(models):
                owned.add_metric((name, gpu_model), models.count(gpu_model))
            if node and self._is_in_full_service(node, gpu_node):
                continue
            model = NodeModel(name, node, gpu_node, fleet.holds_by_node[name], now=now)
            for gpu in model.gpus:
                if loss := loss_of(model, gpu):
                    lost.add_metric((name, gpu.model, gpu.uuid, loss.state, str(loss.usable).lower()), 1)
            for incident, detected_at in self._faults(model, gpu_node):
                began, is_open = (incident.began or incident.first_seen).timestamp(), incident.cleared_at is None
                values = (name, incident.where, incident.title, f"{began:.3f}", _card(model, incident))
                detected.add_metric((*values, str(is_open).lower()), detected_at)
                last_open.add_metric((*values, str(is_open).lower()), (incident.cleared_at or now).timestamp())
        yield GaugeMetricFamily("gpufleet_fleet_gpus", "All GPUs.", sum(sample.value for sample in owned.samples))
        yield from (owned, lost, detected, last_open)

    def _is_in_full_service(self, node: Node, gpu_node: GPUNode) -> bool:
        """Whether the node has no loss or fault to export. Skipping such nodes keeps a scrape short."""
        name, status = node.name, gpu_node.status
        marked = node.spec.unschedulable or name in self._fleet.holds_by_node or name in self._detected
        return node.ready and not (marked or status.incidents or any(gpu.reason for gpu in status.gpus))

    def _faults(self, model: NodeModel, gpu_node: GPUNode) -> Iterator[tuple[Incident, float]]:
        """Yields each open or recent fault, with the time of its detection."""
        if known := self._detected.get(model.name):
            yield from (
                (one, known[_identity(one)]) for one in self._recent_faults(gpu_node) if _identity(one) in known
            )
        if outage := outage_of(model):
            yield outage, (outage.first_seen + NOT_READY_PATIENCE).timestamp()


def _identity(incident: Incident) -> tuple[object, ...]:
    return incident.where, incident.title, incident.first_seen


def _card(model: NodeModel, incident: Incident) -> str:
    """Names the card by its serial number, which is what its vendor asks for, or else by its UUID."""
    serial = next((gpu.serial for gpu in model.gpus if gpu.uuid == incident.uuid), "")
    return serial or incident.uuid
