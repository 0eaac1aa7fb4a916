"""`gpufleet hub`, and the commands that manage its tokens and clusters."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gpufleet.api.errors import FleetError, InputError
from gpufleet.cli.dispatch import parse_duration
from gpufleet.cli.output import Format, Output, print_table, report
from gpufleet.cli.process_options import Level, LogLevel
from gpufleet.files import read_text

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

commands = typer.Typer()
app = typer.Typer()
token = typer.Typer(no_args_is_help=True, help="Manage tokens, directly in the hub's database.")
cluster = typer.Typer(no_args_is_help=True, help="Manage clusters, directly in the hub's database.")
commands.add_typer(app, name="hub")
app.add_typer(token, name="token")
app.add_typer(cluster, name="cluster")

_EXTRA = ("alembic", "asyncpg", "greenlet", "jwt", "nats", "sqlalchemy")
_STATE = Path("~/.local/state/gpufleet/hub")

State = Annotated[Path, typer.Option(envvar="GPUFLEET_HUB_STATE", help="The directory for SQLite and NATS.")]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(envvar="GPUFLEET_HUB_DATABASE", help="postgresql://USER:PASSWORD@HOST/NAME. Default: SQLite."),
]
Region = Annotated[str | None, typer.Option(help="Where it is, for requests to choose by.")]
Attributes = Annotated[list[str] | None, typer.Option(help="A word that requests may demand. Repeat it for more.")]
Jwks = Annotated[Path | None, typer.Option(help="What `kubectl get --raw /openid/v1/jwks` prints there.")]
ServiceAccount = Annotated[str | None, typer.Option(help="NAMESPACE/NAME of the agent's service account.")]
NvcfAgent = Annotated[
    bool | None, typer.Option(help="It runs NVCF's own agent. Such clusters can read each other's queues.")
]


class Scope(StrEnum):
    READ = "read"
    RUN = "run"
    ADMIN = "admin"
    CLUSTER = "cluster"
    POOL_NODE = "pool-node"
    POOL_GATE = "pool-gate"
    POOL_OPERATOR = "pool-operator"


@app.callback(invoke_without_command=True)
def hub(
    context: typer.Context,
    state: State = _STATE,
    database: DatabaseUrl = None,
    listen: Annotated[str, typer.Option(help="HOST:PORT for the API, /metrics and probes.")] = "127.0.0.1:8470",
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate, for the API and the hub's NATS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key.")] = None,
    dispatch: Annotated[
        bool, typer.Option(help="Without it the hub is only the pool's registry, with no NATS.")
    ] = True,
    nats_server: Annotated[str, typer.Option(help="The program to start if there is no --nats-url.")] = "nats-server",
    nats_port: Annotated[int, typer.Option(min=1, max=65535, help="Its port, on the host of --listen.")] = 4222,
    nats_url: Annotated[str | None, typer.Option(help="A running NATS; several, with commas between.")] = None,
    nats_secret_file: Annotated[Path | None, typer.Option(help="The secret that it was configured from.")] = None,
    nats_ca: Annotated[
        Path | None, typer.Option(envvar="GPUFLEET_HUB_NATS_CA", help="The CA of its certificate.")
    ] = None,
    nats_replicas: Annotated[
        int, typer.Option(envvar="GPUFLEET_HUB_NATS_REPLICAS", min=1, max=5, help="Copies of each stream there.")
    ] = 1,
    nats_advertise: Annotated[str | None, typer.Option(help="The address at which agents reach NATS.")] = None,
    offer_timeout: Annotated[
        str,
        typer.Option(
            envvar="GPUFLEET_HUB_OFFER_TIMEOUT", help="Work that a cluster ignores this long is placed again."
        ),
    ] = "3m",
    lost_after: Annotated[
        str,
        typer.Option(envvar="GPUFLEET_HUB_LOST_AFTER", help="A cluster this long silent has its instances replaced."),
    ] = "15m",
    log_level: LogLevel = Level.INFO,
) -> None:
    """Run the hub, which places functions and tasks on clusters and is the GPU pool's registry."""
    if context.invoked_subcommand:
        # So that they count before the subcommand as well as after it.
        shared = {"state": state, "database": database}
        context.default_map = {
            name: {each.name: shared for each in group.registered_commands}
            for name, group in (("token", token), ("cluster", cluster))
        }
        return
    with _extra():
        from gpufleet.hub import process
    from gpufleet.hub.settings import Settings, split_address
    from gpufleet.kube.telemetry import configure_logs

    host, port = split_address(listen)
    settings = Settings(
        state=state.expanduser(),
        database=database,
        host=host,
        port=port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        nats_server=nats_server,
        nats_port=nats_port,
        nats_url=nats_url,
        nats_secret=read_text(nats_secret_file).strip() if nats_secret_file else None,
        nats_ca=nats_ca,
        nats_replicas=nats_replicas,
        nats_advertise=nats_advertise,
        offer_seconds=parse_duration(offer_timeout, "--offer-timeout"),
        lost_seconds=parse_duration(lost_after, "--lost-after"),
        dispatch=dispatch,
    )
    configure_logs(log_level)
    process.run(settings)


@app.command("nats-config")
def nats_config(secret_file: Annotated[Path, typer.Argument(help="A file of at least 32 random characters.")]) -> None:
    """Print the configuration that your own NATS needs. Give the hub the same file as --nats-secret-file."""
    with _extra():
        from gpufleet.hub.queues.access import Keys

    print(Keys(read_text(secret_file).strip()).server_config(), end="")


@token.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="Whose it is: a person, a team or a cluster.")],
    scope: Annotated[Scope, typer.Option(case_sensitive=False, help="What it may do.")] = Scope.RUN,
    expires: Annotated[str | None, typer.Option(help="How long it lasts, such as 90d. Default: for ever.")] = None,
    state: State = _STATE,
    database: DatabaseUrl = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    with _extra():
        from gpufleet.hub import tokens
        from gpufleet.hub.dispatch import clusters
    lifetime = None if expires is None else parse_duration(expires, "--expires")

    def create(db: "Connection") -> str:
        if scope is Scope.CLUSTER:
            clusters.configure(db, name)
        return tokens.create(db, tokens.Caller(name, scope.value), lifetime)

    print(_write(state, database, create))


@token.command("list")
def list_tokens(state: State = _STATE, database: DatabaseUrl = None, output: Output = Format.TABLE) -> None:
    """List tokens, without their secrets."""
    with _extra():
        from gpufleet.hub import tokens

    def date(seconds: float | None) -> str | None:
        return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))

    rows: list[dict[str, Any]] = [
        {**row, "created": date(row["created"]), "expires": date(row["expires"])}
        for row in _write(state, database, tokens.listed)
    ]
    cells = [[value or "never" for value in row.values()] for row in rows]
    report({"tokens": rows}, output, lambda: print_table(("ID", "NAME", "SCOPE", "CREATED", "EXPIRES"), cells))


@token.command("revoke")
def revoke_token(
    token_id: Annotated[str, typer.Argument(metavar="ID")], state: State = _STATE, database: DatabaseUrl = None
) -> None:
    """End a token at once."""
    with _extra():
        from gpufleet.hub import tokens

    _write(state, database, lambda db: tokens.revoke(db, token_id))


@cluster.command("add")
@cluster.command("set", help="Change what is given of a cluster. Attributes replace the old ones.")
def configure_cluster(
    context: typer.Context,
    name: str,
    region: Region = None,
    attribute: Attributes = None,
    jwks: Jwks = None,
    service_account: ServiceAccount = None,
    nvcf_agent: NvcfAgent = None,
    state: State = _STATE,
    database: DatabaseUrl = None,
) -> None:
    """Add a cluster. Prints its agent's token, unless it signs in by service account."""
    with _extra():
        from gpufleet.hub import tokens
        from gpufleet.hub.dispatch import clusters
    new, keys = context.info_name == "add", read_text(jwks) if jwks else None

    def configure(db: "Connection") -> str | None:
        if new:
            clusters.add(db, name)
        clusters.configure(
            db,
            name,
            region=region,
            attributes=attribute,
            nvcf_agent=nvcf_agent,
            jwks=keys,
            service_account=service_account,
        )
        return tokens.create(db, tokens.Caller(name, Scope.CLUSTER.value)) if new and not keys else None

    if secret := _write(state, database, configure):
        print(secret)


@cluster.command("remove")
def remove_cluster(
    name: str,
    force: Annotated[bool, typer.Option("--force", help="Give up its instances, and place them elsewhere.")] = False,
    state: State = _STATE,
    database: DatabaseUrl = None,
) -> None:
    """Remove a cluster and its tokens."""
    with _extra():
        from gpufleet.hub.dispatch import clusters

    _write(state, database, lambda db: clusters.remove(db, name, time.time(), force=force))


def _write(state: Path, url: str | None, work: Callable[["Connection"], T]) -> T:
    import asyncio

    from gpufleet.hub.database import UNAVAILABLE, cause, open_database

    async def write() -> T:
        async with open_database(url, state.expanduser()) as database:
            return await database.write(work)

    try:
        return asyncio.run(write())
    except UnicodeEncodeError:
        raise InputError("an argument is not UTF-8 text") from None
    except UNAVAILABLE as error:
        raise FleetError(f"the database failed: {cause(error)}") from None


@contextmanager
def _extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        raise FleetError(f"the hub needs {error.name}: pip install 'gpufleet[dispatch]'") from None
