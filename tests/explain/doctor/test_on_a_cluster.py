"""One stock API server, from empty to installed."""

import asyncio
import json
import re
import shlex
import subprocess

import pytest
import yaml

from gpufleet.api.names import DRIVER
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.explain.doctor import crds
from gpufleet.explain.doctor.checkup import examine
from gpufleet.explain.doctor.kubernetes import GATES, check_kubernetes
from gpufleet.explain.doctor.release import find_release
from gpufleet.explain.doctor.remote_actions import check_remote_actions
from gpufleet.explain.doctor.rights import to_install
from gpufleet.fleet.reader import Reader
from gpufleet.kube.client import Client
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceSlice
from gpufleet_lab import programs
from gpufleet_lab.control_plane import ControlPlane
from tests.machine_apis import ClusterApi, Karpenter
from tests.operator.disruption import objects
from tests.operator.disruption.rig import MERGE, NAMESPACE, Rig, helm, install_chart
from tests.support import CHART, ROOT, eventually, gpufleet, kubectl

pytestmark = pytest.mark.cluster

SHIPPED = [yaml.load(file.read_text(), yaml.CSafeLoader) for file in sorted(crds.SHIPPED.iterdir())]
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def at(checkup, level):
    return {each.check: each for each in checkup.findings if each.level == level}


async def test_gates_that_are_on_are_seen(client):
    findings = await check_kubernetes(Reader(client), "v1.34.1")
    assert {each.check for each in findings if each.level == "ok"} == {"kubernetes", "dra", "DeviceTaintRule", *GATES}


def test_the_rights_to_install_are_those_that_the_chart_needs():
    command = [
        programs.path("helm"),
        "template",
        CHART,
        "-n",
        NAMESPACE,
        "--set=image.repository=x",
        "--kube-version=1.34.0",
    ]
    rendered = filter(None, yaml.safe_load_all(subprocess.run(command, capture_output=True, check=True).stdout))
    needed = {(each["kind"].lower().removesuffix("y"), each["metadata"].get("namespace", "")) for each in rendered}
    asked = {(x.resource.partition(".")[0], x.namespace) for x in to_install(NAMESPACE)}
    assert needed
    assert [each for each in needed if not any((each[0] + end, each[1]) in asked for end in ("s", "es", "ies"))] == []


async def test_a_cluster_from_empty_to_installed(tmp_path):
    with ControlPlane(tmp_path, controllers=False, feature_gates=False) as plane:
        async with Client("tests", plane.kubeconfig) as client:
            await before_the_install(plane, client)
            await after_the_install(plane, client)
            await with_remote_actions(plane, client)


async def before_the_install(plane, client):
    for name, runtime, capacity in (
        ("gpu", "containerd://1.6.33", {"nvidia.com/gpu": "8"}),
        ("cpu", "docker://20.10.7", {}),
    ):
        node = objects.node(name, capacity=capacity)
        info = {"osImage": "Ubuntu 22.04.4 LTS", "kernelVersion": "5.15.0", "containerRuntimeVersion": runtime}
        await client.create(Node, node | {"status": node["status"] | {"nodeInfo": info}})
    own_slice = await client.create(ResourceSlice, objects.vendor_slice("gpu", driver=DRIVER))
    done = await asyncio.to_thread(gpufleet, "doctor", f"--kubeconfig={plane.kubeconfig}")
    assert (done.returncode, done.stderr) == (1, "")
    conflict = "gpufleet and a vendor's allocator both offer GPUs"
    for words in ("BLOCKER  runtime", "fix: upgrade to containerd 2", conflict, "Blockers: 2."):
        assert words in done.stdout

    await client.delete(own_slice)
    await client.delete(await client.get(Node, "gpu"))
    await client.delete(await client.get(Node, "cpu"))
    done = await asyncio.to_thread(gpufleet, "doctor", "-o", "json", f"--kubeconfig={plane.kubeconfig}")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["installed"], printed["gaps"]) == (0, False, [])
    assert {each["check"] for each in printed["findings"] if each["level"] == "warning"} == {
        "nodes",
        "DeviceTaintRule",
        *GATES,
    }

    async with Client("tests", plane.kubeconfig_for("nobody", "nobody")) as nobody:
        checkup = await examine(nobody, NAMESPACE, SHIPPED)
    assert (checkup.installed, set(at(checkup, "ok"))) == (None, {"kubernetes", "dra"})
    assert {"nodes", "conflict", "crds", "gpufleet", *GATES} <= set(at(checkup, "unknown"))
    assert {each.cause for each in checkup.gaps} == {"Forbidden"}
    assert "list nodes" in at(checkup, "warning")["rights to read"].message
    assert "create daemonsets.apps in gpufleet-system" in at(checkup, "warning")["rights to install"].message


async def after_the_install(plane, client):
    async def blockers(*expected):
        async def look():
            found = at(await examine(client, "elsewhere", SHIPPED), "blocker")
            assert set(found) == set(expected), found
            return [found]

        return (await eventually(look))[0]

    for crd in SHIPPED:
        await client.request("POST", DEFINITIONS, body=crd)
    install_chart(plane)
    await blockers("operator")
    deployment = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/gpufleet-operator/status"
    await client.request("PATCH", deployment, None, {"status": {"replicas": 1, "readyReplicas": 1}}, MERGE)
    checkup = await examine(client, "elsewhere", SHIPPED)
    assert {"crds", "rights of gpufleet-operator", "rights of gpufleet-node"} <= set(at(checkup, "ok"))

    policy = {"apiVersion": "gpufleet.dev/v1alpha1", "kind": "FleetPolicy", "metadata": {"name": "default"}}
    await client.request(
        "POST", "/apis/gpufleet.dev/v1alpha1/fleetpolicies", body=policy | {"spec": {"mode": "Enforce"}}
    )
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/timeouts"
    stale = f"{DEFINITIONS}/gpurecoveryplans.gpufleet.dev"
    await client.request("PATCH", stale, None, [{"op": "remove", "path": field}], "application/json-patch+json")
    await client.request("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/gpufleet-node")
    labels = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    await client.request("PATCH", f"/api/v1/namespaces/{NAMESPACE}", None, labels, MERGE)
    found = await blockers("crds", "rights of gpufleet-node", "rights to disrupt", "pod security")
    assert found["crds"].message == "gpurecoveryplans.gpufleet.dev is stale: it lacks spec.timeouts"

    for check in ("crds", "pod security"):
        kubectl(plane.kubeconfig, *shlex.split(found[check].fix)[1:])
    examples = [f"--values={ROOT}/examples/{part}/values.yaml" for part in ("agent", "pool-gate")]
    site = {"slurm": {"namespaces": ["default"], "config": {"InterlinkURL": "https://site.example"}}}
    values = ["--set=operator.allowDisruption=true", f"--set-json=offload.sites={json.dumps(site)}"]
    helm(plane, "upgrade", "gpufleet", CHART, "--reuse-values", *examples, *values)
    await blockers()
    fine = at(await examine(client, NAMESPACE, SHIPPED), "ok")
    assert {f"rights of gpufleet-{part}" for part in ("agent", "gate", "offload-slurm")} < set(fine)
    await as_openshift(plane, client, blockers)


async def as_openshift(plane, client, blockers):
    """Doctor knows OpenShift by its ClusterVersion. The right to use an SCC is plain RBAC."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "config.openshift.io",
        "scope": "Cluster",
        "names": {"kind": "ClusterVersion", "plural": "clusterversions"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = "clusterversions.config.openshift.io"
    await client.request("POST", DEFINITIONS, body={"metadata": {"name": name}, "spec": spec})
    version = {"apiVersion": "config.openshift.io/v1", "kind": "ClusterVersion", "metadata": {"name": "version"}}
    text = json.dumps(version | {"status": {"history": [{"state": "Completed", "version": "4.21.0"}]}})
    await eventually(lambda: kubectl(plane.kubeconfig, "create", "-f-", input=text, check=False).returncode == 0)
    assert "openshift" in at(await examine(client, NAMESPACE, SHIPPED), "ok")
    kubectl(plane.kubeconfig, "-n", NAMESPACE, "delete", "rolebinding", "gpufleet-scc-privileged")
    message = (await blockers("openshift"))["openshift"].message
    assert re.findall(r"ServiceAccount (\S+)", message) == ["default", "gpufleet-gate", "gpufleet-mps", "gpufleet-node"]


async def with_remote_actions(plane, client):
    async def expect(*warnings):
        async def look():
            results = await check_remote_actions(Reader(client), await find_release(Reader(client), NAMESPACE))
            assert len(results) >= 4
            assert [each.message for each in results if each.level != "ok"] == list(warnings)
            return True

        await eventually(look)

    rig = Rig(plane, client, None)
    node = await rig.node()
    specs = {
        "a": {
            "powerCycle": {"addresses": {"other": "https://bmc.example"}, "credentialsSecret": "bmc"},
            "runJob": {"image": "ticket", "effect": "Notify", "serviceAccountName": "tickets"},
            "replaceNode": Karpenter.settings,
        },
        "b": {"replaceNode": ClusterApi.settings},
    }
    for name, spec in specs.items():
        await client.apply(GPURecoveryPlan, {"metadata": {"name": name}, "spec": spec})
    Karpenter.install(plane.kubeconfig)
    await expect(
        "plan a: no BMC is known for these nodes",
        "plan a: these nodes report no system UUID, so their BMCs cannot be identified",
        f"plan a: there is no Secret {NAMESPACE}/bmc with username and password",
        f"plan a: there is no ServiceAccount {NAMESPACE}/tickets",
        "plan a: the operator may not list nodeclaims.karpenter.sh, delete nodeclaims.karpenter.sh",
        "plan b: the cluster has no Machine resource",
    )
    await rig.patch(GPURecoveryPlan, "a", {"spec": {"powerCycle": {"address": "https://{node}.bmc.example"}}})
    await rig.set_status(Node, node, {"nodeInfo": {"systemUUID": "4c4c4544-0042-3510-8052-b4c04f564433"}})
    login = ("--from-literal=username=admin", "--from-literal=password=dummy")
    kubectl(plane.kubeconfig, "-n", NAMESPACE, "create", "secret", "generic", "bmc", *login)
    kubectl(plane.kubeconfig, "-n", NAMESPACE, "create", "serviceaccount", "tickets")
    ClusterApi.install(plane.kubeconfig)
    rights = json.dumps({"karpenter": True, "clusterApiNamespaces": [ClusterApi.namespace]})
    helm(plane, "upgrade", "gpufleet", CHART, "--reuse-values", f"--set-json=operator.replaceNodes={rights}")
    await expect()
