"""Reads the RoPE settings of `config.json`, in old and new spellings, as a frequency table."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from baton.kernels.ops import RopeTable
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import Size, parse_config

Table = NDArray[np.float64]
Factor = Annotated[float, Field(ge=1e-6, le=1e9)]

_MAX_HEAD_DIM = 4096


class Rope(NamedTuple):
    table: RopeTable
    max_positions: int


class _Plain(BaseModel):
    rope_theta: float = Field(10_000.0, gt=1.001, le=1e30)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    # GGUF files may have a divisor for each frequency.
    rope_freqs: list[Annotated[float, Field(ge=1e-6)]] | None = None

    def rotated_size(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def stretch(self, frequencies: Table) -> Table:
        return frequencies

    def scale(self) -> float:
        return 1.0


class _Linear(_Plain):
    factor: Factor

    def stretch(self, frequencies: Table) -> Table:
        return frequencies / self.factor

    def _blend(self, frequencies: Table, kept: Table) -> Table:
        """Interpolate between the scaled frequency (`kept` is 0) and the original (1)."""
        stretched = frequencies / self.factor
        return stretched + np.clip(kept, 0, 1) * (frequencies - stretched)


class _Llama3(_Linear):
    """Scales only the low frequencies, which turn few times over the original context."""

    original_max_position_embeddings: Size
    low_freq_factor: Factor
    high_freq_factor: Factor

    def stretch(self, frequencies: Table) -> Table:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        return self._blend(frequencies, (turns - self.low_freq_factor) / band)


class _Yarn(_Linear):
    """Blends with a ramp over the frequency's index, and also scales the attention scores."""

    original_max_position_embeddings: Size
    beta_fast: Factor = 32
    beta_slow: Factor = 1
    truncate: bool = True
    attention_factor: Factor | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    def stretch(self, frequencies: Table) -> Table:
        size, context = len(frequencies), self.original_max_position_embeddings
        first, last = (
            size * math.log(context / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * size - 1)
        ramp = (np.arange(size, dtype=np.float64) - first) / (last - first or 0.001)
        return self._blend(frequencies, 1 - ramp)

    def scale(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


class _Proportional(_Plain):
    """Gemma 4 keeps the whole head's table, and stops the pairs past `partial_rotary_factor`."""

    factor: Factor = 1

    def rotated_size(self, head_dim: int) -> int:
        return head_dim

    def stretch(self, frequencies: Table) -> Table:
        turns = np.arange(len(frequencies)) < int(self.partial_rotary_factor * len(frequencies))
        return frequencies * turns / self.factor


class _LongRope(_Plain):
    """Has one set of divisors for the original context, and another for longer sequences.

    transformers changes sets as a sequence grows, which would void its KV. A worker keeps to one:
    the short set, unless `--max-model-len` is beyond the original context.
    """

    original_max_position_embeddings: Size
    max_position_embeddings: Size
    max_model_len: int | None = None
    short_factor: list[Factor]
    long_factor: list[Factor]
    factor: Factor | None = None
    attention_factor: Factor | None = None

    @property
    def is_long(self) -> bool:
        return (self.max_model_len or 0) > self.original_max_position_embeddings

    def stretch(self, frequencies: Table) -> Table:
        divisors = self.long_factor if self.is_long else self.short_factor
        if len(divisors) != len(frequencies):
            raise ModelError(f"LongRoPE has {len(divisors)} factors, and needs {len(frequencies)}")
        return frequencies / np.array(divisors, np.float64)

    def scale(self) -> float:
        original = max(self.original_max_position_embeddings, 2)
        factor = max(self.factor or self.max_position_embeddings / original, 1)
        return self.attention_factor or math.sqrt(1 + math.log(factor, original))


_KINDS: dict[str, type[_Plain]] = {
    "default": _Plain,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
    "longrope": _LongRope,
    "proportional": _Proportional,
}


def read_rope(
    config: Mapping[str, Any],
    head_dim: int,
    max_positions: int,
    source: str | Path = "config.json",
    can_be_partial: bool = False,
) -> Rope:
    """`can_be_partial` says whether the family may rotate only a part of each head."""
    if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
        raise ModelError(
            f"head_dim in {source} is {head_dim}; it must be even and at most {_MAX_HEAD_DIM}"
        )
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
        raise UnsupportedModel(f"the RoPE settings {table!r} in {source} are not supported")
    kind = str(table.get("rope_type") or table.get("type") or "default")
    if kind not in _KINDS:
        raise UnsupportedModel(
            f"RoPE of the kind {kind:.80} is not supported; choose a model with {', '.join(_KINDS)}"
        )
    # Older files keep some of these at the top level. The precedence is that of transformers.
    values = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values |= {key: value for key, value in table.items() if value is not None}
    original = "original_max_position_embeddings"
    given_original = config.get(original) or values.get(original)
    values[original] = given_original or max_positions
    values |= {
        "max_position_embeddings": max_positions,
        "max_model_len": config.get("max_model_len"),
    }

    settings = parse_config(_KINDS[kind], values, source)
    size = settings.rotated_size(head_dim)
    if not size or size % 2 or (size != head_dim and not can_be_partial):
        raise UnsupportedModel(
            f"{source} has partial_rotary_factor = {settings.partial_rotary_factor}; rotating "
            f"only a part of each head, {size} of {head_dim}, is not supported for this family"
        )
    # Rounded from fp64, so that every machine has the same table, and so the same fingerprint.
    plain = np.array([settings.rope_theta ** (-i / size) for i in range(0, size, 2)])
    frequencies = settings.stretch(plain).astype(np.float32)
    if (divisors := settings.rope_freqs) is not None:
        if len(divisors) != len(frequencies):
            raise ModelError(f"{source} has {len(divisors)} rope_freqs for heads of {head_dim}")
        frequencies /= np.array(divisors, np.float32)
    if isinstance(settings, _Yarn) and given_original:
        # Qwen's users enable YaRN for a longer context, and leave max_position_embeddings as it is.
        reach = int(settings.factor * settings.original_max_position_embeddings)
        max_positions = max(max_positions, min(reach, 2**30))
    if isinstance(settings, _LongRope) and not settings.is_long:
        max_positions = min(max_positions, settings.original_max_position_embeddings)
    scale = float(np.float32(settings.scale()))
    return Rope(RopeTable(tuple(frequencies.tolist()), scale), max_positions)
