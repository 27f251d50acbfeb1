"""Translates a GGUF header into the values that the model's `config.json` would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from baton.engine.formats.tensor_index import TensorIndex
from baton.engine.models.family import Gguf
from baton.kernels.dtypes import DTYPES
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import NumLayers, Size, parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel

ROPE_FACTORS = "rope_freqs.weight"
# For each key of config.json, the header's key without the architecture's prefix.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_SCALING_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


class _Header(BaseModel):
    """What every header must have. It is checked here so that errors use GGUF's own names."""

    block_count: NumLayers
    context_length: Size
    embedding_length: Size
    head_count: Size
    key_length: Size | None = None
    layer_norm_rms_epsilon: PositiveFloat = 1e-5


def header_values(model: GgufModel) -> dict[str, Any]:
    return with_prefix(model.metadata, f"{model.metadata.get('general.architecture')}.")


def gguf_config(model: GgufModel, spelling: Gguf) -> dict[str, Any]:
    values = header_values(model)
    header = parse_config(_Header, values | with_prefix(values, "attention."), model.path)
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise ModelError(f"the weights in {model.path} lack token_embd.weight; fetch them again")
    head_dim = header.key_length or header.embedding_length // header.head_count
    config = {ours: values.get(theirs) for ours, theirs in (_KEYS | dict(spelling.keys)).items()}
    config |= {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "head_dim": head_dim,
        "rms_norm_eps": header.layer_norm_rms_epsilon,
        "rope_scaling": _rope_scaling(model, values),
    }
    if isinstance(rotated := values.get("rope.dimension_count"), int) and head_dim:
        config["partial_rotary_factor"] = rotated / head_dim
    return config | dict(spelling.values(values, model))


def rope_factors(model: GgufModel, name: str) -> list[float]:
    """A tensor with a divisor for each of RoPE's frequencies."""
    factors = TensorIndex(model).find(name, None, DTYPES)
    if len(factors.shape) > 1 or factors.shape[0] > 4096:
        raise ModelError(f"{name} in {model.path} is damaged; fetch it again")
    return list(map(float, factors.whole().astype(np.float32)))


def _rope_scaling(model: GgufModel, values: Mapping[str, Any]) -> dict[str, Any]:
    scaling = with_prefix(values, "rope.scaling.")
    table = {ours: scaling.get(theirs) for ours, theirs in _SCALING_KEYS.items()}
    table["factor"] = table["factor"] or values.get("rope.scale_linear")
    kind = scaling.get("type", "linear" if table["factor"] else "none")
    table["rope_type"] = "default" if kind == "none" else kind
    table["attn_factor"] = scaling.get("attn_factor")
    if ROPE_FACTORS in model.tensors:  # This is how GGUF stores Llama 3's scaling.
        table["rope_freqs"] = rope_factors(model, ROPE_FACTORS)
    return table
