"""Which client libraries pods get, and by what digest. No I/O."""

import re
from typing import Annotated

from msgspec import Meta

from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Model

Url = Annotated[str, Meta(pattern=r"^https?://\S+\Z")]
OptionalUrl = Annotated[str, Meta(pattern=r"^(https?://\S+)?\Z")]

_DIGEST = re.compile(r"""^[ \t]*(?:\w+[ \t]+)?libthunder_sha256=["']?([0-9a-fA-F]{64})\b""", re.MULTILINE)
_BASE_URL = re.compile(r"""^[ \t]*(?:\w+[ \t]+)?default_artifact_base_url=["']?(https?://[^\s"'$`;]+)""", re.MULTILINE)


class Pin(Model):
    # The file's name in the container.
    name: Annotated[str, Meta(pattern=r"^lib[A-Za-z0-9_.+-]{1,100}\Z")]
    url: Url
    sha256: Annotated[str, Meta(pattern=r"^(sha256:)?[0-9a-fA-F]{64}\Z")]
    # As in the label kubernetes.io/arch. Empty for every node.
    arch: Annotated[str, Meta(pattern=r"^(amd64|arm64|)\Z")] = ""

    @property
    def digest(self) -> str:
        return self.sha256.removeprefix("sha256:").lower()


def pins_for(pins: tuple[Pin, ...], machine: str) -> tuple[Pin, ...]:
    arch = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return tuple(pin for pin in pins if pin.arch in ("", arch))


def named_twice(pins: tuple[Pin, ...]) -> str | None:
    for machine in ("x86_64", "aarch64"):
        names = [pin.name for pin in pins_for(pins, machine)]
        if twice := [name for name in names if names.count(name) > 1]:
            return twice[0]
    return None


def pin_in_installer(script: bytes, source: str, base_url: str = "") -> Pin:
    """What Thunder's installer would download. The script is only searched."""
    text = script.decode("utf-8-sig", errors="replace")
    digests = {digest.lower() for digest in _DIGEST.findall(text)}
    if len(digests) != 1:
        raise FleetError(f"the installer at {source} has {len(digests)} values of libthunder_sha256, not one")
    if not base_url:
        if not (found := _BASE_URL.search(text)):
            raise FleetError(f"the installer at {source} has no default_artifact_base_url; set artifactBaseUrl")
        base_url = found[1]
    return Pin("libthunder.so", f"{base_url.rstrip('/')}/libthunder.so", digests.pop())
