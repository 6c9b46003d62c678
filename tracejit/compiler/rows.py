"""Gathers and scatters whose indices count rows of a few consecutive elements.

A `row` is a place whose index counts such rows. Each lane moves its row in as few *pieces* as the
target's vector accesses allow.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.compiler.places import Place
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import UNIFORM, Value


def element(row: Place, length: int, column: int) -> Place:
    """The place of one column, in rows of `length` elements."""
    if length == 1:
        return row
    first = row.index * length
    # In 64 bits, a GPU's columns share one address.
    return Place((first.cast(INT64) if first.builder.target.gpu else first) + column, row.mask)


def pieces(pointer: Value, length: int) -> list[tuple[int, int]]:
    """The first column of each piece of a row, and the column after its last."""
    most = k.CPU_ROW
    if pointer.builder.target.gpu:
        most = min(length & -length, k.ROW_BYTES // pointer.dtype.size)
    return [(start, min(start + most, length)) for start in range(0, length, most)]


def _load_piece(pointer: Value, row: Place, length: int, start: int, stop: int) -> list[Value]:
    b = pointer.builder
    count = stop - start
    # A CPU loads four elements faster than three, or than it gathers one. So it starts early.
    extra = 0 if b.target.gpu or length < k.CPU_ROW - 1 or count == 2 else k.CPU_ROW - count
    if count + extra == 1 or row.index.kind is UNIFORM:
        return [element(row, length, column).load(pointer) for column in range(start, stop)]
    # Lanes that are off read the start of the buffer, which is never shorter than a piece.
    first = b.select(row.mask, element(row, length, start).index, extra) - extra
    if extra > start:  # The first row has nothing before it.
        found = b.load_rows(pointer, b.maximum(first, 0), count + extra)
        columns = [b.select(first < 0, *pair) for pair in zip(found, found[extra:], strict=False)]
    else:
        columns = b.load_rows(pointer, first, count + extra)[extra:]
    return [b.select(row.mask, x, 0) for x in columns]


def load(pointer: Value, row: Place, length: int, column: int) -> Value:
    """One column. The others share its load, so the kernel must not write to this memory."""
    start, stop = next(piece for piece in pieces(pointer, length) if column < piece[1])
    key = (pointer, row.index, row.mask, length, start)
    piece = pointer.builder.once(key, lambda: _load_piece(pointer, row, length, start, stop))
    return piece[column - start]


def load_all(pointer: Value, row: Place, length: int) -> list[Value]:
    """Every column, loaded afresh."""
    if length == 1:
        return [row.load(pointer)]
    return [x for ends in pieces(pointer, length) for x in _load_piece(pointer, row, length, *ends)]


def store(pointer: Value, row: Place, columns: Sequence[Value]) -> None:
    b, index, mask = pointer.builder, row.index, row.mask
    if len(columns) > 1 and not b.target.gpu and not mask.is_true:
        # A CPU's rows have no mask. The lanes that are off repeat the last one that is on.
        with b.when(b.any(mask), "used"):
            last = 31 - b.apply(ops.LZCNT, b.ballot(mask))
            index, *columns = (b.select(mask, x, b.extract(x, last)) for x in (index, *columns))
            return store(pointer, Place(index, b.constant(True, BOOL)), columns)
    for start, stop in pieces(pointer, len(columns)):
        first = element(row, len(columns), start).index
        if stop - start == 1:
            b.scatter(pointer, first, columns[start], mask)
        else:
            b.store_rows(pointer, first, columns[start:stop], mask)
    return None
