"""The tensors of one matrix, which may be an expert's part of tensors that hold a whole stack."""

import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from baton.engine.formats.tensor_index import StoredTensor, TensorIndex
from baton.kernels.dtypes import Floats, Tensor
from baton.runtime.errors import ModelError

Block = tuple[int, int]  # How many outputs and inputs share a scale.
Loaded = TypeVar("Loaded")
_LOADING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Grid:
    """A number, such as a scale, for each block of a matrix. The last blocks may be partial."""

    block: Block
    read: Callable[[slice], Tensor]  # Takes rows of blocks.

    def at(self, rows: range, columns: Tensor) -> Floats:
        """The number for each of these weights."""
        height, width = self.block
        blocks = np.arange(rows.start, rows.stop) // height
        first = int(blocks[0])
        values = np.asarray(self.read(slice(first, int(blocks[-1]) + 1)), np.float32)
        return values.take(columns // width, axis=1)[blocks - first]


@dataclass(frozen=True, slots=True)
class StoredLayer:
    tensors: TensorIndex
    name: str
    shape: tuple[int, int]  # Outputs and inputs.
    is_transposed: bool = False  # Whether it is stored as [inputs, outputs].
    stack_size: int | None = None
    index: int = 0
    keeps_fp8: bool = False  # Whether the kernels can multiply the layout `FP8`.

    @property
    def weight(self) -> str:
        """The name of the main tensor. Most formats add endings to it to name the others."""
        is_bare = self.stack_size and self.name in self.tensors
        return self.name if is_bare else f"{self.name}.weight"

    def find(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[str]
    ) -> StoredTensor:
        """As `TensorIndex.find`, but of a stack this gives the layer's own part."""
        if self.stack_size is None:
            return self.tensors.find(name, shape, dtypes)
        shape = shape or self.tensors.find(name, None, dtypes).shape[1:]
        return self.tensors.find(name, (self.stack_size, *shape), dtypes).item(self.index)

    def rows(self, dtypes: Collection[str]) -> Callable[[slice], Tensor]:
        """Reads the main tensor with a row for each output, however it is stored."""
        if not self.is_transposed:
            return self.find(self.weight, self.shape, dtypes).rows
        load = self.find(self.weight, self.shape[::-1], dtypes).whole
        return lambda rows: kept_between_slabs(load, rows.stop >= self.shape[0])[:, rows].T

    def grid(self, name: str, blocks: Iterable[Block], dtypes: Collection[str]) -> Grid:
        """Find a tensor that has a number for each block. Its shape tells which of `blocks`."""
        tensor, (outputs, inputs) = self.find(name, None, dtypes), self.shape
        is_plain = len(tensor.shape) == 2 and not self.is_transposed
        shape = (*tensor.shape, 1) if len(tensor.shape) == 1 else tensor.shape
        shape = tensor.shape[::-1] if len(tensor.shape) == 2 and not is_plain else shape
        clipped = {(min(height, outputs), min(width, inputs)) for height, width in blocks}
        shapes = {each: (-(-outputs // each[0]), -(-inputs // each[1])) for each in sorted(clipped)}
        fitting = [block for block in shapes if shapes[block] == shape]
        if len(fitting) != 1:
            implied = " or ".join(str(list(each)) for each in shapes.values())
            raise ModelError(
                f"{name} in {tensor.file} is {list(tensor.shape)}, but the config implies "
                f"{implied}, and exactly one must fit; use the config that came with these weights"
            )
        if is_plain:
            return Grid(fitting[0], tensor.rows)
        return Grid(fitting[0], lambda rows: tensor.whole().T.reshape(shape)[rows])

    def ignore_activation_scales(self) -> None:
        """These say how to round a layer's inputs, which the kernels do more finely, if at all."""
        endings = ".input_scale", ".input_zero_point", ".activation_scale", "_activation_scale"
        self.tensors.ignore(*(self.name + ending for ending in endings))


def kept_between_slabs(load: Callable[[], Loaded], is_last: bool) -> Loaded:
    """Call `load` once for all slabs of a matrix whose every slab needs all of a stored tensor."""
    with _LOADING:  # A GPU's slabs are read on several threads.
        loaded: Loaded = _cached(load)
        if is_last:
            _cached.cache_clear()
    return loaded


@lru_cache(1)
def _cached(load: Callable[[], Any]) -> Any:
    return load()


def nibbles(octets: Tensor) -> Tensor:
    """Split each byte along the last axis in two, with its low four bits first."""
    pairs = octets.astype("<u2")
    return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
