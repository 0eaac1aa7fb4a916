"""Settings of drivers that Kernel Module Management loads."""

from typing import Annotated

from msgspec import Meta, field

from gpufleet.api.meta import Model, doc

ModuleName = Annotated[str, Meta(max_length=63, pattern=r"^[a-zA-Z0-9_][-a-zA-Z0-9_]*$")]


class RegistryTLS(Model):
    """How KMM reaches a registry."""

    insecure: Annotated[bool, doc("Allow HTTP without TLS.")] = False
    insecure_skip_tls_verify: Annotated[bool, doc("Accept any TLS certificate.")] = field(
        default=False, name="insecureSkipTLSVerify"
    )
