"""Downloads the client libraries that pods get, and caches them on the node, each under its digest.

The cache keeps only what is pinned now. Claims hold hard links, so a running pod keeps an older library.
"""

import asyncio
import contextlib
import hashlib
import re
from pathlib import Path
from typing import Annotated

import structlog
from msgspec import Meta
from prometheus_client import Counter

from gpufleet.api.errors import FleetError
from gpufleet.api.meta import Model
from gpufleet.pool.registry import fetch_installer
from gpufleet.support.http import HttpClient, shown_url
from gpufleet.support.state_files import (
    NewerFormatError,
    prepare_directory,
    read_versioned,
    replacing,
    write_versioned,
)

Url = Annotated[str, Meta(pattern=r"^https?://\S+\Z")]
OptionalUrl = Annotated[str, Meta(pattern=r"^(https?://\S+)?\Z")]

_DIGEST = re.compile(r"""^[ \t]*(?:\w+[ \t]+)?libthunder_sha256=["']?([0-9a-fA-F]{64})\b""", re.MULTILINE)
_BASE_URL = re.compile(r"""^[ \t]*(?:\w+[ \t]+)?default_artifact_base_url=["']?(https?://[^\s"'$`;]+)""", re.MULTILINE)

MAX_LIBRARY_MIB = 512
_PIN_VERSION = 1

_log = structlog.get_logger()
_downloads = Counter("gpufleet_pool_library_downloads", "Downloads of a client library that were started.")


class Pin(Model):
    # The file's name in the container.
    name: Annotated[str, Meta(pattern=r"^lib[A-Za-z0-9_.+-]{1,100}\Z")]
    url: Url
    sha256: Annotated[str, Meta(pattern=r"^(sha256:)?[0-9a-fA-F]{64}\Z")]
    # As in the label kubernetes.io/arch. Empty for every node.
    arch: Annotated[str, Meta(pattern=r"^(amd64|arm64|)\Z")] = ""

    @property
    def digest(self) -> str:
        return self.sha256.removeprefix("sha256:").lower()


def pins_for(pins: tuple[Pin, ...], machine: str) -> tuple[Pin, ...]:
    arch = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return tuple(pin for pin in pins if pin.arch in ("", arch))


def named_twice(pins: tuple[Pin, ...]) -> str | None:
    for machine in ("x86_64", "aarch64"):
        names = [pin.name for pin in pins_for(pins, machine)]
        if twice := [name for name in names if names.count(name) > 1]:
            return twice[0]
    return None


def pin_in_installer(script: bytes, source: str, base_url: str = "") -> Pin:
    """Finds the library that Thunder's installer would download. The script is searched, and never run."""
    text = script.decode("utf-8-sig", errors="replace")
    digests = {digest.lower() for digest in _DIGEST.findall(text)}
    if len(digests) != 1:
        raise FleetError(f"the installer at {source} has {len(digests)} values of libthunder_sha256, not one")
    if not base_url:
        if not (found := _BASE_URL.search(text)):
            raise FleetError(f"the installer at {source} has no default_artifact_base_url; set artifactBaseUrl")
        base_url = found[1]
    return Pin("libthunder.so", f"{base_url.rstrip('/')}/libthunder.so", digests.pop())


class _InstallerPin(Model):
    version: int
    source: tuple[str, str]
    pin: Pin


class Libraries:
    """The cache. It holds `pins` or, if there are none, the library that the script at `installer_url` names."""

    def __init__(
        self, directory: Path, http: HttpClient, pins: tuple[Pin, ...], installer_url: str = "", base_url: str = ""
    ) -> None:
        prepare_directory(directory, "*")
        self._directory, self._http, self._pins = directory, http, pins
        self._source = (installer_url, base_url)
        self._follows_installer = bool(installer_url and not pins)
        self._pin_file = directory / "installer.json"
        if self._follows_installer:
            with contextlib.suppress(NewerFormatError):
                stored = read_versioned(self._pin_file, _InstallerPin, _PIN_VERSION, checksum=False)
                self._pins = (stored.pin,) if stored and stored.source == self._source else ()
        self._verified: dict[str, tuple[int, ...]] = {}
        self._verifying = asyncio.Lock()
        self._filling: asyncio.Task[None] | None = None

    async def ready(self) -> dict[str, Path]:
        """Returns the verified files by name. With a warm cache it makes no request."""
        if not (self._pins and all([await self._has(pin) for pin in self._pins])):
            await self._fill_once(follow=False)
        return {pin.name: self._directory / pin.digest for pin in self._pins}

    async def refresh(self) -> None:
        """Warms the cache, and picks up the installer's newest library. If that fails, the old one stays in use."""
        try:
            await self._fill_once(follow=self._follows_installer)
        except (FleetError, OSError) as error:
            _log.warning("cannot warm the library cache", error=str(error))

    async def _fill_once(self, *, follow: bool) -> None:
        """Fills the cache. All callers share one attempt, which goes on if they stop waiting."""
        if not self._filling or self._filling.done():
            self._filling = asyncio.create_task(self._fill(follow))
            self._filling.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._filling)

    async def _fill(self, follow: bool) -> None:
        pins = self._pins
        # The installer's URL serves only its latest library, so an old pin cannot be downloaded again.
        if self._follows_installer and (follow or not (pins and await self._has(pins[0]))):
            url, base_url = self._source
            pins = (pin_in_installer(await fetch_installer(self._http, url), shown_url(url), base_url),)
        for pin in pins:
            if not await self._has(pin):
                await self._download(pin)
        if pins != self._pins:
            write_versioned(self._pin_file, _InstallerPin(_PIN_VERSION, self._source, pins[0]), checksum=False)
            self._pins = pins
        for path in set(self._directory.iterdir()) - {self._pin_file, *(self._directory / pin.digest for pin in pins)}:
            path.unlink()
            self._verified.pop(path.name, None)

    async def _has(self, pin: Pin) -> bool:
        path = self._directory / pin.digest
        async with self._verifying:
            identity = _identity(path)
            if identity and self._verified.get(pin.digest) != identity:
                if await asyncio.to_thread(digest_of, path) != pin.digest:
                    path.unlink(missing_ok=True)
                    return False
                self._verified[pin.digest] = identity
            return bool(identity)

    async def _download(self, pin: Pin) -> None:
        _downloads.inc()
        path = self._directory / pin.digest
        with replacing(path, mode=0o555) as file:
            await self._http.download(pin.url, file.write, max_mib=MAX_LIBRARY_MIB)
            file.flush()
            if (found := await asyncio.to_thread(digest_of, Path(file.name))) != pin.digest:
                raise FleetError(f"{pin.name} from {shown_url(pin.url)} has the digest {found}, not {pin.digest}")
        self._verified[pin.digest] = _identity(path)


def _identity(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
