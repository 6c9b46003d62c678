"""The mapping, learning rates, errors, and what a step costs."""

import gc
import sys

import numpy as np
import pytest

import tracejit as tj
from tracejit import auto
from tracejit._ops.flat.tracking import tape
from tracejit.auto.ad import Array3f, Bool, Float, TensorXf, UInt32
from tracejit.opt import SGD, Adam, AdamW, GradScaler, Muon, Optimizer, RMSProp
from tracejit.runtime import allocator


def descend(opt, **options):
    """Every element's gradient is 1."""
    for value in opt.values():
        tj.backward(value * 1.0)
    opt.step(**options)


def test_it_is_a_mapping_that_owns_copies():
    x = Float(1, 2)
    opt = SGD(1, {"x": x})
    opt.update({"y": Float(3)}, z=Array3f(1, x, 3))
    assert list(opt) == ["x", "y", "z"] and "y" in opt and opt.get("w") is None
    assert not tj.grad_enabled(x) and all(map(tj.grad_enabled, opt.values()))
    del opt["y"]
    before = opt["x"]
    descend(opt)
    assert list(x) == list(before) == [1, 2] and list(opt["x"]) == [0, 1]
    assert len(opt) == 2 and list(opt["x"].grad) == [0, 0] and list(opt["z"].y) == [0, 1]
    assert "'x': (2,)" in repr(opt) and "momentum=0.0" in repr(opt)


def test_moments_outlive_an_assignment_but_not_a_new_shape_or_a_reset():
    opt = SGD(1, {"x": tj.zeros(TensorXf, (2, 3))}, momentum=0.5)
    for shape, resets, wanted in [((2, 3), 0, 1), ((2, 3), 0, 1.5), ((3, 2), 0, 1), ((3, 2), 1, 1)]:
        opt["x"] = tj.zeros(TensorXf, shape)
        if resets:
            opt.reset("x")
        descend(opt)
        assert np.array_equal(opt["x"], np.full(shape, -wanted))
        assert np.array_equal(opt.state["x"].moments[1], np.full(shape, wanted))


def test_a_change_in_place_is_an_assignment():
    opt = SGD(1, {"x": Float(1, 2)})
    opt["x"][0] = 5
    tj.backward(opt["x"] * 2)
    with tj.suspend_grad():
        opt["x"][1] = 7
        opt.step()
    assert list(opt["x"]) == [3, 5] and tj.grad_enabled(opt["x"])


def test_learning_rates():
    opt = SGD(1, {"a": Float(0, 0), "b": Float(0, 0), "c": tj.zeros(Array3f, 2)})
    opt.set_learning_rate({"b": Float(2, 3)}, c=Array3f(1, 2, 3))
    opt.set_learning_rate(0.5)
    descend(opt)
    assert list(opt["a"]) == [-0.5, -0.5] and list(opt["b"]) == [-2, -3]
    assert opt["c"].numpy().tolist() == [[-1, -1], [-2, -2], [-3, -3]]
    opt.set_learning_rate(b=None)
    assert opt.learning_rate() == 0.5 and opt.learning_rate("b") is None
    descend(opt)
    assert list(opt["b"]) == [-2.5, -3.5]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda opt: opt["w"], KeyError, r"no parameter 'w', only \['x', 'y'\]"),
        (lambda opt: opt.reset("w"), KeyError, "reset"),
        (lambda opt: opt.update(x=Float(7), y=UInt32(1)), TypeError, "'y' is a .*UInt"),
        (lambda opt: opt.update(x=auto.Float(1)), TypeError, "`ad` module"),
        (lambda opt: opt.update(x=1.0), TypeError, "can have no gradient"),
        (lambda opt: opt.update(x=Float()), ValueError, "nothing to optimise"),
        (lambda opt: opt.update(Float(1)), TypeError, "mapping"),
        (lambda opt: opt.set_learning_rate(5, x=9, w=1), KeyError, "'w'"),
        (lambda opt: opt.set_learning_rate(np.nan), ValueError, "finite"),
        (lambda opt: opt.set_learning_rate("1"), TypeError, "a str"),
        (lambda opt: opt.step(grad_scale=Float(1, 2)), ValueError, "does not suit 'y'"),
        (lambda opt: opt.step(active=Bool(True, False)), ValueError, "2 elements"),
        (lambda opt: opt.step(active=Float(1)), TypeError, "a bool"),
        (lambda opt: SGD(1, nesterov=True), ValueError, "momentum is 0"),
        (lambda opt: RMSProp(1, alpha=1), ValueError, "alpha is 1.*below 1"),
        (lambda opt: AdamW(1, beta_2=-1), ValueError, r"AdamW\(\): beta_2"),
        (lambda opt: Muon(1, opt), TypeError, "two axes"),
        (lambda opt: Optimizer(1, opt).step(), NotImplementedError, "no update rule"),
        (lambda opt: GradScaler(0), ValueError, "init_scale"),
        (lambda opt: GradScaler().scale(1.0), TypeError, "array of floats"),
    ],
)
def test_misuse_is_explained_and_loses_nothing(misuse, error, words):
    opt = SGD(1, {"x": Float(1, 2), "y": Float(1, 2, 3)})
    opt["x"].grad = 1
    with pytest.raises(error, match=words):
        misuse(opt)
    opt.step()
    assert list(opt["x"]) == [0, 1]


@pytest.mark.parametrize("rule", [SGD, RMSProp, Adam, AdamW])
def test_gradients_and_updates_are_one_kernel_that_is_compiled_once(rule, launches):
    opt = rule(0.1, {"x": Float(np.arange(12)), "y": Array3f(np.ones((3, 12)))})
    for step in range(3):
        opt.set_learning_rate(0.1 / (1 + step))
        tj.backward(tj.sum(tj.square(opt["x"] - opt["y"])))
        opt.step()
    assert [kernel["cache_hit"] for kernel in launches()] == [False, True, True]


def test_a_deferred_step_shares_its_kernel_with_a_clip(launches):
    opt = Adam(1, {"x": Float(0.5, 3), "y": Float(4, 0)})
    descend(opt, eval=False)
    opt.update({key: tj.maximum(value, 0) for key, value in opt.items()})
    tj.eval()
    assert len(launches()) == 1
    np.testing.assert_allclose([opt["x"], opt["y"]], [[0, 2], [3, 0]], 1e-6)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize(("is_scaled", "steps"), [(False, 2000), (True, 500)])
def test_a_long_run_compiles_nothing_and_does_not_grow(is_scaled, steps, launches, monkeypatch):
    target = np.linspace(-1, 1, 50)
    opt, scaler, wanted = Adam(1, {"x": tj.zeros(Float, 50)}), GradScaler(), Float(target)

    def run(first, last):
        for step in range(first, last):
            opt.set_learning_rate(0.1 * 0.01 ** (step / steps))
            loss = tj.square(opt["x"] - wanted)
            tj.backward(scaler.scale(loss) if is_scaled else loss)
            scaler.step(opt) if is_scaled else opt.step()
            history = launches()
            assert step < 3 or (history and all(kernel["cache_hit"] for kernel in history))
        gc.collect()
        tape.trim()  # It drops its dead entries in batches.
        return sys.getallocatedblocks()

    early, growth = run(0, 10), []
    monkeypatch.setattr(allocator, "note_growth", growth.append)
    late = run(10, steps)
    assert not growth and late - early < steps // 4
    np.testing.assert_allclose(opt["x"], target, atol=1e-3)
