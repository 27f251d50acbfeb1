"""Whole models on Triton's kernels, against transformers and the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels.device_memory import DeviceMemory, pool_of
from baton.kernels.dtypes import Rope
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.matrices import INT4, INT8
from baton.kernels.model import Batch, ScheduledChunk, forward
from baton.kernels.random_weights import random_weights
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton.checking import DeviceKernels
from baton.kernels.triton.model import TritonModel
from baton.kernels.weights import Linear, Norm
from baton.runtime.model_files.folder import ModelFolder
from support.in_process import random_prompt
from support.kernels import CODINGS, SPEC, logits_at, weights_of
from support.models import FAMILIES, logits_from, save_model

TOKENS = random_prompt(140)
BLOCKS = [5, 0, 3, 1, 4, 9, 7, 8, 6]
ONE_LAYER = replace(SPEC, num_layers=1)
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


def reference(spec, weights, kv_dtype="float32", block_size=16):
    memory = KvMemory(KvLayout.of(spec, block_size, kv_dtype), 12)
    memory.bytes[:] = 0xFF
    return ReferenceModel(spec, weights, memory, 1), memory


def mixed_logits(model):
    return np.concatenate([forward(model, batch) for batch in MIXED])


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(each).float().cpu() for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def tolerance_of(model):
    """Logits are about 1 in size, and a GPU expands codes to 16 bits."""
    return {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.2}[model.dtype]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(build, tmp_path, family):
    oracle, cuts = save_model(tmp_path, family), [17, 26, 27]
    model, _ = build(*weights_of(ModelFolder(tmp_path)))
    assert_close(logits_at(model, TOKENS, cuts, BLOCKS), logits_from(oracle, TOKENS[:27], cuts))


@pytest.mark.parametrize(
    ("form", "kv_dtype", "block_size"),
    [("float32", "float32", 48), ("float16", "bfloat16", 32), ("bfloat16", "float16", 16)],
)
def test_a_mixed_batch_gives_the_references_logits_and_blocks(build, form, kv_dtype, block_size):
    weights, tolerance = random_weights(SPEC, form), 1e-4 if form == "float32" else 0.2
    model, memory = build(SPEC, weights, kv_dtype, block_size)
    standard, standard_memory = reference(SPEC, weights, kv_dtype, block_size)
    assert model.dtype == getattr(torch, form)
    assert_close(mixed_logits(model), mixed_logits(standard), tolerance)
    assert_close(pool_of(memory), pool_of(standard_memory), tolerance)


@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_each_coding_matches_the_reference(build, coding):
    weights = random_weights(ONE_LAYER, coding)
    model, standard = build(ONE_LAYER, weights)[0], reference(ONE_LAYER, weights)[0]
    actual, expected = (logits_at(each, TOKENS, [35], BLOCKS) for each in (model, standard))
    assert_close(actual, expected, tolerance_of(model))


def test_matrices_may_differ_in_form_order_and_bias(build, monkeypatch):
    monkeypatch.setattr("baton.kernels.matrices._SLAB_WEIGHTS", 500)
    rng, weights = np.random.default_rng(0), random_weights(ONE_LAYER, "float32", INT4, INT4, INT8)
    layer = weights.layers[0]
    key = replace(layer.key.weight, order=rng.permutation(40).astype(np.int32))
    key = Linear(key, rng.standard_normal(24, np.float32))
    weights = replace(weights, layers=[replace(layer, key=key)])
    model = build(ONE_LAYER, weights)[0]
    expected = mixed_logits(reference(ONE_LAYER, weights)[0])
    assert_close(mixed_logits(model), expected, tolerance_of(model))


def test_int8_is_the_reference_on_rounded_weights(build):
    weights, rounded = (random_weights(ONE_LAYER, "float32") for _ in range(2))
    for rows in (matrix.read(slice(None)) for matrix in rounded.matrices()):
        for group in np.split(rows, range(32, rows.shape[1], 32), axis=1):
            step = np.float16(abs(group).max(1, keepdims=True) / 127)
            group[:] = (group / step).round() * step
    model = build(ONE_LAYER, weights, quantization="int8")[0]
    expected = mixed_logits(reference(ONE_LAYER, rounded)[0])
    assert_close(mixed_logits(model), expected, tolerance_of(model))


def rope(head_dim):
    return Rope(tuple(0.7**i for i in range(head_dim // 2)), 1.2)


SHAPES = {
    "odd heads, no rope": {"head_dim": 7, "rope": None},
    "wide heads": {"head_dim": 130, "rope": rope(130), "num_heads": 2},
    "a group above a tile": {"num_heads": 17, "num_kv_heads": 1, "mlp_size": 1100},
    "a window": {"windows": (70,), "norm": "layer", "activation": "gelu_tanh"},
}


@pytest.mark.slow
@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_long_contexts_and_odd_shapes_match_the_reference(build, changes):
    spec = replace(ONE_LAYER, **changes)
    weights, rng = random_weights(spec, "float32"), np.random.default_rng(0)
    first, second = (Norm(*rng.random((2, spec.head_dim), np.float32)) for _ in range(2))
    layer = replace(weights.layers[0], query_norm=first, key_norm=second)
    weights = replace(weights, layers=[layer])
    chunks = [
        ScheduledChunk(TOKENS[:90], 0, BLOCKS, False),
        ScheduledChunk(TOKENS[90:139], 90, BLOCKS, True, wants_all_logits=True),
        ScheduledChunk(TOKENS[139:], 139, BLOCKS, True),
    ]
    models = build(spec, weights)[0], reference(spec, weights)[0]
    assert_close(*(np.concatenate([forward(m, Batch.of([s])) for s in chunks]) for m in models))


@pytest.mark.slow
def test_the_heads_of_real_models_match_the_reference(build):
    """Their size and KV type compile to another kernel than any above."""
    spec = replace(ONE_LAYER, head_dim=128, rope=rope(128), num_heads=8, num_kv_heads=2)
    weights, cuts = random_weights(spec, "float16"), [90, 139, 140]
    models = build(spec, weights, "float16")[0], reference(spec, weights, "float16")[0]
    assert_close(*(logits_at(each, TOKENS, cuts, BLOCKS) for each in models), 0.02)


@pytest.mark.parametrize("copy", [0, 1])
def test_a_ranks_shard_matches_the_reference_after_every_stage(build, copy):
    """Copy 1 holds nothing of the short sequence, and copy 0 nothing of the long one's start."""
    spec = replace(SPEC, windows=(9, 0), keeps_residual=bool(copy), is_post_norm=True)
    weights = replace(random_weights(spec, "float32"), embedding=None)
    model, standard = build(spec, weights)[0], reference(spec, weights)[0]
    for whole in MIXED:
        batch = whole.for_context_rank(copy, 2, 16, spec.window_size)
        ours, theirs = model.embed(batch), standard.embed(batch)
        assert not model.residual(ours).any()
        standard.residual(theirs).normal_(generator=torch.Generator().manual_seed(0))
        model.residual(ours).copy_(standard.residual(theirs))
        for number in spec.all_stages:
            model.run(batch, ours, range(number, number + 1))
            standard.run(batch, theirs, range(number, number + 1))
            assert_close(model.residual(ours), standard.residual(theirs))
            if number % 4 == 1:
                for pair in zip(model.attended(ours), standard.attended(theirs), strict=True):
                    assert_close(*pair)
    assert model.num_stages_run == standard.num_stages_run


def test_keys_and_values_too_large_for_fp16_are_clamped(build):
    weights = random_weights(ONE_LAYER, "float32")
    loud = replace(weights.layers[0], attention_norm=Norm(np.full(40, 1e6, np.float32)))
    model, memory = build(ONE_LAYER, replace(weights, layers=[loud]), "float16")
    forward(model, Batch.of([ScheduledChunk(TOKENS[:16], 0, [0], False)]))
    assert pool_of(memory)[0].abs().max() == 65504


def test_a_model_is_profiled_before_it_has_a_pool(device):
    weights, layout = random_weights(SPEC, "float32"), KvLayout.of(SPEC, 16, "float32")
    options = {"max_num_seqs": 2, "max_model_len": 40, "kernels": DeviceKernels()}
    model = TritonModel(SPEC, weights, None, device=device, **options)
    assert (model.profile(layout, 50) > 0) == (device.type == "cuda")
    model.attach(DeviceMemory(layout, 12, device))
    assert_close(mixed_logits(model), mixed_logits(reference(SPEC, weights)[0]))


def test_on_a_cpu_it_shares_the_bytes_of_plain_memory(device):
    weights = random_weights(ONE_LAYER, "float32")
    standard, memory = reference(ONE_LAYER, weights)
    options = {"device": device, "kernels": DeviceKernels()}
    if device.type == "cuda":
        with pytest.raises(ValueError, match="its KV is on cpu"):
            TritonModel(ONE_LAYER, weights, memory, **options)
        return
    forward(TritonModel(ONE_LAYER, weights, memory, **options), MIXED[0])
    assert_close(forward(standard, MIXED[1]), mixed_logits(reference(ONE_LAYER, weights)[0]))


def test_blocks_past_32_bits_of_offset_are_reached(device):
    spec, weights = ONE_LAYER, random_weights(ONE_LAYER, "float32")
    layout = KvLayout.of(spec, 16, "float16")
    far = 2**32 // layout.block_bytes + 1
    is_cpu = device.type == "cpu"  # There, pages that are never touched cost nothing.
    memory = KvMemory(layout, far + 1) if is_cpu else DeviceMemory(layout, far + 1, device)
    options = {"kernels": DeviceKernels(), "enforce_eager": True}
    model = TritonModel(spec, weights, memory, device=device, **options)
    expected = logits_at(reference(spec, weights, "float16")[0], TOKENS, [9], [0])
    batch = Batch.of([ScheduledChunk(TOKENS[:9], 0, [far], True, wants_all_logits=True)])
    assert_close(np.asarray(forward(model, batch))[-1:], expected, 0.02)
    assert pool_of(memory)[far].any()
