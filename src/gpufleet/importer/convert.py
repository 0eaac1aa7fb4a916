"""Hands each document to the converter that knows it, and checks what comes out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpufleet.api.documents import convert_strictly
from gpufleet.api.errors import InputError
from gpufleet.api.kinds import KINDS
from gpufleet.api.meta import Manifest
from gpufleet.importer import amd, intel, maintenance, nvidia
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


_CONVERTERS: dict[str, Converter] = {"nvidia": nvidia, "intel": intel, "amd": amd, "maintenance": maintenance}


def convert(documents: Sequence[tuple[str, Manifest]], vendor: str | None = None) -> Imported:
    """`documents` are pairs of a file's name and a document in it. `vendor` says whose all the Helm values are."""
    sources: dict[str, list[Source]] = {name: [] for name in _CONVERTERS}
    skipped = []
    for file, document in documents:
        version, kind, name = map(Source(document, file).peek, ("apiVersion", "kind", "metadata.name"))
        source = Source(document, f"{file}: {kind} {name or ''}".rstrip() if kind else file)
        if version and not kind:
            raise InputError(f"{file}: a document has an apiVersion and no kind")
        takers = [vendor] if vendor and not kind else [n for n, one in _CONVERTERS.items() if one.recognises(document)]
        if len(takers) == 1:
            sources[takers[0]].append(source)
        elif kind:
            why = f"this kind of {version} is not one that is imported" if version else "it has no apiVersion"
            skipped.append(f"{source.origin}: not carried over: {why}")
        else:
            seen = f"keys of {' and '.join(takers)}" if takers else "no top-level key that shows a vendor"
            raise InputError(f"{file} has no `kind`, and {seen}. If it holds Helm values, say whose with --vendor")
    resources = [each for name, given in sources.items() if given for each in _CONVERTERS[name].convert(given)]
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
            raise InputError(f"two of the documents become {title}: change the metadata.name of one")
        seen.add(key)
        if kind in _OURS:
            convert_strictly(resource, _OURS[kind], f"the imported {title}")
