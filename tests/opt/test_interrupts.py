"""An optimiser changes all of its parameters or none, wherever Ctrl-C or an error strikes."""

import numpy as np
import pytest

import tracejit as tj
from tests.support.interrupts import interrupt
from tracejit._ops.flat import tracking
from tracejit.auto.ad import Float, UInt32
from tracejit.opt import SGD, GradScaler

pytestmark = pytest.mark.only("cpu")
LAST, SPREAD = 70, 30  # A change is committed at the end. Before that, a sample of moments will do.


def started():
    """After one step, with the gradients of a second."""
    opt = SGD(1, {"a": Float(0, 0), "b": Float(0, 0, 0)}, momentum=0.5)
    scaler = GradScaler(2, growth_interval=0)
    for is_first in (True, False):
        tj.set_grad(dict(opt), 2)
        if is_first:
            opt.step()
    return opt, scaler


def summary(opt, scaler):
    """For each name: the value, the gradient, the count and the velocity. Then the scale."""
    gradients = {key: x.inputs[0].grad[0] for key, x in opt._parameters.items()}
    rows = [
        (x.value[0], gradients[key], int(x.moments[0]), x.moments[1][0], x.learning_rate)
        for key, x in opt.state.items()
    ]
    return rows, float(scaler.scale_factor)


BEFORE = [(-2, 2, 1, 2, None)] * 2, 2
CHANGES = {
    "step": (lambda opt, _: opt.step(), [(-5, 0, 2, 3, None)] * 2, 2),
    "deferred": (lambda opt, _: opt.step(eval=False), [(-5, 0, 2, 3, None)] * 2, 2),
    "scaled": (lambda opt, scaler: scaler.step(opt), [(-4, 0, 2, 2, None)] * 2, 4),
    "update": (
        lambda opt, _: opt.update(a=Float(7, 7), b=Float(7), c=Float(7)),
        [(7, 0, 1, 2, None), (7, 0, 0, 0, None), (7, 0, 0, 0, None)],
        2,
    ),
    "reset": (lambda opt, _: opt.reset(), [(-2, 2, 0, 0, None)] * 2, 2),
    "rates": (lambda opt, _: opt.set_learning_rate(a=3, b=3), [(-2, 2, 1, 2, 3)] * 2, 2),
}


def moments_of(change, prepare):
    for _ in range(6):  # Until nothing more is compiled or cached.
        things = prepare()
        count = interrupt(lambda: change(*things))  # noqa: B023
    return sorted({*range(0, count, count // SPREAD + 1), *range(max(count - LAST, 0), count)})


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_all_or_nothing(name):
    change, *after = CHANGES[name]
    outcomes = []
    for at in moments_of(change, started):
        things = started()
        interrupt(lambda: change(*things), at)  # noqa: B023
        assert tracking.is_on()
        outcomes.append(summary(*things))
        assert outcomes[-1] in (BEFORE, tuple(after)), at
    assert outcomes[0] == BEFORE and outcomes[-1] == tuple(after)


def test_a_parameter_that_was_changed_in_place_keeps_its_gradient():
    def changed():
        opt, _ = started()
        for x in opt.values():
            x += 1
        return [opt]

    for at in moments_of(SGD.step, changed):
        (opt,) = changed()
        interrupt(opt.step, at)
        if opt._parameters["a"].count == 1:
            opt.step()
        assert [x[0] for x in opt.values()] == [-4, -4], at


@pytest.mark.parametrize("name", ["step", "scaled"])
def test_a_spoiled_gradient_moves_nothing(name):
    change, *after = CHANGES[name]
    opt, scaler = started()
    tj.backward(tj.gather(Float, opt["b"], UInt32(0, 9)))
    for _ in range(2):
        with pytest.raises(IndexError, match="index 9"):
            change(opt, scaler)
    np.testing.assert_array_equal(opt["b"], [-2] * 3)
    tj.set_grad(opt["b"], 2)
    assert summary(opt, scaler) == BEFORE
    change(opt, scaler)
    assert summary(opt, scaler) == tuple(after)
