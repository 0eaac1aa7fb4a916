"""What the rest of gpufleet needs to know about a node that serves its GPUs to the pool.

The node's gate tells `gpufleet node` which GPUs are in use through a file, so that this works without a network.
"""

import asyncio
import fcntl
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpufleet.api.errors import FleetError
from gpufleet.api.gpunode import GPUNode, HoldReport, NodeReason
from gpufleet.api.names import GROUP, Allocator
from gpufleet.api.nodehold import Blocker, BlockerReason, NodeHold
from gpufleet.kube.types.pod import Pod
from gpufleet.support.state_files import replace_file

if TYPE_CHECKING:
    from gpufleet.fleet.users import RemoteUser

GATE_LABELS = {"app.kubernetes.io/name": "gpufleet", "app.kubernetes.io/component": "gate"}
# The labels of a hold under which a gate is replaced.
REPLACEMENT_LABELS = {f"{GROUP}/replaces": "gate"}
# Thunder's server does not name its clients, so this one name stands for all of them.
THUNDER_SERVER = "thunderd"

_USE, _LOCK = "use.json", "lock"
_LOCK_ATTEMPTS = 100


class PoolUse(msgspec.Struct, frozen=True):
    """The GPUs that a gate offers and serves, by UUID. The gate writes this before it offers a GPU."""

    version: int = 1
    offered: tuple[str, ...] = ()
    # The UIDs of the holds that the gate has acted on.
    holds: tuple[str, ...] = ()
    clients: dict[str, tuple[str, ...]] = {}
    # By client: the servers that have been told to stop, and are still running.
    ending: dict[str, tuple[str, ...]] = {}
    outlives_gate: bool = False

    @property
    def idle(self) -> bool:
        return not (self.offered or self.clients or self.ending)

    def has_withdrawn(self, hold_uid: str, gpus: Collection[str]) -> bool:
        """Whether the gate has seen the hold, and lets no further client onto these GPUs."""
        return hold_uid in self.holds and set(self.offered).isdisjoint(gpus)

    def clients_on(self, gpus: Collection[str], *, ending: bool) -> tuple[str, ...]:
        found = self.clients | (self.ending if ending else {})
        return tuple(sorted(client for client, its in found.items() if not set(its).isdisjoint(gpus)))


def is_pooled(gpu_node: GPUNode) -> bool:
    status = gpu_node.status
    return status.allocator == Allocator.POOL or any(
        condition.reason == NodeReason.STILL_POOLED for condition in status.conditions
    )


def serves_remote_users(pod: Pod, namespace: str) -> bool:
    """Whether the pod is a gate, which has GPUs open only for pods on other nodes. `namespace` is gpufleet's own."""
    return pod.metadata.namespace == namespace and GATE_LABELS.items() <= pod.metadata.labels.items()


def replaces_gate(hold: NodeHold) -> bool:
    return REPLACEMENT_LABELS.items() <= hold.metadata.labels.items()


def never_evicts(hold: NodeHold) -> bool:
    """Whether the hold waits for pods to finish. A gate's replacement does, so that a chart upgrade costs no job."""
    return hold.spec.when_idle or replaces_gate(hold)


def remote_blockers(users: "Sequence[RemoteUser]", report: HoldReport | None) -> Iterator[Blocker]:
    """Yields what keeps held GPUs in remote use, other than pods: leases without a pod, and clients without a lease."""
    for user in users:
        if not user.pods:
            message = (
                f"it {user.use} until {user.lease.spec.node} releases its claim, or the operator finds it orphaned"
            )
            yield Blocker("GPULease", user.lease.name, BlockerReason.LEASED, message)
    # The gate knows of a client before its lease names this node, and until its server has ended.
    leased = {user.lease.spec.client_id for user in users}
    for client in report.clients if report else ():
        if client == THUNDER_SERVER:
            message = "it does not name its clients: stop it on the node, once they may lose their GPUs"
            yield Blocker("PoolClient", client, BlockerReason.SERVER_RUNNING, message)
        elif client not in leased:
            message = "the gate still serves it. If that lasts, no lease here names it: revoke it at the registry"
            yield Blocker("PoolClient", client, BlockerReason.SERVING, message)


def read_use(directory: Path) -> PoolUse | None:
    """Returns what the gate last wrote, or None if nothing serves. A gate's own servers die with it."""
    try:
        with (directory / _LOCK).open("rb") as lock:
            running = not _try_lock(lock.fileno(), fcntl.LOCK_SH)
        use = msgspec.json.decode((directory / _USE).read_bytes(), type=PoolUse)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        # A power cut can leave it empty, until a gate writes it again.
        return PoolUse() if running else None
    return use if running or use.outlives_gate else None


class UseWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: PoolUse | None = None

    async def lock(self) -> None:
        """Takes the lock until this process ends. A reader may have it for a moment, so this tries several times."""
        lock = os.open(self._directory / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(_LOCK_ATTEMPTS):
            if _try_lock(lock, fcntl.LOCK_EX):
                return
            await asyncio.sleep(0.02)
        raise FleetError(f"another gate is using {self._directory}")

    def write(self, use: PoolUse) -> None:
        if use != self._written:
            replace_file(self._directory / _USE, msgspec.json.encode(use))
            self._written = use


def _try_lock(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
