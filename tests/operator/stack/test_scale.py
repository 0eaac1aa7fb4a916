"""What keeps a large fleet cheap, counted and not timed."""

import asyncio
import random
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from gpufleet.api.meta import condition
from gpufleet.api.stack import labels
from gpufleet.api.stack.resource import GPUStackStatus, ProblemReason, RolloutStatus
from gpufleet.fleet.jobs import JobRef
from gpufleet.kube import client as client_module
from gpufleet.kube.client import path_of
from gpufleet.kube.informer import Informer
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.actions.placements import Placements
from gpufleet.operator.actions.waves import NodeState
from gpufleet.operator.stack.context import StackContext, StackState
from gpufleet.operator.stack.discovery import Cluster
from gpufleet.operator.stack.metrics import StackMetrics
from gpufleet.operator.stack.node_controller import NodeController
from gpufleet.operator.stack.reconciler import StackReconciler
from gpufleet.operator.stack.rollout import NodeSummaries, summarize
from gpufleet.operator.stack.status import status_delay
from gpufleet.operator.stack.validation import Problem
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet.vendors.common.operands.names import FINALIZER
from gpufleet.vendors.common.operands.vendor import Site
from gpufleet.vendors.nvidia.operands.images import default_versions
from tests.kube.test_informer import spy_on_requests
from tests.operator.disruption import objects
from tests.operator.stack.test_disturbances import Machine, spec
from tests.operator.stack.test_rules import report
from tests.support import eventually, unique


def test_the_tallies_follow_every_change():
    well = [report(None), report(NodeState.DONE)]
    amiss = [
        report(None, problem=Problem(ProblemReason.NODE_NOT_READY, "node", "down")),
        report(NodeState.DONE, new_fault="xid 79"),
    ]
    moving = [report(state) for state in (NodeState.PENDING, NodeState.WORKING, NodeState.FAILED)]
    chance, reports, plain = random.Random(1), NodeSummaries(), {}
    for _ in range(1000):
        name = chance.choice("abcd")
        if chosen := chance.choice([None, *well, *amiss, *moving]):
            reports[name] = plain[name] = chosen
        else:
            assert reports.pop(name, None) == plain.pop(name, None)
        assert (dict(reports), dict(reports.counts)) == (plain, dict(Counter(plain.values())))
        assert reports.notable == {name: each for name, each in plain.items() if each not in well}
        assert reports.in_rollout == any(each in moving for each in plain.values())


async def lines_run_for_one_change(nodes, state_of_all):
    wanted, machine = spec(), Machine()
    wanted.metadata.finalizers = (FINALIZER,)
    wanted.status.default_versions = default_versions(wanted)
    machine.settle(wanted)
    well = summarize(machine.view(wanted))._replace(state=state_of_all, validated=True, problem=None)
    site = Site(wanted, "ns")
    state = StackState("uid", site, NodeSummaries({f"n{number}": well for number in range(nodes)}))
    world = SimpleNamespace(
        client=AsyncMock(),
        stacks=SimpleNamespace(get=lambda _: wanted, all=lambda: [wanted], catch_up=AsyncMock()),
        states={wanted.name: state},
        fleet=SimpleNamespace(policy=None),
        cluster=Cluster(),
        namespace="ns",
        clock=SYSTEM_CLOCK,
        objects=Mock(apply=AsyncMock(return_value=[]), prune=AsyncMock(), daemon_sets=lambda _: []),
    )
    metrics = StackMetrics(world)
    keeper = StackReconciler(
        world, state, Mock(), Mock(obstacle=lambda *_: None), metrics, Mock(batcher=lambda *_, **__: None)
    )
    await keeper.reconcile(wanted)
    lines = Counter()

    def count(frame, event, _):
        lines[event] += frame.f_globals["__name__"].startswith("gpufleet.")
        return count

    former = sys.gettrace()
    sys.settrace(count)
    try:
        state.summaries["n7"] = well._replace(
            up=False, validated=False, problem=Problem(ProblemReason.NODE_NOT_READY, "node", "it is NotReady")
        )
        await keeper.reconcile(wanted)
        scraped = {each.name: each.samples[0].value for each in metrics.collect()}
    finally:
        sys.settrace(former)
    status = world.client.replace_status.call_args.args[1]
    assert (status.nodes, status.validated, [each.node for each in status.problems]) == (nodes, nodes - 1, ["n7"])
    assert (scraped["gpu_operator_gpu_nodes_total"], scraped["gpu_operator_nodes_upgrades_done"]) == (nodes, nodes - 1)
    return lines["line"]


@pytest.mark.parametrize("state", [None, NodeState.DONE])
async def test_one_nodes_change_is_the_same_work_for_a_stack_of_any_size(state):
    assert await lines_run_for_one_change(50, state) >= await lines_run_for_one_change(5000, state) > 0


async def test_case_23_finished_operand_pods_are_not_cached_and_the_rest_share_what_they_have_in_common(client):
    namespace = unique("operands")
    await client.request("POST", "/api/v1/namespaces", body={"metadata": {"name": namespace}})

    async def start(name):
        manifest = objects.pod(name, name, labels={labels.STACK: "gpus"}, nodeSelector={"switch": "true"})
        manifest["metadata"]["namespace"] = namespace
        await client.create(Pod, manifest)

    async def finish(name, phase):
        path = path_of(Pod.KIND, namespace, name, "status")
        await client.request("PATCH", path, None, {"status": {"phase": phase}}, "application/merge-patch+json")

    for name in ("listed", "failed", "fails-later"):
        await start(name)
    await finish("failed", "Failed")
    world = StackContext(Mock(client=client), Mock(nodes={}), namespace, None)
    watch = asyncio.create_task(world.pods.run())
    try:
        await eventually(world.pods.synced.is_set)
        assert sorted(world.pods_by_node) == ["fails-later", "listed"]
        await finish("fails-later", "Succeeded")
        await start("watched")
        await eventually(lambda: sorted(world.pods_by_node) == ["listed", "watched"])
    finally:
        watch.cancel()
    first, second = world.pods.all()
    assert first.spec.node_selector is second.spec.node_selector
    assert (first.metadata.labels is second.metadata.labels, first.spec.node_selector) == (True, {"switch": "true"})


async def test_pods_are_watched_only_while_a_rollout_asks_and_only_their_jobs_are_kept(client):
    node, woken, watches = unique("busy"), [], []
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": node, "uid": "job", "controller": True}
    trainer = objects.pod(f"{node}-trainer", node, limits={"nvidia.com/gpu": "1"})
    trainer["metadata"]["ownerReferences"] = [owner]
    trainer = await client.create(Pod, trainer)
    await client.create(Pod, objects.pod(f"{node}-web", node))
    process = Mock(client=client, clock=SYSTEM_CLOCK, spawn=lambda work: watches.append(asyncio.create_task(work)))
    empty = Mock(all=list)
    fleet = Mock(gpu_resources=(), policy=None, nodes=empty, gpu_nodes=empty, slices=empty)
    placements = Placements(process, fleet, lambda rollout, _: woken.append(rollout))
    assert watches == [] and placements.batcher("gpus") is None
    placements.need("gpus", True)
    await eventually(lambda: woken[1:])
    assert placements.batcher("gpus").placement.nodes_of[JobRef("default", "Job", node)] == {node}
    [kept] = (pod for pod in placements._cache._pods.all() if pod.name.startswith(node))
    assert (kept.name, kept.spec.containers, kept.metadata.owner_references) == (trainer.name, (), ())

    await client.delete(trainer)
    await eventually(lambda: woken[2:] and node not in placements.batcher("gpus").placement.busy)
    placements.need("gpus", False)
    await asyncio.gather(*watches)


def test_only_the_counts_of_a_large_stack_wait_to_be_written():
    def status(nodes, validated, **more):
        ready = condition("Ready", nodes == validated, "Reason", f"{validated} of {nodes}")
        return GPUStackStatus(nodes=nodes, validated=validated, conditions=(ready,), **more)

    assert status_delay(status(5000, 4990), status(5001, 4991)) == 10
    assert status_delay(status(50, 40), status(51, 41)) == 0
    assert status_delay(status(5000, 4999), status(5000, 5000)) == 0
    assert status_delay(status(5000, 4990), status(5000, 4990, rollout=RolloutStatus(failed_nodes=("n",)))) == 0


async def test_in_a_large_cluster_pods_come_from_a_cache_that_is_as_new_as_etcd(client, monkeypatch):
    monkeypatch.setattr(client_module, "MANY", 1)
    monkeypatch.setattr(client_module, "PAGE_SIZE", 1)
    node, queries = unique("busy"), spy_on_requests(client)
    users = [await client.create(Pod, objects.pod(f"{node}-{each}", node)) for each in "ab"]
    cache = Informer(client, Pod, "default", fields=f"spec.nodeName={node}")
    picked, _ = await asyncio.gather(NodeController(Mock(client=client))._pods(node, ""), cache._list())
    assert picked == cache.all() == users
    versions = [int(each["resourceVersion"]) for each in queries if "fieldSelector" in each and "continue" not in each]
    assert len(versions) == 2
    assert min(versions) >= int(users[-1].metadata.resource_version)


async def test_etcd_answers_where_the_cache_cannot_reach_the_version(client, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_THROTTLED_ATTEMPTS", 0)
    pod = await client.create(Pod, objects.pod(node := unique("quiet"), node))
    future = str(int(pod.metadata.resource_version) + 10**6)
    pages = client.pages(Pod, "", {"fieldSelector": f"spec.nodeName={node}"}, not_older_than=future)
    assert [len(page.items) async for page in pages] == [1]
