"""The matmul of two tiles, and the sizing of tiles."""

import threading
from contextlib import AbstractContextManager

import torch
import triton
import triton.language as tl

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
_WIDENS = tl.constexpr(IS_INTERPRETED)
_INTERPRETER = threading.RLock()  # The interpreter patches Triton's globals while a kernel runs.

if IS_INTERPRETED and triton.__version__.startswith(("3.5", "3.6")):
    from triton.runtime import interpreter

    def _patch_tensor(tensor, *scope: object, original=interpreter._patch_lang_tensor):
        """These releases call `int` on a loop bound's array of one, which NumPy 2.4 refuses."""
        original(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = _patch_tensor


@triton.jit
def dot(a, b, sums):
    if _WIDENS:  # The interpreter would multiply bfloat16's bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision="ieee")  # The default keeps only 11 bits.
    else:
        sums = tl.dot(a, b, sums)
    return sums


def tile_size(size: int) -> int:
    """Round up to a power of two, and to the minimum of 16 that `tl.dot` accepts."""
    return max(1 << (size - 1).bit_length(), 16)


def using_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the thread's current device, whatever its tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else _INTERPRETER


def count_processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def is_hopper(device: torch.device) -> bool:
    """Whether it has 227 KiB of shared memory for a program, and the larger matrix instructions."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)
