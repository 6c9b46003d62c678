"""Square matrices, stored by rows. Their entries may be vectors, which act elementwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from tracejit._ops.flat.arithmetic import floor, rcp
from tracejit._ops.flat.base import FlatBase, describe
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.reads import required
from tracejit._typed.arrays.operators import multiply_add
from tracejit._typed.nested.array import Component, NestedArray
from tracejit._typed.nested.core import NestedBase
from tracejit._typed.nested.products import (
    Rows,
    entrywise,
    from_rows,
    is_entry,
    is_row,
    product,
    rows_of,
)
from tracejit.ir import ops

_ORDERINGS = (ops.LT, ops.LE, ops.GT, ops.GE)


def refuse_ordering(operation: str, op: ops.Op, array: object) -> None:
    """Raises if `op` is `<` or its kin, which mean nothing for matrices and complex numbers."""
    if op in _ORDERINGS:
        raise OperandError(
            f"{operation}(): values of {describe(array)} have no order. To compare the "
            "components, use .array."
        )


class Matrix(NestedArray[Component]):
    """A square matrix, for which `*` is the matrix product.

    Make one from its rows, from its entries row by row, or from a scalar, which gives that multiple
    of the identity. A matrix of another size is cut down, or extended with the identity.
    """

    __slots__ = ()

    @property
    def T(self) -> Self:
        """The transpose."""
        return type(self)(list(zip(*self._items, strict=True)))

    mT = T

    def _apply(self, operation: str, op: ops.Op, values: Sequence[object]) -> object:
        if op is ops.MUL and type(values[1]) is self._value:
            return product(operation, *values)
        refuse_ordering(operation, op, self)
        if op is ops.DIV and isinstance(values[1], Matrix):
            inverted = inverse(values[1])
            is_reciprocal = type(values[0]) is int and values[0] == 1
            return inverted if is_reciprocal else product(operation, values[0], inverted)
        if op is ops.DIV and not is_entry(self, values[1]):
            return product(operation, values[0], rcp(values[1]))
        if op is ops.POW and isinstance(values[1], FlatBase) and values[1]._family.is_traced:
            values = [values[0], _fractional(operation, values[1])]
        if op in (ops.DIV, ops.POW):
            return entrywise(operation, op, values)
        if op is ops.MUL:
            if all(is_entry(self, x) or isinstance(x, Matrix) or is_row(self, x) for x in values):
                return product(operation, *values)
            raise OperandError(
                f"{operation}(): cannot multiply a {' by a '.join(map(describe, values))}. "
                "For the product of each pair of entries, use the matrix's .array."
            )
        return super()._apply(operation, op, values)


def _fractional(operation: str, exponent: FlatBase) -> FlatBase:
    """`exponent`, with a check that no lane is whole: such a power is not taken entry by entry."""
    whole = floor(exponent) if exponent._dtype.is_float else exponent
    problem = "a whole power of a matrix cannot be given as an array"
    way_out = "Pass a Python number, or use .array for the power of each entry."
    return required(operation, exponent, exponent == whole, problem, way_out)


class _Minors:
    """Determinants of parts of a matrix, by expansion along a row. Each is computed once."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.known: dict[tuple[tuple[int, ...], ...], object] = {}

    def of(self, rows: tuple[int, ...], columns: tuple[int, ...]) -> Any:
        """The determinant of the entries in those rows and columns."""
        if len(rows) == 1:
            return self.rows[rows[0]][columns[0]]
        if (rows, columns) not in self.known:
            # Of three rows of four, two are the upper or the lower pair, whose minors are shared.
            row = 2 if len(rows) == 3 and rows[:2] == (0, 1) else 0
            first, rest = rows[row], _without(rows, row)
            total = None
            for place in reversed(range(len(columns))):
                entry = self.rows[first][columns[place]]
                minor = self.of(rest, _without(columns, place))
                total = (
                    entry * minor
                    if total is None
                    else multiply_add(entry, minor, total, ops.MULSUB)
                )
            self.known[rows, columns] = total
        return self.known[rows, columns]


def _without(places: tuple[int, ...], place: int) -> tuple[int, ...]:
    return places[:place] + places[place + 1 :]


def determinant(matrix: NestedBase) -> FlatBase | float:
    every = tuple(range(len(matrix)))
    return _Minors(rows_of(matrix)).of(every, every)


def inverse(matrix: NestedBase) -> NestedBase:
    """The adjugate over the determinant."""
    minors, every = _Minors(rows_of(matrix)), tuple(range(len(matrix)))
    scale = rcp(minors.of(every, every))
    scales = (scale, -scale)

    def entry(i: int, j: int) -> object:
        return minors.of(_without(every, j), _without(every, i)) * scales[(i + j) % 2]

    return from_rows(type(matrix), [[entry(i, j) for j in every] for i in every])
