"""As much of a device selector as can be read with certainty: equalities joined by &&.

Only the scheduler runs CEL. Whatever else a selector says is taken to match, and is marked as unread.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpufleet.api.resource import Device

_TEXT = r"""(?:"([^"\\]*)"|'([^'\\]*)')"""
_DRIVER = re.compile(rf"device\.driver\s*==\s*{_TEXT}")
_ATTRIBUTE = re.compile(rf"device\.attributes\[{_TEXT}\](?:\.(\w+)|\[{_TEXT}\])\s*==\s*{_TEXT}")


class Selection(NamedTuple):
    """`equal` has pairs of a qualified attribute, or `driver`, and its value. `exact` if nothing went unread."""

    equal: frozenset[tuple[str, str]] = frozenset()
    exact: bool = True

    def value_of(self, key: str) -> str:
        return min((value for name, value in self.equal if name == key), default="")

    def matches(self, facts: Mapping[str, str], *, partial: bool = False) -> bool:
        """With `partial`, what `facts` does not say is taken to match."""
        return all(facts.get(key, value if partial else None) == value for key, value in self.equal)


def read_selectors(expressions: Iterable[str]) -> Selection:
    equal, exact = set(), True
    for expression in expressions:
        terms = _conjuncts(expression)
        exact &= bool(terms)
        for term in terms:
            if found := _DRIVER.fullmatch(term):
                equal.add(("driver", _given(found)[0]))
            elif found := _ATTRIBUTE.fullmatch(term):
                domain, name, value = _given(found)
                equal.add((f"{domain}/{name}", value))
            else:
                exact = False
    return Selection(frozenset(equal), exact)


def facts_of(driver: str, device: Device) -> dict[str, str]:
    strings = {name: each.string for name, each in device.attributes.items() if each.string is not None}
    return {name if "/" in name else f"{driver}/{name}": value for name, value in strings.items()} | {"driver": driver}


def _given(found: re.Match[str]) -> list[str]:
    return [each for each in found.groups() if each is not None]


def _conjuncts(expression: str) -> list[str]:
    """The terms that must all hold. Empty if there may be another way for the whole to hold."""
    terms, depth, start = [], 0, 0
    for token in re.finditer(rf"{_TEXT}|&&|\|\||//|[()?\\]", expression):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] in ("//", "\\") or (not depth and token[0] in ("||", "?")):
            return []
        if not depth and token[0] == "&&":
            terms.append(expression[start : token.start()].strip())
            start = token.end()
    return [*terms, expression[start:].strip()]
