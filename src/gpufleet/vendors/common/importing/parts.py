"""Conversions that are the same for every vendor."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gpufleet.api.meta import Manifest
from gpufleet.api.names import API_VERSION, OBJECT_NAME_PATTERN
from gpufleet.api.stack.resource import MAX_NAME_LENGTH
from gpufleet.vendors.common.importing.source import Layers, Source

OWN_OPERATOR = "it configures the vendor's operator, whose place gpufleet takes"


def is_kind(document: Manifest, group: str, kind: str) -> bool:
    source = Source(document, "")
    found = (str(source.peek("apiVersion")).partition("/")[0], str(source.peek("kind")))
    return tuple(map(str.lower, found)) == (group, kind.lower())


def is_values(document: Manifest, own_keys: str) -> bool:
    """Whether these are Helm values with one of `own_keys`, which are separated by spaces."""
    keys = {key.lower() for key in document}
    return "kind" not in keys and not keys.isdisjoint(own_keys.lower().split())


def name_of(source: Source) -> str:
    name = source.take("metadata.name", str)
    if not name:
        raise source.error("metadata.name", "it is missing")
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(OBJECT_NAME_PATTERN, name):
        raise source.error("metadata.name", f"a GPUStack needs a DNS name of up to {MAX_NAME_LENGTH} characters")
    source.drop("metadata.namespace", "operands run in gpufleet's namespace: copy their Secrets and ConfigMaps there")
    source.drop("metadata", "it describes the vendor's object")
    return name


def by_name(sources: Iterable[Source]) -> dict[str, list[Source]]:
    """Groups resources by name. Those of one name are a base and its patches."""
    named: dict[str, list[Source]] = {}
    for source in sources:
        named.setdefault(name_of(source), []).append(source)
    return named


def given(**fields: Any) -> Manifest:
    """Returns the fields, without those that are absent or empty."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def pull_policy(layers: Layers, path: str) -> str | None:
    return layers.choice(path, "Always", "IfNotPresent", "Never")


def registry_tls(tls: Layers) -> Manifest:
    return {key: True for key in ("insecure", "insecureSkipTLSVerify") if tls.take(key, bool)}


def registry_access(driver: Layers, settings: Iterable[Manifest]) -> Manifest:
    """Converts KMM's TLS settings for the operator, which looks a driver's image up before it drains any node."""
    allowed = {key for tls in settings for key in tls}
    if len(allowed) > 1:
        driver.note("the driver's registry is taken to have TLS: if it has none, set spec.registry.plainHttp")
    return {"insecureSkipVerify" if "insecureSkipTLSVerify" in allowed else "plainHttp": True} if allowed else {}


def note_references(layers: Layers, spec: Manifest) -> None:
    if named := sorted(set(_references(spec))):
        layers.note(f"these Secrets and ConfigMaps must be in gpufleet's namespace: {', '.join(named)}")


def _references(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict) and not key.lower().endswith(("data", "labels", "annotations", "selector")):
        for name, item in value.items():
            yield from _references(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _references(item, key)
    elif key.lower().endswith(("configmap", "secret", "secrets")):
        yield str(value)


def tolerations(listed: Iterable[Layers]) -> list[Manifest]:
    every = [
        given(
            key=entry.take("key", str),
            operator=entry.choice("operator", "Equal", "Exists"),
            value=entry.take("value", str),
            effect=entry.choice("effect", "NoSchedule", "PreferNoSchedule", "NoExecute"),
            tolerationSeconds=entry.take("tolerationSeconds", int),
        )
        for entry in listed
    ]
    return list({str(toleration): toleration for toleration in every}.values())


def resource(name: str, spec: Manifest, kind: str = "GPUStack") -> Manifest:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
