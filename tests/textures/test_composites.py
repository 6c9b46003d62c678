"""A lookup is one node, and yet as lazy as the operations that it stands for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto.ad import Array1f, Array1i, Float, TensorXf, Texture1f
from tracejit.runtime import caches
from tracejit.runtime.walk import Walk

TEXELS = np.array([1.0, 3, 4, 10], np.float32)
CENTRES = (np.arange(4) + 0.5) / 4


def texture():
    return Texture1f(TensorXf(TEXELS[:, None]))


def test_a_lookup_is_one_node():
    value = texture().eval_cubic(Array1f(Float(CENTRES)))[0]
    walk = Walk([value._node])
    walk.forget()
    assert sum(bool(node.operands) for node in walk.nodes) == 2


def test_results_with_names_are_not_stored_and_can_be_read_later(launches):
    position = Float(np.linspace(0, 1, 9))
    first, second = Texture1f(TensorXf(np.stack([TEXELS, -TEXELS], 1))).eval(Array1f(position))
    want = np.interp(np.linspace(0, 1, 9), CENTRES, TEXELS)
    assert_allclose(tj.sum(first)[0], want.sum(), 1e-6)
    assert [x["output_count"] for x in launches()] == [1]
    assert_allclose([first, second], [want, -want], 1e-6)


def test_a_lookup_keeps_the_texels_that_it_saw():
    grid = Texture1f([4], 1, writable=True)
    grid.set_value(Float(TEXELS))
    seen = []
    for step in range(6):
        seen.append(grid.eval(Array1f(Float(CENTRES)))[0])
        total = tj.sum(seen[-1])
        grid.write(Array1i(0), [Float(20 + step)])
        tj.eval(total, grid.value())
    assert [x[0] for x in seen] == [1, 20, 21, 22, 23, 24]


def test_sizes_may_keep_changing(launches):
    grid = texture()
    for size in range(2, 60):
        positions = np.linspace(0, 1, size)
        found = grid.eval(Array1f(Float(positions)))[0]
        assert_allclose(found, np.interp(positions, CENTRES, TEXELS), 1e-6)
    assert len({x["hash"] for x in launches()}) <= 2


def test_a_moving_slice_is_planned_once(monkeypatch):
    grid, positions = texture(), np.linspace(0, 1, 40, dtype=np.float32)
    whole, expansions, expanded = xp.asarray(Float(positions)), [], caches.expanded
    monkeypatch.setattr(caches, "expanded", lambda x: expansions.append(1) or expanded(x))
    for start in range(1, 9):
        found = grid.eval(Array1f(Float(whole[start : start + 7])))[0]
        assert_allclose(found, np.interp(positions[start : start + 7], CENTRES, TEXELS), 1e-6)
    assert len(expansions) == 1


@pytest.mark.parametrize("steps", [1, 4])
def test_derivatives_by_texels_and_positions(steps):
    for _ in range(steps):
        tj.enable_grad(texels := TensorXf(TEXELS[:, None]), position := Float(0.25, 0.75))
        grid = Texture1f(texels)
        tj.backward(grid.eval(Array1f(position))[0] + grid.eval(Array1f(1.25 - position))[0])
    assert_array_equal(texels.grad.array, [0.5, 1, 1, 1.5])
    assert_array_equal(position.grad, [8, 24 - 4])


def test_random_draws_do_not_depend_on_being_one_node():
    drawn = []
    for is_debugging in (False, True):
        with tj.scoped_set_flag(tj.JitFlag.Debug, is_debugging):
            rng = tj.rng(7)
            drawn.append([rng.random(Float, 5).numpy() for _ in range(3)])
    assert_array_equal(*drawn)
