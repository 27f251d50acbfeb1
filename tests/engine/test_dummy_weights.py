"""`--load-format dummy`."""

import shutil

import numpy as np
import pytest

from baton.engine.models.architecture import read_architecture
from baton.kernels.layout import KvMemory
from baton.kernels.matrices import FP8, INT4, INT8, INT8_OFFSET
from baton.kernels.model import Batch
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.pages import PageCounts, PrivateCache
from baton.runtime.errors import SettingsError
from baton.runtime.model_files.locate import find_model
from baton.runtime.model_files.overrides import with_hf_overrides
from support.in_process import generate, random_prompt, request, running_engine
from support.kernels import layout_of
from support.models import FAMILIES, VOCAB_SIZE, config_of, copy, edit_json

DUMMY = {"engine": "builtin", "load_format": "dummy"}


@pytest.fixture
def without_weights(tiny_model, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_model, tmp_path / "model", ignore=ignore)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_logits_of_an_ordinary_spread(tmp_path, family):
    config_of(family).save_pretrained(tmp_path)
    program = read_architecture(find_model(str(tmp_path), weights=False)).dummy_program("bfloat16")
    layout = layout_of(program)
    counts = PageCounts.of(layout)
    pages = range(counts.for_private(3))
    model = NativeModel(choose_kernels().library, program, KvMemory(layout, len(pages)), 1)
    chunk = PrivateCache(counts, layout.block_size, pages).chunk(random_prompt(40), 0, True, True)
    logits = model.forward(Batch.of([chunk]))
    for axis in 0, 1:  # They depend on the token, too.
        assert 0.1 < logits.std(axis).mean() < 4


def test_a_part_of_a_matrix_has_the_values_of_the_whole(tiny_model):
    architecture = read_architecture(find_model(str(tiny_model), weights=False))
    matrix = architecture.dummy_program("float32").matrices()[1]
    whole = matrix.floats(slice(None))
    assert len(np.unique(whole, axis=0)) == len(whole)
    for rows in range(3, 20, 2), np.array([9, 0, 4]):
        part = matrix.take(rows).columns(range(8, 40))
        np.testing.assert_array_equal(part.floats(slice(None)), whole[rows, 8:40])


@pytest.mark.parametrize(
    ("method", "keeps_fp8", "layout"),
    [
        ({"quant_method": "awq"}, False, INT4),
        ({"quant_method": "gptq", "bits": 8}, False, INT8_OFFSET),
        ({"quant_method": "fp8"}, False, INT8),
        ({"quant_method": "fp8"}, True, FP8),
    ],
)
def test_a_quantized_config_gets_the_same_weights_in_its_layout(
    tmp_path, method, keeps_fp8, layout
):
    config_of("qwen3_moe").save_pretrained(tmp_path)

    def matrices(overrides):
        files = with_hf_overrides(find_model(str(tmp_path), weights=False), overrides)
        return read_architecture(files).dummy_program("bfloat16", keeps_fp8).matrices()

    edit_json(tmp_path / "config.json", quantization_config=method)
    plain, quantized = matrices({"quantization_config": None}), matrices(None)
    for exact, rounded in zip(plain, quantized, strict=True):
        is_kept = exact.is_sensitive or exact.shape[0] == VOCAB_SIZE
        assert (exact.form, rounded.form) == ("bfloat16", "bfloat16" if is_kept else layout)
        expected = exact.floats(slice(None))
        assert (rounded.floats(slice(None)) - expected).std() < 0.16 * expected.std()


async def test_workers_agree_with_each_other_but_never_match_a_real_model(
    tiny_model, without_weights
):
    replies, fingerprints = [], []
    for model, settings in (without_weights, DUMMY), (tiny_model, DUMMY), (tiny_model, {}):
        async with running_engine(model, **{"engine": "builtin"} | settings) as engine:
            replies.append((await generate(engine, request(random_prompt(20)))).tokens)
            fingerprints.append(engine.card.fingerprint)
    assert replies[0] == replies[1] != replies[2]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, "only the quantizations awq"),
        ({}, {"speculative_config": {"method": "mtp"}}, "makes no prediction head"),
        ({}, {"model_impl": "transformers"}, "does not support --load-format dummy"),
    ],
)
async def test_what_cannot_be_made_up_is_refused(tiny_model, tmp_path, config, settings, message):
    edit_json((model := copy(tiny_model, tmp_path / "model")) / "config.json", **config)
    with pytest.raises(SettingsError, match=message):
        async with running_engine(model, **DUMMY, **settings):
            pass
