"""Refuses JSON Schemas with keywords that llama.cpp ignores, since a reply could violate them."""

import re
from collections.abc import Iterator
from typing import Any

from baton.runtime.errors import RequestError

_IGNORED = (
    *("multipleOf", "uniqueItems", "contains", "not", "if", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
)
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_FORMATS = "date", "time", "date-time", "uuid"
# The patterns that llama.cpp enforces. It accepts any string for a pattern that is not anchored at
# both ends, or that has an inner anchor, a group with flags, or a class escape such as `\d`.
_ESCAPE = r'\\[xuUtrn\\"\[\]-]'
_PATTERN = re.compile(
    rf"\^(?:{_ESCAPE}|\\[$^.()|{{}}*+?]|\[(?:{_ESCAPE}|[^\\\]])*+\]|(?!\(\?[^:])[^\\\[^$])*+\$"
)
_NAMED_PARTS = "properties", "$defs", "definitions"
_PARTS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"


def require_supported_schema(schema: object) -> None:
    parts = [schema]
    while parts:
        match parts.pop():
            case list(several):
                parts += several
            case dict(part):
                if keyword := next(_unsupported_keywords(part), None):
                    raise RequestError(f"llama.cpp cannot enforce the schema's {keyword}")
                parts += [part.get(key) for key in _PARTS]
                for named in map(part.get, _NAMED_PARTS):
                    parts += named.values() if isinstance(named, dict) else ()


def _unsupported_keywords(part: dict[str, Any]) -> Iterator[str]:
    def given(*keywords: str) -> list[str]:
        return [each for each in keywords if part.get(each, False) is not False]

    types = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
    yield from given(*_IGNORED)
    if "integer" not in types or "number" in types:
        yield from (f"{each}, except on an integer" for each in given(*_BOUNDS))
    if "string" in types and part.get("format", "date") not in _FORMATS:
        yield f"format, except {', '.join(_FORMATS)}"
    if given("pattern") and not _PATTERN.fullmatch(str(part["pattern"])):
        yield "pattern, except between ^ and $, and with classes written out, as [0-9] for \\d"
    if given("pattern") and given("format"):
        yield "format beside pattern"
    if "string" not in types or given("pattern", "format"):
        yield from (f"{each}, except on a plain string" for each in given("minLength", "maxLength"))
    if not given("items", "prefixItems"):
        yield from (f"{each} without items" for each in given("minItems", "maxItems"))
    if given("properties"):
        yield from (f"properties beside {each}" for each in given("anyOf", "oneOf"))
