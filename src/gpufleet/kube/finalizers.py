"""Finalizers. The list is shared with others, so a change to it is made only to the version that was read."""

from gpufleet.kube.client import Client, T


async def add_finalizer(client: Client, target: T, finalizer: str) -> T:
    if finalizer in target.metadata.finalizers:
        return target
    changes = {"metadata": {"finalizers": [*target.metadata.finalizers, finalizer]}}
    return await client.patch(target, changes, if_unchanged=True)


async def remove_finalizer(client: Client, target: T, finalizer: str) -> T:
    if finalizer not in target.metadata.finalizers:
        return target
    changes = {"metadata": {"finalizers": [each for each in target.metadata.finalizers if each != finalizer]}}
    return await client.patch(target, changes, if_unchanged=True)
