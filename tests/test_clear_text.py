"""No secret is sent or accepted in clear text beyond loopback, unless the user asks for that by name.

No test here connects to the address that it names.
"""

import asyncio
import contextlib
import json
import ssl

import pytest

from gpufleet.api.errors import FleetError, InputError
from gpufleet.dispatch.agent import queues
from gpufleet.dispatch.agent.settings import Settings, load_settings
from gpufleet.dispatch.client import HubClient
from gpufleet.hub import settings as hub
from gpufleet.hub.database import open_database
from gpufleet.pool.registry import Registry
from gpufleet.slurm.kubelet import config as kubelet
from gpufleet.slurm.kubelet.site_client import SiteClient
from gpufleet.slurm.site import config as site
from gpufleet.slurm.site.routes import ProxyRoutes
from gpufleet.slurm.site.server import address_of
from gpufleet.support.proxies import proxy_for
from gpufleet.support.tls import CLEAR_TEXT_VARIABLE
from gpufleet_lab.pki import Authority


def agent(directory, **settings):
    (directory / "agent.json").write_text(json.dumps({"hubUrl": "https://hub", "clusterId": "east"} | settings))
    load_settings(directory / "agent.json")


def hub_on(host, directory):
    unset = dict.fromkeys(("database", "tls_cert", "tls_key", "nats_url", "nats_secret", "nats_ca", "nats_advertise"))
    nats = {"nats_server": "", "nats_port": 2, "nats_replicas": 1}
    hub.Settings(state=directory, host=host, port=1, offer_seconds=1, lost_seconds=1, **nats, **unset)


PARTS = {
    "hub": hub_on,
    "site": lambda host, _: address_of(site.Config(token_file="token"), f"{host}:3000"),
    "site's plugin": lambda host, _: ProxyRoutes(site.Config(sidecar_url=f"http://{host}")),
    "commands": lambda host, _: HubClient(f"http://{host}", "token"),
    "pool": lambda host, _: Registry(f"HTTP://{host}", "token"),
    "virtual kubelet": lambda host, _: SiteClient(kubelet.Config(f"http://{host}")),
    "agent": lambda host, directory: agent(directory, hubUrl=f"http://{host}"),
    "OAuth": lambda host, directory: agent(directory, oauth={"tokenUrl": f"http://{host}", "clientId": "a"}),
}


@pytest.mark.parametrize("start", PARTS.values(), ids=PARTS)
async def test_clear_text_beyond_loopback_must_be_asked_for(start, tmp_path, monkeypatch):
    for host in ("127.0.0.1", "localhost"):
        start(host, tmp_path)
    for host in ("", "0.0.0.0", "192.0.2.1", "127.0.0.1.example")[start not in (hub_on, PARTS["site"]) :]:
        monkeypatch.setenv(CLEAR_TEXT_VARIABLE, "false")
        with pytest.raises(InputError, match=CLEAR_TEXT_VARIABLE):
            start(host, tmp_path)
        monkeypatch.setenv(CLEAR_TEXT_VARIABLE, "true")
        start(host, tmp_path)


def test_clear_text_for_loopback_is_not_sent_to_a_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://proxy.example")
    assert [proxy_for(f"http://{host}:1") for host in ("127.0.0.1", "a.example")] == [None, "http://proxy.example"]


async def test_the_agent_sends_no_token_to_a_distant_nats_that_offers_no_tls(monkeypatch):
    received = asyncio.Queue()

    async def greet(reader, writer):
        with contextlib.closing(writer):
            writer.write(b'INFO {"auth_required": true, "max_payload": 1024}\r\n')
            await received.put(await reader.readline())

    monkeypatch.setattr("gpufleet.support.tls.is_loopback", lambda _: False)
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server, contextlib.AsyncExitStack() as stack:
        url = f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(FleetError, match="offers no TLS"):
            await queues.open_nats(stack, Settings("", "east"), url, "s3cret", ssl.create_default_context())
        await stack.aclose()
        async with asyncio.timeout(30):
            assert await received.get() == b""


@pytest.mark.parametrize(
    ("is_distant", "query", "variables", "signs_in"),
    [
        (True, "", {}, False),
        (False, "", {}, True),
        (True, "?sslmode=prefer", {}, True),
        (True, "", {"PGSSLMODE": "prefer"}, True),
        (True, "", {CLEAR_TEXT_VARIABLE: "true"}, True),
    ],
)
async def test_the_hub_uses_a_distant_postgresql_that_offers_no_tls_only_if_asked(
    is_distant, query, variables, signs_in, tmp_path, monkeypatch
):
    received = asyncio.Queue()

    async def decline_tls(reader, writer):
        with contextlib.closing(writer):
            await reader.readexactly(8)  # the protocol's SSLRequest
            writer.write(b"N")
            await received.put(await reader.read(1024))

    monkeypatch.setattr("gpufleet.support.tls.is_loopback", lambda _: not is_distant)
    monkeypatch.delenv("PGSSLMODE", raising=False)
    for name, value in ({CLEAR_TEXT_VARIABLE: "false"} | variables).items():
        monkeypatch.setenv(name, value)
    async with await asyncio.start_server(decline_tls, "127.0.0.1", 0) as server:
        url = f"postgresql://ada:s3cret@127.0.0.1:{server.sockets[0].getsockname()[1]}/hub{query}"
        with pytest.raises(FleetError, match="cannot open the database") as error:
            async with open_database(url, tmp_path):
                pass
        async with asyncio.timeout(30):
            assert (b"ada" in await received.get()) == signs_in
    assert ("sslmode=disable" in str(error.value)) != signs_in


@pytest.mark.parametrize(
    ("host", "query", "system_ca", "signs_in"),
    [
        ("127.0.0.1", "", False, False),
        ("127.0.0.1", "", True, True),
        ("127.0.0.1", "?sslrootcert={}", False, True),
        ("another.example", "?sslrootcert={}", False, False),
        ("another.example", "?sslmode=require", False, True),
    ],
)
async def test_the_hub_checks_a_distant_postgresqls_certificate(
    host, query, system_ca, signs_in, tmp_path, monkeypatch
):
    authority, received = Authority(tmp_path / "pki"), asyncio.Queue()
    pair, context = authority.issue("db", "db", hosts=[host]), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair.certificate, pair.key)

    async def accept_tls(reader, writer):
        greeting = b""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.readexactly(8)
            writer.write(b"S")
            await writer.start_tls(context)
            greeting = await reader.read(1024)
        await received.put(greeting)

    monkeypatch.setattr("gpufleet.support.tls.is_loopback", lambda _: False)
    monkeypatch.delenv("PGSSLMODE", raising=False)
    monkeypatch.setenv(CLEAR_TEXT_VARIABLE, "false")
    if system_ca:
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate))
    async with await asyncio.start_server(accept_tls, "127.0.0.1", 0) as server:
        url = f"postgresql://ada:s3cret@127.0.0.1:{server.sockets[0].getsockname()[1]}/hub"
        with pytest.raises(FleetError, match="cannot open the database") as error:
            async with open_database(url + query.format(authority.certificate), tmp_path):
                pass
        async with asyncio.timeout(30):
            assert (b"ada" in await received.get()) == signs_in
    assert ("sslrootcert=FILE" in str(error.value)) != signs_in
