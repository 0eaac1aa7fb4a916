"""Writing a file so that a reader, or a kill, never meets half of it."""

from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def replace_file(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    partial.write_bytes(content)
    partial.replace(path)
