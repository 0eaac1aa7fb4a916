import json
import subprocess

import pytest
import yaml

from gpufleet import __version__
from gpufleet.vendors.common.faults.catalogue import Catalogue
from gpufleet_lab import programs
from tests.support import CHART, ROOT, eventually, kubectl, unique
from tools import generate

pytestmark = pytest.mark.cluster

EVERY_PART = (
    "--set=hub.enabled=true,agent.enabled=true,agent.config.hubUrl=https://hub,agent.config.clusterId=c",
    "--set=pool.registry=https://hub,offload.sites.slurm.config.InterlinkURL=https://site",
    "--set=offload.sites.slurm.namespaces={default}",
    f"--values={ROOT}/examples/dashboard/values.yaml",
)


def helm_template(*settings):
    command = [programs.path("helm"), "template", "gpufleet", CHART, "--kube-version=1.34.3", "--namespace=kube-system"]
    return subprocess.run([*command, *settings], capture_output=True, text=True)


def rendered(*settings):
    done = helm_template("--set=image.repository=registry.example/gpufleet", *settings)
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def test_it_has_no_hooks_and_every_container_has_limits():
    manifests = rendered()
    assert "helm.sh/hook" not in json.dumps(manifests)
    pods = [each["spec"]["template"]["spec"] for each in manifests if each["kind"] in ("DaemonSet", "Deployment")]
    assert len(pods) == 3
    for container in (container for pod in pods for container in pod["containers"]):
        assert container["image"] == f"registry.example/gpufleet:{__version__}"
        assert set(container["resources"]["limits"]) == {"cpu", "memory"}


@pytest.mark.parametrize("mode", ["Observe", "Enforce"])
def test_only_an_operator_that_may_disrupt_can_delete_machines(mode):
    rights = {"karpenter": True, "clusterApiNamespaces": ["clusters"], "managementSecret": "management"}
    manifests = rendered(f"--set=policy.mode={mode}", f"--set-json=operator.replaceNodes={json.dumps(rights)}")
    granted = {
        resource for each in manifests for rule in each.get("rules", ()) for resource in rule.get("resources", ())
    }
    (pod,) = (each["spec"]["template"]["spec"] for each in manifests if each["kind"] == "Deployment")
    secrets = [volume["secret"]["secretName"] for volume in pod.get("volumes", ())]
    expected = ({"nodeclaims", "machines"}, ["management"]) if mode == "Enforce" else (set(), [])
    assert (granted & {"nodeclaims", "machines"}, secrets) == expected


def test_no_hold_evicts_one_of_our_own_pods():
    manifests = rendered(*EVERY_PART)
    pods = [each["spec"]["template"]["spec"] for each in manifests if each["kind"] in ("DaemonSet", "Deployment")]
    assert len(pods) == 8
    for pod in pods:
        assert {each.get("key") for each in pod["tolerations"]} & {None, "gpufleet.dev/held"}


def test_no_role_has_a_wildcard_and_secrets_are_only_read_by_name_in_our_namespace():
    rules = [(each, rule) for each in rendered("--set=policy.mode=Enforce") for rule in each.get("rules", ())]
    assert "*" not in {word for _, rule in rules for words in rule.values() for word in words}
    readers = {
        (role["metadata"]["name"], role["metadata"].get("namespace"), *rule["verbs"])
        for role, rule in rules
        if "secrets" in rule.get("resources", ())
    }
    # A check between two nodes gets a new SSH key, which the operator writes and never reads.
    assert readers == {
        ("gpufleet-operator", "kube-system", "get"),
        ("gpufleet-operator-checks", "kube-system", "create"),
    }


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("logLevel=info", "image.repository"),
        ("node.defaultAllocator=nvidia", "defaultAllocator"),
        ("nodes.enabled=true", "nodes"),
    ],
)
def test_bad_values_are_refused_by_name(setting, named):
    done = helm_template(f"--set={setting}")
    assert done.returncode
    assert named in done.stderr


def test_the_node_and_the_gate_are_told_the_same_driver_root():
    manifests = rendered("--set=pool.registry=https://hub,node.nvidia.driverRoot=/opt/driver")
    pods = [each["spec"]["template"]["spec"] for each in manifests if each["kind"] == "DaemonSet"]
    assert ["--nvidia-driver-root=/opt/driver" in pod["containers"][0]["args"] for pod in pods] == [True] * 3


def test_catalogue_overrides_reach_the_node(tmp_path):
    own = (each for each in rendered("--set=node.faultCatalogue.xid.13=reset") if "mps" not in each["metadata"]["name"])
    manifests = {each["kind"]: each for each in own}
    (tmp_path / "catalogue.yaml").write_text(manifests["ConfigMap"]["data"]["catalogue.yaml"])
    assert Catalogue.load(tmp_path / "catalogue.yaml").lookup("xid", "13").action == "reset"
    assert (
        "--catalogue=/etc/gpufleet/catalogue.yaml"
        in manifests["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["args"]
    )


def test_a_stale_generated_file_is_noticed(tmp_path):
    for path, text in generate.generated_files().items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert generate.outdated(tmp_path) == []
    (tmp_path / path).write_text("edited")
    assert generate.outdated(tmp_path) == [path]


async def test_a_node_may_write_only_its_own_objects(control_plane):
    admin = control_plane.kubeconfig
    rights = [
        each
        for each in rendered()
        if each["metadata"]["name"].startswith("gpufleet-node") and each["kind"] != "DaemonSet"
    ]
    kubectl(admin, "apply", "-f-", input=yaml.safe_dump_all(rights))
    mine, theirs = unique("mine"), unique("theirs")
    pod = {"spec": {"nodeName": mine, "serviceAccountName": "gpufleet-node"}}
    kubectl(admin, "-n=kube-system", "run", mine, "--image=none", f"--overrides={json.dumps(pod)}")
    token = ("-n=kube-system", "create", "token", "gpufleet-node")
    bound, unbound = (
        kubectl(admin, *token, *more).stdout
        for more in (["--bound-object-kind=Pod", f"--bound-object-name={mine}"], [])
    )

    def attempt(verb, manifest, *flags, token=bound):
        server = (
            f"--server={control_plane.server}",
            f"--certificate-authority={control_plane.ca_file}",
            f"--token={token}",
        )
        return kubectl("/dev/null", *server, verb, "-f-", *flags, input=json.dumps(manifest), check=False).stderr

    def gpu_node(name):
        return {"apiVersion": "gpufleet.dev/v1alpha1", "kind": "GPUNode", "metadata": {"name": name}}

    def resource_slice(name, **changes):
        spec = {
            "driver": "gpu.gpufleet.dev",
            "nodeName": name,
            "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
        }
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": name},
            "spec": spec | changes,
        }

    def event(name):
        return {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": name, "namespace": "default"},
            "regarding": {"kind": "Node", "name": name},
            "eventTime": "2026-01-01T00:00:00.000000Z",
            "reportingController": "a/b",
            "reportingInstance": "c",
            "action": "d",
            "reason": "e",
            "type": "Normal",
        }

    refusal = f"node {mine} may write only its own objects"
    await eventually(lambda: refusal in attempt("create", gpu_node(theirs), "--dry-run=server"))
    forged = (resource_slice(mine, driver="gpu.nvidia.com"), resource_slice(mine, nodeName=None, allNodes=True))
    for manifest in (resource_slice(theirs), event(theirs), *forged):
        assert refusal in attempt("create", manifest)
    assert "not bound to a pod" in attempt("create", gpu_node(mine), token=unbound)
    for make in (gpu_node, resource_slice, event):
        assert attempt("create", make(mine)) == ""

    def patched(name, change):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
        return attempt("patch", node, "--type=merge", f"--patch={json.dumps(change)}", "--dry-run=server")

    for name in (mine, theirs):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"team": "a"}}}
        kubectl(admin, "create", "-f-", input=json.dumps(node))
    wants_mps, only_that = {"metadata": {"labels": {"gpufleet.dev/mps": "true"}}}, "only the label gpufleet.dev/mps"
    await eventually(lambda: only_that in patched(theirs, wants_mps))
    assert patched(mine, wants_mps) == ""
    others = [{"labels": {"team": "b"}}, {"labels": {"team": None}}, {"annotations": {"a": "b"}}]
    for change in ({"spec": {"unschedulable": True}}, *({"metadata": other} for other in others)):
        assert only_that in patched(mine, change)
    kubectl(admin, "delete", "nodes", mine, theirs)

    kubectl(admin, "create", "-f-", input=json.dumps(resource_slice(theirs)))
    stored = json.loads(kubectl(admin, "create", "-f-", "-o=json", input=json.dumps(gpu_node(theirs))).stdout)
    assert refusal in attempt("replace", stored | {"status": {"summary": "8/8"}}, "--subresource=status")
    assert refusal in attempt("delete", resource_slice(theirs))
    assert attempt("delete", resource_slice(mine)) == ""
