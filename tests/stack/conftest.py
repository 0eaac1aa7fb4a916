from tests.holds.rig import operator, own_control_plane
from tests.stack.rig import stacks

__all__ = ["operator", "own_control_plane", "stacks"]
