"""Carries out what `upgrade.decide` says for each node, and keeps the nodes' summaries current."""

from http import HTTPStatus

import structlog

from gpufleet.api.meta import is_true
from gpufleet.api.nodehold import NodeHold
from gpufleet.fleet.occupancy import read_occupants
from gpufleet.fleet.remote import look_up_users
from gpufleet.fleet.users import RemoteUser, find_usage
from gpufleet.kube.client import ApiError, path_of
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.pod import UNFINISHED, Pod
from gpufleet.operator.stack.context import StackContext, StackState
from gpufleet.operator.stack.membership import Outcome, Standing, record_of
from gpufleet.operator.stack.node_view import NodeView
from gpufleet.operator.stack.rollout import Gate, NodeSummary, summarize
from gpufleet.operator.stack.upgrade import Decision, DecisionInput, PodQuery, decide

# A wave changes hundreds of nodes at once. With more workers, their requests would delay those of repairs.
WORKERS = 6
POLL_SECONDS = 5
# The more nodes wait for pods to end, the less often each one polls.
POLLS_A_SECOND = 10

_log = structlog.get_logger()


class NodeController:
    def __init__(self, context: StackContext) -> None:
        self.controller = Controller(
            "stack-nodes", self._reconcile, workers=WORKERS, max_backoff_seconds=30, clock=context.clock
        )
        self.wake = self.controller.queue.add
        self._context = context
        self._client = context.client
        self._polling: set[str] = set()

    def wake_all(self) -> None:
        for node in self._context.fleet.nodes.all():
            self.wake(node.name)

    async def _reconcile(self, name: str) -> float | None:
        self._polling.discard(name)
        delays = [await self._reconcile_for(stack, state, name) for stack, state in list(self._context.states.items())]
        return min((max(delay, 0) for delay in delays if delay is not None), default=None)

    async def _reconcile_for(self, stack: str, state: StackState, name: str) -> float | None:
        answers: dict[PodQuery, list[str]] = {}
        while True:
            # A query takes time, so the caches are read again after each one.
            node = self._context.fleet.nodes.get(name)
            view = self._context.view(state.site, node) if state.site and node else None
            if view is None:
                self._note(stack, state, name, None)
                for hold in self._context.fleet.holds_by_node[name]:
                    if state.site and state.site.stack.owns(hold) and not hold.deleting:
                        await self._client.delete(hold)
                return None
            if view.place.standing is Standing.REFUSED or any(hold.unreadable for hold in view.holds):
                self._note(stack, state, name, summarize(view))
                return None
            decision = decide(view, self._input_for(state, view, answers))
            if decision.query is None:
                break
            answers[decision.query] = await (
                self._jobs(view) if decision.query is PodQuery.JOBS else self.gpu_users(name)
            )
        self._note(stack, state, name, summarize(view, decision.waiting))
        await self._carry_out(view, decision)
        delays = [(decision.until - self._context.clock.now()).total_seconds()] if decision.until else []
        if decision.poll:
            self._polling.add(name)
            delays.append(max(POLL_SECONDS, len(self._polling) / POLLS_A_SECOND))
        return min(delays, default=None)

    def _input_for(self, state: StackState, view: NodeView, answers: dict[PodQuery, list[str]]) -> DecisionInput:
        others = (other.summaries.get(view.node.name) for other in self._context.states.values() if other is not state)
        validated = all(other.validated for other in others if other and other.standing is not Standing.REFUSED)
        upgrading = view.place.standing is Standing.MEMBER and view.behind
        daemon_sets = self._context.objects.daemon_sets(view.site.stack) if upgrading else ()
        now = self._context.clock.now()
        return DecisionInput(now, state.gate, daemon_sets, state.proven, validated, answers, state.canaries)

    def _note(self, stack: str, state: StackState, name: str, summary: NodeSummary | None) -> None:
        if (before := state.summaries.get(name)) != summary:
            if summary:
                if summary.failing and not (before and before.failing):
                    # This node's budget is about to be freed. No other may drain until the rollout is decided again.
                    state.gate = Gate.WAIT
                state.summaries[name] = summary
            else:
                del state.summaries[name]
            self._context.wake_stack(stack)

    async def _carry_out(self, view: NodeView, decision: Decision) -> None:
        fleet = self._context.fleet
        if decision.patch:
            stored = await self._client.patch(view.node, decision.patch, if_unchanged=True)
            await fleet.nodes.catch_up(stored)
            await self._announce(view, stored)
            return
        if decision.create:
            await self.create_hold(decision.create)
        for item in decision.delete:
            await self._client.delete(item)
        if decision.stale_resources:
            gone = dict.fromkeys(decision.stale_resources)
            version = {"resourceVersion": view.node.metadata.resource_version}
            changes = {"metadata": version, "status": {"capacity": gone, "allocatable": gone}}
            path = path_of(Node.KIND, "", view.node.name, "status")
            answer = await self._client.request("PATCH", path, None, changes, "application/merge-patch+json")
            await fleet.nodes.catch_up(self._client.decode(answer, Node))

    async def create_hold(self, hold: NodeHold) -> None:
        try:
            await self._context.fleet.holds.catch_up(await self._client.create(NodeHold, hold.manifest()))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _announce(self, view: NodeView, stored: Node) -> None:
        """Logs a new outcome of the node's upgrade, and records an Event for a failure."""
        stack, record, before = view.site.stack, record_of(stored, view.vendor), view.record.move
        move = record and record.move
        if move and (move.at, move.outcome) != (before and (before.at, before.outcome)):
            _log.info("move", stack=stack.name, node=stored.name, outcome=move.outcome)
            if move.outcome is Outcome.FAILED:
                problem = summarize(view).problem
                why = f": {problem.link}: {problem.message}" if problem else ""
                note = f"{stored.name} did not validate in time{why}"
                await record_event(self._client, stack, "NodeFailed", note, warning=True, occasion=str(move.at))

    async def _pods(self, node: str, labels: str) -> list[Pod]:
        return list(await self._client.pick(Pod, labels=labels, fields=f"spec.nodeName={node},{UNFINISHED}"))

    async def _jobs(self, view: NodeView) -> list[str]:
        if (jobs := view.site.stack.spec.upgrade.wait_for_jobs) is None:
            return []
        found = await self._pods(view.node.name, jobs.pod_selector)
        remote = {pod.key: pod.spec.node_name for user in await self._remote(view.node.name) for pod in user.pods}
        for node in set(remote.values()) - {view.node.name}:
            found += [pod for pod in await self._pods(node, jobs.pod_selector) if pod.key in remote]
        return sorted(f"pod {pod.key}" for pod in found)

    async def _remote(self, node: str) -> list[RemoteUser]:
        """Returns the pool's clients of the node, which can outlast its label. An allocating node has none."""
        gpu_node = self._context.fleet.gpu_nodes.get(node)
        if gpu_node and is_true(gpu_node.status.conditions, "Allocating"):
            return []
        return await look_up_users(self._client, node)

    async def gpu_users(self, node: str) -> list[str]:
        """Describes each pod or lease that uses the node's GPUs."""
        occupants = await read_occupants(self._client, node)
        pods, uses = occupants.pods, find_usage(occupants, None, None, self._context.fleet.gpu_resources).pods
        found = [f"pod {pod.key}, which {uses[pod.metadata.uid]}," for pod in pods if pod.metadata.uid in uses]
        for user in await self._remote(node):
            found += [f"pod {pod.key}, a client of the pool," for pod in user.pods] or [f"GPULease {user.lease.name}"]
        return sorted(found)
