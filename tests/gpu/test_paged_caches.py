"""States and window blocks, in a pool whose other pages hold NaN."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from baton.kernels import ops
from baton.kernels.device_memory import DeviceMemory, layers_of, pages_of
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.matrices import INT8
from baton.kernels.model import Batch, ScheduledChunk, StateAccess
from baton.kernels.pages import PageCounts, PrivateCache
from baton.kernels.program import Program
from baton.kernels.random_programs import DecoderSizes, random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.triton.device_kernels import DeviceKernels
from baton.kernels.triton.model import TritonModel
from support import kernels as test_kernels
from support.op_cases import Case

layout_of = partial(test_kernels.layout_of, is_transposed=False)
NUM_TOKENS, WINDOW = 90, 20
HYBRID = DecoderSizes(2, 97, 24, 20, 2, 1, 12, 0, 0, 2, num_delta_heads=2, delta_head_dim=10)


def reference(program, layout, num_pages):
    memory = KvMemory(layout, num_pages)
    memory.bytes[:] = 0xFF
    return ReferenceModel(program, memory, 1), memory


def assert_same_pages(memory, expected):
    ours, theirs = (pages_of(each).view(torch.float32).cpu() for each in (memory, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.fixture(params=["triton", "fallback"])
def kernels(request, fallbacks):
    return DeviceKernels() if request.param == "triton" else fallbacks


def recurrent_program(num_taps=4):
    """Its pages hold 96 numbers, so they end within heads, and within rows of heads."""
    case = Case(0, NUM_TOKENS)
    stored = case.rows(3, head_dim=3)
    case.after(ops.StoreKv(stored, stored, 0))
    x = case.rows(40, head_dim=20)
    taps, bias = case.vector((num_taps, 40)) / 2, case.vector(40)
    values = case.after(ops.Convolve(x.alike(), 0, x, taps, ops.SILU, bias))
    queries, keys, decays, strengths = (
        case.rows(n, head_dim=d) for n, d in [(5, 5)] * 2 + [(2, 1)] * 2
    )
    keys = case.after(ops.Norm(keys.alike(), keys, 5, 1e-6, np.full(5, 0.4, np.float32)))
    decay = np.float32([0.05, 30]), np.float32([0.5, -8])
    found = ops.DeltaRule(x.alike(), 1, queries, keys, values, decays, strengths, *decay)
    return Program.of([*case.ops, found], found.out)


class Pool:
    """Hands out scattered pages, but not page 0, which tables name in place of dropped ones."""

    def __init__(self, layout, num_pages):
        self._counts = PageCounts.of(layout)
        self._free = np.random.default_rng(0).permutation(range(1, num_pages)).tolist()

    def take(self, count):
        return [self._free.pop() for _ in range(count)]

    def state(self):
        return self.take(self._counts.state)

    def log(self, num_rows):
        return self.take(self._counts.log_row * num_rows)


def chunk(start, end, blocks, *access):
    state = StateAccess(*access)
    return ScheduledChunk(range(start, end), start, blocks, True, True, state=state)


@pytest.mark.parametrize(
    "num_taps", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 19))]
)
def test_states_are_saved_forked_and_replayed_as_the_reference_does(build, kernels, num_taps):
    program = recurrent_program(num_taps)
    layout = layout_of(program)
    pool = Pool(layout, 150)
    a, b, log = pool.take(4), pool.take(4), pool.log(4)
    own, other, early, fork, among_replayed, at_start = (pool.state() for _ in range(6))
    steps = [
        [chunk(0, 35, a, (), [(1, early), (32, fork), (35, own)])],
        # A reply with three proposals, and a prompt that resumes from a checkpoint.
        [chunk(35, 39, a, own, [(36, own)], log), chunk(32, 34, b, fork, [(34, other)])],
        [
            chunk(34, 35, b, other, [(35, other)]),
            chunk(39, 43, a, own, [(37, among_replayed), (39, at_start), (40, own)], log, 3),
        ],
        [chunk(41, 43, a, own, [(41, own)], log, 1), chunk(1, 2, b, early, [])],
        [chunk(43, 44, a, own, [(44, own)], log, 2)],
    ]
    model, memory = build(program, layout=layout, num_blocks=150, kernels=kernels)
    standard, standard_memory = reference(program, layout, 150)
    for batch in map(Batch.of, steps):
        expected = standard.forward(batch)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(model.forward(batch), expected, 1e-4, 1e-4)
        assert_same_pages(memory, standard_memory)


@pytest.mark.parametrize("max_graph_rows", [1, 8])
def test_a_state_is_advanced_in_graphs_and_padding_touches_none(graphed, max_graph_rows):
    program = recurrent_program()
    layout = layout_of(program)
    pool = Pool(layout, 90)
    (a, b, c), log = ([block] for block in pool.take(3)), pool.log(2)
    first, second, third, rolling = (pool.state() for _ in range(4))
    steps = [
        (False, [chunk(0, 5, a, (), [(3, first)], log), chunk(0, 1, b, (), [(1, second)])]),
        (
            True,
            [
                chunk(1, 2, b, second, [(2, second)]),
                chunk(5, 6, a, first, [(4, rolling), (6, first)], log, 2),
                chunk(0, 1, c, (), [(1, third)]),
            ],
        ),
        (True, [chunk(1, 2, c, third, [(2, third)]), chunk(4, 5, a, rolling, [(5, first)])]),
        (False, [chunk(5, 6, a, first, [(5, first)], log)]),  # It writes a log.
        (True, [chunk(6, 7, a, first, [(7, first)], log, 1)]),
    ]
    model, memory, replays = graphed(program, 4, 20, max_graph_rows, layout=layout, num_blocks=90)
    standard, standard_memory = reference(program, layout, 90)
    for is_decode, chunks in steps:
        replays.clear()
        batch = Batch.of(chunks)
        np.testing.assert_allclose(model.forward(batch), standard.forward(batch), 1e-4, 1e-4)
        assert_same_pages(memory, standard_memory)
        assert len(replays) == (is_decode or max_graph_rows > 1)


# With two forms, the queries, keys and values come from separate products.
@pytest.mark.parametrize("forms", [["float32"], ["float32", INT8]], ids=len)
def test_a_delta_nets_joined_convolutions_keep_their_own_states_and_logs(build, kernels, forms):
    program = random_decoder(HYBRID, *forms)
    layout = layout_of(program)
    pool = Pool(layout, 12)
    blocks, own, log = pool.take(1), pool.state(), pool.log(2)
    model, memory = build(program, layout=layout, kernels=kernels, dtype=torch.float32)
    standard, standard_memory = reference(program, layout, 12)
    for each in (
        chunk(0, 4, blocks, (), [(2, own)], log),
        chunk(3, 4, blocks, own, [(4, own)], log, 1),
    ):
        batch = Batch.of([each])
        np.testing.assert_allclose(model.forward(batch), standard.forward(batch), 1e-4, 1e-4)
        assert_same_pages(memory, standard_memory)


def test_states_past_32_bits_of_offset_are_reached(device):
    program = recurrent_program()
    layout = layout_of(program)
    counts, far = PageCounts.of(layout), 4 * 2**31 // layout.block_bytes + 1
    size = counts.for_private(1)
    is_cpu = device.type == "cpu"  # There, pages that are never touched cost nothing.
    memory = KvMemory(layout, far + size) if is_cpu else DeviceMemory(layout, far + size, device)
    model = TritonModel(program, memory, device=device, kernels=DeviceKernels(), enforce_eager=True)
    found = []
    for each, first in (model, far), (reference(program, layout, size)[0], 0):
        cache = PrivateCache(counts, 16, range(first, first + size))
        each.forward(Batch.of([cache.chunk([1, 2], 0, True)]))
        found.append(each.forward(Batch.of([cache.chunk([3], 2, True)])))
    np.testing.assert_allclose(*found, 1e-4, 1e-4)
    assert pages_of(memory)[far].any()


def windowed_program():
    """One whole layer and two windowed ones, so each has a table of its own."""
    case = Case(0, NUM_TOKENS)
    x = case.rows(8, head_dim=4)
    for layer, window in enumerate([WINDOW, 0, WINDOW]):
        case.after(ops.StoreKv(case.rows(4, head_dim=4), case.rows(4, head_dim=4), layer))
        x = case.after(ops.Attention(x.alike(), x, layer, 0.5, window))
    return Program.of(case.ops, x)


class Windowed:
    """A sequence that drops what is behind its window, and leaves NaN there."""

    def __init__(self, pool, memory):
        self._memory, self.blocks = memory, pool.take(6)
        self._window_blocks = [pool.take(2) for _ in self.blocks]

    def chunk(self, start, end):
        (first, slot), count = divmod(max(start + 1 - WINDOW, 0), 16), -(-end // 16)
        for pages in self._window_blocks[:first]:
            pages_of(self._memory)[pages] = 0xFF
        if self._memory.layout.dtype != "int8":  # The slots before the window, in its first block.
            values = layers_of(self._memory)[0][self._window_blocks[first][0], 0, 1]
            values[: 4 * slot] = torch.nan
        held = self._window_blocks[first:count]
        return ScheduledChunk(
            range(start, end), start, self.blocks[:count], True, window_blocks=held
        )


def whole_logits(program, kv_dtype="float32"):
    """Of every position, from a layout that keeps all layers whole."""
    model, _ = reference(program, KvLayout(program.kv_layers, 16, kv_dtype), 6)
    return model.forward(Batch.of([ScheduledChunk(range(NUM_TOKENS), 0, range(6), True, True)]))


def sequences(memory, count):
    pool = Pool(memory.layout, memory.num_blocks)
    return [Windowed(pool, memory) for _ in range(count)]


@pytest.mark.parametrize(
    ("kv_dtype", "tolerance"),
    [("float32", 1e-4), pytest.param("int8", 5e-3, marks=pytest.mark.slow)],
)
def test_what_precedes_the_window_may_hold_nan(build, kernels, kv_dtype, tolerance):
    program = windowed_program()
    layout, expected = layout_of(program, kv_dtype=kv_dtype), whole_logits(program, kv_dtype)
    assert layout.num_tables == 3
    model, memory = build(program, layout=layout, num_blocks=40, kernels=kernels)
    a, b = sequences(memory, 2)
    for spans in [(0, 55), (0, 3)], [(55, 56), (3, 60)], [(56, 89), (60, 62)], [(89, 90), (62, 63)]:
        found = model.forward(Batch.of([a.chunk(*spans[0]), b.chunk(*spans[1])]))
        np.testing.assert_allclose(found, expected[[end - 1 for _, end in spans]], atol=tolerance)


def test_graphs_have_a_table_for_each_layer(graphed):
    program = windowed_program()
    expected = whole_logits(program)
    model, memory, replays = graphed(
        program, layout=layout_of(program), num_blocks=60, max_model_len=90
    )
    a, b, c = sequences(memory, 3)
    model.forward(Batch.of([a.chunk(0, 63), b.chunk(0, 40)]))
    for positions in {a: 63, b: 40, c: 0}, {c: 1, a: 64}:
        found = model.forward(Batch.of([each.chunk(at, at + 1) for each, at in positions.items()]))
        np.testing.assert_allclose(found, expected[list(positions.values())], atol=1e-4)
    assert len(replays) == 2


@pytest.mark.parametrize("cp_rank", [0, 1])
def test_a_context_rank_holds_other_positions_in_each_table(build, kernels, cp_rank):
    program = windowed_program()
    layout = layout_of(program)
    model, memory = build(program, layout=layout, num_blocks=20, kernels=kernels)
    standard, standard_memory = reference(program, layout, 20)
    a, b = sequences(KvMemory(layout, 40), 2)
    for spans in [(0, 2), (0, 55)], [(2, 3), (55, 56)], [(3, 6), (56, 80)]:
        batch = Batch.of([a.chunk(*spans[0]), b.chunk(*spans[1])])
        batch = batch.for_context_rank(cp_rank, 2, 16, WINDOW)
        expected = standard.forward(batch)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(model.forward(batch), expected, atol=1e-4)
        assert_same_pages(memory, standard_memory)


@pytest.mark.parametrize("sizes", [HYBRID, replace(HYBRID, window=5, attention_interval=1)])
def test_a_model_with_a_state_or_windows_is_profiled_in_pages_of_its_own(device, sizes):
    program = random_decoder(sizes, "float32")
    layout, options = layout_of(program), {"max_num_seqs": 2, "max_model_len": 18}
    model = TritonModel(program, None, device=device, kernels=DeviceKernels(), **options)
    assert (model.profile(layout, 20) > 0) == (device.type == "cuda")
    counts = PageCounts.of(layout)
    model.attach(memory := DeviceMemory(layout, counts.for_private(1), device))
    assert not memory.tensor.any()
    batch = Batch.of([PrivateCache(counts, 16, range(memory.num_blocks)).chunk(range(9), 0, True)])
    expected = reference(program, layout, memory.num_blocks)[0].forward(batch)
    np.testing.assert_allclose(model.forward(batch), expected, atol=1e-4)
