"""Manifests for the tests of holds and usage."""

from datetime import UTC, datetime

import msgspec

from gpufleet.api.fleetpolicy import AllowEviction, FleetPolicySpec
from gpufleet.api.names import DRIVER, device_name

PCI = ["0000:18:00.0", "0000:2a:00.0", "0000:3b:00.0", "0000:9b:00.0"]
EVICTING_BARE_PODS = FleetPolicySpec(allow_eviction=AllowEviction(unmanaged=True))


def typed(cls, manifest):
    return msgspec.convert(manifest, cls)


def node(name, *, ready=True, capacity=None, labels=None, **spec):
    status = {"conditions": [{"type": "Ready", "status": str(ready)}], "capacity": capacity or {}}
    return {"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status}


def gpu_status(*, broken=(), unknown=(), allocating=True):
    health = dict.fromkeys(broken, "Unhealthy") | dict.fromkeys(unknown, "Unknown")
    gpus = [
        {"uuid": f"GPU-{i}", "pci": pci, "vendor": "nvidia", "deviceId": "0x2330", "health": health.get(i, "Healthy")}
        for i, pci in enumerate(PCI)
    ]
    return {"gpus": gpus, "conditions": [{"type": "Allocating", "status": str(allocating)}]}


def incident(at=None, action="reset"):
    at = (at or datetime.now(UTC)).replace(microsecond=0).isoformat()
    seen = {"firstSeen": at, "lastSeen": at, "count": 1}
    return {"pci": PCI[0], "source": "xid", "code": "119", "action": action, "message": "timeout", **seen}


def hold(name, node, scope="GPUs", gpus=(), **spec):
    devices = {"devices": [PCI[index] for index in gpus]} if gpus else {}
    return {
        "apiVersion": "gpufleet.dev/v1alpha1",
        "kind": "NodeHold",
        "metadata": {"name": name},
        "spec": {"node": node, "owner": "tests", "scope": scope} | devices | spec,
    }


def pod(name, node, *, namespace="default", limits=None, claim=None, owner=None, labels=None, **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    if owner:
        version = "batch/v1" if owner == "Job" else "apps/v1"
        metadata["ownerReferences"] = [
            {"apiVersion": version, "kind": owner, "name": name, "uid": "owner", "controller": True}
        ]
    if claim:
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": claim}]
    return {"metadata": metadata, "spec": {"nodeName": node, "containers": [container(limits)]} | spec}


def container(limits=None, name="main"):
    return {"name": name, "image": "busybox", "resources": {"limits": limits or {}}}


# How a claim names a group of pods as its consumer, from Kubernetes 1.36.
POD_GROUP = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "gang", "uid": "gang-uid"}


def claim_status(node, gpu, pod=None, **result):
    result = {"request": "gpu", "driver": DRIVER, "pool": node, "device": device_name(PCI[gpu])} | result
    reserved = [{"resource": "pods", "name": pod.name, "uid": pod.metadata.uid}] if pod else []
    return {"allocation": {"devices": {"results": [result]}}, "reservedFor": reserved}


def vendor_slice(node, *, tainted=(), driver="gpu.intel.com", **taint):
    taints = [{"key": "health-xpumd-gpu.wedged", "effect": "NoSchedule"} | taint]
    devices = [
        {"name": f"card{i}", "attributes": {"pciAddress": {"string": pci}}, "taints": taints if i in tainted else []}
        for i, pci in enumerate(PCI)
    ]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return {"metadata": {"name": node}, "spec": {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}}


def plugin_volumes():
    return [{"name": "registry", "hostPath": {"path": "/var/lib/kubelet/plugins_registry/"}}]


def lease(claim, claim_uid, server, gpu, node="elsewhere"):
    spec = {"claim": {"namespace": "default", "name": claim, "uid": claim_uid}, "node": node, "zone": "a"}
    spec |= {"gpuType": "h100", "gpuCount": 1, "clientId": f"client-of-{claim}"}
    spec["servers"] = [{"node": server, "gpus": [f"GPU-{gpu}"]}]
    return {"apiVersion": "gpufleet.dev/v1alpha1", "kind": "GPULease", "metadata": {"name": claim}, "spec": spec}
