"""A failure is an exception, touches only what depends on it, and leaves the next call working."""

import inspect

import pytest

import tracejit as tj
from tests.support.processes import run_python
from tests.support.samples import INTEGERS, array_type
from tests.support.systems import on_posix
from tracejit.auto import Float, Int32, UInt32, UInt64
from tracejit.runtime import auto_eval, launches


@pytest.fixture(autouse=True)
def blocking(verified_and_isolated):
    """A GPU then raises from `eval`, as the CPU does."""
    tj.set_flag(tj.JitFlag.LaunchBlocking, True)


def test_the_message_has_the_index_the_size_and_the_line(machine):
    bad, line = tj.gather(Float, Float(1, 2, 3), UInt32(0, 77)), inspect.currentframe().f_lineno
    pattern = rf"gather\(\): index 77 .* size 3, at .*test_faults.py:{line}\. .*active="
    for _ in range(2):
        with pytest.raises(IndexError, match=pattern):
            bad.numpy()
    with pytest.raises(IndexError, match=pattern):
        tj.eval(bad + 1)
    assert list(tj.gather(Float, Float(1, 2, 3), UInt32(0, 2))) == [1, 3]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_no_index_type_wraps_into_range(dtype):
    cls = array_type(dtype)
    source = tj.arange(Float, 100 if dtype.endswith("8") else 1000)
    for index in {cls._dtype.highest, cls._dtype.lowest or cls._dtype.highest // 2 + 1}:
        with pytest.raises(IndexError, match=f"index {index} "):
            tj.eval(tj.gather(Float, source, cls(0, index)))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: tj.scatter(x, 1, i),
        lambda x, i: tj.scatter_add(x, 1, i, mode=tj.ReduceMode.Direct),
        lambda x, i: tj.scatter_add(x, 1, i, mode=tj.ReduceMode.Expand),
        lambda x, i: tj.scatter_inc(x, i),
        lambda x, i: tj.scatter_exch(x, 1, i),
        lambda x, i: tj.scatter_cas(x, 0, 1, i),
    ],
)
def test_bad_lanes_write_nothing(write):
    x = UInt32(0, 0)
    write(x, Int32(1, -1, 10**9))
    with pytest.raises(IndexError):
        tj.eval()
    with pytest.raises(IndexError):
        x[0]
    with tj.scoped_set_flag(tj.JitFlag.BoundsCheck, False):
        assert list(x) == [0, 1] and list(x + 1) == [1, 2]


def test_each_of_many_accesses_reports_for_itself(machine):
    source = Float(1, 2)
    results = [tj.gather(Float, source, UInt32(0, 1 + site % 2 * site)) for site in range(20)]
    with pytest.raises(IndexError):
        tj.eval(results)
    for site in range(1, 20, 2):
        assert list(results[site - 1]) == [1, 2]
        with pytest.raises(IndexError, match=f"index {site + 1} "):
            results[site].numpy()


def test_masked_and_unchecked_lanes_read_zero():
    source, index = Float(1, 2), UInt64(1, 2**40)
    assert list(tj.gather(Float, source, index, [True, False])) == [2, 0]
    assert list(tj.gather(Float, source + 1, index, [True, False])) == [3, 0]
    assert list(tj.gather(Float, Float(), index, False)) == [0, 0]
    assert list(tj.gather(Float, Float(5), index)) == [5, 5]
    with tj.scoped_set_flag(tj.JitFlag.BoundsCheck, False):
        unchecked = tj.gather(Float, source, index)
    assert list(unchecked) == [2, 0]


def test_other_results_of_the_launch_and_later_ones_are_intact():
    x, film = Float(1, 2), tj.zeros(Float, 2)
    good, bad = x + 1, tj.gather(Float, x, UInt32(0, 5))
    after = tj.sum(good) + x
    tj.scatter_add(film, x, UInt32(1, 1))
    with pytest.raises(IndexError):
        tj.eval(good, bad, after)
    assert (list(x), list(good), list(after), list(film)) == ([1, 2], [2, 3], [6, 7], [0, 3])


def test_a_doomed_effect_does_not_spoil_later_evaluations():
    bad, target = tj.gather(Float, Float(1, 2), UInt32(0, 5)), tj.zeros(Float, 2)
    with pytest.raises(IndexError):
        tj.eval(bad)
    tj.scatter(target, bad, UInt32(0, 1))
    assert list(Float(1, 2) + 1) == [2, 3]
    with pytest.raises(IndexError):
        target.numpy()


def test_effects_that_an_error_held_up_run_next_time():
    bad, good = Float(1, 2), Float(1, 2)
    tj.scatter(bad, 0, UInt32(0, 5))
    tj.scatter(good, tj.sum(Float(3, 4)), UInt32(0))
    with pytest.raises(IndexError):
        tj.eval()
    assert good.state == tj.VarState.Dirty and tj.eval()
    assert good.state == tj.VarState.Evaluated and list(good) == [7, 2]


def test_an_interruption_between_two_results_loses_neither(monkeypatch):
    commit = launches.commit

    def half_way(nodes, results):
        monkeypatch.setattr(launches, "commit", commit)
        commit(nodes, dict(list(results.items())[:1]))
        raise KeyboardInterrupt

    monkeypatch.setattr(launches, "commit", half_way)
    counter = UInt32(0)
    slots = tj.scatter_inc(counter, UInt32(0, 0))
    with pytest.raises(KeyboardInterrupt):
        tj.eval()
    assert (sorted(slots), counter[0]) == ([0, 1], 2)


def test_running_out_of_memory():
    x, giant = Float(1, 2), tj.zeros(Float, 2**50)
    tj.scatter_add(x, 1, UInt32(0, 0))
    tj.scatter_add(giant, 1, UInt32(0, 0))
    with pytest.raises(MemoryError, match=r"GiB|blocks"):
        tj.eval()
    assert list(x) == [3, 2]


@pytest.mark.only("cpu")
def test_a_signal_stops_a_kernel():
    run_python("""
        def interrupted(array):
            ctrl_c_after(0.3)
            try:
                tj.eval(array)
            except KeyboardInterrupt:
                return True

        def spin(target, size):
            tj.scatter_add(target, 1, UInt32(tj.arange(UInt64, size) % 2))
            return target

        for mine in (True, False):
            tj.eval(spin(UInt32(0, 0), 2**28))
            before = UInt32(0, 0)
            target = spin(before if mine else UInt32(before), 2**45)
            assert interrupted(target) and target.state == tj.VarState.Dirty
            if mine:
                try:
                    target.numpy()
                    sys.exit("a half-written array was read")
                except RuntimeError as error:
                    assert "interrupted" in str(error)
            else:
                assert list(before) == [0, 0]
        assert list(spin(UInt32(0, 0), 10**6)) == [500_000, 500_000]
    """)


@pytest.mark.only("cpu")
@on_posix
def test_a_signal_handler_that_returns_changes_nothing():
    run_python("""
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        assert tj.sum(tj.arange(UInt64, 2**31))[0] == 2**30 * (2**31 - 1)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_what_escapes_from_a_loop_does_not_spoil_other_evaluations():
    leaked, film = [], tj.zeros(Float, 2)

    def body(x):
        with pytest.raises(RuntimeError, match="has none until the kernel runs"):
            tj.schedule(x + 1)
        leaked.append(x * 2)
        return (x + 1,)

    tj.while_loop((Float(0, 1),), lambda x: x < 3, body)
    auto_eval.check_next(2)
    tj.scatter(film, leaked[0], UInt32(0, 1))
    with pytest.raises(RuntimeError, match="has been left"):
        tj.eval()
    assert list(Float(1, 2) + 1) == [2, 3]
