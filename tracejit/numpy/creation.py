"""Making arrays. Only `array` takes memory: the others are formulas of the coordinates.

Numbers that may come from sizes are launch arguments, so a new size compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import create
from tracejit._ops.flat.arguments import ShapeLike, require_number, require_plain, shown
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped
from tracejit._ops.flat.convert import argument, encode
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.host import MOST_AXES
from tracejit._ops.nd.strided import Strided, broadcast_value, coordinate, inverse
from tracejit.ir.dtypes import INT64
from tracejit.ir.graph import Shape
from tracejit.numpy import core
from tracejit.numpy.contractions import diagonal
from tracejit.numpy.core import (
    Array,
    as_type,
    axes_in,
    boxed,
    common_type,
    converted,
    copied,
    each_part,
    filled,
    from_pairs,
    from_parts,
    gathered,
    host_array,
    integer,
    integers,
    is_contiguous,
    laid_out,
    make,
    moved,
    require_shape,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.elementwise import FUNCTIONS, where
from tracejit.numpy.hosted import moving_as
from tracejit.numpy.promotion import DEFAULTS, PARTS, Dtype, as_dtype, family_on, promote
from tracejit.numpy.views import arrays_of, with_trailing_axes


def variable(value: Any, dtype: Dtype, family: Family) -> Array:
    """A number as an array with no dimensions. It is a launch argument, and never compiled in."""
    numbers = [value.real, value.imag] if dtype.kind == "c" else [value]
    return from_parts([Strided(argument(family[PARTS[dtype]], x), ()) for x in numbers])


def counter(size: int, family: Family) -> Array:
    """`arange(size)`, in an integer type that also holds twice the size."""
    return make(coordinate(family.counter(2 * size), (size,), 0))


def undefined(operation: str, shape: Shape, dtype: Dtype, family: Family) -> Array:
    """An uninitialised array, to assign to."""
    cls, size = family[PARTS[dtype]], require_shape(operation, shape)
    if dtype.kind == "c":
        return boxed(from_pairs(create.empty(cls, 2 * size), shape))
    return boxed(make(Strided(create.empty(cls, size), shape)))


def _dtype_or_default(
    operation: str, dtype: DTypeLike | None, default: Dtype = DEFAULTS[float]
) -> Dtype:
    return default if dtype is None else as_dtype(operation, dtype)


def asarray(
    obj: object,
    /,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """An array with the values of `obj`. Host data is copied; tracejit's own arrays never are."""
    x = core.asarray(obj, dtype, order, device=device, copy=copy)
    return boxed(copied(x)) if x._is_scalar and copy is not False else x


asanyarray = asarray


def array(
    obj: object,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
) -> Array:
    """As `asarray`, except that the result is independent of `obj` by default."""
    if copy and order == "K" and not ndmin and type(obj) in (list, tuple):
        order = None  # It is copied anyway, and in row-major order.
    x = asarray(obj, dtype, order, device=device, copy=copy)
    if (ndmin := integer("array", "ndmin", ndmin)) > MOST_AXES:
        raise SizeError(f"array(): ndmin is {ndmin}. Ask for at most {MOST_AXES} axes.")
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def _new(
    operation: str,
    shape: ShapeLike,
    value: complex | None,
    dtype: DTypeLike | None,
    order: str | None,
    device: str | None,
    like: Array | None = None,
) -> Array:
    """An array of one number, or for None an uninitialised one. `like` is for order 'A' or 'K'."""
    is_plain = order == "C" or (
        order == "K" and (like is None or like.ndim < 2 or is_contiguous(like, range(like.ndim)))
    )
    if (
        is_plain
        and (x := eager.filled(shape, value, dtype, family_on(operation, device))) is not None
    ):
        return x
    shape, dtype = integers(operation, "the shape", shape), _dtype_or_default(operation, dtype)
    require_shape(operation, shape)
    axes, family = axes_in(operation, order, len(shape), like), family_on(operation, device)
    shape = tuple([shape[axis] for axis in axes])
    if value is None:
        x = undefined(operation, shape, dtype, family)
    else:
        x = filled(operation, value, shape, dtype, family)
    return x if axes == sorted(axes) else make(x._view.permute(inverse(axes)), dtype)


def _full(
    operation: str,
    shape: ShapeLike,
    value: Any,
    dtype: DTypeLike | None,
    order: str | None,
    device: str | None,
    like: Array | None = None,
) -> Array:
    """`_new` for any fill value, which may be an array. By default the dtype is the value's."""
    value = host_array(operation, value)[()] if isinstance(value, np.ndarray) else value
    if isinstance(value, np.generic) or type(value) in DEFAULTS:
        number = value.item() if isinstance(value, np.generic) else value
        if dtype is None:
            dtype = np.asarray(value).dtype if type(value) is not int else _integer_type(value)
        return _new(operation, shape, number, dtype, order, device, like)
    x, shape = asarray(value, dtype, device=device), integers(operation, "the shape", shape)
    size = require_shape(operation, shape)

    def spread(part: Strided) -> Strided:
        flat = broadcast_value(operation, part, shape)
        return Strided(flat if len(flat) == size else Strided(flat, (size,), (0,)).flat(), shape)

    return laid_out(each_part(spread, x), axes_in(operation, order, len(shape), like))


def _integer_type(value: int) -> Dtype:
    return np.dtype("uint64") if value > INT64.highest else DEFAULTS[int]


def _like(
    build: Callable[..., Array],
    operation: str,
    x: ArrayLike,
    value: ArrayLike | None,
    dtype: DTypeLike | None,
    order: str,
    device: str | None,
    shape: ShapeLike | None,
) -> Array:
    """Calls `_new` or `_full`, with the shape, dtype, layout and device of `x` as defaults."""
    like = asarray(x) if isinstance(x, ArrayBase | Shaped) else None
    if like is None:
        x, order = unwatched(host_array)(operation, x), "C" if order in ("A", "K") else order
    else:
        x, order, device = like, order or "K", like.device if device is None else device
    shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
    return build(operation, shape, value, dtype, order, device, like)


def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, order: str = "C", *, device: str | None = None
) -> Array:
    """An array with undefined values. Assigning to it skips the clearing that `zeros` needs."""
    return _new("empty", shape, None, dtype, order, device)


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, order: str = "C", *, device: str | None = None
) -> Array:
    """An array of zeros."""
    return _new("zeros", shape, 0, dtype, order, device)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, order: str = "C", *, device: str | None = None
) -> Array:
    """An array of ones."""
    return _new("ones", shape, 1, dtype, order, device)


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: str = "C",
    *,
    device: str | None = None,
) -> Array:
    """An array of one number, or of an array that broadcasts to the shape."""
    return _full("full", shape, fill_value, dtype, order, device)


def empty_like(
    x: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    device: str | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """`empty`, with the shape, type, layout and device of `x`."""
    return _like(_new, "empty_like", x, None, dtype, order, device, shape)


def zeros_like(
    x: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    device: str | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """`zeros`, with the shape, type, layout and device of `x`."""
    return _like(_new, "zeros_like", x, 0, dtype, order, device, shape)


def ones_like(
    x: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    device: str | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """`ones`, with the shape, type, layout and device of `x`."""
    return _like(_new, "ones_like", x, 1, dtype, order, device, shape)


def full_like(
    x: ArrayLike,
    /,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    *,
    device: str | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """`full`, with the shape, type, layout and device of `x`."""
    return _like(_full, "full_like", x, fill_value, dtype, order, device, shape)


@unwatched
def _real_number(name: str, value: Any) -> int | float:
    """An argument of `arange`, as a Python number."""
    is_array = isinstance(value, Array | np.ndarray | np.generic) and not value.ndim
    require_plain("arange", value)
    number = value.item() if is_array else value
    if not isinstance(number, int | float):
        raise OperandError(f"arange(): {name} is {shown(value)}. Pass a real number.")
    return number


def _count(start: float, stop: float, step: float) -> int:
    """The length of `arange(start, stop, step)`."""
    if not step:
        raise ZeroDivisionError("arange(): the step is 0. Pass a positive or negative one.")
    if all(isinstance(x, int) for x in (start, stop, step)):
        return max(-int((start - stop) // step), 0)
    start, stop, step = (require_number("arange", "each number", x) for x in (start, stop, step))
    steps = (stop - start) / step
    if not math.isfinite(steps):
        raise SizeError(f"arange(): steps of {step} from {start} to {stop} cannot be counted.")
    # The quotient can underflow to 0, and `start` is in the range even then.
    return max(math.ceil(steps), int(start < stop if step > 0 else start > stop))


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """Values `step` apart, from `start` to just before `stop`. One number alone is the `stop`."""
    device = device or next((x.device for x in (start, stop, step) if isinstance(x, Array)), None)
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    given = {"start": start, "stop": stop, "step": 1 if step is None else step}
    start, stop, step = numbers = [_real_number(*item) for item in given.items()]
    is_whole = all(isinstance(x, int) for x in numbers)
    dtype = _dtype_or_default("arange", dtype, DEFAULTS[int if is_whole else float])
    family = family_on("arange", device)
    count = require_shape("arange", (_count(start, stop, step),))
    if dtype.kind == "b" and count > 2:
        raise OperandError(f"arange(): booleans cannot count {count} values. Use an integer type.")
    first, second = start if count else 0, start + step if count > 1 else None
    if dtype.kind in "iu":
        part, first = PARTS[dtype], int(first)
        step = 1 if second is None else int(second) - first
        encode("arange", part, first)
        working = dtype if dtype.itemsize >= 4 else np.dtype("int32")
        lowest, modulus = int(PARTS[working].lowest), 2 ** PARTS[working].bits
        step = (step - lowest) % modulus + lowest  # The arithmetic wraps, as NumPy's does.
    else:
        working, step = DEFAULTS[float], 1 if second is None else second - first
    is_direct = working.kind in "iu" and count <= PARTS[working].highest
    x = (
        make(coordinate(family[PARTS[working]], (count,), 0))
        if is_direct
        else counter(count, family)
    )
    index = x
    x = x if step == 1 else converted(x, working) * variable(step, working, family)
    x = x if first == 0 else converted(x, working) + variable(first, working, family)
    if working.kind == "f" and is_tracked(given["start"], given["step"]):
        x = moving_as(converted(x, working), given["start"] + index * given["step"])
    return converted(x, dtype)


def _spaced(
    operation: str,
    start: ArrayLike,
    stop: ArrayLike,
    num: int,
    endpoint: bool,
    axis: int,
    device: str | None,
) -> tuple[Array, Array, Dtype]:
    """The values and the step of `linspace` in double precision, and their default dtype."""
    num = integer(operation, "num", num)
    if num < 0:
        raise SizeError(f"{operation}(): num is {num}. Ask for 0 values or more.")
    ends, family = gathered(operation, (start, stop))
    for end in ends:
        if type(end) is int:
            require_number(operation, "an end", end)
    family = family if device is None else family_on(operation, device)
    natural = promote(common_type(ends), float)
    wide = promote(natural, DEFAULTS[float])
    start, stop = (
        moved(converted(x, wide), family) if isinstance(x, Array) else variable(x, wide, family)
        for x in ends
    )
    steps = max(num - bool(endpoint), 1)
    if any(isinstance(x, Array) for x in ends):
        step = (stop - start) / variable(steps, DEFAULTS[float], family)
    else:
        step = variable((ends[1] - ends[0]) / steps, wide, family)
    index = with_trailing_axes(counter(require_shape(operation, (num,)), family), step.ndim)
    x = where(index == variable(steps, index.dtype, family), stop, index * step + start)
    x = make(x._view.move_axis(0, axis_of(operation, axis, x.ndim)), wide)
    return x, step if num > bool(endpoint) else step * math.nan, natural


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    """`num` evenly spaced values, worked out in double precision. The ends may be arrays."""
    x, step, natural = _spaced("linspace", start, stop, num, endpoint, axis, device)
    dtype = _dtype_or_default("linspace", dtype, natural)
    x = converted(FUNCTIONS["floor"](x) if dtype.kind in "iu" else x, dtype)
    return (x, converted(step, natural)) if retstep else x


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Array:
    """The number `base`, to the powers that `linspace` gives."""
    given = base if isinstance(base, Array) else host_array("logspace", base)
    if given.ndim:
        raise OperandError("logspace(): base must be one number. Use base ** linspace(...).")
    x, _, natural = _spaced("logspace", start, stop, num, endpoint, axis, device)
    natural = promote(natural, complex) if given.dtype.kind == "c" else natural
    return converted(FUNCTIONS["pow"](base, x), _dtype_or_default("logspace", dtype, natural))


def _from_diagonal(operation: str, shape: Shape, k: int, family: Family) -> Array:
    """A matrix of integers that are 0 on diagonal `k`, positive above it and negative below."""
    require_shape(operation, shape)
    rows, columns = shape
    index = counter(max(shape), family)
    offset = variable(max(-rows, min(integer(operation, "k", k), columns)), index.dtype, family)
    return index[:columns] - (index[:rows, None] + offset)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere. A positive `k` is above the main diagonal."""
    shape = integers("eye", "the shape", (n_rows, n_rows if n_cols is None else n_cols))
    distance = _from_diagonal("eye", shape, k, family_on("eye", device))
    return converted(distance == 0, _dtype_or_default("eye", dtype))


def identity(n: int, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


def _triangle(operation: str, keeps: str, x: ArrayLike, k: int) -> Array:
    x = asarray(x)
    if not x.ndim:
        raise OperandError(f"{operation}(): the array has no dimensions. Pass a matrix.")
    distance = _from_diagonal(operation, (x.shape * 2)[-2:], k, x._family)
    return where(FUNCTIONS[keeps](distance, 0), x, False)


@eager.at_once(eager.triangle(np.tril))
def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return _triangle("tril", "less_equal", x, k)


@eager.at_once(eager.triangle(np.triu))
def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return _triangle("triu", "greater_equal", x, k)


def diag(v: ArrayLike, /, k: int = 0) -> Array:
    """A view of a matrix's diagonal `k`, or the matrix that has a vector there."""
    x, k = asarray(v), integer("diag", "k", k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag(): the shape is {x.shape}. Pass a vector or a matrix.")
    size = len(x) + abs(k)
    if k:
        x, given = filled("diag", 0, (size,), x.dtype, x._family), x
        x[max(k, 0) : max(k, 0) + len(given)] = given
    zero = as_type("diag", 0, x.dtype, x._family)
    return where(_from_diagonal("diag", (size, size), k, x._family) == 0, x, zero)


def _along(x: Array, axis: int, shape: Shape, sparse: bool) -> Array:
    """A view of a vector that lies along one axis of a grid."""
    x = x[tuple([slice(None) if other == axis else None for other in range(len(shape))])]
    return x if sparse else viewing(x, x._view.broadcast_to(shape))


def meshgrid(
    *arrays: ArrayLike, indexing: str = "xy", sparse: bool = False, copy: bool = True
) -> list[Array]:
    """The coordinates of the grid that some vectors span. 'xy' swaps its first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid(): indexing is {shown(indexing)}. It must be 'xy' or 'ij'.")
    vectors = [x.reshape(-1) for x in arrays_of("meshgrid", arrays)]
    axes = list(range(len(vectors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = tuple([len(vectors[axis]) for axis in axes])
    require_shape("meshgrid", () if sparse else shape)
    grids = [_along(x, axis, shape, sparse) for x, axis in zip(vectors, axes, strict=True)]
    return [copied(x) for x in grids] if copy else grids


def indices(
    dimensions: ShapeLike,
    dtype: DTypeLike | None = None,
    sparse: bool = False,
    *,
    device: str | None = None,
) -> Any:
    """For each axis of a grid, every element's index along it. `sparse` gives a tuple of them."""
    shape = integers("indices", "the shape", dimensions)
    dtype = _dtype_or_default("indices", dtype, DEFAULTS[int])
    require_shape("indices", shape)
    grids = meshgrid(
        *[arange(n, dtype=dtype, device=device) for n in shape], indexing="ij", sparse=True
    )
    if sparse:
        return tuple(grids)
    result = zeros((len(shape), *shape), dtype, device=device)
    which = with_trailing_axes(arange(len(shape), device=device), len(shape))
    for axis, grid in enumerate(grids):
        result = where(which == axis, grid, result)
    return result
