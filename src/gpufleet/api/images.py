"""Image references, and how to reach their registries."""

import re
from typing import Annotated, NamedTuple, Self

from gpufleet.api.errors import InputError
from gpufleet.api.meta import Model, doc

_LABEL = r"[a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?"
_HOST = rf"({_LABEL}(\.{_LABEL})*|\[[0-9a-fA-F:]+\])(:[0-9]+)?"
_SEGMENT = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_PATH = rf"{_SEGMENT}(/{_SEGMENT})*"
_TAG = r"[a-zA-Z0-9_][-a-zA-Z0-9_.]{0,127}"
_DIGEST = r"sha256:[0-9a-f]{64}"

REPOSITORY_PATTERN = rf"^({_HOST}/)?{_PATH}$"
VERSION_PATTERN = rf"^({_TAG}|({_TAG}@)?{_DIGEST})$"
REFERENCE_PATTERN = rf"^({_HOST}/)?{_PATH}(:{_TAG})?(@{_DIGEST})?$"
MAX_REFERENCE_LENGTH = 512
DOCKER_HUB = "docker.io"


class Reference(NamedTuple):
    """An image's name as it was written."""

    repository: str
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > MAX_REFERENCE_LENGTH or not re.fullmatch(REFERENCE_PATTERN, text):
            raise InputError(
                f"{text[:MAX_REFERENCE_LENGTH]!r} is not an image reference: "
                "write [HOST/]PATH[:TAG][@sha256:HEX], with PATH and HEX in lower case"
            )
        name, _, digest = text.partition("@")
        repository, colon, tag = name.rpartition(":")
        return cls(repository, tag, digest) if colon and "/" not in tag else cls(name, "", digest)

    @property
    def location(self) -> tuple[str, str]:
        """The registry's host and the path in it, with Docker Hub's short names filled in."""
        host, slash, path = self.repository.partition("/")
        if not (slash and ("." in host or ":" in host or host == "localhost" or host != host.lower())):
            host, path = DOCKER_HUB, self.repository
        if host.lower() in (DOCKER_HUB, "index.docker.io", "registry-1.docker.io"):
            return DOCKER_HUB, path if "/" in path else f"library/{path}"
        return host.lower(), path

    def __str__(self) -> str:
        return self.repository + (self.tag and f":{self.tag}") + (self.digest and f"@{self.digest}")


class RegistryAccess(Model):
    """How the operator reaches a registry to check an image. It has no effect on the kubelets' pulls."""

    ca_config_map: Annotated[
        str, doc("A ConfigMap in the operator's namespace whose key ca.crt holds a private CA.", max_length=253)
    ] = ""
    insecure_skip_verify: Annotated[bool, doc("Accept any TLS certificate.")] = False
    plain_http: Annotated[bool, doc("Use HTTP without TLS.")] = False
