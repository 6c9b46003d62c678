"""The matrix product of nested arrays, and what tells its operands apart."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import require_plain
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, an_instance, plain
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.elementwise import check_accepts, promoted_type, require_operands
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Dynamic, Form
from tracejit._ops.flat.reduce import dot
from tracejit._ops.flat.traits import is_matrix_v, is_special_v
from tracejit._typed.nested.conversion import is_lanes
from tracejit._typed.nested.core import (
    NestedBase,
    elementwise,
    promoted_class,
    related,
    sum_of_products,
)
from tracejit.ir import ops

Rows = list[list[Any]]  # Of entries, which are flat arrays, vectors or Python numbers.


def is_row(matrix: Nested, value: object) -> bool:
    """Whether `value` is a vector that fits the matrix. Its entries may be simpler."""
    size = len(matrix._items)
    if isinstance(value, Nested):
        return value._dims[1:] in ((), matrix._dims[2:]) and len(value._items) == size
    if is_lanes(value) or getattr(value, "ndim", None) == 0:
        return False
    return isinstance(value, Sized) and len(value) == size


def is_entry(matrix: Nested, value: object) -> bool:
    """Whether `value` could be one entry of the matrix, and so scales it."""
    if isinstance(value, Nested):
        return value._dims == matrix._dims[2:] and not is_row(matrix, value)
    return _is_scalar(value)


def _is_scalar(value: object) -> bool:
    """Whether `value` has one number for each lane."""
    return is_lanes(value) or isinstance(value, NUMBERS) or getattr(value, "shape", None) == ()


def entrywise(operation: str, op: ops.Op, values: Sequence[object]) -> NestedBase:
    """`op` on each entry of an algebra's values. A scalar meets all, and not only the diagonal."""
    cls = promoted_class(operation, values)
    every = related(cls, "Array", *cls._dims)
    return cls._of(elementwise(operation, op, every, list(map(plain, values)))._items)


def rows_of(matrix: Nested) -> Rows:
    """The matrix's own entries, row by row."""
    return [row._items for row in matrix._items]


def from_rows(cls: type[NestedBase], rows: Rows) -> NestedBase:
    """A matrix that takes over computed entries."""
    return cls._of([cls._value._made(row) for row in rows])


def product(operation: str, a: Any, b: Any) -> ArrayBase:
    """The matrix product of nested arrays. Either may be a vector or a scalar."""
    if (
        isinstance(b, Nested)
        and type(b) is getattr(type(a), "_value", None)
        and a._dims == b._dims * 2
    ):
        return type(a)._value._made([sum_of_products(row._items, b._items) for row in a._items])
    require_operands(operation, a, b)
    squares = [x for x in (a, b) if isinstance(x, Nested) and len(x._dims) > 1]
    if not squares:
        if any(_is_scalar(x) or is_special_v(x) for x in (a, b)):
            return a * b
        table = b if isinstance(a, Nested) else a
        is_matrix = not isinstance(table, ArrayBase) and len(table) and _has_rows(table)
        return _transformed(operation, a, b) if is_matrix else dot(a, b)
    square = max(squares, key=lambda x: (is_matrix_v(x), len(x._dims)))
    other = b if square is a else a
    if is_entry(square, other):
        return entrywise(operation, ops.MUL, (a, b))
    size, dims = len(square._items), square._dims
    is_matrix = is_matrix_v(other) or (
        not is_row(square, other) or (not isinstance(other, ArrayBase) and _has_rows(other))
    )
    if dims[:2] != (size, size):
        raise OperandError(f"{operation}(): {an_instance(square)} is not square. Use a tensor.")
    modules = [x._family.module for x in (a, b) if isinstance(x, ArrayBase)]
    module, dtype = max(modules, key=lambda x: x.rank), promoted_type(operation, (a, b))
    cls = module[square._family.form][dtype]
    check_accepts(operation, ops.MUL, cls)
    vector = module[Form("Array", dims[1:])][dtype]

    def items(value: Any, wanted: type[Nested]) -> list[Any]:
        if wanted is vector and len(dims) > 2:
            value = list(value)  # One item for each entry, even if it could be a whole entry.
        return (value if type(value) is wanted else convert(operation, wanted, value))._items

    if is_matrix:
        columns = list(zip(*[row._items for row in items(b, cls)], strict=True))
        rows = [row._items for row in items(a, cls)]
        return from_rows(cls, [[sum_of_products(x, y) for y in columns] for x in rows])
    lines, factors = [row._items for row in items(square, cls)], items(other, vector)
    if square is b:
        lines = list(zip(*lines, strict=True))
    return vector._made([sum_of_products(line, factors) for line in lines])


def _transformed(operation: str, a: Any, b: Any) -> Nested:
    """The product of a vector and a matrix of any shape, which is NumPy's or a list of rows."""
    is_left = isinstance(a, Nested)
    vector, table = (a, b) if is_left else (b, a)
    dtype = promoted_type(operation, (a, b))
    require_plain(operation, table)
    rows = np.asarray(table) if isinstance(table, np.ndarray) else table
    lengths = {len(row) if isinstance(row, Sized) else None for row in rows}
    inner = {len(rows)} if is_left else lengths
    if len(lengths) > 1 or inner != {len(vector)} or getattr(rows, "ndim", 2) != 2:
        shape = getattr(rows, "shape", (len(rows), *lengths))
        side = "rows" if is_left else "columns"
        raise SizeError(
            f"{operation}(): {an_instance(vector)} of {len(vector)} components does not fit a "
            f"matrix of shape {shape}. Give it {len(vector)} {side}, or use dot() for a vector in "
            "each lane."
        )
    lines = list(zip(*rows, strict=True)) if is_left else rows
    size = len(lines) if vector._dims[0] != Dynamic and len(lines) <= 4 else Dynamic
    vector = convert(operation, vector._family[dtype], vector)
    result = vector._family.module[Form("Array", (size,))][dtype]
    return result([dot(list(line), vector) for line in lines])


def _has_rows(value: Any) -> bool:
    """Whether a NumPy array or a sequence, which is not empty, has a second axis."""
    first = value[0]
    return isinstance(first, Sized) and not _is_scalar(first) and not isinstance(first, FlatBase)
