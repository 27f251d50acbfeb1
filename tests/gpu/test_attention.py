"""The plan that divides attention among programs, and the kernel on contexts that it splits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.kernels.device_memory import DeviceMemory, layers_of
from baton.kernels.kv_cache import LayerCache
from baton.kernels.layout import KvLayer, KvLayout
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.triton import attention, torch_fallbacks
from baton.kernels.triton.attention_plan import MAX_SHORT_ROWS, Split, Tiling, plan_attention
from baton.kernels.triton.batch_metadata import MetadataBuilder
from baton.kernels.triton.operands import AttentionWork

SIZES = st.one_of(st.just(1), st.integers(1, 200))
CHUNKS = st.lists(st.tuples(SIZES, st.integers(0, 200_000)), min_size=1, max_size=40)
TILINGS = st.builds(
    Tiling,
    st.booleans(),
    st.integers(1, 128),
    st.sampled_from([0, 128]),
    st.integers(1, 600),
    st.sampled_from([64, 512]),
)


def plan(tiling, chunks):
    """Each chunk is a number of rows and a start."""
    counts = np.int32([count for count, _ in chunks])
    ends = np.concatenate([np.arange(start + 1, start + count + 1) for count, start in chunks])
    found = plan_attention(tiling, counts.cumsum() - counts, counts, ends)
    return ([Split(*entry) for entry in entries.tolist()] for entries in found)


@given(TILINGS, CHUNKS)
def test_each_row_has_each_of_its_splits_once_and_all_fit_a_graphs_lists(tiling, chunks):
    splits, merges = plan(tiling, chunks)
    is_own = [(n > MAX_SHORT_ROWS) == tiling.is_long for n, _ in chunks for _ in range(n)]
    by_row = {row: [] for row, own in enumerate(is_own) if own}
    for each in splits:
        for row in range(each.first_row, each.first_row + each.num_rows):
            by_row[row].append(each)
    for own in by_row.values():
        assert [each.number for each in own] == [*range(own[0].num_splits)]
        assert (own[0] in merges) == (len(own) > 1)
        assert len(own) == 1 or [each.slot - own[0].slot for each in own] == [*range(len(own))]
    slots = [each.slot for each in splits if each.num_splits > 1]
    assert len(set(slots)) == len(slots)
    assert all(0 <= slot < 2 * tiling.num_wanted for slot in slots)
    shape = len(is_own), len(is_own) == len(chunks)
    assert len(splits) <= tiling.most_splits(*shape)
    assert len(merges) <= tiling.most_merges(*shape)


def test_splits_follow_the_lengths_of_the_contexts():
    tiling = Tiling(False, 4, 0, 66, 64)

    def counts(*starts):
        splits, _ = plan(tiling, [(1, start) for start in starts])
        return [n for _, n in sorted({(each.first_row, each.num_splits) for each in splits})]

    assert counts(50) == [1]
    assert counts(1023) == [16]
    assert counts(*[999] * 256) == [1] * 256
    assert counts(99_999, *[999] * 100) == [33] + [1] * 100


@pytest.mark.parametrize("kv_dtype", ["float16", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("window", [0, 300])
def test_split_contexts_give_what_whole_ones_do(device, monkeypatch, kv_dtype, window):
    is_gpu = device.type == "cuda"
    num_heads, layer = (32, KvLayer(8, 128)) if is_gpu else (2, KvLayer(1, 16))
    tilings_of = attention.tilings_of

    def eager_to_split(*shape):
        return [each._replace(num_wanted=8, least_split=64) for each in tilings_of(*shape)]

    monkeypatch.setattr(attention, "tilings_of", eager_to_split)
    rng, scale = np.random.default_rng(0), 10 if is_gpu else 1
    pool = layers_of(DeviceMemory(KvLayout((layer,), 16, kv_dtype, False), 500, device))[0]
    places = torch.arange(8000, device=device)

    def normal(*shape):
        return torch.tensor(rng.standard_normal(shape, np.float32), device=device)

    LayerCache(pool, layer.head_dim, False).write(
        places // 16, places % 16, *normal(2, 8000, *layer)
    )
    spans = (1, 450 * scale), (40, 400 * scale), (1, 0), (11, 333 * scale), (1, 20)
    batch = Batch.of([ScheduledChunk([0] * n, at, rng.permutation(500), True) for n, at in spans])
    tilings = eager_to_split(num_heads, *layer, window, pool.dtype, device)
    metadata = MetadataBuilder(device, window, tilings).build(batch)
    assert all(len(merges) for _, merges in metadata.attention.values())
    queries, sinks, results = normal(54, num_heads, layer.head_dim), normal(num_heads), []
    for attend in attention.attend, torch_fallbacks.attend:
        outs = torch.full_like(queries, torch.nan), torch.full_like(queries[..., 0], torch.nan)
        attend(AttentionWork(queries, pool, layer.head_dim**-0.5, window, sinks, *outs), metadata)
        results.append(outs)
    torch.testing.assert_close(*results, rtol=0, atol=5e-3)
