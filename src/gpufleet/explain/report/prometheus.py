"""Finds the user's Prometheus, and sends it queries."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.meta import Kind, Object
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.support.http import HttpClient, HttpError, one_line, shown_url
from gpufleet.support.tls import client_context, refuse_clear_text

_QUERY_PATH = "/api/v1/query"
_QUERY_SECONDS = 150
_SERVICE = re.compile(r"([a-z0-9][-a-z0-9]*)/([a-z0-9][-a-z0-9]*:[-a-z0-9]+)")
# The labels of the Services that the Prometheus Operator and Prometheus's own chart create, and their ports' names.
_USUAL_SERVICES = {
    "operated-prometheus=true": "web",
    "app.kubernetes.io/name=prometheus,app.kubernetes.io/component=server": "http",
}
_NAME_IT = "Name it with --prometheus, as a URL or as NAMESPACE/SERVICE:PORT"


class _Service(Object, kw_only=True):
    KIND = Kind("v1", "Service", "services")


class Series(msgspec.Struct):
    labels: dict[str, str] = msgspec.field(name="metric")
    # Times in seconds, each with its value. An instant query gives one sample, and a range selector gives all.
    sample: tuple[float, str] = msgspec.field(default=(0, "0"), name="value")
    samples: list[tuple[float, str]] = msgspec.field(default=[], name="values")

    @property
    def value(self) -> float:
        return float(self.sample[1])


class _Data(msgspec.Struct):
    result: list[Series]


class _Answer(msgspec.Struct):
    data: _Data
    warnings: list[str] = []


@dataclass(frozen=True)
class Source:
    """Where Prometheus is, as the user gave it."""

    # A URL, or NAMESPACE/SERVICE:PORT. If it is empty, the cluster is searched.
    address: str = ""
    token_file: Path | None = None
    ca_file: Path | None = None
    # Labels that choose one cluster in a store that has several.
    match: Mapping[str, str] | None = None
    kubeconfig: Path | None = None
    context: str | None = None
    # The command's flag for `token_file`, for messages.
    token_flag: str = "--token-file"


def parse_match(pairs: Sequence[str]) -> dict[str, str]:
    """Reads the values of --match."""
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--match takes LABEL=VALUE, not {bad[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


@dataclass(frozen=True)
class Prometheus:
    name: str
    _get: Callable[[Mapping[str, str]], Awaitable[bytes]]
    _match: Mapping[str, str]
    _token_flag: str = ""

    def select(self, metric: str, *matchers: str) -> str:
        """Returns the selector of a metric in the user's cluster."""
        # PromQL reads a JSON string as the same text.
        own = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self._match.items())
        return f"{metric}{{{','.join((*matchers, *own))}}}"

    async def query(self, expression: str, at: float) -> list[Series]:
        try:
            reply = await self._get({"query": expression, "time": f"{at:.3f}"})
        except (HttpError, ApiError) as error:
            raise FleetError(f"cannot query {self.name}: {error}\n{_advice(error, self._token_flag)}") from None
        try:
            answer = msgspec.json.decode(reply, type=_Answer)
        except msgspec.DecodeError as error:
            raise FleetError(f"{self.name} does not answer as Prometheus does ({error}). {_NAME_IT}.") from None
        # Thanos warns when one of its stores is away, and answers with the rest.
        if answer.warnings:
            raise FleetError(f"{self.name} gave an answer that may be incomplete: {one_line(answer.warnings[0])}")
        return answer.data.result


def _advice(error: HttpError | ApiError, token_flag: str) -> str:
    if error.status in (401, 403) and isinstance(error, ApiError):
        return "Ask for the right to get services/proxy there, or give --prometheus a URL."
    if error.status in (401, 403):
        return f"Give a bearer token that may query it, with {token_flag}."
    if error.status == 422:
        return "If the query was too large for its limits, use a shorter --since."
    return f"Check that it runs and can be reached. {_NAME_IT}."


@asynccontextmanager
async def connect(source: Source) -> AsyncIterator[Prometheus]:
    match = source.match or {}
    if bad := [name for name in match if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name)]:
        raise InputError(f"--match needs the name of a Prometheus label, and {bad[0]!r} is not one")
    if re.match(r"https?://", source.address, re.IGNORECASE):
        if source.token_file or "@" in source.address:
            refuse_clear_text(source.address, "--prometheus")
        name, tls = f"Prometheus at {shown_url(source.address)}", client_context(source.ca_file)
        async with HttpClient(name, source.address, token=source.token_file or "", tls=tls) as http:
            yield Prometheus(
                name,
                lambda query: http.send("GET", _QUERY_PATH, query=query, seconds=_QUERY_SECONDS),
                match,
                source.token_flag,
            )
        return
    if source.address and not _SERVICE.fullmatch(source.address):
        raise InputError("--prometheus takes a URL that starts with http:// or https://, or NAMESPACE/SERVICE:PORT")
    async with Client("gpufleet", source.kubeconfig, source.context) as client:
        address = source.address or await _find_service(client)
        namespace, _, service = address.partition("/")
        path = f"{path_of(_Service.KIND, namespace)}/{service}/proxy{_QUERY_PATH}"
        yield Prometheus(f"Prometheus at {address}", lambda query: client.request("GET", path, query), match)


async def _find_service(client: Client) -> str:
    try:
        found = [
            f"{service.key}:{port}"
            for labels, port in _USUAL_SERVICES.items()
            for service in await client.list(_Service, labels=labels)
        ]
    except ApiError as error:
        raise FleetError(f"cannot look for Prometheus in the cluster: {error}\n{_NAME_IT}.") from None
    if len(found) != 1:
        have = f"several Services of Prometheus: {', '.join(found)}" if found else "no known Service of Prometheus"
        raise InputError(f"the cluster has {have}. {_NAME_IT}.")
    return found[0]
