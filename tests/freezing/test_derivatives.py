"""Gradients and optimiser steps inside frozen functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit as tj
from tests.support.differences import inputs
from tracejit import functional, opt
from tracejit.auto.ad import Float, UInt


def test_gradients_add_up_and_go_on_outside():
    @tj.freeze
    def accumulate(table, index):
        loss = tj.sum(tj.gather(Float, table, index))
        tj.backward(loss)
        return loss

    x = inputs([1, 2, 3])
    for step in range(3):
        assert accumulate(x * x, UInt(step, 2))[0] == (step + 1) ** 2 + 9
    assert (list(x.grad), accumulate.n_recordings) == ([2, 4, 24], 1)
    for _ in range(3):
        accumulate(x, UInt(0, 0))
    assert list(x.grad) == [8, 4, 24]


def test_tracking_that_is_turned_on_and_off_inside():
    @tj.freeze
    def descend(x, y):
        tj.enable_grad(x)
        tj.backward(x * x * y)
        tj.disable_grad(y)

    for n in range(3):
        x, y = Float(n, 2), inputs([3, 4])
        kept = Float(y)
        descend(x, y)
        assert (list(x.grad), list(kept.grad), tj.grad_enabled(y)) == (
            [6 * n, 16],
            [n * n, 4],
            False,
        )


def test_suspension_is_part_of_the_call():
    run = tj.freeze(lambda a, b: tj.backward(a * b))
    for suspended, expected in ((0, [0, 2]), (1, [3, 0]), (0, [0, 2])):
        pair = inputs([2, 2], [3, 3])
        with tj.suspend_grad(pair[suspended]):
            run(*pair)
        assert [x.grad[0] for x in pair] == expected


def test_no_derivative_is_silently_lost_at_the_boundary():
    x = inputs([1, 2])

    def with_a_new_input(x):
        tj.enable_grad(w := Float(3))
        return w, w * x

    with pytest.raises(NotImplementedError, match="inside the function"):
        tj.backward(tj.freeze(with_a_new_input)(x)[1])
    y, x.grad = x * 3, 1
    with pytest.warns(RuntimeWarning, match="a forward pass"):
        assert list(tj.freeze(lambda y: tj.forward_to(y * 2))(y)) == [6, 6]


def test_passes_go_through_it_from_outside_at_any_size():
    def step(x, k):
        total = tj.zeros(Float, tj.width(x))
        tj.scatter_add(total, x * x * k, tj.arange(UInt, tj.width(x)))
        return total, tj.sum(x), x

    frozen = tj.freeze(step)
    for size in (2, 3, 3, 3, 3, 3, 70):
        x, k = inputs(list(range(size)), [0.5])
        y = x
        for _ in range(3):
            y, total, same = frozen(x * 1, k)
        tj.backward(y + total + same, tj.ADFlag.ClearVertices)
        assert list(x.grad) == [n + size + 1 for n in range(size)]
        assert k.grad[0] == sum(n * n for n in range(size))
        tj.clear_grad((x, k))
        tj.forward(k)
        assert list(y.grad) == [n * n for n in range(size)]
    assert frozen.n_recordings == 1


def test_functional_gradients_through_a_loop():
    def power(x):
        state = (UInt(0), x)
        return tj.sum(tj.while_loop(state, lambda i, _: i < 2, lambda i, y: (i + 1, y * x))[1])

    slope = tj.freeze(functional.grad(power))
    assert [list(slope(Float(range(n))))[-1] for n in (2, 3, 4)] == [3, 12, 27]
    assert slope.n_recordings == 1


@pytest.mark.parametrize("kind", [opt.SGD, opt.Adam])
def test_optimiser_steps(kind):
    def step(optimiser, target):
        loss = tj.mean(tj.square(optimiser["x"] - target))
        tj.backward(loss)
        optimiser.step()
        optimiser["x"] = tj.clip(optimiser["x"], 0, 1.5)
        return loss

    def run(function):
        optimiser, losses = kind(0.1, {"x": Float(0, 1, 1)}), []
        for number in range(12):
            optimiser.set_learning_rate(0.3 / (1 + number))
            losses.append(function(optimiser, Float(1, 2, number))[0])
        return np.array([*losses, *optimiser["x"]])

    frozen = tj.freeze(step)
    assert_allclose(run(frozen), run(step), 1e-5)
    assert frozen.n_recordings == 1
