"""Turns a message into a WorkloadRequest, hands it back, or sets it aside."""

import contextlib
from collections.abc import Callable
from http import HTTPStatus

import structlog

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.meta import Metadata
from gpufleet.api.workload import Form, WorkloadRequest, WorkloadRequestSpec, WorkloadType
from gpufleet.dispatch.agent import metrics
from gpufleet.dispatch.agent.caches import Caches
from gpufleet.dispatch.agent.cluster import Cluster
from gpufleet.dispatch.agent.hub import Hub
from gpufleet.dispatch.agent.inbox import Delivery, Inbox, at_best
from gpufleet.dispatch.agent.instance_types import node_count
from gpufleet.dispatch.agent.labels import AGENT, FINALIZER
from gpufleet.dispatch.agent.set_aside import set_aside
from gpufleet.dispatch.messages import Message, Termination, decode, duration_seconds, request_name
from gpufleet.kube.client import ApiError
from gpufleet.kube.controller import now

# ICMS refuses an acknowledgement that comes later.
STALE_SECONDS = 30 * 60

_log = structlog.get_logger()


def request_for(message: Message) -> WorkloadRequest:
    """Only ids and counts are taken from the message, as the rest may hold credentials."""
    if isinstance(message, Termination):
        ids = tuple(sorted(set(message.instance_ids)))
        spec = WorkloadRequestSpec(
            WorkloadType.TERMINATION, message.request_id, tenant=message.nca_id, instance_ids=ids
        )
        return WorkloadRequest(metadata=Metadata(request_name(message.request_id, "", *ids)), spec=spec)
    launch, function, task = message.launch_specification, message.function_details, message.task_details
    spec = WorkloadRequestSpec(
        type=WorkloadType.TASK if task else WorkloadType.FUNCTION,
        request_id=message.request_id,
        message_batch_id=message.message_batch_id,
        tenant=message.nca_id,
        instance_count=message.instance_count or 1,
        gpu=message.gpu,
        instance_type=message.instance_type_name or message.instance_type,
        gpus=message.requested_gpu_count or 1,
    )
    spec.nodes = node_count(spec.instance_type)
    if launch.helm_chart or any(each.artifact_type == "HELM_CHART" for each in message.launch_artifacts):
        spec.form = Form.CHART
    elif message.launch_artifacts:
        spec.form = Form.ARTIFACTS
    if function:
        spec.workload_id, spec.version_id = function.function_id, function.function_version_id
    if task:
        spec.workload_id = task.task_id
        # A duration that cannot be read is refused later, when there is a request to tell the hub about.
        with contextlib.suppress(InputError):
            spec.max_queued_seconds = duration_seconds(launch.max_queued_duration, "maxQueuedDuration")
            spec.max_runtime_seconds = duration_seconds(launch.max_runtime_duration, "maxRuntimeDuration")
    name = request_name(message.request_id, message.message_batch_id)
    return WorkloadRequest(metadata=Metadata(name, finalizers=(FINALIZER,)), spec=spec)


class Intake:
    def __init__(self, caches: Caches, cluster: Cluster, inbox: Inbox, hub: Hub, wake: Callable[[str], None]) -> None:
        self._caches = caches
        self._cluster = cluster
        self._inbox = inbox
        self._hub = hub
        self._wake = wake

    def wants_creations(self, gpu: str = "") -> bool:
        """Our hub would rather have a batch back at once than have it wait here."""
        if self._hub.ours:
            return True
        return not self._cluster.why_closed() and (not gpu or self._cluster.room(gpu).available > 0)

    async def take(self, delivery: Delivery) -> None:
        try:
            result = await self._take(delivery)
        except FleetError as error:
            _log.warning("cannot take a message, which will come again", error=str(error))
            await at_best(delivery.release)
            result = "failed"
        metrics.processed.labels(result).inc()

    async def _take(self, delivery: Delivery) -> str:
        try:
            request = request_for(decode(delivery.body))
        except InputError as error:
            await set_aside(self._caches, delivery.body, str(error))
            await at_best(delivery.delete)
            return "set-aside"
        name, spec = request.name, request.spec
        if name in self._inbox or self._caches.requests.get(name):
            self._inbox.hold(name, spec, delivery)
            self._wake(name)
            return "duplicate"
        # Nothing is awaited between this check and the hold, which is what counts the GPUs as taken.
        if spec.type is not WorkloadType.TERMINATION and (reason := self._cluster.why_not(spec)):
            return await self._turn_down(delivery, spec, reason)
        self._inbox.hold(name, spec, delivery)
        request.metadata.labels = {AGENT: self._caches.workloads}
        try:
            await self._caches.client.create(WorkloadRequest, request.manifest())
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                self._inbox.drop(name)
                raise
        return "stored"

    async def _turn_down(self, delivery: Delivery, spec: WorkloadRequestSpec, reason: str) -> str:
        expired = (now() - delivery.sent_at).total_seconds() > (spec.max_queued_seconds or STALE_SECONDS)
        if not (self._hub.ours or expired):
            await at_best(delivery.release)
            return "released"
        _log.info("handing a batch back", request=spec.request_id, reason=reason)
        await self._hub.hand_back(spec, reason, expired=expired)
        await at_best(delivery.delete)
        return "handed-back"
