"""A serving node as the gate sees it: its Node, GPUNode and holds. It also handles the gate's shutdown."""

import asyncio
import signal
from collections.abc import Callable

import structlog

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.gpunode import GPUNode, GPUNodeStatus
from gpufleet.api.names import ALLOCATOR_LABEL, Allocator
from gpufleet.api.nodehold import NodeHold
from gpufleet.fleet.serving import PoolUse, UseWriter
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import DetailedNode
from gpufleet.pool.gate.offer import Location, NodeState, location_of
from gpufleet.pool.gate.options import NodeOptions
from gpufleet.support.clock import wait_at_most

# The time that the gate has after SIGTERM to withdraw its offer.
WITHDRAWAL_SECONDS = 10
RETRY_SECONDS = 2

_log = structlog.get_logger()


class NodeView:
    def __init__(self, process: Process, options: NodeOptions) -> None:
        self.options = options
        self.use = PoolUse()
        self._process = process
        self._named = named = f"metadata.name={options.name}"
        self._nodes, self._gpu_nodes = process.watch(DetailedNode, fields=named), process.watch(GPUNode, fields=named)
        self._holds = process.watch(NodeHold, fields=f"spec.node={options.name}")
        self._writer = UseWriter(options.state_dir)
        self._leaving = False
        self._subscribers: list[Callable[[], None]] = []

    async def start(self) -> None:
        """Waits for the caches, locks the state directory, and takes over SIGTERM."""
        await self._process.synced()
        if (node := self._nodes.get(self.options.name)) is None:
            raise InputError(f"the cluster has no node named {self.options.name!r}")
        self._node, self._labelled = node, ALLOCATOR_LABEL in node.metadata.labels
        try:
            self._boot_id = (self.options.host_root / "proc/sys/kernel/random/boot_id").read_text().strip()
            self.options.state_dir.mkdir(parents=True, exist_ok=True)
            self.options.state_dir.chmod(0o700)
            await self._writer.lock()
        except OSError as error:
            raise FleetError(f"cannot use {error.filename}: {error.strerror}") from None
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        self._process.spawn(self._shut_down(terminated))

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._subscribers.append(on_change)
        for informer in (self._nodes, self._gpu_nodes, self._holds):
            informer.subscribe(lambda *_: on_change())

    def state(self) -> NodeState:
        self._node = self._nodes.get(self.options.name) or self._node
        gpu_node = self._gpu_nodes.get(self.options.name)
        status = gpu_node.status if gpu_node else GPUNodeStatus()
        return NodeState(self._node, status, self._holds.all(), self._boot_id, self.options.min_driver, self._leaving)

    def location(self, known_zone: str = "") -> Location:
        return location_of(self.state().node, self.options.zone_label, self.options.address, known_zone)

    def write_use(self, use: PoolUse) -> None:
        """Tells the node's process, through a file, which GPUs the pool is using."""
        self._writer.write(use)
        self.use = use

    async def _shut_down(self, terminated: asyncio.Event) -> None:
        """Withdraws the offer after SIGTERM, and exits. If the node has left the pool, its clients may finish first."""
        await terminated.wait()
        self._leaving = True
        for on_change in self._subscribers:
            on_change()
        await wait_at_most(WITHDRAWAL_SECONDS, _until(lambda: not self.use.offered))
        if await self._clients_may_finish():
            _log.info("leaving the pool once its clients have gone", clients=sorted(self.use.clients))
            await _until(lambda: self.use.idle)
        signal.raise_signal(signal.SIGINT)

    async def _clients_may_finish(self) -> bool:
        """Reads the allocator label from the API server, because a stale cache would cut the clients off."""
        # A node that came with no label is pooled by the chart's default.
        default = "" if self._labelled else Allocator.POOL
        while not self.use.idle:
            try:
                nodes = await self._process.client.list(DetailedNode, fields=self._named)
                return any(node.metadata.labels.get(ALLOCATOR_LABEL, default) != Allocator.POOL for node in nodes)
            except FleetError as error:
                _log.warning("cannot tell whether the node has left the pool", error=str(error))
                await asyncio.sleep(RETRY_SECONDS)
        return False


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.2)
