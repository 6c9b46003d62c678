import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.bodies import iterate, repeat
from tests.support.scripts import drawing, running
from tracejit.auto import Float, TensorXf, UInt32, ad


@pytest.fixture
def in_threads(request):
    """Call it with a function of the thread's number. The threads take turns very often."""

    def run(work, count=4):
        start = threading.Barrier(count)
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda number: [start.wait(), work(number)][1], range(count)))

    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    return run


def _add_in_a_loop(x, i):
    repeat(UInt32(1, 0), lambda _: tj.scatter_add(x, 1, i))


@tj.syntax
def _add_under_syntax(x, i):
    turns = UInt32(1, 0)
    while turns > 0:
        tj.scatter_add(x, 1, i)
        turns -= 1


def _add_to_item(x, i):
    x[i] += 1


def _set_by_mask(x, i):
    x[tj.arange(UInt32, 40) == i] = 1


_add_frozen = tj.freeze(lambda x, i: tj.scatter_add(x, 1, i), auto_opaque=False)
WRITES = {
    "rows": (lambda: xp.zeros((40, 2)), lambda x, i: x.__setitem__(i, xp.ones(2))),
    "views": (lambda: xp.zeros((40, 2)), _add_to_item),
    "tensor": (lambda: tj.zeros(TensorXf, (40, 2)), _add_to_item),
    "mask": (lambda: tj.zeros(Float, 40), _set_by_mask),
    "whole": (lambda: tj.zeros(Float, 40), lambda x, i: x.__iadd__(Float(np.arange(40) == i))),
    "whole numpy": (lambda: xp.zeros(40), lambda x, i: x.__iadd__(xp.arange(40) == i)),
    "scatter": (lambda: tj.zeros(Float, 40), lambda x, i: tj.scatter_add(x, 1, i)),
    "loop": (lambda: tj.zeros(Float, 40), _add_in_a_loop),
    "syntax": (lambda: tj.zeros(Float, 40), _add_under_syntax),
    "frozen": (lambda: tj.zeros(Float, 40), lambda x, i: _add_frozen(x, UInt32(i))),
}


@pytest.mark.only("cpu")
@pytest.mark.parametrize("name", WRITES)
def test_no_threads_write_is_lost(name, in_threads):
    make, write = WRITES[name]
    for _ in range(3):
        x = make()
        in_threads(lambda number: [write(x, i) for i in range(number, 40, 4)])  # noqa: B023
        assert (np.asarray(x) == 1).all()


def _backward_in_a_loop(x):
    repeat(UInt32(1, 1), lambda i: tj.backward(tj.gather(ad.Float, x, UInt32(0, 1)) * 2))


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    "step",
    [
        lambda x: tj.backward(x * 2),
        lambda x: tj.backward(tj.gather(ad.Float, x, UInt32(0, 1, 1, 0))),
        lambda x: tj.accum_grad(x, 2),
        _backward_in_a_loop,
        tj.freeze(lambda x: tj.backward(x * 2)),
    ],
)
def test_no_threads_gradient_is_lost(step, in_threads):
    x = ad.Float(1, 2)
    tj.enable_grad(x)
    in_threads(lambda _: [step(x) for _ in range(15)])
    assert list(x.grad) == [120, 120]


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    "trace",
    [
        lambda x, pause: tj.if_stmt((x,), x > 1, lambda y: pause(y * 2), lambda y: y * 2),
        lambda x, pause: iterate(UInt32(1, 1), lambda i, y: pause(y * 2), x),
        lambda x, pause: tj.freeze(lambda y: pause(y * 2))(x),
    ],
)
def test_another_thread_uses_an_array_that_is_being_traced(trace, monkeypatch):
    x, seen = ad.Float(1, 2), []
    tj.enable_grad(x)

    def use():
        tj.backward(x * x)
        seen.append((list(x + 0), type(x.shape[0])))

    def pause(value):
        thread = threading.Thread(target=use, daemon=True)
        thread.start()
        thread.join()
        return value

    monkeypatch.setattr(tj, "pause", pause, raising=False)  # Where nothing looks at its code.
    assert list(trace(x, lambda value: tj.pause(value))) == [2, 4]
    assert seen == [([1, 2], int)] * len(seen) and list(x.grad) == [2 * len(seen), 4 * len(seen)]


def test_threads_have_their_own_flags_effects_and_errors():
    outcomes, start = {}, threading.Barrier(4)
    shared = tj.arange(UInt32, 100_000) * 3

    def work(number):
        tj.set_flag(tj.JitFlag.BoundsCheck, number != 1)
        start.wait()
        bins = tj.zeros(UInt32, 2)
        try:
            for _ in range(50):
                tj.scatter_add(bins, number, shared % (3 if number > 1 else 4) // 2 * 2)
                tj.eval()
            outcomes[number] = list(bins)
        except IndexError:
            outcomes[number] = "raised"

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == {0: "raised", 1: [2_500_000, 0], 2: [10**7, 0], 3: [15 * 10**6, 0]}


def test_an_effect_can_be_finished_by_another_thread():
    counter = UInt32(0)
    slots = tj.scatter_inc(counter, tj.zeros(UInt32, 3))
    thread = threading.Thread(target=tj.eval, args=(counter,))
    thread.start()
    thread.join()
    assert sorted(slots) == [0, 1, 2] and counter[0] == 3


def test_a_scope_belongs_to_its_thread():
    def elsewhere():
        x = ad.Float(1, 2)
        tj.enable_grad(x)
        tj.backward(tj.sum(x * x))
        return tj.flag(tj.JitFlag.SymbolicScope), list(x.grad), list(iterate(UInt32(1, 2), step, x))

    def step(i, x):
        return x * 2

    def outer(i, x):
        seen.append(pool.submit(elsewhere).result())
        return x + 1

    seen = []
    with ThreadPoolExecutor(1) as pool, tj.suspend_grad():
        assert list(iterate(UInt32(1, 3), outer, UInt32(0))) == [1, 3]
    assert seen[0] == (False, [2, 4], [2, 8])


@pytest.mark.filterwarnings("ignore:.*It runs as if it were not frozen")
@pytest.mark.only("cpu", "gpu")
def test_random_scripts_run_side_by_side(request):
    def run(seed):
        check = running.check_values if seed % 4 else running.check_derivatives
        check(drawing.draw(seed, is_exact=seed % 4 > 0, freezes=seed % 3 == 0), seed)

    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(100, 112)))
