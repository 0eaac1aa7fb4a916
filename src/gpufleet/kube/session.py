"""The client's connections to the API server through aiohttp, which can stream, use a proxy and open WebSockets.

aiohttp takes longer to import than a whole `kubectl get`, so a brief command uses `direct` instead.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp
from prometheus_client import Counter

from gpufleet.kube.credentials import Credentials
from gpufleet.kube.transport import CONNECT_SECONDS, ApiError, Refusal, Request, no_answer, refusal_of
from gpufleet.support.http import HTTP_ERRORS, cause_of

_requests = Counter("gpufleet_api_requests", "Requests to the API server, by method and status.", ["method", "code"])


class Session:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            # Watches keep their connections, so a limit could starve other requests. Work queues bound the rest.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            skip_auto_headers=["Accept-Encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def send(
        self, credentials: Credentials, request: Request, timeout: aiohttp.ClientTimeout | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse | Refusal]:
        """Yields a successful response before its body is read. `timeout` replaces the request's own."""
        headers, response = [*request.headers, *credentials.headers()], None
        try:
            async with self._session.request(
                request.method,
                credentials.server + request.path,
                params=request.query,
                data=request.data,
                headers=headers,
                timeout=timeout or aiohttp.ClientTimeout(total=request.seconds, sock_connect=CONNECT_SECONDS),
                ssl=credentials.tls,
                proxy=credentials.proxy,
                server_hostname=credentials.tls_server_name,
            ) as response:
                _requests.labels(request.method, response.status).inc()
                if response.ok:
                    yield response
                else:
                    retry_after, body = response.headers.get("Retry-After", ""), await response.read()
                    yield refusal_of(request, response.status, response.reason or "", retry_after, body)
        except HTTP_ERRORS as error:
            if response is not None and not isinstance(error, aiohttp.ClientError | TimeoutError):
                raise  # the caller's own error, from inside its `async with`
            _requests.labels(request.method, 0).inc()
            raise no_answer(credentials, cause_of(error)) from None

    async def websocket(
        self, credentials: Credentials, path: str, query: Sequence[tuple[str, str]], protocol: str, user_agent: str
    ) -> aiohttp.ClientWebSocketResponse:
        try:
            return await self._session.ws_connect(
                credentials.server + path,
                params=query,
                protocols=[protocol],
                headers=[("User-Agent", user_agent), *credentials.headers()],
                ssl=credentials.tls,
                proxy=credentials.proxy,
                server_hostname=credentials.tls_server_name,
            )
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, f"the API server answered {path} with status {error.status}") from None
        except HTTP_ERRORS as error:
            raise no_answer(credentials, cause_of(error)) from None
