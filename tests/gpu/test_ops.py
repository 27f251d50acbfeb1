"""Each op on Triton's kernels against the same op of the reference, and how ops are fused."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels import ops
from baton.kernels.matrices import Linear, Matrix
from baton.kernels.ops import Value
from baton.kernels.program import Program
from baton.kernels.random_programs import random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton.fusion import fuse
from support import op_cases, step_contract
from support.kernels import CODINGS, SIZES, given_rows, layout_of, run_ops
from support.op_cases import CASES, GATED, Case
from support.step_contract import CHECKS

FORMS = "float32", "float16", "bfloat16", *CODINGS.values()
# The interpreter takes long over these, and `test_paged_caches.py` has shorter ones.
SLOW = (
    op_cases.delta_rule,
    step_contract.a_state_is_saved_resumed_and_replayed_at_any_token,
    step_contract.a_window_needs_none_of_the_blocks_behind_it,
)


def with_marks(functions):
    return [pytest.param(f, marks=pytest.mark.slow) if f in SLOW else f for f in functions]


@pytest.fixture
def run(build):
    def run(listed, num_rows, dtype=torch.float32, **options):
        def made(program, memory, _):
            return build(program, num_blocks=memory.num_blocks, dtype=dtype, **options)[0]

        return np.asarray(run_ops(made, listed, num_rows))

    return run


def assert_matches(run, case, **options):
    expected = run_ops(ReferenceModel, case.ops, case.num_rows)
    np.testing.assert_allclose(run(case.ops, case.num_rows, **options), expected, 1e-4, 1e-4)


def kinds_of(program):
    return [type(op).__name__ for op in fuse(program)[0]]


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 24), marks=pytest.mark.slow)])
@pytest.mark.parametrize("draw_op", with_marks(CASES))
@pytest.mark.parametrize("is_fallback", [False, True], ids=["triton", "fallback"])
def test_each_op_gives_what_the_reference_does(run, fallbacks, is_fallback, draw_op, seeds):
    for seed in seeds:
        case = Case(seed, num_rows=(1, 5, 37)[seed % 3], forms=FORMS)
        case.after(draw_op(case))
        assert_matches(run, case, **{"kernels": fallbacks} if is_fallback else {})


@pytest.mark.parametrize("check", with_marks(CHECKS))
def test_it_keeps_the_contract_of_a_step(build, check, tiny_model):
    def made(program, **more):
        return build(program, layout=layout_of(program), dtype=torch.float32, **more)[0]

    check(made, tiny_model)


@pytest.mark.parametrize("activation", GATED, ids=lambda each: each.kind)
def test_an_activation_takes_large_numbers_and_keeps_nan(run, activation):
    case, one = Case(0, 7), Linear(Matrix.of(np.ones((1, 1), np.float32)))
    x = case.after(given_rows([[-1e4], [-2], [0], [0.5], [2], [1e4], [np.nan]]))
    gate = one if activation.kind == "clamped_swiglu" else None
    case.after(ops.Product(Value(1), x, one, gate, activation))
    assert_matches(run, case)


def rotation(case, x):
    table = ops.RopeTable(tuple(case.rng.random(case.size(x.head_dim // 2)).tolist()), 1.1)
    return ops.Rope(x.alike(), x, table)


def head_norm(case, x):
    factors = case.maybe(case.vector, x.head_dim), case.maybe(case.vector, x.head_dim)
    return ops.Norm(x.alike(), x, x.head_dim, 1e-3, *factors, case.pick(True, False))


def wide_norm(_, x):
    return ops.Norm(x.alike(), x, x.width, 1e-3)


BOTH = head_norm, rotation
# What the queries, the keys and the values go through, and whether one kernel can do it all.
CHAINS = {
    "nothing": ((), (), (), True),
    "norms and rotations": (BOTH, BOTH, [head_norm], True),
    "queries alone": (BOTH, (), (), True),
    "rotated values": ((), [head_norm], BOTH, True),
    "norms of whole rows": ([wide_norm, rotation], [wide_norm], (), False),
    "norms come last": (BOTH[::-1], BOTH[::-1], (), False),
    "two rotations": ((), [rotation, rotation], (), False),
}


@pytest.mark.parametrize("chains", CHAINS.values(), ids=CHAINS)
@pytest.mark.parametrize("queries_are_late", [False, True])
def test_the_heads_norms_and_rotations_join_the_kv_write(run, chains, queries_are_late):
    """The keys and the values start as one value, as they may in Gemma 4."""
    case, (*steps, is_one_kernel) = Case(0, 5), chains
    raw_queries, raw_kv = case.rows(40, head_dim=10), case.rows(20, head_dim=10)

    def through(x, makers):
        for make_op in makers:
            x = case.after(make_op(case, x))
        return x

    q = None if queries_are_late else through(raw_queries, steps[0])
    case.after(ops.StoreKv(through(raw_kv, steps[1]), through(raw_kv, steps[2]), 0))
    q = q or through(raw_queries, steps[0])
    found = case.after(ops.Attention(q.alike(), q, 0, 0.2))
    assert_matches(run, case)
    kinds = kinds_of(Program(tuple(case.ops), found))
    assert (kinds[2:] == ["PrepareHeads", "Attention"]) == is_one_kernel


def test_keys_that_another_op_reads_are_still_computed(run):
    case = Case(0, 5)
    keys = case.after(rotation(case, case.rows(20, head_dim=10)))
    case.after(ops.StoreKv(keys, case.rows(20, head_dim=10), 0))
    case.after(ops.Attention(keys.alike(), keys, 0, 0.2))
    assert_matches(run, case)


def test_a_llama_layer_is_nine_fused_ops():
    first_layer = kinds_of(random_decoder(SIZES, "float32"))[1:10]
    attention = ["AddNorm", "Matmul", "PrepareHeads", "Attention", "Matmul"]
    assert first_layer == [*attention, "AddNorm", "Matmul", "Activate", "Matmul"]


def test_a_delta_nets_projections_are_one_product_and_one_convolution():
    sizes = replace(SIZES, attention_interval=2, num_delta_heads=2, delta_head_dim=8)
    inputs = ["AddNorm", "Matmul", "Concatenate", "ConvolveAndNorm", *["Columns"] * 3]
    expected = [*inputs, "DeltaRule", "AddNorm", "Activate", "Matmul"]
    assert kinds_of(random_decoder(sizes, "float32"))[1:12] == expected


@pytest.mark.parametrize(
    ("widths", "is_gate_first", "is_read_again"),
    [((9, 9), False, False), ((9, 1), False, False), ((1, 9), True, False), ((9, 9), True, True)],
)
def test_a_gates_activation_joins_its_only_reader(run, widths, is_gate_first, is_read_again):
    case = Case(0, 5)
    x, (other_width, gate_width) = case.rows(7), widths
    gate = case.after(
        ops.Product(Value(gate_width), x, case.linear(gate_width, 7), None, ops.SIGMOID)
    )
    other = case.after(ops.Product(Value(other_width), x, case.linear(other_width, 7)))
    factors = (gate, other) if is_gate_first else (other, gate)
    found = case.after(ops.Elementwise(Value(9), *factors, "multiply", 0.7))
    if is_read_again:
        found = case.after(ops.Elementwise(Value(9), found, gate))
    assert_matches(run, case)
    kinds = kinds_of(Program(tuple(case.ops), found))
    assert (kinds == ["Lookup", "Matmul", "Activate"]) != is_read_again


def test_a_router_tells_apart_what_bfloat16_would_not(run):
    rows = given_rows([[1, 1 + 2**-12]])
    normed = ops.Norm(Value(2), rows.out, 2, 1e-6)
    router = replace(Matrix.of(np.eye(2, dtype=np.float32)), is_sensitive=True)
    scores = ops.Product(Value(2), normed.out, Linear(router))
    routing = ops.Route(Value(1), Value(1), scores.out)
    listed = [rows, normed, scores, routing, ops.Elementwise(Value(1), routing.out_experts)]
    assert run(listed, 1, torch.bfloat16, quantization="int8").tolist() == [[1]]
