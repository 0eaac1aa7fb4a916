import asyncio

import pytest

from tests.kube.support import relayed
from tests.support import unique


@pytest.fixture
async def relay(control_plane, tmp_path):
    async with relayed(control_plane, tmp_path) as relay:
        yield relay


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
