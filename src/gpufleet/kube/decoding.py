"""Decodes the API server's answers, including those that our types are too strict for.

Nearly every answer takes one call of msgspec. The rest are read again field by field, which accepts all that the API
server does. A field that still cannot be read, such as a value from a newer CRD, gets a cautious stand-in and is named
in the object's `unreadable`. The object is never dropped, because an absent hold or Node means something else.
"""

import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from gpufleet.api.errors import FleetError
from gpufleet.api.health import Action, Health
from gpufleet.api.meta import Condition, Object
from gpufleet.api.names import API_VERSION
from gpufleet.api.nodehold import HoldPhase, Scope

R = TypeVar("R")

# The API server allows 10,000 levels in a free-form field, which is more than Python can parse.
MAX_DEPTH = 100
# A year inside datetime's limits, so that a deadline can be added to any time.
EARLIEST, LATEST = datetime(2, 1, 1, tzinfo=UTC), datetime(9998, 1, 1, tzinfo=UTC)

# What is assumed for a value that this release does not know: the hold is in force, and the GPU stays fenced.
_CAUTIOUS: dict[Any, Enum] = {
    HoldPhase: HoldPhase.DRAINING,
    Scope: Scope.NODE,
    Health: Health.UNKNOWN,
    Action: Action.RESET,
}
# What the API server takes for a date-time: any character before the fraction, any offset, and text after a second T.
_TIME = re.compile(
    r"(-?\d{4,})(-\d\d-\d\d)t(\d\d:\d\d:\d\d)(?:.(\d+))?(?:z|([+-])(\d\d):(\d\d))(?:t.*)?", re.IGNORECASE | re.DOTALL
)
# It starts with a literal, which makes the search several times faster.
_EXTREME_YEAR = re.compile(rb'-(?<="9999-|"0001-)')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')
_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode(data: bytes | msgspec.Raw, cls: type[R]) -> R:
    """Returns `data` as a `cls`. Raises a FleetError only if it is not a JSON object."""
    if (decoded := decode_if_regular(data, cls, cls)) is not None:
        return decoded
    try:
        return _read_document(msgspec.json.decode(data, type=dict[str, Any]), cls)
    except _REFUSALS:
        return _read_document(_parse(bytes(data)), cls)


def decode_if_regular(data: bytes | msgspec.Raw, cls: type[R], item_type: type) -> R | None:
    """Decodes in one call of msgspec, or returns None if a field needs more care.

    `item_type` is the type of a list's items, or `cls` itself for a single object.
    """
    _, is_ours = _decoder(item_type)
    if is_ours and _EXTREME_YEAR.search(data):
        return None
    try:
        decoded: R = _decoder(cls)[0].decode(data)  # type: ignore[arg-type]
    except _REFUSALS:
        return None
    return decoded


def _read_document(document: dict[str, Any], cls: type[R]) -> R:
    unreadable: list[str] = []
    decoded: R = _read(document, cls, "", unreadable)
    if isinstance(decoded, Object):
        decoded.unreadable = tuple(unreadable)
    return decoded


@cache
def _decoder(cls: Any) -> tuple[msgspec.json.Decoder[Any], bool]:
    """Returns the type's decoder, and whether the type is one of gpufleet's own kinds."""
    return msgspec.json.Decoder(cls), hasattr(cls, "KIND") and cls.KIND.api_version == API_VERSION


def _parse(data: bytes) -> dict[str, Any]:
    """Parses JSON that has numbers, text or nesting which msgspec refuses. What Python cannot hold becomes null."""
    try:
        document = json.loads(_shallow(data.decode(errors="replace")), parse_int=_integer, parse_float=_real)
    except ValueError as error:
        raise FleetError(f"the API server's answer is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise FleetError("the API server's answer is not a JSON object")
    # This replaces the unpaired surrogates.
    parsed: dict[str, Any] = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    return parsed


def _integer(text: str) -> int | None:
    return int(text) if len(text) <= len(str(-(2**63))) else None


def _real(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _shallow(text: str) -> str:
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == MAX_DEPTH:
                kept += [text[start : token.start()], "null"]
        elif token[0] in "]}":
            if depth == MAX_DEPTH:
                start = token.end()
            depth -= 1
    return "".join([*kept, text[start:]])


def _read(value: Any, annotation: Any, path: str, unreadable: list[str]) -> Any:
    """Returns `value` as an `annotation`, and adds the paths that got a stand-in to `unreadable`."""
    if type(value) is annotation:
        return value
    base = _base(annotation)
    origin, arguments = get_origin(base), get_args(base)
    if _is_struct(base) and isinstance(value, dict):
        return _read_struct(value, base, path, unreadable)
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_read(item, arguments[0], f"{path}[{at}]", unreadable) for at, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _read(item, arguments[1], f"{path}[{key!a}]", unreadable) for key, item in value.items()}
    if base is datetime and (time := _time(value)):
        return time
    if base is int and isinstance(value, float):
        value = round(value)
    with suppress(msgspec.ValidationError):
        return _decoder(annotation)[0].decode(msgspec.json.encode(value))
    # Go writes null for an empty list or map, and for a time that is not set.
    if value is not None:
        unreadable.append(path)
    return value if base is str and isinstance(value, str) else _stand_in(base)


def _read_struct(given: dict[str, Any], cls: Any, path: str, unreadable: list[str]) -> Any:
    # A Node's or a pod's condition may have any status.
    if issubclass(cls, Condition) and given.get("status") not in ("True", "False"):
        given = given | {"status": "Unknown"}
    values = {}
    for field in _fields(cls):
        value, at = given.get(field.encode_name), f"{path}.{field.encode_name}".removeprefix(".")
        if value is None and not field.required:
            continue
        values[field.name] = _read(value, field.type, at, unreadable)
        if at in unreadable[-1:] and not field.required and _base(field.type) not in _CAUTIOUS:
            del values[field.name]
    return cls(**values)


_fields = cache(msgspec.structs.fields)


def _is_struct(base: Any) -> bool:
    return isinstance(base, type) and issubclass(base, msgspec.Struct)


def _base(annotation: Any) -> Any:
    """Returns the type without its limits, and without `| None`."""
    origin, arguments = (
        get_origin(annotation),
        [argument for argument in get_args(annotation) if argument is not NoneType],
    )
    is_optional = origin in (Union, UnionType) and len(arguments) == 1
    return _base(arguments[0]) if origin is Annotated or is_optional else annotation


def _stand_in(base: Any) -> Any:
    if _is_struct(base):
        return _read_struct({}, base, "", [])
    if isinstance(base, type) and issubclass(base, Enum):
        return _CAUTIOUS.get(base) or next(iter(base))
    if get_origin(base) is Literal:
        return get_args(base)[0]
    if get_origin(base) in (Union, UnionType):
        return _stand_in(_base(get_args(base)[0]))
    return EARLIEST if base is datetime else (get_origin(base) or base)()


def _time(value: Any) -> datetime | None:
    if not (isinstance(value, str) and (parts := _TIME.fullmatch(value))):
        return None
    year, day, clock, fraction, sign, hours, minutes = parts.groups("0")
    if not EARLIEST.year <= int(year) < LATEST.year:
        return EARLIEST if int(year) < EARLIEST.year else LATEST
    try:
        local = datetime.fromisoformat(f"{year}{day}T{clock}.{fraction[:6]}Z")
    except ValueError:
        return None
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    return local + offset if sign == "-" else local - offset
