"""Ministral 3 and Devstral 2: a Mistral with YaRN, whose queries grow with their position."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat

from baton.engine.models.families.llama import MistralConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.gguf import rope_scaling
from baton.engine.models.net import Net
from baton.kernels.ops import ScaleByPosition, Value
from baton.runtime.model_files.config import Size, parse_config
from baton.runtime.model_files.gguf import GgufModel

_YARN = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class _Temperature(BaseModel):
    growth: float = Field(0, ge=0, le=1e3, alias="llama_4_scaling_beta")
    period: Size | None = Field(None, alias="original_max_position_embeddings")


class Ministral3Config(MistralConfig):
    ignored = (*MistralConfig.ignored, "layer_types")

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    rope_parameters: Any = _YARN
    sliding_window: Size | None = None

    @cached_property
    def temperature(self) -> tuple[float, int]:
        """The growth and period of `ScaleByPosition`, which are among RoPE's settings."""
        table = self.rope_scaling or self.rope_parameters or {}
        found = parse_config(_Temperature, table, self.source)
        return found.growth, found.period or self.max_position_embeddings


def ministral3(config: Ministral3Config, net: Net) -> Value:
    x, eps, table = embed(config, net), config.rms_norm_eps, config.rope.table
    growth, period = config.temperature
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        attention = layer["self_attn"]
        q, k, v = project_heads(config, attention, layer.norm("input_layernorm", x, eps))
        q, k = net.rope(q, table), net.rope(k, table)
        kv = net.store_kv(k, v)
        q = net.add_op(ScaleByPosition(q.alike(), q, growth, period)) if growth else q
        found = net.attend(q, kv, window=config.window(number))
        x = attention.linear("o_proj", found, x.width, residual=x)

        normed = layer.norm("post_attention_layernorm", x, eps)
        x = layer["mlp"].gated_mlp(normed, config.intermediate_size, residual=x)
    return net.head(net.norm("norm", x, eps))


def _gguf_values(header: Mapping[str, Any], model: GgufModel) -> dict[str, Any]:
    """Mistral Small 3.1 has this architecture too, with no temperature."""
    growth = {"llama_4_scaling_beta": header.get("attention.temperature_scale")}
    return {"rope_scaling": rope_scaling(model, header) | growth}


FAMILIES = (
    Family(
        "ministral3",
        ("Ministral3ForCausalLM",),
        Ministral3Config,
        ministral3,
        Gguf(
            "mistral3",
            permutes_rope=True,
            values=_gguf_values,
            reads=("attention.temperature_scale",),
        ),
        multimodal_types=("mistral3",),
    ),
)
