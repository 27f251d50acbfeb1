"""Finds a model's attention layers by running it, and refuses what paged attention cannot do."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from baton.engine.transformers_backend.hooks import AttentionCall, MaskRule, run_flat
from baton.kernels.dtypes import Indices
from baton.kernels.layout import KvLayer
from baton.runtime.errors import UnsupportedModel

_NUM_ROWS = 5
_APPLIED_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window"}
# What a model passes along from its own arguments. None of it changes the result.
_INERT_OPTIONS = {"position_ids", "logits_to_keep", "use_cache", "return_dict"}


@dataclass(frozen=True, slots=True)
class Reach:
    """How far back a token attends: within a sliding window, within its chunk, or to the start."""

    window: int = 0
    chunk: int = 0

    def first_visible(self, positions: Indices) -> Indices:
        if self.chunk:
            return positions - positions % self.chunk
        return np.maximum(positions + 1 - self.window, 0) if self.window else 0 * positions


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """One call to attention. A module that is called twice in a pass has two, each with its KV."""

    kv: KvLayer  # Where K and V differ in width, both are stored at the larger.
    reach: Reach


def trace_layers(module: PreTrainedModel, max_positions: int) -> tuple[AttentionLayer, ...]:
    layers = []

    def record(call: AttentionCall) -> torch.Tensor:
        layers.append(_describe(call, max_positions))
        return call.values.repeat_interleave(call.queries.shape[1] // call.values.shape[1], dim=1)

    rows = torch.arange(_NUM_ROWS)
    run_flat(module, record, rows, rows, rows[-1:])
    if not layers:
        raise UnsupportedModel("its attention does not go through transformers' interface")
    return tuple(layers)


def _describe(call: AttentionCall, max_positions: int) -> AttentionLayer:
    if not len(call.queries) == len(call.keys) == len(call.values) == _NUM_ROWS:
        raise UnsupportedModel("its attention does not have one key and one value for each token")
    for name, value in call.options.items():
        is_off = value is None or (isinstance(value, int | float) and not value)
        if not is_off and name not in _APPLIED_OPTIONS | _INERT_OPTIONS | {"is_causal"}:
            raise UnsupportedModel(f"its attention takes `{name}`, which Baton's does not")
    if not isinstance(call.mask, MaskRule):
        raise UnsupportedModel("its attention does not use one of transformers' standard masks")
    reach = _reach_of(call.mask, max_positions)
    # transformers' own kernels disagree about such a model: some read the mask, and some this.
    window = min(call.options.get("sliding_window") or max_positions, max_positions)
    if window < max_positions and window != reach.window:
        raise UnsupportedModel(f"its attention has a window of {window}, but its mask does not")
    head_dim = max(call.keys.shape[2], call.values.shape[2])
    return AttentionLayer(KvLayer(call.keys.shape[1], head_dim), reach)


def _reach_of(mask: MaskRule, max_positions: int) -> Reach:
    """Find the reach that agrees with the mask at the edges of windows, and over the context."""
    size = mask.local_size or 0
    edges = np.add.outer([0, size, 2 * size, max_positions - size, max_positions], range(-4, 4))
    spread = np.geomspace(1, max_positions, 32).astype(int)
    points = np.unique(np.append(edges, spread).clip(0, max_positions - 1)).astype(np.int32)
    indices, zero = torch.from_numpy(points).long(), torch.tensor(0)
    try:
        actual = mask.is_visible(zero, zero, indices[:, None], indices[None]).numpy()
    except IndexError as error:  # It looks positions up in a table of the step's rows.
        raise UnsupportedModel("its attention mask depends on more than positions") from error
    for reach in Reach(), Reach(window=size), Reach(chunk=size):
        expected = (points <= points[:, None]) & (points >= reach.first_visible(points)[:, None])
        if (actual == expected).all():
            return reach
    if (actual & (points > points[:, None])).any():
        raise UnsupportedModel("its attention is not causal")
    raise UnsupportedModel("its attention mask is neither full, a sliding window nor chunked")
