"""Vendor operands that keep GPUs open. NVIDIA's DaemonSets each select a node label, so changing it stops them."""

from gpufleet.api.core import Node, Pod

RUNNING = "true"
# The value is the whole record of a pause, so any leader can undo it from the live node.
PAUSED = "paused-by-gpufleet"

_PREFIX = "nvidia.com/gpu.deploy."
MONITORS = frozenset(_PREFIX + name for name in ("dcgm", "dcgm-exporter", "gpu-feature-discovery", "nvsm"))
DRIVER = _PREFIX + "driver"


def switch_of(pod: Pod) -> str:
    """The node label that runs this operand. Empty for any other pod."""
    return min(
        (key for key, on in pod.spec.node_selector.items() if key.startswith(_PREFIX) and on == RUNNING), default=""
    )


def switches(node: Node, value: str) -> set[str]:
    return {key for key, found in node.metadata.labels.items() if found == value and key.startswith(_PREFIX)}


def is_kubelet_plugin(pod: Pod) -> bool:
    """A DRA, device or storage plugin. Pods that it serves cannot end without it."""
    paths = (volume.host_path.path.rstrip("/") for volume in pod.spec.volumes if volume.host_path)
    return any(path.endswith(("/plugins_registry", "/device-plugins")) for path in paths)
