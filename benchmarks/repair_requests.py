"""The requests of the real operator and node for one reset, from the fault until the repair is deleted."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.fleet import OPERATOR_USER
from benchmarks.observed import Audit
from gpufleet.api.names import DRIVER, SAFE_TO_EVICT
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.api.repair import GPURepair, RepairPhase
from gpufleet.kube.client import Client
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet_lab.lab import Lab, LabOptions
from gpufleet_lab.release import NAMESPACE
from tests.support import ROOT, eventually

NODE = "n1"
PROCESSES = {OPERATOR_USER: "operator", f"system:serviceaccount:{NAMESPACE}:gpufleet-node": "node"}
# Longer than any write that the operator or the node puts off.
QUIET_SECONDS = 8
PATIENCE = 300


class Case(NamedTuple):
    user: type[Pod | Job] | None
    # An operator that starts after the pod has not seen its claim, and must read it.
    new_operator: bool = False


CASES = {
    "idle_gpu": Case(None),
    "gpu_in_use": Case(Pod),
    "gpu_in_use_claim_read": Case(Pod, new_operator=True),
    "gpu_of_a_job": Case(Job),
    "gpu_of_a_job_claim_read": Case(Job, new_operator=True),
}


def measure(directory: Path) -> dict[str, list[tuple[str, str]]]:
    """Returns each case's requests in order, each with its process. Every case has a GPU of its own."""
    lab, audit = Lab(directory / "lab"), Audit(directory, list(PROCESSES))

    async def all_cases() -> dict[str, list[tuple[str, str]]]:
        async with Client("bench", lab.kubeconfig) as client:
            plan = yaml.safe_load((ROOT / "examples/recovery-plan.yaml").read_text())
            plan["spec"] |= {"windowSeconds": 3, "keepSeconds": 3}
            await client.create(GPURecoveryPlan, plan)
            return {name: await _repair(lab, client, audit, gpu, CASES[name]) for gpu, name in enumerate(CASES)}

    try:
        lab.up(LabOptions(nodes=1, gpus=("h100",) * len(CASES), simulated=True, api_flags=audit.flags))
        return asyncio.run(all_cases())
    finally:
        lab.down()


async def _repair(lab: Lab, client: Client, audit: Audit, gpu: int, case: Case) -> list[tuple[str, str]]:
    async def succeeded() -> bool:
        return [repair.status.phase for repair in await client.list(GPURepair)] == [RepairPhase.SUCCEEDED]

    machine = lab.machine(NODE)
    pod = await _use_gpu(client, case.user, f"user-{gpu}", machine.cards[gpu].pci) if case.user else None
    if case.new_operator:
        await _restart_operator(client, audit)
    await _settled_requests(audit)
    audit.begin()
    machine.fault(gpu, "xid")
    await eventually(succeeded, PATIENCE)
    requests = await _settled_requests(audit)
    assert not await client.list(GPURepair) and not (pod and await client.get(Pod, pod.name, "default"))
    return requests


async def _use_gpu(client: Client, kind: type[Pod | Job], name: str, pci: str) -> Pod:
    async def running() -> Pod | None:
        return next((pod for pod in await client.list(Pod, "default", labels=name) if pod.ready), None)

    metadata, labels = {"name": name, "namespace": "default"}, {name: "true"}
    expression = f'device.attributes["resource.kubernetes.io"].pciBusID == "{pci}"'
    request = {
        "name": "gpu",
        "exactly": {"deviceClassName": DRIVER, "selectors": [{"cel": {"expression": expression}}]},
    }
    await client.create(ResourceClaim, {"metadata": metadata, "spec": {"devices": {"requests": [request]}}})
    spec = {
        "nodeSelector": labels,
        "restartPolicy": "Never",
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        "containers": [{"name": "main", "image": "busybox", "resources": {"claims": [{"name": "gpu"}]}}],
    }
    node = await client.patch(await client.get(Node, NODE), {"metadata": {"labels": labels}})
    if kind is Job:
        template = {"metadata": {"labels": labels}, "spec": spec}
        await client.create(Job, {"metadata": metadata, "spec": {"template": template}})
    else:
        consent = {"labels": labels, "annotations": {SAFE_TO_EVICT: "true"}}
        await client.create(Pod, {"metadata": metadata | consent, "spec": spec})
    pod = await eventually(running, PATIENCE)
    # A Job's next pod must stay pending, since preparing its claim is no part of the repair.
    await client.patch(node, {"metadata": {"labels": {name: None}}})
    return pod


async def _restart_operator(client: Client, audit: Audit) -> None:
    def follows_claims() -> bool:
        return ("operator", "list resourceclaims") in _requests(audit)

    audit.begin()
    for pod in await client.list(Pod, NAMESPACE, labels="app.kubernetes.io/component=operator"):
        await client.delete(pod)
    await eventually(follows_claims, PATIENCE)


async def _settled_requests(audit: Audit) -> list[tuple[str, str]]:
    before, after = None, _requests(audit)
    while before != after:
        await asyncio.sleep(QUIET_SECONDS)
        before, after = after, _requests(audit)
    return after


def _requests(audit: Audit) -> list[tuple[str, str]]:
    """Refused requests count too. Leases and watches do not, as they are renewed whether or not a GPU is repaired."""
    found = []
    for event in audit.events():
        target = event.get("objectRef", {"resource": event["requestURI"]})
        resource = "/".join(filter(None, [target["resource"], target.get("subresource")]))
        if event["verb"] != "watch" and resource != "leases":
            found.append((PROCESSES[event["user"]["username"]], f"{event['verb']} {resource}"))
    return found
