"""The Array API standard's Fourier transform extension, and `fft2` and `ifft2`.

A transform is a lazy call of NumPy. A GPU's is one of cuFFT, or goes through the host if that is
not installed. Frequencies and shifts stay on the device. Single precision stays single, and
integers become double.

`n`, or `s` for several axes, is the length of the signal; the input is cut or padded to fit. `norm`
says which direction is divided by that length: 'backward', 'forward', or 'ortho' for its root both
ways.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, as_integer, listed, require_number, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.convert import argument, cast
from tracejit._ops.flat.create import arange
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.strided import Strided
from tracejit.ir.dtypes import FLOAT64, INT64, HostArray
from tracejit.ir.graph import Shape
from tracejit.numpy import card
from tracejit.numpy.card import FROM_REALS, TO_REALS, Pass
from tracejit.numpy.core import (
    Array,
    asarray,
    converted,
    copied,
    extended,
    integer,
    integers,
    make,
    require_shape,
)
from tracejit.numpy.hosted import call, moving_as, with_derivative
from tracejit.numpy.promotion import DEFAULTS, PARTS, Dtype, as_dtype, family_on, promote
from tracejit.numpy.rearranging import resized, roll
from tracejit.numpy.spelling import accept_numpys_calls, mirror, missing
from tracejit.numpy.views import along

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_TAKES_OUT = int(np.__version__.split(".")[0]) >= 2
_ADJOINTS = {
    "fft": "ifft", "ifft": "fft", "rfft": "ifft", "ihfft": "fft", "irfft": "rfft", "hfft": "ihfft",
}  # fmt: skip
_ADJOINT_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward", None: "forward"}
Norm = str | None
Integers = Sequence[int] | None
Request = tuple[str, int | None, int]  # A `Pass` as the caller gave it, perhaps with no length.


def _transform(operation: str, x: ArrayLike, requests: Sequence[Request], norm: Norm) -> Array:
    """Applies one-dimensional transforms to `x` in turn, and gives the result its derivative."""
    x = asarray(x)
    if not isinstance(norm, str | None) or norm not in _ADJOINT_NORMS:
        raise ValueError(
            f"{operation}(): norm is {shown(norm)}. Use 'backward', 'ortho' or 'forward'."
        )
    if requests and requests[0][0] in FROM_REALS and x.dtype.kind == "c":
        raise OperandError(f"{operation}(): the input is {x.dtype}. Use its real part, or fft().")
    dtype = promote(x.dtype, np.dtype("complex64")) if x.dtype.kind in "fc" else DEFAULTS[complex]
    if not requests:
        return copied(converted(x, dtype))
    shape, passes, extents = list(x.shape), [], []
    for name, length, axis in requests:
        axis = axis_of(operation, axis, x.ndim)
        whole = 2 * (shape[axis] - 1) if name in TO_REALS else shape[axis]
        length = whole if length is None else integer(operation, "each length", length)
        if length < 1:
            raise SizeError(
                f"{operation}(): the signal would have {length} points along axis {axis} of the "
                f"shape {x.shape}. Ask for at least 1."
            )
        passes.append(Pass(name, length, axis))
        extents.append(shape[axis])
        shape[axis] = length // 2 + 1 if name in FROM_REALS else length
    require_shape(operation, tuple(shape))
    source = x if x.dtype.kind == "c" else converted(x, PARTS[dtype].numpy)
    if card.can_transform(x):
        result = extended(card.transform(source, passes, norm, dtype), [x])
    else:
        result = extended(_by_numpy(operation, source, passes, norm, tuple(shape), dtype), [x])
    if not x._view.is_tracked:
        return result

    def forward(_: object, __: object, tangents: list[Array]) -> list[Array]:
        return [_transform(operation, tangents[0], requests, norm)]

    def backward(_: object, __: object, cotangents: list[Array], ___: object) -> list[Array]:
        (y,) = cotangents
        for step, extent in zip(passes[::-1], extents[::-1], strict=True):
            y = _adjoint(operation, y, step, extent, norm)
        return [y]

    return with_derivative([result], [x], forward, backward)[0]


def _by_numpy(
    operation: str, x: Array, passes: list[Pass], norm: Norm, shape: Shape, dtype: Dtype
) -> Array:
    calls = [(getattr(np.fft, name), (int(n), axis - x.ndim, norm)) for name, n, axis in passes]

    def fill(out: HostArray, values: HostArray) -> None:
        last, last_arguments = calls[-1]
        for function, arguments in calls[:-1]:
            values = function(values, *arguments)
        values = last(values, *last_arguments, **({"out": out} if _TAKES_OUT else {}))
        if values is not out:
            out[...] = values

    dtype = PARTS[dtype].numpy if passes[-1].name in TO_REALS else dtype
    return call(operation, shape, dtype, fill, x)


def _adjoint(operation: str, y: Array, step: Pass, extent: int, norm: Norm) -> Array:
    """The VJP of one pass, for the cotangent `y`. Along its axis, the pass's input had `extent`."""
    name, length, axis = step
    y = _transform(operation, y, [(_ADJOINTS[name], length, axis)], _ADJOINT_NORMS[norm])
    if name in FROM_REALS:
        y = y.real
    elif name in TO_REALS:  # All but the first and the middle stand for their mirror images too.
        y[along(axis, slice(1, (length + 1) // 2))] *= 2
    return resized(y, axis, extent)


def _over_axes(operation: str, x: ArrayLike, s: Integers, axes: Integers, norm: Norm) -> Array:
    """The transform that is named `operation`, such as "rfftn", as a pass along each axis."""
    x, name = asarray(x), operation[:-1]
    s = None if s is None else listed(operation, "s", s)
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    axes = listed(operation, "axes", axes)
    if s is not None and len(s) != len(axes):
        raise ValueError(
            f"{operation}(): s is {shown(s)}, and axes {shown(axes)}. Give a length for each axis."
        )
    is_real = name in FROM_REALS + TO_REALS
    if is_real and not len(axes):
        raise ValueError(f"{operation}(): there is no axis to transform. Name at least one.")
    requests = []
    for place, axis in enumerate(axes):
        is_last = place == len(axes) - 1
        length = s[place] if s is not None else None if is_last else -1
        length = x.shape[axis_of(operation, axis, x.ndim)] if length == -1 else length
        requests.append((name if is_last else name.replace("r", ""), length, axis))
    return _transform(operation, x, requests if name in TO_REALS else requests[::-1], norm)


def fft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along an axis."""
    return _transform("fft", x, [("fft", n, axis)], norm)


def ifft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", x, [("ifft", n, axis)], norm)


def rfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform of a real signal, at the frequencies that are not negative."""
    return _transform("rfft", x, [("rfft", n, axis)], norm)


def irfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`. A signal of odd length needs its `n`."""
    return _transform("irfft", x, [("irfft", n, axis)], norm)


def hfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The real transform of a Hermitian signal, given its first half."""
    return _transform("hfft", x, [("hfft", n, axis)], norm)


def ihfft(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return _transform("ihfft", x, [("ihfft", n, axis)], norm)


def fftn(
    x: ArrayLike, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward"
) -> Array:
    """`fft` along several axes, or all."""
    return _over_axes("fftn", x, s, axes, norm)


def ifftn(
    x: ArrayLike, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward"
) -> Array:
    """The inverse of `fftn`."""
    return _over_axes("ifftn", x, s, axes, norm)


def rfftn(
    x: ArrayLike, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward"
) -> Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _over_axes("rfftn", x, s, axes, norm)


def irfftn(
    x: ArrayLike, /, s: Integers = None, axes: Integers = None, norm: Norm = "backward"
) -> Array:
    """The inverse of `rfftn`."""
    return _over_axes("irfftn", x, s, axes, norm)


def fft2(
    x: ArrayLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward"
) -> Array:
    """`fftn` along the last two axes."""
    return _over_axes("fft2", x, s, axes, norm)


def ifft2(
    x: ArrayLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward"
) -> Array:
    """The inverse of `fft2`."""
    return _over_axes("ifft2", x, s, axes, norm)


def rfft2(
    x: ArrayLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward"
) -> Array:
    """`rfftn` along the last two axes."""
    return _over_axes("rfft2", x, s, axes, norm)


def irfft2(
    x: ArrayLike, /, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = "backward"
) -> Array:
    """The inverse of `rfft2`."""
    return _over_axes("irfft2", x, s, axes, norm)


def _frequencies(
    operation: str, n: int, d: ArrayLike, dtype: DTypeLike | None, device: str | None
) -> Array:
    if (as_integer(n) or 0) < 1:
        raise SizeError(f"{operation}(): n is {shown(n)}. Use an integer of at least 1.")
    n, dtype = operator.index(n), as_dtype(operation, float if dtype is None else dtype)
    if dtype.kind != "f":
        raise OperandError(f"{operation}(): dtype is {dtype}. Use a real floating-point type.")
    if not (distance := unwatched(require_number)(operation, "d", d)):
        raise ZeroDivisionError(f"{operation}(): d is 0. Pass the distance between two samples.")
    family = family_on(operation, device)
    counter, real = family[INT64], family[FLOAT64]
    cycles = arange(counter, n if operation == "fftfreq" else n // 2 + 1)
    if operation == "fftfreq":
        is_positive = cycles < argument(counter, (n + 1) // 2)
        cycles = select(is_positive, cycles, cycles - argument(counter, n))
    flat = cast(real, cycles) * argument(real, 1 / (n * distance))
    result = make(Strided(flat, (len(flat),)))
    if is_tracked(d):
        result = moving_as(result, result * distance / asarray(d, device=result.device))
    return converted(result, dtype)


def fftfreq(
    n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(
    n: int, /, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(operation: str, x: ArrayLike, axes: Axes, sign: int) -> Array:
    x = asarray(x)
    given = range(x.ndim) if axes is None else integers(operation, "each axis", axes)
    axes = tuple([axis_of(operation, axis, x.ndim) for axis in given])
    shifts = tuple([sign * (x.shape[axis] // 2) for axis in axes])
    return roll(x, shifts, axis=axes) if axes else copied(x)


def fftshift(x: ArrayLike, /, axes: Axes = None) -> Array:
    """Moves the frequency 0 to the middle of some axes, or all."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, /, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


accept_numpys_calls(globals(), np.fft)
__all__ += missing(np.fft, __all__)
__getattr__ = mirror(__name__, np.fft)
