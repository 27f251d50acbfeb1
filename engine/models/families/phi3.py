"""Phi-3, Phi-3.5 and Phi-4: a Llama with fused matrices, whose RoPE may be partial or LongRoPE."""

from functools import cached_property
from typing import Any

from pydantic import PositiveFloat, field_validator

from baton.engine.models.families.llama import MistralConfig, embed
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.engine.models.rope import Rope, read_rope
from baton.kernels.ops import Value
from baton.runtime.model_files.config import Size


class Phi3Config(MistralConfig):
    ignored = (*MistralConfig.ignored, "layer_types")

    num_key_value_heads: Size | None = None
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Any = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: Size | None = None

    @field_validator("rope_scaling", "rope_parameters")
    @classmethod
    def _with_longropes_name(cls, table: Any) -> Any:
        """The first checkpoints call it "su" or "yarn"."""
        if isinstance(table, dict) and table.get("rope_type", table.get("type")) in ("su", "yarn"):
            return table | {"rope_type": "longrope"}
        return table

    @cached_property
    def rope(self) -> Rope:
        sizes = self.head_size, self.max_position_embeddings
        return read_rope(dict(self), *sizes, self.source, can_be_partial=True)


def phi3(config: Phi3Config, net: Net) -> Value:
    x, eps, size = embed(config, net), config.rms_norm_eps, config.intermediate_size
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        attention, normed = layer["self_attn"], layer.norm("input_layernorm", x, eps)
        q, k, v = attention.fused_heads("qkv_proj", normed, config.head_counts, config.head_size)
        q, k = net.rope(q, config.rope.table), net.rope(k, config.rope.table)
        found = net.attend(q, net.store_kv(k, v), window=config.window(number))
        x = attention.linear("o_proj", found, x.width, residual=x)

        fused = layer.weight("mlp.gate_up_proj", 2 * size, x.width)
        gate, up = fused.take(range(size)), fused.take(range(size, 2 * size))
        inner = net.inner(layer.norm("post_attention_layernorm", x, eps), up, gate)
        x = layer.linear("mlp.down_proj", inner, x.width, residual=x)
    return net.head(net.norm("norm", x, eps))


_GGUF = Gguf(
    "phi3",
    names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    keys={"original_max_position_embeddings": "rope.scaling.original_context_length"},
)
FAMILIES = (Family("phi3", ("Phi3ForCausalLM",), Phi3Config, phi3, _GGUF),)
