"""Each lease's server, from its first connection to its revocation."""

import asyncio
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import structlog
from prometheus_client import Gauge

from gpufleet.api.errors import FleetError
from gpufleet.api.gpunode import GPU
from gpufleet.pool.gate.hello import Refusal
from gpufleet.pool.gate.sandbox import GRACE_SECONDS, Program, Sandbox

# A server that takes longer to end has outlived SIGKILL, and its GPUs are withheld.
STUCK_SECONDS = GRACE_SECONDS + 10

_log = structlog.get_logger()
_servers = Gauge("gpufleet_gate_servers", "Leases' servers, by state.", ["state"])


def _files(gpus: Sequence[GPU]) -> dict[str, tuple[str, ...]]:
    return {gpu.uuid: gpu.device_files for gpu in gpus}


class Server:
    def __init__(self, client: str, gpus: Sequence[GPU], program: Program, forerunners: list["Server"]) -> None:
        self.client = client
        self.uuids = tuple(gpu.uuid for gpu in gpus)
        self.files = _files(gpus)
        self.connections: set[asyncio.Task[Any]] = set()
        self.ended = asyncio.Event()
        self.stuck = False
        self._gpus = gpus
        self._program = program
        self._forerunners = forerunners
        self._sandbox: Sandbox | None = None
        self._starting = asyncio.Lock()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The task that is in here is cancelled when the lease ends."""
        task = asyncio.current_task()
        assert task
        self.connections.add(task)
        try:
            yield
        finally:
            self.connections.remove(task)

    async def connect(self) -> socket.socket:
        await self._await_forerunners()
        try:
            async with self._starting:
                if self._sandbox and not self._sandbox.running:
                    _log.warning("a server had ended", client=self.client, output=self._sandbox.last_words)
                    await self._sandbox.stop()
                    self._sandbox = None
                if self._sandbox is None:
                    self._sandbox = Sandbox(self._program, self._gpus)
                    _log.info("started a server", client=self.client, gpus=self.uuids)
            return await self._sandbox.connect()
        except FleetError as error:
            _log.error("a server failed", client=self.client, error=str(error))
            raise Refusal("server-failed", "the lease's server did not start, and the gate's log says why") from None

    async def _await_forerunners(self) -> None:
        try:
            async with asyncio.timeout(STUCK_SECONDS):
                for each in self._forerunners:
                    await each.ended.wait()
        except TimeoutError:
            raise Refusal("withheld", "an earlier lease's server has not let go of the GPU") from None
        self._forerunners = []

    async def stop(self) -> None:
        if self._sandbox:
            await self._sandbox.stop()
        self.ended.set()


class Servers:
    """`on_change()` is called when a server has ended or turns out to be stuck."""

    def __init__(self, program: Program, on_change: Callable[[], None]) -> None:
        self.ending: dict[Server, asyncio.Task[None]] = {}
        self._live: dict[str, Server] = {}
        self._program = program
        self._on_change = on_change
        _servers.labels("serving").set_function(self._live.__len__)
        _servers.labels("ending").set_function(self.ending.__len__)

    def for_client(self, client: str, gpus: Sequence[GPU]) -> Server:
        if client in self._live and self._live[client].files != _files(gpus):
            # A driver that is loaded again may number the GPUs anew, and the old files then lead to others.
            self.keep_only(self._live.keys() - {client})
        if client not in self._live:
            uuids = {gpu.uuid for gpu in gpus}
            forerunners = [each for each in self.ending if not uuids.isdisjoint(each.uuids)]
            self._live[client] = Server(client, gpus, self._program, forerunners)
        return self._live[client]

    def keep_only(self, clients: Collection[str]) -> None:
        """Closes the others' connections now, and starts to end their servers."""
        for client in self._live.keys() - clients:
            server = self._live.pop(client)
            for connection in server.connections:
                connection.cancel()
            self.ending[server] = asyncio.create_task(self._end(server))

    async def _end(self, server: Server) -> None:
        try:
            async with asyncio.timeout(STUCK_SECONDS):
                await server.stop()
        except TimeoutError:
            _log.error("a server outlives SIGKILL", client=server.client, gpus=server.uuids)
            server.stuck = True
            self._on_change()
            await server.stop()
        _log.info("ended a server", client=server.client)
        del self.ending[server]
        self._on_change()

    async def close(self) -> None:
        self.keep_only(())
        if self.ending:
            await asyncio.wait(self.ending.values(), timeout=STUCK_SECONDS)
