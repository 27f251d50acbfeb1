"""Gemma 4's text model: Gemma 3, with larger heads in global layers, and a factor for each layer.

The small models give each layer an embedding of its own, and their last layers reuse earlier KV.
The large ones use keys as values in global layers, and one has experts beside each MLP.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from baton.engine.models.experts import ExpertNames, Mixture, NumExperts
from baton.engine.models.families import gemma3
from baton.engine.models.families.llama import embed
from baton.engine.models.family import Family, Gguf
from baton.engine.models.net import CachedKv, Net
from baton.kernels import ops
from baton.kernels.ops import GELU_TANH, Value
from baton.runtime.errors import ModelError, UnsupportedModel
from baton.runtime.model_files.config import NumLayers, Size, parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel

_EXPERTS = ExpertNames(
    "router.proj",
    tuple(f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down")),
    gate_up="experts.gate_up_proj",
    down="experts.down_proj",
)
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_LayerConfig = dict[Literal["head_dim", "num_key_value_heads"], Size]


class Gemma4Config(gemma3.GemmaConfig):
    vocab_size: Size = 262_144
    num_hidden_layers: NumLayers = 30
    sliding_window: Size = 512
    rope_parameters: gemma3.RopeParameters = Field({"full_attention": _GLOBAL_ROPE})
    use_bidirectional_attention: Literal["vision"] | None = None  # Text is causal either way.
    per_layer_config: dict[int, _LayerConfig] | None = None
    # Older files have these two in place of `per_layer_config`.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # In the layers that reuse KV.
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: int = Field(256, ge=0, lt=2**16)
    enable_moe_block: bool = False
    num_experts: NumExperts | None = None
    top_k_experts: NumExperts | None = None
    moe_intermediate_size: Size | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 > 0

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    def reuses_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def head_size_of(self, slides: bool) -> int:
        return self.kv_shapes[slides][1]

    @cached_property
    def kv_shapes(self) -> dict[bool, tuple[int, int]]:
        """The number and size of KV heads, by whether a layer slides."""
        shapes: dict[bool, tuple[int, int]] = {}
        for layer in range(self.num_hidden_layers):
            shape = self._kv_shape(layer)
            if shapes.setdefault(self.slides(layer), shape) != shape:
                raise UnsupportedModel(
                    f"{self.source} gives layer {layer} other heads than earlier layers of its "
                    "type; heads that differ within a type are not supported"
                )
        return shapes

    def _kv_shape(self, layer: int) -> tuple[int, int]:
        count = self.head_counts[1]
        if "per_layer_config" in self.model_fields_set or self.slides(layer):
            own = (self.per_layer_config or {}).get(layer, {})
            return own.get("num_key_value_heads", count), own.get("head_dim", self.head_dim)
        if self.attention_k_eq_v:
            count = self.num_global_key_value_heads or count
        return count, self.global_head_dim


class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: Size = 262_144
    sliding_window: Size = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Literal[0] = 0
    enable_moe_block: Literal[False] = False


def gemma4(config: Gemma4Config, net: Net) -> Value:
    norm = partial(Net.norm, eps=config.rms_norm_eps)
    x = embed(config, net, config.hidden_size**0.5)
    inputs = _per_layer_inputs(config, net, x) if config.hidden_size_per_layer_input else None
    latest_kv: dict[bool, CachedKv] = {}
    for number, layer in enumerate(net.layers(config.num_hidden_layers)):
        y = norm(layer, "input_layernorm", x)
        y = _attention(config, number, layer["self_attn"], y, latest_kv)
        x = net.add(x, norm(layer, "post_attention_layernorm", y))

        is_wide = config.use_double_wide_mlp and config.reuses_kv(number)
        y = norm(layer, "pre_feedforward_layernorm", x)
        y = layer["mlp"].gated_mlp(y, config.intermediate_size * (1 + is_wide), GELU_TANH)
        if config.enable_moe_block:
            y = net.add(norm(layer, "post_feedforward_layernorm_1", y), _experts(config, layer, x))
        y = norm(layer, "post_feedforward_layernorm", y)

        if inputs:
            x, size = net.add(x, y), config.hidden_size_per_layer_input
            gate = layer.linear("per_layer_input_gate", x, size, activation=GELU_TANH)
            own = net.add_op(ops.Columns(Value(size), inputs, number * size))
            y = layer.linear("per_layer_projection", net.multiply(gate, own), x.width)
            y = norm(layer, "post_per_layer_input_norm", y)
        scalar = layer.vector("layer_scalar", 1).item() if layer.has("layer_scalar") else 1.0
        x = net.add(x, y, scalar)
    return net.head(norm(net, "norm", x), config.logit_activation)


def _per_layer_inputs(config: Gemma4Config, net: Net, x: Value) -> Value:
    """The inputs of all layers, side by side."""
    size, num_ids = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
    if num_ids < config.vocab_size:
        raise UnsupportedModel(
            f"{config.source} has vocab_size_per_layer_input = {num_ids}; "
            f"it must cover the {config.vocab_size} ids of vocab_size"
        )
    width = size * config.num_hidden_layers
    table = net.weight("embed_tokens_per_layer", num_ids, width).weight
    looked_up = net.add_op(ops.Lookup(Value(width), table, scale=size**0.5))
    projected = net.linear("per_layer_model_projection", x, width, scale=x.width**-0.5)
    projected = net.norm("per_layer_projection_norm", projected, config.rms_norm_eps, size=size)
    return net.add(projected, looked_up, 0.5**0.5)


def _attention(
    config: Gemma4Config, number: int, net: Net, x: Value, latest_kv: dict[bool, CachedKv]
) -> Value:
    """`latest_kv` has the last KV of each type of layer, and is kept up to date."""
    eps, slides, table = config.rms_norm_eps, config.slides(number), config.rope_table(number)
    num_kv_heads, head_dim = config.kv_shapes[slides]
    q = net.heads("q_proj", x, config.num_attention_heads, head_dim)
    if not config.reuses_kv(number):
        k = v = net.heads("k_proj", x, num_kv_heads, head_dim)
        if slides or not config.attention_k_eq_v:
            v = net.heads("v_proj", x, num_kv_heads, head_dim)
        k = net.rope(net.norm("k_norm", k, eps), table)
        latest_kv[slides] = net.store_kv(k, net.norm(None, v, eps))
    elif slides not in latest_kv:
        raise ModelError(
            f"{config.source} has num_kv_shared_layers = {config.num_kv_shared_layers}, "
            f"which leaves layer {number} no earlier layer of its type to take KV from"
        )
    q = net.rope(net.norm("q_norm", q, eps), table)
    found = net.attend(q, latest_kv[slides], scale=1.0, window=config.window(number))
    return net.linear("o_proj", found, x.width)


def _experts(config: Gemma4Config, layer: Net, x: Value) -> Value:
    count, chosen, size = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not (count and chosen and size):
        needed = "num_experts, top_k_experts or moe_intermediate_size"
        raise ModelError(f"{config.source} has enable_moe_block, but lacks {needed}")
    eps, weight = config.rms_norm_eps, layer.vector("router.scale", x.width) * x.width**-0.5
    y = Mixture(_EXPERTS, count, chosen, size, GELU_TANH)(
        layer,
        layer.norm("pre_feedforward_layernorm_2", x, eps),
        routed_by=layer.add_op(ops.Norm(x.alike(), x, x.width, eps, weight)),
        expert_scales=layer.vector("router.per_expert_scale", count),
    )
    return layer.norm("post_feedforward_layernorm_2", y, eps)


class _Header(BaseModel):
    """A list has a value for each layer."""

    sliding_window_pattern: list[bool]
    feed_forward_length: Size | list[Size]
    head_count_kv: Size | list[Size]
    key_length: Size
    key_length_swa: Size
    dimension_count_swa: Size | None = None
    embedding_length_per_layer_input: NonNegativeInt = 0
    expert_count: NonNegativeInt = 0


def _gguf_values(values: Mapping[str, Any], model: GgufModel) -> dict[str, Any]:
    flat = {**values, **with_prefix(values, "attention."), **with_prefix(values, "rope.")}
    header = parse_config(_Header, flat, model.path)
    pattern, local_size = header.sliding_window_pattern, header.key_length_swa
    widths, kv_heads = (
        each if isinstance(each, list) else [each] * len(pattern)
        for each in (header.feed_forward_length, header.head_count_kv)
    )
    if not (len(pattern) == len(widths) == len(kv_heads) and False in pattern):
        raise ModelError(f"the lists of layers in {model.path} are damaged; fetch it again")
    heads = (
        {"num_key_value_heads": count, "head_dim": local_size if slides else header.key_length}
        for count, slides in zip(kv_heads, pattern, strict=True)
    )
    rotated = (header.dimension_count_swa or local_size) / local_size
    return {
        "layer_types": gemma3.layer_types(pattern),
        "per_layer_config": dict(enumerate(heads)),
        "num_key_value_heads": None,
        # In global layers, the divisors in `rope_freqs` stop the pairs that do not turn.
        "rope_parameters": {"sliding_attention": {"partial_rotary_factor": rotated}},
        "attention_k_eq_v": f"blk.{pattern.index(False)}.attn_v.weight" not in model.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": model.tensors["token_embd.weight"].shape[0],
        "hidden_size_per_layer_input": header.embedding_length_per_layer_input,
        "enable_moe_block": header.expert_count > 0,
        "num_experts": header.expert_count or None,
        "top_k_experts": values.get("expert_used_count") or None,
        "moe_intermediate_size": values.get("expert_feed_forward_length") or None,
    }


_GGUF_NAMES = gemma3.GGUF_NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_GGUF_KEYS = gemma3.GGUF_KEYS | {"num_kv_shared_layers": "attention.shared_kv_layers"}
# Some files keep these in the layers that reuse KV.
_KV_NAMES = "k_proj", "v_proj", "k_norm", "attn_k", "attn_v"
_UNUSED = tuple(f"{name}.weight" for name in _KV_NAMES)

_GGUF_READS = "attention.sliding_window_pattern", "expert_count"
FAMILIES = (
    Family(
        "gemma4_text",
        ("Gemma4ForCausalLM",),
        Gemma4Config,
        gemma4,
        Gguf("gemma4", names=_GGUF_NAMES, keys=_GGUF_KEYS, values=_gguf_values, reads=_GGUF_READS),
        unused=_UNUSED,
        multimodal_types=("gemma4",),
    ),
    Family(  # Its GGUF files are those of gemma4_text.
        "gemma4_unified_text",
        ("Gemma4UnifiedForCausalLM",),
        Gemma4UnifiedConfig,
        gemma4,
        unused=_UNUSED,
        multimodal_types=("gemma4_unified",),
    ),
)
