"""Watches a kind. `Informer` keeps a cache of it current, and `Feed` reports its changes without keeping them."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from http import HTTPStatus
from typing import Generic

import aiohttp
import msgspec
import structlog
from prometheus_client import Gauge

from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Object
from gpufleet.kube.client import ApiError, Client, T, path_of, selectors
from gpufleet.kube.decoding import decode
from gpufleet.kube.types.pod import Pod
from gpufleet.support.backoff import backoff_seconds

# The API server sends a bookmark about once a minute, so a longer silence means a broken connection.
IDLE_SECONDS = 90.0
DEAD_AFTER_IDLE_PERIODS = 3
CATCH_UP_SECONDS = 10.0
ABSENT_POLL_SECONDS = 10.0
# A Node is some 30 kB, and a page of them is in memory twice while it is read.
LIST_PAGE_SIZE = 100
_last_contact = Gauge(
    "gpufleet_watch_last_contact_timestamp_seconds", "When a watch last heard from the API server.", ["kind"]
)

_log = structlog.get_logger()


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 0
    message: str = ""


class Index(Generic[T]):
    """Looks up cached objects by the values that the function `values` returns for each."""

    def __init__(self, values: Callable[[T], Iterable[str]]) -> None:
        self._values = values
        self._objects: dict[str, dict[str, T]] = {}

    def __getitem__(self, value: str) -> list[T]:
        return list(self._objects.get(value, {}).values())

    def __iter__(self) -> Iterator[str]:
        return iter(self._objects)

    def __len__(self) -> int:
        return len(self._objects)

    def __contains__(self, value: str) -> bool:
        return value in self._objects

    def update(self, key: str, old: T | None, new: T | None) -> None:
        if old:
            for value in set(self._values(old)):
                del self._objects[value][key]
                if not self._objects[value]:
                    del self._objects[value]
        if new:
            for value in self._values(new):
                self._objects.setdefault(value, {})[key] = new


class Informer(Generic[T]):
    """Caches one kind by list and watch. Add indexes and subscribers, and then keep `run` running.

    `shrink` is called with each object before it is cached, and may drop parts of it to save memory. If `keep` then
    returns false, the object counts as absent. An `optional` kind may come and go, as it does when a cluster is
    upgraded. While it is absent, the cache is empty. With `ignore_heartbeats`, a write that changes none of the cached
    fields only advances the object's resource version, and no subscriber is called.
    """

    def __init__(
        self,
        client: Client,
        cls: type[T],
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        idle_seconds: float = IDLE_SECONDS,
        shrink: Callable[[T], None] = lambda _: None,
        keep: Callable[[T], object] = lambda _: True,
        optional: bool = False,
        ignore_heartbeats: bool = False,
    ) -> None:
        self.kind = cls.KIND
        self.absent = False
        self.absent_poll_seconds = ABSENT_POLL_SECONDS
        self._optional = optional
        self.synced = asyncio.Event()
        # Why the cache may be behind. None while its watch is open.
        self.error: Exception | None = None
        self._client = client
        self._namespace = namespace
        self._query = selectors(labels, fields)
        self._idle_seconds = idle_seconds
        self._shrink = shrink
        self._keep = keep
        self._ignore_heartbeats = ignore_heartbeats
        self._cls = cls
        self._objects: dict[str, T] = {}
        self._indexes: list[Index[T]] = []
        self._subscribers: list[Callable[[T | None, T | None], None]] = []
        self._version = ""
        self._progress = asyncio.Event()
        self._heard_at = time.monotonic()

    def get(self, key: str) -> T | None:
        """Returns the object with this `name` or `namespace/name`."""
        return self._objects.get(key.removeprefix(f"{self._namespace}/"))

    def all(self) -> list[T]:
        return list(self._objects.values())

    def index(self, values: Callable[[T], Iterable[str]]) -> Index[T]:
        self._indexes.append(Index(values))
        for key, item in self._objects.items():
            self._indexes[-1].update(key, None, item)
        return self._indexes[-1]

    def subscribe(self, on_change: Callable[[T | None, T | None], None]) -> None:
        """`on_change(old, new)` is called after the cache has changed. It must not block."""
        self._subscribers.append(on_change)

    def has_all(self, cls: type[Object]) -> bool:
        """Returns whether this caches every object of the type."""
        return self._cls is cls and not (self._namespace or self._query)

    @property
    def alive(self) -> bool:
        return time.monotonic() - self._heard_at < self._idle_seconds * DEAD_AFTER_IDLE_PERIODS

    async def catch_up(self, written: Object) -> None:
        """Waits until the cache shows a write of ours, or something later.

        Putting the write's answer into the cache instead could undo a deletion that the watch has already reported.
        """
        try:
            async with asyncio.timeout(CATCH_UP_SECONDS):
                while int(self._version or 0) < int(written.metadata.resource_version):
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:
            raise ApiError(0, f"the watch of {self.kind.plural} lags behind the API server") from None

    async def run(self) -> None:
        """Keeps the cache current. If it is cancelled and run again, the watch resumes where it was."""
        failures = 0
        must_list = self.absent or not self._version
        while True:
            heard_at = self._heard_at
            try:
                if must_list:
                    await self._list_when_served()
                    must_list = False
                await self._watch(brief=failures > 0)
                failures = 0
            except FleetError as error:
                # 410: our version is too old. 504: it is newer than this server has, as after a restore.
                # 404: the kind is no longer served in the API version that we watched.
                outdated = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT, HTTPStatus.NOT_FOUND)
                must_list |= getattr(error, "status", 0) in outdated
                failures = 1 if self._heard_at > heard_at else failures + 1
                self.error = error
                _log.warning("watch failed", kind=self.kind.name, error=str(error))
            await asyncio.sleep(backoff_seconds(failures + 1, ceiling=10))

    async def _list_when_served(self) -> None:
        while True:
            try:
                await self._list()
            except ApiError as error:
                if not (self._optional and error.status == HTTPStatus.NOT_FOUND):
                    raise
            else:
                self.absent = False
                return
            self.absent, self.error = True, None
            for key in list(self._objects):
                self._store(key, None)
            self._advance(self._version)
            self.synced.set()
            await asyncio.sleep(min(self.absent_poll_seconds, self._idle_seconds))

    async def _list(self) -> None:
        version = await self._client.floor(self.kind, self._namespace) if self.kind == Pod.KIND and self._query else ""
        gone, added = set(self._objects), {}
        async for page in self._client.pages(self._cls, self._namespace, self._query, LIST_PAGE_SIZE, version):
            for item in page.items:
                old = self._objects.get(key := self._key_of(item))
                gone.discard(key)
                if old and old.metadata == item.metadata:
                    continue
                self._shrink(item)
                if old:
                    # The old object is replaced now, or a relist would double the memory.
                    self._store(key, item if self._keep(item) else None)
                elif self._keep(item):
                    added[key] = item
        for key in gone:
            self._store(key, None)
        for key, item in added.items():
            self._store(key, item)
        self._advance(page.metadata.resource_version)
        self.synced.set()

    async def _watch(self, brief: bool) -> None:
        # After a failure the server is asked to end the watch soon: a clean end proves that the stream flows.
        seconds = max(1, self._idle_seconds // 3) if brief else random.uniform(300, 600)
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(int(seconds)),
        }
        timeout = aiohttp.ClientTimeout(total=None, connect=self._idle_seconds, sock_read=self._idle_seconds)
        path = path_of(self._client.last_served(self.kind), self._namespace)
        async with self._client.stream("GET", path, query, timeout=timeout) as response:
            self.error = None
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                for line in lines:
                    self._handle(decode(line, _WatchEvent))
        self._advance(self._version)

    def _handle(self, event: _WatchEvent) -> None:
        if event.type == "ERROR":
            failure = decode(event.object, _Failure)
            raise ApiError(failure.code, failure.message)
        if event.type == "BOOKMARK":
            self._advance(decode(event.object, Object).metadata.resource_version)
            return
        item = self._decode(event.object)
        self._shrink(item)
        self._store(self._key_of(item), item if event.type != "DELETED" and self._keep(item) else None)
        self._advance(item.metadata.resource_version)

    def _key_of(self, item: T) -> str:
        """Returns the object's key in the cache. For one namespace that is its name, which saves a string."""
        return item.metadata.name if self._namespace else item.key

    def _decode(self, raw: msgspec.Raw) -> T:
        return self._client.decode(raw, self._cls)

    def _store(self, key: str, new: T | None) -> None:
        old = self._objects.get(key)
        if old is new:
            return
        if old and new and self._ignore_heartbeats:
            version, new.metadata.resource_version = new.metadata.resource_version, old.metadata.resource_version
            unchanged, new.metadata.resource_version = old == new, version
            # A writer that still has an outdated object must get a conflict, so only an equal one is advanced.
            if unchanged:
                old.metadata.resource_version = version
                return
        if new:
            self._objects[key] = new
        else:
            del self._objects[key]
        for index in self._indexes:
            index.update(key, old, new)
        for on_change in self._subscribers:
            on_change(old, new)

    @cached_property
    def _last_contact(self) -> Gauge:
        """This kind's gauge. It is created at the first contact, since a value of 0 looks like a stale watch."""
        return _last_contact.labels(self.kind.name)

    def _advance(self, version: str) -> None:
        self._version = version
        self._heard_at = time.monotonic()
        self._last_contact.set_to_current_time()
        self._progress.set()


class Feed(Informer[T]):
    """Watches a kind that has too many objects to cache.

    It calls `on_change(object, gone)` for each change, and `on_gap()` when changes may have been missed.
    """

    def __init__(
        self,
        client: Client,
        cls: type[T],
        on_change: Callable[[T, bool], None],
        on_gap: Callable[[], None],
        *,
        fields: str = "",
        idle_seconds: float,
    ) -> None:
        super().__init__(client, cls, fields=fields, idle_seconds=idle_seconds)
        # A list at this version or later, together with the feed, misses no change. If it is empty, list from etcd.
        self.floor = ""
        self._on_change = on_change
        self._on_gap = on_gap

    async def _list(self) -> None:
        latest = await self._client.latest(self.kind)
        self.floor = latest.version_if_many
        self._advance(latest.resource_version)
        self._on_gap()
        self.synced.set()

    def _handle(self, event: _WatchEvent) -> None:
        if event.type in ("ERROR", "BOOKMARK"):
            super()._handle(event)
        else:
            item = self._decode(event.object)
            self.floor = item.metadata.resource_version
            self._on_change(item, event.type == "DELETED")
            self._advance(item.metadata.resource_version)
