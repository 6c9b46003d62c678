"""What a body does outside its state happens lane by lane, or else is refused and undone."""

import contextvars
import ctypes
import functools
import heapq
import importlib
import io
import itertools
import queue
import random
import re
import sys
import threading
import time
import weakref
from collections import OrderedDict, UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.bodies import both_modes, iterate, lists, repeat, when
from tests.support.processes import run_python
from tracejit._transforms.control import side_effects
from tracejit.auto import PCG32, Array2f, Bool, Float, UInt

pytestmark = pytest.mark.only("cpu")
hits = None


class Counter:
    def __init__(self, count=None):
        self.count = UInt(0, 0, 0) if count is None else count

    def step(self):
        self.count = self.count + 1

    @property
    def next(self):
        return self.step()

    def __call__(self):
        self.step()

    def __getitem__(self, key):
        self.step()


class Inheriting(Counter):
    pass


class Table(dict):
    pass


@dataclass(slots=True)
class Slotted:
    count: UInt


def bump(holder):
    holder.count = holder.count + 1


def hit():
    global hits
    hits = hits + 1


@tj.syntax
def with_syntax(turns, action):
    while turns > 0:
        if turns != 2:
            action()
        turns -= 1


def constructs(mode):
    """Ways to run an action, each with the number of times that the three lanes do."""
    flags = tj.JitFlag.SymbolicLoops | tj.JitFlag.SymbolicConditionals | tj.JitFlag.SymbolicCalls
    tj.set_flag(flags, mode == "symbolic")
    return [
        (lambda action: repeat(UInt(2, 0, 1), lambda i: action()), [2, 0, 1]),
        (lambda action: when(Bool(False, True, True), action), [0, 1, 1]),
        (lambda action: tj.switch(UInt(1, 0, 2), [lambda: [action()][:0], list, None]), [0, 1, 0]),
        (lambda action: with_syntax(UInt(3, 0, 2), action), [2, 0, 1]),
    ]


def assert_by_lane(action, read, mode):
    for run, counts in constructs(mode):
        before = np.broadcast_to(read(), 3)
        run(action)
        assert np.array_equal(read(), before + counts)


@both_modes
def test_variables(monkeypatch, mode):
    total = Float(1)

    def add():
        nonlocal total
        total = total + 1

    assert_by_lane(add, lambda: total, mode)
    monkeypatch.setitem(globals(), "hits", UInt(0))
    assert_by_lane(hit, lambda: hits, mode)


def test_a_global_with_a_computed_name():
    """In a process of its own, since any global may be meant, and these lead to all of pytest."""
    code = """
        from tests.support.bodies import repeat, when

        def by_name():
            globals()["hi" + "TS".lower()] += 1

        for is_symbolic in (True, False):
            tj.set_flag(tj.JitFlag.SymbolicLoops | tj.JitFlag.SymbolicConditionals, is_symbolic)
            hits = UInt(0)
            repeat(UInt(2, 0, 1), lambda i: by_name())
            when(Bool(False, True, True), by_name)
            print(hits)
    """
    assert run_python(code).splitlines() == ["[2, 1, 2]"] * 2


def test_without_strict_an_assignment_happens_once():
    counter, calls = Counter(), 0

    def arm():
        nonlocal calls
        calls += 1
        counter.step()

    tj.if_stmt((), Bool(True, False, False), arm, lambda: None, strict=False)
    assert (list(counter.count), calls) == ([1, 1, 1], 1)


def by_match(counter):
    match counter:
        case Counter(count=count):
            counter.count = count + 1


def _add_at(address):
    count = ctypes.cast(address, ctypes.py_object).value
    count += 1


def _delegate(counter):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(counter.step).result()


WAYS = {
    "deep": lambda c: partial(
        lambda s: bump(s.films[0]["main"]), SimpleNamespace(films=[{"main": c}])
    ),
    "property": lambda c: lambda: c.next,
    "call": lambda c: lambda: c(),
    "item": lambda c: lambda: c[0],
    "default": lambda c: lambda x=c: x.step(),
    "setattr": lambda c: lambda name="COUNT": setattr(c, name.lower(), c.count + 1),
    "vars": lambda c: lambda: vars(c).update({k: x + 1 for k, x in vars(c).items()}),
    "getattr": lambda c: lambda name="STEP": getattr(c, name.lower())(),
    "match": lambda c: partial(by_match, c),
    "method": lambda c: c.step,
    "in place": lambda c: lambda: c.count.__iadd__(1),
    "weak": lambda c: partial(lambda r: r().step(), weakref.ref(c)),
    "proxy": lambda c: partial(lambda r: r.step(), weakref.proxy(c)),
    "another thread": lambda c: partial(_delegate, c),
    "unseen": lambda c: partial(_add_at, id(c.count)),
    "cached": lambda c: partial(lambda get: get().step(), functools.cache(lambda: c)),
}
HOLDERS = {
    "set": lambda c: {c},
    "frozenset": lambda c: frozenset([c]),
    "deque": lambda c: deque([c]),
    "keys": lambda c: {c: 0},
    "values": lambda c: {0: c}.values(),
    "proxy of a dict": lambda c: MappingProxyType({c: 0}),
    "subclass": lambda c: Table({c: 0}),
    "UserDict": lambda c: UserDict({c: 0}),
    "object array": lambda c: np.fromiter([c], object),
    "the last of many": lambda c: [*[SimpleNamespace(step=int) for _ in range(200)], c],
}
WAYS |= {
    name: lambda c, hold=hold: partial(lambda xs: [x.step() for x in xs], hold(c))
    for name, hold in HOLDERS.items()
}


@both_modes
@pytest.mark.parametrize("way", WAYS)
def test_an_object_is_found_however_it_is_reached(way, mode):
    counter = Inheriting()
    assert_by_lane(WAYS[way](counter), lambda: counter.count, mode)


@both_modes
def test_slots_classes_modules_and_threads(mode):
    class Statistics:
        count = UInt(0)

    module, table, local = ModuleType("settings"), Table(), threading.local()
    module.__file__, module.count, table.count, local.count = __file__, UInt(0), UInt(0), UInt(0)
    for holder in (Slotted(UInt(0)), Statistics, module, table, local):
        assert_by_lane(partial(bump, holder), partial(getattr, holder, "count"), mode)


@both_modes
@pytest.mark.parametrize("make", [list, deque, lambda x: OrderedDict(enumerate(x))])
def test_items(make, mode):
    outside, key = make([Float(0) for _ in range(500)]), 400

    def add():
        outside[key] = outside[key] + 1

    assert_by_lane(add, lambda: outside[400], mode)


@both_modes
def test_structures_components_flags_and_generators(mode):
    scene = SimpleNamespace(best=Slotted(UInt(0)), v=Array2f(0, 0), found=False, rng=PCG32(3))
    first = PCG32(scene.rng)

    def change():
        scene.best = Slotted(scene.best.count + 1)
        scene.v.x, scene.v.y = scene.v.y + 1, scene.v.x + 1
        scene.found = True
        scene.rng.next_uint32()

    (run, counts), *_ = constructs(mode)
    run(change)
    assert lists(scene.best.count, scene.v.x, scene.rng - first) == [counts] * 3
    assert list(scene.found) == [True, False, True]


@both_modes
def test_an_array_is_changed_in_place_and_then_moved(mode):
    pair = [UInt(5), UInt(1)]

    def action(_):
        pair[0] += 1
        pair[0], pair[1] = pair[1], pair[0]

    repeat(UInt(0, 1, 2), action, mode)
    assert lists(*pair) == [[5, 1, 6], [1, 6, 2]]


def test_syntax_leaves_a_global_that_it_only_reads_in_place(monkeypatch):
    @tj.syntax
    def loop(n):
        while n > 0:
            seen.append(hits is first)
            n -= hits

    seen, first = [], UInt(1)
    monkeypatch.setitem(globals(), "hits", first)
    loop(UInt(1, 2))
    assert seen == [True]


@both_modes
def test_a_number_may_be_replaced_by_an_array(mode):
    one = UInt(1)
    for run, counts in constructs(mode):
        counter = Counter(0)
        run(lambda: setattr(counter, "count", counter.count + one))  # noqa: B023
        assert list(counter.count) == counts
        counter = Counter((one, 0))
        run(lambda: setattr(counter, "count", (one, counter.count[1] + one)))  # noqa: B023
        assert list(counter.count[1]) == counts


@both_modes
def test_so_may_one_in_the_state(mode):
    @tj.syntax
    def triangle(n):
        total, pair = 0, (1, 2.0)
        while tj.hint(n > 0, mode=mode):
            total, pair, n = total + n, (pair[0] + n, pair[1] * Float(2)), n - 1
        return total, *pair

    assert lists(*triangle(UInt(3, 0, 1))) == [[6, 0, 1], [7, 1, 2], [16, 2, 4]]
    with pytest.raises(RuntimeError, match="type must stay"):
        iterate(UInt(1, 2), lambda i, x: i, 0.5, mode)


@both_modes
def test_a_class_has_the_value_for_the_other_lanes(mode):
    class Film:
        count, depth = UInt(5), 0

    def action():
        film.depth += 1
        bump(film)
        film.depth -= 1

    for run, counts in constructs(mode):
        film = Film()
        run(action)
        assert lists(film.count - 5, Film.count) == [counts, [5]]


@both_modes
def test_a_constructor_and_the_hook_of_a_module(mode):
    class Ray:
        def __init__(self):
            counter.step()

    counter, module = Counter(), ModuleType("lazy")
    module.__file__, module.__getattr__ = __file__, partial(getattr, counter)
    for action in (partial(lambda x: type(x)(), Ray()), lambda: module.step()):
        assert_by_lane(action, lambda: counter.count, mode)


@both_modes
def test_an_array_that_starts_a_variable_and_is_changed_by_its_own_name(mode):
    def step(_, best):
        counter.count += 1
        return best + 2

    counter = Counter()
    if mode == "symbolic":
        with pytest.raises(RuntimeError, match=r"'counter.count' is in the state under another"):
            iterate(UInt(3, 2, 1), step, counter.count, mode)
    iterate(UInt(3, 2, 1), step, counter.count if mode == "evaluated" else UInt(0), mode)
    assert list(counter.count) == [3, 2, 1]


@both_modes
def test_one_array_in_the_state_and_outside_is_replaced_in_both(mode):
    def body(i, given):
        table["count"] = given["count"] + 2
        bump(counter)
        return i + 1, given

    counter = Counter()
    table = {"count": counter.count}
    tj.while_loop((UInt(0), table), lambda i, _: i < UInt(2, 0, 1), body, mode=mode)
    assert lists(table["count"], counter.count) == [[4, 0, 2], [2, 0, 1]]


@both_modes
def test_every_arm_may_fill_a_place(mode):
    hit = SimpleNamespace()
    arms = [partial(setattr, hit, "t", Float(value)) for value in (1, 2)]
    tj.if_stmt((), Bool(True, False), *arms, mode=mode)
    assert list(hit.t) == [1, 2]


def test_the_methods_of_instances():
    counters = [Counter(), Counter()]
    tj.Instances([*counters, None], UInt(1, 2, 0)).step()
    assert lists(*[x.count for x in counters]) == [[0, 0, 1], [1, 0, 0]]


def test_an_attribute_of_the_state_that_is_no_field():
    @dataclass
    class Path:
        depth: UInt

    def body(path):
        path.depth = path.depth + path.count
        bump(path)
        return (path,)

    path = Path(UInt(0, 0))
    path.count = UInt(1, 5)
    tj.while_loop((path,), lambda path: path.depth < 5, body)
    assert lists(path.depth, path.count) == [[6, 5], [4, 6]]


def test_nested_loops_are_not_traced_exponentially_often():
    counter, tracings = Counter(), []

    def nest(depth):
        if not depth:
            tracings.append(None)
            return counter.step()
        return repeat(UInt(1, 0, 2), lambda i: nest(depth - 1))

    nest(6)
    assert list(counter.count) == [1, 0, 64] and len(tracings) < 30


def _count(s):
    s.calls += 1


def _fill(s):
    s.best = s.x * 2


def _accumulate(s):
    s.best = s.x if s.best is None else s.best + s.x


def _mark_first_visit(s):
    if s.best is None:
        s.best = 1
        return True
    return False


REFUSED = {
    "assigns to 's.calls' a Python int": _count,
    "assigns to 's.best', which has no value": _fill,
    "assigns to 's.best'": _accumulate,
    "assigns to 's.name' a Python str": lambda s: setattr(s, "name", "hit"),
    "changes the set 's.seen'": lambda s: s.seen.add(1),
    "changes the list 's.stack'": lambda s: s.stack.append(len(s.stack)),
    "changes the list": lambda s: heapq.heappush(s.stack, 1),
    "changes the ndarray 's.grid'": lambda s: s.grid.fill(1),
    "changes 's.image' from outside it, an array of tracejit.numpy": lambda s: s.image.__iadd__(1),
    "changes the deque": lambda s: s.jobs.get(),
    "draws from another": lambda s: s.python.random(),
    "draws from a": lambda s: s.numpy.random(),
    "advances the iterator 's.steps'": lambda s: next(s.steps),
    "advances the iterator 's.numbers'": lambda s: next(s.numbers),
    "advances the iterator": lambda s: next(s.lazy),
    "advances the iterator 's.cycle'": lambda s: next(s.cycle),
    "advances the iterator 's.file'": lambda s: next(s.file),
    "'s.simple": lambda s: s.simple.get(),
    "changes the ContextVar": lambda s: s.variable.set(1),
    "assigns to 's.best', which": _mark_first_visit,
}


@both_modes
@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_differ_by_lane_is_refused_and_undone(words, mode):
    def plain(s):
        generators = s.python.getstate(), s.numpy.bit_generator.state
        return repr([s.calls, s.best, s.name, s.seen, s.stack, s.grid, s.image, generators])

    for run, _ in constructs(mode)[:2]:
        s = SimpleNamespace(calls=0, best=None, name="", seen=set(), stack=[], grid=np.zeros(2))
        s.x, s.image, s.jobs = Float(1, 2, 3), xp.zeros(3), queue.Queue()
        s.python, s.numpy = random.Random(0), np.random.default_rng(0)
        s.steps, s.numbers, s.lazy = iter([1, 2]), itertools.count(), (x for x in range(9))
        s.cycle, s.file, s.simple = (
            itertools.cycle([1, 2]),
            io.StringIO("\n" * 9),
            queue.SimpleQueue(),
        )
        s.variable = contextvars.ContextVar("variable")
        s.jobs.put(1), s.simple.put(1), next(s.cycle), next(s.cycle), next(s.cycle)
        before = plain(s)
        with pytest.raises(RuntimeError, match=re.escape(words)):
            run(lambda s_=None: REFUSED[words](s))  # noqa: B023
        assert plain(s) == before


def test_evaluated_code_may_change_anything_if_its_lanes_agree():
    s, numbers = SimpleNamespace(calls=0, total=xp.zeros(5)), itertools.count(1)

    def action():
        s.calls += next(numbers)
        s.total += 1

    repeat(UInt(3, 3), lambda i: action(), "evaluated")
    when(Bool(False, False), partial(_count, s), "evaluated")
    assert (s.calls, s.total.tolist()) == (6, [3] * 5)


def test_an_evaluated_body_does_not_lose_a_scatter_to_other_lanes():
    def arm(x):
        tj.scatter_add(x, 10, UInt(1, 0))
        x += 1

    with pytest.raises(RuntimeError, match="both scatters"):
        tj.if_stmt((Float(0, 0),), Bool(True, False), arm, lambda x: None, mode="evaluated")


@both_modes
def test_caches_may_be_filled(mode):
    class Scene:
        def __init__(self):
            self._scale, self._tables = None, {}

        def scale(self):
            if self._scale is None:
                self._scale = Float(2, 3)
            return self._scale

        def table(self, key):
            if key not in self._tables:
                self._tables[key] = Float(key, key)
            return self._tables[key]

        @functools.cached_property
        def bias(self):
            return Float(0, 1)

    scene, one = Scene(), functools.lru_cache(lambda: Float(1, 1))
    step = lambda _, x: x * scene.scale() * scene.table(1) * one() + scene.bias  # noqa: E731
    assert list(iterate(UInt(0, 2), step, Float(1), mode)) == [1, 13]
    assert list(step(0, Float(1))) == [2, 4]


class Lazy:
    table = other = None

    def build(self):
        self.table = Float(2)

    def by_method(self):
        if self.table is None:
            self.build()
        return self.table

    def two_at_once(self):
        if self.table is None:
            self.table, self.other = Float(1), Float(2)
        return self.table * self.other

    def by_truth(self):
        if not self.other:
            self.other = [2]
        return Float(self.other[0])

    def by_default(self):
        return self.tables.setdefault("key", Float(2))

    def beside_an_iterator(self):
        return Float(self.tables.get("scale", 2))


@both_modes
@pytest.mark.parametrize("way", [x for x in vars(Lazy) if x.startswith(("by", "two", "beside"))])
def test_other_ways_to_write_a_cache(way, mode):
    lazy = Lazy()
    lazy.tables = {"colours": itertools.cycle("rgb")}
    result = tj.if_stmt((), Bool(False, True), getattr(lazy, way), lambda: Float(0), mode=mode)
    assert list(result) == [0, 2]


@pytest.mark.parametrize("is_function", [False, True])
def test_a_cache_that_is_filled_and_then_changed_is_no_cache(is_function):
    class Film:
        @functools.cached_property
        def count(self):
            return UInt(0)

    film, cached = Film(), functools.cache(lambda: UInt(0))
    with pytest.raises(RuntimeError, match=r"'film.count'|the cache of"):
        repeat(UInt(3, 2, 1), lambda i: (cached() if is_function else film.count).__iadd__(1))


@both_modes
def test_any_entry_of_a_log_counts_for_its_own_lanes(mode):
    terms, x = [], Float(1, 1, 1)
    when(Bool(False, True, True), lambda: terms.append(Float(5)), mode)
    when(Bool(True, True, False), lambda: terms.append(x), mode)
    assert lists(sum(terms), x) == [[1, 6, 5], [1, 1, 1]]


@both_modes
def test_a_log_may_grow_and_has_zeros_for_the_other_lanes(mode):
    log, x = ["start"], Float(1, 2, 3)
    when(x > 1, lambda: log.append(("seen", x * 10)), mode)
    assert (log[0], log[1][0], list(log[1][1])) == ("start", "seen", [0, 20, 30])


def test_a_body_that_raises_takes_its_arrays_back():
    counter = Counter()

    def action(i):
        counter.count = i
        raise KeyError

    with pytest.raises(KeyError):
        repeat(UInt(1, 2, 3), action)
    assert list(counter.count) == [0, 0, 0]


@pytest.mark.parametrize("imports", ["", "import tracejit"])
def test_the_code_of_an_installed_package(imports, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "tallies.py").write_text(
        f"{imports}\ncalls = 0\n"
        "def _bump(x):\n    x.count = x.count + 1\n"
        "def bump(x):\n    global calls, total\n    calls += 1\n    total = total + 1\n"
        "    _bump(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    tallies = importlib.import_module("tallies")
    del sys.modules["tallies"]
    monkeypatch.setitem(sys.modules, "tallies", tallies)
    counter, tallies.total = Counter(), UInt(0)
    repeat(UInt(2, 0, 1), lambda i: tallies.bump(counter))
    assert lists(counter.count, tallies.total) == [[2, 0, 1]] * 2
    del sys.modules["tallies"]


def test_a_branch_for_each_object_does_not_walk_them_all(monkeypatch):
    scene, sizes = SimpleNamespace(shapes=[Counter() for _ in range(300)]), []
    walk = side_effects._walk
    monkeypatch.setattr(side_effects, "_walk", lambda *x: sizes.append(y := walk(*x)) or y)
    for i in (7, -1):
        tj.if_stmt((), Bool(True, False, True), lambda i=i: scene.shapes[i].step(), lambda: None)
        when(Bool(True, False, True), lambda: scene.shapes[i].step())  # noqa: B023
    assert lists(scene.shapes[7].count, scene.shapes[299].count) == [[2, 0, 2]] * 2
    assert max(len(x.objects) for x in sizes) < 30


def test_odd_objects_within_reach_do_no_harm():
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    class Settings(metaclass=Comparing):
        scale = 2

    class Doubling(dict):
        def values(self):
            return [2 * x for x in super().values()]

        def get(self, key, default=None):
            return 2 * super().get(key, default)

    settings, table, dead = Settings(), Doubling(a=Float(1)), weakref.proxy(Counter())

    def step(_, x):
        return x * settings.scale + table.get("a") if settings.scale else dead

    assert list(iterate(UInt(1, 2), step, Float(1))) == [4, 10]


@both_modes
def test_another_thread_may_change_what_the_body_only_reads(mode):
    scene, x = SimpleNamespace(scale=Float(2), frames=0), Float(1, 2)
    go, done = threading.Event(), threading.Event()

    def elsewhere():
        nonlocal x
        go.wait()
        scene.frames += 1
        x += 10
        done.set()

    def arm(y):
        result = y * scene.scale + scene.frames
        go.set()
        done.wait()
        return result

    threading.Thread(target=elsewhere).start()
    result = tj.if_stmt((x,), x > 1, arm, lambda y: Float(0), mode=mode)
    assert (lists(result, x), scene.frames) == ([[0, 4], [11, 12]], 1)


@both_modes
def test_threads_each_change_their_own_part_of_one_scene(mode):
    class Tile(Counter):
        def step(self):
            self.count = self.count + len(list(tiles)) // 4
            time.sleep(0.001)

    def work(n):
        def add(_):
            rows[n]["count"] = rows[n]["count"] + 1
            tile.step()

        tile = tiles[n]
        repeat(UInt(3, 2, 1), add, mode)

    tiles, rows = [Tile() for _ in range(4)], [{"count": UInt(0)} for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        assert lists(*[x.count for x in tiles], *[x["count"] for x in rows]) == [[3, 2, 1]] * 8
        list(pool.map(lambda tile: tj.freeze(tile.step)(), tiles))
        assert lists(*[x.count for x in tiles]) == [[4, 3, 2]] * 4


def test_syntax_follows_such_places_by_lane():
    @dataclass
    class Film:
        total: Float

    @tj.syntax
    def develop(film, x):
        if x > 1:
            film.total = film.total + 1
        else:
            film.weight = film.weight + 1
            film.counter.step()

    film = Film(Float(1, 2))
    film.weight, film.counter = Float(5, 5), Counter(UInt(1, 2))
    develop(film, Float(1, 2))
    assert lists(film.total, film.weight, film.counter.count) == [[1, 3], [6, 5], [2, 2]]
