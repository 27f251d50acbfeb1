"""Checks that a model computes the same in Baton's batches as in transformers' own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from baton.engine.transformers_backend.hooks import IMPLEMENTATION
from baton.engine.transformers_backend.layers import AttentionLayer
from baton.engine.transformers_backend.model import TransformersModel
from baton.kernels.device_memory import DeviceMemory
from baton.kernels.dtypes import Floats
from baton.kernels.layout import KvLayout
from baton.kernels.model import Batch, ScheduledChunk
from baton.runtime.errors import UnsupportedModel

# In each step, the sequence, start and end of each chunk. The first step wants no logits.
_STEPS = (
    ((0, 0, 3),),
    ((1, 0, 4), (0, 3, 6)),
    ((0, 6, 7), (1, 4, 5)),
    ((1, 5, 6),),
    ((1, 6, 8), (0, 7, 8)),
)
NUM_TOKENS = 8  # Of each sequence.
_TOLERANCE = 1e-3  # For sums in fp32, as a share of the logits' spread.
_NUM_TRIES = 3


def require_batchable(
    module: PreTrainedModel, layers: Sequence[AttentionLayer], vocab_size: int, max_positions: int
) -> None:
    """Test a module in fp32. Rounding can tip a choice of experts, so a failure must repeat."""
    for seed in range(_NUM_TRIES):
        if not (problem := _find_problem(module, layers, _tokens(vocab_size, seed), max_positions)):
            return
    raise UnsupportedModel(problem)


def typical_error(
    module: PreTrainedModel, layers: Sequence[AttentionLayer], vocab_size: int, kv_dtype: str
) -> float:
    """The error of the median row, which says whether a module works in its real types."""
    return float(np.median(_batching_errors(module, layers, _tokens(vocab_size, 0), kv_dtype)))


def _tokens(vocab_size: int, seed: int) -> list[list[int]]:
    tokens: list[list[int]]
    tokens = np.random.default_rng(seed).integers(vocab_size, size=(2, NUM_TOKENS)).tolist()
    return tokens


def _find_problem(
    module: PreTrainedModel,
    layers: Sequence[AttentionLayer],
    tokens: list[list[int]],
    max_positions: int,
) -> str | None:
    if not _batching_errors(module, layers, tokens, "float32").max() < _TOLERANCE:
        return (
            "its results change when sequences are batched and chunked, so it mixes tokens "
            "outside attention or does not follow position_ids"
        )
    # The remaining faults show only thousands of tokens in, so those positions are simulated.
    near = torch.arange(NUM_TOKENS)[None]
    far = near + max_positions - NUM_TOKENS
    with _own_attention(module):
        alone = _logits(module, tokens[0], position_ids=near)
        beside_far = _logits(module, tokens[0], position_ids=near.where(near < NUM_TOKENS - 1, far))
        if not _errors(beside_far, alone)[:-1].max() < _TOLERANCE:
            return "its position encoding depends on the length of the longest sequence"
        cache = _CacheWithPast(max_positions - NUM_TOKENS)
        late = _logits(module, tokens[0], position_ids=far, past_key_values=cache, use_cache=True)
        if not _errors(_logits(module, tokens[0], position_ids=far), late).max() < _TOLERANCE:
            return "it takes positions from the length of transformers' own cache"
    return None


def _batching_errors(
    module: PreTrainedModel,
    layers: Sequence[AttentionLayer],
    tokens: list[list[int]],
    kv_dtype: str,
) -> Floats:
    with _own_attention(module):
        wanted = [_logits(module, each) for each in tokens]
    kv_layers = tuple(layer.kv for layer in layers)
    layout = KvLayout(kv_layers, NUM_TOKENS, kv_dtype, has_transposed_keys=False)
    model = TransformersModel(module, layers, DeviceMemory(layout, len(tokens), module.device))
    found, expected = [], []
    for index, step in enumerate(_STEPS):
        wants_logits = index > 0
        chunks = [
            ScheduledChunk(tokens[n][start:end], start, [n], wants_logits, wants_logits)
            for n, start, end in step
        ]
        found.append(model.forward(Batch.of(chunks)))
        expected += [wanted[n][start:end] for n, start, end in step if wants_logits]
    return _errors(np.concatenate(found), np.concatenate(expected))


def _errors(found: Floats, expected: Floats) -> Floats:
    """Each row's error, as a share of its spread. Some models mask tokens with huge logits."""
    is_masked = expected < -1e4
    found, expected = np.where(is_masked, 0, found), np.where(is_masked, 0, expected)
    errors: Floats = (found - expected).std(axis=1) / (expected.std(axis=1) + 1e-30)
    return errors


@contextmanager
def _own_attention(module: PreTrainedModel) -> Iterator[None]:
    module.set_attn_implementation("eager")
    try:
        yield
    finally:
        module.set_attn_implementation(IMPLEMENTATION)


@torch.inference_mode()
def _logits(module: PreTrainedModel, tokens: list[int], **inputs: Any) -> Floats:
    ids, inputs = torch.tensor([tokens], device=module.device), {"use_cache": False} | inputs
    output = module(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True, **inputs)
    logits: Floats = output.logits[0].float().cpu().numpy()
    return logits


class _CacheWithPast(DynamicCache):
    """An empty cache that claims a past to the model, but not to the mask."""

    def __init__(self, num_past: int) -> None:
        super().__init__()
        self._num_past = num_past

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._num_past

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0
