"""Says where TLS is required, and loads and reloads certificates and CAs, with errors that name the file."""

import asyncio
import ipaddress
import os
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from gpufleet.api.errors import InputError

CLEAR_TEXT_VARIABLE = "GPUFLEET_ALLOW_CLEAR_TEXT"
CLEAR_TEXT_ADVICE = f"To accept clear text, set {CLEAR_TEXT_VARIABLE}=true (allowClearText in the chart)."
ALTERED_CODE = "anyone on the network could change the code that it brings"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def needs_tls(host: str) -> bool:
    """Returns whether secrets may be sent to this address, or accepted on it, only with TLS."""
    return not is_loopback(host) and os.environ.get(CLEAR_TEXT_VARIABLE, "").lower() != "true"


def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def is_local_clear_text(url: str) -> bool:
    """Returns whether the URL is plain HTTP to this machine. A proxy would carry its token away unencrypted."""
    return url.startswith("http:") and is_loopback(host_of(url))


def refuse_clear_text(url: str, what: str, risk: str = "secrets would cross the network") -> None:
    """Refuses plain HTTP to another machine. The error names the setting, `what`, as a URL may hold a password."""
    if url.lower().startswith("http:") and needs_tls(host_of(url)):
        raise InputError(f"{what} must start with https://, or {risk}. {CLEAR_TEXT_ADVICE}")


def load_identity(context: ssl.SSLContext, chain: str | Path, key: str | Path | None) -> None:
    """Loads a certificate and its key, which may be in the same file. A bad pair leaves `context` as it was."""
    files = f"{chain} and {key}" if key else str(chain)
    with _explained(files, "that is not a PEM certificate and its unencrypted key"):
        # A spare context tries the pair first, because a half-replaced one would spoil a context that is in use.
        for target in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):
            target.load_cert_chain(chain, key or None, password=b"")


def load_identity_from_memory(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """Loads a PEM certificate and its key through pipes, since OpenSSL reads only files. No disk is needed."""
    with ExitStack() as pipes:
        files = []
        for pem in (certificate, key):
            reading, writing = os.pipe()
            pipes.callback(os.close, reading)
            with os.fdopen(writing, "wb", buffering=0) as pipe:
                os.set_blocking(writing, False)
                pipe.write(pem)
            files.append(f"/dev/fd/{reading}")
        try:
            context.load_cert_chain(files[0], files[1])
        except OSError:  # with a pipe, OpenSSL's own cause is hidden behind "Illegal seek"
            raise InputError("that is not a PEM certificate and its unencrypted key") from None


def add_authority(context: ssl.SSLContext, file: str | Path) -> None:
    with _explained(f"{file} as a CA", "it holds no PEM certificate"):
        context.load_verify_locations(file)


def client_context(ca_file: str | Path | None, *, and_system: bool = False) -> ssl.SSLContext:
    """Returns a context that trusts the CA in `ca_file`. Without one, or with `and_system`, it trusts the system's."""
    with _explained(f"{ca_file} as a CA", "it holds no PEM certificate"):
        context = ssl.create_default_context(cafile=ca_file or None)
    if ca_file and and_system:
        context.load_default_certs()
    return context


def client_context_from_memory(authority: bytes) -> ssl.SSLContext:
    """Returns a context that trusts these PEM certificates, even intermediate ones. Without any, the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not authority:
        context.load_default_certs()
        return context
    try:
        # Only a byte-order mark or a comment can be other than ASCII.
        context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise InputError("its certificate authority is not a PEM certificate") from None
    return context


class ReloadingContext:
    """A TLS context that is loaded again when its files change. If the new files are bad, the old context stays.

    A client, or a server that makes its own handshakes, asks for `current()` before each connection:

        tls = ReloadingContext([ca_file], lambda: client_context(ca_file))

    A server that was given one context for its whole life runs `follow()` as a task:

        tls = ReloadingContext.of_identity(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), chain, key)
    """

    def __init__(self, files: Iterable[str | Path | None], load: Callable[[], ssl.SSLContext]) -> None:
        """Raises the InputError of `load` if the files are bad at the start. Empty names in `files` are skipped."""
        self._files = [Path(file) for file in files if file]
        self._load = load
        self._tried = self._contents()
        self.context = load()

    @classmethod
    def of_identity(cls, context: ssl.SSLContext, chain: str | Path, key: str | Path | None) -> Self:
        """Loads a certificate and its key, and each renewal of them, into `context` itself."""

        def load() -> ssl.SSLContext:
            load_identity(context, chain, key)
            return context

        return cls([chain, key], load)

    def current(self) -> ssl.SSLContext:
        self.reload()
        return self.context

    def reload(self) -> bool:
        """Loads the files if they have changed. Returns whether new ones are now in use."""
        if (contents := self._contents()) == self._tried:
            return False
        import structlog  # Commands use this module too, and start faster without it.

        self._tried = contents
        try:
            self.context = self._load()
        except InputError as error:
            structlog.get_logger().warning("keeping the old certificate", cause=str(error))
            return False
        structlog.get_logger().info("loaded a new certificate")
        return True

    async def follow(self, seconds: float, on_reload: Callable[[], None] = lambda: None) -> None:
        """Checks the files at this interval, until it is cancelled."""
        while True:
            await asyncio.sleep(seconds)
            if self.reload():
                on_reload()

    def _contents(self) -> list[bytes]:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return []


@contextmanager
def _explained(files: str, if_malformed: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = if_malformed if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(f"cannot use {files}: {cause}") from None
