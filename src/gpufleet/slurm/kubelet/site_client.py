"""Sends requests to the site, and monitors whether the site answers."""

import asyncio
import html
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Self, TypeVar

import aiohttp
import structlog
from prometheus_client import Counter

from gpufleet.api.errors import FleetError, InputError
from gpufleet.kube.telemetry import trace_headers
from gpufleet.slurm import protocol
from gpufleet.slurm.kubelet.config import Config
from gpufleet.slurm.protocol import Ping
from gpufleet.support.clock import wait_at_most
from gpufleet.support.http import HttpClient, HttpError
from gpufleet.support.tls import ReloadingContext, client_context, load_identity, refuse_clear_text

T = TypeVar("T")

PING_SECONDS = 10
FAILURES_UNTIL_UNREACHABLE = 3
# How much of an error's or a ping's text is kept.
MAX_KEPT_BYTES = 4096
_PLUGIN_PREFIX = "call exit status: "
_TURNED_AWAY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS)

_log = structlog.get_logger()
_requests = Counter("gpufleet_site_requests", "Requests to the site, by route and status.", ["route", "code"])


class SiteError(FleetError):
    """A request to the site failed. `status` is 0 if no answer came, and `text` is the body of the answer."""

    def __init__(self, message: str, status: int = 0, text: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.text = _unwrapped(text)
        # Whether interLink's API server was passing on its plugin's answer.
        self.from_plugin = _PLUGIN_PREFIX in text


class NotSent(SiteError):
    """The site certainly did not act on the request."""


class SiteClient:
    """Use as `async with`. `before_change` is called before each change to a job, and may raise to stop it."""

    def __init__(self, config: Config, before_change: Callable[[], None] = lambda: None) -> None:
        refuse_clear_text(config.url, "InterlinkURL")
        self._before_change = before_change
        files = (config.tls.cert_file, config.tls.key_file, config.tls.ca_file) if config.tls.enabled else ()
        self.tls = ReloadingContext([*files, config.http.ca_cert], lambda: _tls_context(config))
        self._pooled = HttpClient(
            "the site",
            config.base_url,
            token=config.token_file and Path(config.token_file),
            tls=lambda: self.tls.context,
            unix_socket=config.socket,
            use_proxy=False,
            explain=_unwrapped,
            on_reply=_count_and_check,
        )
        self._unpooled = replace(self._pooled, keep_alive=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pooled.__aexit__()
        await self._unpooled.__aexit__()

    async def call(
        self,
        method: str,
        route: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        seconds: float = 60,
        once: bool = False,
    ) -> bytes:
        """Returns the body of the answer. `once` uses a new connection, as a stale one would leave it in doubt."""
        if route in ("/create", "/delete", protocol.TOKENS_ROUTE):
            self._before_change()
        client = self._unpooled if once else self._pooled
        with _as_site_error():
            return await client.send(
                method, route, body, query=query, headers=_session(), seconds=seconds, operation=route
            )

    @asynccontextmanager
    async def stream(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the answer to a GET, which may take any time to read."""
        with _as_site_error():
            async with self._pooled.stream(
                "GET", route, body, headers=_session(), seconds=None, operation=route
            ) as response:
                yield response


def decoded(data: bytes, cls: type[T]) -> T:
    try:
        return protocol.decode(data, cls)
    except InputError as error:
        raise SiteError(f"the site's answer is {error}") from None


def _session() -> dict[str, str]:
    return {protocol.SESSION_HEADER: secrets.token_hex(8), **trace_headers()}


def _tls_context(config: Config) -> ssl.SSLContext:
    tls = config.tls
    authority = (tls.enabled and tls.ca_file) or config.http.ca_cert
    context = client_context(authority)
    if tls.enabled and tls.cert_file:
        load_identity(context, tls.cert_file, tls.key_file)
    if config.http.insecure and not (tls.enabled or authority):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _count_and_check(route: str, status: int) -> None:
    """Counts a request. Only 200 is success: a 202 to a delete, for example, does not say that the job has ended."""
    _requests.labels(route, status).inc()
    if 200 < status < 300:
        raise SiteError(f"the site answered {route} with {status}, and not 200", status)


def _unwrapped(text: str) -> str:
    """Extracts a plugin's answer. interLink's API server escapes it, and puts a random session name before it."""
    text = text[:MAX_KEPT_BYTES]
    wrapped = text.partition(_PLUGIN_PREFIX)[2]
    return f"the plugin answered {html.unescape(wrapped)}" if wrapped else text


@contextmanager
def _as_site_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise NotSent(f"VKTokenFile: {error}") from None
    except HttpError as error:
        turned_away = error.status in _TURNED_AWAY or 300 <= error.status < 400
        raise (NotSent if error.unsent or turned_away else SiteError)(str(error), error.status, error.text) from None


class SiteMonitor:
    """Pings the site, and keeps what it says about itself."""

    def __init__(self, site: SiteClient, poll_seconds: float) -> None:
        # The last successful ping, decoded and as text.
        self.ping = Ping()
        self.text = ""
        self.error = "the site has not been asked yet"
        # Set once it is known whether the site is reachable.
        self.settled = asyncio.Event()
        self.subscribers: list[Callable[[], None]] = []
        self._site = site
        self._retry_seconds = min(poll_seconds, 2)
        self._check_wanted = asyncio.Event()

    @property
    def reachable(self) -> bool:
        return not self.error

    @property
    def is_gpufleet(self) -> bool:
        """Whether the site supports gpufleet's extensions to the protocol."""
        return self.ping.gpufleet >= 1

    @property
    def renews_tokens(self) -> bool:
        return self.ping.gpufleet >= 2

    def check_soon(self) -> None:
        """Brings the next ping forward, for example after a request has failed."""
        self._check_wanted.set()

    async def denies_pod(self, error: SiteError) -> bool:
        """Returns whether the error means that the site has no job for the pod.

        Python plugins answer 404 for an unknown pod. A 404 from a proxy would fail the ping as well.
        """
        if error.status != HTTPStatus.NOT_FOUND or self.is_gpufleet:
            return False
        try:
            await self._site.call("POST", "/pinglink", seconds=PING_SECONDS)
        except SiteError:
            return False
        return True

    async def run(self) -> None:
        failures = 0
        while True:
            before = (self.error, self.text)
            self._check_wanted.clear()
            try:
                await self._ask()
                failures = 0
            except FleetError as error:
                failures += 1
                if failures >= FAILURES_UNTIL_UNREACHABLE:
                    self.error = str(error)
            if not 0 < failures < FAILURES_UNTIL_UNREACHABLE:
                self.settled.set()
            if self.error != before[0] and failures:
                _log.warning("the site is unreachable", error=self.error)
            elif self.error != before[0]:
                _log.info("the site is reachable")
            if (self.error, self.text) != before:
                for notify in self.subscribers:
                    notify()
            await asyncio.sleep(self._retry_seconds)
            if not failures:
                await wait_at_most(PING_SECONDS - self._retry_seconds, self._check_wanted.wait())

    async def _ask(self) -> None:
        self._site.tls.reload()
        answer = await self._site.call("POST", "/pinglink", seconds=PING_SECONDS)
        self.ping = Ping()
        with suppress(SiteError):  # a plugin may answer with any text
            self.ping = decoded(answer, Ping)
        self.text, self.error = answer[:MAX_KEPT_BYTES].decode(errors="replace"), ""
