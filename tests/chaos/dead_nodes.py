"""Hangs a node, and has one remote action bring it back. This module plays the cloud and Karpenter."""

import asyncio

from gpufleet_lab.release import NAMESPACE
from tests.chaos.api import PATIENCE, until
from tests.chaos.cluster import LOCAL_NODE as NODE
from tests.chaos.evidence import dig
from tests.machine_apis import Karpenter
from tests.support import eventually

_PROVIDER_ID = f"lab://{NODE}"


class DeadNode:
    def __init__(self, cluster):
        self._cluster, self._lab, self._history = cluster, cluster.lab, cluster.history
        self._karpenter = Karpenter(cluster.api.client)

    async def prepare(self, action):
        """Moves gpufleet's Deployments off the node, and leaves the plan only this action."""
        lab, api = self._lab, self._cluster.api
        await api.patch("Node", NODE, {"spec": {"unschedulable": True, "providerID": _PROVIDER_ID}})
        for pod in self._deployed():
            await api.delete("Pod", pod["metadata"]["name"], NAMESPACE)
        await until(f"gpufleet's Deployments to leave {NODE}", lambda: not self._deployed())
        await api.patch("Node", NODE, {"spec": {"unschedulable": None}})
        if action == "replace-node":
            await asyncio.to_thread(Karpenter.install, lab.kubeconfig)
            self._claim = await self._karpenter.create(NODE, _PROVIDER_ID)
        if action == "power-cycle":
            self._cluster.allow_power_cycle(NODE)
        await self._cluster.set_plan(
            ladder=[{"action": action, "attempts": 5}],
            approvals=[{"id": "all", "standing": True, "actions": [action]}],
            timeouts={"settleSeconds": 1, "notReadySeconds": 1},
            powerCycle=self._cluster.bmc_settings(),
            runJob={"image": "busybox", "command": ["sh", "-c", "echo restart $GPUFLEET_NODE"], "effect": "Reboot"},
            replaceNode=Karpenter.settings,
        )

    def _deployed(self):
        return [
            pod
            for pod in self._history.all("Pod")
            if dig(pod, "spec.nodeName") == NODE
            if any(owner["kind"] == "ReplicaSet" for owner in dig(pod, "metadata.ownerReferences", ()))
        ]

    async def hang(self):
        self._earlier = {repair["metadata"]["uid"] for repair in self._history.all("GPURepair")}
        await self._cluster.hang(NODE)
        await until("a repair to open", self._repairs)

    def _repairs(self):
        return [each for each in self._history.all("GPURepair") if each["metadata"]["uid"] not in self._earlier]

    async def bring_back(self, action):
        """Does the outside world's part, and returns the attempts of the repair once it has ended."""
        if action == "run-job":
            await self._restart_for_the_job()
        if action == "replace-node":
            await self._replace()
        await until("the repair to end", lambda: all(dig(each, "status.finishedAt") for each in self._repairs()))
        self._cluster.hung.remove(NODE)
        attempts = (attempt for repair in self._repairs() for attempt in dig(repair, "status.attempts", ()))
        return [(attempt["action"], attempt["outcome"]) for attempt in attempts]

    async def _restart_for_the_job(self):
        def succeeded():
            names = [each["name"] for repair in self._repairs() for each in dig(repair, "status.attempts", ())]
            return any(dig(self._history.get("Job", name), "status.succeeded") for name in names)

        await until("the Job", succeeded)
        await asyncio.to_thread(self._lab.reboot, NODE)

    async def _replace(self):
        await eventually(lambda: self._karpenter.is_deleting(self._claim), PATIENCE)
        labels = self._history.get("Node", NODE)["metadata"]["labels"]
        await self._cluster.api.delete("Node", NODE)
        await self._karpenter.finish(self._claim)
        await until("the old machine's pods to go", lambda: not self._pods_on_the_node())
        await asyncio.to_thread(self._lab.reboot, NODE)
        zone = {key: value for key, value in labels.items() if key.startswith("topology.")}
        await self._cluster.api.patch("Node", NODE, {"metadata": {"labels": zone}})
        await self._karpenter.create(NODE, _PROVIDER_ID)

    def _pods_on_the_node(self):
        return [pod for pod in self._history.all("Pod") if dig(pod, "spec.nodeName") == NODE]
