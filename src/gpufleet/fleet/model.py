"""Answers "is this GPU free, and who has it?" for one node.

`status`, `why`, the dashboard and the dispatch agent read the cluster in different ways. Each puts what it has read
about a node into a `NodeModel`, so all of them give the same answer. Nothing here does I/O.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property

import msgspec

from gpufleet.api.gpunode import GPU, GPUNode, Incident, Subject
from gpufleet.api.health import Action, Health
from gpufleet.api.lease import GPULease
from gpufleet.api.meta import condition_of, is_true
from gpufleet.api.names import DRIVER, Allocator
from gpufleet.api.nodehold import NodeHold, Scope
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.fleet.capacity import Account
from gpufleet.fleet.cards import Card, cards_of, own_devices
from gpufleet.fleet.shares import Share, share_of, with_amounts
from gpufleet.kube.quantity import count_of
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import ResourceClaim, VendorSlice
from gpufleet.kube.types.pod import Pod, SlimPod
from gpufleet.support.clock import SYSTEM_CLOCK
from gpufleet.vendors.registry import VENDOR_DRIVERS, WHOLE_GPU_RESOURCES, gpu_node_of, is_gpu_resource

# A field selector cannot name several drivers, so this one has every driver's slices but gpufleet's own.
OTHER_SLICES = f"spec.driver!={DRIVER},spec.driver!={POOL_DRIVER}"
ZONE_LABEL = "topology.kubernetes.io/zone"
# A node that is NotReady for this long has an incident. A restart of its kubelet takes less.
NOT_READY_PATIENCE = timedelta(seconds=60)

# A device as a claim names it: (driver, device).
DeviceKey = tuple[str, str]


class State(StrEnum):
    FREE = "Free"
    IN_USE = "InUse"
    FENCED = "Fenced"
    HELD = "Held"
    NOT_READY = "NotReady"
    # A vendor's allocator hands it out, so gpufleet may know only how many of the node's GPUs are in use.
    EXTERNAL = "External"
    UNKNOWN = "Unknown"


class GPUStatus(msgspec.Struct, omit_defaults=True):
    uuid: str
    pci: str
    model: str
    health: Health
    state: State
    reason: str
    pods: list[str]
    incidents: list[Incident]
    # The claims that have only a part of it.
    shares: tuple[Share, ...] = ()

    @property
    def users(self) -> list[str]:
        return with_amounts(self.pods, self.shares)

    @property
    def needs_attention(self) -> bool:
        return self.health is not Health.HEALTHY or self.state not in (State.FREE, State.IN_USE, State.EXTERNAL)


class NodeStatus(msgspec.Struct):
    name: str
    allocator: str
    gpus: list[GPUStatus]
    account: Account
    # The health sources that cannot be read, each with the cause.
    unknown_sources: dict[str, str] = msgspec.field(default_factory=dict, name="unknownSources")


@dataclass
class NodeModel:
    """The objects that concern one node, and what follows from them."""

    name: str
    node: Node | None = None
    gpu_node: GPUNode | None = None
    holds: Sequence[NodeHold] = ()
    slices: Sequence[VendorSlice] = ()
    claims: Sequence[ResourceClaim] = ()
    leases: Sequence[GPULease] = ()
    # gpufleet's own pod on the node. There can be two during an upgrade.
    agents: Sequence[Pod] = ()
    # At least the unfinished pods that ask a device plugin for GPUs, unless `pods_known` is false.
    pods: Sequence[SlimPod] = ()
    pods_known: bool = True
    # The plurals of the kinds that could not be read. That such an object is missing here proves nothing.
    unread: Set[str] = frozenset()
    now: datetime = field(default_factory=SYSTEM_CLOCK.now, compare=False)

    @property
    def gpus(self) -> Sequence[GPU]:
        return self.gpu_node.status.gpus if self.gpu_node else ()

    @property
    def labels(self) -> dict[str, str]:
        return self.node.metadata.labels if self.node else {}

    @property
    def cordoned(self) -> bool:
        return bool(self.node and self.node.spec.unschedulable)

    @property
    def allocator(self) -> str:
        """Who is named to hand out the GPUs. Empty if the node has no GPUNode."""
        return self.gpu_node.status.allocator if self.gpu_node else ""

    @property
    def allocating(self) -> bool:
        """Whether gpufleet hands out the GPUs now, either on the node or through the pool."""
        conditions = self.gpu_node.status.conditions if self.gpu_node else ()
        return self.allocator == Allocator.POOL or is_true(conditions, "Allocating")

    @property
    def left_to_vendor(self) -> bool:
        return bool(self.gpus) and not self.allocating

    @property
    def silence(self) -> str:
        """Why the GPUNode may be out of date, or empty. It keeps its last status when the pod that writes it dies."""
        if "nodes" not in self.unread and not (self.node and self.node.ready):
            return "the node is not Ready"
        if "pods" not in self.unread and not any(pod.ready for pod in self.agents):
            return "gpufleet is not ready on the node"
        return ""

    @cached_property
    def cards(self) -> list[Card]:
        """The GPUs of the inventory in their order, followed by those that only a vendor's driver lists."""
        return cards_of(self.gpu_node, self.vendor_slices)

    @property
    def vendor_slices(self) -> list[VendorSlice]:
        return [listing for listing in self.slices if listing.spec.driver in VENDOR_DRIVERS]

    @property
    def users_known(self) -> bool:
        return ("gpuleases" if self.allocator == Allocator.POOL else "resourceclaims") not in self.unread

    @cached_property
    def users(self) -> dict[DeviceKey, list[str]]:
        """The pods that have each allocated device, as namespace/name. A pooled GPU's device name is its UUID."""
        users: dict[DeviceKey, list[str]] = {}
        for claim in self.claims:
            pods = self.pods_of(claim) or [f"claim {claim.key}"]
            for device in claim.devices:
                # Admin access does not keep a device from others.
                if not device.admin_access:
                    users.setdefault(device.occupies, []).extend(pods)
        for lease in self.leases:
            pods = [f"{lease.spec.claim.namespace}/{pod.name}" for pod in lease.spec.consumers]
            for uuid in (uuid for server in lease.spec.servers if server.node == self.name for uuid in server.gpus):
                users.setdefault((POOL_DRIVER, uuid), []).extend(pods or [f"lease {lease.name}"])
        return users

    def pods_of(self, claim: ResourceClaim) -> list[str]:
        return [f"{claim.metadata.namespace}/{pod.name}" for pod in claim.status.pods]

    def devices_of(self, gpu: GPU) -> set[DeviceKey]:
        """Returns every name under which a claim or a lease can have this GPU or one of its partitions."""
        # Building the cards would double the cost of a large fleet's status, and only a vendor's slices need them.
        card = next(card for card in self.cards if gpu.pci in card.names) if self.slices else None
        return (card.devices if card else own_devices(gpu)) | {(POOL_DRIVER, gpu.uuid)}

    def users_of(self, gpu: GPU) -> list[str]:
        used = self.users and self.users.keys() & self.devices_of(gpu)
        return sorted({pod for device in used for pod in self.users[device]}) if used else []

    def shares_of(self, gpu: GPU) -> tuple[Share, ...]:
        """Returns the shares and the MIG devices that claims have of this GPU."""
        if not (gpu.sharing or gpu.partitions or self._has_shares):
            return ()
        profiles = self.gpu_node.status.mig_profiles if self.gpu_node else {}
        found = (
            share_of(gpu, device, claim.key, self.pods_of(claim), profiles)
            for claim in sorted(self.claims, key=lambda claim: claim.key)
            for device in claim.devices
            if device.pool == self.name
        )
        return tuple(filter(None, found))

    @cached_property
    def _has_shares(self) -> bool:
        """Shares outlast the node's label."""
        return any(device.consumed_capacity for claim in self.claims for device in claim.devices)

    @property
    def outage(self) -> Incident | None:
        """The incident of a GPU node that stays NotReady. It is stored nowhere, since the node cannot report it."""
        ready = condition_of(self.node.status.conditions, "Ready") if self.node and self.gpus else None
        if not ready or ready.status == "True" or not (since := ready.last_transition_time):
            return None
        # A node is expected to be down while it is drained and held.
        if self.now - since < NOT_READY_PATIENCE or any(hold.ready and hold.scope is Scope.NODE for hold in self.holds):
            return None
        message = f"the node is NotReady: {ready.message or ready.reason}".removesuffix(": ")
        return Incident("", "node", "not-ready", Action.INSPECT, 1, since, since, message, subject=Subject.NODE)

    @property
    def incidents(self) -> Sequence[Incident]:
        """The node's open incidents."""
        reported = self.gpu_node.status.incidents if self.gpu_node else ()
        return (*reported, outage) if (outage := self.outage) else reported

    @property
    def unknown_sources(self) -> dict[str, str]:
        return self.gpu_node.status.unknown_sources if self.gpu_node else {}

    def incidents_of(self, gpu: GPU) -> list[Incident]:
        return [incident for incident in self.incidents if gpu.suffers(incident)]

    def requested(self, resource: str) -> int:
        """Returns how many units of a device plugin's resource the node's pods have."""
        return sum(pod.limit(resource) for pod in self.pods)

    def capacity(self, resource: str) -> int:
        return count_of(self.node.status.capacity.get(resource, "")) if self.node else 0

    def allocatable(self, resource: str) -> int:
        return count_of(self.node.status.allocatable.get(resource, "")) if self.node else 0

    def vendor_use(self, gpu_count: int) -> Account:
        """Counts the whole GPUs that a vendor's allocator has handed out, and those that it still offers."""
        if self.slices:
            # A claim names a pool and no node. Each vendor's driver names the pool after its node.
            cards = cards_of(None, (listing for listing in self.slices if listing.spec.pool.name == self.name))
            idle = [card for card in cards if card.devices.isdisjoint(self.users)]
            use = Account(in_use=len(cards) - len(idle), free=sum(not card.broken for card in idle))
            return use if self.users_known else Account()
        offered = list(filter(self.capacity, WHOLE_GPU_RESOURCES))
        # With more units than GPUs they are time slices, which do not tell how many GPUs are busy.
        if not self.pods_known or sum(map(self.capacity, offered)) > gpu_count:
            return Account()
        free = sum(max(0, self.allocatable(resource) - self.requested(resource)) for resource in offered)
        return Account(in_use=sum(map(self.requested, offered)), free=free)

    def status(self) -> NodeStatus:
        silence, allocating, gpus = self.silence, self.allocating, []
        open_incidents = self.incidents
        for gpu in self.gpus:
            health = Health.UNKNOWN if silence and gpu.health is Health.HEALTHY else gpu.health
            pods, incidents = self.users_of(gpu), list(filter(gpu.suffers, open_incidents))
            state, reason = self._state(gpu, health, allocating=allocating, in_use=bool(pods))
            reason, shares = reason or silence, self.shares_of(gpu) if pods else ()
            gpus.append(GPUStatus(gpu.uuid, gpu.pci, gpu.model, health, state, reason, pods, incidents, shares))
        return NodeStatus(self.name, self.allocator, gpus, self._account(gpus), self.unknown_sources)

    @cached_property
    def _closed_by(self) -> str:
        """Says what keeps new work off the node while its present work goes on. Empty if nothing does."""
        if holds := [hold.name for hold in self.holds if hold.admitted and hold.scope is Scope.CLOSE]:
            return f"by {', '.join(holds)}"
        return "the node is cordoned" if self.cordoned else ""

    def _state(self, gpu: GPU, health: Health, *, allocating: bool, in_use: bool) -> tuple[State, str]:
        assert self.gpu_node
        if health.faulty and allocating:
            return State.FENCED, gpu.reason
        if holds := [_title_of(hold) for hold in self.holds if hold.withdraws(gpu)]:
            return State.HELD, f"by {', '.join(holds)}"
        if health is Health.UNKNOWN:
            return State.UNKNOWN, gpu.reason
        if not allocating:
            why_not = condition_of(self.gpu_node.status.conditions, "Allocating")
            return State.EXTERNAL, gpu.reason if health.faulty or not why_not else why_not.message
        if in_use:
            return State.IN_USE, ""
        if self._closed_by and self.users_known:
            return State.HELD, self._closed_by
        if gpu.reason:
            return State.HELD if gpu.withdrawn else State.NOT_READY, gpu.reason
        if not self.users_known:
            return State.UNKNOWN, f"{'leases' if self.allocator == Allocator.POOL else 'claims'} cannot be read"
        return State.FREE, ""

    def _account(self, gpus: list[GPUStatus]) -> Account:
        count = [gpu.state for gpu in gpus].count
        vendors = self.vendor_use(len(gpus)) if count(State.EXTERNAL) else Account()
        in_use = min(vendors.in_use, count(State.EXTERNAL))
        # A vendor's allocator may still offer a faulty GPU. That one is neither free nor fenced.
        healthy = sum(gpu.state is State.EXTERNAL and gpu.health is Health.HEALTHY for gpu in gpus)
        idle = max(0, min(vendors.free, healthy - in_use))
        return Account(
            total=len(gpus),
            free=count(State.FREE) + (0 if self._closed_by else idle),
            in_use=count(State.IN_USE) + in_use,
            fenced=count(State.FENCED) + count(State.NOT_READY),
            held=count(State.HELD) + (idle if self._closed_by else 0),
            unknown=count(State.UNKNOWN) + count(State.EXTERNAL) - in_use - idle,
        )


def _title_of(hold: NodeHold) -> str:
    """Names a hold. One on a dead node also says why, since that node's incident is hidden while it is held."""
    state = ", and is off" * hold.spec.powered_off
    return f"{hold.name} (the node stopped answering{state})" if hold.spec.node_down else hold.name


def nodes_of_claim(claim: ResourceClaim) -> set[str]:
    """Returns the nodes whose devices a claim has. A driver of local GPUs names each pool after its node."""
    return {device.pool for device in claim.devices}


def nodes_of_lease(lease: GPULease) -> set[str]:
    return {server.node for server in lease.spec.servers}


def nodes_of_pod(pod: SlimPod) -> list[str]:
    """Returns the pod's node if the pod asks a device plugin for a GPU."""
    return [pod.spec.node_name] if any(map(is_gpu_resource, pod.extended_resources)) else []


def nodes_of_slice(listing: VendorSlice) -> list[str]:
    return [node] if (node := gpu_node_of(listing)) else []
