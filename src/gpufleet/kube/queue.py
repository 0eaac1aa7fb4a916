"""A queue of keys to work on."""

import asyncio

from gpufleet.kube.backoff import backoff_seconds


class WorkQueue:
    """First in, first out. A key waits at most once, and no two workers have it at the same time."""

    def __init__(self, max_backoff_seconds: float = 60) -> None:
        self._max_backoff_seconds = max_backoff_seconds
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._in_hand: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._in_hand:
                self._ready.put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Of two delays for one key, the one that ends first counts."""
        loop = asyncio.get_running_loop()
        when = loop.time() + seconds
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self.add, key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._in_hand.add(key)
        return key

    def done(self, key: str, *, failed: bool = False) -> None:
        """Hands a key back. One that failed returns after a delay that doubles until it succeeds."""
        self._in_hand.remove(key)
        if failed:
            self._failures[key] = self._failures.get(key, 0) + 1
            self.add_after(key, backoff_seconds(self._failures[key], self._max_backoff_seconds))
        else:
            self._failures.pop(key, None)
        if key in self._wanted:
            self._ready.put_nowait(key)
