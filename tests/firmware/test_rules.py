"""The pure rules."""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from gpufleet.api.core import Node
from gpufleet.api.firmware import LARGEST_WAVE, NodeAtWork, NodeStep
from gpufleet.api.gpunode import GPUNode, GPUNodeStatus
from gpufleet.api.meta import Metadata
from gpufleet.api.nodehold import NodeHold
from gpufleet.firmware import hold, release
from gpufleet.firmware.rules import decide
from gpufleet.firmware.view import View, work_name
from tests.firmware.builders import update
from tests.firmware.cluster import SETTINGS
from tests.repair.builders import NOW, gpu


def view(names, gpus=None, now=NOW, **rest):
    ready = {"metadata": {"creationTimestamp": NOW}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    gpu_node = GPUNode(metadata=Metadata(), status=GPUNodeStatus(gpus=gpus or (gpu(vendor="intel"),)))
    return View(
        now, SETTINGS, dict.fromkeys(names, msgspec.convert(ready, Node)), dict.fromkeys(names, gpu_node), **rest
    )


def with_status(target, **status):
    return replace(target, status=replace(target.status, **status))


def test_status_stays_small_while_5000_nodes_have_their_turn_once():
    names = [f"ip-10-0-{number}.eu-central-1.compute.internal" for number in range(5000)]
    rollout, fleet, turns = update(waveSize="100%"), view(names), []
    while not (status := decide(rollout, fleet).status).finished_at:
        assert len(status.working) <= LARGEST_WAVE and len(msgspec.json.encode(status)) < 32 * 1024
        turns += [each.node for each in status.working]
        rollout = replace(rollout, status=replace(status, working=(), done=len(turns)))
    assert turns == sorted(names)
    assert status.phase == "Succeeded" and len(msgspec.json.encode(status)) < 1024


def test_only_the_selected_cards_are_flashed_and_no_virtual_function():
    addresses = ("0000:18:00.0", "0000:18:00.1", "0000:18:01.0", "0000:00:05.0")
    fleet = view(["n1"], (*(gpu(each, "intel") for each in addresses), gpu("0000:2a:00.0")))
    assert [each.pci for each in fleet.targets(update().spec, "n1")] == ["0000:18:00.0", "0000:00:05.0"]
    other = update(selector={"deviceIds": ["0x2330"]}, tool={"command": ["nvflash"]})
    assert [each.pci for each in fleet.targets(other.spec, "n1")] == ["0000:2a:00.0"]


def test_a_node_that_joins_later_is_left_out_and_that_is_said():
    rollout = with_status(update(), started_at=NOW - timedelta(hours=1), done=1, reached="a")
    status = decide(rollout, view(["a", "b"])).status
    assert (status.phase, status.working) == ("Incomplete", ())
    assert "1 came to match after their turn" in status.message


def test_a_timed_pause_ends_by_itself():
    rollout = with_status(update(pauseSeconds=60), started_at=NOW, done=1, reached="a", canaries=("a",))
    paused = decide(rollout, view(["a", "b"]))
    assert (paused.status.phase, paused.until) == ("Paused", NOW + timedelta(seconds=60))
    assert decide(replace(rollout, status=paused.status), view(["a", "b"], now=paused.until)).status.reached == "b"


def test_a_check_without_an_answer_fails_the_node():
    rollout = with_status(update(), started_at=NOW, reached="a", working=(NodeAtWork("a", NodeStep.CHECK, NOW),))
    asked = hold.manifest(rollout, "a") | {"status": {"phase": "Ready"}}
    asked["spec"]["check"] = {"id": "x"}
    holds = {"a": msgspec.convert(asked, NodeHold)}
    assert decide(rollout, view(["a"], holds=holds)).status.phase == "Running"
    late = decide(rollout, view(["a"], now=NOW + timedelta(seconds=155), holds=holds)).status
    assert late.phase == "Failed" and "did not answer" in late.failures[0].message


def test_a_node_is_not_held_while_a_driver_upgrade_has_it():
    rollout = with_status(update(), started_at=NOW, reached="a", working=(NodeAtWork("a", NodeStep.DRAIN, NOW),))
    ours = msgspec.convert(hold.manifest(rollout, "a") | {"status": {"phase": "Ready"}}, NodeHold)
    fleet = view(["a"], holds={"a": ours}, upgrades={"a": replace(ours, metadata=Metadata(name="upgrade"))})
    status = decide(rollout, fleet).status
    assert [(each.step, each.message) for each in status.working] == [("Yield", "NodeHold upgrade")]
    assert release.changes(replace(rollout, status=status), fleet).delete == [ours]


def test_names_fit_a_label_and_stay_distinct():
    names = {work_name(update(name="u." * 100 + "u"), "n" * 250 + end) for end in "ab"}
    assert len(names) == 2 and all(len(each) <= 63 and "." not in each for each in names)
