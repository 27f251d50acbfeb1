"""Checkpoints from before safetensors."""

import json
import os

import numpy as np
import pytest
import torch

from baton.runtime.errors import ModelError
from support.in_process import random_prompt
from support.kernels import logits_of
from support.models import logits_from, save_model

TOKENS, CUTS = random_prompt(20), [1, 20]


def unsaved(folder, family, dtype="float32"):
    oracle = save_model(folder, family, dtype)
    (folder / "model.safetensors").unlink()
    return oracle


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(("family", "dtype"), [("opt", "float16"), ("gpt2", "bfloat16")])
def test_one_saved_without_its_head_matches_transformers(tmp_path, family, dtype, is_zip):
    """That is how OPT and GPT-2 were published."""
    oracle = unsaved(tmp_path, family, dtype)
    tensors = {n: t.to(getattr(torch, dtype)) for n, t in oracle.base_model.state_dict().items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    expected = logits_from(oracle, TOKENS, CUTS)
    np.testing.assert_allclose(logits_of(tmp_path, TOKENS, CUTS), expected, 0, 1e-4)


def test_shards_are_found_and_a_short_one_is_named(tmp_path):
    oracle = unsaved(tmp_path, "qwen2")
    tensors = oracle.state_dict()
    files = {name: f"pytorch_model-0000{1 + len(name) % 2}-of-00002.bin" for name in tensors}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({n: t for n, t in tensors.items() if files[n] == file}, tmp_path / file)
    expected = logits_from(oracle, TOKENS, CUTS)
    np.testing.assert_allclose(logits_of(tmp_path, TOKENS, CUTS), expected, 0, 1e-4)
    os.truncate(tmp_path / file, 1000)
    with pytest.raises(ModelError, match=f"{file} is cut short"):
        logits_of(tmp_path, TOKENS, CUTS)


@pytest.mark.parametrize("tensor", [torch.empty(3, device="meta"), torch.ones(1).expand(2**40)])
def test_a_tensor_without_its_data_is_named(tmp_path, tensor):
    unsaved(tmp_path, "opt")
    torch.save({"hollow": tensor}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="hollow is larger than its data"):
        logits_of(tmp_path, TOKENS, CUTS)


def test_a_head_that_was_trained_apart_counts_though_the_config_ties_it(tmp_path):
    oracle = unsaved(tmp_path, "qwen2")
    oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.flip(0))
    torch.save(oracle.state_dict(), tmp_path / "pytorch_model.bin")
    expected = logits_from(oracle, TOKENS, CUTS)
    np.testing.assert_allclose(logits_of(tmp_path, TOKENS, CUTS), expected, 0, 1e-4)


def test_code_in_a_pickle_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    unsaved(tmp_path, "opt")
    torch.save({"a": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        logits_of(tmp_path, TOKENS, CUTS)
    assert not (tmp_path / "made").exists()
