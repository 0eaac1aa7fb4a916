"""Hands each document to the converter that knows it, and checks what comes out."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from gpufleet.api.documents import convert_strictly
from gpufleet.api.errors import InputError
from gpufleet.api.kinds import KINDS
from gpufleet.api.meta import Manifest
from gpufleet.importer.source import Source

_OURS = {kind.KIND.name: kind for kind in KINDS}


class Converter(Protocol):
    def recognises(self, document: Manifest) -> bool:
        """Whether this is one of its resources or, with no `kind`, its Helm values."""

    def convert(self, sources: list[Source]) -> list[Manifest]:
        """All the documents that it recognised, in the order given."""


class Imported(NamedTuple):
    resources: list[Manifest]
    remarks: list[str]


def _converters() -> dict[str, Converter]:
    names = [
        name for name in ("nvidia", "intel", "amd", "maintenance") if importlib.util.find_spec(f"{__package__}.{name}")
    ]
    return {name: cast(Converter, importlib.import_module(f"{__package__}.{name}")) for name in names}


def convert(documents: Sequence[tuple[str, Manifest]], vendor: str | None = None) -> Imported:
    """`documents` are pairs of a file's name and a document in it. `vendor` says whose the Helm values are."""
    converters = _converters()
    sources: dict[str, list[Source]] = {name: [] for name in converters}
    skipped = []
    for file, document in documents:
        kind, name = (Source(document, file).peek(path) for path in ("kind", "metadata.name"))
        source = Source(document, f"{file}: {kind} {name or ''}".rstrip() if kind else file)
        takers = [vendor] if vendor and not kind else [n for n, each in converters.items() if each.recognises(document)]
        if len(takers) == 1:
            sources[takers[0]].append(source)
        elif kind:
            skipped.append(f"{source.origin}: not carried over: gpufleet has nothing in its place")
        else:
            raise InputError(f"{file} has no `kind`. If it holds Helm values, say whose with --vendor")
    resources = [each for name, given in sources.items() if given for each in converters[name].convert(given)]
    remarks = [remark for given in sources.values() for source in given for remark in source.remarks()] + skipped
    if not resources:
        raise InputError("\n".join(["nothing to import: give a vendor's policy or Helm values", *remarks]))
    _check(resources)
    return Imported(resources, remarks)


def _check(resources: list[Manifest]) -> None:
    seen = set()
    for resource in resources:
        kind, metadata = resource["kind"], resource["metadata"]
        title = f"{kind} {metadata['name']}"
        if (key := (title, metadata.get("namespace"))) in seen:
            raise InputError(f"two of the documents become {title}: rename one, or import them apart")
        seen.add(key)
        if kind in _OURS:
            convert_strictly(resource, _OURS[kind], f"the imported {title}")
