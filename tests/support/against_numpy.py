"""Comparing `tracejit.numpy` with NumPy: values, shapes and types."""

import numpy as np

import tracejit as tj
import tracejit.numpy as xp


def same(ours, expected):
    expected = np.asarray(expected)
    assert isinstance(ours, xp.ndarray)
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(np.asarray(ours), expected, 16 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(np.asarray(ours), expected)


def agree(program):
    """`program` takes either namespace and gives some arrays, which are evaluated together."""
    results = program(xp)
    tj.eval(*results)
    for ours, expected in zip(results, program(np), strict=True):
        same(ours, expected)
