"""Reads the registry's hosts, and adds their GPUs up into pools, each of one zone and one GPU type."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufleet.api.names import digest, is_label_value
from gpufleet.api.pool import Supply, slug
from gpufleet.pool import protocol
from gpufleet.pool.registry import Registry, RegistryError

MAX_ATTRIBUTE_BYTES = 64


class ZoneInventory(NamedTuple):
    name: str
    hosts: list[protocol.Host]
    targets: protocol.Targets


class Stock(NamedTuple):
    """A pool's GPUs, and the slots that oversubscription makes of them."""

    supply: Supply
    slots: int


async def read_inventory(registry: Registry) -> list[ZoneInventory]:
    """Reads every zone, or fails. A partial result would look as if pools had been removed."""
    found = []
    for zone in sorted(await registry.zones(), key=lambda zone: zone.zone_id):
        try:
            targets = await registry.targets(zone.zone_id)
        except RegistryError as error:
            if error.temporary:
                raise
            targets = protocol.Targets()  # a Thunder token may lack the right to read targets
        found.append(ZoneInventory(zone.name, await registry.hosts(zone.zone_id), targets))
    return found


def pool_name(zone: str, gpu_type: str) -> str:
    """Returns zone/type. US_East and us-east are different zones, so a name that `slug` changes gets a digest."""
    return f"{zone if slug(zone) == zone else f'{slug(zone, 52)}-{digest(zone)}'}/{slug(gpu_type)}"


def stocks(inventory: Iterable[ZoneInventory]) -> tuple[dict[str, Stock], set[str]]:
    """Returns each pool's stock, and the reasons why some pools are left out. Zones of the same name add up."""
    found: dict[str, Stock] = {}
    problems = set()
    types: dict[str, str] = {}
    for zone in inventory:
        for supply in _supplies(zone):
            gpu_type, pool = supply.gpu_type, pool_name(zone.name, supply.gpu_type)
            if not (zone.name and is_label_value(zone.name)):
                problems.add(f"no Node's label can have the value {zone.name!r}, so that zone is left out")
            elif len(gpu_type.upper().encode()) > MAX_ATTRIBUTE_BYTES:
                problems.add(f"the GPU type {gpu_type!r} is over {MAX_ATTRIBUTE_BYTES} bytes long, and is left out")
            elif (other := types.setdefault(slug(gpu_type), gpu_type)) != gpu_type:
                problems.add(
                    f"the GPU type {gpu_type!r} would get the same Kubernetes names as {other!r}, and is left out"
                )
            else:
                stock = Stock(supply, protocol.slots(supply.offered, supply.oversubscription))
                found[pool] = _sum(found[pool], stock) if pool in found else stock
    return found, problems


def _supplies(zone: ZoneInventory) -> Iterator[Supply]:
    counts: dict[str, Counter[str]] = {}
    for host in zone.hosts:
        # Only the hub lists a host's GPUs.
        groups = [(gpu.gpu_type, bool(gpu.withheld), 1) for gpu in host.gpus] or [
            (host.gpu_type, False, host.gpu_count)
        ]
        for gpu_type in {protocol.normal_type(group[0]) for group in groups}:
            counts.setdefault(gpu_type, Counter())["hosts"] += 1
        for gpu_type, withheld, count in groups:
            cordoned = host.configurations and host.configurations.cordoned
            state = "silent" if not host.serving else "withheld" if withheld or cordoned else "offered"
            counts[protocol.normal_type(gpu_type)][state] += max(count, 0)
    for gpu_type in sorted(counts.keys() - {""}):
        target = min(zone.targets.of(gpu_type), protocol.MAX_OVERSUBSCRIPTION)
        yield Supply(zone.name, gpu_type, **counts[gpu_type], oversubscription=target)


def _sum(first: Stock, second: Stock) -> Stock:
    one, two = first.supply, second.supply
    added = {name: getattr(one, name) + getattr(two, name) for name in ("hosts", "offered", "withheld", "silent")}
    return Stock(
        Supply(one.zone, one.gpu_type, **added, oversubscription=one.oversubscription), first.slots + second.slots
    )
