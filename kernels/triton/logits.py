"""`TensorLogits`: a step's logits, which stay on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from baton.kernels.dtypes import Floats
from baton.kernels.sampling import RowSampling
from baton.kernels.triton.sampling.sampler import DeviceSampler
from baton.kernels.triton.sampling.table import NONE, SamplingTable


@dataclass(frozen=True, slots=True)
class TensorLogits:
    """Sliced like an array, always from the first column. Only `sample` and `np.asarray` wait."""

    tensor: torch.Tensor  # In fp32 or in the model's type.
    sampler: DeviceSampler

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self.tensor.to("cpu", torch.float32, copy=bool(copy)).numpy(), dtype)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "TensorLogits":
        return TensorLogits(self.tensor[index], self.sampler)

    def sample(self, params: Sequence[RowSampling]) -> list[int | None]:
        table = SamplingTable()
        for row, options in enumerate(params):
            table.sample(row, options)
        tokens, _ = self.sampler.start(self.tensor, table).wait()
        return [None if token == NONE else token for token in tokens]
