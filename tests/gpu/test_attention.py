"""The plan that divides attention among programs, and the kernel on contexts that it splits."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton.kernels import reference
from baton.kernels.device_memory import DeviceMemory, layers_of
from baton.kernels.kv_cache import LayerCache
from baton.kernels.layout import KvLayer, KvLayout
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.triton import torch_fallbacks
from baton.kernels.triton.attention import flash, paged
from baton.kernels.triton.attention.plan import MAX_SHORT_ROWS, Split, Tiling, plan_attention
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
    tilings_of = paged.tilings_of

    def eager_to_split(*shape):
        return [each._replace(num_wanted=8, least_split=64) for each in tilings_of(*shape)]

    monkeypatch.setattr(paged, "tilings_of", eager_to_split)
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
    for attend in paged.attend, torch_fallbacks.attend:
        outs = torch.full_like(queries, torch.nan), torch.full_like(queries[..., 0], torch.nan)
        attend(AttentionWork(queries, pool, layer.head_dim**-0.5, window, sinks, *outs), metadata)
        results.append(outs)
    torch.testing.assert_close(*results, rtol=0, atol=5e-3)


@pytest.fixture
def flash_calls(device, monkeypatch):
    """The rows of each call. A CPU has no such op, so there the reference stands in."""

    def on_cpu(queries, keys, values, scale):
        q, k, v = (each[0].transpose(0, 1).float() for each in (queries, keys, values))
        is_hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(1 + len(k) - len(q))
        found = reference.attend(q * scale, k, v, is_hidden, None)
        return [each.transpose(0, 1)[None] for each in found]

    def counted(queries, *others):
        calls.append(queries.shape[2])
        return real(queries, *others)

    calls, real = [], flash._flash if device.type == "cuda" else on_cpu
    monkeypatch.setattr(flash, "_flash", counted)
    monkeypatch.setattr(flash, "_LEAST_MEAN_ROWS", 36)
    return calls


@pytest.mark.parametrize(("most_bytes", "expected"), [(1 << 20, [40, 35]), (9000, [])])
def test_flash_attention_takes_the_long_chunks_and_gives_the_same(
    device, monkeypatch, flash_calls, most_bytes, expected
):
    monkeypatch.setattr(flash, "MAX_GATHERED_BYTES", most_bytes)
    torch.manual_seed(0)
    memory = DeviceMemory(KvLayout((KvLayer(2, 16),) * 2, 16, "float16", False), 12, device)
    pool = layers_of(memory)[1].normal_()
    pool[3, :, :, 4 * 16 :] = torch.nan  # What follows the last position.
    chunks = (40, 60, [9, 2, 7, 0, 5, 1, 3]), (1, 20, [4, 6]), (35, 0, [11, 8, 10])
    batch = Batch.of([ScheduledChunk([0] * n, start, blocks, True) for n, start, blocks in chunks])
    tilings = paged.tilings_of(4, 2, 16, 0, pool.dtype, device)
    metadata = MetadataBuilder(device, 0, tilings).build(batch)
    queries, results = torch.randn(76, 4, 16, dtype=torch.bfloat16, device=device), []
    for attend in partial(flash.attend, [(4, 2, 16)]), torch_fallbacks.attend:
        outs = torch.full_like(queries, torch.nan), torch.full((76, 4), torch.nan, device=device)
        attend(AttentionWork(queries, pool, 0.25, 0, None, *outs), metadata)
        results.append(outs)
    torch.testing.assert_close(*results, rtol=0, atol=0.03)
    assert flash_calls == expected


@pytest.mark.parametrize(
    ("theirs_s", "factor", "is_chosen"), [(1, 1, True), (2, 1, False), (1, 1.1, False)]
)
def test_flash_attention_is_chosen_only_if_it_is_faster_and_right(
    device, monkeypatch, flash_calls, theirs_s, factor, is_chosen
):
    def seconds(attend, work, metadata):
        attend(work, metadata)
        work.gathered.mul_(1 if attend is paged.attend else factor)
        return 2 if attend is paged.attend else theirs_s

    monkeypatch.setattr(flash, "_TRIAL_ROWS", 48)
    monkeypatch.setattr(flash, "_seconds", seconds)
    assert flash.is_faster((2, 1, 16), torch.bfloat16, "float16", device) == is_chosen
    assert flash_calls == [48]
