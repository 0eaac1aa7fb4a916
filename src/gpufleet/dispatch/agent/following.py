"""Follows a request's instances once they are created: it observes them, ends them and reports them to the hub."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from gpufleet.api.workload import Cause, Form, Instance, InstanceState, WorkloadRequest
from gpufleet.dispatch.agent import lifecycle
from gpufleet.dispatch.agent.cluster import Cluster
from gpufleet.dispatch.agent.hub_client import Hub
from gpufleet.dispatch.agent.labels import INSTANCE, ids_of, request_of
from gpufleet.dispatch.agent.lifecycle import Ending, Observation
from gpufleet.dispatch.agent.model_cache import VolumeClaim
from gpufleet.dispatch.agent.pods import READ_ONLY_PREFIX, SHARED_CLAIM
from gpufleet.dispatch.agent.writes import all_of
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.kube.types.core import Namespace
from gpufleet.kube.types.pod import Pod
from gpufleet.support.http import HttpError
from gpufleet.support.kubernetes_messages import waits_for_a_volume

MAX_LOG_BYTES = 256 * 1024

# The instances that must end whatever their health, each with a cause and a message.
Stops = dict[str, tuple[Cause, str]]


class Follower:
    """A restart loses nothing that it keeps in memory: the next comparison with the hub finds it again."""

    def __init__(self, cluster: Cluster, hub: Hub, wake_request: Callable[[str], None]) -> None:
        self._cluster = cluster
        self._client = cluster.client
        self._hub = hub
        self._wake_request = wake_request
        self._stops: Stops = {}
        self._to_report_again: set[str] = set()
        self._evicted: dict[str, dict[str, str]] = {}  # by instance, each evicted pod's node
        cluster.pods.subscribe(self._note_eviction)

    def stop(self, instance_id: str, cause: Cause, message: str) -> None:
        self._stops[instance_id] = (cause, message)
        self._wake_request(request_of(instance_id))

    def report_again(self, instance_id: str) -> None:
        self._to_report_again.add(instance_id)
        self._wake_request(request_of(instance_id))

    def forget(self, request: WorkloadRequest) -> None:
        for instance in request.status.instances:
            self._stops.pop(instance.id, None)
            self._evicted.pop(instance.id, None)
            self._to_report_again.discard(instance.id)

    def _note_eviction(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod and (pod.deleting or not new) and lifecycle.evicted(pod):
            instance_id = pod.metadata.labels.get(INSTANCE, "")
            if instance_id in (pod.name, pod.metadata.namespace):
                self._evicted.setdefault(instance_id, {})[pod.name] = pod.spec.node_name

    def stops(self, request: WorkloadRequest) -> Stops:
        ids = ids_of(request)
        stops = {name: self._stops[name] for name in ids if name in self._stops}
        if request.deleting:
            stops |= dict.fromkeys(ids, (Cause.SYNC_ACTION, "its WorkloadRequest was deleted"))
        if self._cluster.mode.evicts:
            stops |= dict.fromkeys(ids, (Cause.MAINTENANCE, f"the agent's mode is {self._cluster.mode}"))
        asked = {name for order in self._cluster.terminations[request.name] for name in order.spec.instance_ids}
        return stops | dict.fromkeys(asked.intersection(ids), (Cause.TERMINATED_BY_USER, ""))

    async def follow(self, request: WorkloadRequest) -> tuple[WorkloadRequest, float | None]:
        """Moves each instance one step on. Returns the updated request, and the seconds until its next deadline."""
        cluster, now, stops = self._cluster, self._cluster.clock.now(), self.stops(request)
        waits: dict[str, Ending] = {}
        spared: dict[str, Ending] = {}
        deadlines: list[datetime] = []
        logs: dict[str, str] = {}

        async def step(instance: Instance) -> Instance:
            if instance.state is InstanceState.TERMINATED:
                return instance
            seen = await self._observe(request, instance)
            if instance.live and instance.id in stops:
                instance = lifecycle.ended(instance, *stops[instance.id], now)
            elif instance.live:
                instance = lifecycle.observed(request, instance, seen, now)
                first = partial(lifecycle.next_ending, request, instance, seen, cluster.settings.timeouts, now)
                ending = usual = first()
                if not cluster.settings.purge_degraded_workers:
                    ending = first(purge_degraded=False)
                deadlines.extend(found.due for found in (ending, usual) if found and found.due > now)
                if usual and usual.due <= now and not (ending and ending.due <= now):
                    spared[instance.id] = usual
                elif ending and ending.due > now:
                    waits[instance.id] = ending
                elif ending:
                    ending = await blame_storage(self._client, request, instance.id, ending)
                    pod = next((pod for pod in seen.pods if pod.name == ending.pod), None)
                    if pod and ending.container and cluster.settings.log_excerpts:
                        logs[instance.id] = await _log_tail(self._client, pod, ending.container)
                    instance = lifecycle.ended(instance, ending.cause, ending.message, now, ending.container)
            if not instance.live and not seen.exists:
                return replace(instance, state=InstanceState.TERMINATED, since=now)
            return instance

        async def store() -> WorkloadRequest:
            phase = lifecycle.phase_of(request.status.phase, instances)
            ready = lifecycle.readiness(instances, waits, dict(sorted(spared.items())))
            return await cluster.update_status(request, ready, phase=phase, instances=tuple(instances))

        instances = await all_of(map(step, request.status.instances))
        if logs:
            await keep_logs(cluster, request, logs)
        # A cause is stored before the pod goes, and GPUs are free here before the hub hears that they are.
        if any(old.state is not new.state for old, new in zip(request.status.instances, instances, strict=True)):
            request = await store()
        stopping = (instance.id for instance in instances if instance.state is InstanceState.SHUTTING_DOWN)
        objects = (cluster.instance_object(request, name) for name in stopping)
        await all_of(self._client.delete(item) for item in objects if item and not item.deleting)
        try:
            await self._report(request, instances)
        finally:
            request = await store()
        return request, (min(deadlines) - now).total_seconds() if deadlines else None

    async def _observe(self, request: WorkloadRequest, instance: Instance) -> Observation:
        """Finds an instance's objects. The cache may lag, so the API server is asked about any that it lacks."""
        item = self._cluster.instance_object(request, instance.id)
        if not item:
            if request.spec.form is Form.CONTAINER:
                item = await self._client.get(Pod, instance.id, self._cluster.workloads)
            else:
                item = await self._client.get(Namespace, instance.id)
            item = item if item and request.owns(item) else None
            if item and not instance.live:
                await self._client.delete(item)
        pods = [item] if isinstance(item, Pod) else self._cluster.pods_in(instance.id) if item else []
        lost = ""
        if isinstance(item, Namespace) and instance.live:
            accounted = {*instance.succeeded_pods, *(pod.name for pod in pods if not pod.deleting)}
            for name in set(instance.bare_pods) - accounted:
                pod = await self._client.get(Pod, name, instance.id)
                lost = lost or ("" if pod and not pod.deleting else name)
        return Observation(bool(item), bool(item and item.deleting), pods, lost, self._evicted_by(instance, pods))

    def _evicted_by(self, instance: Instance, pods: Sequence[Pod]) -> str:
        """Names what evicted the instance. If its pod went while the agent was down, only a NodeHold can tell."""
        left = instance.gpus_by_node.keys() - {pod.spec.node_name for pod in pods if not pod.deleting}
        seen = [node for pod, node in self._evicted.get(instance.id, {}).items() if pod not in instance.succeeded_pods]
        for node in (*seen, *left):
            if hold := self._cluster.evicting_hold(node):
                return f"NodeHold {hold}"
        return f"a drain of node {seen[0]}" if seen else ""

    async def _report(self, request: WorkloadRequest, instances: list[Instance]) -> None:
        """Reports each changed instance, and marks in `instances` those that the hub has accepted."""
        again = self._to_report_again
        due = [
            at
            for at, instance in enumerate(instances)
            if instance.reported is not instance.state or instance.id in again
        ]
        has_logs = any(instances[at].container or instances[at].cause == Cause.TERMINAL_ERROR for at in due)
        secret = await self._cluster.secret_of(request) if has_logs else None

        async def report(at: int) -> None:
            instance = instances[at]
            log = secret.data.get(f"log.{instance.id}", b"").decode() if secret else ""
            try:
                await self._hub.report(
                    request.spec.request_id, instance.id, lifecycle.report_of(request, instance, log)
                )
                instances[at] = replace(instance, reported=instance.state)
            except HttpError as error:
                if error.status != HTTPStatus.PRECONDITION_FAILED:
                    raise
                self.stop(instance.id, Cause.PRECONDITION, str(error))
            again.discard(instance.id)

        await all_of(map(report, due))


async def keep_logs(cluster: Cluster, request: WorkloadRequest, logs: dict[str, str]) -> None:
    """Saves logs in the request's Secret, because they must outlive the pods and may hold secrets."""
    with contextlib.suppress(ApiError):
        if secret := await cluster.secret_of(request):
            await cluster.client.patch(secret, {"data": {f"log.{key}": log.encode() for key, log in logs.items()}})


async def blame_storage(client: Client, request: WorkloadRequest, namespace: str, ending: Ending) -> Ending:
    """Corrects the cause if the scheduler says that the pod waits for a volume, and not for GPUs."""
    if ending.cause is not Cause.NO_CAPACITY or not waits_for_a_volume(ending.message):
        return ending
    if request.spec.form is Form.CONTAINER:
        return ending._replace(cause=Cause.MODEL_CACHE) if request.status.cache else ending
    for claim in await client.list(VolumeClaim, namespace):
        if not claim.bound:
            cause = Cause.SHARED_STORAGE if claim.name == SHARED_CLAIM else Cause.PERSISTENT_STORAGE
            cause = Cause.MODEL_CACHE if claim.name.startswith(READ_ONLY_PREFIX) else cause
            return ending._replace(cause=cause, message=f"claim {claim.name} is not bound: {ending.message}")
    return ending


async def _log_tail(client: Client, pod: Pod, container: str) -> str:
    """Returns the end of a container's log. For one that waits to restart, the kubelet gives its last run."""
    query = {"container": container, "tailLines": str(lifecycle.MAX_EXCERPT_LINES), "limitBytes": str(MAX_LOG_BYTES)}
    try:
        log = await client.request("GET", path_of(pod.KIND, pod.metadata.namespace, pod.name, "log"), query)
    except ApiError:
        return ""
    return lifecycle.excerpt(log.decode(errors="replace"))
