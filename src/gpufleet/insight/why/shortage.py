"""What some nodes lack for a pending pod. No I/O."""

import re
from collections.abc import Sequence

import msgspec

from gpufleet.api.gpunode import GPU
from gpufleet.api.names import Allocator
from gpufleet.insight.why import gpus
from gpufleet.insight.why.answer import Link, Verdict
from gpufleet.insight.why.candidates import placements
from gpufleet.insight.why.demand import Want
from gpufleet.insight.why.finding import (
    Finding,
    counted,
    ends_at,
    gpufleet,
    kubectl,
    link,
    some,
    unreadable,
)
from gpufleet.insight.why.objects import Pod
from gpufleet.insight.why.scene import Scene
from gpufleet.insight.why.supply import Supply

RETRIED = "The scheduler tries again whenever the cluster changes."


def choose(supplies: Sequence[Supply]) -> Supply | None:
    """The node that is nearest to taking the pod."""

    def distance(each: Supply) -> tuple[object, ...]:
        fits = each.fits and each.scene.users_known
        hopeless = each.total < each.needed
        mendable = each.could_be_mended and not each.fits
        return (
            hopeless,
            bool(each.foreign_taints),
            not fits,
            not mendable,
            not each.fits,
            each.closed,
            each.needed - each.free,
        )

    return min(supplies, key=distance, default=None)


def survey(supplies: Sequence[Supply], best: Supply | None, complete: bool) -> Link:
    ordered = sorted(supplies, key=lambda each: each is not best)
    lines = [*map(str, ordered[:4]), f"and {len(ordered) - 4} more" if ordered[4:] else ""]
    count = len(supplies)
    says = f"with such GPUs: {count}" if complete else f"with such GPUs: {count} looked at, and there may be more"
    return link("nodes", f"{says}", None, *lines)


def worth_mending(supply: Supply, said: str) -> bool:
    """An open node that the scheduler turned down for something other than its GPUs is not."""
    if supply.fits or supply.foreign_taints or supply.total < supply.needed:
        return False
    return supply.closed or (supply.could_be_mended and (not said or blames_gpus(said, supply.want)))


def other_shortages(said: str, want: Want) -> str:
    others = sorted({name.rstrip(".,") for name in re.findall(r"Insufficient (\S+)", said)} - {want.resource})
    return f"some nodes also have too little {some(others)} for it, so this may not be all" if others else ""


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
        return ends_at(here, Verdict.WAITING, f"gpufleet has yet to publish the GPUs of {scene.name}", RETRIED)
    then = "The pod is scheduled once the vendor's device plugin or DRA driver runs there and finds the GPUs well."
    return ends_at(here, Verdict.BLOCKED, f"the vendor's allocator does not offer the GPUs of {scene.name}", then)


def blames_gpus(said: str, want: Want) -> bool:
    return "cannot allocate all claims" in said or bool(want.resource and f"Insufficient {want.resource}" in said)


def judge(pod: Pod, want: Want, best: Supply | None, said: str, *, complete: bool) -> Finding:
    """For all but a node that can be mended."""
    status = gpufleet("see every GPU", "status")
    if not complete and said and not blames_gpus(said, want):
        return elsewhere(pod, said, "the scheduler does not blame the GPUs")
    if best is None or best.total < best.needed:
        most = f"; the most is {best.total}, on {best.scene.name}" if best else ""
        selector = " or ".join(filter(None, (",".join(filter(None, each)) for each in placements(pod))))
        nodes = f"no node {'' if complete else 'that was looked at '}" + (f"with {selector} " if selector else "")
        cause = f"{nodes}has {counted(want.count, 'such GPU') if best else 'such a GPU'}{most}"
        then = "It waits until such a node joins. A pod's GPUs must all be on one node."
        return Finding(Verdict.BLOCKED if complete else Verdict.UNKNOWN, cause, (), then, (status,))
    if best.foreign_taints:
        return _untolerated(pod, best)
    if best.could_be_mended and not best.fits:
        return elsewhere(pod, said, f"{best.scene.name} has GPUs out of service")
    if not best.fits:
        cause = "the GPUs that it could have are in use" + ("" if complete else ", on each node that was looked at")
        return Finding(Verdict.WAITING, cause, (), "It is scheduled when enough of those pods have ended.", (status,))
    if not blames_gpus(said, want):
        return elsewhere(pod, said, f"{best.scene.name} has the GPUs")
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
        return Finding(Verdict.BLOCKED, cause, (), "It waits until a matching GPU is free.", (look,))
    # Each node counts once in the scheduler's message, under the first test that it failed.
    if said.partition("available: ")[2].partition(". ")[0].count(", "):
        return elsewhere(pod, said, f"{best.scene.name} has the GPUs")
    cause = f"{best.scene.name} has enough free GPUs now, which the scheduler has yet to use"
    return Finding(Verdict.WAITING, cause, next=f"{RETRIED} If this lasts, look for a DeviceTaintRule.")


def elsewhere(pod: Pod, said: str, fact: str) -> Finding:
    if not said:
        return unseen(pod)
    return Finding(Verdict.NOT_ABOUT_GPUS, f"{fact}, but the scheduler says: {said}", next=RETRIED)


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


def unseen(pod: Pod) -> Finding:
    then = "A running scheduler does so within seconds."
    return Finding(Verdict.WAITING, f"the scheduler {pod.spec.scheduler_name} has not looked at it yet", next=then)
