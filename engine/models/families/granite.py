"""IBM's Granite 3: a Llama with four constant factors, whose MLP may be a mixture of experts."""

from pydantic import PositiveFloat

from baton.engine.models.experts import ExpertNames, Mixture, NumExperts
from baton.engine.models.families.llama import LlamaConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import Value

_EXPERTS = ExpertNames(
    router="block_sparse_moe.router.layer",
    gate_up="block_sparse_moe.input_linear",
    down="block_sparse_moe.output_linear",
)
_GGUF_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class GraniteConfig(LlamaConfig):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


class GraniteMoeConfig(GraniteConfig):
    num_local_experts: NumExperts = 8
    num_experts_per_tok: NumExperts = 2


def granite(config: GraniteConfig, net: Net) -> Value:
    eps, scale, size = config.rms_norm_eps, config.residual_multiplier, config.intermediate_size
    x = embed(config, net, config.embedding_multiplier)
    for layer in net.layers(config.num_hidden_layers):
        attention = layer["self_attn"]
        q, k, v = project_heads(config, attention, layer.norm("input_layernorm", x, eps))
        q, k = net.rope(q, config.rope.table), net.rope(k, config.rope.table)
        found = net.attend(q, net.store_kv(k, v), scale=config.attention_multiplier)
        x = attention.linear("o_proj", found, x.width, scale=scale, residual=x)

        normed = layer.norm("post_attention_layernorm", x, eps)
        if isinstance(config, GraniteMoeConfig):
            experts = Mixture(_EXPERTS, config.num_local_experts, config.num_experts_per_tok, size)
            x = experts(layer, normed, scale=scale, residual=x)
        else:
            x = layer["mlp"].gated_mlp(normed, size, scale=scale, residual=x)
    return net.head(net.norm("norm", x, eps), scale=1 / config.logits_scaling)


GRANITE = Family(
    "granite",
    ("GraniteForCausalLM",),
    GraniteConfig,
    granite,
    Gguf("granite", permutes_rope=True, keys=_GGUF_KEYS),
)
GRANITE_MOE = Family(
    "granitemoe",
    ("GraniteMoeForCausalLM",),
    GraniteMoeConfig,
    granite,
    Gguf("granitemoe", permutes_rope=True, keys=_GGUF_KEYS),
)
