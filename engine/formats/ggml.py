"""Unpacks GGUF's quantized blocks into integer codes, scales and offsets, without loss.

`gguf.quants` only dequantizes to floats, and the kernels need the codes. Finding them again in its
floats is slow, so `ggml_rare.py` does that only for the rare types.
"""

from collections.abc import Callable

import numpy as np

from baton.engine.formats.ggml_rare import RARE_TYPES, rare_matrix
from baton.engine.formats.mxfp4 import mxfp4_scales
from baton.engine.formats.tensor_index import StoredTensor
from baton.kernels.dtypes import Tensor
from baton.kernels.matrices import (
    INT4,
    INT4_FINE,
    INT5,
    INT5_OFFSET,
    INT6,
    INT8,
    MXFP4,
    Matrix,
    QuantizedRows,
    QuantLayout,
    int4_levels,
)

# Turns an array of blocks into (codes, scales[, offsets]), each with a row for each block.
Decode = Callable[[Tensor], tuple[Tensor, ...]]

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4 = int4_levels(tuple(level / 127 for level in _IQ4_LEVELS))


def _unpack_bits(packed: Tensor, bits: int, run: int) -> Tensor:
    """Within each `run` bytes, take the lowest `bits` of every byte, then the next, and so on."""
    runs = np.ascontiguousarray(packed).reshape(len(packed), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.reshape(runs >> shifts & (2**bits - 1), (len(packed), -1)).view(np.int8)


def _half(blocks: Tensor, name: str) -> Tensor:
    return np.asarray(blocks[name], np.float32)[:, None]


def _five_bits(blocks: Tensor) -> Tensor:
    return np.asarray(_unpack_bits(blocks["low"], 4, 16) | _unpack_bits(blocks["high"], 1, 1) << 4)


def _k_factors(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """A K-quant block's eight 6-bit scales and minima. The last four of each are split in two."""
    first, rest = blocks["factors"][:, :8], blocks["factors"][:, 8:]
    last = _unpack_bits(rest, 4, 4).view(np.uint8) | first >> 6 << 4
    scales, minima = (np.hstack([first[:, at] & 63, last[:, at]]) for at in np.s_[:4, 4:])
    return _half(blocks, "d") * scales, -_half(blocks, "m") * minima


def _q2_k(blocks: Tensor) -> tuple[Tensor, ...]:
    scales, minima = np.hsplit(_unpack_bits(blocks["factors"], 4, 16), 2)
    codes = _unpack_bits(blocks["low"], 2, 32)
    return codes, _half(blocks, "d") * scales, -_half(blocks, "m") * minima


def _q3_k(blocks: Tensor) -> tuple[Tensor, ...]:
    low, high = blocks["factors"][:, :8], blocks["factors"][:, 8:]
    scales = _half(blocks, "d") * ((_unpack_bits(low, 4, 8) | _unpack_bits(high, 2, 4) << 4) - 32)
    codes = _unpack_bits(blocks["low"], 2, 32) | _unpack_bits(blocks["high"], 1, 32) << 2
    return codes, scales, -4 * scales


def _q5_k(blocks: Tensor) -> tuple[Tensor, ...]:
    codes = _unpack_bits(blocks["low"], 4, 32) | _unpack_bits(blocks["high"], 1, 32) << 4
    return codes, *_k_factors(blocks)


def _q6_k(blocks: Tensor) -> tuple[Tensor, ...]:
    codes = _unpack_bits(blocks["low"], 4, 64) | _unpack_bits(blocks["high"], 2, 32) << 4
    return codes - 32, _half(blocks, "d") * blocks["factors"].view(np.int8)


def _iq4_xs(blocks: Tensor) -> tuple[Tensor, ...]:
    high, low = blocks["factors"][:, :2], blocks["factors"][:, 2:]
    factors = (_unpack_bits(low, 4, 1) | _unpack_bits(high, 2, 1) << 4) - 32
    return _unpack_bits(blocks["low"], 4, 16), 127 * _half(blocks, "d") * factors


def _block(**fields: int | None) -> np.dtype[np.void]:
    """The dtype of a block. Each field is given as its size in bytes, or None for a float16."""
    return np.dtype([(n, "<f2") if size is None else (n, "u1", size) for n, size in fields.items()])


_TYPES: dict[str, tuple[QuantLayout, np.dtype[np.void], Decode]] = {
    "Q8_0": (INT8, _block(d=None, low=32), lambda b: (b["low"].view(np.int8), _half(b, "d"))),
    "Q4_0": (
        INT4,
        _block(d=None, low=16),
        lambda b: (_unpack_bits(b["low"], 4, 16), _half(b, "d"), -8 * _half(b, "d")),
    ),
    "Q4_1": (
        INT4,
        _block(d=None, m=None, low=16),
        lambda b: (_unpack_bits(b["low"], 4, 16), _half(b, "d"), _half(b, "m")),
    ),
    "Q5_0": (INT5, _block(d=None, high=4, low=16), lambda b: (_five_bits(b) - 16, _half(b, "d"))),
    "Q5_1": (
        INT5_OFFSET,
        _block(d=None, m=None, high=4, low=16),
        lambda b: (_five_bits(b), _half(b, "d"), _half(b, "m")),
    ),
    "Q2_K": (INT4_FINE, _block(factors=16, low=64, d=None, m=None), _q2_k),
    "Q3_K": (INT4_FINE, _block(high=32, low=64, factors=12, d=None), _q3_k),
    "Q4_K": (
        INT4,
        _block(d=None, m=None, factors=12, low=128),
        lambda b: (_unpack_bits(b["low"], 4, 32), *_k_factors(b)),
    ),
    "Q5_K": (INT5_OFFSET, _block(d=None, m=None, factors=12, high=32, low=128), _q5_k),
    "Q6_K": (INT6, _block(low=128, high=64, factors=16, d=None), _q6_k),
    "IQ4_NL": (
        _IQ4,
        _block(d=None, low=16),
        lambda b: (_unpack_bits(b["low"], 4, 16), 127 * _half(b, "d")),
    ),
    "IQ4_XS": (_IQ4, _block(d=None, factors=6, low=128), _iq4_xs),
    "MXFP4": (
        MXFP4,
        _block(exponent=1, low=16),
        lambda b: (_unpack_bits(b["low"], 4, 16), mxfp4_scales(b["exponent"])),
    ),
}
BLOCK_TYPES = frozenset({*_TYPES, *RARE_TYPES})


def block_matrix(tensor: StoredTensor) -> Matrix:
    if tensor.dtype in RARE_TYPES:
        return rare_matrix(tensor)
    layout, block, decode = _TYPES[tensor.dtype]

    def read(rows: slice) -> QuantizedRows:
        data = tensor.rows(rows)
        with np.errstate(invalid="ignore"):  # `ScaleCheck` reports a scale that is not finite.
            parts = decode(data.reshape(-1).view(block))
        return QuantizedRows(layout, *(part.reshape(len(data), -1) for part in parts))

    height, width = tensor.shape
    return Matrix((height, width), layout, read)
