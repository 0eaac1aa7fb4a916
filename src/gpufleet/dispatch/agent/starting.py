"""Takes a request from its message to its instances: it acknowledges it, waits for its model cache and launches it."""

from http import HTTPStatus
from typing import Any

import structlog

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.meta import condition
from gpufleet.api.workload import Cause, Instance, InstanceState, RequestPhase, RequestReason, WorkloadRequest
from gpufleet.dispatch.agent import lifecycle
from gpufleet.dispatch.agent.bundle import Bundle
from gpufleet.dispatch.agent.cluster import Cluster
from gpufleet.dispatch.agent.following import Stops, keep_logs
from gpufleet.dispatch.agent.helm import ChartError, NotAllowedError
from gpufleet.dispatch.agent.hub_client import Hub
from gpufleet.dispatch.agent.labels import REQUEST, ids_of
from gpufleet.dispatch.agent.launch_spec import LaunchSpec, check_cluster_allows, read_launch
from gpufleet.dispatch.agent.launcher import Launcher
from gpufleet.dispatch.agent.writes import all_of
from gpufleet.dispatch.messages import Creation, decode
from gpufleet.kube.client import ApiError
from gpufleet.support.http import HttpError
from gpufleet.support.kubernetes_messages import violates_pod_security

# ICMS publishes a request before it stores it, so for this long its 404 is not final.
UNKNOWN_REQUEST_SECONDS = 5 * 60
ACKNOWLEDGE_AGAIN_SECONDS = 15 * 60

_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
_log = structlog.get_logger()


class _RefusedByHub(FleetError):
    """The hub does not let this cluster have the batch."""


class Starter:
    def __init__(self, cluster: Cluster, hub: Hub, launcher: Launcher) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self._hub = hub
        self._launcher = launcher
        self._acknowledged_at: dict[str, float] = {}
        self._failing_since: dict[str, float] = {}

    async def start(self, request: WorkloadRequest, stops: Stops) -> float | None:
        """Starts a request that has no instances yet. Returns the seconds after which to try again, if it must wait."""
        ids = ids_of(request)
        # Pods are created while the phase is being written, so they too prove that the hub has agreed.
        agreed = bool(request.status.phase) or any(self._cluster.instance_object(request, name) for name in ids)
        if len(stops) == len(ids):
            if agreed:
                return await self._record(request, stops)
            return await self._hand_back(request, stops[ids[0]][1] or "it was terminated")
        try:
            body = self._cluster.inbox.body(request.name)
            if body is None and (secret := await self._cluster.secret_of(request)):
                body = secret.data.get("message")
            if body is None and not agreed:
                return await self._await_message(request)
            message = decode(body) if body else None
            if not isinstance(message, Creation):
                raise InputError(f"its Secret {request.name} was deleted before it had started")
            try:
                launch = read_launch(message, request.spec, self._cluster.settings)
                check_cluster_allows(launch)
            except InputError as error:
                # ICMS tells its user a reason only for an instance. What no cluster could run is taken, to say why.
                if not (agreed or self._hub.is_gpufleet or isinstance(error, NotAllowedError)):
                    await self._acknowledge(request)
                    agreed = True
                raise
            storing = self._store_secrets(request, launch, body or b"")
            await all_of([storing] if agreed else [self._acknowledge(request), storing])
        except InputError as error:
            if agreed:
                return await self._record(request, dict.fromkeys(ids, (Cause.TERMINAL_ERROR, str(error))) | stops)
            return await self._hand_back(request, str(error), permanent=True)
        except _RefusedByHub as error:
            return await self._abandon(request, RequestReason.REFUSED_BY_HUB, str(error))
        except HttpError as error:
            await self._not_ready(request, RequestReason.ACKNOWLEDGING, f"{error}. The agent keeps trying.")
            raise
        return await self._launch(request, launch, stops)

    async def _store_secrets(self, request: WorkloadRequest, launch: LaunchSpec, body: bytes) -> None:
        try:
            await self._launcher.store_secrets(request, launch, body)
        except ApiError as error:
            if error.status in _INVALID:
                raise InputError(f"its Secret cannot be stored: {error}") from None
            raise

    async def _await_message(self, request: WorkloadRequest) -> float | None:
        """Waits for the message to come again. The agent stopped between storing the request and its Secret."""
        age = self._clock.seconds_since(request.metadata.creation_timestamp)
        if (left := self._cluster.settings.timeouts.acknowledge_seconds - age) <= 0:
            return await self._hand_back(request, "its message was lost")
        await self._not_ready(request, RequestReason.AWAITING_MESSAGE, "The queue will deliver its message again.")
        return left

    async def _acknowledge(self, request: WorkloadRequest) -> None:
        try:
            await self._hub.take(request.spec)
        except HttpError as error:
            age = self._clock.seconds_since(request.metadata.creation_timestamp)
            early = error.status == HTTPStatus.NOT_FOUND and age < UNKNOWN_REQUEST_SECONDS
            if error.temporary or error.status in (0, 401, 408) or early:
                raise
            raise _RefusedByHub(str(error)) from None
        self._acknowledged_at[request.name] = self._clock.monotonic()

    async def _launch(self, request: WorkloadRequest, launch: LaunchSpec, stops: Stops) -> float | None:
        ids = ids_of(request)

        async def record_agreement() -> None:
            nonlocal request
            if not request.status.phase:
                request = await self._not_ready(request, RequestReason.LAUNCHING, "", phase=RequestPhase.PENDING)
                await self._cluster.inbox.settle(request.name)

        try:
            models = self._launcher.models
            cache, ready = await models.acquire(request, launch) if models else ("", True)
            if not ready:
                await record_agreement()
                return await self._await_cache(request, cache)
            made, _ = await all_of([self._launcher.launch(request, launch, stops, cache), record_agreement()])
        except _RefusedByHub as error:
            return await self._record(request, dict.fromkeys(ids, (Cause.PRECONDITION, str(error))) | stops)
        except Exception as error:
            # Even an unexpected error must give the GPUs back. Its text is left out, as it could quote a secret.
            why = str(error) if isinstance(error, FleetError) else f"launching it raised {type(error).__name__}"
            if not self._is_final(request, error):
                await self._not_ready(request, RequestReason.LAUNCHING, f"{why}. The agent will try again.")
                raise
            if isinstance(error, ChartError):
                await keep_logs(self._cluster, request, dict.fromkeys(ids, error.output))
            return await self._record(request, dict.fromkeys(ids, (Cause.TERMINAL_ERROR, why)) | stops)
        return await self._record(request, stops, made, cache)

    def _is_final(self, request: WorkloadRequest, error: Exception) -> bool:
        status = error.status if isinstance(error, ApiError) else None
        if isinstance(error, InputError) or status in _INVALID or violates_pod_security(str(error)):
            return True
        # An outage of the hub or the API server says nothing about the request.
        if isinstance(error, HttpError) or status in (0, 409, 429, 502, 503, 504):
            return False
        since = self._failing_since.setdefault(request.name, self._clock.monotonic())
        return self._clock.monotonic() - since >= self._cluster.settings.timeouts.refused_objects_seconds

    async def _await_cache(self, request: WorkloadRequest, cache: str) -> float:
        message = f"Job writer-job-{cache} fills its model cache. If that fails, it starts without one."
        await self._not_ready(request, RequestReason.CACHING, message, phase=RequestPhase.CACHING, cache=cache)
        self._failing_since.pop(request.name, None)
        last = self._acknowledged_at.get(request.name)
        if last is None or self._clock.monotonic() - last >= ACKNOWLEDGE_AGAIN_SECONDS:
            await self._acknowledge(request)
        return 60

    async def _record(
        self, request: WorkloadRequest, stops: Stops, made: dict[str, Bundle] | None = None, cache: str = ""
    ) -> float | None:
        """Writes the request's instances to its status. Each is either in `stops` or in `made`."""
        now, made = self._clock.now(), made or {}
        instances = tuple(
            lifecycle.ended(Instance(name, InstanceState.STARTING, now), *stops[name], now)
            if name in stops
            else Instance(name, InstanceState.STARTING, now, bare_pods=made[name].bare_pods)
            for name in ids_of(request)
        )
        sample = next(iter(made.values()), Bundle([]))
        await self._cluster.update_status(
            request,
            lifecycle.readiness(instances, {}, {}),
            phase=lifecycle.phase_of(None, instances),
            instances=instances,
            serving_pods=sample.serving_pods,
            finishing_pods=sample.finishing_pods,
            cache=cache,
        )
        self._forget(request)
        return None

    async def _hand_back(self, request: WorkloadRequest, reason: str, *, permanent: bool = False) -> float | None:
        await self._hub.hand_back(request.spec, lifecycle.excerpt(reason), permanent=permanent)
        return await self._abandon(request, RequestReason.HANDED_BACK, reason)

    async def _abandon(self, request: WorkloadRequest, reason: RequestReason, message: str) -> float | None:
        _log.warning("a request is given up", request=request.name, reason=message)
        await self._cluster.delete_secrets(request, f"{REQUEST}={request.name}")
        phase, now = RequestPhase.FAILURE_ACKNOWLEDGED, self._clock.now()
        await self._not_ready(request, reason, message, phase=phase, finished_at=now)
        self._forget(request)
        return None

    async def _not_ready(
        self, request: WorkloadRequest, reason: RequestReason, message: str, **changes: Any
    ) -> WorkloadRequest:
        ready = condition("Ready", False, reason, lifecycle.excerpt(message))
        return await self._cluster.update_status(request, ready, **changes)

    def _forget(self, request: WorkloadRequest) -> None:
        self._acknowledged_at.pop(request.name, None)
        self._failing_since.pop(request.name, None)
