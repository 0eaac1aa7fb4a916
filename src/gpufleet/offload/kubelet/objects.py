"""A pod of the virtual node, as the cache keeps it."""

from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import field

from gpufleet.api.meta import Condition, Kind, Manifest, Model, Object, Time
from gpufleet.api.names import GROUP
from gpufleet.offload.pod import ContainerState, PodSpec

JOB_ANNOTATION = "JobID"
# "UID TIME", written before a create that must not be repeated. The UID tells it from one in a copied manifest.
INTENT_ANNOTATION = f"{GROUP}/submitting"
FINALIZER = f"{GROUP}/offloaded-job"
POD_IP_ANNOTATION = "interlink.eu/pod-ip"
_WITHHOLDING = ("interlink.eu/disable-offload-containers", "interlink.eu/disable-offload-init-containers")


class ContainerStatus(Model, omit_defaults=False):
    name: str
    state: ContainerState = field(default_factory=ContainerState)
    ready: bool = False
    started: bool = False
    restart_count: int = 0
    image: str = ""
    image_id: str = field(default="", name="imageID")


class Status(Model, omit_defaults=False):
    """All that the virtual kubelet writes."""

    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    start_time: Time | None = None
    host_ip: str = field(default="", name="hostIP")
    pod_ip: str = field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


@lru_cache(maxsize=64)
def _decode_spec(data: bytes) -> PodSpec:
    return msgspec.json.decode(data, type=PodSpec)


class BoundPod(Object, kw_only=True):
    """The spec stays JSON: that is smaller, and a site may read any field of it."""

    KIND = Kind("v1", "Pod", "pods")
    raw_spec: msgspec.Raw = field(name="spec")
    status: Status = field(default_factory=Status)

    def __post_init__(self) -> None:
        self.raw_spec = self.raw_spec.copy()  # or it would keep its whole page alive

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def spec(self) -> PodSpec:
        return _decode_spec(bytes(self.raw_spec))

    @property
    def job_id(self) -> str:
        return self.metadata.annotations.get(JOB_ANNOTATION, "")

    @property
    def intent(self) -> datetime | None:
        """When a submission that must not be repeated was begun."""
        uid, _, time = self.metadata.annotations.get(INTENT_ANNOTATION, "").partition(" ")
        if uid != self.uid:
            return None
        try:
            return msgspec.convert(time, Time)
        except msgspec.ValidationError:
            return self.metadata.creation_timestamp

    @property
    def submitted(self) -> bool:
        return bool(self.job_id or self.intent)

    @property
    def controller_kind(self) -> str:
        return next((owner.kind for owner in self.metadata.owner_references if owner.controller), "")

    @property
    def withheld(self) -> set[str]:
        """The containers that annotations keep from the site."""
        lists = (self.metadata.annotations.get(key, "") for key in _WITHHOLDING)
        return {name.strip() for names in lists for name in names.split(",")}

    def whole(self) -> Manifest:
        """A copy to change or send."""
        pod: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        pod["status"] = {"phase": self.status.phase}
        return {"apiVersion": "v1", "kind": "Pod", **pod}

    def offloaded(self) -> Manifest:
        """The same without the withheld containers."""
        pod, withheld = self.whole(), self.withheld
        for key in pod["spec"].keys() & {"containers", "initContainers"}:
            pod["spec"][key] = [each for each in pod["spec"][key] if each["name"] not in withheld]
        return pod

    def as_question(self) -> msgspec.Raw:
        """Encoded at once, so that a batch of thousands stays small."""
        return msgspec.Raw(msgspec.json.encode(self.offloaded()))
