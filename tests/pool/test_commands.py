"""`gpufleet pool`, against the real registry."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from gpufleet.api.errors import InputError
from gpufleet.cli.main import app
from gpufleet.pool.registry import RegistryError
from tests.pool.hub import running_hub


async def test_an_admin_sees_the_pool_oversubscribes_it_and_revokes(tmp_path):
    async def pool(*arguments, scope="admin"):
        env = {"GPUFLEET_HUB": hub.url, "GPUFLEET_TOKEN": hub.tokens[scope]}
        result = await asyncio.to_thread(CliRunner().invoke, app, ["pool", *arguments], env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    async def rows(*arguments):
        return [line.split() for line in (await pool(*arguments)).splitlines()[1:]]

    async with running_hub(tmp_path) as hub:
        gate = await hub.serve("n1")
        await hub.serve("n2", gpu_type="l4")
        await gate.beat(withheld=[3])
        await hub.enrol("team/job", 2)
        await pool("oversubscribe", "a", "L4", "2")
        await pool("oversubscribe", "a", "h100", "1.5")
        assert await rows("zones") == [
            ["a", "h100", "1", "3", "1", "0", "1.5", "4"],
            ["a", "l4", "1", "4", "0", "0", "2", "8"],
        ]
        assert json.loads(await pool("zones", "-o", "json", scope="read"))["pools"][0]["gpuType"] == "h100"
        assert (await rows("hosts", "a"))[0] == [gate.id, "a", "n1", "active", "h100", "3", gate.endpoint, "held"]
        [[client, *rest]] = await rows("clients")
        assert rest == ["a", "team/job", "h100", "2", "n1"]

        with pytest.raises(RegistryError, match="scope admin"):
            await pool("revoke", client, scope="read")
        assert f"revoked client {client}" in await pool("revoke", client)
        assert (await rows("clients"), (await rows("clients", "--all"))[0][-1]) == ([], "(revoked)")
        assert f"revoked host {gate.id}" in await pool("revoke", gate.id)
        for arguments, words in [
            (("hosts", "b"), "there are: a"),
            (("oversubscribe", "a", "h10", "2"), "it has: h100, l4"),
            (("oversubscribe", "a", "l4", "nan"), "above 0"),
            (("revoke", "nobody"), "no client or host"),
        ]:
            with pytest.raises(InputError, match=words):
                await pool(*arguments)
