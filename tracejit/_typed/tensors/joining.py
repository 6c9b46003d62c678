"""Joining arrays, and repeating them."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat import reduce
from tracejit._ops.flat.arguments import listed
from tracejit._ops.flat.base import FlatBase, describe, require_device, require_size
from tracejit._ops.flat.convert import NUMBERS, argument
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.elementwise import OPERANDS, promoted_type
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import eval
from tracejit._ops.flat.scan import cumsum
from tracejit._ops.nd import copies
from tracejit._ops.nd.strided import Strided
from tracejit._typed.arrays import access
from tracejit._typed.tensors.core import as_view, axis_of, integers, like, tensor_of, view_of
from tracejit._typed.tensors.indexing import take_along
from tracejit._typed.tensors.shapes import each_leaf
from tracejit.ir.dtypes import INT64


def _listed(operation: str, arrays: Any) -> list[Any]:
    items = listed(operation, "the sequence of arrays", arrays)
    if not items:
        raise SizeError(f"{operation}(): the sequence is empty. Pass at least one array.")
    return items


def _pieces(operation: str, arrays: Any) -> list[Strided]:
    pieces = [view_of(operation, x) for x in _listed(operation, arrays)]
    first = pieces[0].base
    for x in pieces:
        require_device(operation, first._family, x.base)
        if type(x.base) is not type(first):
            a, b = (f"{type(y).__module__}.{describe(y)}" for y in (first, x.base))
            raise OperandError(
                f"{operation}(): the arrays hold both {a} and {b}. Convert them to one type."
            )
    return pieces


def _join(operation: str, pieces: list[Strided], axis: int) -> Strided:
    return copies.join(operation, pieces, axis_of(operation, axis, len(pieces[0].shape)))


def _padded(x: Strided, ndim: int) -> Strided:
    """With leading axes of extent 1, up to that many."""
    return x.reshaped((1,) * (ndim - len(x.shape)) + x.shape)


def concat(arr: Any, /, axis: int | None = 0) -> Any:
    """Arrays of one type, end to end along an axis. If that is None, the result is flat."""
    arrays = _listed("concat", arr)
    pieces = _pieces("concat", arrays)
    if axis is None:
        return _join("concat", [x.reshaped((x.size,)) for x in pieces], 0).flat()
    result = _join("concat", pieces, axis)
    return result.flat() if all(isinstance(x, FlatBase) for x in arrays) else tensor_of(result)


def stack(arrays: Any, /, axis: int = 0) -> Any:
    """A tensor of arrays that have one shape and type, side by side along a new axis."""
    pieces = _pieces("stack", arrays)
    shape = pieces[0].shape
    for x in pieces:
        if x.shape != shape:
            raise SizeError(
                f"stack(): the shapes {shape} and {x.shape} differ. Make them the same, or use "
                "concat()."
            )
    axis = axis_of("stack", axis, len(shape) + 1)
    slabs = [x.reshaped((*shape[:axis], 1, *shape[axis:])) for x in pieces]
    return tensor_of(_join("stack", slabs, axis))


def vstack(arrays: Any, /) -> Any:
    """A tensor of the arrays joined along the first axis. One with a single axis is a row."""
    return tensor_of(_join("vstack", [_padded(x, 2) for x in _pieces("vstack", arrays)], 0))


row_stack = vstack


def hstack(arrays: Any, /) -> Any:
    """A tensor of the arrays joined along the second axis, or along their only one."""
    pieces = [_padded(x, 1) for x in _pieces("hstack", arrays)]
    return tensor_of(_join("hstack", pieces, int(len(pieces[0].shape) > 1)))


def column_stack(arrays: Any, /) -> Any:
    """A tensor of the arrays joined along the second axis. One with a single axis is a column."""
    pieces = _pieces("column_stack", arrays)
    columns = [x if len(x.shape) > 1 else x.reshaped((x.size, 1)) for x in pieces]
    return tensor_of(_join("column_stack", columns, 1))


def dstack(arrays: Any, /) -> Any:
    """A tensor of the arrays joined along the third axis. The shape (n,) counts as (1, n, 1)."""
    pieces = [_padded(x, 2) for x in _pieces("dstack", arrays)]
    layers = [x if len(x.shape) > 2 else x.reshaped((*x.shape, 1)) for x in pieces]
    return tensor_of(_join("dstack", layers, 2))


def _each_array(operation: str, function: Any, value: Any) -> Any:
    return value if isinstance(value, NUMBERS) else each_leaf(operation, function, value)


def tile(value: Any, reps: Any) -> Any:
    """Copies of the whole, so many along each of the last axes. `value` may be a structure."""
    counts = integers("tile", "reps", reps)

    def tiled(array: Any) -> Any:
        x = _padded(view_of("tile", array), len(counts))
        each_axis = (1,) * (len(x.shape) - len(counts)) + counts
        return like(array, copies.repeated("tile", x, each_axis, each=False))

    return _each_array("tile", tiled, value)


def repeat(value: Any, repeats: Any, axis: int | None = None) -> Any:
    """Each element so many times in a row, along an axis or else after flattening.

    `repeats` may hold a count for each element, and is then evaluated at once. `value` may be a
    structure.
    """

    def repeated(array: Any) -> Any:
        x = view_of("repeat", array)
        x = x.reshaped((x.size,)) if axis is None else x
        along = axis_of("repeat", 0 if axis is None else axis, len(x.shape))
        if isinstance(repeats, NUMBERS):
            (count,) = integers("repeat", "repeats", repeats)
            counts = [count if one == along else 1 for one in range(len(x.shape))]
            return like(array, copies.repeated("repeat", x, counts, each=True))
        sources = _sources(x.base._family[INT64], repeats, x.shape[along])
        return like(array, take_along("repeat", x, sources, along))

    return _each_array("repeat", repeated, value)


def _sources(cls: Any, repeats: Any, length: int) -> Any:
    """The source of an element is the number of runs that have ended before it."""
    if not isinstance(repeats, OPERANDS) or not promoted_type("repeat", [repeats]).is_integer:
        raise OperandError(
            f"repeat(): repeats is a {describe(repeats)}. Pass an integer, or an array of them."
        )
    counts = as_view("repeat", cls, repeats)
    if counts.shape != (length,):
        raise SizeError(
            f"repeat(): repeats has the shape {counts.shape}. Give an integer, or a count for each "
            f"of the {length} elements."
        )
    ends, least = cumsum(counts.base), reduce.min(counts.base)
    eval(ends, least)
    if int(least) < 0:
        raise SizeError(f"repeat(): cannot repeat {int(least)} times. Use 0 or more.")
    total = require_size("repeat", "the sum of repeats", ends[-1] if length else 0)
    ended = zeros(cls, total)
    access.scatter_add(ended, 1, ends, ends < argument(cls, total))
    return cumsum(ended)
