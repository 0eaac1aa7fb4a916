"""What a lab is made of."""

import os
from dataclasses import dataclass, field
from typing import Any

from gpufleet.api.errors import FleetError, InputError

MAX_NODES = 16
MAX_GPUS = 16
ADDONS = ("slurm", "dispatch")


@dataclass(frozen=True)
class LabOptions:
    nodes: int = 2
    gpus: tuple[str, ...] = ("h100",) * 4  # a model name for each GPU of every node
    simulated: bool = field(default_factory=lambda: os.geteuid() != 0)
    values: dict[str, Any] = field(default_factory=dict)  # chart values, laid over the lab's own
    addons: tuple[str, ...] = ()

    @property
    def node_names(self) -> list[str]:
        return [f"n{number}" for number in range(1, self.nodes + 1)]

    def check(self) -> None:
        from gpufleet.lab.hardware.models import MODELS

        if not 1 <= self.nodes <= MAX_NODES:
            raise InputError(f"a lab has 1 to {MAX_NODES} nodes, not {self.nodes}")
        if len(self.gpus) > MAX_GPUS:
            raise InputError(f"a node has 0 to {MAX_GPUS} GPUs, not {len(self.gpus)}")
        for model in self.gpus:
            if model not in MODELS:
                raise InputError(f"unknown GPU model {model!r}; choose from {', '.join(MODELS)}")
        for name in self.addons:
            if name not in ADDONS:
                raise InputError(f"--with {name} is not available; choose from {', '.join(ADDONS)}")
        if not self.simulated and os.geteuid() != 0:
            raise FleetError("real nodes need root. Run as root, or use --simulated.")
