"""Counts the GPUs that are not on this cluster's nodes: those of Slurm sites, and of the hub's other clusters."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from gpufleet.api.meta import Model, condition_of
from gpufleet.fleet.capacity import Account, Source, SourceKind
from gpufleet.fleet.reader import Reader
from gpufleet.kube.quantity import count_of
from gpufleet.kube.types.config import ConfigMap
from gpufleet.kube.types.core import Lease, Node
from gpufleet.kube.types.pod import SlimPod
from gpufleet.support.threads import detached

if TYPE_CHECKING:
    from gpufleet.dispatch.hub.types import Cluster, Clusters

AskHub = Callable[[], "Clusters"]

HUB_SECONDS = 10
_VIRTUAL_NODES = "virtual-node.interlink/type=virtual-kubelet"
_PING_ANNOTATION = "interlink.virtual-kubelet.io/ping-response"
_AGENT_LABELS = "app.kubernetes.io/name=gpufleet,app.kubernetes.io/component=agent"


class _AgentSettings(Model):
    cluster_id: str


class _Ping(Model):
    gpus: Account


async def read_remote_capacity(reader: Reader, ask_hub: AskHub | None) -> list[Source]:
    sites, clusters = await asyncio.gather(_sites(reader), _clusters(reader, ask_hub))
    return [*sites, *clusters]


async def _sites(reader: Reader) -> list[Source]:
    nodes = await reader.cached(Node, labels=_VIRTUAL_NODES) or ()
    return await asyncio.gather(*(_site(reader, node) for node in nodes if _gpus(node.status.capacity)))


async def _site(reader: Reader, node: Node) -> Source:
    total = _gpus(node.status.capacity)
    if not node.ready:
        ready = condition_of(node.status.conditions, "Ready")
        since = ready.last_transition_time if ready else None
        return Source(SourceKind.SLURM, node.name, Account.split(total), since, "its virtual node is not Ready")
    # The node is Ready only while the site answers, so its Lease dates the site's answer to within half a minute.
    lease = await reader.find(Lease, node.name, "kube-node-lease")
    seen = lease.spec.renew_time if lease else None
    with suppress(msgspec.DecodeError):
        reported = msgspec.json.decode(node.metadata.annotations.get(_PING_ANNOTATION, ""), type=_Ping).gpus
        account = Account.split(total, free=reported.free, in_use=reported.in_use, held=reported.held)
        if node.spec.unschedulable:
            return Source(SourceKind.SLURM, node.name, _closed(account), seen, "its virtual node is cordoned")
        return Source(SourceKind.SLURM, node.name, account, seen)
    pods = await reader.cached(SlimPod, fields=f"spec.nodeName={node.name},status.phase=Running") or ()
    used = sum(_gpus(container.resources.limits) for pod in pods for container in pod.spec.containers)
    note = "the site does not say what others use"
    return Source(SourceKind.SLURM, node.name, Account.split(total, in_use=used), seen, note)


def _gpus(amounts: dict[str, str]) -> int:
    return sum(count_of(amount) for name, amount in amounts.items() if name.endswith("/gpu"))


def _closed(account: Account) -> Account:
    """Returns the account with its free GPUs counted as held."""
    return Account.split(account.total, in_use=account.in_use, held=account.held + account.free)


async def _clusters(reader: Reader, ask_hub: AskHub | None) -> list[Source]:
    if ask_hub is None:
        return []
    answer, own_names = await asyncio.gather(
        reader.part(HUB_SECONDS).read_or_none("hub", detached(ask_hub)), _own_names(reader)
    )
    sources = []
    for cluster in answer.clusters if answer else ():
        note: str = "" if cluster.state == "Ready" else cluster.state
        if own_names is None:
            note = "not in the total, as it may be this cluster"
        elif cluster.name in own_names:
            continue
        counted = own_names is not None
        sources.append(Source(SourceKind.REMOTE, cluster.name, _account_of(cluster), cluster.last_seen, note, counted))
    return sources


async def _own_names(reader: Reader) -> set[str] | None:
    """Returns the names that hubs have for this cluster, or None if its agents' settings cannot be read."""
    if (config_maps := await reader.cached(ConfigMap, labels=_AGENT_LABELS)) is None:
        return None
    names = set()
    for config_map in config_maps:
        with suppress(msgspec.DecodeError):
            names.add(msgspec.json.decode(config_map.data.get("config.json", ""), type=_AgentSettings).cluster_id)
    return names


def _account_of(cluster: "Cluster") -> Account:
    account = Account.sum(
        Account.split(gpu.capacity, free=gpu.free, in_use=max(gpu.allocated or 0, gpu.reserved)) for gpu in cluster.gpus
    )
    if cluster.state in ("Cordoned", "Draining"):
        return _closed(account)
    return account if cluster.state == "Ready" else Account.split(account.total)
