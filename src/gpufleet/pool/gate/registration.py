"""Keeps a Lupine gate registered at the hub, and decides which clients it admits.

The gate enrols as a host. Each heartbeat then sends the GPUs on offer, and brings back the roster: the clients that may
use them. Between changes the heartbeat is a long poll, so that a revocation arrives at once.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from gpufleet.api.errors import FleetError
from gpufleet.fleet.serving import PoolUse
from gpufleet.pool import protocol
from gpufleet.pool.gate.handshake import Cause, Refusal
from gpufleet.pool.gate.node_view import NodeView
from gpufleet.pool.gate.offer import Location, as_note
from gpufleet.pool.gate.servers import Program, Server, Servers
from gpufleet.pool.registry import Registry, RegistryError
from gpufleet.support.backoff import backoff_seconds
from gpufleet.support.clock import wait_at_most
from gpufleet.support.state_files import NewerFormatError, read_versioned, write_versioned

# Returns, for the node's address, the URL that clients connect to and the certificate that they must trust, if any.
Endpoint = Callable[[str], tuple[str, str]]

VERSION = 1
ANSWER_SECONDS = 8
# Unknown secrets cause heartbeats too, and must not flood the registry.
MIN_GAP_SECONDS = 0.25
MAX_ENROL_BACKOFF_SECONDS = 300
# Revocations wait for a heartbeat, so its backoff stays short.
MAX_BEAT_BACKOFF_SECONDS = 10

_log = structlog.get_logger()
_gpus = Gauge("gpufleet_gate_offered_gpus", "GPUs that take new clients.")
_clients = Gauge("gpufleet_gate_clients", "Clients in the roster.")
_contact = Gauge("gpufleet_gate_last_contact_timestamp_seconds", "When the registry last answered a heartbeat.")


class Record(msgspec.Struct, frozen=True):
    """What the gate keeps on disk, so that it can serve after a restart while the registry is down."""

    version: int = VERSION
    registry: str = ""
    zone: str = ""
    address: str = ""
    auth_token: str = ""
    clients: tuple[protocol.RosterEntry, ...] = ()
    # The clients that were assigned while their GPUs were on offer. Others are refused until their GPUs are offered.
    welcomed: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Record({self.zone}, {len(self.clients)} clients)"


def load_record(file: Path) -> Record:
    """Reads the record. The registry has all that it holds, so an unreadable one costs only a new enrolment."""
    with suppress(NewerFormatError):
        if record := read_versioned(file, Record, VERSION, checksum=False):
            return record
    if file.exists():
        _log.warning("ignoring a roster that is damaged or from a newer release", file=str(file))
    return Record()


class _Report(NamedTuple):
    """The state that a heartbeat reports or depends on. When it changes, a heartbeat is sent at once."""

    gpus: tuple[protocol.HostGPU, ...]
    holds: tuple[str, ...]
    labels: dict[str, str]

    @property
    def offered(self) -> set[str]:
        return {gpu.uuid for gpu in self.gpus if not gpu.withheld}

    def withholding(self, why: str) -> "_Report":
        return self._replace(gpus=tuple(replace(gpu, withheld=gpu.withheld or as_note(why)) for gpu in self.gpus))


class Registration:
    """The gate's heartbeats and roster. While `obstacle` says why no server can start, no GPU is offered."""

    def __init__(self, view: NodeView, registry: Registry, program: Program, endpoint: Endpoint, obstacle: str) -> None:
        self.servers = Servers(program, self.reconcile)
        self._view = view
        self._registry = registry
        self._endpoint = endpoint
        self.obstacle = obstacle
        self._file = view.options.state_dir / "roster.json"
        stored = load_record(self._file)
        self._stored: Record | None = stored
        self._record = stored if stored.registry == registry.url else replace(stored, auth_token="")
        self._revision: int | None = None
        self._problem = "the gate has not reached the registry yet"
        # The GPUs that the registry may still treat as offered, and the holds whose GPUs have been withdrawn from it.
        self._offered: set[str] = set()
        self._holds: tuple[str, ...] = ()
        self._reported = self._report()
        self._report_now = asyncio.Event()
        self._next_round = asyncio.Event()
        view.subscribe(self.reconcile)
        _gpus.set_function(lambda: len(self._offered))
        _clients.set_function(lambda: len(self._record.clients))

    def problems(self) -> Iterator[str]:
        return filter(None, (self._problem, self.obstacle, self._location()[1]))

    async def admit(self, secret: str) -> Server:
        digest = protocol.secret_digest(secret)
        if not ((entry := self._find(digest)) and entry.client_id in self._record.welcomed):
            # The client may have been assigned a moment ago. Only a heartbeat that starts after now can tell.
            self._report_now.set()
            await wait_at_most(3 * ANSWER_SECONDS, self._next_round.wait())
            entry = self._find(digest)
        if entry is None and self._problem:
            raise Refusal(Cause.UNVERIFIED, "this node does not know the secret, and cannot ask the registry now")
        if entry is None:
            raise Refusal(Cause.UNKNOWN, "no lease on this node has that secret: it is wrong, or has been revoked")
        state = self._view.state()
        if barred := state.barred(entry.gpus):
            raise Refusal(Cause.WITHHELD, barred)
        if entry.client_id not in self._record.welcomed:
            raise Refusal(Cause.WITHHELD, "the lease's GPUs were withdrawn as it was made, and take no new client")
        known = {gpu.uuid: gpu for gpu in state.status.gpus if gpu.device_files and state.from_this_boot}
        if missing := [uuid for uuid in entry.gpus if uuid not in known]:
            raise Refusal(Cause.WITHHELD, f"this node does not have {missing[0]} now")
        return self.servers.for_client(entry.client_id, [known[uuid] for uuid in entry.gpus])

    def _find(self, digest: str) -> protocol.RosterEntry | None:
        return next((client for client in self._record.clients if client.secret_digest == digest), None)

    def reconcile(self) -> None:
        """Stops the servers that have lost their GPUs, and tells the node's process. It needs no registry."""
        state, clients = self._view.state(), self._record.clients
        self.servers.keep_only([client.client_id for client in clients if not state.barred(client.gpus)])
        if self._report() != self._reported:
            self._report_now.set()
        try:
            self._write_use()
        except OSError as error:
            _log.error("cannot record the pool's clients for the node's process", error=str(error))

    def _write_use(self) -> None:
        self._view.write_use(
            PoolUse(
                offered=tuple(sorted(self._offered)),
                holds=self._holds,
                clients={client.client_id: client.gpus for client in self._record.clients},
                ending={server.client: server.uuids for server in self.servers.ending},
            )
        )

    def _report(self) -> _Report:
        state = self._view.state()
        stuck = {uuid for server in self.servers.ending if server.stuck for uuid in server.uuids}
        gpus = (
            replace(gpu, withheld=gpu.withheld or ("a server is stuck on it" if gpu.uuid in stuck else ""))
            for gpu in state.offer()
        )
        holds = sorted(hold.metadata.uid for hold in state.holds if hold.admitted)
        why = "its node is moving to another zone" if self._moving() else self.obstacle or self._location()[1]
        return _Report(tuple(gpus), tuple(holds), state.node.metadata.labels).withholding(why)

    def _location(self) -> tuple[Location, str]:
        """Returns the node's location, or its last one and the problem. Heartbeats must go on, to bring revocations."""
        try:
            return self._view.location(self._record.zone), ""
        except FleetError as error:
            return Location(self._record.zone, self._record.address), str(error)

    def _moving(self) -> bool:
        return self._record.zone not in ("", self._location()[0].zone)

    async def run(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            this_round, self._next_round = self._next_round, asyncio.Event()
            self._report_now.clear()
            self._reported = report = self._report()
            try:
                await self._report_once(report)
                failures = 0
            except (FleetError, OSError) as error:
                failures += 1
                problem = str(error) or "the registry did not answer in time"
                if problem != self._problem:
                    _log.warning("a heartbeat failed", error=problem)
                self._problem = problem
            # With no answer the registry may still assign a withdrawn GPU, but the gate will refuse that client.
            self._offered, self._holds = report.offered, report.holds
            self.reconcile()
            this_round.set()
            await (self._back_off(failures) if failures else self._wait_for_change(report))
            await asyncio.sleep(began + MIN_GAP_SECONDS - time.monotonic())

    async def _report_once(self, report: _Report) -> None:
        self._offered |= report.offered
        try:
            self._write_use()
        except OSError:
            # The node's process must learn of an offer before the registry does. Revocations must still arrive.
            if self._record.auth_token:
                await self._heartbeat(report.withholding("its gate cannot write to its state directory"))
            raise
        if self._record.auth_token:
            try:
                await self._heartbeat(report)
                if self._record.clients or not self._moving():
                    return
            except RegistryError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
            self._update_record(replace(self._record, auth_token=""))
        await self._enrol()
        await self._heartbeat(report)

    async def _enrol(self) -> None:
        zone, address = self._view.location(self._record.zone)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                host = await self._registry.enrol_host(zone, self._view.options.name)
        except RegistryError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                # Both its credentials are revoked, so no further revocation would ever reach it.
                self._update_record(Record())
            raise
        url = self._registry.url
        self._update_record(replace(self._record, registry=url, zone=zone, address=address, auth_token=host.auth_token))
        _log.info("enrolled", zone=zone, host=host.host_id)

    async def _heartbeat(self, report: _Report, wait_seconds: float = 0) -> None:
        address = self._location()[0].address
        endpoint, certificate = self._endpoint(address)
        beat = protocol.HostHeartbeat(endpoint, report.gpus, self._revision or 0, wait_seconds, certificate)
        async with asyncio.timeout(wait_seconds + ANSWER_SECONDS):
            roster = await self._registry.heartbeat(self._record.auth_token, beat)
        if self._problem:
            _log.info("the registry answers", endpoint=endpoint)
        self._revision, self._problem = roster.revision, ""
        _contact.set_to_current_time()
        # A new client is accepted if its GPUs were on offer when the node's process was last told, and still are.
        offered, before = self._offered & self._report().offered, self._record.welcomed
        welcomed = (
            client.client_id for client in roster.clients if client.client_id in before or offered >= set(client.gpus)
        )
        self._update_record(
            replace(self._record, address=address, clients=roster.clients, welcomed=frozenset(welcomed))
        )

    def _update_record(self, new: Record) -> None:
        """Applies a new record and then saves it. In this order, a full disk cannot delay a revocation."""
        self._record = new
        self.reconcile()
        if new != self._stored:
            self._stored = None
            try:
                write_versioned(self._file, new, checksum=False, mode=0o600, sync=True)
            except OSError:
                self._file.unlink(missing_ok=True)  # the old record could bring a revoked client back
                raise
            self._stored = new

    async def _back_off(self, failures: int) -> None:
        ceiling = MAX_BEAT_BACKOFF_SECONDS if self._record.auth_token else MAX_ENROL_BACKOFF_SECONDS
        await wait_at_most(backoff_seconds(failures, ceiling, first=0.8), self._report_now.wait())

    async def _wait_for_change(self, report: _Report) -> None:
        """Long-polls the registry, until a poll fails or a new heartbeat is needed."""

        async def poll() -> None:
            with suppress(FleetError, OSError):
                while self._record.clients or not self._moving():
                    began = time.monotonic()
                    await self._heartbeat(report, protocol.MAX_WAIT_SECONDS)
                    await asyncio.sleep(began + MIN_GAP_SECONDS - time.monotonic())
            self._report_now.set()

        if not self._report_now.is_set():
            async with asyncio.TaskGroup() as tasks:
                polling = tasks.create_task(poll())
                await self._report_now.wait()
                polling.cancel()
