"""Rollouts, and the images that they refuse."""

import base64
import json

import pytest

from gpufleet.api.firmware import LOG_ANNOTATION, GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.kube.client import path_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from tests.oci.registries import running_registry, sha256
from tests.operator.firmware.builders import GFX
from tests.operator.firmware.cluster import CONTENT, NAMESPACE
from tests.support import eventually, free_port, kubectl

pytestmark = pytest.mark.cluster

CHECKED = GFX | {"checksum": sha256(b"firmware")}


async def create_secret(cluster, name, **data):
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    secret = {"metadata": {"name": name}, "data": encoded}
    await cluster.client.request("POST", f"/api/v1/namespaces/{NAMESPACE}/secrets", body=secret)


@pytest.mark.parametrize("password", [False, True])
async def test_bad_images_touch_no_node_and_a_good_one_is_pinned(cluster, tmp_path, password):
    (node,) = await cluster.add_nodes(1)
    with running_registry(tmp_path, password=password) as registry:
        good = registry.push("firmware:good", CONTENT)
        registry.push("firmware:deleted", CONTENT, {"fwupdate/.wh.gfx.bin": b""})
        registry.push("firmware:replaced", CONTENT, {"fwupdate/gfx.bin": b"other"})
        registry.push("firmware:no-script", {"fwupdate/gfx.bin": b"firmware"})
        updater = registry.push("xpu-smi:1", {"usr/bin/xpu-smi": b"tool"})
        await create_secret(cluster, cluster.name, **{".dockerconfigjson": registry.docker_config()})
        common = {"updater": f"{registry.address}/xpu-smi:1"}
        if password:
            await cluster.create(content=good, **common)
            await cluster.until("Verifying", "unauthorised")
            common["pullSecret"] = cluster.name
        for tag, file, word in [
            ("good", GFX | {"checksum": sha256(b"wrong")}, "mismatched"),
            ("deleted", GFX, "missing"),
            ("replaced", CHECKED, "mismatched"),
            ("no-script", GFX, "update.sh"),
            ("absent", GFX, "missing"),
        ]:
            await cluster.create(content=f"{registry.address}/firmware:{tag}", files=[file], **common)
            await cluster.until("Failed", word)
        assert all(each.startswith("PUT") and "/gpufirmwareupdates/" in each for each in cluster.writes)
        # Its resourceVersion does not tell, as the controller manager annotates a new Node in its own time.
        stored = json.loads(await cluster.client.request("GET", path_of(Node.KIND, name=node)))
        assert {entry["manager"] for entry in stored["metadata"]["managedFields"]} <= {
            "tests",
            "kube-controller-manager",
        }

        cluster.no_end.add(node)
        await cluster.edit(content={"image": f"{registry.address}/firmware:good", "files": [CHECKED]})
        status = await cluster.until("Running", steps=["Flash"])
    images = kubectl(cluster.plane.kubeconfig, "get", "job", (await cluster.made(Job))[0].name, "-ojsonpath={..image}")
    assert sorted(images.stdout.split()) == [status.content_image, status.updater_image] == [good, updater]
    cluster.no_end.clear()
    await cluster.until("Succeeded")
    await cluster.released()


async def test_the_files_of_each_nodes_architecture_are_checked_and_an_unusable_image_is_not_read_again(cluster):
    registry = cluster.registry
    nodes = await cluster.add_nodes(2, nodeInfo={"architecture": "amd64"})
    await cluster.patch_status(Node, nodes[1], {"nodeInfo": {"architecture": "arm64"}})
    parts = {"amd64": CONTENT, "arm64": CONTENT | {"fwupdate/gfx.bin": b"other"}}
    members = [registry.push_image("mixed", name, [files], name) for name, files in parts.items()]
    registry.push_manifest("mixed", "1", "index", {"manifests": members})
    await cluster.create(content=f"{registry.address}/mixed:1", files=[CHECKED])
    await cluster.until("Failed", f"has checksum {sha256(b'other')}")
    await cluster.create(content=registry.push("damaged:1", b"no archive"))
    await cluster.until("Failed", "unusable")


async def test_it_waits_for_a_registry_or_a_secret_and_refuses_an_empty_selection(cluster):
    await cluster.create(content=f"127.0.0.1:{free_port()}/firmware:1")
    await cluster.until("Verifying", "unreachable")
    await cluster.create(amcCredentialsSecret="absent")
    await cluster.until("Verifying", "no Secret default/absent")
    await cluster.create()
    await cluster.until("Failed", "no node has a GPU")


async def test_observe_and_freeze_start_nothing_then_it_goes_canary_pause_and_waves(cluster):
    nodes = await cluster.add_nodes(5)
    await cluster.policy(mode="Observe")
    await cluster.create(holdAfterCanary=True, waveSize=2)
    assert not (await cluster.until("Waiting", "of 5 nodes in all")).started_at
    await cluster.policy(frozen=True)
    await cluster.until("Waiting", "frozen")
    assert await cluster.made() == []
    await cluster.policy()
    assert (await cluster.until("Paused", "holdAfterCanary")).canaries == (nodes[0],)
    await cluster.released()

    await cluster.patch_status(Node, nodes[0], {"conditions": [{"type": "Ready", "status": "False"}]})
    await cluster.edit(holdAfterCanary=False)
    await cluster.until("Paused", "to be healthy")
    cluster.no_end.add(nodes[2])
    await cluster.patch_status(Node, nodes[0], {"conditions": [{"type": "Ready", "status": "True"}]})
    await eventually(lambda: cluster.flashes[nodes[1]])
    assert (await cluster.until("Running", "wave 1", ["Flash"])).reached == nodes[2]
    cluster.no_end.clear()
    assert (await cluster.until("Succeeded", "5 of 5")).wave == 2
    await cluster.released()
    assert cluster.flashes == dict.fromkeys(nodes, 1)


async def test_each_node_is_flashed_once_although_every_write_kills_the_operator(cluster):
    nodes = await cluster.add_nodes(3)
    cluster.exit_codes[nodes[2]] = 1
    await cluster.start_operator(dies=True)
    await cluster.create(waveSize=1)
    status = await cluster.until("Failed", nodes[2], steps=[])
    assert (status.done, status.failed, status.failures[0].log) == (2, 1, "Error: no fit")
    assert cluster.flashes == dict.fromkeys(nodes, 1) and cluster.lives > 30


async def test_a_failure_stops_its_wave_and_raising_the_tolerance_goes_on(cluster):
    nodes = await cluster.add_nodes(5)
    cluster.unwell.add(nodes[1])
    cluster.no_drain.add(nodes[2])
    await cluster.create(waveSize=2)
    status = await cluster.until("Failed", "the health check failed", ["Stopped"])

    async def only_the_failed_hold():
        return (
            [each.name for each in await cluster.made() if not each.metadata.finalizers]
            == [each.name for each in await cluster.made()]
            == [status.failures[0].hold]
        )

    await eventually(only_the_failed_hold)
    cluster.no_drain.clear()
    await cluster.edit(toleratedFailures=1)
    await cluster.until("Incomplete", "4 of 5 nodes are updated; 1 failed")
    await eventually(only_the_failed_hold)
    assert cluster.flashes == dict.fromkeys(nodes, 1)


async def test_nodes_that_are_unfit_or_do_not_drain_are_skipped_and_are_no_canary(cluster):
    down, unhealthy, stuck, good = await cluster.add_nodes(4)
    await cluster.patch_status(Node, down, {"conditions": [{"type": "Ready", "status": "Unknown"}]})
    gpus = [{"uuid": "a", "pci": "0000:18:00.0", "vendor": "intel", "deviceId": "0xe20b", "health": "Unhealthy"}]
    await cluster.patch_status(GPUNode, unhealthy, {"gpus": gpus})
    cluster.no_drain.update((stuck, good))
    await cluster.create()
    for node in (down, unhealthy):
        await cluster.until("Running", node, ["Unfit"])
        cluster.clock.skip(600)
    await cluster.until("Running", stuck, ["Drain"])
    await cluster.policy(maxUnavailable=0)

    async def budget_is_closed():
        return (await cluster.client.get(FleetPolicy, "default")).status.max_unavailable == 0

    await eventually(budget_is_closed)
    cluster.clock.skip(1800)
    await cluster.until("Running", good, ["Queue"])
    cluster.no_drain.clear()
    await cluster.policy()
    status = await cluster.until("Incomplete", "3 skipped")
    await cluster.released()
    for skip, why in zip(status.skips, ("not Ready", "is Unhealthy", "Drain timed out after 1800 s"), strict=True):
        assert why in skip.message
    assert status.canaries == (good,) and +cluster.flashes == {good: 1}


async def test_a_pod_that_never_starts_stops_the_rollout_and_frees_its_node(cluster):
    nodes = await cluster.add_nodes(2)
    cluster.no_start.add(nodes[0])
    await cluster.create()
    await cluster.until("Running", steps=["Start"])
    await eventually(lambda: cluster.made(Pod))
    cluster.clock.skip(601)
    status = await cluster.until("Failed", "no start in 600 s", [])
    await cluster.released()
    assert status.failures[0].hold == "" and not +cluster.flashes


async def test_a_slow_flash_stops_the_rollout_and_is_left_to_end(cluster):
    nodes = await cluster.add_nodes(2)
    cluster.no_end.add(nodes[0])
    await cluster.create()
    await cluster.until("Running", steps=["Flash"])
    cluster.clock.skip(3600)
    await cluster.until("Failed", "overrun", ["Flash"])
    ((job,), (pod,)) = await cluster.made(Job), await cluster.made(Pod)
    assert not (job.deleting or pod.deleting or job.spec.active_deadline_seconds or job.metadata.owner_references)
    cluster.no_end.clear()
    await cluster.until("Succeeded")
    assert cluster.flashes == dict.fromkeys(nodes, 1)


async def test_a_flash_whose_job_and_pod_were_removed_by_force_is_not_run_again(cluster):
    (node,) = await cluster.add_nodes(1)
    cluster.no_end.add(node)
    await cluster.create()
    await cluster.until("Running", steps=["Flash"])
    await cluster.stop_operator()
    for each in (*await cluster.made(Job), *await cluster.made(Pod)):
        await cluster.client.patch(each, {"metadata": {"finalizers": None}})
        await cluster.client.request("DELETE", path_of(each.KIND, NAMESPACE, each.name), {"gracePeriodSeconds": "0"})
    await cluster.start_operator()
    await cluster.until("Failed", "result is unknown")
    assert cluster.flashes == {node: 1} and (await cluster.made())[0].ready


@pytest.mark.parametrize("by_force", [False, True])
async def test_a_flash_that_fails_after_an_abort_leaves_its_node_held(cluster, by_force):
    (node,) = await cluster.add_nodes(1)
    cluster.no_end.add(node)
    cluster.exit_codes[node] = 1
    await cluster.create()
    await cluster.until("Running", steps=["Flash"])
    await cluster.client.delete(cluster.update)
    if by_force:
        await cluster.client.patch(cluster.update, {"metadata": {"finalizers": None}})
    cluster.no_end.clear()

    async def left_to_a_person():
        (hold,) = await cluster.made()
        assert not await cluster.client.get(GPUFirmwareUpdate, cluster.update.name)
        return not hold.metadata.finalizers and hold

    hold = await eventually(left_to_a_person)
    assert hold.ready and hold.metadata.annotations[LOG_ANNOTATION] == "Error: no fit"
    await cluster.client.delete(hold)
    await cluster.released(deleted=True)
