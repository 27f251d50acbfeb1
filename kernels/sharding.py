"""Describes one rank's shard of a model as a smaller model, without reading any weights."""

from dataclasses import replace

import numpy as np

from baton.kernels.spec import ModelSpec
from baton.kernels.split import RankCoords, Split
from baton.kernels.weights import LayerWeights, Linear, Weights

_GROUP = 32  # Quantization groups are not split between ranks.


def shard_of(
    spec: ModelSpec, weights: Weights, split: Split, coords: RankCoords
) -> tuple[ModelSpec, Weights]:
    """Every rank of the first pipeline stage has all embeddings, and rank 0 has the head."""
    layers = split.layers(coords.pp_rank, spec.num_layers)
    heads, kv_heads = (split.heads(coords.tp_rank, n) for n in (spec.num_heads, spec.num_kv_heads))
    mlp = _mlp_columns(spec.mlp_size, split.tensor, coords.tp_rank)
    own = list(weights.layers[layers.start : layers.stop])
    if split.tensor > 1:
        query_rows, kv_rows = (
            range(h.start * spec.head_dim, h.stop * spec.head_dim) for h in (heads, kv_heads)
        )
        is_first = coords.tp_rank == 0
        own = [_shard_layer(layer, query_rows, kv_rows, mlp, is_first) for layer in own]
    spec = replace(
        spec,
        num_layers=len(layers),
        mlp_size=len(mlp),
        num_heads=len(heads),
        num_kv_heads=len(kv_heads),
        windows=spec.windows[layers.start : layers.stop],
        keeps_residual=coords.tp_rank == 0,
    )
    if coords.pp_rank > 0:  # It drops the embedding, so a tied head must be kept as a head.
        head = weights.head or weights.embedding
        weights = replace(weights, embedding=None, positions=None, head=head)
    return spec, replace(weights, layers=own, head=None if split.rank(coords) else weights.head)


def _mlp_columns(size: int, tp_size: int, tp_rank: int) -> range:
    unit = _GROUP if size >= _GROUP * tp_size else 1
    start, stop = (size // unit * edge // tp_size * unit for edge in (tp_rank, tp_rank + 1))
    return range(start, size if tp_rank == tp_size - 1 else stop)


def _shard_layer(
    layer: LayerWeights, heads: range, kv_heads: range, mlp: range, is_first: bool
) -> LayerWeights:
    output, down = layer.output.weight, layer.down.weight
    # With act-order, the MLP can be split in its stored order. Heads cannot, so they dequantize.
    inner = np.array(mlp) if down.order is None else down.order[mlp.start : mlp.stop]
    output = output if output.order is None else output.as_floats("float16")
    return replace(
        layer,
        query=layer.query.take(np.array(heads)),
        key=layer.key.take(np.array(kv_heads)),
        value=layer.value.take(np.array(kv_heads)),
        output=Linear(output.columns(heads), layer.output.bias if is_first else None),
        gate=layer.gate and layer.gate.take(inner),
        up=layer.up.take(inner),
        down=Linear(replace(down, order=None).columns(mlp), layer.down.bias if is_first else None),
    )
