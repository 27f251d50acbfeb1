"""Seeded random weights for any family, which is what `--load-format dummy` serves.

Every row of every matrix is a window into one array of noise. A GPU therefore makes a matrix with
a single gather, and all devices and all splits of a model get the same values.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from baton.engine.models.family import Config
from baton.engine.models.weights import HEAD, NoWeights
from baton.kernels.dtypes import DTYPES, Floats, Indices, Tensor
from baton.kernels.matrices import Linear, Matrix, Windows
from baton.runtime.errors import SettingsError
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.locate import ModelFiles

_NUM_STARTS = 1 << 21  # A power of two, so that an odd stride gives each row its own window.
# Attention amplifies whatever all tokens have in common. At full gain, a deep model would soon have
# one hidden state for all of them, and would send them all to the same experts.
_ATTENTION_OUTPUTS, _ATTENTION_GAIN = ("o_proj", "out_proj", "attn.c_proj"), 0.25
_BIAS_STD, _TAP_STD = 0.02, 0.5
_CONSTANTS = {"A_log": 0.0, "dt_bias": -3.0}  # A state lasts some 20 tokens. Other vectors are 1.


def dummy_dtype(files: ModelFiles, dtype: str) -> str:
    """The type that `--dtype` comes to. Raises if this model cannot have dummy weights."""
    if not isinstance(files, ModelFolder):
        raise SettingsError(
            f"--load-format dummy needs a config.json, and {files.path} is a GGUF file; "
            "give the model in Hugging Face's format"
        )
    config = files.json("config.json")
    if config.get("quantization_config") is not None:
        raise SettingsError(
            "--load-format dummy makes unquantized weights, but config.json has a "
            "quantization_config; give the unquantized model, with --quantization int8 if wanted"
        )
    asked = dtype, config.get("dtype"), config.get("torch_dtype")
    return next((each for each in map(str, asked) if each in DTYPES), "bfloat16")


class DummyWeights(NoWeights):
    """A product keeps the size of its inputs, so logits have a spread of about 1."""

    def __init__(self, config: Config, dtype: str) -> None:
        self._config, self._dtype = config, dtype
        self._sources: dict[tuple[int, float], Tensor] = {}

    def vector(self, name: str, size: int) -> Tensor:
        return np.full(size, _CONSTANTS.get(name.rpartition(".")[2], 1.0), np.float32)

    def bias(self, name: str, size: int) -> Tensor | None:
        if name == HEAD or not self._config.declares_bias(name):
            return None
        return self._noise[_starts(f"{name}.bias", size)] * _BIAS_STD

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        gain = _ATTENTION_GAIN if name.endswith(_ATTENTION_OUTPUTS) else 1.0
        if (key := (inputs, gain)) not in self._sources:
            scaled = np.resize(self._noise, _NUM_STARTS + inputs) * (gain * inputs**-0.5)
            self._sources[key] = scaled.astype(DTYPES[self._dtype])
        windows = Windows(self._sources[key], _starts(name, outputs), inputs)
        return Linear(Matrix.of(windows), self.bias(name, outputs))

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool = False
    ) -> list[Linear]:
        return [self.linear(f"{name}.{number}", outputs, inputs) for number in range(count)]

    def parts(self, name: str, sizes: Sequence[int], inputs: int, num_groups: int) -> list[Linear]:
        fused, edges = self.linear(name, sum(sizes), inputs), accumulate(sizes, initial=0)
        return [fused.take(range(*ends)) for ends in pairwise(edges)]

    def taps(self, name: str, count: int, width: int) -> Tensor:
        return self._noise[_starts(name, count * width)].reshape(count, width) * _TAP_STD

    @cached_property
    def _noise(self) -> Floats:
        # NumPy promises that this generator, unlike its newer ones, never changes.
        return np.random.RandomState(0).standard_normal(_NUM_STARTS).astype(np.float32)


def _starts(name: str, count: int) -> Indices:
    first, stride = divmod(xxhash.xxh3_64_intdigest(name.encode()) % _NUM_STARTS**2, _NUM_STARTS)
    return ((first + (stride | 1) * np.arange(count)) % _NUM_STARTS).astype(np.int32)
