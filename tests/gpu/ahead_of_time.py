"""Compiles every kernel for a card that is not here, as real models would launch it.

Run without TRITON_INTERPRET, with a target's name. Prints each kernel's shared memory as JSON.
"""

import json
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import get_args, get_type_hints

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.kernels import matrices, ops
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.layout import KvLayer, KvLayout, StateLayer
from baton.kernels.model import Batch, ScheduledChunk, StateAccess
from baton.kernels.triton import operands, recurrence, rowwise
from baton.kernels.triton.attention import paged
from baton.kernels.triton.batch_metadata import MetadataBuilder, StepShape
from baton.kernels.triton.loading import Loader
from baton.kernels.triton.operands import DeviceNorm, RawHeads, Term
from baton.kernels.triton.products import experts, matmul, tiles
from baton.kernels.triton.sampling import picking
from baton.kernels.triton.sampling.table import SamplingTable

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
META, BF16 = torch.device("meta"), torch.bfloat16


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def norm_of(size):
    return DeviceNorm(1e-5, blank(size), blank(size), 0.0)


def launch_attention(head_dim, kv_dtype, is_plain):
    batch = Batch.of(
        [ScheduledChunk([0] * 255, 0, range(16), True), ScheduledChunk([0], 0, [16], True)]
    )
    window = 0 if is_plain else 1024
    tilings = paged.tilings_of(32, 8, head_dim, window, kv_dtype, META)
    metadata = MetadataBuilder(META, window, tilings).build(batch, StepShape(256, 2, False))
    size = head_dim + 4 * (kv_dtype == torch.int8)
    pool = blank(20_000, 32, 8, 2, size * 16, dtype=kv_dtype)[:, 1]
    norm = None if is_plain else norm_of(head_dim)
    rope = operands.DeviceRope(blank(64), 64, 1.0)
    q, k, v = blank(256, 48, head_dim, dtype=BF16).tensor_split([32, 40], dim=1)
    kv = operands.KvWrite(RawHeads(k, norm, rope), RawHeads(v, norm), pool)
    rowwise.prepare_heads(RawHeads(q, norm, rope), kv, metadata, BF16)
    if is_plain:
        rowwise.prepare_heads(RawHeads(q, norm, rope), None, metadata, BF16)
        rowwise.prepare_heads(None, kv._replace(keys=RawHeads(k)), metadata, BF16)
    options = 0.1, window, None if is_plain else blank(32)
    work = operands.AttentionWork(q, pool, *options, q.contiguous(), blank(256, 32))
    paged.attend(work, metadata)


def launch_rowwise():
    residual, update = Term(blank(256, 4096)), Term(blank(256, 4096, dtype=BF16), 0.5)
    rowwise.add_and_normalize(residual, update, None, 4096, BF16)
    rowwise.add_and_normalize(update, None, norm_of(256), 256, BF16)
    rowwise.add_and_normalize(residual, update, norm_of(4096), 4096, BF16)
    gate, up = blank(256, 28_672, dtype=BF16).chunk(2, dim=1)
    for kind in get_args(get_type_hints(ops.Activation)["kind"]):
        other = up if kind in ("silu", "clamped_swiglu") else None
        rowwise.activate(ops.Activation(kind, 7.0), gate, other, 1.0, BF16)
    rowwise.activate(ops.SIGMOID, blank(256, 1), up, 1.0, BF16)
    rowwise.add_and_normalize(residual, Term(blank(256, 1)), None, 4096, BF16)


def launch_recurrences():
    """The layers of Qwen3.5 and of LFM2, on a prompt and on replies with and without a proposal."""
    keys, values, gates = ops.Value(2048, 128), ops.Value(4096, 128), ops.Value(32, 1)
    listed = [
        ops.Convolve(values, 0, values, blank(4, 4096), ops.SILU),
        ops.Convolve(keys, 1, ops.Value(2048), blank(3, 2048), bias=blank(2048)),
        ops.DeltaRule(values, 2, keys, keys, values, gates, gates, blank(32), blank(32)),
    ]
    states = tuple(StateLayer(*op.state_shape, 0) for op in listed)
    layout = KvLayout((KvLayer(4, 256),) * 6, 16, "float16", states=states)
    pool = operands.StatePool(DeviceMemory(layout, 100_000, META))
    access = StateAccess([0], [(1, [0])], [1])
    batch = Batch.of([ScheduledChunk([0] * n, 0, [2], True, state=access) for n in (99, 2, 1)])
    builder = MetadataBuilder(META, tile_rows=[recurrence.convolution_tile_rows(4)], has_state=True)
    metadata, (*convolutions, rule) = builder.build(batch), listed
    for op in convolutions:
        work = operands.ConvolveWork(op, blank(102, op.x.width, dtype=BF16), op.taps, op.bias, pool)
        norm_weight = blank(2048) if op.x.head_dim else None
        recurrence.convolve(replace(work, norm_weight=norm_weight), metadata, BF16)
    for dtype in BF16, torch.float32:
        inputs = [blank(102, value.width, dtype=dtype) for value in rule.inputs]
        work = operands.DeltaRuleWork(rule, inputs, rule.decay_rates, rule.decay_biases, pool)
        recurrence.apply_delta_rule(work, metadata, torch.float32)


def launch_products(layout, num_rows, dtype=BF16, width=4096):
    loader, x = Loader(META, dtype), blank(num_rows, width, dtype=dtype)
    if layout:
        matmul.multiply(x, loader.blank(layout, 6144, width, dtype), None)

    def stacks(height, width):
        orders = blank(32, width, dtype=torch.int32) if layout is matrices.INT8_OFFSET else None
        matrix = loader.blank(layout, 32 * height, width, dtype)
        bias, slots = blank(32 * height, dtype=dtype), blank(32, dtype=torch.int32)
        return [operands.ExpertStack(matrix, bias, orders, slots)]

    if layout in (None, matrices.INT8_OFFSET, matrices.INT6, matrices.MXFP4, matrices.FP8):
        weights = operands.DeviceExperts([], stacks(1536, width), stacks(width, 768), ops.SILU)
        experts.apply_experts(weights, x, *experts.route(blank(num_rows, 32), 8, True, None))


def launch_sampling():
    table = SamplingTable()
    table.count([0], 0)
    table.score(0, ~table.sample(0, (0, 1, 1, 0, 0)), 1)
    words, counts = blank(64, dtype=torch.int32), blank(1, 131_072, dtype=torch.int32)
    logits = blank(1, 128_256, dtype=BF16)
    picking.sample(picking.SamplingWork(logits, table.pack(), words, counts, words))


def launch_all():
    launch_sampling()
    launch_attention(128, torch.float16, is_plain=True)
    launch_attention(64, torch.float16, is_plain=True)
    launch_attention(256, torch.float16, is_plain=True)
    launch_attention(128, torch.float32, is_plain=True)
    launch_attention(128, torch.int8, is_plain=False)
    launch_attention(256, BF16, is_plain=False)
    launch_attention(512, torch.float16, is_plain=False)
    launch_rowwise()
    launch_recurrences()
    levels = matrices.MXFP4, matrices.int4_levels((0.0,) * 16)
    for layout, num_rows in product([*matrices.LINEAR_LAYOUTS, *levels], [1, 128]):
        launch_products(layout, num_rows)
    for layout, num_rows in product([None, matrices.INT8_OFFSET], [1, 32, 64, 128, 2048]):
        launch_products(layout, num_rows)
    if triton.runtime.driver.active.get_current_target().arch == 90:
        for num_rows in 1, 32, 64, 128, 2048:
            launch_products(matrices.FP8, num_rows)
    launch_products(matrices.MXFP4, 2048, width=2880)
    launch_products(matrices.INT6, 256, torch.float32)  # As for a quantized router.
    launch_products(None, 256, torch.float32)


def compile_all(target, launch=launch_all):
    """Launches go through Triton's own specialization, and stop once they are compiled."""
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "any" if target.backend == "hip" else None
    paged.is_hopper = recurrence.delta_rule.is_hopper = lambda _: target.arch == 90
    tiles.is_hopper = paged.is_hopper
    run, compiled = triton.JITFunction.run, []

    def compile_only(function, *arguments, warmup, **options):
        compiled.append(run(function, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    launch()
    return compiled


if __name__ == "__main__":
    kernels = compile_all(TARGETS[sys.argv[1]])
    print(json.dumps([(each.name, each.metadata.shared, len(each.kernel)) for each in kernels]))
