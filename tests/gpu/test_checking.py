"""The check at start-up, and the PyTorch fallbacks."""

from dataclasses import fields

import numpy as np
import pytest
import torch

from baton.kernels.matrices import INT4
from baton.kernels.random_weights import random_weights
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton import attention, torch_fallbacks
from baton.kernels.triton.checking import DeviceKernels, check_kernels
from support.in_process import random_prompt
from support.kernels import SPEC, logits_at, make

NAMES = [field.name for field in fields(DeviceKernels) if field.name != "warnings"]


def fallen(kernels):
    return [name for name in NAMES if getattr(kernels, name) is getattr(torch_fallbacks, name)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_matches_its_fallback(device, dtype):
    assert check_kernels(DeviceKernels(), device, dtype) == DeviceKernels()


def test_a_kernel_that_does_not_compile_falls_back_alone(device):
    def refuse(*_):
        raise RuntimeError("at 3:4\nno such instruction")

    kernels = check_kernels(DeviceKernels(multiply=refuse), device, torch.float16)
    assert fallen(kernels) == ["multiply"]
    assert kernels.can_be_captured
    (warning,) = kernels.warnings
    assert "quantized product does not run (RuntimeError: no such instruction)" in warning


def test_a_kernel_that_is_wrong_falls_back_alone(device):
    def skewed(work, metadata, decode=attention.decode):
        decode(work, metadata)
        work.gathered.mul_(1.1)

    kernels = check_kernels(DeviceKernels(decode=skewed), device, torch.float16)
    assert fallen(kernels) == ["decode"]
    assert not kernels.can_be_captured
    (warning,) = kernels.warnings
    assert "decode attention does not match" in warning


def test_a_model_of_nothing_but_fallbacks_matches_the_reference(build, monkeypatch):
    monkeypatch.setattr(torch_fallbacks, "_SLAB_WEIGHTS", 500)
    monkeypatch.setattr(torch_fallbacks, "_SLAB_SCORES", 2000)
    weights = random_weights(SPEC, "float32", "float32", INT4)
    model, _ = build(
        SPEC, weights, kernels=DeviceKernels(*(getattr(torch_fallbacks, n) for n in NAMES))
    )
    standard, _ = make(ReferenceModel, kv_dtype="float32", weights=weights)
    steps = random_prompt(70), [60, 61, 70], [5, 0, 3, 1, 4]
    np.testing.assert_allclose(logits_at(model, *steps), logits_at(standard, *steps), atol=1e-4)
