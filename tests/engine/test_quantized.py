"""GPTQ, AWQ and bitsandbytes checkpoints against the same models in floats."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from baton.kernels.reference import ReferenceModel
from baton.runtime.errors import ModelError
from baton.runtime.model_files.folder import ModelFolder
from support.in_process import random_prompt
from support.inputs.quantized import SCHEMES, quantize
from support.kernels import logits_of, program_of
from support.models import logits_from

TOKENS, CUTS = random_prompt(40), [1, 17, 39, 40]


@pytest.mark.parametrize(
    ("scheme", "family"), [*((each, "qwen2") for each in SCHEMES), ("gptq, act-order", "gpt2")]
)
def test_a_checkpoint_matches_the_original(tmp_path, monkeypatch, scheme, family):
    monkeypatch.setattr("baton.kernels.matrices._SLAB_WEIGHTS", 1300)  # No word ends with a slab.
    expected = logits_from(quantize(tmp_path, scheme, family), TOKENS, CUTS)
    for options in {"build": ReferenceModel}, {"dtype": "float32"}:
        np.testing.assert_allclose(logits_of(tmp_path, TOKENS, CUTS, **options), expected, 0, 1e-4)
    # Here each product's inputs have 8 bits, which costs it about 0.6%.
    error = np.linalg.norm(logits_of(tmp_path, TOKENS, CUTS) - expected)
    assert error < 0.04 * np.linalg.norm(expected)
    down = program_of(ModelFolder(tmp_path)).matrices()[7]
    assert 8 * down.num_bytes(None) <= (9 if "8 bits" in scheme else 5) * 96 * 160


AT = "model.layers.1.mlp.down_proj."


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t + 2**30, "does not make groups of 32"),
        ("gptq", "qweight", lambda t: t[1:], r"is \[19, 96\], but config.json implies \[20, 96\]"),
        ("awq", "scales", lambda t: t[1:], r"is \[4, 96\]"),
        ("awq", "qzeros", lambda t: t.view(np.float32), "is float32; use int32"),
        ("bitsandbytes", "weight", lambda t: t[1:], "implies"),
        ("bitsandbytes", "weight.absmax", lambda t: t[1:], "implies"),
        ("bitsandbytes", "weight.quant_map", lambda t: t * np.nan, "beyond"),
        ("bitsandbytes", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "damaged"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, scheme, name, change, message):
    quantize(tmp_path, scheme)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {AT + name: change(tensors[AT + name])}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message) as raised:
        program_of(ModelFolder(tmp_path))
    assert AT + name in str(raised.value)
