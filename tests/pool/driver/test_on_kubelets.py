"""The whole pool, from the chart: n1 serves four GPUs, and the pods run on n2, which has none."""

import base64
import json
import re
import shlex

import pytest
import yaml

from gpufleet.api.pool import POOL_DRIVER, guest_secret_name
from gpufleet.lab.api_reader import is_ready
from gpufleet.lab.images.layers import busybox_layers, layer_of_files
from gpufleet.lab.images.registry import Registry
from gpufleet.lab.options import LabOptions
from gpufleet.pool.driver.store import GUARD
from tests.pool.driver.rig import GUEST
from tests.support import ROOT, eventually, gpufleet, kubectl, running_lab

TEMPLATE, POD = yaml.safe_load_all((ROOT / "examples/pool-pod.yaml").read_text())
CONNECT = """
import os, sys
from gpufleet.lab.lupine.client import Connection, Refused
try:
    print(*Connection(os.environ["LUPINE_SERVER"], input()).seen["gpus"])
except Refused:
    print("refused")
"""


@pytest.fixture(scope="module")
def lab():
    with running_lab(LabOptions(nodes=0, simulated=False, addons=("pool",))) as lab:
        yield lab


class Cluster:
    def __init__(self, lab):
        self.lab, self.client_node = lab, lab.options.node_names[-1]
        self.plugin = lab.node_path(self.client_node, f"/var/lib/kubelet/plugins/{POOL_DRIVER}")

    def kubectl(self, *arguments, **options):
        return kubectl(self.lab.kubeconfig, *arguments, **options).stdout

    def items(self, *query):
        return json.loads(self.kubectl("get", *query, "-o=json"))["items"]

    def create(self, *manifests):
        self.kubectl("create", "--validate=false", "-f-", input=yaml.safe_dump_all(manifests))

    def start(self, name, counts=(1,), parameters=None, **changes):
        """The example's pod, with a claim for each count. `changes` are to its container."""
        names = [f"{name}-{index}" for index in range(len(counts))]
        config = [{"opaque": {"driver": POOL_DRIVER, "parameters": parameters}}] if parameters else []
        claims = [
            {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": each}}
            | {"spec": {"devices": {"requests": [_request(count)], "config": config}}}
            for each, count in zip(names, counts, strict=True)
        ]
        uses = {"resources": {"claims": [{"name": each} for each in names]}}
        spec = POD["spec"] | {
            "resourceClaims": [{"name": each, "resourceClaimName": each} for each in names],
            "containers": [POD["spec"]["containers"][0] | uses | changes],
        }
        self.create(*claims, self.pinned(POD | {"metadata": {"name": name}, "spec": spec}))

    def pinned(self, pod):
        return pod | {"spec": pod["spec"] | {"nodeSelector": {"kubernetes.io/hostname": self.client_node}}}

    async def log(self, pod):
        return await eventually(lambda: self.kubectl("logs", pod, check=False), timeout=200)

    async def gpus_of(self, pod):
        return json.loads(await self.log(pod))["gpus"]

    def python(self, pod, program, input=""):
        return self.kubectl("exec", "-i", pod, "--", "python3", "-c", program, input=input).strip()

    async def event(self, pod, pattern):
        def found():
            notes = [each["message"] for each in self.items("events", f"--field-selector=involvedObject.name={pod}")]
            assert any(re.search(pattern, each) for each in notes), notes
            return True

        await eventually(found, timeout=200)

    def leased(self):
        return {each["spec"]["claim"]["name"]: each["spec"] for each in self.items("gpuleases")}

    def leftovers(self):
        files = [
            *self.plugin.glob("claims/*"),
            *self.lab.node_path(self.client_node, "/run/cdi").glob(f"{POOL_DRIVER}*"),
        ]
        return [*files, *self.items("gpuleases,secrets")]


def _request(count):
    return {"name": "gpus", "exactly": {"deviceClassName": f"h100.{POOL_DRIVER}", "count": count}}


@pytest.fixture
async def cluster(lab):
    cluster = Cluster(lab)
    await eventually(lambda: cluster.items("serviceaccounts"))
    yield cluster
    for kinds in ("pods", "resourceclaims,resourceclaimtemplates,nodeholds"):
        cluster.kubectl("delete", kinds, "--all", "--timeout=120s")
    await eventually(lambda: cluster.leftovers() == [], timeout=120)


async def test_a_pod_reaches_only_its_lease_until_it_is_deleted_and_a_hold_on_the_server_evicts_it(cluster):
    cluster.create(TEMPLATE, cluster.pinned(POD))
    cluster.start("other", parameters=GUEST)
    cluster.start("too-large", counts=[5])
    ours, theirs = await cluster.gpus_of("pool-pod"), await cluster.gpus_of("other")
    served = {card.uuid for card in cluster.lab.machine("n1").cards}
    assert (len(ours), len(theirs), len({*ours, *theirs} & served)) == (2, 1, 3)
    assert cluster.lab.machine("n2").cards == []
    assert sorted(each["servers"][0]["gpus"] for each in cluster.leased().values()) == sorted([ours, theirs])
    await cluster.event("too-large", "cannot allocate all claims")
    assert cluster.kubectl("get", "pod", "too-large", "-o=jsonpath={.status.phase}") == "Pending"

    show = "import os; print(os.getuid(), os.environ['LUPINE_STAND_IN'], os.environ['LUPINE_SESSION'])"
    user, library, secret = cluster.python("pool-pod", show).split()
    assert (user, library) == ("1000", "loaded")
    runtime = cluster.lab.node_path("n2", "/run/containerd/io.containerd.runtime.v2.task/k8s.io")
    specs = [*cluster.lab.node_path("n2", "/run/cdi").iterdir(), *runtime.glob("*/config.json")]
    assert len(specs) > 4 and not any(secret in each.read_text() for each in specs)
    assert cluster.python("other", CONNECT, secret).split() == ours

    [guest] = await eventually(lambda: cluster.items("secrets"))
    assert guest["metadata"]["name"] == guest_secret_name("other-0")
    settings = dict(each.split("=", 1) for each in shlex.split(base64.b64decode(guest["data"]["lupine.env"]).decode()))
    assert cluster.python("other", CONNECT, settings["LUPINE_SESSION"]).split() == theirs

    cluster.kubectl("delete", "pod", "pool-pod", "--timeout=120s")
    await eventually(lambda: cluster.python("other", CONNECT, secret) == "refused")

    hold = {"node": "n1", "owner": "test", "reason": "new driver", "scope": "GPUs"}
    cluster.create({"apiVersion": "gpufleet.dev/v1alpha1", "kind": "NodeHold", "metadata": {"name": "h"}, "spec": hold})
    cluster.kubectl("wait", "nodehold/h", "--for=condition=Ready", "--timeout=180s")
    await eventually(lambda: [each["metadata"]["name"] for each in cluster.items("pods")] == ["too-large"])
    assert cluster.leased() == {}


async def test_an_image_keeps_its_variables_its_links_lead_nowhere_and_a_second_claim_is_refused(cluster):
    # On the node, the targets are a file and a directory that exist.
    links = {"etc/ld.so.preload": "/etc/machine-id", "run/gpufleet": "/var/log"}
    Registry(cluster.lab.registry).push("linked:1", [*busybox_layers(), layer_of_files({}, links)])
    machine_id = cluster.lab.node_path("n2", "/etc/machine-id").read_text()
    own = {"PATH": "/bin:/own", "LD_LIBRARY_PATH": "/own/lib", "LD_PRELOAD": "/own/libmalloc.so"}
    script = "echo $PATH $LD_LIBRARY_PATH $LD_PRELOAD $(cat /etc/ld.so.preload); exec sleep 3600"
    variables = [{"name": name, "value": value} for name, value in own.items()]
    cluster.start("linked", image="linked:1", command=["/bin/sh", "-c", script], env=variables)
    cluster.start("greedy", counts=[1, 1])
    preloaded = ["/run/gpufleet/pool/session.so", "/run/gpufleet/pool/libcuda.so.1"]
    assert (await cluster.log("linked")).split() == [*own.values(), *preloaded]
    assert cluster.lab.node_path("n2", "/etc/machine-id").read_text() == machine_id
    assert not cluster.lab.node_path("n2", "/var/log/pool").exists()
    await cluster.event("greedy", f"{GUARD}/greedy-[01]")
    assert "gpus" not in cluster.kubectl("logs", "greedy", check=False)


@pytest.mark.thorough
async def test_a_pod_comes_back_from_a_reboot_with_the_same_lease(cluster):
    cluster.start("survivor")
    gpus, leased = await cluster.gpus_of("survivor"), cluster.leased()
    cluster.lab.reboot("n2")

    def runs_again():
        [container] = cluster.items("pods")[0]["status"]["containerStatuses"]
        assert container["restartCount"] and container["ready"], container
        return True

    try:
        await eventually(runs_again, timeout=130)
    except AssertionError:
        print(cluster.kubectl("get", "events"), cluster.kubectl("get", "pods", "-A"))
        raise
    assert (await cluster.gpus_of("survivor"), cluster.leased()) == (gpus, leased)


async def test_a_wrong_digest_is_in_the_pods_events_and_leaves_nothing(cluster):
    """The last on this lab, as the node keeps the wrong digest."""
    system, node = (
        "--namespace=gpufleet-system",
        ("-l=app.kubernetes.io/component=node", "--field-selector=spec.nodeName=n2"),
    )
    [settings] = cluster.items("configmaps", system, "--field-selector=metadata.name=gpufleet-pool-client")
    [right] = re.findall(r'"sha256":"sha256:(\w+)"', text := settings["data"]["client.json"])
    wrong = {"data": {"client.json": text.replace(f'"sha256:{right}"', f'"{"0" * 64}"')}}
    cluster.kubectl("patch", "configmap", "gpufleet-pool-client", system, f"--patch={json.dumps(wrong)}")
    cluster.kubectl("delete", "pods", system, *node)
    await eventually(lambda: any(map(is_ready, cluster.items("pods", system, *node))), timeout=200)
    cluster.start("unlucky")
    await cluster.event("unlucky", rf"libcuda.so.1 from \S+ has the digest {right}, not 0{{64}}")
    assert cluster.leftovers() == []
    assert {each.name for each in cluster.plugin.glob("libraries/*")} <= {right}
    cluster.kubectl("delete", "pod", "unlucky", "--force")


@pytest.mark.thorough
async def test_simulated_nodes_beside_slurm_and_dispatch():
    with running_lab(LabOptions(nodes=1, simulated=True, addons=("slurm", "pool", "dispatch"))) as lab:
        cluster = Cluster(lab)
        await eventually(lambda: cluster.items("serviceaccounts"))
        cluster.start("shown")
        assert "mount /etc/ld.so.preload" in await cluster.log("shown")
        assert cluster.leased()["shown-0"]["servers"][0]["node"] == "n2"
        assert gpufleet("status", env=lab.environment()).returncode == 0
