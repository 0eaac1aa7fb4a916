"""Describes the rollouts of stacks and of firmware in one shape, wave by wave. No I/O."""

from collections.abc import Mapping

import msgspec

from gpufleet.api.firmware import GPUFirmwareUpdate, UpdatePhase
from gpufleet.api.meta import condition_of
from gpufleet.api.stack.resource import GPUStack, StackReason
from gpufleet.operator.actions.waves import Pace, Tally, wave_of, wave_sizes
from gpufleet.operator.firmware import rules as firmware
from gpufleet.operator.stack import rollout as stacks


class Wave(msgspec.Struct):
    """The canaries are wave 0. `ended` includes the nodes that failed."""

    number: int
    nodes: int
    ended: int
    working: int


class Rollout(msgspec.Struct):
    kind: str
    name: str
    phase: str
    message: str
    finished: bool
    nodes: int
    done: int
    failed: int
    waves: list[Wave]
    failed_nodes: list[str] = msgspec.field(name="failedNodes")


def stack_rollout(stack: GPUStack, ahead: Mapping[int, int]) -> Rollout:
    """`ahead` is a forecast: the wave of the node that starts after this many others."""
    status, moving = stack.status, stack.status.rollout
    progress = condition_of(status.conditions, "Progressing")
    phase, message = (progress.reason, progress.message) if progress else ("New", "")
    ended = max(0, status.nodes - moving.pending - moving.in_progress)
    waves = _waves(status.nodes, stacks.pace_of(stack.spec.upgrade, status.nodes), ended, moving.in_progress, ahead)
    counts = (status.nodes, max(0, ended - moving.failed), moving.failed)
    finished = phase == StackReason.CURRENT and not moving.failed
    return Rollout("Stack", stack.name, phase, message, finished, *counts, waves, list(moving.failed_nodes))


def firmware_rollout(update: GPUFirmwareUpdate, ahead: Mapping[int, int]) -> Rollout:
    status = update.status
    ended = status.done + status.failed + status.skipped
    waves = _waves(status.total, firmware.pace_of(update.spec), ended, len(status.working), ahead)
    finished = status.phase is UpdatePhase.SUCCEEDED
    counts = (status.total, status.done, status.failed)
    failed = [failure.node for failure in status.failures]
    return Rollout("Firmware", update.name, status.phase or "New", status.message, finished, *counts, waves, failed)


def _waves(nodes: int, pace: Pace, ended: int, working: int, ahead: Mapping[int, int]) -> list[Wave]:
    """Puts the nodes in the order in which they start, and gives each its wave. Without a forecast, waves are full."""
    current = wave_of(Tally([""] * (nodes - ended - working), [""] * working, ended), pace)
    full = (number for number, size in enumerate(wave_sizes(nodes, pace)) for _ in range(size))
    waves: list[Wave] = []
    for position, usual in enumerate(full):
        has_ended, at_work = position < ended, ended <= position < ended + working
        number = usual if has_ended else current if at_work else ahead.get(position, usual)
        if not waves or number > waves[-1].number:
            waves.append(Wave(number, 0, 0, 0))
        waves[-1].nodes += 1
        waves[-1].ended += has_ended
        waves[-1].working += at_work
    return waves
