from gpufleet.api.nodehold import NodeHold
from gpufleet.kube.client import ApiError, Client
from tests.chaos.api import Api, manifest, until
from tests.chaos.history import History
from tests.support import unique


class Forgetful(Client):
    """It refuses watches as an API server does that has started since."""

    def stream(self, method, path, query=None, *arguments, **options):
        if "watch" in (query or {}):
            raise ApiError(410, "too old resource version")
        return super().stream(method, path, query, *arguments, **options)


async def test_changes_that_no_watch_reported_are_recorded_at_their_own_revisions(control_plane, client):
    first, second = unique("first"), unique("second")
    holds = [manifest("NodeHold", name, {"node": name, "owner": "a", "scope": "Close"}) for name in (first, second)]
    hold, changes = await client.create(NodeHold, holds[0]), []
    async with Forgetful("tests", control_plane.kubeconfig) as forgetful:
        history = History(Api(forgetful), changes)
        async with history.recording():
            for reason in ("one", "two"):
                await client.patch(hold, {"spec": {"reason": reason}})
            await client.delete(hold)
            hold = await client.create(NodeHold, holds[1])
            await until("the second hold", lambda: history.get("NodeHold", second))
    await client.delete(hold)
    ours = sorted((each for each in changes if each.name in (first, second)), key=lambda each: each.revision)
    assert [(each.name, each.object["spec"].get("reason"), each.deleted) for each in ours] == [
        (first, None, False),
        (first, "one", False),
        (first, "two", False),
        (first, "two", True),
        (second, None, False),
    ]
