"""Gathers and scatters of nested arrays, and the functions that go through structures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
from tests.support.bodies import when
from tracejit import scalar
from tracejit._ops.flat import trees
from tracejit._ops.flat.trees import leaves
from tracejit.auto import Array2f, Array3f, ArrayXf, Bool, Complex2f, Float, Int, UInt32

A = np.arange(12, dtype=np.float32).reshape(3, 4)


class Ray:
    DRJIT_STRUCT: ClassVar = {"origin": Array3f, "depth": UInt32}


@dataclass(frozen=True)
class Hit:
    ray: Ray
    distance: Float
    label: str
    kinds: ClassVar[int] = 2


def test_rows_and_components():
    index, active = UInt32(3, 99, 0), Bool(True, False, True)
    flat, v = Float(A.ravel()), Array3f(A)
    rows, parts = tj.gather(Array3f, flat, index, active), tj.gather(Array3f, v, index, active)
    any_length = tj.gather(ArrayXf, flat, UInt32(1, 0), shape=(6, 2))
    tj.scatter_add(flat, Array3f(10, 20, 30), UInt32(1, 1, 99), Bool(True, True, False))
    tj.scatter(v, v.zyx, UInt32(3, 2, 1, 0))
    tj.eval(rows, parts, any_length)
    assert_array_equal(rows, [[9, 0, 0], [10, 0, 1], [11, 0, 2]])
    assert_array_equal(parts, A[:, [3, 0, 0]] * [1, 0, 1])
    assert_array_equal(any_length, A.reshape(2, 6)[::-1].T)
    assert_array_equal(flat, A.ravel() + np.repeat([0, 20, 0, 0], 3) * np.tile([1, 2, 3], 4))
    assert_array_equal(v, A[::-1, ::-1])


def test_a_target_may_hold_its_own_index():
    target = [UInt32(1, 0), Float(0, 0)]
    tj.scatter(target, [UInt32(0, 0), Float(5, 6)], target[0])
    assert_array_equal(target[1], [6, 5])


def test_complex_products_with_repeated_indices():
    rng = np.random.default_rng(2)
    values = np.exp(1j * rng.uniform(0, 6, 40)).astype(np.complex64)
    index, active = rng.integers(0, 4, 40), rng.random(40) < 0.8
    wanted = np.full(5, 2 + 1j)
    np.multiply.at(wanted, index[active], values[active])
    parts, flat = tj.full(Complex2f, 2 + 1j, 5), Float([2, 1] * 5)
    for target in (parts, flat):
        tj.scatter_reduce(tj.ReduceOp.Mul, target, Complex2f(values), UInt32(index), Bool(active))
    assert_allclose(parts, wanted, rtol=1e-5)
    assert_allclose(flat.numpy().view(np.complex64), wanted, rtol=1e-5)
    with pytest.raises(TypeError, match="cannot be combined"):
        tj.scatter_reduce(tj.ReduceOp.Min, parts, parts, 0)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("op", [tj.ReduceOp.Identity, tj.ReduceOp.Mul])
def test_bad_indices_of_complex_scatters_are_reported(op):
    target = tj.ones(Complex2f, 3)
    with pytest.raises(IndexError, match="-1"):
        tj.scatter_reduce(op, target, Complex2f([1, 2], 1), Int(-1, 2))
        target.numpy()


def test_complex_values_are_stored_whole():
    lanes = tj.arange(UInt32, 70_000)
    target = tj.zeros(Complex2f, 7)
    tj.scatter(target, Complex2f(Float(lanes), -Float(lanes)), lanes % 7)
    found = target.numpy()
    assert_array_equal(found.real, -found.imag)
    assert_array_equal(found.real % 7, range(7))


@pytest.mark.only("cpu")
def test_complex_scatters_heed_the_lanes_of_a_branch():
    index, chosen = np.array([2, 0, 1, 2, 0, 1, 0]), np.array([1, 1, 1, 1, 0, 0, 0], bool)
    values, products = np.arange(2, 9) + 1j, np.ones(3, complex)
    np.multiply.at(products, index[chosen], values[chosen])
    stored, multiplied = tj.ones(Complex2f, 3), tj.ones(Complex2f, 3)

    def scatter(z):
        tj.scatter(stored, z, UInt32(index))
        tj.scatter_reduce(tj.ReduceOp.Mul, multiplied, z, UInt32(index))

    def branch(mode):
        tj.if_stmt((Complex2f(values),), Bool(chosen), scatter, lambda z: None, mode=mode)

    branch("evaluated")
    assert_array_equal(stored, values[[1, 2, 3]])
    assert_array_equal(multiplied, products)
    with pytest.raises(RuntimeError, match="sorts its lanes"):
        branch("symbolic")


def test_structures():
    hits, others = tj.zeros(Hit, 4), tj.full(Hit, 7, 1)
    assert (hits.label, hits.ray.origin.shape, tj.width(hits, others)) == ("", (3, 4), 4)
    before = tj.copy(hits)
    tj.scatter(hits, others, UInt32(1, 2))
    chosen = tj.select(Bool(True, True, False, False), {"hit": hits}, {"hit": tj.ones(Hit)})["hit"]
    gathered = tj.gather(Hit, chosen, UInt32(3, 1, 0))
    tj.eval(before, chosen, gathered)
    assert [x.numpy().tolist() for x in trees.leaves(before)] == [[0] * 4] * 5
    assert [x.numpy().tolist() for x in trees.leaves(chosen)] == [[0, 7, 1, 1]] * 5
    assert [x.numpy().tolist() for x in trees.leaves(gathered)] == [[1, 7, 0]] * 5
    lane = tj.slice(gathered, 1)
    assert type(lane.ray.origin) is scalar.Array3f
    assert (list(lane.ray.origin), lane.ray.depth, lane.distance) == ([7, 7, 7], 7, 7)
    assert tj.width(tj.tile(hits, 3)) == tj.width(tj.repeat(hits, 3)) == 12
    assert tj.width(tj.reshape(hits, 2, shrink=True)) == 2


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: tj.select(x > 0, [x], [x, x]), "one layout"),
        (lambda x: tj.select(x > 0, {"a": x}, {"b": x}), "one layout"),
        (lambda x: tj.select(x > 0, (x, "a"), (x, "b")), "cannot choose"),
        (lambda x: tj.scatter((x, x), (x,), 0), "one layout"),
        (lambda x: tj.scatter(Array3f(x), Array2f(x), 0), "3 components"),
        (lambda x: tj.gather(Ray, (x,), 0), "own type"),
        (lambda x: tj.gather(ArrayXf, x, 0), "shape="),
        (lambda x: tj.gather(Array3f, UInt32(x), 0), "source's type"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt(Float(1, 2))


@pytest.mark.parametrize("mode", [None, "symbolic", "evaluated"])
@pytest.mark.parametrize("make", [lambda x: Array3f(x), lambda x: {"a": +x, "b": [x + 0]}])
def test_an_element_comes_whole_from_one_lane(make, mode, machine):
    places = np.random.default_rng(0).integers(0, 50, 700)
    target, rows = make(tj.zeros(Float, 50)), tj.zeros(Float, 150)
    lanes, index = tj.arange(Float, 700), UInt32(places)

    def write():
        tj.scatter(target, make(lanes), index)
        tj.scatter(rows, Array3f(lanes), index)

    write() if mode is None else when(lanes >= 0, write, mode)
    for parts in ([x.numpy() for x in leaves(target)], rows.numpy().reshape(50, 3).T):
        assert (np.array(parts) == parts[0]).all()
        assert (places[parts[0].astype(int)] == np.arange(50)).all()


def test_too_many_components_are_refused_at_once():
    with pytest.raises(RuntimeError, match="number of components"):
        tj.zeros(tj.auto.ArrayXf, (2**28 + 1, 1))
