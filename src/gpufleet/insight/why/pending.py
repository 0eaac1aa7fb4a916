"""Why no node takes a pod."""

import asyncio
from collections.abc import Sequence

import msgspec

from gpufleet.api.gpunode import GPU
from gpufleet.api.names import Allocator
from gpufleet.api.pool import POOL_DRIVER
from gpufleet.insight.sources import Sources
from gpufleet.insight.why import gpus, pool
from gpufleet.insight.why.answer import Link, Verdict
from gpufleet.insight.why.candidates import Candidates, find_candidates, placements
from gpufleet.insight.why.demand import Want, read_demand
from gpufleet.insight.why.finding import (
    Finding,
    condition_of,
    counted,
    ends_at,
    gpufleet,
    kubectl,
    link,
    some,
    unreadable,
)
from gpufleet.insight.why.objects import Pod
from gpufleet.insight.why.scene import Scene, read_scene, with_causes
from gpufleet.insight.why.supply import Supply, supply_of

_RETRIED = "The scheduler tries again whenever the cluster changes."


async def follow_pending(sources: Sources, pod: Pod) -> Finding:
    scheduled = condition_of(pod.status.conditions, "PodScheduled")
    # What follows that word is about preemption, and says the same of every pod.
    said = scheduled.message.partition(" preemption:")[0].replace(" still not schedulable,", "") if scheduled else ""
    here = link(pod, "is Pending, with no node", pod.metadata.creation_timestamp, said and f"scheduler: {said}")
    return (await _follow(sources, pod, said)).after(here)


async def _follow(sources: Sources, pod: Pod, said: str) -> Finding:
    if gates := [each.name for each in pod.spec.scheduling_gates]:
        then = "No scheduler looks at it until the gate's owner, such as a queue, removes the gate."
        return Finding(Verdict.NOT_ABOUT_GPUS, f"the scheduling gate {some(gates)} holds it back", next=then)
    wants = await read_demand(sources, pod)
    if isinstance(wants, Finding):
        return wants
    if not wants:
        return await _without_gpus(sources, pod, said)
    scenes: dict[str, Scene] = {}
    found = []
    for want in wants:
        choices = [await _follow_want(sources, pod, each, said, scenes) for each in (want, *want.alternatives)]
        if all(short for short, _ in choices):
            return choices[0][1]
        found.append(next(finding for short, finding in choices if not short))
    return found[0]


async def _without_gpus(sources: Sources, pod: Pod, said: str) -> Finding:
    candidates = await find_candidates(sources, pod, "") if said and placements(pod) != [("", "")] else None
    if candidates and candidates.complete and candidates.names:
        scenes = await asyncio.gather(*(read_scene(sources, name) for name in candidates.names))
        supplies = [supply_of(scene, pod, Want(link(pod, ""), 0, None)) for scene in scenes]
        if all(each.closed for each in supplies):
            return mend(await with_causes(sources, scenes[0]), supplies[0])
    if not said:
        return _unseen(pod)
    return Finding(Verdict.NOT_ABOUT_GPUS, f"it asks for no GPU, and the scheduler says: {said}", next=_RETRIED)


def _unseen(pod: Pod) -> Finding:
    then = "A running scheduler does so within seconds."
    return Finding(Verdict.WAITING, f"the scheduler {pod.spec.scheduler_name} has not looked at it yet", next=then)


async def _follow_want(
    sources: Sources, pod: Pod, want: Want, said: str, scenes: dict[str, Scene]
) -> tuple[bool, Finding]:
    """Whether the GPUs are what is short, and the chain either way."""
    if POOL_DRIVER in (want.driver, want.resource.partition("/")[0]):
        short = await pool.follow_pool(sources, pod, want, blames_gpus(said, want))
        return bool(short), (short or _elsewhere(pod, said, "the pool has GPUs")).after(want.link)
    candidates = (
        Candidates([want.allocated_on], True) if want.allocated_on else await find_candidates(sources, pod, want.driver)
    )
    fresh = await asyncio.gather(*(read_scene(sources, name) for name in candidates.names if name not in scenes))
    scenes |= {scene.name: scene for scene in fresh}
    supplies = [supply_of(scenes[name], pod, want) for name in candidates.names]
    if not candidates.complete and not (supplies and all(each.scene.node for each in supplies)):
        return True, unreadable("the nodes").after(want.link)
    supplies = [each for each in supplies if each.total or want.allocated_on]
    best = choose(supplies)
    survey = _survey(supplies, best, candidates.complete)
    if best and best.could_be_mended and not best.fits and not best.foreign_taints:
        return True, mend(await with_causes(sources, best.scene), best).after(want.link, survey)
    found = judge(pod, want, best, said, complete=candidates.complete).after(want.link, survey)
    return not (best and best.fits and not best.foreign_taints), found


def choose(supplies: Sequence[Supply]) -> Supply | None:
    """The node that is nearest to taking the pod."""

    def distance(each: Supply) -> tuple[object, ...]:
        fits = each.fits and each.scene.users_known
        hopeless = each.total < each.needed
        mendable = each.could_be_mended and not each.fits
        return hopeless, bool(each.foreign_taints), not fits, not mendable, not each.fits, each.needed - each.free

    return min(supplies, key=distance, default=None)


def _survey(supplies: Sequence[Supply], best: Supply | None, complete: bool) -> Link:
    ordered = sorted(supplies, key=lambda each: each is not best)
    lines = [*map(str, ordered[:4]), f"and {len(ordered) - 4} more" if ordered[4:] else ""]
    if complete:
        return link("nodes", f"that it may use and that have such GPUs: {len(supplies)}", None, *lines)
    return link(
        "nodes",
        f"with such GPUs: {len(supplies)} looked at, faulty and held ones first; there may be more",
        None,
        *lines,
    )


def mend(scene: Scene, supply: Supply) -> Finding:
    """For a node that would take the pod if it were open and its idle GPUs were in service."""
    # A hold that closes the node for a repair is better explained from the fault.
    out = supply.out if supply.free < supply.needed else []
    for each in sorted(out, key=lambda each: not (isinstance(each, GPU) and gpus.incidents_of(scene, each))):
        found = gpus.follow_gpu(scene, each) if isinstance(each, GPU) else each and gpus.foreign_taint(scene, *each)
        if found:
            return found
    if found := (gpus.closed(scene) if supply.closed else None) or gpus.software_trouble(scene):
        return found
    if scene.unread:
        return unreadable(f"{scene.name} would fit it, and what keeps that node from it")
    look = kubectl("see its taints and resources", "describe", "node", scene.name)
    if supply.closed:
        here = link(f"node/{scene.name}", "is tainted as held, starting or not ready")
        return ends_at(here, Verdict.WAITING, f"{scene.name} has yet to open", "Its taint goes with its cause.", look)
    return _not_offered(scene, supply).offering(look)


def _not_offered(scene: Scene, supply: Supply) -> Finding:
    want = supply.want
    what = want.resource or want.driver
    here = link(f"node/{scene.name}", f"has GPUs that are not offered as {what}")
    ours = scene.gpu_node and scene.gpu_node.status.allocator == Allocator.GPUFLEET
    if ours and scene.node and want.resource in scene.node.status.capacity:
        cause = f"{scene.name} still counts {what}, which a device plugin left behind"
        return ends_at(
            here, Verdict.BLOCKED, cause, "While its status has that entry, no DeviceClass serves the resource there."
        )
    if ours and want.selection is None:
        then = (
            "gpufleet hands out these GPUs through claims. Ask with a ResourceClaimTemplate, or turn on the cluster's "
            "feature DRAExtendedResource and the chart's deviceClasses.extendedResources."
        )
        return ends_at(here, Verdict.BLOCKED, f"no DeviceClass and no device plugin offers {what}", then)
    if ours:
        return ends_at(here, Verdict.WAITING, f"gpufleet has yet to publish the GPUs of {scene.name}", _RETRIED)
    then = "The pod is scheduled once the vendor's device plugin or DRA driver runs there and finds the GPUs well."
    return ends_at(here, Verdict.BLOCKED, f"the vendor's allocator does not offer the GPUs of {scene.name}", then)


def blames_gpus(said: str, want: Want) -> bool:
    return "cannot allocate all claims" in said or bool(want.resource and f"Insufficient {want.resource}" in said)


def judge(pod: Pod, want: Want, best: Supply | None, said: str, *, complete: bool) -> Finding:
    """For all but a node that can be mended."""
    status = gpufleet("see every GPU", "status")
    if not complete and said and not blames_gpus(said, want):
        return _elsewhere(pod, said, "the scheduler does not blame the GPUs")
    if best is None or best.total < best.needed:
        most = f"; the most is {best.total}, on {best.scene.name}" if best else ""
        selector = " or ".join(filter(None, (",".join(filter(None, each)) for each in placements(pod))))
        nodes = f"no node {'' if complete else 'that was looked at '}" + (f"with {selector} " if selector else "")
        cause = f"{nodes}has {counted(want.count, 'such GPU') if best else 'such a GPU'}{most}"
        then = "It waits until such a node joins. A pod's GPUs must all be on one node."
        return Finding(Verdict.BLOCKED if complete else Verdict.UNKNOWN, cause, (), then, (status,))
    if best.foreign_taints:
        return _untolerated(pod, best)
    if not best.fits:
        cause = "the GPUs that it could have are in use" + ("" if complete else ", on each node that was looked at")
        return Finding(Verdict.WAITING, cause, (), "It is scheduled when enough of those pods have ended.", (status,))
    if not blames_gpus(said, want):
        return _elsewhere(pod, said, f"{best.scene.name} has the GPUs")
    if not best.scene.users_known:
        return unreadable("the scheduler finds no free GPU, and who has them")
    if want.selection and not want.selection.exact:
        cause = f"{best.scene.name} has free GPUs, so the claim's selectors or constraints probably rule them out"
        look = kubectl(
            "compare them with its devices",
            "get",
            "resourceslices",
            f"--field-selector=spec.nodeName={best.scene.name}",
            "-o",
            "yaml",
        )
        return Finding(Verdict.BLOCKED, cause, (), "Only the scheduler evaluates all of CEL. " + _RETRIED, (look,))
    # Each node counts once in the scheduler's message, under the first test that it failed.
    if said.partition("available: ")[2].partition(". ")[0].count(", "):
        return _elsewhere(pod, said, f"{best.scene.name} has the GPUs")
    cause = f"{best.scene.name} has enough free GPUs now, which the scheduler has yet to use"
    return Finding(Verdict.WAITING, cause, next=f"{_RETRIED} If this lasts, look for a DeviceTaintRule.")


def _elsewhere(pod: Pod, said: str, fact: str) -> Finding:
    if not said:
        return _unseen(pod)
    return Finding(Verdict.NOT_ABOUT_GPUS, f"{fact}, but the scheduler says: {said}", next=_RETRIED)


def _untolerated(pod: Pod, supply: Supply) -> Finding:
    taints, name = supply.foreign_taints, supply.scene.name
    keys = some([each.key for each in taints])
    added = [
        {
            "op": "add",
            "path": "/spec/tolerations/-",
            "value": {"key": each.key, "operator": "Exists", "effect": each.effect},
        }
        for each in taints
    ]
    start = [] if pod.spec.tolerations else [{"op": "add", "path": "/spec/tolerations", "value": []}]
    body = msgspec.json.encode([*start, *added]).decode()
    return ends_at(
        link(f"node/{name}", f"has the taint {keys}, which is not gpufleet's", taints[0].time_added),
        Verdict.NOT_ABOUT_GPUS,
        f"it does not tolerate the taint {keys} of {name}",
        "It waits until the taint goes, or it tolerates it.",
        kubectl(
            "tolerate it, if the pod belongs there",
            "patch",
            "pod",
            pod.name,
            "--type=json",
            "-p",
            body,
            namespace=pod.metadata.namespace,
        ),
    )
