"""YAML that means the same to kubectl as to us."""

import re

import msgspec
import yaml

# Go's parser takes these for booleans and numbers, and Python's would leave them unquoted.
_TYPED_IN_GO = re.compile(r"[yYnN]|[-+]?(0[oOxXbB][\da-fA-F_]+|[\d_.]*\d[\d_.]*([eE][-+]?\d+)?)")


class _Dumper(yaml.CSafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        ambiguous = _TYPED_IN_GO.fullmatch(value) and value.count(".") < 2
        return self.represent_scalar("tag:yaml.org,2002:str", value, "'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.text)


def encode_yaml(value: object) -> bytes:
    return yaml.dump(msgspec.to_builtins(value), Dumper=_Dumper, allow_unicode=True, sort_keys=False).encode()
