"""Tells which nodes are busy, and on which nodes each job runs. A rollout chooses its order from this.

It looks only at pods and leases, so it takes any claim for a GPU. `users` has the exact rules for a drain.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpufleet.api.lease import GPULease
from gpufleet.api.meta import Metadata
from gpufleet.api.stack.labels import STACK
from gpufleet.fleet.jobs import JobRef, job_of
from gpufleet.fleet.users import Occupants, find_usage, is_pinned
from gpufleet.kube.client import Client
from gpufleet.kube.informer import Informer
from gpufleet.kube.types.pod import BOUND_PODS, Pod, PodSpec, PodStatus

_NO_METADATA, _NO_SPEC, _NO_STATUS = Metadata(), PodSpec(), PodStatus()
_text = lru_cache(1024)(str)


class Tenant(NamedTuple):
    """A pod that uses a node's GPUs, or that belongs to a job."""

    node: str
    job: JobRef | None
    uses_gpus: bool


def tenant_of(pod: Pod, gpu_resources: Sequence[str]) -> Tenant | None:
    if pod.deleting or is_pinned(pod) or STACK in pod.metadata.labels:
        return None
    uses_gpus = bool(pod.claim_names or find_usage(Occupants([pod], {}), None, None, gpu_resources).pods)
    job = job_of(pod.metadata)
    return Tenant(pod.spec.node_name, job and _shared(job), uses_gpus) if job or uses_gpus else None


@lru_cache(1024)
def _shared(job: JobRef) -> JobRef:
    return job


def clients_of(leases: Iterable[GPULease], tenant: Callable[[str], Tenant | None]) -> Iterator[Tenant]:
    """Yields the pool's clients as tenants of the nodes that serve them. `tenant` finds a pod by namespace/name."""
    for lease in leases:
        pods = [tenant(f"{lease.spec.claim.namespace}/{pod.name}") for pod in lease.spec.consumers]
        for server in lease.spec.servers:
            yield from (Tenant(server.node, pod.job if pod else None, True) for pod in pods or [None])


class Placement:
    """The work that a drain would disturb. With `all_pods`, that includes the pods of jobs that use no GPU.

    `tenants` is read at the first use, since most of a rollout's decisions choose no nodes.
    """

    def __init__(self, tenants: Iterable[Tenant] = (), *, all_pods: bool = False) -> None:
        self._unread, self._all_pods = tenants, all_pods

    @cached_property
    def _tenants(self) -> list[Tenant]:
        return [tenant for tenant in self._unread if tenant.uses_gpus or self._all_pods]

    @cached_property
    def busy(self) -> set[str]:
        return {tenant.node for tenant in self._tenants}

    @cached_property
    def nodes_of(self) -> Mapping[JobRef, set[str]]:
        nodes = defaultdict(set)
        for node, job, _ in self._tenants:
            if job:
                nodes[job].add(node)
        return dict(nodes)


class _CachedPod(Pod, kw_only=True):
    # A Tenant or None. It is all that is kept of the pod, beside its name.
    tenant: Any = None


class TenantCache:
    """Caches the fleet's tenants while `run` runs. It calls `on_change` when it is full, and when a tenant changes."""

    def __init__(self, client: Client, gpu_resources: Sequence[str], on_change: Callable[[], None]) -> None:
        self.gpu_resources = gpu_resources
        self._on_change = on_change
        self._pods = Informer(
            client, _CachedPod, labels=f"!{STACK}", fields=BOUND_PODS, shrink=self._shrink, keep=lambda pod: pod.tenant
        )
        self._leases = Informer(client, GPULease, optional=True)
        self._pods.subscribe(self._pod_changed)
        self._leases.subscribe(lambda old, new: on_change())

    @property
    def synced(self) -> bool:
        return self._pods.synced.is_set() and self._leases.synced.is_set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pods.run())
            tasks.create_task(self._leases.run())
            await self._pods.synced.wait()
            await self._leases.synced.wait()
            self._on_change()

    def tenants(self) -> Iterator[Tenant]:
        yield from (pod.tenant for pod in self._pods.all())
        yield from clients_of(self._leases.all(), self.tenant)

    def tenant(self, key: str) -> Tenant | None:
        """Finds a pod by namespace/name."""
        return pod.tenant if (pod := self._pods.get(key)) else None

    def _shrink(self, pod: _CachedPod) -> None:
        whole, pod.tenant = pod.metadata, tenant_of(pod, self.gpu_resources)
        pod.metadata = replace(
            _NO_METADATA, name=whole.name, namespace=_text(whole.namespace), resource_version=whole.resource_version
        )
        pod.spec, pod.status = _NO_SPEC, _NO_STATUS

    def _pod_changed(self, old: _CachedPod | None, new: _CachedPod | None) -> None:
        if self.synced and (old and old.tenant) != (new and new.tenant):
            self._on_change()
