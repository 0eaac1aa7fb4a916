"""What must be true of shares, active checks, faulty NICs and power cycles. As in `checks`, each is a pure function."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

from tests.chaos.evidence import AFTER_REPAIR, DESTROYED, WHOLE, dig


class Verdict(NamedTuple):
    """One GPU's part in a test. The test itself has measured the times, while it had the GPU."""

    began: float
    ended: float
    run: str
    check: str
    passed: bool


def shares_fit(evidence):
    """No memory is promised twice, and a MIG device exists for as long as its pod runs."""
    for node, users in evidence.company():
        where, names = f"GPU {users[0].pci} of {node}", " and ".join(user.pod for user in users)
        devices = [user.part for user in users if user.part.startswith("MIG-")]
        if (promised := sum(user.mebibytes for user in users)) > evidence.gpu_mebibytes:
            yield f"{where} had {promised} MiB promised to {names}"
        if len(set(devices)) < len(devices):
            yield f"{where} had one MIG device given twice among {names}"
        if devices and promised:
            yield f"{where} had both MIG devices and memory shares for {names}"
    for beats in evidence.beats.values():
        yield from (f"the MIG device of pod {beat.pod} was destroyed" for beat in beats if beat.part == DESTROYED)


def no_test_beside_a_pod(evidence):
    verdicts = _verdicts(evidence)
    for node, first, last in _stays(evidence):
        for verdict in verdicts[node, first.pci]:
            if first.time < verdict.ended and verdict.began < last.time:
                yield f"{verdict.run} tested GPU {first.pci} of {node} while {first.pod} had it"


def no_gpu_returns_untested(evidence):
    """After a reset, a new driver, a reboot or a failed check, no pod gets the GPU until it has passed the check.

    As documented, a run that gives no verdict also lets the GPU go back to work.
    """
    verdicts, without_verdict = _verdicts(evidence), _runs_without_verdict(evidence)
    for node, before, beat in _handovers(evidence):
        tests = [each for each in verdicts[node, beat.pci] if each.check == AFTER_REPAIR and each.ended < beat.time]
        is_tested = tests and tests[-1].began > before.time
        is_excused = any(before.time - 1 < time < beat.time for time in without_verdict[node, beat.pci])
        if tests and not tests[-1].passed:
            yield f"{beat.pod} got GPU {beat.pci} of {node}, which had failed {tests[-1].run}"
        elif (action := _last_action(evidence, node, before, beat)) and not (is_tested or is_excused):
            yield f"{beat.pod} got GPU {beat.pci} of {node}, which had passed no check since `{action}`"


def fences_hold(evidence):
    """A pod that is created while a GPU is fenced for its NIC does not get that GPU until the NIC works."""
    created = _creation_times(evidence)
    for node, first, _ in _stays(evidence):
        for fence in evidence.fences:
            if fence[:2] == (node, first.pci) and fence.began < created.get(first.pod, 0) < first.time < fence.ended:
                yield f"{first.pod} got GPU {first.pci} of {node}, which was fenced for its NIC"


def one_power_cycle(evidence):
    """A node that hangs is switched off and on once, when the budget has room. An order may be sent again."""
    for node, orders in evidence.power_orders.items():
        hangs, sequence = evidence.hangs[node], _without_repeats(orders)
        if sequence != (["ForceOff", "On"] * len(hangs))[: len(sequence)]:
            yield f"the BMC of {node} was sent {', '.join(sequence)} for {len(hangs)} hangs"
        for earlier, seen in enumerate(hangs):
            if len(_without_repeats(orders[:seen])) > 2 * earlier:
                yield f"{node} was switched off while the budget was full"


CHECKS = (shares_fit, no_test_beside_a_pod, no_gpu_returns_untested, fences_hold, one_power_cycle)


def tally(evidence):
    """How often each kind of work has happened. A long run needs every one."""
    groups = [users for _, users in evidence.company() if len(users) > 1]
    verdicts, stays, created = _verdicts(evidence), list(_stays(evidence)), _creation_times(evidence).values()
    returns = Counter()
    for node, before, beat in _handovers(evidence):
        tests = [each for each in verdicts[node, beat.pci] if before.time < each.began < beat.time]
        results = [each.passed for each in tests if each.check == AFTER_REPAIR]
        returns["passed"] += bool(_last_action(evidence, node, before, beat) and True in results)
        returns["failed"] += False in results
    return {
        "two pods shared a GPU's memory": sum(all(user.mebibytes for user in users) for users in groups),
        "two pods had MIG devices of one GPU": sum(all("MIG-" in user.part for user in users) for users in groups),
        "a GPU went from a share to a whole owner": sum(
            before.part != WHOLE == beat.part for _, before, beat in _handovers(evidence)
        ),
        "a GPU passed its check, and went back to work": returns["passed"],
        "a GPU failed its check, and later went back to work": returns["failed"],
        "a GPU was fenced for its NIC while pods came, and went back to work": sum(
            any(fence.began < time < fence.ended for time in created)
            and any((node, first.pci) == fence[:2] and first.time > fence.ended for node, first, _ in stays)
            for fence in evidence.fences
        ),
        "a node was power-cycled": sum(_without_repeats(it).count("On") for it in evidence.power_orders.values()),
    }


def _stays(evidence):
    """For each container that has had a GPU: the node, and its first and last beat."""
    for node, beats in evidence.beats.items():
        first = {beat.start: beat for beat in reversed(beats)}
        yield from ((node, first[start], last) for start, last in {beat.start: beat for beat in beats}.items())


def _handovers(evidence):
    """On the nodes that have a check: the node, a GPU's latest beat, and the first beat of its next container."""
    for node in evidence.checked_nodes:
        latest, starts = {}, set()
        for beat in evidence.beats.get(node, ()):
            if beat.pci in latest and beat.start not in starts:
                yield node, latest[beat.pci], beat
            latest[beat.pci] = beat
            starts.add(beat.start)


def _last_action(evidence, node, before, beat):
    """What was last done to a GPU between two of its beats. A reboot loads the driver too."""
    between = evidence.actions[node][before.actions : beat.actions]
    return next((each for each in reversed(between) if each == f"reset {beat.pci}" or each.startswith("load")), None)


def _finished_runs(evidence):
    runs = {change.uid: change.object for change in evidence.of("GPUCheckRun")}
    return [run for run in runs.values() if dig(run, "status.finishedAt")]


def _verdicts(evidence):
    """By node and address, oldest first."""
    found = defaultdict(list)
    for run in _finished_runs(evidence):
        for gpu in dig(run, "status.gpus", ()):
            if gpu.get("tested"):
                times, names = (
                    map(gpu["figures"].get, ("began", "ended")),
                    (run["metadata"]["name"], run["spec"]["check"]),
                )
                found[run["spec"]["node"], gpu["pci"]].append(Verdict(*times, *names, not gpu.get("failures")))
    return defaultdict(list, {gpu: sorted(verdicts) for gpu, verdicts in found.items()})


def _runs_without_verdict(evidence):
    """By node and address: when a run that the GPU waited for had chosen it, and ended without testing it."""
    found = defaultdict(list)
    for run in _finished_runs(evidence):
        for gpu in dig(run, "status.gpus", ()):
            if dig(run, "spec.requests") and not gpu.get("tested"):
                found[run["spec"]["node"], gpu["pci"]].append(evidence.time_of(run["status"]["finishedAt"]))
    return found


def _creation_times(evidence):
    stamps = {change.name: dig(change.object, "metadata.creationTimestamp") for change in evidence.of("Pod")}
    return {name: evidence.time_of(stamp) for name, stamp in stamps.items() if stamp}


def _without_repeats(orders):
    return [order for order, _ in groupby(orders)]
