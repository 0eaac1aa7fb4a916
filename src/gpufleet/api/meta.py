"""What every Kubernetes object has in common."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

Manifest = dict[str, Any]
Time = Annotated[datetime, msgspec.Meta(tz=True)]
# The limit of a count of nodes, far above any cluster's size. Readers use memory for each node that is counted.
MAX_NODES = 100_000


def doc(description: str, **constraints: Any) -> msgspec.Meta:
    """A field's description and limits, for its CRD and the reference page."""
    return msgspec.Meta(description=description, **constraints)


def rule(path: str, expression: str, message: str) -> Manifest:
    """A CEL validation rule for a type's `RULES`. The API server reports `message` for the field at `path`."""
    return {"rule": expression, "fieldPath": path, "message": message}


class Model(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """Base of all types. Those for built-in kinds have only the fields that gpufleet uses: never send one back.

    They are trees, so the cycle collector skips them. It would pause a process that caches a large fleet.
    """


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str
    # Used where a cluster lacks `api_version`, the newest first. The fields that gpufleet uses are the same in all.
    older_versions: tuple[str, ...] = ()


class OwnerReference(Model):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(Model):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[OwnerReference, ...] = ()


class Object(Model, kw_only=True):
    KIND: ClassVar[Kind]
    metadata: Metadata
    # The paths of the fields that could not be decoded, and hold stand-ins. It is never stored.
    unreadable: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.name}" if self.metadata.namespace else self.name

    @property
    def deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def why_unreadable(self) -> str:
        """Says which fields could not be decoded, and what to do. Empty if all could."""
        if not self.unreadable:
            return ""
        return (
            f"cannot read {', '.join(self.unreadable[:3])} of {self.KIND.name} {self.key}. It stays in force, and "
            "work that depends on it waits. Correct it, or run the release of gpufleet that the cluster's CRDs are from"
        )

    def manifest(self) -> Manifest:
        fields = msgspec.to_builtins(self)
        fields.pop("unreadable", None)
        return {"apiVersion": self.KIND.api_version, "kind": self.KIND.name, **fields}

    def owns(self, item: "Object") -> bool:
        return any(each.uid == self.metadata.uid for each in item.metadata.owner_references)

    def as_owner(self) -> OwnerReference:
        return OwnerReference(self.KIND.api_version, self.KIND.name, self.name, self.metadata.uid, controller=True)


class Condition(Model):
    """A standard Kubernetes condition."""

    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str = ""
    message: str = ""
    last_transition_time: Time | None = None


Conditions = Annotated[
    tuple[Condition, ...],
    doc(
        "Standard conditions.",
        extra_json_schema={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    ),
]


def condition(type: str, holds: bool, reason: str, message: str = "") -> Condition:
    return Condition(type, "True" if holds else "False", reason, message)


def condition_of(conditions: Iterable[Condition], type: str) -> Condition | None:
    return next((found for found in conditions if found.type == type), None)


def is_true(conditions: Iterable[Condition], type: str) -> bool:
    return any(each.type == type and each.status == "True" for each in conditions)


def stamp_conditions(new: Iterable[Condition], old: Iterable[Condition], now: datetime) -> tuple[Condition, ...]:
    """Gives each condition the time at which its status last changed."""
    since = {(each.type, each.status): each.last_transition_time for each in old}
    return tuple(
        msgspec.structs.replace(each, last_transition_time=since.get((each.type, each.status)) or now) for each in new
    )
