"""One run: the work, the disturbances and the checks, side by side."""

import asyncio
import math
import random
import time
from contextlib import nullcontext
from dataclasses import replace

from tests.chaos import checks, collectors, long_checks, long_workloads, workloads
from tests.chaos.api import PATIENCE
from tests.chaos.disturbances import Disturber
from tests.chaos.schedule import is_long, schedule
from tests.support import eventually

# Each check goes through the whole history, so a long run checks less often.
CHECK_SECONDS, LONG_CHECK_SECONDS = 10, 40


class Run:
    def __init__(self, cluster, seed, seconds):
        self.disturber = Disturber(cluster)
        self._cluster, self._seed, self._seconds = cluster, seed, seconds
        self._outcomes = dict.fromkeys(schedule(seed, seconds), "not begun")
        self._stop, self._drains, self._is_long = asyncio.Event(), workloads.Drains(), is_long(seconds)

    def __str__(self):
        steps = (f"{step}: {outcome}" for step, outcome in self._outcomes.items())
        tally = (f"{count} times {kind}" for kind, count in self._tally().items())
        return "\n".join([*steps, *tally, f"--chaos-seed={self._seed} --chaos-seconds={self._seconds}"])

    def _tally(self):
        return long_checks.tally(self._cluster.evidence) if self._is_long else {}

    async def play(self):
        """Returns when every disturbance is over and all work has ended. Fails at the first violation."""
        jobs, setting = workloads.jobs(self._cluster, reboots=self._is_long), nullcontext()
        if self._is_long:
            jobs, setting = jobs + long_workloads.jobs(self._cluster), long_workloads.configured(self._cluster)
        async with setting, asyncio.TaskGroup() as tasks:
            self._began = time.monotonic()
            checking = tasks.create_task(self._keep_checking())
            working = [tasks.create_task(self._repeat(number, *job)) for number, job in enumerate(jobs)]
            if self._is_long:
                asyncio.get_running_loop().call_later(self._seconds, setattr, self.disturber, "time_is_up", True)
            await asyncio.wait([tasks.create_task(self._disturb(step)) for step in self._outcomes])
            await eventually(self._has_progressed, PATIENCE)
            self._stop.set()
            await asyncio.wait(working)
            checking.cancel()
        await check(self._cluster)

    async def _repeat(self, number, job, *arguments):
        chance = random.Random(f"{self._seed}/{number}")
        work = long_workloads.LongWork(self._cluster, chance, self._stop, self._drains)
        while not self._stop.is_set():
            await job(work, *arguments)
            if self._is_long and self._seconds - self._elapsed < long_workloads.SECONDS_NEEDED.get(job, -math.inf):
                await self._stop.wait()

    @property
    def _elapsed(self):
        return time.monotonic() - self._began

    async def _disturb(self, step):
        await asyncio.sleep(step.at)
        self._outcomes[step] = "begun"
        outcome = await self.disturber.do(step)
        self._outcomes[step] = f"{outcome}; over at {self._elapsed:.1f} s" if outcome else "dropped, as time was up"

    async def _has_progressed(self):
        await collectors.gather(self._cluster)
        lacking = checks.lack_of_progress(self._cluster.evidence)
        lacking += [kind for kind, count in self._tally().items() if not count]
        await asyncio.sleep((10 if self._is_long else 1) if lacking else 0)
        assert not lacking, f"it never happened that {'; '.join(lacking)}"
        return True

    async def _keep_checking(self):
        while True:
            await asyncio.sleep(LONG_CHECK_SECONDS if self._is_long else CHECK_SECONDS)
            await check(self._cluster)
            if self._is_long:
                print(f"at {self._elapsed:6.1f} s: no violation; the slow kinds of work: {[*self._tally().values()]}")


async def check(cluster):
    """Judges only the revisions that every watch has reached, or one that lags would look like a violation."""
    await collectors.gather(cluster)
    # No beat may be newer than the revisions, which have the check that let its pod start.
    evidence = replace(cluster.evidence)
    found = checks.violations(evidence.up_to(await cluster.history.catch_up()))
    assert not found, "\n".join(found)
