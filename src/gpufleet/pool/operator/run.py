"""Wires the operator's part of the pool together."""

import asyncio

import structlog

from gpufleet.api.core import Node
from gpufleet.api.lease import GPULease
from gpufleet.kube.client import ApiError, Client, path_of
from gpufleet.kube.informer import Informer
from gpufleet.kube.process import Process
from gpufleet.pool.operator.allocations import Allocations
from gpufleet.pool.operator.leases import LeaseKeeper
from gpufleet.pool.operator.publisher import Publisher
from gpufleet.pool.operator.settings import PoolSettings
from gpufleet.pool.registry import Registry

_log = structlog.get_logger()


async def run(process: Process, nodes: Informer[Node], registry: Registry, settings: PoolSettings) -> None:
    async with registry, asyncio.TaskGroup() as tasks:
        allocations = Allocations(process)
        tasks.create_task(Publisher(process, registry, allocations, settings).run())
        await _leases_are_served(process.client, settings.poll_seconds)
        await LeaseKeeper(process, registry, nodes, allocations, settings).run()


async def _leases_are_served(client: Client, seconds: float) -> None:
    """Helm adds no CRD in an upgrade, and a watch that cannot start would take the whole operator down."""
    while True:
        try:
            await client.request("GET", path_of(GPULease.KIND), {"limit": "1"})
            return
        except ApiError as error:
            _log.warning("cannot list GPULeases; are the chart's CRDs applied?", error=str(error))
        await asyncio.sleep(seconds)
