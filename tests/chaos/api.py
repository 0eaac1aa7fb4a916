"""Plain JSON to and from an API server that is killed now and then."""

import asyncio
import json
import time

from gpufleet.api.names import API_VERSION
from gpufleet.kube.client import ApiError

PATIENCE = 600
NAMESPACE = "default"
_KINDS = {
    "Node": ("v1", "nodes"),
    "Pod": ("v1", "pods"),
    "Job": ("batch/v1", "jobs"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
    "ResourceClaim": ("resource.k8s.io/v1", "resourceclaims"),
    "NodeHold": (API_VERSION, "nodeholds"),
    "GPUNode": (API_VERSION, "gpunodes"),
    "GPULease": (API_VERSION, "gpuleases"),
    "GPURepair": (API_VERSION, "gpurepairs"),
    "GPURecoveryPlan": (API_VERSION, "gpurecoveryplans"),
    "GPUCheck": (API_VERSION, "gpuchecks"),
    "GPUCheckRun": (API_VERSION, "gpucheckruns"),
    "GPUStack": (API_VERSION, "gpustacks"),
}
KINDS = tuple(_KINDS)


def path_of(kind, name="", namespace=""):
    version, plural = _KINDS[kind]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


def manifest(kind, name, spec, **metadata):
    return {"apiVersion": _KINDS[kind][0], "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


class Api:
    def __init__(self, client):
        self.client = client

    async def call(self, method, path, query=None, body=None, *, content_type="application/json", done_if=None):
        """Asks until there is an answer. The status `done_if` means that an unanswered attempt has worked."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return json.loads(await self.client.request(method, path, query, body, content_type))
            except ApiError as error:
                if error.status == done_if:
                    return None
                passing = error.status in (0, 429) or error.status >= 500 or "not yet ready" in str(error)
                if not passing or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.3)

    async def create(self, item):
        path = path_of(item["kind"], namespace=item["metadata"].get("namespace"))
        await self.call("POST", path, body=item, done_if=409)

    async def patch(self, kind, name, changes):
        return await self.call("PATCH", path_of(kind, name), body=changes, content_type="application/merge-patch+json")

    async def delete(self, kind, name, namespace="", **options):
        await self.call("DELETE", path_of(kind, name, namespace), body=options, done_if=404)


async def until(what, condition):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.1)
    return result
