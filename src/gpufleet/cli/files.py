"""The YAML and JSON files that commands are given."""

import sys
from contextlib import nullcontext
from pathlib import Path

from gpufleet.api.documents import parse_documents
from gpufleet.api.errors import InputError
from gpufleet.api.meta import Manifest

MAX_MIB = 16


def display_name(file: str) -> str:
    return "standard input" if file == "-" else file


def read_documents(file: str, max_mib: int = MAX_MIB) -> list[Manifest]:
    """`-` is standard input."""
    name = display_name(file)
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            data = stream.read((max_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > max_mib << 20:
        raise InputError(f"{name} is larger than {max_mib} MiB")
    return parse_documents(data, name)
