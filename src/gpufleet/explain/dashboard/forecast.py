"""Works out the coming waves of the rollouts, and the jobs that are in their way. No I/O.

It plays the operator's own choice of nodes forward, as if every node succeeded and every job stayed where it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from gpufleet.api.firmware import GPUFirmwareUpdate, UpdatePhase
from gpufleet.api.fleetpolicy import FleetPolicySpec
from gpufleet.api.gpunode import GPUNode
from gpufleet.api.names import OUTDATED_TAINT_PREFIX
from gpufleet.api.nodehold import Blocker, NodeHold, Priority
from gpufleet.api.stack.labels import member_label
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.dashboard.entries import Entry
from gpufleet.fleet.jobs import JobRef
from gpufleet.fleet.placement import Placement, Tenant
from gpufleet.fleet.why.finding import some
from gpufleet.kube.types.core import Node
from gpufleet.operator.actions.batches import Batcher
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.operator.actions.waves import Pace, Tally, Verdict, step_after, wave_of
from gpufleet.operator.disruption.limits import Limits, has_gpus
from gpufleet.operator.firmware import rules as firmware
from gpufleet.operator.firmware.view import View
from gpufleet.operator.stack import rollout as stacks

# Each start sorts all the nodes that are left, and a rollout can have thousands of waves.
MOST_STARTS = 12
_STOPPED = (UpdatePhase.FAILED, UpdatePhase.ABORTING)


@dataclass(frozen=True)
class Scene:
    """What a forecast rests on."""

    now: datetime
    policy: FleetPolicySpec
    stacks: Sequence[GPUStack] = ()
    updates: Sequence[GPUFirmwareUpdate] = ()
    holds: Sequence[NodeHold] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)
    gpu_nodes: Mapping[str, GPUNode] = field(default_factory=dict)
    # None while the fleet's pods are not known.
    tenants: Sequence[Tenant] | None = None
    # The jobs of the pods that block a hold, by namespace/name.
    jobs: Mapping[str, JobRef] = field(default_factory=dict)


class Forecast(NamedTuple):
    # By the rollout's UID: the wave of the node that starts after this many others.
    waves: dict[str, dict[int, int]]
    jobs: list[Entry]


class _Course(NamedTuple):
    """Where one rollout stands."""

    uid: str
    # As its holds name their owner.
    title: str
    pace: Pace
    tally: Tally
    drains_all_pods: bool = False


def is_moving(rollout: GPUStack | GPUFirmwareUpdate) -> bool:
    if isinstance(rollout, GPUStack):
        return bool(rollout.status.rollout.pending or rollout.status.rollout.in_progress)
    return bool(rollout.status.total) and not (rollout.status.finished_at or rollout.status.phase in _STOPPED)


def blocking_pods(holds: Sequence[NodeHold]) -> Iterator[tuple[NodeHold, Blocker]]:
    for hold in holds:
        if hold.spec.priority is Priority.ROLLOUT:
            yield from ((hold, blocker) for blocker in hold.status.blockers if blocker.kind == "Pod")


def forecast(scene: Scene) -> Forecast:
    waves, jobs = {}, _blocking_jobs(scene)
    if scene.tenants is None:
        return Forecast({}, list(jobs.values()))
    resources = scene.policy.gpu_resources
    gpu_nodes = (
        node for name, node in scene.nodes.items() if has_gpus(node, scene.gpu_nodes.get(name), False, resources)
    )
    limits = Limits.of(scene.policy, gpu_nodes, scene.now)
    courses = [_course_of_stack(stack, scene) for stack in scene.stacks if is_moving(stack)]
    courses += [_course_of_update(update, scene) for update in scene.updates if is_moving(update)]
    for course in courses:
        placement = Placement(scene.tenants, all_pods=course.drains_all_pods)
        ahead = dict(_play(course, Batcher(placement, limits), scene.now))
        waves[course.uid] = dict(enumerate(ahead.values(), course.tally.started))
        for entry in _jobs_on_its_nodes(course, placement, ahead):
            if entry.name not in jobs or entry.order < jobs[entry.name].order:
                jobs[entry.name] = entry
    return Forecast(waves, list(jobs.values()))


def _course_of_stack(stack: GPUStack, scene: Scene) -> _Course:
    """The operator taints the nodes that wait for their turn. It taints none while the rollout is paused or halted."""
    status, label, taint_key = stack.status, member_label(stack.vendor), OUTDATED_TAINT_PREFIX + stack.vendor
    working = {hold.spec.node for hold in scene.holds if stack.owns(hold)}
    pending = sorted(
        name
        for name, node in scene.nodes.items()
        if node.metadata.labels.get(label) == stack.name
        and any(taint.key == taint_key for taint in node.spec.taints)
        and node.ready
        and name not in working
    )
    tally = Tally(pending, sorted(working), max(0, status.nodes - status.rollout.pending - status.rollout.in_progress))
    pace = stacks.pace_of(stack.spec.upgrade, status.nodes)
    return _Course(stack.metadata.uid, f"stack/{stack.name}", pace, tally, stack.spec.upgrade.drain == "Node")


def _course_of_update(update: GPUFirmwareUpdate, scene: Scene) -> _Course:
    status, view = update.status, View(scene.now, OperatorSettings("", ""), scene.nodes, scene.gpu_nodes)
    pending = firmware.pending_among(firmware.matching_nodes(update, view), update, view)
    tally = Tally(pending, [entry.node for entry in status.working], status.done + status.failed + status.skipped)
    return _Course(update.metadata.uid, f"firmware/{update.name}", firmware.pace_of(update.spec), tally)


def _play(course: _Course, batcher: Batcher, now: datetime) -> Iterator[tuple[str, int]]:
    """Yields the next nodes in the order in which they start, each with its wave."""
    tally, pace, starts = course.tally, course.pace, 0
    while tally.pending and starts < MOST_STARTS:
        step = step_after(tally, pace, now, batcher=batcher)
        if step.verdict is Verdict.PAUSE:
            pace = replace(pace, hold_after_canary=False, pause_seconds=0)
        elif starting := set(step.start):
            yield from ((node, step.wave) for node in step.start)
            pending = [node for node in tally.pending if node not in starting]
            tally, starts = Tally(pending, [*tally.working, *step.start], tally.done), starts + 1
        else:
            tally = Tally(tally.pending, done=tally.started)


def _blocking_jobs(scene: Scene) -> dict[str, Entry]:
    """Returns a row for each job, or pod without one, that a rollout's hold waits for. It shows the worst blocker."""
    found: dict[JobRef | str, list[tuple[NodeHold, Blocker]]] = defaultdict(list)
    for hold, blocker in blocking_pods(scene.holds):
        found[scene.jobs.get(blocker.name, blocker.name)].append((hold, blocker))
    entries = {}
    for job, waits in found.items():
        hold, blocker = min(waits, key=lambda wait: (not wait[1].needs_person, wait[1].name))
        nodes = some(sorted({held.spec.node for held, _ in waits}))
        namespace, _, pod = blocker.name.partition("/")
        name, title, detail = _names_of(job) if isinstance(job, JobRef) else (job, pod, f"Pod in {namespace}")
        entries[name] = Entry(
            panel="jobs",
            name=name,
            subject=f"hold/{hold.name}",
            title=title,
            detail=detail,
            phase="Blocks" if blocker.needs_person else blocker.reason,
            message=f"{hold.spec.owner} waits for it on {nodes}",
            since=blocker.since,
            urgent=blocker.needs_person,
            note=blocker.message,
        )
    return entries


def _jobs_on_its_nodes(course: _Course, placement: Placement, ahead: Mapping[str, int]) -> Iterator[Entry]:
    current = wave_of(course.tally, course.pace)
    later = max(ahead.values(), default=current) + 1
    waves = {node: ahead.get(node, later) for node in course.tally.pending} | dict.fromkeys(
        course.tally.working, current
    )
    for job, its_nodes in placement.nodes_of.items():
        if nodes := sorted(node for node in its_nodes if node in waves):
            wave, (name, title, detail) = min(map(waves.__getitem__, nodes)), _names_of(job)
            yield Entry(
                panel="jobs",
                name=name,
                subject=f"job/{job.namespace}/{job.name}",
                title=title,
                detail=detail,
                phase="Later" if wave == later else f"Wave {wave}" if wave else "Canary",
                message=f"{course.title} has yet to drain {some(nodes)}",
                since=None,
                order=1 + max(0, wave - current),
            )


def _names_of(job: JobRef) -> tuple[str, str, str]:
    return job.key, f"{job.name} (group {job.part})" if job.part else job.name, f"{job.kind} in {job.namespace}"
