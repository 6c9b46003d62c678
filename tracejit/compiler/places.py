"""The indices that a packet's lanes are at, and the loads and stores that reach them.

Start at `Place`. The more that it knows about its indices, the wider an access can be: a `Ramp`, a
`Window` or `Pieces` give a CPU vector loads in place of a gather, and a `Row` gives a GPU's lane
several elements at once.

`through` and `RollMap.through` map a place in a view or a roll to one in its source. They split a
flat index into coordinates without dividing, by reciprocals that the host works out. A CPU does
that once for the packet, and lane by lane only if the packet crosses a row's end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracejit.compiler.terms import PLAIN_STRIDES
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT32, INT64, DType
from tracejit.ir.kernel import PREFETCH, VARYING, Value
from tracejit.ir.sizes import Size

_LINE = 64  # Bytes in a cache line.
_FRACTION_BITS = 20
_NAMES = ("extent", "shift")


class Ramp(NamedTuple):
    """If `holds`, lane n is at `start + n * stride`."""

    start: Value
    stride: int  # One of `terms.PLAIN_STRIDES`.
    holds: Value


class Window(NamedTuple):
    """Lane n is at `start + offsets[n]`. Those are within one packet, and `size` elements."""

    start: Value
    size: Value
    offsets: Value


class Pieces(NamedTuple):
    """A packet that lies in a few contiguous pieces of an array.

    `locate(start + n)` gives the index of lane n, and how many elements are contiguous from there.
    """

    start: Value
    locate: Callable[[Value], tuple[Value, Value]]
    size: Value  # Of the array.

    def load(self, pointer: Value, mask: Value) -> Value:
        """Loads a packet for each piece. Only an array's ends get masked loads, which are slow."""
        b = pointer.builder
        value = b.variable("pieces", b.constant(0, pointer.dtype, VARYING))
        done = b.variable("lane", b.constant(0, INT64))
        with b.loop("piece"):
            b.loop_while((lane := done.get()) < b.lanes)
            first, length = (x.cast(INT64) for x in self.locate(self.start + lane))
            length = b.select(length > 0, length, b.lanes)  # Past the end, all lanes are off.
            start, stop = first - lane, b.minimum(lane + length, b.lanes)
            numbers = b.lane_numbers(pointer.dtype.signed)
            own = (
                (numbers >= lane.cast(numbers.dtype)) & (numbers < stop.cast(numbers.dtype)) & mask
            )

            def take(mask: Value | bool) -> None:
                value.set(b.select(own, b.load_packet(pointer, start, mask), value.get()))

            is_inside = (start >= 0) & (start + b.lanes <= self.size)
            b.branch(is_inside, "inside", lambda: take(True), lambda: take(own))
            done.set(stop)
        return value.get()


class Row:
    """`length` consecutive elements for each lane, which as many places load or store at once."""

    def __init__(self, index: Value, length: int) -> None:
        self.index, self._length = index, length
        self._unstored: dict[Value, dict[int, Value]] = {}

    def load(self, pointer: Value, column: int) -> Value:
        b = pointer.builder
        columns = b.once((self, pointer), lambda: b.load_rows(pointer, self.index, self._length))
        return columns[column]

    def store(self, pointer: Value, column: int, value: Value) -> None:
        """Notes one column's value. The store is emitted when every column has one."""
        columns = self._unstored.setdefault(pointer, {})
        columns[column] = value
        if len(columns) == self._length:
            pointer.builder.store_rows(pointer, self.index, [columns[n] for n in sorted(columns)])


class Place:
    """The index that each lane is at, and the terms that have been computed there."""

    def __init__(
        self, index: Value | Callable[[], Value], mask: Value, ramp: Ramp | None = None
    ) -> None:
        self._index = index  # A function, to emit the indices only on the paths that use them.
        self.mask = mask  # The index of any other lane may be out of range.
        self.ramp = ramp
        self.whole: Value | None = None  # If set, a uniform value: whether `mask` has every lane.
        self.is_occupied = False  # `mask` is known to have a lane.
        self.window: Window | None = None
        self.pieces: Pieces | None = None  # For where the ramp does not hold.
        self.slot = 0  # Which copy of an unrolled body this is.
        self.row: tuple[Row, int] | None = None  # With the column.
        self.sources: dict[int, Place] = {}  # Where some views and rolls read, if that is known.
        self.known: dict[int, Value] = {}  # The terms' values here, by position.

    @staticmethod
    def packet(start: Value, mask: Value) -> Place:
        """The place whose lanes are at consecutive indices from `start`."""
        b = start.builder
        ramp = Ramp(start, 1, b.constant(True, BOOL))
        return Place(lambda: start + b.lane_numbers(INT64), mask, ramp)

    @property
    def index(self) -> Value:
        return self._index if isinstance(self._index, Value) else self._index()

    @property
    def start(self) -> Value | None:
        """The first index, if the lanes are known to be at consecutive ones."""
        ramp = self.ramp
        return ramp.start if ramp is not None and ramp.stride == 1 and ramp.holds.is_true else None

    def index_as(self, dtype: DType) -> Value:
        if self.start is None:
            return self.index.cast(dtype)
        return self.start.cast(dtype) + self.start.builder.lane_numbers(dtype)

    def restricted(self, mask: Value) -> Place:
        """The same indices, for those lanes that are also in `mask`."""
        return self if mask.is_true else Place(self._index, self.mask & mask, self.ramp)

    def load(self, pointer: Value) -> Value:
        b, ramp = pointer.builder, self._readable_ramp()
        if self.row is not None:
            return self.row[0].load(pointer, self.row[1])
        if self.window is not None and pointer.dtype.size == INT32.size:
            start, size, offsets = self.window
            inside = b.lane_numbers() < b.minimum(size, b.lanes).cast(INT32)
            return b.permute(b.load_packet(pointer, start, inside), offsets)
        if ramp is None:
            return b.load(pointer, self.index, self.mask)
        if ramp.holds.is_true:
            return self._load_ramp(pointer, ramp)
        value = b.variable("value", b.constant(0, pointer.dtype, VARYING))
        b.branch(
            ~ramp.holds,
            "across_rows",
            lambda: value.set(self._load_across_rows(pointer)),
            lambda: value.set(self._load_ramp(pointer, ramp)),
            rare=True,
        )
        return value.get()

    def _load_across_rows(self, pointer: Value) -> Value:
        if self.pieces is None:
            return pointer.builder.load(pointer, self.index, self.mask)
        return self.pieces.load(pointer, self.mask)

    def prefetch(self, pointer: Value, distance: Value | int) -> None:
        """Prefetches what `load` would read `distance` elements on, if the lanes are in a ramp."""
        b, ramp = pointer.builder, self.ramp
        if ramp is not None and ramp.stride > 0:
            for ahead in range(0, b.lanes * ramp.stride, _LINE // pointer.dtype.size):
                b.statement(PREFETCH, pointer, ramp.start + (distance + ahead), attribute="read")

    def _readable_ramp(self) -> Ramp | None:
        """The ramp, narrowed to when `_load_ramp` may use it: other strides need every lane."""
        ramp = self.ramp
        if ramp is None or ramp.stride in (0, 1) or self.mask.is_true:
            return ramp
        return None if self.whole is None else ramp._replace(holds=ramp.holds & self.whole)

    def _load_ramp(self, pointer: Value, ramp: Ramp) -> Value:
        b, lanes = pointer.builder, range(pointer.builder.lanes)
        if ramp.stride == 1:
            return b.load_packet(pointer, ramp.start, self.mask)
        if ramp.stride == 0:  # The lanes of a ramp are only ever turned off from the last one down.
            return b.splat(b.load(pointer, ramp.start, b.extract(self.mask, 0)))
        if ramp.stride == -1:
            packet = b.load_packet(pointer, ramp.start - lanes[-1])
            return b.shuffle(packet, packet, lanes[::-1])
        # The two overlap by one element, so as not to read past the last one that is wanted.
        low, high = (b.load_packet(pointer, ramp.start + skip) for skip in (0, lanes[-1]))
        return b.shuffle(low, high, [2 * lane + (2 * lane >= len(lanes)) for lane in lanes])

    def store(self, pointer: Value, value: Value) -> None:
        b, ramp, value = pointer.builder, self.ramp, value.cast(pointer.dtype)
        if self.row is not None:
            self.row[0].store(pointer, self.row[1], value)
        elif ramp is None or ramp.stride != 1:
            b.scatter(pointer, self.index, value, self.mask)
        else:
            b.branch(
                ramp.holds,
                "in_row",
                lambda: b.store_packet(pointer, ramp.start, value, self.mask),
                lambda: b.scatter(pointer, self.index, value, self.mask),
            )


class ViewMap(NamedTuple):
    """An `ir.graph.AffineMap` whose numbers are parameters of the kernel."""

    offset: Value
    strides: Sequence[Value]
    extents: Sequence[Size]  # Of every axis but the first.
    stride: int | None  # The last stride, if it is one of `PLAIN_STRIDES`.
    counter: DType  # Wide enough for an index on either side.


def _quotient(x: Value, divisor: Size) -> Value:
    """`x // divisor` by a multiplication, for an `x` that is not negative."""
    b, bits = x.builder, x.dtype.unsigned
    multiplier = b.size("multiplier", Size("reciprocal", (divisor, bits.bits - 1))).cast(bits)
    shift = b.size("shift", Size("width", (divisor, 0))).cast(bits)
    return (b.apply(ops.MUL_HI, x.bitcast(bits) << 1, multiplier) >> shift).bitcast(x.dtype)


def coordinates(index: Value, extents: Sequence[Size]) -> list[Value]:
    """Unravels a flat index in row-major order. `extents` are those of all axes but the first."""
    found = []
    for extent in reversed(extents):
        outer = _quotient(index, extent).named("outer")
        found.append(index - outer * index.builder.size("extent", extent).cast(index.dtype))
        index = outer
    return [index, *reversed(found)]


def _position(m: ViewMap, point: Sequence[Value]) -> Value:
    dtype = point[0].dtype
    position = m.offset.cast(dtype)
    for coordinate, stride in zip(point, m.strides, strict=True):
        position = coordinate * stride.cast(dtype) + position
    return position


def through(b: Builder, place: Place, m: ViewMap) -> Place:
    """The place in a view's source that corresponds to `place` in the view."""

    def index() -> Value:
        return _position(m, coordinates(place.index_as(m.counter), m.extents))

    result = Place(index, place.mask, _ramp_through(b, place.ramp, m))
    result.whole = place.whole
    return result


def _ramp_through(b: Builder, ramp: Ramp | None, m: ViewMap) -> Ramp | None:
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


def piece(index: Value, m: ViewMap) -> tuple[Value, Value]:
    """For a map with contiguous rows: the source's index, and the length left in its row."""
    point = coordinates(index.cast(m.counter), m.extents)
    length = index.builder.size("extent", m.extents[-1]) - point[-1].cast(INT64)
    return _position(m, [x.cast(INT64) for x in point]), length


class RollMap(NamedTuple):
    """An `ir.graph.Rotation` whose numbers are parameters of the kernel."""

    extents: Sequence[Size]
    shifts: Sequence[Size]
    counter: DType

    def piece(self, index: Value) -> tuple[Value, Value]:
        """The source's index, and how many elements are left before its row or the roll's ends."""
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
        """The place in the roll's source that corresponds to `place` in the roll."""
        ramp = place.ramp if place.ramp and place.ramp.stride == 1 and not b.target.gpu else None
        if ramp is not None:
            start, length = self.piece(ramp.start)
            ramp = Ramp(start.cast(INT64).named("start"), 1, ramp.holds & (length >= b.lanes))
        result = Place(lambda: self.piece(place.index_as(self.counter))[0], place.mask, ramp)
        result.whole = place.whole
        return result


def window(start: Value, m: ViewMap, size: Value) -> Window:
    """Where the packet at `start` of a `ViewAttributes.narrow` view is, in a source of `size`."""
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
