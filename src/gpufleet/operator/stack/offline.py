"""Reads stacks and nodes from files, and renders their objects without a cluster, for `gpufleet render`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gpufleet.api.errors import InputError
from gpufleet.api.meta import Manifest
from gpufleet.api.names import GROUP
from gpufleet.api.stack.resource import MAX_NAME_LENGTH, SHARE_PATTERN, GPUStack, GPUStackStatus
from gpufleet.kube.decoding import decode
from gpufleet.kube.types.core import Node
from gpufleet.operator.stack.membership import Place, Standing, has_gpus, selects
from gpufleet.operator.stack.node_view import NodeView
from gpufleet.operator.stack.os_release import NFD_RELEASE
from gpufleet.operator.stack.render import Key, Rendering, images_of, render
from gpufleet.operator.stack.rollout import NodeSummaries, summarize
from gpufleet.support.documents import convert_strictly
from gpufleet.vendors.common.operands import kinds
from gpufleet.vendors.common.operands.vendor import OpenShift, Site

DEFAULT_NAMESPACE = "gpufleet-system"
_NAME = r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?"


class Rendered(NamedTuple):
    objects: list[Manifest]
    images: list[str]
    remarks: list[str]


def read_stacks(documents: Sequence[Manifest], source: str) -> list[GPUStack]:
    """Returns the GPUStacks among the documents. Other kinds are ignored, because `gpufleet import` prints some."""
    stacks: dict[str, GPUStack] = {}
    for document in (found for found in documents if str(found.get("kind")).lower() == GPUStack.KIND.name.lower()):
        if str(document.get("apiVersion")).lower() != GPUStack.KIND.api_version:
            raise InputError(
                f"{source}: apiVersion must be {GPUStack.KIND.api_version}, not {document.get('apiVersion')!r}"
            )
        stack = convert_strictly({key: value for key, value in document.items() if key != "status"}, GPUStack, source)
        # A stack that was read from a cluster keeps the versions that it has there.
        if isinstance(status := document.get("status"), dict):
            recorded = {"defaultVersions": status.get("defaultVersions")}
            stack.status = convert_strictly(recorded, GPUStackStatus, f"{source}: status")
        if len(stack.name) > MAX_NAME_LENGTH or not re.fullmatch(_NAME, stack.name):
            raise InputError(f"{source}: metadata.name {stack.name!r} must be a DNS name of up to 63 characters")
        if sum(section is not None for section in (stack.spec.nvidia, stack.spec.intel, stack.spec.amd)) != 1:
            raise InputError(f"{source}: GPUStack {stack.name} needs exactly one of spec.nvidia, .intel and .amd")
        _check_amounts(stack, source)
        if stacks.setdefault(stack.name, stack) is not stack:
            raise InputError(f"{source}: there are two GPUStacks named {stack.name}")
    if not stacks:
        foreign = any(GROUP not in str(document.get("apiVersion")) for document in documents)
        advice = "; `gpufleet import` converts a vendor's files" if foreign else ""
        raise InputError(f"{source} has no GPUStack{advice}")
    return list(stacks.values())


def _check_amounts(stack: GPUStack, source: str) -> None:
    """Checks the counts and shares, as the CRD's rules do in a cluster."""
    amounts = {
        "pods.maxUnavailable": (stack.spec.pods.max_unavailable, 1),
        "upgrade.maxParallel": (stack.spec.upgrade.max_parallel, 1),
        "upgrade.maxFailures": (stack.spec.upgrade.max_failures, 0),
    }
    for field, (amount, least) in amounts.items():
        if not (amount >= least if isinstance(amount, int) else re.fullmatch(SHARE_PATTERN, amount)):
            raise InputError(f"{source}: spec.{field} must be a count of at least {least}, or a share such as 25%")


def read_nodes(documents: Sequence[Manifest], source: str) -> list[Node]:
    nodes = []
    for number, document in enumerate(documents, 1):
        # The items of the API server's own NodeList have no kind.
        if str(document.get("kind", "Node")).lower() != "node":
            raise InputError(f"{source}: item {number} is a {document['kind']}, not a Node")
        try:
            nodes.append(msgspec.convert(_without_nulls(document), Node))
        except msgspec.ValidationError as error:
            # Our type is stricter than the API server.
            node = decode(msgspec.json.encode(document), Node)
            if node.unreadable or not node.name:
                raise InputError(f"{source}: item {number} is not a Node: {error}") from None
            nodes.append(node)
    return nodes


def _without_nulls(item: object) -> object:
    if isinstance(item, dict):
        return {key: _without_nulls(value) for key, value in item.items() if value is not None}
    return item


def offline_views(
    stack: GPUStack, nodes: Sequence[Node], namespace: str = DEFAULT_NAMESPACE, openshift: OpenShift | None = None
) -> tuple[Site, list[NodeView]]:
    """Returns the stack's nodes. There are no GPUNodes to ask, so if no node shows such a GPU, all count."""
    served = frozenset(kind.name for kind in kinds.MANAGED if openshift or kind != kinds.SCC)
    site = Site(stack, namespace, served, openshift)
    with_gpus = [node for node in nodes if has_gpus(stack.vendor, node, None) or _offers(stack, node)] or nodes
    return site, [NodeView(site, Place(Standing.JOINING), node) for node in with_gpus if selects(stack, node)]


def _offers(stack: GPUStack, node: Node) -> bool:
    return any(f"{stack.vendor}.com/" in name for name in node.status.capacity)


def render_views(site: Site, views: Sequence[NodeView]) -> Rendering:
    """Renders the stack as on a cluster that has every optional CRD, after all nodes have been upgraded."""
    served = {kind: namespaced for kind, namespaced in kinds.MANAGED.items() if kind.name in site.kinds}
    return render(site, NodeSummaries({view.node.name: summarize(view) for view in views}).census(site), served)


def render_all(stacks: Sequence[GPUStack], nodes: Sequence[Node], namespace: str) -> Rendered:
    if len(namespace) > MAX_NAME_LENGTH or "." in namespace or not re.fullmatch(_NAME, namespace):
        raise InputError(f"{namespace!r} is not a namespace's name")
    objects: dict[Key, Manifest] = {}
    taken: dict[tuple[str, str], str] = {}
    images: set[str] = set()
    labels: dict[str, str] = {}
    remarks = []
    for stack in stacks:
        site, views = offline_views(stack, nodes, namespace)
        for view in views:
            if (first := taken.setdefault((stack.vendor, view.node.name), stack.name)) != stack.name:
                raise InputError(f"the selectors of GPUStacks {first} and {stack.name} overlap on {view.node.name}")
        try:
            rendered = render_views(site, views)
        except InputError as error:
            raise InputError(f"GPUStack {stack.name}: {error}") from None
        objects |= {key: item for key, item in rendered.objects.items() if key not in objects}
        labels |= rendered.namespace_labels
        images |= images_of(list(rendered.objects.values())) | {image for view in views for image in view.driver.images}
        if not views:
            remarks.append(f"GPUStack {stack.name} selects none of the nodes, so what differs by node is left out")
        if unknown := [view.node for view in views if not view.member.system.os_id]:
            remarks.append(
                f"the OS of {len(unknown)} nodes is not known, such as {unknown[0].name}'s "
                f"{unknown[0].status.node_info.os_image!r}: label them {NFD_RELEASE}ID and .VERSION_ID for a driver"
            )
    labelled = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}]
    every = [*(labelled if labels else ()), *objects.values()]
    # YAML would otherwise write anchors for the parts that manifests share.
    return Rendered(msgspec.json.decode(msgspec.json.encode(every)), sorted(images), remarks)
