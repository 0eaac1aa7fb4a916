"""gpufleet's own kinds. CRDs and the reference page are generated from this list."""

from gpufleet.api.fleetpolicy import FleetPolicy
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Object
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.api.repair import GPURepair

KINDS: list[type[Object]] = [FleetPolicy, GPUNode, NodeHold, GPURecoveryPlan, GPURepair]
