"""Tracks the pods and claims of the few nodes that are being drained.

It watches all pods and claims, but caches only those of these nodes, so the operator's memory does not grow with them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

import msgspec

from gpufleet.api.meta import Metadata, Object
from gpufleet.fleet.users import Occupants, RemoteUser, claim_keys, job_key
from gpufleet.kube.client import Client, T, path_of
from gpufleet.kube.process import Process
from gpufleet.kube.types.dra import ResourceClaim
from gpufleet.kube.types.pod import UNFINISHED, Pod
from gpufleet.kube.types.workloads import Job

# For this many claims or more, one short list of their namespace is tried before a request for each claim.
_CLAIMS_WORTH_A_LIST = 3
_SHORT_LIST = 50
# How many reserved claims are remembered, in under 2 MiB. Any other costs a request when its node is drained.
_MAX_RECALLED = 2000


async def read_occupants(client: Client, node: str) -> Occupants:
    """Reads a node's pods and their claims once, for a node that is not followed."""
    pods = await client.pick(Pod, fields=f"spec.nodeName={node},{UNFINISHED}")
    keys = {key for pod in pods for key in claim_keys(pod)}
    claims = [await client.get(ResourceClaim, *reversed(key.split("/"))) for key in keys]
    return Occupants(pods, {claim.key: claim for claim in claims if claim})


def _version(item: Object) -> int:
    return int(item.metadata.resource_version)


class _Latest(Generic[T]):
    """Merges reads with watch events, which may arrive in either order."""

    def __init__(self) -> None:
        self.present: dict[str, T] = {}
        self.uids: set[str] = set()
        self._versions: dict[str, int] = {}

    def note(self, item: T, gone: bool = False) -> None:
        self.uids.add(item.metadata.uid)
        if _version(item) >= self._versions.get(item.key, 0):
            self._versions[item.key] = _version(item)
            if gone:
                self.present.pop(item.key, None)
            else:
                self.present[item.key] = item


@dataclass
class _Followed:
    pods: _Latest[Pod] = field(default_factory=_Latest)
    claims: _Latest[ResourceClaim] = field(default_factory=_Latest)
    listed: bool = False
    watched_claims: set[str] = field(default_factory=set)
    read_claims: set[str] = field(default_factory=set)


class Occupancy:
    """Follows nodes on request, and calls `on_change(node)` when the occupants of a followed node change."""

    def __init__(self, process: Process, on_change: Callable[[str], None]) -> None:
        self._client = process.client
        self._on_change = on_change
        self._followed: dict[str, _Followed] = {}
        self._nodes_by_claim: dict[str, set[str]] = {}
        self._large_namespaces: set[str] = set()
        # The claims that the watch has most recently shown to be reserved, packed as MessagePack.
        self._reserved: dict[str, bytes] = {}
        self._pods = process.feed(Pod, self._pod_changed, self._start_again, fields=f"spec.nodeName!=,{UNFINISHED}")
        process.feed(ResourceClaim, self._claim_changed, self._start_again)

    async def follow(self, node: str) -> Occupants:
        """Returns the node's occupants, and reads only what is new. Do not call it concurrently for one node."""
        while True:
            followed = self._followed.setdefault(node, _Followed())
            if not followed.listed:
                for pod in await self._list_pods(node):
                    followed.pods.note(pod)
                followed.listed = True
                continue
            pods = list(followed.pods.present.values())
            unread = {key for pod in pods for key in claim_keys(pod)} - followed.read_claims
            if not unread:
                return Occupants(pods, self._claims_here(followed, pods))
            followed.watched_claims |= unread
            for key in unread:
                self._nodes_by_claim.setdefault(key, set()).add(node)
            recalled = self._recall(unread, followed.pods.present.values())
            for claim in (*recalled, *await self._read_claims(unread - {known.key for known in recalled})):
                followed.claims.note(claim)
            followed.read_claims |= unread

    async def follow_with_jobs(self, node: str, remote: Sequence[RemoteUser], keys: Collection[str]) -> Occupants:
        """Also returns these Jobs. They are read last, so a Job's failures include any pod that has gone."""
        seen: list[Pod] = []
        jobs: list[Job | None] = []
        while True:
            occupants = await self.follow(node)
            everyone = (*occupants.pods, *(pod for user in remote for pod in user.pods))
            pods = [pod for pod in everyone if job_key(pod) in keys]
            if pods == seen:
                return replace(occupants, remote=remote, jobs={job.key: job for job in jobs if job})
            seen = pods
            jobs = await asyncio.gather(*(self._client.get(Job, *reversed(key.split("/"))) for key in keys))

    async def _list_pods(self, node: str) -> list[Pod]:
        """Lists a node's pods from the API server's cache, which is safe because the watch brings any later change.

        Without a version, an API server on an older etcd reads every pod of the cluster for each such list.
        """
        query = {"fieldSelector": f"spec.nodeName={node},{UNFINISHED}"}
        pages = self._client.pages(Pod, "", query, not_older_than=self._pods.floor)
        return [pod async for page in pages for pod in page.items]

    def forget(self, node: str) -> None:
        if followed := self._followed.pop(node, None):
            for key in followed.watched_claims:
                self._nodes_by_claim[key].remove(node)
                if not self._nodes_by_claim[key]:
                    del self._nodes_by_claim[key]

    @staticmethod
    def _claims_here(followed: _Followed, pods: list[Pod]) -> dict[str, ResourceClaim]:
        """Returns the claims that the node's pods use, and those that are still reserved for a pod that has gone."""
        in_use = {key for pod in pods for key in claim_keys(pod)}
        return {
            key: claim
            for key, claim in followed.claims.present.items()
            if key in in_use or any(user.uid in followed.pods.uids for user in claim.status.reserved_for)
        }

    def _recall(self, keys: set[str], pods: Iterable[Pod]) -> list[ResourceClaim]:
        """Returns the remembered claims that are reserved for these pods. Their devices cannot have changed since."""
        uids = {pod.metadata.uid for pod in pods}
        known = (
            msgspec.msgpack.decode(self._reserved[key], type=ResourceClaim) for key in keys & self._reserved.keys()
        )
        return [claim for claim in known if any(user.uid in uids for user in claim.status.reserved_for)]

    async def _read_claims(self, keys: set[str]) -> list[ResourceClaim]:
        wanted = defaultdict(set)
        for key in keys:
            namespace, _, name = key.partition("/")
            wanted[namespace].add(name)
        claims = []
        for namespace, names in wanted.items():
            if len(names) >= _CLAIMS_WORTH_A_LIST and namespace not in self._large_namespaces:
                listed = [claim for claim in await self._short_list(namespace) if claim.name in names]
                names -= {claim.name for claim in listed}
                claims += listed
            claims += filter(None, [await self._client.get(ResourceClaim, name, namespace) for name in names])
        return claims

    async def _short_list(self, namespace: str) -> list[ResourceClaim]:
        answer = await self._client.request("GET", path_of(ResourceClaim.KIND, namespace), {"limit": str(_SHORT_LIST)})
        page = self._client.decode_page(answer, ResourceClaim)
        if page.metadata.next_page:
            self._large_namespaces.add(namespace)
        return page.items

    def _pod_changed(self, pod: Pod, gone: bool) -> None:
        if followed := self._followed.get(pod.spec.node_name):
            followed.pods.note(pod, gone)
            self._on_change(pod.spec.node_name)

    def _claim_changed(self, claim: ResourceClaim, gone: bool) -> None:
        if claim.status.reserved_for and not gone:
            whole = claim.metadata
            slim = Metadata(whole.name, whole.namespace, whole.uid, whole.resource_version)
            self._reserved[claim.key] = msgspec.msgpack.encode(ResourceClaim(metadata=slim, status=claim.status))
            if len(self._reserved) > _MAX_RECALLED:
                del self._reserved[next(iter(self._reserved))]
        else:
            self._reserved.pop(claim.key, None)
        for node in self._nodes_by_claim.get(claim.key, ()):
            self._followed[node].claims.note(claim, gone)
            self._on_change(node)

    def _start_again(self) -> None:
        self._reserved.clear()
        for node in list(self._followed):
            self.forget(node)
            self._on_change(node)
