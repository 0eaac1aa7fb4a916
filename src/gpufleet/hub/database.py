"""SQLite or PostgreSQL, behind transactions that are plain functions."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from asyncpg import InterfaceError, PostgresError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from gpufleet.api.errors import FleetError, InputError

P = ParamSpec("P")
T = TypeVar("T")

UNAVAILABLE = (sql.exc.DBAPIError, sql.exc.TimeoutError, PostgresError, InterfaceError, OSError)
_WRITER_LOCK = 0x6770_7566_6C65_6574

metadata = sql.MetaData()


class Packed(sql.TypeDecorator[Any]):
    """A typed value, kept as JSON text."""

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


class Database:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._turn = asyncio.Lock()

    async def read(self, work: Callable[Concatenate[sql.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._engine.connect() as connection:
            return await connection.run_sync(work, *args, **kwargs)

    async def write(self, work: Callable[Concatenate[sql.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """All or nothing, and alone among all replicas, so what `work` has read stays true until it commits."""
        async with self._turn, self._engine.begin() as connection:
            sqlite = connection.dialect.name == "sqlite"
            await connection.exec_driver_sql(
                "BEGIN IMMEDIATE" if sqlite else f"SELECT pg_advisory_xact_lock({_WRITER_LOCK})"
            )
            return await connection.run_sync(work, *args, **kwargs)


@asynccontextmanager
async def open_database(url: str | None, directory: Path) -> AsyncIterator[Database]:
    """PostgreSQL at `url`, or else SQLite in `directory`, brought up to the current schema."""
    engine = _postgresql(url) if url else _sqlite(directory)
    try:
        database = Database(engine)
        try:
            await database.write(_migrate)
        except CommandError as error:
            raise FleetError(f"the database was written by a newer gpufleet: {error}") from None
        except UNAVAILABLE as error:
            raise FleetError(f"cannot open the database: {cause(error)}") from None
        yield database
    finally:
        await engine.dispose()


def cause(error: BaseException) -> str:
    """One line, without the statement or the row, which may hold credentials."""
    return str(getattr(error, "orig", error)).partition("\n")[0] or type(error).__name__


def _sqlite(directory: Path) -> AsyncEngine:
    file = directory / "hub.db"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not file.exists():
            os.close(os.open(file, os.O_CREAT, 0o600))
    except OSError as error:
        raise InputError(f"cannot keep state in {directory}: {error.strerror}") from None
    engine = create_async_engine(
        sql.URL.create("sqlite+aiosqlite", database=str(file)),
        hide_parameters=True,
        max_overflow=0,
        connect_args={"timeout": 30, "isolation_level": None},
    )

    @sql.event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.cursor().execute(f"PRAGMA {pragma}")

    return engine


def _postgresql(url: str) -> AsyncEngine:
    if not url.startswith(("postgresql://", "postgres://")):
        raise InputError("the database's URL must look like postgresql://USER:PASSWORD@HOST/NAME")
    # asyncpg reads the URL itself, as it knows libpq's options. The timeout frees the lock of a replica that froze.
    options = {
        "dsn": url.strip(),
        "timeout": 10,
        "command_timeout": 60,
        "server_settings": {"idle_in_transaction_session_timeout": "30s"},
    }
    return create_async_engine("postgresql+asyncpg://", hide_parameters=True, max_overflow=0, connect_args=options)


def _migrate(connection: sql.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "gpufleet.hub:migrations")
    command.upgrade(config, "head")
