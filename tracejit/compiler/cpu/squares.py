"""Visits a matrix in small squares, so that a transposed operand's cache lines are used whole.

A transposed matrix is first read along its own rows, and transposed by shuffles into a workspace.
Views of higher rank are gathered, from lines that the squares keep in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from tracejit.compiler.cpu.memory import workspace
from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.lanes import transposed
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Body, Span, partial_packet
from tracejit.compiler.values import Values
from tracejit.ir.builder import Builder
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import DOMAIN, OFFSET, STRIDES, Size, size_of

# A task has a band of rows and a strip of columns, and goes down a few of those at a time.
_BAND, _STRIP, _SIDE = 64, 256, 64


class SquareTiling(ChunkTiling):
    is_aligned = False

    def __init__(self, values: Values, views: list[int]) -> None:
        super().__init__(DOMAIN, _BAND * _STRIP)
        first, self._values = values.terms[views[0]].attribute, values
        self._row = functools.reduce(Size.__mul__, values.extents(views[0])[first.crosses :])
        height = (DOMAIN // self._row).at_most(_BAND)
        self._strip = _BAND * _STRIP // _SIDE // height * _SIDE
        self._strips = self._row.ceil_div(self._strip)
        self.tasks = DOMAIN.ceil_div(self._row * _BAND) * self._strips
        alike = (view for view in views if values.terms[view].attribute.like == first.like)
        self._matrices = [view for view in alike if values.terms[view].attribute.is_transpose]
        # For each of those views, its current square, offset so that the output's indices apply.
        self._transposed: dict[int, Value] = {}

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        row, strips = b.size("row", self._row), b.size("strips", self._strips)
        strip = b.size("strip", self._strip)
        top, left = b.task // strips * _BAND, b.task % strips * strip
        height = b.minimum(b.size("rows", DOMAIN // self._row) - top, _BAND).named("height")
        with b.range("column", left, b.minimum(left + strip, row), _SIDE) as column:
            width = b.minimum(row - column, _SIDE).named("width")
            squares = {
                view: self._transpose(view, top, column, height, width) for view in self._matrices
            }
            with b.range("line", 0, height) as line:
                start = ((top + line) * row + column).named("start")
                self._transposed = {
                    v: b.offset(s, line * _SIDE - start) for v, s in squares.items()
                }
                yield Span(b.task, start, (start + width).named("stop"))

    def _transpose(self, view: int, top: Value, left: Value, height: Value, width: Value) -> Value:
        """Emits the transpose of one square of a view into a workspace, and gives that."""
        b, values = self._values.b, self._values
        term, lanes = values.terms[view], b.lanes
        columns, square = (
            workspace(b, self, n, term.dtype.stored, _BAND * _SIDE) for n in ("columns", "square")
        )
        stride = b.size("stride", size_of(view, STRIDES + 1))
        corner = b.size("offset", size_of(view, OFFSET)) + top + left * stride
        with b.range("source_row", 0, width) as column, b.range("part", 0, height, lanes) as line:
            first = corner + column * stride
            x = values.at(term.operands[0], partial_packet(first + line, first + height))
            b.store_packet(columns, column * _BAND + line, x.cast(columns.dtype))
        with (
            b.range("across", 0, width, lanes) as column,
            b.range("down", 0, height, lanes) as line,
        ):
            packets = [
                b.load_packet(columns, column * _BAND + line + n * _BAND) for n in range(lanes)
            ]
            for n, packet in enumerate(transposed(packets)):
                b.store_packet(square, line * _SIDE + column + n * _SIDE, packet)
        return square

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        def with_squares(place: Place) -> None:
            assert place.start is not None
            for view, square in self._transposed.items():
                packet = start.builder.load_packet(square, place.start)
                place.known[view] = packet.cast(self._values.terms[view].dtype)
            body(place)

        super().each_packet(start, stop, with_squares)
