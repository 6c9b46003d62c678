"""Small launches that keep repeating run in one native call. Nothing else may change."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit as tj
from tracejit.auto import Float, UInt32
from tracejit.runtime.launches import Launch

pytestmark = pytest.mark.only("cpu")
INDEX = np.array([3, 0, 0, 2, 1, 4])


def relax(x, index, k, stages=None):
    for _ in range(5):
        total = tj.zeros(Float, 6)
        tj.scatter_add(total, tj.gather(Float, x, index) * k, index)
        tj.scatter_add(total, 1, UInt32(5))
        x = total / tj.sum(total) + x
        if stages is not None:
            stages.append(total)
    return x


def by_hand(x, k):
    for _ in range(5):
        total = np.bincount(INDEX, x[INDEX] * k, 6) + (np.arange(6) == 5)
        x = total / total.sum() + x
    return x, total


@pytest.fixture
def stepwise(monkeypatch):
    found, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda *args: found.append(1) or run(*args))
    return found


@pytest.mark.parametrize("wrap", [lambda f: f, tj.freeze])
def test_new_arrays_and_no_python_between_launches(stepwise, wrap):
    function = wrap(relax)
    for step in range(12):
        x = np.arange(6.0) + step
        stepwise.clear()
        assert_allclose(function(Float(x), UInt32(INDEX), 2).numpy(), by_hand(x, 2)[0], 1e-5)
    assert not stepwise


def test_a_number_may_start_to_change():
    x = np.arange(6.0)
    for k in [2] * 6 + list(range(3, 12)):
        assert_allclose(relax(Float(x), UInt32(INDEX), k).numpy(), by_hand(x, k)[0], 1e-5)


def test_what_has_a_name_is_kept(stepwise):
    x = np.arange(6.0)
    for _ in range(8):
        tj.eval(relax(Float(x), UInt32(INDEX), 2, stages := []))
    stepwise.clear()
    assert_allclose(stages[-1].numpy(), by_hand(x, 2)[1], 1e-5)
    assert not stepwise


@pytest.mark.parametrize("wrap", [lambda f: f, tj.freeze])
def test_a_bad_index_is_reported_and_the_next_call_works(wrap):
    function, x = wrap(relax), np.arange(6.0)
    for _ in range(2):
        for _ in range(12):
            assert_allclose(function(Float(x), UInt32(INDEX), 2).numpy(), by_hand(x, 2)[0], 1e-5)
        with pytest.raises(IndexError, match=r"index 6 .*test_sequences\.py"):
            function(Float(x), UInt32(INDEX + 2), 2).numpy()
