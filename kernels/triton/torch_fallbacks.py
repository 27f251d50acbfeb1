"""Each Triton kernel in plain PyTorch, to check it at start-up and to replace it if it fails."""

from itertools import groupby

import torch
from torch.nn import functional

from baton.kernels.dtypes import Activation
from baton.kernels.reference import ACTIVATIONS
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.operands import Attention, CodedMatrix, DeviceNorm, HeadOptions

# These bound a fallback's memory, whatever the size of the model or the context.
_SLAB_WEIGHTS = 1 << 24
_SLAB_SCORES = 1 << 24


def _normed(x: torch.Tensor, norm: DeviceNorm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.is_centered:
        x = functional.layer_norm(x, norm.weight.shape, norm.weight, eps=norm.eps)
    else:
        x = functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return x if norm.bias is None else x + norm.bias


def normalize(
    residual: torch.Tensor, update: torch.Tensor | None, norm: DeviceNorm | None, dtype: torch.dtype
) -> torch.Tensor:
    if update is not None:
        residual += update
    return _normed(residual, norm).to(dtype)


def activate(inputs: torch.Tensor, kind: Activation, is_gated: bool) -> torch.Tensor:
    if not is_gated:
        return ACTIVATIONS[kind](inputs)
    gate, up = inputs.float().chunk(2, dim=1)
    return (ACTIVATIONS[kind](gate) * up).to(inputs.dtype)


def _keys_and_values(pool: torch.Tensor, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as [block, slot, kv head, head_dim]."""
    keys = torch.unflatten(pool[:, :, 0], -1, (head_dim, -1)).permute(0, 3, 1, 2)
    return keys, torch.unflatten(pool[:, :, 1], -1, (-1, head_dim)).permute(0, 2, 1, 3)


def write_kv(
    qkv: torch.Tensor, options: HeadOptions, pool: torch.Tensor, metadata: BatchMetadata
) -> torch.Tensor:
    def rotated(x: torch.Tensor) -> torch.Tensor:
        if options.frequencies is None:
            return x
        angles = metadata.positions[:, None, None] * options.frequencies
        (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1) * options.rope_scale

    def stored(x: torch.Tensor) -> torch.Tensor:
        largest = torch.finfo(pool.dtype).max
        return x.clamp(-largest, largest).to(pool.dtype)

    heads, count = qkv.float().view(len(qkv), -1, options.head_dim), pool.shape[1]
    queries, keys, values = heads.tensor_split([-2 * count, -count], dim=1)
    rows, block_size = metadata.writes.nonzero()[:, 0], pool.shape[3] // options.head_dim
    places = metadata.ends[rows] - 1
    at = metadata.blocks[metadata.tables[rows] + places // block_size], places % block_size
    key_pool, value_pool = _keys_and_values(pool, options.head_dim)
    key_pool[at] = stored(rotated(_normed(keys, options.key_norm)))[rows]
    value_pool[at] = stored(values)[rows]
    return stored(rotated(_normed(queries, options.query_norm))).contiguous()


def prefill(work: Attention, metadata: BatchMetadata) -> None:
    _attend(work, metadata, metadata.prefill_tiles)


def decode(work: Attention, metadata: BatchMetadata) -> None:
    _attend(work, metadata, metadata.decode_tiles)


def _attend(work: Attention, metadata: BatchMetadata, tiles: torch.Tensor) -> None:
    _, num_heads, head_dim = work.queries.shape
    ends, tables = metadata.ends.tolist(), metadata.tables.tolist()
    caches = _keys_and_values(work.pool, head_dim)
    _, block_size, num_kv_heads, _ = caches[0].shape
    # Neighbouring tiles of one sequence gather its blocks once.
    for table, group in groupby(tiles.tolist(), lambda tile: tables[tile[0]]):
        own = list(group)
        end = max(ends[first + count - 1] for first, count in own)
        blocks = metadata.blocks[table : table - (-end // block_size)]
        keys, values = (cache[blocks].flatten(0, 1)[:end].float() for cache in caches)
        places = torch.arange(end, device=keys.device)
        step = max(_SLAB_SCORES // (num_heads * max(end, 1)), 1)
        for rows in (slice(r, min(r + step, f + n)) for f, n in own for r in range(f, f + n, step)):
            is_hidden = places >= metadata.ends[rows, None]
            if work.has_window:
                is_hidden |= places < metadata.begins[rows, None]
            is_hidden = is_hidden[:, None, None]
            queries = torch.unflatten(work.queries[rows].float(), 1, (num_kv_heads, -1))
            scores = torch.einsum("rkgd,pkd->rkgp", queries * head_dim**-0.5, keys)
            scores = scores.masked_fill(is_hidden, -torch.inf)
            weights = scores.softmax(-1).masked_fill(is_hidden, 0)
            work.gathered[rows] = torch.einsum("rkgp,pkd->rkgd", weights, values).flatten(1, 2)
            work.log_sums[rows] = scores.logsumexp(-1).flatten(1)


def multiply(inputs: torch.Tensor, matrix: CodedMatrix, bias: torch.Tensor | None) -> torch.Tensor:
    step = max(_SLAB_WEIGHTS // matrix.width, 1)
    slabs = (matrix.floats(slice(at, at + step)) for at in range(0, len(matrix.codes), step))
    out = torch.cat([functional.linear(inputs, slab.to(inputs.dtype)) for slab in slabs], dim=1)
    return out if bias is None else out + bias
