"""A program means what it would mean run eagerly."""

import gc

import numpy as np
import pytest

import tracejit as tj
from tests.support.processes import run_python
from tests.support.samples import assert_same
from tracejit._ops.flat.convert import host_view
from tracejit.auto import Float, Float64, UInt32
from tracejit.runtime import auto_eval
from tracejit.runtime.settings import process


@pytest.fixture(params=[True, False], ids=["in place", "copying"])
def either_way(request):
    process.in_place = request.param


def test_earlier_reads_and_copies_keep_their_values(either_way):
    x = Float(1, 2, 3)
    alias, copy, pending, shared = x, Float(x), x * 10, np.asarray(x)
    tj.scatter(x, 9, 0)
    between = tj.gather(Float, x, [0, 1])
    tj.scatter_add(x, between, [1, 1])
    assert (list(alias), list(copy), list(pending)) == ([9, 13, 3], [1, 2, 3], [10, 20, 30])
    assert (list(between), shared.tolist()) == ([9, 2], [1, 2, 3])


def test_memory_that_numpy_has_seen_is_never_written():
    x = Float(1, 2, 3)
    shared = np.asarray(x)
    x[0] = 5
    tj.eval(x)
    del x
    tj.eval([Float(7, 8, 9) + n for n in range(4)])
    assert shared.tolist() == [1, 2, 3] and not shared.flags.writeable


def test_an_array_scattered_into_itself(either_way):
    order = np.random.default_rng(0).permutation(70_000).astype(np.uint32)
    x = UInt32(order)
    tj.scatter(x, x + 1, x)
    assert_same(x, np.arange(1, 70_001, dtype=np.uint32))


def test_an_effect_runs_once_however_often_it_is_read(either_way):
    counter = UInt32(0)
    slots = tj.scatter_inc(counter, tj.zeros(UInt32, 5))
    later = slots * 2
    del slots
    assert counter[0] == 5
    assert sorted(later + 1) == [1, 3, 5, 7, 9] and sorted(later) == [0, 2, 4, 6, 8]
    assert counter[0] == 5


def test_any_evaluation_runs_reachable_effects_only(launches):
    kept, dropped = tj.zeros(Float, 3), tj.zeros(Float, 3)
    tj.scatter_add(kept, 1, [0, 0])
    tj.scatter_add(dropped, 1, [0, 0, 0, 0])
    del dropped
    assert kept.state == tj.VarState.Dirty
    assert tj.eval() and not tj.eval()
    assert kept.state == tj.VarState.Evaluated
    assert [entry["size"] for entry in launches()] == [2]


def test_schedule_eval_and_opaque(launches):
    x = Float(1, 2)
    a, b, constant = x + 1, x + 2, Float(3)
    assert tj.schedule({"a": a}) and not tj.schedule(x, constant, "text")
    assert list(b) == [3, 4] and a.state == tj.VarState.Evaluated and len(launches()) == 1
    assert not tj.eval(constant) and constant.state == tj.VarState.Literal
    tj.make_opaque([constant])
    assert constant.state == tj.VarState.Evaluated and constant[0] == 3


def test_evaluating_frees_the_graph_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        y = tj.sqrt(Float(1, 4) * 4)
        tj.scatter_inc(UInt32(0), UInt32(y) * 0)
        tj.eval(y)
        nodes = [thing for thing in gc.get_objects() if type(thing) is type(y._node)]
        assert y._node in nodes and not any(node.op.name == "sqrt" for node in nodes)
    finally:
        gc.enable()


@pytest.mark.only("cpu")
def test_a_long_chain_needs_no_recursion():
    run_python("""
        sys.setrecursionlimit(150)
        x = y = Float64(1, 2)
        for _ in range(100_000):
            y = y + x
        assert list(y) == [100_001, 200_002]
        for _ in range(45_000):
            y = y + x
        del y
    """)


@pytest.mark.only("cpu")
def test_a_script_that_never_evaluates_stays_small():
    run_python("""
        a = b = x = UInt32(1, 2)
        for step in range(600_000):
            a, b = a + x, b ^ x
            if step == 250_000:
                early = peak_megabytes()
        assert peak_megabytes() < early + 50
        assert list(a) == [600_001, 1_200_002] and list(b) == [1, 2]
    """)


@pytest.mark.only("cpu")
def test_imported_arrays_do_not_pile_up_in_a_graph():
    run_python("""
        total, part = Float(0), np.ones(2**20, np.float32)
        for _ in range(600):
            total += Float(part) * 2
        assert total[5] == 1200 and peak_megabytes() < 1200
    """)


@pytest.mark.only("cpu")
def test_results_do_not_pile_up_in_a_graph():
    run_python("""
        x, total, before = tj.zeros(Float, 2**22), Float(0), peak_megabytes()
        for _ in range(200):
            x = x + 1
            tj.eval(x)
            total += x[:1]
        assert total[0] == 20_100 and peak_megabytes() < before + 1200
    """)


def test_pending_effects_do_not_get_another_array_stored(monkeypatch):
    monkeypatch.setattr(auto_eval, "_MOST_NODES", 20)
    x = tj.zeros(Float, 10)
    for position in range(10):
        x[position] = position
    auto_eval.check_next(1)
    lazy = tj.arange(UInt32, 1000) * 2
    assert (x.state, lazy.state) == (tj.VarState.Evaluated, tj.VarState.Unevaluated)


def test_an_array_is_not_updated_in_place_while_it_is_being_read():
    x = Float(1, 2)
    reader_in_another_thread = host_view(x)
    tj.scatter_add(x, 1, UInt32(0, 1))
    assert (list(x), reader_in_another_thread.tolist()) == ([2, 3], [1, 2])


def test_thousands_of_different_constants():
    y = Float64(0, 1)
    for number in range(3000):
        y = y + number
    assert list(y) == [3000 * 2999 / 2, 3000 * 2999 / 2 + 1]


def test_a_renderer_is_not_split(launches):
    for _ in range(4):
        y = x = Float64(1, 2)
        for _ in range(49_000):
            y = y + x
    assert not launches()


def test_a_loop_may_be_evaluated_while_it_is_being_closed(monkeypatch):
    monkeypatch.setattr(auto_eval, "_MOST_NODES", 1)
    total, lane = tj.zeros(UInt32, 3), tj.arange(UInt32, 3)

    def body(i):
        tj.scatter_add(total, i, lane)
        auto_eval.check_next(50)
        return (i + 1,)

    tj.while_loop((UInt32(0),), lambda i: i < lane + 2, body)
    assert list(total) == [1, 3, 6]


def test_a_costly_single_value_is_computed_once(launches):
    total, expected = Float64(np.array([0.5])), 0.5
    for _ in range(300):
        total, expected = tj.tanh(total) + 0.25, np.tanh(expected) + 0.25
    np.testing.assert_allclose((tj.arange(Float64, 5) + total).numpy(), np.arange(5) + expected)
    assert [launch["size"] for launch in launches()][-2:] == [1, 5]
