"""What sharing gains and costs: pods on a full fleet, a whole GPU's prepare, and every MIG placement of eight H100s."""

import asyncio
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import msgspec
import yaml

from benchmarks.node import mebibytes
from benchmarks.report import Figure, print_figures
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.names import DRIVER
from gpufleet.api.sharing import Sharing
from gpufleet.fleet.caches import share_gpu_node
from gpufleet.fleet.model import OTHER_SLICES
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.types.dra import ResourceClaim, ResourceSlice
from gpufleet.kube.types.pod import Pod
from gpufleet.node.dra import protocol
from gpufleet_lab import programs
from gpufleet_lab.control_plane import ControlPlane
from gpufleet_lab.hardware.models import MODELS
from tests.node.rig import Rig, request_for
from tests.node.sharing import label
from tests.released.source import extract_release
from tests.support import CHART, CORPUS, ROOT, eventually, install_crds, kubectl

TRACE = CORPUS / "traces/openb-pods.csv"
NODES, GPUS = 2, 8
# Several times what fits, so that both fleets end up full.
SAMPLE, SEED = 80, 0
PREPARES, WARM_UP = 200, 10
FLEET = 5000


def sample() -> list[tuple[int, int]]:
    """Returns pods' numbers of GPUs, and the thousandths of each that they ask for."""
    with TRACE.open() as file:
        asked = [(int(row["num_gpu"]), int(row["gpu_milli"])) for row in csv.DictReader(file)]
    return random.Random(SEED).sample([pod for pod in asked if pod[0]], SAMPLE)


async def is_placed(client: Client, name: str, node_label: str, request: dict[str, object]) -> bool:
    metadata = {"name": name, "namespace": "default"}
    requests = [{"name": "gpu", "exactly": request}]
    await client.create(ResourceClaim, {"metadata": metadata, "spec": {"devices": {"requests": requests}}})
    spec = {
        "nodeSelector": {"fleet": node_label},
        "tolerations": [{"operator": "Exists"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        "containers": [{"name": "main", "image": "none"}],
    }
    await client.create(Pod, {"metadata": metadata, "spec": spec})

    async def judged() -> Pod | None:
        pod = await client.get(Pod, name, "default")
        assert pod
        return pod if pod.spec.node_name or "cannot allocate" in pod.condition("PodScheduled").message else None

    if not (pod := await eventually(judged)).spec.node_name:
        await client.delete(pod)
    return bool(pod.spec.node_name)


async def pods_placed(client: Client, kubeconfig: Path, directory: Path, sharing: Sharing | None) -> int:
    """Offers the sample, one pod at a time, to nodes whose slices the real node process has published."""
    fleet = sharing or "whole"
    rigs = [Rig(client, kubeconfig, directory / f"{fleet}{number}", ["h100"] * GPUS) for number in range(NODES)]
    for rig in rigs:
        await rig.__aenter__()
        await label(rig, sharing)
        await client.patch(rig.node, {"metadata": {"labels": {"fleet": fleet}}})
        await rig.set_status(rig.node, {"allocatable": {"pods": "500"}, "capacity": {"pods": "500"}})
    try:
        for rig in rigs:
            await rig.start()
            rig.kill()
        placed = 0
        for number, (count, thousandths) in enumerate(sample()):
            request: dict[str, object] = {"deviceClassName": DRIVER, "count": count}
            if sharing and thousandths < 1000:
                memory = f"{(MODELS['h100'].memory_bytes >> 20) * thousandths // 1000}Mi"
                request |= {"deviceClassName": sharing.device_class, "capacity": {"requests": {"memory": memory}}}
            placed += await is_placed(client, f"{fleet}-{number}", fleet, request)
        return placed
    finally:
        for rig in rigs:
            await rig.__aexit__()


async def prepare_milliseconds(client: Client, kubeconfig: Path, directory: Path) -> list[float]:
    """Times this node and the release's in turns."""
    python = extract_release(ROOT, directory / "release")
    async with (
        Rig(client, kubeconfig, directory / "now", ["h100"] * GPUS) as now,
        Rig(client, kubeconfig, directory / "before", ["h100"] * GPUS) as before,
    ):
        before.python = python
        # The release offers no NVIDIA GPU unless NVML can load libcuda.
        before.environment = {"LD_LIBRARY_PATH": str(before.machine.root / "usr/lib64")}
        samples: dict[Rig, list[float]] = {now: [], before: []}
        for rig in samples:
            rig.flags = ["--default-allocator=gpufleet"]
            await rig.start()
        async with now.channel() as first, before.channel() as second:
            for number in range(WARM_UP + PREPARES):
                for rig, channel in [(now, first), (before, second)][:: 1 if number % 2 else -1]:
                    request = request_for(await rig.claim(number % GPUS))
                    started = time.perf_counter()
                    response = await protocol.PREPARE.stub(channel)(request)
                    samples[rig].append(time.perf_counter() - started)
                    error = response.claims[request.claims[0].uid].error
                    assert not error, f"{rig.directory.name}, prepare {number}: {error}"
                    await protocol.UNPREPARE.stub(channel)(request)
    return [statistics.median(times[WARM_UP:]) * 1000 for times in samples.values()]


async def footprint(client: Client, kubeconfig: Path, directory: Path, sharing: Sharing | None) -> dict[str, float]:
    """Measures one node, and what 5,000 like it would cost. The operator's share is what it lists and caches."""

    async def listed(cls: type[ResourceSlice | GPUNode], fields: str) -> list[bytes]:
        page = json.loads(await client.request("GET", path_of(cls.KIND), {"fieldSelector": fields}))
        return [msgspec.json.encode(item) for item in page["items"]]

    async with Rig(client, kubeconfig, directory / f"size-{sharing}", ["h100"] * GPUS) as rig:
        rig.flags = ["--default-allocator=gpufleet"]
        await label(rig, sharing)
        await rig.start()
        await rig.when(lambda status: [gpu.sharing for gpu in status.gpus] == [sharing] * GPUS)
        devices = [name for name in await rig.devices() if not name.startswith("padding")]
        memory = mebibytes("Pss", [rig.process.pid, *rig.children()])
        stored = await listed(ResourceSlice, f"spec.nodeName={rig.name}")
        watched = await listed(ResourceSlice, f"spec.nodeName={rig.name},{OTHER_SLICES}")
        [gpu_node] = await listed(GPUNode, f"metadata.name={rig.name}")
    tracemalloc.start()
    cache = [msgspec.json.decode(gpu_node, type=GPUNode) for _ in range(FLEET)]
    for cached in cache:
        share_gpu_node(cached)
    cached_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return {
        "node_pss_mib": memory,
        "node_devices": len(devices),
        "operator_slices_mib": sum(map(len, watched)) * FLEET / (1 << 20),
        "operator_gpunodes_mib": cached_bytes / (1 << 20),
        "api_slices_json_mib": sum(map(len, stored)) * FLEET / (1 << 20),
    }


async def measure(kubeconfig: Path, directory: Path) -> list[Figure]:
    async with Client("bench", kubeconfig) as client:
        place = (client, kubeconfig, directory)
        pods = [await pods_placed(*place, sharing) for sharing in (Sharing.MEMORY, None)]
        divided, whole = [await footprint(*place, sharing) for sharing in (Sharing.MIG, None)]
        return [
            Figure("pods_placed", *pods, target=1.1, at_least=True),
            Figure("prepare_whole_p50_ms", *await prepare_milliseconds(*place), target=1),
            *(
                Figure(name, divided[name], whole[name], target=120 if name == "node_pss_mib" else None, absolute=True)
                for name in divided
            ),
        ]


def main() -> None:
    if not TRACE.exists():
        sys.exit(f"this benchmark needs {TRACE}")
    print("Measuring takes about two minutes.", file=sys.stderr)
    with (
        tempfile.TemporaryDirectory(prefix="gf") as directory,
        ControlPlane(Path(directory, "api"), inert=True) as plane,
    ):
        install_crds(plane.kubeconfig)
        render = [programs.path("helm"), "template", CHART, "--kube-version=1.34.3", "--set=image.repository=none"]
        chart = yaml.safe_load_all(subprocess.run(render, capture_output=True, check=True).stdout)
        classes = [found for found in chart if found and found["kind"] == "DeviceClass"]
        kubectl(plane.kubeconfig, "create", "-f-", input=yaml.safe_dump_all(classes))
        figures = asyncio.run(measure(plane.kubeconfig, Path(directory)))
    print_figures(figures)
