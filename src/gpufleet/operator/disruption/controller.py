"""The controller of holds. It carries out `decision.decide` for one node at a time.

It writes the holds' statuses first, so that the intent is recorded. Then it taints the Node and pauses operands. It
evicts last, through the Eviction API, which respects PodDisruptionBudgets.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

import msgspec
import structlog
from prometheus_client import Counter, Gauge, Histogram

from gpufleet.api.fleetpolicy import POLICY_NAME, FleetPolicySpec
from gpufleet.api.lease import GPULease
from gpufleet.api.lookup import EVICTED_REASON, HOLD_ANNOTATION
from gpufleet.api.meta import Manifest
from gpufleet.api.nodehold import Blocker, BlockerReason, HoldPhase, NodeHold, NodeHoldStatus, Priority, Scope
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.faulty import certain_faults
from gpufleet.fleet.jobs import event_targets, job_of
from gpufleet.fleet.occupancy import Occupancy
from gpufleet.fleet.remote import Leases, read_users
from gpufleet.kube.client import ApiError, path_of
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.process import Process
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import DaemonSet
from gpufleet.operator.disruption.admission import Admission, Budget, Ticket
from gpufleet.operator.disruption.decision import Decision, decide, jobs_needed, live, needs_occupants
from gpufleet.operator.disruption.notifier import Notifier
from gpufleet.operator.disruption.policy import PolicyController
from gpufleet.operator.disruption.scope import NodeView, is_closed
from gpufleet.operator.disruption.status import hold_status, is_marked, is_urgent, node_changes
from gpufleet.support.backoff import backoff_seconds
from gpufleet.vendors.registry import gpu_node_of

WORKERS = 32
# A wave brings hundreds of holds at once. With more workers, their requests would delay those of repairs.
ROLLOUT_WORKERS = 4
# A change of blockers alone is written once it has lasted this long.
DETAIL_DELAY_SECONDS = 3
# Jobs and the pods of a lease are read, not watched. Such a pod's end is seen at once anyway, as it ends the lease.
POLL_SECONDS = 5
# Whether a dead node's hold needs a person depends on the other nodes, whose changes do not wake it.
DEAD_NODE_POLL_SECONDS = 30
MAX_EVICTION_RETRY_SECONDS = 16
# The API server names the budget that refused an eviction only in its message.
_REFUSING_BUDGET = re.compile(r"The disruption budget ([a-z0-9][-.a-z0-9]*) ")

_log = structlog.get_logger()
_evictions = Counter("gpufleet_evictions", "Evictions asked for, by result.", ["result"])
_holds = Gauge("gpufleet_holds", "Holds, by phase.", ["phase"])
_waits = Histogram("gpufleet_hold_wait_seconds", "From a hold's creation to Ready.", buckets=[4**n for n in range(9)])


def start(process: Process, fleet: Fleet, namespace: str) -> None:
    """Starts the controller. Call it as the leader, before the caches have started to fill."""
    process.spawn(HoldController(process, fleet, namespace).run())


@dataclass
class _Memory:
    """What is remembered about a node with holds. Losing it costs a few requests, and changes no outcome."""

    evictor: "Evictor"
    # By hold UID: the version that a charge was written over. Until the cache is past it, that write may still land.
    charges_sent: dict[str, str] = field(default_factory=dict)
    # A write to the Node went unanswered, so the cache may not show its taint yet.
    node_in_doubt: bool = False
    # By hold UID: since when its blockers have differed from those stored.
    outdated_since: dict[str, float] = field(default_factory=dict)


class HoldController:
    def __init__(self, process: Process, fleet: Fleet, namespace: str) -> None:
        self._process = process
        self._client, self._clock = process.client, process.clock
        self._fleet = fleet
        self._namespace = namespace
        self._controller = Controller(
            "holds",
            self._reconcile,
            workers=WORKERS,
            bulk_workers=ROLLOUT_WORKERS,
            is_bulk=self._has_only_rollouts,
            max_backoff_seconds=15,
            clock=self._clock,
        )
        self._wake = self._controller.queue.add
        self._budget = Budget(self._wake, self._clock.time)
        self._admission = Admission(self._budget, FleetPolicySpec())
        self._policy = PolicyController(process, fleet, self._admission, self._line_up)
        self._occupancy = Occupancy(process, self._wake)
        self._notifier = Notifier(process, fleet, self._wake)
        self._leases = Leases(process, self._lease_changed)
        self._daemon_sets = process.watch(DaemonSet, namespace, fields="metadata.name=gpufleet-node")
        self._memory: dict[str, _Memory] = {}
        for phase in HoldPhase:
            _holds.labels(phase).set_function(partial(self._count, phase))

    def _has_only_rollouts(self, node: str) -> bool:
        return {hold.spec.priority for hold in self._fleet.holds_by_node[node]} == {Priority.ROLLOUT}

    def _count(self, phase: HoldPhase) -> int:
        return sum((hold.status.phase or HoldPhase.QUEUED) is phase for hold in self._fleet.holds.all())

    async def run(self) -> None:
        """Runs for ever. It admits nothing until every cache is full and earlier leaders' charges are counted."""
        await self._process.synced()
        await self._leases.synced.wait()
        await self._learn_rights()
        fleet = self._fleet
        for node in fleet.nodes.all():
            self._policy.observe(node.name)
            if is_marked(node):
                self._wake(node.name)
            if is_closed(node) and not any(hold.admitted for hold in fleet.holds_by_node[node.name]):
                self._budget.await_reopening(node.name)
        for hold in fleet.holds.all():
            self._hold_changed(None, hold)
        self._policy_changed()
        fleet.holds.subscribe(self._hold_changed)
        self._daemon_sets.subscribe(self._daemon_set_changed)
        fleet.policies.subscribe(lambda old, new: self._policy_changed())
        fleet.nodes.subscribe(lambda old, new: self._node_changed({each.name for each in (old, new) if each}))
        fleet.gpu_nodes.subscribe(lambda old, new: self._node_changed({each.name for each in (old, new) if each}))
        fleet.slices.subscribe(lambda old, new: self._node_changed({gpu_node_of(each) for each in (old, new) if each}))
        await asyncio.gather(self._controller.run(), self._policy.controller.run(), self._notifier.controller.run())

    async def _learn_rights(self) -> None:
        failures = 0
        while True:
            try:
                return await self._policy.check_rights()
            except ApiError as error:
                failures += 1
                _log.warning("cannot learn the operator's rights", error=str(error))
                await self._clock.sleep(backoff_seconds(failures, ceiling=10))

    def _hold_changed(self, old: NodeHold | None, new: NodeHold | None) -> None:
        self._budget.note_hold(old, new)
        for hold in filter(None, (old, new)):
            self._wake(hold.spec.node)

    def _node_changed(self, names: set[str]) -> None:
        for name in filter(None, names):
            if self._policy.observe(name):
                self._policy.refresh()
            node = self._fleet.nodes.get(name)
            if name in self._fleet.holds_by_node or (node and is_marked(node)):
                self._wake(name)

    def _lease_changed(self, server: str) -> None:
        if server in self._fleet.holds_by_node:
            self._wake(server)

    def _daemon_set_changed(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if (old and old.spec) != (new and new.spec):
            self._line_up()

    def _policy_changed(self) -> None:
        self._policy.refresh()
        self._policy.controller.queue.add(POLICY_NAME)

    def _line_up(self) -> None:
        """Forms the whole queue before a place is given out, or the first node to be looked at would get it."""
        for name in self._fleet.holds_by_node:
            holds = live(self._fleet.holds_by_node[name])
            waiting = [hold for hold in holds if not (hold.ready or hold.status.charged)]
            if waiting and not self._policy.halt and not self._budget.outside_window(waiting[0]):
                self._budget.line_up(name, Ticket.of(waiting[0]))
            self._wake(name)

    async def _reconcile(self, name: str) -> float | None:
        memory = self._memory.setdefault(name, _Memory(Evictor(self._process, partial(self._note_eviction, name))))
        node, decision = await self._decide(name)
        delays = await self._record(name, decision, memory)
        draining = [verdict for verdict in decision.verdicts if verdict.phase is HoldPhase.DRAINING]
        unmanaged = any(blocker.reason == BlockerReason.UNMANAGED for each in draining for blocker in each.blockers)
        if unmanaged or (draining and name in self._leases.by_server):
            delays.append(POLL_SECONDS)
        if decision.waits_for_budget and any(verdict.hold.spec.node_down for verdict in decision.verdicts):
            delays.append(DEAD_NODE_POLL_SECONDS)
        halt = self._policy.halt
        if halt:
            decision.pause.clear()
            decision.evict.clear()
        may_close = not (halt and halt.observing)
        changes = node_changes(node, decision, may_close, self._admission.spec.autoscaler_taint) if node else {}
        if node and (changes or memory.node_in_doubt):
            await self._mark(node, changes, memory)
            # Evictions follow on a fresh look at the holds and the policy.
            self._wake(name)
        else:
            refused = memory.evictor.refusals
            delays.append(await memory.evictor.evict(decision.evict.values()))
            if memory.evictor.refusals != refused:
                self._wake(name)
        self._settle(name, decision, memory)
        delays.append(self._budget.gathers_for(name))
        return min((max(delay, 0) for delay in delays if delay is not None), default=None)

    async def _decide(self, name: str) -> tuple[Node | None, Decision]:
        """Reads what the decision needs, and then decides with no wait in between, so that the caches agree."""
        occupants = None
        leases: list[GPULease] = []
        jobs: set[str] = set()
        while True:
            if leases != self._leases.by_server[name]:
                occupants = None
            holds, halt, node = self._fleet.holds_by_node[name], self._policy.halt, self._fleet.nodes.get(name)
            if node is None:
                self._occupancy.forget(name)
                return None, decide(holds, None, halt, self._afford)
            gpu_node, slices = self._fleet.gpu_nodes.get(name), self._fleet.slices_by_node[name]
            daemons = next(iter(self._daemon_sets.all()), None)
            view = NodeView(node, gpu_node, slices, self._namespace, occupants, self._admission.spec, daemons)
            view.now, view.listeners, view.notices = self._clock.now(), self._notifier.listeners, self._notifier.notices
            if occupants and (unread := jobs_needed(holds, view) - jobs):
                jobs |= unread
                occupants = await self._occupancy.follow_with_jobs(name, occupants.remote, jobs)
                continue
            decision = decide(holds, view, halt, self._afford, self._budget)
            if occupants is not None:
                return node, decision
            # Deciding without the pods tells whether the node has a place. It stands only if they are not needed.
            if not any(needs_occupants(hold, view, halt, self._budget.has_spent(name)) for hold in live(holds)):
                self._occupancy.forget(name)
                return node, decision
            leases = self._leases.by_server[name]
            remote = await read_users(self._client, name, leases) if leases else ()
            occupants = await self._occupancy.follow_with_jobs(name, remote, jobs)

    def _afford(self, hold: NodeHold) -> bool:
        return self._budget.ask(hold.spec.node, Ticket.of(hold))

    async def _record(self, name: str, decision: Decision, memory: _Memory) -> list[float | None]:
        """Writes the statuses that are due. Returns the seconds until others will be."""
        delays: list[float | None] = []
        outdated_since, memory.outdated_since = memory.outdated_since, {}
        inspected, now = self._fleet.gpu_nodes.get(name) is not None, self._clock.now()
        for verdict in decision.verdicts:
            hold, uid = verdict.hold, verdict.hold.metadata.uid
            status = hold_status(verdict, memory.evictor.refusals, inspected, now)
            # The decision's time may have passed while an earlier status was written.
            delays += ((each.until - now).total_seconds() for each in status.blockers if each.until)
            if status.deadline and status.deadline > now:
                delays.append((status.deadline - now).total_seconds())
            if status == hold.status:
                continue
            since = outdated_since.get(uid, self._clock.monotonic())
            delay = since + DETAIL_DELAY_SECONDS - self._clock.monotonic()
            if delay > 0 and not is_urgent(hold, status):
                memory.outdated_since[uid] = since
                delays.append(delay)
                continue
            if status.charged and not hold.status.charged:
                memory.charges_sent[uid] = hold.metadata.resource_version
            await self._write(hold, status)
        return delays

    async def _write(self, hold: NodeHold, status: NodeHoldStatus) -> None:
        await self._fleet.holds.catch_up(await self._client.replace_status(hold, status))
        if status.phase is not hold.status.phase:
            _log.info("hold", name=hold.name, node=hold.spec.node, phase=status.phase, charged=status.charged)
        if status.phase is HoldPhase.READY and hold.metadata.creation_timestamp:
            _waits.observe(self._clock.time() - hold.metadata.creation_timestamp.timestamp())
        if status.phase is HoldPhase.DRAINING and status.overdue and not hold.status.overdue:
            await record_event(self._client, hold, "Overdue", status.conditions[0].message, warning=True)

    async def _note_eviction(self, node: str, pod: Pod) -> None:
        """Records an Event for the pod's owner, who may look only when the pod and the hold have both gone."""
        draining = [hold for hold in live(self._fleet.holds_by_node[node]) if not hold.ready]
        named = [hold for hold in draining if any(blocker.name == pod.key for blocker in hold.status.blockers)]
        hold = next((hold for hold in (*named, *draining) if hold.admitted and hold.scope is not Scope.CLOSE), None)
        if hold is None:
            return
        by, source = f"NodeHold {hold.name} of {hold.spec.owner}", f"from {hold.spec.node}{self._cause_of(hold)}"
        record = partial(record_event, self._client, pod, EVICTED_REASON, annotations={HOLD_ANNOTATION: hold.name})
        await record(f"{by} evicted it {source}")
        if job_of(pod.metadata):
            note = f"{by} evicted pod {pod.name} {source}. A pod that replaces it gets GPUs that are in service"
            await record(note, warning=True, owner=event_targets(pod.metadata)[-1])

    def _cause_of(self, hold: NodeHold) -> str:
        """Returns the hold's reason, to end a sentence with. A repair's reason does not name the faults."""
        gpu_node, cause = self._fleet.gpu_nodes.get(hold.spec.node), f": {hold.spec.reason}" if hold.spec.reason else ""
        if gpu_node is None or hold.spec.priority is not Priority.REPAIR or hold.spec.evacuates:
            return cause
        gpus = filter(hold.targets, gpu_node.status.gpus)
        titles = sorted({fault.title for gpu in gpus for fault in certain_faults(gpu_node, gpu)})
        return f"{cause} ({', '.join(titles)})" if titles else cause

    async def _mark(self, node: Node, changes: Manifest, memory: _Memory) -> None:
        """Patches the Node. With no changes, this only proves that `node` is the latest version."""
        try:
            await self._fleet.nodes.catch_up(await self._client.patch(node, changes, if_unchanged=True))
        except ApiError as error:
            memory.node_in_doubt = error.status != HTTPStatus.FORBIDDEN
            raise
        memory.node_in_doubt = False
        _log.info("marked", node=node.name, changes=msgspec.to_builtins(changes))

    def _settle(self, name: str, decision: Decision, memory: _Memory) -> None:
        """Tells the budget whether the node still has, or still wants, a place."""
        holds = self._fleet.holds_by_node[name]
        versions = {(hold.metadata.uid, hold.metadata.resource_version) for hold in holds}
        memory.charges_sent = dict(memory.charges_sent.items() & versions)
        # A hold that was deleted during this pass still has its marks on the node, so the verdicts count too.
        charged = [each.hold for each in decision.verdicts if each.charged]
        charged += (hold for hold in live(holds) if hold.status.charged)
        charged += (hold for hold in holds if hold.metadata.uid in memory.charges_sent)
        # A node that has left the cluster is no longer one of those of which the budget is a share.
        charged = charged if self._fleet.nodes.get(name) else []
        fenced, spent = any(hold.fences for hold in charged), any(not hold.fences for hold in charged)
        self._budget.settle(name, charged=spent, waiting=decision.waits_for_budget, fenced=fenced)
        if not holds:
            del self._memory[name]


def refusal_of(pod: Pod, error: ApiError) -> Blocker:
    """Returns the blocker for an eviction that the API server has refused."""
    # The API server's own overload is a 429 too.
    protected = error.status == HTTPStatus.TOO_MANY_REQUESTS and "disruption budget" in str(error)
    reason = BlockerReason.POD_DISRUPTION_BUDGET if protected else BlockerReason.EVICTION_FAILED
    named = _REFUSING_BUDGET.search(str(error))
    message = f"its eviction is tried again until allowed: {error}"
    return Blocker("Pod", pod.key, reason, message, disruption_budget=named[1] if named else "")


@dataclass
class _Attempt:
    count: int = 0
    retry_at: float = 0
    refusal: Blocker | None = None


class Evictor:
    """Remembers one node's attempts, so that a pod is evicted once and a refusal is retried at a gentle pace."""

    def __init__(self, process: Process, on_evicted: Callable[[Pod], Awaitable[None]]) -> None:
        self._client, self._clock = process.client, process.clock
        self._on_evicted = on_evicted
        self._attempts: dict[str, _Attempt] = {}

    @property
    def refusals(self) -> dict[str, Blocker]:
        return {each.refusal.name: each.refusal for each in self._attempts.values() if each.refusal}

    async def evict(self, pods: Collection[Pod]) -> float | None:
        """Evicts the pods that are due. Returns the seconds until a refused eviction is due again."""
        self._attempts = {pod.metadata.uid: self._attempts.get(pod.metadata.uid, _Attempt()) for pod in pods}
        due = [pod for pod in pods if self._attempts[pod.metadata.uid].retry_at <= self._clock.monotonic()]
        await asyncio.gather(*map(self._attempt, due))
        retries = [each.retry_at - self._clock.monotonic() for each in self._attempts.values() if each.refusal]
        return min(retries, default=None)

    async def _attempt(self, pod: Pod) -> None:
        attempt = self._attempts[pod.metadata.uid]
        attempt.refusal = await self._request(pod)
        wait = min(2**attempt.count, MAX_EVICTION_RETRY_SECONDS) if attempt.refusal else float("inf")
        attempt.retry_at = self._clock.monotonic() + wait
        attempt.count += 1

    async def _request(self, pod: Pod) -> Blocker | None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            # A StatefulSet's next pod has the same name, and may be on another node.
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
        }
        path = path_of(Pod.KIND, pod.metadata.namespace, pod.name, "eviction")
        try:
            async with self._client.stream("POST", path, body=eviction, wait_if_throttled=False) as response:
                await response.read()
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            refusal = refusal_of(pod, error)
            _evictions.labels("failed" if refusal.cause is BlockerReason.EVICTION_FAILED else "protected").inc()
            return refusal
        _evictions.labels("evicted").inc()
        _log.info("evicted", pod=pod.key, node=pod.spec.node_name)
        await self._on_evicted(pod)
        return None
