"""Parses a model's config values with pydantic. Errors name the file and the key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError

from baton.runtime.errors import ModelError, UnsupportedModel

Config = TypeVar("Config", bound=BaseModel)
Size = Annotated[int, Field(ge=1, lt=2**30)]
NumLayers = Annotated[int, Field(ge=1, le=4096)]


def parse_config(
    schema: type[Config], values: Mapping[str, Any], source: str | Path = "config.json"
) -> Config:
    """Validates `values`, which came from the file `source`.

    A null counts as a missing key, unless the field can be None. A value that a `Literal` does not
    allow raises `UnsupportedModel`.
    """
    fields = schema.model_fields.items()
    optional = {name for name, field in fields if type(None) in get_args(field.annotation)}
    try:
        given = {k: v for k, v in values.items() if v is not None or k in optional}
        return schema.model_validate(given)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "missing":
            raise ModelError(f"{source} lacks {key}") from None
        problem = error["msg"].replace("Input should", "it must")
        kind = UnsupportedModel if error["type"] == "literal_error" else ModelError
        raise kind(f"{source} has {key} = {error['input']!r:.80}; {problem}") from None


def with_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
