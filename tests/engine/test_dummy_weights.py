"""`--load-format dummy`."""

import shutil

import numpy as np
import pytest

from baton.engine.models.architecture import read_architecture
from baton.kernels.layout import KvMemory
from baton.kernels.model import Batch
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.pages import PageCounts, PrivateCache
from baton.runtime.errors import SettingsError
from baton.runtime.model_files.locate import find_model
from support.in_process import generate, random_prompt, request, running_engine
from support.kernels import layout_of
from support.models import FAMILIES, config_of, copy, edit_json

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
        ({"quantization_config": {"quant_method": "awq"}}, {}, "makes unquantized weights"),
        ({}, {"speculative_config": {"method": "mtp"}}, "makes no prediction head"),
        ({}, {"model_impl": "transformers"}, "does not support --load-format dummy"),
    ],
)
async def test_what_cannot_be_made_up_is_refused(tiny_model, tmp_path, config, settings, message):
    edit_json((model := copy(tiny_model, tmp_path / "model")) / "config.json", **config)
    with pytest.raises(SettingsError, match=message):
        async with running_engine(model, **DUMMY, **settings):
            pass
