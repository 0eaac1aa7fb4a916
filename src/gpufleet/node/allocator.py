"""Whether gpufleet hands out this node's GPUs. No I/O."""

from collections.abc import Iterable

from gpufleet.api.core import Node
from gpufleet.api.meta import Condition, condition
from gpufleet.api.names import ALLOCATOR_LABEL, VENDOR_DRIVERS, Allocator, is_gpu_resource
from gpufleet.api.resource import ResourceSlice

_OPERAND_LABELS = "nvidia.com/gpu.deploy."
_VENDOR_PAUSES = {"paused-for-driver-upgrade": "a driver upgrade", "paused-for-mig-change": "a MIG change"}


def named_allocator(node: Node, default: Allocator) -> str:
    return node.metadata.labels.get(ALLOCATOR_LABEL, default)


def allocating(node: Node, slices: Iterable[ResourceSlice], default: Allocator) -> Condition:
    """Another allocator at work only vetoes. Its absence proves nothing, since it may be starting."""
    named = named_allocator(node, default)
    if named not in list(Allocator):
        message = f"label {ALLOCATOR_LABEL} is {named!r}, which is none of {', '.join(Allocator)}"
        return condition("Allocating", False, "UnknownAllocator", message)
    if named != Allocator.GPUFLEET:
        return condition("Allocating", False, "NotNamed", f"this node's allocator is {named}")
    amounts = [*node.status.allocatable.items(), *node.status.capacity.items()]
    rivals = {f"a device plugin offers {name}" for name, amount in amounts if is_gpu_resource(name) and amount != "0"}
    rivals |= {f"{each.spec.driver} has ResourceSlices" for each in slices if each.spec.driver in VENDOR_DRIVERS}
    if rivals:
        return condition("Allocating", False, "OtherAllocatorActive", "; ".join(sorted(rivals)))
    return condition("Allocating", True, "Named")


def vendor_pause(node: Node) -> str:
    """NVIDIA's operator asks for the GPUs to be let go through these labels, and an open handle would stall it."""
    for key, value in node.metadata.labels.items():
        for suffix, work in _VENDOR_PAUSES.items():
            if key.startswith(_OPERAND_LABELS) and value.endswith(suffix):
                return f"NVIDIA's operator has paused this node for {work}"
    return ""
