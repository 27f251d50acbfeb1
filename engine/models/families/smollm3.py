"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from typing import Any

from baton.engine.models.families.llama import WindowedConfig, embed, project_heads
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import Value
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import Size


class SmolLm3Config(WindowedConfig):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    rope_theta: Any = 2e6
    no_rope_layers: list[bool] | None = None  # Despite its name, true where a layer has RoPE.
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None

    def has_rope(self, layer: int) -> bool:
        if (flags := self.no_rope_layers) is None:
            return (layer + 1) % self.no_rope_layer_interval > 0
        if len(flags) < (count := self.num_hidden_layers):
            raise ModelError(f"{self.source} has {len(flags)} no_rope_layers for {count} layers")
        return flags[layer]

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)


def smollm3(config: SmolLm3Config, net: Net) -> Value:
    x, eps = embed(config, net), config.rms_norm_eps
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        attention = layer["self_attn"]
        q, k, v = project_heads(config, attention, layer.norm("input_layernorm", x, eps))
        if config.has_rope(number):
            q, k = net.rope(q, config.rope.table), net.rope(k, config.rope.table)
        found = net.attend(q, net.store_kv(k, v), window=config.window(number))
        x = attention.linear("o_proj", found, x.width, residual=x)

        normed = layer.norm("post_attention_layernorm", x, eps)
        x = layer["mlp"].gated_mlp(normed, config.intermediate_size, residual=x)
    return net.head(net.norm("norm", x, eps))


_GGUF = Gguf("smollm3", permutes_rope=True, keys={"no_rope_layers": "attention.rope_pattern"})
FAMILIES = (Family("smollm3", ("SmolLM3ForCausalLM",), SmolLm3Config, smollm3, _GGUF),)
