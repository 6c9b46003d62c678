"""A pickled optimiser carries on exactly where it was."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto.ad import Array2f, Float, Float16, TensorXf
from tracejit.opt import AdamW, GradScaler, parameter

SAMPLE = Path(__file__).with_name("version_1.pickle")  # Of `started()`. Never write it again.


def differentiate(opt, scaler):
    for value in opt.values():
        tj.backward(scaler.scale(value * value))


def started():
    """Two steps on, with the gradients of the third."""
    params = {
        "half": Float16(1, 2),
        "vector": Array2f([1, 2], [3, 4]),
        "tensor": TensorXf([[1], [-2]]),
        "numpy": xp.asarray([1, 3], dtype="float32"),
    }
    opt, scaler = AdamW(0.01, params, beta_1=0.5, amsgrad=True), GradScaler(8, growth_interval=2)
    opt.set_learning_rate(vector=0.3, tensor=Float(0.2))
    for _ in range(2):
        differentiate(opt, scaler)
        scaler.step(opt)
    differentiate(opt, scaler)
    return opt, scaler


def finished(opt, scaler):
    scaler.step(opt)
    differentiate(opt, scaler)
    scaler.step(opt)
    values = [np.ravel(state.value) for state in opt.state.values()]
    return np.concatenate([*values, scaler.scale_factor.numpy()])


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_copy_takes_the_same_steps(clone):
    original = started()
    twin = clone(original)
    assert repr(twin[0]) == repr(original[0])
    assert list(map(type, twin[0].values())) == list(map(type, original[0].values()))
    assert np.array_equal(finished(*twin), finished(*original))


@pytest.mark.only("cpu")
def test_the_stored_sample_still_loads():
    np.testing.assert_allclose(
        finished(*pickle.loads(SAMPLE.read_bytes())), finished(*started()), 1e-5
    )
    assert b"tracejit.opt." not in SAMPLE.read_bytes()


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parameter, "VERSION", 2)
        data = pickle.dumps(AdamW(1))
    with pytest.raises(pickle.UnpicklingError, match=r"version 2 of the format.* reads version 1"):
        pickle.loads(data)
