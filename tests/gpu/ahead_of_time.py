"""Compiles every kernel for a card that is not here, as an 8B model would launch it.

Run without TRITON_INTERPRET, with a target's name. Prints each kernel's shared memory as JSON.
"""

import json
import sys
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.kernels import matrices
from baton.kernels.dtypes import ModelSpec
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.triton import attention, products, rowwise
from baton.kernels.triton.batch_metadata import BatchMetadata
from baton.kernels.triton.loading import Loader
from baton.kernels.triton.operands import Attention, DeviceNorm, HeadOptions

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
META, BF16 = torch.device("meta"), torch.bfloat16


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_attention(head_dim, kv_dtype, is_plain):
    batch = Batch.of(
        [ScheduledChunk([0] * 255, 0, range(16), True), ScheduledChunk([0], 0, [16], True)]
    )
    metadata = BatchMetadata.of(batch, 0, attention.prefill_tile_rows(4, head_dim, kv_dtype), META)
    pool = blank(20_000, 32, 8, 2, head_dim * 16, dtype=kv_dtype)[:, 1]
    norm = None if is_plain else DeviceNorm(blank(head_dim), None, 1e-6, False)
    options = HeadOptions(head_dim, blank(head_dim // 2), 1.0, norm, norm)
    queries = rowwise.write_kv(blank(256, 48 * head_dim, dtype=BF16), options, pool, metadata)
    work = Attention(queries, pool, not is_plain, queries.to(BF16), blank(256, 32))
    attention.prefill(work, metadata)
    attention.decode(work, metadata)


def launch_all():
    launch_attention(128, torch.float16, is_plain=True)
    launch_attention(256, BF16, is_plain=False)
    for bias in None, blank(4096):
        norm = DeviceNorm(blank(4096), bias, 1e-5, is_centered=bias is not None)
        rowwise.normalize(blank(256, 4096), blank(256, 4096, dtype=BF16), norm, BF16)
    for kind in "silu", "relu", "gelu_tanh":
        rowwise.activate(blank(256, 28_672, dtype=BF16), kind, is_gated=kind == "silu")
    loader = Loader(ModelSpec(32, 128_256, 4096, 14_336, 32, 8, 128, 1e-5, None), META, BF16)
    codings = [each for each in vars(matrices).values() if isinstance(each, matrices.QuantLayout)]
    for coding, num_rows in product([*codings, matrices.int4_levels((0.0,) * 16)], [1, 256]):
        matrix = loader._blank(coding, 6144, 4096)
        products.multiply(blank(num_rows, 4096, dtype=BF16), matrix, None)


def compile_all(target, launch=launch_all):
    """Launches go through Triton's own specialization, and stop once they are compiled."""
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "any" if target.backend == "hip" else None
    run, compiled = triton.JITFunction.run, []

    def compile_only(function, *arguments, warmup, **options):
        compiled.append(run(function, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    launch()
    return compiled


if __name__ == "__main__":
    kernels = compile_all(TARGETS[sys.argv[1]])
    print(json.dumps([(each.name, each.metadata.shared, len(each.kernel)) for each in kernels]))
