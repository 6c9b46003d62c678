"""Sampled functions: interpolation, finite differences, integration and convolution."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat.arguments import Axes, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd.axes import axes_of, axis_of
from tracejit._ops.nd.strided import Strided
from tracejit.numpy import reductions
from tracejit.numpy.contractions import sum_of_products
from tracejit.numpy.core import Array, asarray, converted, copied, gathered, make, promoted
from tracejit.numpy.creation import counter, variable
from tracejit.numpy.elementwise import where
from tracejit.numpy.hosted import moving_as
from tracejit.numpy.joining import concat, diff
from tracejit.numpy.promotion import DEFAULTS, promote
from tracejit.numpy.rearranging import pad
from tracejit.numpy.sorting import argsort, searchsorted
from tracejit.numpy.views import along, arrays_of, with_trailing_axes

_FLOAT = DEFAULTS[float]
_LONGEST_SHORT_KERNEL = 32  # Up to here a convolution's lanes run along the signal.


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """The values at `x` of the straight lines through the points (`xp`, `fp`). `xp` must rise."""
    x, xp, fp = arrays_of("interp", (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise SizeError(
            f"interp(): xp and fp have the shapes {xp.shape} and {fp.shape}. Pass vectors of one "
            "length, with a point or more."
        )
    for one in (x, xp):
        reductions.require_real("interp", one)
    x, xp = converted(x, _FLOAT), converted(xp, _FLOAT)
    fp = converted(fp, promote(fp.dtype, _FLOAT))
    if period is not None:
        if not (period := abs(gathered("interp", (x, period))[0][1])):
            raise ValueError("interp(): period is 0. Give a length, or leave it out.")
        x, order = x % period, argsort(xp := xp % period)
        xp, fp, left, right = xp[order], fp[order], None, None
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])
    result = fp[0]
    if len(xp) > 1:
        index = searchsorted(xp[1:-1], x, "right")
        x0, x1, f0, f1 = xp[index], xp[1:][index], fp[index], fp[1:][index]
        slope = (f1 - f0) / (x1 - x0)
        result = line = slope * (x - x0) + f0
        if fp.dtype.kind == "f":  # An infinite end may give a number from the other side.
            result = where(result == result, result, slope * (x - x1) + f1)
        result = where(x == x1, f1, where((x == x0) | (f0 == f1) & (x == x), f0, result))
        if line._view.is_tracked:  # The exact values at the points must not hide the slope.
            result = where(x0 < x1, moving_as(result, line), result)
    left, right = (
        fp[end] if value is None else asarray(value, fp.dtype, device=x.device)
        for end, value in ((0, left), (-1, right))
    )
    return where(x < xp[0], left, where(x > xp[-1], right, result))


def _slopes(f: Array, spacing: Any, axis: int, edge_order: int) -> Array:
    """`gradient` along one axis, from a parabola through each three samples."""

    def part(x: Any, start: int | None, stop: int | None) -> Any:
        """A slice of `x` along the axis. A constant spacing stays as it is."""
        return x[along(axis, slice(start, stop))] if getattr(x, "ndim", 0) else x

    if type(spacing) not in DEFAULTS and (spacing := arrays_of("gradient", (f, spacing))[1]).ndim:
        if spacing.shape != (f.shape[axis],):
            raise SizeError(
                f"gradient(): a spacing has the shape {spacing.shape}. Give a number, or "
                f"{f.shape[axis]} coordinates."
            )
        spacing = diff(converted(spacing, promote(spacing.dtype, float)))
        spacing = spacing.reshape([-1 if one == axis else 1 for one in range(f.ndim)])
        chords = diff(f, axis=axis) / spacing
        before, after = part(spacing, 0, -1), part(spacing, 1, None)
        middle = (part(chords, 0, -1) * after + part(chords, 1, None) * before) / (before + after)
    else:
        middle = (part(f, 2, None) - part(f, 0, -2)) / (2 * spacing)
    first = (part(f, 1, 2) - part(f, 0, 1)) / part(spacing, 0, 1)
    last = (part(f, -1, None) - part(f, -2, -1)) / part(spacing, -1, None)
    if edge_order == 2:  # A chord's slope is the mean of the parabola's at its two ends.
        first, last = 2 * first - part(middle, 0, 1), 2 * last - part(middle, -1, None)
    return concat([first, middle, last], axis, dtype=f.dtype)


def gradient(f: ArrayLike, /, *spacings: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """Central differences: a tuple, for several axes. A spacing is a number or the coordinates."""
    f = asarray(f)
    f, axes = converted(f, promote(f.dtype, float)), axes_of("gradient", axis, f.ndim)
    if len(spacings) < 2:
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient(): got {len(spacings)} spacings. Give 1, or {len(axes)}.")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient(): edge_order is {shown(edge_order)}. Use 1 or 2.")
    if any(f.shape[one] <= edge_order for one in axes):
        raise SizeError(
            f"gradient(): the shape is {f.shape}. Give {edge_order + 1} or more along each axis."
        )
    found = [_slopes(f, *pair, edge_order) for pair in zip(spacings, axes, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


def trapezoid(
    y: ArrayLike, /, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The area under the straight lines through the samples, which are at `x` or `dx` apart."""
    y = asarray(y)
    one = axis_of("trapezoid", axis, y.ndim)
    if x is not None:
        _, x = arrays_of("trapezoid", (y, x))
        dx = with_trailing_axes(diff(x), y.ndim - one - 1) if x.ndim == 1 else diff(x, axis=axis)
    dx = gathered("trapezoid", (y, dx))[0][1]
    sums = y[along(one, slice(1, None))] + y[along(one, slice(-1))]
    return reductions.sum(sums * dx / 2.0, axis)


def convolve(a: ArrayLike, v: ArrayLike, /, mode: str = "full") -> Array:
    """The direct convolution of two vectors: 'full', 'same' as the longer, or only 'valid'."""
    a, v = sorted(promoted("convolve", *arrays_of("convolve", (a, v))), key=lambda x: -x.size)
    if a.ndim > 1 or v.ndim > 1 or not v.size:
        raise SizeError(
            f"convolve(): the shapes are {a.shape} and {v.shape}. Pass vectors that are not empty."
        )
    taps = v.size
    widths = {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}
    if mode not in tuple(widths):
        raise ValueError(f"convolve(): mode is {shown(mode)}. Use one of {tuple(widths)}.")
    signal, kernel = pad(a.reshape(-1), widths[mode]), copied(v.reshape(-1)[::-1])
    axis = int(taps > _LONGEST_SHORT_KERNEL)

    def windows(x: Array) -> Array:
        view, shape = x._view, (taps, len(x) - taps + 1)
        shape = shape[::-1] if axis else shape
        return make(Strided(view.base, shape, view.strides * 2, view.offset), x.dtype)

    kernel = kernel if axis else kernel[:, None]
    if mode != "valid" and a.dtype.kind in "fc":  # An infinite tap would make NaN of the padding.
        place = counter(len(signal), a._family)
        start, end = (variable(widths[mode][0] + n, place.dtype, a._family) for n in (0, a.size))
        place = windows(place)
        kernel = where((place >= start) & (place < end), kernel, False)
    return sum_of_products(windows(signal), kernel, axis, a.dtype)
