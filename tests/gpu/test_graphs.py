"""Decode on padded, static buffers. A CPU has no graphs, so there each replay runs the step."""

from dataclasses import replace

import numpy as np
import pytest

from baton.kernels.device_memory import pool_of
from baton.kernels.model import Batch, ScheduledChunk, forward
from baton.kernels.random_weights import random_weights
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton.graphs import cuda_recorder, padded_sizes
from support.kernels import SPEC, make

SMALL = replace(SPEC, num_heads=2, num_kv_heads=1)
WEIGHTS = random_weights(SMALL, "float32")


@pytest.fixture
def graphed(build, device):
    """A model, its memory, and a list that grows with each replay."""
    model, memory = build(SMALL, WEIGHTS, max_num_seqs=4, max_model_len=20)
    record, replays = cuda_recorder() if device.type == "cuda" else lambda step: step, []

    def counted(step):
        step()
        replay = record(step)
        return lambda: replays.append(replay())

    model.attach(memory, counted)
    return model, memory, replays


def test_padding_writes_no_kv_and_changes_no_logits(graphed):
    model, memory, replays = graphed
    assert (memory.tensor == 0xFF).all()
    standard, standard_memory = make(ReferenceModel, 1, "float32", WEIGHTS, spec=SMALL)
    standard_memory.bytes[:] = 0xFF
    # The second step leaves a row of the first in the buffers, and the order changes.
    for position, blocks in enumerate([[3, 0, 7, 5], [7, 3, 5], [5]]):
        batch = Batch.of([ScheduledChunk([9 * position + b], position, [b], True) for b in blocks])
        np.testing.assert_allclose(forward(model, batch), forward(standard, batch), atol=1e-4)
        np.testing.assert_allclose(pool_of(memory).cpu(), pool_of(standard_memory), atol=1e-4)
    assert len(replays) == 3


def test_other_steps_run_eagerly(graphed):
    model, _, replays = graphed
    one = Batch.of([ScheduledChunk([1], 0, [0], True)])
    for batch, stages in [
        (Batch.of([ScheduledChunk([1, 2], 0, [0], True)]), SMALL.all_stages),
        (Batch.of([ScheduledChunk([1], 0, [block], True) for block in range(5)]), SMALL.all_stages),
        (Batch.of([ScheduledChunk([1], 0, range(9), True)]), SMALL.all_stages),
        (one.for_context_rank(0, 2, 16, 0), SMALL.all_stages),
        (one, range(3)),
    ]:
        hidden = model.embed(batch)
        model.run(batch, hidden, stages)
        assert model.residual(hidden).isfinite().all()
    assert not replays


@pytest.mark.parametrize("most", [1, 3, 64, 100, 256])
def test_every_batch_has_a_size_under_twice_its_own(most):
    sizes = padded_sizes(most)
    assert max(sizes) == most
    assert all(any(rows <= size < 2 * rows for size in sizes) for rows in range(1, most + 1))
