"""Watches the objects that firmware updates depend on, and stores and applies what the rules decide.

The queue's key is an update's UID, which its holds and Jobs still carry after the update is gone.
"""

from collections import defaultdict
from datetime import timedelta
from functools import partial

import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from gpufleet.api.errors import FleetError
from gpufleet.api.firmware import UPDATE_LABEL, GPUFirmwareUpdate, GPUFirmwareUpdateStatus, UpdatePhase, failure_of
from gpufleet.api.fleetpolicy import halt
from gpufleet.api.meta import Object
from gpufleet.api.nodehold import NodeHold, Priority, Scope
from gpufleet.api.repair import Outcome
from gpufleet.fleet.caches import Fleet
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.process import Process
from gpufleet.operator.actions.batches import Batcher
from gpufleet.operator.actions.engine import Changes
from gpufleet.operator.actions.images import ImageChecker
from gpufleet.operator.actions.placements import Placements
from gpufleet.operator.actions.runner import Runner, follow, seconds_until
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.firmware import flash, verify
from gpufleet.operator.firmware.flash import AT_WORK_FINALIZER
from gpufleet.operator.firmware.outdated import OutdatedNodes
from gpufleet.operator.firmware.rules import Decision, awaits_edit, decide, with_phase
from gpufleet.operator.firmware.view import View
from gpufleet.support.oci.errors import ImageError, Unauthorised, Unreachable

WORKERS = 16
RETRY_SECONDS = 30
# Changes that arrive together are handled together, because each pass reads the whole fleet.
GATHER_SECONDS = 0.1

_log = structlog.get_logger()
_updates = Gauge("gpufleet_firmware_updates", "GPUFirmwareUpdates, by phase.", ["phase"])
_overdue = Gauge("gpufleet_firmware_overdue_nodes", "Nodes whose flash has overrun its time, and runs on.")


def start(process: Process, fleet: Fleet, settings: OperatorSettings) -> None:
    process.spawn(Rollouts(process, fleet, settings).run())


class Rollouts:
    def __init__(self, process: Process, fleet: Fleet, settings: OperatorSettings) -> None:
        self._process, self._client, self._clock = process, process.client, process.clock
        self._fleet, self._settings = fleet, settings
        self._checker = ImageChecker(process.client, settings.namespace)
        self._updates = process.watch(GPUFirmwareUpdate)
        self._by_uid = self._updates.index(lambda update: [update.metadata.uid])
        self._by_node = self._updates.index(_nodes_that_matter)
        self._runner = Runner(
            process,
            settings.namespace,
            UPDATE_LABEL,
            AT_WORK_FINALIZER,
            {GPUFirmwareUpdate: self._updates, NodeHold: fleet.holds},
        )
        self._controller = Controller("firmware", self._reconcile, workers=WORKERS, clock=self._clock)
        self._placements = Placements(process, fleet, self._controller.queue.add_after)
        self._outdated = OutdatedNodes(process, fleet, lambda: self._by_uid)

    async def run(self) -> None:
        await self._process.synced()
        self._process.spawn(self._outdated.run())
        controller, fleet, updates, pods = self._controller, self._fleet, self._updates, self._runner.pods
        wake = partial(controller.queue.add_after, seconds=GATHER_SECONDS)

        def at_work_on(node: str) -> list[str]:
            return [update.metadata.uid for update in self._by_node[node]]

        def concerned_with(node: Object) -> list[str]:
            # A pod on a node that is gone will never end, so its update must look again.
            return at_work_on(node.name) if fleet.nodes.get(node.name) else [*self._by_uid, *map(_uid_of, pods.all())]

        follow(updates, lambda update: [update.metadata.uid], wake)
        follow(self._runner.jobs, lambda job: [_uid_of(job)], wake)
        follow(pods, lambda pod: [_uid_of(pod)], wake)
        follow(fleet.holds, lambda hold: [_uid_of(hold), *at_work_on(hold.spec.node)], wake)
        follow(fleet.nodes, concerned_with, wake)
        follow(fleet.gpu_nodes, lambda gpu_node: at_work_on(gpu_node.name), wake)
        follow(fleet.policies, lambda _: self._by_uid, wake)
        for phase in UpdatePhase:
            count = partial(lambda phase: sum(update.status.phase is phase for update in updates.all()), phase)
            _updates.labels(phase).set_function(count)
        _overdue.set_function(lambda: sum(entry.overdue for update in updates.all() for entry in update.status.working))
        await controller.run()

    def _view(self, uid: str, batcher: Batcher | None = None) -> View:
        pods, holds = defaultdict(list), self._fleet.holds.all()
        for pod in self._runner.pods.all():
            if _uid_of(pod) == uid:
                pods[pod.spec.node_name].append(pod)
        return View(
            now=self._clock.now(),
            settings=self._settings,
            nodes={node.name: node for node in self._fleet.nodes.all()},
            gpu_nodes={gpu_node.name: gpu_node for gpu_node in self._fleet.gpu_nodes.all()},
            halt=halt(self._fleet.policy),
            holds={hold.spec.node: hold for hold in holds if _uid_of(hold) == uid},
            jobs={job.node: job for job in self._runner.jobs.all() if _uid_of(job) == uid},
            pods=dict(pods),
            upgrades={hold.spec.node: hold for hold in holds if _is_upgrade(hold)},
            batcher=batcher,
        )

    async def _reconcile(self, uid: str) -> float | None:
        update = next(iter(self._by_uid[uid]), None)
        if not (update and update.status.started_at) or update.unreadable:
            self._outdated.note(uid, ())
        if not (update and update.status.content_image) or update.unreadable or awaits_edit(update):
            self._placements.need(uid, False)
        if update and (update.unreadable or awaits_edit(update)):
            return None  # Its holds and Jobs stay as they are.
        if update and not (update.status.started_at or update.deleting):
            edited = update.status.observed_generation != update.metadata.generation
            if edited or not update.status.content_image:
                return await self._verify(update, edited)
        changes, times, about_to_start = [], [], False
        if update:
            view = self._view(uid, self._placements.batcher(uid))
            decision = decide(update, view)
            self._outdated.note(uid, decision.outdated)
            self._placements.need(uid, decision.needs_pods)
            about_to_start = decision.needs_pods and view.batcher is None
            update = await self._record(update, decision, view)
            changes = decision.changes
            times = [decision.until, *(entry.deadline for entry in update.status.working if not entry.overdue)]
        view = self._view(uid)
        steps = {entry.node: entry.step for entry in update.status.working} if update else {}
        for node in {*steps, *view.holds, *view.jobs, *view.pods}:
            changes.append(flash.hold_changes(update, view, node, steps.get(node)))
        if update and not (steps or about_to_start) and flash.is_released(view):
            changes.append(Changes(unprotect=[update]))
        await self._runner.apply(*changes)
        # A Job that was just deleted may still create a pod, and no event says when that time is over.
        deleted = (job for node, job in view.jobs.items() if job.deleting and node not in view.pods)
        if not all(flash.has_settled(job, view.now) for job in deleted):
            times.append(view.now + timedelta(seconds=1))
        return seconds_until(times, self._clock.now())

    async def _verify(self, update: GPUFirmwareUpdate, edited: bool) -> float | None:
        """Checks and pins the images before any node is touched. Returns the delay before another try, if any."""
        if edited:
            fresh = GPUFirmwareUpdateStatus(conditions=update.status.conditions)
            update = await self._store(update, with_phase(update, fresh, UpdatePhase.VERIFYING, "", self._clock.now()))
        status, phase, message = update.status, UpdatePhase.VERIFYING, ""
        try:
            architectures = self._view(update.metadata.uid).architectures(update.spec)
            content, updater = await verify.pinned_images(self._checker, update.spec, architectures)
            if secret := update.spec.amc_credentials_secret:
                await verify.check_credentials(self._client, self._settings.namespace, secret)
            status = replace(status, content_image=content, updater_image=updater)
        except FleetError as error:
            if isinstance(error, ImageError) and not isinstance(error, Unreachable | Unauthorised):
                phase, message = UpdatePhase.FAILED, f"no node was touched: {error}"
            else:
                message = f"tries again every {RETRY_SECONDS} s: {error}"
        await self._store(update, with_phase(update, status, phase, message, self._clock.now()))
        return RETRY_SECONDS if message and phase is UpdatePhase.VERIFYING else None

    async def _record(self, update: GPUFirmwareUpdate, decision: Decision, view: View) -> GPUFirmwareUpdate:
        """Reports the nodes that were skipped or failed, marks the holds of the failed ones, and stores the status."""
        for outcome, ended in decision.unfinished:
            skipped, hold = outcome is Outcome.ABANDONED, view.holds.get(ended.node)
            if not (skipped and update.deleting):
                reason = "NodeSkipped" if skipped else "NodeFailed"
                await record_event(self._client, update, reason, f"{ended.node}: {ended.message}", warning=True)
            if ended.hold and hold and not failure_of(hold):
                await self._runner.write(self._client.patch(hold, flash.failure_patch(ended.message, ended.log)))
        if decision.status.working and not update.deleting:
            update = await self._runner.protect(update)
        return await self._store(update, decision.status)

    async def _store(self, update: GPUFirmwareUpdate, status: GPUFirmwareUpdateStatus) -> GPUFirmwareUpdate:
        if status == update.status:
            return update
        # If an outdated CRD dropped the record of turns, nodes would be flashed twice.
        stored = await self._runner.write(self._client.replace_status(update, status, strict=True))
        if (status.phase, status.message) != (update.status.phase, update.status.message):
            _log.info("firmware update", update=update.name, phase=status.phase, message=status.message)
        return stored


def _uid_of(item: Object) -> str:
    return item.metadata.labels.get(UPDATE_LABEL, "")


def _is_upgrade(hold: NodeHold) -> bool:
    return hold.admitted and hold.spec.scope is Scope.CLOSE and hold.spec.priority is Priority.ROLLOUT


def _nodes_that_matter(update: GPUFirmwareUpdate) -> list[str]:
    status = update.status
    return [] if status.finished_at else [*status.canaries, *(entry.node for entry in status.working)]
