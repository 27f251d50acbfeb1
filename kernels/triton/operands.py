"""The argument types that the Triton kernels and their PyTorch fallbacks share."""

from dataclasses import dataclass

import torch

from baton.kernels.matrices import QuantLayout

CODED_COLUMNS = 32  # Rows of codes are padded to a multiple of this, which every group divides.


@dataclass(frozen=True, slots=True)
class DeviceNorm:
    weight: torch.Tensor  # fp32, like the bias.
    bias: torch.Tensor | None
    eps: float
    is_centered: bool  # A layer norm, and not an RMS norm.


@dataclass(frozen=True, slots=True)
class HeadOptions:
    """The norms and RoPE that apply to queries and keys before attention."""

    head_dim: int
    frequencies: torch.Tensor | None
    rope_scale: float
    query_norm: DeviceNorm | None
    key_norm: DeviceNorm | None


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention. The results are written to `gathered` and `log_sums`."""

    queries: torch.Tensor  # [row, head, head_dim], in the pool's type.
    pool: torch.Tensor  # [block, kv head, K or V, head_dim * block_size]
    has_window: bool
    gathered: torch.Tensor  # Shaped like the queries.
    log_sums: torch.Tensor  # [row, head]


@dataclass(frozen=True, slots=True)
class CodedMatrix:
    layout: QuantLayout
    width: int
    codes: torch.Tensor  # int8, or uint8 with an even column's code in the low four bits.
    scales: torch.Tensor  # [row, group], fp16 like the offsets.
    offsets: torch.Tensor | None
    levels: torch.Tensor | None

    def floats(self, rows: slice | torch.Tensor) -> torch.Tensor:
        codes = self.codes[rows]
        if self.layout.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        values = codes.float() if self.levels is None else self.levels[codes.int()]
        groups = values.view(len(values), -1, self.layout.group_size) * self.scales[rows][..., None]
        if self.offsets is not None:
            groups += self.offsets[rows][..., None]
        return groups.flatten(1)[:, : self.width]
