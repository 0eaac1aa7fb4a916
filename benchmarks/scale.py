"""The operator on 5,000 inert nodes and on a tenth of that, beside kube-controller-manager. NODES sets the size."""

import asyncio
import os
import statistics
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import isnan, nan
from pathlib import Path

from benchmarks import fleet_objects as objects
from benchmarks.fleet import MERGE, MODEL, fleet, join, model_objects, multiply, raw_list, run_pods, set_status
from benchmarks.observed import Audit, Cost, Operator, controller_manager, cpu_seconds, peak_mebibytes, until
from benchmarks.report import Figure, print_figures, say
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Manifest
from gpufleet.api.stack.labels import STACK
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.disruption.policy import COUNT_DELAY_SECONDS
from gpufleet_lab.control_plane import ControlPlane
from gpufleet_lab.release import NAMESPACE

NODES = int(os.environ.get("NODES", "5000"))
FINISHED_PODS = 2 * NODES
NEW_NODES = 50
CHANGES = 20
# Longer than any period of the operator's own.
REST_SECONDS = 35
# What "the same" may differ by, as two runs at one size do.
NOISE = 1.2
STEP_SECONDS = 240
_UNMEASURED = Cost(nan, nan, nan)


@dataclass
class Run:
    """What has not been measured is NaN."""

    baseline: Cost = _UNMEASURED
    start: Cost = _UNMEASURED
    start_with_finished_pods: Cost = _UNMEASURED
    peak_after_relist: float = nan
    writes_at_rest: float = nan
    cpu_at_rest: float = nan
    # By the kind of change: CPU milliseconds, and writes.
    changes: dict[str, tuple[float, float]] = field(
        default_factory=lambda: dict.fromkeys(("label", "readiness"), (nan, nan))
    )
    writes_for_a_new_node: float = nan
    own_writes_for_a_new_node: float = nan


class Trial:
    def __init__(self, plane: ControlPlane, client: Client, audit: Audit, nodes: int, run: Run) -> None:
        self._plane, self._client, self._audit, self._nodes, self._run = plane, client, audit, nodes, run

    async def measure(self) -> None:
        """A step that fails leaves its figures out, and the others go on."""
        if self._nodes == NODES:
            await self._step("kube-controller-manager fills its caches", self._baseline)
        self._operator = Operator(self._plane, self._client)
        try:
            if not await self._step("the operator's first pass", self._first_pass):
                return
            await self._step("at rest", self._rest)
            await self._step("one node's label changes", lambda: self._change("label", self._relabel))
            await self._step("one node's readiness changes", lambda: self._change("readiness", self._flip_readiness))
            if await self._step("a relist, with finished pods", self._relist_with_finished_pods):
                await self._step("a second start", self._start_again)
            if self._nodes == NODES:
                await self._step(f"{NEW_NODES} nodes join", self._add_nodes)
        finally:
            self._operator.process.stop()

    async def _step(self, title: str, work: Callable[[], Awaitable[object]]) -> bool:
        say(f"{self._nodes} nodes: {title}")
        try:
            async with asyncio.timeout(STEP_SECONDS):
                result = await work()
        except Exception as error:
            log = self._plane.directory / "operator.log"
            say(f"FAILED: {error!r}. The operator's log ends:\n{log.read_text()[-2000:]}")
            return False
        say(f"    {result}")
        return True

    async def _baseline(self) -> Cost:
        self._run.baseline = await controller_manager(self._plane, self._client)
        return self._run.baseline

    async def _first_pass(self) -> Cost:
        self._run.start = await self._operator.first_pass(self._nodes)
        return self._run.start

    async def _start_again(self) -> Cost:
        self._operator.process.stop()
        self._operator = Operator(self._plane, self._client)
        self._run.start_with_finished_pods = await self._operator.first_pass(self._nodes)
        return self._run.start_with_finished_pods

    async def _rest(self) -> str:
        await asyncio.sleep(COUNT_DELAY_SECONDS + 1)
        self._audit.begin()
        before = cpu_seconds(self._operator.process)
        await asyncio.sleep(REST_SECONDS)
        self._run.cpu_at_rest = (cpu_seconds(self._operator.process) - before) / REST_SECONDS
        self._run.writes_at_rest = len(writes := self._audit.writes())
        return f"{self._run.cpu_at_rest:.2%} of a core, writes: {writes}"

    async def _change(self, name: str, change: Callable[[int], Awaitable[None]]) -> str:
        """The median leaves out the timers that fire meanwhile."""
        self._audit.begin()
        spent = []
        for turn in range(CHANGES):
            before = cpu_seconds(self._operator.process)
            await change(turn)
            await asyncio.sleep(0.3)
            spent.append(cpu_seconds(self._operator.process) - before)
        cost = self._run.changes[name] = statistics.median(spent) * 1000, len(self._audit.writes()) / CHANGES
        return f"{cost[0]:.2f} ms of CPU and {cost[1]:g} writes each"

    async def _relabel(self, turn: int) -> None:
        changes = {"metadata": {"labels": {"example.com/turn": str(turn)}}}
        await self._client.request("PATCH", path_of(Node.KIND, "", objects.node_name(1)), None, changes, MERGE)

    async def _flip_readiness(self, turn: int) -> None:
        """It changes the stack's status and the budget."""
        ready = bool(turn % 2)
        changes = {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}}
        path = path_of(Node.KIND, "", objects.node_name(1), "status")
        await self._client.request("PATCH", path, None, changes, "application/strategic-merge-patch+json")
        await self._operator.shows(self._nodes, self._nodes - (not ready))

    async def _relist_with_finished_pods(self) -> str:
        """While the API server is down every Node and GPUNode gets a new version, and the finished pods arrive."""
        changed, finished = await model_objects(self._client, Node.KIND, GPUNode.KIND), await self._finished_pods()
        reconciles = (await self._operator.progress()).reconciles

        def restart() -> None:
            with self._plane.api_server_down():
                self._audit.begin()
                for model in (changed, *([pod] for pod in finished)):
                    multiply(self._plane, model, range(1, self._nodes))

        async def has_relisted() -> bool:
            sent = self._audit.requests()
            caches = (("nodes", "", ""), ("gpunodes", "", ""), ("pods", NAMESPACE, STACK))
            verbs = ([each.verb for each in sent if each[1:] == cache] for cache in caches)
            return all("list" in each and each[-1] == "watch" for each in verbs)

        await asyncio.to_thread(restart)
        await until(has_relisted, self._operator.process, 1)
        await self._operator.reconciled(reconciles + self._nodes - 1)
        self._run.peak_after_relist = peak_mebibytes(self._operator.process)
        return f"a peak of {self._run.peak_after_relist:.1f} MiB"

    async def _finished_pods(self) -> list[Manifest]:
        """Half are users' GPU pods, and half are operands that the kubelet has turned away."""
        operands, made = await self._operands(), []
        for index in range(FINISHED_PODS // self._nodes):
            name = f"failed-{index}-{MODEL}"
            manifest = _placed(operands[index % len(operands)] if index % 2 else objects.gpu_pod(name), name, MODEL)
            pod = (await self._client.create(Pod, manifest)).manifest()
            await set_status(self._client, pod, {"phase": "Failed", "reason": "Evicted", "message": "the disk is full"})
            made.append(pod)
        return made

    async def _operands(self) -> list[Manifest]:
        running = f"spec.nodeName={MODEL},status.phase=Running"
        return await raw_list(self._client, Pod.KIND, NAMESPACE, labelSelector=STACK, fieldSelector=running)

    async def _add_nodes(self) -> str:
        """They come up together, as a cloud adds them. This plays the DaemonSet controller and their kubelets."""
        operands = await self._operands()

        async def add(number: int) -> None:
            name = objects.node_name(number)

            async def is_labelled() -> bool:
                labels = (await self._client.get(Node, name)).metadata.labels
                return all(each["spec"]["nodeSelector"].items() <= labels.items() for each in operands)

            async def have_started() -> bool:
                return await run_pods(self._client, number, NAMESPACE) == len(operands)

            await join(self._client, number)
            await until(is_labelled, self._operator.process, 0.5)
            for index, each in enumerate(operands):
                await self._client.create(Pod, _placed(each, f"operand-{index}-{name}", name))
            await until(have_started, self._operator.process)

        self._audit.begin()
        await asyncio.gather(*map(add, range(self._nodes, self._nodes + NEW_NODES)))
        await self._operator.shows(self._nodes + NEW_NODES, self._nodes + NEW_NODES)
        await asyncio.sleep(COUNT_DELAY_SECONDS + 1)
        writes = Counter(each.resource for each in self._audit.writes())
        self._run.writes_for_a_new_node = writes.total() / NEW_NODES
        self._run.own_writes_for_a_new_node = (
            writes.total() - writes["gpustacks"] - writes["fleetpolicies"]
        ) / NEW_NODES
        return f"writes: {dict(writes)}"


def _placed(pod: Manifest, name: str, node: str) -> Manifest:
    kept = {key: pod["metadata"][key] for key in ("namespace", "labels", "ownerReferences") if key in pod["metadata"]}
    return {"metadata": kept | {"name": name}, "spec": pod["spec"] | {"nodeName": node, "affinity": None}}


def measure(nodes: int) -> Run:
    async def trial(plane: ControlPlane, audit: Audit) -> None:
        async with Client("bench", plane.kubeconfig) as client:
            await Trial(plane, client, audit, nodes, run).measure()

    run = Run()
    say(f"{nodes} nodes: filling the API server")
    try:
        with tempfile.TemporaryDirectory(prefix="gpufleet-scale-") as directory:
            audit = Audit(Path(directory))
            with fleet(Path(directory), nodes, audit.flags) as plane:
                asyncio.run(trial(plane, audit))
    except Exception:
        say(f"FAILED: {traceback.format_exc()}")
    return run


def figures(small: Run, large: Run) -> list[Figure]:
    return [
        Figure(
            "peak MiB with a relist, to the controller manager's",
            large.peak_after_relist,
            large.baseline.peak_mebibytes,
            0.3,
        ),
        Figure("peak MiB with a relist", large.peak_after_relist, 0, 230, absolute=True),
        Figure(
            "CPU s to a first pass, to the controller manager's", large.start.cpu_seconds, large.baseline.cpu_seconds, 1
        ),
        Figure("writes for a new node", large.writes_for_a_new_node, 0, 2, absolute=True),
        Figure(
            "the same without the stack's and policy's status", large.own_writes_for_a_new_node, 0, 2, absolute=True
        ),
        Figure("writes at rest, but for the Lease", large.writes_at_rest + small.writes_at_rest, 0, 0, absolute=True),
        Figure("CPU % at rest, to a tenth's", large.cpu_at_rest * 100, small.cpu_at_rest * 100, None),
        *(
            Figure(f"{unit} for a node's {change}, to a tenth's", costs[index], small.changes[change][index], target)
            for change, costs in large.changes.items()
            for index, (unit, target) in enumerate((("CPU ms", NOISE), ("writes", 1)))
        ),
        Figure("CPU s to a first pass, to a tenth's", large.start.cpu_seconds, small.start.cpu_seconds, 10),
        Figure("seconds to a first pass, to a tenth's", large.start.seconds, small.start.seconds, 10),
        Figure("peak MiB with a relist, to a tenth's", large.peak_after_relist, small.peak_after_relist, 10),
        *(
            Figure(
                f"peak MiB with finished pods, to none ({size})",
                each.start_with_finished_pods.peak_mebibytes,
                each.start.peak_mebibytes,
                1.1,
            )
            for size, each in (("all", large), ("a tenth", small))
        ),
    ]


def main() -> None:
    every = figures(measure(NODES // 10), measure(NODES))
    missing = [each.name for each in every if isnan(each.ours + each.baseline)]
    print_figures([each for each in every if each.name not in missing])
    if missing:
        sys.exit(f"not measured: {'; '.join(missing)}")
