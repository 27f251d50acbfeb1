"""Steps on padded, static buffers. A CPU has no graphs, so there each replay runs the step."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels import ops
from baton.kernels.device_memory import layers_of
from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch, FedTokens, ScheduledChunk
from baton.kernels.random_programs import random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.sharding import shard_of
from baton.kernels.split import Split
from baton.kernels.triton import graphs
from support.in_process import random_prompt
from support.kernels import WITH_EXPERTS, make

SMALL = replace(WITH_EXPERTS, num_heads=2, num_kv_heads=1, num_experts=2)
PROGRAM = random_decoder(SMALL, "float32")


def test_padding_writes_no_kv_and_changes_no_logits(graphed):
    model, memory, replays = graphed(PROGRAM)
    standard = ReferenceModel(PROGRAM, standard_memory := KvMemory(memory.layout, 12), 1)
    standard_memory.bytes[:] = 0xFF
    actual, expected = [], []
    # The second step leaves a row of the first in the buffers, and the order changes.
    for position, blocks in enumerate([[3, 0, 7, 5], [7, 3, 5], [5, 3, 7], [5]]):
        batch = Batch.of(
            [ScheduledChunk([9 * position + b], position, [b], b != 3) for b in blocks]
        )
        actual.append(model.forward(batch))
        expected.append(standard.forward(batch))
        for ours, theirs in zip(layers_of(memory), layers_of(standard_memory), strict=True):
            np.testing.assert_allclose(ours.cpu(), theirs, atol=1e-4)
    # Compared only now, since a step's logits must outlive the next replay.
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-4)
    assert len(replays) == 4


def test_a_graph_gives_the_hidden_states_of_the_rows_that_want_logits(graphed):
    program = PROGRAM.keeping_hidden()
    (model, _, replays), (standard, _) = (
        graphed(program),
        make(ReferenceModel, 1, "float32", program),
    )
    batch = Batch.of([ScheduledChunk([5 + block], 0, [block], block != 1) for block in range(3)])
    for each in model, standard:
        each.forward(batch)
    np.testing.assert_allclose(model.hidden_states(), standard.hidden_states(), atol=1e-4)
    assert len(replays) == 1


def test_each_pipeline_stage_has_graphs(graphed):
    split, batch = Split(pipeline=2), Batch.of([ScheduledChunk([7], 0, [0], True)])
    (last, _, last_replays), (first, _, first_replays) = (
        graphed(shard_of(PROGRAM, split, split.coords(rank)), 1) for rank in range(2)
    )
    first.begin(batch)
    first.run(range(len(first.program.ops) - 1))
    last.begin(batch)
    for value in first.program.ops[-1].inputs:
        with first.editing(value) as sent, last.editing(value) as received:
            received.copy_(sent)
    last.run(range(1, len(last.program.ops)))
    expected = make(ReferenceModel, 1, "float32", PROGRAM)[0].forward(batch)
    np.testing.assert_allclose(last.output(), expected, atol=1e-4)
    assert len(first_replays) == len(last_replays) == 1


def test_prompts_and_proposals_are_replayed_too(graphed, monkeypatch):
    monkeypatch.setattr(
        graphs, "padded_sizes", lambda most: [1, 4, 48][: 1 + (most > 1) + (most > 4)]
    )
    program = random_decoder(replace(SMALL, num_experts=0), "float32")
    model, _, replays = graphed(program, max_model_len=90, max_graph_rows=48)
    standard, _ = make(ReferenceModel, 1, "float32", program)
    a, b, tokens = [3, 0, 7], [5], random_prompt(44)
    for chunks in (
        [ScheduledChunk(tokens[:40], 0, a, False), ScheduledChunk(tokens[:2], 0, b, True)],
        [ScheduledChunk(tokens[40:43], 40, a, True, wants_all_logits=True)],
        [ScheduledChunk(tokens[2:3], 2, b, True), ScheduledChunk(tokens[43:], 43, a, True)],
    ):
        batch = Batch.of(chunks)
        np.testing.assert_allclose(model.forward(batch), standard.forward(batch), atol=1e-4)
    assert len(replays) == 3


@pytest.mark.parametrize("max_num_seqs", [1, 4], ids=["eager", "graph"])
def test_a_row_may_take_its_token_from_the_device(graphed, device, max_num_seqs):
    """The table is read again after the last write of KV, as Gemma 4's are."""
    lookup, *body, head = PROGRAM.ops
    again = replace(lookup, out=lookup.out.alike())
    total = ops.Elementwise(head.x.alike(), head.x, again.out)
    program = replace(PROGRAM, ops=(lookup, *body, again, total, replace(head, x=total.out)))
    model, _, replays = graphed(program, max_num_seqs)
    standard, _ = make(ReferenceModel, 1, "float32", program)

    def batch_of(*tokens):
        return Batch.of([ScheduledChunk([token], 0, [n], n > 0) for n, token in enumerate(tokens)])

    fed = FedTokens(np.int32([2, 0]), np.int32([0, 2]), torch.tensor([41, 5, 17], device=device))
    found = model.forward(replace(batch_of(0, 8, 0), fed=fed))
    np.testing.assert_allclose(found, standard.forward(batch_of(17, 8, 41)), atol=1e-4)
    assert len(replays) == (max_num_seqs > 1)


def test_a_step_that_fits_no_graph_runs_eagerly(graphed):
    model, _, replays = graphed(PROGRAM, max_num_seqs=1)
    for batch in [
        Batch.of([ScheduledChunk([1, 2], 0, [0], True)]),
        Batch.of([ScheduledChunk([1], 0, [block], True) for block in range(2)]),
        Batch.of([ScheduledChunk([1], 0, range(9), True)]),
    ]:
        assert np.isfinite(model.forward(batch)).all()
    assert not replays


@pytest.mark.parametrize("split", [Split(tensor=2), Split(copies=2)], ids=["tensor", "context"])
def test_a_split_model_has_a_graph_between_each_two_exchanges(graphed, split):
    """The test stands in for the other ranks, and gives both models the same rows."""
    program = shard_of(
        random_decoder(replace(SMALL, num_kv_heads=2), "float32"), split, split.coords(0)
    )
    (ours, _, replays), (theirs, _) = graphed(program), make(ReferenceModel, 1, "float32", program)
    exchanges = [(n, op) for n, op in enumerate(program.ops) if isinstance(op, ops.Exchange)]
    seeded = torch.Generator().manual_seed(0)
    for position in range(2):
        chunks = [ScheduledChunk([block + position], position, [block], True) for block in range(3)]
        batch, start = Batch.of(chunks), 0
        for model in ours, theirs:
            model.begin(batch.for_context_rank(0, 2, 16, 0) if split.copies > 1 else batch)
        for index, op in exchanges:
            for model in ours, theirs:
                model.run(range(start, index))
            start = index + 1
            for value in op.inputs:
                with ours.editing(value) as actual, theirs.editing(value) as expected:
                    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)
                    actual.copy_(expected.normal_(generator=seeded))
        for model in ours, theirs:
            model.run(range(start, len(program.ops)))
        np.testing.assert_allclose(ours.output(), theirs.output(), atol=1e-4)
    num_before = sum(index < program.first_logit_op for index, _ in exchanges)
    assert len(replays) == 2 * (num_before + 1) > 2


def test_no_garbage_is_collected_during_a_capture(build):
    model, memory = build(PROGRAM, max_num_seqs=1, max_graph_rows=1)
    was_enabled = []
    model.attach(memory, lambda _: was_enabled.append(gc.isenabled()))
    assert was_enabled == [False]
    assert gc.isenabled()


@pytest.mark.parametrize("most", [1, 3, 64, 100, 256])
def test_every_batch_has_a_size_under_twice_its_own(most):
    sizes = graphs.padded_sizes(most)
    assert max(sizes) == most
    assert all(any(rows <= size < 2 * rows for size in sizes) for rows in range(1, most + 1))
