"""The registry's work between calls: waking hosts whose roster has changed, and forgetting what is old."""

import asyncio
import time

import sqlalchemy as sql

from gpufleet.pool.hub import hosts, tokens
from gpufleet.support.clock import wait_at_most
from gpufleet.support.webapi.database import Database, repeat

# How soon a host learns of what another replica did.
POLL_SECONDS = 0.5
FORGET_SECONDS = 600


class Upkeep:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.rosters_changed = asyncio.Event()
        self._waiting: dict[asyncio.Event, tuple[str, int]] = {}

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(repeat(self._wake, self.rosters_changed, POLL_SECONDS))
                tasks.create_task(repeat(self._forget, asyncio.Event(), FORGET_SECONDS))
        finally:
            for woken in self._waiting:
                woken.set()

    async def wait(self, host_digest: str, revision: int, seconds: float) -> None:
        """Until that host's roster has another revision, or the host is gone."""
        woken = asyncio.Event()
        self._waiting[woken] = (host_digest, revision)
        try:
            await wait_at_most(seconds, woken.wait())
        finally:
            del self._waiting[woken]

    async def _wake(self) -> None:
        if waiting := dict(self._waiting):
            current = await self.database.read(hosts.revisions)
            for woken, (host_digest, revision) in waiting.items():
                if current.get(host_digest) != revision:
                    woken.set()

    async def _forget(self) -> None:
        await self.database.write(forget, time.time())


def forget(db: sql.Connection, now: float) -> None:
    hosts.forget_silent(db, now)
    tokens.forget_old(db, now)
