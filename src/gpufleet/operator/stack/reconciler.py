"""Reconciles one stack: applies and prunes its objects, starts the next wave of nodes, and writes its status."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from http import HTTPStatus
from itertools import chain

from msgspec.structs import replace

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.fleetpolicy import halt
from gpufleet.api.images import RegistryAccess
from gpufleet.api.meta import Condition, Object, condition, is_true
from gpufleet.api.nodehold import Scope
from gpufleet.api.stack.labels import OPERAND, REVISION, STACK, TEST_POD_APPS
from gpufleet.api.stack.resource import GPUStack, StackReason
from gpufleet.kube.client import ApiError, path_of
from gpufleet.kube.finalizers import add_finalizer, remove_finalizer
from gpufleet.kube.types import manifests as k8s
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import DaemonSet
from gpufleet.operator.actions.images import ImageChecker
from gpufleet.operator.actions.placements import Placements
from gpufleet.operator.actions.waves import NodeState
from gpufleet.operator.stack.context import StackContext, StackState
from gpufleet.operator.stack.membership import Standing, lost_labels, vendor_stack
from gpufleet.operator.stack.metrics import StackMetrics
from gpufleet.operator.stack.node_controller import NodeController
from gpufleet.operator.stack.render import Rendering, render
from gpufleet.operator.stack.rollout import DriverImage, Gate, NodeSummaries, RolloutDecision, plan_rollout, summarize
from gpufleet.operator.stack.status import stack_status, status_delay
from gpufleet.operator.stack.upgrade import hold_for, runs_driver_on
from gpufleet.support.clock import Clock
from gpufleet.vendors.common.operands.names import FINALIZER
from gpufleet.vendors.common.operands.vendor import Site

RETRY_SECONDS = 15
# How long an invalid spec is remembered before it is validated again.
REFUSAL_SECONDS = 60
# A survey of all nodes lets other tasks run after this many.
SURVEY_BATCH = 100
_WORKLOADS = ("DaemonSet", "Deployment", "Module")
# How the names of the operands end that pods need in order to restart or terminate.
_PLUGINS = ("device-plugin", "mps-control-daemon", "dra-driver", "container-toolkit")


def _edition(site: Site | None) -> object:
    return site and (site.stack.metadata.generation, site.stack.deleting, site.kinds, site.openshift)


class ImageChecks:
    """Checks in the background that drivers' images exist. A success is kept, so a later outage stops no rollout."""

    def __init__(self, checker: ImageChecker, clock: Clock, on_result: Callable[[], None]) -> None:
        self._checker = checker
        self._clock = clock
        self._on_result = on_result
        self._found: set[DriverImage] = set()
        # Each failure's message, and when to try again.
        self._failures: dict[DriverImage, tuple[str, float]] = {}
        self._running: dict[DriverImage, asyncio.Task[None]] = {}

    def obstacle(self, images: set[DriverImage], access: RegistryAccess) -> RolloutDecision | None:
        """Starts the checks that are due. Returns why the rollout must wait, or None if all images exist."""
        unconfirmed = sorted(images - self._found)
        for wanted in unconfirmed:
            if wanted not in self._running and self._clock.monotonic() >= self._failures.get(wanted, ("", 0))[1]:
                self._running[wanted] = asyncio.create_task(self._check(wanted, access))
        if failures := [self._failures[wanted][0] for wanted in unconfirmed if wanted in self._failures]:
            return RolloutDecision(
                Gate.STOP,
                StackReason.IMAGE_NOT_FOUND,
                f"{failures[0]}. See spec.registry and spec.upgrade.verifyImages",
            )
        return (
            RolloutDecision(Gate.WAIT, StackReason.CHECKING_IMAGES, f"looking up {unconfirmed[0].image}")
            if unconfirmed
            else None
        )

    async def _check(self, wanted: DriverImage, access: RegistryAccess) -> None:
        image, secrets, architecture = wanted
        try:
            await self._checker.verify(image, pull_secrets=secrets, access=access, architecture=architecture)
        except FleetError as error:
            self._failures[wanted] = (f"{image}: {error}", self._clock.monotonic() + RETRY_SECONDS)
        else:
            self._found.add(wanted)
            self._failures.pop(wanted, None)
        finally:
            del self._running[wanted]
        self._on_result()


class StackReconciler:
    """There is one for each stack. Only one of them runs at a time, because stacks share objects."""

    def __init__(
        self,
        context: StackContext,
        state: StackState,
        nodes: NodeController,
        images: ImageChecks,
        metrics: StackMetrics,
        placements: Placements,
    ) -> None:
        self._context = context
        self._client = context.client
        self._clock = context.clock
        self._objects = context.objects
        self._state = state
        self._nodes = nodes
        self._images = images
        self._metrics = metrics
        self._placements = placements
        self._rendered: tuple[object, Rendering] | None = None
        self._skipped: list[str] = []
        self._namespace_labels: dict[str, str] | None = None
        # The node whose pods last kept a plugin from being pruned. It is asked first.
        self._busy_node = ""
        # The edition of a spec that was refused, why, and until when that is remembered.
        self._refusal: tuple[object, str, float] = (None, "", 0)
        self._status_written_at = 0.0

    async def reconcile(self, stack: GPUStack) -> float | None:
        self._metrics.reconciliations += 1
        if stack.deleting:
            return await self._remove(stack)
        # The versions are stored before the finalizer, which marks a stack that has been applied.
        if (versions := vendor_stack(stack.vendor).default_versions(stack)) != stack.status.default_versions:
            stack = await self._client.replace_status(stack, replace(stack.status, default_versions=versions))
        stack = await add_finalizer(self._client, stack, FINALIZER)
        await self._context.stacks.catch_up(stack)
        applied = await self._apply(stack)
        if applied.status == "True":
            plan = self._plan(stack)
        else:
            self._metrics.failures += 1
            plan = RolloutDecision(
                Gate.WAIT, StackReason.NOT_APPLIED, "nodes upgrade only to a spec that has been applied"
            )
        if not self._is_latest(stack):
            return 0
        self._placements.need(stack.name, plan.needs_pods)
        await self._start_wave(stack, plan)
        # No watch follows these obstacles.
        retry = applied.status != "True" or self._skipped or plan.reason == StackReason.IMAGE_NOT_FOUND
        return await self._write_status(stack, applied, plan) or (RETRY_SECONDS if retry else None)

    def _is_latest(self, stack: GPUStack) -> bool:
        latest = self._context.stacks.get(stack.name)
        return latest is not None and latest.metadata.generation == stack.metadata.generation

    async def _apply(self, stack: GPUStack) -> Condition:
        site, refusal = self._context.cluster.site_of(stack, self._context.namespace), stack.why_unreadable
        try:
            if not refusal and _edition(site) != _edition(self._state.site):
                refusal = await self._accept(site)
            if self._state.site:
                await self._sync_objects(self._state.site)
        except FleetError as error:
            return condition("Applied", False, StackReason.APPLY_FAILED, str(error))
        finally:
            self._objects.want_what_it_has(stack)
        if refusal:
            return condition(
                "Applied", False, StackReason.INVALID_SPEC, f"{refusal}. The running operands are not changed"
            )
        return condition("Applied", True, StackReason.APPLIED)

    async def _accept(self, site: Site) -> str:
        """Validates the new spec and makes it the rollout's target. Returns the reason if it is invalid."""
        edition, why, until = self._refusal
        if edition == _edition(site) and self._clock.monotonic() < until:
            return why
        try:
            summaries = await self._survey(site)
            rendering = render(site, summaries.census(site), self._context.cluster.kinds)
            await self._objects.dry_run(site.stack, rendering.objects)
            await self._check_selector(site.stack)
        except InputError as error:
            self._refusal = (_edition(site), str(error), self._clock.monotonic() + REFUSAL_SECONDS)
            return str(error)
        self._set_target(site, summaries)
        return ""

    async def _survey(self, site: Site) -> NodeSummaries:
        """Summarizes all nodes at once. A rendering for only some of them would prune the others' objects."""
        summaries = NodeSummaries()
        for index, node in enumerate(self._context.fleet.nodes.all()):
            if view := self._context.view(site, node):
                summaries[node.name] = summarize(view)
            if not index % SURVEY_BATCH:
                await asyncio.sleep(0)
        return summaries

    def _set_target(self, site: Site, summaries: NodeSummaries) -> None:
        state = self._state
        state.site, state.summaries, state.gate, self._rendered = site, summaries, Gate.WAIT, None
        state.note_proven()
        self._nodes.wake_all()
        # These include nodes that no longer exist.
        for name in (*summaries, *self._context.fleet.holds_by_node):
            self._nodes.wake(name)

    async def _check_selector(self, stack: GPUStack) -> None:
        if jobs := stack.spec.upgrade.wait_for_jobs:
            # With a name the API server reads one key, and not every operand in search of a match.
            query = {"labelSelector": jobs.pod_selector, "fieldSelector": "metadata.name=none"}
            try:
                await self._client.request("GET", path_of(Pod.KIND, self._context.namespace), query)
            except ApiError as error:
                if error.status == HTTPStatus.BAD_REQUEST:
                    raise InputError(f"spec.upgrade.waitForJobs.podSelector: {error}") from None
                raise

    async def _sync_objects(self, site: Site) -> None:
        stack, inputs = site.stack, (self._state.summaries.census(site), self._context.cluster.kinds)
        if not self._rendered or self._rendered[0] != inputs:
            self._rendered = inputs, render(site, *inputs)
        rendering = self._rendered[1]
        await self._label_namespace(stack, rendering.namespace_labels)
        left_out = await self._objects.apply(stack, rendering.objects)
        serving = await self._plugins_in_use(stack, rendering)
        kept = (f"DaemonSet {name}: it stays until {user} is done with the GPUs" for name, user in serving.items())
        self._skipped = [
            *(f"{kind}: the cluster has no such kind" for kind in rendering.absent_kinds),
            *left_out,
            *kept,
        ]
        await self._objects.prune(stack, partial(self._is_still_needed, stack, serving))

    async def _plugins_in_use(self, stack: GPUStack, rendering: Rendering) -> dict[str, str]:
        """Returns the DaemonSets of plugins that the spec has dropped, each with one pod that still needs it."""
        daemon_sets = (item for item in rendering.objects.values() if item["kind"] == "DaemonSet")
        wanted, serving = {item["metadata"]["labels"].get(OPERAND) for item in daemon_sets}, {}
        for daemon_set in self._objects.daemon_sets(stack):
            operand = daemon_set.metadata.labels.get(OPERAND, "")
            if operand in wanted or not operand.endswith(_PLUGINS):
                continue
            pods = self._context.pods_of(daemon_set.metadata.labels[STACK])
            nodes = {pod.spec.node_name for pod in pods if pod.metadata.labels.operand == operand and not pod.deleting}
            for node in sorted(filter(None, nodes), key=lambda name: (name != self._busy_node, name)):
                if users := await self._nodes.gpu_users(node):
                    serving[daemon_set.name], self._busy_node = users[0], node
                    break
        return serving

    def _is_still_needed(self, stack: GPUStack, serving: Collection[str], item: Object) -> bool:
        """Keeps an old driver while a node runs it, the plugins in `serving`, and all that these may depend on."""
        summaries = self._state.summaries
        if not isinstance(item, DaemonSet):
            behind = (node.revision not in ("", node.driver and node.driver.revision) for node in summaries.counts)
            return bool(serving) or any(behind)
        if not item.metadata.labels.get(REVISION):
            return item.name in serving

        def runs_on(name: str) -> bool:
            node = self._context.fleet.nodes.get(name)
            return bool(
                node and runs_driver_on(item, node.metadata.labels | lost_labels(node, stack.vendor, [stack.name]))
            )

        # The summaries may lag, so they only say where to look first.
        revision = item.metadata.labels[REVISION]
        likely = (name for name, node in summaries.data.items() if node.revision == revision)
        return any(map(runs_on, chain(likely, summaries)))

    async def _label_namespace(self, stack: GPUStack, labels: dict[str, str]) -> None:
        """Applies the labels as this stack's own field manager, so a label stays while any stack wants it."""
        if labels != self._namespace_labels:
            name = self._context.namespace
            body: k8s.Namespace = {
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": name, "labels": labels},
            }
            query = {"fieldManager": f"gpufleet-stack-{stack.name}", "force": "true"}
            await self._client.request(
                "PATCH", f"/api/v1/namespaces/{name}", query, body, "application/apply-patch+yaml"
            )
            self._namespace_labels = labels

    def _plan(self, stack: GPUStack) -> RolloutDecision:
        summaries = self._state.summaries
        images = summaries.driver_images(to_verify=True) if stack.spec.upgrade.verify_images else set()
        obstacle = self._images.obstacle(images, stack.spec.registry)
        stop, now = halt(self._context.fleet.policy), self._clock.now()
        batcher = self._placements.batcher(stack.name, all_pods=stack.spec.upgrade.drain == "Node")
        holds = filter(stack.owns, self._context.fleet.holds.all() if batcher else ())
        return obstacle or plan_rollout(stack, summaries, stop, now, holds, batcher)

    async def _start_wave(self, stack: GPUStack, plan: RolloutDecision) -> None:
        """Sets the gate, creates the first hold of each node that starts, and deletes those that are withdrawn."""
        state = self._state
        state.note_proven()
        if (plan.gate, plan.canaries) != (state.gate, state.canaries):
            state.gate, state.canaries = plan.gate, plan.canaries
            for name, summary in state.summaries.notable.items():
                if summary.in_rollout:
                    self._nodes.wake(name)
        for name in plan.withdraw:
            # It may have been admitted while the others were deleted.
            if (hold := self._context.fleet.holds.get(hold_for(stack, name, Scope.CLOSE).name)) and not hold.admitted:
                await self._client.delete(hold)
        for name in plan.start:
            if not self._is_latest(stack):
                return
            await self._nodes.create_hold(hold_for(stack, name, Scope.CLOSE, plan.groups.get(name)))
            if (current := state.summaries.get(name)) and current.state is NodeState.PENDING:
                state.summaries[name] = current._replace(state=NodeState.WORKING)
            self._nodes.wake(name)

    async def _remove(self, stack: GPUStack) -> float | None:
        """Uninstalls the stack. Nodes leave as they become idle. RBAC goes last, as operands need it to terminate."""
        self._placements.need(stack.name, False)
        if _edition(site := self._context.cluster.site_of(stack, self._context.namespace)) != _edition(
            self._state.site
        ):
            self._set_target(site, await self._survey(site))
        self._objects.want_what_it_has(stack)
        message = "waiting for the stack's nodes to leave"
        if not self._state.summaries.count(lambda node: node.standing is not Standing.REFUSED):
            message = "waiting for the stack's pods and objects to be deleted"
            self._objects.want_nothing(stack)
            stopped = await self._objects.prune(stack, lambda item: item.KIND.name not in _WORKLOADS)
            idle = stopped and not any(self._context.pods_of(stack.name))
            if idle and await self._objects.prune(stack, lambda _: False):
                if stack.spec.nvidia is not None:
                    await self._delete_validator_pods()
                await self._label_namespace(stack, {})
                await self._context.stacks.catch_up(await remove_finalizer(self._client, stack, FINALIZER))
                return None
        await self._write_status(
            stack,
            condition("Applied", False, StackReason.DELETING, message),
            RolloutDecision(Gate.WAIT, StackReason.DELETING),
        )
        return RETRY_SECONDS

    async def _delete_validator_pods(self) -> None:
        """Deletes the test pods of NVIDIA's validator, which have no owner, except on other stacks' nodes."""
        others = [state.summaries for state in self._context.states.values() if state is not self._state]
        for pod in await self._client.pick(Pod, self._context.namespace, labels=f"app in ({','.join(TEST_POD_APPS)})"):
            if not any(pod.spec.node_name in nodes for nodes in others):
                await self._client.delete(pod)

    async def _write_status(self, stack: GPUStack, applied: Condition, plan: RolloutDecision) -> float:
        """Writes the status if it has changed. Returns the seconds by which it has postponed the write."""
        parts = self._state.summaries, plan, self._clock.now(), self._objects.daemon_sets(stack), self._skipped
        status = stack_status(stack, self._context.namespace, applied, *parts)
        if is_true(status.conditions, "Ready"):
            self._metrics.last_success = self._clock.time()
        if status == stack.status:
            return 0
        if (due_in := self._status_written_at + status_delay(stack.status, status) - self._clock.monotonic()) > 0:
            return due_in
        await self._context.stacks.catch_up(await self._client.replace_status(stack, status))
        self._status_written_at = self._clock.monotonic()
        return 0
