"""One run: the work, the disturbances and the checks, side by side."""

import asyncio
import random
import time

from tests.chaos import checks, collectors, workloads
from tests.chaos.api import PATIENCE
from tests.chaos.disturbances import Disturber
from tests.chaos.schedule import ROUND_SECONDS, schedule
from tests.support import eventually

CHECK_SECONDS = 10


class Run:
    def __init__(self, cluster, seed, seconds):
        self.disturber = Disturber(cluster)
        self._cluster, self._seed, self._seconds = cluster, seed, seconds
        self._outcomes = dict.fromkeys(schedule(seed, seconds), "not begun")
        self._stop = asyncio.Event()

    def __str__(self):
        steps = (f"{step}: {outcome}" for step, outcome in self._outcomes.items())
        return "\n".join([f"--chaos-seed={self._seed} --chaos-seconds={self._seconds}", *steps])

    async def play(self):
        """Returns when every disturbance is over and all work has ended. Fails at the first violation."""
        self._began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            checking = tasks.create_task(self._keep_checking())
            jobs = enumerate(workloads.jobs(self._cluster, reboots=self._seconds > ROUND_SECONDS))
            working = [tasks.create_task(self._repeat(number, *job)) for number, job in jobs]
            await asyncio.wait([tasks.create_task(self._disturb(step)) for step in self._outcomes])
            await eventually(self._has_progressed, PATIENCE)
            self._stop.set()
            await asyncio.wait(working)
            checking.cancel()
        await check(self._cluster)

    async def _repeat(self, number, job, *arguments):
        work = workloads.Work(self._cluster, random.Random(f"{self._seed}/{number}"), self._stop)
        while not self._stop.is_set():
            await job(work, *arguments)

    async def _disturb(self, step):
        await asyncio.sleep(step.at)
        self._outcomes[step] = "begun"
        outcome = await self.disturber.do(step)
        self._outcomes[step] = f"{outcome}; over at {time.monotonic() - self._began:.1f} s"

    async def _has_progressed(self):
        await collectors.gather(self._cluster)
        lacking = checks.lack_of_progress(self._cluster.evidence)
        await asyncio.sleep(1 if lacking else 0)
        assert not lacking, f"it never happened that {'; '.join(lacking)}"
        return True

    async def _keep_checking(self):
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await check(self._cluster)


async def check(cluster):
    """Judges only the revisions that every watch has reached, or one that lags would look like a violation."""
    revision = await cluster.history.catch_up()
    await collectors.gather(cluster)
    found = checks.violations(cluster.evidence.up_to(revision))
    assert not found, "\n".join(found)
