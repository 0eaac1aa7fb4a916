"""The driver as part of `gpufleet node`, and the rights that the chart gives it."""

import json
import subprocess
import sys
import uuid

import pytest
import yaml

from gpufleet.api.errors import InputError
from gpufleet.api.lease import lease_name
from gpufleet.cli.node import _client_settings
from tests.chart.test_chart import rendered
from tests.support import eventually, kubectl, unique

PIN = {"name": "libcuda.so.1", "url": "https://files.example/libcuda.so.1", "sha256": "0" * 64}


def test_without_a_registry_the_node_loads_nothing_of_the_pool(tmp_path):
    argv = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gpufleet",
        "node",
        "--node-name=n",
        f"--kubeconfig={tmp_path}/no",
    ]
    imports = subprocess.run(argv, capture_output=True, text=True).stderr
    assert "gpufleet.node.agent" in imports and "gpufleet.pool" not in imports


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"librarys": []}, "librarys"),
        ({"libraries": [PIN | {"sha256": "abc"}]}, "sha256"),
        ({"libraries": [PIN | {"name": "lib/../../x"}]}, "name"),
        ({"libraries": [PIN, PIN | {"arch": "arm64"}]}, "libcuda.so.1 twice"),
        ({"installUrl": "get.example/install.sh"}, "installUrl"),
    ],
)
def test_bad_client_settings_are_refused_by_name(tmp_path, settings, named):
    (tmp_path / "client.yaml").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=named):
        _client_settings(tmp_path / "client.yaml")


async def test_a_node_writes_only_its_own_leases_and_reads_no_secret(control_plane):
    plane, mine, theirs = control_plane, unique("mine"), unique("theirs")
    rights = [
        each
        for each in rendered("--set=pool.registry=https://hub.example")
        if each["metadata"]["name"].startswith("gpufleet-node") and each["kind"] != "DaemonSet"
    ]
    kubectl(plane.kubeconfig, "apply", "-f-", input=yaml.safe_dump_all(rights))
    pod = {"spec": {"nodeName": mine, "serviceAccountName": "gpufleet-node"}}
    kubectl(plane.kubeconfig, "-n=kube-system", "run", mine, "--image=none", f"--overrides={json.dumps(pod)}")
    bound = ("gpufleet-node", "--bound-object-kind=Pod", f"--bound-object-name={mine}")
    token = kubectl(plane.kubeconfig, "-n=kube-system", "create", "token", *bound).stdout

    def attempt(*arguments, manifest=None):
        server = (f"--server={plane.server}", f"--certificate-authority={plane.ca_file}", f"--token={token}")
        return kubectl("/dev/null", *server, *arguments, input=manifest, check=False).stderr

    def lease(node, named_for=None):
        claim = {"namespace": "default", "name": "claim", "uid": uid}
        spec = {"claim": claim, "node": node, "zone": "a", "gpuType": "H100", "gpuCount": 1}
        metadata = {"name": lease_name(uid, named_for or node)}
        return json.dumps(
            {"apiVersion": "gpufleet.dev/v1alpha1", "kind": "GPULease", "metadata": metadata, "spec": spec}
        )

    uid, refusal = str(uuid.uuid4()), f"node {mine} may write only its own objects"
    change = ("--type=merge", '--patch={"spec": {"clientId": "c"}}')
    await eventually(lambda: refusal in attempt("create", "-f-", "--dry-run=server", manifest=lease(theirs)))
    assert "named after its node" in attempt("create", "-f-", manifest=lease(mine, named_for=theirs))
    assert attempt("create", "-f-", manifest=lease(mine)) == ""
    kubectl(plane.kubeconfig, "create", "-f-", input=lease(theirs))
    for verb, *flags in (("patch", *change), ("delete", "--wait=false")):
        assert refusal in attempt(verb, "gpulease", lease_name(uid, theirs), *flags)
        assert attempt(verb, "gpulease", lease_name(uid, mine), *flags) == ""
    assert "forbidden" in attempt("get", "secret", "gpufleet-pool", "-n=kube-system")
