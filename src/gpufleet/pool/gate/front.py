"""The gate's port: it reads a connection's secret, then refuses it or joins it to its lease's server."""

import asyncio
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import prometheus_client as metrics
import structlog

from gpufleet.api.errors import FleetError
from gpufleet.pool.gate import hello
from gpufleet.pool.gate.certificate import Certificate
from gpufleet.pool.gate.hello import Refusal
from gpufleet.pool.gate.peers import Peer, PlainPeer, SecurePeer, tune
from gpufleet.pool.gate.servers import Server

HELLO_SECONDS = 10
FAREWELL_SECONDS = 1
# Connections that have shown no valid secret yet. They never take a client's place.
MAX_STRANGERS = 2048
MAX_STRANGERS_PER_ADDRESS = 256
# One lease may have a quarter of the connections.
LEASE_SHARES = 4

_log = structlog.get_logger()
_connections = metrics.Gauge("gpufleet_gate_connections", "Connections that are joined to a server.")
_results = metrics.Counter("gpufleet_gate_handshakes", "Connections, by how their handshake ended.", ["result"])


def listen(bind: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((bind, port), backlog=1024)
    except OSError as error:
        raise FleetError(f"cannot listen on {bind}:{port}: {error.strerror}") from None
    listener.setblocking(False)
    return listener


class Front:
    """`admit(secret)` gives that lease's server, or raises a Refusal."""

    def __init__(self, admit: Callable[[str], Awaitable[Server]], certificate: Certificate | None, limit: int) -> None:
        self._admit = admit
        self._certificate = certificate
        self._limit = limit
        self._strangers: Counter[str] = Counter()
        self._joined = 0
        _connections.set_function(lambda: self._joined)

    async def run(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    connection, (address, _) = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    _log.warning("cannot accept a connection", error=str(error))
                    await asyncio.sleep(1)
                    continue
                if self._strangers.total() >= MAX_STRANGERS or self._strangers[address] >= MAX_STRANGERS_PER_ADDRESS:
                    _results.labels("flood").inc()
                    connection.close()
                else:
                    self._strangers[address] += 1
                    tasks.create_task(self._serve(connection, address))
                # An accept that need not wait would otherwise let nothing else run.
                await asyncio.sleep(0)

    async def _serve(self, connection: socket.socket, address: str) -> None:
        visit = _Visit(connection, address)
        try:
            with closing(visit):
                try:
                    server = await self._greet(visit)
                finally:
                    self._strangers -= Counter([address])
                if server:
                    await self._join(visit, server)
        except OSError as error:
            _log.debug("connection failed", address=address, error=str(error))
        except Exception:
            # One connection's trouble must not end everyone's, which cannot be made again.
            _log.exception("connection failed", address=address)

    async def _greet(self, visit: "_Visit") -> Server | None:
        try:
            return await self._admit(await visit.read_secret(self._certificate))
        except Refusal as refusal:
            await visit.refuse(refusal)
            return None

    async def _join(self, visit: "_Visit", server: Server) -> None:
        share = max(self._limit // LEASE_SHARES, 1)
        if self._joined >= self._limit:
            return await visit.refuse(Refusal("full", f"this node has its {self._limit} connections"))
        if len(server.connections) >= share:
            return await visit.refuse(Refusal("full", f"this lease has its {share} connections"))
        self._joined += 1
        try:
            with server.attached(), await server.connect() as inner:
                tune(inner)
                await asyncio.get_running_loop().sock_sendall(inner, visit.received)
                _results.labels("admitted").inc()
                await visit.peer.join(inner)
        except Refusal as refusal:
            await visit.refuse(refusal)
        finally:
            self._joined -= 1


class _Visit:
    def __init__(self, connection: socket.socket, address: str) -> None:
        self._connection = connection
        self._address = address
        self.peer: Peer = PlainPeer(connection)
        self.received = b""

    def close(self) -> None:
        self.peer.close()

    async def read_secret(self, certificate: Certificate | None) -> str:
        tune(self._connection)
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                if certificate:
                    await self._secure(certificate)
                while (secret := hello.secret_of(self.received)) is None:
                    if not (data := await self.peer.read(hello.MAX_BYTES)):
                        raise ConnectionAbortedError("it left before its headers were whole")
                    self.received += data
        except TimeoutError:
            raise Refusal("slow", f"no whole request came within {HELLO_SECONDS} s") from None
        return secret

    async def _secure(self, certificate: Certificate) -> None:
        start = await PlainPeer(self._connection).peek()
        if start and not hello.is_tls(start):
            self.received = start
            raise Refusal("malformed", "this gate needs TLS: put https:// before its address")
        try:
            self.peer = await SecurePeer.accept(self._connection, certificate.context())
        except OSError:
            _results.labels("tls-failed").inc()
            raise

    async def refuse(self, refusal: Refusal) -> None:
        _results.labels(refusal.kind).inc()
        # Anyone can cause the others, as often as they like.
        log = _log.info if refusal.kind in ("full", "withheld", "server-failed") else _log.debug
        log("refused", address=self._address, reason=str(refusal))
        with suppress(OSError, ValueError):
            async with asyncio.timeout(FAREWELL_SECONDS):
                await self.peer.send_last(hello.answer(self.received, refusal))
                # Closing with bytes unread would reset the connection, and the reason could be lost.
                while await self.peer.read(hello.MAX_BYTES):
                    pass
