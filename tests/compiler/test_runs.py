"""Slices and rolls with long rows, whose packets run past the ends of rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracejit.numpy as xp


def mixture(m, x, column):
    inner = x[1:-1, 2:] - x[:-2, :-2] * column[1:-1] + x[0, 2:]
    return m.roll(inner, (1, -3), (0, 1)) + m.roll(x, 5)[2:, 1:-1] * x[2:, 1:-1]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "float64"])
@pytest.mark.parametrize("shape", [(3, 34), (5, 35), (70, 66), (9, 131), (301, 257), (4, 20_001)])
def test_rows_of_any_length(dtype, shape):
    x = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    column = x[:, :1].copy()
    got = mixture(xp, xp.asarray(x), xp.asarray(column))
    assert_array_equal(np.asarray(got), mixture(np, x, column))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 32), (7, 45), (50, 3, 64), (4, 5000)])
def test_whole_rows_are_taken(dtype, shape):
    random = np.random.default_rng(0)
    x, index = random.integers(0, 100, shape).astype(dtype), random.integers(-3, 3, 300)
    weights = random.integers(0, 2, (300, *[1] * (x.ndim - 1))).astype(dtype)
    got = xp.asarray(x)[xp.asarray(index)] * xp.asarray(weights) + xp.asarray(x)[1]
    assert_array_equal(np.asarray(got), x[index] * weights + x[1])


def test_a_bad_row_is_reported_with_its_own_index():
    with pytest.raises(IndexError, match="index 5 is out of range"):
        np.asarray(xp.ones((5, 40)).copy()[xp.asarray([0, 4, 5])] + 1)
