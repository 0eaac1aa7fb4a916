"""Builds the merge patches with which a stack writes its labels and its record on a Node. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gpufleet.api.meta import Manifest
from gpufleet.api.names import ALLOCATOR_LABEL, OUTDATED_TAINT_PREFIX, Allocator, Vendor
from gpufleet.api.stack import labels as names
from gpufleet.api.stack.resource import StackAllocator
from gpufleet.kube.types.core import Node, NodeTaint
from gpufleet.operator.stack.membership import Record, record_annotation, record_of, selector_digest, vendor_stack
from gpufleet.operator.stack.node_view import NodeView
from gpufleet.operator.stack.os_release import RELEASE_ANNOTATION
from gpufleet.vendors.common.operands.names import keys_under
from gpufleet.vendors.common.operands.system import FACETS

BETWEEN_ALLOCATORS = "none"
Changes = dict[str, str | None]


@dataclass
class Assignment:
    """The record, driver revision and allocator that a node is to have."""

    record: Record
    revision: str
    allocator: StackAllocator | None
    lift_taint: bool = False
    # Whether it has the taint that makes new pods prefer other nodes. None leaves that as it is.
    outdated: bool | None = None


def member_patch(view: NodeView, assigned: Assignment) -> Manifest:
    """Returns the patch for a member of the stack. It is empty if the node is already as it should be."""
    vendor, stack, present = view.vendor, view.site.stack, view.node.metadata.labels
    member = view.unlabelled._replace(allocator=assigned.allocator or view.unlabelled.allocator)
    same = member.allocator is view.unlabelled.allocator
    wanted = view.wanted_labels if same else vendor_stack(vendor).node_labels(view.site, member)
    missing = {key: value for key, value in wanted.items() if not present.get(key)}
    # A plugin that the spec no longer has keeps its label, because it must outlive the pods that it serves.
    selected = {key for pod in view.pods for key in pod.spec.node_selector if key.startswith(names.OPERAND_SWITCH)}
    labels: Changes = dict.fromkeys(_switches(view) - wanted.keys() - selected) | missing
    driver_label = assigned.record.driver_label or view.driver.label
    chosen = {
        names.member_label(vendor): stack.name,
        names.allocator_label(vendor): str(assigned.allocator or BETWEEN_ALLOCATORS),
    } | ({driver_label: assigned.revision} if assigned.revision else {})
    added = {key: value for key, value in view.record.added.items() if key not in labels} | missing
    record = replace(
        assigned.record,
        selector=view.site.once(selector_digest, lambda: selector_digest(stack)),
        driver_label=driver_label,
        chosen=chosen,
        added={key: value for key, value in added.items() if not key.startswith(vendor_stack(vendor).switch_prefixes)},
    )
    labels |= member.system.labels(*FACETS)
    labels |= {view.record.driver_label: None, driver_label: None, **chosen}
    if not view.pooled:
        ours = assigned.allocator is StackAllocator.GPUFLEET and not record.fenced
        shared = ours and all(_allows_gpufleet(view.node, other) for other in _other_vendors(view))
        labels[ALLOCATOR_LABEL] = Allocator.GPUFLEET if shared else Allocator.VENDOR
    patch = _patch(
        view.node, labels, {record_annotation(vendor): _json(record), RELEASE_ANNOTATION: _json(view.release)}
    )
    return patch | _taints_patch(view, assigned.outdated, assigned.lift_taint)


def _taints_patch(view: NodeView, outdated: bool | None, lift_startup: bool = False) -> Manifest:
    present, key = view.node.spec.taints, OUTDATED_TAINT_PREFIX + view.vendor
    unwanted = {names.STARTUP_TAINT if lift_startup else "", key if outdated is False else ""}
    taints = [taint for taint in present if taint.key not in unwanted]
    if outdated and not any(taint.key == key for taint in present):
        taints.append(NodeTaint(key, "PreferNoSchedule"))
    return {} if taints == list(present) else {"spec": {"taints": taints}}


def untaint_patch(view: NodeView) -> Manifest:
    """Removes the outdated taint from a node that no rollout of this stack will take."""
    return _taints_patch(view, False)


def claimants_patch(view: NodeView) -> Manifest:
    """Stops the operands that have ResourceClaims. They could not terminate once their DRA driver is gone."""
    keys = {key for pod in view.pods if pod.spec.resource_claims for key in pod.spec.node_selector}
    return _patch(view.node, dict.fromkeys(keys & _switches(view)), {})


def leaving_patch(view: NodeView) -> Manifest:
    """Removes the stack's labels and record. Labels that a person has set or changed stay."""
    vendor, record, present = view.vendor, view.record, view.node.metadata.labels
    keys = {key for key in _switches(view) if present[key] in ("", names.RUNNING) or present[key].startswith("paused")}
    keys |= {key for key, value in record.added.items() if present.get(key) == value}
    keys |= {names.member_label(vendor), names.allocator_label(vendor), record.driver_label}
    labels: Changes = dict.fromkeys(keys)
    annotations: Changes = {record_annotation(vendor): None}
    if not _other_vendors(view):
        labels |= dict.fromkeys(names.PREFIX + facet for facet in FACETS)
        annotations[RELEASE_ANNOTATION] = None
        # Only a person takes a node out of the pool, or puts it back.
        if not view.pooled and record.allocator_before != Allocator.POOL:
            labels[ALLOCATOR_LABEL] = record.allocator_before or None
    return _patch(view.node, labels, annotations)


def _switches(view: NodeView) -> set[str]:
    """Returns the labels that turn this stack's operands on. Other vendors' stacks use gpufleet's prefixes too."""
    prefixes = vendor_stack(view.vendor).switch_prefixes
    own = (names.MONITOR_SWITCH, names.OPERAND_SWITCH)
    present = view.node.metadata.labels
    added = {key for key in view.record.added if key.startswith(own) and key in present}
    return added.union(keys_under(present, *prefixes))


def _other_vendors(view: NodeView) -> list[Vendor]:
    labels = view.node.metadata.labels
    return [other for other in Vendor if other is not view.vendor and names.member_label(other) in labels]


def _allows_gpufleet(node: Node, vendor: Vendor) -> bool:
    record = record_of(node, vendor)
    named = node.metadata.labels.get(names.allocator_label(vendor))
    return named == StackAllocator.GPUFLEET and not (record and record.fenced)


def _json(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


def _patch(node: Node, labels: Changes, annotations: Changes) -> Manifest:
    def differing(wanted: Changes, present: Mapping[str, str]) -> Changes:
        return {key: value for key, value in wanted.items() if present.get(key) != value}

    changes = {
        "labels": differing(labels, node.metadata.labels),
        "annotations": differing(annotations, node.metadata.annotations),
    }
    return {"metadata": {key: value for key, value in changes.items() if value}} if any(changes.values()) else {}
