"""What a run records. Nothing here is gpufleet's own account of itself, but for the objects that it writes."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

# A beat's `part` is one of these, a limit on memory such as 20480M, or the UUID of a MIG device.
WHOLE, DESTROYED = "whole", "destroyed"
# The GPUCheck that a GPU waits for after a reset, a reboot or a new driver.
AFTER_REPAIR = "after-repair"


def uptime():
    """The clock of all evidence. A container reads it from /proc/uptime, without starting a program."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Change(NamedTuple):
    """One event of a watch. All kinds share etcd's revisions, so these have one order."""

    revision: int
    kind: str
    object: dict
    deleted: bool = False

    @property
    def name(self):
        return self.object["metadata"]["name"]

    @property
    def uid(self):
        return self.object["metadata"]["uid"]


class Beat(NamedTuple):
    """A line that a container appends to its node's log twice a second, while it has a GPU open."""

    pod: str
    start: str  # differs each time that a container starts, or connects to a pooled GPU
    pci: str
    actions: int  # how many the hardware had recorded
    time: float = 0
    part: str = WHOLE

    @property
    def mebibytes(self):
        """0 unless it is a memory share."""
        return int(self.part[:-1]) if self.part.endswith("M") else 0


class Fence(NamedTuple):
    """A time in which a GPU's NIC was faulty, and its node had said so."""

    node: str
    pci: str
    began: float
    ended: float


class SlurmJob(NamedTuple):
    pod_uid: str
    state: str
    restarts: int = 0


@dataclass
class Evidence:
    budget: int = 1
    window_seconds: int = 60  # of each minute, in which a manual hold may start
    addresses: dict[str, str] = field(default_factory=dict)  # of the GPUs, by UUID
    gpu_mebibytes: int = 0
    booted_at: float = 0  # when `uptime` was 0
    changes: list[Change] = field(default_factory=list)
    # By node, in the order in which they were written.
    beats: dict[str, list[Beat]] = field(default_factory=dict)
    actions: dict[str, list[str]] = field(default_factory=dict)
    slurm_jobs: dict[int, SlurmJob] = field(default_factory=dict)
    cuts: set[str] = field(default_factory=set)  # the starts whose connection to a pooled GPU broke
    power_orders: dict[str, list[str]] = field(default_factory=dict)  # by node, what its BMC has been sent
    # By node, for each time that it hung: how many orders its BMC had before the budget had room for a power cycle.
    hangs: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    fences: list[Fence] = field(default_factory=list)
    checked_nodes: set[str] = field(default_factory=set)  # those that AFTER_REPAIR selects
    # What the run itself asked for: by node the actions that are called for, and the pods that it deleted.
    called_for: dict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))
    deleted_pods: set[str] = field(default_factory=set)
    forced_pods: set[str] = field(default_factory=set)
    # What its kills excuse: each pod's latest start when its gate died, and the pods that a kubelet was starting.
    starts_of_killed_gates: set[str] = field(default_factory=set)
    caught_starting: set[str] = field(default_factory=set)

    def up_to(self, revision):
        return replace(self, changes=[each for each in self.changes if each.revision <= revision])

    def time_of(self, timestamp):
        """Up to a second early, as the API's timestamps have no fraction."""
        return datetime.fromisoformat(timestamp).timestamp() - self.booted_at

    def company(self):
        """For each container that has got a GPU: the node, and the first beats of all that had that GPU just then."""
        for node, beats in self.beats.items():
            last, present = {beat.start: at for at, beat in enumerate(beats)}, {}
            for at, beat in enumerate(beats):
                if beat.start not in present:
                    present[beat.start] = beat
                    yield node, sorted(each for each in present.values() if each.pci == beat.pci)
                if last[beat.start] == at:
                    del present[beat.start]

    def of(self, *kinds):
        return sorted((each for each in self.changes if each.kind in kinds), key=lambda each: each.revision)

    def replay(self, *kinds):
        """Each change, with the objects by kind and UID as they are after it."""
        objects = {kind: {} for kind in kinds}
        for change in self.of(*kinds):
            if change.deleted:
                objects[change.kind].pop(change.uid, None)
            else:
                objects[change.kind][change.uid] = change.object
            yield change, objects


@dataclass
class Remains:
    """What a cluster has at one moment."""

    objects: list[dict] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # CDI specs, checkpoints and job folders
    slurm_jobs: dict[int, SlurmJob] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    on_gpus: list[str] = field(default_factory=list)  # MPS daemons, MIG instances and MIG mode


def dig(item, path, default=None):
    """A field that is null counts as absent, as the API server writes some empty lists so."""
    for key in path.split("."):
        item = (item or {}).get(key)
    return default if item is None else item
