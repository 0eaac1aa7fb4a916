"""Caches of the whole fleet, for processes that keep running.

`Fleet` has the caches that the operator's features share. Nodes are much alike, so the `share` functions save memory:
they make a newly read object share its equal parts with those read before it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self, TypeVar

from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy, JobPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Condition, Model
from gpufleet.api.nodehold import NodeHold
from gpufleet.fleet.model import OTHER_SLICES, nodes_of_slice
from gpufleet.kube.client import T
from gpufleet.kube.informer import Index, Informer
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import Attribute, VendorSlice

V = TypeVar("V")

# Values that many nodes have stay in these caches, and the rest drop out. `sys.intern` never frees one in Python 3.12.
_text = lru_cache(4096)(str)
_attribute = lru_cache(4096)(Attribute)
_files = lru_cache(256)(tuple[str, ...])
_amount = lru_cache(64)(int)


@dataclass(frozen=True)
class Fleet:
    nodes: Informer[Node]
    gpu_nodes: Informer[GPUNode]
    holds: Informer[NodeHold]
    holds_by_node: Index[NodeHold]
    policies: Informer[FleetPolicy]
    # The slices of all other drivers. The index has only those of GPU vendors.
    slices: Informer[VendorSlice]
    slices_by_node: Index[VendorSlice]

    @classmethod
    def watch(cls, process: Process) -> Self:
        """Creates the caches. They start to fill at the next `await`, so add indexes and subscribers before it."""
        holds = process.watch(NodeHold)
        slices = process.watch(VendorSlice, fields=OTHER_SLICES, shrink=share_slice)
        return cls(
            nodes=process.watch(Node, shrink=share_node, ignore_heartbeats=True),
            gpu_nodes=process.watch(GPUNode, shrink=share_gpu_node),
            holds=holds,
            holds_by_node=holds.index(lambda hold: [hold.spec.node]),
            policies=process.watch(FleetPolicy),
            slices=slices,
            slices_by_node=slices.index(nodes_of_slice),
        )

    @property
    def policy(self) -> FleetPolicy | None:
        return self.policies.get(POLICY_NAME)

    @property
    def gpu_resources(self) -> tuple[str, ...]:
        return self.policy.spec.gpu_resources if self.policy else ()

    @property
    def job_policy(self) -> JobPolicy:
        return self.policy.spec.jobs if self.policy else JobPolicy()


class ChangedNodes:
    """Collects the names of the nodes that watch events touch, so that only those nodes are worked out again."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._names: set[str] = set()

    def follow(self, informer: Informer[T], nodes_of: Callable[[T], Iterable[str]]) -> None:
        def changed(*versions: T | None) -> None:
            if names := {name for item in versions if item for name in nodes_of(item)}:
                self._names |= names
                self._on_change()

        informer.subscribe(changed)

    def index(self, informer: Informer[T], nodes_of: Callable[[T], Iterable[str]]) -> Index[T]:
        """Follows the informer, and returns its objects by node."""
        self.follow(informer, nodes_of)
        return informer.index(nodes_of)

    def take(self) -> set[str]:
        """Returns the nodes that have changed since the last call."""
        names, self._names = self._names, set()
        return names


def shared_texts(pairs: dict[str, str]) -> dict[str, str]:
    return dict(zip(map(_text, pairs), map(_text, pairs.values()), strict=True))


@lru_cache(256)
def _dict_of(items: tuple[tuple[str, V], ...]) -> dict[str, V]:
    return {_text(key): value for key, value in items}


def _shared_dict(pairs: dict[str, V]) -> dict[str, V]:
    """For a dictionary that is the same on many nodes."""
    return _dict_of(tuple(pairs.items()))


def _share_fields(item: Model, *names: str) -> None:
    for name in names:
        setattr(item, name, _text(getattr(item, name)))


def share_node(node: Node) -> None:
    metadata, status = node.metadata, node.status
    metadata.labels, metadata.annotations = shared_texts(metadata.labels), shared_texts(metadata.annotations)
    status.capacity, status.allocatable = _shared_dict(status.capacity), _shared_dict(status.allocatable)
    _share_fields(status.node_info, "architecture", "kernel_version", "os_image")
    _share_fields(status.node_info, "container_runtime_version", "kubelet_version")
    _share_conditions(status.conditions)


def _share_conditions(conditions: Iterable[Condition]) -> None:
    for found in conditions:
        found.type, found.reason, found.message = _text(found.type), _text(found.reason), _text(found.message)


def share_gpu_node(gpu_node: GPUNode) -> None:
    metadata, status = gpu_node.metadata, gpu_node.status
    metadata.labels, metadata.annotations = _shared_dict(metadata.labels), _shared_dict(metadata.annotations)
    status.mig_profiles, status.sensors = _shared_dict(status.mig_profiles), _shared_dict(status.sensors)
    status.unknown_sources = _shared_dict(status.unknown_sources)
    _share_fields(status, "allocator", "summary", "nvidia_driver_root")
    _share_conditions(status.conditions)
    for owner in metadata.owner_references:
        _share_fields(owner, "api_version", "kind")
    for gpu in status.gpus:
        gpu.pci, gpu.device_id, gpu.model = _text(gpu.pci), _text(gpu.device_id), _text(gpu.model)
        gpu.driver, gpu.driver_version = _text(gpu.driver), _text(gpu.driver_version)
        gpu.device_files, gpu.memory_bytes = _files(gpu.device_files), _amount(gpu.memory_bytes)


def share_slice(listing: VendorSlice) -> None:
    for device in listing.spec.devices:
        device.attributes = {
            _text(name): _attribute(value.string, value.version, value.int, value.bool)
            for name, value in device.attributes.items()
        }
