"""Tells the hub what the cluster has: registration, heartbeats and keys. Keeps the queues' credentials fresh."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from http import HTTPStatus

import msgspec
import structlog

from gpufleet import __version__
from gpufleet.api.errors import FleetError
from gpufleet.dispatch import protocol
from gpufleet.dispatch.agent import metrics
from gpufleet.dispatch.agent.caches import Caches
from gpufleet.dispatch.agent.cluster import Cluster
from gpufleet.dispatch.agent.hub import Hub, HubError
from gpufleet.dispatch.agent.instance_types import node_count
from gpufleet.dispatch.agent.mode import Mode, store_mode
from gpufleet.dispatch.agent.queues import Queues, sqs_queues
from gpufleet.dispatch.agent.settings import Settings
from gpufleet.kube.controller import Controller, now

DEBOUNCE_SECONDS = 0.2
REGISTER_SECONDS = 3600

_log = structlog.get_logger()


class Presence:
    def __init__(
        self,
        settings: Settings,
        caches: Caches,
        cluster: Cluster,
        hub: Hub,
        queues: Queues,
        compare: Callable[[], Awaitable[None]],
    ) -> None:
        self.problem = "not yet registered with the hub"
        self._version = ""
        self.controller = Controller("hub", self._reconcile, workers=2, max_backoff_seconds=5)
        self._settings = settings
        self._caches = caches
        self._cluster = cluster
        self._hub = hub
        self._queues = queues
        self._compare = compare
        self._registration: protocol.Registration | None = None
        self._register_at = 0.0
        self._heartbeat: protocol.Heartbeat | None = None
        self._beat_at = 0.0
        self._keys = b""

    def wake(self) -> None:
        self.controller.queue.add_after("beat", DEBOUNCE_SECONDS)

    def wake_all(self) -> None:
        for job in ("beat", "keys") if self._settings.push_jwks else ("beat",):
            self.controller.queue.add(job)

    def register_again(self) -> None:
        """Which gives new credentials, and has our hub make its consumers again."""
        self._register_at = min(self._register_at, time.monotonic() + 2)
        self.controller.queue.add_after("beat", 2)

    async def _reconcile(self, job: str) -> float | None:
        for each in Mode:
            metrics.mode.labels(each).set(each is self._cluster.mode)
        if self._cluster.mode is Mode.SELF_DESTRUCT:
            self._queues.use(None)
            self._register_at, self.problem = 0, ""
            return None
        jobs = {"beat": self._beat, "credentials": self._renew, "keys": self._push_keys, "compare": self._check}
        try:
            return await jobs[job]()
        except FleetError as error:
            self.problem = self.problem and f"not yet registered with the hub: {error}"
            if job == "beat":
                self._register_at = 0
            raise

    async def _beat(self) -> float:
        until_lost = self._cluster.seconds_until_gpus_are_lost()
        gpus = self._registration.gpus if until_lost and self._registration else self._cluster.inventory.gpus()
        await self._register(gpus)
        heartbeat = self._describe(gpus)
        # Our hub counts its own instances, so that only their use has changed is no news to it.
        news = msgspec.structs.replace(heartbeat, gpu_usage=None) if self._hub.ours else heartbeat
        if news != self._heartbeat or time.monotonic() >= self._beat_at:
            answer = await self._hub.call("heartbeat", "POST", protocol.HEARTBEAT, heartbeat)
            self._heartbeat, self._beat_at = news, time.monotonic() + heartbeat.interval_seconds
            await self._obey(answer)
        self.problem = ""
        return min(min(self._beat_at, self._register_at) - time.monotonic(), until_lost or REGISTER_SECONDS)

    async def _register(self, gpus: tuple[protocol.GPU, ...]) -> None:
        due = time.monotonic() >= self._register_at
        if due:
            self._version = await self._caches.kubernetes_version()
        registration = protocol.Registration("READY", self._version, __version__, True, True, gpus)
        if self._cluster.mode is Mode.CORDON:
            registration.status = "CORDON"
        elif self._cluster.mode is Mode.DRAIN:
            registration.status = "CORDON_AND_DRAIN"
        if due or registration != self._registration:
            answer = await self._hub.ask(protocol.Registered, "register", "PUT", protocol.REGISTER, registration)
            self._registration, self._register_at, self._beat_at = registration, time.monotonic() + REGISTER_SECONDS, 0
            self.controller.queue.add_after("credentials", self._adopt(answer.credentials))
            if due:
                self.controller.queue.add("compare")

    def _describe(self, gpus: tuple[protocol.GPU, ...]) -> protocol.Heartbeat:
        settings, mode, inventory = self._settings, self._cluster.mode, self._cluster.inventory
        usage = {}
        for gauge in (metrics.type_capacity, metrics.type_allocatable, metrics.type_unschedulable):
            gauge.clear()
        for gpu in gpus:
            room = self._cluster.room(gpu.name)
            usage[gpu.name] = protocol.Usage(gpu.capacity, max(room.own, gpu.capacity - room.available), room.available)
            for each in gpu.instance_types:
                metrics.type_capacity.labels(each.name).set(each.max_instances or gpu.capacity // each.gpu_count)
                metrics.type_allocatable.labels(each.name).set(room.instances(each.gpu_count, node_count(each.name)))
                metrics.type_unschedulable.labels(each.name).set(each.unschedulable_capacity)
        well = mode is not Mode.PAUSED and self._cluster.seconds_until_gpus_are_lost() != 0
        heartbeat = protocol.Heartbeat(
            status="healthy" if well else "unhealthy",
            upgrade_status="SUCCESS",
            gpu_usage=usage,
            cluster_owner_nca_id=settings.nca_id,
            cluster_name=settings.cluster_name or settings.cluster_id,
            nvca_agent_version=__version__,
            maintenance_mode="CordonOnly" if mode is Mode.CORDON else "CordonAndDrain" if mode.evicts else "None",
            interval_seconds=settings.timeouts.heartbeat_seconds,
        )
        if self._hub.ours and not settings.gpus:
            usable = ((node, gpu, count) for gpu in inventory.by_gpu() for node, count in inventory.usable(gpu).items())
            heartbeat.nodes = tuple(protocol.NodeGPUs(*each) for each in usable)
        return heartbeat

    async def _obey(self, answer: bytes) -> None:
        try:
            action = msgspec.json.decode(answer, type=protocol.HeartbeatReply).action
        except msgspec.DecodeError:
            return
        if action == protocol.SELF_DESTRUCT:
            _log.warning("the hub asks the agent to self-destruct", ignored=self._settings.ignore_self_destruct)
            if not self._settings.ignore_self_destruct:
                await store_mode(self._caches.client, self._caches.namespace, Mode.SELF_DESTRUCT)

    def _adopt(self, credentials: protocol.Credentials) -> float:
        """Returns the seconds after which to renew them."""
        self._hub.ours = bool(credentials.nats_url)
        self._queues.use(credentials)
        waits = [self._settings.timeouts.credentials_seconds]
        for _, queue in sqs_queues(credentials):
            with contextlib.suppress(ValueError, TypeError):
                waits.append(max(5, (datetime.fromisoformat(queue.expires_at) - now()).total_seconds() / 2))
        return min(waits)

    async def _renew(self) -> float:
        return self._adopt(await self._hub.ask(protocol.Credentials, "credentials", "GET", protocol.CREDENTIALS))

    async def _push_keys(self) -> float:
        keys = await self._caches.client.request("GET", "/openid/v1/jwks")
        if keys != self._keys:
            try:
                await self._hub.call("jwks", "PUT", protocol.JWKS, protocol.KeySet(keys.decode()))
                self._keys = keys
            except HubError as error:
                if error.status not in (
                    HTTPStatus.BAD_REQUEST,
                    HTTPStatus.NOT_FOUND,
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                ):
                    raise
                _log.error("the hub does not take the cluster's keys", error=str(error))
        return self._settings.timeouts.jwks_seconds

    async def _check(self) -> float:
        await self._compare()
        return self._settings.timeouts.compare_seconds
