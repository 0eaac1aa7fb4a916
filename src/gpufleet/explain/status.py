"""Reads the status of the whole fleet once, for `gpufleet status`.

Encoding whole objects is most of what a large fleet costs the API server. So Nodes and gpufleet's pods are read as
tables. So are the GPUNodes if only troubled nodes are to be shown, and only those are then read whole.
"""

import asyncio
import re
from collections.abc import Collection, Iterable, Mapping

import msgspec

from gpufleet.api.checks import GPUCheckRun
from gpufleet.api.errors import FleetError
from gpufleet.api.fleetpolicy import FleetPolicy, HaltReason, halt
from gpufleet.api.gpunode import GPUNode, GPUNodeStatus
from gpufleet.api.history import KEEPS_FAILING, GPUHistory
from gpufleet.api.lease import GPULease
from gpufleet.api.meta import Condition, Metadata
from gpufleet.api.names import DRIVER, NODE_PODS_SELECTOR, Allocator
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.explain.check_runs import NOTABLE_RUNS, CheckStatus, recent_checks
from gpufleet.explain.remote_capacity import AskHub, read_remote_capacity
from gpufleet.fleet.capacity import Account, Capacity, capacity_of, own_sources
from gpufleet.fleet.model import (
    OTHER_SLICES,
    NodeModel,
    NodeStatus,
    nodes_of_claim,
    nodes_of_lease,
    nodes_of_pod,
    nodes_of_slice,
)
from gpufleet.fleet.reader import Cause, Gap, Reader, Row, are_few, grouped
from gpufleet.kube.client import Client
from gpufleet.kube.types import core
from gpufleet.kube.types.dra import ResourceClaim, ResourceSlice, VendorSlice
from gpufleet.kube.types.pod import BOUND_PODS, UNFINISHED, Pod, PodStatus, SlimPod, shrink_pod
from gpufleet.pool.capacity import POOL_SLICES, other_hosts
from gpufleet.support.clock import SYSTEM_CLOCK

_FRACTION = re.compile(r"([0-9]{1,6})/([0-9]{1,6})")
_READY = (Condition("Ready", "True"),)
_READY_POD = Pod(metadata=Metadata(), status=PodStatus(conditions=_READY))


class Stop(msgspec.Struct):
    """Something that stops all repairs and drains. `reason` is BreakerTripped, Frozen or NotPermitted."""

    reason: str
    message: str


class Failing(msgspec.Struct):
    """A card or a node that keeps failing. `name` is its GPUHistory's, and `state` is Quarantined or Listed."""

    name: str
    place: str
    serial: str
    state: str
    message: str
    removed: bool


class FleetStatus(msgspec.Struct):
    nodes: list[NodeStatus]
    # What could not be read, and is therefore missing from the other fields.
    gaps: list[str]
    capacity: Capacity
    node_count: int = msgspec.field(name="nodeCount")
    stops: list[Stop] = []
    checks: list[CheckStatus] = []
    failing: list[Failing] = []


async def read_status(client: Client, ask_hub: AskHub | None = None, *, most_listed: int | None = None) -> FleetStatus:
    """Reads the status. With more than `most_listed` GPU nodes, the untroubled ones are counted but not listed."""
    reader, started = Reader(client), SYSTEM_CLOCK.now()
    (models, rows), leases, policies, pool_slices, (runs, histories), remote = await asyncio.gather(
        _read_nodes(reader.part(), as_table=most_listed is not None),
        reader.cached(GPULease),
        reader.cached(FleetPolicy),
        reader.cached(ResourceSlice, fields=POOL_SLICES),
        asyncio.gather(
            reader.cached(GPUCheckRun, fields=NOTABLE_RUNS), reader.cached(GPUHistory, fields=KEEPS_FAILING)
        ),
        read_remote_capacity(reader, ask_hub),
    )
    leases_on = grouped(leases, nodes_of_lease)
    serving = {name for name, model in models.items() if model.allocator == Allocator.POOL}
    for name in serving:
        models[name].leases = leases_on.get(name, ())
        if leases is None:
            models[name].unread |= {"gpuleases"}
    sizes = {name: _gpu_count(rows[name]) if rows else len(model.gpus) for name, model in models.items()}
    vendors = {name: model for name, model in models.items() if sizes[name] and not model.allocating}
    await _read_vendor_use(reader, vendors, len(models))

    untroubled: dict[str, Account] = {}
    if most_listed is not None and sum(map(bool, sizes.values())) > most_listed:
        untroubled = {name: found for name, row in rows.items() if (found := _untroubled_account(models[name], row))}
    listed = list(models)
    if rows:
        gpu_nodes = await reader.named(GPUNode, rows.keys() - untroubled.keys(), len(rows))
        listed = [gpu_node.name for gpu_node in gpu_nodes]
        for gpu_node in gpu_nodes:
            models[gpu_node.name].gpu_node = gpu_node
    # Only the whole Node says for how long it has been NotReady.
    down = {name for name in listed if (node := models[name].node) and not node.ready}
    for whole in await reader.named(core.Node, down, len(models)):
        models[whole.name].node = whole
    statuses = [models[name].status() for name in sorted(listed)]
    accounts = [(status.allocator, status.account) for status in statuses]
    accounts += [(models[name].allocator, account) for name, account in untroubled.items()]

    gaps = relevant_gaps(reader.gaps, pooling=bool(serving or pool_slices))
    if no_inventory := next((gap for gap in gaps if gap.source == "gpunodes"), None):
        # The fleet is unknown rather than empty, and the pool's other hosts cannot be told apart from its nodes.
        if not remote:
            raise inventory_error(no_inventory)
        sources = remote
    else:
        own = own_sources(accounts, started)
        sources = [*own, *other_hosts(own, serving, pool_slices or (), leases), *remote]
    stops = stops_of(policies[0] if policies else None)
    checks = recent_checks(runs or (), started)
    failing = failing_of(histories or ())
    return FleetStatus(statuses, sorted(map(str, gaps)), capacity_of(sources), len(accounts), stops, checks, failing)


def failing_of(histories: Iterable[GPUHistory], *, removed_too: bool = False) -> list[Failing]:
    found = (
        Failing(history.name, spec.place, spec.serial, spec.state, spec.message, spec.removed)
        for history in histories
        if (spec := history.spec).state and (removed_too or not spec.removed)
    )
    return sorted(found, key=lambda failing: (failing.removed, failing.place))


def stops_of(policy: FleetPolicy | None) -> list[Stop]:
    """Returns what halts the fleet. A tripped breaker is named in any mode. Observe mode is a choice, not a stop."""
    stops = []
    if policy and policy.status.breaker.tripped_at:
        message = f"the breaker has tripped: {policy.status.breaker.message}. Find the common cause, then run "
        stops.append(Stop(HaltReason.BREAKER_TRIPPED, f"{message}`gpufleet freeze --reset-breaker`"))
    if (found := halt(policy)) and found.reason in (HaltReason.FROZEN, HaltReason.NOT_PERMITTED):
        stops.append(Stop(*found))
    return stops


def relevant_gaps(gaps: Iterable[Gap], *, pooling: bool) -> list[Gap]:
    """Drops the gaps that hide nothing: of GPULeases where there is no pool, and of optional kinds with no CRD."""
    hiding = (gap for gap in gaps if not (gap.cause is Cause.NOT_INSTALLED and _is_optional(gap.source)))
    return [gap for gap in hiding if pooling or gap.source != GPULease.KIND.plural]


def _is_optional(plural: str) -> bool:
    from gpufleet.api.kinds import OPTIONAL_KINDS  # This loads every kind, and `status` starts faster without most.

    return any(cls.KIND.plural == plural for cls in OPTIONAL_KINDS)


def inventory_error(gap: Gap) -> FleetError:
    """Returns the error for a view that cannot read the GPUNodes."""
    if gap.cause is Cause.NOT_INSTALLED:
        return FleetError("gpufleet is not installed in this cluster: it has no GPUNode resource")
    return FleetError(gap.message)


async def _read_nodes(reader: Reader, *, as_table: bool) -> tuple[dict[str, NodeModel], dict[str, Row]]:
    """Returns each GPUNode's model, and its row if it was read as a table. Such a model lists no GPUs yet."""

    async def read_inventory() -> tuple[list[GPUNode], list[Row]]:
        if not as_table:
            return await reader.cached(GPUNode) or [], []
        rows = await reader.rows(GPUNode.KIND)
        return list(map(_gpu_node_of, rows)), rows

    claims, (gpu_nodes, rows), node_rows, agent_rows, holds = await asyncio.gather(
        reader.cached(ResourceClaim),
        read_inventory(),
        reader.rows(core.Node.KIND),
        reader.rows(Pod.KIND, labels=NODE_PODS_SELECTOR),
        reader.cached(NodeHold),
    )
    nodes = {row["Name"]: _node_of(row) for row in node_rows}
    reporting = {row["Node"] for row in agent_rows if _is_whole(row["Ready"])}
    claims_on, holds_on = grouped(claims, nodes_of_claim), grouped(holds, lambda hold: [hold.spec.node])
    unread = frozenset(reader.unread)
    models = {
        gpu_node.name: NodeModel(
            gpu_node.name,
            nodes.get(gpu_node.name),
            gpu_node,
            holds_on.get(gpu_node.name, ()),
            claims=claims_on.get(gpu_node.name, ()),
            agents=(_READY_POD,) if gpu_node.name in reporting else (),
            unread=unread,
        )
        for gpu_node in gpu_nodes
    }
    return models, {row["Name"]: row for row in rows}


def _node_of(row: Row) -> core.Node:
    spec = core.NodeSpec(unschedulable="SchedulingDisabled" in row["Status"])
    status = core.NodeStatus(conditions=_READY if row["Status"].startswith("Ready") else ())
    return core.Node(metadata=Metadata(row["Name"]), spec=spec, status=status)


def _gpu_node_of(row: Row) -> GPUNode:
    conditions = (Condition("Allocating", "True"),) if row["Allocating"] == "True" else ()
    status = GPUNodeStatus(conditions=conditions, allocator=row["Allocator"])
    return GPUNode(metadata=Metadata(row["Name"]), status=status)


def _is_whole(fraction: str) -> bool:
    """True for `8/8`, and false for `7/8`."""
    counts = _FRACTION.fullmatch(fraction)
    return bool(counts and counts[1] == counts[2])


def _gpu_count(row: Row) -> int:
    counts = _FRACTION.fullmatch(row["Healthy"])
    return int(counts[2]) if counts else 0


def _untroubled_account(model: NodeModel, row: Row) -> Account | None:
    """Counts a node's GPUs from its row. Returns None if the row is not enough, because something is amiss there."""
    if not _is_whole(row["Healthy"]) or row["Problem"] or model.silence or model.cordoned or not model.users_known:
        return None
    # The CRD of an older release has no such column.
    if row.get("Unread"):
        return None
    used = [device for driver, device in model.users if driver in (DRIVER, POOL_DRIVER)]
    # The row does not say which MIG devices share a GPU.
    if any(hold.admitted for hold in model.holds) or any(device.startswith("mig-") for device in used):
        return None
    total = _gpu_count(row)
    use = Account(in_use=len(used), free=total) if model.allocating else model.vendor_use(total)
    return Account.split(total, in_use=use.in_use, free=use.free)


async def _read_vendor_use(reader: Reader, models: Mapping[str, NodeModel], fleet_size: int) -> None:
    """Adds what a vendor's DRA driver or device plugin has handed out to these nodes' models."""
    if not models:
        return
    slices_on = grouped(await reader.cached(VendorSlice, fields=OTHER_SLICES), nodes_of_slice)
    for name in slices_on.keys() & models.keys():
        models[name].slices = slices_on[name]
    with_plugin = models.keys() - slices_on.keys()
    nodes, pods = await asyncio.gather(
        reader.named(core.Node, with_plugin, fleet_size), _read_gpu_pods(reader, with_plugin, fleet_size)
    )
    pods_on = grouped(pods, nodes_of_pod)
    for node in nodes:
        model = models[node.name]
        model.node, model.pods, model.pods_known = node, pods_on.get(node.name, ()), pods is not None


async def _read_gpu_pods(reader: Reader, nodes: Collection[str], fleet_size: int) -> list[SlimPod] | None:
    async def read_all() -> list[SlimPod]:
        # In pages, because all pods in one answer can be a gigabyte.
        pods = []
        async for pod in reader.client.each(SlimPod, fields=BOUND_PODS):
            if nodes_of_pod(pod):
                shrink_pod(pod)
                pods.append(pod)
        return pods

    if are_few(nodes, fleet_size):
        return await reader.singly(SlimPod, (f"spec.nodeName={name},{UNFINISHED}" for name in nodes))
    return await reader.read_or_none("pods", read_all())
