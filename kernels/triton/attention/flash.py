"""PyTorch's FlashAttention for a step's long chunks. It reads no pages, so KV is gathered first.

Which of the two kernels is faster depends on the card and the heads, so a worker times both.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from baton.kernels.device_memory import DeviceMemory, layers_of
from baton.kernels.kv_cache import block_size_of
from baton.kernels.layout import KvLayer, KvLayout
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.triton.attention import paged
from baton.kernels.triton.attention.plan import MAX_SHORT_ROWS
from baton.kernels.triton.batch_metadata import BatchMetadata, MetadataBuilder
from baton.kernels.triton.operands import AttentionWork

Attend = Callable[[AttentionWork, BatchMetadata], None]
Heads = tuple[int, int, int]  # Query heads, KV heads and their size.

MAX_GATHERED_BYTES = 256 << 20  # It is held twice while its type is converted.
_LEAST_MEAN_ROWS = 512  # Each chunk takes several launches.
_TRIAL_ROWS, _TRIAL_REPEATS = 2048, 5
_LEAST_GAIN, _TOLERANCE = 1.1, 0.02


def attend(faster_for: Collection[Heads], work: AttentionWork, metadata: BatchMetadata) -> None:
    """Like `paged.attend`. A graph's metadata has no chunks, so graphs never come here."""
    batch, pool, (_, num_heads, head_dim) = metadata.batch, work.pool, work.queries.shape
    counts, block_size = np.diff(batch.row_starts), block_size_of(pool, head_dim)
    (chunks,) = np.nonzero(counts > MAX_SHORT_ROWS)
    is_plain = not work.window and work.sinks is None and batch.held is None
    is_plain &= (num_heads, pool.shape[1], head_dim) in faster_for
    if not (is_plain and len(chunks) and counts[chunks].mean() >= _LEAST_MEAN_ROWS):
        return paged.attend(work, metadata)
    lengths = batch.positions[batch.row_starts[chunks + 1] - 1] + 1
    if lengths.max() // block_size * pool[0].nbytes > MAX_GATHERED_BYTES:
        return paged.attend(work, metadata)
    paged.attend(work, metadata, skips_long=True)
    for chunk, length in zip(chunks.tolist(), lengths.tolist(), strict=True):
        rows = slice(*batch.row_starts[chunk : chunk + 2].tolist())
        blocks = metadata.blocks[int(batch.block_starts[chunk]) :][: -(-length // block_size)]
        by_block = torch.unflatten(pool.index_select(0, blocks), 3, (block_size, head_dim))
        kv = work.queries.new_empty(2, len(blocks), block_size, pool.shape[1], head_dim)
        keys, values = kv.copy_(by_block.permute(2, 0, 3, 1, 4)).flatten(1, 2)[:, :length]
        q, k, v = (x.transpose(0, 1)[None] for x in (work.queries[rows], keys, values))
        found = _flash(q, k, v, work.scale)
        work.gathered[rows], work.log_sums[rows] = (each[0].transpose(0, 1) for each in found)
    return None


def _flash(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unlike in `scaled_dot_product_attention`, the queries are those of the last positions."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    gathered, log_sums, *_ = flash(queries, keys, values, is_causal=True, scale=scale)
    return gathered, log_sums


def is_faster(heads: Heads, dtype: torch.dtype, kv_dtype: str, device: torch.device) -> bool:
    """Whether it runs here, matches our kernel, and beats it on a prompt's second chunk."""
    if kv_dtype not in ("float16", "bfloat16") or dtype == torch.float32:
        return False
    (num_heads, *layer), num_blocks = heads, 2 * _TRIAL_ROWS // 16 + 1
    layout = KvLayout((KvLayer(*layer),), 16, kv_dtype, has_transposed_keys=False)
    pool = layers_of(DeviceMemory(layout, num_blocks, device))[0].normal_()
    chunk = ScheduledChunk([0] * _TRIAL_ROWS, _TRIAL_ROWS + 3, range(num_blocks)[::-1], True)
    tilings = paged.tilings_of(*heads, 0, pool.dtype, device)
    metadata = MetadataBuilder(device, 0, tilings).build(Batch.of([chunk]))
    queries = torch.randn(_TRIAL_ROWS, num_heads, layer[1], dtype=dtype, device=device)
    outs = torch.zeros_like(queries), torch.zeros(queries.shape[:2], device=device)
    ours = AttentionWork(queries, pool, layer[1] ** -0.5, 0, None, *outs)
    theirs = replace(ours, gathered=torch.zeros_like(queries))
    try:
        theirs_s = _seconds(partial(attend, [heads]), theirs, metadata)
    except (RuntimeError, NotImplementedError):  # This card or this size of head lacks it.
        return False
    ours_s = _seconds(paged.attend, ours, metadata)
    gap = torch.dist(theirs.gathered.float(), ours.gathered.float())
    return ours_s > _LEAST_GAIN * theirs_s and bool(gap < _TOLERANCE * ours.gathered.float().norm())


def _seconds(attend: Attend, work: AttentionWork, metadata: BatchMetadata) -> float:
    best_s = math.inf
    for _ in range(_TRIAL_REPEATS):
        began_s = time.perf_counter()
        for _ in range(2):  # The second is launched while the first runs, as in a step.
            attend(work, metadata)
        work.log_sums[0, 0].item()  # This waits for the device.
        best_s = min(best_s, time.perf_counter() - began_s)
    return best_s
