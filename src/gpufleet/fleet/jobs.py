"""Groups pods into jobs: the sets of pods that stop together when one of them is evicted.

Only a pod's own metadata is read. So none of the CRDs that are named here has to be installed, and gpufleet needs no
right to read them.
"""

import re
from dataclasses import dataclass, field

from gpufleet.api.meta import Metadata, OwnerReference

_JOBSET = "jobset.sigs.k8s.io"
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
# API groups whose objects own the pods of one job directly: PyTorchJob and its siblings, RayCluster and Volcano's Job.
_JOB_GROUPS = ("kubeflow.org", "ray.io", "batch.volcano.sh")
# A label or annotation that names a pod's group, and the object that has that name.
_POD_GROUPS = (
    ("kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/v1beta1", "Workload"),
    ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/v1beta1", "PodGroup"),
    ("scheduling.volcano.sh/group-name", "scheduling.volcano.sh/v1beta1", "PodGroup"),
    ("pod-group-name", "scheduling.run.ai/v2alpha2", "PodGroup"),
)
_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True, order=True, slots=True)
class JobRef:
    """Identifies a job. All pods of one job give equal references, also after the job has restarted."""

    namespace: str
    kind: str
    name: str
    # The API group tells Kubernetes' Job from Volcano's.
    group: str = "batch"
    # Each group of a LeaderWorkerSet restarts by itself, so each is a job. This is its index.
    part: str = ""
    version: str = field(default="v1", compare=False)
    # Empty if the pod does not carry it.
    uid: str = field(default="", compare=False)

    def __str__(self) -> str:
        part = f" (group {self.part})" if self.part else ""
        return f"{self.kind} {self.namespace}/{self.name}{part}"

    @property
    def key(self) -> str:
        """A text that is equal for equal references, to store in a status."""
        return "/".join(filter(None, (self.namespace, f"{self.kind}.{self.group}", self.name, self.part)))

    def as_owner(self) -> OwnerReference:
        """The object that stands for the job, as an Event refers to it."""
        return OwnerReference(f"{self.group}/{self.version}", self.kind, self.name, self.uid)


def job_of(metadata: Metadata) -> JobRef | None:
    """Returns the job that a pod belongs to, or None if it stands alone, as a replica of a Deployment does."""
    labels = metadata.labels
    owner = next((owner for owner in metadata.owner_references if owner.controller), None)

    def ref(api_version: str, kind: str, name: str, uid: str = "", part: str = "") -> JobRef:
        group, _, version = api_version.rpartition("/")
        return JobRef(metadata.namespace, kind, name, group, part, version, uid)

    # These own their pods through Jobs or StatefulSets, and label them. Kubeflow's TrainJob runs as a JobSet.
    if name := labels.get(f"{_JOBSET}/jobset-name"):
        return ref("jobset.x-k8s.io/v1alpha2", "JobSet", name, labels.get(f"{_JOBSET}/jobset-uid", ""))
    if name := labels.get(f"{_LEADER_WORKER_SET}/name"):
        index = labels.get(f"{_LEADER_WORKER_SET}/group-index", "")
        return ref("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, part=index)
    if owner and owner.api_version.partition("/")[0] in _JOB_GROUPS:
        return ref(owner.api_version, owner.kind, owner.name, owner.uid)
    # An MPIJob owns its workers directly, but its launcher through a Job.
    name = labels.get("training.kubeflow.org/job-name")
    if name and labels.get("training.kubeflow.org/operator-name") == "mpi-operator":
        return ref("kubeflow.org/v2beta1", "MPIJob", name)

    # Volcano and KAI put every pod that they schedule in a group, which they name after the UID of the pod or of an
    # owner. For Kubernetes' own kinds, such a group adds nothing. One that a user named can span several Jobs.
    built_in = owner is not None and owner.api_version in ("batch/v1", "apps/v1")
    for key, api_version, kind in _POD_GROUPS:
        name = labels.get(key) if kind == "Workload" and key in labels else metadata.annotations.get(key)
        generated = _UID.search(name or "")
        if name and not (generated and (built_in or generated[0] == metadata.uid)):
            return ref(api_version, kind, name)
    if owner and (owner.api_version, owner.kind) == ("batch/v1", "Job"):
        return ref(owner.api_version, owner.kind, owner.name, owner.uid)
    return None


def event_targets(metadata: Metadata) -> list[OwnerReference]:
    """Returns where an Event about a pod is also recorded: on its controller, and last on its job."""
    targets = [owner for owner in metadata.owner_references if owner.controller]
    job = job_of(metadata)
    if job and all((owner.kind, owner.name) != (job.kind, job.name) for owner in targets):
        targets.append(job.as_owner())
    return targets
