"""The client's connections for a brief command: the standard library's HTTP client, with a thread for each request.

It loads in a tenth of aiohttp's time. It reads whole answers, and uses no proxy.
"""

import asyncio
import select
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from http.client import HTTP_PORT, HTTPS_PORT, HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import quote, urlencode, urlsplit

from gpufleet.kube.credentials import Credentials
from gpufleet.kube.transport import CONNECT_SECONDS, Refusal, Request, no_answer, refusal_of
from gpufleet.support.threads import detached


class _Connection(HTTPConnection):
    """One connection to the API server. Unlike HTTPSConnection, it obeys a kubeconfig's `tls-server-name`."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials, self._server = credentials, urlsplit(credentials.server)
        self.default_port = HTTPS_PORT if self._server.scheme == "https" else HTTP_PORT
        super().__init__(self._server.hostname or "", self._server.port or self.default_port, CONNECT_SECONDS)

    def connect(self) -> None:
        super().connect()
        if self._server.scheme == "https":
            name = self.credentials.tls_server_name or self.host
            self.sock = self.credentials.tls.wrap_socket(self.sock, server_hostname=name)
        self.sock.settimeout(None)

    def exchange(self, request: Request) -> tuple[HTTPResponse, bytes]:
        query = f"?{urlencode(request.query, quote_via=quote)}" if request.query else ""
        self.putrequest(request.method, self._server.path + request.path + query)
        for name, value in (*request.headers, *self.credentials.headers()):
            self.putheader(name, value.encode())
        if request.method != "GET":
            self.putheader("Content-Length", str(len(request.data or b"")))
        self.endheaders(request.data)
        with self.getresponse() as response:
            return response, response.read()

    def abort(self) -> None:
        """Also wakes a thread that waits for the answer, which closing alone would not."""
        if opened := self.sock:
            with suppress(OSError):
                # An SSLSocket's own method turns TLS off first, while the thread may still be sending.
                socket.socket.shutdown(opened, socket.SHUT_RDWR)
            opened.close()


class DirectConnections:
    def __init__(self) -> None:
        self._idle: list[_Connection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @asynccontextmanager
    async def send(self, credentials: Credentials, request: Request) -> AsyncIterator[bytes | Refusal]:
        """Yields the body of a successful answer. A redirect is a refusal."""
        try:
            async with asyncio.timeout(request.seconds):
                response, body = await self._exchange(credentials, request)
        except TimeoutError:
            raise no_answer(credentials, "timed out") from None
        except OSError as error:
            raise no_answer(credentials, str(error)) from None
        except HTTPException as error:
            raise no_answer(credentials, f"the reply is not HTTP, or is cut off ({type(error).__name__})") from None
        except ValueError:
            raise no_answer(credentials, "its address is malformed") from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            yield body
        else:
            yield refusal_of(request, response.status, response.reason, response.getheader("Retry-After", ""), body)

    async def _exchange(self, credentials: Credentials, request: Request) -> tuple[HTTPResponse, bytes]:
        connection = self._take(credentials)
        try:
            answer = await detached(lambda: connection.exchange(request))
        except BaseException:
            connection.abort()
            raise
        self._idle.append(connection)
        return answer

    def _take(self, credentials: Credentials) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            if connection.credentials is credentials and not _is_closed(connection):
                return connection
            connection.close()
        return _Connection(credentials)


def _is_closed(connection: _Connection) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    return not connection.sock or bool(select.select([connection.sock], [], [], 0)[0])
