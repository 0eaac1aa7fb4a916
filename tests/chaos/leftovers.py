"""What must be gone afterwards. Both checks are pure functions from what remains to what should not."""

import json
import re

from gpufleet.api.names import GROUP
from tests.chaos.api import NAMESPACE
from tests.chaos.evidence import dig

# Our own marks, those that a stack sets in NVIDIA's name, and the virtual node's.
_OURS = re.compile(r"gpufleet|nvidia\.com/|virtual-node\.interlink/")


def left_by_work(remains):
    """Once all work has ended. A finished repair and its Job are kept for a while, as its record."""
    for item in remains.objects:
        kind, metadata = item["kind"], item["metadata"]
        name = f"{kind} {metadata['name']}"
        if kind in ("NodeHold", "ResourceClaim", "DeviceTaintRule", "GPULease"):
            yield name
        if kind == "Pod" and metadata["namespace"] == NAMESPACE:
            yield name
        # A reboot's Job fails, as its pod goes down with the node.
        if kind == "Job" and not (dig(item, "status.succeeded") or dig(item, "status.failed")):
            yield f"{name}, unfinished"
        if kind in ("GPURepair", "GPUCheckRun") and not dig(item, "status.finishedAt"):
            yield f"{name}, unfinished"
        for marked in (item.get("spec", {}), *(dig(item, "spec.devices", ()) if kind == "ResourceSlice" else ())):
            yield from (f"taint {each['key']} on {name}" for each in marked.get("taints", ()) if GROUP in each["key"])
        labels = metadata.get("labels", {})
        yield from (f"label {key}={it} on {name}" for key, it in labels.items() if it.startswith("paused"))
        yield from (f"finalizer {each} on {name}" for each in metadata.get("finalizers", ()) if GROUP in each)
    yield from _outside_the_api(remains)


def left_by_uninstall(remains):
    """Among the objects of every kind that the cluster serves."""
    for item in remains.objects:
        metadata = item["metadata"]
        name = f"{item['kind']} {metadata['name']}"
        marks = [f"finalizer {each}" for each in metadata.get("finalizers", ())]
        if item["kind"] == "Node":
            marks += [f"taint {each['key']}" for each in dig(item, "spec.taints", ())]
            marks += [f"label {key}={value}" for key, value in metadata.get("labels", {}).items()]
            marks += [f"annotation {key}" for key in metadata.get("annotations", {})]
        elif _OURS.search(json.dumps([metadata["name"], metadata.get("labels")])):
            yield name
        yield from (f"{mark} on {name}" for mark in marks if _OURS.search(mark))
    yield from _outside_the_api(remains)


def _outside_the_api(remains):
    yield from (f"file {each}" for each in remains.files)
    yield from (f"Slurm job {number}, {job.state}" for number, job in remains.slurm_jobs.items())
    yield from (f"token {each}" for each in remains.tokens)
    yield from remains.on_gpus
