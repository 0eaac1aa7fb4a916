"""The hub's database as its features see it: a transaction is a plain function that takes a connection."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import sqlalchemy as sql
import structlog
from asyncpg import InterfaceError, PostgresError

from gpufleet.support.clock import wait_at_most

P = ParamSpec("P")
T = TypeVar("T")

UNAVAILABLE = (sql.exc.DBAPIError, sql.exc.TimeoutError, PostgresError, InterfaceError, OSError)

metadata = sql.MetaData()

_log = structlog.get_logger()


class Packed(sql.TypeDecorator[Any]):
    """A column that stores a typed value as JSON text."""

    impl = sql.Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self._decoder = msgspec.json.Decoder(shape)

    def process_bind_param(self, value: Any, dialect: sql.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: sql.Dialect) -> Any:
        return None if value is None else self._decoder.decode(value)


class Database(ABC):
    async def read(self, work: Callable[Concatenate[sql.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda db: work(db, *args, **kwargs), writes=False)

    async def write(self, work: Callable[Concatenate[sql.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `work` in one transaction. Only one replica writes at a time, so what it reads stays true."""
        return await self._run(lambda db: work(db, *args, **kwargs), writes=True)

    @abstractmethod
    async def _run(self, work: Callable[[sql.Connection], T], *, writes: bool) -> T: ...

    @abstractmethod
    async def erase_deleted(self) -> None:
        """Removes deleted and overwritten data from the database's files, as far as the hub can."""

    @abstractmethod
    async def close(self) -> None: ...


def cause(error: BaseException) -> str:
    """Describes an error in one line, without the statement or the row, which may hold credentials."""
    return str(getattr(error, "orig", error)).partition("\n")[0] or type(error).__name__


async def repeat(work: Callable[[], Awaitable[None]], wanted: asyncio.Event, seconds: float) -> None:
    """Runs `work` whenever `wanted` is set, and at least every `seconds`. It retries through an outage."""
    while True:
        wanted.clear()
        try:
            await work()
        except UNAVAILABLE as error:
            _log.warning("will try again", work=work.__name__.strip("_"), cause=cause(error))
            await asyncio.sleep(0.5)
            continue
        await wait_at_most(seconds, wanted.wait())
