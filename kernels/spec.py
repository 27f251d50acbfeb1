"""`ModelSpec`: the shapes and options of a model. The kernels never know its family."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
Quantization = Literal["int8"]
NormKind = Literal["rms", "layer"]
Activation = Literal["silu", "relu", "gelu_tanh"]

DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


class Stage(IntEnum):
    """The parts of a layer. Stage `s` of layer `l` has the number `l * len(Stage) + s`."""

    QKV = 0
    ATTENTION = 1
    OUTPUT = 2
    MLP = 3


@dataclass(frozen=True, slots=True)
class Rope:
    """RoPE rotates elements `i` and `i + head_dim / 2` by `frequencies[i]` for each position."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # Multiplies queries and keys alike.


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A decoder whose layers are a norm, grouped attention, a norm and an MLP.

    Biases, a gate, norms on heads and learned positions are there when their weights are.
    """

    num_layers: int
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope | None
    norm: NormKind = "rms"
    activation: Activation = "silu"
    is_post_norm: bool = False  # The normalized value also replaces the residual.
    windows: tuple[int, ...] = ()  # Each layer's sliding window, or 0 for full attention.
    # False on all tensor-parallel ranks but one, as outputs are summed.
    keeps_residual: bool = True

    @property
    def window_size(self) -> int:
        """The size of the sliding window, which is the same in all layers that have one."""
        return max(self.windows, default=0)

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    @property
    def all_stages(self) -> range:
        return range(self.num_layers * len(Stage))

    @property
    def last_layer(self) -> range:
        return self.all_stages[-len(Stage) :]

    @property
    def kv_stages(self) -> range:
        """The stages up to the last KV write. Later ones matter only for the logits."""
        return range((self.num_layers - 1) * len(Stage) + Stage.QKV + 1)
