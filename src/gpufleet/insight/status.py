"""The fleet's GPUs and what each is doing."""

import asyncio
from collections.abc import Awaitable, Collection, Iterable
from enum import StrEnum
from http import HTTPStatus

import msgspec

from gpufleet.api.core import Node, Pod
from gpufleet.api.errors import FleetError
from gpufleet.api.gpunode import GPU, GPUNode, Incident
from gpufleet.api.health import Health
from gpufleet.api.meta import is_true
from gpufleet.api.names import DRIVER, NODE_PODS_SELECTOR, device_name
from gpufleet.api.nodehold import NodeHold, Scope
from gpufleet.api.resource import ResourceClaim
from gpufleet.kube.client import ApiError, Client, T


class State(StrEnum):
    FREE = "Free"
    IN_USE = "InUse"
    FENCED = "Fenced"
    HELD = "Held"
    NOT_READY = "NotReady"
    # Another allocator has it, so gpufleet cannot tell whether it is in use.
    EXTERNAL = "External"
    UNKNOWN = "Unknown"


class GPUStatus(msgspec.Struct):
    uuid: str
    pci: str
    model: str
    health: Health
    state: State
    reason: str
    pods: list[str]
    incidents: list[Incident]


class NodeStatus(msgspec.Struct):
    name: str
    allocator: str
    gpus: list[GPUStatus]


class FleetStatus(msgspec.Struct):
    nodes: list[NodeStatus]
    # What could not be read, and so is not reflected above.
    gaps: list[str]


Users = dict[tuple[str, str], list[str]]


async def read_status(client: Client) -> FleetStatus:
    gaps: list[str] = []

    async def optional(listing: Awaitable[list[T]]) -> list[T] | None:
        try:
            return await listing
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            gaps.append(str(error))
            return None

    try:
        gpu_nodes = await client.list(GPUNode)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise FleetError("gpufleet is not installed in this cluster: it has no GPUNode resource") from None
        raise
    nodes, agents, claims, holds = await asyncio.gather(
        optional(client.list(Node)),
        optional(client.list(Pod, labels=NODE_PODS_SELECTOR)),
        optional(client.list(ResourceClaim)),
        optional(client.list(NodeHold)),
    )
    silent = silent_nodes([each.name for each in gpu_nodes], nodes, agents)
    users = None if claims is None else users_of(claims)
    holds_on: dict[str, list[NodeHold]] = {}
    for hold in holds or ():
        if hold.admitted:
            holds_on.setdefault(hold.spec.node, []).append(hold)
    statuses = [node_status(each, silent.get(each.name, ""), users, holds_on.get(each.name, [])) for each in gpu_nodes]
    return FleetStatus(sorted(statuses, key=lambda each: each.name), sorted(gaps))


def silent_nodes(names: Collection[str], nodes: list[Node] | None, agents: list[Pod] | None) -> dict[str, str]:
    """A GPUNode keeps its last words when its writer dies, so the writer's life is read elsewhere."""
    silent: dict[str, str] = {}
    if agents is not None:
        reporting = {pod.spec.node_name for pod in agents if pod.ready}
        silent |= {name: "gpufleet is not ready on the node" for name in names if name not in reporting}
    if nodes is not None:
        ready = {node.name for node in nodes if node.ready}
        silent |= {name: "the node is not Ready" for name in names if name not in ready}
    return silent


def users_of(claims: Iterable[ResourceClaim]) -> Users:
    users: Users = {}
    for claim in claims:
        pods = [f"{claim.metadata.namespace}/{consumer.name}" for consumer in claim.status.reserved_for]
        for device in claim.devices:
            if device.driver == DRIVER and not device.admin_access:
                users.setdefault((device.pool, device.device), []).extend(pods or [f"claim {claim.key}"])
    return users


def node_status(gpu_node: GPUNode, silence: str, users: Users | None, holds: list[NodeHold]) -> NodeStatus:
    status = gpu_node.status
    gpus = []
    for gpu in status.gpus:
        devices = [device_name(gpu.pci), *(partition.device for partition in gpu.partitions)]
        pods = sorted({pod for device in devices for pod in (users or {}).get((gpu_node.name, device), ())})
        health = Health.UNKNOWN if silence and gpu.health is Health.HEALTHY else gpu.health
        state, reason = _state(gpu_node, gpu, health, None if users is None else bool(pods), holds)
        incidents = [incident for incident in status.incidents if gpu.suffers(incident)]
        gpus.append(GPUStatus(gpu.uuid, gpu.pci, gpu.model, health, state, reason or silence, pods, incidents))
    return NodeStatus(gpu_node.name, status.allocator, gpus)


def _state(
    gpu_node: GPUNode, gpu: GPU, health: Health, in_use: bool | None, holds: list[NodeHold]
) -> tuple[State, str]:
    allocating = is_true(gpu_node.status.conditions, "Allocating")
    if health is Health.UNHEALTHY and allocating:
        return State.FENCED, gpu.reason
    if held_by := [hold.name for hold in holds if hold.withdraws(gpu)]:
        return State.HELD, f"by {', '.join(held_by)}"
    if health is Health.UNKNOWN:
        return State.UNKNOWN, gpu.reason
    if not allocating:
        veto = next((each.message for each in gpu_node.status.conditions if each.type == "Allocating"), "")
        return State.EXTERNAL, gpu.reason if health is Health.UNHEALTHY else veto
    if in_use:
        return State.IN_USE, ""
    if closed_by := [hold.name for hold in holds if hold.scope is Scope.CLOSE]:
        return State.HELD, f"by {', '.join(closed_by)}"
    if gpu.reason:
        return State.NOT_READY, gpu.reason
    return (State.UNKNOWN, "claims cannot be read") if in_use is None else (State.FREE, "")
