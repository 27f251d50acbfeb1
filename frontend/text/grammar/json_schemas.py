"""Narrowing a JSON Schema where a grammar made from it would allow values that it forbids."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeGuard

from baton.frontend.text.request import Json

_NAMED_PARTS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_VALUES = frozenset({"const", "enum", "default", "examples"})

# In the syntax that every engine knows. There is no year 0, and parsers refuse a leap second.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_MINUTE}:[0-5][0-9]([.][0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_DATES = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
# An address has at most 64 characters before its @, 63 in a label, and 254 in all. llguidance
# cannot count those beside its own format, so here the more parts there are, the shorter each is.
_LETTER = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
_MAILBOX = "|".join(
    f"{_LETTER}{{1,{65 // n - 1}}}([.]{_LETTER}{{1,{65 // n - 1}}}){{{n - 1}}}" for n in range(1, 7)
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,%d}[a-zA-Z0-9])?"
_DOMAIN = "|".join(
    f"{_LABEL % (most - 2)}([.]{_LABEL % (most - 2)}){{0,{n - 1}}}"
    for n, most in ((2, 63), (4, 46), (8, 22))
)
_EMAIL = f"^({_MAILBOX})@({_DOMAIN})$"

_NEGATED_CLASS = re.compile(r"\\.|(\[\^)([-\]]?)")
_MOST_EXACT = 2**53  # llguidance reads every number as a double.
_BOUNDS = ("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)


def with_real_dates(schema: Json) -> Json:
    """Other engines' formats have a 29 February in every year too."""
    rewritten: Json = _each_part(schema, _date_as_pattern)
    return rewritten


def for_llguidance(schema: Json) -> tuple[Json, Json]:
    """With the options that it needs. Raises `ValueError` for a keyword that cannot be enforced."""
    options: Json = {}

    def narrow(part: Json) -> None:
        for step in _mend_patterns, _date_as_pattern, _narrow_format, _narrow_bounds, _check:
            step(part)
        has_keys = part.get("properties") or part.get("patternProperties")
        if has_keys and part.get("additionalProperties") is not False:
            # Or "\u0061" would pass for another key than "a", and escape its schema.
            options["json_allowed_escapes"] = 'bfnrt"\\'

    return _each_part(schema, narrow), options


def _each_part(value: Any, change: Callable[[Json], None]) -> Any:
    """Changes a copy. An unknown keyword may hold schemas, since a `$ref` can point into it."""
    if isinstance(value, list):
        return [_each_part(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    part = {}
    for key, each in value.items():
        if key in _NAMED_PARTS and isinstance(each, dict):
            part[key] = {name: _each_part(named, change) for name, named in each.items()}
        else:
            part[key] = each if key in _VALUES else _each_part(each, change)
    change(part)
    return part


def _date_as_pattern(part: Json) -> None:
    if "pattern" not in part and (pattern := _DATES.get(str(part.get("format")))):
        part["pattern"] = pattern
        del part["format"]


def _narrow_format(part: Json) -> None:
    name, others = str(part.get("format")), part.get("allOf", [])
    if name == "hostname":
        more: Json = {"maxLength": 253}
    elif name in _DATES:
        more = {"pattern": _DATES[name]}
    elif name == "email" and not part.keys() & {"const", "enum"}:
        more = {"pattern": _EMAIL}
        del part["format"]
    else:
        return
    part["allOf"] = [*others, more] if isinstance(others, list) else others


def _mend_patterns(part: Json) -> None:
    """llguidance adds `"` and `\\` to a class with every control character, such as `[^"]`."""

    def without_nul(match: re.Match[str]) -> str:
        return "[^\\x00" + (match[2] and "\\" + match[2]) if match[1] else match[0]

    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"] = _NEGATED_CLASS.sub(without_nul, pattern)
    if isinstance(named := part.get("patternProperties"), dict):
        part["patternProperties"] = {_NEGATED_CLASS.sub(without_nul, k): named[k] for k in named}


def _narrow_bounds(part: Json) -> None:
    for inclusive, exclusive, inward in _BOUNDS:
        for key in inclusive, exclusive:
            if _is_number(bound := part.get(key)) and abs(bound) >= _MOST_EXACT:
                is_exact = key == inclusive and float(bound) == bound
                part[key] = bound if is_exact else int(math.nextafter(bound, inward * math.inf))
    # Where the other bound is less than 1 away, llguidance allows a whole number that is excluded.
    bounds = [part[key] for *keys, _ in _BOUNDS for key in keys if _is_number(part.get(key))]
    for _, exclusive, inward in _BOUNDS:
        if _is_number(bound := part.get(exclusive)) and bound % 1 == 0:
            gaps = [gap for other in bounds if 0 < (gap := (other - bound) * inward) < 1]
            if gaps:
                step = Decimal(10) ** (math.floor(math.log10(min(gaps))) - 9)
                part[exclusive] = float(Decimal(bound) + inward * step)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= 2**63


def _check(part: Json) -> None:
    least, required = part.get("minProperties"), part.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > num_required + 1:
        raise ValueError(
            f"minProperties is {least}, and a grammar cannot keep a key from being repeated; "
            "list all of them but one under required"
        )
    values = [part.get("const"), part.get("enum")]
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _MOST_EXACT:
            raise ValueError("a const or enum has an integer beyond 2^53; give it as a string")
