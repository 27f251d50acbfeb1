"""Narrows a JSON Schema where llguidance's grammar would allow values that the schema forbids."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeGuard

from baton.frontend.text.request import Json

# Keywords that map names to subschemas, and keywords that hold data rather than subschemas.
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})

# These use only regex syntax that every engine supports. They exclude the year 0 and leap
# seconds, which date parsers refuse.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR_END = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_LEAP_YEAR_END}|{_LEAP_YEAR_END}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_MINUTE}:[0-5][0-9]([.][0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_DATES = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
# An email address has at most 64 characters before the @, 63 in a label, and 254 in all. A regex
# cannot add up lengths, so the more parts an address has, the shorter each part must be.
_LETTER = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
_MAILBOX = "|".join(
    f"{_LETTER}{{1,{65 // n - 1}}}([.]{_LETTER}{{1,{65 // n - 1}}}){{{n - 1}}}" for n in range(1, 7)
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,%d}[a-zA-Z0-9])?"
_DOMAIN = "|".join(
    f"{_LABEL % (length - 2)}([.]{_LABEL % (length - 2)}){{0,{n - 1}}}"
    for n, length in ((2, 63), (4, 46), (8, 22))
)
_EMAIL = f"^({_MAILBOX})@({_DOMAIN})$"

_NEGATED_CLASS = re.compile(r"\\.|(\[\^)([-\]]?)")
_MAX_EXACT_INTEGER = 2**53  # llguidance reads every number as a double.
# The inclusive keyword, the exclusive keyword, and the direction of the allowed range.
_BOUNDS = ("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)


def with_real_dates(schema: Json) -> Json:
    """Replaces date formats with patterns, as other engines allow 29 February in any year."""
    return dict(_map_subschemas(schema, _date_as_pattern))


def for_llguidance(schema: Json) -> tuple[Json, Json]:
    """Returns the narrowed schema and its llguidance options, or raises `ValueError`."""
    options: Json = {}

    def narrow(schema: Json) -> None:
        for step in _narrow_patterns, _date_as_pattern, _narrow_format, _narrow_bounds:
            step(schema)
        _check_enforceable(schema)
        has_keys = schema.get("properties") or schema.get("patternProperties")
        if has_keys and schema.get("additionalProperties") is not False:
            # Otherwise the key "\u0061" would count as different from "a", and evade its schema.
            options["json_allowed_escapes"] = 'bfnrt"\\'

    return _map_subschemas(schema, narrow), options


def _map_subschemas(value: Any, change: Callable[[Json], None]) -> Any:
    """Changes a copy. It visits unknown keywords too, because a `$ref` can point into them."""
    if isinstance(value, list):
        return [_map_subschemas(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    schema = {}
    for key, each in value.items():
        if key in _SCHEMA_MAPS and isinstance(each, dict):
            schema[key] = {name: _map_subschemas(named, change) for name, named in each.items()}
        else:
            schema[key] = each if key in _DATA_KEYWORDS else _map_subschemas(each, change)
    change(schema)
    return schema


def _date_as_pattern(schema: Json) -> None:
    if "pattern" not in schema and (pattern := _DATES.get(str(schema.get("format")))):
        schema["pattern"] = pattern
        del schema["format"]


def _narrow_format(schema: Json) -> None:
    name, others = str(schema.get("format")), schema.get("allOf", [])
    if name == "hostname":
        extra: Json = {"maxLength": 253}
    elif name in _DATES:
        extra = {"pattern": _DATES[name]}
    elif name == "email" and not schema.keys() & {"const", "enum"}:
        extra = {"pattern": _EMAIL}
        del schema["format"]
    else:
        return
    schema["allOf"] = [*others, extra] if isinstance(others, list) else others


def _narrow_patterns(schema: Json) -> None:
    """Excludes NUL from negated classes such as `[^"]`.

    If a class contains every control character, llguidance also lets it match `"` and `\\`.
    """

    def without_nul(match: re.Match[str]) -> str:
        return "[^\\x00" + (match[2] and "\\" + match[2]) if match[1] else match[0]

    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _NEGATED_CLASS.sub(without_nul, pattern)
    if isinstance(named := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_NEGATED_CLASS.sub(without_nul, k): named[k] for k in named}


def _narrow_bounds(schema: Json) -> None:
    # A large bound moves inward, so that rounding it to a double cannot widen the range.
    for inclusive, exclusive, inward in _BOUNDS:
        for key in inclusive, exclusive:
            if _is_number(bound := schema.get(key)) and abs(bound) >= _MAX_EXACT_INTEGER:
                is_exact = key == inclusive and float(bound) == bound
                schema[key] = bound if is_exact else int(math.nextafter(bound, inward * math.inf))
    # llguidance allows an excluded whole number if the other bound is less than 1 away from it.
    bounds = [schema[key] for *keys, _ in _BOUNDS for key in keys if _is_number(schema.get(key))]
    for _, exclusive, inward in _BOUNDS:
        if _is_number(bound := schema.get(exclusive)) and bound % 1 == 0:
            gaps = [gap for other in bounds if 0 < (gap := (other - bound) * inward) < 1]
            if gaps:
                step = Decimal(10) ** (math.floor(math.log10(min(gaps))) - 9)
                schema[exclusive] = float(Decimal(bound) + inward * step)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= 2**63


def _check_enforceable(schema: Json) -> None:
    minimum, required = schema.get("minProperties"), schema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(minimum, int | float) and minimum > num_required + 1:
        raise ValueError(
            f"minProperties is {minimum}, and a grammar cannot keep a key from being repeated; "
            "list all of them but one under required"
        )
    values = [schema.get("const"), schema.get("enum")]
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
            raise ValueError("a const or enum has an integer beyond 2^53; give it as a string")
