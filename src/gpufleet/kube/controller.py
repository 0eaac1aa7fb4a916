"""A work queue of keys, and the workers that reconcile them."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import structlog
from prometheus_client import Counter, Gauge, Histogram

from gpufleet.api.errors import FleetError
from gpufleet.kube.client import ApiError
from gpufleet.kube.telemetry import span
from gpufleet.support.backoff import backoff_seconds
from gpufleet.support.clock import SYSTEM_CLOCK, Clock, Timer

# Returns the seconds after which to look at the key again, or None to wait for a change.
Reconcile = Callable[[str], Awaitable[float | None]]
_duration = Histogram("gpufleet_reconcile_seconds", "Time to reconcile one key.", ["controller"])
_errors = Counter("gpufleet_reconcile_errors", "Reconciles that failed and will be tried again.", ["controller"])
_depth = Gauge("gpufleet_queue_depth", "Keys that wait to be reconciled.", ["controller"])

_log = structlog.get_logger()


class WorkQueue:
    """First in, first out. A key waits at most once, and no two workers have it at the same time.

    A key for which `is_bulk` is true when it is added waits in a line of its own.
    """

    def __init__(
        self,
        max_backoff_seconds: float = 60,
        clock: Clock = SYSTEM_CLOCK,
        is_bulk: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._clock = clock
        self._max_backoff_seconds = max_backoff_seconds
        self._is_bulk = is_bulk
        self._lines: dict[bool, asyncio.Queue[str]] = {False: asyncio.Queue(), True: asyncio.Queue()}
        self._wanted: set[str] = set()
        self._in_hand: set[str] = set()
        self._timers: dict[str, tuple[float, Timer]] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str) -> None:
        if key in self._timers:
            _, timer = self._timers.pop(key)
            timer.cancel()
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._in_hand:
                self._lines[self._is_bulk(key)].put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Adds the key after a delay. If it already has a delay, the one that ends first applies."""
        due = self._clock.monotonic() + seconds
        if key in self._timers:
            earlier_due, timer = self._timers[key]
            if earlier_due <= due:
                return
            timer.cancel()
        self._timers[key] = due, self._clock.call_later(seconds, lambda: self.add(key))

    async def take(self, *, bulk: bool = False) -> str:
        key = await self._lines[bulk].get()
        self._wanted.remove(key)
        if not self._wanted:
            self._wanted.clear()  # Only this frees the table, which a whole fleet's keys have enlarged.
        self._in_hand.add(key)
        return key

    def done(self, key: str, *, failed: bool = False) -> None:
        """Ends the work on a key. A failed key is retried, with a delay that doubles until it succeeds."""
        self._in_hand.remove(key)
        if failed:
            self._failures[key] = self._failures.get(key, 0) + 1
            self.add_after(key, backoff_seconds(self._failures[key], self._max_backoff_seconds))
        else:
            self._failures.pop(key, None)
        if key in self._wanted:
            self._lines[self._is_bulk(key)].put_nowait(key)


class Controller:
    """Calls `reconcile` for each key that is added to `queue`. An exception is logged, and the key is retried.

    Keys for which `is_bulk` is true have only the `bulk_workers`. So they delay no others, here or in the API server.
    """

    def __init__(
        self,
        name: str,
        reconcile: Reconcile,
        *,
        workers: int = 1,
        bulk_workers: int = 0,
        is_bulk: Callable[[str], bool] = lambda _: False,
        max_backoff_seconds: float = 60,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.queue = WorkQueue(max_backoff_seconds, clock, is_bulk)
        self._name = name
        self._reconcile = reconcile
        self._workers, self._bulk_workers = workers, bulk_workers
        _depth.labels(name).set_function(self.queue.__len__)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for bulk in [False] * self._workers + [True] * self._bulk_workers:
                tasks.create_task(self._work(bulk))

    async def _work(self, bulk: bool) -> None:
        worker = asyncio.current_task()
        assert worker
        duration = _duration.labels(self._name)
        # An error in a reconcile's clean-up replaces the CancelledError, and must not keep the worker alive.
        while not worker.cancelling():
            key = await self.queue.take(bulk=bulk)
            try:
                with duration.time(), span(self._name, key=key):
                    again_in = await self._reconcile(key)
            except Exception as error:
                self._report(key, error)
                self.queue.done(key, failed=True)
            else:
                if again_in is not None:
                    self.queue.add_after(key, again_in)
                self.queue.done(key)
            # A reconcile that finds nothing to do never waits, so a long queue would starve the watches.
            await asyncio.sleep(0)

    def _report(self, key: str, error: Exception) -> None:
        log = _log.bind(controller=self._name, key=key, error=str(error))
        if isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT:
            log.debug("the object has changed")
            return
        _errors.labels(self._name).inc()
        log.warning("reconcile failed", exc_info=not isinstance(error, FleetError))
