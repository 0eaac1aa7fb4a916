"""One run: the work, the disturbances and the checks, side by side."""

import asyncio
import math
import random
import time
from contextlib import nullcontext
from dataclasses import replace

from tests.chaos import checks, collectors, long_checks, long_workloads, workloads
from tests.chaos.api import PATIENCE
from tests.chaos.disturbances import USER_SECONDS, Disturber
from tests.chaos.schedule import ROUND_SECONDS, is_long, schedule
from tests.support import eventually

# Each check goes through the whole history, so a long run checks less often.
CHECK_SECONDS, LONG_CHECK_SECONDS = 10, 40
# A long run has many more kills, and a kill that waits for a pod delays its round.
LONG_USER_SECONDS = 10


class Run:
    def __init__(self, cluster, seed, seconds):
        self._cluster, self._seed, self._seconds = cluster, seed, seconds
        self._stop, self._drains, self._is_long = asyncio.Event(), workloads.Drains(), is_long(seconds)
        self.disturber = Disturber(cluster, LONG_USER_SECONDS if self._is_long else USER_SECONDS)
        # By the round's number and the step.
        self._outcomes = {}
        # Once time is up: the kinds of work that have yet to happen.
        self._lacking = []

    def __str__(self):
        steps = (f"round {number}, {step}: {outcome}" for (number, step), outcome in self._outcomes.items())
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
            await self._play_rounds()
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
            while self._is_too_late_for(job) and not self._stop.is_set():
                await asyncio.sleep(1)

    def _is_too_late_for(self, job):
        """A kind of work that is lacking may need another repair or upgrade, but never another power cycle."""
        if not self._is_long or (self._lacking and job is not long_workloads.LongWork.power_cycle):
            return False
        return self._time_left < long_workloads.SECONDS_NEEDED.get(job, -math.inf)

    @property
    def _elapsed(self):
        return time.monotonic() - self._began

    @property
    def _time_left(self):
        return self._seconds - self._elapsed

    async def _play_rounds(self):
        """A round that overruns is followed by as long a rest. On a busy machine the operator would else never lead."""
        async with asyncio.TaskGroup() as tasks:
            for number, steps in enumerate(schedule(self._seed, self._seconds), 1):
                due = self._elapsed + ROUND_SECONDS
                playing = {step: tasks.create_task(self._disturb(number, step)) for step in steps}
                await asyncio.wait([task for step, task in playing.items() if step.verb != "stall"])
                if not self._is_long or self._time_left <= 0:
                    break
                await self.disturber.until_an_operator_leads()
                await asyncio.sleep(min(abs(due - self._elapsed), self._time_left))

    async def _disturb(self, number, step):
        if number > 1:
            if step.at > self._time_left:
                await asyncio.sleep(self._time_left)
                return
            step = step._replace(seconds=min(step.seconds, self._time_left - step.at))
        await asyncio.sleep(step.at)
        self._outcomes[number, step] = "begun"
        outcome = await self.disturber.do(step)
        self._outcomes[number, step] = f"{outcome}; over at {self._elapsed:.1f} s"

    async def _has_progressed(self):
        await collectors.gather(self._cluster)
        lacking = checks.lack_of_progress(self._cluster.evidence)
        self._lacking = lacking = lacking + [kind for kind, count in self._tally().items() if not count]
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
