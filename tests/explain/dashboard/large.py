"""A stand-in for the API server of a large fleet, as a real one takes a minute to fill."""

import asyncio
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec

from gpufleet.kube.client import ListMetadata, PageOf
from gpufleet.kube.decoding import decode
from tests.explain.fleet import READY, inventory

WELL, ILL = (msgspec.Raw(msgspec.json.encode(inventory("n", 8, faulty=faulty))) for faulty in ([], [2]))


def named(name, status, **more):
    return {"metadata": {"name": name, "resourceVersion": "1"}, "status": status} | more


class LargeFleet:
    """One node in 500 has a faulty GPU."""

    server, context = "https://127.0.0.1:6443", "large"

    def __init__(self, size, **more_objects):
        names = [f"n{index}" for index in range(size)]
        self._events = defaultdict(asyncio.Queue)
        self.watches = Counter()
        self._objects = more_objects | {
            "gpunodes": [named(name, WELL if index % 500 else ILL) for index, name in enumerate(names)],
            "nodes": [named(name, READY) for name in names],
            "pods": [named(name, READY, spec={"nodeName": name}) for name in names],
        }

    async def break_a_gpu(self, node):
        events = self._events["gpunodes"]
        events.put_nowait(msgspec.json.encode({"type": "MODIFIED", "object": named(node, ILL)}) + b"\n")
        await events.join()

    decode = staticmethod(decode)

    async def floor(self, *_):
        return ""

    def last_served(self, kind):
        return kind

    async def latest(self, *_):
        return ListMetadata("1")

    async def request(self, *_, **__):
        """Only the list of Slurm sites is read in this way, and there are none."""
        return b'{"metadata": {}, "items": []}'

    def decode_page(self, data, cls):
        return decode(data, PageOf[cls])

    async def pages(self, cls, *_):
        listed = self._objects.get(cls.KIND.plural, ())
        yield PageOf(ListMetadata("1"), [decode(msgspec.json.encode(each), cls) for each in listed])

    @asynccontextmanager
    async def stream(self, method, path, *_, **__):
        plural = path.rpartition("/")[2]

        async def events():
            queue = self._events[plural]
            while True:
                yield await queue.get()
                queue.task_done()

        self.watches[plural] += 1
        try:
            yield SimpleNamespace(content=SimpleNamespace(iter_any=events))
        finally:
            self.watches[plural] -= 1
