from datetime import UTC, datetime, timedelta

import msgspec

from gpufleet.api.firmware import GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicySpec
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Metadata
from gpufleet.api.nodehold import Blocker, Scope
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.dashboard.forecast import MOST_STARTS, Scene, forecast
from gpufleet.explain.dashboard.windows import next_windows
from gpufleet.explain.rollouts import firmware_rollout, stack_rollout
from gpufleet.fleet.jobs import JobRef
from gpufleet.fleet.placement import Tenant
from gpufleet.kube.types.core import Node
from gpufleet.operator.stack.upgrade import hold_for
from tests.explain.dashboard.scene import OUTDATED, spec_of
from tests.explain.fleet import READY, inventory

# A Thursday.
NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)


def stack_of(nodes, pending, working=0, size=2):
    spec = spec_of("gpu-stack.yaml") | {"upgrade": {"maxParallel": size}}
    status = {"nodes": nodes, "rollout": {"pending": pending, "inProgress": working}}
    return msgspec.convert({"metadata": {"name": "nvidia", "uid": "u"}, "spec": spec, "status": status}, GPUStack)


def job(name):
    return JobRef("team", "Job", name)


def scene_of(count, jobs, budget="100%", **more):
    """`jobs` has the numbers of each job's nodes."""
    names = [f"n{index:04}" for index in range(count)]
    nodes = {
        name: msgspec.convert(OUTDATED | {"metadata": OUTDATED["metadata"] | {"name": name}, "status": READY}, Node)
        for name in names
    }
    gpus = inventory("n", 1)
    gpu_nodes = {name: GPUNode(metadata=Metadata(name), status=gpus) for name in names}
    tenants = [Tenant(names[index], job(name), True) for name, indexes in jobs.items() for index in indexes]
    policy = FleetPolicySpec(max_unavailable=budget)
    return Scene(NOW, policy, nodes=nodes, gpu_nodes=gpu_nodes, tenants=tenants, **more)


def sizes(rollout):
    return [(wave.number, wave.nodes) for wave in rollout.waves]


def rows(found):
    return [(row.title, row.phase) for row in sorted(found.jobs, key=lambda row: (not row.urgent, row.order))]


def test_idle_nodes_go_first_and_a_wave_grows_for_a_job_that_the_budget_allows():
    stack, jobs = stack_of(9, 9), {"large": range(4), "small": [4, 5]}
    found = forecast(scene_of(9, jobs, stacks=[stack]))
    assert sizes(stack_rollout(stack, found.waves["u"])) == [(0, 1), (1, 2), (2, 2), (4, 4)]
    assert rows(found) == [("small", "Wave 2"), ("large", "Wave 4")]

    # This budget cuts the large job in two.
    found = forecast(scene_of(9, jobs, budget=2, stacks=[stack]))
    assert sizes(stack_rollout(stack, found.waves["u"])) == [(0, 1), (1, 2), (2, 2), (3, 2), (4, 2)]
    assert rows(found) == [("large", "Wave 2"), ("small", "Wave 4")]


def test_a_job_that_blocks_a_drain_is_first_and_is_one_row():
    stack = stack_of(5, 2, working=2)
    holds = [hold_for(stack, node, Scope.GPUS) for node in ("n0000", "n0001")]
    holds[0].status.blockers = (Blocker("Pod", "team/a-0", "Finishing", "it may finish"),)
    holds[1].status.blockers = (
        Blocker("Pod", "team/a-1", "DoNotDisrupt", "it is protected"),
        Blocker("Pod", "team/alone", "Evicting", "it is leaving"),
    )
    jobs = dict.fromkeys(("team/a-0", "team/a-1"), job("a"))
    scene = scene_of(4, {"a": [0, 1], "b": [2, 3]}, stacks=[stack], holds=holds)
    found = forecast(Scene(**vars(scene) | {"jobs": jobs}))
    assert rows(found) == [("a", "Blocks"), ("alone", "Evicting"), ("b", "Wave 2")]
    first = found.jobs[0]
    assert (first.message, first.note) == ("stack/nvidia waits for it on n0000, n0001", "it is protected")
    assert first.subject == f"hold/{holds[1].name}"


def test_a_firmware_update_is_played_past_its_pause_and_only_so_far():
    spec = spec_of("firmware-update.yaml") | {"waveSize": 1, "selector": {}, "holdAfterCanary": True}
    spec["updater"] |= {"command": ["flash"]}
    status = {"phase": "Paused", "total": 40, "done": 1, "reached": "n0000"}
    update = msgspec.convert({"metadata": {"name": "f", "uid": "u"}, "spec": spec, "status": status}, GPUFirmwareUpdate)
    found = forecast(scene_of(40, {"done": [0], "last": [1, 2]}, updates=[update]))
    assert len(found.waves["u"]) == MOST_STARTS
    assert sizes(firmware_rollout(update, found.waves["u"])) == [(number, 1) for number in range(40)]
    assert rows(found) == [("last", "Later")]


def test_windows_are_listed_by_their_next_opening_after_those_that_never_open():
    schedules = ["0 22 * * SAT", "0 0 30 2 *", "0 11 * * *"]
    spec = {"windows": [{"schedule": schedule, "durationSeconds": 7200} for schedule in schedules]}
    (never, daily, weekly), changes_at = next_windows(msgspec.convert(spec, FleetPolicySpec), NOW)
    assert (never.field, never.start) == ("spec.windows[1]", None) and "0 0 30 2 *" in never.problem
    assert (daily.is_open, daily.end, changes_at) == (True, NOW + timedelta(hours=1), NOW + timedelta(hours=1))
    assert (weekly.is_open, weekly.start) == (False, NOW + timedelta(days=2, hours=10))


def test_a_window_closes_only_when_no_further_occurrence_keeps_it_open():
    spec = {"windows": [{"schedule": schedule, "durationSeconds": 86400} for schedule in ("0 0 * * THU,FRI", "@daily")]}
    (two_days, always), _ = next_windows(msgspec.convert(spec, FleetPolicySpec), NOW)
    assert (two_days.is_open, two_days.end) == (True, NOW + timedelta(hours=36))
    assert (always.is_open, always.end) == (True, None)
