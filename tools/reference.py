"""A kind's reference page, from its CRD."""

from collections.abc import Iterator

from tools.crds import Schema


def reference_page(crd: Schema) -> str:
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    scope = "Cluster-scoped" if crd["spec"]["scope"] == "Cluster" else "Namespaced"
    lines = [f"# {crd['spec']['names']['kind']}", "", schema["description"], ""]
    lines += [f"{scope}, in `gpufleet.dev/v1alpha1`. `make generate` writes this page.", ""]
    lines += ["| Field | Type | Meaning |", "| --- | --- | --- |"]
    for part in ("spec", "status"):
        lines += _rows(part, schema["properties"].get(part, {}))
    return "\n".join(lines) + "\n"


def _rows(path: str, schema: Schema) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        item = field.get("items", field)
        kind = ", ".join(item["enum"]) if "enum" in item else item.get("format", item.get("type", "integer or string"))
        kind = f"list of {kind}" if item is not field else kind
        required = " Required." if name in schema.get("required", ()) and path.startswith("spec") else ""
        meaning = " ".join(field.get("description", "").split()).replace("|", "\\|")
        yield f"| `{path}.{name}` | {kind} | {meaning}{required} |"
        if name != "conditions":
            yield from _rows(f"{path}.{name}{'' if item is field else '[]'}", item)
