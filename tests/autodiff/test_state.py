"""Gradients that stay with their arrays, and the passes between them."""

import gc
import sys
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.differences import inputs
from tracejit import ADFlag, ADMode, auto, functional
from tracejit._ops.flat import tracking
from tracejit.auto import ad


@dataclass
class Ray:
    origin: ad.Array2f
    depth: ad.UInt
    weight: float = 0.5


def test_only_floats_of_an_ad_module_are_tracked():
    arrays = [ad.Float(1), ad.Int(1), auto.Float(1), ad.TensorXf([[1]]), xp.asarray([1.0])]
    tj.enable_grad(arrays, 1.5)
    assert [tj.grad_enabled(x) for x in arrays] == [True, False, False, True, True]
    x = arrays[0]
    copies = [auto.Float(x), auto.Float64(x), auto.Array2f(x), tj.detach(x), tj.floor(x)]
    assert not tj.grad_enabled(copies)
    assert tj.grad_enabled(auto.Float(2) * x)
    tj.disable_grad(arrays)
    assert not tj.grad_enabled(arrays)


def test_equal_inputs_keep_their_own_gradients():
    a = ad.Float(1, 2)
    b, untouched = ad.Float(a), ad.Float(a)
    tj.enable_grad(a, b)
    tj.backward(a * 2 + b * 3 + untouched)
    assert [list(tj.grad(x)) for x in (a, b, untouched)] == [[2, 2], [3, 3], [0, 0]]


def test_a_tracked_literal_stays_tracked_however_it_is_used():
    x = inputs(2)
    z = xp.asarray(x) + 1j * xp.asarray(x)
    y = tj.full(ad.Float, x, 3) + tj.opaque(x) + ad.TensorXf(x)[0].array
    tj.backward((y, xp.broadcast_to(xp.asarray(x), (4,)), z.imag))
    assert list(x.grad) == [14]


def test_structures():
    ray = Ray(ad.Array2f([1, 2], [3, 4]), ad.UInt(7))
    tj.enable_grad(ray)
    tj.set_grad(ray, Ray(ad.Array2f(1, [2, 3]), ad.UInt(9)))
    tj.accum_grad({"ray": ray}, 10)
    found = tj.grad(ray, preserve_type=False)
    assert (type(found.origin), list(found.depth), found.weight) == (auto.Array2f, [0], 0)
    assert_array_equal(found.origin, [[11, 11], [12, 13]])
    tj.clear_grad(ray)
    assert_array_equal(ray.origin.grad, np.zeros((2, 2)))


def test_sizes_of_gradients():
    single, pair, tensor = *inputs(1, [1, 2]), inputs(np.ones((2, 3)), cls=ad.TensorXf)
    single.grad, pair.grad, tensor.grad = ad.Float(1, 2, 3), 4, [1, 2, 3]
    with pytest.raises(ValueError, match="size 2 cannot have a gradient of size 3"):
        tj.set_grad((single, pair), (0, ad.Float(1, 2, 3)))
    assert (list(single.grad), list(pair.grad)) == ([6], [4, 4])
    assert_array_equal(tensor.grad, [[1, 2, 3]] * 2)


def test_a_gradient_is_a_copy():
    x = inputs([1, 2])
    tj.backward(x * x)
    first = x.grad
    tj.scatter(first, 9, 0)
    tj.backward(tj.gather(ad.Float, x, 1))
    assert (list(first), list(x.grad)) == ([9, 4], [2, 5])


def test_seeds():
    for run, expected in ((tj.backward, 2), (tj.backward_from, 10)):
        x = inputs(1)
        y = 2 * x
        y.grad = 5
        run(y)
        assert (list(x.grad), list(y.grad)) == ([expected], [0])
    for run, expected in ((tj.forward, 2), (tj.forward_from, 10)):
        x = inputs(1)
        y, x.grad = 2 * x, 5
        run(x)
        assert (list(x.grad), list(y.grad)) == ([0], [expected])


@pytest.mark.parametrize("flags", range(8))
def test_flags(flags):
    x = inputs(1)
    middle = x * 2
    y = middle * 3
    tj.backward(y, flags)
    assert list(y.grad) == [0 if flags & ADFlag.ClearInput else 1]
    assert list(middle.grad) == [0 if flags & ADFlag.ClearInterior else 3]
    tj.clear_grad((middle, y))
    with pytest.raises(RuntimeError) if flags & ADFlag.ClearEdges else nullcontext():
        tj.forward(x)
    assert list(y.grad) == [0 if flags & ADFlag.ClearEdges else 6]


def test_passes_go_only_where_they_are_asked():
    a, b = inputs(2, 3)
    y, z = a * b, a + b
    y.grad = z.grad = 1
    assert list(tj.backward_to(a, flags=ADFlag.ClearNone)) == [4]
    assert list(b.grad) == [0]
    tj.clear_grad((y, z))
    tj.enqueue(ADMode.Backward, y)
    tj.traverse(ADMode.Forward)
    assert (list(y.grad), list(z.grad)) == ([12], [0])


def test_a_cleared_computation_is_reported():
    x = inputs(3)
    square = x * x
    tj.backward(square * 2)
    with pytest.raises(RuntimeError, match="ClearVertices"):
        tj.backward(square * 5)
    assert list(x.grad) == [12]


@pytest.mark.parametrize("first", ["backward", "forward", "forward_to"])
@pytest.mark.parametrize("second", ["again", "onwards", "to"])
def test_a_forward_pass_that_needs_cleared_edges_raises(first, second):
    def run(flags):
        x = inputs(3)
        square = x * x
        y, z = square * 2, square * 5
        tj.set_grad(x, first == "forward_to")
        getattr(tj, first)({"backward": [y, z], "forward": x, "forward_to": y}[first], flags=flags)
        tj.clear_grad([x, y, z])
        if second == "to":
            tj.set_grad(x, 1)
            return tj.forward_to(square + z)
        result = z if second == "again" else square * x
        tj.forward(x)
        return result.grad

    assert list(run(ADFlag.ClearVertices)) == [{"again": 30, "onwards": 27, "to": 36}[second]]
    with pytest.raises(RuntimeError, match="ClearVertices"):
        run(ADFlag.Default)


def test_a_repeated_forward_pass_leaves_its_results():
    x = inputs(3)
    y = x * x
    tj.forward(x)
    tj.forward(x)
    assert list(y.grad) == [6]


def test_forward_passes_may_carry_a_tangent_through_time():
    rate, y = inputs(3), ad.Float(1)
    for _ in range(4):
        y = y * rate
        tj.set_grad(rate, 1)
        tj.forward_to(y)
    assert list(y.grad) == [4 * 3**3]


def test_a_forward_pass_leaves_what_another_input_needs():
    a, b = inputs(3), inputs(5)
    y = tj.square(a * b) + 1
    for x, slope in ((a, 150), (b, 90)):
        tj.clear_grad(y)
        tj.forward(x)
        assert list(y.grad) == [slope]


def test_a_pass_cannot_clear_what_grad_is_using():
    with pytest.raises(TypeError, match="backward"):
        functional.grad(lambda x: (tj.backward(y := x * x), y)[1])(ad.Float(1))


@pytest.mark.parametrize("run", [tj.backward, tj.forward, tj.backward_to, tj.forward_to])
def test_bad_arguments(run):
    with pytest.raises(RuntimeError, match="enable_grad"):
        run(ad.Float(1))
    with pytest.raises(TypeError, match="ADFlag"):
        run(inputs(1), flags="all")
    run(ad.Float(1), flags=ADFlag.Default | ADFlag.AllowNoGrad)


def test_suspending():
    a, b = inputs(2, 3)

    def product():
        with tj.suspend_grad():
            return a * b

    with tj.suspend_grad(a), tj.suspend_grad(when=False):
        partly = a * b
    with tj.suspend_grad():
        copy = ad.Array2f(a, b)
        with tj.resume_grad(a):
            resumed = a * b * 10
    tj.backward(product() + partly + resumed + copy.x)
    assert (list(a.grad), list(b.grad)) == ([30], [2])


def test_isolation_puts_the_outside_off():
    x = inputs(1)
    outer = x * 2
    with tj.isolate_grad():
        tj.backward(outer * 3)
        tj.backward(outer * 4)
        assert (list(outer.grad), list(x.grad)) == ([7], [0])
    assert (list(outer.grad), list(x.grad)) == ([0], [14])


def test_replacing_derivatives():
    x = inputs([2, 0])
    rounded, ones = tj.replace_grad(ad.Array2f(7, 8), x * 3), tj.relative_grad(x)
    tj.backward(rounded * rounded + ones)
    assert (list(ones), list(x.grad)) == ([1, 1], [91, 90])
    with pytest.raises(ValueError, match="sizes 3 and 2"):
        tj.replace_grad(ad.Float(1, 2, 3), x)


def test_threads_keep_to_themselves():
    found = {}

    def work(number):
        for _ in range(300):
            x = inputs(number)
            y = x * x
            tj.forward(x)
        found[number] = y.grad[0]

    with tj.suspend_grad():
        threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == {0: 0, 1: 2, 2: 4}


def test_everything_dies_with_its_last_handle():
    gc.disable()
    try:
        start, film = next(tracking.serials), tj.zeros(ad.Float, 2)
        x = inputs([1, 2])

        def body(i, y):
            tj.scatter_reduce(tj.ReduceOp.Max, film, y, i)
            return i + 1, tj.exp(y) * x

        y = tj.while_loop((ad.UInt(0), x), lambda i, y: i < 2, body)[1]
        loss = tj.max(y + film)
        node, entries = weakref.ref(y._node), tracking.tape.references
        tj.backward(loss, ADFlag.ClearNone)
        tj.eval()
        film = x = y = loss = None
        assert node() is None
        assert [v.op for reference in entries if (v := reference()) and v.serial > start] == []
    finally:
        gc.enable()


def test_a_tracked_film_is_updated_in_place():
    x, film = inputs([1, 2]), tj.zeros(ad.Float, 1000)
    addresses = set()
    for step in range(4):
        tj.scatter_add(film, x, ad.UInt(step, 9))
        tj.eval(film)
        addresses.add(film._node.data.address)
    tj.backward(film)
    assert (len(addresses), list(x.grad)) == (1, [4, 4])


def test_a_loss_and_its_gradient_share_a_kernel(launches):
    texture, index = inputs(np.arange(30)), ad.UInt(np.arange(100) % 10)
    loss = tj.mean(tj.squared_norm(tj.gather(ad.Array3f, texture, index)))
    tj.backward(loss)
    tj.eval(texture.grad)
    assert [entry["size"] for entry in launches()].count(100) == 1
    assert loss[0] == pytest.approx((np.arange(30) ** 2).sum() / 10)
    assert not launches()


@pytest.mark.only("cpu")
def test_a_chain_may_be_deeper_than_pythons_stack():
    x, depth = inputs([1, 2]), sys.getrecursionlimit() + 100
    y = x
    for _ in range(depth):
        y = y + x
    tj.forward(x, ADFlag.ClearVertices)
    assert list(y.grad) == [depth + 1] * 2
    tj.backward(y)
    assert list(x.grad) == [depth + 1] * 2
    for _ in range(20 * depth):
        y = y + x
    last = weakref.ref(y._node)
    del y
    assert last() is None


def test_assigning_to_a_whole_array_drops_its_old_derivative():
    table = ad.Float(0, 0)
    for scale in (1, 2, 3):
        x = ad.Float(scale, 2 * scale)
        tj.enable_grad(x)
        table[:] = x
        tj.backward(table * table)
        assert list(x.grad) == [2 * scale, 4 * scale]
