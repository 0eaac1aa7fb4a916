import pytest

from tests.pool.driver.rig import running_pool


@pytest.fixture
async def pool(client, short_path):
    async with running_pool(client, short_path) as pool:
        yield pool


@pytest.fixture
async def node(pool):
    return await pool.node()
