"""One CDI spec for each prepared claim. It tells the container runtime what to put into containers."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from gpufleet.support.state_files import prepare_directory, replace_file
from gpufleet.vendors.common.software import Edits


def lowest_version(all_edits: Iterable[Edits]) -> str:
    """Returns the oldest CDI version that allows these edits. A runtime refuses any version newer than it knows."""
    needed = {"0.3.0"}
    for edits in all_edits:
        if any("type" in mount for mount in edits.get("mounts", ())):
            needed.add("0.4.0")
        if any("hostPath" in node for node in edits.get("deviceNodes", ())):
            needed.add("0.5.0")
        if "additionalGids" in edits:
            needed.add("0.7.0")
    return max(needed)


class ClaimSpecs:
    def __init__(self, directory: Path, driver: str) -> None:
        self._directory = directory
        self._kind = f"{driver}/claim"
        self._prefix = f"{driver}-claim-"
        prepare_directory(directory, f"{self._prefix}*")

    def device_id(self, claim_uid: str, name: str) -> str:
        return f"{self._kind}={_device_name(claim_uid, name)}"

    def write(self, claim_uid: str, devices: Mapping[str, Edits]) -> None:
        spec = {
            "cdiVersion": lowest_version(devices.values()),
            "kind": self._kind,
            "devices": [
                {"name": _device_name(claim_uid, name), "containerEdits": edits} for name, edits in devices.items()
            ],
        }
        content, path = msgspec.json.encode(spec), self._path(claim_uid)
        # Asking first is faster than the exception, and a new claim has no file.
        if not (os.access(path, os.F_OK) and path.read_bytes() == content):
            replace_file(path, content)

    def remove(self, claim_uid: str) -> None:
        self._path(claim_uid).unlink(missing_ok=True)

    def claim_uids(self) -> set[str]:
        return {path.stem.removeprefix(self._prefix) for path in self._directory.glob(f"{self._prefix}*.json")}

    def _path(self, claim_uid: str) -> Path:
        return self._directory / f"{self._prefix}{claim_uid}.json"


def _device_name(claim_uid: str, name: str) -> str:
    # The name leads, since before CDI 0.5.0 a device's name cannot start with a digit.
    return f"{name}-{claim_uid}"
