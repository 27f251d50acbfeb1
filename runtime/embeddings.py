"""The inputs and outputs of an encoder, and their protobuf encoding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.protos import worker_pb2 as pb

Vectors = NDArray[np.float32]  # One row for each input. A reranker's row is a single score.


class EncoderInput(NamedTuple):
    """A tokenized text or pair of texts, including the special tokens."""

    tokens: NDArray[np.uint32]
    second_from: int  # Tokens from here on have the second token type.


def inputs_to_wire(inputs: Sequence[EncoderInput]) -> pb.Inputs:
    return pb.Inputs(
        tokens=np.concatenate([each.tokens for each in inputs], dtype="<u4").tobytes(),
        lengths=[len(each.tokens) for each in inputs],
        second_from=[each.second_from for each in inputs],
    )


def inputs_from_wire(message: pb.Inputs) -> list[EncoderInput]:
    tokens = np.frombuffer(message.tokens, "<u4")
    places = zip(accumulate(message.lengths), message.lengths, message.second_from, strict=True)
    return [EncoderInput(tokens[end - length : end], second) for end, length, second in places]


def vectors_to_wire(vectors: Vectors) -> bytes:
    return vectors.astype("<f4", copy=False).tobytes()


def vectors_from_wire(content: bytes, num_inputs: int) -> Vectors:
    return np.frombuffer(content, "<f4").reshape(num_inputs, -1)
