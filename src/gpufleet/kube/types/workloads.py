"""The kinds that create pods: Jobs, Deployments, ReplicaSets and DaemonSets."""

from msgspec import field

from gpufleet.api.meta import Conditions, Kind, Metadata, Model, Object
from gpufleet.kube.types.pod import PodSpec


class PodTemplate(Model):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)


class ExitCodes(Model):
    operator: str = "In"
    values: tuple[int, ...] = ()


class ConditionPattern(Model):
    type: str = ""
    status: str = "True"


class FailureRule(Model):
    action: str = ""
    on_exit_codes: ExitCodes | None = None
    on_pod_conditions: tuple[ConditionPattern, ...] | None = None


class FailurePolicy(Model):
    rules: tuple[FailureRule, ...] = ()


class UncountedPods(Model):
    failed: tuple[str, ...] = ()


class JobSpec(Model):
    active_deadline_seconds: int = 0
    template: PodTemplate = field(default_factory=PodTemplate)
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: FailurePolicy | None = None
    pod_replacement_policy: str = ""
    suspend: bool = False


class JobStatus(Model):
    conditions: Conditions = ()
    # These four count pods.
    failed: int = 0
    active: int = 0
    succeeded: int = 0
    terminating: int = 0
    uncounted_terminated_pods: UncountedPods | None = None


class Job(Object, kw_only=True):
    KIND = Kind("batch/v1", "Job", "jobs")
    spec: JobSpec = field(default_factory=JobSpec)
    status: JobStatus = field(default_factory=JobStatus)

    @property
    def node(self) -> str:
        return self.spec.template.spec.node_name


class ReplicatedSpec(Model):
    replicas: int = 0
    template: PodTemplate = field(default_factory=PodTemplate)


class ReplicatedStatus(Model):
    replicas: int = 0
    ready_replicas: int = 0


class Deployment(Object, kw_only=True):
    KIND = Kind("apps/v1", "Deployment", "deployments")
    spec: ReplicatedSpec = field(default_factory=ReplicatedSpec)
    status: ReplicatedStatus = field(default_factory=ReplicatedStatus)


class ReplicaSet(Object, kw_only=True):
    KIND = Kind("apps/v1", "ReplicaSet", "replicasets")
    spec: ReplicatedSpec = field(default_factory=ReplicatedSpec)
    status: ReplicatedStatus = field(default_factory=ReplicatedStatus)


class UpdateStrategy(Model):
    type: str = ""


class DaemonSetSpec(Model):
    template: PodTemplate = field(default_factory=PodTemplate)
    update_strategy: UpdateStrategy = field(default_factory=UpdateStrategy)


class DaemonSetStatus(Model):
    observed_generation: int = 0
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    number_ready: int = 0


class DaemonSet(Object, kw_only=True):
    KIND = Kind("apps/v1", "DaemonSet", "daemonsets")
    spec: DaemonSetSpec = field(default_factory=DaemonSetSpec)
    status: DaemonSetStatus = field(default_factory=DaemonSetStatus)
