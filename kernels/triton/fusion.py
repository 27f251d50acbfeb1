"""Rewrites a program's ops into those that one kernel or one library call computes.

A `Product` comes apart, since the matrix library applies nothing but a bias. Its residual add then
joins the next norm, a gate's activation joins the multiplication that applies it, and the norms and
rotations of a layer's heads join its `StoreKv`. The convolutions before a delta rule become one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np

from baton.kernels import ops
from baton.kernels.dtypes import Tensor
from baton.kernels.matrices import Linear, Matrix
from baton.kernels.ops import IDENTITY, Op, Value
from baton.kernels.program import Program, grouped_products


@dataclass(frozen=True, eq=False)
class Matmul(Op):
    outs: tuple[Value, ...]
    x: Value
    linears: tuple[Linear, ...]

    def matrices(self) -> list[Matrix]:
        return [linear.weight for linear in self.linears]


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """`activation(x) * other * scale`. Either factor may be a single column."""

    out: Value
    x: Value
    other: Value | None
    activation: ops.Activation
    scale: float


@dataclass(frozen=True, eq=False)
class AddNorm(Op):
    """`outs` has the sum if there are two terms, and then its norm if there is one."""

    outs: tuple[Value, ...]
    terms: tuple[Value, ...]
    scales: tuple[float, ...]
    norm: ops.Norm | None = None


@dataclass(frozen=True, slots=True)
class HeadChain:
    """A value of heads, and the norm and then the rotation that it goes through."""

    x: Value
    norm: ops.Norm | None
    rope: ops.Rope | None


@dataclass(frozen=True, eq=False)
class PrepareHeads(Op):
    """Computes the queries `out`, or writes a layer's keys and values, or both."""

    out: Value | None
    queries: HeadChain | None
    kv: tuple[HeadChain, ...] = ()
    layer: int = 0

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(chain.x for chain in (self.queries, *self.kv) if chain)


@dataclass(frozen=True, eq=False)
class Concatenate(Op):
    out: Value
    parts: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class ConvolveAndNorm(ops.Convolve):
    """An RMS norm follows for each of the first heads, as many as `norm_weight` covers."""

    eps: float = 0.0
    norm_weight: Tensor | None = None


def fuse(program: Program) -> tuple[list[Op], dict[int, int]]:
    """Also maps indices of the program's ops to those of the new ones, at the ends of each run."""
    results = program.output, program.hidden
    num_readers = Counter([*results, *(x for op in program.ops for x in op.inputs)])
    fused: list[Op] = []
    index, places = 0, {0: 0}
    # No op may move across one that changes values in place, or that changes the rows.
    for is_fence, run in groupby(program.ops, _is_fence):
        for section in [[op] for op in run] if is_fence else [list(run)]:
            gated = _with_fused_gates(_with_fused_convolutions(section, num_readers), num_readers)
            fused += _with_fused_norms(_lowered(_with_fused_heads(gated, num_readers)))
            index += len(section)
            places[index] = len(fused)
    return fused, places


def _is_fence(op: Op) -> bool:
    return isinstance(op, ops.Exchange | ops.KeepLogitRows)


def _with_fused_convolutions(section: Sequence[Op], num_readers: Counter[Value | None]) -> list[Op]:
    fused: list[Op] = []
    for op in section:
        joined = _joined_convolutions(fused[-5:], op) if isinstance(op, ops.DeltaRule) else None
        if joined and all(num_readers[each.outputs[0]] == 1 for each in fused[-5:]):
            fused[-5:] = joined
        fused.append(op)
    return fused


def _joined_convolutions(before: Sequence[Op], rule: ops.DeltaRule) -> list[Op] | None:
    """Consecutive layers of a state that have alike heads are laid out as one wider layer is."""
    convolutions = [op for op in before[:3] if isinstance(op, ops.Convolve) and op.bias is None]
    norms = [op for op in before[3:] if isinstance(op, ops.Norm) and op.bias is None]
    weights = [np.tile(op.weight, op.x.width // op.size) for op in norms if op.weight is not None]
    if (len(convolutions), len(weights)) != (3, 2):
        return None
    (q, k, v), outs, size = convolutions, rule.inputs[:3], rule.keys.head_dim
    kinds = [(op.layer, op.x.head_dim, len(op.taps), op.activation) for op in convolutions]
    if (
        kinds != [(q.layer + n, size, len(q.taps), q.activation) for n in range(3)]
        or [(op.x, op.out) for op in norms] != [(q.out, outs[0]), (k.out, outs[1])]
        or {(op.size, op.eps, op.is_centered) for op in norms} != {(size, norms[0].eps, False)}
        or v.out is not rule.values
    ):
        return None
    *starts, width = accumulate((each.width for each in outs), initial=0)
    x, y = Value(width, size), Value(width, size)
    taps = np.concatenate([op.taps for op in convolutions], axis=1)
    return [
        Concatenate(x, (q.x, k.x, v.x)),
        ConvolveAndNorm(y, q.layer, x, taps, q.activation, None, norms[0].eps, np.hstack(weights)),
        *(ops.Columns(out, y, start) for out, start in zip(outs, starts, strict=True)),
    ]


def _with_fused_gates(section: Sequence[Op], num_readers: Counter[Value | None]) -> list[Op]:
    """A gate's product is then plain, so it can be computed with its neighbours."""
    fused: list[Op] = []
    gates: dict[Value, tuple[int, ops.Product]] = {}
    for op in section:
        if isinstance(op, ops.Product) and op.activation != IDENTITY:
            if replace(op, activation=IDENTITY).is_plain and num_readers[op.out] == 1:
                gates[op.out] = len(fused), op
        elif isinstance(op, ops.Elementwise) and op.kind == "multiply" and op.y:
            factor, other = (op.y, op.x) if op.y in gates else (op.x, op.y)
            if factor in gates:
                index, gate = gates[factor]
                fused[index] = replace(gate, activation=IDENTITY)
                op = Activate(op.out, factor, other, gate.activation, op.scale)
        fused.append(op)
    return fused


def _with_fused_heads(section: Sequence[Op], num_readers: Counter[Value | None]) -> list[Op]:
    """A norm or a rotation of heads moves into the op that reads it, if only one does."""
    fused: list[Op] = []
    movable: dict[Value, tuple[Op, HeadChain]] = {}

    def chain_to(value: Value, rope: ops.Rope | None = None) -> HeadChain:
        writer, chain = movable.get(value, (None, None))
        if not (writer and chain) or num_readers[value] > 1 or (rope and chain.rope):
            return HeadChain(value, None, rope)
        fused.remove(writer)
        return replace(chain, rope=rope or chain.rope)

    for op in section:
        if isinstance(op, ops.Norm) and op.size == op.x.head_dim:
            movable[op.out] = op, HeadChain(op.x, op, None)
        elif isinstance(op, ops.Rope):
            out, chain = op.out, chain_to(op.x, op)
            movable[out] = (op := PrepareHeads(out, chain)), chain
        elif isinstance(op, ops.StoreKv):
            op = PrepareHeads(None, None, (chain_to(op.keys), chain_to(op.values)), op.layer)
        fused.append(op)
    return _with_joined_queries(fused)


def _with_joined_queries(section: Sequence[Op]) -> list[Op]:
    """A rotation next to a KV write, on either side of it, shares its kernel."""
    fused: list[Op] = []
    for op in section:
        last = fused[-1] if fused else None
        if isinstance(op, PrepareHeads) and isinstance(last, PrepareHeads):
            store, rotation = (op, last) if op.kv else (last, op)
            sizes = {value.head_dim for value in (*op.inputs, *last.inputs)}
            if not (store.out or rotation.kv or last.out in op.inputs) and len(sizes) == 1:
                fused[-1] = replace(store, out=rotation.out, queries=rotation.queries)
                continue
        fused.append(op)
    return fused


def _lowered(section: Sequence[Op]) -> Iterator[Op]:
    for group in grouped_products(section):
        match op := group[0]:
            case ops.Product(is_plain=True):
                products = [each for each in group if isinstance(each, ops.Product)]
                products.sort(key=lambda each: each.linear.weight.is_sensitive)  # Those are fp32.
                outs, linears = zip(*((each.out, each.linear) for each in products), strict=True)
                yield Matmul(outs, op.x, linears)
            case ops.Product():
                yield from _product(op)
            case ops.Experts() if op.residual or op.scale != 1:
                mixed = op.out.alike()
                yield replace(op, out=mixed, scale=1.0, residual=None)
                yield _scale_and_add(op, mixed)
            case ops.Elementwise(kind="add", y=Value() as other):
                yield AddNorm((op.out,), (op.x, other), (op.scale, op.scale))
            case ops.Elementwise():
                yield Activate(op.out, op.x, op.y, IDENTITY, op.scale)
            case _:
                yield op


def _product(op: ops.Product) -> Iterator[Op]:
    linears = (op.gate, op.linear) if op.gate else (op.linear,)
    parts = tuple(op.out.alike() for _ in linears)
    yield Matmul(parts, op.x, linears)
    y, other = parts[0], parts[1] if op.gate else None
    if not op.residual:
        yield Activate(op.out, y, other, op.activation, op.scale)
        return
    if other or op.activation != IDENTITY:
        yield Activate(y := y.alike(), parts[0], other, op.activation, 1.0)
    yield _scale_and_add(op, y)


def _scale_and_add(op: ops.Product | ops.Experts, y: Value) -> Op:
    if op.residual:
        return AddNorm((op.out,), (op.residual, y), (1.0, op.scale))
    return Activate(op.out, y, None, IDENTITY, op.scale)


def _with_fused_norms(section: Iterator[Op]) -> list[Op]:
    fused: list[Op] = []
    for op in section:
        last = fused[-1] if fused else None
        if not isinstance(op, ops.Norm):
            fused.append(op)
        elif isinstance(last, AddNorm) and not last.norm and last.outs == (op.x,):
            fused[-1] = replace(last, outs=(op.x, op.out), norm=op)
        else:
            fused.append(AddNorm((op.out,), (op.x,), (1.0,), op))
    return fused
