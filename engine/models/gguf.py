"""Reads an `Architecture` from a GGUF header. All families share its keys and tensor names."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from baton.engine.formats.tensor_index import TensorIndex
from baton.engine.models.family import Architecture, TensorNames, WeightsReader
from baton.engine.models.rope import read_rope
from baton.kernels.spec import DTYPES, ModelSpec, Rope
from baton.kernels.weights import Linear, Weights
from baton.runtime.errors import ModelError
from baton.runtime.model_files.config import NumLayers, Size, parse_config, with_prefix
from baton.runtime.model_files.gguf import GgufModel

_ROPE_FACTORS = "rope_freqs.weight"
_LLAMA = TensorNames(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    layer="blk.{}.",
    attention_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    output="attn_output",
    mlp_norm="ffn_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    unused=(_ROPE_FACTORS,),  # It is read with the header.
)
_NAMES = {
    "llama": _LLAMA,  # Mistral too.
    "qwen2": _LLAMA,
    "qwen3": replace(_LLAMA, head_norms=("attn_q_norm", "attn_k_norm")),
    "gpt2": replace(_LLAMA, positions="position_embd", qkv="attn_qkv", gate=None),
}
# Maps GGUF's "rope.scaling.*" keys to those of config.json.
_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class _Header(BaseModel):
    """The "{architecture}.*" and "{architecture}.attention.*" keys, without those prefixes."""

    block_count: NumLayers
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    head_count: Size
    head_count_kv: Size | None = None
    key_length: Size | None = None
    layer_norm_rms_epsilon: PositiveFloat = 1e-5
    layer_norm_epsilon: PositiveFloat = 1e-5
    sliding_window: Size | None = None


def gguf_architecture(model: GgufModel) -> Architecture:
    kind = str(model.metadata.get("general.architecture"))
    values = with_prefix(model.metadata, f"{kind}.")
    if kind not in _NAMES or values.get("expert_count"):
        kind += " with experts" * (kind in _NAMES)
        raise ModelError(
            f"the architecture {kind!r:.80} of {model.path} is not supported; "
            f"choose a GGUF file that is {' or '.join(_NAMES)}"
        )
    header = parse_config(_Header, values | with_prefix(values, "attention."), model.path)
    if (embedding := model.tensors.get("token_embd.weight")) is None:
        raise ModelError(f"the weights in {model.path} lack token_embd.weight; fetch them again")
    window = header.sliding_window if kind == "llama" else None
    spec = ModelSpec(
        num_layers=header.block_count,
        vocab_size=embedding.shape[0],
        hidden_size=header.embedding_length,
        mlp_size=header.feed_forward_length,
        num_heads=header.head_count,
        num_kv_heads=header.head_count_kv or header.head_count,
        head_dim=header.key_length or header.embedding_length // header.head_count,
        norm_eps=header.layer_norm_rms_epsilon,
        rope=None,
        windows=(window,) * header.block_count if window else (),
    )
    if kind == "gpt2":
        spec = replace(spec, norm="layer", activation="gelu_tanh")
        spec = replace(spec, norm_eps=header.layer_norm_epsilon)
    else:
        spec = replace(spec, rope=_rope(model, values, spec.head_dim, header.context_length))
    architecture = Architecture(
        spec=spec,
        max_positions=header.context_length,
        names=_NAMES[kind],
        is_tied="output.weight" not in model.tensors,
    )
    if kind == "llama":
        return replace(architecture, adapt=partial(_unpermute_rope, spec.head_dim))
    return architecture


def _rope(model: GgufModel, values: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
    scaling = with_prefix(values, "rope.scaling.")
    table = {ours: scaling.get(theirs) for theirs, ours in _SCALING_KEYS.items()}
    table["factor"] = table["factor"] or values.get("rope.scale_linear")
    kind = scaling.get("type", "linear" if table["factor"] else "none")
    table["rope_type"] = "default" if kind == "none" else kind
    if values.get("rope.dimension_count", head_dim) != head_dim:
        raise ModelError(f"{model.path} rotates only a part of each head, which is not supported")
    config = {"rope_theta": values.get("rope.freq_base"), "rope_scaling": table}
    rope, _ = read_rope(config, head_dim, max_positions, model.path)
    if scaling.get("attn_factor", 1) != 1:
        raise ModelError(f"{model.path} sets rope.scaling.attn_factor, which is not supported")
    if _ROPE_FACTORS not in model.tensors:
        return rope
    # GGUF stores Llama 3's RoPE scaling as a tensor of divisors.
    factors = TensorIndex(model).find(_ROPE_FACTORS, (head_dim // 2,), DTYPES).whole()
    if not (factors.astype(np.float32) >= 1e-6).all():
        raise ModelError(f"{_ROPE_FACTORS} in {model.path} is damaged; fetch it again")
    frequencies = np.array(rope.frequencies, np.float32) / factors.astype(np.float32)
    return replace(rope, frequencies=tuple(frequencies.tolist()))


def _unpermute_rope(head_dim: int, weights: Weights, _: WeightsReader) -> Weights:
    """Llama's GGUF files interleave the two halves that RoPE rotates. Separate them again."""

    def restored(linear: Linear) -> Linear:
        rows = np.arange(linear.weight.shape[0]).reshape(-1, head_dim // 2, 2)
        return linear.take(rows.transpose(0, 2, 1).ravel())

    layers = [replace(n, query=restored(n.query), key=restored(n.key)) for n in weights.layers]
    return replace(weights, layers=layers)
