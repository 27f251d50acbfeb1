"""Whole models on Triton's kernels, against transformers and the reference."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, layers_of
from baton.kernels.kv_cache import LayerCache
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.matrices import INT4, INT8, Linear
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.program import Program
from baton.kernels.random_programs import random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.sharding import shard_of
from baton.kernels.split import Split
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.loading import product_type
from baton.kernels.triton.model import TritonModel
from baton.runtime.model_files.locate import find_model
from support.in_process import random_prompt
from support.kernels import CODINGS, SIZES, attending, logits_at, logits_of, program_of
from support.models import FAMILIES, logits_from, save_model

TOKENS = random_prompt(140)
BLOCKS = [5, 0, 3, 1, 4, 9, 7, 8, 6]
ONE_LAYER = replace(SIZES, num_layers=1)
MIXED = [
    Batch.of(
        [ScheduledChunk(TOKENS[:19], 0, [5, 0], False), ScheduledChunk(TOKENS[:3], 0, [2], False)]
    ),
    Batch.of(
        [
            ScheduledChunk(TOKENS[3:4], 3, [2], True),
            ScheduledChunk(TOKENS[19:35], 19, [5, 0, 3], True, wants_all_logits=True),
            ScheduledChunk(TOKENS[:2], 0, [7], False),
        ]
    ),
]


def reference(program, kv_dtype="float32", block_size=16):
    memory = KvMemory(KvLayout(program.kv_layers, block_size, kv_dtype, False), 12)
    memory.bytes[:] = 0xFF
    return ReferenceModel(program, memory, 1), memory


def mixed_logits(model):
    return np.concatenate([model.forward(batch) for batch in MIXED])


def blocks_of(memory):
    return torch.cat([layer.flatten(1) for layer in layers_of(memory)], dim=1)


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(each).float().cpu() for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def tolerance_of(model):
    """Logits are about 1 in size, and a GPU expands codes to 16 bits."""
    return {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.2}[model.dtype]


@pytest.mark.parametrize(
    "family",
    [n if n == "gemma4, shared kv" else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES],
)
def test_each_family_matches_transformers(build, tmp_path, family):
    oracle, cuts = save_model(tmp_path, family), [17, 26, 27]

    def made(program, memory, _):
        return build(program, layout=memory.layout, num_blocks=memory.num_blocks)[0]

    tokens = TOKENS[:27]
    assert_close(logits_of(tmp_path, tokens, cuts, made), logits_from(oracle, tokens, cuts))


def test_gemmas_activations_may_outgrow_its_float16_weights(build, tmp_path):
    oracle = save_model(tmp_path, "gemma3", "float16", num_hidden_layers=1)
    mlp = oracle.model.layers[0].mlp
    for linear in mlp.up_proj, mlp.down_proj:
        linear.weight.data *= 1024  # The MLP's result is then about a million.
    deepcopy(oracle).half().save_pretrained(tmp_path)
    model, _ = build(program_of(find_model(str(tmp_path), weights=True)))
    expected = logits_from(oracle, TOKENS[:5], [5])
    assert_close(logits_at(model, TOKENS, [5], BLOCKS), expected, tolerance_of(model))


@pytest.mark.parametrize(
    ("form", "capability", "usual", "with_normed_results"),
    [
        ("float16", 8, torch.float16, torch.bfloat16),
        ("float16", 7, torch.float16, torch.float32),
        (INT4, 8, torch.bfloat16, torch.bfloat16),
        (INT4, 7, torch.float16, torch.float32),
    ],
)
def test_only_a_model_that_normalizes_its_results_avoids_float16(
    monkeypatch, form, capability, usual, with_normed_results
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    llama, gpu, split = random_decoder(SIZES, form), torch.device("cuda"), Split(tensor=2)
    # Ranks other than 0 leave out the residual, so a norm alone reads their results.
    for program in llama, shard_of(llama, split, split.coords(1)):
        assert product_type(program, None, gpu) == usual
    logits = llama.output
    norm = ops.Norm(logits.alike(), logits, logits.width, 1e-6)
    total = ops.Elementwise(logits.alike(), logits, norm.out)
    gated = replace(total, kind="multiply")
    for last, expected in (total, with_normed_results), (gated, usual):
        assert product_type(Program((*llama.ops, norm, last), last.out), None, gpu) == expected


@pytest.mark.parametrize(
    ("form", "kv_dtype", "block_size"),
    [("float32", "float32", 48), ("float16", "bfloat16", 32), ("bfloat16", "float16", 16)],
)
def test_a_mixed_batch_gives_the_references_logits_and_blocks(build, form, kv_dtype, block_size):
    """Rounding could change which of several experts is chosen, so 16-bit models have one."""
    is_exact = form == "float32"
    program = random_decoder(replace(SIZES, num_experts=5 if is_exact else 1), form)
    model, memory = build(program, kv_dtype, block_size)
    standard, standard_memory = reference(program, kv_dtype, block_size)
    assert model.dtype == getattr(torch, form)
    assert_close(mixed_logits(model), mixed_logits(standard), 1e-4 if is_exact else 0.2)
    assert_close(blocks_of(memory), blocks_of(standard_memory), 1e-4 if is_exact else 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_each_coding_matches_the_reference(build, coding):
    program = random_decoder(ONE_LAYER, coding)
    model, standard = build(program)[0], reference(program)[0]
    actual, expected = (logits_at(each, TOKENS, [35], BLOCKS) for each in (model, standard))
    assert_close(actual, expected, tolerance_of(model))


def test_matrices_may_differ_in_form_order_and_bias(build, monkeypatch):
    monkeypatch.setattr("baton.kernels.matrices._SLAB_WEIGHTS", 500)
    rng = np.random.default_rng(0)
    program = random_decoder(ONE_LAYER, "float32", INT4, INT4, INT4, INT8)
    lookup, norm, q, k, v, *rest = program.ops
    order, bias = rng.permutation(40).astype(np.int32), rng.standard_normal(24, np.float32)
    q = replace(q, linear=Linear(replace(q.linear.weight, order=order)))
    v = replace(v, linear=replace(v.linear, bias=bias))
    program = replace(program, ops=(lookup, norm, q, k, v, *rest))
    model = build(program)[0]
    assert_close(mixed_logits(model), mixed_logits(reference(program)[0]), tolerance_of(model))


def test_int8_is_the_reference_on_rounded_weights(build):
    sizes = replace(SIZES, num_experts=1)
    program, rounded = (random_decoder(sizes, "float32") for _ in range(2))
    for rows in (matrix.read(slice(None)) for matrix in rounded.matrices()):
        for group in np.split(rows, range(32, rows.shape[1], 32), axis=1):
            step = np.float16(abs(group).max(1, keepdims=True) / 127)
            group[:] = (group / step).round() * step
    model = build(program, quantization="int8")[0]
    assert_close(mixed_logits(model), mixed_logits(reference(rounded)[0]), tolerance_of(model))


SHAPES = {
    "odd heads": {"head_dim": 7},
    "wide heads": {"head_dim": 130, "num_heads": 2},
    "the widest heads": {"head_dim": 512, "num_heads": 4, "num_kv_heads": 1},
    "a group above a tile": {"num_heads": 17, "num_kv_heads": 1, "mlp_size": 1100},
    "a window": {"window": 70},
}


@pytest.mark.slow
@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_long_contexts_and_odd_shapes_match_the_reference(build, changes):
    program = random_decoder(replace(ONE_LAYER, **changes), "float32")
    chunks = [
        ScheduledChunk(TOKENS[:90], 0, BLOCKS, False),
        ScheduledChunk(TOKENS[90:139], 90, BLOCKS, True, wants_all_logits=True),
        ScheduledChunk(TOKENS[139:], 139, BLOCKS, True),
    ]
    models = build(program)[0], reference(program)[0]
    assert_close(*(np.concatenate([m.forward(Batch.of([s])) for s in chunks]) for m in models))


@pytest.mark.slow
def test_the_heads_of_real_models_match_the_reference(build):
    """Their size and KV type compile to another kernel than any above."""
    program = random_decoder(replace(ONE_LAYER, head_dim=128, num_heads=8), "float16")
    models = build(program, "float16")[0], reference(program, "float16")[0]
    assert_close(*(logits_at(each, TOKENS, [90, 139, 140], BLOCKS) for each in models), 0.02)


def test_the_output_may_be_hidden_states(build):
    *body, head = random_decoder(ONE_LAYER, "bfloat16").ops
    program = Program(tuple(body), head.x)
    actual = mixed_logits(build(program)[0])
    assert actual.dtype == np.float32
    assert_close(actual, mixed_logits(reference(program)[0]), 0.2)


@pytest.mark.parametrize("part", ["keys", "values"])
@pytest.mark.parametrize(
    ("kv_dtype", "largest", "too_large"),
    [("float16", 65519, -65520), ("bfloat16", 1e30, 3.4e38), ("float32", 1e30, np.inf)],
)
def test_kv_that_its_type_cannot_hold_gives_nan_from_there_on(
    build, part, kv_dtype, largest, too_large
):
    rows = {name: np.ones((5, 2)) for name in ("queries", "keys", "values")}
    rows[part][1:3, 0] = largest, too_large
    program = attending(**rows)
    model, memory = build(program, kv_dtype)
    chunks = [ScheduledChunk(range(4), 0, [0], True, True), ScheduledChunk([4], 4, [0], True)]
    found = np.concatenate([model.forward(Batch.of([chunk])) for chunk in chunks])
    assert np.isfinite(found[:2]).all()
    assert np.isnan(found[2:]).all()
    keys, values = layers_of(memory)[0][0, 0]
    assert keys.view(16, 2)[2].isnan().all()
    assert values.view(16, 2)[2].tolist() == [0, 0]


@pytest.mark.parametrize(("head_dim", "block_size"), [(12, 32), (64, 16)])
def test_int8_kv_gives_the_references_rows_and_blocks(build, head_dim, block_size):
    queries, keys, values = np.random.default_rng(0).standard_normal((3, 72, head_dim))
    keys[:, 1] += 30
    values *= np.geomspace(1e-9, 1e9, 72)[:, None]  # Far beyond float16, on both sides.
    values[70, 3] = np.inf
    program = attending(queries * head_dim**-0.5, keys, values)
    chunks = [
        ScheduledChunk(range(start, end), start, BLOCKS, True, True)
        for start, end in ((0, 68), (68, 69), (69, 72))
    ]
    pairs = build(program, "int8", block_size), reference(program, "int8", block_size)
    actual, expected = (
        np.concatenate([model.forward(Batch.of([chunk])) for chunk in chunks]) for model, _ in pairs
    )
    assert np.isnan(actual[70:]).all()
    sizes = np.abs(expected[:70]).max(1, keepdims=True)
    assert_close(actual[:70] / sizes, expected[:70] / sizes, 0.01)
    ours, theirs = (
        LayerCache(layers_of(memory)[0].cpu(), head_dim, False).read(torch.tensor(BLOCKS), 72)
        for _, memory in pairs
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_queries_need_not_fit_the_type_of_the_kv(build):
    program = attending([[1e6], [2**17]], [[0], [2**-14]], [[0], [1]])
    found = logits_at(build(program, "float16")[0], [0, 1], [2], [0])
    assert_close(found, [[1 / (1 + np.exp(-8))]])


@pytest.mark.parametrize(("split", "rank"), [(Split(), 0), (Split(2, 2), 0)])
def test_a_model_is_profiled_before_it_has_a_pool(device, split, rank):
    program = shard_of(random_decoder(SIZES, "float32"), split, split.coords(rank))
    layout = KvLayout(program.kv_layers, 16, "float32", False)
    options = {"max_num_seqs": 2, "max_model_len": 10, "kernels": DeviceKernels()}
    model = TritonModel(program, None, device=device, **options)
    assert (model.profile(layout, 14) > 0) == (device.type == "cuda")
    model.attach(DeviceMemory(layout, 12, device))
    if split == Split():
        assert_close(mixed_logits(model), mixed_logits(reference(program)[0]))


def test_on_a_cpu_it_shares_the_bytes_of_plain_memory(device):
    program = random_decoder(ONE_LAYER, "float32")
    standard, memory = reference(program)
    options = {"device": device, "kernels": DeviceKernels()}
    if device.type == "cuda":
        with pytest.raises(ValueError, match="its KV is on cpu"):
            TritonModel(program, memory, **options)
        return
    TritonModel(program, memory, **options).forward(MIXED[0])
    assert_close(standard.forward(MIXED[1]), mixed_logits(reference(program)[0]))


def test_blocks_past_32_bits_of_offset_are_reached(device):
    program = random_decoder(ONE_LAYER, "float32")
    layout = KvLayout(program.kv_layers, 16, "float16", False)
    far = 2**32 // layout.block_bytes + 1
    is_cpu = device.type == "cpu"  # There, pages that are never touched cost nothing.
    memory = KvMemory(layout, far + 1) if is_cpu else DeviceMemory(layout, far + 1, device)
    model = TritonModel(program, memory, device=device, kernels=DeviceKernels(), enforce_eager=True)
    expected = logits_at(reference(program, "float16")[0], TOKENS, [9], [0])
    assert_close(logits_at(model, TOKENS, [9], [far]), expected, 0.02)
    assert layers_of(memory)[0][far].any()
