"""`status`, `why` and `hold` against `kubectl get nodes`, each as a new process, on two inert fleets.

On the small one nearly all of the time is the start of the process. On the large one it is reading.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.fleet import fleet, set_status
from benchmarks.fleet_objects import USERS, claim_template, gpu_pod, node_name
from benchmarks.report import Figure, print_figures
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.lookup import index_labels
from gpufleet.explain.why.explain import explain
from gpufleet.kube.client import Client
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet_lab import programs

ROUNDS = 5
SMALL_NODES = 20
SMALL_ROUNDS = 15
SMALL_TARGET = 4
FAULTY_SHARE = 0.01
PENDING = "waiting"
# The smallest fleet that gpufleet is meant for. `why` must hear of fewer nodes than that, in a fleet of any size.
SMALLEST_FLEET = 50


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="of the large fleet")
    parser.add_argument("--only", choices=("small", "large"))
    options = parser.parse_args(arguments)
    figures = []
    for part, nodes, measure_part in (("small", SMALL_NODES, measure_small), ("large", options.nodes, measure)):
        if options.only in (None, part):
            with tempfile.TemporaryDirectory(prefix="gf") as directory, fleet(Path(directory), nodes) as plane:
                figures += measure_part(plane.kubeconfig)
    print_figures(figures)


def measure_small(kubeconfig: Path) -> list[Figure]:
    with _troubled(kubeconfig) as (_, subjects):
        commands = {
            "kubectl": _kubectl(kubeconfig, "get", "nodes"),
            "status": _ours(kubeconfig, "status"),
            **{f"why_{kind}": _why(kubeconfig, subject) for kind, subject in subjects.items()},
            # Each round creates a new hold, explains it and deletes it.
            "hold": _ours(kubeconfig, "hold", node_name(1)),
            "why_held_node": _why(kubeconfig, f"node/{node_name(1)}"),
            "release": _ours(kubeconfig, "release", node_name(1)),
        }
        seconds = _median_seconds(commands, SMALL_ROUNDS)
    baseline = seconds.pop("kubectl")
    return [Figure(f"small_{name}_ms", 1000 * ours, 1000 * baseline, SMALL_TARGET) for name, ours in seconds.items()]


def measure(kubeconfig: Path) -> list[Figure]:
    """On a cluster that `benchmarks.fleet` has filled."""
    with _troubled(kubeconfig) as (nodes, subjects):
        commands = {
            "kubectl": _kubectl(kubeconfig, "get", "nodes"),
            "status": _ours(kubeconfig, "status"),
            "json": _ours(kubeconfig, "status", "-o", "json"),
            **{kind: _why(kubeconfig, subject) for kind, subject in subjects.items()},
        }
        seconds = _median_seconds(commands, ROUNDS)
        reads = {kind: asyncio.run(_reads(kubeconfig, subject)) for kind, subject in subjects.items()}
    inventory = len(
        subprocess.check_output(_kubectl(kubeconfig, "get", "--raw", "/apis/gpufleet.dev/v1alpha1/gpunodes"))
    )
    return [
        Figure("status_seconds", seconds["status"], seconds["kubectl"], 1),
        Figure("status_json_seconds", seconds["json"], seconds["kubectl"], 1),
        *(Figure(f"why_{kind}_seconds", seconds[kind], seconds["kubectl"], None) for kind in subjects),
        # Against the inventory alone, the smallest list of the fleet that could answer.
        *(Figure(f"why_{kind}_kib_read", len(reads[kind]) / 1024, inventory / 1024, 0.05) for kind in subjects),
        *(
            Figure(f"why_{kind}_nodes_read", _nodes_named(reads[kind]), nodes, SMALLEST_FLEET, absolute=True)
            for kind in subjects
        ),
    ]


@contextmanager
def _troubled(kubeconfig: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Fences a GPU of one node in a hundred, and adds a pending pod. Yields the fleet's size and subjects for `why`."""
    account = json.loads(subprocess.check_output(_ours(kubeconfig, "status", "-o", "json")))
    nodes = len(account["nodes"])
    assert not account["gaps"] and account["capacity"]["gpus"]["inUse"] == 8 * nodes, account["capacity"]
    faulty = [node_name(number) for number in range(0, nodes, int(1 / FAULTY_SHARE))]
    subjects = {
        "pod": f"pod/train-0-{faulty[-1]}",
        "pending": f"pod/{PENDING}",
        "node": f"node/{faulty[-1]}",
        "gpu": f"gpu/{account['nodes'][0]['gpus'][0]['uuid']}",
    }
    asyncio.run(_set_fault(kubeconfig, faulty, True))
    asyncio.run(_add_pending_pod(kubeconfig))
    try:
        yield nodes, subjects
    finally:
        asyncio.run(_set_fault(kubeconfig, faulty, False))
        waiting = [f"pod/{PENDING}", f"resourceclaim/{PENDING}", f"--namespace={USERS}"]
        subprocess.run(_kubectl(kubeconfig, "delete", *waiting), stdout=subprocess.DEVNULL, check=True)


def _kubectl(kubeconfig: Path, *arguments: str) -> list[object]:
    cache = f"--cache-dir={kubeconfig.parent}/discovery"
    return [programs.path("kubectl"), f"--kubeconfig={kubeconfig}", cache, *arguments]


def _ours(kubeconfig: Path, *arguments: str) -> list[object]:
    return [Path(sys.executable).with_name("gpufleet"), *arguments, f"--kubeconfig={kubeconfig}"]


def _why(kubeconfig: Path, subject: str) -> list[object]:
    return _ours(kubeconfig, "why", subject, f"--namespace={USERS}")


def _median_seconds(commands: dict[str, list[object]], count: int) -> dict[str, float]:
    """Runs the commands in turn. One more round comes first, and fills kubectl's cache and Python's."""
    rounds = [{name: _seconds(command) for name, command in commands.items()} for _ in range(count + 1)][1:]
    return {name: statistics.median(each[name] for each in rounds) for name in commands}


def _seconds(command: Sequence[object]) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


async def _set_fault(kubeconfig: Path, names: Sequence[str], faulty: bool) -> None:
    async with Client("bench", kubeconfig) as client:
        for name in names:
            gpu_node = await client.get(GPUNode, name)
            status, gpu = gpu_node.status, gpu_node.status.gpus[0]
            gpu.health, gpu.reason, status.summary = (
                ("Unhealthy", "xid 79", "7/8") if faulty else ("Healthy", "", "8/8")
            )
            await client.replace_status(gpu_node, status)
            # The fleet's copies lack the labels by which `why` finds a UUID, as they are digests.
            await client.patch(gpu_node, {"metadata": {"labels": index_labels(each.uuid for each in status.gpus)}})


async def _add_pending_pod(kubeconfig: Path) -> None:
    """It could run on any node, which is the costliest question for `why`."""
    pod = gpu_pod(PENDING)
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": PENDING}]
    refusal = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "cannot allocate all claims",
    }
    async with Client("bench", kubeconfig) as client:
        await client.create(ResourceClaim, {"metadata": pod["metadata"], "spec": claim_template()["spec"]["spec"]})
        await client.create(Pod, pod)
        await set_status(client, pod, {"conditions": [refusal]})


def _nodes_named(answers: bytes) -> int:
    return len(set(re.findall(rb"gpu-\d{5}", answers)))


class _RecordingClient(Client):
    received = b""

    async def request(self, *arguments, **options):
        body = await super().request(*arguments, **options)
        self.received += body
        return body


async def _reads(kubeconfig: Path, subject: str) -> bytes:
    async with _RecordingClient("bench", kubeconfig) as client:
        answer = await explain(client, subject, USERS)
        assert client.received and not answer.gaps, answer.gaps
        return client.received


if __name__ == "__main__":
    main(sys.argv[1:])
