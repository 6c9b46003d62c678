"""`resample` and `convolve`: separable filters, applied in one `Pass` for each axis.

The host works out which samples an output reads and with what weights, as a `Kernel` or a `Table`.
A filter is a function of a sample's position minus the output's. It is used on (-radius, radius],
so that boxes side by side share no sample.

A pass deals with the boundary once, by padding, so that a tap is a plain read. An unrolled tap
reads views wherever it can, since those load whole packets where a gather would load lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from math import prod
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from tracejit._ops.flat import evaluation, reads, scopes
from tracejit._ops.flat.arguments import Axes, require_plain, require_short, shown
from tracejit._ops.flat.arithmetic import clip, fma, maximum, minimum
from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    Nested,
    an_instance,
    describe,
    require_size,
    require_typed,
    wrap,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.create import arange, zeros
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.nd.axes import axes_of
from tracejit._ops.nd.strided import Strided, coordinate
from tracejit._transforms.autodiff.state import grad_enabled
from tracejit._transforms.control.loops import while_loop
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.tensors.core import checked_shape, like, view_of
from tracejit.ir.dtypes import FLOAT64, HostArray, working_type
from tracejit.llvm import Float
from tracejit.runtime.evaluate import lock
from tracejit.runtime.lru import LruCache

__all__ = ["convolve", "resample"]

A = TypeVar("A", bound=ArrayBase)
Preset = Literal["box", "linear", "hamming", "cubic", "lanczos", "gaussian"]
Boundary = Literal["zero", "nearest", "wrap", "reflect", "mirror"]
Mode = Literal["evaluated", "symbolic"]

_MOST_UNROLLED = 64  # Taps. More make a loop.
_MOST_IN_FLOAT32 = 1024  # More taps are added up in float64.
_WIDEST_PACKET = 16
_MOST_CACHED = 2**24  # Weights. For a long signal, they cost far more than applying them.


class FilterError(ValueError, RuntimeError):
    """An option of a filter has an impossible value."""


class Filter(NamedTuple):
    function: Callable[[HostArray], HostArray]
    radius: float


class Kernel(NamedTuple):
    """Output `i` is the sum of `weights[k]` times sample `i + first + k`."""

    first: int
    weights: HostArray


class Table(NamedTuple):
    """Output `i` is the sum of `weights[k, i]` times sample `first[i] + k`."""

    first: HostArray
    weights: HostArray


_tables: LruCache[Table] = LruCache(_MOST_CACHED)


def resample(
    source: A,
    shape: Sequence[int],
    filter: Preset | Callable[[float], float] = "cubic",
    filter_radius: float | None = None,
    boundary: Boundary = "zero",
    mode: Mode | None = None,
) -> A:
    """A float tensor or flat array at another resolution. Axes that keep their size are left alone.

    `filter` is a name, or a function that is zero beyond `filter_radius`. Its argument is a
    sample's position minus the output's, in steps of the coarser grid. Each output's weights add
    up to 1. `boundary` says what lies past the ends; with "zero", nothing does.

    The result is evaluated, unless `mode` is "symbolic", which traces a loop over the taps.
    """
    x, shape = _working("resample", source, boundary, mode), checked_shape("resample", shape)
    chosen = _resampling_filter(filter, filter_radius)
    if len(shape) != len(x.shape):
        raise SizeError(
            f"resample(): the source has the shape {x.shape}, and {shape} is of another rank. "
            "Give an extent for every axis, also for those that stay as they are."
        )
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if any(0 in (x.shape[axis], shape[axis]) for axis in axes):
        raise SizeError(
            f"resample(): cannot go from the shape {x.shape} to {shape}. An axis that changes "
            "needs at least one sample, before and after."
        )
    if 0 in shape:
        return _result(source, Strided(x.base, shape), mode)
    # What shrinks most goes first, so that the other passes have least to do.
    for axis in sorted(axes, key=lambda axis: shape[axis] / source.shape[axis]):
        table = _resampling_table(chosen, int(x.shape[axis]), int(shape[axis]), boundary)
        x = Pass("resample", x, axis, boundary, mode == "symbolic").resampled(table)
    return _result(source, x, mode)


def convolve(
    source: A,
    filter: Preset | Callable[[float], float] | Sequence[float] | HostArray | ArrayBase,
    filter_radius: float | None = None,
    *,
    axis: Axes = None,
    boundary: Boundary = "zero",
    normalize: bool = False,
    mode: Mode | None = None,
) -> A:
    """A float tensor or flat array, filtered along some axes or all. Its shape stays the same.

    `filter` is a list of weights, as in `numpy.convolve(..., mode="same")`; or a function, which is
    taken at the integers up to `filter_radius`; or a name, with `filter_radius` as a factor on its
    width. With `normalize`, each output's weights are scaled to add up to 1. `boundary` and `mode`
    are as in `resample`.
    """
    x = _working("convolve", source, boundary, mode)
    if isinstance(filter, ArrayBase) and grad_enabled(filter):
        raise OperandError(
            "convolve(): the weights are tracked, and there is no derivative by them. Pass "
            "detach(filter), or add up weighted slices of the source."
        )
    kernel = _convolution_kernel(filter, filter_radius)
    axes = axes_of("convolve", axis, len(x.shape))
    for one in axes if x.size else ():
        totals = _kernel_totals(kernel, int(x.shape[one]), boundary) if normalize else None
        x = Pass("convolve", x, one, boundary, mode == "symbolic").convolved(kernel, totals)
    return _result(source, x, mode)


def _working(operation: str, source: ArrayBase, boundary: str, mode: str | None) -> Strided:
    """The source in a traced type of at least 32 bits."""
    _require_choice(operation, "boundary", boundary, get_args(Boundary))
    _require_choice(operation, "mode", mode, (None, "evaluated", "symbolic"))
    require_typed(operation, "the source", source)
    if isinstance(source, Nested) or not source._dtype.is_float:
        raise OperandError(
            f"{operation}(): this takes a tensor or a flat array of floats, not "
            f"{describe(source)}. Convert it first, as in TensorXf(x)."
        )
    x = view_of(operation, source)
    family = x.base._family if source._family.is_traced else Float._family
    cls = family[working_type(source._dtype)]
    whole = wrap(type(x.base), scopes.concrete(operation, x.base._node))
    return Strided(convert(operation, cls, whole), x.shape)


def _result(source: ArrayBase, x: Strided, mode: str | None) -> Any:
    flat = source._family.flat[source._dtype](x.flat())
    if mode != "symbolic":
        evaluation.eval(flat)
    return like(source, Strided(flat, x.shape))


def _cubic(x: HostArray) -> HostArray:
    """The Catmull-Rom spline."""
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)


def _sinc(x: HostArray) -> HostArray:
    """Exactly zero at the other integers, so that those samples are not read."""
    return np.where(x == np.round(x), x == 0, np.sinc(x))


PRESETS = {
    "box": Filter(lambda x: ((x > -0.5) & (x <= 0.5)) * 1.0, 0.5),
    "linear": Filter(lambda x: 1 - np.abs(x), 1),
    "hamming": Filter(lambda x: _sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)), 1),
    "cubic": Filter(_cubic, 2),
    "lanczos": Filter(lambda x: _sinc(x) * _sinc(x / 3), 3),
    "gaussian": Filter(lambda x: np.exp(-2 * x * x) - np.exp(-8.0), 2),
}


def _require_choice(
    operation: str, name: str, value: object, choices: Collection[str | None]
) -> None:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise FilterError(f"{operation}(): there is no {name} {shown(value)}. Use one of {listed}.")


def _checked_radius(operation: str, radius: object, may_be_zero: bool = False) -> float:
    if not isinstance(radius, Real):
        raise OperandError(
            f"{operation}(): filter_radius is {shown(radius)}. Pass a number that says how many "
            "samples the filter reaches to each side."
        )
    if not (0 < float(radius) < math.inf or (may_be_zero and radius == 0)):
        raise FilterError(f"{operation}(): filter_radius is {radius}. Use a finite one above 0.")
    return float(radius)


def _numbers(operation: str, given: object) -> HostArray:
    """Checks a filter's weights, and gives them as a row of float64."""
    require_short(operation, given)
    require_plain(operation, given)
    try:
        weights = np.asarray(given)
    except ValueError:
        weights = np.asarray(None)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise OperandError(
            f"{operation}(): the filter's weights, {an_instance(given)}, are not one row of real "
            "numbers. Give one number for each tap."
        )
    if not np.isfinite(weights).all():
        bad = weights[~np.isfinite(weights)][0]
        raise FilterError(f"{operation}(): the filter has the weight {bad}. Keep them finite.")
    return weights.astype(float)


def _sampled(operation: str, function: Callable[[float], float], x: HostArray) -> HostArray:
    distinct, places = np.unique(x, return_inverse=True)
    return _numbers(operation, [function(one) for one in distinct.tolist()])[places]


def _resampling_filter(filter: Preset | Callable[[float], float], radius: object) -> Filter:
    if callable(filter):
        radius = _checked_radius("resample", radius)
        return Filter(lambda x: _sampled("resample", filter, x), radius)
    _require_choice("resample", "filter", filter, PRESETS)
    if radius is not None:
        raise FilterError(
            f"resample(): filter_radius is {shown(radius)}, and {shown(filter)} has a radius of "
            "its own. Leave it out, or pass a function as the filter."
        )
    return PRESETS[filter]


def _convolution_kernel(filter: object, radius: object) -> Kernel:
    if isinstance(filter, str):
        _require_choice("convolve", "filter", filter, PRESETS)
        function, reach = PRESETS[filter]
        scale = 1.0 if radius is None else _checked_radius("convolve", radius)
        offsets = np.arange(math.floor(-reach * scale) + 1, math.floor(reach * scale) + 1)
        return Kernel(int(offsets[0]), np.trim_zeros(function(offsets / scale), "b"))
    if callable(filter):
        last = math.floor(_checked_radius("convolve", radius, may_be_zero=True))
        return Kernel(-last, _sampled("convolve", filter, np.arange(last, -last - 1, -1.0)))
    weights = _numbers("convolve", filter)
    if radius is not None:
        raise FilterError(
            f"convolve(): filter_radius is {shown(radius)}, and a list of weights has a length of "
            "its own. Leave it out."
        )
    if not len(weights):
        raise FilterError("convolve(): the filter has no weights. Give at least one.")
    return Kernel(-(len(weights) // 2), weights[::-1])


def _require_totals(operation: str, totals: HostArray, weights: HostArray, way_out: str) -> None:
    """Raises if a total is only rounding error, and would scale the output by anything at all."""
    if (np.abs(totals) <= 1e-14 * np.abs(weights).max(axis=0, initial=0)).any():
        raise FilterError(
            f"{operation}(): the weights of an output add up to 0, so they cannot be scaled to add "
            f"up to 1. {way_out}"
        )


def _kernel_totals(kernel: Kernel, size: int, boundary: str) -> HostArray:
    """The sums of the weights that outputs use. Of those that use them all, only one is listed."""
    first, weights = kernel
    if boundary == "zero":
        size = min(size, len(weights))
        used = [weights[max(-first - i, 0) : size - first - i] for i in range(size)]
    else:
        used = [weights]
    totals = np.array([x.sum() for x in used])
    _require_totals("convolve", totals, weights, "Pass normalize=False.")
    return totals


def _resampling_table(filter: Filter, size: int, new_size: int, boundary: str) -> Table:
    """The table for one axis. It may be cached, so it must not be changed.

    With the boundary "zero", every sample that it names exists.
    """
    key = (filter, size, new_size, boundary == "zero")
    if filter not in PRESETS.values():  # The user's function may answer otherwise next time.
        return _table(*key)
    with lock:
        table = _tables.get(key)
        if table is None:
            table = _table(*key)
            if table.weights.size <= _MOST_CACHED:
                _tables.add(key, table, table.weights.size)
        return table


def _table(filter: Filter, size: int, new_size: int, is_cut: bool) -> Table:
    """Computes a table. When shrinking, the filter is stretched to the spacing of the outputs."""
    # Rounded in this order, a sample on the edge of a box goes the way that it does in Pillow.
    spacing = size / new_size
    stretch, centres = max(spacing, 1), (np.arange(new_size) + 0.5) * spacing
    lowest = np.floor(centres - filter.radius * stretch + 0.5).astype(np.int64)
    highest = np.floor(centres + filter.radius * stretch + 0.5).astype(np.int64) - 1
    if is_cut:
        lowest, highest = np.maximum(lowest, 0), np.minimum(highest, size - 1)
    count = (highest - lowest).max() + 1
    first = np.minimum(lowest, size - count) if is_cut else lowest
    positions = first + np.arange(count)[:, None]
    used, weights = (lowest <= positions) & (positions <= highest), np.zeros(positions.shape)
    weights[used] = filter.function((positions - centres + 0.5)[used] * (1 / stretch))
    totals = weights.sum(axis=0)
    _require_totals("resample", totals, weights, "Use a wider filter.")
    return Table(first, weights / totals)


class _Lines(NamedTuple):
    """A shape, with the axes before and after one of them merged."""

    outer: int
    size: int
    inner: int

    def along(self, row: FlatBase) -> FlatBase:
        """Broadcasts `row`, which has a value for each place on the axis, to the whole shape."""
        return Strided(row, tuple(self), (0, 1, 0)).flat()

    def spread(self, cls: type[FlatArray], rows: HostArray) -> list[FlatBase]:
        """`along` for each row of a table on the host."""
        count, size = len(rows), int(self.size)
        # Written out for a few channels, a row is read in whole packets.
        copies = int(self.inner) if self.outer > 1 and self.inner < _WIDEST_PACKET else 1
        table = cls(rows.repeat(copies) if copies > 1 else rows.ravel())
        strides = (0, copies, int(copies > 1))
        return [
            Strided(table, tuple(self), strides, k * size * copies).flat() for k in range(count)
        ]

    def indices(self, samples: FlatBase, size: int) -> FlatBase:
        """The flat index of each element's sample, in an array whose lines have `size` samples."""
        index = samples
        if self.outer > 1:
            index = fma(coordinate(type(samples), tuple(self), 0).flat(), size, index)
        if self.inner > 1:
            index = fma(index, self.inner, coordinate(type(samples), tuple(self), 2).flat())
        return index


def _folded(place: FlatBase, start: int, size: int, boundary: str) -> FlatBase:
    """The samples that stand for `start + place`, at any distance. With "zero", some are none."""
    if boundary == "zero":
        return place + start
    if boundary == "nearest" or size == 1:
        return clip(place + start, 0, size - 1)
    period = {"wrap": size, "reflect": 2 * size, "mirror": 2 * size - 2}[boundary]
    place = (place + start % period) % period
    if boundary == "wrap":
        return place
    return minimum(place, (period - 1 if boundary == "reflect" else period) - place)


class Pass:
    """Filters one axis of `x`. Unless it is `symbolic`, what the taps read is evaluated first."""

    def __init__(self, operation: str, x: Strided, axis: int, boundary: str, symbolic: bool):
        self._operation, self._boundary, self._symbolic = operation, boundary, symbolic
        self._before, self._after = x.shape[:axis], x.shape[axis + 1 :]
        self._lines = _Lines(prod(self._before), x.shape[axis], prod(self._after))
        self._source = x.flat()
        self._cls = type(self._source)

    def resampled(self, table: Table) -> Strided:
        (count, size), first = table.weights.shape, table.first
        start = min(int(first[0]), 0)
        self._prepare(start, max(int(first[-1]) + count, self._lines.size))
        lines = self._lines._replace(size=size)
        counter = self._counter(max(len(self._source), prod(lines), count * size))
        (samples,) = lines.spread(counter, first[None] - start)
        index = lines.indices(samples, self._lines.size)
        if self._loops(count):
            weights = self._cls(table.weights.ravel())
            places = coordinate(counter, tuple(lines), 1).flat()
        else:
            weights = lines.spread(self._cls, table.weights)

        def tap(k: Any) -> tuple[FlatBase, FlatBase]:
            weight = weights[k] if isinstance(k, int) else self._read(weights, fma(k, size, places))
            # Short windows are filled up with zeros, which must not make NaN of an infinity.
            sample = self._read(self._source, index + k * lines.inner)
            return select(weight != 0, sample, 0), weight

        return self._shaped(self._summed(count, tap), size)

    def convolved(self, kernel: Kernel, totals: HostArray | None) -> Strided:
        """`totals`, from `_kernel_totals`, divide the outputs."""
        lines, count = self._lines, len(kernel.weights)
        self._prepare(kernel.first, kernel.first + lines.size + count - 1)

        def cropped(x: FlatBase, k: int) -> FlatBase:
            strides = (self._lines.size * lines.inner, lines.inner, 1)
            return Strided(x, tuple(lines), strides, k * lines.inner).flat()

        def view(k: int) -> tuple[FlatBase, float]:
            return cropped(self._source, k), kernel.weights[k].item()

        if self._loops(count):
            # Over the padded lines, the index counts up with the lane, which makes plain loads.
            length, weights = len(self._source), self._cls(kernel.weights)
            index = arange(self._counter(length), length - (count - 1) * lines.inner)

            def tap(k: FlatBase) -> tuple[FlatBase, FlatBase]:
                return self._read(self._source, index + k * lines.inner), self._read(weights, k)

            total = cropped(self._summed(count, tap), 0)
        else:
            total = self._summed(count, view)
        if totals is not None and len(totals) > 1:
            place = arange(self._counter(lines.size), lines.size)
            entry = minimum(place, maximum(place - (lines.size - len(totals)), -kernel.first))
            total = total * lines.along(self._read(self._cls(1 / totals), entry))
        elif totals is not None:
            total = total * (1 / totals.item())
        return self._shaped(total, lines.size)

    def _prepare(self, start: int, stop: int) -> None:
        """Pads the source, so that its lines hold the positions from `start` to `stop`."""
        size = self._lines.size
        if (start, stop) != (0, size):
            self._lines = lines = self._lines._replace(size=stop - start)
            place = arange(self._counter(max(prod(lines), 4 * lines.size)), lines.size)
            samples = lines.along(_folded(place, start, size, self._boundary))
            inside = (samples >= 0) & (samples < size)
            self._source = self._read(self._source, lines.indices(samples, size), inside)
        if not self._symbolic:
            evaluation.eval(self._source)

    def _counter(self, most: int) -> type[FlatArray]:
        """The class of indices that reach `most`."""
        require_size(self._operation, "the number of elements", most)
        return self._cls._family.counter(most)

    def _read(self, source: FlatBase, index: FlatBase, active: FlatBase | bool = True) -> FlatBase:
        return reads.read(self._operation, self._cls, source, index, active, checked=False)

    def _loops(self, count: int) -> bool:
        return self._symbolic or count > _MOST_UNROLLED

    def _summed(
        self, count: int, tap: Callable[[Any], tuple[FlatBase, FlatBase | float]]
    ) -> FlatBase:
        """The sum of the products of the pairs `tap(k)`. In a loop, `k` is an array."""
        if not self._loops(count):
            sample, weight = tap(0)
            total = sample * weight
            for k in range(1, count):
                sample, weight = tap(k)
                total = fma(sample, weight, total)
            return total

        def iteration(k: FlatBase, total: FlatBase) -> tuple[FlatBase, FlatBase]:
            sample, weight = tap(k)
            return k + 1, fma(sample, weight, total)

        wide = self._cls._family[FLOAT64] if count > _MOST_IN_FLOAT32 else self._cls
        state = (self._counter(len(self._source))(0), zeros(wide))
        with scopes.lifted():  # Its lanes are not those of a loop or branch around the call.
            return self._cls(
                while_loop(state, lambda k, _: k < count, iteration, mode="symbolic")[1]
            )

    def _shaped(self, flat: FlatBase, size: int) -> Strided:
        return Strided(flat, (*self._before, size, *self._after))
