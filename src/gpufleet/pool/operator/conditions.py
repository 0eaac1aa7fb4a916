"""A lease's conditions, of which each has its own writer."""

from msgspec.structs import replace

from gpufleet.api.lease import GPULease
from gpufleet.api.meta import Condition, stamp_conditions
from gpufleet.kube.client import Client
from gpufleet.kube.controller import now
from gpufleet.kube.informer import Informer


async def set_condition(client: Client, leases: Informer[GPULease], lease: GPULease, new: Condition) -> None:
    old = lease.status.conditions
    conditions = stamp_conditions({each.type: each for each in (*old, new)}.values(), old, now())
    if conditions != old:
        status = replace(lease.status, observed_generation=lease.metadata.generation, conditions=conditions)
        await leases.catch_up(await client.replace_status(lease, status))
