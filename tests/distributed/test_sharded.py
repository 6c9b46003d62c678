import dataclasses
import functools
import gc
import time

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tracejit import functional
from tracejit.llvm.ad import PCG32, Array2f, Bool, Float, TensorXf, Texture1f, UInt32
from tracejit.opt import SGD

pytest.importorskip("distributed")
from tracejit.distributed import sharded

pytestmark = pytest.mark.only("cpu")


@dataclasses.dataclass
class Film:
    colour: Array2f
    count: UInt32


def tracked(array):
    tj.enable_grad(array)
    return array


def cubes(shard, x):
    return (shard + 1) * x * x * x


@tj.freeze
def frozen_cubes(shard, x):
    return cubes(shard, x)


def test_trees_go_in_and_out(threads):
    def function(shard, film, *, extra):
        film.colour.x *= shard
        return {"film": film, "rest": [extra["t"] * extra["t"], None, extra["v"].T * extra["gain"]]}

    colour, tensor = tracked(Array2f([1, 2], [3, 4])), tracked(TensorXf([[1, 2], [3, 4]]))
    base = tracked(xp.asarray(np.arange(6.0).reshape(2, 3)))
    extra = {"t": tensor, "v": base[:, ::2], "gain": 1j}
    result = sharded(function, threads, 4)(Film(colour, UInt32(5)), extra=extra)
    film, (squares, nothing, turned) = result["film"], result["rest"]
    assert type(film) is Film and film.count[0] == 20 and nothing is None
    assert film.colour.numpy().tolist() == [[6, 12], [12, 16]]
    assert squares.numpy().tolist() == [[4, 16], [36, 64]]
    assert np.asarray(turned).tolist() == [[0, 12j], [8j, 20j]]
    tj.backward([film.colour, squares, turned.imag[1]])
    assert colour.grad.numpy().tolist() == [[6, 6], [4, 4]]
    assert tensor.grad.numpy().tolist() == [[8, 16], [24, 32]]
    assert np.asarray(tj.grad(base)).tolist() == [[0, 0, 4], [0, 0, 4]]


@pytest.mark.parametrize(
    "function", [cubes, frozen_cubes, lambda shard, x: frozen_cubes(shard, x) + 0]
)
def test_both_modes(threads, function):
    function = sharded(function, threads, 3)
    for values in ([1.0, 2.0], [3.0, -1.0]):
        x, expected = Float(values), 18 * np.square(values)
        _, tangent = functional.jvp(function, (x,), (Float(1, 2),))
        assert np.array_equal(tangent, expected * [1, 2])
        assert np.array_equal(functional.grad(lambda x: tj.sum(function(x)))(x), expected)


def test_a_second_derivative_is_refused(threads):
    function = sharded(cubes, threads, 2)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        functional.grad(functional.grad(function))(Float(2))


def test_an_optimiser_arrives_as_its_parameters(threads):
    opt = SGD(0.5, {"x": Float(1, 2), "unused": Float(3)})
    tj.backward(sharded(lambda shard, opt: opt["x"] * opt["x"], threads, 2)(opt))
    opt.step()
    assert list(opt["x"]) == [-1, -2] and list(opt["unused"]) == [3]


def test_gradients_reach_arrays_inside_any_object(threads):
    texels = tracked(TensorXf([[1], [3]]))
    look_up = sharded(lambda shard, texture: texture.eval(Float(0.375))[0], threads, 2)
    value = look_up(Texture1f(texels))
    tj.backward(value)
    assert value[0] == 3 and list(texels.grad.array) == [1.5, 0.5]


def test_a_rewritten_loop_travels(threads):
    @tj.freeze
    @tj.syntax
    def power(shard, x):
        i, y = UInt32(0), Float(1)
        while i <= shard:
            y *= x
            i += 1
        return y

    x = tracked(Float(2, 3))
    y = sharded(power, threads, 3)(x)
    tj.backward(y)
    assert list(y) == [14, 39] and list(x.grad) == [17, 34]


def test_a_partial_application_binds_a_frozen_function_and_its_state_fn(threads):
    scale = tj.freeze(
        lambda table, shard, x: table * x,
        state_fn=lambda table, shard, x: table,
    )
    function = sharded(functools.partial(scale, Float(1, 2)), threads, 2)
    x = tracked(Float(3, 4))
    tj.backward(function(x))
    assert list(x.grad) == [2, 4]


def test_the_order_of_the_sum_does_not_depend_on_who_is_first(threads):
    values = np.float32([1e8, 1, -1e8, 1, 3])

    def late(shard, slow):
        time.sleep(0.03 * (shard == slow))
        return Float(values[shard])

    function = sharded(late, threads, 5)
    expected = ((values[0] + values[1]) + (values[2] + values[3])) + values[4]
    assert [function(slow)[0] for slow in range(3)] == [expected] * 3


class Counted:
    """Counts how often one is pickled."""

    count = 0

    def __reduce__(self):
        Counted.count += 1
        return Counted, ()


def test_arguments_are_sent_once_a_step(threads, monkeypatch):
    monkeypatch.setattr(Counted, "count", 0)
    function = sharded(lambda shard, x, other: x * x, threads, 4)
    for number in range(2):
        tj.backward(function(tracked(Float(1, 2)), Counted()))
        assert Counted.count == 1 + number


def test_only_what_has_changed_is_sent_again(threads, monkeypatch):
    sent, register = [], threads.register_plugin

    def noted(plugin, **options):
        sent.append([x.size for x in plugin._parcel.values])
        return register(plugin, **options)

    monkeypatch.setattr(threads, "register_plugin", noted)
    scene = {"mesh": tj.arange(Float, 100), "light": Float(1, 2), "gain": 1, "table": np.ones(2)}
    scene |= {
        "texture": Texture1f(TensorXf([[1], [3]])),
        "view": xp.ones((2, 3)).T,
        "v": Array2f(1),
    }
    function = sharded(
        lambda shard: tj.sum(scene["mesh"]) * scene["gain"] + scene["light"], threads, 1
    )
    assert list(function()) == list(function()) == [4951, 4952] and len(sent) == 1
    scene["light"] *= 2
    assert list(function()) == [4952, 4954]
    scene["gain"] = 2
    gc.collect()
    assert list(function()) == list(function()) == [9902, 9904] and sent[1:] == [[2], []]


@pytest.mark.parametrize("wrapped", [lambda f: f, tj.freeze], ids=["plain", "frozen"])
def test_a_call_uses_present_values_and_its_pass_uses_the_same(threads, wrapped):
    light, table, gain, x = Float(1, 2), np.ones(2), 1, tracked(Float(1, 1))
    bound = Float(1, 1)

    def render(bound, shard, x):
        return x * light * Float(table) * gain * bound

    function = sharded(functools.partial(wrapped(render), bound), threads, 2)
    images = [function(x)]
    light *= 2
    images.append(function(x))
    table[0] = 3
    images.append(function(x))
    gain = 5
    images.append(function(x))
    bound[1] = 7
    images.append(function(x))
    light = bound = None
    for image, expected in zip(images, [[2, 4], [4, 8], [12, 8], [60, 40], [60, 280]], strict=True):
        tj.clear_grad(x)
        tj.backward(image)
        assert list(image) == list(x.grad) == expected


@pytest.mark.parametrize("wrapped", [lambda f: f, tj.freeze], ids=["plain", "frozen"])
def test_an_object_may_hold_its_sharded_method_and_what_that_does_not_use(threads, wrapped):
    class Model:
        def __init__(self, client):
            self.light = Float(1, 2)
            self.render = sharded(self.shard, client, 2)
            self.opt = SGD(1, {"x": Float(0, 0)})

        @wrapped
        def shard(self, shard, x):
            return x * self.light

    model = Model(threads)
    for _ in range(2):
        model.image = model.render(model.opt["x"])
        tj.backward(model.image)
        model.opt.step()
    assert list(model.opt["x"]) == [-4, -8]
    tj.enable_grad(model.light)
    with pytest.raises(TypeError, match="holds a tracked Float"):
        model.render(model.opt["x"])


def test_a_frozen_step_that_updates_the_scene_is_seen(threads):
    light = Float(1, 2)
    brighten = tj.freeze(lambda light: tj.scatter_add(light, 1, UInt32(0)))
    function = sharded(lambda shard: light, threads, 1)
    for step in range(6):
        assert list(function()) == [1 + step, 2]
        brighten(light)


def test_state_that_changes_the_result_is_refused(threads):
    generator, counts, cache = np.random.default_rng(0), [0], {}

    def counting(shard):
        counts[0] += 1
        return Float(counts[0])

    for function in (counting, lambda shard: Float(generator.random())):
        with pytest.raises(RuntimeError, match="what its worker ran before"):
            sharded(function, threads, 2)()
    assert sharded(lambda shard: Float(cache.setdefault(shard, shard + 1)), threads, 2)()[0] == 3


@pytest.mark.parametrize("transform", [tj.forward, None])
def test_a_pass_that_gets_another_value_is_refused(threads, transform):
    x = tracked(Float(1, 2))
    image = sharded(lambda shard, x: x * Float(np.random.rand(2)), threads, 2)(x)
    with pytest.raises(RuntimeError, match="ran again for its derivative"):
        transform(x) if transform else tj.backward(image)


def test_grad_refuses_a_shard_that_reads_its_argument(threads):
    function, x = sharded(lambda shard, x: x * x[0], threads, 1), tracked(Float(3))
    with pytest.raises(TypeError, match="plain numbers"):
        functional.grad(function)(Float(3))
    tj.backward(function(x))
    assert x.grad[0] == 3  # As it is without `sharded`.


def test_large_arguments_cause_no_warning(threads):
    total = sharded(lambda shard, x: tj.sum(x), threads, 2)(tj.ones(Float, 2**22))
    assert total[0] == 2**23


def test_workers_drop_a_function_once_nothing_can_call_it(threads):
    def residents():
        found = threads.run(lambda dask_worker: list(dask_worker.plugins))
        return {name for names in found.values() for name in names}

    before, x = residents(), tracked(Float(2))
    y = sharded(cubes, threads, 2)(x)
    (name,) = residents() - before
    gc.collect()
    tj.backward(y)
    assert x.grad[0] == 36
    del y
    deadline = time.monotonic() + 20
    while name in residents():
        assert time.monotonic() < deadline


def test_shards_have_the_flags_of_the_call(threads):
    function = sharded(lambda shard, x: tj.gather(Float, x, UInt32(1, 7)), threads, 2)
    with tj.scoped_set_flag(tj.JitFlag.BoundsCheck, False):
        assert list(function(Float(1, 2))) == [4, 0]
    with pytest.raises(IndexError):
        function(Float(1, 2))


def test_a_frozen_caller_runs_unfrozen(threads):
    function = sharded(cubes, threads, 2)
    caller = tj.freeze(lambda x: function(x) + 1)
    with pytest.warns(RuntimeWarning, match="a sharded call"):
        assert caller(Float(1, 2))[1] == 25
    assert caller(Float(1, 3))[1] == 82


def test_a_tracked_constant_is_refused(threads):
    opt = SGD(1, {"x": Float(1)})
    with pytest.raises(TypeError, match=r"holds a tracked Float.*as an argument"):
        sharded(lambda shard: opt["x"], threads, 2)


@pytest.mark.parametrize("wrapped", [lambda f: f, tj.freeze], ids=["plain", "frozen"])
def test_changing_a_constant_is_refused(threads, wrapped):
    old, new, film = PCG32(4), tj.rng(seed=1), Float(1, 2)
    for change in (
        lambda shard: old.next_float32(),
        lambda shard: new.random(Float, 4),
        lambda shard: tj.scatter_add(film, 1, UInt32(shard)) or film,
    ):
        function = sharded(wrapped(change), threads, 1)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="changed an array or a random generator"):
                function()


def test_a_texture_may_be_a_constant(threads):
    texture = Texture1f(TensorXf([[1], [3]]))
    assert sharded(lambda shard, x: texture.eval(x)[0], threads, 2)(Float(0.375))[0] == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda shard: tj.zeros(Float, shard + 1), r"Float\[1\] and another .*Float\[2\]"),
        (lambda shard: {shard: Float(1)}, r"dict\(0: .* another dict\(1: "),
        (lambda shard: (Float(1), 2.0), "returned a float"),
        (lambda shard: Bool(True), "returned a Bool"),
        (lambda shard: tj.scalar.Array3f(1), "returned an Array3f"),
    ],
)
def test_results_without_a_sum_are_refused(threads, function, message):
    with pytest.raises(RuntimeError, match=message):
        sharded(function, threads, 2)()


def test_bad_arguments(threads):
    with pytest.raises(TypeError, match="cannot be called"):
        sharded(threads, cubes, 2)
    with pytest.raises(TypeError, match=r"Pass a dask\.distributed\.Client"):
        sharded(cubes, None, 2)
    with pytest.raises(ValueError, match="the number of shards is 0"):
        sharded(cubes, threads, 0)


def test_without_dask_the_import_names_the_extra():
    code = """
        sys.modules["dask"] = None
        try:
            import tracejit.distributed
        except ImportError as error:
            print(error)
    """
    assert "pip install distributed" in run_python(code, activate=False)
