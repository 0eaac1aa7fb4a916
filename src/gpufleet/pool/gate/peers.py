"""A client's connection, in the clear or with TLS, and how its bytes are carried to a server and back."""

import asyncio
import fcntl
import os
import socket
import ssl
import threading
from contextlib import suppress
from typing import Protocol, Self

CHUNK_BYTES = 1 << 20
# A pipe counts fragments, and those of a socket are larger than pages, so it holds more than its size.
_SPLICE_BYTES = 16 * CHUNK_BYTES


class Peer(Protocol):
    async def read(self, limit: int) -> bytes: ...

    async def send_last(self, data: bytes) -> None: ...

    async def join(self, server: socket.socket) -> None:
        """Returns when the server has closed, or either side has failed."""

    def close(self) -> None: ...


def tune(connection: socket.socket) -> None:
    """As Lupine does: small calls go out at once, and a dead peer is noticed within two minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 3}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class PlainPeer:
    """A thread for each direction has the kernel move the bytes, which never enter this process."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    async def read(self, limit: int) -> bytes:
        return await asyncio.get_running_loop().sock_recv(self._socket, limit)

    async def peek(self) -> bytes:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket)
        return self._socket.recv(8, socket.MSG_PEEK)

    async def send_last(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)
        self._socket.shutdown(socket.SHUT_WR)

    async def join(self, server: socket.socket) -> None:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        # The threads get the sockets for their own, or a number could be reused while one still writes to it.
        ends = [socket.socket(fileno=each.detach()) for each in (self._socket, server)]
        for each in ends:
            each.setblocking(True)

        def finish() -> None:
            for each in ends:
                each.close()
            done.set()

        def carry() -> None:
            upload = threading.Thread(target=_splice, args=ends, daemon=True)
            with suppress(RuntimeError):  # the pod has no thread left
                upload.start()
                _splice(*reversed(ends))
                _cut(*ends)
                upload.join()
            with suppress(RuntimeError):  # the gate has stopped
                loop.call_soon_threadsafe(finish)

        threading.Thread(target=carry, daemon=True).start()
        try:
            await done.wait()
        finally:
            _cut(*ends)

    def close(self) -> None:
        self._socket.close()


def _splice(source: socket.socket, target: socket.socket) -> None:
    pipe: tuple[int, ...] = ()
    try:
        pipe = outlet, inlet = os.pipe()
        with suppress(PermissionError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        incoming, outgoing = source.fileno(), target.fileno()
        while waiting := os.splice(incoming, inlet, _SPLICE_BYTES):
            while waiting:
                waiting -= os.splice(outlet, outgoing, waiting)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        _cut(source, target)
    finally:
        for each in pipe:
            os.close(each)


def _cut(*connections: socket.socket) -> None:
    for each in connections:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class SecurePeer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def accept(cls, connection: socket.socket, context: ssl.SSLContext) -> Self:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        owned = socket.socket(fileno=connection.detach())
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, owned, ssl=context, ssl_shutdown_timeout=5)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    async def read(self, limit: int) -> bytes:
        return await self._reader.read(limit)

    async def send_last(self, data: bytes) -> None:
        self._writer.write(data)
        self._writer.close()
        await self._writer.wait_closed()

    async def join(self, server: socket.socket) -> None:
        owned = socket.socket(fileno=server.detach())
        reader, writer = await asyncio.open_connection(sock=owned, limit=CHUNK_BYTES)

        async def upload() -> None:
            try:
                await _copy(self._reader, writer)
                writer.write_eof()
            except OSError:
                writer.transport.abort()

        uploading = asyncio.create_task(upload())
        try:
            await _copy(reader, self._writer)
            await self.send_last(b"")
        finally:
            uploading.cancel()
            writer.transport.abort()

    def close(self) -> None:
        self._writer.transport.abort()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    while data := await source.read(CHUNK_BYTES):
        target.write(data)
        await target.drain()
