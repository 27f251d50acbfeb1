"""How a kernel finds the numbers of a state or a log, whose pages are scattered over the pool."""

import triton
import triton.language as tl

from baton.kernels.triton.batch_metadata import ChunkState
from baton.kernels.triton.operands import StatePool

_NUM_FIELDS = tl.constexpr(len(ChunkState._fields))


@triton.jit
def chunk_state(states, chunk):
    """The fields of a `ChunkState`."""
    at = states + chunk * _NUM_FIELDS
    return (
        tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def locate(pool, pages, numbers, is_real, PAGE: tl.constexpr):
    """Pointers to numbers of a state or a log. A page may end anywhere among them."""
    return pool + tl.load(pages + numbers // PAGE, is_real, 0).to(tl.int64) * PAGE + numbers % PAGE


@triton.jit
def read(pool, pages, numbers, is_real, PAGE: tl.constexpr):
    return tl.load(locate(pool, pages, numbers, is_real, PAGE), is_real, 0.0)


@triton.jit
def write(pool, pages, numbers, values, is_real, PAGE: tl.constexpr):
    tl.store(locate(pool, pages, numbers, is_real, PAGE), values, is_real)


def pool_arguments(pool: StatePool, layer: int) -> tuple[object, ...]:
    """A kernel's `pool, state_start, log_start, PAGE, LOG_ROW`."""
    layout = pool.memory.layout
    starts = layout.state_offsets[layer], layout.log_offsets[layer]
    return pool.floats, *starts, layout.block_bytes // 4, layout.log_offsets[-1]
