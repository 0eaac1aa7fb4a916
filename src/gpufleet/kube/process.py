"""Runs a long-lived process, with health probes, metrics, watches and a clean shutdown."""

import asyncio
import gc
import signal
from asyncio.sslproto import SSLProtocol
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gpufleet import __version__
from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Object
from gpufleet.kube.client import Client, T
from gpufleet.kube.events import record_event
from gpufleet.kube.informer import Feed, Informer
from gpufleet.kube.telemetry import configure_logs, configure_traces
from gpufleet.support.clock import SYSTEM_CLOCK, Clock
from gpufleet.support.listener import bind, listening, parse_address

_log = structlog.get_logger()


@dataclass(frozen=True)
class ProcessOptions:
    listen: str
    log_level: str
    watch_idle_seconds: float
    kubeconfig: Path | None = None
    context: str | None = None


class Process:
    """Owns the background tasks. If one of them fails, the process ends, and Kubernetes starts it again."""

    def __init__(
        self, client: Client, tasks: asyncio.TaskGroup, watch_idle_seconds: float, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.client = client
        self.clock = clock
        # Returns the reasons for which the process is not ready.
        self.readiness: Callable[[], Iterable[str]] = lambda: ["starting"]
        # Awaited before each scrape, for metrics that have to ask another process.
        self.before_scrape: list[Callable[[], Awaitable[None]]] = []
        self._tasks = tasks
        self._watch_idle_seconds = watch_idle_seconds
        self._informers: list[Informer[Any]] = []
        self._watches: dict[Informer[Any], asyncio.Task[None]] = {}
        client.on_unreadable = _log_unreadable

    def warn_of_unreadable(self, item: Object) -> None:
        """Logs an object that could not be read whole, and records a Warning Event on it."""
        _log_unreadable(item)
        self.spawn(record_event(self.client, item, "Unreadable", item.why_unreadable, warning=True))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.create_task(work)

    def watch(
        self,
        cls: type[T],
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        shrink: Callable[[T], None] = lambda _: None,
        optional: bool = False,
        ignore_heartbeats: bool = False,
    ) -> Informer[T]:
        """Returns a cache of a kind, which starts to fill at the caller's next `await`."""
        informer = Informer(
            self.client,
            cls,
            namespace,
            labels=labels,
            fields=fields,
            idle_seconds=self._watch_idle_seconds,
            shrink=shrink,
            optional=optional,
            ignore_heartbeats=ignore_heartbeats,
        )
        self._informers.append(informer)
        self._watches[informer] = self._tasks.create_task(informer.run())
        return informer

    def stop_watching(self, informer: Informer[T]) -> None:
        self._informers.remove(informer)
        self._watches.pop(informer).cancel()

    def cache_of(self, cls: type[T]) -> Informer[T]:
        """Returns the cache of a whole kind that another controller has started, or else a new one."""
        shared = (informer for informer in self._watches if informer.has_all(cls))
        return next(shared, None) or self.watch(cls, optional=True)

    def feed(
        self, cls: type[T], on_change: Callable[[T, bool], None], on_gap: Callable[[], None], *, fields: str = ""
    ) -> Feed[T]:
        """Starts a watch that keeps no cache."""
        feed = Feed(self.client, cls, on_change, on_gap, fields=fields, idle_seconds=self._watch_idle_seconds)
        self._informers.append(feed)
        self.spawn(feed.run())
        return feed

    async def synced(self) -> None:
        for informer in self._informers:
            await informer.synced.wait()

    def dead_watches(self) -> list[str]:
        return [f"the watch of {informer.kind.plural} is dead" for informer in self._informers if not informer.alive]


def _log_unreadable(item: Object) -> None:
    _log.error("cannot read an object", kind=item.KIND.name, name=item.key, fields=item.unreadable)


def run_process(name: str, options: ProcessOptions, main: Callable[[Process], Awaitable[None]]) -> None:
    """Runs `main` and whatever it spawns until SIGTERM or SIGINT."""
    # Caches are large and hold no cycles. At the default of 700 the collector goes over them again and again.
    gc.freeze()
    gc.set_threshold(10_000)
    # Each TLS connection has a buffer of this size, 256 KiB by default, and a process has a connection for each watch.
    SSLProtocol.max_size = 32 * 1024
    configure_logs(options.log_level)
    configure_traces(name)
    try:
        asyncio.run(_run(name, options, main))
    except ExceptionGroup as group:
        expected, unexpected = group.split(FleetError)
        if unexpected or not expected:
            _log.exception("crashed")
            raise SystemExit(1) from None
        first: Exception = expected
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from None


async def _run(name: str, options: ProcessOptions, main: Callable[[Process], Awaitable[None]]) -> None:
    this_task = asyncio.current_task()
    assert this_task
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, this_task.cancel)
    try:
        async with Client(name, options.kubeconfig, options.context) as client, asyncio.TaskGroup() as tasks:
            process = Process(client, tasks, options.watch_idle_seconds)
            process.spawn(_serve_probes(process, options.listen))
            _log.info("starting", process=name, version=__version__)
            await main(process)
    except asyncio.CancelledError:
        _log.info("stopped", process=name)


async def _serve_probes(process: Process, listen: str) -> None:
    def probe(problems: Callable[[], Iterable[str]]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def answer(_: web.Request) -> web.Response:
            found = "\n".join(problems())
            return web.Response(status=503 if found else 200, text=f"{found or 'ok'}\n")

        return answer

    async def metrics(_: web.Request) -> web.Response:
        for refresh in process.before_scrape:
            await refresh()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.router.add_get("/healthz", probe(process.dead_watches))
    app.router.add_get("/readyz", probe(lambda: [*process.dead_watches(), *process.readiness()]))
    app.router.add_get("/metrics", metrics)
    async with listening(app, bind(*parse_address(listen, "--listen"))):
        await asyncio.Future()
