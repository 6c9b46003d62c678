"""Takes a place through an affine map or a roll, of any rank, with no division.

A flat index is split into coordinates by multiplying with reciprocals, which the host works out.
A CPU does that once for the packet, and lane by lane only if the packet crosses a row's end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.compiler.places import Place, Ramp, Window
from tracejit.compiler.terms import PLAIN_STRIDES
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import INT32, INT64, DType
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import Size

_FRACTION_BITS = 20
_NAMES = ("extent", "shift")


class Map(NamedTuple):
    offset: Value
    strides: Sequence[Value]
    extents: Sequence[Size]  # Of every axis but the first.
    stride: int | None  # The last stride, if it is one of `PLAIN_STRIDES`.
    counter: DType  # Wide enough for an index on either side.


def _quotient(x: Value, divisor: Size) -> Value:
    """For an `x` that is not negative."""
    b, bits = x.builder, x.dtype.unsigned
    multiplier = b.size("multiplier", Size("reciprocal", (divisor, bits.bits - 1))).cast(bits)
    shift = b.size("shift", Size("width", (divisor, 0))).cast(bits)
    return (b.apply(ops.MUL_HI, x.bitcast(bits) << 1, multiplier) >> shift).bitcast(x.dtype)


def coordinates(index: Value, extents: Sequence[Size]) -> list[Value]:
    found = []
    for extent in reversed(extents):
        outer = _quotient(index, extent).named("outer")
        found.append(index - outer * index.builder.size("extent", extent).cast(index.dtype))
        index = outer
    return [index, *reversed(found)]


def _position(m: Map, point: Sequence[Value]) -> Value:
    dtype = point[0].dtype
    position = m.offset.cast(dtype)
    for coordinate, stride in zip(point, m.strides, strict=True):
        position = coordinate * stride.cast(dtype) + position
    return position


def through(b: Builder, place: Place, m: Map) -> Place:
    def index() -> Value:
        return _position(m, coordinates(place.index_as(m.counter), m.extents))

    result = Place(index, place.mask, _ramp_through(b, place.ramp, m))
    result.whole = place.whole
    return result


def _ramp_through(b: Builder, ramp: Ramp | None, m: Map) -> Ramp | None:
    if ramp is None or (m.stride is None and ramp.stride != 0):
        return None
    stride, holds, point = ramp.stride * (m.stride or 0), ramp.holds, [ramp.start]
    if stride not in PLAIN_STRIDES or (b.target.gpu and (m.extents or stride != 1)):
        return None
    if m.extents:
        point = [x.cast(INT64) for x in coordinates(ramp.start.cast(m.counter), m.extents)]
        last = point[-1] + ramp.stride * (b.lanes - 1)
        holds = holds & (last >= 0 if ramp.stride < 0 else last < b.size("extent", m.extents[-1]))
    return Ramp(_position(m, point).named("start"), stride, holds)


def piece(index: Value, m: Map) -> tuple[Value, Value]:
    """For a map with contiguous rows: the source's index, and how many elements follow on there."""
    point = coordinates(index.cast(m.counter), m.extents)
    length = index.builder.size("extent", m.extents[-1]) - point[-1].cast(INT64)
    return _position(m, [x.cast(INT64) for x in point]), length


class Roll(NamedTuple):
    """See `ir.graph.Rotation`."""

    extents: Sequence[Size]
    shifts: Sequence[Size]
    counter: DType

    def piece(self, index: Value) -> tuple[Value, Value]:
        """The source's index, and how many elements follow on before either row ends."""
        b, position = index.builder, index.builder.constant(0, self.counter)
        point = coordinates(index.cast(self.counter), self.extents[1:])
        for own, *sizes in zip(point, self.extents, self.shifts, strict=True):
            extent, shift = (
                b.size(x, y).cast(self.counter) for x, y in zip(_NAMES, sizes, strict=True)
            )
            moved = b.select(own + shift < extent, own + shift, own + shift - extent)
            position = position * extent + moved
        return position, extent - b.maximum(own, moved)

    def through(self, b: Builder, place: Place) -> Place:
        ramp = place.ramp if place.ramp and place.ramp.stride == 1 and not b.target.gpu else None
        if ramp is not None:
            start, length = self.piece(ramp.start)
            ramp = Ramp(start.cast(INT64).named("start"), 1, ramp.holds & (length >= b.lanes))
        result = Place(lambda: self.piece(place.index_as(self.counter))[0], place.mask, ramp)
        result.whole = place.whole
        return result


def window(start: Value, m: Map, size: Value) -> Window:
    """For the packet at `start`, and a source of that size under a `ViewAttributes.narrow` map."""
    b, (extent,) = start.builder, m.extents
    row, column = coordinates(start.cast(m.counter), m.extents)
    columns = column.cast(INT32) + b.lane_numbers()
    # These are so small that a reciprocal needs no high product.
    factor = b.size("factor", 2**_FRACTION_BITS // extent + 1).cast(INT32)
    rows = (columns * factor >> _FRACTION_BITS).named("rows")
    if m.stride == 0:
        first = m.offset + row.cast(INT64)
        return Window(first, size - first, rows)
    length = b.size("extent", extent)
    return Window(m.offset, length, columns - rows * length.cast(INT32))
