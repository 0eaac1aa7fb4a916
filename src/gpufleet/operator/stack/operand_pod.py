"""A slim copy of `kube.types.pod.Pod`, because the operator caches tens of thousands of operand pods."""

from functools import lru_cache

import msgspec
from msgspec import field

from gpufleet.api.meta import Kind, Model, Object, Time
from gpufleet.api.names import Vendor
from gpufleet.api.stack import labels


class _PodLabels(msgspec.Struct, frozen=True, gc=False):
    stack: str = field(default="", name=labels.STACK)
    operand: str = field(default="", name=labels.OPERAND)
    revision: str = field(default="", name=labels.REVISION)


class _PodMetadata(Model):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: Time | None = None
    labels: _PodLabels = field(default_factory=_PodLabels)


class _PodSpec(Model):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    resource_claims: tuple[Model, ...] = ()


class _Waiting(Model):
    reason: str = ""


class _State(Model):
    waiting: _Waiting | None = None


class _Container(Model):
    name: str
    ready: bool = False
    state: _State | None = None


class _Condition(Model):
    type: str
    status: str


class _PodStatus(Model):
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()

    def __post_init__(self) -> None:
        """Keeps only whether the pod is Ready, and its first container that is not."""
        ready = any(found.type == "Ready" and found.status == "True" for found in self.conditions)
        containers = () if ready else (*self.init_container_statuses, *self.container_statuses)
        self.container_statuses = tuple(container for container in containers if not container.ready)[:1]
        self.conditions, self.init_container_statuses = _READY if ready else (), ()


_READY = (_Condition("Ready", "True"),)
_READY_STATUS = _PodStatus(_READY)
_ALLOCATOR_LABELS = tuple(map(labels.allocator_label, Vendor))


@lru_cache(maxsize=1024)
def _shared(
    namespace: str, own: _PodLabels, selector: tuple[tuple[str, str], ...]
) -> tuple[str, _PodLabels, dict[str, str]]:
    return namespace, own, dict(selector)


class OperandPod(Object, kw_only=True):
    KIND = Kind("v1", "Pod", "pods")
    metadata: _PodMetadata  # type: ignore[assignment]
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)

    def share(self) -> None:
        """Saves memory by making the pods of one DaemonSet share their equal parts."""
        metadata, spec = self.metadata, self.spec
        common = _shared(metadata.namespace, metadata.labels, tuple(spec.node_selector.items()))
        metadata.namespace, metadata.labels, spec.node_selector = common
        if self.status == _READY_STATUS:
            self.status = _READY_STATUS

    @property
    def ready(self) -> bool:
        return bool(self.status.conditions) and not self.deleting

    @property
    def allocator(self) -> str:
        """The allocator that its node selector requires, if any."""
        for key in _ALLOCATOR_LABELS:
            if key in self.spec.node_selector:
                return self.spec.node_selector[key]
        return ""

    @property
    def trouble(self) -> str:
        if self.deleting:
            return "is terminating"
        for container in self.status.container_statuses:
            waiting = container.state and container.state.waiting
            return f"waits for its container {container.name}" + (f" ({waiting.reason})" if waiting else "")
        return "is not Ready"
