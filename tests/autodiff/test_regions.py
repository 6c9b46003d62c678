"""Derivatives of loops and branches, and passes inside them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
from tests.support.bodies import both_modes
from tests.support.differences import check, inputs
from tracejit import functional
from tracejit._transforms.autodiff import checkpoints
from tracejit._transforms.control.closing import Body
from tracejit.auto import ad

FALLS_BACK = "runs as with mode='evaluated'"


def iterate(counts, step, value, **options):
    def body(i, x):
        return i + 1, step(i, x)

    return tj.while_loop((ad.UInt(0), value), lambda i, _: i < counts, body, **options)[1]


def repeat(counts, action, **options):
    iterate(counts, lambda i, _: action(i) and None, None, **options)


def when(mask, action, **options):
    tj.if_stmt((), mask, lambda: action() and None, lambda: None, **options)


@pytest.mark.parametrize(
    "digits", [checkpoints._AMPLE, checkpoints._USUAL, (2, 2), (1, 1)], ids=str
)
def test_any_number_of_turns(digits, monkeypatch):
    """The small digits run out, and lanes start again from their first state."""
    monkeypatch.setattr(checkpoints, "_USUAL", digits)
    monkeypatch.setattr(checkpoints, "_AMPLE", digits)
    counts = np.array([0, 1, 2, 15, 16, 17, 31, 32, 33, 64, 255, 256, 257, 300])
    counts = np.append(counts, [4097, 70_001] if digits[0] >= 4 else [])[::-1].astype(int)
    x, rate = inputs(np.full(len(counts), 0.5), np.full(len(counts), 0.01), cls=ad.Float64)
    tj.backward(iterate(ad.UInt(counts), lambda i, y: y / (1 + rate * y), x))
    denominator = (1 + counts * 0.01 * 0.5) ** 2
    assert_allclose([x.grad, rate.grad], [1 / denominator, -counts * 0.25 / denominator], 1e-9)


@pytest.mark.only("cpu")
def test_nested_loops_are_not_traced_exponentially_often(monkeypatch):
    def nested(depth, x):
        return iterate(ad.UInt(1, 2), lambda i, y: nested(depth - 1, y), x) if depth else x * 1.001

    x, closed, close = inputs([1.0, 1.0], cls=ad.Float64), [], Body.close
    y = nested(9, x)
    monkeypatch.setattr(Body, "close", lambda *args: closed.append(1) or close(*args))
    tj.backward(y)
    assert_allclose(x.grad, [1.001, 1.001**512])
    assert len(closed) < 3 * 9**2


def test_a_loop_that_only_sums_keeps_no_trajectory():
    def kernel(step):
        table = inputs([1, 2, 3])
        total = iterate(
            ad.UInt(2, 3), lambda i, y: step(y, tj.gather(ad.Float, table, i)), ad.Float(1)
        )
        tj.backward(total)
        return tj.kernel_source(table.grad), list(table.grad)

    def nested(y, x):
        return tj.if_stmt((y,), x > 1, lambda y: iterate(2, lambda i, y: y + x * x, y), lambda y: y)

    (summed, first), (general, second) = kernel(nested), kernel(lambda y, x: y * x)
    assert (first, second) == ([0, 16, 12], [8, 4, 2])
    assert "while_loop_again" in general
    assert "while_loop_again" not in summed


def test_state_that_only_gains_derivatives_in_later_turns():
    x = inputs(3)
    first = (ad.Float(0), ad.Float(0), ad.Float(0), ad.Float(1))
    a, b, c, plain = iterate(3, lambda i, s: (x * x, s[0] * x, s[1] * 2, s[3] * 2), first)
    assert [tj.grad_enabled(y) for y in (a, b, c, plain)] == [True, True, True, False]
    tj.backward(c)
    assert list(x.grad) == [54]


def test_a_body_is_never_called_again():
    x, factor, calls = inputs(2), [3], []
    y = iterate(2, lambda i, y: calls.append(i) or y * x * factor[0], ad.Float(1))
    factor[0], count = 100, len(calls)
    tj.backward(y)
    assert (list(x.grad), len(calls)) == ([36], count)


@both_modes
def test_what_a_body_detaches_stays_detached(mode):
    def step(i, y):
        with tj.suspend_grad(x):
            half = y * x
        return tj.replace_grad(half * tj.detach(x), 10 * y + x) + half

    x = inputs([2, 2])
    y = iterate(ad.UInt(1, 2), step, ad.Float(1), mode=mode)
    tj.forward(x, tj.ADFlag.ClearVertices)
    assert (list(y), list(y.grad)) == ([6, 36], [1, 13])
    tj.backward(y)
    assert list(x.grad) == [1, 13]


def test_the_last_plain_write_wins_though_the_values_are_equal():
    x, old = inputs([0, 0], [5, 5, 5])
    film, lane = ad.Float(old), ad.UInt(0, 1)
    repeat(ad.UInt(2, 3), lambda i: tj.scatter(film, x * ad.Float(i + 1), lane))
    tj.forward(x, tj.ADFlag.ClearVertices)
    assert list(film.grad) == [2, 3, 0]
    tj.backward(film)
    assert (list(x.grad), list(old.grad)) == ([2, 3], [0, 0, 1])


def test_rows_and_ties_and_zeros_in_a_loop():
    x, extremes, products = inputs([0, 2]), tj.zeros(ad.Float, 2), tj.ones(ad.Float, 1)

    def write(i):
        tj.scatter_reduce(tj.ReduceOp.Max, extremes, ad.Array2f(x, 3 * x), 0)
        tj.scatter_reduce(tj.ReduceOp.Mul, products, x, 0)

    repeat(ad.UInt(1, 2), write)
    tj.backward((extremes, products))
    assert list(x.grad) == [4, 4]


def test_an_inner_loop_with_a_stack_of_its_own():
    def searched(i, y):
        stack = tj.alloc_local(ad.UInt, 64, ad.UInt(0))
        repeat(i + 1, lambda k: stack.write(k + 2, k))
        return tj.sin(y) * ad.Float64(stack[i])

    def eager(x):
        return np.sin(np.sin(x) * 2) * 3

    check(lambda x: iterate(2, searched, x), eager, [[0.3, 0.8]])


def test_second_derivatives():
    def eager(x, a):
        for _ in range(6):
            x = np.sin(x) * a
        return x

    check(lambda x, a: iterate(6, lambda i, y: tj.sin(y) * a, x), eager, [[0.3, 0.8], [1.2]], 2)


def test_a_second_derivative_of_a_plain_scatter_needs_an_evaluated_loop():
    def loss(x, mode):
        film = tj.zeros(ad.Float, 2)
        repeat(2, lambda i: tj.scatter(film, x * x, i), mode=mode)
        return tj.sum(film)

    curvature = functional.grad(functional.grad(loss))
    with pytest.raises(RuntimeError, match="an evaluated one"):
        curvature(ad.Float(3), "symbolic")
    assert list(curvature(ad.Float(3), "evaluated")) == [4]


def test_what_cannot_be_replayed_is_evaluated():
    x, count, out = inputs([1, 2]), tj.zeros(ad.UInt, 1), tj.zeros(ad.Float, 3)
    with pytest.warns(RuntimeWarning, match=FALLS_BACK):
        repeat(
            ad.UInt(1, 2), lambda i: tj.scatter(out, x * x, tj.scatter_inc(count, ad.UInt(0, 0)))
        )
    tj.backward(out * out)
    assert (list(count), list(x.grad)) == ([3], [4, 64])


def test_printing_changes_nothing_and_happens_once(capsys):
    x = inputs(2)
    tj.backward(iterate(2, lambda i, y: tj.print("{}", y) or y * x, x))
    assert list(x.grad) == [12]
    assert capsys.readouterr().out == "[2, 4]\n"


@both_modes
def test_backward_inside_a_loop_reaches_parameters_outside(mode):
    scale, table, lanes = inputs(2, [1, 2, 3], [5, 7])
    squares = table * table

    def replay(i):
        with tj.resume_grad():
            y = tj.gather(ad.Float, squares * 2, i) * (scale * 3) + lanes * scale
            when(i != 1, lambda: tj.backward(y), mode=mode)

    with tj.suspend_grad():
        repeat(ad.UInt(3, 1), replay, mode=mode)
    assert list(table.grad) == [48, 0, 72]
    assert (list(scale.grad), list(lanes.grad)) == ([6 * 11 + 17], [4, 2])


def test_path_replay_is_one_kernel(launches):
    texture = inputs(np.linspace(0.5, 1, 8))
    counts, lane = ad.UInt(3, 1, 5), ad.UInt(0, 1, 2)

    def albedo(i):
        return tj.gather(ad.Float, texture, (lane + 3 * i) % 8)

    radiance = iterate(counts, lambda i, y: y * albedo(i), ad.Float(1))
    tj.backward(radiance)
    expected = texture.grad.numpy()
    tj.clear_grad(texture)
    launches()
    repeat(counts, lambda i: tj.backward(tj.detach(radiance) * tj.relative_grad(albedo(i))))
    assert_allclose(texture.grad.numpy(), expected, 1e-5)
    assert len(launches()) <= 2  # The first pass, perhaps, and the replay.


@both_modes
def test_each_lane_has_its_own_derivative_inside_a_body(mode):
    def newton(i, x):
        slope = functional.vjp(lambda x: x * x, x)[1](1)[0]
        y = ad.Float(x)
        tj.enable_grad(y)
        tj.backward(y * y)
        return x - (x * x - ad.Float(2, 9)) / ((slope + y.grad) / 2)

    assert_allclose(iterate(6, newton, ad.Float(1, 1), mode=mode), [2**0.5, 3], 1e-6)


def test_a_pass_inside_never_drops_earlier_iterations():
    def step(i, y):
        y = y * x
        tj.backward(y)
        return y

    x = inputs(2)
    with pytest.warns(RuntimeWarning, match="earlier iterations"):
        iterate(3, step, ad.Float(1))
    assert list(x.grad) == [1 + 4 + 12]


def test_an_exception_in_a_body_leaves_the_gradient_as_it_was():
    def failing(i):
        tj.backward(x * ad.Float(i))
        raise KeyError

    x = inputs([1, 2])
    x.grad = 5
    with pytest.raises(KeyError):
        repeat(2, failing)
    assert list(x.grad) == [5, 5]


@pytest.mark.parametrize("looks_first", [True, False])
def test_a_costly_loop_is_not_repeated(launches, looks_first):
    table = inputs([1, 2, 3])
    found = iterate(ad.UInt(5, 9), lambda i, y: y * 7 + i, ad.UInt(1), label="costly")
    loss = tj.sum(tj.gather(ad.Float, table, found % 3) * tj.sqrt(ad.Float(found)))
    del found
    if looks_first:
        tj.eval(loss)
    tj.backward(loss * loss)
    tj.eval(table.grad)
    assert sum("costly" in entry["ir"].getvalue() for entry in launches()) == 1


@pytest.mark.only("cpu", "gpu")
def test_an_evaluated_loop_gives_the_same_few_kernels(launches):
    x = inputs([2, 3])
    y = iterate(30, lambda i, y: (y + x / y) / 2, ad.Float(1, 1), mode="evaluated")
    launches()
    tj.backward(y)
    assert_allclose(x.grad, 0.5 / np.sqrt([2, 3]), 1e-6)
    history = launches()
    assert len(history) >= 30
    assert len({entry["hash"] for entry in history}) <= 6


def test_a_gradient_by_a_whole_array_cannot_be_for_each_lane():
    table = ad.Float(1, 2, 3)
    with pytest.raises(RuntimeError, match="Use backward"):
        repeat(ad.UInt(1, 2), lambda i: functional.grad(lambda t: tj.gather(ad.Float, t, i))(table))
    assert_array_equal(table, [1, 2, 3])


@pytest.mark.parametrize("hint", [None, -1, 2, 50])
def test_state_that_is_squared_in_place_whatever_the_hint(hint):
    def square(i, y):
        y *= y
        return y

    x = inputs([3, 3, 2])
    tj.backward(iterate(ad.UInt(0, 1, 3), square, ad.Float(x), max_iterations=hint))
    assert list(x.grad) == [1, 2 * 3, 8 * 2**7]


@pytest.mark.parametrize("outer", ["loop", "branch"])
@pytest.mark.parametrize(
    "prepare", [lambda a: a, lambda a: 1 * a, lambda a: iterate(1, lambda i, a: a * 1, a)]
)
def test_an_inner_loop_reads_its_first_state_through_a_closure(outer, prepare):
    def cube(a):
        a = prepare(a)
        return iterate(ad.UInt(2, 2), lambda i, power: power * a, a)

    def traced(x):
        if outer == "loop":
            return iterate(ad.UInt(1, 1), lambda i, a: cube(a), x)
        return tj.if_stmt((x,), ad.Bool(True, True), cube, lambda a: a)

    check(traced, lambda x: x**3, [[0.5, 2]])
