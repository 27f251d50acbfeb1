"""Quantized safetensors checkpoints against the same models in floats."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import torch as torch_files
from safetensors.numpy import load_file, save_file

from baton.engine.formats.checkpoint import Checkpoint, read_quant_method
from baton.engine.models.architecture import read_architecture
from baton.kernels.matrices import FP8, INT8, Matrix
from baton.kernels.reference import ReferenceModel
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.folder import ModelFolder
from support.in_process import random_prompt
from support.inputs.quantized import SCHEMES, compressed, float8, group, quantize
from support.kernels import logits_of, program_of
from support.models import edit_json, logits_from, save_model

TOKENS, CUTS = random_prompt(40), [1, 17, 39, 40]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def checkpoint_of(folder, tensors, quantization=None, dtype="auto", keeps_fp8=False):
    save_file(
        {name: each.copy("C") for name, each in tensors.items()}, folder / "model.safetensors"
    )
    method = read_quant_method({"quantization_config": quantization})
    return Checkpoint(ModelFolder(folder), method, dtype, lambda _: None, keeps_fp8)


def whole(matrix):
    return np.concatenate([matrix.floats(rows) for rows in matrix.slabs()])


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr("baton.kernels.matrices._SLAB_WEIGHTS", 1300)  # No word ends with a slab.


@pytest.mark.parametrize(
    ("scheme", "family"),
    [
        *((each, "qwen2") for each in SCHEMES),
        ("gptq, act-order", "gpt2"),
        ("fp8, as Ministral 3", "ministral3"),
        # Granite stacks its experts, and Mixtral has a tensor for each.
        *((each, "granitemoe") for each in ("fp8", "fp8, as Ministral 3", "W4A16, zero points")),
        *((each, "mixtral") for each in ("fp8", "W4A16, act-order", "W8A8", "awq")),
    ],
)
def test_a_checkpoint_matches_the_original(tmp_path, small_slabs, scheme, family):
    # With every expert chosen, no rounding can change the choice.
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3}
    changes = experts if family in ("granitemoe", "mixtral") else {}
    expected = logits_from(quantize(tmp_path, scheme, family, **changes), TOKENS, CUTS)
    exact = logits_of(tmp_path, TOKENS, CUTS, dtype="float32")
    np.testing.assert_allclose(exact, expected, 0, 1e-4)
    reference = logits_of(tmp_path, TOKENS, CUTS, build=ReferenceModel)
    if "fp8" in scheme:  # Its weights are rounded to int8, which a random model amplifies.
        held, stored = (
            program_of(ModelFolder(tmp_path), t).matrices() for t in ("auto", "float32")
        )
        assert max(map(relative_error, map(whole, held), map(whole, stored))) < 0.007
        expected = reference
    else:
        np.testing.assert_allclose(reference, expected, 0, 1e-4)
    # Here each product's inputs have 8 bits, which costs it about 0.6%.
    assert relative_error(logits_of(tmp_path, TOKENS, CUTS), expected) < 0.04
    down = next(m for m in program_of(ModelFolder(tmp_path)).matrices() if m.shape == (96, 160))
    assert 8 * down.num_bytes(None) <= (9 if "8" in scheme else 5) * 96 * 160


def test_rounding_fp8_to_int8_adds_a_quarter_of_fp8s_own_error(tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.02, (64, 1000))
    scale = np.float32(abs(weights).max() / 448)
    codes = (weights / scale).astype(ml_dtypes.float8_e4m3fn)
    tensors = {"a.weight": codes, "a.weight_scale": np.array(scale)}
    held = whole(checkpoint_of(tmp_path, tensors, {"quant_method": "fp8"}).matrix("a", 64, 1000))
    stored = np.float32(codes) * scale
    assert relative_error(held, stored) < 0.006 < relative_error(stored, weights) / 4


@pytest.mark.parametrize(
    ("block", "form"),
    [((128, 128), FP8), ((1, 300), FP8), ((200, 300), FP8), ((64, 256), FP8), ((128, 64), INT8)],
)
def test_fp8_is_kept_exactly_if_its_blocks_allow(tmp_path, small_slabs, block, form):
    codes, scales, weights = float8(np.random.default_rng(0), (200, 300), block)
    tensors = {"a.weight": codes, "a.weight_scale": scales}
    values = {"quant_method": "fp8", "weight_block_size": block}
    matrix = checkpoint_of(tmp_path, tensors, values, keeps_fp8=True).matrix("a", 200, 300)
    assert matrix.form == form
    assert relative_error(whole(matrix), weights) < (1e-6 if form == FP8 else 0.01)
    for part in range(128, 300), range(160, 300):  # As tensor parallelism cuts it.
        assert relative_error(whole(matrix.columns(part)), weights[:, part]) < 0.01


def test_a_transposed_stack_of_fp8_has_transposed_scales(tmp_path, small_slabs):
    rng, values = np.random.default_rng(0), {"quant_method": "fp8", "weight_block_size": [32, 32]}
    parts = zip(*(float8(rng, (96, 40), (32, 32)) for _ in range(3)), strict=True)
    codes, scales, weights = map(np.stack, parts)
    checkpoint = checkpoint_of(tmp_path, {"a": codes, "a_scale_inv": scales}, values, "float32")
    experts = checkpoint.stacked("a", (3, 40, 96), is_transposed=True)
    np.testing.assert_allclose([whole(each.weight).T for each in experts], weights, 1e-6)


def mxfp4(exponents):
    """A stack of three, each [40, 64]. `exponents` are added to typical ones."""
    rng = np.random.default_rng(0)
    scales = rng.integers(119, 123, (3, 40, 2)) + exponents
    return {
        "a_blocks": rng.integers(0, 256, (3, 40, 2, 16), np.uint8),
        "a_scales": np.uint8(scales),
    }


def read_mxfp4(folder, tensors, dtype="auto"):
    checkpoint = checkpoint_of(folder, tensors, {"quant_method": "mxfp4"}, dtype)
    experts = checkpoint.stacked("a", (3, 40, 64), is_transposed=True)
    return np.stack([whole(each.weight).T for each in experts])


def decode_mxfp4(tensors):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    parts = map(torch.tensor, tensors.values())
    return convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy()


@pytest.mark.parametrize(
    "exponents",
    [0, -100 * (np.arange(3) == 0)[:, None, None], -100 * (np.arange(40) < 30)[:, None]],
    ids=["typical", "an unused expert", "unused rows"],
)
def test_mxfp4_holds_the_weights_that_transformers_finds(tmp_path, small_slabs, exponents):
    tensors = mxfp4(exponents)
    np.testing.assert_allclose(read_mxfp4(tmp_path, tensors), decode_mxfp4(tensors), 1e-6)


def test_gpt_oss_in_mxfp4_matches_the_original(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 3}
    oracle = save_model(tmp_path, "gpt_oss", **sizes, num_experts_per_tok=3)
    tensors, rng = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    for name, weight in oracle.named_parameters():
        if weight.dim() == 3:
            count, inputs, outputs = tensors.pop(name).shape
            scales = rng.integers(121, 124, (count, outputs, inputs // 32), np.uint8)
            blocks = rng.integers(0, 256, (*scales.shape, 16), np.uint8)
            tensors |= (parts := {f"{name}_blocks": blocks, f"{name}_scales": scales})
            weight.data = torch.tensor(decode_mxfp4(parts))
    expected = logits_from(oracle, TOKENS, CUTS)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    reference = logits_of(tmp_path, TOKENS, CUTS, build=ReferenceModel)
    np.testing.assert_allclose(reference, expected, 0, 1e-4)
    assert relative_error(logits_of(tmp_path, TOKENS, CUTS), expected) < 0.04


@pytest.mark.parametrize(("exponents", "message"), [(30, "beyond"), (-30, "too small for")])
def test_scales_that_float16_cannot_hold_need_float32(tmp_path, exponents, message):
    tensors = mxfp4(exponents)
    with pytest.raises(ModelError, match=f"a has .* {message} float16; use --dtype float32"):
        read_mxfp4(tmp_path, tensors)
    np.testing.assert_allclose(
        read_mxfp4(tmp_path, tensors, "float32"), decode_mxfp4(tensors), 1e-6
    )


def test_an_fp8_weight_that_is_not_a_number_is_reported(tmp_path):
    codes = np.full((2, 32), 0x7F, np.uint8).view(ml_dtypes.float8_e4m3fn)
    tensors = {"a.weight": codes, "a.weight_scale": np.ones(1, np.float32)}
    with pytest.raises(ModelError, match=r"a has a scale of nan.*fetch it again"):
        whole(checkpoint_of(tmp_path, tensors, {"quant_method": "fp8"}).matrix("a", 2, 32))
    kept = checkpoint_of(tmp_path, tensors, {"quant_method": "fp8"}, keeps_fp8=True)
    with pytest.raises(ModelError, match=r"a has weights that are not finite; fetch it again"):
        whole(kept.matrix("a", 2, 32))


def test_a_transposed_stack_is_read_once_for_each_matrix(tmp_path, small_slabs, monkeypatch):
    weights = np.random.default_rng(0).standard_normal((2, 100, 400), np.float32)
    experts = checkpoint_of(tmp_path, {"a": weights}).stacked("a", (2, 400, 100), True)
    counts, read = [], np.fromfile
    monkeypatch.setattr(np, "fromfile", lambda *a, **k: counts.append(a[2]) or read(*a, **k))
    for expert, expected in zip(experts, weights, strict=True):
        for half in 0, 1:
            actual = whole(expert.weight.take(range(half, 400, 2)))
            np.testing.assert_array_equal(actual, expected.T[half::2])
    assert sum(counts) == weights.nbytes


def test_scattered_rows_are_read_without_most_of_those_between(tmp_path, small_slabs):
    rng = np.random.default_rng(0)
    pack, values = SCHEMES["W4A16, zero points"]
    parts, weights = pack(rng, (1000, 64), **values)
    tensors = {f"a.{name}": part for name, part in parts.items()}
    rows, counts = rng.permutation(1000)[:500], []
    for stored in (
        checkpoint_of(tmp_path, tensors, values).matrix("a", 1000, 64),
        Matrix.of(np.float32(weights)),
    ):
        counted = replace(
            stored, read=lambda r, m=stored: counts.append(r.stop - r.start) or m.read(r)
        )
        np.testing.assert_allclose(whole(counted.take(rows)), weights[rows], 0, 1e-6)
    assert sum(counts) < 2 * 600


AT = "model.layers.1.mlp.down_proj."


def change_tensor(folder, name, change):
    tensors = torch_files.load((folder / "model.safetensors").read_bytes())
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    torch_files.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t + 2**30, "does not make groups of 32"),
        ("gptq", "qweight", lambda t: t[1:], r"is \[19, 96\], but config.json implies \[20, 96\]"),
        ("awq", "scales", lambda t: t[1:], r"is \[4, 96\]"),
        ("awq", "qzeros", lambda t: t.view(torch.float32), "is float32; use int32"),
        ("bitsandbytes", "weight", lambda t: t[1:], "implies"),
        ("bitsandbytes", "weight.absmax", lambda t: t[1:], "implies"),
        ("bitsandbytes", "weight.quant_map", lambda t: t * np.nan, "beyond"),
        ("bitsandbytes", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "damaged"),
        ("fp8", "weight_scale_inv", lambda t: t[1:], r"is \[2, 3\], but .* implies .*\[3, 3\]"),
        ("fp8", "weight_scale_inv", lambda t: None, "lack"),
        ("W4A16", "weight_packed", lambda t: t[:, 1:], r"implies \[96, 20\]"),
        ("W4A16", "weight_scale", lambda t: t[:, :1], r"implies \[96, 5\]"),
        ("W4A16, zero points", "weight_zero_point", lambda t: None, "lack"),
        ("W4A16, act-order", "weight_g_idx", lambda t: None, "lack"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, scheme, name, change, message):
    quantize(tmp_path, scheme)
    change_tensor(tmp_path, AT + name, change)
    with pytest.raises(ModelError, match=message) as raised:
        program_of(ModelFolder(tmp_path))
    assert AT + name in str(raised.value)


@pytest.mark.parametrize(
    ("scheme", "names"),
    [
        ("fp8, as Ministral 3", ["weight", "weight_scale_inv"]),
        ("W4A16, zero points", ["weight_packed", "weight_scale", "weight_zero_point"]),
        ("W4A16, act-order", ["weight_g_idx"]),
    ],
)
def test_the_digest_covers_each_tensor_in_use(tmp_path, scheme, names):
    def digest():
        architecture = read_architecture(files := ModelFolder(tmp_path))
        checkpoint = Checkpoint(files, architecture.quant_method, "auto", lambda _: None)
        architecture.program(checkpoint)
        return checkpoint.tensors.digest()

    quantize(tmp_path, scheme)
    digests = {digest()}
    for name in names:
        change_tensor(tmp_path, AT + name, lambda t: t.roll(1, 0) if t.dim() else 2 * t)
        digests.add(digest())
    assert len(digests) == 1 + len(names)


def test_a_layer_that_no_group_describes_is_named(tmp_path):
    quantize(tmp_path, "W8A8")
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES["W8A8, fp8"][1])
    with pytest.raises(ModelError, match=r"q_proj is quantized to int8, but no group"):
        program_of(ModelFolder(tmp_path))


W4 = group(4, "group", group_size=128)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (compressed(W4)[1] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(W4)[1] | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (compressed(W4)[1] | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (compressed(W4)[1] | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed(W4, W4 | {"format": "nvfp4-pack-quantized"})[1], "nvfp4-pack-quantized"),
        (compressed(W4 | {"format": "marlin-24"})[1], "marlin-24"),
        (compressed(W4 | {"output_activations": {"num_bits": 8}})[1], "output_activations"),
        (compressed(W4 | {"input_activations": {"num_bits": 4}})[1], "activations.num_bits = 4"),
        (compressed(W4 | {"weights": None})[1], "quantizes no weights"),
        (compressed(group(3, "channel"))[1], "num_bits = 3"),
        (compressed(group(4, "tensor_group"))[1], "tensor_group"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(values, message):
    with pytest.raises(UnsupportedModel, match=message):
        read_quant_method({"quantization_config": values})
