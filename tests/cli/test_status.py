import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpufleet import __version__
from gpufleet.api.core import Node, Pod
from gpufleet.api.gpunode import GPU, GPUNode, GPUNodeStatus
from gpufleet.api.health import Health
from gpufleet.api.meta import Metadata, condition
from gpufleet.api.names import device_name
from gpufleet.api.nodehold import HoldPhase, NodeHold, NodeHoldSpec, NodeHoldStatus, Scope
from gpufleet.insight.status import node_status
from gpufleet.kube.client import path_of
from tests.kube.support import kubeconfig_text
from tests.support import free_port, gpufleet, kubectl, unique

PCI = "0000:9b:00.0"


def status_with(health="Healthy", reason="", allocating=True):
    gpu = GPU("GPU-1", PCI, "nvidia", "0x2330", Health(health), reason, model="H100\x1b[2J")
    return GPUNodeStatus(conditions=(condition("Allocating", allocating, "Because", "why"),), gpus=(gpu,))


def hold(scope):
    spec = NodeHoldSpec(node="n", owner="me", scope=Scope(scope), devices=(PCI,))
    return NodeHold(metadata=Metadata(name="h"), spec=spec, status=NodeHoldStatus(phase=HoldPhase.READY))


USED = {("n", device_name(PCI)): ["team/train"]}


@pytest.mark.parametrize(
    ("status", "silence", "users", "holds", "expected"),
    [
        (status_with(), "", {}, [], ("Healthy", "Free")),
        (status_with(), "", USED, [], ("Healthy", "InUse")),
        (status_with(), "", None, [], ("Healthy", "Unknown")),
        (status_with(), "the node is not Ready", USED, [], ("Unknown", "Unknown")),
        (status_with("Unhealthy"), "the node is not Ready", USED, [], ("Unhealthy", "Fenced")),
        (status_with("Unhealthy", allocating=False), "", {}, [], ("Unhealthy", "External")),
        (status_with(reason="no CDI spec"), "", {}, [], ("Healthy", "NotReady")),
        (status_with(), "", USED, [hold("Devices")], ("Healthy", "Held")),
        (status_with(), "", USED, [hold("Close")], ("Healthy", "InUse")),
        (status_with(), "", {}, [hold("Close")], ("Healthy", "Held")),
    ],
)
def test_health_and_state(status, silence, users, holds, expected):
    [gpu] = node_status(GPUNode(metadata=Metadata(name="n"), status=status), silence, users, holds).gpus
    assert (gpu.health, gpu.state) == expected


async def test_a_node_that_stops_reporting_is_unknown_and_gaps_are_named(client, control_plane):
    name = unique("node")
    made = await client.create(
        GPUNode, {"apiVersion": GPUNode.KIND.api_version, "kind": "GPUNode", "metadata": {"name": name}}
    )
    await client.replace_status(made, status_with())
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    await client.create(Node, {"metadata": {"name": name}, "status": ready})

    def read(output, kubeconfig=control_plane.kubeconfig):
        done = gpufleet("status", "-o", output, "--kubeconfig", kubeconfig)
        assert done.returncode == 0, done.stderr
        return done

    def ours(text):
        [gpu] = next(node["gpus"] for node in yaml.safe_load(text)["nodes"] if node["name"] == name)
        return [gpu[key] for key in ("uuid", "pci", "health", "state", "reason")]

    assert ours(read("json").stdout) == ["GPU-1", PCI, "Unknown", "Unknown", "gpufleet is not ready on the node"]
    labels = {"app.kubernetes.io/name": "gpufleet", "app.kubernetes.io/component": "node"}
    spec = {"nodeName": name, "containers": [{"name": "node", "image": "none"}]}
    await client.create(Pod, {"metadata": {"name": name, "namespace": "default", "labels": labels}, "spec": spec})
    path = path_of(Pod.KIND, "default", name, "status")
    await client.request("PATCH", path, body={"status": ready}, content_type="application/merge-patch+json")
    assert ours(read("YAML").stdout) == ["GPU-1", PCI, "Healthy", "Free", ""]
    assert [line.split() for line in read("table").stdout.splitlines() if name in line] == [
        [name, "0", PCI, "H100", "[2J", "Healthy", "Free"]
    ]

    kubectl(control_plane.kubeconfig, "create", "clusterrole", name, "--verb=list", "--resource=gpunodes")
    kubectl(control_plane.kubeconfig, "create", "clusterrolebinding", name, f"--clusterrole={name}", f"--user={name}")
    limited = read("json", control_plane.kubeconfig_for(name, name))
    assert ours(limited.stdout)[2:] == ["Healthy", "Unknown", "claims cannot be read"]
    assert (len(json.loads(limited.stdout)["gaps"]), limited.stderr.count("forbidden")) == (4, 4)


def test_no_cluster_is_one_message(tmp_path):
    missing = gpufleet("status", "--kubeconfig", tmp_path / "config")
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    server = f"https://127.0.0.1:{free_port()}"
    (tmp_path / "config").write_text("\ufeff" + kubeconfig_text(server), newline="\r\n")
    down = gpufleet("status", "--kubeconfig", tmp_path / "config", "--context", "x")
    assert (down.returncode, down.stderr.count("\n")) == (1, 1)
    assert f"no answer from the API server at {server}" in down.stderr


def test_version_completion_and_a_light_start():
    program = Path(sys.executable).with_name("gpufleet")
    assert (
        subprocess.check_output([program.with_name("kubectl-gpufleet"), "--version"], text=True)
        == f"gpufleet {__version__}\n"
    )
    typing = {"_GPUFLEET_COMPLETE": "complete_bash", "COMP_WORDS": "gpufleet sta", "COMP_CWORD": "1"}
    assert subprocess.check_output([program], env=os.environ | typing, text=True).split() == ["status"]
    heavy = "import sys, gpufleet.cli.main; print(*{'aiohttp', 'grpc', 'kubernetes', 'rattler'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", heavy], text=True).strip() == ""
