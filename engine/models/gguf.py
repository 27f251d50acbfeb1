"""Translates a GGUF header into the values that the model's `config.json` would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from baton.engine.formats.tensor_index import TensorIndex
from baton.engine.models.family import Family
from baton.kernels.dtypes import DTYPES
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import NumLayers, Size, parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel

ROPE_FACTORS = "rope_freqs.weight"
_LONGROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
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
    "truncate": "yarn_truncate",
    "mscale_all_dim": "yarn_log_multiplier",
}
# Keys that change the arithmetic, each with the values that do not. In llama.cpp, a scale of 0
# means none. Any other value is refused, unless the family reads the key.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.sliding_window_pattern": (),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # 1 is softmax.
    "expert_group_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "prism.hadamard.version": (),  # The weights are rotated. This key has no prefix.
    "residual_scale": (0, 1),
    "rope.dimension_sections": (),
    "rope.freq_base_swa": (),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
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


def gguf_config(model: GgufModel, family: Family) -> dict[str, Any]:
    values, spelling = header_values(model), family.gguf
    assert spelling
    header = parse_config(_Header, values | with_prefix(values, "attention."), model.path)
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise ModelError(f"the weights in {model.path} lack token_embd.weight; fetch them again")
    head_dim = header.key_length or header.embedding_length // header.head_count
    keys = {ours: theirs for ours, theirs in _KEYS.items() if ours in family.config.model_fields}
    read = {*keys.values(), *spelling.keys.values(), *spelling.reads}
    if _has_longrope(model):
        read.add("rope.scaling.attn_factor")
    for key, neutral in (NEUTRAL_VALUES | dict(spelling.neutral)).items():
        value = values.get(key, model.metadata.get(key))
        if key not in read and value not in (None, *neutral):
            raise UnsupportedModel(
                f"{model.path} has {key} = {value!r:.80}, which is not supported for "
                f"{spelling.architecture}; use the model's safetensors, or an external engine"
            )

    config = {ours: _of_all_layers(values.get(theirs)) for ours, theirs in _KEYS.items()}
    config |= {ours: values.get(theirs) for ours, theirs in spelling.keys.items()}
    config |= {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "head_dim": head_dim,
        "rms_norm_eps": header.layer_norm_rms_epsilon,
        "sliding_window": config["sliding_window"] or None,
        "rope_theta": values.get("rope.freq_base", 10_000.0),
        "rope_scaling": rope_scaling(model, values),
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


def _of_all_layers(value: Any) -> Any:
    """Some converters give a size once for each layer."""
    return value[0] if isinstance(value, list) and value[1:] == value[:-1] and value else value


def _has_longrope(model: GgufModel) -> bool:
    return any(name in model.tensors for name in _LONGROPE_FACTORS.values())


def rope_scaling(model: GgufModel, values: Mapping[str, Any]) -> dict[str, Any]:
    scaling = with_prefix(values, "rope.scaling.")
    table = {ours: scaling.get(theirs) for ours, theirs in _SCALING_KEYS.items()}
    table["factor"] = table["factor"] or values.get("rope.scale_linear")
    kind = scaling.get("type", "linear" if table["factor"] else "none")
    table["rope_type"] = "default" if kind == "none" else kind
    table["mscale"] = 1.0  # It counts only beside `mscale_all_dim`.
    if _has_longrope(model):
        table |= {key: rope_factors(model, name) for key, name in _LONGROPE_FACTORS.items()}
        table |= {"rope_type": "longrope", "attention_factor": scaling.get("attn_factor", 1.0)}
    if ROPE_FACTORS in model.tensors:  # This is how GGUF stores Llama 3's scaling.
        table["rope_freqs"] = rope_factors(model, ROPE_FACTORS)
    return table
