"""What the views say of degraded GPUs, of parts that are no GPU, of unknown sources and of a node that is down."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpufleet.api.checks import CardResult, Failure, PairSide, RunPhase
from gpufleet.api.gpunode import Subject
from gpufleet.api.health import Health
from gpufleet.cli.status import _print_fleet
from gpufleet.explain.check_runs import recent_checks
from gpufleet.explain.dashboard.entries import check_entry
from gpufleet.explain.incidents import Question, group_incidents
from gpufleet.explain.status import FleetStatus
from gpufleet.explain.why.gpus import judge_gpu, judge_node
from gpufleet.fleet.capacity import capacity_of
from gpufleet.operator.metrics import FleetMetrics
from gpufleet.operator.node_condition import wanted_condition
from tests.explain.fleet import ago, incident, inventory, pci
from tests.explain.why.test_rules import a_hold, a_scene, commands
from tests.operator.checks.builders import HOUR, NOW, run

PORT = {"source": "nic", "code": "down", "subject": Subject.NIC, "part": "mlx5_0", "gpus": (pci(0),)}
CABLE = replace(incident(9, action="inspect", degraded=True, message="port 1 is down"), **PORT)


def with_a_bad_cable(allocator="gpufleet"):
    changes = {0: {"health": Health.DEGRADED, "reason": "nic down needs an inspection"}}
    status = inventory("n1", 2, allocator=allocator, changes=changes)
    return a_scene(replace(status, incidents=(CABLE,), unknown_sources={"bmc": "no answer"}))


def down_for(seconds, **more):
    ready = {"type": "Ready", "status": "Unknown", "lastTransitionTime": ago(seconds=seconds), "message": "silent"}
    return a_scene(node={"conditions": [ready]}, **more)


def metrics_of(scene):
    gpu_nodes = SimpleNamespace(all=lambda: [scene.gpu_node])
    fleet = SimpleNamespace(gpu_nodes=gpu_nodes, nodes={"n1": scene.node}, holds_by_node={"n1": scene.holds})
    fleet.holds = SimpleNamespace(all=list)
    families = FleetMetrics(fleet).collect()
    return {family.name: [tuple(sample.labels.values()) for sample in family.samples] for family in families}


def test_status_counts_a_degraded_gpu_as_fenced_and_names_the_part_and_the_unknown_source(capsys):
    status = with_a_bad_cable().status()
    assert [(gpu.health, gpu.state) for gpu in status.gpus] == [("Degraded", "Fenced"), ("Healthy", "Free")]
    _print_fleet(FleetStatus([status], [], capacity_of([]), 1), None)
    lines = capsys.readouterr().out.splitlines()
    assert "Needs inspection, for nic down: n1 (NIC mlx5_0)" in lines
    assert "Cannot read the health source bmc: n1 (no answer)" in lines


@pytest.mark.parametrize("allocator", ["gpufleet", "vendor"])
def test_why_says_which_part_to_look_at_and_whether_anything_fences_the_gpu(allocator):
    scene = with_a_bad_cable(allocator)
    for found in (judge_node(scene), judge_gpu(scene, scene.gpus[0])):
        assert found.cause == "GPU 0 of n1 has the fault nic down, and a person should look at NIC mlx5_0"
        assert {"no pod is evicted for a degraded GPU", "the health source bmc cannot be read: no answer"} <= {
            *found.also
        }
        assert any("still hands it out" in note for note in found.also) == (allocator == "vendor")
    assert judge_gpu(scene, scene.gpus[1]).verdict == "Fine"


@pytest.mark.parametrize(
    ("pair", "again"),
    [(None, "n1 --name burn"), (PairSide("request", "n4", "other", 0, "n2"), "n1 n4 --name burn")],
)
def test_why_offers_the_command_that_can_clear_a_gpu_that_failed_a_check(pair, again):
    status = inventory("n1", 1, changes={0: {"health": Health.DEGRADED, "reason": "check burn needs an inspection"}})
    (gpu,) = status.gpus
    failed = replace(incident(0, action="inspect", degraded=True), source="check", code="burn")
    result = CardResult(gpu.pci, gpu.uuid, gpu.serial, tested=True, failures=(Failure("slow"),))
    scene = a_scene(replace(status, incidents=(failed,)), check_runs=[run(gpus=[result], ended=NOW, pair=pair)])
    assert commands(judge_gpu(scene, gpu)) == [f"gpufleet check {again}", "gpufleet check n1 --dismiss"]


def test_status_and_the_page_show_checks_in_progress_and_those_that_just_went_wrong(capsys):
    def in_phase(phase, node, ended=None, **spec):
        made = run(node, ended=ended, node=node, **spec)
        made.status.phase, made.status.message = phase, "its words"
        return made

    runs = [
        in_phase(RunPhase.RUNNING, "n1"),
        in_phase(RunPhase.RUNNING, "n2", pair=PairSide("n3", "n3", "other", 1)),
        in_phase(RunPhase.RUNNING, "n3", partners=("n2",)),
        in_phase(None, "n4"),
        in_phase(RunPhase.COULD_NOT_RUN, "n5", NOW),
        in_phase(RunPhase.COULD_NOT_RUN, "n6", NOW - 2 * HOUR),
        in_phase(RunPhase.FAILED, "n7", NOW, dismissed=True),
    ]
    _print_fleet(FleetStatus([], [], capacity_of([]), 0, checks=recent_checks(runs, NOW)), None)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("The check")] == [
        "The check burn could not run on n5",
        "The check burn runs on n1, n3 and its partners (its words)",
        "The check burn waits on n4",
    ]
    entries = [entry for entry in map(check_entry, runs) if entry and not entry.expired(NOW)]
    assert [entry.title for entry in entries] == ["n1", "n3, n2", "n4", "n5"]


def test_the_metrics_and_the_condition_show_a_degraded_gpu():
    metrics, condition = metrics_of(with_a_bad_cable()), wanted_condition(with_a_bad_cable())
    assert metrics["gpufleet_incidents"] == [("n1", "NIC", "nic", "down", "inspect", "degraded")]
    assert metrics["gpufleet_health_source_unknown"] == [("n1", "bmc")]
    assert (condition.status, condition.reason) == ("False", "GPUDegraded")


@pytest.mark.parametrize(
    ("seconds", "held", "is_incident"), [(10, False, False), (600, True, False), (600, False, True)]
)
def test_a_node_that_stays_not_ready_is_an_incident_in_every_view_unless_it_is_held(seconds, held, is_incident):
    scene = down_for(seconds, holds=[a_hold(phase="Ready", scope="Node")] if held else [])
    titles = ["node not-ready"] if is_incident else []
    for gpu in scene.status().gpus:
        assert (gpu.health, [found.title for found in gpu.incidents]) == ("Unknown", titles)
    grouped = group_incidents(Question(["node"], ago(days=1)), [scene.gpu_node], {"n1": scene.node}, scene.holds)
    assert [title for group in grouped.groups for title in group.faults] == titles
    assert [" ".join(labels[2:4]) for labels in metrics_of(scene)["gpufleet_incidents"]] == titles
    assert any("incident node not-ready" in note for note in judge_node(scene).also) == is_incident
