"""The transport of brief commands, against servers that misbehave on cue."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gpufleet.kube.client import ApiError, Client
from tests.kube.support import kubeconfig_text
from tests.support import free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@asynccontextmanager
async def client_of(serve, directory, prefix=""):
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{prefix}"
        (directory / "config").write_text(kubeconfig_text(address))
        async with Client("tests", directory / "config", brief=True) as client:
            yield client


async def test_a_connection_is_used_again_until_the_server_closes_it(tmp_path):
    connections, closed = [], asyncio.Event()

    async def answer_twice(reader, writer):
        connections.append(lines := [])
        for _ in range(2):
            lines.append((await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[0])
            writer.write(OK)
        writer.close()
        await writer.wait_closed()
        closed.set()

    async with client_of(answer_twice, tmp_path, "/k8s/clusters/c") as client:
        for _ in range(2):
            closed.clear()
            assert [await client.request("GET", "/a%2Fb", {"q": "x=1, y&"}) for _ in range(2)] == [b"ok"] * 2
            await closed.wait()
    assert connections == [[b"GET /k8s/clusters/c/a%2Fb?q=x%3D1%2C%20y%26 HTTP/1.1"] * 2] * 2


async def test_a_silent_server_is_left_at_the_deadline(tmp_path):
    left = asyncio.Event()

    async def listen(reader, writer):
        await reader.read()
        writer.close()
        left.set()

    async with client_of(listen, tmp_path) as client:
        with pytest.raises(ApiError, match="timed out") as failure:
            await client.request("GET", "/", seconds=0.5)
        await left.wait()
    assert failure.value.status == 0


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (b"", 0, "closed connection"),
        (b"SSH-2.0\r\n", 0, "not HTTP"),
        (OK[:-1], 0, "cut off"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", 0, "cut off"),
        (b"HTTP/1.1 302 Found\r\nLocation: /login\r\n\r\n", 302, "GET /: 302 Found"),
        (b'HTTP/1.1 403 Forbidden\r\n\r\n{"message": "not for you"}', 403, "not for you"),
    ],
)
async def test_a_bad_reply_is_an_error(tmp_path, reply, status, cause):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        writer.close()

    async with client_of(answer, tmp_path) as client:
        with pytest.raises(ApiError, match=cause) as failure:
            await client.request("GET", "/")
    assert failure.value.status == status


async def test_a_server_that_is_down_is_named(tmp_path):
    (tmp_path / "config").write_text(kubeconfig_text(server := f"https://127.0.0.1:{free_port()}"))
    async with Client("tests", tmp_path / "config", brief=True) as client:
        with pytest.raises(ApiError, match=f"no answer from the API server at {server}: .*refused"):
            await client.request("GET", "/")
