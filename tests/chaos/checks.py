"""What must be true all through a run. Each check is a pure function from the evidence to its violations."""

import re
from collections import Counter, defaultdict
from datetime import datetime
from itertools import combinations, product

from gpufleet.api.names import HELD_TAINT, device_name
from tests.chaos import long_checks
from tests.chaos.api import NAMESPACE
from tests.chaos.evidence import WHOLE, dig

_MIG_STEP = re.compile(r"mig-mode |(create|destroy)-(gpu|compute)-instance ")


def one_owner(evidence):
    """The owner of a whole GPU has it alone, and nobody uses a GPU while it is reset or its driver is replaced."""
    for node, users in evidence.company():
        for one, other in combinations(users, 2):
            if WHOLE in (one.part, other.part):
                yield f"GPU {one.pci} of {node} had two owners: {one.pod} and {other.pod}"
    for node, beats in evidence.beats.items():
        first = {}
        for beat in beats:
            for action in evidence.actions[node][first.setdefault(beat.start, beat).actions : beat.actions]:
                if action == f"reset {beat.pci}" or action.startswith("load") or _changes_mig_mode(action, beat.pci):
                    yield f"{node} did `{action}` while {beat.pod} had GPU {beat.pci}"


def budget_holds(evidence):
    """A node counts while it is closed, has a charged hold, or has a hold that a pod was evicted for.

    Closing a node costs nothing if none of its GPUs could work when the hold was admitted.
    """
    costly, free, closed_for_free = set(), set(), {}
    for change, objects, reasons in _with_evictions(evidence, "Node", "GPUNode"):
        costly.update(reasons or ())
        useless = {each["metadata"]["name"] for each in objects["GPUNode"].values() if _has_no_working_gpu(each)}
        closing = defaultdict(set)
        for uid, hold in objects["NodeHold"].items():
            if dig(hold, "status.phase") not in ("Draining", "Ready"):
                free |= {uid} if hold["spec"]["node"] in useless else set()
            elif dig(hold, "status.scope", hold["spec"]["scope"]) != "Devices":
                closing[hold["spec"]["node"]].add(uid)
        closed_for_free |= {name: uids <= free for name, uids in closing.items()}
        out = {
            node["metadata"]["name"]
            for node in objects["Node"].values()
            if any(taint["key"] == HELD_TAINT for taint in dig(node, "spec.taints", ()))
            if not closed_for_free.get(node["metadata"]["name"])
        }
        holds = objects["NodeHold"].items()
        out |= {hold["spec"]["node"] for uid, hold in holds if uid in costly or dig(hold, "status.charged")}
        if len(out) > evidence.budget:
            yield f"{', '.join(sorted(out))} were out of service at once, at revision {change.revision}"
            return


def windows_hold(evidence):
    """A manual hold starts inside its window. The second may turn between the decision and its timestamp."""
    for change in evidence.of("NodeHold"):
        began, manual = (
            dig(change.object, "status.admittedAt"),
            dig(change.object, "spec.priority", "Manual") == "Manual",
        )
        if began and manual and datetime.fromisoformat(began).second > evidence.window_seconds:
            yield f"hold {change.name} started outside its window, at {began}"


def no_action_twice(evidence):
    """The hardware is put through no more than was called for, and no Job or drain is repeated."""
    for node, done in _done(evidence).items():
        # Claims make and remove MIG instances. `shares_fit` and the search for leftovers judge those.
        surplus = done - evidence.called_for[node] - Counter({it: done[it] for it in done if _MIG_STEP.match(it)})
        # Each boot loads whichever driver the node has by then.
        loads = {action: count for action, count in surplus.items() if action.startswith("load")}
        if sum(loads.values()) <= evidence.called_for[node]["reboot"]:
            surplus -= loads
        yield from (
            f"{node} did `{action}` {count} more often than was called for" for action, count in surplus.items()
        )
    pods_of_job, drains = defaultdict(set), defaultdict(set)
    for change in evidence.of("Pod", "NodeHold"):
        if job := dig(change.object, "metadata.labels", {}).get("batch.kubernetes.io/job-name"):
            pods_of_job[job].add(change.uid)
        if change.kind == "NodeHold" and _takes_gpus(change.object):
            drains[change.object["spec"]["node"], change.object["spec"]["owner"].partition("/")[0]].add(change.uid)
    yield from (f"Job {job} had {len(pods)} pods" for job, pods in pods_of_job.items() if len(pods) > 1)
    for (node, owner), holds in drains.items():
        if verbs := {"repair": ("reset", "reboot"), "stack": ("load",)}.get(owner):
            causes = sum(count for action, count in evidence.called_for[node].items() if action.startswith(verbs))
            # The first driver is loaded with no drain.
            if len(holds) > causes - (owner == "stack"):
                yield f"{owner} drained {node} {len(holds)} times, which is more than was called for"


def no_job_twice(evidence):
    jobs_of_pod = defaultdict(list)
    for number, job in sorted(evidence.slurm_jobs.items()):
        jobs_of_pod[job.pod_uid].append(number)
        if job.restarts:
            yield f"Slurm job {number} was started again"
    yield from (f"pod {uid} had the Slurm jobs {jobs}" for uid, jobs in jobs_of_pod.items() if len(jobs) > 1)


def no_pod_disturbed(evidence):
    """A user's pod keeps its containers until the run deletes it, or a hold on its GPU has it evicted."""
    containers, leaving = defaultdict(set), set()
    for change, _, reasons in _with_evictions(evidence):
        pod = change.object
        if not _is_users_pod(change) or change.uid in leaving:
            continue
        if reasons == []:
            yield f"pod {change.name} was evicted with no hold on its GPU, at revision {change.revision}"
        if reasons is not None or change.deleted or "deletionTimestamp" in pod["metadata"]:
            leaving.add(change.uid)
            if reasons is None and change.name not in evidence.deleted_pods:
                yield f"pod {change.name} was deleted, and not by its user"
            continue
        if dig(pod, "status.phase") == "Failed":
            yield f"pod {change.name} failed: {dig(pod, 'status.reason')}: {dig(pod, 'status.message')}"
        # A kubelet that is killed while it starts a container makes another.
        false_starts = int(change.name in evidence.caught_starting)
        for status in dig(pod, "status.containerStatuses", ()):
            if not false_starts or dig(status, "state.running"):
                containers[change.uid] |= {status.get("containerID")} - {None, ""}
            if status["restartCount"] > false_starts or len(containers[change.uid]) > 1:
                yield f"the container of pod {change.name} was restarted"


def no_gpu_lost(evidence):
    """A pod has its GPU from its first beat to its end. A pooled one that is deleted by force may be cut off early."""
    starts = defaultdict(list)
    for pod, start in dict.fromkeys(beat[:2] for beats in evidence.beats.values() for beat in beats):
        starts[pod].append(start)
    for pod, (*lost, last) in starts.items():
        if pod in evidence.caught_starting:
            # Its first container may have run for a moment. That one was killed, and noticed no cut.
            lost = [each for each in lost[:1] if each in evidence.cuts] + lost[1:]
        if last in evidence.cuts and pod not in evidence.forced_pods:
            lost.append(last)
        if set(lost) - evidence.starts_of_killed_gates:
            yield f"pod {pod} lost its GPU while it ran"


CHECKS = (one_owner, budget_holds, windows_hold, no_action_twice, no_job_twice, no_pod_disturbed, no_gpu_lost)


def violations(evidence):
    return list(dict.fromkeys(each for check in (*CHECKS, *long_checks.CHECKS) for each in check(evidence)))


def evictions(evidence):
    return [change.name for change, _, reasons in _with_evictions(evidence) if reasons is not None]


def lack_of_progress(evidence):
    """The kinds of work that have yet to happen. A run in which nothing does would pass every other check."""
    done = _done(evidence)
    last_states = [job.state for job in evidence.slurm_jobs.values()]
    owners = defaultdict(set)
    for node, beats in evidence.beats.items():
        for beat in beats:
            owners[node, beat.pci].add(beat.pod)
    kinds = {
        "on every node a GPU went from one pod to the next": {
            node for (node, _), pods in owners.items() if len(pods) > 1
        }
        == done.keys(),
        "a pod was evicted": evictions(evidence),
        "a GPU was repaired": any(each.startswith(("reset", "reboot")) for it in done.values() for each in it),
        "every node had two drivers": all(sum(each.startswith("load") for each in it) > 1 for it in done.values()),
        "a Slurm job ran to its end": "COMPLETED" in last_states,
        "a Slurm job was cancelled": "CANCELLED" in last_states,
    }
    return [kind for kind, happened in kinds.items() if not happened]


def gaps(evidence):
    """Once all work has ended: what the records should have, and lack."""
    for node, done in _done(evidence).items():
        yield from (f"{node} never did `{action}`" for action in evidence.called_for[node] - done)
    for node, beats in evidence.beats.items():
        if any(beat.actions > len(evidence.actions[node]) for beat in beats):
            yield f"a pod on {node} counted actions that the hardware has no record of"
    numbers = range(1, max(evidence.slurm_jobs, default=0))
    yield from (f"Slurm job {number} was never seen" for number in numbers if number not in evidence.slurm_jobs)


def _done(evidence):
    """By node: the hardware's own record, and a reboot for each new boot id that the kubelet has reported."""
    boots = defaultdict(set)
    for change in evidence.of("Node"):
        boots[change.name].add(dig(change.object, "status.nodeInfo.bootID"))
    return {node: Counter(it + ["reboot"] * (len(boots[node]) - 1)) for node, it in evidence.actions.items()}


def _has_no_working_gpu(gpu_node):
    untested = {request["pci"] for request in dig(gpu_node, "status.checks.requests", ())}
    gpus = dig(gpu_node, "status.gpus", ())
    return gpus and all(gpu["health"] in ("Unhealthy", "Degraded") or gpu["pci"] in untested for gpu in gpus)


def _changes_mig_mode(action, pci):
    return action.startswith("mig-mode") and action.endswith(pci)


def _is_users_pod(change):
    return change.kind == "Pod" and change.object["metadata"]["namespace"] == NAMESPACE


def _takes_gpus(hold):
    return dig(hold, "status.phase") in ("Draining", "Ready") and hold["spec"]["scope"] != "Close"


def _with_evictions(evidence, *more_kinds):
    """Each change and the objects after it. For a pod's eviction, also the UIDs of the holds that call for it."""
    gpus, evicted = defaultdict(set), set()
    for change, objects in evidence.replay("Pod", "ResourceClaim", "GPULease", "NodeHold", *more_kinds):
        item, reasons = change.object, None
        for user in dig(item, "status.reservedFor", ()):
            results = dig(item, "status.allocation.devices.results", ())
            gpus[user["uid"]] |= {(each["pool"], each["device"]) for each in results}
        for user, server in product(dig(item, "spec.consumers", ()), dig(item, "spec.servers", ())):
            gpus[user["uid"]] |= {(server["node"], device_name(evidence.addresses[each])) for each in server["gpus"]}
        conditions = dig(item, "status.conditions", ()) if _is_users_pod(change) else ()
        if change.uid not in evicted and any(each.get("reason") == "EvictionByEvictionAPI" for each in conditions):
            evicted.add(change.uid)
            reasons = [uid for uid, hold in objects["NodeHold"].items() if _calls_for(hold, item, gpus[change.uid])]
        yield change, objects, reasons


def _calls_for(hold, pod, gpus):
    spec = hold["spec"]
    if not _takes_gpus(hold):
        return False
    if spec["scope"] == "Devices":
        return any((spec["node"], device_name(pci)) in gpus for pci in spec["devices"])
    on_the_node = spec["scope"] == "Node" and dig(pod, "spec.nodeName") == spec["node"]
    return on_the_node or any(node == spec["node"] for node, _ in gpus)
