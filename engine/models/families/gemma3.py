"""Gemma 3's text model. Most layers have a sliding window, and a RoPE of their own.

Each half of a layer has a norm after it, as well as before it.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat

from baton.engine.models.families.llama import WindowedConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.engine.models.rope import Rope, read_rope
from baton.kernels.ops import GELU_TANH, IDENTITY, Activation, RopeTable, Value
from baton.runtime.model_files.config import NumLayers, Size, parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel

LayerType = Literal["full_attention", "sliding_attention"]
RopeParameters = dict[LayerType, dict[str, Any] | None]

GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
GGUF_KEYS = {
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
}
_LAYERS_OF_27B = 62


class GemmaConfig(WindowedConfig):
    """What Gemma 3 and 4 share. `rope_theta` and `rope_scaling` are those of the global layers."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # Some files have it, but `hidden_activation` is what counts.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    rope_theta: Any = 1_000_000.0
    rope_local_base_freq: Any = 10_000.0
    rope_scaling: dict[str, Any] = Field({})
    rope_parameters: RopeParameters = Field({})

    def head_size_of(self, slides: bool) -> int:
        return self.head_dim

    @cached_property
    def rope(self) -> Rope:
        table = (self.rope_parameters.get("full_attention") or {}) | self.rope_scaling
        return self._read_rope(table, self.rope_theta, slides=False)

    @cached_property
    def local_rope(self) -> Rope:
        table = self.rope_parameters.get("sliding_attention") or {}
        return self._read_rope(table, self.rope_local_base_freq, slides=True)

    def rope_table(self, layer: int) -> RopeTable:
        return (self.local_rope if self.slides(layer) else self.rope).table

    @property
    def logit_activation(self) -> Activation:
        limit = self.final_logit_softcapping
        return Activation("softcap", limit) if limit else IDENTITY

    def _read_rope(self, table: Mapping[str, Any], theta: Any, slides: bool) -> Rope:
        values = dict(self) | {"rope_scaling": None, "rope_parameters": table, "rope_theta": theta}
        head_size = self.head_size_of(slides)
        return read_rope(values, head_size, self.max_position_embeddings, self.source)


class Gemma3Config(GemmaConfig):
    vocab_size: Size = 262_208
    num_hidden_layers: NumLayers = 26
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: Size = 6  # One layer in so many is global.
    attn_logit_softcapping: Literal[None] = None
    use_bidirectional_attention: Literal[False] = False

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0


def gemma3(config: Gemma3Config, net: Net) -> Value:
    norm = partial(Net.norm, eps=config.rms_norm_eps, offset=1.0)
    scale = config.query_pre_attn_scalar**-0.5
    x = embed(config, net, config.hidden_size**0.5)
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        attention, table = layer["self_attn"], config.rope_table(number)
        q, k, v = project_heads(config, attention, norm(layer, "input_layernorm", x))
        q, k = norm(attention, "q_norm", q), norm(attention, "k_norm", k)
        q, k = net.rope(q, table), net.rope(k, table)
        found = net.attend(q, net.store_kv(k, v), scale=scale, window=config.window(number))
        y = attention.linear("o_proj", found, x.width)
        x = net.add(x, norm(layer, "post_attention_layernorm", y))

        y = norm(layer, "pre_feedforward_layernorm", x)
        y = layer["mlp"].gated_mlp(y, config.intermediate_size, GELU_TANH)
        x = net.add(x, norm(layer, "post_feedforward_layernorm", y))
    return net.head(norm(net, "norm", x), config.logit_activation)


def layer_types(slides: list[bool]) -> list[LayerType]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


class _Header(BaseModel):
    block_count: Size
    embedding_length: Size
    head_count: Size
    key_length: Size = 256
    sliding_window: Size | None = None
    sliding_window_pattern: Size | list[bool] = 6


def _gguf_values(values: Mapping[str, Any], model: GgufModel) -> dict[str, Any]:
    header = parse_config(_Header, {**values, **with_prefix(values, "attention.")}, model.path)
    # The header lacks the scale of attention. Only in the 27B model is it not that of a head.
    is_27b = header.block_count == _LAYERS_OF_27B
    scalar = header.embedding_length / header.head_count if is_27b else header.key_length
    pattern = header.sliding_window_pattern if header.sliding_window else 1
    if isinstance(pattern, list):
        return {"query_pre_attn_scalar": scalar, "layer_types": layer_types(pattern)}
    return {"query_pre_attn_scalar": scalar, "sliding_window_pattern": pattern}


FAMILIES = (
    Family(
        "gemma3_text",
        ("Gemma3ForCausalLM",),
        Gemma3Config,
        gemma3,
        Gguf(
            "gemma3",
            names=GGUF_NAMES,
            keys=GGUF_KEYS,
            values=_gguf_values,
            reads=("attention.sliding_window_pattern",),
        ),
        multimodal_types=("gemma3",),
    ),
)
