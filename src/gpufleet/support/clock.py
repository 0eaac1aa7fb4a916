"""The time, and timers. Controllers are given a clock, so that a test can skip a wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def time(self) -> float:
        """Returns the seconds since 1970."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def now(self) -> datetime:
        """Returns the time in whole seconds, as the API server stores it."""
        return datetime.fromtimestamp(int(self.time()), UTC)

    def seconds_since(self, moment: datetime | None) -> float:
        return (self.now() - moment).total_seconds() if moment else 0.0


SYSTEM_CLOCK = Clock()


async def wait_at_most(seconds: float, awaitable: Awaitable[object]) -> None:
    """Waits for something that need not happen, such as an event that would end a pause early."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable
