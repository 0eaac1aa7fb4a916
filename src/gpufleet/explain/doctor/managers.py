"""Finds who manages and hands out the GPUs now, where two of them conflict, and whether pods can reach them."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.names import ALLOCATOR_LABEL, DRIVER, Allocator, Vendor
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.api.stack.labels import member_label
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.doctor.result import Level, Manager, Result, listing
from gpufleet.explain.why.extended_resources import (
    NEWEST_WINS,
    RESOURCES,
    ObstacleReason,
    claimants,
    obstacle_to,
    reminder,
)
from gpufleet.fleet.cards import is_virtual
from gpufleet.fleet.why.finding import Command
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import DeviceClass, SlimSlice
from gpufleet.operator.stack.membership import Rival, has_gpus, selects
from gpufleet.vendors.registry import VENDOR_DRIVERS, gives_gpu_access

THUNDER = "thundercompute.com"
PLUGIN, DRA, OPERATOR = "device plugin", "DRA driver", "operator"
_LABEL = f"kubectl label --overwrite node NAME {ALLOCATOR_LABEL}"


@dataclass
class Survey:
    """The objects that show who has which nodes."""

    all_nodes: Sequence[Node]
    gpu_nodes: Mapping[str, GPUNode]
    # The slices of all drivers but gpufleet's own.
    slices: Sequence[SlimSlice]
    stacks: Sequence[GPUStack]
    rivals: Sequence[Rival]
    # The nodes on which gpufleet's own driver has slices. It has none where it offers no device.
    publishing: Collection[str] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that can have GPUs."""
        real = (node for node in self.all_nodes if not is_virtual(node))
        return [node for node in real if node.metadata.labels.get("kubernetes.io/os", "linux") == "linux"]

    @cached_property
    def allocators(self) -> dict[tuple[str, str], set[str]]:
        """The nodes of each allocator, by its role and name. A pool has none, because its slices name no node."""
        found: dict[tuple[str, str], set[str]] = defaultdict(set)
        for node in self.nodes:
            for name, count in node.status.capacity.items():
                if gives_gpu_access(name) and count != "0":
                    found[PLUGIN, name].add(node.name)
        names = {node.name for node in self.nodes}
        for spec in (resource_slice.spec for resource_slice in self.slices):
            if spec.devices and spec.driver in (*VENDOR_DRIVERS, POOL_DRIVER, THUNDER):
                found[DRA, spec.driver] |= {spec.node_name} & names
        if self.publishing:
            found[DRA, DRIVER] = names.intersection(self.publishing)
        return dict(found)

    @cached_property
    def thunder_servers(self) -> set[str]:
        return {node.name for node in self.nodes if node.metadata.labels.get(f"{THUNDER}/node") == "true"}

    @cached_property
    def by_vendor(self) -> dict[Vendor, set[str]]:
        return {
            vendor: {node.name for node in self.nodes if has_gpus(vendor, node, self.gpu_nodes.get(node.name))}
            | self.offering(PLUGIN, vendor)
            | self.offering(DRA, vendor)
            for vendor in Vendor
        }

    @property
    def with_gpus(self) -> set[str]:
        return set().union(*self.by_vendor.values(), self.allocators.get((DRA, DRIVER), ()))

    def left_to(self, allocator: Allocator) -> set[str]:
        """Returns the nodes on which this allocator is named to hand out the GPUs."""
        return {name for name, gpu_node in self.gpu_nodes.items() if gpu_node.status.allocator == allocator}

    def offering(self, role: str, vendor: str = "") -> set[str]:
        """Returns the nodes on which a vendor's own device plugin or DRA driver hands out GPUs."""
        vendors = [f"{known}.com" for known in Vendor if vendor in ("", known)]
        its = (nodes for key, nodes in self.allocators.items() if key[0] == role and any(v in key[1] for v in vendors))
        return set().union(*its)

    def nodes_of(self, rival: Rival) -> dict[str, Node]:
        its = (node for node in self.nodes if node.name in self.by_vendor[rival.vendor])
        return {node.name: node for node in its if rival.selector.items() <= node.metadata.labels.items()}


def managers_of(survey: Survey) -> list[Manager]:
    managers = [Manager(OPERATOR, rival.title, sorted(survey.nodes_of(rival))) for rival in survey.rivals]
    for stack in survey.stacks:
        label = member_label(stack.vendor)
        members = sorted(node.name for node in survey.nodes if node.metadata.labels.get(label) == stack.name)
        managers.append(Manager(OPERATOR, f"GPUStack {stack.name} of gpufleet", members))
    if pooled := sorted(survey.left_to(Allocator.POOL)):
        managers.append(Manager("pool", "gpufleet's gate", pooled))
    if survey.thunder_servers:
        managers.append(Manager(OPERATOR, "Thunder Compute's daemon", sorted(survey.thunder_servers)))
    return managers + [Manager(*key, sorted(nodes)) for key, nodes in sorted(survey.allocators.items())]


def conflicts_of(survey: Survey) -> list[Result]:
    return [
        Result("conflict", level, message, fix, sorted(nodes))
        for level, nodes, message, fix in _conflicts(survey)
        if nodes
    ]


def _conflicts(survey: Survey) -> Iterator[tuple[Level, set[str], str, str]]:
    ours, vendors = survey.allocators.get((DRA, DRIVER), set()), survey.offering(PLUGIN) | survey.offering(DRA)
    twice = "so two pods can get one GPU"
    for vendor in Vendor:
        both = survey.offering(PLUGIN, vendor) & survey.offering(DRA, vendor)
        message = f"{vendor}'s device plugin and DRA driver both offer GPUs, {twice}"
        yield Level.BLOCKER, both, message, "stop one of them"
    fix = f"stop the vendor's, or leave the GPUs to it: {_LABEL}=vendor"
    yield Level.BLOCKER, ours & vendors, f"gpufleet and a vendor's allocator both offer GPUs, {twice}", fix
    message = "gpufleet is named to hand out the GPUs, and stands back only while a vendor's allocator is running"
    yield Level.WARNING, survey.left_to(Allocator.GPUFLEET) & vendors - ours, message, fix
    message = f"Thunder's daemon may serve GPUs that are also handed out on the node, {twice}"
    fix = f"take the label {THUNDER}/node off, or stop the local allocator; for gpufleet's: {_LABEL}=pool"
    yield Level.WARNING, survey.thunder_servers & (ours | vendors), message, fix
    for rival in survey.rivals:
        for stack in (stack for stack in survey.stacks if stack.vendor is rival.vendor):
            shared = {name for name, node in survey.nodes_of(rival).items() if selects(stack, node)}
            message = f"GPUStack {stack.name} leaves these nodes to {rival.title}"
            yield Level.WARNING, shared, message, "delete one of the two, or narrow their selectors"


def check_extended_resources(
    survey: Survey, classes: Sequence[DeviceClass], version: tuple[int, ...], feature_on: bool | None
) -> list[Result]:
    """Checks that a pod that asks for nvidia.com/gpu or the like can reach each DRA driver's GPUs.

    `feature_on` is the state of the gate DRAExtendedResource, if it is known.
    """
    if feature_on is False:
        # The finding on the gate says so already, and the scheduler uses no class's name.
        return []
    results = []
    for name, resource in RESOURCES.items():
        ours = {
            node
            for node in survey.left_to(Allocator.GPUFLEET)
            if any(gpu.driver == resource.kernel_driver for gpu in survey.gpu_nodes[node].status.gpus)
        }
        theirs = survey.allocators.get((DRA, resource.vendors_driver), set())
        troubles = []
        for driver, nodes in ((DRIVER, ours), (resource.vendors_driver, theirs)):
            obstacle = obstacle_to(driver, classes, name, version) if nodes else None
            # A vendor's driver need not serve the name. It must only not lose it to another class.
            if obstacle and (driver == DRIVER or obstacle.reason is ObstacleReason.TAKEN):
                broken = feature_on and obstacle.reason is not ObstacleReason.NOT_CLAIMED
                level, fix = Level.BLOCKER if broken else Level.WARNING, _shell(obstacle.commands) or obstacle.remedy
                troubles.append(Result(name, level, obstacle.cause, fix, sorted(nodes)))
        if troubles:
            results += troubles
        elif (ours or theirs) and (found := claimants(classes, name)):
            results.append(_served(name, found, version))
    return results


def check_pool_classes(classes: Sequence[DeviceClass], namespace: str) -> list[Result]:
    """Finds pool classes written before DRAExtendedResource was on. Only an operator that starts rewrites them."""
    unnamed = (device_class.name for device_class in classes if not device_class.spec.extended_resource_name)
    lacking = sorted(name for name in unnamed if name.endswith(f".{POOL_DRIVER}"))
    if not lacking:
        return []
    message = f"pods cannot ask for {POOL_DRIVER}/TYPE, as these DeviceClasses lack that name: {listing(lacking)}"
    fix = f"kubectl -n {namespace} rollout restart deployment gpufleet-operator"
    return [Result(POOL_DRIVER, Level.WARNING, message, fix)]


def _served(name: str, found: Sequence[DeviceClass], version: tuple[int, ...]) -> Result:
    if len(found) == 1:
        return Result(name, Level.OK, f"DeviceClass {found[0].name} serves it")
    if version < NEWEST_WINS:
        return Result(name, Level.OK, f"{len(found)} DeviceClasses have this name, and any of them will do")
    message = f"DeviceClass {found[0].name} serves it, as it is preferred to {found[1].name}"
    fix = f"right after you delete {found[1].name}, run: {_shell([reminder(found[0], found[1])])}"
    return Result(name, Level.OK, message, fix)


def _shell(commands: Iterable[Command]) -> str:
    return " && ".join(shlex.join(command.words) for command in commands)
