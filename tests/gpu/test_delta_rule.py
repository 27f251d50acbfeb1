"""The delta rule on long chunks, which it takes tile by tile, against the row-by-row reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.layout import KvLayer, KvLayout, StateLayer
from baton.kernels.model import Batch, ScheduledChunk, StateAccess
from baton.kernels.pages import PageCounts
from baton.kernels.triton import recurrence, torch_fallbacks
from baton.kernels.triton.batch_metadata import MetadataBuilder, StepShape
from baton.kernels.triton.operands import DeltaRuleWork, StatePool

# For a row's error, as a share of its length. Each is a few roundings in its type.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 1.5e-2}


class Layer:
    """A layer and its reference, each with a pool of NaN in which it follows another layer."""

    def __init__(self, device, dtype, num_key_heads, key_dim, value_dim, kv_dim):
        count, self._device, self._dtype = 2 * num_key_heads, device, dtype
        keys, gates = ops.Value(num_key_heads * key_dim, key_dim), ops.Value(count, 1)
        values = ops.Value(count * value_dim, value_dim)
        # The first head remembers thousands of rows, and the last forgets all at some rows.
        rates = np.geomspace(1e-3, 200, count, dtype=np.float32)
        self.op = ops.DeltaRule(values, 1, keys, keys, values, gates, gates, rates, -1 - rates / 40)
        states = StateLayer(3, value_dim, 1, 0), StateLayer(*self.op.state_shape, 0)
        layout = KvLayout((KvLayer(1, kv_dim),), 16, "float16", states=states)
        self.counts = PageCounts.of(layout)
        num_pages = 9 * self.counts.state + 4 * self.counts.log_row
        self._free = np.random.default_rng(0).permutation(num_pages).tolist()
        self._pools = [StatePool(DeviceMemory(layout, num_pages, device)) for _ in range(2)]
        for pool in self._pools:
            pool.floats.fill_(torch.nan)
        self._seeded = torch.Generator().manual_seed(0)

    def take(self, count):
        return [self._free.pop() for _ in range(count)]

    def check(self, *chunks, shape=None):
        batch = Batch.of(chunks)
        builder, num_rows = MetadataBuilder(self._device, has_state=True), len(batch.tokens)
        rows = self._rows(shape.num_rows if shape else num_rows)
        weights = self.op.decay_rates, self.op.decay_biases
        weights = [torch.from_numpy(each).to(self._device) for each in weights]
        work, metadata = (
            DeltaRuleWork(self.op, rows, *weights, self._pools[0]),
            builder.build(batch, shape),
        )
        found = recurrence.apply_delta_rule(work, metadata, torch.float32)[:num_rows]
        work = replace(work, inputs=[each[:num_rows] for each in rows], pool=self._pools[1])
        expected = torch_fallbacks.apply_delta_rule(work, metadata, torch.float32)
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        tolerance = TOLERANCES[self._dtype]
        assert errors.max() < tolerance
        pools = (pool.floats for pool in self._pools)
        torch.testing.assert_close(*pools, rtol=tolerance, atol=tolerance, equal_nan=True)

    def _rows(self, count):
        """Queries and keys have much in common, as a real model's do."""
        shapes = [(count, x.num_heads, x.head_dim) for x in self.op.inputs]
        q, k, v, *gates = (torch.randn(shape, generator=self._seeded) for shape in shapes)
        q, k = (torch.nn.functional.normalize(each + 1, dim=2) for each in (q, k))
        rows = q, k, v, *(3 * each for each in gates)
        return [each.flatten(1).to(self._device, getattr(torch, self._dtype)) for each in rows]


def chunk(start, end, *access):
    return ScheduledChunk([0] * (end - start), start, [0], False, state=StateAccess(*access))


def save_fork_and_replay(layer):
    own, other, early, inside, at_edge, replayed, at_start, short = (
        layer.take(layer.counts.state) for _ in range(8)
    )
    log = layer.take(4 * layer.counts.log_row)
    layer.check(
        chunk(0, 3, (), [(3, short)]),
        chunk(0, 103, (), [(1, early), (21, inside), (64, at_edge), (100, own)], log),
    )
    layer.check(
        chunk(103, 173, own, [(101, replayed), (103, at_start), (169, own)], log, 3),
        chunk(3, 4, short, [(4, short)]),
        chunk(21, 53, inside, [(53, other)]),
        chunk(64, 97, at_edge, []),
        shape=StepShape(140, 10, False),
    )
    layer.check(chunk(171, 173, own, [(173, own)], log, 2))


# Pages of 48 numbers end within rows of 20, and between rows of 16.
@pytest.mark.parametrize(("dtype", "value_dim"), [("float32", 20), ("float16", 16)])
def test_a_long_chunk_is_saved_forked_and_replayed_at_any_row(device, dtype, value_dim):
    save_fork_and_replay(Layer(device, dtype, 1, 12, value_dim, kv_dim=3))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_errors_do_not_grow_over_a_long_prompt_of_qwens_size(device, dtype):
    if device.type != "cuda":
        pytest.skip("the interpreter would take minutes")
    layer = Layer(device, dtype, 16, 128, 128, kv_dim=8192)
    save_fork_and_replay(layer)
    state = layer.take(layer.counts.state)
    for start in range(0, 8192, 2048):
        layer.check(chunk(start, start + 2048, state if start else (), [(start + 2048, state)]))
