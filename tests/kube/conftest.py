import asyncio

import pytest

from tests.kube.support import Relay, write_kubeconfig
from tests.support import unique


@pytest.fixture
async def relay(control_plane, tmp_path):
    relay = Relay(control_plane.server)
    listener = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    server = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    relay.kubeconfig = write_kubeconfig(control_plane, tmp_path / "relayed", server=server)
    yield relay
    listener.close()
    relay.close()


@pytest.fixture
async def namespace(client):
    name = unique("kube")
    await client.request("POST", "/api/v1/namespaces", body={"metadata": {"name": name}})
    return name


@pytest.fixture
def config_map(namespace):
    def manifest(name, **data):
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": namespace},
            "data": data,
        }

    return manifest


@pytest.fixture
async def background():
    """Runs coroutines until the test ends."""
    tasks = []

    def start(work):
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
