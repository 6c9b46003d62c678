"""What loops and branches refuse, and what is left afterwards."""

import re
import sys

import pytest

import tracejit as tj
from tests.support.bodies import both_modes, iterate, lists, repeat, when
from tracejit._ops.flat import scopes
from tracejit.auto import Array2f, Float, Int, TensorXf, UInt
from tracejit.runtime.context import thread


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    yield
    assert not scopes.opened and thread.scope is None
    assert list(iterate(UInt(1, 2), lambda i, x: x + 2, UInt(0))) == [2, 4]


@pytest.mark.only("cpu")
@both_modes
@pytest.mark.parametrize(
    ("first", "step", "words"),
    [
        (lambda: Int(0), lambda i, x: x + 0.5, "Its type must stay the same"),
        (lambda: 0, lambda i, x: x + 1, "make it an array"),
        (lambda: [Int(0)], lambda i, x: x * 2, "Its structure must stay"),
        (lambda: Int(1, 2, 3), lambda i, x: x + 1, "Sizes must be equal"),
        (lambda: TensorXf([1, 2]), lambda i, x: tj.reshape(x, (2, 1)), "Its shape must stay"),
    ],
)
def test_state_must_keep_its_form(first, step, words, mode):
    with pytest.raises(RuntimeError, match=words):
        iterate(UInt(1, 2), step, first(), mode)


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    "use", [tj.sum, tj.cumsum, tj.eval, repr, lambda x: x[0], lambda x: x[::-1], lambda x: x[x]]
)
def test_a_body_cannot_see_across_its_lanes(use):
    with pytest.raises(RuntimeError, match="mode='evaluated'"):
        iterate(UInt(1, 2), lambda i, x: x + use(x), UInt(0, 1))


@pytest.mark.only("cpu")
def test_a_body_may_go_on_after_a_refused_read():
    def step(i, x):
        y = x + i + 1
        z = y * 2
        for value in (x, y, z - 1):
            with pytest.raises(RuntimeError, match="until the kernel runs"):
                repr(value)
        return z

    assert list(iterate(UInt(1, 2), step, UInt(0))) == [2, 8]


@pytest.mark.only("cpu")
def test_values_cannot_leave_by_a_side_door():
    leaked, x = [], UInt(1, 2)
    repeat(x, lambda i: leaked.append(i + 1))
    when(x > 1, lambda: leaked.append(tj.gather(UInt, x, x - 1)))
    for value in leaked:
        for use in (list, lambda y: list(y + 1), lambda y: repeat(x, lambda i: tj.print(i + y))):
            with pytest.raises(RuntimeError, match="once that has been left"):
                use(value)


@pytest.mark.only("cpu")
def test_a_target_cannot_also_change_lane_by_lane():
    target, lane = UInt(1, 2), UInt(0, 1)

    def scatter(x):
        tj.scatter_add(x, 10, lane)
        return x

    def add(x):
        x += 1
        return x

    for step in (lambda x: add(scatter(x)), lambda x: scatter(add(x)), lambda x: scatter(x) + 1):
        with pytest.raises(RuntimeError, match="both scatters to an array"):
            iterate(lane, lambda i, x, step=step: step(x), target)
    for arms in [(add, scatter), (scatter, add), (scatter, lambda x: x + 1)]:
        with pytest.raises(RuntimeError, match="both scatters to an array"):
            tj.if_stmt((target,), lane == 0, *arms)
    with pytest.raises(RuntimeError, match="made inside"):
        repeat(lane, lambda i: scatter(tj.zeros(UInt, 2)))
    assert list(target) == [1, 2]


@pytest.mark.only("cpu")
def test_a_refused_schedule_does_no_harm():
    target = UInt(0, 0)

    def action(i):
        tj.scatter_add(target, 1, i)
        for array in (i + 1, target):
            with pytest.raises(RuntimeError, match="until the kernel runs"):
                tj.schedule(array)
        tj.eval()

    repeat(UInt(1, 2), action)
    assert list(target) == [2, 1]


@both_modes
@pytest.mark.parametrize("culprit", range(3))
def test_a_bad_index_names_its_own_line(culprit, mode):
    table, target, line = Float(1, 2, 3), Float(0, 0, 0), sys._getframe().f_lineno + 4
    shifts = [tj.opaque(UInt, 7 * (n == culprit)) for n in range(3)]

    def step(i, x):
        x = x + tj.gather(Float, table, i + shifts[0])
        when(i == 0, lambda: tj.scatter_add(target, x, i + shifts[1]), mode)
        return iterate(i + 1, lambda j, y: y + table[j + shifts[2]], x, mode)

    place = re.escape(f"{__file__}:{line + culprit}.")
    with pytest.raises(IndexError, match=f"index [78] .* at {place}"):
        lists(iterate(UInt(1, 2), step, Float(0), mode), target)
    assert list(table) == [1, 2, 3]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_body_that_raises_is_undone_at_any_level(error):
    counts, target, x = UInt(1, 2), UInt(0, 0), UInt(5, 6)

    def failing(i, y):
        tj.scatter_add(target, 100, i)
        y += 100
        when(i > 0, lambda: tj.scatter_add(target, 100, i))
        raise error

    def catching(i, y):
        y += 1
        with pytest.raises(error):
            iterate(counts, failing, y)
        with pytest.raises(error):
            tj.if_stmt((i, y), i > 0, lambda i, y: tj.scatter_add(target, 100, i), failing)
        tj.scatter_add(target, 1, i)
        return y

    with pytest.raises(error):
        iterate(counts, lambda i, y: iterate(counts, failing, y), x)
    assert lists(target, x) == [[0, 0], [5, 6]]
    iterate(counts, catching, x)
    assert lists(target, x) == [[2, 1], [6, 8]]


def test_an_evaluated_loop_that_raises_keeps_its_earlier_turns():
    x = UInt(0, 0)

    def step(i, y):
        y += 1
        if tj.any(y > 2):
            raise KeyError
        return y

    with pytest.raises(KeyError):
        iterate(UInt(1, 5), step, x, "evaluated")
    assert list(x) == [1, 2]


@pytest.mark.only("cpu")
def test_bad_arguments():
    x = UInt(1, 2)
    for call, words in [
        (lambda: tj.while_loop(x, bool, tuple), "Pass a tuple"),
        (lambda: tj.while_loop((x,), lambda x: x, tuple), "must be a Bool"),
        (lambda: tj.while_loop((x,), lambda x: x > 0, lambda x: x), "whole state"),
        (lambda: tj.if_stmt((), Array2f(1) > 0, tuple, tuple), r"all\(\) or any\(\)"),
        (lambda: tj.if_stmt((), x > 1, lambda: x, lambda: None), "in another"),
        (lambda: tj.switch(Float(1), [tuple]), "Pass integers"),
        (lambda: repeat(x, lambda i: repeat(x, id, "evaluated")), "cannot work inside"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
    with pytest.raises(IndexError, match="index 2 is out of range"):
        lists(tj.switch(x, [lambda: x, lambda: x + 1]))


@pytest.mark.parametrize("is_loop", [False, True])
def test_endless_nesting_is_refused(is_loop):
    def nest(x):
        if is_loop:
            return tj.while_loop((x,), lambda x: x > 0, lambda x: (nest(x - 1),))[0]
        return tj.if_stmt((x,), x > 0, lambda x: nest(x - 1), lambda x: x)

    with pytest.raises(RecursionError, match="the limit is 100"):
        nest(Float(1, 2))
    assert list(iterate(UInt(1, 2), lambda i, x: x + 1, Float(0))) == [1, 2]
