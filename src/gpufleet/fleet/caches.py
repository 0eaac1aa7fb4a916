"""Caches of the whole fleet, for processes that keep running.

`Fleet` has the caches that the operator's features share. Nodes are much alike, so the `share` functions save memory:
they make a newly read object share its equal parts with those read before it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicy, JobPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Model
from gpufleet.api.nodehold import NodeHold
from gpufleet.fleet.model import OTHER_SLICES, nodes_of_slice
from gpufleet.kube.client import T
from gpufleet.kube.informer import Index, Informer
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import Attribute, VendorSlice

# Values that many nodes have stay in these caches, and the rest drop out. `sys.intern` never frees one in Python 3.12.
_text = lru_cache(4096)(str)
_attribute = lru_cache(4096)(Attribute)
_profiles = lru_cache(64)(dict[str, int])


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


def _share_fields(item: Model, *names: str) -> None:
    for name in names:
        setattr(item, name, _text(getattr(item, name)))


def share_node(node: Node) -> None:
    metadata, status = node.metadata, node.status
    metadata.labels, metadata.annotations = shared_texts(metadata.labels), shared_texts(metadata.annotations)
    status.capacity, status.allocatable = shared_texts(status.capacity), shared_texts(status.allocatable)
    _share_fields(status.node_info, "architecture", "kernel_version", "os_image")
    _share_fields(status.node_info, "container_runtime_version", "kubelet_version")
    for condition in status.conditions:
        _share_fields(condition, "type", "reason", "message")


def share_gpu_node(gpu_node: GPUNode) -> None:
    for gpu in gpu_node.status.gpus:
        _share_fields(gpu, "pci", "device_id", "model", "driver", "driver_version")
        gpu.device_files = tuple(map(_text, gpu.device_files))
    if profiles := gpu_node.status.mig_profiles:
        gpu_node.status.mig_profiles = _profiles(tuple(profiles.items()))


def share_slice(listing: VendorSlice) -> None:
    for device in listing.spec.devices:
        device.attributes = {
            _text(name): _attribute(value.string, value.version, value.int, value.bool)
            for name, value in device.attributes.items()
        }
