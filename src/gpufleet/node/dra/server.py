"""The gRPC server through which the kubelet registers a DRA driver, prepares claims and watches devices' health."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import grpc
import structlog
from prometheus_client import Counter, Histogram

from gpufleet.api.errors import FleetError
from gpufleet.api.health import Health
from gpufleet.kube.telemetry import span
from gpufleet.node.dra import protocol
from gpufleet.node.dra.proto import dra_pb2, health_pb2, registration_pb2

# The kubelet calls a device Unknown when it has heard nothing of it for 30 seconds.
HEALTH_REPEAT_SECONDS = 20
_UID = re.compile(r"[0-9A-Za-z-]{1,64}")

_log = structlog.get_logger()
_duration = Histogram("gpufleet_dra_seconds", "Time to prepare or unprepare one claim.", ["call"])
_errors = Counter("gpufleet_dra_errors", "Claims that could not be prepared or unprepared.", ["call"])


class Grant(NamedTuple):
    """One prepared device of a claim."""

    request: str
    device: str
    cdi_ids: Sequence[str]
    # Empty for the server's own pool.
    pool: str = ""


class _Served(NamedTuple):
    claim: str
    uid: str
    seconds: float
    error: str


class _Rpc(Protocol):
    def add_done_callback(self, callback: Callable[[Any], None]) -> None: ...


class Driver(Protocol):
    async def prepare(self, namespace: str, name: str, uid: str) -> Sequence[Grant]: ...

    async def unprepare(self, uid: str) -> None: ...

    def health(self) -> Mapping[str, Health]: ...


class PluginServer:
    def __init__(
        self, name: str, pool: str, kubelet_dir: Path, driver: Driver, on_registration: Callable[[], None]
    ) -> None:
        self.problem = "the kubelet has not registered the plugin"
        self._name = name
        self._pool = pool
        self._driver = driver
        self._on_registration = on_registration
        self._endpoint = kubelet_dir / "plugins" / name / "dra.sock"
        self._registration = kubelet_dir / "plugins_registry" / f"{name}-reg.sock"
        self._health_watchers: set[asyncio.Event] = set()

    async def run(self) -> None:
        server = grpc.aio.server(
            handlers=[
                protocol.GET_INFO.handler(self._get_info),
                protocol.NOTIFY_REGISTRATION.handler(self._registered),
                protocol.PREPARE.handler(self._prepare),
                protocol.UNPREPARE.handler(self._unprepare),
                protocol.WATCH_HEALTH.handler(self._watch_health),
                protocol.WATCH_HEALTH_V1ALPHA1.handler(self._watch_health),
            ],
            # Probing a local socket's bandwidth only adds a round trip to calls.
            options=[("grpc.http2.bdp_probe", 0), ("grpc.enable_channelz", 0)],
        )
        for socket in (self._endpoint, self._registration):
            try:
                socket.parent.mkdir(parents=True, exist_ok=True)
                socket.unlink(missing_ok=True)
                server.add_insecure_port(f"unix:{socket}")
            except (OSError, RuntimeError) as error:
                raise FleetError(f"cannot listen on {socket}: {error}") from None
        await server.start()
        try:
            await asyncio.Future()
        finally:
            await server.stop(grace=0.5)

    def health_changed(self) -> None:
        for watcher in self._health_watchers:
            watcher.set()

    async def _get_info(self, *_: object) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=self._name,
            endpoint=str(self._endpoint),
            supported_versions=protocol.SUPPORTED_VERSIONS,
        )

    async def _registered(self, status: registration_pb2.RegistrationStatus, _: object) -> registration_pb2.Empty:
        self.problem = "" if status.plugin_registered else f"the kubelet refused the plugin: {status.error}"
        _log.info("registration", registered=status.plugin_registered, error=status.error)
        self._on_registration()
        return registration_pb2.Empty()

    async def _prepare(self, request: dra_pb2.ClaimsRequest, rpc: _Rpc) -> Any:
        async def prepare(claim: dra_pb2.Claim, result: dra_pb2.Prepared) -> None:
            for grant in await self._driver.prepare(claim.namespace, claim.name, claim.uid):
                result.devices.add(
                    request_names=[grant.request],
                    pool_name=grant.pool or self._pool,
                    device_name=grant.device,
                    cdi_device_ids=grant.cdi_ids,
                )

        return await _for_each_claim("prepare", rpc, request, dra_pb2.PrepareResponse(), prepare)

    async def _unprepare(self, request: dra_pb2.ClaimsRequest, rpc: _Rpc) -> Any:
        async def unprepare(claim: dra_pb2.Claim, _: object) -> None:
            await self._driver.unprepare(claim.uid)

        return await _for_each_claim("unprepare", rpc, request, dra_pb2.UnprepareResponse(), unprepare)

    async def _watch_health(self, *_: object) -> AsyncIterator[health_pb2.HealthResponse]:
        changed = asyncio.Event()
        self._health_watchers.add(changed)
        try:
            while True:
                response = health_pb2.HealthResponse()
                for name, health in self._driver.health().items():
                    response.devices.add(
                        device={"pool_name": self._pool, "device_name": name},
                        # The kubelet knows no Degraded, and a pod that reads Unhealthy may stop its work.
                        health=(Health.HEALTHY if health is Health.DEGRADED else health).name,
                        last_updated_time=int(time.time()),
                    )
                changed.clear()
                yield response
                repeat = asyncio.get_running_loop().call_later(HEALTH_REPEAT_SECONDS, changed.set)
                await changed.wait()
                repeat.cancel()
        finally:
            self._health_watchers.discard(changed)


async def _for_each_claim(
    call: str, rpc: _Rpc, request: dra_pb2.ClaimsRequest, response: Any, serve: Callable[[Any, Any], Awaitable[None]]
) -> Any:
    """Serves each claim of a request. One claim's failure is reported for that claim, and the others go on."""
    served: list[_Served] = []
    # A pod's start waits for the answer, so the log and the metrics follow it.
    rpc.add_done_callback(lambda _: _report(call, served))
    for claim in request.claims:
        result, key, started = response.claims[claim.uid], f"{claim.namespace}/{claim.name}", time.perf_counter()
        try:
            if not _UID.fullmatch(claim.uid):
                raise FleetError(f"{claim.uid!r} is not a UID")
            with span(call, claim=key):
                await serve(claim, result)
        except (FleetError, OSError) as error:
            # The kubelet takes an empty error for success, and a TimeoutError has no text.
            result.error = str(error) or type(error).__name__
        served.append(_Served(key, claim.uid, time.perf_counter() - started, result.error))
    return response


def _report(call: str, served: Sequence[_Served]) -> None:
    for key, uid, seconds, error in served:
        _duration.labels(call).observe(seconds)
        if error:
            _errors.labels(call).inc()
            _log.warning(f"cannot {call}", claim=key, uid=uid, error=error)
        else:
            _log.info(call, claim=key, uid=uid)
