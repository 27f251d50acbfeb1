"""Llama 2 and 3 (which includes SmolLM and TinyLlama), Mistral, Qwen2 and Qwen3.

Many other families differ from these in one part, and so share the config and `attention`.
"""

from functools import cached_property, partial
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat

from baton.engine.models.family import Config, Family, Gguf
from baton.engine.models.net import Net
from baton.engine.models.rope import Rope, read_rope
from baton.kernels.ops import Value
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import NumLayers, Size


class LlamaConfig(Config):
    num_hidden_layers: NumLayers
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    # `read_rope` checks these.
    rope_theta: Any = 10_000.0
    rope_scaling: Any = None
    rope_parameters: Any = None
    partial_rotary_factor: Any = None
    original_max_position_embeddings: Any = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """Of queries, keys and values."""
        num_kv_heads = self.num_key_value_heads or self.num_attention_heads
        return self.num_attention_heads, num_kv_heads, num_kv_heads

    @cached_property
    def rope(self) -> Rope:
        return read_rope(dict(self), self.head_size, self.max_position_embeddings, self.source)

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    def window(self, layer: int) -> int:
        return 0

    def declares_bias(self, module: str) -> bool:
        is_declared = self.attention_bias if ".self_attn." in module else self.mlp_bias
        return is_declared and module.endswith("_proj")


class WindowedConfig(LlamaConfig):
    sliding_window: Size | None = 4096  # Only an explicit null turns the window off.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides_by_default(self, layer: int) -> bool:
        """Whether a layer has the window, if there are no `layer_types`."""
        return True

    def slides(self, layer: int) -> bool:
        if (kinds := self.layer_types) is None:
            return self.slides_by_default(layer)
        if len(kinds) != (count := self.num_hidden_layers):
            raise ModelError(f"{self.source} has {len(kinds)} layer_types for {count} layers")
        return kinds[layer] == "sliding_attention"

    def window(self, layer: int) -> int:
        return self.sliding_window if self.sliding_window and self.slides(layer) else 0


class MistralConfig(WindowedConfig):
    ignored: ClassVar[tuple[str, ...]] = "attention_bias", "mlp_bias"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072


class QwenConfig(WindowedConfig):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28  # The number of leading layers that have no window.

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int:
        return super().window(layer) if self.use_sliding_window else 0


class Qwen2Config(QwenConfig):
    def declares_bias(self, module: str) -> bool:
        return module.endswith(("q_proj", "k_proj", "v_proj"))


class Qwen3Config(QwenConfig):
    ignored: ClassVar[tuple[str, ...]] = ("mlp_bias",)

    head_dim: Size | None = 128


def embed(config: LlamaConfig, net: Net, scale: float = 1.0) -> Value:
    table = config.vocab_size, config.hidden_size
    return net.embed("embed_tokens", *table, config.tie_word_embeddings, scale)


def project_heads(config: LlamaConfig, net: Net, x: Value) -> list[Value]:
    """Queries, keys and values."""
    pairs = zip(("q_proj", "k_proj", "v_proj"), config.head_counts, strict=True)
    return [net.heads(name, x, count, config.head_size) for name, count in pairs]


def attention(
    config: LlamaConfig, number: int, layer: Net, x: Value, norms_heads: bool = False
) -> Value:
    """A layer's first half, with its norm and its residual."""
    net, eps = layer["self_attn"], config.rms_norm_eps
    q, k, v = project_heads(config, net, layer.norm("input_layernorm", x, eps))
    if norms_heads:
        q, k = net.norm("q_norm", q, eps), net.norm("k_norm", k, eps)
    q, k = net.rope(q, config.rope.table), net.rope(k, config.rope.table)
    found = net.attend(q, net.store_kv(k, v), window=config.window(number))
    return net.linear("o_proj", found, x.width, residual=x)


def llama(config: LlamaConfig, net: Net, norms_heads: bool = False) -> Value:
    x = embed(config, net)
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        x = attention(config, number, layer, x, norms_heads)
        normed = layer.norm("post_attention_layernorm", x, config.rms_norm_eps)
        x = layer["mlp"].gated_mlp(normed, config.intermediate_size, residual=x)
    return net.head(net.norm("norm", x, config.rms_norm_eps))


FAMILIES = (
    Family("llama", ("LlamaForCausalLM",), LlamaConfig, llama, Gguf("llama", permutes_rope=True)),
    Family(
        "mistral",
        ("MistralForCausalLM",),
        MistralConfig,
        llama,
        Gguf("llama", marker="attention.sliding_window", permutes_rope=True),
        multimodal_types=("mistral3",),
    ),
    Family("qwen2", ("Qwen2ForCausalLM",), Qwen2Config, llama, Gguf("qwen2")),
    Family(
        "qwen3", ("Qwen3ForCausalLM",), Qwen3Config, partial(llama, norms_heads=True), Gguf("qwen3")
    ),
)
