"""Contexts of several attention segments, which are 256 positions each."""

from dataclasses import replace

import pytest

from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.random_programs import random_decoder
from support.in_process import random_prompt
from support.kernels import SIZES, logits_at, make

# One layer computes the attention of only the rows that need logits, which keeps emulation quick.
SMALL = replace(SIZES, num_layers=1, hidden_size=10, mlp_size=6)
TOKENS, BLOCKS = random_prompt(780), list(range(49))[::-1]


@pytest.fixture(scope="module", params=[0, 259], ids=["whole", "window"])
def filled(native, request):
    """Gives models whose blocks hold every token. Those past a query must not count."""
    program = random_decoder(replace(SMALL, window=request.param), "bfloat16")
    model, memory = make(native, program=program, num_blocks=49)
    logits_at(model, TOKENS, [780], BLOCKS)

    def with_threads(threads):
        model, other = make(native, threads, program=program, num_blocks=49)
        other.bytes[:] = memory.bytes
        return model

    return with_threads


def chunk(start, end):
    return ScheduledChunk(TOKENS[start:end], start, BLOCKS, True)


def logits(model, start, end):
    return model.forward(Batch.of([replace(chunk(start, end), wants_all_logits=True)]))


@pytest.mark.parametrize("edge", [256, 512, 768])
@pytest.mark.parametrize("threads", [1, 2, 64])  # With 64, even a chunk's tiles are split.
def test_rows_around_an_edge_are_the_same_bits_alone_and_in_a_chunk(filled, edge, threads):
    serial, model = filled(1), filled(threads)
    positions = range(edge - 7, edge + 10)
    expected = b"".join(logits(serial, at, at + 1).tobytes() for at in positions)
    assert b"".join(logits(model, at, at + 1).tobytes() for at in positions) == expected
    assert logits(model, positions.start, positions.stop).tobytes() == expected


@pytest.mark.parametrize("threads", [2, 5])
def test_sequences_of_unlike_lengths_are_the_same_bits_together(filled, threads):
    ends = [700, 3, 257, 512]
    serial = filled(1)
    expected = b"".join(serial.forward(Batch.of([chunk(e - 1, e)])).tobytes() for e in ends)
    # Each writes its own token's KV again, at a position that no other does.
    together = filled(threads).forward(Batch.of([chunk(e - 1, e) for e in ends]))
    assert together.tobytes() == expected
