"""A real Prometheus scrapes real lab nodes, while pods run, a GPU fails and a node is held."""

import asyncio
import json
import time
from collections import Counter
from datetime import UTC, datetime

import grpc
import pytest
import requests
import yaml

from gpufleet.api.names import DRIVER
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.api.repair import GPURepair
from gpufleet.explain.dashboard.idle import IDLE_SINCE
from gpufleet.explain.report.hours import Grouping
from gpufleet.explain.report.prometheus import Source, connect
from gpufleet.explain.report.result import read_report
from gpufleet.kube.client import Client
from gpufleet.node.dra import protocol
from gpufleet.node.dra.proto.pod_resources_pb2 import PodsRequest
from gpufleet_lab.lab import LabOptions
from gpufleet_lab.release import NAMESPACE
from tests.explain.fleet import put
from tests.operator.repair.test_on_real_nodes import Rig
from tests.prometheus import REPORT_RULES, alertmanager, prometheus
from tests.support import CHART, eventually, gpufleet, kubectl, running_lab

pytestmark = pytest.mark.thorough

SCRAPE_SECONDS = 3
PHASE_SECONDS = 5 * SCRAPE_SECONDS


@pytest.fixture(scope="module")
def lab():
    values = {"policy": {"mode": "Enforce"}, "node": {"pollSeconds": 1}}
    with running_lab(LabOptions(nodes=1, simulated=False, values=values)) as lab:
        yield lab


@pytest.fixture(scope="module")
def alerts_address(tmp_path_factory):
    config = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
    with alertmanager(tmp_path_factory.mktemp("alertmanager"), yaml.safe_dump(config)) as address:
        yield address


@pytest.fixture(scope="module")
def url(lab, alerts_address, tmp_path_factory):
    directory, interval = tmp_path_factory.mktemp("prometheus"), f"{SCRAPE_SECONDS}s"
    (directory / "report.yaml").write_text(REPORT_RULES.read_text().replace("interval: 1m", "interval: 1s"))
    pods = json.loads(kubectl(lab.kubeconfig, "get", "pods", "-n", NAMESPACE, "-o=json").stdout)["items"]
    # The pods' addresses exist only inside the lab, so Prometheus goes through the API server.
    kubeconfig = json.loads(lab.kubeconfig.read_text())
    cluster, user = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]
    files = (cluster["certificate-authority"], user["client-certificate"], user["client-key"])
    tls = {"scheme": "https", "tls_config": dict(zip(("ca_file", "cert_file", "key_file"), files, strict=True))}
    targets = [
        {
            "targets": [cluster["server"].removeprefix("https://")],
            "labels": {
                "__metrics_path__": f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}:8080/proxy/metrics",
                "job": f"gpufleet-{pod['metadata']['labels']['app.kubernetes.io/component']}",
                "node": pod["spec"]["nodeName"],
                "pod": pod["metadata"]["name"],
            },
        }
        for pod in pods
    ]
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": ["report.yaml", str(CHART / "monitoring/alerts.yaml")],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alerts_address]}]}]},
        "scrape_configs": [{"job_name": "gpufleet", "honor_labels": True, "static_configs": targets, **tls}],
    }
    with prometheus(directory, config) as url:
        yield url


async def test_the_report_s_hours_match_the_script_and_its_fault_reaches_alertmanager(lab, url, alerts_address):
    async with Client("tests", lab.kubeconfig) as client, connect(Source(url)) as server:
        rig, timeline = Rig(lab, client), []

        async def phase(**gpus):
            """From now on the four GPUs are in these states, and the rest of them are free."""
            timeline.append((time.time(), gpus | {"free": 4 - sum(gpus.values())}))
            # The time itself is what this test measures.
            await asyncio.sleep(PHASE_SECONDS)

        async def is_held():
            return (await client.get(NodeHold, "by-hand")).ready

        await eventually(lambda: server.query('gpufleet:node_gpus:state{state="free"} == 4', time.time()))
        await phase()
        pod = await rig.run_pod(0)
        await phase(idle=1)
        [idle] = await server.query(IDLE_SINCE, time.time())
        assert (idle.labels["node"], idle.labels["namespace"], idle.labels["pod"]) == ("n1", "default", pod.name)
        assert idle.value == pytest.approx(timeline[-1][0], abs=2 * SCRAPE_SECONDS)
        with rig.machine.editing() as hardware:
            hardware.cards[0].busy_percent = 90
        await phase(busy=1)
        assert await server.query(IDLE_SINCE, time.time()) == []
        # Nobody approves the repair, so the GPU stays fenced.
        await put(client, GPURecoveryPlan, "default", spec={"ladder": [{"action": "reset"}, {"action": "reboot"}]})
        rig.machine.fault(1, "xid")
        await phase(busy=1, faults=1)
        spec = {"node": "n1", "owner": "test", "scope": "Devices", "devices": rig.addresses[2:3]}
        await put(client, NodeHold, "by-hand", spec=spec)
        await eventually(is_held)
        await phase(busy=1, faults=1, maintenance=1)

        start, end = int(timeline[0][0]) + 1, int(time.time())
        found = await read_report(
            Source(url), Grouping.parse("namespace"), end - start, datetime.fromtimestamp(end, UTC)
        )
        scripted, bounds = Counter(), [start, *(at for at, _ in timeline[1:]), end]
        for (_, gpus), first, last in zip(timeline, bounds, bounds[1:], strict=False):
            scripted.update({state: count * (last - first) for state, count in gpus.items()})
        reported = {state: hours * 3600 for state, hours in found.total.by_state.items()}
        print("GPU-seconds:", dict(scripted), reported)
        assert sum(reported.values()) == pytest.approx(4 * (end - start), abs=0.1)
        for state, seconds in reported.items():
            # Three GPUs stop being free, each with its own delay.
            assert seconds == pytest.approx(scripted[state], abs=2 * SCRAPE_SECONDS * (3 if state == "free" else 1))
        assert [group.name for group in found.groups] == ["default", "(no pod)"]
        assert [(card.name, card.faults) for card in found.faults.cards] == [(rig.machine.cards[1].serial, 1)]

        alerts = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())["groups"]
        panels = json.loads((CHART / "monitoring/dashboard.json").read_text())["panels"]
        queries = [rule["expr"] for group in alerts for rule in group["rules"]]
        queries += [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
        answers = [await server.query(query, end) for query in queries]
        assert any(answers)

        # The rule waits for a minute.
        [alert] = await eventually(
            lambda: requests.get(f"http://{alerts_address}/api/v2/alerts", timeout=5).json(), 120
        )
        [repair] = await client.list(GPURepair)
        expected = {"alertname": "GPUFleetNeedsApproval", "node": "n1", "pci": rig.addresses[1]}
        assert expected.items() <= alert["labels"].items()
        assert alert["annotations"]["command"] == f"gpufleet approve {repair.name}"


async def test_a_real_kubelet_lists_a_pod_s_devices_in_the_fields_that_the_node_reads(lab):
    async with Client("tests", lab.kubeconfig) as client:
        pod = await Rig(lab, client).run_pod(3)
    socket = lab.node_path("n1", "/var/lib/kubelet/pod-resources/kubelet.sock")
    async with grpc.aio.insecure_channel(f"unix:{socket}") as channel:
        answer = await protocol.LIST_POD_RESOURCES.stub(channel)(PodsRequest(), timeout=30)
    [listed] = [one for one in answer.pods if (one.namespace, one.name) == ("default", pod.name)]
    [device] = listed.containers[0].claims[0].devices
    assert (device.driver_name, device.device_name) == (DRIVER, "gpu-0000-21-00-0")


async def test_the_command_finds_prometheus_in_the_cluster_and_asks_it_through_the_api_server(lab):
    def error():
        return gpufleet("report", f"--kubeconfig={lab.kubeconfig}").stderr

    assert "the cluster has no known Service of Prometheus. Name it with --prometheus" in error()
    # It answers as a Prometheus without gpufleet's rules does.
    lab.push_image("empty-prometheus", {"/www/api/v1/query": '{"status":"success","data":{"result":[]}}'})
    kubectl(lab.kubeconfig, "run", "web", "--image=empty-prometheus", "--command", "--", "httpd", "-f", "-h", "/www")
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "prometheus-operated", "labels": {"operated-prometheus": "true"}},
        "spec": {"selector": {"run": "web"}, "ports": [{"name": "web", "port": 9090, "targetPort": 80}]},
    }
    kubectl(lab.kubeconfig, "create", "-f", "-", input=json.dumps(service))
    await eventually(lambda: "Prometheus at default/prometheus-operated:web has no samples" in error())
