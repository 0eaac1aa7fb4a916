"""Whether the cluster takes work now, and how much."""

import time

from gpufleet.api.workload import WorkloadRequestSpec
from gpufleet.dispatch.agent.caches import Caches
from gpufleet.dispatch.agent.capacity import Room, room
from gpufleet.dispatch.agent.inbox import Inbox
from gpufleet.dispatch.agent.inventory import Inventory
from gpufleet.dispatch.agent.mode import MODE_CONFIG_MAP, Mode, mode_in_force
from gpufleet.dispatch.agent.settings import Settings


class Cluster:
    def __init__(self, settings: Settings, caches: Caches, inventory: Inventory, inbox: Inbox) -> None:
        self.inventory = inventory
        self._settings = settings
        self._caches = caches
        self._inbox = inbox
        self._empty_since: float | None = None

    @property
    def mode(self) -> Mode:
        stored = self._caches.config_map(MODE_CONFIG_MAP)
        return mode_in_force(self._settings.maintenance_mode, stored.data if stored else {})

    def seconds_until_gpus_are_lost(self) -> float | None:
        """None while there are GPUs. A plugin's restart takes them away for a moment, which is no loss."""
        if self.inventory.gpus():
            self._empty_since = None
            return None
        self._empty_since = self._empty_since or time.monotonic()
        return max(0, self._empty_since + self._settings.timeouts.gpu_loss_seconds - time.monotonic())

    def why_closed(self) -> str:
        if self.mode is not Mode.NONE:
            return f"the agent's mode is {self.mode}"
        return "the cluster has no healthy GPUs" if self.seconds_until_gpus_are_lost() == 0 else ""

    def room(self, gpu: str) -> Room:
        static = sum(each.capacity for each in self._settings.gpus if each.name == gpu)
        admitted = (
            spec for name, spec in self._inbox.specs() if spec.gpu == gpu and not self._caches.requests.get(name)
        )
        return room(
            static if self._settings.gpus else self.inventory.usable(gpu), self._caches.unfinished[gpu], admitted
        )

    def why_not(self, spec: WorkloadRequestSpec) -> str:
        if closed := self.why_closed():
            return closed
        fitting = self.room(spec.gpu).instances(spec.gpus, spec.nodes)
        if fitting < spec.instance_count:
            return f"there is room for {fitting} of {spec.instance_count} instances of {spec.gpus} {spec.gpu}"
        return ""
