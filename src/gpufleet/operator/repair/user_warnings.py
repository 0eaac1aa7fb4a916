"""Warns the pods that run on a faulty GPU, and their jobs. It then creates the holds that `evacuation` asks for."""

from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import NamedTuple

from gpufleet.api.fleetpolicy import JobPolicy
from gpufleet.api.gpunode import GPU
from gpufleet.api.names import DRIVER
from gpufleet.api.nodehold import BlockerReason, Evacuation, NodeHold
from gpufleet.api.repair import RepairPhase, Step
from gpufleet.fleet.cards import cards_of
from gpufleet.fleet.jobs import event_targets
from gpufleet.fleet.occupancy import read_occupants
from gpufleet.fleet.remote import look_up_users
from gpufleet.fleet.users import Occupants, claim_keys, find_usage
from gpufleet.kube.client import ApiError, Client
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.operator.repair import evacuation
from gpufleet.operator.repair.triggers import repairable
from gpufleet.operator.repair.view import NodeView
from gpufleet.support.clock import Clock
from gpufleet.vendors.registry import VENDOR_DRIVERS

REASON = "GPUUnhealthy"
DEGRADED_REASON = "GPUDegraded"
WORKERS = 4
# A vendor's allocator goes on handing out a faulty GPU that no repair fences.
RECHECK_SECONDS = 300

_OUTLOOKS = {
    RepairPhase.NEEDS_REPLACEMENT: "needs replacement",
    RepairPhase.NEEDS_APPROVAL: "its repair waits for an administrator's approval",
    RepairPhase.OBSERVED: "is not being repaired, because gpufleet only observes",
}
_SLOW_WAITS = (BlockerReason.BUDGET, BlockerReason.CHECKPOINTING)


class Notice(NamedTuple):
    pci: str
    text: str
    degraded: bool = False


def notices(name: str, view: NodeView) -> Iterator[Notice]:
    """Yields a notice for each faulty GPU, unless a repair is evicting its pods, whose Events then say the same."""
    has_incidents = view.gpu_node and view.gpu_node.status.incidents
    if not (has_incidents or any(device.taints for listed in view.slices for device in listed.spec.devices)):
        return
    for gpu in view.gpus:
        faults = view.faults_of(gpu, view.plan_for(gpu))
        fatal = [fault for fault in faults if not fault.degraded]
        titles = ", ".join(sorted({fault.title for fault in fatal or faults}))
        if faults and not fatal:
            yield Notice(gpu.pci, f"GPU {gpu.pci} of node {name} is degraded ({titles})", degraded=True)
        elif fatal and (outlook := _outlook(view, gpu) if repairable(fatal) else "needs an inspection"):
            yield Notice(gpu.pci, f"GPU {gpu.pci} of node {name} is faulty ({titles}), and {outlook}")


def _outlook(view: NodeView, gpu: GPU) -> str:
    repair = evacuation.open_repair(view, gpu)
    if not (repair and (phase := repair.status.phase)):
        return "" if view.plan_for(gpu) else "is not being repaired, because no GPURecoveryPlan selects it"
    hold = evacuation.hold_of_attempt(view, repair)
    blocked = hold and any(each.needs_person or each.cause in _SLOW_WAITS for each in hold.status.blockers)
    if phase is RepairPhase.REPAIRING and repair.status.step is not Step.QUEUE and not blocked:
        return ""
    return _OUTLOOKS.get(phase, "its repair is waiting")


def what_happens_next(notice: Notice, moved_by: NodeHold | None, policy: JobPolicy) -> str:
    """Says what becomes of a pod on the GPU. `moved_by` is the hold that is to evict it, if there is one."""
    if moved_by and moved_by.spec.evacuates is Evacuation.FAILED:
        return "It will be evicted, so that it can start on a healthy GPU, once the budget and its protections allow"
    if moved_by:
        return f"It may run on for {policy.degraded_finish_seconds} s after the fault, and will then be evicted"
    if notice.degraded:
        return "It is not evicted. To move it, save its work and delete it"
    return "It has not been evicted. Save its work, and start it again on a healthy GPU"


def users_of(pci: str, view: NodeView, occupants: Occupants) -> Iterator[tuple[Pod, bool]]:
    """Yields each pod that may use the GPU, and whether that is certain. A device plugin does not name its GPUs."""
    cards = [card for card in cards_of(view.gpu_node, view.slices) if pci in card.names]
    by_claim = find_usage(occupants, cards, None).pods
    by_other_route = find_usage(Occupants(occupants.pods, {}), None, None, view.gpu_resources).pods
    gpu_claims = {key for key, claim in occupants.claims.items() if _has_gpu(claim)}
    for pod in occupants.pods:
        if pod.metadata.uid in by_claim:
            yield pod, True
        elif pod.metadata.uid in by_other_route and gpu_claims.isdisjoint(claim_keys(pod)):
            yield pod, False
    yield from ((pod, True) for user in occupants.remote if user.uses(cards) for pod in user.pods)


def _has_gpu(claim: ResourceClaim) -> bool:
    return any(device.driver == DRIVER or device.driver in VENDOR_DRIVERS for device in claim.devices)


class _Due(NamedTuple):
    """What a node's pods are read for."""

    notices: frozenset[Notice] = frozenset()
    missing_holds: frozenset[str] = frozenset()


class UserWarnings:
    """Reads a node's pods when there is something new to do for them, and now and then for pods that came later."""

    def __init__(
        self,
        client: Client,
        view_of: Callable[[str], NodeView],
        clock: Clock,
        policy: Callable[[], JobPolicy] = JobPolicy,
    ) -> None:
        self.controller = Controller("user-warnings", self._reconcile, workers=WORKERS, clock=clock)
        self._client = client
        self._view_of = view_of
        self._policy = policy
        self._handled: dict[str, _Due] = {}
        # By node: the UIDs of the pods that have been warned, each with the warning.
        self._told: dict[str, set[tuple[str, str]]] = {}

    def observe(self, node: str, view: NodeView) -> None:
        if self._due(node, view) != self._handled.get(node, _Due()) or self._spent(view):
            self.controller.queue.add(node)

    def _due(self, node: str, view: NodeView) -> _Due:
        missing = evacuation.missing_holds(view, self._policy())
        names = frozenset(hold.name for hold in missing) if missing and view.readable else frozenset()
        return _Due(frozenset(notices(node, view)), names)

    def _spent(self, view: NodeView) -> list[NodeHold]:
        return evacuation.spent_holds(view, self._policy())

    async def _reconcile(self, node: str) -> float | None:
        for hold in self._spent(self._view_of(node)):
            await self._client.delete(hold)
        if self._due(node, self._view_of(node)) == _Due():
            self._handled.pop(node, None)
            self._told.pop(node, None)
            return None
        occupants = await self._occupants(node)
        view, policy = self._view_of(node), self._policy()
        due = self._due(node, view)
        moves = [
            (hold, evacuation.pods_to_move(hold, view, occupants)) for hold in evacuation.wanted_holds(view, policy)
        ]
        before, told = self._told.get(node, set()), set()
        for notice in sorted(due.notices):
            for pod, certain in users_of(notice.pci, view, occupants):
                moved_by = next((hold for hold, pods in moves if notice.pci in hold.spec.devices and pod in pods), None)
                note = (
                    f"{notice.text}. Pod {pod.name} {'uses' if certain else 'may be using'} this GPU, so its work may "
                    f"{'be slow' if notice.degraded else 'fail'}. {what_happens_next(notice, moved_by, policy)}"
                )
                if (pod.metadata.uid, note) not in before:
                    await self._warn(pod, DEGRADED_REASON if notice.degraded else REASON, note)
                told.add((pod.metadata.uid, note))
        self._told[node] = told
        for hold, pods in moves:
            if hold.name in due.missing_holds and any(not pod.deleting for pod in pods):
                await self._create(hold)
        self._handled[node] = due
        # What changed while the Events were written was compared with what had been handled before.
        return RECHECK_SECONDS if self._due(node, self._view_of(node)) == due else 0

    async def _occupants(self, node: str) -> Occupants:
        found = await read_occupants(self._client, node)
        pods = [pod for pod in found.pods if not pod.deleting]
        return Occupants(pods, found.claims, await look_up_users(self._client, node))

    async def _warn(self, pod: Pod, reason: str, note: str) -> None:
        await record_event(self._client, pod, reason, note, warning=True)
        for owner in event_targets(pod.metadata):
            await record_event(self._client, pod, reason, note, warning=True, owner=owner)

    async def _create(self, hold: NodeHold) -> None:
        try:
            await self._client.create(NodeHold, hold.manifest())
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
