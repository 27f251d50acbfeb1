"""Recorded traffic: a JSON object a line, in the format of Mooncake's traces. It holds no text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from baton.runtime.errors import SetupError
from baton.runtime.text_encoding import read_text

TRACE_BLOCK_SIZE = 512
_MAX_LENGTH = 1 << 24

Length = Annotated[int, Field(ge=0, le=_MAX_LENGTH)]


class TraceError(SetupError):
    pass


class TracedRequest(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    timestamp: float = Field(ge=0, lt=1e15)  # In milliseconds.
    input_length: Length = Field(ge=1)
    output_length: Length
    hash_ids: Sequence[int | str]  # One for each block. The last, partial one may be left out.


def read_trace(path: Path, limit: int | None = None) -> list[TracedRequest]:
    """The first `limit` requests by time of arrival."""
    lines = enumerate(read_text(path, TraceError).split("\n"), start=1)
    requests = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not requests:
        raise TraceError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)[:limit]


def _parse(line: str, where: str) -> TracedRequest:
    try:
        # Files that were joined end to end have byte-order marks within.
        request = TracedRequest.model_validate(json.loads(line.lstrip("\ufeff")))
    except ValidationError as errors:
        error = errors.errors()[0]
        subject = error["loc"][0] if error["loc"] else "each line must be a JSON object"
        raise TraceError(f"{where}: {subject}: {error['msg']}") from None
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is too long or too deep").removesuffix(" starting at")
        raise TraceError(f"{where}: not valid JSON ({problem})") from None
    whole, rest = divmod(request.input_length, TRACE_BLOCK_SIZE)
    if not whole <= len(request.hash_ids) <= whole + (rest > 0):
        raise TraceError(
            f"{where}: {len(request.hash_ids)} hash_ids for {request.input_length} tokens; "
            f"each must stand for a block of {TRACE_BLOCK_SIZE}"
        )
    return request
