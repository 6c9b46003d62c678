"""Programs that are too large for one kernel, and loops over lists that their lanes share."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
from tracejit.auto.ad import Array3f, Float, Float64, UInt32
from tracejit.runtime import walk


@pytest.mark.only("cpu")
def test_a_long_chain_is_cut_into_pieces_that_share_their_code(launches):
    x, want = UInt32(np.arange(9)), np.arange(9, dtype=np.uint32)
    for step in range(4000):
        x, want = (x * 3 + step) ^ (x >> 2), (want * 3 + step) ^ (want >> 2)
    assert_array_equal(x, want)
    history = launches()
    assert max(x["operation_count"] for x in history) < 3000
    assert len({x["hash"] for x in history}) <= len(history) / 3


def test_very_many_results_take_several_kernels(launches):
    x = Float(1, 2, 3)
    results = [x + number for number in range(300)]
    tj.eval(results)
    assert all(x["output_count"] <= 64 for x in launches())
    assert_array_equal(results, np.arange(300)[:, None] + [1, 2, 3])


@pytest.mark.only("cpu")
def test_a_gradient_is_added_up_along_the_way(launches):
    tj.enable_grad(rate := Float64(0.01, 0.02, 0.03))
    x, order = Float64(1, 1, 1), UInt32(0, 1, 2)
    for _ in range(60):
        moved = tj.zeros(Float64, 3)
        tj.scatter_add(moved, tj.gather(Float64, x, order) * (1 + rate), order)
        x = moved
    tj.backward(x * x)
    assert_allclose(rate.grad, 120 * np.array([1.01, 1.02, 1.03]) ** 119)
    assert max(x["input_count"] for x in launches()) < 30


@pytest.mark.parametrize("spread", [0, 1])
def test_lanes_that_go_through_one_list(spread, machine):
    values, lanes = np.linspace(0.1, 0.9, 50), np.arange(37)
    starts, counts = lanes * spread % 5, lanes % 7 * 6
    tj.enable_grad(table := Float64(values))
    ends = UInt32(starts + counts)

    def body(i, through, total):
        alpha = tj.gather(Float64, table, i) * 0.1
        return i + 1, through * (1 - alpha), total + through * alpha

    total = tj.while_loop((UInt32(starts), Float64(1), Float64(0)), lambda i, *_: i < ends, body)[2]
    tj.backward(total)
    slopes, lefts = np.zeros(50), []
    for start, count in zip(starts, counts, strict=True):
        kept = 1 - 0.1 * values[start : start + count]
        lefts.append(kept.prod())
        slopes[start : start + count] += 0.1 * kept.prod() / kept
    assert_allclose(total, 1 - np.array(lefts), atol=1e-14)
    assert_allclose(table.grad, slopes)


def test_arrays_of_one_size_share_a_check_and_others_do_not():
    long, index = Array3f(np.ones((3, 5))), UInt32(0, 4)
    source = tj.kernel_source(tj.gather(Array3f, long, index), form="ir")
    assert len(set(re.findall(r"%in\d\.size", source))) == 1
    good, bad = tj.gather(Float, long.x, index), tj.gather(Float, Float(1, 2), index)
    with pytest.raises(IndexError, match="size 2"):
        tj.eval(good, bad)
        bad.numpy()
    assert list(good) == [1, 1]


def test_a_wide_loop_only_keeps_its_results_once_it_has_had_to_run_again(monkeypatch, launches):
    monkeypatch.setattr(walk, "_WIDE", 3)
    monkeypatch.setattr(walk, "_repeated", walk.LruCache(8))
    costs = []
    for _ in range(2):
        state = UInt32(0, 1, 2), Float(1), Float(1)
        _, a, b = tj.while_loop(state, lambda i, *_: i < 3, lambda i, a, b: (i + 1, a * 2, b * 3))
        assert list(a) == [8, 4, 2] and list(b) == [27, 9, 3]
        costs.append(len(launches()))
    assert costs == [2, 1]
