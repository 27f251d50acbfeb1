"""GPT-2. Its matrices are saved as [inputs, outputs]."""

from functools import partial
from typing import Literal

from pydantic import PositiveFloat

from baton.engine.models.family import Config, Family, Gguf
from baton.engine.models.net import Net
from baton.kernels.ops import GELU_TANH, Lookup, Value
from baton.runtime.model_files.config import NumLayers, Size


class Gpt2Config(Config):
    n_layer: NumLayers
    n_embd: Size
    n_inner: Size | None = None
    n_head: Size
    n_positions: Size = 1024
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: Literal["gelu_new", "gelu_fast", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    @property
    def max_positions(self) -> int:
        return self.n_positions


def gpt2(config: Gpt2Config, net: Net) -> Value:
    width, size, eps = config.n_embd, config.n_inner or 4 * config.n_embd, config.layer_norm_epsilon
    x = net.embed("wte", config.vocab_size, width, config.tie_word_embeddings)
    positions = net.weight("wpe", config.n_positions, width).weight
    x = net.add(x, net.add_op(Lookup(Value(width), positions, by="position")))
    for layer in net.layers(config.n_layer, "h"):
        norm = partial(layer.norm, eps=eps, is_centered=True)
        weight = partial(layer.weight, is_transposed=True)
        counts, head_dim = [config.n_head] * 3, width // config.n_head
        q, k, v = layer.fused_heads("attn.c_attn", norm("ln_1", x), counts, head_dim, True)
        found = net.attend(q, net.store_kv(k, v))
        x = net.linear(weight("attn.c_proj", width, found.width), found, width, residual=x)
        inner = net.inner(norm("ln_2", x), weight("mlp.c_fc", size, width), activation=GELU_TANH)
        x = net.linear(weight("mlp.c_proj", width, size), inner, width, residual=x)
    return net.head(net.norm("ln_f", x, eps, is_centered=True))


_GGUF = Gguf(
    "gpt2",
    names={
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
    },
    keys={
        "n_layer": "block_count",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "n_positions": "context_length",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
)
FAMILIES = (
    Family(
        "gpt2",
        ("GPT2LMHeadModel",),
        Gpt2Config,
        gpt2,
        _GGUF,
        bases=("transformer.",),
        unused=(".attn.bias", ".attn.masked_bias"),  # The causal mask.
    ),
)
