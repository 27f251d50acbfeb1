"""GPT-2."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat

from baton.engine.models.family import Architecture, TensorNames
from baton.kernels.spec import ModelSpec
from baton.runtime.model_files.config import NumLayers, Size, parse_config

_NAMES = TensorNames(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv="attn.c_attn",
    output="attn.c_proj",
    mlp_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
    are_transposed=True,
    unused=(".attn.bias", ".attn.masked_bias"),  # The causal mask.
)


class _Config(BaseModel):
    n_layer: NumLayers
    vocab_size: Size
    n_embd: Size
    n_inner: Size | None = None
    n_head: Size
    n_positions: Size = 1024
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: Literal["gelu_new", "gelu_fast", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    tie_word_embeddings: bool = True


def gpt2(values: Mapping[str, Any]) -> Architecture:
    config = parse_config(_Config, values)
    spec = ModelSpec(
        num_layers=config.n_layer,
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        norm_eps=config.layer_norm_epsilon,
        rope=None,
        norm="layer",
        activation="gelu_tanh",
    )
    is_tied = config.tie_word_embeddings
    return Architecture(spec=spec, max_positions=config.n_positions, names=_NAMES, is_tied=is_tied)
