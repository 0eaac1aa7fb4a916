"""Gathers what a stack knows about one node: what it runs now, and what it should run. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace
from propcache import cached_property

from gpufleet.api.gpunode import GPU, GPUNode, Subject
from gpufleet.api.health import Health
from gpufleet.api.meta import is_true
from gpufleet.api.names import ALLOCATOR_LABEL, Allocator, Vendor
from gpufleet.api.nodehold import NodeHold, Priority, Scope
from gpufleet.api.stack.labels import STACK, allocator_label
from gpufleet.api.stack.resource import GPUStack, StackAllocator
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import VendorSlice
from gpufleet.operator.stack.membership import (
    RECORD_VERSION,
    Place,
    Record,
    Rival,
    Standing,
    Target,
    lost_labels,
    place_of,
    record_of,
    vendor_stack,
)
from gpufleet.operator.stack.operand_pod import OperandPod
from gpufleet.operator.stack.os_release import Release, release_of, stored_release, system_of
from gpufleet.vendors.common.operands.vendor import Driver, Link, Member, Site
from gpufleet.vendors.registry import VENDORS, is_gpu_resource

# GPUs fail on every driver version. Only a fault this soon after an upgrade counts against the new one.
FAULT_WINDOW = timedelta(hours=1)


@dataclass
class NodeView:
    """The `all_` fields have all of the node's objects. `slices`, `holds` and `pods` have only this stack's."""

    site: Site
    place: Place
    node: Node
    gpu_node: GPUNode | None = None
    all_slices: Sequence[VendorSlice] = ()
    all_holds: Sequence[NodeHold] = ()
    all_pods: Sequence[OperandPod] = ()
    # Labels that someone has deleted. They are restored in `node`, but not yet in the cluster.
    lost: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def pods(self) -> list[OperandPod]:
        return [pod for pod in self.all_pods if pod.metadata.labels.stack == self.site.stack.name]

    @cached_property
    def ready_operands(self) -> set[str]:
        """The operands with a Ready pod, except those that run for another allocator."""
        serving = ("", self.allocator)
        return {pod.metadata.labels.operand for pod in self.pods if pod.ready and pod.allocator in serving}

    @cached_property
    def vendor(self) -> Vendor:
        return self.site.stack.vendor

    @cached_property
    def record(self) -> Record:
        if self.place.standing is Standing.JOINING:
            return Record(RECORD_VERSION, allocator_before=self.node.metadata.labels.get(ALLOCATOR_LABEL, ""))
        return record_of(self.node, self.vendor) or Record(RECORD_VERSION, in_service=True)

    @cached_property
    def release(self) -> Release:
        """The OS to choose a driver for. After a package update, a running driver keeps the old one until a reboot."""
        found, known = release_of(self.node), stored_release(self.node)
        if not known or not known.id or known == found:
            return found
        labels = self.node.metadata.labels
        same_kernel = system_of(self.node, known).labels("kernel").items() <= labels.items()
        # Any vendor's driver counts, because all stacks share the node's OS labels.
        by_kmm = any(key.startswith("kmm.node.kubernetes.io/") and key.endswith(".version.ready") for key in labels)
        loaded = by_kmm or any(pod.ready and pod.metadata.labels.revision for pod in self.all_pods)
        moving = any(STACK in hold.metadata.labels for hold in self.all_holds)
        return known if same_kernel and (loaded or moving or not self.node.ready) else found

    @cached_property
    def slices(self) -> list[VendorSlice]:
        return [listing for listing in self.all_slices if listing.spec.driver == VENDORS[self.vendor].dra_driver]

    @cached_property
    def gpus(self) -> list[GPU]:
        return [gpu for gpu in self.gpu_node.status.gpus if gpu.vendor is self.vendor] if self.gpu_node else []

    @property
    def healthy_gpus(self) -> int:
        return sum(gpu.health in (Health.HEALTHY, Health.DEGRADED) for gpu in self.gpus)

    @cached_property
    def holds(self) -> list[NodeHold]:
        return [hold for hold in self.all_holds if self.site.stack.owns(hold)]

    @property
    def foreign_hold(self) -> NodeHold | None:
        """The hold of a repair or of another rollout that has taken the node's GPUs."""
        others = (hold for hold in self.all_holds if hold not in self.holds and hold.scope is not Scope.CLOSE)
        return next((hold for hold in others if hold.admitted and hold.spec.priority is not Priority.MANUAL), None)

    def resources(self, amounts: dict[str, str]) -> dict[str, str]:
        """Picks the extended resources that the vendor's device plugin offers, or has left behind."""
        domain = f"{self.vendor}."
        return {name: count for name, count in amounts.items() if domain in name and is_gpu_resource(name)}

    @property
    def plugin_offers(self) -> bool:
        return any(count != "0" for count in self.resources(self.node.status.allocatable).values())

    @property
    def gpufleet_offers(self) -> bool:
        return self.gpu_node is not None and is_true(self.gpu_node.status.conditions, "Allocating")

    @property
    def may_have_users(self) -> bool:
        return not self.gpus or any(gpu.driver for gpu in self.gpus) or bool(self.slices) or self.plugin_offers

    @property
    def pooled(self) -> bool:
        named = self.gpu_node.status.allocator if self.gpu_node else ""
        return self.node.metadata.labels.get(ALLOCATOR_LABEL, named) == Allocator.POOL

    @cached_property
    def allocator(self) -> StackAllocator | None:
        """The node's allocator, or None while it changes from one to another."""
        if self.place.standing is not Standing.JOINING:
            named = self.node.metadata.labels.get(allocator_label(self.vendor))
            return StackAllocator(named) if named in list(StackAllocator) else None
        if self.slices or self.plugin_offers:
            return StackAllocator.DRA if self.slices else StackAllocator.DEVICE_PLUGIN
        if self.gpufleet_offers:
            return StackAllocator.GPUFLEET
        # A plugin that has stopped leaves its resources at 0, and the pods that it served may still be running.
        return StackAllocator.DEVICE_PLUGIN if self.resources(self.node.status.capacity) else self._wanted_allocator

    @property
    def _wanted_allocator(self) -> StackAllocator:
        return StackAllocator.GPUFLEET if self.pooled else self.site.stack.spec.allocator

    @cached_property
    def unlabelled(self) -> Member:
        coming = self.record.move.target.allocator if self.record.move else self._wanted_allocator
        return Member(self.node, system_of(self.node, self.release), self.allocator or coming, self.gpus)

    @cached_property
    def wanted_labels(self) -> dict[str, str]:
        return vendor_stack(self.vendor).node_labels(self.site, self.unlabelled)

    @cached_property
    def member(self) -> Member:
        """The node as it will be with the labels that the vendor wants."""
        labels = self.node.metadata.labels
        if not (missing := {key: value for key, value in self.wanted_labels.items() if not labels.get(key)}):
            return self.unlabelled
        metadata = replace(self.node.metadata, labels=labels | missing)
        return self.unlabelled._replace(node=replace(self.node, metadata=metadata))

    @cached_property
    def driver(self) -> Driver:
        return vendor_stack(self.vendor).driver(self.site, self.member)

    @cached_property
    def links(self) -> list[Link]:
        return vendor_stack(self.vendor).links(self.site, self.member)

    @cached_property
    def runs_containers(self) -> bool:
        return vendor_stack(self.vendor).runs_containers(self.site, self.member)

    @cached_property
    def revision(self) -> str:
        return self.node.metadata.labels.get(self.record.driver_label or self.driver.label, "")

    @property
    def _is_relabelled(self) -> bool:
        return bool(self.revision) and self.record.driver_label not in ("", self.driver.label)

    @cached_property
    def target(self) -> Target:
        if self.record.in_service and not self.driver.loadable and not self._is_relabelled:
            # The node could not validate after a change, so its pods would be evicted for nothing.
            return Target(self.revision, self.allocator or self._wanted_allocator)
        return Target(self.driver.revision, self._wanted_allocator)

    @cached_property
    def behind(self) -> bool:
        return self._is_relabelled or (self.revision, self.allocator) != (self.target.revision, self.target.allocator)

    @cached_property
    def faults(self) -> dict[datetime, str]:
        """The GPUs' faults, by when each began. That time is the node's, so it only tells the faults apart."""
        incidents = (*self.gpu_node.status.incidents, *self.gpu_node.status.history) if self.gpu_node else ()
        devices = (device for listing in self.slices for device in listing.spec.devices)
        faults = {
            t.time_added: f"{t.key} on {device.name}" for device in devices for t in device.faults if t.time_added
        }
        for incident in incidents:
            # A driver is not to blame for a fan or a cable.
            if incident.subject in (Subject.NIC, Subject.NODE) and not incident.action.needs_repair:
                continue
            if incident.action.fences and not incident.before_install and any(g.suffers(incident) for g in self.gpus):
                faults[incident.first_seen] = f"{incident.title} on {incident.pci or incident.where}"
        return faults

    @property
    def new_fault(self) -> str:
        """A fault that began soon after the node's last upgrade."""
        if (move := self.record.move) is None:
            return ""
        if move.earlier_faults is not None:
            return move.fault
        return next((title for began, title in self.faults.items() if move.at <= began < move.at + FAULT_WINDOW), "")


def view_of(
    site: Site,
    stacks: Sequence[GPUStack],
    rivals: Sequence[Rival],
    node: Node,
    gpu_node: GPUNode | None,
    slices: Sequence[VendorSlice],
    holds: Sequence[NodeHold],
    pods: Sequence[OperandPod],
) -> NodeView | None:
    """Returns None for a node that does not concern the stack."""
    if lost := lost_labels(node, site.stack.vendor, [stack.name for stack in stacks]):
        node = replace(node, metadata=replace(node.metadata, labels=node.metadata.labels | lost))
    place = place_of(site.stack, node, gpu_node, stacks, rivals)
    return NodeView(site, place, node, gpu_node, slices, holds, pods, lost) if place else None
