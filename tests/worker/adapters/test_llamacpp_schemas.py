import pytest

from baton.frontend.text.grammar.json_schemas import with_real_dates
from baton.runtime.errors import RequestError
from baton.worker.adapters.llamacpp_schemas import require_supported_schema


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"type": "number", "minimum": 0}, "minimum"),
        ({"type": "array", "items": {}, "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "maxItems": 2}, "maxItems"),
        ({"type": "string", "format": "email"}, "format"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 3}, "maxLength"),
        ({"type": "string", "pattern": "a+"}, "pattern"),
        ({"type": "string", "pattern": r"^\d$"}, "pattern"),
        ({"type": "string", "pattern": r"^[\w-]$"}, "pattern"),
        ({"type": "string", "pattern": "^(?i)a$"}, "pattern"),
        ({"type": "string", "pattern": "^2.*$", "format": "date"}, "format beside"),
        ({"properties": {"a": {}}, "oneOf": [{"required": ["a"]}]}, "oneOf"),
    ],
)
def test_a_keyword_that_would_be_skipped_is_named_wherever_it_stands(part, keyword):
    for schema in part, {"$defs": {"a": {"anyOf": [True, {"properties": {"b": {"items": part}}}]}}}:
        with pytest.raises(RequestError, match=keyword):
            require_supported_schema(schema)


def test_known_keywords_pass_and_so_do_names_and_values_that_look_like_others():
    properties = {
        "not": {"type": ["integer", "null"], "minimum": 0},
        "if": {"type": "string", "format": "date"},
        "contains": {"type": "array", "items": {"const": {"not": 1}}, "maxItems": 2},
        "code": {"type": "string", "pattern": r"^(?:[a-z$\-]|\.)+\x41$"},
        "when": with_real_dates({"type": "string", "format": "date-time"}),
        "list": {"type": "array", "uniqueItems": False},
    }
    assert (
        require_supported_schema({"properties": properties, "additionalProperties": False}) is None
    )
