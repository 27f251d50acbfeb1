"""The memory layout of KV blocks and of states, which all back ends and transports share.

A pool is an array of pages of `block_bytes` each. A block takes one page. The sliding-window layers
of a block, a recurrent state and a state's log each take several, which need not be adjacent.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from baton.kernels.dtypes import DTYPES
from baton.kernels.split import RankCoords, Split

LAYOUT_VERSION = 1

Pages = Sequence[int]

# Attention loads whole vectors, so it may read up to one vector past the last block.
_SLACK_BYTES = 64
SCALE_BYTES = 4  # In an int8 cache, each key and each value has one fp32 scale.


def hadamard_size(head_dim: int) -> int:
    """The largest power of two that divides `head_dim`."""
    return head_dim & -head_dim


class KvLayer(NamedTuple):
    num_kv_heads: int
    head_dim: int

    def can_split(self, num_ranks: int) -> bool:
        return self.num_kv_heads % num_ranks == 0 or num_ranks % self.num_kv_heads == 0


class StateLayer(NamedTuple):
    """Sizes are in fp32 numbers. Ranks divide its heads as they do KV heads."""

    num_heads: int
    head_size: int
    log_size: int  # What a head keeps of one row, in order to replay it.
    kv_layer: int  # It is in the same pipeline stage as this one.

    def can_split(self, num_ranks: int) -> bool:
        return self.num_heads % num_ranks == 0 or num_ranks % self.num_heads == 0


class LayerPlace(NamedTuple):
    table: int  # 0 is the block itself. Table `n` has page `n - 1` of each window block.
    offset: int  # In bytes, within that page.


@dataclass(frozen=True)
class KvLayout:
    """A block is one piece of memory, `[layer][kv head][K, V]`. Layers may differ in shape.

    K and V are `[block_size][head_dim]`. With `has_transposed_keys`, as the native kernels need, K
    is `[head_dim][block_size]`, so that one vector scores neighbouring positions.

    With int8, K and V are each followed by `[block_size]` scales, and a number is its code times
    its token's scale. A few channels of a key are often far larger than the rest, so keys are
    rotated first: each `hadamard_size` numbers are divided by that size, and multiplied by the
    Hadamard matrix. Queries that are multiplied by the same matrix give the same scores.

    The `windowed` layers are left out of the block, so that a sequence can drop them once they are
    behind its window. They form a window block, with as many whole layers in each page as fit.

    A state is `[layer][head][head_size]` in fp32, and a log is `[row][layer][head][log_size]`. Both
    run on from the end of one page to the start of the next.
    """

    layers: tuple[KvLayer, ...]
    block_size: int
    dtype: str
    has_transposed_keys: bool = True
    states: tuple[StateLayer, ...] = ()
    windowed: frozenset[int] = frozenset()
    window_size: int = 0  # That of the `windowed` layers.

    @classmethod
    def uniform(
        cls, num_layers: int, num_kv_heads: int, head_dim: int, block_size: int, dtype: str
    ) -> Self:
        return cls((KvLayer(num_kv_heads, head_dim),) * num_layers, block_size, dtype)

    def can_split(self, split: Split) -> bool:
        is_even = all(layer.can_split(split.tensor) for layer in self.layers)
        is_even &= all(layer.can_split(split.tensor) for layer in self.states)
        has_whole_states = split.copies == 1 or not self.states
        return is_even and has_whole_states and split.pipeline <= len(self.layers)

    def shard(self, split: Split, coords: RankCoords) -> "KvLayout":
        """The layout of the layers and heads that one rank holds."""

        def own_heads(num_heads: int) -> int:
            return len(split.heads(coords.tp_rank, num_heads))

        own = split.layers(coords.pp_rank, len(self.layers))
        layers = (self.layers[n] for n in own)
        states = (each for each in self.states if each.kv_layer in own)
        return replace(
            self,
            layers=tuple(KvLayer(own_heads(heads), dim) for heads, dim in layers),
            states=tuple(
                StateLayer(own_heads(heads), size, log_size, kv_layer - own.start)
                for heads, size, log_size, kv_layer in states
            ),
            windowed=frozenset(n - own.start for n in self.windowed if n in own),
        )

    def head_bytes(self, layer: int) -> int:
        """The size of one head's K and V in a block."""
        dim = self.layers[layer].head_dim
        size = dim + SCALE_BYTES if self.dtype == "int8" else dim * DTYPES[self.dtype].itemsize
        return 2 * self.block_size * size

    def layer_bytes(self, layer: int) -> int:
        return self.layers[layer].num_kv_heads * self.head_bytes(layer)

    @cached_property
    def block_bytes(self) -> int:
        """The size of a page."""
        whole = sum(self.layer_bytes(n) for n in range(len(self.layers)) if n not in self.windowed)
        return max([whole, *map(self.layer_bytes, self.windowed)])

    @cached_property
    def places(self) -> tuple[LayerPlace, ...]:
        places, ends = [], [0]
        for layer in range(len(self.layers)):
            size = self.layer_bytes(layer)
            if layer in self.windowed and (len(ends) == 1 or ends[-1] + size > self.block_bytes):
                ends.append(0)
            table = len(ends) - 1 if layer in self.windowed else 0
            places.append(LayerPlace(table, ends[table]))
            ends[table] += size
        return tuple(places)

    @property
    def num_tables(self) -> int:
        return 1 + max((place.table for place in self.places), default=0)

    @cached_property
    def state_offsets(self) -> tuple[int, ...]:
        """The number at which each layer starts within a state, and then the state's size."""
        return tuple(accumulate((s.num_heads * s.head_size for s in self.states), initial=0))

    @cached_property
    def log_offsets(self) -> tuple[int, ...]:
        """Likewise within one row of a log."""
        return tuple(accumulate((s.num_heads * s.log_size for s in self.states), initial=0))

    @property
    def token_bytes(self) -> int:
        """What each token of a long sequence adds."""
        return self.block_bytes // self.block_size

    @property
    def signature(self) -> str:
        """A string that is equal for two workers exactly when their blocks have the same shape."""
        runs = (f"{len(list(run))}x{heads}x{dim}" for (heads, dim), run in groupby(self.layers))
        parts = [f"v{LAYOUT_VERSION}", "+".join(runs)]
        parts += ["keys-by-position"] * (not self.has_transposed_keys)
        parts += [f"{len(self.windowed)}-within-{self.window_size}"] * bool(self.windowed)
        parts += [f"state-of-{self.state_offsets[-1]}"] * bool(self.states)
        return ":".join(parts)


class BlockMemory(Protocol):
    """A rank's pages, on the host or on a device."""

    layout: KvLayout
    num_blocks: int


class KvMemory:
    """A pool in host memory. A page takes no memory until it is first written."""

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
