import contextlib

import pytest

from tests.node.rig import Rig


@pytest.fixture
async def make_rig(client, control_plane, short_path):
    """Makes a node with these GPU models. Its process is not started."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(*models, **options):
            rig = Rig(client, control_plane.kubeconfig, short_path, models, **options)
            stack.callback(lambda: print(rig.log))
            return await stack.enter_async_context(rig)

        yield make


@pytest.fixture
async def rig(make_rig):
    """A running node with four H100s."""
    return await (await make_rig(*["h100"] * 4)).start()
