"""The labels and the taint through which stacks, their operands and holds meet."""

from gpufleet.api.names import GROUP, Vendor

PREFIX = f"stack.{GROUP}/"

# On every object and pod that a stack makes.
STACK = PREFIX + "name"
OPERAND = PREFIX + "operand"
# On the objects and pods of one revision of a kernel driver.
REVISION = PREFIX + "revision"

# The label `app` of the pods that NVIDIA's validator starts.
TEST_POD_APPS = ("nvidia-cuda-validator", "nvidia-device-plugin-validator")

STARTUP_TAINT = f"{GROUP}/starting"

# An operand that selects one of these node labels as RUNNING can be paused by a hold. Every hold that takes GPUs pauses
# the monitors. The others are paused only if they have a GPU open, after the pods that need them have gone.
MONITOR_SWITCH = PREFIX + "monitor."
OPERAND_SWITCH = PREFIX + "deploy."
RUNNING = "true"


def member_label(vendor: Vendor) -> str:
    """Its value names the stack that manages this vendor's GPUs on the node."""
    return f"{PREFIX}{vendor}"


def allocator_label(vendor: Vendor) -> str:
    return f"{PREFIX}{vendor}.allocator"


def driver_label(vendor: Vendor) -> str:
    """Its value is the revision whose DaemonSet runs the driver on the node."""
    return f"{PREFIX}{vendor}.driver"
