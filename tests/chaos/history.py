"""Records every change to the kinds that matter, also across a restart of the API server."""

import asyncio
import contextlib
import json

import aiohttp

from gpufleet.kube.client import ApiError
from tests.chaos.api import KINDS, path_of, until
from tests.chaos.evidence import Change


class History:
    def __init__(self, api, changes):
        self._api, self._changes = api, changes
        self._objects = {kind: {} for kind in KINDS}
        self._revisions = {}

    def get(self, kind, name):
        return self._objects[kind].get(name)

    def all(self, kind):
        return list(self._objects[kind].values())

    @contextlib.asynccontextmanager
    async def recording(self):
        for kind in KINDS:
            self._adopt(kind, *await self._list(kind))
        watches = [asyncio.create_task(self._follow(kind)) for kind in KINDS]
        try:
            yield
        finally:
            for each in watches:
                each.cancel()
            for each in watches:
                with contextlib.suppress(asyncio.CancelledError):
                    await each

    async def next_change(self, kinds, seconds):
        """Returns just after one of these kinds has changed, or after `seconds`."""
        seen = len(self._changes)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not any(each.kind in kinds for each in self._changes[seen:]):
                    await asyncio.sleep(0.01)

    async def catch_up(self):
        """Returns a present revision, up to which every change is recorded."""
        revision, _ = await self._list("GPUStack")
        await asyncio.gather(*(self._reach(kind, revision) for kind in KINDS))
        return revision

    async def _reach(self, kind, revision):
        """A quiet watch shows no progress, so it is compared with a list."""
        _, objects = await self._list(kind)

        def recorded():
            return self._revisions[kind] >= revision or _versions(objects) == _versions(self._objects[kind])

        await until(f"the watch of {kind}", recorded)

    async def _follow(self, kind):
        too_old = False
        while True:
            try:
                if too_old:
                    await self._fill_gap(kind, *await self._list(kind))
                    too_old = False
                await self._watch(kind)
            except ApiError as error:
                too_old |= error.status == 410
                await asyncio.sleep(0.2)

    async def _watch(self, kind):
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": str(self._revisions[kind])}
        forever = aiohttp.ClientTimeout(total=None)
        async with self._api.client.stream("GET", path_of(kind), query, timeout=forever) as response:
            partial = b""
            async for chunk in response.content.iter_any():
                *lines, partial = (partial + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    item = event["object"]
                    if event["type"] == "ERROR":
                        raise ApiError(item["code"], item["message"])
                    self._revisions[kind] = _revision(item)
                    if event["type"] != "BOOKMARK":
                        self._record(Change(_revision(item), kind, item, event["type"] == "DELETED"))

    async def _list(self, kind, revision=None):
        query = {"resourceVersion": str(revision), "resourceVersionMatch": "Exact"} if revision else None
        listed = await self._api.call("GET", path_of(kind), query)
        return _revision(listed), {each["metadata"]["name"]: each for each in listed["items"]}

    async def _fill_gap(self, kind, revision, objects):
        """A new API server cannot replay what came before it. etcd can list any revision, so bisection finds it."""
        while _versions(objects) != _versions(self._objects[kind]) and revision - self._revisions[kind] > 1:
            await self._fill_gap(kind, *await self._list(kind, (self._revisions[kind] + revision) // 2))
        self._adopt(kind, revision, objects)

    def _adopt(self, kind, revision, objects):
        known = self._objects[kind]
        for name in known.keys() - objects.keys():
            self._record(Change(revision, kind, known[name], deleted=True))
        for name, item in objects.items():
            if name not in known or _revision(known[name]) != _revision(item):
                self._record(Change(_revision(item), kind, item))
        self._revisions[kind] = revision

    def _record(self, change):
        change.object["metadata"].pop("managedFields", None)
        self._changes.append(change)
        if change.deleted:
            self._objects[change.kind].pop(change.name, None)
        else:
            self._objects[change.kind][change.name] = change.object


def _revision(item):
    return int(item["metadata"]["resourceVersion"])


def _versions(objects):
    return {name: _revision(item) for name, item in objects.items()}
