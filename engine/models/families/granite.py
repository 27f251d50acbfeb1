"""IBM's Granite 3: a Llama with four constant factors, whose MLP may be a mixture of experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from baton.engine.models.experts import ExpertNames, Mixture, NumExperts
from baton.engine.models.families.llama import LlamaConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import Value
from baton.runtime.model_files.gguf import GgufModel

_SAVED_EXPERTS = ExpertNames(
    router="block_sparse_moe.router.layer",
    gate_up="block_sparse_moe.input_linear",
    down="block_sparse_moe.output_linear",
)
# The names within transformers 5, which a plain dump of its state has.
_LOADED_EXPERTS = ExpertNames(
    router="block_sparse_moe.router",
    gate_up="block_sparse_moe.experts.gate_up_proj",
    down="block_sparse_moe.experts.down_proj",
)


class GraniteConfig(LlamaConfig):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat | None = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


class GraniteMoeConfig(GraniteConfig):
    ignored = ("mlp_bias",)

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
            names = _SAVED_EXPERTS if layer.has(_SAVED_EXPERTS.router) else _LOADED_EXPERTS
            experts = Mixture(names, config.num_local_experts, config.num_experts_per_tok, size)
            x = experts(layer, normed, scale=scale, residual=x)
        else:
            x = layer["mlp"].gated_mlp(normed, size, scale=scale, residual=x)
    return net.head(net.norm("norm", x, eps), scale=1 / config.logits_scaling)


_GGUF_SCALES = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def _gguf_scales(header: Mapping[str, Any], model: GgufModel) -> dict[str, Any]:
    """A scale that is 0 or absent has no effect, which leaves attention with its usual one."""
    scales = {ours: header.get(theirs) or 1.0 for ours, theirs in _GGUF_SCALES.items()}
    return scales | {"attention_multiplier": header.get("attention.scale") or None}


_GGUF = Gguf(
    "granitemoe",
    permutes_rope=True,
    values=_gguf_scales,
    reads=tuple(_GGUF_SCALES.values()),
    neutral={"rope.scaling.finetuned": (True,)},  # Here it says whether there is RoPE at all.
)
# Dense files of Granite 4 give their only MLP's size as that of a shared expert too.
_DENSE_GGUF = replace(
    _GGUF, architecture="granite", reads=(*_GGUF.reads, "expert_shared_feed_forward_length")
)
FAMILIES = (
    Family("granite", ("GraniteForCausalLM",), GraniteConfig, granite, _DENSE_GGUF),
    Family("granitemoe", ("GraniteMoeForCausalLM",), GraniteMoeConfig, granite, _GGUF),
)
