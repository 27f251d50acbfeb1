"""Quantized products, routing and experts, against NumPy. Real sizes run only on a card."""

from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.models.architecture import read_architecture
from baton.kernels import ops, reference
from baton.kernels.matrices import FP8, INT4, INT6, INT8, MXFP4, Linear, Matrix, QuantizedRows
from baton.kernels.random_programs import random_matrix
from baton.kernels.triton import torch_fallbacks
from baton.kernels.triton.loading import Loader
from baton.kernels.triton.products import experts, matmul, tiles
from baton.runtime.model_files.folder import ModelFolder
from support.in_process import random_prompt, running_engine
from support.inputs.quantized import quantize
from support.kernels import CODINGS, logits_at
from support.models import logits_from

LAYOUTS = CODINGS | {"MXFP4": MXFP4, "FP8": FP8}
BF16, FP32 = torch.bfloat16, torch.float32
# For a row's error, as a share of its length. Rounding to FP8 alone moves a row by 2.7%.
TOLERANCES = {FP32: 1e-5, torch.float16: 3e-3, BF16: 2e-2, torch.float8_e4m3fn: 8e-2}
MULTIPLIES = {"triton": matmul.multiply, "fallback": torch_fallbacks.multiply}
MIXES = {"triton": experts.apply_experts, "fallback": torch_fallbacks.apply_experts}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_mix = pytest.mark.parametrize("mix", MIXES.values(), ids=MIXES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def card(device):
    if device.type != "cuda":
        pytest.skip("the interpreter would take hours")
    return device


def require_fp8(device):
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("this card has no FP8")


def matrix_of(rng, shape, form, device):
    if form != FP8:
        return random_matrix(rng, shape, form)
    require_fp8(device)
    codes = (50 * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.01, 0.03, (shape[0], -(-shape[1] // 128))) * shape[1] ** -0.5
    return Matrix.of(QuantizedRows(FP8, codes.view(np.int8), scales.astype(np.float32)))


def linear_of(rng, shape, form, device):
    return Linear(matrix_of(rng, shape, form, device), rng.normal(0, 0.3, shape[0]).astype("f4"))


def normal(rng, shape, device, dtype=FP32):
    return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(device, dtype)


def exactly(linear, device):
    weights = torch.from_numpy(linear.weight.floats(slice(None))).to(device)
    return lambda x: x.float() @ weights.T + torch.from_numpy(linear.bias).to(device)


def assert_close(actual, expected, form=None):
    is_rounded = form == FP8 and actual.dtype != FP32
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < TOLERANCES[torch.float8_e4m3fn if is_rounded else actual.dtype]


def check_product(rng, device, form, shape, dtype, row_counts, multiply=matmul.multiply):
    linear = linear_of(rng, shape, form, device)
    (loaded,), exact = Loader(device, dtype).linears([linear]), exactly(linear, device)
    for num_rows in row_counts:
        x = normal(rng, (num_rows, shape[1] + 16), device, dtype)[:, 16:]
        found = multiply(x, loaded.matrix, loaded.bias)
        assert_close(found, exact(x), form)
        if device.type == "cuda":  # Splits finish in any order.
            assert all(multiply(x, loaded.matrix, loaded.bias).equal(found) for _ in range(20))


@each_layout
@pytest.mark.parametrize("multiply", MULTIPLIES.values(), ids=MULTIPLIES)
@pytest.mark.parametrize(("dtype", "num_rows"), [(FP32, 3), (BF16, 35)])
def test_each_layout_multiplies_as_its_floats_do(rng, device, layout, multiply, dtype, num_rows):
    check_product(rng, device, layout, (70, 140), dtype, [num_rows], multiply)


@pytest.mark.parametrize("form", [INT4, FP8], ids=str)
def test_a_long_row_is_split_and_its_counters_are_reset(rng, device, form, monkeypatch):
    monkeypatch.setattr(matmul, "count_splits", lambda *_: 3)
    check_product(rng, device, form, (70, 600), torch.float16, [2, 20])


def test_tiles_of_rows_run_in_bands(rng, device):
    check_product(rng, device, FP8, (70, 32), FP32, [16 * 8 + 20])


@each_layout
def test_for_many_rows_a_matrix_is_expanded_in_slabs(rng, device, layout, monkeypatch):
    monkeypatch.setattr(matmul, "_MOST_EXPANDED_WEIGHTS", 1)
    check_product(rng, device, layout, (70, 140), BF16, [520])


def test_the_sizes_of_the_trials_reach_every_tile(monkeypatch):
    monkeypatch.setattr(tiles, "is_hopper", lambda _: True)

    def variants(sizes, count, num_chosen):
        weights = SimpleNamespace(num_experts=count)
        return {
            (
                tiles.expert_tile_rows(weights, torch.empty(n, 0, dtype=BF16), num_chosen),
                tiles.is_worth_grouping(n, n * num_chosen, count),
            )
            for n in sizes
        }

    for shape in (8, 2), (32, 4), (128, 8), (128, 1), (512, 10), (2, 2):
        served = variants([*range(1, 300), *range(300, 20_000, 97)], *shape)
        assert variants(tiles.sizes_for_experts(*shape), *shape) == served


@pytest.mark.parametrize("form", [INT4, INT6, INT8, MXFP4, FP8], ids=str)
def test_a_real_matrix_multiplies_alike_every_time(rng, card, form):
    row_counts = [1, 16, 17, 64, 100, 256, 2000] if form in (INT4, FP8) else [5, 2000]
    check_product(rng, card, form, (2048, 2880 if form == MXFP4 else 4096), BF16, row_counts)


@each_layout
def test_codes_take_the_memory_that_the_program_counts(rng, device, layout):
    matrix = matrix_of(rng, (7, 256), layout, device)
    loaded = Loader(device, BF16).matrix(matrix)
    planes = [each for each in loaded.planes._replace(levels=None) if each is not None]
    assert sum(plane.nbytes for plane in planes) == matrix.num_bytes(None)
    np.testing.assert_allclose(loaded.floats(slice(7)).cpu(), matrix.floats(slice(7)), atol=1e-7)


@pytest.mark.parametrize("renormalizes", [False, True])
def test_routing_picks_the_best_and_of_equals_the_first(rng, device, renormalizes):
    scores, scales = normal(rng, (9, 150), device).round()[:, 10:], normal(rng, 140, device)
    scores[0, 2:] = -torch.inf
    found = experts.route(scores, 5, renormalizes, scales)
    for actual, expected in zip(
        found, reference.route(scores, 5, renormalizes, scales), strict=True
    ):
        torch.testing.assert_close(actual, expected.float())


def test_a_row_of_any_bits_gets_distinct_experts(rng, device):
    scores = torch.from_numpy(rng.integers(-(2**31), 2**31, (40, 6), np.int32)).view(FP32)
    scores[0], scores[1], scores[2], scores[3, 4] = torch.nan, -torch.inf, torch.inf, torch.nan
    with np.errstate(all="ignore"):
        chosen, weights = experts.route(scores.to(device), 3, True, None)
    assert all(len(set(row) & set(range(6))) == 3 for row in chosen.tolist())
    assert weights[3].isnan().all()


def test_grouping_puts_each_pair_in_one_tile_of_its_expert(rng, device):
    chosen = rng.choice([0, 2, 3], (1300, 2), p=[0.9, 0.09, 0.01])
    groups = experts.group_pairs(torch.from_numpy(chosen).to(device, FP32), 5, 16)
    pairs, table = groups.pairs.tolist(), groups.tiles.tolist()
    found = [(pair, e) for e, start, end in table for pair in pairs[start : min(start + 16, end)]]
    assert sorted(found) == list(enumerate(chosen.flatten().tolist()))


def experts_of(rng, device, forms, width=40, size=20):
    """Each expert has the forms of its gate, its up and its down."""
    shapes = (size, width), (size, width), (width, size)
    return [
        ops.Expert(*(linear_of(rng, *each, device) for each in zip(shapes, own, strict=True)))
        for own in forms
    ]


def check_mixture(rng, device, mix, listed, routings, dtype=FP32, activation=ops.SILU):
    rows = ops.Value(listed[0].down.weight.shape[0])
    op = ops.Experts(rows, rows, rows, rows, tuple(listed), activation)
    loaded = Loader(device, dtype).experts(op)
    exact = {e: [exactly(each, device) for each in (e.gate, e.up, e.down)] for e in set(listed)}
    for routing in routings:
        chosen = torch.as_tensor(routing, dtype=FP32, device=device).contiguous()
        x = normal(rng, (len(chosen), rows.width), device, dtype)
        weights, expected = (
            normal(rng, chosen.shape, device).softmax(1),
            torch.zeros_like(x).float(),
        )
        for number in chosen.int().unique().tolist():
            (own, choices), (gate, up, down) = (chosen == number).nonzero().T, exact[listed[number]]
            inner = reference.activate(activation, gate(x[own]), up(x[own]))
            expected[own] += down(inner) * weights[own, choices, None]
        assert_close(mix(loaded, x, chosen, weights), expected, listed[0].up.weight.form)


@each_mix
def test_each_expert_may_have_an_order_and_layouts_of_its_own(rng, device, mix):
    def shuffled(linear):
        order = rng.permutation(linear.weight.shape[1]).astype(np.int32)
        return replace(linear, weight=replace(linear.weight, order=order))

    *ordered, plain = experts_of(rng, device, [[INT4] * 3] * 2 + [[INT4, "float32", INT4]])
    listed = [ops.Expert(*map(shuffled, (e.gate, e.up, e.down))) for e in ordered] + [plain]
    check_mixture(rng, device, mix, listed, [[[0, 1], [2, 0], [1, 2]], [[2, 1]]])


@each_mix
@pytest.mark.parametrize(
    ("form", "dtype"), [("float32", FP32), (MXFP4, BF16), (FP8, BF16)], ids=str
)
def test_one_expert_may_get_several_tiles_of_rows(rng, device, mix, form, dtype):
    listed, activation = (
        experts_of(rng, device, [[form] * 3] * 5),
        ops.Activation("clamped_swiglu", 1, 1.7),
    )
    routing = [[3, row % 2] for row in range(35 if dtype == FP32 else 70)]
    check_mixture(rng, device, mix, listed, [routing], dtype, activation)


@each_mix
def test_an_expert_that_is_not_chosen_is_not_used(rng, device, mix):
    spoilt = Linear(Matrix.of(np.full((20, 20), np.nan, np.float32)), np.zeros(20, np.float32))
    first, second = experts_of(rng, device, [["float32"] * 3] * 2, 20, 20)
    listed = [first, ops.Expert(spoilt, spoilt, spoilt), second, ops.Expert(spoilt, spoilt, spoilt)]
    check_mixture(rng, device, mix, listed, [[[2, 0], [0, 2]], [[0, 2]]])


@pytest.mark.parametrize(
    ("form", "count", "num_chosen", "width", "size"),
    [("bfloat16", 128, 8, 2048, 768), (FP8, 128, 8, 2048, 768), (MXFP4, 32, 4, 2880, 2880)],
    ids=["Qwen3", "Qwen3 in FP8", "gpt-oss"],
)
def test_real_experts_match(rng, card, form, count, num_chosen, width, size):
    listed = (experts_of(rng, card, [[form] * 3] * 3, width, size) * count)[:count]
    routings = [rng.random((n, count)).argsort()[:, :num_chosen] for n in (1, 32, 2048)]
    check_mixture(rng, card, experts.apply_experts, listed, routings, BF16)


def test_an_fp8_checkpoint_matches_transformers(build, device, tmp_path):
    require_fp8(device)
    oracle, tokens = (
        quantize(tmp_path, "W8A8, fp8", "mixtral", num_hidden_layers=1),
        random_prompt(9),
    )
    architecture = read_architecture(files := ModelFolder(tmp_path))
    checkpoint = Checkpoint(files, architecture.quant_method, "auto", lambda _: None, True)
    program = architecture.program(checkpoint)
    assert {each.form for each in program.matrices()} == {FP8, "float32"}
    found = logits_at(build(program, dtype=FP32)[0], tokens, [9], [0])
    np.testing.assert_allclose(found, logits_from(oracle, tokens, [9]), atol=1e-3)


@pytest.mark.parametrize(("quantization", "name"), [("none", "fp8"), ("int8", "8-bit")])
async def test_a_fingerprint_says_whether_fp8_was_kept(
    card, tiny_model, tmp_path, quantization, name
):
    require_fp8(card)
    quantize(tmp_path, "W8A8, fp8", num_hidden_layers=1)
    settings = {"engine": "builtin", "kv_cache_tokens": 256, "enforce_eager": True}
    async with running_engine(
        tmp_path, tokenizer=str(tiny_model), quantization=quantization, **settings
    ) as engine:
        assert name in engine.card.fingerprint.quantization
