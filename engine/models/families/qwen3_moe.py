"""Qwen3-MoE: a Qwen3 in which most or all MLPs are mixtures of many small experts."""

from pydantic import Field, NonNegativeInt

from baton.engine.models.experts import COUNT_KEYS, ExpertNames, Mixture, NumExperts
from baton.engine.models.families.llama import Qwen3Config, attention, embed
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import Value
from baton.runtime.model_files.config import Size


class Qwen3MoeConfig(Qwen3Config):
    ignored = (*Qwen3Config.ignored, "layer_types", "max_window_layers")

    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    max_window_layers: NonNegativeInt = 0  # If one layer has the window, all do.
    num_local_experts: NumExperts = Field(128, validation_alias=COUNT_KEYS)
    num_experts_per_tok: NumExperts = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def has_experts(self, layer: int) -> bool:
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers


def qwen3_moe(config: Qwen3MoeConfig, net: Net) -> Value:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.moe_intermediate_size
    experts = Mixture(ExpertNames(), *sizes, renormalizes=config.norm_topk_prob)
    x, eps = embed(config, net), config.rms_norm_eps
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        x = attention(config, number, layer, x, norms_heads=True)
        normed = layer.norm("post_attention_layernorm", x, eps)
        if config.has_experts(number):
            x = experts(layer, normed, residual=x)
        else:
            x = layer["mlp"].gated_mlp(normed, config.intermediate_size, residual=x)
    return net.head(net.norm("norm", x, eps))


_GGUF = Gguf(
    "qwen3moe",
    keys={"moe_intermediate_size": "expert_feed_forward_length"},
    # The converter drops this. llama.cpp always renormalizes, as all of Qwen's own models do.
    values=lambda *_: {"norm_topk_prob": True},
)
FAMILIES = (Family("qwen3_moe", ("Qwen3MoeForCausalLM",), Qwen3MoeConfig, qwen3_moe, _GGUF),)
