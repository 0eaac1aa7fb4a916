"""Ties each pooled GPU to its pods, in the metric that nodes export for their own."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpufleet.api.lease import GPULease


class LeaseMetric(Collector):
    def __init__(self, leases: Callable[[], Iterable[GPULease]]) -> None:
        self._leases = leases

    def describe(self) -> list[Metric]:
        """Nothing, so that registering does not collect."""
        return []

    def collect(self) -> Iterator[Metric]:
        # A set, as a claim has a lease for each of its nodes. `node` is where the GPU is, not the pod.
        uses = {
            (uuid, server.node, lease.spec.claim.namespace, pod, lease.spec.claim.name)
            for lease in self._leases()
            for server in lease.spec.servers
            for uuid in server.gpus
            for pod in [each.name for each in lease.spec.consumers] or [""]
        }
        labels = ["uuid", "node", "namespace", "pod", "claim"]
        family = GaugeMetricFamily("gpufleet_gpu_pod", "1 for each pod that a GPU is prepared for.", labels=labels)
        for each in sorted(uses):
            family.add_metric(each, 1)
        yield family
