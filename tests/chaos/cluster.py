"""The lab that is put through a run, and the ways in which its users act on it."""

import asyncio
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

from gpufleet.api.names import API_VERSION
from gpufleet.kube.client import Client
from gpufleet_lab import operands
from gpufleet_lab.addons.bmc import ADDRESS_VARIABLE, CREDENTIALS
from gpufleet_lab.hardware.standins.nvidia_driver import remove_host_driver
from gpufleet_lab.lab import LabOptions
from tests.chaos import pods
from tests.chaos.api import NAMESPACE, Api, path_of, until
from tests.chaos.evidence import Evidence, dig, uptime
from tests.chaos.history import History
from tests.support import kubectl

BUDGET = 1
# Manual holds start only in the first seconds of each minute.
WINDOW_SECONDS = 45
POLICY = {
    # Both GPU nodes have the same value of this label, so it is this budget that keeps one of them in service.
    "maxUnavailable": BUDGET + 1,
    "budgets": [{"topologyKey": "kubernetes.io/os", "maxUnavailable": BUDGET}],
    "windows": [
        {"priorities": ["Manual"], "schedule": "* * * * *", "durationSeconds": WINDOW_SECONDS, "timeZone": "Asia/Tokyo"}
    ],
    # Cards fail over and over on purpose, so those that keep failing are only listed.
    "quarantine": {"maxNodes": 0},
}
DRIVERS = ("570.86.15", "580.65.06")
STACK = "nvidia"
OPTIONS = LabOptions(
    nodes=1,
    gpus=("h100",) * 2,
    simulated=False,
    addons=("slurm", "pool", "bmc"),
    values={
        "policy": POLICY,
        "node": {"pollSeconds": 2},
        "operator": {"replicas": 2, "leaseSeconds": 10, "replaceNodes": {"karpenter": True}},
    },
)
# It hands out its own GPUs. The next node serves the pool, and the last has no GPU.
LOCAL_NODE = "n1"
FLAP_SECONDS = 30
_NIC_FAULTS = {
    "down": {"limits": {"after-boot-seconds": 10}},
    "flapping": {"limits": {"within-seconds": 10, "quiet-seconds": FLAP_SECONDS}},
}
_AWAY_FROM_GPUS = {"nodeSelector": {"kubernetes.io/hostname": OPTIONS.node_names[-1]}}
# One more GPU leaves room for shares while another is fenced. The Deployments run where no node hangs.
LONG_OPTIONS = replace(
    OPTIONS,
    gpus=("h100",) * 3,
    values=OPTIONS.values
    | {
        "node": OPTIONS.values["node"] | {"faultCatalogue": {"nic": _NIC_FAULTS}},
        "operator": OPTIONS.values["operator"] | _AWAY_FROM_GPUS,
        "offload": _AWAY_FROM_GPUS,
    },
)
PLAN = {
    "apiVersion": API_VERSION,
    "kind": "GPURecoveryPlan",
    "metadata": {"name": "all"},
    "spec": {
        # A second attempt is allowed, so that one which is made without need shows.
        "ladder": [{"action": "reset", "attempts": 5}, {"action": "reboot", "attempts": 5}],
        "approvals": [{"id": "all", "standing": True, "actions": ["reset", "reboot"]}],
        "timeouts": {"settleSeconds": 1},
        "windowSeconds": 1,
    },
}


def furnish(lab):
    """Gives a lab that is up its stack, its plan and its claim templates."""
    with ThreadPoolExecutor() as threads:
        work = [threads.submit(shorten_back_off, lab, node) for node in lab.options.node_names]
        work += [threads.submit(operands.push_driver, lab, version) for version in DRIVERS]
        operands.push_operands(lab)
        for each in work:
            each.result()
    for machine in machines_with_gpus(lab).values():
        remove_host_driver(machine)
    # Faults come on purpose, and must not halt the rollout.
    stack = operands.stack(lab, DRIVERS[0], STACK, upgrade={"canary": 0, "maxParallel": "100%", "maxFailures": "100%"})
    items = {"apiVersion": "v1", "kind": "List", "items": [stack, PLAN, *pods.CLAIM_TEMPLATES]}
    kubectl(lab.kubeconfig, "create", "--validate=false", "-f-", input=json.dumps(items))


def machines_with_gpus(lab):
    return {node: machine for node in lab.options.node_names if (machine := lab.machine(node)).cards}


def shorten_back_off(lab, node):
    """Otherwise a container that is killed often waits five minutes, and a claim that failed to prepare up to 90 s."""
    file = lab.node_path(node, "/etc/kubernetes/kubelet.json")
    config = json.loads(file.read_text())
    config["featureGates"]["KubeletCrashLoopBackOffMax"] = True
    config |= {"crashLoopBackOff": {"maxContainerRestartPeriod": "2s"}, "syncFrequency": "10s"}
    file.write_text(json.dumps(config))
    lab.restart_kubelet(node)


class Cluster:
    def __init__(self, lab, client):
        self.lab, self.api = lab, Api(client)
        self.evidence = Evidence(BUDGET, WINDOW_SECONDS, booted_at=time.time() - uptime())
        self.history = History(self.api, self.evidence.changes)
        self.machines = machines_with_gpus(lab)
        self.serving_node = OPTIONS.serving_node
        self.beats_folders = {node: lab.node_path(node, pods.BEATS) for node in self.machines}
        self.evidence.addresses = {card.uuid: card.pci for each in self.machines.values() for card in each.cards}
        self.evidence.gpu_mebibytes = self.machines[LOCAL_NODE].cards[0].model.memory_bytes >> 20
        self._earlier_orders = {node: len(lab.bmc_orders(node)) for node in self.machines}
        self.hung = set()
        # A node must not hang in the middle of its kubelet's restart, which would then wait in vain.
        self.kubelets = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def watched(cls, lab):
        """Starts from a stack that is ready. What the hardware has been through by then is taken as called for."""
        async with Client("tests", lab.kubeconfig) as client:
            cluster = cls(lab, client)
            async with cluster.history.recording():
                await until("the stack", cluster.stack_is_current)
                for node, machine in cluster.machines.items():
                    cluster.evidence.called_for[node] = Counter(machine.actions())
                    (cluster.beats_folders[node] / "log").unlink(missing_ok=True)
                yield cluster

    def stack_is_current(self, generation=0):
        stack = self.history.get("GPUStack", STACK)
        status = stack.get("status", {})
        reasons = {each["type"]: each["reason"] for each in status.get("conditions", ())}
        observed = status.get("observedGeneration", 0) >= max(generation, stack["metadata"]["generation"])
        return observed and (reasons.get("Progressing"), status.get("validated")) == ("Current", len(self.machines))

    def power_orders(self, node):
        return self.lab.bmc_orders(node)[self._earlier_orders[node] :]

    async def hang(self, node):
        self.evidence.called_for[node]["reboot"] += 1
        async with self.kubelets:
            self.hung.add(node)
            await asyncio.to_thread(self.lab.hang, node)

    def allow_power_cycle(self, node):
        self.evidence.hangs[node].append(len(self.power_orders(node)))

    async def set_plan(self, **changes):
        patch = [{"op": "replace", "path": "/spec", "value": PLAN["spec"] | changes}]
        path = path_of(PLAN["kind"], PLAN["metadata"]["name"])
        await self.api.call("PATCH", path, body=patch, content_type="application/json-patch+json")

    def bmc_settings(self):
        address = self.lab.environment()[ADDRESS_VARIABLE]
        return {"address": address, "credentialsSecret": CREDENTIALS, "caConfigMap": CREDENTIALS}

    def phase(self, pod):
        """None once it is on its way out."""
        found = self.history.get("Pod", pod)
        return None if not found or "deletionTimestamp" in found["metadata"] else dig(found, "status.phase")

    def pooled_pod(self, name):
        return pods.on_the_pool(name, self.lab, self.serving_node)

    async def create(self, item):
        kind, name, seen = item["kind"], item["metadata"]["name"], len(self.evidence.changes)
        await self.api.create(item)
        await until(f"{kind} {name} to show", lambda: any(each.name == name for each in self.evidence.changes[seen:]))

    async def start_pod(self, pod):
        """False if it was evicted before it ran."""
        name = pod["metadata"]["name"]
        await self.create(pod)
        await until(f"pod {name} to start", lambda: self.phase(name) != "Pending")
        return self.phase(name) is not None

    async def remove_pod(self, name, *, force=False):
        if self.phase(name):
            self.evidence.deleted_pods.add(name)
            if force:
                self.evidence.forced_pods.add(name)
            await self.api.delete("Pod", name, NAMESPACE, **({"gracePeriodSeconds": 0} if force else {}))
        await until(f"pod {name} to go", lambda: not self.history.get("Pod", name))
