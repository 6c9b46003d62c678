"""What `@syntax` does with masks."""

import dataclasses
import itertools
import types

import numpy as np
import pytest

import tracejit as tj
from tracejit.auto import PCG32, Array3f, Bool, Float, Int, TensorXi, UInt32

cpu_only = pytest.mark.only("cpu")
FAR = None


def lanes(*arrays):
    tj.eval(arrays)
    values = [array.numpy().tolist() for array in arrays]
    return values if arrays[1:] else values[0]


def smallest_factor(n, T):
    if n < 2:
        return n, False
    k = T(2)
    while True:
        if k * k > n:
            return n, True
        if n % k == 0:
            return k, False
        k += 1


def test_a_return_from_an_endless_loop(mode):
    expected = np.transpose([smallest_factor(n, int) for n in range(30)]).tolist()
    assert lanes(*tj.syntax(smallest_factor)(tj.arange(Int, 30), Int)) == expected


def test_a_loop_with_jumps_is_one_kernel(launches):
    tj.eval(tj.syntax(smallest_factor)(tj.arange(Int, 30), Int))
    assert len(launches()) == 1


@dataclasses.dataclass
class Counter:
    value: Int

    def draw(self):
        self.value += 1
        return Int(self.value)


def test_lanes_that_have_left_have_no_effects(mode):
    @tj.syntax
    def f(x, counter, visits):
        while counter.draw() < 6:
            if counter.value == x:
                break
            tj.scatter_add(visits, 1, x)
        else:
            return
        for _ in range(2):
            if x == 3 and counter.draw() > 4:
                return
            counter.draw()

    counter, visits = Counter(Int(0)), tj.zeros(Int, 8)
    assert f(Int(1, 3, 7), counter, visits) is None
    assert lanes(counter.value, visits) == [[3, 6, 6], [0, 0, 0, 2, 0, 0, 0, 5]]


@cpu_only
def test_python_values_go_on_changing_after_a_jump():
    @tj.syntax
    def f(x):
        scale, i = 1, 0
        while i < 3:
            if x < scale:
                return Float(x) / scale
            scale *= 10
            i += 1
        x = Float(x)
        for scale in range(1, 5):
            if x < 1000 * scale:
                return x + scale

    assert lanes(f(Int(0, 5, 50, 2500))) == [0, 0.5, 0.5, 2503]


@cpu_only
def test_lanes_may_not_reach_the_end_if_others_return_a_value():
    @tj.syntax
    def f(x):
        if x > 0:
            return x
        if x < 0:
            return -x

    assert lanes(f(Int(-2, 3))) == [2, 3]
    with pytest.raises(RuntimeError, match="others reach its end"):
        f(Int(0, 3))


@cpu_only
def test_an_endless_iterator_ends_with_its_last_lane():
    @tj.syntax
    def g(x):
        result = Int(0)
        for k in itertools.count(1):
            if x < 10 * k:
                result = Int(k)
                break
        return result

    assert lanes(g(Int(0, 25, 999))) == [1, 3, 100]


@cpu_only
def test_a_python_value_that_would_differ_between_lanes_raises():
    @tj.syntax
    def f(x):
        for index in range(3):
            if x == index:
                break
        return index

    with pytest.raises(RuntimeError, match="index"):
        f(Int(0, 1))


@cpu_only
def test_temporaries_may_be_anything(mode):
    @tj.syntax
    def f(x):
        t = "text"
        while x < 5:
            if x < 2:
                t = Float(x) * 2
                x = Int(t) + 1
            else:
                t = [1, 2]
                x = x + t[1]
        return x

    assert lanes(f(Int(0, 2, 9))) == [5, 6, 9]


@cpu_only
def test_a_variable_is_only_missed_by_lanes_that_read_it(mode):
    @tj.syntax
    def one_path(x, limit):
        if x > 0:
            y = x * 2
        if x > limit:
            x = x + y
        return x

    @tj.syntax
    def from_the_loop(n):
        i = total = Int(0)
        while i < n:
            if i > 0:
                total = total + previous  # noqa: F821
            previous = i * i  # noqa: F841
            i = last = i + 1
        return total + last

    assert lanes(one_path(Int(0, 1, 2), 1), from_the_loop(Int(1, 4))) == [[0, 1, 6], [1, 9]]
    with pytest.raises(UnboundLocalError, match=r"'y' at .*test_lanes.py:\d+ is read by lanes"):
        one_path(Int(0, 1, 2), -1)
    with pytest.raises(UnboundLocalError, match="'last'"):
        from_the_loop(Int(0, 4))


@cpu_only
def test_a_lane_that_misses_a_variable_leaves_its_loop(mode):
    @tj.syntax
    def f(x):
        if x > 1:
            step = Int(1)
        while x < 5:
            x = x + step

    with pytest.raises(UnboundLocalError, match="'step'"):
        f(Int(0, 2))


@cpu_only
def test_logical_operators():
    @tj.syntax
    def f(x, table):
        inside = 0 <= x < len(table)
        value = tj.gather(Int, table, x) if inside else -1
        return value, not inside or value == 6, x > 0 and None is None and x < 2

    assert lanes(*f(Int(-1, 0, 1, 2), Int(5, 6))) == [[-1, 5, 6, -1], [1, 0, 1, 1], [0, 0, 1, 0]]


@cpu_only
def test_a_mask_of_one_lane_still_steers_python():
    @tj.syntax
    def f(x):
        rounds = 0
        while not tj.all(x > 4):
            x, rounds = x + 1, rounds + 1
        return rounds

    @tj.syntax
    def halvings(x):
        for rounds in range(99):
            if tj.max(x) < 2:
                return rounds
            x = x // 2

    assert (f(Int(2, 9)), halvings(Int(2, 9))) == (3, 3)


class Part:
    __slots__ = ("count",)


class Tally:
    def __init__(self):
        self.total, self.calls, self.parts, self.buffer = Int(0), 0, [Part()], np.zeros(2)
        self.parts[0].count = Int(0)

    def bump(self):
        self.parts[0].count = self.parts[0].count + 1


@cpu_only
def test_plain_objects_and_helpers_change_for_each_lane(mode):
    @tj.syntax
    def f(tally, x):
        found, counter = False, Counter(Int(0))
        draw = counter.draw

        def find():
            nonlocal found
            found = True

        while x > 0:
            fresh = Part()
            fresh.count = x
            tally.total = tally.total + fresh.count
            if x == 2:
                tally.bump()
                find()
            x = x - 1
            draw()
        return tally.total, tally.parts[0].count, found, counter.value

    assert lanes(*f(Tally(), Int(0, 1, 3))) == [[0, 1, 6], [0, 0, 1], [0, 0, 1], [0, 1, 3]]


@cpu_only
@pytest.mark.parametrize(
    ("case", "message"),
    [
        (0, "tally.calls"),
        (1, r"test_lanes.py:\d+ assigns to 'tally.extra'"),
        (2, "changes the ndarray 'tally.buffer'"),
        (3, "assigns to 'Tally.shared'"),
    ],
)
def test_an_assignment_that_cannot_be_for_some_lanes_raises(case, message):
    @tj.syntax
    def f(tally, x):
        if x > 0:
            if case == 0:
                tally.calls += 1
            elif case == 1:
                tally.extra = x
            elif case == 2:
                tally.buffer[0] = 1
            else:
                Tally.shared = x

    with pytest.raises(RuntimeError) as caught:
        f(tally := Tally(), Int(0, 1))
    assert caught.match(message) and tally.calls == 0


@cpu_only
def test_attributes_that_are_not_fields_are_state_too(mode):
    @tj.syntax
    def f(counters, x):
        while counters[0].draw() < x:
            counters[0].extra = counters[0].extra + 10

    counter = Counter(Int(0))
    counter.extra = Int(0)
    f([counter], Int(1, 3))
    assert lanes(counter.value, counter.extra) == [[1, 3], [0, 20]]


@cpu_only
def test_an_exception_is_not_caught_for_every_lane():
    @tj.syntax
    def f(x):
        try:
            if x < 0:
                raise ValueError("negative")
        except ValueError:
            x = Int(0)

    with pytest.raises(RuntimeError, match="cannot be caught for some lanes"):
        f(Int(-1, 1))


def test_a_generator_only_advances_in_lanes_that_draw(mode):
    @tj.syntax
    def tosses(rng):
        count, active = Int(0), Bool(True)
        while active:
            count += 1
            if count == 4:
                break
            active &= rng.next_float32() < 0.7
        return count

    rng, twin = PCG32(40), PCG32(40)
    draws = np.array(lanes(*[twin.next_float32() for _ in range(4)]))
    expected = 1 + np.cumprod(draws[:3] < 0.7, axis=0).sum(axis=0)
    following = draws[np.minimum(expected, 3), np.arange(40)]
    assert lanes(tosses(rng), rng.next_float32()) == [expected.tolist(), following.tolist()]


def test_vectors_and_local_memory(mode):
    @tj.syntax
    def digits(n):
        stack, size = tj.alloc_local(UInt32, 3, UInt32(0)), UInt32(0)
        while n > 0:
            stack[size] = n % 10
            n, size = n // 10, size + 1
        vector = Array3f(0)
        for i in range(3):
            if size == i:
                return vector
            vector[i] = stack[size - 1 - i]
        return -vector

    assert lanes(digits(UInt32(0, 42, 123))) == [[0, 4, -1], [0, 2, -2], [0, 0, -3]]


@cpu_only
def test_changes_in_place_reach_the_caller(mode):
    @tj.syntax
    def f(x, y):
        if x == 1:
            return
        while x < 4:
            x += 2
            y = y + 1

    f(x := Int(0, 1, 3), y := Int(0))
    assert lanes(x, y) == [[4, 1, 5], [0]]


@cpu_only
def test_hints():
    @tj.syntax
    def evaluated(x):
        seen = []
        while tj.hint(x < 3, mode="evaluated", label="up", max_iterations=9, exclude=[seen]):
            if x == 1:
                break
            seen.append(x[0])
            x += 2
        return seen

    @tj.syntax
    def unrolled(x):
        i = 0
        while tj.hint(True, mode="scalar"):
            i += 1
            if i > 3 or x < i:
                break
            x += 10
        return x

    @tj.syntax
    def lax(x, log):
        if tj.hint(x > 0, strict=False, include=[x]):
            log[0] = 1

    @tj.syntax
    def scalar(mask):
        if tj.hint(mask, mode="scalar"):
            return 1
        return 2

    assert evaluated(Int(0, 1)) == [0, 2]
    assert lanes(unrolled(Int(0, 1))) == [0, 31]
    lax(Int(0, 1), log := np.zeros(1))
    assert log[0] == 1
    assert scalar(Bool(False)) == 2
    with pytest.raises(SyntaxError, match="list of variables"):

        @tj.syntax
        def bad(x):
            while tj.hint(x > 0, exclude=x):
                pass


@cpu_only
def test_compression_and_tensors():
    @tj.syntax
    def steps(n, count):
        while tj.hint(n != 1, mode="evaluated", compress=True):
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            count += 1
        return count

    @tj.syntax
    def magnitude(x):
        if x < 0:
            return -x
        return x

    assert lanes(steps(UInt32(1, 2, 3, 4), UInt32(0))) == [0, 1, 7, 2]
    assert lanes(magnitude(TensorXi([[1, -2], [-3, 4]]))) == [[1, 2], [3, 4]]


@cpu_only
def test_a_tensor_of_one_element_takes_the_shape_of_its_lanes(mode):
    @tj.syntax
    def f(x):
        count, last, odd = TensorXi(0), TensorXi(0), TensorXi(0)
        if x % 2 == 1:
            odd += 1
        while x < 3:
            count += 1
            x, last = x + 1, x
        return count, last, odd

    expected = [[[3, 2], [0, 0]], [[2, 2], [0, 0]], [[0, 1], [1, 0]]]
    assert lanes(*f(TensorXi([[0, 1], [3, 4]]))) == expected


def test_the_last_of_very_many_objects_changes_for_each_lane():
    def bump(objects):
        objects[-1].value = objects[-1].value + 1

    @tj.syntax
    def run(objects, x):
        if x > 0:
            bump(objects)
        return objects[-1].value

    objects = [types.SimpleNamespace(value=Float(0)) for _ in range(1500)]
    assert list(run(objects, Float(0, 1))) == [0, 1]


def test_a_variable_that_is_only_read_may_be_assigned_by_a_method(mode, monkeypatch):
    monkeypatch.setitem(globals(), "FAR", Int(0, 0, 0))
    outer = Int(0, 0, 0)

    @tj.syntax
    def count(n):
        local, seen = Int(0, 0, 0), Int(0, 0, 0)

        class Counter:
            def add(self, amount):
                global FAR
                nonlocal outer, local
                FAR, outer, local = FAR + amount, outer + amount, local + amount

        counter = Counter()
        if n == 1:
            seen = FAR + outer + local
        else:
            counter.add(10)
        while n > 0:
            counter.add(1)
            seen = FAR + outer + local
            n -= 1
        return local, seen

    local, seen = count(Int(0, 1, 2))
    assert lanes(FAR, outer, local) == [[10, 1, 12]] * 3
    assert lanes(seen) == [0, 3, 36]
