"""Every set of kernels against transformers, on shapes that no tile divides."""

import numpy as np
import pytest
import torch

from baton.engine.models.checkpoint import Checkpoint
from baton.engine.models.families import read_architecture
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.model import Batch, Span, forward
from baton.kernels.reference import ReferenceModel
from baton.runtime.model_folder import ModelFolder
from support.engines import random_prompt
from support.models import save_llama


def heads(hidden_size, num_heads, num_kv_heads, **others):
    return {
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        **others,
    }


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SHAPES = {
    "grouped": {},
    "bf16 tied": heads(50, 5, 5, dtype="bfloat16", tie_word_embeddings=True),
    "f16 biased": heads(66, 3, 1, dtype="float16", attention_bias=True, mlp_bias=True),
    "bf16 biased": heads(36, 2, 2, dtype="bfloat16", attention_bias=True, mlp_bias=True),
    "own head size": heads(28, 4, 2, head_dim=80, intermediate_size=33, num_hidden_layers=3),
    "group above a tile": heads(26, 13, 1, intermediate_size=7, num_hidden_layers=1),
    "sharded yarn": {"rope_parameters": YARN, "max_shard_size": "100KB"},
}
TOKENS = random_prompt(75)
# Single rows, a few, and more than one band of them, across block edges.
CUTS = [1, 2, 4, 7, 11, 16, 17, 70, 71, 75]


@pytest.fixture(scope="module", params=SHAPES.values(), ids=SHAPES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    oracle = save_llama(folder, **request.param)
    with torch.no_grad():
        logits = oracle(torch.tensor([TOKENS])).logits[0].numpy()
    return ModelFolder(folder), logits[[cut - 1 for cut in CUTS]]


def logits_at_cuts(build, folder, kv_dtype, block_size):
    architecture = read_architecture(folder)
    weights = architecture.weights(Checkpoint(folder, "auto", lambda _: None))
    memory = KvMemory(KvLayout.of(architecture.spec, block_size, kv_dtype), num_blocks=6)
    memory.bytes[:] = 0xFF  # NaN in every type: what has not been written must not count.
    model = build(architecture.spec, weights, memory, 2)
    spans = [
        Span(TOKENS[start:end], start, [5, 0, 3, 1, 4], wants_logits=True)
        for start, end in zip([0, *CUTS], CUTS, strict=False)
    ]
    return np.concatenate([forward(model, Batch.of([span])) for span in spans])


# Logits are about 1.5 in size. The looser bounds are those of rounding K and V to 11 and 8 bits.
CACHES = [
    ("float32", 16, 1e-4),
    ("float32", 48, 1e-4),
    ("float16", 32, 0.02),
    ("bfloat16", 16, 0.15),
]


@pytest.mark.parametrize(("kv_dtype", "block_size", "tolerance"), CACHES)
def test_native_logits_match_transformers(native, saved, kv_dtype, block_size, tolerance):
    folder, expected = saved
    actual = logits_at_cuts(native, folder, kv_dtype, block_size)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("kv_dtype", "block_size", "tolerance"), CACHES)
def test_reference_logits_match_transformers(saved, kv_dtype, block_size, tolerance):
    folder, expected = saved
    actual = logits_at_cuts(ReferenceModel, folder, kv_dtype, block_size)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
