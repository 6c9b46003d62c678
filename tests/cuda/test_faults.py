"""A launch does not wait, so a bad index shows at the next wait, after further launches."""

import threading
from contextlib import nullcontext

import pytest

import tracejit as tj
from tests.support import devices
from tracejit.cuda import Float, UInt32
from tracejit.runtime.cuda import CUDA


def bad_gather(index=7):
    result = tj.gather(Float, Float(1, 2, 3), UInt32(0, index))
    tj.eval(result)
    return result


def test_the_next_wait_raises_once():
    good, bad = Float(1, 2) + 1, bad_gather()
    with pytest.raises(IndexError, match=r"gather\(\): index 7 .* size 3, at .*test_faults.py"):
        good.numpy()
    assert list(good) == [2, 3]
    tj.sync_thread()
    with pytest.raises(IndexError, match="index 7"):
        bad.numpy()


def test_an_unchecked_read_does_not_swallow_the_error():
    bad = bad_gather()
    with tj.scoped_set_flag(tj.JitFlag.BoundsCheck, False):
        assert list(bad) == [1, 0]
    with pytest.raises(IndexError):
        tj.sync_thread()


def test_the_fault_follows_its_values_through_later_launches():
    x, film, counter = bad_gather(), Float(0, 0), UInt32(0, 0)
    for _ in range(3):  # The arrays in between are gone, and their memory is reused.
        x, clean = x + 1, Float(5, 6) * 2
        tj.eval(x, clean)
    before = film + 1
    tj.eval(before)
    tj.scatter_add(film, x, UInt32(0, 1))
    tj.scatter_inc(counter, UInt32(x) & 1)
    tj.eval()
    slots = tj.scatter_inc(counter, UInt32(0, 1))
    tj.eval(slots)
    with pytest.raises(IndexError):
        tj.sync_thread()
    assert (list(clean), list(before)) == ([10, 12], [1, 1])
    for spoiled in (x, film, counter, slots, film + 1):
        with pytest.raises(IndexError, match="index 7"):
            spoiled.numpy()


def test_each_launch_of_one_kernel_has_its_own_verdict():
    results = [bad_gather(index) for index in (1, 8, 2, 9)]
    with pytest.raises(IndexError, match="index 8"):
        tj.sync_thread()
    assert (list(results[0]), list(results[2])) == ([1, 2], [1, 3])
    with pytest.raises(IndexError, match="index 9"):
        results[3].numpy()
    assert list(bad_gather(1)) == [1, 2]


def test_the_error_goes_to_the_thread_that_launched():
    seen, good = [], Float(1, 2)
    bad_gather()
    other = threading.Thread(target=lambda: seen.append(list(good)))
    other.start()
    other.join()
    assert seen == [[1, 2]]
    with pytest.raises(IndexError):
        tj.sync_thread()


@pytest.mark.only("simulator")
@pytest.mark.parametrize("index", [1, 7])
def test_a_program_that_never_waits_keeps_a_short_journal(monkeypatch, index):
    monkeypatch.setattr("tracejit.runtime.faults._TRIM_INTERVAL", 8)
    monkeypatch.setattr(devices.stand_in(), "queue_depth", 10)
    x, order, waits = bad_gather(index), UInt32(1, 0), devices.stand_in().waits
    with pytest.raises(IndexError, match="index 7") if index == 7 else nullcontext():
        for _ in range(100):
            x = tj.gather(Float, x, order)
            tj.eval(x)
            assert len(CUDA.journal.entries) <= 32
        assert devices.stand_in().waits == waits
    assert list(order) == [1, 0]


def test_a_long_plan_does_not_lose_track_of_a_fault(monkeypatch):
    monkeypatch.setattr("tracejit.runtime.faults._TRIM_INTERVAL", 2)
    if devices.name() == "simulator":
        monkeypatch.setattr(devices.stand_in(), "queue_depth", 1)
    x = tj.gather(Float, Float(1, 2, 3), UInt32(0, 7))
    for _ in range(20):
        x = tj.cumsum(x)
    tj.eval(x)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 7"):
            x.numpy()
