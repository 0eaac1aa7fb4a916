"""Sends requests to the API server, and decodes the answers into gpufleet's types."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from urllib.parse import quote

import msgspec

from gpufleet import __version__
from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Kind, Model, Object
from gpufleet.kube.credentials import Credentials, load_credentials
from gpufleet.kube.decoding import decode, decode_if_regular
from gpufleet.kube.direct import DirectConnections
from gpufleet.kube.transport import ApiError as ApiError
from gpufleet.kube.transport import Refusal, Request
from gpufleet.support.clock import SYSTEM_CLOCK

if TYPE_CHECKING:
    import aiohttp

    from gpufleet.kube.session import Session

R = TypeVar("R")
T = TypeVar("T", bound=Object)
Query = Mapping[str, str]
# An object to write, or a patch: a TypedDict from `kube.types.manifests`, or a plain dictionary.
Body = Mapping[str, Any]

PAGE_SIZE = 500
# From this many objects of a kind, a list that reads them all from etcd is expensive.
MANY = 1000
MAX_THROTTLED_ATTEMPTS = 5
MAX_RETRY_AFTER_SECONDS = 30
REQUEST_SECONDS = 30

_log = logging.getLogger(__name__)


class ListMetadata(Model):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")
    remaining_item_count: int = 0

    @property
    def version_if_many(self) -> str:
        """The version to list a large kind at, or "" for a small one.

        On an etcd before 3.4.31 or 3.5.13, a list with a selector and no version reads the whole kind.
        """
        return self.resource_version if self.remaining_item_count >= MANY else ""


class Page(Model):
    metadata: ListMetadata
    items: list[msgspec.Raw] | None = None


class PageOf(Model, Generic[T]):
    metadata: ListMetadata
    items: list[T]


class _Resource(Model):
    name: str


class _Discovery(Model):
    resources: tuple[_Resource, ...] | None = None


def path_of(kind: Kind, namespace: str = "", name: str = "", subresource: str = "") -> str:
    root = "/apis/" if "/" in kind.api_version else "/api/"
    parts = ("namespaces" if namespace else "", namespace, kind.plural, name, subresource)
    return "/".join([root + kind.api_version, *(quote(part, safe="") for part in parts if part)])


def _in_each_version(kind: Kind) -> list[Kind]:
    return [Kind(version, kind.name, kind.plural) for version in (kind.api_version, *kind.older_versions)]


def selectors(labels: str = "", fields: str = "") -> dict[str, str]:
    return {key: value for key, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


class Client:
    """Use as `async with Client(manager) as client`. `manager` is the field manager of its writes.

    `brief` is for a command that sends a few requests and exits. It then starts sooner, and counts no metrics.
    """

    def __init__(
        self, manager: str, kubeconfig: Path | None = None, context: str | None = None, *, brief: bool = False
    ) -> None:
        self.manager = manager
        # Leader election sets this, so that a process which was paused past its Lease cannot write afterwards.
        self.before_write: Callable[[], None] = lambda: None
        # Called once for each object that could not be fully decoded. By default a warning goes to stderr.
        self.on_unreadable: Callable[[Object], None] = lambda item: _log.warning("Warning: %s", item.why_unreadable)
        self._named: set[tuple[str, tuple[str, ...]]] = set()
        self._source = (kubeconfig, context)
        self._signing_in = asyncio.Lock()
        self._last_served: dict[Kind, Kind] = {}
        self._user_agent = f"{manager}/{__version__}"
        self._direct = DirectConnections() if brief else None
        self._session: Session | None = None

    async def __aenter__(self) -> Self:
        self._credentials = await load_credentials(*self._source)
        if not self._direct:
            self._opened_session()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._direct:
            self._direct.close()
        if self._session:
            await self._session.close()

    def _opened_session(self) -> "Session":
        if not self._session:
            from gpufleet.kube.session import Session

            self._session = Session()
        return self._session

    @property
    def server(self) -> str:
        return self._credentials.server

    @property
    def context(self) -> str | None:
        """The kubeconfig's context. The client keeps using it, even if the current context changes."""
        return self._credentials.context

    @property
    def namespace(self) -> str:
        """The context's default namespace."""
        return self._credentials.namespace

    async def request(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: object = None,
        content_type: str = "application/json",
        *,
        accept: str = "*/*",
        seconds: float | None = REQUEST_SECONDS,
    ) -> bytes:
        """Returns the body of a successful response."""
        if self._direct and not self._credentials.proxy:
            request = self._prepare(method, path, query, body, content_type, accept, seconds)
            async with self._accepted(request, self._direct.send, wait_if_throttled=True) as answer:
                return answer
        async with self.stream(
            method, path, query, body, content_type=content_type, accept=accept, seconds=seconds
        ) as response:
            # `response.read` would keep the body for as long as the response lives.
            return await response.content.read()

    def stream(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: object = None,
        *,
        content_type: str = "application/json",
        accept: str = "*/*",
        seconds: float | None = REQUEST_SECONDS,
        timeout: "aiohttp.ClientTimeout | None" = None,
        wait_if_throttled: bool = True,
    ) -> "AbstractAsyncContextManager[aiohttp.ClientResponse]":
        """Yields a successful response before its body is read. `timeout` sets finer limits in place of `seconds`."""
        request = self._prepare(method, path, query, body, content_type, accept, seconds)
        return self._accepted(request, partial(self._opened_session().send, timeout=timeout), wait_if_throttled)

    @asynccontextmanager
    async def websocket(
        self, path: str, query: Sequence[tuple[str, str]], protocol: str
    ) -> "AsyncIterator[aiohttp.ClientWebSocketResponse]":
        session, credentials = self._opened_session(), await self._unexpired_credentials()
        async with await session.websocket(credentials, path, query, protocol, self._user_agent) as socket:
            yield socket

    def _prepare(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: object,
        content_type: str,
        accept: str,
        seconds: float | None,
    ) -> Request:
        headers = [("User-Agent", self._user_agent), ("Content-Type", content_type), ("Accept", accept)]
        return Request(method, path, query, headers, None if body is None else msgspec.json.encode(body), seconds)

    @asynccontextmanager
    async def _accepted(
        self,
        request: Request,
        send: Callable[[Credentials, Request], AbstractAsyncContextManager[R | Refusal]],
        wait_if_throttled: bool,
    ) -> AsyncIterator[R]:
        """Yields a successful answer. Obeys Retry-After, and reloads the credentials once after a 401."""
        signed_in_again = False
        throttled = 0 if wait_if_throttled else MAX_THROTTLED_ATTEMPTS
        while True:
            credentials = await self._unexpired_credentials()
            if request.method != "GET":
                self.before_write()
            async with send(credentials, request) as answer:
                if not isinstance(answer, Refusal):
                    yield answer
                    return
            if answer.error.status == HTTPStatus.UNAUTHORIZED and not signed_in_again:
                signed_in_again = True
                await self._sign_in_again(credentials)
            elif answer.retry_after is not None and throttled < MAX_THROTTLED_ATTEMPTS:
                throttled += 1
                await asyncio.sleep(min(answer.retry_after, MAX_RETRY_AFTER_SECONDS))
            else:
                raise answer.error

    async def _unexpired_credentials(self) -> Credentials:
        if self._credentials.expires_at <= SYSTEM_CLOCK.time():
            await self._sign_in_again(self._credentials)
        return self._credentials

    async def _sign_in_again(self, stale: Credentials) -> None:
        async with self._signing_in:
            if self._credentials is stale:
                try:
                    self._credentials = await load_credentials(self._source[0], self.context)
                except FleetError as error:
                    # Callers try again after an ApiError, and a plugin or an issuer may fail only for a moment.
                    raise ApiError(HTTPStatus.UNAUTHORIZED, f"cannot sign in again: {error}") from None

    def decode(self, data: bytes | msgspec.Raw, cls: type[T]) -> T:
        """Decodes one object of an answer, and reports it if some of it cannot be read."""
        item = decode(data, cls)
        if item.unreadable and (finding := (item.metadata.uid, item.unreadable)) not in self._named:
            self._named.add(finding)
            self.on_unreadable(item)
        return item

    def decode_page(self, data: bytes, cls: type[T]) -> PageOf[T]:
        if regular := decode_if_regular(data, PageOf[cls], cls):  # type: ignore[valid-type]
            return regular
        page = decode(data, Page)
        return PageOf(page.metadata, [self.decode(item, cls) for item in page.items or ()])

    async def discover(self, kind: Kind) -> Kind | None:
        """Returns the kind in the newest version that the API server offers, or None. It needs no RBAC rule."""
        for versioned in _in_each_version(kind):
            try:
                answer = await self.request("GET", path_of(versioned._replace(plural="")))
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                continue
            if _Resource(kind.plural) in (msgspec.json.decode(answer, type=_Discovery).resources or ()):
                return versioned
        return None

    def last_served(self, kind: Kind) -> Kind:
        """Returns the kind in the API version that last answered a request."""
        return self._last_served.get(kind, kind)

    async def _request_kind(
        self,
        method: str,
        kind: Kind,
        where: Sequence[str],
        query: Query | None = None,
        body: Body | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        """Sends a request in whichever version of the kind is served. `where` is namespace, name and subresource.

        An upgrade can withdraw a version at any moment, so a 404 counts only when every version has given it.
        """
        if not kind.older_versions:
            return await self.request(method, path_of(kind, *where), query, body, content_type)
        for versioned in sorted(_in_each_version(kind), key=lambda each: each != self.last_served(kind)):
            if body and "apiVersion" in body:
                body = {**body, "apiVersion": versioned.api_version}
            try:
                answer = await self.request(method, path_of(versioned, *where), query, body, content_type)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                not_found = error
            else:
                self._last_served[kind] = versioned
                return answer
        raise not_found

    async def get(self, cls: type[T], name: str, namespace: str = "") -> T | None:
        try:
            return self.decode(await self._request_kind("GET", cls.KIND, [namespace, name]), cls)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def pages(
        self, cls: type[T], namespace: str, query: Query, size: int = PAGE_SIZE, not_older_than: str = ""
    ) -> AsyncIterator[PageOf[T]]:
        """Lists in pages. With `not_older_than`, the API server's cache answers if it can reach that version."""
        query = {**query, "limit": str(min(size, PAGE_SIZE))}
        start = {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"} if not_older_than else {}
        while True:
            try:
                page = self.decode_page(await self._request_kind("GET", cls.KIND, [namespace], query | start), cls)
            except ApiError as error:
                if "resourceVersion" not in start or error.status != HTTPStatus.GATEWAY_TIMEOUT:
                    raise
                start = {}
                continue
            yield page
            if not page.metadata.next_page:
                return
            start = {"continue": page.metadata.next_page}

    async def latest(self, kind: Kind, namespace: str = "") -> ListMetadata:
        """Returns etcd's current resource version, and roughly how many objects of the kind it has."""
        answer = await self._request_kind("GET", kind, [namespace], {"limit": "1"})
        return decode(answer, Page).metadata

    async def floor(self, kind: Kind, namespace: str = "") -> str:
        """Returns the version that lets the API server's cache answer a filtered list, or "" if etcd should."""
        try:
            return (await self.latest(kind, namespace)).version_if_many
        except ApiError as error:
            # A kubelet may list only with its selector.
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return ""

    async def each(self, cls: type[T], namespace: str = "", *, labels: str = "", fields: str = "") -> AsyncIterator[T]:
        """Lists objects, with one page in memory at a time."""
        async for page in self.pages(cls, namespace, selectors(labels, fields)):
            for item in page.items:
                yield item

    async def list(self, cls: type[T], namespace: str = "", *, labels: str = "", fields: str = "") -> list[T]:
        return [item async for item in self.each(cls, namespace, labels=labels, fields=fields)]

    async def pick(self, cls: type[T], namespace: str = "", *, labels: str = "", fields: str = "") -> Sequence[T]:
        """Lists a few objects among very many, such as one node's pods. It is as current as `list`, but cheaper."""
        version = await self.floor(cls.KIND, namespace)
        pages = self.pages(cls, namespace, selectors(labels, fields), not_older_than=version)
        return [item async for page in pages for item in page.items]

    async def create(self, cls: type[T], manifest: Body, *, dry_run: bool = False) -> T:
        where = [manifest["metadata"].get("namespace", "")]
        query = {"fieldManager": self.manager, "fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self.decode(await self._request_kind("POST", cls.KIND, where, query, manifest), cls)

    async def apply(self, cls: type[T], manifest: Body, *, subresource: str = "", dry_run: bool = False) -> T:
        """Writes an object by server-side apply. The manifest may leave out `apiVersion` and `kind`.

        Fields that this manager set before and now leaves out are removed.
        """
        manifest = {"apiVersion": cls.KIND.api_version, "kind": cls.KIND.name, **manifest}
        metadata = manifest["metadata"]
        where = [metadata.get("namespace", ""), metadata["name"], subresource]
        query = {"fieldManager": self.manager, "force": "true"} | ({"dryRun": "All"} if dry_run else {})
        stored = await self._request_kind("PATCH", cls.KIND, where, query, manifest, "application/apply-patch+yaml")
        return self.decode(stored, cls)

    async def patch(self, target: T, changes: Body, *, if_unchanged: bool = False) -> T:
        """Sends a JSON merge patch. With `if_unchanged` it fails with 409 unless `target` is the latest version."""
        if if_unchanged:
            version = {"resourceVersion": target.metadata.resource_version}
            changes = {**changes, "metadata": changes.get("metadata", {}) | version}
        where, query = [target.metadata.namespace, target.name], {"fieldManager": self.manager}
        stored = await self._request_kind("PATCH", target.KIND, where, query, changes, "application/merge-patch+json")
        return self.decode(stored, type(target))

    async def replace_status(self, target: T, status: Model, *, strict: bool = False) -> T:
        """Writes the whole status of one of gpufleet's kinds. Fails with 409 unless `target` is the latest version.

        With `strict`, it also fails if the cluster's CRD lacks a field, which would otherwise be dropped.
        """
        metadata = {"name": target.name, "resourceVersion": target.metadata.resource_version}
        body = target.manifest() | {"metadata": metadata, "status": status}
        path = path_of(target.KIND, target.metadata.namespace, target.name, "status")
        query = {"fieldManager": self.manager} | ({"fieldValidation": "Strict"} if strict else {})
        stored = await self.request("PUT", path, query, body)
        return self.decode(stored, type(target))

    async def delete(self, target: Object) -> None:
        """Deletes this object, but never a newer one of the same name. It is no error if the object is gone."""
        options = {"preconditions": {"uid": target.metadata.uid}, "propagationPolicy": "Background"}
        try:
            await self._request_kind("DELETE", target.KIND, [target.metadata.namespace, target.name], body=options)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
