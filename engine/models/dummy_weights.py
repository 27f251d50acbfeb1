"""Seeded random weights for any family, which is what `--load-format dummy` serves.

Every row of every matrix is a window into one array of noise. A GPU therefore makes a matrix with
a single gather, and all devices and all splits of a model get the same values.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

import ml_dtypes
import numpy as np
import xxhash

from baton.engine.formats.checkpoint import QuantMethod, read_quant_method
from baton.engine.formats.fp8 import Fp8
from baton.engine.formats.gptq import Awq, Gptq
from baton.engine.models.family import Config
from baton.engine.models.weights import HEAD, NoWeights
from baton.kernels.dtypes import DTYPES, Floats, Indices, Tensor
from baton.kernels.matrices import (
    FP8,
    INT4,
    INT8,
    INT8_OFFSET,
    Linear,
    Matrix,
    QuantLayout,
    Windows,
)
from baton.runtime.errors import SettingsError
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.locate import ModelFiles

_NUM_STARTS = 1 << 21  # A power of two, so that an odd stride gives each row its own window.
# Attention amplifies whatever all tokens have in common. At full gain, a deep model would soon have
# one hidden state for all of them, and would send them all to the same experts.
_ATTENTION_OUTPUTS, _ATTENTION_GAIN = ("o_proj", "out_proj", "attn.c_proj"), 0.25
# A layer's matrices, except for those of routers and of a delta net's gates.
_QUANTIZED = re.compile(r"\w+\.\d+\.(?!.*(gate|router.*|in_proj_(a|b|ba))$)")
_CODED_STDS = 3  # The range of the codes, in standard deviations.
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
    asked = [dtype, config.get("dtype"), config.get("torch_dtype")]
    if dummy_layout(read_quant_method(config), keeps_fp8=False):  # Only the flag dequantizes.
        asked[1:] = (each for each in asked[1:] if each != "float32")
    return next((each for each in map(str, asked) if each in DTYPES), "bfloat16")


def dummy_layout(method: QuantMethod | None, keeps_fp8: bool) -> QuantLayout | None:
    """The layout in which a checkpoint with this method would be loaded."""
    if isinstance(method, Awq | Gptq):
        return INT8_OFFSET if method.bits == 8 else INT4
    if isinstance(method, Fp8):
        return FP8 if keeps_fp8 else INT8
    if method:
        raise SettingsError(
            "--load-format dummy imitates only the quantizations awq, gptq and fp8; "
            """for unquantized weights, give --hf-overrides '{"quantization_config": null}'"""
        )
    return None


class DummyWeights(NoWeights):
    """A product keeps the size of its inputs, so logits have a spread of about 1."""

    def __init__(self, config: Config, dtype: str, layout: QuantLayout | None) -> None:
        """As with a checkpoint, float32 dequantizes."""
        self._config, self._dtype = config, dtype
        self._layout = None if dtype == "float32" else layout
        self._sources: dict[tuple[int, float, bool], Windows] = {}

    def vector(self, name: str, size: int) -> Tensor:
        return np.full(size, _CONSTANTS.get(name.rpartition(".")[2], 1.0), np.float32)

    def bias(self, name: str, size: int) -> Tensor | None:
        if name == HEAD or not self._config.declares_bias(name):
            return None
        return self._noise[_starts(f"{name}.bias", size)] * _BIAS_STD

    def linear(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Linear:
        gain = _ATTENTION_GAIN if name.endswith(_ATTENTION_OUTPUTS) else 1.0
        if (key := (inputs, gain, bool(_QUANTIZED.match(name)))) not in self._sources:
            self._sources[key] = self._source(*key)
        windows = replace(self._sources[key], starts=_starts(name, outputs))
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

    def _source(self, width: int, gain: float, is_quantized: bool) -> Windows:
        """Windows of which none is chosen yet."""
        noise, std = np.resize(self._noise, _NUM_STARTS + width), gain * width**-0.5
        layout, starts = self._layout, np.zeros(0, np.int32)
        if not (layout and is_quantized):
            return Windows((noise * std).astype(DTYPES[self._dtype]), starts, width)
        largest = 2 ** (layout.bits - 1) - 1
        scale, middle = std * _CODED_STDS / largest, layout.codes[largest + 1]
        steps = (noise * (largest / _CODED_STDS)).clip(-largest, largest)
        if layout.is_float:
            codes = steps.astype(ml_dtypes.float8_e4m3fn).view(np.int8)
        else:
            codes = (np.rint(steps) + middle).astype(np.int8)
        scale = float(np.float16(scale))  # Rounded apart, the offset would not centre the codes.
        return Windows(codes, starts, width, layout, scale, -middle * scale)

    @cached_property
    def _noise(self) -> Floats:
        # NumPy promises that this generator, unlike its newer ones, never changes.
        return np.random.RandomState(0).standard_normal(_NUM_STARTS).astype(np.float32)


def _starts(name: str, count: int) -> Indices:
    first, stride = divmod(xxhash.xxh3_64_intdigest(name.encode()) % _NUM_STARTS**2, _NUM_STARTS)
    return ((first + (stride | 1) * np.arange(count)) % _NUM_STARTS).astype(np.int32)
