"""`gpufleet report` against a real Prometheus that holds two scripted days, and the recording rules in promtool."""

import csv
import html
import io
import json
import time
from datetime import UTC, datetime

import pytest
import yaml
from pytest import approx
from typer.testing import CliRunner

from gpufleet.api.errors import FleetError, InputError
from gpufleet.cli.main import app
from gpufleet.explain.dashboard.idle import IDLE_SINCE
from gpufleet.explain.report.hours import Grouping
from gpufleet.explain.report.page import page
from gpufleet.explain.report.prometheus import Source
from gpufleet.explain.report.result import read_report
from tests.prometheus import REPORT_RULES, prometheus, promtool
from tests.support import free_port

HOUR = 3600
END = int(time.time()) // 60 * 60
START = END - 48 * HOUR
# Prometheus was down in these hours.
GAP = (30, 33)
HOSTILE = '=cmd|"<script>alert(1)</script>'
OTHER_CLUSTER = 'a "quoted" \\ name'
NODES, PODS = "gpufleet:node_gpus:state", "gpufleet:pod_gpus:state"
N1, N2 = {"node": "n1", "model": "H100"}, {"node": "n2", "model": "A100"}
TRAIN, SERVE = {"namespace": "research", "pod": "train"}, {"namespace": "product", "pod": "serve"}


def fault(node, part, cause, card, began, detected_after, ended=None):
    labels = {"node": node, "part": part, "fault": cause, "card": card, "began": f"{START + began * HOUR:.3f}"}
    detected, last_open = (f"gpufleet_fault_{name}_timestamp_seconds" for name in ("detected", "last_open"))
    yield detected, labels | {"open": "true"}, max(0, began), ended or 48, START + began * HOUR + detected_after
    yield last_open, labels | {"open": "true"}, max(0, began), ended or 48, None
    if ended:
        # An operator that has restarted learns of the fault again.
        yield detected, labels | {"open": "false"}, ended, ended + 1, START + ended * HOUR
        yield last_open, labels | {"open": "false"}, ended, ended + 1, START + ended * HOUR


# Each series with its first hour, its last hour and its value. n2 joins after one day.
SCRIPT = [
    ("gpufleet:gpus:owned", {}, 0, 48, 8),
    (NODES, N1 | {"state": "owned"}, 0, 48, 8),
    (NODES, N1 | {"state": "busy"}, 0, 48, 4),
    (NODES, N1 | {"state": "idle"}, 0, 10, 0.25),
    (NODES, N1 | {"state": "faults"}, 10, 12, 1),
    (NODES, N1 | {"state": "free"}, 12, 48, 4),
    (NODES, N2 | {"state": "owned"}, 24, 48, 2),
    (NODES, N2 | {"state": "maintenance"}, 24, 29, 2),
    (PODS, N1 | TRAIN | {"state": "busy"}, 0, 48, 4),
    (PODS, N1 | SERVE | {"state": "idle"}, 0, 10, 0.25),
    (PODS, N2 | SERVE | {"state": "unknown"}, 40, 48, 1),
    ("kube_pod_labels", TRAIN | {"label_example_com_cost_centre": HOSTILE}, 0, 48, 1),
    *fault("n1", "GPU a", "xid 79", "S1", 10, 2, ended=12),
    *fault("n1", "GPU a", "nvml lost", "S1", 10.5, 9, ended=11),
    *fault("n1", "GPU a", "xid 79", "S1", 20, 4, ended=24),
    *fault("n2", "NIC mlx5_0/1", "nic down", "", 40, 30),
    *fault("n1", "GPU b", "xid 48", "S2", -5, 1, ended=1),
]


def samples(cluster, script):
    for name, labels, first, last, value in script:
        text = ",".join(f"{key}={json.dumps(one)}" for key, one in (labels | {"cluster": cluster}).items() if one)
        for at in range(int(START + first * HOUR) + 30, int(START + last * HOUR), 60):
            if not GAP[0] * HOUR <= at - START < GAP[1] * HOUR:
                yield f"{name}{{{text}}} {at if value is None else value} {at}\n"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    small = [("gpufleet:gpus:owned", {}, 44, 48, 1), (NODES, N1 | {"state": "owned"}, 44, 47.5, 1)]
    (directory / "samples").write_text("".join((*samples("main", SCRIPT), *samples(OTHER_CLUSTER, small), "# EOF\n")))
    promtool(directory, "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=54h", "samples", "data")
    with prometheus(directory) as url:
        yield url


async def report(url, by="namespace", hours=48, cluster="main"):
    source = Source(url, match={"cluster": cluster} if cluster else {})
    return await read_report(source, Grouping.parse(by), int(hours * HOUR), datetime.fromtimestamp(END, UTC))


def hours_of(found):
    return {group.name: {state: round(n, 3) for state, n in group.by_state.items() if n > 1e-4} for group in found}


async def test_the_hours_add_up_to_what_the_fleet_owned_and_a_gap_is_unknown(url):
    found = await report(url, "node")
    assert found.total.total == approx(8 * 48 + 2 * 24)
    assert hours_of(found.groups) == {
        "n1": {"busy": 4 * 45, "idle": 2.5, "faults": 2, "free": 4 * 33, "unknown": 8 * 3 + 37.5 + 6},
        "n2": {"maintenance": 10, "unknown": 38},
    }
    assert sum(step.total for step in found.timeline) == approx(found.total.total)
    assert [group.name for group in (await report(url, "Model")).groups] == ["H100", "A100"]


async def test_the_hours_of_pods_go_to_their_namespace_or_label(url):
    rest = {"free": 132, "faults": 2, "maintenance": 10, "unknown": 67.5 + 38 - 8}
    train, serve = {"busy": 180}, {"idle": 2.5, "unknown": 8}
    assert hours_of((await report(url)).groups) == {"research": train, "product": serve, "(no pod)": rest}
    by_label = await report(url, "label:example.com/costCentre")
    assert hours_of(by_label.groups) == {HOSTILE: train, "(no label)": serve, "(no pod)": rest}

    rows = list(csv.DictReader(io.StringIO(by_label.csv())))
    assert rows[0]["label:example.com/costCentre"] == f"'{HOSTILE}"
    assert sum(float(row["total"]) for row in rows) == approx(by_label.total.total)
    assert html.escape(HOSTILE) in page(by_label) and "<script" not in page(by_label)


async def test_a_period_that_starts_in_a_gap_is_reported(url):
    found = await report(url, "node", hours=48 - GAP[0] - 0.5)
    assert hours_of(found.groups)["n1"] == {"busy": 4 * 15, "free": 4 * 15, "unknown": 8 * 2.5}


async def test_overlapping_incidents_are_one_fault(url):
    faults = (await report(url)).faults
    assert (faults.count, faults.still_open) == (3, 1)
    assert (faults.time_to_detect.median, faults.time_to_detect.longest) == (4, 30)
    assert (faults.time_to_repair.median, faults.time_to_repair.longest) == (3 * HOUR, 4 * HOUR)
    assert [(cause.name, cause.faults) for cause in faults.causes] == [("xid 79", 2), ("nic down", 1)]
    assert [(card.name, card.faults, card.hours, card.node) for card in faults.cards] == [("S1", 2, 6, "n1")]
    assert [(node.name, node.faults) for node in faults.nodes] == [("n1", 2), ("n2", 1)]


async def test_a_label_s_value_stays_text_in_a_query_and_a_fleet_that_is_scaled_to_zero_owns_nothing(url):
    found = await report(url, "node", hours=2, cluster=OTHER_CLUSTER)
    assert found.total.unknown == approx(1.5) and page(found)
    with pytest.raises(FleetError, match="the fleet had no GPUs in this period"):
        await report(url, "node", hours=0.25, cluster=OTHER_CLUSTER)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hours": 72}, r"has gpufleet's samples only since .* Use --since 1d\. .* retention"),
        ({"cluster": 'none"} or vector(1) #'}, "no samples of gpufleet's recording rules.*monitoring.report=true"),
        ({"cluster": ""}, "has 2 fleets, which differ in the labels cluster. Choose one with --match"),
        ({"by": "label:team"}, r"no pod with the label team.*--metric-labels-allowlist=pods=\[team\]"),
        ({"by": "label:a) or (b"}, "cannot be one"),
        ({"by": "team"}, "--by takes namespace, model, node or label:KEY"),
    ],
)
async def test_what_cannot_be_reported_is_named_with_the_fix(url, options, message):
    with pytest.raises(FleetError, match=message):
        await report(url, **options)


async def test_a_prometheus_that_is_away_is_named_without_its_password():
    with pytest.raises(FleetError, match=r"cannot query Prometheus at http://127.0.0.1:\d+.*\nCheck that") as error:
        await report(f"http://me:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(error.value)
    with pytest.raises(InputError, match="must start with https://"):
        await report("http://me:hunter2@prometheus.invalid")


@pytest.mark.parametrize(
    ("output", "text"),
    [("table", "Time to detect: 30 s"), ("JSON", '"stillOpen": 1'), ("csv", "research,"), ("html", "<h2>")],
)
def test_the_command_prints_each_format(url, output, text):
    done = CliRunner().invoke(
        app, ["report", "--since=1d", f"--prometheus={url}", "--match=cluster=main", "-o", output]
    )
    assert text in done.stdout, done.exception


def test_the_recording_rules_give_each_part_of_a_gpu_one_state(tmp_path):
    def gpu(metric, uuid, value=1, **labels):
        text = ",".join(f'{key}="{one}"' for key, one in ({"node": "n", "uuid": uuid} | labels).items())
        return {"series": f"gpufleet_gpu_{metric}{{{text}}}", "values": f"{value}x2"}

    def active(uuid, state, **labels):
        return gpu("activity", uuid, model="m", state=state, **labels)

    def share(uuid, pod, fraction=1, **labels):
        return gpu("share", uuid, fraction, namespace="team", pod=pod, **labels)

    def lost(uuid, state, usable):
        return gpu("out_of_service", uuid, model="m", state=state, usable=usable)

    series = [
        {"series": 'gpufleet_owned_gpus{node="n",model="m"}', "values": "9x2"},
        {"series": "gpufleet_fleet_gpus", "values": "9x2"},
        # Two pods of the node's DaemonSet report this GPU during an upgrade.
        *(active("whole", "busy", instance=pod) for pod in "ab"),
        *(share("whole", "a", instance=pod) for pod in "ab"),
        *(active("shared", "idle"), share("shared", "b", 0.25), share("shared", "c", 0.5)),
        active("free", "idle"),
        *(active("broken", "busy"), share("broken", "d"), lost("broken", "faults", "false")),
        *(active("degraded", "busy"), share("degraded", "a", 0.5), lost("degraded", "faults", "true")),
        *(active("draining", "busy"), share("draining", "a"), lost("draining", "maintenance", "true")),
        lost("rebooting", "maintenance", "false"),
        *(active("unread", "unknown"), share("unread", "e")),
        # The ninth GPU has no samples, and the operator does not know this one.
        active("stranger", "idle", node="other"),
    ]
    states = {"owned": 9, "busy": 2.5, "idle": 0.75, "free": 1.25, "faults": 1.5, "maintenance": 1}
    pods = {("a", "busy"): 2.5, ("b", "idle"): 0.25, ("c", "idle"): 0.5, ("e", "unknown"): 1}
    expected = {
        f"sum by (state) ({NODES})": {f'{{state="{state}"}}': n for state, n in states.items()},
        f"sum by (pod, state) ({PODS})": {f'{{pod="{pod}",state="{state}"}}': n for (pod, state), n in pods.items()},
        "sum(gpufleet:gpus:owned)": {"{}": 9},
    }
    checks = [
        {"expr": query, "eval_time": "1m", "exp_samples": [{"labels": key, "value": n} for key, n in found.items()]}
        for query, found in expected.items()
    ]
    test = {"rule_files": [str(REPORT_RULES)], "tests": [{"input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    promtool(tmp_path, "test", "rules", "test.yaml")


def test_a_gpu_is_idle_since_the_last_sample_that_was_busy_unknown_or_missing(tmp_path):
    # One sample a minute. The query is at minute 20.
    histories = {
        "always": {"idle": "1x20"},
        "was-busy": {"idle": "1x4 stale _x4 1x10", "busy": "_x5 1x4 stale"},
        "was-unread": {"idle": "1x4 stale _x9 1x5"},
        "busy-now": {"idle": "1x18 stale", "busy": "_x19 1 1"},
        "passed-on": {"idle": "1x20"},
    }
    pods = {uuid: {"a": "1x20"} for uuid in histories} | {"passed-on": {"a": "1x16 stale", "b": "_x17 1x3"}}
    series = [
        {"series": f'gpufleet_gpu_{metric}{{node="n",uuid="{uuid}",{label}="{value}"}}', "values": values}
        for metric, label, by_gpu in (("activity", "state", histories), ("share", "pod", pods))
        for uuid, by_value in by_gpu.items()
        for value, values in by_value.items()
    ]
    minutes = {("always", "a"): 0, ("was-busy", "a"): 11, ("was-unread", "a"): 15, ("passed-on", "b"): 17}
    expected = [{"labels": f'{{uuid="{uuid}",pod="{pod}"}}', "value": n} for (uuid, pod), n in minutes.items()]
    check = {"expr": f"sum by (uuid, pod) ({IDLE_SINCE}) / 60", "eval_time": "20m", "exp_samples": expected}
    test = {"rule_files": [str(REPORT_RULES)], "tests": [{"input_series": series, "promql_expr_test": [check]}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    promtool(tmp_path, "test", "rules", "test.yaml")
