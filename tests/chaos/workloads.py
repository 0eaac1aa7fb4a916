"""The work that goes on during a run. Each job does one piece and waits for its end, so a piece that sticks fails."""

import asyncio
import contextlib
import time

from tests.chaos import pods
from tests.chaos.api import manifest, until
from tests.chaos.cluster import DRIVERS, STACK
from tests.chaos.evidence import dig
from tests.support import unique


class Drains:
    """Keeps drains apart from a hang. One that needs a dead node's pod to end would keep its place in the budget."""

    def __init__(self):
        self.under_way = 0
        self.barred_nodes = set()

    @contextlib.asynccontextmanager
    async def of(self, *nodes):
        # The work that has barred them has deadlines of its own.
        while not self.barred_nodes.isdisjoint(nodes):
            await asyncio.sleep(0.5)
        self.under_way += 1
        yield
        self.under_way -= 1


class Work:
    def __init__(self, cluster, chance, stop, drains):
        self._cluster, self._history, self._chance, self._stop = cluster, cluster.history, chance, stop
        self._drains = drains

    async def _rest(self, least, most):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._chance.uniform(least, most)):
                await self._stop.wait()

    def _pick_gpu(self):
        node, machine = self._chance.choice(sorted(self._cluster.machines.items()))
        index = self._chance.randrange(len(machine.cards))
        return node, index, machine.cards[index].pci

    async def _keep(self, pod, seconds, *, force=False, may_start=lambda: True):
        """Until it has run for `seconds`, is evicted or can no longer start, or the run ends."""
        name = pod["metadata"]["name"]
        await self._cluster.create(pod)
        ends_at = None
        while (phase := self._cluster.phase(name)) and not self._stop.is_set():
            if phase == "Pending" and not may_start():
                break
            if phase != "Pending" and time.monotonic() > (ends_at := ends_at or time.monotonic() + seconds):
                break
            await asyncio.sleep(0.1)
        await self._cluster.remove_pod(name, force=force)

    async def brief_claim(self, make_pod):
        seconds, force = self._chance.uniform(1, 5), self._chance.random() < 0.4
        await self._keep(make_pod(unique("brief")), seconds, force=force)

    async def lasting_claim(self, make_pod):
        await self._keep(make_pod(unique("lasting")), float("inf"))

    async def bystander(self, node):
        await self._keep(pods.bystander(unique("bystander"), node), float("inf"))

    async def lasting_job(self):
        await self._keep(pods.on_slurm(unique("lasting-job")), float("inf"))

    async def finishing_job(self):
        name = unique("job")
        await self._cluster.create(pods.on_slurm(name, self._chance.randrange(4)))
        await until(f"pod {name} to end", lambda: self._cluster.phase(name) not in ("Pending", "Running"))
        await self._cluster.remove_pod(name)
        await self._rest(0, 2)

    async def cancelled_job(self):
        """Deleted at any point of its submission."""
        name = unique("cancelled-job")
        await self._cluster.create(pods.on_slurm(name))
        await asyncio.sleep(self._chance.choice((0, 0.05, 0.2, 1, 4)))
        await self._cluster.remove_pod(name, force=self._chance.random() < 0.5)
        await self._rest(1, 5)

    async def fault(self, share_of_reboots):
        node, index, pci = self._pick_gpu()
        kind, cure = ("lost", "reboot") if self._chance.random() < share_of_reboots else ("xid", f"reset {pci}")
        async with self._drains.of(node):
            repaired = self._watch_repairs(node)
            self._cluster.evidence.called_for[node][cure] += 1
            self._cluster.machines[node].fault(index, kind)
            await until(f"the repair of {pci} on {node}", lambda: pci in repaired())
        await self._rest(2, 10)

    def _watch_repairs(self, node):
        """Returns a function that lists the node's GPUs whose repair has opened from now on, and has succeeded."""
        earlier = {each["metadata"]["uid"] for each in self._history.all("GPURepair")}
        return lambda: [
            each["spec"]["pci"]
            for each in self._history.all("GPURepair")
            if each["metadata"]["uid"] not in earlier
            if (each["spec"]["node"], dig(each, "status.phase")) == (node, "Succeeded")
        ]

    async def hold(self):
        node, _, pci = self._pick_gpu()
        scope = self._chance.choice(({"scope": "Close"}, {"scope": "GPUs"}, {"scope": "Devices", "devices": [pci]}))
        async with self._drains.of(node), self._held(node, **scope):
            await self._rest(0, 2)
        await self._rest(10, 30)

    @contextlib.asynccontextmanager
    async def _held(self, node, **scope):
        name = unique("manual")
        await self._cluster.create(manifest("NodeHold", name, {"node": node, "owner": "a person", **scope}))
        await until(f"hold {name}", lambda: dig(self._history.get("NodeHold", name), "status.phase") == "Ready")
        yield
        await self._cluster.api.delete("NodeHold", name)

    async def upgrade(self):
        async with self._drains.of(*self._cluster.machines):
            await self._change_driver()
        await self._rest(30, 90)

    async def _change_driver(self):
        [version] = set(DRIVERS) - {dig(self._history.get("GPUStack", STACK), "spec.nvidia.driver.version")}
        for node in self._cluster.machines:
            self._cluster.evidence.called_for[node][f"load {version}"] += 1
        stack = await self._cluster.api.patch("GPUStack", STACK, {"spec": {"nvidia": {"driver": {"version": version}}}})
        await until(f"driver {version}", lambda: self._cluster.stack_is_current(stack["metadata"]["generation"]))


def jobs(cluster, *, reboots):
    """Each as a method of Work and its arguments. There are more pods than GPUs, so one always waits for the next."""
    claims = (Work.lasting_claim, Work.brief_claim, Work.brief_claim)
    return [
        *((job, make_pod) for job in claims for make_pod in (pods.on_a_gpu, cluster.pooled_pod)),
        *((Work.bystander, node) for node in cluster.machines),
        *((job,) for job in (Work.lasting_job, Work.finishing_job, Work.cancelled_job)),
        (Work.fault, 0.3 if reboots else 0),
        (Work.hold,),
        (Work.upgrade,),
    ]
