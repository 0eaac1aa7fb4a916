"""Only followed nodes' pods are kept, and they stay current."""

import asyncio

from gpufleet.api.core import Pod
from gpufleet.kube.client import path_of
from gpufleet.kube.process import Process
from gpufleet.usage.occupancy import Occupancy
from tests.holds import objects
from tests.support import eventually, unique


class Done(Exception):
    pass


async def test_it_follows_one_nodes_unfinished_pods_and_ignores_the_rest(client):
    node, other = unique("followed"), unique("other")
    first = await client.create(Pod, objects.pod(unique("first"), node))
    changed = set()
    try:
        async with asyncio.TaskGroup() as tasks:
            process = Process(client, tasks, 90)
            occupancy = Occupancy(process, changed.add)
            await process.synced()

            async def has(*pods):
                return {pod.name for pod in (await occupancy.follow(node)).pods} == {pod.name for pod in pods}

            assert await has(first)
            await client.create(Pod, objects.pod(unique("elsewhere"), other))
            second = await client.create(Pod, objects.pod(unique("second"), node))
            await eventually(lambda: has(first, second))
            finished, path = {"status": {"phase": "Failed"}}, path_of(Pod.KIND, "default", first.name, "status")
            await client.request("PATCH", path, None, finished, "application/merge-patch+json")
            await eventually(lambda: has(second))
            raise Done
    except* Done:
        assert changed == {node}
