"""One rank's share of a model, as a smaller model. No weight is read for it."""

from dataclasses import replace

import numpy as np

from baton.kernels.spec import ModelSpec
from baton.kernels.split import RankCoords, Split
from baton.kernels.weights import LayerWeights, Linear, Weights

_GROUP = 32  # Of quantized columns, which stay together.


def shard_of(
    spec: ModelSpec, weights: Weights, split: Split, place: RankCoords
) -> tuple[ModelSpec, Weights]:
    """The output and MLP stages of a layer's parts add up to those of the whole layer."""
    layers = split.layers(place.pp_rank, spec.num_layers)
    heads, kv_heads = (split.heads(place.tp_rank, n) for n in (spec.num_heads, spec.num_kv_heads))
    mlp = _mlp_columns(spec.mlp_size, split.tensor, place.tp_rank)
    own = list(weights.layers[layers.start : layers.stop])
    if split.tensor > 1:
        wide, narrow = (
            range(h.start * spec.head_dim, h.stop * spec.head_dim) for h in (heads, kv_heads)
        )
        own = [_part_of(layer, wide, narrow, mlp, is_first=place.tp_rank == 0) for layer in own]
    spec = replace(
        spec,
        num_layers=len(layers),
        mlp_size=len(mlp),
        num_heads=len(heads),
        num_kv_heads=len(kv_heads),
        windows=spec.windows[layers.start : layers.stop],
        keeps_residual=place.tp_rank == 0,
    )
    weights = replace(weights, layers=own)
    if split.rank(place) != 0:
        weights = replace(weights, head=None)
    if place.pp_rank > 0:
        head = (weights.head or weights.embedding) if split.rank(place) == 0 else None
        weights = replace(weights, embedding=None, positions=None, head=head)
    return spec, weights


def _mlp_columns(size: int, num_parts: int, part: int) -> range:
    unit = _GROUP if size >= _GROUP * num_parts else 1
    start, stop = (size // unit * edge // num_parts * unit for edge in (part, part + 1))
    return range(start, size if part == num_parts - 1 else stop)


def _part_of(
    layer: LayerWeights, heads: range, kv_heads: range, mlp: range, is_first: bool
) -> LayerWeights:
    output, down = layer.output.weight, layer.down.weight
    # The MLP's columns may be dealt out in the order in which they are stored. Heads may not.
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
