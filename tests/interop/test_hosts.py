"""tracejit's functions inside PyTorch and JAX, beside the same ones written there."""

import gc
import re
import sys
import weakref
from importlib import import_module

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import ROOT
from tracejit.auto.ad import Array3f, Float, TensorXf, UInt32

X, Y, DX, DY = np.random.default_rng(1).normal(size=(4, 3, 4)).astype(np.float32)
PICKED = [3, 0, 0, 2]


def close(found, wanted):
    if isinstance(wanted, tuple | list):
        for one, other in zip(found, wanted, strict=True):
            close(one, other)
    else:
        found, wanted = (x.detach().cpu() if hasattr(x, "cpu") else x for x in (found, wanted))
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), 5e-5, 5e-6)


def shade(x, y):
    """The constructors move the arguments to the device under test."""
    a, b = Array3f(x), Array3f(y)
    return tj.sin(a) * tj.gather(Float, tj.dot(a, b), UInt32(PICKED))


def shade_in(module):
    return lambda x, y: module.sin(x) * (x * y).sum(0)[np.array(PICKED)]


def test_torch_differentiates_in_both_modes(torch):
    def results(function):
        x, y = (torch.tensor(x.T.copy(), requires_grad=True) for x in (X, Y))
        value = function(x.T, y.T)
        value.backward(torch.tensor(DX.T.copy()).T)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(torch.tensor(X), torch.tensor(DX))
            tangent = torch.autograd.forward_ad.unpack_dual(function(dual, y.T)).tangent
        return value, x.grad, y.grad, tangent

    close(results(tj.wrap("torch", "tracejit")(shade)), results(shade_in(torch)))


@pytest.mark.only("cpu")
def test_torch_func_and_second_derivatives(torch):
    def results(function):
        gradient = torch.func.grad(lambda x: function(x, torch.tensor(Y)).square().sum())
        x, direction = torch.tensor(X), torch.tensor(DX)
        twice = torch.func.grad(lambda x: (gradient(x) * direction).sum())
        return torch.func.jvp(gradient, (x,), (direction,)), twice(x)

    close(results(tj.wrap("torch", "tracejit")(shade)), results(shade_in(torch)))


@pytest.mark.only("cpu")
def test_torchs_vmap_is_refused(torch):
    with pytest.raises(RuntimeError, match="Pass the whole batch"):
        torch.func.vmap(tj.wrap("torch", "tracejit")(tj.square))(torch.ones(2, 3))


def test_torchs_finite_differences_agree(torch):
    @tj.wrap("torch", "tracejit")
    def function(z, x):
        return xp.exp(z) * xp.asarray(x), tj.square(x)

    z = torch.tensor([0.5 + 1j, -0.3j], dtype=torch.complex128, requires_grad=True)
    x = torch.tensor([0.7, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (z, x), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (z, x), fast_mode=True)


def test_torch_passes_structures_and_plain_values(torch):
    marker, runs = object(), []

    @tj.wrap("torch", "drjit")
    def function(pair, *, scale, other):
        runs.append(pair["x"].shape)
        pair["x"] *= scale
        return [pair["x"], {"next": pair["n"] + 1, "other": other}]

    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    value, rest = function({"x": x, "n": torch.tensor([4])}, scale=3, other=marker)
    value.sum().backward(retain_graph=True)
    value.sum().backward()
    assert (x.tolist(), x.grad.tolist(), runs) == ([1, 1], [6, 6], [(2,)])
    assert rest["next"].tolist() == [5] and rest["other"] is marker
    with pytest.raises(RuntimeError, match="second time"):
        value.sum().backward()


def test_backward_frees_the_trace(torch):
    nodes = []

    @tj.wrap("torch", "tracejit")
    def function(x):
        nodes.append(weakref.ref(x.array._node))
        return x * x

    gc.disable()
    try:
        value = function(torch.ones(2, requires_grad=True))
        assert nodes[0]() is not None
        value.sum().backward()
        assert nodes[0]() is None
    finally:
        gc.enable()


def test_a_torch_function_inside_ours_inside_torch(torch):
    inner = tj.wrap("tracejit", "torch")(torch.sin)
    outer = tj.wrap("torch", "tracejit")(lambda x: x * inner(x))
    x = torch.tensor(X, requires_grad=True)
    outer(x).sum().backward()
    close(x.grad, np.sin(X) + X * np.cos(X))


def test_a_tracked_array_that_is_no_argument_is_refused(torch, jax):
    scale = TensorXf(2)
    tj.enable_grad(scale)

    def scaled(x):
        return TensorXf(x) * TensorXf(x) * scale

    function, x = tj.wrap("torch", "tracejit")(scaled), torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
    assert slope.item() == torch.func.grad(function)(x).item() == 4
    for backward in (
        function(x).backward,
        function(x.detach()).backward,
        slope.backward,
        lambda: jax.grad(tj.wrap("jax", "tracejit")(scaled))(1.0),
    ):
        with pytest.raises(TypeError, match="not among its arguments"):
            backward()


def test_no_derivative_is_given_by_an_argument_that_was_read_as_numbers(torch, jax):
    def scaled(x, gain):
        return x * gain.item()

    ours, (x, gain) = tj.wrap("jax", "tracejit")(scaled), jax.numpy.asarray([2.0, 3.0])
    assert jax.grad(ours)(x, gain) == 3
    with pytest.raises(TypeError, match=r"test_hosts\.py:\d+, .* plain numbers"):
        jax.jvp(ours, (x, gain), (x, gain))
    ours, x = tj.wrap("torch", "tracejit")(scaled), torch.tensor(2.0, requires_grad=True)
    ours(x, torch.tensor(3.0)).backward()
    value = ours(x, x)
    assert (x.grad.item(), value.item()) == (3, 4)
    with pytest.raises(TypeError, match="plain numbers"):
        value.backward()


@pytest.mark.only("cpu")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's own, which it hides.
def test_torch_compile_leaves_the_function_alone(torch):
    sine, x = tj.wrap("torch", "tracejit")(tj.sin), torch.tensor(X, requires_grad=True)
    torch.compile(lambda x: sine(x * 2), backend="eager")(x).sum().backward()
    close(x.grad, 2 * np.cos(2 * X))


def test_a_bad_index_raises_in_torch(torch):
    function = tj.wrap("torch", "tracejit")(lambda x: tj.gather(Float, Float(x), UInt32(0, 5)))
    with pytest.raises(IndexError, match="index 5"):
        function(torch.ones(2))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_jax_differentiates_in_both_modes(jax, is_jitted):
    def results(function):
        def everything(x, y):
            value, pull_back = jax.vjp(function, x.T, y)
            return value, pull_back(DX), jax.jvp(lambda y: function(x.T, y), (y,), (DY,))

        return (jax.jit(everything) if is_jitted else everything)(*map(jax.numpy.asarray, (X.T, Y)))

    close(results(tj.wrap("jax", "tracejit")(shade)), results(shade_in(jax.numpy)))


@pytest.mark.only("cpu")
def test_jax_batches_and_differentiates_twice(jax):
    def results(function):
        hessian = jax.hessian(lambda x: function(x, jax.numpy.asarray(Y)).sum())
        batched = jax.vmap(function, (2, None))
        return jax.jit(hessian)(X), batched(np.dstack([X, DX]), jax.numpy.asarray(Y))

    close(results(tj.wrap("jax", "tracejit")(shade)), results(shade_in(jax.numpy)))


@pytest.mark.only("cpu")
def test_jax_passes_structures_complex_numbers_and_loops(jax):
    @tj.wrap("jax", "tracejit")
    def ours(pair, *, turns, name):
        def turn(count, y):
            return count + 1, y * pair["x"].array

        start = (UInt32(0), Float(pair["x"].array))
        _, y = tj.while_loop(start, lambda count, _: count < UInt32(turns.array), turn)
        return {"y": pair["z"] ** 2 * xp.asarray(y), "turns": turns + 1, "name": name}

    def theirs(pair, *, turns, name):
        return {"y": pair["z"] ** 2 * pair["x"] ** (turns + 1), "turns": turns + 1, "name": name}

    def results(function):
        def loss(pair, turns):
            result = function(pair, turns=turns, name="kept")
            assert result["name"] == "kept"
            return result["y"].imag.sum(), result["turns"]

        pair = {"x": X[0], "z": Y[0] + 1j * Y[1]}
        gradient, turns = jax.jit(jax.grad(loss, has_aux=True))(pair, np.arange(4))
        return gradient["x"], gradient["z"], turns

    close(results(ours), results(theirs))


def test_jax_differentiates_by_plain_numbers(jax):
    function = tj.wrap("jax", "tracejit")(lambda x: (tj.sin(x), x * 3, x > 0))
    close(jax.grad(jax.grad(lambda x: function(x)[0]))(1.0), -np.sin(1))
    with pytest.raises(TypeError, match="key_data"):
        function(jax.random.key(0))


@pytest.mark.only("cpu")
def test_a_shape_that_depends_on_values_needs_eager_jax(jax):
    wrap = tj.wrap("jax", "tracejit")
    positive = wrap(lambda x: xp.asarray(x)[xp.asarray(x) > 0])
    close(jax.grad(lambda x: positive(x).sum())(jax.numpy.asarray(X)), X > 0)
    for function in (positive, wrap(lambda x: x.array[0])):
        with pytest.raises(ValueError, match="must not depend on values"):
            jax.jit(function)(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must not depend on values"):
        jax.jit(wrap(lambda x: tj.compress(x.array <= 0)))(X).block_until_ready()


def noisy():
    generator = tj.rng(0)
    return tj.wrap("jax", "tracejit")(lambda x: x * x * generator.random(type(x), x.shape))


@pytest.mark.only("cpu")
@pytest.mark.parametrize("how", ["plain", "jit", "vmap", "scan", "checkpoint"])
def test_jax_differentiates_the_run_that_gave_the_value(jax, how):
    def scanned(function):
        return lambda x: jax.lax.scan(lambda _, row: (None, function(row)), None, x)[1]

    transform = {"plain": lambda f: f, "scan": scanned}.get(how) or getattr(jax, how)
    function, x = transform(noisy()), jax.numpy.asarray(X)
    value, pull_back = jax.vjp(function, x)
    other, tangent = jax.jvp(function, (x,), (x,))
    close([pull_back(x)[0], tangent], [2 * value, 2 * other])
    assert not np.allclose(value, other)


@pytest.mark.only("cpu")
def test_jax_differentiates_one_run_twice(jax):
    both = jax.value_and_grad(noisy())
    for transform in (lambda f: f, jax.jit):
        (value, slope), rates = transform(lambda x: jax.jvp(both, (x,), (x,)))(3.0)
        close([slope, *rates], [value * 2 / 3, value * 2, slope])


@pytest.mark.only("cpu")
def test_a_run_that_jax_must_repeat_has_to_give_the_same_value(jax, monkeypatch):
    monkeypatch.setattr(import_module("tracejit.interop.jax_host"), "MOST_KEPT", 0)

    def gradient(function):
        return jax.grad(lambda x: jax.vmap(function)(x).sum())(X).block_until_ready()

    close(gradient(tj.wrap("jax", "tracejit")(tj.sin)), np.cos(X))
    with pytest.raises((RuntimeError, ValueError), match="had to run again"):
        gradient(noisy())


@pytest.mark.only("cpu")
def test_the_run_that_finds_shapes_changes_no_array(jax):
    calls = UInt32(0)

    @tj.wrap("jax", "tracejit")
    def counted(x):
        tj.scatter_add(calls, 1, UInt32(0))
        return x * 2

    close(jax.jit(counted)(X), 2 * X)
    assert calls[0] == 1
    close(jax.jit(noisy())(X), noisy()(jax.numpy.asarray(X)))


@pytest.mark.only("cpu")
def test_what_a_jitted_function_holds_may_change(jax):
    held = {"gain": 2.0}
    scaled = jax.jit(tj.wrap("jax", "tracejit")(lambda x: x * held["gain"]))
    named = jax.jit(tj.wrap("jax", "tracejit")(lambda x: (x, held["gain"])))
    named(X)[0].block_until_ready()
    value, pull_back = jax.vjp(scaled, X)
    value.block_until_ready()
    held["gain"] = 3.0
    close([value, pull_back(DX)[0], scaled(X)], [2 * X, 2 * DX, 3 * X])
    with pytest.raises((RuntimeError, ValueError), match="plain values are fixed"):
        named(X)[0].block_until_ready()


@pytest.mark.only("cpu")
def test_jax_frees_a_trace_with_its_pullback(jax):
    nodes = []

    @tj.wrap("jax", "tracejit")
    def function(x):
        nodes.append(weakref.ref(x.array._node))
        return x * x

    close(jax.grad(lambda x: function(x).sum())(X), 2 * X)
    gc.collect()
    assert [node() for node in nodes] == [None]


@pytest.mark.only("cpu")
def test_an_integer_that_jax_would_wrap_around_is_refused(jax):
    widened = tj.wrap("jax", "tracejit")(lambda x: xp.asarray(x, xp.int64) << 20)
    assert widened(jax.numpy.asarray([3])).tolist() == [3 << 20]
    for function in (widened, jax.jit(widened)):
        with pytest.raises((RuntimeError, ValueError), match="jax_enable_x64"):
            function(jax.numpy.asarray([1 << 20])).block_until_ready()


@pytest.mark.only("cpu", "gpu")
def test_the_example_trains_its_network(torch, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = f"--size 24 --views 4 --grid 8 --steps 40 --output {tmp_path}/found.png"
    monkeypatch.setattr(sys, "argv", ["train_network.py", *options.split()])
    import_module("train_network").main()
    loss, error = np.array(re.findall(r"(\S+) before, (\S+) after", capsys.readouterr().out), float)
    assert loss[1] < loss[0] / 20 and error[1] < 0.8 * error[0]
    assert (tmp_path / "found.png").read_bytes().startswith(b"\x89PNG")
