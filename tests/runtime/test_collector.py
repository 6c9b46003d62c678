"""A pending graph does not set off Python's cycle collector, whose settings stay the user's."""

import gc
import weakref

import pytest

import tracejit as tj
from tracejit.auto.ad import Float

pytestmark = pytest.mark.only("cpu")


@pytest.fixture(autouse=True)
def thresholds():
    tj.eval(Float(1, 2) + 1)
    before = gc.get_threshold()
    gc.set_threshold(700, 9, 8)
    yield
    gc.set_threshold(*before)


def chain(length):
    tj.enable_grad(x := Float(1, 2))
    for _ in range(length):
        x = x * 1.0
    return x


def collections():
    return sum(x["collections"] for x in gc.get_stats())


def test_tracing_makes_room_and_evaluating_gives_it_back():
    before = collections()
    x = chain(3000)
    assert collections() - before < 4
    tj.eval(x)
    assert gc.get_threshold() == (700, 9, 8)


@pytest.mark.parametrize("threshold", [0, 123])
def test_a_threshold_that_is_set_meanwhile_stands(threshold):
    x = chain(300)
    gc.set_threshold(threshold)
    tj.eval(x, chain(300))
    assert gc.get_threshold() == (threshold, 9, 8)


def test_other_garbage_is_still_collected():
    class Loop:
        def __init__(self):
            self.itself = self

    x, first = Float(1, 2), weakref.ref(Loop())
    for _ in range(1000):
        x = x * 1.0
        for _ in range(50):
            Loop()
    assert first() is None
