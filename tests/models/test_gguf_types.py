"""Each of GGUF's types against the `gguf` package."""

from functools import partial

import gguf
import numpy as np
import pytest

from baton.engine.formats.checkpoint import Checkpoint
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.ops import Lookup, Value
from baton.kernels.reference import ReferenceModel
from baton.runtime.errors import ModelError
from baton.runtime.model_files.gguf import read_gguf
from support.in_process import random_prompt
from support.inputs import ggufs
from support.kernels import logits_of, program_of, run_ops
from support.models import logits_from, save_model

TOKENS, CUTS = random_prompt(40), [1, 17, 39, 40]
NATIVE = partial(NativeModel, choose_kernels().library)


def decoded(data, name):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def is_decodable(type_):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8), type_)
    except NotImplementedError:
        return False
    return True


TYPES = [type_.name for type_ in gguf.GGMLQuantizationType if is_decodable(type_)]
ROUNDED = "IQ2_XS", "IQ2_S"


def random_blocks(name, *shape):
    weights = np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)
    return ggufs.encoded(weights.reshape(-1, shape[-1]), name).reshape(*shape[:-1], -1)


def checkpoint_of(folder, *tensors):
    model = read_gguf(ggufs.write(folder / "a.gguf", "llama", {}, tensors))
    return Checkpoint(model, None, "auto", lambda _: None)


def assert_holds(actual, expected, name, tolerance=1e-6):
    if name in ROUNDED:  # Any code of 2.5 bits is off by 2 ** -2.5, or 18%, on normal weights.
        assert np.linalg.norm(actual - expected) < 0.025 * np.linalg.norm(expected)
    else:
        np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max())


@pytest.mark.parametrize("name", TYPES)
def test_each_type_works_for_a_stack_of_experts(tmp_path, name):
    data = random_blocks(name, 3, 5, 512)
    experts = checkpoint_of(tmp_path, ("a.weight", data, name)).stacked("a", (3, 5, 512), False)
    actual = np.stack([each.weight.floats(slice(1, 4)) for each in experts])
    assert_holds(actual, decoded(data, name)[:, 1:4], name)


@pytest.mark.parametrize("name", TYPES)
def test_each_type_works_for_embeddings_on_the_native_kernels(tmp_path, name):
    data = random_blocks(name, 9, 512)
    data[2] = 0
    table = checkpoint_of(tmp_path, ("a.weight", data, name)).matrix("a", 9, 512)
    actual = run_ops(NATIVE, [Lookup(Value(512), table)], 9)
    assert_holds(actual, decoded(data, name), name, tolerance=2e-3)  # Scales are float16 here.


@pytest.mark.parametrize("name", ["TQ2_0", "IQ2_XXS", "IQ3_S", "IQ4_XS", "Q4_0"])
def test_a_scale_that_is_not_finite_is_reported(tmp_path, name):
    data = random_blocks(name, 2, 256)
    data[1] = 0xFF
    with pytest.raises(ModelError, match=r"a has a scale of nan.*fetch it again"):
        checkpoint_of(tmp_path, ("a.weight", data, name)).matrix("a", 2, 256).read(slice(0, 2))


@pytest.mark.parametrize("is_read_by_the_family", [False, True])
def test_nvfp4s_second_scale_is_applied_once(tmp_path, is_read_by_the_family):
    data, scales = random_blocks("NVFP4", 3, 5, 64), np.float32([0.5, 3, 0.1])
    more = [(f"a.{name}", scales, "F32") for name in ("scale", "input_scale")]
    checkpoint = checkpoint_of(tmp_path, ("a.weight", data, "NVFP4"), *more)
    applied = checkpoint.vector("a.scale", 3) if is_read_by_the_family else np.ones(3)
    experts = checkpoint.stacked("a", (3, 5, 64), False)
    actual = np.stack([each.weight.floats(slice(0, 5)) for each in experts]).T * applied
    assert_holds(actual, decoded(data, "NVFP4").T * scales, "NVFP4")
    checkpoint.tensors.require_all_found(())


@pytest.mark.parametrize("half", [0, 1])
def test_a_file_that_mixes_the_exact_types_matches_the_original(tmp_path, half):
    oracle = save_model(tmp_path, "llama", **ggufs.WIDE)
    types = [name for name in TYPES[half::2] if name not in ROUNDED]
    path = ggufs.convert(oracle, tmp_path / "a.gguf", types[::-1])
    expected = logits_from(oracle, TOKENS, CUTS)
    for options in {"build": ReferenceModel}, {"dtype": "float32"}:
        np.testing.assert_allclose(logits_of(path, TOKENS, CUTS, **options), expected, 0, 1e-4)
    # Logits are about 1.5, and here inputs have 8 bits.
    np.testing.assert_allclose(logits_of(path, TOKENS, CUTS), expected, 0, 0.25)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ4_XS", "MXFP4", "Q5_0", "Q5_K", "Q6_K"])
def test_types_of_4_to_6_bits_stay_within_a_fifth_of_their_size(tmp_path, name):
    data = random_blocks(name, 2, 256)
    matrix = checkpoint_of(tmp_path, ("a.weight", data, name)).matrix("a", 2, 256)
    assert data.nbytes <= matrix.num_bytes(None) <= 1.2 * data.nbytes


def test_quantized_weights_stay_small_unless_float32_is_asked_for(tmp_path):
    oracle = save_model(tmp_path, "llama", **ggufs.WIDE)
    model = read_gguf(ggufs.convert(oracle, tmp_path / "a.gguf", ["Q4_K"]))
    file_bytes = sum(t.num_bytes for t in model.tensors.values() if len(t.shape) == 2)
    for dtype, bits in ("auto", 5), ("float16", 5), ("float32", 32):
        assert (
            program_of(model, dtype).num_bytes("int8" if bits == 5 else None)
            == file_bytes / 4.5 * bits
        )
