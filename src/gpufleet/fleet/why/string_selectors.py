"""Evaluates the CEL selectors that only compare strings, as those of gpufleet's and the vendors' DeviceClasses do.

It gives the same results as `cel`, which takes longer to load than all the rest of `why`. It knows `&&`, `||`, `!(...)`
and the tests in `_TOKEN`. Every other selector is left to `cel`.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from gpufleet.kube.types.dra import Attribute

# Takes the facts, and whether they are complete. None is "cannot tell".
_Test = Callable[[Mapping[str, object], bool], bool | None]

# This keeps the parser's recursion shallow.
_MAX_TOKENS = 100
_STRING = r"""(?:"[-\w ./:]*"|'[-\w ./:]*')"""
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<symbol> && | \|\| | !\s*\( | \( | \) )
      | (?P<present>{_STRING}) \s+in\s+ device\.attributes\[(?P<among>{_STRING})\]
      | device\.(?: driver | attributes\[(?P<domain>{_STRING})\]\.
            (?: (?P<name>[a-z]\w*) | \?(?P<optional>[a-z]\w*)\.orValue\((?P<default>{_STRING})\) ) )
        \s*(?P<operator>[=!]=)\s* (?P<wanted>{_STRING})
    )""",
    re.VERBOSE | re.ASCII,
)


class StringSelector(NamedTuple):
    evaluate: _Test
    # Its string literals.
    strings: set[str]
    # The keys of the facts that it compares.
    compared: set[str]

    def can_judge(self, facts: Mapping[str, object]) -> bool:
        """CEL has rules of its own for comparing a string with a number or a version."""
        compared = (facts.get(key) for key in self.compared)
        return not any(
            isinstance(fact, Attribute) and (fact.string is None or fact.version is not None) for fact in compared
        )


@lru_cache(256)
def parse(expression: str) -> StringSelector | None:
    """Returns None for an expression that does more than compare strings."""
    tokens: list[re.Match[str]] = []
    end, length = 0, len(expression.rstrip())
    while end < length:
        if len(tokens) == _MAX_TOKENS or not (token := _TOKEN.match(expression, end)):
            return None
        tokens.append(token)
        end = token.end()
    compared = {_key_of(token) for token in tokens if token["operator"]}
    tokens.reverse()
    try:
        test = _joined("||", tokens)
    except SyntaxError:
        return None
    return None if tokens else StringSelector(test, {text[1:-1] for text in re.findall(_STRING, expression)}, compared)


def _joined(symbol: str, tokens: list[re.Match[str]]) -> _Test:
    """Reads operands that `symbol` joins. One of them can decide the result, even if another cannot be told."""
    operands: list[_Test] = []
    while not operands or _take(symbol, tokens):
        operands.append(_joined("&&", tokens) if symbol == "||" else _operand(tokens))
    deciding = symbol == "||"

    def test(facts: Mapping[str, object], complete: bool) -> bool | None:
        results = {operand(facts, complete) for operand in operands}
        return deciding if deciding in results else None if None in results else not deciding

    return test


def _operand(tokens: list[re.Match[str]]) -> _Test:
    if not tokens:
        raise SyntaxError
    token = tokens.pop()
    if not (symbol := token["symbol"]):
        return _comparison(token) if token["operator"] else _presence(token)
    if not symbol.endswith("("):
        raise SyntaxError
    inner = _joined("||", tokens)
    if not _take(")", tokens):
        raise SyntaxError
    if symbol == "(":
        return inner
    return lambda facts, complete: None if (result := inner(facts, complete)) is None else not result


def _take(symbol: str, tokens: list[re.Match[str]]) -> bool:
    if found := bool(tokens) and tokens[-1]["symbol"] == symbol:
        tokens.pop()
    return found


def _presence(token: re.Match[str]) -> _Test:
    key = f"attributes/{token['among'][1:-1]}/{token['present'][1:-1]}"
    return lambda facts, complete: True if key in facts else False if complete else None


def _comparison(token: re.Match[str]) -> _Test:
    key, wanted, equal = _key_of(token), token["wanted"][1:-1], token["operator"] == "=="
    default = token["default"] and token["default"][1:-1]

    def test(facts: Mapping[str, object], complete: bool) -> bool | None:
        if (fact := facts.get(key, default if complete else None)) is None:
            return None
        return ((fact.string if isinstance(fact, Attribute) else fact) == wanted) == equal

    return test


def _key_of(token: re.Match[str]) -> str:
    return f"attributes/{token['domain'][1:-1]}/{token['name'] or token['optional']}" if token["domain"] else "driver"
