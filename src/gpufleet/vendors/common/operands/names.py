"""Makes valid and distinct object names and label values from any text."""

import re
from collections.abc import Iterable
from functools import lru_cache

from gpufleet.api.names import GROUP, digest, is_label_value

LIMIT = 63
# On every stack that has been applied.
FINALIZER = f"{GROUP}/stack"


def object_name(*parts: str, limit: int = LIMIT) -> str:
    """Joins parts into a name that is valid for every kind. It ends in a digest if it would be invalid or ambiguous."""
    parts = tuple(filter(None, parts))
    text = "-".join(parts)
    plain = re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", text) and not any("-" in part for part in parts[1:])
    if plain and len(text) <= limit:
        return text
    stem = re.sub(r"[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")
    return f"{stem[: limit - 11].rstrip('-') or 'x'}-{digest(*parts)}"


def label_value(text: str) -> str:
    if is_label_value(text):
        return text
    stem = re.sub(r"[^-_.A-Za-z0-9]", "_", text)[: LIMIT - 11].strip("-_.")
    return f"{stem or 'x'}-{digest(text)}"


def keys_under(labels: Iterable[str], *prefixes: str) -> tuple[str, ...]:
    """Returns the keys with one of these prefixes. It is cached, since most nodes have the same hundred labels."""
    return _keys_under(tuple(labels), prefixes)


@lru_cache(256)
def _keys_under(keys: tuple[str, ...], prefixes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if key.startswith(prefixes))
