"""Starts the stack controllers, and wakes them when something changes.

If the GPUStack CRD or the RBAC rules are missing, it says so, and the rest of the operator keeps running.
"""

import asyncio
from http import HTTPStatus

import structlog
from prometheus_client import REGISTRY

from gpufleet.api.errors import FleetError
from gpufleet.api.fleetpolicy import FleetPolicy, halt
from gpufleet.api.meta import condition
from gpufleet.api.names import Vendor
from gpufleet.api.stack.resource import GPUStack, StackReason
from gpufleet.fleet.caches import Fleet
from gpufleet.kube.access import Right, is_allowed
from gpufleet.kube.client import ApiError, path_of
from gpufleet.kube.controller import Controller
from gpufleet.kube.process import Process
from gpufleet.operator.actions.images import ImageChecker
from gpufleet.operator.actions.placements import Placements
from gpufleet.operator.actions.runner import follow
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.stack.context import StackContext, StackState
from gpufleet.operator.stack.discovery import discover
from gpufleet.operator.stack.membership import vendor_stack
from gpufleet.operator.stack.metrics import StackMetrics
from gpufleet.operator.stack.node_controller import NodeController
from gpufleet.operator.stack.operand_pod import OperandPod
from gpufleet.operator.stack.reconciler import ImageChecks, StackReconciler
from gpufleet.operator.stack.rollout import Gate, NodeSummaries, RolloutDecision
from gpufleet.operator.stack.status import stack_status
from gpufleet.vendors.registry import gpu_node_of

# How often to discover CRDs, RBAC rules and the vendors' operators, which no watch follows.
DISCOVERY_SECONDS = 10
# Changes on many nodes are gathered into one status.
GATHER_SECONDS = 0.5

_log = structlog.get_logger()


def start(process: Process, fleet: Fleet, settings: OperatorSettings) -> None:
    process.spawn(StackController(process, fleet, settings.namespace).run())


class StackController:
    def __init__(self, process: Process, fleet: Fleet, namespace: str) -> None:
        self._process = process
        self._client = process.client
        self._context = StackContext(process, fleet, namespace, self._wake_soon)
        self._stacks = self._context.stacks
        self._controller = Controller("stacks", self._reconcile, max_backoff_seconds=30, clock=process.clock)
        self._nodes = NodeController(self._context)
        self._metrics = StackMetrics(self._context)
        self._images = ImageChecks(ImageChecker(process.client, namespace), process.clock, self._wake_all)
        self._placements = Placements(process, fleet, self._controller.queue.add_after)
        self._reconcilers: dict[str, StackReconciler] = {}
        self._watching = False
        self._started_vendors: set[Vendor] = set()
        self._discovering = asyncio.Lock()

    async def run(self) -> None:
        await self._process.synced()
        await self._wait_for_crd()
        REGISTRY.register(self._metrics)
        self._stacks.subscribe(self._stack_changed)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._stacks.run())
            await self._stacks.synced.wait()
            tasks.create_task(self._controller.run())
            while True:
                await self._process.clock.sleep(DISCOVERY_SECONDS)
                try:
                    if self._watching and self._stacks.all():
                        await self._discover()
                except FleetError as error:
                    _log.warning("cannot discover the cluster's kinds", error=str(error))

    async def _wait_for_crd(self) -> None:
        advice = {
            HTTPStatus.NOT_FOUND.value: "apply the chart's crds/ directory, which `helm upgrade` leaves alone",
            HTTPStatus.FORBIDDEN.value: "upgrade the chart, whose RBAC lets the operator read them",
        }
        said = None
        while True:
            try:
                await self._client.request("GET", path_of(GPUStack.KIND), {"limit": "1"})
                return
            except ApiError as error:
                if error.status != said:
                    _log.warning("GPUStacks do not work", error=str(error), remedy=advice.get(error.status, "wait"))
                said = error.status
            await self._process.clock.sleep(DISCOVERY_SECONDS)

    def _wake_soon(self, stack: str) -> None:
        self._controller.queue.add_after(stack, GATHER_SECONDS)

    def _wake_all(self) -> None:
        for stack in self._stacks.all():
            self._controller.queue.add(stack.name)

    def _stack_changed(self, old: GPUStack | None, new: GPUStack | None) -> None:
        def edition(stack: GPUStack | None) -> object:
            return stack and (stack.metadata.uid, stack.metadata.generation)

        if edition(old) == edition(new):
            return
        if old and (state := self._context.states.get(old.name)):
            # No node may change to a spec that has just been withdrawn.
            state.gate = Gate.WAIT
            if not new or new.metadata.uid != state.uid:
                del self._context.states[old.name], self._reconcilers[old.name]
                self._context.objects.forget(state.uid)
                self._placements.need(old.name, False)
                self._nodes.wake_all()
        self._wake_all()

    async def _discover(self) -> None:
        async with self._discovering:
            cluster = await discover(self._client)
            await self._context.objects.watch(cluster.kinds)
            before, self._context.cluster = self._context.cluster, cluster
        if cluster != before:
            self._wake_all()
        if cluster.rivals != before.rivals:
            self._nodes.wake_all()

    def _start_watching(self) -> None:
        """Starts the watches when the first stack appears, so that a cluster without stacks pays nothing."""
        context = self._context

        def wake(node: str) -> None:
            # The first lists wake nothing, because every node is reconciled once its stack has been accepted.
            if context.states:
                self._nodes.wake(node)

        def pod_changed(old: OperandPod | None, new: OperandPod | None) -> None:
            if context.pods.synced.is_set() and (pod := new or old):
                wake(pod.spec.node_name)
                if new is None:
                    self._wake_soon(pod.metadata.labels.stack)

        self._watching = True
        context.pods.subscribe(pod_changed)
        follow(context.fleet.nodes, lambda node: [node.name], wake)
        follow(context.fleet.gpu_nodes, lambda node: [node.name], wake)
        follow(context.fleet.holds, lambda hold: [hold.spec.node], wake)
        follow(context.fleet.slices, lambda listing: [gpu_node_of(listing)], wake)
        context.fleet.policies.subscribe(self._policy_changed)
        self._process.spawn(context.pods.run())
        self._process.spawn(self._nodes.controller.run())

    def _policy_changed(self, old: FleetPolicy | None, new: FleetPolicy | None) -> None:
        if halt(old) != halt(new):
            for state in self._context.states.values():
                state.gate = Gate.WAIT
        # Other budgets and windows may make other batches.
        if halt(old) != halt(new) or (old and old.spec) != (new and new.spec):
            self._wake_all()

    async def _reconcile(self, name: str) -> float | None:
        if (stack := self._stacks.get(name)) is None:
            return None
        if not self._watching:
            # The chart grants all the rules for stacks together, so checking one is enough.
            if not await is_allowed(self._client, Right("create", "daemonsets.apps", self._context.namespace)):
                why = "the operator lacks the RBAC for stacks: set the chart's value operator.allowDisruption to true"
                await self._refuse(stack, StackReason.NOT_PERMITTED, why)
                return DISCOVERY_SECONDS
            self._start_watching()
        await self._context.pods.synced.wait()
        state = self._context.states.get(name)
        if not (state and state.site):
            try:
                await self._discover()
            except FleetError as error:
                await self._refuse(stack, StackReason.APPLY_FAILED, str(error))
                raise
        if stack.vendor not in self._started_vendors:
            self._started_vendors.add(stack.vendor)
            vendor_stack(stack.vendor).start(self._process, self._context.fleet, self._context.namespace)
        if (stack := self._stacks.get(name)) is None:
            return None
        if name not in self._context.states:
            self._context.states[name] = state = StackState(stack.metadata.uid)
            self._reconcilers[name] = StackReconciler(
                self._context, state, self._nodes, self._images, self._metrics, self._placements
            )
        return await self._reconcilers[name].reconcile(stack)

    async def _refuse(self, stack: GPUStack, reason: StackReason, message: str) -> None:
        applied = condition("Applied", False, reason, message)
        plan = RolloutDecision(Gate.WAIT, StackReason.NOT_APPLIED)
        status = stack_status(stack, self._context.namespace, applied, NodeSummaries(), plan, self._process.clock.now())
        if status != stack.status:
            await self._stacks.catch_up(await self._client.replace_status(stack, status))
