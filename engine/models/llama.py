"""Llama 2 and 3 (which includes SmolLM and TinyLlama), Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat

from baton.engine.models.family import Architecture, TensorNames
from baton.engine.models.rope import read_rope
from baton.kernels.spec import ModelSpec
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import NumLayers, Size, parse_config

_NAMES = TensorNames(
    base="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    unused=("rotary_emb.inv_freq",),
)


class _Config(BaseModel):
    """The defaults in this file are those of transformers. Older configs rely on them."""

    num_hidden_layers: NumLayers
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False


class _Windows(BaseModel):
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28  # The number of leading layers that have no window.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


def llama(values: Mapping[str, Any]) -> Architecture:
    config = parse_config(_Config, values)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    rope, max_positions = read_rope(values, head_dim, config.max_position_embeddings)
    spec = ModelSpec(
        num_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        rope=rope,
    )
    return Architecture(
        spec=spec, max_positions=max_positions, names=_NAMES, is_tied=config.tie_word_embeddings
    )


def mistral(values: Mapping[str, Any]) -> Architecture:
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
    values = {**defaults, **values, "use_sliding_window": True, "max_window_layers": 0}
    return _with_windows(llama(values), values)


def qwen2(values: Mapping[str, Any]) -> Architecture:
    values = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, **values}
    return _with_windows(llama(values), values)


def qwen3(values: Mapping[str, Any]) -> Architecture:
    names = replace(_NAMES, head_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return replace(qwen2({"head_dim": 128, **values}), names=names)


def _with_windows(model: Architecture, values: Mapping[str, Any]) -> Architecture:
    values = {"sliding_window": 4096, **values}  # Only an explicit null turns the window off.
    config, count = parse_config(_Windows, values), model.spec.num_layers
    if not (config.use_sliding_window and config.sliding_window):
        return model
    slides = [layer >= config.max_window_layers for layer in range(count)]
    if config.layer_types is not None:
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    if len(slides) != count:
        raise ModelError(f"config.json has {len(slides)} layer_types for {count} layers")
    windows = tuple(config.sliding_window * each for each in slides)
    return replace(model, spec=replace(model.spec, windows=windows))
