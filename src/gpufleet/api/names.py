"""Well-known names, labels and taints."""

import hashlib
import re
import uuid
from enum import StrEnum
from pathlib import Path

GROUP = "gpufleet.dev"
API_VERSION = f"{GROUP}/v1alpha1"
DRIVER = f"gpu.{GROUP}"

ALLOCATOR_LABEL = f"{GROUP}/allocator"
# The condition that gpufleet keeps on each GPU node.
GPUS_HEALTHY = "GPUsHealthy"
NODE_PODS_SELECTOR = "app.kubernetes.io/name=gpufleet,app.kubernetes.io/component=node"

# On the pods that the dispatch agent creates. Only a function's have the second.
INSTANCE_LABEL = f"{GROUP}/instance"
FUNCTION_LABEL = "function-id"

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"

UNHEALTHY_TAINT = f"{GROUP}/unhealthy"
UNKNOWN_TAINT = f"{GROUP}/unknown"
UNTESTED_TAINT = f"{GROUP}/untested"
HELD_TAINT = f"{GROUP}/held"
# With the effect PreferNoSchedule, on nodes that a rollout has yet to take. Its key ends in a vendor, or "firmware".
OUTDATED_TAINT_PREFIX = f"{GROUP}/outdated-"

_LABEL_NAME = "[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
# Regular expressions. DNS_LABEL is what a namespace or a container may be called.
LABEL_KEY = f"([a-z0-9]([-.a-z0-9]{{0,251}}[a-z0-9])?/)?{_LABEL_NAME}"
LABEL_VALUE = f"({_LABEL_NAME})?"
DNS_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
OBJECT_NAME_PATTERN = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"


def _vendor_folders() -> list[str]:
    return sorted(file.parent.name for file in Path(__file__).parents[1].glob("vendors/*/declaration.py"))


class Vendor(StrEnum):
    """Who made a GPU. Every folder in gpufleet/vendors is a member, so a new vendor needs no line here."""

    NVIDIA = "nvidia"
    INTEL = "intel"
    AMD = "amd"
    vars().update({name.upper(): name for name in _vendor_folders() if name not in ("nvidia", "intel", "amd")})


class Allocator(StrEnum):
    """Who hands out a node's GPUs."""

    GPUFLEET = "gpufleet"
    VENDOR = "vendor"
    POOL = "pool"


def is_label_key(text: str) -> bool:
    return bool(re.fullmatch(LABEL_KEY, text))


def is_label_value(text: str) -> bool:
    return bool(re.fullmatch(LABEL_VALUE, text))


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]


def bounded_name(stem: str, suffix: str, limit: int = 253) -> str:
    """`stem-suffix`. A stem that is too long is cut, and stays distinct."""
    if len(stem) + len(suffix) >= limit:
        stem = f"{stem[: limit - len(suffix) - 12].rstrip('.-')}-{digest(stem)}"
    return f"{stem}-{suffix}"


def made_up_uuid(node: str, pci: str) -> str:
    """Returns a stable UUID for a GPU whose vendor has not given one."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{pci}.{node}.{GROUP}')}"


def device_name(pci: str) -> str:
    """A whole GPU's name in ResourceSlices. The address is known even when the driver has lost the GPU."""
    return "gpu-" + pci.replace(":", "-").replace(".", "-")
