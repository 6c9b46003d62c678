"""A frozen function does what the plain one would, and is seldom traced."""

import json
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.interrupts import interrupt
from tracejit._ops.flat.trees import leaves
from tracejit._transforms.freezing import function as frozen_function
from tracejit._transforms.freezing import recording
from tracejit.auto.ad import PCG32, Array2f, Array3f, Float, TensorXf, Texture1f, UInt
from tracejit.opt import SGD
from tracejit.runtime.settings import process

GAIN = 1.0
OFFSETS = np.zeros(2, np.float32)


@pytest.fixture(autouse=True, params=[1, 99], ids=["written", "interpreted"])
def soon_or_never_written(request, monkeypatch):
    for module in (frozen_function, recording):
        monkeypatch.setattr(module, "WORTH_WRITING", request.param)


def ramp(size, start=0.5):
    return Float(np.linspace(start, 2, size))


def assert_alike(got, want):
    tj.eval(got, want)
    for a, b in zip(leaves(got, stored=False), leaves(want, stored=False), strict=True):
        assert a.shape == b.shape
        assert_allclose(np.asarray(a), np.asarray(b), 1e-5, 1e-6)


def nest(x):
    def body(i, y):
        return i + 1, tj.if_stmt((y,), y > 1, lambda y: y * tj.gather(Float, x, i), lambda y: y + 1)

    return tj.while_loop((UInt(0), x), lambda i, _: i < 3, body)[1]


def splat(x):
    film, count = tj.zeros(Float, tj.width(x) // 2), tj.zeros(UInt, 1)
    index = tj.arange(UInt, tj.width(x)) % tj.width(film)
    tj.scatter_add(film, x, index)
    tj.eval(film)
    tj.if_stmt((), x > 1, lambda: tj.scatter_add(film, x, index), lambda: None)
    return film, tj.sum(tj.scatter_inc(count, index & 0)), count


ANY_SIZE = {
    "folds": lambda x: (tj.mean(x), tj.cumsum(x), tj.block_sum(x, 4)),
    "slices": lambda x: (x[1:] - x[:-1], tj.reverse(x), tj.ravel(Array2f(x, 1))),
    "sizes": lambda x: x * tj.linspace(Float, 0, 1, tj.width(x)) / (x.shape[0] - 1),
    "random": lambda x: x * PCG32(tj.width(x)).next_float32(),
    "tensors": lambda x: tj.sum(TensorXf(x, (tj.width(x) // 2, 2))[1:] * 2, 1),
    "nest": nest,
    "splat": splat,
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_one_recording_serves_other_sizes(name):
    frozen = tj.freeze(ANY_SIZE[name])
    for size, start in ((12, 0.5), (12, 0.7), (38, 0.5), (12, 0.9)):
        assert_alike(frozen(ramp(size, start)), ANY_SIZE[name](ramp(size, start)))
    assert frozen.n_recordings == 1


@pytest.mark.parametrize(
    ("function", "recordings"),
    [
        (lambda x: x + len(x), 4),
        (lambda x: x + sum(range(tj.width(x))), 4),
        (lambda x: x * tj.width(x) ** 0.5 + np.float32(x.shape[0]), 4),
        (lambda x: x + {5: 1}.get(tj.width(x), 0), 4),
        (lambda x: x + UInt(tj.width(x))[0], 4),
        (lambda x: x + 1 if tj.width(x) > 4 else x - 1, 2),
        (lambda x: x + 1 if tj.width(x) % 2 and isinstance(x.shape[0], int) else x - 1, 2),
    ],
)
def test_a_size_that_decides_something_is_guarded(function, recordings):
    frozen = tj.freeze(function)
    for size in (3, 4, 5, 6, 3, 6):
        assert_alike(frozen(ramp(size)), function(ramp(size)))
    assert frozen.n_recordings == recordings


def test_a_replay_only_launches(launches):
    frozen = tj.freeze(splat)
    frozen(ramp(8))
    first = launches()
    frozen(ramp(8, 1))
    second = launches()
    assert [x["hash"] for x in first] == [x["hash"] for x in second]
    modes = [{x["recording_mode"].name for x in history} for history in (first, second)]
    assert modes == [{"Recorded"}, {"Replayed"}]


@dataclass
class Hit:
    position: Array3f
    name: str = "hit"


def test_results_are_new_structures():
    @tj.freeze
    def shade(hit, *, scale):
        result = Hit(hit.position * scale, "shaded")
        return {"both": (result, result), "given": hit, "width": tj.width(hit), "one": Float(1)}

    hits = [Hit(Array3f(ramp(size), 2, 3)) for size in (2, 2, 5)]
    results = [shade(hit, scale=2) for hit in hits]
    results[0]["one"] += 1
    for hit, result in zip(hits, results, strict=True):
        first, second = result["both"]
        assert (first is second, result["given"] is hit, first.name) == (True, True, "shaded")
        assert_array_equal(first.position, 2 * hit.position.numpy())
    assert [(type(x["width"]), x["width"], x["one"][0]) for x in results[1:]] == [
        (int, 2, 1),
        (int, 5, 1),
    ]


def test_changes_to_arguments_are_repeated():
    @tj.freeze
    def change(x, items, table, hit, image):
        x += 1
        items.append(items.pop(0) * 2)
        table["new"] = table.pop("old") + x
        hit.position, hit.name = -hit.position, "turned"
        image[0] = 9

    for n in range(3):
        x, items, table = Float(n, 1), [Float(n, 2), "rest"], {"old": Float(n, 3)}
        hit, image = Hit(Array3f([n, 1], [2, 3], [4, 5])), TensorXf(np.full((2 + n, 2), n))
        change(x, items, table, hit, image)
        assert (list(x), items[0], list(items[1])) == ([n + 1, 2], "rest", [2 * n, 4])
        assert {key: list(value) for key, value in table.items()} == {"new": [2 * n + 1, 5]}
        assert (list(hit.position.x), hit.name) == ([-n, -1], "turned")
        assert image.numpy().tolist() == [[9, 9]] + [[n, n]] * (1 + n)
    assert change.n_recordings <= 2


@pytest.mark.parametrize("in_place", [True, False])
def test_a_film_is_updated_in_place_unless_it_has_a_copy(in_place):
    process.in_place = in_place
    add = tj.freeze(lambda film, i: tj.scatter_add(film, 1, i))
    film, addresses, copies = Float(np.zeros(100)), set(), []
    for step in range(8):
        if step in (4, 6):
            copies.append(Float(film))
        add(film, UInt(step, 50))
        addresses.add(film._node.data.address if step < 4 else None)
    assert [x[50] for x in (*copies, film)] == [4, 6, 8]
    assert (len(addresses) == 2) == in_place


def test_arguments_that_are_the_same_only_sometimes():
    @tj.freeze
    def bump(a, b):
        a += 1
        return a + b

    x, y = Float(1, 2), Float(1, 2)
    assert [list(bump(*pair)) for pair in ((x, x), (y, Float(y)), (x, y))] == [
        [4, 6],
        [3, 5],
        [5, 7],
    ]


def scaled(x):
    return x * GAIN + Float(OFFSETS)


class Scene:
    exposure = 1.0

    def __init__(self):
        self.albedo, self.settings, self.log = Float(1, 1), SimpleNamespace(bias=0.0), []

    def __call__(self, x):
        return scaled(x) * self.albedo * self.exposure + self.settings.bias

    @tj.freeze(warn_after=100)
    def render(self, x):
        return self(x)


def test_nothing_that_it_reads_goes_stale(monkeypatch):
    scene, x = Scene(), Float(1, 2)
    Scene.render.clear()
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "OFFSETS", np.float32([1, 2])),
        lambda: OFFSETS.fill(7),
        lambda: monkeypatch.setattr(Scene, "exposure", 0.5),
        lambda: setattr(scene.settings, "bias", -0.0),
        lambda: monkeypatch.setitem(globals(), "scaled", lambda x: -x),
    ]
    harmless = [lambda: setattr(scene, "albedo", Float(4, 5)), lambda: scene.log.append(1)]
    harmless.append(lambda: tj.scatter(scene.albedo, 9, 0))
    for change in changes + harmless:
        change()
        for _ in range(3):
            assert_alike(scene.render(x), scene(x))
    assert scene.render.n_recordings == len(changes)


def test_a_run_of_like_calls_does_not_blind_it():
    def function(a, b, items, scale=1):
        a += tj.sum(b) * scale
        return [a * item for item in items], b

    def same_array():
        x = ramp(3)
        return x, x, [1]

    def same_values():
        x = ramp(3)
        return x, Float(x), [1]

    usual = lambda: (ramp(3), ramp(3, 1), [1])  # noqa: E731
    others = [same_array, same_values, lambda: (*usual(), 2), lambda: (ramp(3), ramp(4), [1])]
    others += [lambda x=x: (ramp(3), ramp(3), x) for x in ([2], [1, 1], (1,), [Float(3)])]
    others += [lambda: (ramp(3) * 2, ramp(3), [1]), lambda: (UInt(1, 2, 3), UInt(4, 5, 6), [1])]
    frozen = tj.freeze(function, warn_after=99)
    for other in others:
        for make in [usual] * 3 + [other] * 3:
            assert_alike(frozen(*make()), function(*make()))
    function.__defaults__ = (5,)
    assert_alike(frozen(*other()), function(*other()))


def test_a_closure_is_read_and_written():
    total, step = Float(0, 0), 1

    @tj.freeze
    def add(x):
        nonlocal total
        total = total + x * step

    for step in (1, 1, 1, 10):  # noqa: B007
        add(Float(1, 2))
    assert (list(total), add.n_recordings) == ([13, 26], 2)


def test_generators_and_textures():
    @tj.freeze
    def sample(texture, generator, pcg):
        return texture.eval(generator.random(Float, 4) * pcg.next_float32())

    def run(function):
        texture, generator, pcg = Texture1f(TensorXf([[0], [1], [4]])), tj.rng(3), PCG32(4)
        return [function(texture, generator, pcg) for _ in range(6)]

    assert_alike(run(sample), run(sample.f))
    assert sample.n_recordings <= 3


def test_numpy_arrays():
    @tj.freeze
    def step(u, z):
        u[1:-1] += u[2:] - u[:-2]
        return xp.sum(u[::-1] * z)

    for start in range(3):
        u, z = np.arange(start, start + 5.0), np.arange(5) * 1j + start
        ours = xp.asarray(u)
        result = step(ours, xp.asarray(z))
        u[1:-1] += u[2:] - u[:-2]
        assert (ours.tolist(), complex(result)) == (u.tolist(), np.sum(u[::-1] * z))
    assert step.n_recordings == 1


@pytest.mark.parametrize(("auto_opaque", "recordings"), [(True, 2), (False, 1)])
def test_literals_that_change(auto_opaque, recordings):
    frozen = tj.freeze(lambda x, seed: x + seed, auto_opaque=auto_opaque)
    assert [frozen(Float(0, 1), UInt(seed))[1] for seed in (0, 0, 5, 6)] == [1, 1, 6, 7]
    assert (frozen.n_recordings, frozen.n_cached_recordings) == (recordings, 1)


def test_options():
    frozen, x = tj.freeze(limit=2, warn_after=3)(lambda x, n: x + n), Float(0, 1)
    for n in (1, 2, 1, 3, 1):
        frozen(x, n)
    assert (frozen.n_recordings, frozen.n_cached_recordings) == (3, 2)
    with pytest.warns(RuntimeWarning, match="recorded 4 times.* from 1 to 2"):
        frozen(x, 2)
    with tj.scoped_set_flag(tj.JitFlag.KernelFreezing, False):
        frozen(x, 7)
    frozen.enabled = False
    assert (list(frozen(x, 8)), frozen.n_recordings) == ([8, 9], 4)
    frozen.clear()
    assert (frozen.n_recordings, frozen.n_cached_recordings) == (0, 0)
    with pytest.raises(TypeError, match="cannot be called"):
        tj.freeze(3)


def test_inside_a_loop_or_another_frozen_function_it_is_traced():
    inner = tj.freeze(lambda x: x * 2)
    outer = tj.freeze(lambda x: inner(x) + 1)
    assert [list(outer(Float(n, 2))) for n in range(2)] == [[1, 5], [3, 5]]
    assert list(tj.while_loop((Float(1, 3),), lambda x: x < 5, lambda x: (inner(x),))[0]) == [8, 6]
    assert (outer.n_recordings, inner.n_recordings) == (1, 0)


def test_reading_a_value_is_refused_and_changes_nothing():
    @tj.freeze
    def peek(x, items):
        x += 1
        items.clear()
        return x[0]

    x, items = Float(1, 2), [3]
    with pytest.raises(RuntimeError, match="cannot read the values"):
        peek(x, items)
    assert (list(x + 1), items) == ([2, 3], [3])


def test_an_array_that_it_cannot_see_makes_it_run_unfrozen(monkeypatch):
    hidden = SimpleNamespace(secret=Float(1, 2))
    monkeypatch.setattr(tj, "hidden", hidden, raising=False)  # Our own modules are not read.

    def add(x):
        return x + tj.hidden.secret

    def bump(x):
        tj.hidden.secret += x

    with pytest.warns(RuntimeWarning, match="state_fn"):
        tj.freeze(bump)(Float(1, 1))
    assert list(hidden.secret) == [2, 3]
    frozen = tj.freeze(add, state_fn=lambda x: hidden.secret)
    frozen(Float(1, 1))
    hidden.secret = Float(5, 6)
    assert (list(frozen(Float(1, 1))), frozen.n_recordings) == ([6, 7], 1)


def test_garbage_may_hold_what_was_traced(monkeypatch):
    monkeypatch.setattr(tj, "kept", [], raising=False)  # As a profiler or a debugger might.
    frozen = tj.freeze(lambda x: [tj.kept.append(y := x + 1), y][1])
    assert (list(frozen(Float(1, 2))), frozen.n_recordings) == ([2, 3], 1)
    with pytest.raises(RuntimeError, match="has no values"):
        list(tj.kept[0])


@pytest.mark.only("cpu")
@pytest.mark.parametrize("warm", [0, 12])
def test_ctrl_c_leaves_a_step_done_or_not_begun(warm):
    def step(optimiser):
        tj.backward(tj.sum(optimiser["a"]) + tj.sum(optimiser["b"]))
        optimiser.step()

    def run(at):
        frozen = tj.freeze(step) if not warm else warmed
        optimiser = SGD(1, {"a": Float(0, 0), "b": Float(0, 0, 0)})
        for _ in range(warm):
            frozen(optimiser)
        count = interrupt(lambda: frozen(optimiser), at)
        assert optimiser["a"][0] == optimiser["b"][0] in (-warm, -warm - 1)
        assert not tj.flag(tj.JitFlag.FreezingScope) and tj.grad_enabled(optimiser["a"])
        return count

    warmed, _ = tj.freeze(step), tj.freeze(step)(SGD(1, {"a": Float(0, 0), "b": Float(0, 0, 0)}))
    count = [run(None), run(None)][1]
    for at in {*range(0, count, count // 25), *range(count - 40, count)}:
        run(at)


def test_what_needs_values_runs_unfrozen():
    @tj.freeze
    def chosen(x):
        x += 1
        return tj.compress(x > 2)

    x = Float(1, 2)
    with pytest.warns(RuntimeWarning, match="cannot be recorded"):
        assert list(chosen(x)) == [1]
    assert (list(chosen(x)), list(x), chosen.n_recordings) == ([0, 1], [3, 4], 0)


def test_a_replay_checks_its_indices():
    read = tj.freeze(lambda x, i: tj.gather(Float, x, i))
    x = Float(1, 2, 3)
    for index in (0, 1):
        assert list(read(x, UInt(index, 2))) == [index + 1, 3]
    with pytest.raises(IndexError, match=r"index 7 .* size 3, at .*test_calls"):
        read(x, UInt(7, 2)).numpy()
    assert list(read(x, UInt(1, 1))) == [2, 2]


def test_threads_share_a_function():
    frozen, found = tj.freeze(lambda x: tj.sum(x * 2)), {}

    def work(size):
        found[size] = {frozen(Float(np.ones(size)))[0] for _ in range(20)}

    threads = [threading.Thread(target=work, args=(size,)) for size in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {2: {4}, 3: {6}, 4: {8}}


def test_a_replay_leaves_earlier_results_alone():
    frozen = tj.freeze(lambda x: x + x)
    results = [frozen(Float(n, -n)) for n in range(6)]
    assert [list(result) for result in results] == [[2 * n, -2 * n] for n in range(6)]


def test_sizes_may_go_to_code_that_needs_plain_integers():
    frozen = tj.freeze(lambda x: (x * len(text := json.dumps(x.shape)), text))
    for size in (5, 5, 5, 500, 500, 5):
        scaled, text = frozen(tj.arange(Float, size))
        assert text == f"[{size}]"
        assert_array_equal(scaled.numpy(), np.arange(size) * len(text))
    assert frozen.n_recordings == 2
