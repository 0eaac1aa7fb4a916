"""The options and output formats that commands share."""

import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.support.durations import unit_for


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="How to print the result.")]
Kubeconfig = Annotated[Path | None, typer.Option(help="The kubeconfig file. Default: $KUBECONFIG or ~/.kube/config.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context. Default: the current one.")]


def report(result: object, output: Format, as_table: Callable[[], None]) -> None:
    import msgspec

    if output is Format.JSON:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    elif output is Format.YAML:
        print_manifests([result])
    else:
        as_table()


def print_manifests(manifests: Iterable[object]) -> None:
    """Prints YAML documents that `kubectl apply` accepts."""
    from gpufleet.cli.yaml_text import encode_yaml

    sys.stdout.buffer.write(b"---\n".join(map(encode_yaml, manifests)))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns, as kubectl does. Control characters in cells never reach the terminal."""
    lines = [list(headers), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def age(since: datetime, now: datetime) -> str:
    seconds = max(0, int((now - since).total_seconds()))
    unit, size = unit_for(seconds)
    return f"{seconds // size}{unit}"


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def print_gaps(gaps: Iterable[object]) -> None:
    for gap in gaps:
        print(f"gpufleet: left out: {printable(str(gap))}", file=sys.stderr)
