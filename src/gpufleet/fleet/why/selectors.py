"""Tells which devices the CEL selectors of a DeviceClass and a claim can match.

A device is described by its facts. Their keys are `driver`, `attributes/DOMAIN/NAME` and `capacity/DOMAIN/NAME`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from gpufleet.fleet.why import string_selectors
from gpufleet.kube.types.dra import Device, DeviceSelector

Facts = Mapping[str, object]

# `values_of` gives up on selectors that have more strings than this.
MAX_STRINGS = 64
# A value that equals no string, and on which any other operation fails.
_ANY_OTHER = object()


@dataclass(frozen=True)
class Selection:
    """A device matches if all of the expressions are true for it."""

    expressions: tuple[str, ...] = ()

    @classmethod
    def of(cls, selectors: Iterable[DeviceSelector]) -> Self:
        return cls(tuple(selector.cel.expression for selector in selectors))

    def matches(self, facts: Facts, *, complete: bool = False) -> bool | None:
        """Returns None if that cannot be told. Unless the facts are `complete`, the device may have more."""
        results = {self._evaluate(expression, facts, complete) for expression in self.expressions}
        return False if False in results else None if None in results else True

    def may_select(self, driver: str) -> bool:
        return self.matches({"driver": driver}) is not False

    def values_of(self, key: str) -> set[str]:
        """Returns the strings that a matching device can have for a fact. Empty if it can also have others."""
        if self.matches({key: _ANY_OTHER}) is not False:
            return set()
        strings = set().union(*map(_strings_in, self.expressions))
        if len(strings) > MAX_STRINGS:
            return set()
        return {string for string in strings if self.matches({key: string}) is not False}

    def value_of(self, key: str) -> str:
        """Returns the one string that a matching device must have for a fact, if there is one."""
        values = self.values_of(key)
        return values.pop() if len(values) == 1 else ""

    @cached_property
    def _results(self) -> dict[tuple[str, str], bool | None]:
        return {}

    def _evaluate(self, expression: str, facts: Facts, complete: bool) -> bool | None:
        if (simple := string_selectors.parse(expression)) and simple.can_judge(facts):
            return simple.evaluate(facts, complete)
        from gpufleet.fleet.why import cel

        # Most devices differ only in facts that the expression does not name, such as a UUID, and so share one result.
        named = {key: fact for key, fact in facts.items() if key.rpartition("/")[2] in expression}
        if (key := (expression, repr(named))) not in self._results:
            self._results[key] = cel.evaluate(expression, named, complete=False)
        if self._results[key] is None and complete:
            return cel.evaluate(expression, facts, complete=True)
        return self._results[key]


def _strings_in(expression: str) -> set[str]:
    if simple := string_selectors.parse(expression):
        return simple.strings
    from gpufleet.fleet.why import cel

    return cel.strings_in(expression)


def facts_of(driver: str, device: Device) -> Facts:
    """Returns all facts of a published device. A name without a domain is in the driver's."""
    facts: dict[str, object] = {"driver": driver}
    for section, values in (("attributes", device.attributes), ("capacity", device.capacity)):
        for name, value in values.items():
            facts[f"{section}/{name}" if "/" in name else f"{section}/{driver}/{name}"] = value
    return facts
