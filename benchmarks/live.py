"""The operator on a busy fleet of 5,000 nodes, beside kube-controller-manager. NODES and FAULTS make it smaller."""

import asyncio
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks import fleet_objects as objects
from benchmarks.fleet import ROOT, STACK, fleet
from benchmarks.observed import Operator, controller_manager, cpu_seconds, peak_mebibytes, resident_mebibytes, until
from benchmarks.played_nodes import PlayedNodes
from benchmarks.report import Figure, print_figures, say
from gpufleet.api.checks import GPUCheck
from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy
from gpufleet.api.nodehold import NodeHold, Priority
from gpufleet.api.stack.resource import GPUStack
from gpufleet.kube.client import Client
from gpufleet_lab.control_plane import ControlPlane

NODES = int(os.environ.get("NODES", "5000"))
# On the quiet fleet, and as many again on the busy one.
FAULTS = int(os.environ.get("FAULTS", "100"))
FAULT_SECONDS = 2
PODS_A_SECOND = 10
# Each replaces one pod at a time.
USERS = 4
# The kubelet's default nodeStatusReportFrequency.
REPORT_SECONDS = 300
SCRAPE_SECONDS = 30
# A played node takes about a minute. So as many finish each second as with a budget of 10% and real nodes' ten minutes.
WAVE = "1%"
# What resident memory may differ by between two readings, without anything having grown.
NOISE = 1.02
STEP_SECONDS = 600


class Phase(NamedTuple):
    """Each list has a value for each fault."""

    seconds_to_hold: list[float]
    seconds_to_write: list[float]
    mebibytes: list[float]
    cores: float
    # By kind of event, such as "pods started".
    rates: dict[str, float]


class Trial:
    def __init__(self, client: Client, operator: Operator) -> None:
        self._client, self._operator = client, operator
        self.nodes = PlayedNodes(client, NODES)
        self.nodes.holds.subscribe(self._hold_changed)
        self._reported_at: dict[str, float] = {}
        self._seconds_to_hold: list[float] = []

    def _hold_changed(self, _: NodeHold | None, hold: NodeHold | None) -> None:
        if hold and hold.spec.priority is Priority.REPAIR and hold.spec.node in self._reported_at:
            self._seconds_to_hold.append(time.monotonic() - self._reported_at.pop(hold.spec.node))

    async def phase(self) -> Phase:
        """Causes the faults, and measures until the last has its hold."""
        process, self._seconds_to_hold, writes, mebibytes = self._operator.process, [], [], []
        started, cpu, done = time.monotonic(), cpu_seconds(process), Counter(self.nodes.done)

        async def have_holds() -> bool:
            return not self._reported_at

        for turn in range(FAULTS):
            await asyncio.sleep(started + turn * FAULT_SECONDS - time.monotonic())
            writes.append(await self.nodes.fail_a_gpu(lambda node: self._reported_at.update({node: time.monotonic()})))
            mebibytes.append(resident_mebibytes(process))
        await until(have_holds, process)
        seconds = time.monotonic() - started
        rates = {kind: count / seconds for kind, count in (self.nodes.done - done).items()}
        return Phase(self._seconds_to_hold, writes, mebibytes, (cpu_seconds(process) - cpu) / seconds, rates)

    async def finish_repairs(self) -> None:
        async def are_repaired() -> bool:
            return self.nodes.done["repairs"] == self.nodes.done["faults"]

        await until(are_repaired, self._operator.process)

    async def start_rollout(self) -> None:
        """Returns when the canary has passed, and the first wave has loaded a driver."""
        # The new driver's image is in no registry, and the benchmark's faults are not its doing.
        upgrade = {"verifyImages": False, "maxParallel": WAVE, "maxFailures": "100%"}
        changes = {"spec": {"nvidia": {"driver": {"version": "595.91.08"}}, "upgrade": upgrade}}
        await self._client.patch(await self._client.get(GPUStack, STACK), changes)

        async def is_past_the_canary() -> bool:
            return self.nodes.done["drivers loaded"] > 1

        await until(is_past_the_canary, self._operator.process)


async def turn_features_on(client: Client) -> None:
    """Budgets by rack, a maintenance window that is always open, and active checks with a schedule."""
    budgets = [{"topologyKey": "example.com/rack", "maxUnavailable": 4}, {"priorities": ["Rollout"]}]
    budgets[1]["maxUnavailable"] = "8%"
    windows = [{"priorities": ["Rollout"], "schedule": "0 * * * *", "durationSeconds": 7200}]
    spec = {"budgets": budgets, "windows": windows, "allowEviction": {"emptyDir": True}}
    await client.patch(await client.get(FleetPolicy, POLICY_NAME), {"spec": spec})
    await client.create(GPUCheck, yaml.safe_load((ROOT / "examples/gpu-check.yaml").read_text()))


@asynccontextmanager
async def repeating(*tasks: tuple[float, Callable[[int], Awaitable[object]]]) -> AsyncIterator[None]:
    """Calls each function at its interval, or as often as the API server allows."""

    async def repeat(seconds: float, work: Callable[[int], Awaitable[object]]) -> None:
        due = time.monotonic()
        for turn in itertools.count():
            await work(turn)
            # A short delay is made up for, and a long one causes no burst.
            due = max(due + seconds, time.monotonic() - 1)
            await asyncio.sleep(due - time.monotonic())

    async with asyncio.TaskGroup() as group:
        running = [group.create_task(repeat(*task)) for task in tasks]
        yield
        for task in running:
            task.cancel()


async def step(title: str, work: Awaitable[object]) -> object:
    say(title)
    async with asyncio.timeout(STEP_SECONDS + FAULTS * FAULT_SECONDS):
        return await work


def _milliseconds(seconds: list[float], percentile: int) -> float:
    return statistics.quantiles(seconds, n=100, method="inclusive")[percentile - 1] * 1000


async def measure(plane: ControlPlane) -> list[Figure]:
    async with Client("bench", plane.kubeconfig) as client:
        baseline = await step("kube-controller-manager fills its caches", controller_manager(plane, client))
        await turn_features_on(client)
        await PlayedNodes(client, NODES).share_gpus(objects.node_name(0))
        operator = Operator(plane, client)
        try:
            first_pass = await step("the operator's first pass", operator.first_pass(NODES))
            quiet, busy = await _phases(Trial(client, operator), operator)
            peak = peak_mebibytes(operator.process)
        finally:
            operator.process.stop()
    quarter = FAULTS // 4
    return [
        Figure("peak MiB", peak, 0, 170, absolute=True),
        Figure("peak MiB, to the controller manager's", peak, baseline.peak_mebibytes, 0.08),
        Figure(
            "MiB in the last quarter, to the first",
            max(busy.mebibytes[-quarter:]),
            max(busy.mebibytes[:quarter]),
            NOISE,
        ),
        Figure("cores, to the quiet fleet's", busy.cores, quiet.cores, 0.3, absolute=True),
        Figure("CPU s to a first pass, to the controller manager's", first_pass.cpu_seconds, baseline.cpu_seconds, 0.5),
        *(
            Figure(
                f"ms {what}, p{percentile}, to the quiet fleet's",
                *(_milliseconds(getattr(phase, times), percentile) for phase in (busy, quiet)),
                2 if (times, percentile) == ("seconds_to_hold", 99) else None,
            )
            for what, times in (("from a fault to its hold", "seconds_to_hold"), ("for a write", "seconds_to_write"))
            for percentile in (50, 99)
        ),
        *(Figure(f"{kind} a second", rate, 0, None) for kind, rate in sorted(busy.rates.items())),
    ]


async def _phases(trial: Trial, operator: Operator) -> tuple[Phase, Phase]:
    nodes, started = trial.nodes, asyncio.Event()
    async with repeating((0, lambda _: nodes.run(started)), (SCRAPE_SECONDS, lambda _: operator.progress())):
        await started.wait()
        quiet = await step("faults on a quiet fleet", trial.phase())
        await step("their repairs end", trial.finish_repairs())
        await step("a driver rollout starts", trial.start_rollout())
        users = [(USERS / PODS_A_SECOND, nodes.replace_a_pod)] * USERS
        async with repeating((REPORT_SECONDS / NODES, nodes.report_status), *users):
            busy = await step("faults on a busy fleet", trial.phase())
            await step("their repairs end", trial.finish_repairs())
    return quiet, busy


def main() -> None:
    say(f"{NODES} nodes: filling the API server")
    with tempfile.TemporaryDirectory(prefix="gpufleet-live-") as directory, fleet(Path(directory), NODES) as plane:
        print_figures(asyncio.run(measure(plane)))
