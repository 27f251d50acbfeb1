"""OPT. The 350M model is a special case: it is post-norm, and has narrower embeddings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

from baton.engine.models.family import Architecture, TensorNames, WeightsReader
from baton.kernels.matrices import Matrix
from baton.kernels.spec import ModelSpec
from baton.kernels.weights import Weights
from baton.runtime.model_files.config import NumLayers, Size, parse_config

_NAMES = TensorNames(
    base="model.",
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    final_norm="decoder.final_layer_norm",
    layer="decoder.layers.{}.",
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up="fc1",
    down="fc2",
    unused=("decoder.version",),
)


class _Config(BaseModel):
    num_hidden_layers: NumLayers
    vocab_size: Size
    hidden_size: Size
    ffn_dim: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    word_embed_proj_dim: Size | None = None
    do_layer_norm_before: bool = True
    lacks_final_norm: bool = Field(False, alias="_remove_final_layer_norm")
    activation_function: Literal["relu"] = "relu"
    layer_norm_elementwise_affine: Literal[True] = True
    tie_word_embeddings: bool = True


def opt(values: Mapping[str, Any]) -> Architecture:
    config = parse_config(_Config, values)
    spec = ModelSpec(
        num_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.ffn_dim,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        norm_eps=1e-5,
        rope=None,
        norm="layer",
        activation="relu",
        is_post_norm=not config.do_layer_norm_before,
    )
    has_final_norm = config.do_layer_norm_before and not config.lacks_final_norm
    return Architecture(
        spec=spec,
        max_positions=config.max_position_embeddings,
        names=_NAMES if has_final_norm else replace(_NAMES, final_norm=None),
        is_tied=config.tie_word_embeddings,
        first_position_row=2,
        embedding_size=config.word_embed_proj_dim,
        adapt=partial(_adapt, spec),
    )


def _adapt(spec: ModelSpec, weights: Weights, reader: WeightsReader) -> Weights:
    if spec.is_post_norm:
        weights = _with_norms_before(weights)
    embedding = weights.embedding
    if embedding and (narrow := embedding.shape[1]) != spec.hidden_size:
        inward = reader.linear("decoder.project_in", spec.hidden_size, narrow).weight
        outward = reader.linear("decoder.project_out", narrow, spec.hidden_size).weight
        head = weights.head or embedding
        weights = replace(
            weights,
            embedding=_product(embedding, inward, is_transposed=True),
            head=_product(head, outward, is_transposed=False),
        )
    return weights


def _with_norms_before(weights: Weights) -> Weights:
    """Treat the norm after each block as the norm before the next one."""
    layers, previous = [], None
    for layer in weights.layers:
        layers.append(replace(layer, attention_norm=previous, mlp_norm=layer.attention_norm))
        previous = layer.mlp_norm
    return replace(weights, layers=layers, final_norm=previous)


def _product(table: Matrix, projection: Matrix, is_transposed: bool) -> Matrix:
    """Fold a projection into an embedding table, so that the kernels need no extra step."""

    def read(rows: slice) -> Any:
        factor = projection.floats(slice(0, projection.shape[0]))
        return table.floats(rows) @ (factor.T if is_transposed else factor)

    return Matrix((table.shape[0], projection.shape[0 if is_transposed else 1]), "float32", read)
