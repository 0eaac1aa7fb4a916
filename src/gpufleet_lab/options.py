"""What a lab is made of."""

import os
from dataclasses import dataclass, field
from typing import Any

from gpufleet.api.errors import FleetError, InputError
from gpufleet_lab.hardware import layouts

MAX_NODES = 16
MAX_GPUS = 16
ADDONS = ("slurm", "pool", "dispatch", "bmc")


@dataclass(frozen=True)
class LabOptions:
    nodes: int = 2
    gpus: tuple[str, ...] = ("h100",) * 4  # a model name for each GPU of every node
    simulated: bool = field(default_factory=lambda: os.geteuid() != 0)
    values: dict[str, Any] = field(default_factory=dict)  # chart values, laid over the lab's own
    addons: tuple[str, ...] = ()
    host_layout: str = layouts.DEFAULT  # where the nodes keep NVIDIA's driver and toolkit
    stock: bool = False  # Kubernetes' default feature gates and API groups, as on a managed cloud
    critical_pods_need_quota: bool = False  # GKE's rule for the system priority classes
    image: str | None = None  # the directory of an OCI layout, which real nodes run in place of the quick image
    api_flags: tuple[str, ...] = ()  # further flags for the API server, such as those of an audit log

    @property
    def node_names(self) -> list[str]:
        """The pool adds two after the others: one that serves its GPUs, then one that has none."""
        return [f"n{number}" for number in range(1, self.nodes + 2 * ("pool" in self.addons) + 1)]

    @property
    def serving_node(self) -> str:
        return f"n{self.nodes + 1}"

    def gpus_of(self, node: str) -> tuple[str, ...]:
        from gpufleet_lab.hardware.models import MODELS

        if node == self.serving_node:
            # The transports carry only CUDA.
            return tuple(model for model in self.gpus if MODELS[model].driver == "nvidia") or LabOptions.gpus
        return self.gpus if node in self.node_names[: self.nodes] else ()

    def check(self) -> None:
        from gpufleet_lab.hardware.models import MODELS

        fewest = 0 if "pool" in self.addons else 1
        if not fewest <= self.nodes <= MAX_NODES:
            raise InputError(f"a lab has {fewest} to {MAX_NODES} nodes, not {self.nodes}")
        if len(self.gpus) > MAX_GPUS:
            raise InputError(f"a node has 0 to {MAX_GPUS} GPUs, not {len(self.gpus)}")
        for model in self.gpus:
            if model not in MODELS:
                raise InputError(f"unknown GPU model {model!r}; choose from {', '.join(MODELS)}")
        if self.host_layout not in layouts.LAYOUTS:
            raise InputError(f"unknown host layout {self.host_layout!r}; choose from {', '.join(layouts.LAYOUTS)}")
        for name in self.addons:
            if name not in ADDONS:
                raise InputError(f"--with {name} is not available; choose from {', '.join(ADDONS)}")
        if not self.simulated and os.geteuid() != 0:
            raise FleetError("real nodes need root. Run as root, or use --simulated.")
