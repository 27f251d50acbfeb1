"""Recorded traffic: a JSON object a line, in the format of Mooncake's traces. It holds no text.

Baton's recordings add the blocks as the worker cached them: at their size, and with the reply's.
"""

import json
import math
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from baton.runtime.errors import SetupError
from baton.runtime.text_encoding import read_text

TRACE_BLOCK_SIZE = 512
_MAX_LENGTH = 1 << 24

Length = Annotated[int, Field(ge=0, le=_MAX_LENGTH)]


class TrafficTraceError(SetupError):
    pass


class RecordedRequest(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    timestamp: float = Field(ge=0, lt=1e15)  # In milliseconds.
    input_length: Length = Field(ge=1)
    output_length: Length
    hash_ids: Sequence[int | str]  # One for each block. The last, partial one may be left out.
    block_size: int = Field(TRACE_BLOCK_SIZE, ge=1, le=_MAX_LENGTH)
    block_ids: Sequence[int] | None = None  # For the whole blocks of the prompt and the reply.
    scores_prompt: bool = False  # Then no cached block was of use to it.

    def whole_blocks(self, block_size: int) -> Sequence[Hashable]:
        """Their ids, also the reply's where known. `block_size` must divide the request's own."""
        ids: Sequence[Hashable] | None = self.block_ids
        if ids is None:
            ids = self.hash_ids[: self.input_length // TRACE_BLOCK_SIZE]
        if (num_parts := self.block_size // block_size) == 1:
            return ids
        return [(id_, part) for id_ in ids for part in range(num_parts)]


def common_block_size(trace: Iterable[RecordedRequest]) -> int:
    """A file may join several recordings."""
    return math.gcd(*{request.block_size for request in trace})


def read_traffic_trace(path: Path, limit: int | None = None) -> list[RecordedRequest]:
    """The first `limit` requests by time of arrival."""
    lines = enumerate(read_text(path, TrafficTraceError).split("\n"), start=1)
    requests = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not requests:
        raise TrafficTraceError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)[:limit]


def _parse(line: str, where: str) -> RecordedRequest:
    try:
        # Files that were joined end to end have byte-order marks within.
        request = RecordedRequest.model_validate(json.loads(line.lstrip("\ufeff")))
    except ValidationError as errors:
        error = errors.errors()[0]
        subject = error["loc"][0] if error["loc"] else "each line must be a JSON object"
        raise TrafficTraceError(f"{where}: {subject}: {error['msg']}") from None
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is too long or too deep").removesuffix(" starting at")
        raise TrafficTraceError(f"{where}: not valid JSON ({problem})") from None
    whole, rest = divmod(request.input_length, TRACE_BLOCK_SIZE)
    if not whole <= len(request.hash_ids) <= whole + (rest > 0):
        raise TrafficTraceError(
            f"{where}: {len(request.hash_ids)} hash_ids for {request.input_length} tokens; "
            f"each must stand for a block of {TRACE_BLOCK_SIZE}"
        )
    if request.block_ids is None:
        if request.block_size != TRACE_BLOCK_SIZE:
            raise TrafficTraceError(
                f"{where}: a block_size of {request.block_size} needs block_ids"
            )
        return request
    size, length = request.block_size, request.input_length + request.output_length
    if not request.input_length // size <= len(request.block_ids) <= length // size:
        raise TrafficTraceError(
            f"{where}: {len(request.block_ids)} block_ids for {length} tokens; "
            f"each must stand for a whole block of {size}"
        )
    return request
