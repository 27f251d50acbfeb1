"""A model's settings as typed records, with errors that name the file and the key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from baton.runtime.errors import ModelError

Config = TypeVar("Config", bound=BaseModel)
Size = Annotated[int, Field(ge=1, lt=2**30)]
NumLayers = Annotated[int, Field(ge=1, le=4096)]


def parse_config(
    kind: type[Config], values: Mapping[str, Any], source: str | Path = "config.json"
) -> Config:
    """Null is the same as absent."""
    try:
        return kind.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "missing":
            raise ModelError(f"{source} lacks {key}") from None
        problem = error["msg"].replace("Input should", "it must")
        raise ModelError(f"{source} has {key} = {error['input']!r:.80}; {problem}") from None


def with_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those whose keys begin with it, under the rest of their keys."""
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
