"""The agent's metrics, under NVCA's names, so that its dashboards keep working."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gpufleet import __version__
from gpufleet.dispatch.agent.settings import Settings

_own = CollectorRegistry()
_common: dict[str, str] = {}


def gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"nvca_{name}", description, labels, registry=_own)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"nvca_{name}", description, labels, registry=_own)


type_capacity = gauge("instance_type_capacity", "Instances that the healthy GPUs hold.", "instance_type")
type_allocatable = gauge("instance_type_allocatable", "Instances that would fit now.", "instance_type")
type_unschedulable = gauge("instance_type_unschedulable", "Instances lost to faults and closed nodes.", "instance_type")
gpu_nodes = gauge("gpu_node_total_count", "Nodes with GPUs.")
unclassified_nodes = gauge("gpu_node_unclassified_count", "Nodes with GPUs whose model nothing names.")
mode = gauge("maintenance_mode_state", "1 for the mode in force.", "mode")
workloads = gauge("scheduler_workload_count", "Instances that have not ended.", "scheduler_name")
event_queue = gauge("event_queue_length", "Requests that wait to be reconciled.")
event_errors = _counter("event_error", "Reconciles of a request that failed.")
event_latency = Histogram("nvca_event_process_latency", "Seconds to reconcile a request.", registry=_own)
dequeued = _counter("queue_message_dequeued", "Messages received.", "queue_type")
processed = _counter("queue_message_processed", "Messages by what became of them.", "result")
batch_size = Histogram("nvca_queue_dequeue_batch_size", "Messages in one receipt.", buckets=(1, 5, 10), registry=_own)
crashes = _counter("container_crash", "Containers that exited with an error.")
restarts = _counter("container_restart", "Containers that were started again.")
pull_issues = _counter("image_pull_issue", "Instances that ended because an image could not be pulled.")
results = _counter("workload_result", "Instances that ended, by cause.", "workload_type", "cause")
upstream = _counter("upstream_request", "Requests to the hub. Status 0 is no answer.", "operation", "http_status")
cache_results = _counter("model_cache_result", "Requests that asked for a model cache.", "result")
cache_populated = _counter("model_cache_populate", "Model caches that were filled.")
cache_reused = _counter("model_cache_reuse", "Requests that found their model cache ready.")
cache_reclaimed = _counter("model_cache_reclaimed", "Idle model caches that were removed.")


def set_common_labels(settings: Settings) -> None:
    _common.update(
        nvca_nca_id=settings.nca_id,
        nvca_cluster_name=settings.cluster_name or settings.cluster_id,
        nvca_cluster_group=settings.cluster_group,
        nvca_version=__version__,
    )


class _WithCommonLabels(Collector):
    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        for family in (*_own.collect(), *_api_requests()):
            family.samples = [each._replace(labels=each.labels | _common) for each in family.samples]
            yield family


def _api_requests() -> Iterator[Metric]:
    totals = {"success": 0.0, "failure": 0.0}
    for family in REGISTRY.restricted_registry(["gpufleet_api_requests_total"]).collect():
        for sample in family.samples:
            totals["success" if sample.labels["code"].startswith("2") else "failure"] += sample.value
    for result, total in totals.items():
        yield CounterMetricFamily(
            f"nvca_k8s_api_{result}", f"Requests to the API server that ended in {result}.", total
        )


REGISTRY.register(_WithCommonLabels())
