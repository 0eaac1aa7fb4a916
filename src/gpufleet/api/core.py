"""Built-in kinds other than those of dynamic resource allocation."""

from msgspec import field

from gpufleet.api.meta import Condition, Kind, Model, Object, is_true


class NodeInfo(Model):
    boot_id: str = field(default="", name="bootID")


class NodeStatus(Model):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    node_info: NodeInfo = field(default_factory=NodeInfo)


class Node(Object, kw_only=True):
    KIND = Kind("v1", "Node", "nodes")
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def ready(self) -> bool:
        return is_true(self.status.conditions, "Ready")


class PodSpec(Model):
    node_name: str = ""


class PodStatus(Model):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()


class Pod(Object, kw_only=True):
    KIND = Kind("v1", "Pod", "pods")
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def ready(self) -> bool:
        return is_true(self.status.conditions, "Ready")


class Event(Object, kw_only=True):
    KIND = Kind("events.k8s.io/v1", "Event", "events")
    type: str = ""
    reason: str = ""
    note: str = ""


class LeaseSpec(Model):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0


class Lease(Object, kw_only=True):
    KIND = Kind("coordination.k8s.io/v1", "Lease", "leases")
    spec: LeaseSpec = field(default_factory=LeaseSpec)
