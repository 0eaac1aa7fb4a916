"""Decides which stack a node belongs to, and reads what that stack has recorded about it. No I/O.

The record is an annotation on the Node, written in the same patch as the labels that it explains.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from enum import Enum, StrEnum, auto
from functools import cache, lru_cache
from typing import NamedTuple

import msgspec

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Model, Time
from gpufleet.api.names import Vendor
from gpufleet.api.stack.labels import PREFIX, member_label
from gpufleet.api.stack.resource import GPUStack, NodeExpression, StackAllocator
from gpufleet.fleet.cards import is_virtual
from gpufleet.kube.types.core import Node
from gpufleet.vendors.common.operands.pods import revision_of
from gpufleet.vendors.common.operands.vendor import VendorStack
from gpufleet.vendors.registry import load

RECORD_VERSION = 1
# Discovery daemons write the labels in these domains, which can disappear while such a daemon restarts.
_DISCOVERED = ("feature.node.kubernetes.io", "nvidia.com", "intel.com", "amd.com")


class Target(Model):
    """The driver revision and the allocator. On a node in service they change only under a hold."""

    revision: str
    allocator: StackAllocator


class Outcome(StrEnum):
    VALIDATING = "Validating"
    DONE = "Done"
    FAILED = "Failed"


class Move(Model):
    """The node's latest upgrade under a hold."""

    target: Target
    at: Time
    outcome: Outcome
    # The UIDs of operand pods that started before the upgrade, and must be replaced to validate it.
    stale_pods: tuple[str, ...] = ()
    healthy_gpus: int = 0
    # When the faults that the node already had began, by the node's clock. None in an older record.
    earlier_faults: tuple[Time, ...] | None = None
    # The first fault that the operator saw soon after the upgrade.
    fault: str = ""


class Record(Model):
    version: int
    # A digest of the selector that the node last matched.
    selector: str = ""
    driver_label: str = ""
    # The labels that name its stack, allocator and driver, so that one that is deleted can be put back.
    chosen: dict[str, str] = {}
    # The vendor's labels that the stack has set.
    added: dict[str, str] = {}
    # The value of the label gpufleet.dev/allocator before the node joined.
    allocator_before: str = ""
    # Whether the node has ever validated or had GPU users. Until then, a change needs no hold.
    in_service: bool = False
    move: Move | None = None
    # The drain for this target timed out once, under the hold with this UID.
    deferred: Target | None = None
    abandoned_hold: str = ""
    # The upgrade failed, so gpufleet allocates none of the node's GPUs.
    fenced: bool = False


def record_annotation(vendor: Vendor) -> str:
    return f"{PREFIX}{vendor}"


def record_of(node: Node, vendor: Vendor) -> Record | None:
    """Nodes with equal records share one, so copy it before you change it."""
    text = node.metadata.annotations.get(record_annotation(vendor))
    return None if text is None else _parse_record(text)


@lru_cache(64)
def _parse_record(text: str) -> Record:
    try:
        return msgspec.json.decode(text, type=Record)
    except msgspec.DecodeError:
        return Record(RECORD_VERSION, in_service=True)


def lost_labels(node: Node, vendor: Vendor, stacks: Container[str]) -> dict[str, str]:
    """Returns the recorded labels that someone has deleted from the node, if their stack still exists."""
    chosen = record.chosen if (record := record_of(node, vendor)) else {}
    if chosen.get(member_label(vendor), "") not in stacks:
        return {}
    return {key: value for key, value in chosen.items() if not node.metadata.labels.get(key)}


class Standing(Enum):
    JOINING = auto()
    MEMBER = auto()
    LEAVING = auto()
    REFUSED = auto()


class Place(NamedTuple):
    standing: Standing
    # The other stack, or the vendor's operator, that manages the node.
    rival: str = ""


class Rival(NamedTuple):
    """A resource of a vendor's own operator, such as a ClusterPolicy. StackController leave its nodes alone."""

    vendor: Vendor
    title: str
    selector: Mapping[str, str]


@cache
def vendor_stack(vendor: Vendor) -> VendorStack:
    """Imports a vendor's operands, when its first stack is seen."""
    found: VendorStack = load(vendor, "operands.vendor").STACK
    return found


def selector_digest(stack: GPUStack) -> str:
    return revision_of(stack.spec.node_selector, stack.spec.node_expressions)


def selects(stack: GPUStack, node: Node, *, matched_before: bool = False) -> bool:
    """Whether the stack's selector matches. With `matched_before`, a missing discovered label is forgiven."""
    labels = node.metadata.labels
    equalities = (NodeExpression(key, "In", (value,)) for key, value in stack.spec.node_selector.items())
    return not is_virtual(node) and all(
        _matches(term, labels) or (matched_before and term.key not in labels and _is_discovered(term.key))
        for term in (*equalities, *stack.spec.node_expressions)
    )


def _matches(expression: NodeExpression, labels: Mapping[str, str]) -> bool:
    if expression.operator in ("In", "NotIn"):
        return (labels.get(expression.key) in expression.values) == (expression.operator == "In")
    return (expression.key in labels) == (expression.operator == "Exists")


def _is_discovered(key: str) -> bool:
    return key.partition("/")[0].endswith(_DISCOVERED)


def has_gpus(vendor: Vendor, node: Node, gpu_node: GPUNode | None) -> bool:
    listed = gpu_node is not None and any(gpu.vendor is vendor for gpu in gpu_node.status.gpus)
    return listed or any(node.metadata.labels.get(key) == "true" for key in vendor_stack(vendor).presence_labels)


def place_of(
    stack: GPUStack, node: Node, gpu_node: GPUNode | None, stacks: Sequence[GPUStack], rivals: Iterable[Rival]
) -> Place | None:
    """Returns None for a node that does not concern the stack. A node stays with its stack, or joins the oldest."""
    vendor = stack.vendor
    holder = node.metadata.labels.get(member_label(vendor))
    if holder == stack.name:
        record = record_of(node, vendor)
        # Missing labels may only mean that discovery is down. A GPUNode that lists no such GPU is proof.
        emptied = gpu_node and gpu_node.status.boot_id and not any(gpu.vendor is vendor for gpu in gpu_node.status.gpus)
        gone = emptied and not has_gpus(vendor, node, gpu_node)
        selected = selects(stack, node) or (
            record and record.selector == selector_digest(stack) and selects(stack, node, matched_before=True)
        )
        if stack.deleting or gone or not selected:
            return Place(Standing.LEAVING)
        return Place(Standing.MEMBER, _operator_on(node, vendor, rivals))
    if stack.deleting or not (selects(stack, node) and has_gpus(vendor, node, gpu_node)):
        return None
    if operator := _operator_on(node, vendor, rivals):
        return Place(Standing.REFUSED, operator)
    if holder and not any(other.name == holder for other in stacks):
        return Place(Standing.REFUSED, f"GPUStack {holder}, which is gone (remove the label {member_label(vendor)})")
    peers = (peer for peer in stacks if peer.vendor is vendor and not peer.deleting and selects(peer, node))
    first = holder or min([stack, *peers], key=_seniority).name
    return Place(Standing.JOINING) if first == stack.name else Place(Standing.REFUSED, f"GPUStack {first}")


def _seniority(stack: GPUStack) -> tuple[float, str]:
    created = stack.metadata.creation_timestamp
    return created.timestamp() if created else 0, stack.name


def _operator_on(node: Node, vendor: Vendor, rivals: Iterable[Rival]) -> str:
    labels = node.metadata.labels.items()
    return next((rival.title for rival in rivals if rival.vendor is vendor and rival.selector.items() <= labels), "")
