"""Mixtral: a Mistral in which each MLP is a mixture of experts."""

from typing import Any

from pydantic import Field, PositiveFloat

from baton.engine.models.experts import COUNT_KEYS, ExpertNames, Mixture, NumExperts
from baton.engine.models.families.llama import MistralConfig, attention, embed
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import Value
from baton.runtime.model_files.config import Size

# Mistral's own names. Within transformers 5, experts have the usual ones.
_SAVED_EXPERTS = ExpertNames(
    router="block_sparse_moe.gate",
    each=tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
)


class MixtralConfig(MistralConfig):
    ignored = (*MistralConfig.ignored, "layer_types")

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: Any = 1e6
    sliding_window: Size | None = None
    num_local_experts: NumExperts = Field(8, validation_alias=COUNT_KEYS)
    num_experts_per_tok: NumExperts = 2


def mixtral(config: MixtralConfig, net: Net) -> Value:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    x, eps = embed(config, net), config.rms_norm_eps
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        x = attention(config, number, layer, x)
        experts = Mixture(
            _SAVED_EXPERTS if layer.has("block_sparse_moe") else ExpertNames(), *sizes
        )
        x = experts(layer, layer.norm("post_attention_layernorm", x, eps), residual=x)
    return net.head(net.norm("norm", x, eps))


_GGUF = Gguf("llama", marker="expert_count", permutes_rope=True)
FAMILIES = (Family("mixtral", ("MixtralForCausalLM",), MixtralConfig, mixtral, _GGUF),)
