"""OPT. The 350M model is a special case: it is post-norm, and has narrower embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import Field

from baton.engine.models.family import Config, Family
from baton.engine.models.net import Net
from baton.kernels.ops import RELU, Lookup, Value
from baton.runtime.model_files.config import NumLayers, Size

_EPS = 1e-5
_UNUSED_POSITIONS = 2  # The table's first rows.


class OptConfig(Config):
    num_hidden_layers: NumLayers
    hidden_size: Size
    ffn_dim: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    word_embed_proj_dim: Size | None = None
    do_layer_norm_before: bool = True
    lacks_final_norm: bool = Field(False, alias="_remove_final_layer_norm")
    activation_function: Literal["relu"] = "relu"
    layer_norm_elementwise_affine: Literal[True] = True
    enable_bias: bool = True
    tie_word_embeddings: bool = True

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def declares_bias(self, module: str) -> bool:
        return module.endswith("norm") or (self.enable_bias and ".layers." in f".{module}")


def opt(config: OptConfig, net: Net) -> Value:
    width, narrow = config.hidden_size, config.word_embed_proj_dim or config.hidden_size
    x = net.embed("embed_tokens", config.vocab_size, narrow, config.tie_word_embeddings)
    x = x if narrow == width else net.linear("project_in", x, width)
    rows = range(_UNUSED_POSITIONS, _UNUSED_POSITIONS + config.max_positions)
    positions = net.weight("embed_positions", rows.stop, width).weight.take(rows)
    x = net.add(x, net.add_op(Lookup(Value(width), positions, by="position")))

    def block(layer: Net, norm_name: str, body: Callable[[Value, Value], Value], x: Value) -> Value:
        norm = partial(layer.norm, norm_name, eps=_EPS, is_centered=True)
        return body(norm(x), x) if config.do_layer_norm_before else norm(body(x, x))

    for layer in net.layers(config.num_hidden_layers):
        x = block(layer, "self_attn_layer_norm", partial(_attention, config, layer["self_attn"]), x)
        x = block(layer, "final_layer_norm", partial(_mlp, config, layer), x)
    if config.do_layer_norm_before and not config.lacks_final_norm:
        x = net.norm("final_layer_norm", x, _EPS, is_centered=True)
    return net.head(x if narrow == width else net.linear("project_out", x, narrow))


def _attention(config: OptConfig, net: Net, x: Value, residual: Value) -> Value:
    count = config.num_attention_heads
    q, k, v = [net.heads(f"{name}_proj", x, count, x.width // count) for name in "qkv"]
    return net.linear("out_proj", net.attend(q, net.store_kv(k, v)), x.width, residual=residual)


def _mlp(config: OptConfig, net: Net, x: Value, residual: Value) -> Value:
    inner = net.inner(x, net.weight("fc1", config.ffn_dim, x.width), activation=RELU)
    return net.linear("fc2", inner, x.width, residual=residual)


FAMILIES = (
    Family(
        "opt",
        ("OPTForCausalLM",),
        OptConfig,
        opt,
        bases=("model.decoder.", "decoder."),
        unused=("decoder.version",),
    ),
)
