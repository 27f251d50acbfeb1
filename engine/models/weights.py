"""A model's weights under the names that transformers gives them, whatever the files call them."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from baton.engine.formats.checkpoint import Checkpoint
from baton.kernels.dtypes import DTYPES, Tensor
from baton.kernels.matrices import Linear, Matrix

HEAD = "lm_head"

# Keyed by a name without its base, its layer's prefix, and ".weight" or ".bias".
GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    HEAD: "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_PARTS = re.compile(r"(?:\w+\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class Weights(Protocol):
    """Each method checks the tensor's shape and type, and raises if it is missing."""

    is_gguf: bool

    def has(self, name: str) -> bool:
        """Whether there is a tensor of this name, or whose name goes on from it after a dot."""

    def vector(self, name: str, size: int) -> Tensor: ...

    def bias(self, name: str, size: int) -> Tensor | None:
        """`{name}.bias`, if the files have it."""

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        """`{name}.weight` and any bias. If `is_transposed`, it is saved as [inputs, outputs]."""

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool = False
    ) -> list[Linear]:
        """The matrices of several experts, from one tensor."""

    def heads(self, name: str, count: int, head_dim: int, inputs: int) -> Linear:
        """A `linear` that makes attention heads, with each head's rows in transformers' order."""

    def parts(self, name: str, sizes: Sequence[int], inputs: int, num_groups: int) -> list[Linear]:
        """The matrices that are fused in one, in which each group has its share of every part."""

    def taps(self, name: str, count: int, width: int) -> Tensor:
        """The weight of a convolution of each column, as [tap, column]."""

    def differ(self, first: str, second: str) -> bool:
        """Whether both matrices exist, with unequal values."""


class FolderWeights:
    is_gguf = False

    def __init__(self, checkpoint: Checkpoint, base: str = "", head: str = HEAD) -> None:
        self._checkpoint, self._base, self._head = checkpoint, base, head
        parts = [name.split(".") for name in checkpoint.tensors]
        self._stems = {".".join(each[: n + 1]) for each in parts for n in range(len(each))}

    def stored_name(self, name: str) -> str:
        return self._head if name == HEAD else self._base + name

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self._stems

    def vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.vector(self.stored_name(name), size)

    def bias(self, name: str, size: int) -> Tensor | None:
        return self._checkpoint.bias(self.stored_name(name), size)

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        is_transposed &= not self.is_gguf
        matrix = self._checkpoint.matrix(self.stored_name(name), outputs, inputs, is_transposed)
        return Linear(matrix, self.bias(name, outputs))

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool = False
    ) -> list[Linear]:
        shape, is_transposed = (count, outputs, inputs), is_transposed and not self.is_gguf
        return self._checkpoint.stacked(self.stored_name(name), shape, is_transposed)

    def heads(self, name: str, count: int, head_dim: int, inputs: int) -> Linear:
        return self.linear(name, count * head_dim, inputs)

    def parts(self, name: str, sizes: Sequence[int], inputs: int, num_groups: int) -> list[Linear]:
        fused = self.linear(name, sum(sizes), inputs)
        rows = np.arange(sum(sizes)).reshape(num_groups, -1)
        edges = np.cumsum(sizes[:-1]) // num_groups
        return [fused.take(part.ravel()) for part in np.split(rows, edges, axis=1)]

    def taps(self, name: str, count: int, width: int) -> Tensor:
        shape = (width, count) if self.is_gguf else (width, 1, count)
        stored = self._checkpoint.tensors.find(f"{self.stored_name(name)}.weight", shape, DTYPES)
        return stored.whole().reshape(width, count).T.astype(np.float32, order="C")

    def differ(self, first: str, second: str) -> bool:
        names = (f"{self.stored_name(name)}.weight" for name in (first, second))
        return self._checkpoint.tensors.differ(*names)


class GgufWeights(FolderWeights):
    """A name that has no entry in `names` is taken to be GGUF's own."""

    is_gguf = True

    def __init__(
        self, checkpoint: Checkpoint, names: Mapping[str, str], permutes_rope: bool
    ) -> None:
        super().__init__(checkpoint)
        self._names, self._permutes_rope = GGUF_NAMES | dict(names), permutes_rope

    def stored_name(self, name: str) -> str:
        parts = _PARTS.fullmatch(name)
        assert parts
        layer, stem, ending = parts.groups("")
        return f"blk.{layer}." * bool(layer) + self._names.get(stem, stem) + ending

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        weight = f"{name}.weight"
        if outputs == 1 and self._checkpoint.tensors.shape(self.stored_name(weight)) == (inputs,):
            return Linear(Matrix.of(self.vector(weight, inputs)[None]))  # Its axis was dropped.
        return super().linear(name, outputs, inputs, is_transposed)

    def heads(self, name: str, count: int, head_dim: int, inputs: int) -> Linear:
        linear = super().heads(name, count, head_dim, inputs)
        if not (self._permutes_rope and self.stored_name(name).endswith(("attn_q", "attn_k"))):
            return linear
        rows = np.arange(count * head_dim).reshape(count, head_dim // 2, 2)
        return linear.take(rows.transpose(0, 2, 1).ravel())


class NoWeights:
    """Gives matrices that have only a shape, so that a config can be checked before a download."""

    is_gguf = False

    def has(self, name: str) -> bool:
        return False

    def vector(self, name: str, size: int) -> Tensor:
        return np.zeros(0, np.float32)

    def bias(self, name: str, size: int) -> Tensor | None:
        return None

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        return Linear(Matrix((outputs, inputs), "float32", _unreadable))

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool = False
    ) -> list[Linear]:
        return [self.linear(name, outputs, inputs) for _ in range(count)]

    def heads(self, name: str, count: int, head_dim: int, inputs: int) -> Linear:
        return self.linear(name, count * head_dim, inputs)

    def parts(self, name: str, sizes: Sequence[int], inputs: int, num_groups: int) -> list[Linear]:
        return [self.linear(name, size, inputs) for size in sizes]

    def taps(self, name: str, count: int, width: int) -> Tensor:
        return np.zeros((count, 0), np.float32)

    def differ(self, first: str, second: str) -> bool:
        return False


def _unreadable(rows: slice) -> Tensor:
    raise AssertionError("a program that was built without weights cannot be run")
