"""Three nodes on a busy day."""

import json
import time

import yaml

from gpufleet.api.firmware import GPUFirmwareUpdate
from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.names import OUTDATED_TAINT_PREFIX, Vendor
from gpufleet.api.repair import GPURepair
from gpufleet.api.stack.labels import member_label
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.dashboard.idle import IDLE_SINCE
from gpufleet.explain.report.hours import NODES
from gpufleet.kube.types.pod import Pod
from tests.explain.fleet import add_claim, add_hold, add_lease, add_node, add_site, ago, gpu_uuid, inventory, pci, put
from tests.prometheus import promtool
from tests.support import ROOT

EXAMPLE_VALUES = ROOT / "examples/dashboard/values.yaml"
# What the operator puts on a node that waits for its turn in the stack's rollout.
OUTDATED = {
    "metadata": {"labels": {member_label(Vendor.NVIDIA): "nvidia"}},
    "spec": {"taints": [{"key": OUTDATED_TAINT_PREFIX + Vendor.NVIDIA, "effect": "PreferNoSchedule"}]},
}


def spec_of(example):
    return yaml.safe_load((ROOT / "examples" / example).read_text())["spec"]


async def set_scene(client):
    await put(client, FleetPolicy, "default", spec={"mode": "Enforce"})
    await add_node(client, "n1", inventory("n1", 8, faulty=[1]), zone="eu-west-1a")
    await add_claim(client, "train-0", "n1", 2, 3, 4, 5)
    await add_node(client, "n2", inventory("n2", 8), zone="eu-west-1a")
    await add_hold(client, "upgrade-n2", "n2", reason="a new driver")
    await add_node(client, "n3", inventory("n3", 8, allocator="pool"), zone="eu-west-1a")
    await add_lease(client, "notebook", "n3", *(gpu_uuid("n3", index) for index in range(3)))
    await add_site(client, "hpc", 32, {"free": 6, "inUse": 26})
    await add_repair(client, "n1", 1)

    moving = {"type": "Progressing", "status": "True", "reason": "Moving", "message": "wave 1 is at work on n2"}
    status = {"nodes": 3, "rollout": {"pending": 1, "inProgress": 1}, "conditions": [moving]}
    await put(client, GPUStack, "nvidia", status, spec=spec_of("gpu-stack.yaml"))
    status = {
        "phase": "Paused",
        "message": f"paused after the canary until {ago(hours=-1):%FT%TZ}",
        "total": 3,
        "done": 1,
    }
    await put(client, GPUFirmwareUpdate, "vbios", status, spec=spec_of("firmware-update.yaml"))


async def add_job_pod(client, job, node):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": True}
    container = {"name": "a", "image": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    metadata = {"name": f"{job}-{node}", "namespace": "default", "ownerReferences": [owner]}
    return await client.create(Pod, {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}})


def record_idle_gpus(directory, unknown, *idle):
    """Stores what the recording rules would have. Each of `idle` is a pod, a node, a GPU's index and the minutes."""
    now, lines = int(time.time()), []
    series = [(NODES, {"state": "owned"}, 8 + unknown), (NODES, {"state": "busy"}, 8)]
    for pod, node, index, minutes in idle:
        labels = {"namespace": "default", "pod": pod, "node": node, "uuid": gpu_uuid(node, index)}
        series.append((IDLE_SINCE, labels, now - 60 * minutes))
    for name, labels, value in series:
        text = ",".join(f"{key}={json.dumps(one)}" for key, one in labels.items())
        lines.append(f"{name}{{{text}}} {value} {now}\n")
    (directory / "samples").write_text("".join((*lines, "# EOF\n")))
    promtool(directory, "tsdb", "create-blocks-from", "openmetrics", "samples", "data")


async def add_repair(client, node, index, phase="NeedsApproval", message="xid 79: a reboot needs approval"):
    spec = {"node": node, "pci": pci(index), "vendor": "nvidia", "plan": "default", "uuid": gpu_uuid(node, index)}
    await put(client, GPURepair, f"{node}-{index}", {"phase": phase, "message": message, "action": "reboot"}, spec=spec)
