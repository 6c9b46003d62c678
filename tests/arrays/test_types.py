"""Construction, promotion, operators and indexing."""

import copy
import pickle

import numpy as np
import pytest

import tracejit as tj
from tests.support import devices
from tests.support.samples import EVERY, array, assert_same, edge_values
from tracejit.auto import Bool, Float, Float16, Float64, Int, Int8, Int64, UInt, UInt8, UInt64, ad


@pytest.mark.parametrize("dtype", EVERY)
def test_round_trips(dtype):
    values = edge_values(dtype)
    x = array(values)
    for same in (x, type(x)(values.tolist()), type(x)(*values), pickle.loads(pickle.dumps(x))):
        assert_same(same.numpy(), values)
    assert_same(array(values.astype(values.dtype.newbyteorder())[::-1]), values[::-1])


def test_numpy_memory_is_copied_both_ways():
    source = np.float32([1, 2])
    x = Float(source)
    source[0], x.numpy()[1] = 8, 9
    assert list(x) == [1, 2]
    assert np.shares_memory(np.asarray(x), np.asarray(x)) == (devices.name() == "cpu")
    assert np.array(x).flags.writeable


@pytest.mark.parametrize(
    "result, cls, values",
    [
        (lambda: Int(-1) + UInt(2), UInt, [1]),
        (lambda: UInt(1) + Int64(-3), Int64, [-2]),
        (lambda: Int64(1) + Float16(2), Float16, [3]),
        (lambda: Int8(1) + UInt8(2), UInt8, [3]),
        (lambda: Float16(1) + 1.5, Float16, [2.5]),
        (lambda: Int(1) + 1.5, Float, [2.5]),
        (lambda: Int(3) / 2.0, Float, [1.5]),
        (lambda: UInt(0) - 1, UInt, [2**32 - 1]),
        (lambda: 10 - Float(1, 2), Float, [9, 8]),
        (lambda: Bool(True, False) * Float(3), Float, [3, 0]),
        (lambda: Bool(True) + 1, Int, [2]),
        (lambda: Float(1) + ad.Int(1), ad.Float, [2]),
        (lambda: Float(1) + np.float64([1, 2]), Float64, [2, 3]),
        (lambda: np.float32([1, 2]) + Float(1), Float, [2, 3]),
        (lambda: np.float64(2) * Float(1), Float, [2]),
        (lambda: Int(1, 2) + [1, 2], Int, [2, 4]),  # noqa: RUF005
        (lambda: Float(3, 4) & Bool(True, False), Float, [3, 0]),
        (lambda: Int(3, 4) | Bool(True, False), Int, [-1, 4]),
        (lambda: Float(3, 4) & [False, True], Float, [0, 4]),
        (lambda: Int(2) ^ Bool(True), Int, [3]),
        (lambda: tj.select(False, Float(1, 2), 5), Float, [5, 5]),
        (lambda: Float(5)[UInt(0, 2)], Float, [5, 5]),
        (lambda: 2 ** UInt(0, 3), Float, [1, 8]),
        (lambda: tj.ones(Float, UInt(2)), Float, [1, 1]),
        (lambda: tj.gather(Float, Float(1, 2), [1, 1], Int(0, 7), shape=(2,)), Float, [0, 2]),
        (lambda: Int(-7) // 2, Int, [-3]),
        (lambda: Int(-7) % 2, Int, [-1]),
        (lambda: 1 << UInt64(40), UInt64, [2**40]),
        (lambda: 2 < Float(1, 3), Bool, [False, True]),  # noqa: SIM300
        (lambda: Int(2, -3) ** 3, Int, [8, -27]),
        (lambda: Float(-2) ** -2, Float, [0.25]),
        (lambda: 2 ** Float(3), Float, [8]),
        (lambda: Float(1, 2) @ Float(3, 4), Float, [11]),
        (lambda: Float16(1e9), Float16, [np.inf]),
        (lambda: Int(-1.9), Int, [-1]),
        (lambda: Float() + Float(1), Float, []),
    ],
)
def test_promotion_and_operators(result, cls, values):
    assert type(result()) is cls and list(result()) == values


@pytest.mark.parametrize(
    "mistake, error, words",
    [
        (lambda: Float(1, 2) + Float(1, 2, 3), ValueError, "add.*2 and 3"),
        (lambda: tj.select(Bool(True, False), Float(1, 2, 3), 0), RuntimeError, "2 and 3"),
        (lambda: tj.scatter(Float(1, 2), Float(1, 2, 3), UInt(0, 1)), ValueError, "2 and 3"),
        (lambda: Int(1) / Int(1), TypeError, "//"),
        (lambda: Float(1) // 2, TypeError, "floor"),
        (lambda: Float(1) % 2, TypeError, "floor"),
        (lambda: Bool(True) + Bool(True), TypeError, "Bool"),
        (lambda: tj.sqrt(Int(4)), RuntimeError, "sqrt.*Float"),
        (lambda: Int(2) ** -1, TypeError, "Float"),
        (lambda: UInt(5) + -1, OverflowError, "-1 does not fit in uint32"),
        (lambda: Int(1) + 2**31, OverflowError, "int32"),
        (lambda: UInt8(1, 256), OverflowError, "256"),
        (lambda: Int(1, 2.5), TypeError, "truncate"),
        (lambda: Float("1"), TypeError, "str"),
        (lambda: Float(1) + "1", TypeError, "str"),
        (lambda: Float(np.zeros((2, 2))), TypeError, "ravel"),
        (lambda: Float(np.zeros(2, complex)), TypeError, "complex"),
        (lambda: Float([[1], [2]]), TypeError, "flat"),
        (lambda: bool(Float(1)), TypeError, "Compare"),
        (lambda: bool(Bool(True, True)), ValueError, "all"),
        (lambda: Float(1, 2)[2], IndexError, "2 .* size 2"),
        (lambda: Float(1, 2)[Int(-3)].numpy(), IndexError, "-3 .* size 2"),
        (lambda: Float(1, 2)[0.5], TypeError, "float"),
        (lambda: Float(1, 2).item(), ValueError, "2 elements"),
        (lambda: Float(1, 2)[Float(0)], TypeError, "integers"),
        (lambda: tj.gather(Float, Int(1, 2), 0), TypeError, "Int"),
        (lambda: tj.gather(Float, Float(1, 2), 0, Float(1)), TypeError, "boolean"),
        (lambda: tj.scatter([1, 2], 0, 0), TypeError, "target"),
        (lambda: tj.scatter_reduce("max", Float(1), 0, 0), TypeError, "ReduceOp"),
        (lambda: tj.scatter_inc(Float(1), 0), TypeError, "integers"),
        (lambda: tj.zeros(Float, -1), ValueError, "-1"),
        (lambda: tj.zeros(Float, 2**70), ValueError, "2\\*\\*56"),
        (lambda: tj.zeros(Float, (2, 2)), ValueError, "one dimension"),
        (lambda: tj.zeros(np.float32, 2), TypeError, "array type"),
        (lambda: tj.arange(UInt, 2**33), OverflowError, "uint32"),
        (lambda: tj.arange(Float, 0, 1, 0.5), TypeError, "step"),
        (lambda: tj.sum(Bool(True)), TypeError, "count"),
        (lambda: tj.sum(Float(1), axis=1), ValueError, "axis"),
        (lambda: tj.all(Int(1)), TypeError, "Bool"),
        (lambda: tj.block_sum(Float(1), 0), ValueError, "block_size"),
        (lambda: tj.argmin(Float()), ValueError, "empty"),
        (lambda: tj.reinterpret_array(Float64, Float(1)), TypeError, "width"),
    ],
)
def test_mistakes_are_explained(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
    assert list(Float(1, 2) + 1) == [2, 3]


def test_in_place_operators_change_the_object_unless_the_type_changes():
    a = alias = Int(1, 2)
    copies = Int(a), copy.copy(a), copy.deepcopy(a), tj.copy(a), a**1
    a += 1
    a **= 2
    assert list(alias) == [4, 9] and all(list(other) == [1, 2] for other in copies)
    a += 0.5
    assert type(a) is Float and list(alias) == [4, 9]


def test_a_product_is_fused_only_when_that_is_asked_for():
    a, b, rounded = Float(1 + 2**-12), Float(1 + 2**-12), Float(1 + 2**-11)
    product, total = a * b, -rounded
    total += a * b
    separate = [a * b - rounded, rounded - a * b, -rounded + a * b, total, product - rounded]
    assert [x[0] for x in separate] == [0] * 5
    assert tj.fma(a, b, -rounded)[0] == 2**-24 * Float._family.device.target().fma


@pytest.mark.parametrize(
    "key",
    [
        3,
        -1,
        np.int64(2),
        slice(2, 7),
        slice(None, None, -2),
        slice(9, 3),
        ...,
        [4, -1],
        np.uint8([1]),
    ],
)
def test_indexing_is_numpys(key):
    want = np.arange(10, dtype=np.float32)
    x = Float(want)
    part = x[key]
    x[key] += 50
    np.testing.assert_array_equal(part, want[key])
    want[key] += 50
    assert_same(x, want)


def test_masked_assignment_never_compacts():
    x = Float(1, 2, 3)
    assert list(x[x > 1]) == [1, 2, 3]
    x[x > 1] = Float(7, 8, 9)
    x[x < 9] += 10
    x[False] = 0
    assert list(x) == [11, 18, 9]
    x[True] = 4
    empty = Float()
    empty[empty > 0] += 1
    assert (list(x), list(empty)) == ([4, 4, 4], [])


def test_repr():
    assert repr(Float(1, 0.5, 1e10, -0.0, np.nan, 1 / 3)) == "[1, 0.5, 1e+10, -0, nan, 0.333333]"
    assert repr(tj.arange(Int, 100)) == "[0, 1, 2, .. 94 skipped .., 97, 98, 99]"
    assert repr([Bool(True, False), UInt64(2**64 - 1), Float()]) == (
        "[[True, False], [18446744073709551615], []]"
    )


@pytest.mark.parametrize("fast", [False, True])
def test_adding_zero_is_not_optimised_away(fast):
    tj.set_flag(tj.JitFlag.FastMath, fast)
    values = np.float32([-0.0, 0, -1])
    assert_same(Float(values) + 0.0, values + np.float32(0))
