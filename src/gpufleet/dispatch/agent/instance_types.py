"""The instance types that a cluster's offers make, and how many instances fit."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpufleet.dispatch.agent.offers import Offer
from gpufleet.dispatch.protocol import GPU, InstanceType


def gpus_to_register(offers: Iterable[Offer], max_nodes: int) -> tuple[GPU, ...]:
    groups: dict[str, dict[str, list[Offer]]] = defaultdict(lambda: defaultdict(list))
    for offer in offers:
        groups[offer.gpu][offer.value].append(offer)
    gpus = []
    for name, by_value in sorted(groups.items()):
        types = [each for group in by_value.values() for each in _types(group, max_nodes) if each.max_instances]
        types.sort(key=lambda each: each.name)
        if types:
            types[0].default = True
            gpus.append(GPU(name, sum(each.healthy for group in by_value.values() for each in group), tuple(types)))
    return tuple(gpus)


def _types(offers: list[Offer], max_nodes: int) -> Iterator[InstanceType]:
    totals = Counter(each.total for each in offers)
    for size in {1 << power for power in range(max(totals).bit_length())} | totals.keys():
        yield _type(offers, size, 1)
    for size, count in totals.items():
        for nodes in range(2, min(count, max_nodes) + 1):
            yield _type(offers, size, nodes)


def _type(offers: list[Offer], size: int, nodes: int) -> InstanceType:
    # The least that any of the nodes gives.
    sample = min((each for each in offers if each.total >= size), key=lambda each: (each.cpu, each.memory, each.node))
    gpus = size * nodes
    fitting = instances_in((each.healthy for each in offers), gpus, nodes)
    return InstanceType(
        name=f"{sample.value}_{size}x" + (f".x{nodes}" if nodes > 1 else ""),
        value=sample.value,
        description=f"{size} {sample.gpu}" + (f" on each of {nodes} nodes" if nodes > 1 else ""),
        cpu=f"{int(sample.cpu * gpus * 1000)}m",
        cpu_cores=int(sample.cpu * gpus),
        system_memory=_mebibytes(sample.memory * gpus),
        gpu_memory=_mebibytes(sample.gpu_memory * gpus),
        gpu_count=gpus,
        storage=_mebibytes(sample.storage * gpus),
        cpu_arch=sample.architecture,
        os="linux",
        driver_version=sample.driver_version,
        node_type="MULTI" if nodes > 1 else "SINGLE",
        max_instances=fitting,
        unschedulable_capacity=instances_in((each.total for each in offers), gpus, nodes) - fitting,
    )


def _mebibytes(amount: float) -> str:
    return f"{int(amount) >> 20}Mi"


def instances_in(gpus_by_node: Iterable[int], gpus: int, nodes: int) -> int:
    return sum(each // -(-gpus // nodes) for each in gpus_by_node) // nodes


def node_count(type_name: str) -> int:
    """The one fact that the protocol carries only in a type's name."""
    found = re.search(r"\.x([1-9]\d{0,3})$", type_name)
    return int(found[1]) if found else 1
