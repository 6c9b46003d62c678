"""Products and sums over axes, against NumPy. Small integers in floats make the results exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracejit as tj
import tracejit.numpy as xp

on_cpu = pytest.mark.only("cpu")


def samples(shapes, dtypes="fff"):
    rng = np.random.default_rng(0)
    return [
        np.asarray(rng.integers(-4, 5, shape) * (1 + 2j if dtype in "FD" else 1), dtype)
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]


@on_cpu
@pytest.mark.parametrize(
    "name, shapes, dtypes, options",
    [
        ("dot", [(2, 3, 4), (2, 4, 3)], "ff", {}),
        ("dot", [(), (4,)], "ff", {}),
        ("inner", [(2, 4), (4,)], "??", {}),
        ("vdot", [(2, 3), (6,)], "FF", {}),
        ("outer", [(2, 2), (3,)], "ff", {}),
        ("kron", [(2, 3), (2,)], "bi", {}),
        ("tensordot", [(3, 4, 2), (4, 3, 2)], "ff", {"axes": ([1, 0], [0, 1])}),
        ("tensordot", [(2, 0), (0, 3)], "ff", {"axes": 1}),
        ("cross", [(3, 4), (3, 1)], "ff", {"axis": 0}),
        ("trace", [(3, 2, 4)], "b", {"offset": 1, "axis2": 2}),
        ("diagonal", [(4, 3)], "F", {"offset": -2}),
        ("diagonal", [(4, 3)], "f", {"offset": 7}),
    ],
)
def test_against_numpy(name, shapes, dtypes, options):
    arrays = samples(shapes, dtypes)
    got = getattr(xp, name)(*map(xp.asarray, arrays), **options)
    assert_array_equal(got, getattr(np, name)(*arrays, **options), strict=True)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("bij,bjk,k->ib", [(2, 3, 4), (2, 4, 5), (5,)]),
        *[
            pytest.param(*case, marks=on_cpu)
            for case in [
                ("ba", [(2, 3)]),
                ("aB", [(2, 3)]),
                ("ii", [(3, 3)]),
                ("i...i->...i", [(3, 2, 3)]),
                ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
                ("ij,ij->j", [(1, 3), (4, 3)]),
                ("ij,k,->ki", [(2, 3), (4,), ()]),
                ("ij,jk", [(1, 0), (1, 2)]),
            ]
        ],
    ],
)
def test_einsum(subscripts, shapes):
    arrays = samples(shapes)
    got = xp.einsum(subscripts, *map(xp.asarray, arrays))
    assert_array_equal(got, np.einsum(subscripts, *arrays), strict=True)


@on_cpu
def test_einsum_takes_lists_and_gives_views():
    x = xp.zeros((2, 2))
    xp.einsum(x, [0, 0], [0])[...] = 1
    assert x.tolist() == [[1, 0], [0, 1]]
    assert xp.einsum(xp.zeros((2, 3)), [10, 9]).shape == (3, 2)


@on_cpu
def test_einsum_contracts_the_cheapest_pair_first(launches):
    (a,) = samples([(40, 40)])
    assert_array_equal(xp.einsum("ij,jk,k", a, a, a[0]), a @ a @ a[0])
    assert len(launches()) == 2  # Two products with a vector, and none of two matrices.


def test_a_mixed_vecdot_is_one_kernel_and_keeps_the_real_operand_real(launches):
    a, b = samples([(300,), (300,)], "fF")
    x, y = xp.asarray(a), xp.asarray(b)
    total = xp.vecdot(y, x + 1)
    tj.eval(total)
    assert len(launches()) == 1
    assert total.item() == np.vdot(b, a + 1)
    y[0], x[0] = complex(np.inf, 1), 1
    assert np.isfinite(xp.vecdot(y, x + 1).item().imag)  # Widened, it would have inf * 0.


@pytest.mark.parametrize(
    "message, call",
    [
        (r"dot.*\(2, 3\)", lambda x: xp.dot(x, x)),
        ("vecdot.*3 and 1", lambda x: xp.vecdot(x, x[:, :1])),
        ("tensordot.*axes is 3", lambda x: xp.tensordot(x, x, 3)),
        ("cross.*2 and 2", lambda x: xp.cross(x, x, axis=0)),
        ("trace.*matrix", lambda x: xp.trace(x[0])),
        ("einsum.*i has the extents 2 and 3", lambda x: xp.einsum("ii", x)),
        ("einsum.*j has the extents 3 and 2", lambda x: xp.einsum("ij,jk", x, x)),
        ("einsum.*operand 0 has 2", lambda x: xp.einsum("i", x)),
        ("einsum.*the output has 2", lambda x: xp.einsum("i...->i", x)),
        ("einsum.*subscript k", lambda x: xp.einsum("ij->k", x)),
        ("einsum.*2 operands", lambda x: xp.einsum("ij,j", x)),
        ("einsum.*'1'", lambda x: xp.einsum("i1", x)),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(ValueError, match=message):
        call(xp.zeros((2, 3)))
