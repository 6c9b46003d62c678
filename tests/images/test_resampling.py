import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tracejit as tj
from tests.support import devices
from tests.support.differences import check, inputs
from tracejit import scalar
from tracejit.auto import (
    Array3f,
    Float,
    Float16,
    Float64,
    TensorXf,
    TensorXf64,
    UInt32,
    ad,
)

SCIPY = {
    "zero": "constant",
    "nearest": "nearest",
    "wrap": "grid-wrap",
    "reflect": "reflect",
    "mirror": "mirror",
}
NUMPY = {"nearest": "edge", "wrap": "wrap", "reflect": "symmetric", "mirror": "reflect"}
FILTERS = {
    "box": (0.5, lambda x: 1),
    "linear": (1, lambda x: 1 - x),
    "hamming": (1, lambda x: np.sinc(x) * (0.54 + 0.46 * math.cos(math.pi * x))),
    "cubic": (2, lambda x: np.polyval([1.5, -2.5, 0, 1] if x < 1 else [-0.5, 2.5, -4, 2], x)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "gaussian": (2, lambda x: math.exp(-2 * x * x) - math.exp(-8)),
}
cpu = pytest.mark.only("cpu")


def noise(*shape):
    return np.random.default_rng(1).random(shape)


def resampled(x, shape, name="cubic", boundary="zero"):
    """By a dense matrix for each axis."""
    radius, function = FILTERS[name]
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old == new:
            continue
        margin = 0 if boundary == "zero" else 4 * old
        rows = np.pad(np.eye(old), [(margin, margin), (0, 0)], NUMPY.get(boundary, "constant"))
        gaps = np.arange(-margin, old + margin) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new
        gaps = abs(gaps) / max(old / new, 1)
        matrix = np.vectorize(lambda x: function(x) if x < radius else 0.0, [float])(gaps) @ rows
        x = np.moveaxis(np.tensordot(matrix / matrix.sum(1)[:, None], x, (1, axis)), 0, axis)
    return x


@cpu
@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_shrinks_and_enlarges(name):
    x = noise(12, 4, 3)
    result = tj.resample(TensorXf64(x), (5, 12, 3), name)
    assert type(result) is TensorXf64 and result.state == tj.VarState.Evaluated
    assert_allclose(result.numpy(), resampled(x, (5, 12, 3), name), atol=1e-13)


@pytest.mark.parametrize("mode", [None, "symbolic"])
@pytest.mark.parametrize("boundary", SCIPY)
def test_resampling_at_each_boundary(boundary, mode):
    x = noise(2, 9, 17)
    result = tj.resample(TensorXf(x), (5, 6, 17), boundary=boundary, mode=mode)
    assert (result.state == tj.VarState.Evaluated) == (mode is None)
    assert_allclose(result.numpy(), resampled(x, (5, 6, 17), "cubic", boundary), atol=2e-6)


@cpu
def test_linear_enlarging_agrees_with_scipy():
    x = noise(5, 4)
    expected = ndimage.zoom(x, (2.2, 1.75), order=1, mode="nearest", grid_mode=True)
    assert_allclose(tj.resample(TensorXf(x), (11, 7), "linear").numpy(), expected, atol=1e-6)


@cpu
def test_a_function_is_given_the_sample_minus_the_output():
    result = tj.resample(Float(1, 10, 100, 1000), [2], lambda x: float(x > 0), 0.5)
    assert result.numpy().tolist() == [10, 1000]


@cpu
def test_a_function_is_asked_again_by_each_call():
    def one_sided(x):
        return float(x * side > 0)

    for side, expected in ((1, 10), (-1, 1)):  # noqa: B007
        assert tj.resample(Float(1, 10), [1], one_sided, 0.5)[0] == expected


@cpu
def test_a_sample_between_two_boxes_goes_to_the_first():
    assert tj.resample(Float(1, 3, 8), [2], "box").numpy().tolist() == [2, 8]


def test_a_long_window_is_added_up_accurately():
    assert tj.resample(tj.full(Float, 0.1, 20_000), [1], "box")[0] == pytest.approx(0.1, 2e-7)


@cpu
@pytest.mark.parametrize("mode", [None, "symbolic"])
def test_infinity_reaches_only_the_outputs_that_weigh_it(mode):
    result = tj.resample(Float(1, np.inf, 3, 4), [8], "linear", mode=mode)
    assert result.numpy().tolist() == [1, *[np.inf] * 4, 3.25, 3.75, 4]
    blurred = tj.convolve(Float(0, 0, np.inf, 0, 0), "linear", 2, mode=mode)
    assert blurred.numpy().tolist() == [0, *[np.inf] * 3, 0]


@pytest.mark.parametrize("mode", [None, "symbolic"])
@pytest.mark.parametrize("boundary", SCIPY)
def test_convolution_agrees_with_scipy(boundary, mode):
    x, weights = noise(3, 8, 2), [0.5, -1, 2, 0.25, 3]
    result = tj.convolve(TensorXf(x), weights, axis=(0, -2), boundary=boundary, mode=mode)
    for axis in (0, 1):
        x = ndimage.convolve1d(x, weights, axis, mode=SCIPY[boundary])
    assert_allclose(result.numpy(), x, atol=1e-5)


@cpu
@pytest.mark.parametrize("count", [1, 2, 4, 70])
def test_convolution_is_centred_as_in_numpy(count):
    x, weights = noise(80), noise(count) - 0.3
    assert_allclose(tj.convolve(Float64(x), weights).numpy(), np.convolve(x, weights, "same"))


@cpu
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("boundary", NUMPY)
def test_a_kernel_may_be_much_longer_than_the_array(boundary, size):
    x, weights = noise(size), noise(71)
    expected = np.convolve(np.pad(x, 35, NUMPY[boundary]), weights, "valid")
    assert_allclose(tj.convolve(Float64(x), weights, boundary=boundary).numpy(), expected)


@cpu
@pytest.mark.parametrize("size", [1, 3, 5, 6, 9])
@pytest.mark.parametrize("boundary", ["zero", "wrap"])
def test_normalising_divides_by_the_weights_that_are_used(boundary, size):
    x, weights = noise(size, 2), [1.0, 2, 4, 3, 7]
    sums, used = (ndimage.convolve1d(y, weights, 0, mode=SCIPY[boundary]) for y in (x, x**0))
    result = tj.convolve(TensorXf64(x), weights, axis=0, boundary=boundary, normalize=True)
    assert_allclose(result.numpy(), sums / used)


@cpu
def test_the_response_to_an_impulse_is_the_filter():
    impulse = Float64(np.eye(7)[3])
    assert tj.convolve(impulse, lambda x: x + 10, 1.5).numpy().tolist() == [0, 0, 9, 10, 11, 0, 0]
    assert_allclose(tj.convolve(impulse, "linear", 2.5).numpy(), [0, 0.2, 0.6, 1, 0.6, 0.2, 0])
    assert tj.convolve(impulse, "box", 2).numpy().tolist() == [0, 0, 1, 1, 0, 0, 0]
    assert_array_equal(tj.convolve(impulse, "lanczos").numpy(), impulse.numpy())


@pytest.mark.parametrize(("boundary", "mode"), [("zero", None), ("reflect", "symbolic")])
def test_derivatives(boundary, mode):
    def traced(x):
        options = {"boundary": boundary, "mode": mode}
        y = tj.resample(ad.TensorXf64(x, (2, 6)), (2, 4), "linear", **options)
        return tj.square(tj.convolve(y, [1, 2, 4], axis=0, **options).array)

    def eager(x):
        y = resampled(x.reshape(2, 6), (2, 4), "linear", boundary)
        return ndimage.convolve1d(y, [1, 2, 4], 0, mode=SCIPY[boundary]).ravel() ** 2

    check(traced, eager, [noise(12)], order=1 if mode or devices.name() != "cpu" else 2)


@cpu
@pytest.mark.parametrize("cls", [Float16, scalar.ArrayXf, scalar.TensorXf16], ids=str)
@pytest.mark.parametrize("mode", [None, "symbolic"])
def test_the_type_is_kept(cls, mode):
    result = tj.convolve(tj.resample(cls([1, 3, 4, 8]), [2], "box", mode=mode), [1, 1], mode=mode)
    assert type(result) is cls and result.numpy().tolist() == [2, 8]


@cpu
def test_nothing_to_do_gives_a_copy():
    x = TensorXf([[1, 2]])
    for result in (tj.resample(x, (1, 2), "gaussian"), tj.convolve(x, [2], axis=())):
        result += 1
        assert x.numpy().tolist() == [[1, 2]] and result.numpy().tolist() == [[2, 3]]
    empty = tj.zeros(TensorXf, (0, 3))
    assert tj.resample(empty, (0, 5)).shape == (0, 5)
    assert tj.convolve(empty, [1, 2]).shape == (0, 3)


@cpu
def test_an_axis_is_one_kernel_and_other_sizes_reuse_it(launches):
    for size in (40, 48, 56):
        tj.resample(TensorXf(noise(size, size)), (size // 2, size // 2), "linear")
        history = launches()
        assert len(history) == 2
    assert all(entry["cache_hit"] for entry in history)


@cpu
def test_in_a_frozen_function():
    @tj.freeze
    def smaller(x):
        return tj.convolve(tj.resample(x, (x.shape[0] // 2, 3), "linear"), [1, 2, 4], axis=0)

    for scale, size in enumerate((8, 8, 12, 12), 1):
        x = noise(size, 3) * scale
        y = resampled(x, (size // 2, 3), "linear")
        expected = ndimage.convolve1d(y, [1, 2, 4], 0, mode="constant")
        assert_allclose(smaller(TensorXf(x)).numpy(), expected, 1e-5)
    assert smaller.n_recordings == 2


@cpu
@pytest.mark.parametrize("outer", ["evaluated", "symbolic"])
@pytest.mark.parametrize("mode", [None, "symbolic"])
def test_unchanged_state_is_resampled_whole_in_a_loop(outer, mode):
    table = inputs([1, 3, 4, 8])

    def turn(i, total, table):
        halved = tj.resample(table, [2], "box", mode=mode)
        return i + 1, total + tj.gather(ad.Float, halved, i), table

    state = (ad.UInt32(0, 1, 2), ad.Float(0), table)
    _, total, _ = tj.while_loop(state, lambda i, *_: i < 2, turn, mode=outer)
    tj.backward(total)
    assert total.numpy().tolist() == [8, 6, 0]
    assert table.grad.numpy().tolist() == [0.5, 0.5, 1, 1]


@cpu
@pytest.mark.parametrize("mode", [None, "symbolic"])
def test_the_state_of_a_symbolic_loop_is_refused(mode):
    with pytest.raises(RuntimeError, match=r"convolve.*needs all of"):
        tj.while_loop((Float(1, 2),), lambda x: x < 9, lambda x: (tj.convolve(x, [2], mode=mode),))


@cpu
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: tj.resample(x, (2, 2)), ValueError, "another rank"),
        (lambda x: tj.resample(x, (0,)), ValueError, "at least one sample"),
        (lambda x: tj.resample(x, (2.5,)), TypeError, "integer"),
        (lambda x: tj.resample(x, (2,), "sharp"), ValueError, "no filter 'sharp'"),
        (lambda x: tj.resample(x, (2,), "box", 2), ValueError, "radius of its own"),
        (lambda x: tj.resample(x, (2,), abs), TypeError, "filter_radius is None"),
        (lambda x: tj.resample(x, (2,), abs, -1), ValueError, "above 0"),
        (lambda x: tj.resample(x, (2,), abs, 0.01), ValueError, "wider filter"),
        (lambda x: tj.resample(x, (2,), str, 1), TypeError, "real numbers"),
        (lambda x: tj.resample(x, (2,), boundary="edge"), ValueError, "no boundary 'edge'"),
        (lambda x: tj.resample(x, (2,), mode="scalar"), ValueError, "no mode 'scalar'"),
        (lambda x: tj.resample(UInt32(x), (2,)), TypeError, "floats"),
        (lambda x: tj.resample(Array3f(x), (3, 2)), TypeError, "Array3f"),
        (lambda x: tj.resample(x.numpy(), (2,)), TypeError, "ndarray"),
        (lambda x: tj.convolve(x, []), ValueError, "no weights"),
        (lambda x: tj.convolve(x, [[1, 2]]), TypeError, "one row"),
        (lambda x: tj.convolve(x, [1, math.nan]), ValueError, "finite"),
        (lambda x: tj.convolve(x, [1], 1), ValueError, "length of its own"),
        (lambda x: tj.convolve(x, "box", math.inf), ValueError, "finite"),
        (lambda x: tj.convolve(x, [1], axis=1), IndexError, "axis is 1"),
        (lambda x: tj.convolve(x, [0.1, 0.2, -0.3], normalize=True), ValueError, "add up to 0"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(Float(1, 2, 3))
    assert isinstance(caught.value, RuntimeError)


@cpu
def test_tracked_weights_are_not_silently_detached():
    weights = ad.Float(1, 2)
    tj.enable_grad(weights)
    with pytest.raises(TypeError, match="tracked"):
        tj.convolve(ad.Float(1, 2, 3), weights)
    assert tj.convolve(ad.Float(1, 2, 3), tj.detach(weights)).numpy().tolist() == [1, 4, 7]
