"""The stack controller."""

from gpufleet.kube.process import Process
from gpufleet.rollout.settings import OperatorSettings
from gpufleet.usage.fleet import Fleet


def start(process: Process, fleet: Fleet, settings: OperatorSettings) -> None:
    """Call it before the fleet's caches start to fill."""
