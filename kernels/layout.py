"""The memory layout of KV blocks, which all back ends and transports share."""

import mmap
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from baton.kernels.spec import DTYPES, ModelSpec
from baton.kernels.split import RankCoords, Split

LAYOUT_VERSION = 1

# Attention loads whole vectors, so it may read up to one vector past the last block.
_SLACK_BYTES = 64


@dataclass(frozen=True, slots=True)
class KvLayout:
    """A block is one piece of memory, `[layer][kv head][K, V]`.

    K is `[head_dim][block_size]`, so that one vector scores neighbouring positions.
    V is `[block_size][head_dim]`.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    dtype: str

    @classmethod
    def of(cls, spec: ModelSpec, block_size: int, dtype: str) -> Self:
        return cls(spec.num_layers, spec.num_kv_heads, spec.head_dim, block_size, dtype)

    def can_split(self, split: Split) -> bool:
        is_even = self.num_kv_heads % split.tensor == 0 or split.tensor % self.num_kv_heads == 0
        return is_even and split.pipeline <= self.num_layers

    def shard(self, split: Split, coords: RankCoords) -> "KvLayout":
        """The layout of the layers and heads that one rank holds."""
        layers = split.layers(coords.pp_rank, self.num_layers)
        heads = split.heads(coords.tp_rank, self.num_kv_heads)
        return replace(self, num_layers=len(layers), num_kv_heads=len(heads))

    @property
    def token_bytes(self) -> int:
        return self.num_layers * self.num_kv_heads * 2 * self.head_dim * DTYPES[self.dtype].itemsize

    @property
    def block_bytes(self) -> int:
        return self.token_bytes * self.block_size

    @property
    def signature(self) -> str:
        """A string that is equal for two workers exactly when their blocks have the same shape."""
        return f"v{LAYOUT_VERSION}:{self.num_layers}x{self.num_kv_heads}x{self.head_dim}"


class BlockMemory(Protocol):
    """A rank's blocks, on the host or on a device."""

    layout: KvLayout
    num_blocks: int


class KvMemory:
    """KV blocks in host memory. A page takes no memory until it is first written."""

    def __init__(self, layout: KvLayout, num_blocks: int) -> None:
        self.layout = layout
        self.num_blocks = num_blocks
        num_bytes = num_blocks * layout.block_bytes
        self.bytes = map_zeros(num_bytes + _SLACK_BYTES)[:num_bytes]


def map_zeros(num_bytes: int) -> NDArray[np.uint8]:
    """Map page-aligned zeros, in huge pages if possible, which speed up streaming reads."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
