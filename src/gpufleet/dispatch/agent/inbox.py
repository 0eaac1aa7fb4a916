"""Messages that the agent has received and may not yet delete."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

import structlog

from gpufleet.api.errors import FleetError
from gpufleet.api.workload import WorkloadRequestSpec

_log = structlog.get_logger()


class QueueError(FleetError):
    pass


@dataclass(frozen=True)
class Delivery:
    """One receipt of a message. Its calls raise QueueError."""

    body: bytes = field(repr=False)
    sent_at: datetime
    delete: Callable[[], Awaitable[None]]
    release: Callable[[], Awaitable[None]]  # to be received again in a few seconds
    extend: Callable[[], Awaitable[None]]


async def at_best(call: Callable[[], Awaitable[None]]) -> None:
    """If a queue does not hear of it, the message only arrives again."""
    try:
        await call()
    except QueueError as error:
        _log.warning("cannot answer the queue", error=str(error))


class Inbox:
    """By the name of each message's WorkloadRequest."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[WorkloadRequestSpec, list[Delivery]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def specs(self) -> Iterator[tuple[str, WorkloadRequestSpec]]:
        return ((name, spec) for name, (spec, _) in self._held.items())

    def body(self, name: str) -> bytes | None:
        return self._held[name][1][0].body if name in self._held else None

    def hold(self, name: str, spec: WorkloadRequestSpec, delivery: Delivery) -> None:
        self._held.setdefault(name, (spec, []))[1].append(delivery)

    def drop(self, name: str) -> list[Delivery]:
        return self._held.pop(name)[1] if name in self._held else []

    async def settle(self, name: str) -> None:
        for delivery in self.drop(name):
            await at_best(delivery.delete)

    async def keep_invisible(self, period: float) -> None:
        while True:
            await asyncio.sleep(period)
            await asyncio.gather(*(at_best(each.extend) for _, held in self._held.values() for each in held))
