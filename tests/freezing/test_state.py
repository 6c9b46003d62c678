"""Whatever Python state a frozen function uses, it gives what the plain function gives."""

import argparse
import array
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import operator
import os
import random
import time
import warnings
from collections import ChainMap, OrderedDict, UserDict, UserList, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest

import tracejit as tj
from tracejit._transforms.freezing import function as frozen_function
from tracejit.auto import Float, TensorXf

pytestmark = pytest.mark.only("cpu")
CLOCKS = SimpleNamespace(a=time.time)
LOGGER = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def soon_written(monkeypatch):
    monkeypatch.setattr(frozen_function, "WORTH_WRITING", 1)


class Thing:
    __match_args__ = ("gain",)

    def __init__(self, gain=2.0):
        self.gain = gain

    def doubled(self):
        return 2 * self.gain


class Table(dict):
    pass


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float
    folder: Path = Path("out")
    rng: object = dataclasses.field(default_factory=np.random.default_rng)


class Level(enum.IntEnum):
    LOW = 2
    HIGH = 3


def by_match(thing):
    match thing:
        case Thing(value):
            return value


def with_attribute(holder, gain):
    holder.gain = gain
    return holder


def set_gain(thing):
    thing.gain = 3.0


def set_first(items):
    items[0] = 3.0


def _copying():
    class Copy:
        def __init__(self):
            self.gain = original.gain

    original = Thing()
    return SimpleNamespace(change=lambda: set_gain(original), copy=Copy())


# How to make the state, read a number from it, and change that in place.
READS = {
    "vars": (Thing, lambda x: sum(vars(x).values()), set_gain),
    "__dict__": (Thing, lambda x: sum(x.__dict__.values()), set_gain),
    "getattr": (Thing, lambda x: getattr(x, "DOUBLED".lower())(), set_gain),
    "attrgetter": (Thing, operator.attrgetter("gain"), set_gain),
    "match": (Thing, by_match, set_gain),
    "format": (Thing, lambda x: float("{0.gain}".format(x)), set_gain),  # noqa: UP030, UP032
    "copy": (Thing, lambda x: by_match(copy.copy(x)), set_gain),
    "argparse": (lambda: argparse.Namespace(gain=2.0), lambda x: len(repr(x).split("3")), set_gain),
    "equality": (
        lambda: SimpleNamespace(gain=2.0),
        lambda x: x == SimpleNamespace(**{"GAIN".lower(): 2.0}),
        set_gain,
    ),
    "subclass of dict": (lambda: with_attribute(Table(), 2.0), lambda x: x.gain, set_gain),
    "function": (lambda: with_attribute(lambda: 0, 2.0), lambda x: x.gain, set_gain),
    "class": (lambda: type("Settings", (), {"gain": 2.0}), lambda x: x().gain, set_gain),
    "set": (lambda: {Thing()}, lambda x: sum(y.gain for y in x), lambda x: set_gain(*x)),
    "keys": (lambda: {Thing(): 0}, lambda x: sum(y.gain for y in x), lambda x: set_gain(*x)),
    "order": (
        lambda: OrderedDict(a=2, b=3),
        lambda x: next(iter(x.values())),
        lambda x: x.move_to_end("a"),
    ),
    "proxy": (lambda: MappingProxyType({0: [2.0]}), lambda x: x[0][0], lambda x: set_first(x[0])),
    "lru_cache": (lambda: functools.cache(Thing), lambda x: x().gain, lambda x: set_gain(x())),
    "masked": (
        lambda: np.ma.array([2.0, 3.0]),
        lambda x: float(x.sum()),
        lambda x: x.__setitem__(0, np.ma.masked),
    ),
    "own class": (_copying, lambda x: type(x.copy)().gain, lambda x: x.change()),
    "level": (
        lambda: logging.getLogger("levels"),
        lambda x: 2 + x.isEnabledFor(logging.INFO),
        lambda x: x.setLevel(logging.INFO),
    ),
    "the last of many": (
        lambda: [Thing() for _ in range(300)],
        lambda x: x[-1].gain,
        lambda x: set_gain(x[-1]),
    ),
}
for make in (deque, UserList, functools.partial(array.array, "d"), np.array):
    READS[repr(make)[:30]] = (functools.partial(make, [2.0]), lambda x: float(x[0]), set_first)
for make in (UserDict, ChainMap):
    READS[make.__name__] = (lambda make=make: make({0: 2.0}), lambda x: x[0], set_first)


@pytest.mark.parametrize("name", READS)
def test_a_change_is_seen_and_like_calls_are_replayed(name):
    make, read, change = READS[name]
    frozen, state, found = tj.freeze(lambda x, state: x * read(state)), make(), []
    for step in range(10):
        if step == 5:
            change(state)
        found.append(frozen(Float(1, 2), state)[0])
        assert found[-1] == read(state)
    assert found[0] != found[-1] and frozen.n_recordings in (2, 3)


@pytest.mark.parametrize(
    "values",
    [
        [{1: 0}, {1.0: 0}, {True: 0}],
        [{1}, {1.0}, {True}],
        [[0.0], [-0.0], [np.float32(0)]],
        [[Level.LOW], [Level.HIGH], [2]],
        [namedtuple("Pair", "a b")(1, 2), (1, 2), (1, 3)],
        [[datetime.timedelta(1)], [datetime.timedelta(2)]],
    ],
)
def test_equal_values_that_behave_differently(values):
    def function(x, value):
        return x + sum(map(ord, repr(value)))

    frozen = tj.freeze(function)
    for value in values:
        for _ in range(3):
            assert frozen(Float(1, 2), value)[0] == function(Float(1, 2), value)[0]
    assert frozen.n_recordings == len(values)


def test_an_import_and_a_constructor(tmp_path, monkeypatch):
    (tmp_path / "frozen_settings.py").write_text("gain = 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Light:
        def __init__(self):
            import frozen_settings

            self.power = frozen_settings.gain

        def again(self):
            return type(self)()

    light = Light()
    frozen = tj.freeze(lambda x: x * light.again().power)
    assert [frozen(Float(1, 2))[0] for _ in range(3)] == [2] * 3
    __import__("frozen_settings").gain = 3
    assert frozen(Float(1, 2))[0] == 3


def test_what_it_does_not_use_does_not_matter():
    class Trainer:
        def __init__(self):
            self.gain, self.step, self.started, self.log = 2, 0, time.time(), iter([])

        def save(self):
            Path("checkpoint").write_text(str(self.step))

        @tj.freeze
        def scale(self, x, options):
            LOGGER.debug("tracing")
            is_fine = isinstance(self, Trainer) and hasattr(self, "gain")
            return x * getattr(self, "gain", 1) * options.gain * np.sqrt(4.0) * is_fine

    trainer, options = Trainer(), Options(3.0)
    for trainer.step in range(4):
        options.rng.random()
        assert list(trainer.scale(Float(1, 2), options)) == [12, 24]
    assert trainer.scale.n_recordings == 1


def test_a_path_that_it_does_not_take_does_not_matter():
    def function(x, is_timed):
        assert getattr(x, "SHAPE".lower())[0] > 1
        if is_timed:
            return x + time.perf_counter()
        return x + len(os.path.splitext("a.b"))

    frozen = tj.freeze(function)
    assert [frozen(Float(1, 2), False)[0] for _ in range(3)] == [3] * 3
    with pytest.warns(RuntimeWarning, match="perf_counter.*not frozen"):
        assert frozen(Float(0, 0), True)[0] > 0
    assert frozen.n_recordings == 1


def test_a_first_import_inside_has_its_effects_once(tmp_path, monkeypatch):
    (tmp_path / "frozen_tally.py").write_text("calls = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    @tj.freeze
    def function(x):
        import frozen_tally

        frozen_tally.calls += 1
        return x + frozen_tally.calls

    assert [function(Float(0, 0))[0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: with_attribute(ModuleType("made"), x),
        lambda x: with_attribute(lambda: 0, x),
        lambda x: type("Made", (), {"gain": x}),
        lambda x: type("Made", (), {"gain": x})(),
    ],
)
def test_a_new_module_function_or_class_that_holds_arrays(make):
    frozen = tj.freeze(lambda x: make(x + 1))
    with pytest.warns(RuntimeWarning, match="not frozen"):
        assert [frozen(Float(n, 0)).gain[0] for n in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("kind", [SimpleNamespace, argparse.Namespace, Thing])
def test_a_new_object_has_all_its_attributes(kind):
    frozen = tj.freeze(lambda x: kind(gain=x + 1))
    assert [frozen(Float(n, 0)).gain[0] for n in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, 3, 1], lambda x: x / tj.sum(x, axis=2, keepdims=True), lambda x: x @ x.mT],
)
def test_a_tensor_that_it_returns_does_not_tie_it_to_one_size(function):
    frozen = tj.freeze(function)
    for rows in (100, 101, 120):
        x = TensorXf(np.random.default_rng(rows).random((rows, 5, 3)))
        np.testing.assert_array_equal(frozen(x).numpy(), function(x).numpy())
    assert frozen.n_recordings == 1


def test_a_call_that_meets_new_code_does_not_disturb_a_recording():
    class Late:
        def read(self, thing):
            return thing.late

    @tj.freeze
    def function(x, other):
        time.sleep(0.1 if other is None else 0)
        return x * (shared.gain if other is None else other.read(shared))

    shared = Thing()
    shared.late = 5
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(function, Float(1, 2), None)
        time.sleep(0.03)
        assert (function(Float(1, 2), Late())[0], slow.result()[0]) == (5, 2)
    assert (vars(shared), function.n_recordings) == ({"gain": 2.0, "late": 5}, 2)


def _count():
    yield from itertools.count()


def _ticks(state):
    os.environ["TRACEJIT_TEST_TICKS"] = os.environ.get("TRACEJIT_TEST_TICKS", "") + "."
    return len(os.environ["TRACEJIT_TEST_TICKS"])


def _write(state):
    state[0] += 1
    return int(state[0])


def _draw_and_compress(generator):
    number = generator.random()
    tj.compress(Float(1, 2) > 1)
    return number


def _seeded(seed):
    return lambda: seed(0)


UNFROZEN = {
    "which is an iterator": (lambda: iter(range(9)), next),
    "is an iterator": (_count, lambda x: sum(y for y, _ in zip(x, range(2), strict=False))),
    "Random": (_seeded(random.seed), lambda _: random.random()),
    "numpy.random": (_seeded(np.random.seed), lambda _: np.random.rand()),
    "a draw from": (lambda: np.random.default_rng(0), lambda x: x.random()),
    "a draw": (lambda: random.Random(0), lambda x: x.randint(0, 99)),
    "depends on a mask": (lambda: np.random.default_rng(0), _draw_and_compress),
    "environ": (lambda: os.environ.pop("TRACEJIT_TEST_TICKS", None), _ticks),
    "a write to": (lambda: np.zeros(1), _write),
    "a write": (lambda: bytearray(1), _write),
}


@pytest.mark.parametrize("words", UNFROZEN)
def test_what_a_replay_cannot_repeat_runs_unfrozen_and_says_why_once(words):
    make, use = UNFROZEN[words]

    def run(function):
        state = make()
        return [function(Float(0, 0), state)[0] for _ in range(4)]

    frozen = tj.freeze(lambda x, state: x + use(state))
    with pytest.warns(RuntimeWarning, match=f"{words}.*not frozen") as caught:
        assert run(frozen) == run(frozen.f)
    assert (len(caught), frozen.n_recordings) == (1, 0)
    os.environ.pop("TRACEJIT_TEST_TICKS", None)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: time.perf_counter_ns(),
        lambda path: datetime.datetime.now().microsecond,
        lambda path: int(path.read_text()),
        lambda path: np.loadtxt(path).item(),
        lambda path: os.urandom(1)[0],
        lambda path: getattr(time, "TIME".lower())(),
        lambda path: sum(time.time() for _ in range(2)),
        lambda path: vars(CLOCKS)["A".lower()](),
    ],
)
def test_the_world_is_read_in_each_call(read, tmp_path):
    (path := tmp_path / "number").write_text("1")
    frozen = tj.freeze(lambda x: x + read(path))
    with pytest.warns(RuntimeWarning, match="not frozen"):
        frozen(Float(0, 0))
    assert frozen.n_recordings == 0


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (set, lambda x: x.add(1)),
        (lambda: deque([1], 2), lambda x: x.extendleft([2, 3])),
        (lambda: OrderedDict(a=1, b=2), lambda x: x.move_to_end("a")),
        (lambda: {1: 2}, lambda x: x.update({True: 3, 2.0: 4})),
        (UserList, lambda x: x.append(1)),
        (lambda: SimpleNamespace(a=1), lambda x: delattr(x, "a")),
    ],
)
def test_a_write_to_a_container_is_replayed(make, write):
    frozen = tj.freeze(lambda x, state: [write(state), x + 1])
    write(wanted := make())
    for _ in range(3):
        frozen(Float(1, 2), state := make())
        assert repr(state) == repr(wanted)
    assert frozen.n_recordings == 1


@pytest.mark.parametrize("make", [Thing, set, deque, bytearray, lambda: iter([1]), _count])
def test_each_call_has_its_own_results(make):
    frozen = tj.freeze(lambda x: (x + 1, make()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not frozen")
        results = [frozen(Float(1, 2))[1] for _ in range(3)]
    assert len(set(map(id, results))) == 3


@pytest.mark.parametrize(("size", "kept"), [(2, 5), (1000, 2)])
def test_recordings_are_bounded(size, kept, monkeypatch):
    monkeypatch.setattr(frozen_function, "_MOST_RECORDINGS", 5)
    monkeypatch.setattr(frozen_function, "_MOST_BYTES", 10_000)
    frozen = tj.freeze(lambda x, batch: x * Float(batch), warn_after=99)
    for step in range(12):
        assert frozen(Float(2), np.full(size, step, np.float32))[1] == 2 * step
    assert frozen.n_cached_recordings == len(frozen._buckets) == kept
