"""What the site tells a virtual kubelet of itself."""

import re

from gpufleet.api.errors import FleetError, InputError
from gpufleet.offload.protocol import Accelerator, Capacity, Ping, Taint, decode
from gpufleet.offload.site.config import Config
from gpufleet.offload.site.slurm import Slurm

_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*:(\d+)")


def ping(slurm: Slurm, config: Config) -> Ping:
    if config.resource_script_path:
        try:
            answer = decode(slurm.output(config.resource_script_path).encode(), Ping)
        except InputError as error:
            raise FleetError(f"{config.resource_script_path}: {error}") from None
    else:
        answer = Ping(resources=total(slurm.nodes(), config.gpu_resource))
    taints = answer.taints
    if config.taints is not None:
        taints = tuple(Taint(each.key, each.effect, each.value) for each in config.taints)
    return Ping(answer.status or "ok", answer.resources, taints)


def total(nodes: list[list[str]], gpu_resource: str) -> Capacity:
    """All that there is, not what is free: the scheduler subtracts the pods itself, and Slurm queues the rest."""
    cpus, mebibytes = (sum(int(node[at]) for node in nodes if node[at].isdecimal()) for at in (1, 2))
    gpus = sum(int(count) for node in nodes for count in _GPUS.findall(node[3]))
    return Capacity(str(cpus), f"{mebibytes}Mi", accelerators=(Accelerator(gpu_resource, str(gpus)),) if gpus else ())
