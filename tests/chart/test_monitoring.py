"""The chart's alert rules and Grafana dashboard, against real promtool and the metrics of real processes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from gpufleet.api.nodehold import NodeHold
from gpufleet.kube.client import Client
from tests.chart.test_chart import rendered
from tests.explain.fleet import put
from tests.node.rig import Rig
from tests.prometheus import alertmanager, amtool, promtool
from tests.support import ROOT, eventually, free_port

pytestmark = pytest.mark.cluster

ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")


@pytest.fixture(scope="module")
def chart():
    values = "podMonitor=true", "alerts=true", "dashboard=true", "runbookUrl=https://wiki.example/runbook", "labels.a=b"
    manifests = rendered(*(f"--set=monitoring.{each}" for each in values))
    return {each["kind"]: each for each in manifests if each["metadata"].get("labels", {}).get("a") == "b"}


def rules(chart):
    return [rule for group in chart["PrometheusRule"]["spec"]["groups"] for rule in group["rules"]]


def panel_queries(chart):
    panels = json.loads(chart["ConfigMap"]["data"]["gpufleet.json"])["panels"]
    return [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]


def test_each_alert_fires_when_it_should_and_has_a_heading_in_the_runbook(chart, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(chart["PrometheusRule"]["spec"]))
    promtool(tmp_path, "test", "rules", shutil.copy(ALERT_TESTS, tmp_path))
    for rule in rules(chart):
        name = rule["alert"]
        assert rule["annotations"]["runbook_url"].endswith(f"#{name.lower()}")
        assert rule["annotations"]["runbook_url"] in ALERT_TESTS.read_text()
        assert f"# {name}\n" in (ROOT / "docs/troubleshooting/runbook.md").read_text()


def test_each_panel_has_a_valid_query(chart, tmp_path):
    records = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(panel_queries(chart))]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": records}]}))
    promtool(tmp_path, "check", "rules", "panels.yaml")


def test_monitoring_is_off_by_default_and_would_scrape_the_chart_s_pods(chart):
    monitor, manifests = chart["PodMonitor"]["spec"], rendered()
    assert not {"PodMonitor", "PrometheusRule", "ConfigMap"} & {each["kind"] for each in manifests}
    pods = [each["spec"]["template"] for each in manifests if each["kind"] in ("DaemonSet", "Deployment")]
    # The pod of the MPS daemons has no metrics, and no port that would be scraped.
    pods = [pod for pod in pods if pod["spec"]["containers"][0]["name"] != "mps"]
    assert pods
    for pod in pods:
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["containers"][0]["ports"][0]["name"] == monitor["podMetricsEndpoints"][0]["port"]


def test_the_hub_is_scraped_as_it_is_probed():
    manifests = rendered("--set=monitoring.podMonitor=true,hub.enabled=true,hub.tlsSecret=tls")
    found = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in manifests if "spec" in each}
    others, hub = found["PodMonitor", "gpufleet"]["podMetricsEndpoints"]
    probe = found["Deployment", "gpufleet-hub"]["template"]["spec"]["containers"][0]["livenessProbe"]["httpGet"]
    assert (hub["port"], hub["scheme"].upper()) == (probe["port"], probe["scheme"])
    assert hub["relabelings"] == others["relabelings"]


async def scrape(*ports):
    """The names of the metrics that are exported, and their samples."""
    text = ""
    for port in ports:
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
                text += await response.text()
        except aiohttp.ClientConnectionError as error:
            raise AssertionError(error) from None
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {*re.findall(r"^# TYPE (\S+)", text, re.MULTILINE), *(each.name for each in samples)}, samples


async def test_every_metric_that_a_rule_or_panel_names_is_exported(chart, stock_control_plane, short_path):
    queries = [*(rule["expr"] for rule in rules(chart)), *panel_queries(chart)]
    named = set(re.findall(r"gpufleet_\w+", " ".join(queries)))
    kubeconfig, port = stock_control_plane.kubeconfig, free_port()
    flags = ["--action-image=none", "--namespace=default", f"--listen=127.0.0.1:{port}", f"--kubeconfig={kubeconfig}"]
    async with Client("tests", kubeconfig) as client, Rig(client, kubeconfig, short_path, ["h100"] * 2) as node:
        operator = subprocess.Popen([sys.executable, "-m", "gpufleet", "operator", *flags])
        try:
            await node.start()
            claim = await node.claim(1, pods=2)
            assert not (await node.prepare(claim)).error
            spec = {"node": node.name, "owner": "me", "scope": "GPUs", "deadlineSeconds": 1}
            await put(client, NodeHold, "late", spec=spec)

            async def labels_of(name):
                return [each.labels for each in (await scrape(port, node.port))[1] if each.name == name]

            overdue = await eventually(lambda: labels_of("gpufleet_hold_overdue"))
            assert overdue == [{"hold": "late", "node": node.name, "phase": "Queued", "reason": "Observe"}]
            assert await labels_of("gpufleet_node_gpus") == [{"node": node.name}]

            async def all_exported():
                assert named - (await scrape(port, node.port))[0] == set()
                return named

            await eventually(all_exported)

            gpu = (await node.status()).gpus[1]
            tie = {"uuid": gpu.uuid, "pci": gpu.pci, "namespace": claim.metadata.namespace, "claim": claim.name}
            assert await labels_of("gpufleet_gpu_pod") == [tie | {"pod": "pod-0"}, tie | {"pod": "pod-1"}]
            await node.unprepare(claim)
            assert await labels_of("gpufleet_gpu_pod") == []
        finally:
            operator.kill()
            operator.wait()


async def test_the_example_sends_approvals_and_replacements_to_chat_as_plain_text(tmp_path):
    example, messages = ROOT / "examples/alertmanager/alertmanager.yaml", []

    async def receive(request):
        messages.append(await request.json())
        return web.Response(text="ok")

    hook = web.Application()
    hook.router.add_post("/hook", receive)
    tests = [
        test for case in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for test in case.get("alert_rule_test", ())
    ]
    # These are what promtool has shown the rules to send.
    alerts = [
        {"labels": alert["exp_labels"] | {"alertname": test["alertname"]}, "annotations": alert["exp_annotations"]}
        for test in tests
        for alert in test.get("exp_alerts", ())
    ]
    async with TestServer(hook) as chat, aiohttp.ClientSession() as session:
        (tmp_path / "url").write_text(str(chat.make_url("/hook")))
        text = example.read_text().replace("/etc/alertmanager/secrets/gpu-chat", str(tmp_path))
        amtool("check-config", example)
        with alertmanager(tmp_path, text.replace("group_wait: 30s", "group_wait: 1s")) as address:
            assert (await session.post(f"http://{address}/api/v2/alerts", json=alerts)).ok
            await eventually(lambda: len(messages) >= 3)
    sent = {attachment["title"]: attachment for message in messages for attachment in message["attachments"]}
    assert {title: attachment["text"].strip() for title, attachment in sent.items()} == {
        "GPUFleetNeedsApproval: 1": "The reboot for GPU 0000:18:00.0 of n1 waits for approval.  gpufleet approve r1",
        "GPUFleetNeedsReplacement: 1": "GPU 0000:1b:00.0 of n2 (serial number &lt;!channel&gt; &amp; *7* {{ 1 }}) "
        "has no repair left to try.  gpufleet bundle n2/0000:1b:00.0",
        "GPUFleetKeepsFailing: 1": "Node n3 keeps failing. State: Quarantined.  gpufleet history n3-1",
    }
    assert not any(message.get("link_names") for message in messages)
    assert not any("text" in attachment["mrkdwn_in"] for attachment in sent.values())
