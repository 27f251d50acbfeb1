"""Quantized products, with inputs and weights that the test chooses."""

import numpy as np
import pytest

from baton.kernels import ops
from baton.kernels.matrices import INT4, INT6, Linear, Matrix, QuantizedRows
from baton.kernels.random_programs import random_matrix
from support.kernels import CODINGS, given_rows, run_ops

DEPTHS = [2, 31, 32, 33, 70, 128]


def as_matrix(weights):
    """Floats are quantized as they load."""
    return Matrix.of(weights if isinstance(weights, QuantizedRows) else np.float32(weights))


def as_stored(native, weights):
    height, width = (matrix := as_matrix(weights)).shape
    return run_ops(native, [ops.Lookup(ops.Value(width), matrix)], height, quantization="int8")


def product(native, inputs, weights):
    """`inputs @ weights.T`."""
    rows, matrix = given_rows(inputs), as_matrix(weights)
    multiply = ops.Product(ops.Value(matrix.shape[0]), rows.out, Linear(matrix))
    return run_ops(native, [rows, multiply], len(inputs), quantization="int8")


def by_group(rows):
    """[row, group, 32]"""
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 32)]).reshape(len(rows), -1, 32)


def spread(per_group, depth):
    return per_group.repeat(32, axis=1)[:, :depth]


def input_steps(inputs):
    """127 steps reach a group's largest number, and the largest sum of two neighbours."""
    groups = by_group(inputs)
    sums = groups[..., ::2] + groups[..., 1::2]
    return spread(np.maximum(abs(groups).max(2), abs(sums).max(2)) / 127, inputs.shape[1])


def uneven(rng, num_rows, depth):
    """Groups differ in size, so that one scaled by another's scale would show."""
    return spread(2.0 ** rng.integers(-4, 4, (num_rows, depth)), depth)


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_weight_moves_by_at_most_half_a_step_of_its_group(native, depth):
    rng = np.random.default_rng(depth)
    weights = rng.normal(size=(101, depth)) * uneven(rng, 101, depth)
    stored = as_stored(native, weights)
    steps = spread(abs(by_group(weights)).max(2) / 127, depth)
    assert (abs(stored - weights) <= steps / 2 * (1 + 2**-9)).all()  # Scales are fp16.


@pytest.mark.parametrize("depth", DEPTHS)
def test_an_input_moves_by_at_most_half_a_step_of_its_group(native, depth):
    rng = np.random.default_rng(depth)
    inputs = rng.normal(size=(9, depth)) * uneven(rng, 9, depth)
    seen = product(native, inputs, 127 * np.eye(depth)) / 127
    assert (abs(seen - inputs) <= input_steps(inputs) / 2 * 1.001).all()


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("num_rows", [1, 4, 7, 53])
def test_numbers_that_lie_on_the_steps_are_multiplied_without_loss(native, depth, num_rows):
    rng = np.random.default_rng(depth)
    weights = rng.integers(-127, 128, (101, depth))
    inputs = rng.integers(-63, 64, (num_rows, depth))
    weights[:, ::32], inputs[:, ::32], inputs[:, 1::32] = -127, 127, 0
    weights, inputs = weights * uneven(rng, 101, depth), inputs * uneven(rng, num_rows, depth)
    error = abs(product(native, inputs, weights) - inputs @ weights.T)
    assert (error <= 1e-6 * (abs(inputs) @ abs(weights).T)).all()


def test_the_largest_codes_side_by_side_do_not_saturate(native):
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    weights = 127.0 * np.tile(signs, 32)
    pairs = [(first, second) for first in (1, -1) for second in np.linspace(-1, 1, 129)]
    inputs = np.tile(pairs, 32)
    error = abs(product(native, inputs, weights) - inputs @ weights.T)
    assert (error <= input_steps(inputs) / 2 * 1.001 @ abs(weights).T).all()


def test_groups_of_zeros_add_nothing(native):
    weights, inputs = np.full((3, 96), 127.0), np.full((3, 96), 1.0)
    inputs[:, 1::2] = 0
    weights[1, :32] = weights[2] = inputs[1, 32:64] = inputs[2] = 0
    np.testing.assert_allclose(product(native, inputs, weights), inputs @ weights.T, rtol=1e-6)


def codes_of(coding, depth):
    return random_matrix(np.random.default_rng(depth), (101, depth), coding).read(slice(None))


def exactly(codes):
    """The weights that codes stand for, one by one."""
    levels, size = codes.layout.levels, codes.layout.group_size
    weights = np.zeros(codes.codes.shape)
    for (row, column), code in np.ndenumerate(codes.codes):
        offset = 0 if codes.offsets is None else codes.offsets[row, column // size]
        scale = float(codes.scales[row, column // size])
        weights[row, column] = scale * (levels[code] if levels else int(code)) + offset
    return weights


@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
@pytest.mark.parametrize(("depth", "num_rows"), [(2, 1), (33, 4), (70, 7), (128, 53)])
def test_codes_are_kept_and_multiplied_without_loss(native, coding, depth, num_rows):
    codes, rng = codes_of(coding, depth), np.random.default_rng(depth)
    weights = exactly(codes)
    rounding = 2**-10 if coding.levels else 2e-6  # Scales of levels are divided by 127.
    stored = as_stored(native, codes)
    np.testing.assert_allclose(stored, weights, rtol=rounding, atol=1e-7)
    np.testing.assert_allclose(codes.floats(), weights, rtol=1e-6, atol=1e-7)

    inputs = rng.integers(-63, 64, (num_rows, depth))
    inputs[:, ::16], inputs[:, 1::16] = 127, 0
    inputs = inputs * uneven(rng, num_rows, depth)
    error = abs(product(native, inputs, codes) - inputs @ weights.T)
    assert (error <= rounding * (abs(inputs) @ (abs(weights).T + abs(weights).max()))).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_nibbles_do_not_overflow_their_short_sums(native, sign):
    codes = QuantizedRows(INT4, np.full((3, 64), 15, np.int8), *np.ones((2, 3, 2), np.float32))
    np.testing.assert_allclose(product(native, np.full((1, 64), sign), codes), sign * 1024, 1e-5)


@pytest.mark.parametrize("code", [-32, 31])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_six_bit_codes_do_not_saturate(native, code, sign):
    codes = QuantizedRows(INT6, np.full((3, 64), code, np.int8), np.ones((3, 4), np.float32))
    np.testing.assert_allclose(
        product(native, np.full((1, 64), sign), codes), sign * code * 64, 1e-5
    )
