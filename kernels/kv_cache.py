"""Writes and reads a layer of the paged KV cache with PyTorch. `KvLayout` gives the format."""

import torch

from baton.kernels.layout import SCALE_BYTES, hadamard_size


def narrowed(
    keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `StoreKv` writes to a cache of this float type. The last dimension is a head's."""
    keys, values = keys.to(dtype), values.to(dtype)
    is_lost = ~(keys.isfinite() & values.isfinite()).all(-1, keepdim=True)
    return keys.masked_fill(is_lost, torch.nan), values.masked_fill(is_lost, 0)


def block_size_of(layer: torch.Tensor, head_dim: int) -> int:
    """`layer` is one of `layers_of`."""
    return layer.shape[3] // (head_dim + SCALE_BYTES * (layer.dtype == torch.int8))


class LayerCache:
    """A view of one of `layers_of`. Keys and values go in and come out as [row, head, head_dim]."""

    def __init__(self, layer: torch.Tensor, head_dim: int, has_transposed_keys: bool) -> None:
        self.block_size = size = block_size_of(layer, head_dim)
        self._is_scaled = layer.dtype == torch.int8
        numbers, scales = layer.tensor_split([size * head_dim], dim=3)
        # Each view is [block, slot, head, number or byte].
        self._keys, self._values = torch.unflatten(numbers, 3, (size, -1)).permute(2, 0, 3, 1, 4)
        if has_transposed_keys:
            self._keys = torch.unflatten(numbers[:, :, 0], 2, (-1, size)).permute(0, 3, 1, 2)
        by_slot = torch.unflatten(scales, 3, (size, scales.shape[3] // size))
        self._key_scales, self._value_scales = by_slot.permute(2, 0, 3, 1, 4)

    def write(
        self, blocks: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        at = blocks, slots
        if not self._is_scaled:
            self._keys[at], self._values[at] = narrowed(keys, values, self._keys.dtype)
            return
        keys, values = narrowed(keys, values, torch.float32)
        rotated = _hadamard(keys / hadamard_size(keys.shape[-1]))
        self._keys[at], self._key_scales[at] = _quantized(rotated)
        self._values[at], self._value_scales[at] = _quantized(values)

    def read(self, blocks: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values at the first `length` positions of a block table, in fp32."""

        def gather(view: torch.Tensor) -> torch.Tensor:
            return view[blocks].flatten(0, 1)[:length].contiguous()

        keys, values = gather(self._keys).float(), gather(self._values).float()
        if not self._is_scaled:
            return keys, values
        keys = _hadamard(keys) * gather(self._key_scales).view(torch.float32)
        return keys, values * gather(self._value_scales).view(torch.float32)


def _hadamard(heads: torch.Tensor) -> torch.Tensor:
    """Doing this twice multiplies by `hadamard_size`."""
    size = hadamard_size(heads.shape[-1])
    x = torch.unflatten(heads, -1, (heads.shape[-1] // size, size))
    for _ in range(size.bit_length() - 1):
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], dim=-1)
    return x.flatten(-2)


def _quantized(heads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and the bytes of the scales. A head of NaN has codes of 0 and a scale of NaN."""
    scales = heads.abs().amax(-1, keepdim=True) / 127
    codes = (heads / scales.clamp(min=torch.finfo(torch.float32).tiny)).round().nan_to_num(0)
    return codes.to(torch.int8), scales.view(torch.int8)
