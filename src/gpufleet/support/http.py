"""The HTTP client for every service but the Kubernetes API and OCI registries, which have their own.

It applies the proxy variables, sends a bearer token, limits the time and the size of a reply, and raises one error
whose message holds no password, token or signed URL. It never retries: put `support.backoff.retries` around it.

    async with HttpClient(f"the hub at {url}", url, token=Path("token"), tls=client_context(ca_file)) as hub:
        zones = await hub.call(Zones, "GET", "/zones")
        await hub.send("DELETE", f"/zones/{path_segment(zones[0].id)}")

    async with HttpClient("the download server") as client:
        await client.download(url, file.write, max_mib=512)
"""

import re
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from gpufleet import __version__
from gpufleet.api.errors import FleetError, InputError
from gpufleet.support.files import read_token
from gpufleet.support.proxies import proxy_for
from gpufleet.support.tls import ALTERED_CODE, host_of, refuse_clear_text

T = TypeVar("T")

MAX_REPLY_MIB = 64
# aiohttp raises ValueError for a malformed proxy, and for a login that it cannot encode.
HTTP_ERRORS = (aiohttp.ClientError, TimeoutError, ValueError)

_MAX_ERROR_BYTES = 64 << 10
_STALLED_DOWNLOAD_SECONDS = 30
_UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError)


@dataclass(eq=False)
class HttpError(FleetError):
    """A request failed. The message is safe for logs, status fields and Events."""

    message: str
    # 0 if no reply came. A 2xx status means that the reply was too large or could not be decoded.
    status: int = 0
    _: KW_ONLY
    # The body of an error reply, with the request's credential hidden.
    text: str = ""
    # The same request may succeed later: the network failed, or the status is 429 or 5xx.
    temporary: bool = False
    # The request certainly never reached the server, so it changed nothing.
    unsent: bool = False
    timed_out: bool = False
    tls_failed: bool = False

    def __str__(self) -> str:
        return self.message


class RequestOptions(TypedDict, total=False):
    query: Mapping[str, str | int] | None
    headers: Mapping[str, str]
    # Replaces the client's token. An empty one sends none.
    token: str | Path
    # Replaces the client's deadline. None waits without end, as for a log that is followed.
    seconds: float | None
    # Ends the request if the server sends nothing for this long.
    idle_seconds: float
    # Names the request in errors and for `on_reply`, as in "the hub answered register with 500".
    operation: str


def one_line(text: str) -> str:
    """Shortens a server's reply, so that it fits in an error message."""
    return " ".join(text[:400].split())


@dataclass(repr=False, eq=False)
class HttpClient:
    """Sends requests to one server. It can be created anywhere, and `async with` closes its connections."""

    # Names the server in errors, such as "the registry at https://hub:8470".
    name: str
    base_url: str = ""
    _: KW_ONLY
    # A file is read again for each request, because the kubelet replaces mounted tokens.
    token: str | Path = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    # A function, such as `ReloadingContext.current`, is called for each request. None trusts the system's CAs.
    tls: ssl.SSLContext | Callable[[], ssl.SSLContext] | None = None
    # Replaces the URL's host in the Host header and in the certificate check.
    host: str = ""
    unix_socket: str = ""
    use_proxy: bool = True
    # False opens a new connection for each request, so that a stale one cannot leave its result in doubt.
    keep_alive: bool = True
    seconds: float | None = 30
    connect_seconds: float = 10
    # Finds the cause in the body of an error reply.
    explain: Callable[[str], str] = one_line
    # Called with the operation and the status, which is 0 if no reply came. For metrics.
    on_reply: Callable[[str, int], object] = lambda operation, status: None
    _session: aiohttp.ClientSession | None = field(default=None, init=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def call(
        self, shape: type[T], method: str, path: str, body: object = None, **options: Unpack[RequestOptions]
    ) -> T:
        """Sends a request, and decodes its JSON reply."""
        reply = await self.send(method, path, body, **options)
        try:
            return msgspec.json.decode(reply, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HttpError(f"cannot read the reply from {self.name}: {error}", 200) from None

    async def send(self, method: str, path: str, body: object = None, **options: Unpack[RequestOptions]) -> bytes:
        """Sends a request, and returns the body of its reply."""
        reply = bytearray()
        async with self.stream(method, path, body, **options) as response:
            await _copy(response, reply.extend, MAX_REPLY_MIB, f"the reply from {self.name}")
        return bytes(reply)

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        any_status: bool = False,
        **options: Unpack[RequestOptions],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request, and yields the reply before its body is read.

        `path` is already percent-encoded: see `path_segment`. A `body` of bytes is sent as it is, and any other as
        JSON. A status other than 2xx raises HttpError, unless `any_status` is set. Redirects are not followed.
        """
        headers = {"Content-Type": "application/json", **self.headers, **options.get("headers", {})}
        if source := options.get("token", self.token):
            headers["Authorization"] = f"Bearer {read_token(source) if isinstance(source, Path) else source}"
        if self.host:
            headers["Host"] = self.host
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        operation, response = options.get("operation", ""), None
        try:
            async with self._opened().request(
                method,
                URL(str(URL(self.base_url)).rstrip("/") + path, encoded=True) if path else self.base_url,
                params=options.get("query"),
                data=data,
                headers=headers,
                ssl=self._tls_now(),
                server_hostname=host_of(f"//{self.host}") if self.host and self.base_url.startswith("https:") else None,
                allow_redirects=False,
                timeout=self._timeout(options.get("seconds", self.seconds), options.get("idle_seconds")),
                proxy=self._proxy,
            ) as response:
                self.on_reply(operation, response.status)
                if not (any_status or 200 <= response.status < 300):
                    raise await self._refusal(response, operation, headers.get("Authorization", ""))
                yield response
        except HTTP_ERRORS as error:
            if response and isinstance(error, ValueError):
                raise  # the caller's own, from inside its `async with`
            self.on_reply(operation, 0)
            raise _network_error(error, self.name) from None

    async def download(
        self,
        url: str,
        write: Callable[[bytes], object],
        *,
        max_mib: int,
        seconds: float = 900,
        headers: Mapping[str, str] | None = None,
        require_tls: bool = False,
        decompress: bool = True,
    ) -> None:
        """Fetches any URL, following redirects, and passes the body to `write` in pieces. It sends no token.

        Set `require_tls` for code that no digest verifies. It refuses clear text at each redirect too.
        """
        name = shown_url(url)
        try:
            async with self._opened().get(
                url,
                headers=headers,
                ssl=self._tls_now(),
                timeout=self._timeout(seconds, _STALLED_DOWNLOAD_SECONDS),
                auto_decompress=decompress,
                middlewares=[_only_with_tls, _through_proxy] if require_tls else [_through_proxy],
            ) as response:
                if not 200 <= (status := response.status) < 300:
                    message = f"cannot download {name}: {status} {response.reason}"
                    raise HttpError(message, status, temporary=_is_temporary(status))
                await _copy(response, write, max_mib, name)
        except HTTP_ERRORS as error:
            failure = _network_error(error, name)
            failure.message = f"cannot download {name}: {cause_of(error)}"
            raise failure from None

    @cached_property
    def _proxy(self) -> str | None:
        return proxy_for(self.base_url) if self.use_proxy else None

    def _opened(self) -> aiohttp.ClientSession:
        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(self.unix_socket, force_close=not self.keep_alive, limit=0)
                if self.unix_socket
                else aiohttp.TCPConnector(force_close=not self.keep_alive, limit=0),
                headers={"User-Agent": f"gpufleet/{__version__}"},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    def _tls_now(self) -> ssl.SSLContext | bool:
        return self.tls() if callable(self.tls) else self.tls or True

    def _timeout(self, seconds: float | None, idle_seconds: float | None) -> aiohttp.ClientTimeout:
        return aiohttp.ClientTimeout(total=seconds, sock_connect=self.connect_seconds, sock_read=idle_seconds)

    async def _refusal(self, response: aiohttp.ClientResponse, operation: str, authorization: str) -> HttpError:
        reply = bytearray()
        while len(reply) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
            reply += chunk
        text, status = reply.decode(errors="replace").strip(), response.status
        # Some servers and proxies repeat the request's headers in an error.
        if credential := authorization.partition(" ")[2]:
            text = text.replace(credential, "***")
        answer = f"{operation} with {status}" if operation else status
        message = f"{self.name} answered {answer}: {self.explain(text) or response.reason}"
        return HttpError(message, status, text=text, temporary=_is_temporary(status))


def path_segment(name: str) -> str:
    """Encodes a name for a URL's path. Dots alone are refused, because they would lead to another route."""
    if not name.strip("."):
        raise InputError(f"{name!r} is not an id")
    return quote(name, safe="", errors="replace")


def shown_url(url: str) -> str:
    """Removes the password and the query, which may hold a signature."""
    try:
        return str(URL(url).with_user(None).with_query(None))
    except ValueError:
        return "a malformed URL"


def cause_of(error: Exception) -> str:
    """Describes one of HTTP_ERRORS. aiohttp's own text often repeats a URL, with its password or signature."""
    match error:
        case aiohttp.ConnectionTimeoutError():
            return "Connection timeout"
        case TimeoutError():
            return "timed out"
        case OSError():
            return re.sub(r" ssl:(<[^>]*>|\S+)", "", str(error))
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status} {error.message}"
        case ValueError():
            return "its address or the proxy's is malformed, or has a login that cannot be sent"
        case aiohttp.ClientResponseError(status=400):
            return "the reply is not HTTP"
    return type(error).__name__


def _is_temporary(status: int) -> bool:
    return status == 429 or status >= 500


def _network_error(error: Exception, server: str) -> HttpError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return HttpError(f"{server} is not trusted: {error.certificate_error}", unsent=True, tls_failed=True)
    # A server that stops in the middle of a handshake is only away.
    cut_off = ssl.SSLEOFError | ssl.SSLZeroReturnError
    if isinstance(error, aiohttp.ClientConnectorSSLError) and not isinstance(error.os_error, cut_off):
        return HttpError(f"no TLS with {server}: {error.os_error}", unsent=True, tls_failed=True)
    unsent = isinstance(error, _UNSENT)
    message = f"{'cannot reach' if unsent else 'no answer from'} {server}: {cause_of(error)}"
    return HttpError(message, temporary=True, unsent=unsent, timed_out=isinstance(error, TimeoutError))


async def _copy(response: aiohttp.ClientResponse, write: Callable[[bytes], object], max_mib: int, what: str) -> None:
    size = 0
    async for chunk in response.content.iter_any():
        size += len(chunk)
        if max(size, response.content_length or 0) > max_mib << 20:
            raise HttpError(f"{what} is larger than {max_mib} MiB", response.status)
        write(chunk)


async def _through_proxy(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Chooses the proxy for each request, since a redirect may lead to a host that NO_PROXY treats differently."""
    if proxy := proxy_for(str(request.url)):
        request.update_proxy(URL(proxy), None, None)
    return await send(request)


async def _only_with_tls(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    refuse_clear_text(str(request.url), "the installer's address and each of its redirects", ALTERED_CODE)
    return await send(request)
