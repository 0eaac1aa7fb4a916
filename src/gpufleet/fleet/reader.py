"""Reads the cluster once, for `status`, `why`, `plan`, `doctor` and `incidents`.

A read that fails or is too slow leaves a gap and raises nothing, so a view can show the rest and say what is missing.
"""

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Collection, Iterable
from enum import StrEnum
from http import HTTPStatus
from typing import TypeVar

import msgspec

from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Kind
from gpufleet.kube.client import ApiError, Client, T, path_of, selectors
from gpufleet.kube.decoding import decode

R = TypeVar("R")
# One line of `kubectl get -o wide`, by the columns' names.
Row = dict[str, str]

DEADLINE_SECONDS = 60.0
# The most that are read of a kind that people write by hand, or of one node's objects.
MAX_OBJECTS = 500
# For more than this share of the nodes, one list is cheaper than a request for each node.
READ_SINGLY_SHARE = 0.1
CONNECTIONS = 8

# Version 0 is served from the cache too, but makes the server ignore the limit.
_CACHED = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}
_TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"


class Cause(StrEnum):
    FORBIDDEN = "Forbidden"
    NOT_INSTALLED = "NotInstalled"
    DOWN = "Down"
    TOO_SLOW = "TooSlow"


class Gap(msgspec.Struct, frozen=True, order=True):
    """A source that could not be read. For a Kubernetes kind, `source` is its plural, such as `pods`."""

    source: str
    cause: Cause
    message: str

    def __str__(self) -> str:
        return self.message if self.source in self.message else f"{self.source}: {self.message}"


class _Column(msgspec.Struct):
    name: str


class _Row(msgspec.Struct):
    cells: list[str | int | float | bool | None]


class _Table(msgspec.Struct, rename="camel"):
    column_definitions: list[_Column]
    rows: list[_Row] | None = None


class Reader:
    """Does the reads for one answer, and records their gaps. `deadline` is the seconds that each read may take."""

    def __init__(self, client: Client, deadline: float = DEADLINE_SECONDS) -> None:
        self.client = client
        self._deadline = deadline
        self._gaps: dict[tuple[str, Cause], Gap] = {}
        self._parent: Reader | None = None

    def part(self, deadline: float | None = None) -> "Reader":
        """Returns a reader that knows only the gaps of its own reads. This one learns of them too."""
        part = Reader(self.client, deadline or self._deadline)
        part._parent = self
        return part

    @property
    def gaps(self) -> builtins.list[Gap]:
        """The first gap so far for each source and cause."""
        return sorted(self._gaps.values())

    @property
    def unread(self) -> set[str]:
        return {source for source, _ in self._gaps}

    @property
    def hidden(self) -> set[str]:
        """The unread sources, without those that are known to be empty because they are not installed."""
        return {source for source, cause in self._gaps if cause is not Cause.NOT_INSTALLED}

    async def read(self, source: str, reading: Awaitable[R]) -> R | Gap:
        """Reads any source, such as the hub. Only a FleetError or the deadline makes a gap; a bug is still raised."""
        try:
            async with asyncio.timeout(self._deadline):
                return await reading
        except TimeoutError:
            return self._record(Gap(source, Cause.TOO_SLOW, f"no answer within {self._deadline:g} s"))
        except FleetError as error:
            return self._record(gap_for(source, error))

    async def read_or_none(self, source: str, reading: Awaitable[R]) -> R | None:
        found = await self.read(source, reading)
        return None if isinstance(found, Gap) else found

    def _record(self, gap: Gap) -> Gap:
        if self._parent:
            self._parent._record(gap)
        return self._gaps.setdefault((gap.source, gap.cause), gap)

    async def get(self, cls: type[T], name: str, namespace: str = "") -> T | Gap | None:
        """Returns None only if the object is known not to exist."""
        return await self.read(cls.KIND.plural, self._get(cls, name, namespace))

    async def find(self, cls: type[T], name: str, namespace: str = "") -> T | None:
        """Returns None if the object does not exist or cannot be read."""
        return await self.read_or_none(cls.KIND.plural, self._get(cls, name, namespace))

    async def list(
        self, cls: type[T], namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> builtins.list[T] | None:
        """Lists the current objects, in pages. Returns None for a gap."""
        return await self.read_or_none(cls.KIND.plural, self.client.list(cls, namespace, labels=labels, fields=fields))

    async def first(
        self, cls: type[T], limit: int, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> tuple[builtins.list[T], bool] | None:
        """Returns at most `limit` objects and whether there may be more, or None for a gap.

        The API server's cache answers. Otherwise a selector that matches little would scan the whole kind in etcd.
        """
        query = selectors(labels, fields) | {"limit": str(limit)} | _CACHED
        body = await self.read_or_none(cls.KIND.plural, self.client.request("GET", path_of(cls.KIND, namespace), query))
        if body is None:
            return None
        page = self.client.decode_page(body, cls)
        return page.items, bool(page.metadata.next_page)

    async def sample(
        self, cls: type[T], limit: int = MAX_OBJECTS, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> builtins.list[T]:
        """Returns the objects that `first` finds, and none for a gap."""
        found = await self.first(cls, limit, namespace, labels=labels, fields=fields)
        return found[0] if found else []

    async def cached(self, cls: type[T], *, labels: str = "", fields: str = "") -> builtins.list[T] | None:
        """Lists a whole fleet's objects in one request, which the API server's cache answers. None is a gap."""
        return await self.read_or_none(cls.KIND.plural, self._objects(cls, selectors(labels, fields)))

    async def rows(self, kind: Kind, *, labels: str = "", fields: str = "") -> builtins.list[Row]:
        """Lists a kind as a table, which costs the API server far less than whole objects. Empty for a gap."""
        query = selectors(labels, fields) | {"includeObject": "None"}
        if (body := await self.read_or_none(kind.plural, self._from_cache(kind, query, _TABLE))) is None:
            return []
        table = decode(body, _Table)
        names = [column.name for column in table.column_definitions]
        return [
            {name: "" if cell is None else str(cell) for name, cell in zip(names, row.cells, strict=False)}
            for row in table.rows or ()
        ]

    async def named(self, cls: type[T], nodes: Collection[str], fleet_size: int) -> builtins.list[T]:
        """Reads some nodes' objects, of a kind that is named after its node. Empty for a gap."""
        if are_few(nodes, fleet_size):
            return await self.singly(cls, (f"metadata.name={name}" for name in nodes)) or []
        return [item for item in await self.cached(cls) or () if item.name in nodes]

    async def singly(self, cls: type[T], field_selectors: Iterable[str]) -> builtins.list[T] | None:
        """Lists with one request for each selector. Returns None for a gap."""
        turns = asyncio.Semaphore(CONNECTIONS)

        async def read_one(fields: str) -> list[T]:
            async with turns:
                return await self._objects(cls, selectors(fields=fields))

        answers = await self.read_or_none(cls.KIND.plural, asyncio.gather(*map(read_one, field_selectors)))
        return None if answers is None else [item for items in answers for item in items]

    async def _get(self, cls: type[T], name: str, namespace: str) -> T | None:
        try:
            return self.client.decode(await self.client.request("GET", path_of(cls.KIND, namespace, name)), cls)
        except ApiError as error:
            # A server that lacks the whole kind also says 404, but does not name the object.
            if error.status == HTTPStatus.NOT_FOUND and str(error).endswith('" not found'):
                return None
            raise

    async def _objects(self, cls: type[T], query: dict[str, str]) -> builtins.list[T]:
        return self.client.decode_page(await self._from_cache(cls.KIND, query, "application/json"), cls).items

    async def _from_cache(self, kind: Kind, query: dict[str, str], accept: str) -> bytes:
        query = query | {"resourceVersion": "0"}
        # The reader's own deadline limits the request.
        return await self.client.request("GET", path_of(kind), query, accept=accept, seconds=None)


def are_few(nodes: Collection[str], fleet_size: int) -> bool:
    return len(nodes) <= fleet_size * READ_SINGLY_SHARE


def gap_for(source: str, error: Exception) -> Gap:
    status = getattr(error, "status", 0)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return Gap(source, Cause.FORBIDDEN, str(error))
    if status == HTTPStatus.NOT_FOUND:
        return Gap(source, Cause.NOT_INSTALLED, "not installed")
    return Gap(source, Cause.DOWN, str(error))


def grouped(items: Iterable[R] | None, keys_of: Callable[[R], Iterable[str]]) -> dict[str, list[R]]:
    """Indexes what a list returned, as an informer's index does. An item is in the group of each of its keys."""
    groups: dict[str, list[R]] = {}
    for item in items or ():
        for key in keys_of(item):
            groups.setdefault(key, []).append(item)
    return groups
