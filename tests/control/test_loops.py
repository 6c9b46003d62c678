"""`while_loop`: what it computes, against NumPy, and what it costs."""

import dataclasses
import re
import threading

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.bodies import both_modes, iterate, lists, repeat, when
from tests.support.processes import run_python
from tracejit import auto
from tracejit.auto import Array2f, Bool, Float, Int, Matrix2f, TensorXf, UInt

TYPES = ["Int8", "UInt8", "Int16", "Int64", "UInt64", "Float16", "Float", "Float64"]
COUNTS = np.arange(37, dtype=np.uint32) * 7 % 5


@dataclasses.dataclass
class Particle:
    place: Array2f
    extras: dict


@both_modes
def test_every_type_as_state(mode):
    def step(i, state):
        *numbers, flag = state
        return [*[x * 3 + type(x)(i) for x in numbers], flag ^ (i != 1)]

    first = [getattr(auto, name)(np.arange(37) % 9) for name in TYPES]
    results = lists(*iterate(UInt(COUNTS), step, [*first, Bool(False)], mode))
    for found, x in zip(results, first, strict=False):
        x = x.numpy()
        for i in range(4):
            x = np.where(i < COUNTS, x * 3 + i, x)
        assert found == x.tolist()
    assert results[-1] == [n in (1, 2, 4) for n in COUNTS]


@both_modes
def test_trees_as_state(mode):
    def step(i, particle):
        particle.place += particle.extras["speed"]
        particle.extras["turn"] = particle.extras["turn"] * Matrix2f(1, 1, 0, 1)
        particle.extras["grid"] *= 2
        return particle

    extras = {"speed": Array2f(1, 2), "turn": Matrix2f(1), "grid": TensorXf([[1, 2], [3, 4]])}
    particle = Particle(Array2f(0), extras)
    assert iterate(UInt(2, 0, 3, 1), step, particle, mode) is particle
    assert lists(particle.place, extras["turn"][0, 1], extras["grid"], extras["speed"]) == [
        [[2, 0, 3, 1], [4, 0, 6, 2]], [2, 0, 3, 1], [[4, 2], [24, 8]], [[1], [2]],
    ]  # fmt: skip


@both_modes
def test_narrow_and_empty_state(mode):
    target = tj.zeros(UInt, 2)
    repeat(UInt(), lambda i: tj.scatter_add(target, 1, i), mode)
    widened = iterate(UInt(2), lambda i, x: x + Float(1, 2), Float(5), mode)
    single = iterate(UInt(3), lambda i, x: x * 2, Float(1), mode)
    empty = iterate(UInt(), lambda i, x: x * 2, Float(), mode)
    found = lists(target, widened, single, single + Float(1, 2), empty)
    assert found == [[0, 0], [7, 9], [8], [9, 10], []]


@both_modes
def test_aliases_behave_as_in_python(mode):
    def both(i, pair):
        a, b = pair
        a += 1
        b *= 2
        return a, b

    counts, x, y = UInt(2, 0, 1), Int(1, 2, 3), Int(1, 2, 3)
    iterate(counts, both, (x, x), mode)
    rebound = iterate(counts, lambda i, z: z + y, y, mode)
    swapped = iterate(counts, lambda i, pair: pair[::-1], (Int(1), Int(2)), mode)
    assert lists(x, y, rebound, *swapped) == [
        [10, 2, 8],
        [1, 2, 3],
        [3, 2, 6],
        [1, 1, 2],
        [2, 2, 1],
    ]


@both_modes
@pytest.mark.parametrize("in_state", [False, True])
def test_a_target_keeps_its_copies_and_earlier_reads(mode, in_state):
    target = UInt(1, 2, 3, 4)
    copy, before = UInt(target), tj.gather(UInt, target, UInt(0, 1))

    def step(i, given):
        when(i != 1, lambda: tj.scatter_add(given if in_state else target, 10, i), mode)
        return given

    iterate(UInt(2, 0, 3), step, target if in_state else None, mode)
    after = target + 1
    tj.scatter(target, 0, 3)
    assert lists(copy, before, after, target) == [
        [1, 2, 3, 4], [1, 2], [22, 3, 14, 5], [21, 2, 13, 0],
    ]  # fmt: skip


@pytest.mark.parametrize("how", ["Auto", "Direct", "Local", "Expand"])
def test_every_reduction_inside_a_nest(how):
    cases = [
        ("Add", np.add, "Float16"), ("Add", np.add, "UInt8"), ("Mul", np.multiply, "Int64"),
        ("Min", np.minimum, "Float"), ("Max", np.maximum, "Float64"), ("Max", np.maximum, "Int8"),
        ("Xor", np.bitwise_xor, "UInt64"), ("And", np.bitwise_and, "Int16"),
    ]  # fmt: skip
    targets = [getattr(auto, name)([3] * 5) for *_, name in cases]
    expected, lane = [target.numpy() for target in targets], tj.arange(UInt, 37)

    def update(i):
        for (op, *_), target in zip(cases, targets, strict=True):
            value = type(target)(lane % 7 + 1)
            tj.scatter_reduce(
                tj.ReduceOp[op], target, value, (lane + i) % 5, mode=tj.ReduceMode[how]
            )

    repeat(UInt(COUNTS), lambda i: when((lane + i) % 3 != 0, lambda: update(i)))
    lanes, turns = np.nonzero(np.arange(5) < COUNTS[:, None])
    lanes, turns = (x[(lanes + turns) % 3 != 0] for x in (lanes, turns))
    for (_, ufunc, _), values in zip(cases, expected, strict=True):
        ufunc.at(values, (lanes + turns) % 5, (lanes % 7 + 1).astype(values.dtype))
    assert lists(*targets) == [values.tolist() for values in expected]


@both_modes
def test_writes_and_atomics_inside_a_loop(mode):
    lane, total = tj.arange(UInt, 37), int(COUNTS.sum())
    counter, log, locked = UInt(0), tj.zeros(UInt, total), tj.zeros(UInt, 37)
    rows, marks, last = tj.zeros(Float, 74), tj.zeros(Bool, 37), tj.zeros(UInt, 37)

    def step(i, seen):
        tj.scatter(log, lane * 10 + i, tj.scatter_inc(counter, 0), mode=tj.ReduceMode.Permute)
        tj.scatter_add(rows, Array2f(1, 2), lane, mode=tj.ReduceMode.NoConflicts)
        tj.scatter(marks, ~tj.gather(Bool, marks, lane), lane)
        _, won = tj.scatter_cas(locked, 0, i + 5, lane)
        return seen + tj.scatter_exch(last, i, lane) + tj.select(won, UInt(100), 0)

    seen = iterate(UInt(COUNTS), step, UInt(0), mode)
    tj.eval(seen)
    assert sorted(log) == [n * 10 + i for n, count in enumerate(COUNTS) for i in range(count)]
    assert list(seen) == [sum(range(int(n) - 1)) + 100 * (n > 0) for n in COUNTS]
    assert list(rows) == np.outer(COUNTS, [1, 2]).ravel().tolist() and counter[0] == total
    assert list(marks) == list(COUNTS % 2 == 1) and list(locked) == list(5 * (COUNTS > 0))


@both_modes
def test_a_condition_may_read_and_write_a_target(mode):
    lane, values, asked = tj.arange(UInt, 3), UInt(0, 1, 2), UInt(0, 0, 0)

    def cond():
        tj.scatter_add(asked, 1, lane)
        return tj.gather(UInt, values, lane) < 2

    tj.while_loop((), cond, lambda: tj.scatter_add(values, 1, lane) or (), mode=mode)
    assert lists(values, asked) == [[2, 2, 2], [3, 2, 1]]


@both_modes
def test_a_shared_counter_indexes_a_tensor(mode):
    table = TensorXf([[1, 2], [3, 4], [5, 6]])
    total = iterate(UInt(0, 1, 2), lambda i, x: x + table[i + 1, 1].array, Float(0), mode)
    assert list(total) == [0, 4, 10]


@both_modes
@pytest.mark.parametrize("in_state", [False, True])
def test_only_running_lanes_write_to_a_tensor(mode, in_state):
    grid, row, lane = tj.zeros(TensorXf, (3, 2)), tj.zeros(TensorXf, 4), tj.arange(UInt, 3)

    def step(i, given):
        ours, theirs = given or (grid, row)
        ours[lane, i] = Float(lane + 1)
        theirs[Int(lane) - 3] += 1
        return given

    iterate(UInt(0, 2, 1), step, (grid, row) if in_state else None, mode)
    assert lists(grid, row) == [[[0, 0], [2, 2], [3, 0]], [0, 0, 2, 1]]


@pytest.mark.parametrize("together", [False, True])
def test_results_feed_operations_across_lanes(together):
    x, expected = iterate(UInt(COUNTS), lambda i, x: x * 2, UInt(1)), 2**COUNTS
    results = [tj.sum(x), tj.cumsum(x), x[3::2], x[UInt(5, 5, 0)], tj.max(x) - x, tj.tile(x, 2)]
    del x
    assert (lists(*results) if together else [list(x) for x in results]) == [
        x.tolist()
        for x in (
            expected.sum(keepdims=True), expected.cumsum(), expected[3::2], expected[[5, 5, 0]],
            16 - expected, np.tile(expected, 2),
        )
    ]  # fmt: skip


def test_a_late_result_sees_the_arrays_as_they_were():
    table, counts = UInt(1, 2, 3), UInt(3, 1)
    total = iterate(counts, lambda i, x: x + table[i], UInt(0))
    tj.scatter(table, 100, 0)
    counts += 1
    tj.eval(table, counts)
    assert list(total) == [6, 1]


def collatz(start):
    def body(x, steps):
        return tj.if_stmt((x,), x % 2 == 0, lambda x: x // 2, lambda x: 3 * x + 1), steps + 1

    return tj.while_loop((start, UInt(0)), lambda x, _: x != 1, body)


def test_a_loop_is_one_kernel_and_is_compiled_once(launches):
    assert list(collatz(UInt(1, 6, 27))[1] + 1) == [1, 9, 112]
    assert list(collatz(UInt(2, 3, 4, 7))[1] + 1) == [2, 8, 3, 17]
    assert [launch["cache_hit"] for launch in launches()] == [False, True]


def test_a_named_result_does_not_run_its_loop_again(launches):
    x, steps = collatz(UInt(1, 6, 27))
    assert list(steps * 2) == [0, 16, 222] and len(launches()) == 1
    assert lists(x, steps) == [[1, 1, 1], [0, 8, 111]] and not launches()


def test_effects_run_once_whichever_result_is_wanted(launches):
    target = UInt(0)
    step = lambda i, x: tj.scatter_add(target, 1, i * 0) or (x[0] + 1, x[1] + 2)  # noqa: E731
    a, b = iterate(UInt(2, 3), step, (UInt(0), UInt(0)))
    doubled = b * 2
    del b
    assert [list(x) for x in (a, target, doubled, target)] == [[2, 3], [5], [8, 12], [5]]


@pytest.mark.only("cpu")
def test_a_uniform_counter_stays_scalar(launches):
    table = Float(1, 2, 3)
    x = iterate(tj.opaque(UInt, 3), lambda i, x: x * table[i], Float(COUNTS))
    text = tj.kernel_source(x, target="avx2")
    assert "phi i32" in text and not re.search(r"phi <\d+ x i32>|masked.gather", text)
    assert ".entry" in tj.kernel_source(x, target="sm_90") and not launches()
    assert list(x) == list(COUNTS * 6)


@pytest.mark.only("cpu")
def test_thousands_of_regions_in_a_row(launches):
    x, total, counts, target = UInt(0, 0), UInt(0), UInt(1, 2), UInt(0)
    for _ in range(1000):
        x = iterate(counts, lambda i, x: x + 1, x)
        when(counts == 2, lambda: tj.scatter_add(target, 1, 0))
    assert list(target) == [1000] and list(x) == [1000, 2000]
    for _ in range(300):
        total += iterate(counts, lambda i, x: x + 1, UInt(0))
    assert list(total) == [300, 600]
    assert max(launch["ir"].getvalue().count(" loop.while_loop") for launch in launches()) < 600


def test_threads_trace_at_once_with_shared_arrays():
    table, counts, barrier, results = UInt(1, 2, 3, 4), UInt(2, 0, 3), threading.Barrier(2), {}

    def work(scale):
        def arm(i, total, table):
            barrier.wait(10)
            total += table[i] * scale
            barrier.wait(10)

        def step(i, state):
            tj.if_stmt((i, *state), i != 1, arm, lambda *_: None)
            return state

        total, _ = iterate(counts, step, (UInt(0), table))
        barrier.wait(10)
        chosen = tj.if_stmt((counts,), counts > 0, lambda n: n + barrier.wait(10) * 0, lambda n: n)
        results[scale] = lists(total, chosen)

    other = threading.Thread(target=work, args=[10])
    other.start()
    work(1)
    other.join()
    assert results == {1: [[1, 0, 4], [2, 0, 3]], 10: [[10, 0, 40], [2, 0, 3]]}
    assert lists(table, counts) == [[1, 2, 3, 4], [2, 0, 3]]


@pytest.mark.only("cpu")
def test_ctrl_c_stops_an_endless_loop():
    run_python("""
        from tests.support.bodies import iterate

        def spin(x):
            inner = lambda x: iterate(UInt(2), lambda i, x: x * 3, x)
            return tj.while_loop((x,), lambda x: x % 2 == 1, lambda x: (inner(x),))[0]

        # In the last two, only one task is endless, and any worker may have it.
        for threads, size, odd in [(1, 1, 0), (1, 10**5, 5), (3, 10**5, 0), (3, 10**5, 99_999)]:
            tj.set_thread_count(threads)
            assert tj.all(spin(UInt(np.zeros(size))) == 0)
            x = spin(UInt(np.arange(size) == odd))
            ctrl_c_after(0.15)
            start = time.monotonic()
            try:
                tj.all(x == 0).item()
                raise SystemExit("it ended")
            except KeyboardInterrupt:
                assert time.monotonic() - start < 3
        assert list(spin(UInt(2, 4))) == [2, 4]
    """)


@pytest.mark.only("cpu")
def test_ctrl_c_reaches_a_worker_that_waits_for_an_endless_task():
    run_python("""
        import faulthandler
        faulthandler.dump_traceback_later(30, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        tj.set_flag(tj.JitFlag.Deterministic, True)
        tj.set_thread_count(4)

        def scattered(x):
            tj.scatter_add(totals := tj.zeros(Float, 2**21), Float(x), x)
            return totals

        def spin(odd):
            x = UInt(np.arange(10**6) == odd)
            return tj.while_loop((x,), lambda x: x % 2 == 1, lambda x: (x * 3,))[0]

        for consume in (scattered, tj.cumsum):
            tj.eval(consume(spin(-1)))
            for odd in (70_000, 140_000, 210_000):  # Any worker may have its task.
                result = consume(spin(odd))
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                try:
                    tj.eval(result)
                    raise SystemExit("it ended")
                except KeyboardInterrupt:
                    del result
    """)


@both_modes
def test_a_body_writes_to_one_target_twice(mode):
    pairs, lane = tj.zeros(Int, 8), tj.arange(UInt, 2)

    def write(i):
        tj.scatter(pairs, Int(i) + 1, lane * 4 + 2 * i)
        tj.scatter(pairs, -Int(i) - 1, lane * 4 + 2 * i + 1)

    repeat(UInt(2, 1), write, mode)
    assert list(pairs) == [1, -1, 2, -2, 1, -1, 0, 0]


def grown(step, mode):
    """A loop whose state starts with size 1, and has a value for each lane after one iteration."""
    state = Int(0), Float(0)
    body = lambda i, v: (i + 1, step(v) + Float(10, 1))  # noqa: E731
    return tj.while_loop(state, lambda i, v: i < Int(3, 3), body, mode=mode)[1]


@pytest.mark.parametrize("size", [len, tj.width, lambda v: v.shape[0]])
def test_state_that_grows_has_the_size_of_the_loop(size):
    assert list(grown(lambda v: Float(size(v)), "symbolic")) == [12, 3]


@pytest.mark.parametrize(
    "step",
    [
        tj.reverse,
        tj.sort,
        lambda v: v[::-1],
        lambda v: tj.sum(TensorXf(v)).array,
        lambda v: Float(xp.roll(xp.asarray(v), 1)),
    ],
)
def test_state_that_grows_is_not_taken_for_one_element(step):
    with pytest.raises(RuntimeError, match="evaluated"):
        grown(step, "symbolic")
    expected = np.zeros(1, np.float32)
    for _ in range(3):
        expected = step(Float(expected)).numpy() + np.float32([10, 1])
    assert list(grown(step, "evaluated")) == list(expected)
