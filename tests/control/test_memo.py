"""A loop or branch that comes up again is not traced again. Nothing else may change."""

import dataclasses
import functools
import gc
import itertools
import logging
import sys
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
from tracejit._transforms.capture import memo
from tracejit._transforms.control.closing import Body
from tracejit.auto.ad import PCG32, Array3f, Float, UInt32
from tracejit.opt import Adam
from tracejit.runtime.lru import LruCache

STEPS = range(6)
COUNTS = np.array([0, 1, 3])
SCALE = 2.0


@pytest.fixture(autouse=True)
def closed(monkeypatch):
    """Call it for the number of regions that have been traced since the last call."""
    if sys.gettrace() is not None:
        pytest.skip("nothing is memoised under a debugger")
    seen, close = [], Body.close
    monkeypatch.setattr(Body, "close", lambda *args: seen.append(1) or close(*args))
    for name in ("_sites", "_sightings", "_memos"):
        monkeypatch.setattr(memo, name, LruCache(10**6))

    def count():
        found, seen[:] = len(seen), []
        return found

    return count


def repeated(x, body):
    counts = UInt32(COUNTS)
    return tj.while_loop((UInt32(0), x), lambda i, _: i < counts, lambda i, x: (i + 1, body(x)))[1]


@tj.syntax
def powers(x, factor):
    i, counts = UInt32(0), UInt32(COUNTS)
    while i < counts:
        x, i = x * factor, i + 1
    if x > 4:
        x = -x
    return x


def test_a_loop_is_soon_not_traced_and_keeps_its_kernel(closed, launches):
    traced, hashes = [], set()
    for step in STEPS:
        factor = Float(np.full(3, 1.0 + step))
        found = repeated(Float(1, 2, 3), lambda x, factor=factor: x * factor)
        assert_array_equal(found, np.array([1, 2, 3]) * (1.0 + step) ** COUNTS)
        traced.append(closed())
        hashes.update(x["hash"] for x in launches())
    assert traced == [1, 1, 1, 0, 0, 0] and len(hashes) == 1


def test_so_are_the_statements_of_syntax(closed):
    for step in STEPS:
        closed()
        want = np.array([1, 2, 3]) * (1.0 + step) ** COUNTS
        found = powers(Float(1, 2, 3), Float(1.0 + step))
        assert_array_equal(found, np.where(want > 4, -want, want))
    assert closed() == 0


def test_a_switch_keeps_its_derivatives(closed):
    for step in STEPS:
        values = np.array([1.0, 2, 3]) + step
        tj.enable_grad(x := Float(values), table := Float(5, 7))
        arms = [lambda x: x * x, lambda x, table=table: x * tj.gather(Float, table, 1)]
        closed()
        y = tj.switch(UInt32(0, 1, 1), arms, x)
        traced = closed()
        tj.backward(y)
        assert_allclose(x.grad, [2 * values[0], 7, 7])
        assert_allclose(table.grad, [0, values[1:].sum()])
    assert traced == 0


def test_tracking_may_come_and_go():
    for step in range(15):
        x = Float(1, 2, 3)
        tj.set_grad_enabled(x, step % 3 > 0)
        with tj.suspend_grad(when=step % 3 == 2):
            y = repeated(x * 1, lambda x: x * 3)
        assert tj.grad_enabled(y) == (step % 3 == 1)
        if step % 3 == 1:
            tj.forward(x)
            assert_array_equal(y.grad, 3.0**COUNTS)


def test_scatters_and_changes_in_place_reach_the_callers_objects(closed):
    film, total, rng, twin = tj.zeros(Float, 2), tj.zeros(Float, 3), PCG32(3), PCG32(3)

    def arm():
        tj.scatter_add(film, 1, UInt32(0, 1, 1))
        total.__iadd__(rng.next_float32())

    want = np.zeros(3)
    for _ in STEPS:
        closed()
        tj.if_stmt((), UInt32(COUNTS) > 0, arm, lambda: None)
        traced = closed()
        want[1:] += twin.next_float32().numpy()[1:]
    assert traced == 0 and list(film) == [0, 2 * len(STEPS)]
    assert_allclose(total, want, rtol=1e-6)


def test_each_call_gets_structures_of_its_own():
    @dataclasses.dataclass
    class Hit:
        point: Array3f
        kind: str

    def arm(x):
        return Hit(Array3f(x), "wall")

    hits = [tj.if_stmt((Float(n, 2),), Float(0, 1) > 0, arm, arm) for n in STEPS]
    hits[-1].point += 1
    assert [x.point.z[0] for x in hits] == [*STEPS[:-1], STEPS[-1] + 1]


def test_python_values_and_sizes_may_change_at_any_time(monkeypatch):
    class Settings:
        shift = 0

    weights, options = np.ones(2), {"gain": 1}

    def body(x):
        return x * (SCALE * float(weights[1]) * options["gain"]) + Settings.shift

    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: weights.fill(2),
        lambda: options.update(gain=-1),
        lambda: setattr(Settings, "shift", 1),
    ]
    for change, size in zip(changes, [3, 3, 1, 3, 3], strict=True):
        change()
        want = np.ones(3)
        for turn in range(3):
            want = np.where(turn < COUNTS, body(want), want)
        for _ in STEPS:
            assert_array_equal(repeated(Float(np.ones(size)), body), want)


def test_a_literal_may_change_after_many_calls():
    for value in [2] * 6 + [3, 4, 5, 6, 7]:
        assert_array_equal(repeated(Float(value), lambda x: x + x), value * 2.0**COUNTS)


def test_arrays_that_were_one_may_become_two():
    a = Float(1, 2, 3)
    for b in [a] * 5 + [Float(4, 5, 6)]:
        found = tj.if_stmt((a, b), a > 1, lambda x, y: x - y, lambda x, y: x + y)
    assert list(found) == [5, -3, -3]


def test_a_bad_index_names_its_line():
    table = Float(1, 2)
    for _ in STEPS:
        with pytest.raises(IndexError, match=r"test_memo.py:\d+"):
            repeated(Float(1), lambda x: tj.gather(Float, table, UInt32(x) + 5)).numpy()


def test_whatever_could_tell_runs_every_time(capsys, caplog):
    log, numbers, logger = [], itertools.count(), logging.getLogger("memo")
    limit = Float(np.ones(1))
    bodies = [
        lambda x: print("traced") or x,
        lambda x: sys.stdout.write("traced\n") and x,
        lambda x: log.append(1) or x,
        lambda x: logger.warning("traced") or x,
        lambda x: warnings.warn("traced", stacklevel=1) or x,
    ]
    with pytest.warns(UserWarning, match="traced") as caught:
        for body, _ in itertools.product(bodies, STEPS):
            memo._sites = LruCache(10) if _ == 0 else memo._sites
            repeated(Float(1), body)
    assert capsys.readouterr().out == "traced\n" * 2 * len(STEPS)
    assert len(log) == len(caplog.records) == len(caught) == len(STEPS)

    def arm():
        try:
            return Float(limit[0])
        except BaseException:
            return Float(-1)

    for step in STEPS:
        limit[0] = step
        assert tj.if_stmt((), limit >= 0, arm, arm)[0] == step
        drawn = tj.if_stmt((), limit >= 0, lambda: Float(next(numbers)), arm, strict=False)
        assert drawn[0] == step


def test_a_cache_never_gets_arrays_without_values():
    doubled = functools.lru_cache(1)(lambda x: x * 2)
    for step in STEPS:
        x = Float(step, 1, 1)
        doubled.cache_clear()
        repeated(Float(0), lambda y, x=x: y + doubled(x))
        assert doubled(x)[0] == 2 * step


def test_a_pass_inside_a_body_runs_every_time():
    tj.enable_grad(x := Float(1, 2, 3))
    for _ in STEPS:
        tj.if_stmt((), x > 1, lambda: tj.backward(x * x), lambda: None)
    assert_allclose(x.grad, np.array([0, 4, 6]) * len(STEPS))


def test_an_optimiser_in_reach_is_left_as_it_is():
    opt = Adam(lr=0.1, params={"x": Float(1, 2, 3)})
    for _ in STEPS:
        repeated(Float(0), lambda y: y + opt["x"])
    assert type(opt._parameters["x"].count) is int


def test_nothing_of_the_users_is_kept_alive():
    def run():
        table, host = Float(1, 2, 3), np.ones(3)

        class Material:
            def shade(self, x):
                return x * table + float(host[0])

        shade = Material().shade
        for _ in STEPS:
            repeated(Float(1), shade)
        for _ in STEPS:
            tj.if_stmt((), table > 1, lambda: table * 2, lambda: table)
        return weakref.ref(table._node), weakref.ref(host)

    references = run()
    gc.collect()
    assert [x() for x in references] == [None, None]


def test_the_flag_turns_it_off(closed):
    tj.set_flag(tj.JitFlag.KernelFreezing, False)
    for _ in STEPS:
        repeated(Float(1), lambda x: x * 2)
    assert closed() == len(STEPS)
