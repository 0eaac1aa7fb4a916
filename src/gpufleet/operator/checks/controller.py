"""Watches GPUChecks and their runs, and stores and applies what the rules decide. The queue's key is a node's name."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from http import HTTPStatus

import structlog

from gpufleet.api.checks import MAX_AGE_SECONDS, RUN_LABEL, GPUCheck, GPUCheckRun, GPUCheckRunStatus, RunPhase
from gpufleet.api.fleetpolicy import halt
from gpufleet.api.gpunode import Trigger
from gpufleet.api.meta import Object
from gpufleet.api.nodehold import NodeHold, Priority
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.occupancy import read_occupants
from gpufleet.kube.client import ApiError, path_of
from gpufleet.kube.controller import Controller, WorkQueue
from gpufleet.kube.events import record_event
from gpufleet.kube.informer import Informer
from gpufleet.kube.process import Process
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.engine import Changes
from gpufleet.operator.actions.jobs import ACTION_CONTAINER
from gpufleet.operator.actions.runner import Runner, follow, seconds_until
from gpufleet.operator.checks import execution, objects, pairs, rounds, rules
from gpufleet.operator.checks.execution import Parts
from gpufleet.operator.checks.outputs import MAX_OUTPUT_BYTES
from gpufleet.operator.checks.rules import NodeView
from gpufleet.operator.disruption.limits import Limits

WORKERS = 8
# The longest that the schedule waits before it looks again at a node whose GPUs are due but busy.
BUSY_RETRY_SECONDS = 600
# No cache shows whether GPUs are idle. On a full fleet, this keeps the schedule from reading every node's pods at once.
BUSY_PAUSE_SECONDS = 2
OUTPUT_RETRY = timedelta(seconds=3)
# A test may be stopped at any point, so its hold and its run need no finalizer.
_NO_FINALIZER = ""
_WAITING = "waiting"
_REQUEST, _SIDE = "request", "side"
_REFUSALS = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)

_log = structlog.get_logger()


def start(process: Process, fleet: Fleet, namespace: str) -> None:
    """Starts the controller. Its two kinds may be absent, since `helm upgrade` adds no CRDs."""
    process.spawn(Checks(process, fleet, namespace).run())


class Checks:
    def __init__(self, process: Process, fleet: Fleet, namespace: str) -> None:
        self._process, self._client, self._clock = process, process.client, process.clock
        self._fleet, self._namespace = fleet, namespace
        self._controller = Controller("checks", self._reconcile, workers=WORKERS, clock=self._clock)
        self._checks = process.watch(GPUCheck, optional=True)
        self._runs = process.watch(GPUCheckRun, optional=True)
        self._claims = process.watch(ResourceClaim, namespace, labels=RUN_LABEL)
        self._runner = Runner(
            process,
            namespace,
            RUN_LABEL,
            _NO_FINALIZER,
            {GPUCheckRun: self._runs, NodeHold: fleet.holds, ResourceClaim: self._claims},
        )
        self._runs_by_node = self._runs.index(lambda run: [run.spec.node])
        self._scheduled = self._runs.index(
            lambda run: [run.spec.check] if run.spec.trigger is Trigger.SCHEDULE and not run.finished else []
        )
        self._paired = self._runs.index(_part_in_pairs)
        self._claims_by_node = self._claims.index(_node_of)
        self._jobs_by_node = self._runner.jobs.index(_node_of)
        self._pods_by_node = self._runner.pods.index(_node_of)
        self._waiting_holds = fleet.holds.index(lambda hold: [_WAITING] if rules.waits_for_budget(hold) else [])
        # The pods that have no node yet. They are watched only once a schedule needs them.
        self._pending: Informer[Pod] | None = None
        # The nodes that have GPUs that are due for a scheduled run.
        self._due = WorkQueue(clock=self._clock)
        # By node: the UID of the last Job whose Service and Secret are known to exist.
        self._served_jobs: dict[str, str] = {}

    async def run(self) -> None:
        await self._process.synced()
        fleet, wake = self._fleet, self._controller.queue.add

        def if_in_use(node: Object) -> list[str]:
            return [node.name] if node.name in self._runs_by_node or self._checks.all() else []

        def concerned_with(hold: NodeHold) -> list[str]:
            own = RUN_LABEL in hold.metadata.labels or hold.spec.node in self._runs_by_node
            return [hold.spec.node if own else "", *(self._scheduled_nodes() if rules.waits_for_budget(hold) else ())]

        follow(self._checks, lambda _: [*(node.name for node in fleet.gpu_nodes.all()), *self._runs_by_node], wake)
        follow(self._runs, lambda run: [run.spec.node], wake)
        follow(self._claims, _node_of, wake)
        follow(self._runner.jobs, _node_of, wake)
        follow(self._runner.pods, _node_of, wake)
        follow(fleet.holds, concerned_with, wake)
        follow(fleet.nodes, if_in_use, wake)
        follow(fleet.gpu_nodes, if_in_use, wake)
        follow(fleet.policies, lambda _: [run.spec.node for run in self._runs.all() if not run.finished], wake)
        follow(self._runs, self._paired_nodes, wake)
        follow(self._runner.pods, self._paired_nodes, wake)
        follow(fleet.holds, self._paired_nodes, wake)
        await asyncio.gather(self._controller.run(), self._run_schedule())

    def _paired_nodes(self, _: Object) -> list[str]:
        """These wait for other nodes' runs and pods, and for the budget. One pair runs at a time, so they are few."""
        return [run.spec.node for part in (_REQUEST, _SIDE) for run in self._paired[part]]

    def _scheduled_nodes(self) -> list[str]:
        return [run.spec.node for check in self._scheduled for run in self._scheduled[check]]

    async def _watch_pending_pods(self) -> None:
        if self._pending is None:
            self._pending = self._process.watch(Pod, fields="spec.nodeName=,status.phase=Pending")
            follow(self._pending, self._nodes_to_yield, self._controller.queue.add)
        await self._pending.synced.wait()

    def _waits_for_gpu(self, pod: Pod) -> bool:
        return rules.waits_for_gpu(pod, self._fleet.gpu_resources)

    def _nodes_to_yield(self, pod: Pod) -> list[str]:
        return self._scheduled_nodes() if self._waits_for_gpu(pod) else []

    def _view(self, name: str, *, demand: bool = False) -> NodeView:
        """Only with `demand` does it have the waiting pods, which take a pass over all pending ones."""
        fleet = self._fleet
        return NodeView(
            self._clock.now(),
            fleet.nodes.get(name),
            fleet.gpu_nodes.get(name),
            {check.name: check for check in self._checks.all()},
            self._runs_by_node[name],
            fleet.holds_by_node[name],
            halt(fleet.policy),
            waiting_pods=list(filter(self._waits_for_gpu, self._pending.all())) if self._pending and demand else (),
            waiting_holds=self._waiting_holds[_WAITING],
            open_requests={run.name for run in self._paired[_REQUEST]},
        )

    def _parts(self, name: str) -> dict[str, Parts]:
        """Returns the node's holds, claims, Jobs and pods by the UID of their run."""
        parts: dict[str, Parts] = defaultdict(Parts)
        for hold in filter(_uid_of, self._fleet.holds_by_node[name]):
            parts[_uid_of(hold)].hold = hold
        for claim in self._claims_by_node[name]:
            parts[_uid_of(claim)].claim = claim
        for job in self._jobs_by_node[name]:
            parts[_uid_of(job)].job = job
        for pod in self._pods_by_node[name]:
            parts[_uid_of(pod)].pods.append(pod)
        return parts

    async def _reconcile(self, name: str) -> float | None:
        if any(check.spec.schedule for check in self._checks.all()):
            await self._watch_pending_pods()
        for requested in list(rules.requested_runs(self._view(name))):
            await self._runner.apply(Changes(create=[requested.manifest()]))
        times = [await self._advance(run) for run in self._runs_by_node[name] if not (run.finished or run.unreadable)]
        view = self._view(name)
        runs, all_parts = {run.metadata.uid: run for run in view.runs}, self._parts(name)
        for uid, parts in all_parts.items():
            if uid not in runs or runs[uid].finished:
                changes, again = execution.clean_up(runs.get(uid), view, parts)
                await self._runner.apply(changes)
                times.append(again)
        await self._runner.apply(Changes(release=[*rules.outdated_runs(view)]))
        due_times = [time for check in view.checks.values() for time in rules.due_times(view, check).values()]
        if any(time <= view.now for time in due_times):
            self._due.add(name)
        times += (time for time in due_times if time > view.now)
        expiries = (run.order[0] + timedelta(seconds=MAX_AGE_SECONDS) for run in view.runs if run.finished)
        return seconds_until([*times, *(time for time in expiries if time > view.now)], self._clock.now())

    async def _advance(self, run: GPUCheckRun) -> datetime | None:
        """Takes one step. Returns when to look again if nothing changes."""
        pod = self._parts(run.spec.node)[run.metadata.uid].ended_pod()
        output = await self._read_output(pod) if pod else None
        parts = self._parts(run.spec.node)[run.metadata.uid]
        view = self._view(run.spec.node, demand=run.spec.trigger is Trigger.SCHEDULE)
        fleet = self._runs.all() if output is not None else ()
        status, changes = self._decide(run, view, parts, output, fleet)
        if (run := await self._store(run, status)).finished:
            return None
        await self._runner.apply(changes)
        if parts.claim and not parts.claim.devices:
            allocation = objects.allocation(run, parts.claim)
            await self._runner.write(self._client.apply(ResourceClaim, allocation, subresource="status"))
        if run.spec.pair and parts.job:
            await self._create_companions(run, parts.job, view.checks[run.spec.check])
        elif run.spec.pair:
            # A node that is uncordoned frees the budget, and wakes only its own runs.
            return view.now + pairs.RETRY
        return view.now + OUTPUT_RETRY if pod else status.deadline

    async def _store(self, run: GPUCheckRun, status: GPUCheckRunStatus) -> GPUCheckRun:
        if status != run.status:
            run = await self._runner.write(self._client.replace_status(run, status))
        if run.finished:
            _log.info("check", run=run.name, node=run.spec.node, phase=status.phase, message=status.message)
            if status.phase in (RunPhase.FAILED, RunPhase.COULD_NOT_RUN):
                await record_event(self._client, run, f"Check{status.phase}", status.message, warning=True)
        return run

    def _decide(
        self, run: GPUCheckRun, view: NodeView, parts: Parts, output: bytes | None, fleet: Iterable[GPUCheckRun]
    ) -> tuple[GPUCheckRunStatus, Changes]:
        if run.spec.partners:
            return rounds.advance(run, view, {other.name: other for other in self._runs.all()}, self._budget().limit)
        if run.spec.pair:
            other = self._runs.get(run.spec.pair.partner_run)
            partner = pairs.Partner(other, self._parts(other.spec.node)[other.metadata.uid] if other else Parts())
            return pairs.advance(run, view, parts, self._namespace, output, fleet, partner, self._budget(run.nodes))
        return execution.advance(run, view, parts, self._namespace, output, fleet)

    def _budget(self, pair: Sequence[str] = ()) -> pairs.Budget:
        fleet, policy = self._fleet, self._fleet.policy
        names = [gpu_node.name for gpu_node in fleet.gpu_nodes.all() if gpu_node.status.gpus]
        nodes = list(filter(None, map(fleet.nodes.get, names)))
        down = {node.name for node in nodes if node.spec.unschedulable or not node.ready}
        held = {hold.spec.node for hold in fleet.holds.all() if hold.status.charged}
        if policy is None:
            return pairs.Budget(None, down | held)
        fits = not (pair and policy.spec.budgets) or Limits.of(policy.spec, nodes, self._clock.now()).fits(
            pair, Priority.MANUAL
        )
        return pairs.Budget(policy.spec.limit(policy.status.gpu_nodes or len(names)), down | held, fits)

    async def _create_companions(self, run: GPUCheckRun, job: Job, check: GPUCheck) -> None:
        """Services and Secrets are not watched, so that the operator needs no right to list them."""
        if job.metadata.uid == self._served_jobs.get(run.spec.node):
            return
        for kind, manifest in objects.job_companions(run, job, check.spec):
            try:
                await self._client.request("POST", path_of(kind, self._namespace), None, manifest, "application/json")
            except ApiError as error:
                if error.status in _REFUSALS:
                    # The pods would wait for each other until their time is up, with both nodes held.
                    message = f"the API server refused the test's {kind.name}: {error}"
                    await self._store(
                        run, execution.ended(run.status, RunPhase.COULD_NOT_RUN, message, self._clock.now())
                    )
                    return
                if error.status != HTTPStatus.CONFLICT:
                    raise
        self._served_jobs[run.spec.node] = job.metadata.uid

    async def _read_output(self, pod: Pod) -> bytes | None:
        """Returns the output, or None if there is no answer. Of one that is too long, it returns the start and end."""
        path = path_of(Pod.KIND, self._namespace, pod.name, "log")
        query = {"container": ACTION_CONTAINER, "limitBytes": str(MAX_OUTPUT_BYTES + 1)}
        with suppress(ApiError):
            output = await self._client.request("GET", path, query)
            if len(output) > MAX_OUTPUT_BYTES:
                output += await self._client.request("GET", path, query | {"tailLines": str(execution.LOG_LINES)})
            # The kubelet answers with this text, and no error, when the runtime has already removed the container.
            return None if output.startswith(b"unable to retrieve container logs") else output
        return None

    async def _run_schedule(self) -> None:
        """Takes the nodes that are due in turn, and starts a run on those whose GPUs are idle."""
        while True:
            name = await self._due.take()
            try:
                in_vain = [await self._schedule(name, check) for check in self._checks.all()]
            except Exception as error:
                _log.warning("cannot schedule", node=name, error=str(error), exc_info=not isinstance(error, ApiError))
                self._due.done(name, failed=True)
                in_vain = [True]
            else:
                self._due.done(name)
            await self._clock.sleep(BUSY_PAUSE_SECONDS if any(in_vain) else 0)

    async def _schedule(self, name: str, check: GPUCheck) -> bool:
        """Starts a run if GPUs are due and idle. Returns True if it has looked at pods, and started none."""
        view, schedule = self._view(name), check.spec.schedule
        if not (schedule and any(time <= view.now for time in rules.due_times(view, check).values())):
            return False
        # The random share spreads the nodes out, so that a place that becomes free is soon taken.
        self._due.add_after(name, min(BUSY_RETRY_SECONDS, schedule.every_seconds) * random.uniform(0.1, 1))
        if len(self._scheduled[check.name]) >= schedule.max_nodes or not rules.may_schedule(view):
            return False
        if rules.may_schedule(self._view(name, demand=True)):
            occupants, view = await read_occupants(self._client, name), self._view(name, demand=True)
            resources = self._fleet.gpu_resources
            if rules.may_schedule(view) and (run := rules.scheduled_run(view, check, occupants, resources)):
                await self._runner.apply(Changes(create=[run.manifest()]))
                return False
        return True


def _part_in_pairs(run: GPUCheckRun) -> list[str]:
    if run.finished or not (run.spec.partners or run.spec.pair):
        return []
    return [_REQUEST if run.spec.partners else _SIDE]


def _uid_of(item: Object) -> str:
    return item.metadata.labels.get(RUN_LABEL, "")


def _node_of(item: Object) -> list[str]:
    return [item.metadata.annotations.get(objects.NODE_ANNOTATION, "")]
