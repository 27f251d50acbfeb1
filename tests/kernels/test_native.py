import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels.dtypes import DTYPES
from baton.kernels.matrices import Matrix
from baton.kernels.model import Batch, ScheduledChunk, forward
from baton.kernels.native import choice
from baton.kernels.native.choice import INSTALLED, NativeUnavailable, choose_kernels
from baton.kernels.random_weights import random_weights
from baton.kernels.sampling import RowSampling
from baton.kernels.weights import Linear
from support.in_process import random_prompt
from support.kernels import CODINGS, SPEC, logits_at, make

TOKENS = random_prompt(60)
QUANTIZATIONS = pytest.mark.parametrize("quantization", [None, "int8"])


@pytest.mark.parametrize("forms", [["bfloat16"], CODINGS.values()], ids=["floats", "codes"])
@settings(max_examples=10)
@given(
    cuts=st.sets(st.integers(1, 59), max_size=5),
    neighbours=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    threads=st.integers(1, 5),
)
def test_a_row_is_the_same_bits_whatever_the_batch_chunks_and_threads(
    native, forms, cuts, neighbours, threads
):
    weights = random_weights(SPEC, *forms)
    model, memory = make(native, weights=weights)
    alone = forward(model, Batch.of([ScheduledChunk(TOKENS, 0, [0, 1, 2, 3], True)]))

    model, other_memory = make(native, threads, weights=weights)
    before = ScheduledChunk(random_prompt(neighbours[0], seed=1), 0, [4, 5, 6], False)
    after = ScheduledChunk(random_prompt(neighbours[1], seed=2), 0, [7, 8, 9], False)
    for start, end in pairwise([0, *sorted(cuts), 60]):
        chunk = ScheduledChunk(TOKENS[start:end], start, [0, 1, 2, 3], wants_logits=end == 60)
        among_others = forward(model, Batch.of([before, chunk, after]))

    assert among_others.tobytes() == alone.tobytes()
    size = 4 * memory.layout.block_bytes
    assert memory.bytes[:size].tobytes() == other_memory.bytes[:size].tobytes()


def test_parts_that_are_stored_unalike_give_what_their_floats_do(native):
    """Five forms over seven matrices: Q, K and V differ, and so do gate and up."""
    mixed = random_weights(SPEC, "float16", "float32", "bfloat16", "bfloat16", "float32")
    order = np.random.default_rng(0).permutation(SPEC.hidden_size).astype(np.int32)

    def with_parts(change):
        def changed(layer):
            parts = {name: getattr(layer, name) for name in ("query", "key", "gate", "up")}
            return replace(layer, **{n: Linear(change(n, p.weight)) for n, p in parts.items()})

        return replace(mixed, layers=[changed(layer) for layer in mixed.layers])

    def reordered(name, matrix):
        return replace(matrix, order=order) if name in ("key", "up") else matrix

    both = with_parts(reordered), with_parts(lambda *part: reordered(*part).as_floats("float32"))
    ours, plain = (logits_at(make(native, weights=w)[0], TOKENS, [1, 20], [0, 1]) for w in both)
    np.testing.assert_allclose(ours, plain, atol=5e-3)


def test_stages_can_run_one_call_at_a_time(native):
    batch = Batch.of([ScheduledChunk(TOKENS, 0, [3, 2, 1, 0], True)])
    expected = forward(make(native)[0], batch)
    model, _ = make(native)
    hidden = model.embed(batch)
    for stage in SPEC.all_stages:
        model.run(batch, hidden, range(stage, stage + 1))
    np.testing.assert_array_equal(model.logits(model.select(hidden, batch.logit_rows)), expected)


@pytest.mark.parametrize("kv_dtype", DTYPES)
def test_blocks_have_the_same_layout_as_the_references(native, kv_dtype):
    from baton.kernels.reference import ReferenceModel  # The sanitizers' run is spared torch.

    stored = []
    for build in native, ReferenceModel:
        model, memory = make(build, kv_dtype=kv_dtype)
        forward(model, Batch.of([ScheduledChunk(TOKENS, 0, [7, 2, 11, 0], False)]))
        stored.append(memory.bytes.view(DTYPES[kv_dtype]).astype(np.float32))
    np.testing.assert_allclose(*stored, atol=0.04)


@pytest.mark.parametrize("kv_dtype", ["float16", "bfloat16"])
def test_values_round_to_nearest_even_and_saturate(native, kv_dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, -2047.5]
    subnormal = [2**-25, 3 * 2**-25, -(2**-14) + 2**-26]
    wanted = np.float32([*ties, *subnormal, 0.1, 65519, 1e6, -1e30])

    weights = random_weights(SPEC, "bfloat16")
    value = Linear(Matrix.of(np.zeros((24, 40), np.float32)), np.tile(wanted, 2))
    weights = replace(weights, layers=[replace(layer, value=value) for layer in weights.layers])
    model, memory = make(native, kv_dtype=kv_dtype, weights=weights)
    forward(model, Batch.of([ScheduledChunk([5], 0, [0], False)]))
    first_value = memory.bytes.view(DTYPES[kv_dtype])[16 * 12 :][:12]
    expected = wanted.clip(-65504, 65504) if kv_dtype == "float16" else wanted
    assert first_value.tobytes() == expected.astype(DTYPES[kv_dtype]).tobytes()


def next_tokens(model):
    logits = forward(
        model,
        Batch.of([ScheduledChunk(TOKENS[:3], 0, [0], True), ScheduledChunk([0], 0, [1], True)]),
    )
    return model.sample(logits, [RowSampling(0.5, 1, 1, 0, 0)] * 2)


@QUANTIZATIONS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("part", ["query", "key", "value", "output", "gate", "up", "down"])
def test_a_weight_that_is_not_finite_gives_no_token(native, quantization, dtype, part):
    # Rounding such a NaN as if it were a number carries over into zero.
    all_ones = np.frombuffer(b"\xff" * 4, DTYPES[dtype])[0]
    # Without int8, an infinite key or value saturates as any other that is too large.
    saturates = part in ("key", "value") and not quantization and dtype == "float16"

    for spoilt in [all_ones] if saturates else [all_ones, np.inf]:
        weights = random_weights(SPEC, dtype)
        getattr(weights.layers[0], part).weight.read(slice(None))[3, -1] = spoilt
        model, _ = make(native, kv_dtype=dtype, weights=weights, quantization=quantization)
        assert next_tokens(model) == [None, None]


@QUANTIZATIONS
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_costs_only_its_own_sequence(native, quantization, spoilt):
    model, _ = make(native, quantization=quantization)
    _, expected = next_tokens(model)
    embed = model.embed

    def spoil(batch):
        hidden = embed(batch)
        hidden[0, 39] = spoilt  # It reaches the last token only through the cache.
        return hidden

    model.embed = spoil
    assert expected is not None
    assert next_tokens(model) == [None, expected]


@pytest.mark.parametrize(
    "chunk",
    [
        ScheduledChunk([331], 0, [0], True),
        ScheduledChunk([-1], 0, [0], True),
        ScheduledChunk([1], 0, [12], True),
        ScheduledChunk([1], 16, [0], True),
    ],
)
def test_a_wrong_index_never_reaches_the_cpp(native, chunk):
    with pytest.raises(IndexError):
        forward(make(native)[0], Batch.of([chunk]))


def only_portable(folder):
    shutil.copy(INSTALLED / "libbaton_portable.so", folder)
    return folder


def test_a_set_that_did_not_compile_is_passed_over(tmp_path):
    assert choose_kernels("auto", only_portable(tmp_path)).instruction_set == "portable"


def test_a_set_that_the_processor_lacks_is_refused(monkeypatch):
    portable = choose_kernels("portable").library
    monkeypatch.setattr(portable, "baton_processor_level", lambda: 0)
    monkeypatch.setattr(choice, "open_library", lambda _: portable)
    with pytest.raises(NativeUnavailable, match="this processor lacks avx512"):
        choose_kernels("avx512")


def test_kernels_that_disagree_with_the_portable_ones_are_not_used(monkeypatch):
    widest = choose_kernels().instruction_set
    if widest == "portable":
        pytest.skip("this processor has only the portable set")
    open_library = choice.open_library

    def open_faulty(path):
        library = open_library(path)
        if widest in path.name:
            run = library.baton_run
            library.baton_run = lambda *arguments: run(*arguments[:-1], arguments[-1] - 1)
        return library

    monkeypatch.setattr(choice, "open_library", open_faulty)
    chosen = choose_kernels()
    assert chosen.instruction_set != widest
    assert f"the {widest} kernels differ from the portable ones" in chosen.passed_over[0]
