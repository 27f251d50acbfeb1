"""gpt-oss: experts with a clamped SwiGLU, attention sinks, and a window in every other layer."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveFloat

from baton.engine.models.experts import COUNT_KEYS, ExpertNames, Mixture, NumExperts
from baton.engine.models.families.llama import WindowedConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.gguf import rope_scaling
from baton.engine.models.net import Net
from baton.kernels.ops import Activation, Value
from baton.runtime.model_files.config import Size
from baton.runtime.model_files.gguf import GgufModel

_EXPERTS = ExpertNames(router="mlp.router", is_interleaved=True, is_transposed=True)
_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssConfig(WindowedConfig):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: Any = 150_000.0
    rope_parameters: Any = _YARN
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: NumExperts = Field(128, validation_alias=COUNT_KEYS)
    num_experts_per_tok: NumExperts = 4
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: PositiveFloat = 1.702

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def declares_bias(self, module: str) -> bool:
        return ".mlp." in module or super().declares_bias(module)


def gpt_oss(config: GptOssConfig, net: Net) -> Value:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    swiglu = Activation("clamped_swiglu", config.swiglu_limit, config.swiglu_alpha)
    experts = Mixture(_EXPERTS, *sizes, swiglu)
    x, eps = embed(config, net), config.rms_norm_eps
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        attention = layer["self_attn"]
        q, k, v = project_heads(config, attention, layer.norm("input_layernorm", x, eps))
        q, k = net.rope(q, config.rope.table), net.rope(k, config.rope.table)
        sinks = attention.vector("sinks", q.num_heads)
        found = net.attend(q, net.store_kv(k, v), window=config.window(number), sinks=sinks)
        x = attention.linear("o_proj", found, x.width, residual=x)

        # It must exist: transformers fills other missing biases with zeros, but this one at random.
        layer.vector("mlp.router.bias", config.num_local_experts)
        x = experts(layer, layer.norm("post_attention_layernorm", x, eps), residual=x)
    return net.head(net.norm("norm", x, eps))


def _gguf_values(header: Mapping[str, Any], model: GgufModel) -> dict[str, Any]:
    """Older files do not record that the ends of YaRN's ramp are left unrounded."""
    truncates = header.get("rope.scaling.yarn_truncate", False)
    return {"rope_scaling": rope_scaling(model, header) | {"truncate": truncates}}


_GGUF = Gguf(
    "gpt-oss",
    names={
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    },
    keys={"intermediate_size": "expert_feed_forward_length"},
    values=_gguf_values,
    neutral={"attention.sliding_window_pattern": (2,)},
)
FAMILIES = (Family("gpt_oss", ("GptOssForCausalLM",), GptOssConfig, gpt_oss, _GGUF),)
