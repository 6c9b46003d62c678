"""Values that leave as plain numbers while a function is being differentiated."""

import collections
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit as tj
import tracejit.numpy as xp
from tracejit import auto, scalar
from tracejit.auto.ad import Array2f, Complex2f, Float, TensorXf
from tracejit.functional import grad, jvp, value_and_grad, vjp

LOST = r"test_escapes\.py:\d+, an array that depends on the arguments .* detach"


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


KINDS = {
    "flat": lambda x: x,
    "nested": lambda x: Array2f(x, 1),
    "complex": lambda x: Complex2f(1, x),
    "tensor": lambda x: TensorXf(x),
    "numpy": lambda x: xp.asarray(x)[::-1] * 1j,
}
DOORS = {
    "asarray": np.asarray,
    "a list for NumPy": lambda x: np.array([x, x]),
    "DLPack": lambda x: x.__dlpack__(),
    "a copy by DLPack": lambda x: x.__dlpack__(copy=True),
    "memview": lambda x: x.memview(),
    "pickle": pickle.dumps,
    "a thread": lambda x: in_a_thread(np.array, x),
}
READS = [
    lambda x: x[0],
    lambda x: list(x),
    lambda x: x.numpy(),
    lambda x: tj.sum(x).item(),
    lambda x: tj.slice(x, 0),
    lambda x: math.sin(tj.sum(x)),
    lambda x: np.sin(x),
    lambda x: pytest.importorskip("scipy.special").erf(x),
    lambda x: auto.Float([tj.sum(x), 1]),
    lambda x: scalar.Array2f(TensorXf(x)),
    lambda x: float(xp.asarray(x)[1]),
    lambda x: complex(xp.asarray(x)[1]),
    lambda x: hash(xp.asarray(x)[1]),  # A cache would give another call's result.
    lambda x: xp.asarray(x).tolist(),
    lambda x: xp.asarray(collections.deque([xp.asarray(x)])),
    lambda x: np.save(io.BytesIO(), xp.asarray(x)),
    lambda x: np.add(xp.asarray(x), np.ma.ones(2)),
    lambda x: float(np.unwrap(xp.asarray(x))[0]),
    lambda x: grad(lambda y: y * x[0])(1.0),
    lambda x: float(grad(lambda y: y * xp.asarray(x)[0])(1.0)),
    lambda x: float(grad(lambda y: (y, xp.asarray(x)[0]), has_aux=True)(1.0)[1]),
]


def gradient_beside(use):
    """Of the sum of squares, which is also handed to `use`."""

    def function(x):
        squares = x * x
        use(squares)
        return tj.sum(squares)

    return list(grad(function)(Float(1, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_array_is_stopped_at_every_door(kind):
    for door in DOORS.values():
        with pytest.raises(TypeError, match="depends on the arguments"):
            gradient_beside(lambda x, door=door: door(KINDS[kind](x)))
        assert gradient_beside(lambda x, door=door: door(KINDS[kind](tj.detach(x)))) == [2, 4]


@pytest.mark.parametrize("read", READS)
def test_reading_numbers_is_refused(read):
    with pytest.raises(TypeError, match="depends on the arguments"):
        gradient_beside(read)
    assert gradient_beside(lambda x: read(tj.detach(x))) == [2, 4]


def test_each_transformation_names_itself_and_the_line():
    def function(x):
        return x * float(x)

    for name, call in {
        "value_and_grad": lambda: value_and_grad(function)(1.0),
        "jvp": lambda: jvp(function, (1.0,), (1.0,)),
        "vjp": lambda: vjp(function, 1.0),
    }.items():
        with pytest.raises(TypeError, match=rf"^{name}\(\): .*{LOST}"):
            call()


def test_a_refusal_that_is_caught_comes_again():
    def twice(x):
        for _ in range(2):
            with pytest.raises(TypeError, match=LOST):
                x[0]

    assert gradient_beside(twice) == [2, 4]


def test_what_has_no_derivative_may_be_read(capsys):
    other = Float(5, 6)
    tj.enable_grad(other)

    def use(x):
        v = xp.asarray(x)
        assert (repr(x), str(v), f"{v[1]:.1f}") == ("[1, 4]", "[1. 4.]", "4.0")
        assert all("4" in repr(kind(x)) for kind in KINDS.values())
        tj.print("{}", x, active=x > 2)
        assert v[0] and v[1] > 2 and tj.all(x > 0) and 4 in v and np.shape(v) == (2,)
        assert (int(v[1]), int(tj.sum(x)), round(v[1]), tj.floor(x)[1]) == (4, 5, 4, 4)
        assert (math.floor(v[1] / 3), math.ceil(tj.sum(x) / 3)) == (1, 2)
        assert np.array_equal(v, [1, 4]) and np.array2string(v) == "[1. 4.]"
        assert xp.argsort(-v).tolist() == [1, 0] and tj.allclose([tj.sum(x), 1], [5, 1])
        assert (
            xp.histogram(v, 2)[0].tolist() == xp.histogram(v, v[[0, 0, 1]] + [0, 1, 0])[0].tolist()
        )
        assert list(other * 2) == [10, 12]
        with tj.suspend_grad():
            assert list(x) == [1, 4]
        with tj.suspend_grad(x):
            assert list(x) == [1, 4]

    assert gradient_beside(use) == [2, 4]
    assert "4" in capsys.readouterr().out


def test_the_shape_of_a_list_of_arrays_may_be_asked_for():
    def use(x):
        assert xp.shape([x, x]) == xp.zeros_like([x, x]).shape == (2, 2)

    assert gradient_beside(use) == [2, 4]


def test_anything_may_be_read_afterwards():
    kept = []
    _, aux = grad(lambda x: (kept.append(x * 3) or x, x * 2), has_aux=True)(1.0)
    assert (float(aux), float(kept[0])) == (2, 3)
    assert float(grad(lambda x: x * float(kept[0]))(1.0)) == 3


def test_a_suspension_around_grad_hides_nothing_that_the_function_computes():
    def function(x):
        with tj.resume_grad():
            cube = x * x * x
        return x + cube + in_a_thread(tj.square, x)

    with tj.suspend_grad():
        assert list(grad(function)(Float(2))) == [17]


def test_values_that_come_back_keep_their_derivatives():
    def function(x):
        tj.make_opaque(x)
        return tj.sum(Float([x * x, 1, in_a_thread(tj.square, x)]))

    assert list(grad(function)(Float(3))) == [12]


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("by_numpy", [True, False])
def test_a_custom_operation_may_use_its_inputs_only(is_declared, by_numpy):
    def function(scale):
        class Scaled(tj.CustomOp):
            def eval(self, x):
                self.x = x
                result = Float(x.numpy() * scale.numpy()) if by_numpy else x * scale
                if is_declared:
                    self.add_input(scale)
                return result

            def backward(self):
                self.set_grad_in("x", Float(self.grad_out().numpy() * scale.numpy()))
                tj.accum_grad(scale, self.grad_out() * self.x)

        return tj.custom(Scaled, scale * scale)

    if is_declared:
        assert_allclose(grad(function)(Float(2)), [12])
        assert_allclose(vjp(grad(function), Float(2))[0], [12])
    else:
        with pytest.raises(TypeError, match=r"Scaled\.eval.*add_input"):
            grad(function)(Float(2))
