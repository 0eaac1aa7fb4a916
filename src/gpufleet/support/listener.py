"""Serves HTTP for all of our processes, with deadlines, a limit on connections, and errors that quote no request."""

import asyncio
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, cast

import msgspec
import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from gpufleet.api.errors import FleetError, InputError

MAX_CONNECTIONS = 512
# For the TLS handshake and the first request's headers together.
FIRST_REQUEST_SECONDS = 10
BODY_SECONDS = 120
# For the caller to take a reply and send its next headers. Load balancers usually close theirs after 60 seconds.
IDLE_SECONDS = 75

_BACKLOG = 1024

_log = structlog.get_logger()


def parse_address(text: str, flag: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise InputError(f"{flag} must be HOST:PORT or :PORT, not {text!r}")
    return host.strip("[]"), int(port)


def bind(host: str, port: int) -> list[socket.socket]:
    """Binds a socket for each address of `host`. An empty host means all of this machine's addresses."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        addresses = {(family, address) for family, _, _, _, address in found if _is_supported(family)}
        with ExitStack() as opened:
            sockets = [opened.enter_context(socket.create_server(at, family=family)) for family, at in addresses]
            opened.pop_all()
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise FleetError(f"cannot listen on {host}:{port}: {cause}") from None
    return sockets


def json_response(body: object) -> web.Response:
    return web.json_response(body=msgspec.json.encode(body))


def _is_supported(family: socket.AddressFamily) -> bool:
    """Returns False for IPv6 on a kernel that has it turned off."""
    with suppress(OSError), socket.socket(family):
        return True
    return False


@asynccontextmanager
async def listening(
    app: web.Application,
    sockets: Sequence[socket.socket],
    tls: ssl.SSLContext | None = None,
    *,
    max_connections: int | None = None,
    shutdown_seconds: float = 1,
    cancel_abandoned: bool = False,
) -> AsyncIterator[None]:
    """Serves `app` on `sockets`, and closes them. `cancel_abandoned` stops a handler whose caller has gone."""
    app.middlewares.insert(0, _track_request)
    runner = web.AppRunner(app, shutdown_timeout=shutdown_seconds, handler_cancellation=cancel_abandoned)
    await runner.setup()
    assert runner.server
    # Half of the process's files are left for its other work.
    limit = min(max_connections or MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    listener = _Listener(runner.server, tls, limit)
    for bound in sockets:
        bound.listen(_BACKLOG)
        bound.setblocking(False)
    accepting = [asyncio.create_task(listener.accept(bound)) for bound in sockets]
    try:
        yield
    finally:
        await _cancel(accepting)
        for bound in sockets:
            bound.close()
        await runner.cleanup()
        await _cancel(list(listener.tasks))


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class _Listener:
    def __init__(self, server: web.Server, tls: ssl.SSLContext | None, limit: int) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._server = server
        self._tls = tls
        self._limit = limit
        # The tasks of the connections that wait for their caller, longest wait first.
        self._waiting: dict[asyncio.Task[None], None] = {}

    async def accept(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError as error:
                _log.warning("cannot accept a connection", error=str(error))
                await asyncio.sleep(1)
                continue
            if len(self.tasks) >= self._limit and self._waiting:
                # Silent connections must not keep callers out.
                await _cancel([next(iter(self._waiting))])
            if len(self.tasks) < self._limit:
                self.tasks.add(asyncio.create_task(self._serve(accepted)))
            else:
                accepted.close()
            # An accept that need not wait would otherwise let nothing else run.
            await asyncio.sleep(0)

    async def _serve(self, accepted: socket.socket) -> None:
        loop, task, transport = asyncio.get_running_loop(), asyncio.current_task(), None
        assert task
        connection = _Connection(self._server, task, self._waiting)
        connection.wait_for_caller(FIRST_REQUEST_SECONDS)
        try:
            with suppress(OSError):
                transport, _ = await loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
                await connection.closed.wait()
        finally:
            connection.closed.set()
            connection.stop_waiting()
            self.tasks.discard(task)
            if transport:
                transport.abort()


class _Connection(web.RequestHandler):
    """One caller's connection. Cancelling `task` closes it."""

    def __init__(self, server: web.Server, task: asyncio.Task[None], waiting: dict[asyncio.Task[None], None]) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self.closed = asyncio.Event()
        self._task = task
        self._waiting = waiting
        self._deadline: asyncio.TimerHandle | None = None

    def wait_for_caller(self, seconds: float) -> None:
        self.stop_waiting()
        if not self.closed.is_set():
            self._waiting[self._task] = None
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._task.cancel)

    def stop_waiting(self) -> None:
        self._waiting.pop(self._task, None)
        if self._deadline:
            self._deadline.cancel()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Hides the parser's message: it quotes the refused line, which may hold a token, and replies are logged."""
        if isinstance(exc, HttpProcessingError):
            message = "The request is not valid HTTP. Check that no header is too long or ends in a carriage return."
        return super().handle_error(request, status, exc, message)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        if isinstance(error := kw.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            _log.warning("refused a request that is not valid HTTP", cause=type(error).__name__)
        else:
            super().log_exception(*args, **kw)


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Lifts the connection's deadline from when the whole request has arrived until its handler returns."""
    connection, handling = cast(_Connection, request.protocol), True
    connection.wait_for_caller(BODY_SECONDS)
    request.content.on_eof(lambda: connection.stop_waiting() if handling else None)
    try:
        return await handler(request)
    finally:
        handling = False
        connection.wait_for_caller(IDLE_SECONDS)
