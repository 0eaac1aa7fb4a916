"""Users' certificates, keys and CAs, with errors that name the file and the cause."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpufleet.api.errors import InputError


def load_identity(context: ssl.SSLContext, chain: str | Path, key: str | Path | None) -> None:
    """Without `key`, the chain's file holds it. A pair that cannot be used leaves `context` as it was."""
    files = f"{chain} and {key}" if key else str(chain)
    with _explained(files, "that is not a PEM certificate and its unencrypted key"):
        # Tried apart first, as a pair that is half replaced would spoil a context in use.
        for each in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):
            each.load_cert_chain(chain, key or None, password=b"")


def add_authority(context: ssl.SSLContext, file: str | Path) -> None:
    with _explained(f"{file} as a CA", "it holds no PEM certificate"):
        context.load_verify_locations(file)


def client_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Trusts that CA alone or, without one, the system's."""
    with _explained(f"{ca_file} as a CA", "it holds no PEM certificate"):
        return ssl.create_default_context(cafile=ca_file or None)


@contextmanager
def _explained(files: str, if_malformed: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = if_malformed if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"cannot use {files}: {cause}") from None
