"""Watches the objects that repairs depend on, and stores and applies what the rules decide, one node at a time."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import structlog
from msgspec.structs import replace
from prometheus_client import Counter, Gauge

from gpufleet.api.fleetpolicy import FleetPolicy, halt
from gpufleet.api.nodehold import NodeHold
from gpufleet.api.recoveryplan import GPURecoveryPlan
from gpufleet.api.repair import GPURepair, GPURepairStatus, RemoteProgress, RepairPhase, Step
from gpufleet.fleet.caches import Fleet
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.process import Process
from gpufleet.kube.types.dra import DeviceTaintRule
from gpufleet.operator.actions.engine import Changes
from gpufleet.operator.actions.jobs import ACTION_LABEL, flash_due_at, give_up_at, target_node
from gpufleet.operator.actions.runner import Runner, follow, seconds_until
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.repair import fence
from gpufleet.operator.repair.attempt import AT_WORK_FINALIZER, RepairAttempt, hold_changes
from gpufleet.operator.repair.errands import Errands, Tools
from gpufleet.operator.repair.images import Images
from gpufleet.operator.repair.ladder import plan_status
from gpufleet.operator.repair.rules import decide, openings
from gpufleet.operator.repair.user_warnings import UserWarnings
from gpufleet.operator.repair.view import Case, NodeView
from gpufleet.vendors.registry import gpu_node_of

WORKERS = 32
SHOW_AFTER_SECONDS = 30

_log = structlog.get_logger()
_repairs = Gauge("gpufleet_repairs", "GPURepairs, by phase.", ["phase"])
_attempts = Counter("gpufleet_repair_attempts", "Attempts that have ended.", ["action", "outcome"])


async def start(
    process: Process, fleet: Fleet, settings: OperatorSettings, show_after_seconds: float = SHOW_AFTER_SECONDS
) -> None:
    """Starts the controllers, and returns once they run. Call it when this process leads."""
    repairs = Repairs(process, fleet, settings, QuickSteps(show_after_seconds))
    await process.synced()
    repairs.subscribe()
    for phase in RepairPhase:
        _repairs.labels(phase).set_function(partial(lambda phase: len(repairs.by_phase[phase]), phase))
    for controller in (repairs.node_controller, repairs.plan_controller, repairs.warnings.controller):
        process.spawn(controller.run())


class QuickSteps:
    """Keeps an attempt's quick steps out of status, to save writes. They can be derived from its hold and Job."""

    def __init__(self, show_after_seconds: float) -> None:
        self._show_after = timedelta(seconds=show_after_seconds)
        self._unwritten: dict[str, GPURepairStatus] = {}

    def recall(self, repair: GPURepair) -> GPURepair:
        """Returns the repair with its unwritten step, so that the step's deadline does not slide."""
        kept = self._unwritten.get(repair.metadata.uid)
        return replace(repair, status=kept) if kept and _only_the_step_differs(repair.status, kept) else repair

    def write_at(self, repair: GPURepair, status: GPURepairStatus, now: datetime) -> datetime:
        """Returns when `status` is to be stored, and keeps it for `recall` until then."""
        if status.since and _only_the_step_differs(repair.status, status) and not repair.status.step:
            self._unwritten[repair.metadata.uid] = status
            return status.since + self._show_after
        self._unwritten.pop(repair.metadata.uid, None)
        return now

    def forget_if_deleted(self, old: GPURepair | None, new: GPURepair | None) -> None:
        if old and not (new and new.metadata.uid == old.metadata.uid):
            self._unwritten.pop(old.metadata.uid, None)


def _only_the_step_differs(stored: GPURepairStatus, new: GPURepairStatus) -> bool:
    same_step = replace(new, step=stored.step, since=stored.since, deadline=stored.deadline, message=stored.message)
    return stored.attempt is not None and same_step == stored


class Repairs:
    def __init__(self, process: Process, fleet: Fleet, settings: OperatorSettings, quick_steps: QuickSteps) -> None:
        self._client, self._clock, self._fleet, self._settings = process.client, process.clock, fleet, settings
        self._quick_steps = quick_steps
        self.node_controller = Controller("repair", self._reconcile, workers=WORKERS, clock=process.clock)
        self.plan_controller = Controller("recovery-plan", self._reconcile_plan, clock=process.clock)
        self.warnings = UserWarnings(process.client, self._view, process.clock, lambda: fleet.job_policy)
        self._images = Images(process, settings.namespace, self.node_controller.queue.add)
        self._plans = process.watch(GPURecoveryPlan)
        self._repairs = process.watch(GPURepair)
        self._errands = Errands(Tools(process, fleet, settings, self._repairs), self.node_controller.queue.add)
        self._rules = process.watch(DeviceTaintRule, optional=True)
        self._runner = Runner(
            process,
            settings.namespace,
            ACTION_LABEL,
            AT_WORK_FINALIZER,
            {
                GPURecoveryPlan: self._plans,
                GPURepair: self._repairs,
                DeviceTaintRule: self._rules,
                NodeHold: fleet.holds,
            },
        )
        self.by_phase = self._repairs.index(lambda repair: [repair.status.phase or ""])
        self._repairs_by_node = self._repairs.index(lambda repair: [repair.spec.node])
        self._rules_by_node = self._rules.index(lambda rule: [fence.node_of(rule)])
        self._jobs_by_node = self._runner.jobs.index(lambda job: [target_node(job)])
        self._pods_by_node = self._runner.pods.index(lambda pod: [target_node(pod)])

    def subscribe(self) -> None:
        """Queues every node and plan now, and each one again when something that it depends on changes."""
        fleet, wake = self._fleet, self.node_controller.queue.add

        def wake_all_if(changed: Callable[[Any], object]) -> Callable[[Any, Any], None]:
            def on_change(old: Any, new: Any) -> None:
                if changed(old) != changed(new):
                    for node in {*(gpu_node.name for gpu_node in fleet.gpu_nodes.all()), *self._repairs_by_node}:
                        wake(node)

            return on_change

        follow(fleet.nodes, lambda node: [node.name], wake)
        follow(fleet.gpu_nodes, lambda gpu_node: [gpu_node.name], wake)
        follow(fleet.holds, lambda hold: [hold.spec.node], wake)
        follow(fleet.slices, lambda listed: [gpu_node_of(listed)], wake)
        follow(self._repairs, lambda repair: [repair.spec.node], wake)
        follow(self._rules, lambda rule: [fence.node_of(rule)], wake)
        follow(self._runner.jobs, lambda job: [target_node(job)], wake)
        follow(self._runner.pods, lambda pod: [target_node(pod)], wake)
        fleet.policies.subscribe(wake_all_if(_policy_terms))
        self._plans.subscribe(wake_all_if(_plan_terms))
        self._repairs.subscribe(self._quick_steps.forget_if_deleted)
        self._repairs.subscribe(self._wake_replacements)
        follow(self._plans, lambda plan: [plan.name], self.plan_controller.queue.add)
        follow(self._repairs, _plan_to_ask, self.plan_controller.queue.add)

    def _view(self, node: str) -> NodeView:
        return NodeView(
            now=self._clock.now(),
            settings=self._settings,
            node=self._fleet.nodes.get(node),
            gpu_node=self._fleet.gpu_nodes.get(node),
            plans=self._plans.all(),
            halt=halt(self._fleet.policy),
            gpu_resources=self._fleet.gpu_resources,
            repairs=self._repairs_by_node[node],
            slices=self._fleet.slices_by_node[node],
            holds=self._fleet.holds_by_node[node],
            taint_rules=None if self._rules.absent else self._rules_by_node[node],
            jobs=self._jobs_by_node[node],
            pods=self._pods_by_node[node],
            check_images=partial(self._images.check, node),
            too_many_missing=self._too_many_missing,
            answers=self._errands.answers(node),
        )

    def _replacing(self) -> list[tuple[str, RemoteProgress]]:
        """Returns the node and the progress of each attempt that removes a machine."""
        attempts = ((repair.spec.node, repair.status.attempt) for repair in self.by_phase[RepairPhase.REPAIRING])
        return [(node, one.remote) for node, one in attempts if one and one.remote and one.remote.replaces]

    def _too_many_missing(self) -> bool:
        nodes, policy = self._fleet.nodes, self._fleet.policy
        found = ((nodes.get(name), progress) for name, progress in self._replacing() if progress.begun_at)
        missing = sum(not node or node.metadata.uid != progress.node_uid for node, progress in found)
        return missing >= max(policy.status.max_unavailable if policy else 0, 1)

    def _wake_replacements(self, old: GPURepair | None, new: GPURepair | None) -> None:
        """A replacement that ends may let another begin."""
        if (
            old
            and old.status.attempt
            and old.status.attempt.remote
            and not (new and new.status.attempt == old.status.attempt)
        ):
            for node, progress in self._replacing():
                if not progress.begun_at:
                    self.node_controller.queue.add(node)

    async def _reconcile(self, node: str) -> float | None:
        view = self._view(node)
        self.warnings.observe(node, view)
        if view.quiet:
            self._errands.keep_only(node, set())
            return None
        if not view.readable:
            return None  # Its fences, holds and Jobs stay as they are.
        times: list[datetime | None] = []
        try:
            for new, not_before in openings(view):
                if not_before > view.now:
                    times.append(not_before)
                else:
                    await self._runner.write(self._client.create(GPURepair, new.manifest()))
            for listed in self._repairs_by_node[node]:
                if repair := self._repairs.get(listed.name):
                    times += await self._advance(repair)
        except Exception:
            # One repair's error must not keep a node held. A cancelled reconcile writes nothing more.
            await self._runner.apply(*hold_changes(self._view(node)))
            raise
        view = self._view(node)
        self._errands.keep_only(node, {repair.status.attempt.name for repair in view.repairs if repair.status.attempt})
        await self._runner.apply(*hold_changes(view))
        if view.outage and not view.node_down:
            times.append(view.outage.due_at)
        for job in view.jobs:
            if not any(repair.owns(job) for repair in view.repairs):
                due_at = give_up_at(job, view.pods_of(job)) or flash_due_at(job)
                times.append(due_at if due_at and due_at > view.now else None)
        return seconds_until(times, self._clock.now())

    async def _advance(self, repair: GPURepair) -> list[datetime | None]:
        """Stores the repair's next status and then acts on it. Returns the times at which to look again."""
        view = self._view(repair.spec.node)
        if not view.readable:
            return []  # An object has changed during an earlier write of this pass.
        case = Case(self._quick_steps.recall(repair), view)
        status, wait, errand = decide(case)
        write_at = self._quick_steps.write_at(repair, status, view.now) if status != repair.status else None
        if write_at and write_at <= view.now:
            if wait and wait.overdue:
                await record_event(self._client, repair, "Overdue", status.message, warning=True)
            repair, write_at = await self._store(repair, status), None
        if wait and status.attempt:
            if status.attempt.remote or (wait.changes.create and RepairAttempt(case, status.attempt).needs_finalizer):
                await self._runner.protect(repair)
            self._errands.send(repair.spec.node, status.attempt.name, errand)
            wait.changes.owner = repair
            await self._runner.apply(wait.changes)
        if status.expires_at and status.expires_at <= view.now:
            await self._runner.apply(Changes(release=[repair]))
            return []
        if not status.attempt:
            await self._runner.apply(Changes(unprotect=[repair]))
        return [write_at, status.deadline, status.expires_at]

    async def _store(self, repair: GPURepair, status: GPURepairStatus) -> GPURepair:
        spec, before = repair.spec, repair.status
        # The Event comes first. Its name is derived from its content, so a retry does not repeat it.
        if status.phase and status.phase.needs_person and status.phase != before.phase:
            note = f"GPU {spec.pci} of {spec.node} (serial number {spec.serial or 'unknown'}): {status.message}"
            paged = status.phase is not RepairPhase.NEEDS_APPROVAL
            await record_event(self._client, repair, status.phase, note, warning=paged, occasion=str(len(status.made)))
        if status.step is Step.RETRY and before.step is not Step.RETRY:
            await record_event(self._client, repair, "Blocked", status.message, warning=True)
        stored = await self._client.replace_status(repair, status)
        for attempt in status.made[len(before.made) :]:
            _attempts.labels(attempt.action, attempt.outcome).inc()
        _log.info("repair", repair=repair.name, phase=status.phase, message=status.message)
        await self._repairs.catch_up(stored)
        return stored

    async def _reconcile_plan(self, name: str) -> None:
        """Updates the plan's status, which is where its one-time approvals are spent."""
        if not (plan := self._plans.get(name)) or plan.unreadable:
            return
        waiting = [
            (repair, node.metadata.labels)
            for repair in self.by_phase[RepairPhase.NEEDS_APPROVAL]
            if repair.spec.plan == name and (node := self._fleet.nodes.get(repair.spec.node))
        ]
        status = plan_status(plan, waiting, self._clock.now())
        if status != plan.status:
            await self._runner.write(self._client.replace_status(plan, status))


def _policy_terms(policy: FleetPolicy | None) -> object:
    return halt(policy), policy and (policy.spec.gpu_resources, policy.spec.jobs)


def _plan_terms(plan: GPURecoveryPlan | None) -> object:
    return plan and (plan.spec, plan.deleting, plan.status.used_approvals, plan.unreadable)


def _plan_to_ask(repair: GPURepair) -> list[str]:
    return [repair.spec.plan] if repair.status.phase is RepairPhase.NEEDS_APPROVAL else []
