"""Checks that a model computes the same in Baton's batches as in transformers' own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random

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
_TIGHT_TOLERANCE = 1e-5  # Between two passes whose sums are in the same order.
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
    random = Random(seed)
    return [random.choices(range(vocab_size), k=NUM_TOKENS) for _ in range(2)]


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
    with _own_attention(module):
        return _find_problem_in_own_pass(module, tokens[0], max_positions)


def _find_problem_in_own_pass(
    module: PreTrainedModel, tokens: list[int], max_positions: int
) -> str | None:
    """Find where a short pass with no cache is not a fair sample of what `generate` computes."""

    def differ(found: Floats, expected: Floats, tolerance: float = _TIGHT_TOLERANCE) -> bool:
        return not _errors(found, expected).max() < tolerance

    near = torch.arange(NUM_TOKENS)[None]
    alone, cache = _logits(module, tokens, near), DynamicCache(config=module.config)
    _logits(module, tokens[:-1], near[:, :-1], cache)
    if differ(_logits(module, tokens[-1:], near[:, -1:], cache), alone[-1:], _TOLERANCE):
        return "it computes differently when it decodes from transformers' own cache"
    # The remaining faults show only thousands of tokens in, so those positions are simulated.
    far = near + max_positions - NUM_TOKENS
    if differ(_logits(module, tokens, near.where(near < NUM_TOKENS - 1, far))[:-1], alone[:-1]):
        return "its position encoding depends on the length of the longest sequence"
    late = _logits(module, tokens, far, _CacheWithPast(max_positions - NUM_TOKENS))
    if differ(_logits(module, tokens, far), late):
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
def _logits(
    module: PreTrainedModel,
    tokens: list[int],
    positions: torch.Tensor | None = None,
    cache: DynamicCache | None = None,
) -> Floats:
    ids = torch.tensor([tokens], device=module.device)
    output = module(
        input_ids=ids,
        position_ids=positions,
        # With neither a mask nor a cache, a gap in the positions would start a new sequence.
        attention_mask=torch.ones_like(ids) if cache is None else None,
        cache=cache,
        use_cache=cache is not None,
        return_dict=True,
    )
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
