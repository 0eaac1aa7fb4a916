"""Marks by which one object is found without listing the fleet."""

from collections.abc import Iterable

from gpufleet.api.names import GROUP, digest

# On a GPUNode that has a `uuid_label` for each of its GPUs. Its value is the version of these labels.
INDEXED_LABEL = f"{GROUP}/indexed"

# The Event that an eviction leaves, which outlives both the pod and the hold.
EVICTED_REASON = "EvictedByHold"
HOLD_ANNOTATION = f"{GROUP}/hold"


def uuid_label(uuid: str) -> str:
    return f"{GROUP}/gpu-{digest(uuid.lower())}"


def index_labels(uuids: Iterable[str]) -> dict[str, str]:
    return {INDEXED_LABEL: "1"} | dict.fromkeys(map(uuid_label, uuids), "")
