"""Varied schemas, each with a bound on the length of what matches it."""


def _object(required=None, **properties):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD, FLAG = {"type": "string", "maxLength": 8}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}

SCHEMAS = [
    FLAG,
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1000, "multipleOf": 5},
    {"type": "string", "minLength": 3, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["red", 'é "quoted"', 3, None, {"a": [1]}]},
    {"const": {"日本": "🙂"}},
    {"type": ["null", "boolean"]},
    _array(DIGIT, 2, 5),
    _array(_array(FLAG, 0, 2), 1, 3),
    {"type": "array", "prefixItems": [WORD, DIGIT, FLAG], "items": False, "minItems": 2},
    _object(name=WORD, age=DIGIT, member=FLAG),
    _object(["id"], id=DIGIT, nickname=WORD, tags=_array(WORD, 0, 2)),
    _object(owner=_object(pets=_array(_object(kind={"enum": ["cat", "dog"]}), 1, 2))),
    _object(**{'a "key"\n': DIGIT, "ключ": FLAG}),
    {"anyOf": [DIGIT, _object(error=WORD)]},
    {"oneOf": [_object(kind={"const": "a"}, size=DIGIT), _object(kind={"const": "b"}, on=FLAG)]},
    _object(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": {"allOf": [_object(x=DIGIT, y=DIGIT)]}}},
]
