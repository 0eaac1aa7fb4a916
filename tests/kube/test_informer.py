import asyncio

from prometheus_client import REGISTRY

from gpufleet.api.meta import Metadata
from gpufleet.kube import client as client_module
from gpufleet.kube.client import Client
from gpufleet.kube.informer import Informer
from tests.kube.support import ConfigMap, write_kubeconfig
from tests.support import eventually, kubectl


def names(informer):
    return sorted(each.name for each in informer.all())


def spy_on_requests(client):
    queries, stream = [], client.stream

    def spy(method, path, query=None, *arguments, **options):
        queries.append(dict(query or {}))
        return stream(method, path, query, *arguments, **options)

    client.stream = spy
    return queries


async def test_it_pages_then_follows_changes_into_its_indexes(client, namespace, config_map, background, monkeypatch):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 2)
    made = [await client.create(ConfigMap, config_map(f"m{n}", team="ab"[n % 2])) for n in range(5)]
    queries = spy_on_requests(client)
    informer = Informer(client, ConfigMap, namespace)
    by_team, changes = informer.index(lambda each: [each.data["team"]]), []
    informer.subscribe(lambda old, new: changes.append((old and old.name, new and new.name)))
    background(informer.run())
    await informer.synced.wait()
    assert sum("limit" in query for query in queries) == 3
    assert [each.name for each in by_team["b"]] == ["m1", "m3"]
    assert (informer.get(made[0].key), informer.get("another-namespace/m0")) == (made[0], None)

    await client.delete(made[1])
    await informer.catch_up(await client.patch(made[3], {"data": {"team": "c", "big": "x" * 900_000}}))
    assert changes[5:] == [("m1", None), ("m3", "m3")]
    assert (sorted(by_team), by_team["b"], len(by_team["c"][0].data["big"])) == (["a", "c"], [], 900_000)


async def test_it_exports_no_time_of_contact_before_the_first(client):
    class Unwatched(ConfigMap, kw_only=True):
        KIND = ConfigMap.KIND._replace(name="Unwatched")

    def last_contact():
        return REGISTRY.get_sample_value("gpufleet_watch_last_contact_timestamp_seconds", {"kind": "Unwatched"})

    informer = Informer(client, Unwatched, "default")
    assert last_contact() is None
    await informer._list()
    assert last_contact()


async def test_a_relist_lets_go_of_changed_objects_page_by_page(client, namespace, config_map, monkeypatch):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 1)
    made = [await client.create(ConfigMap, config_map(name)) for name in "abc"]
    informer, seen = Informer(client, ConfigMap, namespace), []
    await informer._list()
    for each in made[::2]:
        await client.patch(each, {"data": {"n": "1"}})
    queries = spy_on_requests(client)
    informer.subscribe(lambda _, new: seen.append((new.name, len(queries))))
    await informer._list()
    assert seen == [("a", 1), ("c", 3)]


async def test_bookmarks_move_its_version_on(client, namespace):
    informer = Informer(client, ConfigMap, namespace, idle_seconds=15)
    await informer._list()
    listed_at = int(informer._version)

    async def watch_briefly():
        """The server sends a bookmark shortly before it ends a watch, if anything has changed meanwhile."""
        watch = asyncio.create_task(informer._watch(brief=True))
        while not (await asyncio.wait([watch], timeout=0.5))[0]:
            await client.create(ConfigMap, {"metadata": {"generateName": "elsewhere-", "namespace": "default"}})
        return int(informer._version) > listed_at

    await eventually(watch_briefly)
    assert informer.all() == []


async def test_a_version_that_is_gone_makes_it_list_again(
    control_plane, client, relay, namespace, config_map, background
):
    doomed, _ = [await client.create(ConfigMap, config_map(name)) for name in ("doomed", "kept")]
    async with Client("tests", relay.kubeconfig) as relayed:
        queries = spy_on_requests(relayed)
        informer, changes = Informer(relayed, ConfigMap, namespace, idle_seconds=2), []
        background(informer.run())
        await informer.synced.wait()
        informer.subscribe(lambda old, new: changes.append((old and old.name, new and new.name)))
        relay.stall()
        await client.delete(doomed)
        await client.create(ConfigMap, config_map("new"))
        # A restarted server's cache begins at the present, so it answers 410 for our version.
        await asyncio.to_thread(control_plane.restart_api_server)
        relay.resume()
        await eventually(lambda: names(informer) == ["kept", "new"])
    assert changes == [("doomed", None), (None, "new")]
    assert sum("limit" in query for query in queries) >= 2


async def test_a_silent_watch_is_reopened_and_misses_nothing(client, relay, namespace, config_map, background):
    """Case 24."""
    async with Client("tests", relay.kubeconfig) as relayed:
        queries = spy_on_requests(relayed)
        informer, seen = Informer(relayed, ConfigMap, namespace, idle_seconds=1.5), []
        informer.subscribe(lambda _, new: seen.append(new and new.data["n"]))
        background(informer.run())
        made = await client.create(ConfigMap, config_map("a", n="0"))
        await informer.catch_up(made)
        relay.stall()
        for n in "12":
            await client.patch(made, {"data": {"n": n}})
        await client.delete(made)
        await eventually(lambda: not informer.alive)
        assert seen == ["0"]
        relay.resume()
        await eventually(lambda: informer.alive and seen == ["0", "1", "2", None])
    assert sum("limit" in query for query in queries) == 1


async def test_a_rotated_token_is_read_again(control_plane, client, namespace, config_map, background, tmp_path):
    """Case 24: each token is bound to a Secret, and deleting that makes the API server refuse it."""
    admin = (control_plane.kubeconfig, "-n", namespace)
    kubectl(*admin, "create", "serviceaccount", "reader")
    kubectl(*admin, "create", "role", "reader", "--verb=list,watch", "--resource=configmaps")
    kubectl(*admin, "create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={namespace}:reader")

    def rotate_to(secret):
        kubectl(*admin, "create", "secret", "generic", secret)
        bound = ("--bound-object-kind=Secret", f"--bound-object-name={secret}")
        (tmp_path / "token").write_text(kubectl(*admin, "create", "token", "reader", *bound).stdout + "\n")

    rotate_to("first")
    kubeconfig = write_kubeconfig(control_plane, tmp_path / "config", user={"tokenFile": str(tmp_path / "token")})
    without_user = write_kubeconfig(control_plane, tmp_path / "other", user={"token": "none"})
    async with Client("tests", kubeconfig) as reader:
        informer = Informer(reader, ConfigMap, namespace, idle_seconds=1)
        background(informer.run())
        await informer.synced.wait()
        first = f"--token={(tmp_path / 'token').read_text().strip()}"
        rotate_to("second")
        kubectl(*admin, "delete", "secret", "first")
        await eventually(lambda: "logged in" in kubectl(without_user, first, "get", "cm", check=False).stderr)
        await client.create(ConfigMap, config_map("after"))
        await eventually(lambda: names(informer) == ["after"])


async def test_an_object_that_cannot_be_read_stays_and_is_named(client, namespace, config_map, background):
    class OnlyNumbers(ConfigMap, kw_only=True):
        metadata: Metadata
        data: dict[str, int] = {}

    await client.create(ConfigMap, config_map("odd", n="one"))
    informer, named = Informer(client, OnlyNumbers, namespace), []
    client.on_unreadable = named.append
    background(informer.run())
    await informer.catch_up(await client.create(ConfigMap, config_map("plain")))
    await informer.catch_up(await client.apply(ConfigMap, config_map("odd", n="two")))
    assert names(informer) == ["odd", "plain"]
    assert [(each.name, each.unreadable) for each in named] == [("odd", ("data['n']",))]
