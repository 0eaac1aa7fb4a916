"""Files in which a process keeps its own state: atomic writes, and JSON with a format version.

replace_file(path, content, mode=0o600, sync=True)      # bytes that are at hand
with replacing(path, mode=0o555) as file: ...           # a download; an exception keeps the old file
write_versioned(path, Record(VERSION, ...))
record = read_versioned(path, Record, VERSION)          # None if it is missing or damaged
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import DEFAULT_BUFFER_SIZE
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from gpufleet.api.errors import FleetError

PARTIAL_SUFFIX = ".partial"
SET_ASIDE_SUFFIX = ".corrupt"

Content = TypeVar("Content")


class NewerFormatError(FleetError):
    """A newer release of gpufleet wrote the file. It is left as it is."""


class _Envelope(msgspec.Struct):
    sha256: str
    content: msgspec.Raw


class _Versioned(msgspec.Struct):
    version: int


def prepare_directory(directory: Path, own_files: str, mode: int = 0o777) -> None:
    """Creates the directory, and removes half-written files. A full or read-only disk is not an error here."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True, mode=mode)
        for leftover in directory.glob(own_files + PARTIAL_SUFFIX):
            leftover.unlink()


@contextmanager
def replacing(path: Path, *, mode: int | None = None, sync: bool = False) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` in one step if the block ends without an exception.

    The file has `mode`, whatever the umask, before it has any content. With `sync`, it also survives a power cut.
    """
    partial = f"{path}{PARTIAL_SUFFIX}"
    descriptor = _create(partial, mode or 0o666)
    try:
        # With an opener the file keeps its name, by which a caller can read what it has written.
        with open(partial, "wb", buffering=DEFAULT_BUFFER_SIZE, opener=lambda *_: descriptor) as file:
            if mode:
                os.fchmod(descriptor, mode)
            yield file
            if sync:
                file.flush()
                os.fsync(descriptor)
        os.replace(partial, path)  # noqa: PTH105
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise
    if sync:
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _create(name: str, mode: int) -> int:
    """Always creates a new file, so that a link that another user has put there is never followed."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(name, flags, mode)
    except FileExistsError:
        Path(name).unlink()
        return os.open(name, flags, mode)


def replace_file(path: Path, content: bytes, *, mode: int | None = None, sync: bool = False) -> None:
    """Writes a whole file atomically. See `replacing`."""
    with replacing(path, mode=mode, sync=sync) as file:
        file.write(content)


def write_versioned(
    path: Path, content: msgspec.Struct, *, checksum: bool = True, mode: int | None = None, sync: bool = False
) -> None:
    """Writes `content`, which has a field `version`, as JSON. `checksum` wraps it in an envelope with its SHA-256."""
    encoded = msgspec.json.encode(content)
    if checksum:
        encoded = msgspec.json.encode(_Envelope(hashlib.sha256(encoded).hexdigest(), msgspec.Raw(encoded)))
    replace_file(path, encoded, mode=mode, sync=sync)


def read_versioned(path: Path, kind: type[Content], newest: int, *, checksum: bool = True) -> Content | None:
    """Reads what `write_versioned` wrote with the same `checksum`. Returns None if the file is missing or damaged.

    Raises NewerFormatError if its version is above `newest`.
    """
    try:
        encoded = path.read_bytes()
        if checksum:
            envelope = msgspec.json.decode(encoded, type=_Envelope)
            encoded = bytes(envelope.content)
            if hashlib.sha256(encoded).hexdigest() != envelope.sha256:
                return None
        version = msgspec.json.decode(encoded, type=_Versioned).version
        if version > newest:
            raise NewerFormatError(
                f"{path} has format version {version}, from a newer gpufleet; this one reads {newest}"
            )
        return msgspec.json.decode(encoded, type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None
