"""Records a process's writes, and sends them again with nothing in between: the floor that the API server sets.

`python -m benchmarks.replay FILE ARGUMENT...` runs `gpufleet ARGUMENT...` and saves its writes when it stops.
"""

import asyncio
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest import mock

import msgspec

from gpufleet.api.meta import Object
from gpufleet.kube.client import Client

_UID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_VERSION = re.compile(r'"resourceVersion":"\d+"')


class Write(msgspec.Struct):
    sent_at: float
    method: str
    path: str
    query: dict[str, str] | None
    body: str
    content_type: str
    uid: str


@contextmanager
def recorded(writes: list[Write]) -> Iterator[None]:
    """Every client of this process adds the writes that succeed."""
    stream = Client.stream

    @asynccontextmanager
    async def recording(self, method, path, query=None, body=None, **options):
        sent_at = time.time()
        async with stream(self, method, path, query, body, **options) as response:
            if method != "GET":
                uid = msgspec.json.decode(await response.read(), type=Object).metadata.uid if method == "POST" else ""
                text, kind = msgspec.json.encode(body).decode(), options.get("content_type", "application/json")
                writes.append(Write(sent_at, method, path, query, text, kind, uid))
            # The body of a POST has been taken from the stream, and only `read` gives it again.
            yield mock.Mock(wraps=response, content=response) if method == "POST" else response

    with mock.patch.object(Client, "stream", recording):
        yield


async def replay(
    client: Client,
    writes: list[Write],
    twins: dict[str, str],
    known: dict[str, Object],
    uids: dict[str, str],
    width: int,
) -> float:
    """Sends each node's writes in order to its twin, `width` nodes at a time. Returns the seconds that took.

    `known` has the twins' present objects by path, and `uids` their UIDs by those of the originals.
    """
    node_name = re.compile("|".join(twins))
    chains: dict[str, list[Write]] = defaultdict(list)
    for write in sorted(writes, key=lambda each: each.sent_at):
        if found := node_name.search(write.path + write.body):
            path, body = (text.replace(found[0], twins[found[0]]) for text in (write.path, write.body))
            chains[found[0]].append(msgspec.structs.replace(write, path=path, body=body))
    versions = {path: each.metadata.resource_version for path, each in known.items()}
    pending = list(chains.values())

    async def send(write: Write) -> None:
        path = write.path.removesuffix("/status")
        body = _UID.sub(lambda found: uids.get(found[0], found[0]), write.body)
        body = _VERSION.sub(f'"resourceVersion":"{versions.get(path, "")}"', body)
        answer = await client.request(write.method, write.path, write.query, msgspec.Raw(body), write.content_type)
        stored = msgspec.json.decode(answer, type=Object).metadata
        versions[f"{path}/{stored.name}" if write.method == "POST" else path] = stored.resource_version
        uids[write.uid] = stored.uid

    async def work() -> None:
        while pending:
            for write in pending.pop():
                await send(write)

    started = time.monotonic()
    await asyncio.gather(*(work() for _ in range(width)))
    return time.monotonic() - started


if __name__ == "__main__":
    from gpufleet.cli.main import main

    file, writes = Path(sys.argv.pop(1)), []
    try:
        with recorded(writes):
            main()
    finally:
        file.write_bytes(msgspec.json.encode(writes))
