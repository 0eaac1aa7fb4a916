"""The entry point of `why`."""

from gpufleet.api.errors import FleetError
from gpufleet.insight.why.answer import Answer
from gpufleet.kube.client import Client


async def explain(client: Client, subject: str, namespace: str = "default") -> Answer:
    """`subject` is pod/NAME, node/NAME, gpu/UUID, gpu/NODE/INDEX, gpu/NODE/ADDRESS or request/ID.

    Raises InputError for a malformed subject, and FleetError if there is no such thing.
    """
    raise FleetError(f"cannot explain {subject} yet")
