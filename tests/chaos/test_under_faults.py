"""One lab goes through a chaos run, an upgrade of the chart and its removal, in this order."""

import asyncio
from collections import Counter
from itertools import groupby

import pytest

from gpufleet.api.names import HELD_TAINT
from gpufleet_lab.api_reader import is_ready
from gpufleet_lab.images.stock import GPUFLEET_IMAGE
from tests.chaos import checks, collectors, documented, leftovers, pods, postmortem
from tests.chaos.api import PATIENCE, manifest, until
from tests.chaos.cluster import Cluster
from tests.chaos.dead_nodes import NODE, DeadNode
from tests.chaos.disturbances import Disturber
from tests.chaos.evidence import dig
from tests.chaos.run import Run, check
from tests.chaos.schedule import Step
from tests.support import eventually

# Each wait has a deadline of its own, and the run's length is a flag.
pytestmark = pytest.mark.timeout(0)
USERS = ("local", "pooled", "offloaded")


@pytest.fixture
async def cluster(lab, request, tmp_path):
    failures = request.session.testsfailed
    async with Cluster.watched(lab) as cluster:
        yield cluster
        if request.session.testsfailed > failures:
            postmortem.save(cluster, tmp_path)


async def nothing_is_left(judge, *arguments):
    async def gone():
        left = list(judge(await asyncio.to_thread(collectors.remains, *arguments)))
        await asyncio.sleep(1 if left else 0)
        assert not left, "\n".join(left)
        return True

    await eventually(gone, PATIENCE)


async def start_users(cluster, suffix=""):
    """Those that an earlier test has not left running. Returns when they are at work."""
    makers = zip(USERS, (pods.on_a_gpu, cluster.pooled_pod, pods.on_slurm), strict=True)
    missing = [make(name + suffix) for name, make in makers if not cluster.phase(name + suffix)]
    assert all(await asyncio.gather(*map(cluster.start_pod, missing)))
    await beating(cluster, f"local{suffix}", f"pooled{suffix}")


async def beating(cluster, *names):
    def counts():
        return Counter(beat.pod for node in cluster.machines for beat in collectors.beats(cluster, node))

    before = counts()
    await until(f"{names} to use their GPUs", lambda: (counts() - before).keys() >= set(names))


async def test_work_goes_on_safely_through_every_disturbance(lab, cluster, pytestconfig):
    run = Run(cluster, pytestconfig.getoption("chaos_seed"), pytestconfig.getoption("chaos_seconds"))
    try:
        await run.play()
    finally:
        print(run)
    await nothing_is_left(leftovers.left_by_work, lab)
    await check(cluster)
    assert list(checks.gaps(cluster.evidence)) == []
    assert run.disturber.packets_held


@pytest.mark.thorough
@pytest.mark.parametrize("action", ["power-cycle", "run-job", "replace-node"])
async def test_a_dead_node_comes_back_once_while_the_operator_is_killed(lab, cluster, action):
    async def keep_killing():
        while True:
            print(await disturber.do(Step(0, "kill", "operator", 0, 0)))
            await cluster.history.next_change(("GPURepair", "NodeHold"), PATIENCE)

    dead, disturber = DeadNode(cluster), Disturber(cluster)
    await dead.prepare(action)
    assert await cluster.start_pod(pods.on_a_gpu(action))
    await dead.hang()
    killing = asyncio.create_task(keep_killing())
    try:
        assert await dead.bring_back(action) == [(action, "Healed")]
        assert not killing.done()
    finally:
        killing.cancel()
    await cluster.set_plan()
    await nothing_is_left(leftovers.left_by_work, lab)
    await check(cluster)
    assert (checks.evictions(cluster.evidence), list(checks.gaps(cluster.evidence))) == ([action], [])
    orders = [order for order, _ in groupby(cluster.power_orders(NODE))]
    assert orders == (["ForceOff", "On"] if action == "power-cycle" else [])


async def test_helm_upgrade_replaces_our_pods_and_disturbs_no_other(lab, cluster):
    def ours(*parts):
        """The image's tag and the readiness of each of their pods."""
        return [
            (each["spec"]["containers"][0]["image"].rpartition(":")[2], is_ready(each))
            for each in cluster.history.all("Pod")
            if dig(each, "metadata.labels", {}).get("app.kubernetes.io/component") in parts
        ]

    await start_users(cluster)
    parts = ("node", "operator", "offload")
    count = len(ours(*parts))
    await documented.run(lab, f"crane tag --insecure {lab.registry}/library/{GPUFLEET_IMAGE} next")
    apply_crds, upgrade = documented.commands("helm upgrade")
    await documented.run(lab, apply_crds)
    await documented.run(lab, f"{upgrade} --set image.tag=next")
    await until("our pods to be replaced", lambda: ours(*parts) == [("next", True)] * count)
    # The new processes serve, so they have had their chance to do harm.
    await start_users(cluster, "-later")
    await beating(cluster, "local", "pooled")
    await check(cluster)
    assert [cluster.phase(name) for name in USERS] == ["Running"] * len(USERS)
    assert checks.evictions(cluster.evidence) == []
    for node, beats in cluster.evidence.beats.items():
        assert {beat.actions for beat in beats} == {len(cluster.evidence.actions[node])}
    await asyncio.gather(cluster.remove_pod("pooled"), *(cluster.remove_pod(f"{name}-later") for name in USERS))
    await until("the gate to be replaced, now that it has no client", lambda: ours("gate") == [("next", True)])


async def test_the_collectors_see_what_is_in_use_and_the_documented_removal_leaves_none_of_it(lab, cluster):
    await start_users(cluster)
    node, machine = "n1", cluster.machines["n1"]
    await cluster.create(manifest("NodeHold", "forgotten", {"node": node, "owner": "a person", "scope": "Close"}))
    await until("the hold", lambda: dig(cluster.history.get("NodeHold", "forgotten"), "status.phase") == "Ready")

    planted = await asyncio.to_thread(collectors.remains, lab, collectors.every_kind(lab))
    by_work, by_uninstall = "\n".join(leftovers.left_by_work(planted)), "\n".join(leftovers.left_by_uninstall(planted))
    taint = f"taint {HELD_TAINT} on Node {node}"
    files = ("cdi/gpu.", "cdi/pool.", "gpufleet/claims/", "pool.gpufleet.dev/claims/", "site/jobs/")
    for words in ("NodeHold forgotten", taint, "GPULease", "token", "Slurm job", *files):
        assert words in by_work
    for words in (taint, "label stack.gpufleet.dev/", "finalizer gpufleet.dev/stack", "on Node slurm"):
        assert words in by_uninstall

    await asyncio.gather(*map(cluster.remove_pod, USERS))
    earlier = {each.uid for each in cluster.evidence.of("Job")}
    machine.fault(0, "xid")
    await until("a repair to be at work", lambda: {each.uid for each in cluster.evidence.of("Job")} - earlier)
    disturber = Disturber(cluster)
    async with asyncio.TaskGroup() as tasks:
        for command in documented.commands("helm uninstall"):
            if "nodeholds" in command:
                # As in a large fleet, the operator takes a while to reopen the nodes.
                tasks.create_task(disturber.do(Step(0, "stall", "operator", 3, 0)))
                await disturber.has_stalled.wait()
            await documented.run(lab, command)
    await nothing_is_left(leftovers.left_by_uninstall, lab, collectors.every_kind(lab))
