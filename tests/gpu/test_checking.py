"""The check at start-up, and the PyTorch fallbacks."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from baton.kernels.matrices import FP8, INT4, Matrix, QuantizedRows
from baton.kernels.random_programs import decoder_of, random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton import torch_fallbacks
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.model import TritonModel
from support.in_process import random_prompt
from support.kernels import SIZES, WITH_EXPERTS, layout_of, logits_at, make

DELTA_NET = {"attention_interval": 2, "num_delta_heads": 2, "delta_head_dim": 8}
SMALL = replace(SIZES, num_heads=2, num_kv_heads=1)
HYBRID = random_decoder(replace(SMALL, num_experts=2, **DELTA_NET), INT4)


@pytest.fixture
def checked(device):
    """The kernels that are left of these once a model has checked them."""

    def checked(program, kernels, kv_dtype="float16", **options):
        model = TritonModel(program, None, device=device, enforce_eager=True, **options)
        model.kernels = kernels
        model.check_kernels(layout_of(program, kv_dtype=kv_dtype, is_transposed=False))
        return model.kernels

    return checked


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [
        ("bfloat16", "float16"),
        pytest.param("bfloat16", "int8", marks=pytest.mark.slow),
        pytest.param("float16", "bfloat16", marks=pytest.mark.slow),
        pytest.param("float32", "float32", marks=pytest.mark.slow),
        pytest.param("bfloat16", "float32", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_matches_its_fallback(checked, dtype, kv_dtype):
    assert checked(HYBRID, DeviceKernels(), kv_dtype, dtype=getattr(torch, dtype)).warnings == ()


@pytest.mark.slow
def test_windows_are_checked_in_their_own_tables(checked):
    program = random_decoder(replace(SMALL, window=20), "bfloat16")
    assert checked(program, DeviceKernels()).warnings == ()


def test_only_the_kernels_widths_and_types_that_are_served_are_tried(checked, fallbacks):
    calls = set()

    def noting(name, *arguments):
        first = arguments[0].rows if name == "add_and_normalize" else None
        calls.add((name, first.shape[1], arguments[-1]) if first is not None else name)
        return getattr(fallbacks, name)(*arguments)

    kernels = DeviceKernels(*(partial(noting, name) for name in DeviceKernels.names()))
    checked(random_decoder(SMALL, "bfloat16"), kernels)
    norms = {call for call in calls if isinstance(call, tuple)}
    assert calls - norms == {"activate", "prepare_heads", "attend"}
    assert norms == {("add_and_normalize", SMALL.hidden_size, torch.bfloat16)}


@pytest.mark.parametrize("name", ["multiply", "route", "apply_experts"])
def test_a_kernel_that_does_not_compile_falls_back_alone(checked, fallbacks, name):
    def refuse(*_):
        raise RuntimeError("at 3:4\nno such instruction")

    kernels = checked(HYBRID, replace(fallbacks, **{name: refuse}))
    assert getattr(kernels, name) is getattr(fallbacks, name)
    (warning,) = kernels.warnings
    assert f"{name} does not run (RuntimeError: no such instruction)" in warning


def test_a_fallback_that_reads_indices_on_the_host_rules_out_graphs(fallbacks):
    assert DeviceKernels(multiply=fallbacks.multiply).can_be_captured
    for name in "attend", "convolve", "apply_delta_rule", "apply_experts":
        assert not DeviceKernels(**{name: getattr(fallbacks, name)}).can_be_captured


def test_a_kernel_that_is_wrong_in_one_row_is_caught(checked, fallbacks):
    def skewed(work, metadata):
        fallbacks.attend(work, metadata)
        if len(work.gathered) > 30:
            work.gathered[-1] *= 1.2

    kernels = checked(HYBRID, replace(fallbacks, attend=skewed))
    assert kernels.attend is fallbacks.attend
    (warning,) = kernels.warnings
    assert "attend does not match" in warning


@pytest.mark.parametrize(("factor", "is_kept"), [(1.125, True), (1.3, False)])
def test_an_fp8_kernel_may_be_off_by_one_code(checked, fallbacks, factor, is_kept):
    rng = np.random.default_rng(0)

    def matrix(shape):
        codes = torch.tensor(rng.normal(size=shape)).to(torch.float8_e4m3fn).view(torch.int8)
        scales = np.full((shape[0], -(-shape[1] // FP8.group_size)), 0.1, np.float32)
        return Matrix.of(QuantizedRows(FP8, codes.numpy(), scales))

    skewed = {
        name: lambda *arguments, name=name: getattr(fallbacks, name)(*arguments) * factor
        for name in ("multiply", "apply_experts")
    }
    program = decoder_of(replace(SMALL, num_experts=2), matrix, rng)
    kernels = checked(program, replace(fallbacks, **skewed), dtype=torch.bfloat16)
    assert len(kernels.warnings) == (0 if is_kept else 2)


@pytest.mark.parametrize("name", ["convolve", "apply_delta_rule", "prepare_heads"])
def test_a_kernel_that_writes_nothing_to_the_pool_is_caught(checked, fallbacks, name):
    def forgetful(first, *arguments):
        pool = arguments[0].pool if name == "prepare_heads" else first.pool.floats
        before = pool.clone()
        found = getattr(fallbacks, name)(first, *arguments)
        pool.copy_(before)
        return found

    (warning,) = checked(HYBRID, replace(fallbacks, **{name: forgetful})).warnings
    assert f"{name} does not match" in warning


def test_a_model_of_nothing_but_fallbacks_matches_the_reference(build, fallbacks, monkeypatch):
    monkeypatch.setattr(torch_fallbacks, "_SLAB_WEIGHTS", 500)
    monkeypatch.setattr(torch_fallbacks, "_SLAB_SCORES", 2000)
    program = random_decoder(replace(WITH_EXPERTS, window=30), "float32", INT4)
    model, _ = build(program, dtype=torch.float32, kernels=fallbacks)
    standard, _ = make(ReferenceModel, 1, "float32", program)
    steps = random_prompt(70), [60, 61, 70], [5, 0, 3, 1, 4]
    np.testing.assert_allclose(logits_at(model, *steps), logits_at(standard, *steps), atol=1e-4)
