"""Walks rays through a grid, cell by cell, and integrates volumes along them.

Positions are in the order x, y, z, and resolutions and cell indices in the order z, y, x, like a
tensor's shape. Inside this module everything is x, y, z, in units of cells. Start at `_walk`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from tracejit._ops.flat import reduce
from tracejit._ops.flat.arithmetic import abs, ceil, clip, floor, fma, maximum, minimum
from tracejit._ops.flat.base import ArrayLike, FlatBase, Nested, an_instance, require_size
from tracejit._ops.flat.checks import isfinite
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import (
    exact_quotient,
    promote,
    promoted_type,
    require_operands,
    select,
)
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.traits import int32_array_t, mask_t, uint32_array_t, value_t
from tracejit._transforms.control.loops import while_loop
from tracejit._transforms.control.tracing import check_options
from tracejit._typed.arrays.access import gather
from tracejit._typed.arrays.constants import smallest
from tracejit._typed.nested.array import NestedArray
from tracejit._typed.tensors.core import TensorBase
from tracejit._typed.tensors.tensor import Tensor
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, working_type

__all__ = ["dda", "integrate", "integrate_ref"]

State = TypeVar("State")
Mode = Literal["scalar", "symbolic", "evaluated"]
# In `tracejit.scalar`, the components of vectors are Python's numbers.
Real = FlatBase | float
Mask = FlatBase | bool
Vector = NestedArray[Real]

# Gauss's rule with two points is exact for the cubic that a trilinear cell is along a line.
_GAUSS_POINTS = (0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12))


class _Segment(NamedTuple):
    """The part of a ray that is in the grid. Its parameter is 0 at `start`."""

    start: Vector
    direction: Vector
    reciprocal: Vector  # Of the direction, and 0 on the axes along which the ray stands still.
    to_exit: Real  # The parameter at which the ray leaves the grid or ends.
    to_end: Real  # The parameter at which the ray ends.
    hits: Mask


def dda(
    ray_o: ArrayLike,
    ray_d: ArrayLike,
    ray_max: ArrayLike,
    grid_res: ArrayLike,
    grid_min: ArrayLike,
    grid_max: ArrayLike,
    func: Callable[[State, Any, Any, Any, Any], tuple[State, ArrayLike]],
    state: State,
    active: ArrayLike,
    mode: Mode | None = None,
    max_iterations: int | None = None,
) -> State:
    """Visits the cells on `ray_o + t * ray_d` for `0 <= t <= ray_max`. Returns the last state.

    For each, `func(state, index, enters, leaves, active)` gives the next state, and whether to go
    on. The two points are in the cell's own coordinates, from 0 to 1. `grid_res` and `index` are
    in the order z, y, x. `mode` and `max_iterations` are those of `while_loop`.
    """
    check_options("dda", mode, None, func)
    rays = _vectors("dda", (ray_o, ray_d, grid_min, grid_max), ray_max, grid_res, active)
    cls = type(rays[0])
    given = grid_res if isinstance(grid_res, list | tuple) else [grid_res]
    if not promoted_type("dda", given).is_integer:
        raise OperandError(
            f"dda(): grid_res is {an_instance(grid_res)} that holds no integers. Pass the numbers "
            "of cells, as in an Array3u."
        )
    counts = _reversed(convert("dda", int32_array_t(cls), grid_res))

    def visit(
        state: State,
        cell: Vector,
        enters: Vector,
        leaves: Vector,
        _: object,
        active: Mask,
    ) -> Sequence[object]:
        result = func(state, uint32_array_t(cls)(_reversed(cell)), enters, leaves, active)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise OperandError(
                f"dda(): func returned {an_instance(result)}. It must return a pair of the state "
                "and whether to go on."
            )
        return result

    return _walk(_clipped(rays, ray_max, counts), counts, visit, state, active, mode)


def integrate(
    ray_o: ArrayLike,
    ray_d: ArrayLike,
    ray_max: ArrayLike,
    grid_min: ArrayLike,
    grid_max: ArrayLike,
    vol: Tensor,
    active: Any = None,
    mode: Mode | None = None,
) -> Any:
    """The exact integral of a volume over the length of a ray, up to `ray_o + ray_max * ray_d`.

    `vol` is a tensor of one to three axes, in the order z, y, x, and is interpolated linearly. Its
    first sample is at `grid_min`, its last at `grid_max`, and it is zero outside those.
    """
    check_options("integrate", mode, None)
    active = True if active is None else active
    require_operands("integrate", active)
    rays, counts = _in_volume("integrate", (ray_o, ray_d, grid_min, grid_max), vol, ray_max, active)

    def visit(
        total: Real,
        cell: Vector,
        enters: Vector,
        leaves: Vector,
        span: Real,
        _: object,
    ) -> tuple[Real, bool]:
        corners, chord = _corners(vol, cell), leaves - enters
        near, far = (_blended(corners, fma(chord, t, enters)) for t in _GAUSS_POINTS)
        return fma(near + far, span, total), True

    segment, zero = _clipped(rays, ray_max, counts), value_t(rays[0])(0)
    total = _walk(segment, counts, visit, zero, active, mode)
    return select(segment.hits & active, total * reduce.norm(rays[1]) * 0.5, 0.0)


def integrate_ref(
    ray_o: ArrayLike,
    ray_d: ArrayLike,
    ray_max: ArrayLike,
    grid_min: ArrayLike,
    grid_max: ArrayLike,
    vol: Tensor,
    n_samples: int,
) -> Any:
    """An estimate of `integrate` by the trapezoid rule, with `n_samples` points in the volume."""
    last = require_size("integrate_ref", "n_samples", n_samples, least=2) - 1
    rays, counts = _in_volume("integrate_ref", (ray_o, ray_d, grid_min, grid_max), vol, ray_max)
    segment, cls = _clipped(rays, ray_max, counts), type(rays[0])
    real, step = value_t(cls), segment.to_exit * (1 / last)

    def sample(number: FlatBase | int, total: Real) -> tuple[FlatBase | int, Real]:
        point = fma(segment.direction, real(number) * step, segment.start)
        cell = clip(type(counts)(point), 0, counts - 1)
        value = _blended(_corners(vol, cell), point - cls(cell))
        return number + 1, fma(value, select((number == 0) | (number == last), 0.5, 1.0), total)

    start = (value_t(counts)(0), real(0))
    _, total = while_loop(start, lambda number, _: segment.hits & (number <= last), sample)
    return select(segment.hits, total * step * reduce.norm(rays[1]), 0.0)


def _vectors(operation: str, vectors: tuple[ArrayLike, ...], *others: Any) -> list[Vector]:
    """Converts vectors to one type, which is traced or differentiable if any of `others` is."""
    cls = type(promote(operation, *vectors)[0])
    is_vector = issubclass(cls, Nested) and not cls._family.is_algebra and len(cls._dims) == 1
    if not is_vector or cls._dims[0] < 1 or cls._dtype not in (FLOAT32, FLOAT64):
        raise OperandError(
            f"{operation}(): the ray and the grid's bounds are {cls.__name__}. Use vectors of a "
            "fixed size in 32 or 64 bits, such as Array3f."
        )
    modules = [
        x._family.module for x in (cls, *others) if isinstance(getattr(x, "_family", None), Family)
    ]
    cls = max(modules, key=lambda module: module.rank)[cls._family.form][cls._dtype]
    return [convert(operation, cls, x) for x in vectors]


def _in_volume(
    operation: str, vectors: tuple[ArrayLike, ...], vol: object, *others: object
) -> tuple[list[Vector], Vector]:
    """The vectors as one type, and the number of cells along each axis."""
    if not isinstance(vol, TensorBase) or not vol._dtype.is_float:
        raise OperandError(
            f"{operation}(): the volume is {an_instance(vol)}. Pass a tensor of floats, as in "
            "TensorXf(vol)."
        )
    rays = _vectors(operation, vectors, vol, *others)
    if vol.ndim != len(rays[0]) or vol.ndim > 3 or min(vol.shape) < 2:
        raise SizeError(
            f"{operation}(): the volume has the shape {vol.shape}, and the ray {len(rays[0])} "
            "components. Give it an axis for each, up to 3, with at least 2 samples along it."
        )
    if vol._dtype is FLOAT64:
        rays = [x._family[FLOAT64](x) for x in rays]
    return rays, int32_array_t(rays[0])([size - 1 for size in reversed(vol.shape)])


def _reversed(vector: Vector) -> Vector:
    return type(vector)(*list(vector)[::-1])


def _clipped(rays: list[Vector], end: ArrayLike, counts: Vector) -> _Segment:
    """Clips a ray to the grid. `rays` has its origin and direction, and the grid's two bounds.

    A ray that lies in a face of the grid is inside. A ray that is not finite misses.
    """
    origin, direction, low, high = rays
    cls = type(origin)
    size, extent, end = cls(counts), high - low, value_t(cls)(end)
    # This is asked before scaling, which could round a point across a face.
    between = (origin >= minimum(low, high)) & (origin <= maximum(low, high))
    usable = (extent != 0) & (counts > 0)
    extent = select(usable, extent, 1)
    # An approximate quotient would move a ray off a plane or a corner that it meets exactly.
    origin, direction = (exact_quotient(x * size, extent) for x in (origin - low, direction))
    moves = abs(direction) >= smallest(cls)
    reciprocal = select(moves, exact_quotient(1, select(moves, direction, 1)), 0)
    first, second = -origin * reciprocal, (size - origin) * reciprocal
    enters = maximum(reduce.max(minimum(first, second)), 0)
    leaves = minimum(reduce.min(select(moves, maximum(first, second), math.inf)), end)
    usable &= isfinite(origin) & isfinite(direction) & (moves | between)
    hits = reduce.all(usable) & reduce.any(moves) & (enters < leaves)
    start = fma(direction, enters, origin)
    start = _within(select(hits, start, 0), size)
    return _Segment(start, direction, reciprocal, leaves - enters, end - enters, hits)


def _within(point: Vector, size: Vector | int) -> Vector:
    """Clips a point to [0, size]. Unlike `clip`, it keeps the derivative of a point on a face."""
    return select(point < 0, 0, select(point > size, size, point))


def _walk(
    segment: _Segment,
    counts: Vector,
    visit: Callable[[State, Vector, Vector, Vector, Real, Mask], Sequence[Any]],
    state: State,
    active: ArrayLike,
    mode: Mode | None,
) -> State:
    """Calls `visit(state, cell, enters, leaves, span of the parameter, active)` for each cell.

    Each crossing is worked out from its cell, so rounding errors do not add up along the ray.
    Crossings at the same place are taken together, and each iteration takes one or is the last.
    """
    start, direction, reciprocal, _, end, hits = segment
    cls, integers = type(start), type(counts)
    mask = value_t(mask_t(cls))
    moves, falls = reciprocal != 0, reciprocal < 0
    steps, ahead = select(falls, integers(-1), integers(1)), select(falls, cls(0), cls(1))
    cell = clip(integers(select(falls, ceil(start) - 1, floor(start))), 0, counts - 1)

    def iteration(
        going: Mask, cell: Vector, now: Real, state: State
    ) -> tuple[Mask, Vector, Real, State]:
        local = start - cls(cell)
        crossings = select(moves, (ahead - local) * reciprocal, math.inf)
        then = minimum(reduce.min(crossings), end)
        enters, leaves = (_within(fma(direction, t, local), 1) for t in (now, then))
        state, goes_on = visit(state, cell, enters, leaves, then - now, mask(going))
        cell = cell + select(moves & (crossings <= then), steps, 0)
        inside = reduce.all((cell >= 0) & (cell < counts))
        return inside & (then < end) & mask(goes_on), cell, then, state

    first = (hits & mask(active), cell, value_t(cls)(0), state)
    labels = ("active", "cell", "t", "state")
    return while_loop(first, lambda going, *_: going, iteration, labels, "dda", mode)[-1]


def _corners(vol: Tensor, cell: Any) -> list[Real]:
    """The samples at a cell's corners. Along x they vary fastest."""
    data, family = vol.array, cell._family
    if family.is_traced:
        data = family.flat[data._dtype](data)
        cell = family[INT32 if len(data) <= INT32.highest else INT64](cell)
    index, offsets, stride = 0, [0], 1
    for position, size in zip(cell, reversed(vol.shape), strict=True):
        index = position * stride + index
        offsets += [offset + stride for offset in offsets]
        stride *= size
    if not family.is_traced:
        return [data[index + offset] for offset in offsets]
    real = family.flat[working_type(data._dtype)]
    return [real(gather(type(data), data, index + offset)) for offset in offsets]


def _blended(corners: list[Real], point: Vector) -> Real:
    """Interpolates the corners of a cell at a point in it, one axis after the other."""
    for t in point:
        corners = [fma(b - a, t, a) for a, b in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0]
