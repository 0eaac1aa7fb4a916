"""The cached objects that the repair rules look at: those of one node, and those of one repair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from gpufleet.api.fleetpolicy import Halt
from gpufleet.api.gpunode import GPU, GPUNode, Incident
from gpufleet.api.names import Allocator
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.recoveryplan import GPURecoveryPlan, GPURecoveryPlanSpec, plan_for
from gpufleet.api.repair import Fault, GPURepair, Step
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import DeviceTaintRule, VendorSlice
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.jobs import ACTION_LABEL
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.repair import triggers
from gpufleet.operator.repair.errands import Answer
from gpufleet.operator.repair.images import CheckedImages
from gpufleet.operator.repair.outage import Outage, find_outage, not_ready
from gpufleet.vendors.common.repair_actions import Program, RepairAction, Target, action_names, find_action

FEATURE = "repair"
# On everything that a repair creates, because deleting a repair with --cascade=orphan strips owner references.
LABELS = {ACTION_LABEL: FEATURE}


def unknown_actions(plan: GPURecoveryPlan) -> list[str]:
    """Returns the ladder's actions that this release lacks. A CRD from a newer release may have accepted them."""
    known = action_names()
    return [rung.action for rung in plan.spec.ladder if rung.action not in known]


@dataclass(frozen=True)
class NodeView:
    """Everything that bears on the repairs of one node. `taint_rules` is None if the cluster has no such API."""

    now: datetime
    settings: OperatorSettings
    node: Node | None
    gpu_node: GPUNode | None
    plans: Sequence[GPURecoveryPlan] = ()
    halt: Halt | None = None
    # The FleetPolicy's further GPU resource names.
    gpu_resources: Sequence[str] = ()
    repairs: Sequence[GPURepair] = ()
    slices: Sequence[VendorSlice] = ()
    holds: Sequence[NodeHold] = ()
    taint_rules: Sequence[DeviceTaintRule] | None = None
    jobs: Sequence[Job] = ()
    pods: Sequence[Pod] = ()
    check_images: Callable[[GPURecoveryPlanSpec, Program], CheckedImages] = lambda _, program: CheckedImages(program)
    # Returns whether the deleted nodes that wait for a successor fill the budget, which no longer counts them.
    too_many_missing: Callable[[], bool] = lambda: False
    # By the attempt's name: the latest answer to its errand.
    answers: Mapping[str, Answer[Any]] = field(default_factory=dict)

    @property
    def gpus(self) -> Sequence[GPU]:
        return self.gpu_node.status.gpus if self.gpu_node else ()

    @property
    def labels(self) -> dict[str, str]:
        return self.node.metadata.labels if self.node else {}

    @property
    def boot_id(self) -> str:
        return self.gpu_node.status.boot_id if self.gpu_node else ""

    @property
    def current(self) -> bool:
        """Whether the GPUNode describes the boot that the kubelet is in."""
        return bool(self.node and self.boot_id and self.node.status.node_info.boot_id in ("", self.boot_id))

    @property
    def quiet(self) -> bool:
        """Whether the node has no fault, and nothing that a repair has left. Then there is nothing to decide."""
        tainted = any(device.taints for listed in self.slices for device in listed.spec.devices)
        faulty = tainted or (self.gpu_node and self.gpu_node.status.incidents) or (self.node and not_ready(self.node))
        ours = (hold for hold in self.holds if ACTION_LABEL in hold.metadata.labels)
        return not (faulty or self.repairs or self.taint_rules or self.jobs or self.pods or any(ours))

    @property
    def readable(self) -> bool:
        """Whether this release understands every object that the node's repairs depend on."""
        named = {repair.spec.plan for repair in self.repairs if not repair.finished}
        plans = [*filter(None, map(self.plan_for, self.gpus)), *(plan for plan in self.plans if plan.name in named)]
        objects = (self.node, self.gpu_node, *plans, *self.repairs, *self.slices, *self.holds, *self.jobs, *self.pods)
        if any(item and item.unreadable for item in objects) or any(map(unknown_actions, plans)):
            return False
        attempts = ((repair.status.attempt, repair.spec.vendor) for repair in self.repairs)
        return all(find_action(attempt.action, vendor) for attempt, vendor in attempts if attempt)

    @cached_property
    def outage(self) -> Outage | None:
        if not (self.node and not_ready(self.node)):
            return None
        plans = {gpu.pci: plan for gpu in self.gpus if (plan := self.plan_for(gpu))}
        return find_outage(self.node, plans, self.repairs, self.holds)

    @property
    def node_down(self) -> bool:
        """Whether the node has been NotReady for so long that only a remote action can work."""
        return self.outage is not None and self.now >= self.outage.due_at

    def outage_faults(self, gpu: GPU) -> list[Fault]:
        return [self.outage.fault] if self.outage and self.node_down and self.outage.pci == gpu.pci else []

    def plan_for(self, gpu: GPU) -> GPURecoveryPlan | None:
        return plan_for(self.plans, gpu, self.labels)

    def incidents_of(self, gpu: GPU) -> list[Incident]:
        """Returns the open incidents that fence the GPU."""
        incidents = self.gpu_node.status.incidents if self.gpu_node else ()
        return [incident for incident in incidents if incident.action.fences and gpu.suffers(incident)]

    def needs_fence(self, gpu: GPU) -> bool:
        """Returns whether a vendor's allocator hands the GPU out, so that only a repair keeps new work off it."""
        return self.allocator_is(Allocator.VENDOR) or bool(triggers.listings_of(gpu, self.slices))

    def faults_of(self, gpu: GPU, plan: GPURecoveryPlan | None) -> list[Fault]:
        tainted = triggers.taint_faults(triggers.listings_of(gpu, self.slices), plan)
        return triggers.incident_faults(self.incidents_of(gpu)) + tainted

    def allocator_is(self, allocator: Allocator) -> bool:
        return self.gpu_node is not None and self.gpu_node.status.allocator == allocator

    def pods_of(self, job: Job) -> list[Pod]:
        return [pod for pod in self.pods if job.owns(pod)]


@dataclass(frozen=True)
class Case:
    """One repair, with the view of its node."""

    repair: GPURepair
    view: NodeView

    @cached_property
    def gpu(self) -> GPU | None:
        return next((gpu for gpu in self.view.gpus if gpu.pci == self.repair.spec.pci), None)

    @cached_property
    def plan(self) -> GPURecoveryPlan | None:
        """The repair's own plan, for as long as it applies."""
        candidates = [self.view.plan_for(self.gpu)] if self.gpu else self.view.plans
        return next((plan for plan in candidates if plan and plan.name == self.repair.spec.plan), None)

    @property
    def plan_spec(self) -> GPURecoveryPlanSpec:
        """The plan's spec, or the defaults, which let an attempt finish after its plan is gone."""
        return self.plan.spec if self.plan else GPURecoveryPlanSpec()

    @cached_property
    def faults(self) -> list[Fault]:
        if not self.gpu:
            return []
        return [*self.view.outage_faults(self.gpu), *self.view.faults_of(self.gpu, self.plan), *self.unlisted_taints]

    @cached_property
    def unlisted_taints(self) -> list[Fault]:
        """Taints that vanished with their ResourceSlice, as when the driver stops. That is no sign of health."""
        if not (self.gpu and self.view.allocator_is(Allocator.VENDOR)):
            return []
        listed = triggers.listings_of(self.gpu, self.view.slices)
        return [] if listed else [fault for fault in self.repair.status.faults if fault.driver]

    @property
    def must_not_evict(self) -> bool:
        """Whether the next action is only for degraded faults, and so waits until its GPUs are idle."""
        return bool(self.faults) and all(fault.degraded for fault in triggers.leading(self.faults))

    @property
    def why_cancelled(self) -> str:
        """Why the repair can no longer go on, or an empty string."""
        if self.repair.deleting:
            return "the repair was deleted"
        if not self.view.node:
            return "the node is gone"
        if not self.plan:
            return f"plan {self.repair.spec.plan} is gone, or no longer applies"
        if self.view.gpus and not self.gpu:
            return "the node no longer lists the GPU"
        if self.gpu and not same_card(self.repair, self.gpu):
            return f"the GPU was replaced by serial number {self.gpu.serial}"
        return ""

    def action(self, name: str) -> RepairAction:
        action = find_action(name, self.repair.spec.vendor)
        assert action
        return action

    def program(self, action: RepairAction) -> Program:
        return action.program(Target(self.repair.spec.pci, self.view.boot_id, self.plan_spec, self.view.gpu_node))

    def images(self, action: RepairAction) -> CheckedImages:
        return self.view.check_images(self.plan_spec, self.program(action))

    def since(self, step: Step) -> datetime:
        status = self.repair.status
        return status.since if status.step is step and status.since else self.view.now


def same_card(repair: GPURepair, gpu: GPU) -> bool:
    """Compares serial numbers. UUIDs cannot tell, because a GPU that its driver has lost may have a made-up one."""
    return not (repair.spec.serial and gpu.serial) or repair.spec.serial == gpu.serial
