"""What shares memory with what, and which values are refused, as in NumPy."""

import random
import warnings

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.against_numpy import same
from tracejit.functional import grad

# `x` has the shape (1, 3), `v` is a vector, `a` an array with no axes, and `s` a scalar.
DEGENERATE = """
    m.tile(x, 1); m.repeat(v, 1); m.concatenate([x]); m.stack([v]); m.vstack([x]); m.roll(x, 0)
    m.pad(x, 0); m.append(v, []); m.sum(x, ()); m.max(x, 0); m.mean(x, 0); m.cumsum(x, 0)
    m.median(x, 0); m.sort(x, 0); m.take(x, 0, 0); m.where(True, x, x); m.clip(x, None, 9); x ** 1
    +x; m.conj(x); m.round(x); m.diff(v, 0); m.full((1, 3), x); m.nan_to_num(x); m.dot(x, 1)
    m.nan_to_num(x, False); m.nan_to_num(a, False); m.einsum('ij->j', x); m.einsum('ij->ji', x)
    m.einsum('i->', v[:1]); m.meshgrid(v)[0]; m.meshgrid(v, copy=False)[0]; m.split(v, 1)[0]
    x.astype(float); x.astype(float, copy=False); x.flatten(); x.ravel(); x.flat[:]; x[True]; x[()]
    m.squeeze(v[:1]); m.flip(a); m.flip(x); a.T; a.real; a.view(); a.view(int); a[()]; a.copy()
    m.asarray(s); s.reshape(1); s[None]; s[...]; m.atleast_1d(s); s.real; np.nanprod(v)
"""


@pytest.mark.only("cpu")
@pytest.mark.parametrize("line", DEGENERATE.strip().splitlines(), ids=lambda line: line.split()[0])
def test_changing_a_result_reaches_the_arguments_as_in_numpy(line):
    def run(m, source):
        x, v, a = m.asarray([[1.0, 2, 3]]), m.asarray([1.0, 2, 3]), m.asarray(2.0)
        given = {"x": x, "v": v, "a": a, "s": v.sum()}
        result = kept = eval(source, {"m": m, "np": np, **given})
        result += 1
        return [np.array(one).tolist() for one in (kept, *given.values())]

    for source in line.strip().split("; "):
        assert run(xp, source) == run(np, source), source


def test_the_elements_of_a_vector_are_unstacked_as_values():
    x = xp.asarray([1, 2])
    x[1], x[0] = xp.unstack(x)
    same(x, [2, 1])


def test_parts_that_cannot_be_written_raise():
    with pytest.raises(ValueError, match="read-only"):
        xp.ones(2).imag[0] = 1
    with pytest.raises(AttributeError, match="scalar"):
        xp.ones(2, complex).sum().real = 1


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng, random.Random])
@pytest.mark.parametrize(
    "make",
    [xp.asarray, lambda a: xp.asarray(a.T).T, lambda a: xp.asarray(a).view("u8"), tj.auto.TensorXi],
)
def test_shuffle_permutes_the_rows(generator, make):
    values, order = np.arange(12).reshape(6, 2), list(range(6))
    x = make(values)
    generator(1).shuffle(order)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of any class but its own.
        generator(1).shuffle(x)
    np.testing.assert_array_equal(np.asarray(x), values[order])


def test_rows_that_are_not_swapped_are_views():
    def program(m):
        x = m.arange(8).reshape(4, 2)
        first, second = x[0], x[1]
        x[0] = second
        x[2] = first
        third, fourth = x[2], x[3]
        x[2] = fourth
        x[2, 0] = 9
        x[3] = third
        x[0] = x[3]
        x[3] = x[0]
        return x

    same(program(xp), program(np))


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("float32", "int32", np.s_[:, ::-2]),
        ("uint8", "uint32", np.s_[:, 1:5]),
        ("int64", "uint16", np.s_[1:]),
        ("complex64", "int32", np.s_[...]),
        ("float32", "complex64", np.s_[:, 1:5]),
        ("uint8", "bool", np.s_[...]),
    ],
)
def test_a_view_as_another_type_sees_writes_and_writes_through(old, new, key):
    def program(m):
        x = m.asarray(np.arange(2, 12).reshape(2, 5).astype(old))
        bits = x[key].view(new)
        row, again, before = bits[-1], bits[-1:].view(old), bits.copy()
        x[1] = 3
        seen = [row.copy()]
        row[0] = 0
        seen.append(x.copy())
        again[0, -1] = 7
        bits.T[0] += bits.T[-1]
        return [*seen, before, x, bits, row, again]

    for ours, expected in zip(program(xp), program(np), strict=True):
        same(ours, expected)


@pytest.mark.only("cpu")
def test_going_back_and_forth_between_types_makes_no_chain():
    x = y = xp.zeros(1, xp.int32)
    for _ in range(600):
        y = y.view(xp.uint32).view(xp.int32)
    y[0] = 5
    same(x, np.int32([5]))


@pytest.mark.only("cpu")
def test_a_view_refuses_the_writes_that_cannot_reach_its_source():
    with pytest.raises(ValueError, match=r"read-only.*copy\(\)"):
        xp.ones(2, bool).view(xp.uint8)[0] = 2
    bits = xp.zeros(2).view(xp.int64)
    with pytest.raises(ValueError, match="frozen"):
        tj.freeze(lambda bits: bits.fill(1))(bits)
    same(bits, [0, 0])

    def flipped(x):
        x = x * 2
        x.view(xp.int64)[0] ^= 1
        return x.sum()

    with pytest.raises(RuntimeError, match="no derivative"):
        grad(flipped)(xp.ones(2))


@pytest.mark.parametrize("make", [list, np.array, xp.asarray])
def test_digitize_needs_edges_in_order(make):
    x = [0.5, 1.5, 2.5]
    for edges in ([0.0, 3, 1, 2], [3.0, 1, 2, 0], [1.0, 2, 1], [0, np.nan, 2]):
        with pytest.raises(ValueError, match=r"digitize.*neither rise nor fall"):
            xp.digitize(x, make(edges)).tolist()
    for edges in ([0.0, 1, 1, 2], [2.0, 1, 1], [1.0], [], [np.nan, 2, 0], [0, 2, np.nan]):
        same(xp.digitize(x, make(edges)), np.digitize(x, edges))


def test_an_assignment_that_numpy_refuses_changes_nothing():
    x = xp.eye(2, dtype=int)
    with pytest.raises(ValueError, match=r"matmul.*shape \(2,\)"):
        x @= xp.asarray([1, 2])
    with pytest.raises((ValueError, OverflowError)):
        x[0] = np.float64("nan")
    same(x, np.eye(2, dtype=int))


def test_an_integer_has_no_negative_powers():
    x = xp.asarray([2, 4])
    for exponent in (-1, np.int8(-1), [1, -1], np.array([1, -1]), x - 3, tj.auto.Int(-1)):
        with pytest.raises(ValueError, match=r"pow.*negative power"):
            (x**exponent).tolist()
    with pytest.raises(ValueError, match="negative power"):
        (2**-x).tolist()
    same(x ** (x - 2), [1, 16])
    same(x**-1.0, [0.5, 0.25])


def test_a_frozen_function_gives_a_view_of_its_argument():
    @tj.freeze
    def counted(x):
        bits = x.view(xp.uint32)
        bits += 1
        return bits

    x = xp.asarray([0, 5], xp.int32)
    views = [counted(x) for _ in range(3)]
    x[0] = -1
    for bits in views:
        same(bits, np.uint32([2**32 - 1, 8]))


def test_a_frozen_function_checks_each_exponent():
    power = tj.freeze(lambda x, y: x**y)
    for _ in range(2):
        same(power(xp.asarray([2, 3]), xp.asarray([2, 0])), [4, 1])
    with pytest.raises(ValueError, match="negative power"):
        power(xp.asarray([2, 3]), xp.asarray([2, -1])).tolist()
