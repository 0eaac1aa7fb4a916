"""The gate's certificate."""

import ssl
from pathlib import Path

import structlog

from gpufleet.api.errors import InputError
from gpufleet.tls import load_identity

_log = structlog.get_logger()


class Certificate:
    """Each new connection gets the files as they are then. Live ones are not touched by a renewal."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._files = chain, key
        self._tried = self._contents()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        if (contents := self._contents()) != self._tried:
            self._tried = contents
            try:
                self._context = self._load()
                _log.info("loaded a new certificate")
            except InputError as error:
                _log.warning("keeping the old certificate", cause=str(error))
        return self._context

    def _contents(self) -> list[bytes]:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # Lupine's client offers none, but its Python package's HTTP/2 probe does.
        context.set_alpn_protocols(["h2", "http/1.1"])
        load_identity(context, *self._files)
        return context
