"""Pods: `Pod` for most readers, and `SlimPod` for those that list or cache all the pods of a cluster."""

from msgspec import field

from gpufleet.api.meta import Condition, Kind, Metadata, Model, Object, Time, is_true
from gpufleet.kube.quantity import count_of
from gpufleet.kube.types.dra import NodeSelector, Toleration

# A field selector for the pods that have not finished.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
BOUND_PODS = f"spec.nodeName!=,{UNFINISHED}"


class Resources(Model):
    limits: dict[str, str] = {}


class SlimContainer(Model):
    resources: Resources = field(default_factory=Resources)
    # "Always" makes an init container a sidecar.
    restart_policy: str = ""

    def limit(self, resource: str) -> int:
        return count_of(self.resources.limits.get(resource, ""))


class SlimPodSpec(Model):
    node_name: str = ""
    containers: tuple[SlimContainer, ...] = ()
    init_containers: tuple[SlimContainer, ...] = ()


class SlimPodStatus(Model):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()


_NO_SPEC = SlimPodSpec()
_READY = (Condition("Ready", "True"),)


class SlimPod(Object, kw_only=True):
    """A pod's node, resource limits, phase and conditions. Use it to list or cache the pods of a whole fleet."""

    KIND = Kind("v1", "Pod", "pods")
    spec: SlimPodSpec = field(default_factory=SlimPodSpec)
    status: SlimPodStatus = field(default_factory=SlimPodStatus)

    @property
    def ready(self) -> bool:
        return is_true(self.status.conditions, "Ready")

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def extended_resources(self) -> set[str]:
        """The names of the extended resources, such as nvidia.com/gpu, that its containers ask for."""
        containers = (*self.spec.init_containers, *self.spec.containers)
        return {name for container in containers for name in container.resources.limits if "/" in name}

    def limit(self, resource: str) -> int:
        """Returns how much of an extended resource the scheduler counts for the pod.

        Init containers run one at a time, so they reuse the same devices. A sidecar keeps its own.
        """
        sidecars = peak = 0
        for container in self.spec.init_containers:
            peak = max(peak, sidecars + container.limit(resource))
            if container.restart_policy == "Always":
                sidecars += container.limit(resource)
        return max(peak, sidecars + sum(container.limit(resource) for container in self.spec.containers))


def shrink_pod(pod: SlimPod) -> None:
    """Keeps only a pod's name, phase and readiness, and its spec if it asks for an extended resource.

    Pass it as an informer's `shrink` to cache every pod of a cluster.
    """
    old = pod.metadata
    pod.metadata = Metadata(
        old.name, old.namespace, resource_version=old.resource_version, deletion_timestamp=old.deletion_timestamp
    )
    pod.status.conditions = _READY if pod.ready else ()
    if not pod.extended_resources:
        pod.spec = _NO_SPEC


class VolumeMount(Model, gc=False):
    name: str = ""
    mount_path: str = ""


class Container(SlimContainer):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()


class HostPath(Model):
    path: str
    type: str = ""


class EmptyDir(Model):
    medium: str = ""
    size_limit: str = ""


class Volume(Model):
    name: str = ""
    host_path: HostPath | None = None
    empty_dir: EmptyDir | None = None


class ClaimReference(Model):
    resource_claim_name: str = ""
    name: str = ""
    resource_claim_template_name: str = ""


class NodeAffinity(Model):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Model):
    node_affinity: NodeAffinity | None = None


class SchedulingGate(Model):
    name: str


class PodSpec(SlimPodSpec):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    scheduler_name: str = ""
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    runtime_class_name: str = ""
    resource_claims: tuple[ClaimReference, ...] = ()
    volumes: tuple[Volume, ...] = ()
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30

    @property
    def required_nodes(self) -> NodeSelector:
        """The pod's required node affinity. It has no terms if the pod has none."""
        affinity = self.affinity.node_affinity if self.affinity else None
        return affinity.required if affinity and affinity.required else NodeSelector()


class Waiting(Model):
    reason: str = ""
    message: str = ""


class Running(Model):
    started_at: Time | None = None


class Terminated(Model):
    exit_code: int
    reason: str = ""
    message: str = ""
    finished_at: Time | None = None
    started_at: Time | None = None


class ContainerState(Model):
    """At most one field is set. If none is, the state is unknown."""

    waiting: Waiting | None = None
    terminated: Terminated | None = None
    running: Running | None = None


class ContainerStatus(Model):
    name: str = ""
    state: ContainerState = field(default_factory=ContainerState)
    ready: bool = False
    started: bool | None = None
    restart_count: int = 0
    last_state: ContainerState = field(default_factory=ContainerState)
    container_id: str = field(default="", name="containerID")


class PodStatus(SlimPodStatus):
    reason: str = ""
    message: str = ""
    start_time: Time | None = None
    host_ip: str = field(default="", name="hostIP")
    pod_ip: str = field(default="", name="podIP")
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimReference, ...] = ()
    extended_resource_claim_status: ClaimReference | None = None


class Pod(SlimPod, kw_only=True):
    """A pod with all the fields that controllers and explanations read. For a whole fleet's pods, use `SlimPod`."""

    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def container_statuses(self) -> tuple[ContainerStatus, ...]:
        """The statuses of the init containers, followed by those of the regular containers."""
        return self.status.init_container_statuses + self.status.container_statuses

    def condition(self, type: str) -> Condition:
        """Returns the condition of this type, or one with the status Unknown if the pod has none."""
        return next((found for found in self.status.conditions if found.type == type), Condition(type, "Unknown"))

    @property
    def claim_names(self) -> set[str]:
        """The claims that it names, that its templates made, and that the scheduler made for its extended resources."""
        claims = (*self.spec.resource_claims, *self.status.resource_claim_statuses)
        references = (*claims, self.status.extended_resource_claim_status)
        return {found.resource_claim_name for found in references if found and found.resource_claim_name}
