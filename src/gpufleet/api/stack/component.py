"""The settings that every operand has."""

from typing import Annotated, Literal

from msgspec import Meta

from gpufleet.api.images import REPOSITORY_PATTERN, VERSION_PATTERN
from gpufleet.api.meta import Manifest, Model, doc
from gpufleet.api.names import OBJECT_NAME_PATTERN

ObjectName = Annotated[str, Meta(max_length=253, pattern=OBJECT_NAME_PATTERN)]


class Variable(Model):
    name: Annotated[str, doc("Its name.", min_length=1, max_length=253)]
    value: Annotated[str, doc("Its value.")] = ""
    value_from: Annotated[Manifest | None, doc("As in a pod spec.")] = None


class Component(Model, kw_only=True):
    """One operand. What is left out has this release's default. A driver's default version never changes."""

    enabled: Annotated[bool | None, doc("Whether it runs.")] = None
    image: Annotated[str, doc("Its repository, with no tag.", max_length=255, pattern=REPOSITORY_PATTERN)] | None = None
    version: Annotated[str, doc("A tag, or a digest as sha256:HEX.", pattern=VERSION_PATTERN)] | None = None
    image_pull_policy: Annotated[Literal["Always", "IfNotPresent", "Never"] | None, doc("As in a pod spec.")] = None
    image_pull_secrets: Annotated[tuple[ObjectName, ...], doc("Secrets in the operands' namespace.")] = ()
    args: Annotated[tuple[str, ...], doc("Arguments for its main container.")] = ()
    env: Annotated[tuple[Variable, ...], doc("Variables for its main container. They win over gpufleet's.")] = ()
    resources: Annotated[Manifest | None, doc("Requests and limits, as in a pod.")] = None
    host_network: Annotated[bool | None, doc("As in a pod spec.")] = None

    @property
    def wanted(self) -> bool:
        """Whether it runs, for an operand that is on by default."""
        return self.enabled is not False


class PodToleration(Model):
    key: Annotated[str, doc("As in a pod spec.")] = ""
    operator: Annotated[Literal["Equal", "Exists"] | None, doc("As in a pod spec.")] = None
    value: Annotated[str, doc("As in a pod spec.")] = ""
    effect: Annotated[Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"], doc("As in a pod spec.")] = ""
    toleration_seconds: Annotated[int | None, doc("As in a pod spec.")] = None
