"""Serves the dashboard on 127.0.0.1, and only reads.

It gives the cluster's data only to requests with its key or, behind a sign-in proxy, to all that it lets through.
"""

import asyncio
import math
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpufleet.api.errors import FleetError
from gpufleet.explain.dashboard.board import Board
from gpufleet.explain.dashboard.proxy import Proxy
from gpufleet.explain.why.explain import Flags, explain
from gpufleet.kube.client import Client
from gpufleet.support.listener import bind, listening, parse_address

FRAME_SECONDS = 1.0
# A proxy checks a session only when a request starts. So streams end, and a person who has lost access is cut off.
PROXIED_STREAM_SECONDS = 600.0
QUESTIONS_AT_ONCE = 4

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@asynccontextmanager
async def serving(client: Client, board: Board, port: int, proxy: Proxy | None = None) -> AsyncIterator[str]:
    """Runs the server, and yields the page's link. The key is in the fragment, which a browser never sends."""
    key = secrets.token_urlsafe(24)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise FleetError(f"cannot listen on port {port}: {error.strerror}") from None
    with listener:
        async with (
            board.running(),
            listening(application(client, board, proxy or key), [listener], shutdown_seconds=0.2),
        ):
            yield proxy.url if proxy else f"http://127.0.0.1:{listener.getsockname()[1]}/#{key}"


@asynccontextmanager
async def answering_probes(address: str) -> AsyncIterator[None]:
    """Serves /healthz, and nothing else. It passes while the API server is away, so that the page can say so."""

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/healthz", healthy)
    async with listening(app, bind(*parse_address(address, "--probes"))):
        yield


class _SharedAnswers:
    """Runs `why` once for all the pages that ask about a subject at the same time."""

    def __init__(self, client: Client, flags: Flags) -> None:
        self._client = client
        self._flags = flags
        self._answers: dict[str, asyncio.Task[bytes]] = {}
        self._turns = asyncio.Semaphore(QUESTIONS_AT_ONCE)

    async def about(self, subject: str) -> bytes:
        if subject not in self._answers:
            loop = asyncio.get_running_loop()
            expires, self._answers[subject] = loop.time() + FRAME_SECONDS, asyncio.create_task(self._ask(subject))
            self._answers[subject].add_done_callback(lambda _: loop.call_at(expires, self._answers.pop, subject))
        return await asyncio.shield(self._answers[subject])

    async def _ask(self, subject: str) -> bytes:
        try:
            async with self._turns:
                return msgspec.json.encode(await explain(self._client, subject, flags=self._flags))
        except FleetError as error:
            return msgspec.json.encode({"error": str(error)})


def _guard(access: str | Proxy) -> Middleware:
    hosts = {"127.0.0.1", "localhost", *([access.host] if isinstance(access, Proxy) else ())}

    def is_ours(authority: str) -> bool:
        # The port is not checked, because a tunnel or a proxy may change it.
        return re.sub(r":\d+$", "", authority).lower() in hosts

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Any other host name means DNS rebinding.
        if not is_ours(request.host):
            raise web.HTTPMisdirectedRequest(text="The Host header must name 127.0.0.1, or the host of --behind-proxy.")
        if isinstance(access, str):
            # The key is not a cookie, because the browser would also send that to other users' ports on this host.
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if request.path.startswith("/api/") and not secrets.compare_digest(given, f"Bearer {access}".encode()):
                raise web.HTTPUnauthorized
        elif request.path.endswith(("/api/frames", "/api/why")):
            # A browser sends the proxy's cookie with other sites' requests too.
            origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site", "none")
            if site not in ("same-origin", "none") or (origin and not is_ours(origin.partition("://")[2])):
                raise web.HTTPForbidden(text="Only the dashboard's own page may ask for its data.")
        return await handler(request)

    return guard


def application(client: Client, board: Board, access: str | Proxy) -> web.Application:
    """`access` is the key that requests for data need, or the proxy that decides who may see it."""
    page = {file.name: file.read_bytes() for file in files("gpufleet.explain.dashboard").joinpath("page").iterdir()}
    answers, prefix, stream_seconds = _SharedAnswers(client, board.flags), "", math.inf
    if isinstance(access, Proxy):
        page["index.html"] = page["index.html"].replace(b'data-access="key"', b'data-access="proxy"')
        prefix, stream_seconds = access.prefix, PROXIED_STREAM_SECONDS

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def add_slash(request: web.Request) -> web.Response:
        # The page's links are relative.
        raise web.HTTPFound(request.rel_url.with_path(f"{prefix}/").with_query(request.query))

    async def file(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in page:
            raise web.HTTPNotFound
        return web.Response(body=page[name], content_type=_TYPES[PurePath(name).suffix], charset="utf-8")

    async def frames(request: web.Request) -> web.StreamResponse:
        # The second header keeps nginx from holding frames back.
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
        ends = time.monotonic() + stream_seconds
        with suppress(ConnectionError), board.viewer() as viewer:
            await response.prepare(request)
            while True:
                frame = viewer.next_frame()
                frame.last = time.monotonic() >= ends
                await response.write(msgspec.json.encode(frame) + b"\n")
                if frame.last:
                    break
                await asyncio.sleep(FRAME_SECONDS)
        return response

    async def why(request: web.Request) -> web.Response:
        return web.Response(body=await answers.about(request.query.get("subject", "")), content_type="application/json")

    app = web.Application(middlewares=[_guard(access)])
    app.on_response_prepare.append(add_headers)
    if prefix:
        app.router.add_get(prefix, add_slash)
    # Some proxies remove the prefix, and some pass it on.
    for root in dict.fromkeys((prefix, "")):
        for path, handler in (("/", file), ("/api/frames", frames), ("/api/why", why), ("/{name}", file)):
            app.router.add_get(root + path, handler)
    return app
