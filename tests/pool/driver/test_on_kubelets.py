"""The whole pool, from the chart: n1 serves four GPUs, and the pods run on n2, which has none."""

import base64
import ctypes
import json
import re
import shlex
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from gpufleet.api.lease import LEASE_FINALIZER, lease_name
from gpufleet.api.pool import POOL_DRIVER, guest_secret_name
from gpufleet.pool.driver.claim_files import GUARD
from gpufleet.pool.registry import Registry as PoolRegistry
from gpufleet.support.tls import CLEAR_TEXT_VARIABLE
from gpufleet_lab.addons.pool import ZONE
from gpufleet_lab.api_reader import is_ready
from gpufleet_lab.images.layers import busybox_layers, layer_of_files
from gpufleet_lab.images.registry import Registry
from gpufleet_lab.layout import Layout
from gpufleet_lab.options import LabOptions
from gpufleet_lab.real.linux import CLONE_NEWNET
from gpufleet_lab.real.network import HUB_ADDRESS
from tests.pool.driver.rig import GUEST, serving
from tests.pool.driver.test_thunder import Hosted
from tests.support import ROOT, eventually, gpufleet, kubectl, running_lab

TEMPLATE, POD = yaml.safe_load_all((ROOT / "examples/pool-pod.yaml").read_text())
CONNECT = """
import os, sys
from gpufleet_lab.lupine.client import Connection, Refused
try:
    print(*Connection(os.environ["LUPINE_SERVER"], input()).seen["gpus"])
except Refused:
    print("refused")
"""
THUNDERS_CLIENT = (
    "import json, os; print(os.environ['LUPINE_STAND_IN'], json.load(open('/etc/thunder/config.json'))['clientId'])"
)


@pytest.fixture(scope="module")
def lab():
    with running_lab(LabOptions(nodes=0, simulated=False, addons=("pool",))) as lab:
        yield lab


def listener_inside(lab, port=0):
    """On the lab's private network. A socket stays in the namespace where it was made, so a thread goes there."""
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(str(Layout(lab.directory).control_socket))
        control.sendall(b'["ping"]\n')
        supervisor, _, _ = struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))

    def listen():
        with Path(f"/proc/{supervisor}/ns/net").open() as network:
            assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
        return socket.create_server((HUB_ADDRESS, port))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(listen).result()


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
        claims = [_claim(each, count, parameters) for each, count in zip(names, counts, strict=True)]
        self.create(*claims, self.pod(name, names, **changes))

    def pod(self, name, names, **changes):
        uses = {"resources": {"claims": [{"name": each} for each in names]}}
        spec = POD["spec"] | {
            "resourceClaims": [{"name": each, "resourceClaimName": each} for each in names],
            "containers": [POD["spec"]["containers"][0] | uses | changes],
        }
        return self.pinned(POD | {"metadata": {"name": name}, "spec": spec})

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


def _claim(name, count, parameters=None):
    request = {"name": "gpus", "exactly": {"deviceClassName": f"h100.{POOL_DRIVER}", "count": count}}
    config = [{"opaque": {"driver": POOL_DRIVER, "parameters": parameters}}] if parameters else []
    spec = {"devices": {"requests": [request], "config": config}}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}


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
    cluster.start("other", counts=[2], parameters=GUEST)
    cluster.start("too-large", counts=[5])
    ours, theirs = await cluster.gpus_of("pool-pod"), await cluster.gpus_of("other")
    cluster.kubectl("wait", "pod/pool-pod", "pod/other", "--for=condition=Ready", "--timeout=120s")
    served = {card.uuid for card in cluster.lab.machine("n1").cards}
    assert (len(ours), len(theirs), len({*ours, *theirs} & served)) == (2, 2, 4)
    assert cluster.lab.machine("n2").cards == []
    assert sorted(each["servers"][0]["gpus"] for each in cluster.leased().values()) == sorted([ours, theirs])
    await cluster.event("too-large", "cannot allocate all claims")
    assert cluster.kubectl("get", "pod", "too-large", "-o=jsonpath={.status.phase}") == "Pending"

    show = "import os; print(os.getuid(), os.environ['LUPINE_STAND_IN'], os.environ['LUPINE_SESSION'])"
    user, library, secret = cluster.python("pool-pod", show).split()
    assert (user, library) == ("1000", "loaded")
    assert cluster.python("pool-pod", "import os; print(os.environ['LUPINE_SERVER'])").startswith("https://")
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

    # The pod's status cannot tell: with ResourceHealthStatus the kubelet lists each device twice, and is refused.
    logs = cluster.lab.node_path("n2", "/var/log/pods")
    [log] = await eventually(lambda: list(logs.glob("default_survivor_*/main/1.log")), timeout=200)
    line = await eventually(log.read_text)
    assert (json.loads(line[line.index("{") :])["gpus"], cluster.leased()) == (gpus, leased)


async def test_a_revoked_token_is_in_the_pods_events_and_leaves_nothing(cluster):
    """The node carries on with a lease that it finds, as after a kill."""
    cluster.create(_claim("late-0", 1))
    claim = {"namespace": "default", "name": "late-0", "uid": cluster.items("resourceclaims")[0]["metadata"]["uid"]}
    metadata = {"name": lease_name(claim["uid"], "n2"), "finalizers": [LEASE_FINALIZER]}
    spec = {"claim": claim, "node": "n2", "zone": "lab", "gpuType": "H100", "gpuCount": 1}
    cluster.create({"apiVersion": "gpufleet.dev/v1alpha1", "kind": "GPULease", "metadata": metadata, "spec": spec})
    hub = cluster.lab.environment()
    async with PoolRegistry(hub["GPUFLEET_HUB"], hub["GPUFLEET_TOKEN"], hub["GPUFLEET_HUB_CA"]) as registry:
        await registry.revoke(key=cluster.items("gpuleases")[0]["metadata"]["uid"])
    cluster.create(cluster.pod("late", ["late-0"]))
    await cluster.event("late", r"the enrolment token et-\w+ was revoked")
    assert cluster.leftovers() == []


async def test_a_spent_token_a_registry_that_is_away_and_a_wrong_digest_each_fail_one_claim_alone(cluster):
    """Only Thunder's registry has spent tokens. The last on this lab, as the node keeps these settings."""
    system, hosted = "--namespace=gpufleet-system", Hosted(ZONE)
    [daemons] = cluster.items("daemonsets", system, "--field-selector=metadata.name=gpufleet-node")
    [settings] = cluster.items("configmaps", system, "--field-selector=metadata.name=gpufleet-pool-client")
    [pin] = json.loads(settings["data"]["client.json"])["libraries"]
    right = pin["sha256"].removeprefix("sha256:")

    async def restart_with(digest, *changed):
        # The runtime mounts from the node's own root, which lacks the stand-in machine's driver.
        client = {"libraries": [pin | {"name": "libthunder.so", "sha256": digest}], "hostFiles": "none"}
        changed = [settings | {"data": {"client.json": json.dumps(client)}}, *changed]
        node = ("pods", system, "-l=app.kubernetes.io/component=node", "--field-selector=spec.nodeName=n2")
        cluster.kubectl("replace", "--validate=false", "-f-", input=yaml.safe_dump_all(changed))
        cluster.kubectl("delete", *node)
        await eventually(lambda: any(map(is_ready, cluster.items(*node))), timeout=200)

    def everything():
        staged = {path: path.read_bytes() for path in cluster.plugin.glob("claims/*/files/*")}
        return cluster.leftovers(), staged, set(hosted.tokens), set(hosted.clients)

    async def fails_alone(pod, cause):
        cluster.start(pod)
        await cluster.event(pod, cause)
        # The kubelet may be trying again just now.
        await eventually(lambda: everything() == before)
        cluster.kubectl("delete", "pod", pod, "--wait=false")

    listener = listener_inside(cluster.lab)
    port = listener.getsockname()[1]
    async with serving(hosted.app, listener) as url:
        for each in (daemons, settings):
            del each["metadata"]["resourceVersion"]
        daemons["spec"]["updateStrategy"] = {"type": "OnDelete"}
        arguments = daemons["spec"]["template"]["spec"]["containers"][0]["args"]
        arguments += [f"--pool-registry={url}", "--pool-transport=thunder"]
        daemons["spec"]["template"]["spec"]["containers"][0]["env"].append(
            {"name": CLEAR_TEXT_VARIABLE, "value": "true"}
        )
        await restart_with(right, daemons)
        cluster.start("neighbour", command=["python3", "-u", "-c", f"{THUNDERS_CLIENT}; import time; time.sleep(3600)"])
        seen = (await cluster.log("neighbour")).split()
        assert seen == ["loaded", *hosted.clients] and len(hosted.clients) == 1
        before, hosted.loses_reply = everything(), True
        await fails_alone("spent", "answered 401: token already used")
        assert len(hosted.spent) > 1

    await fails_alone("cut-off", f"cannot reach the registry at {url}")

    async with serving(hosted.app, listener_inside(cluster.lab, port)):
        await restart_with("0" * 64)
        await fails_alone("unlucky", rf"libthunder.so from \S+ has the digest {right}, not 0{{64}}")
        assert {each.name for each in cluster.plugin.glob("libraries/*")} == {right}
        assert cluster.python("neighbour", THUNDERS_CLIENT).split() == seen
        # Waiting in kubectl would keep this process from answering as the registry.
        cluster.kubectl("delete", "pod", "neighbour", "--wait=false")
        await eventually(lambda: everything() == ([], {}, set(), set()))


@pytest.mark.thorough
@pytest.mark.slow
async def test_simulated_nodes_beside_slurm_and_dispatch():
    with running_lab(LabOptions(nodes=1, simulated=True, addons=("slurm", "pool", "dispatch"))) as lab:
        cluster = Cluster(lab)
        await eventually(lambda: cluster.items("serviceaccounts"))
        cluster.create(TEMPLATE, POD)
        assert "mount /etc/ld.so.preload" in await cluster.log("pool-pod")
        assert [each["servers"][0]["node"] for each in cluster.leased().values()] == ["n2"]
        assert gpufleet("status", env=lab.environment()).returncode == 0
