"""The sizes and shapes of arrays, and of trees of them."""

from __future__ import annotations

from math import prod
from typing import Any

from tracejit._ops.flat.base import ArrayBase, Shaped, require_array
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.evaluation import make_opaque
from tracejit._ops.flat.trees import leaves, require_shallow
from tracejit.ir.dtypes import UINT32, UINT64


def width(*args: Any) -> int:
    """The size that the arrays in `args` broadcast to. Plain values count as 1.

    The size of a tensor is the number of its elements.
    """
    sizes = {prod(array.shape) for array in leaves(args, stored=False)} - {1}
    if len(sizes) > 1:
        raise SizeError(f"width(): the sizes {sorted(sizes)} are ragged, so there is no one width.")
    return sizes.pop() if sizes else 1


def opaque_width(arg: Any, /) -> Any:
    """`width` as an array of size 1, whose value is never compiled into a kernel."""
    arrays, size = leaves(arg) or [require_array("opaque_width", "the argument", arg)], width(arg)
    result = arrays[0]._family[UINT32 if size <= UINT32.highest else UINT64](size)
    make_opaque(result)
    return result


def shape(arg: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested sequences of them."""
    if isinstance(arg, ArrayBase | Shaped):
        return arg.shape
    if not isinstance(arg, tuple | list):
        return ()
    try:
        inner = {shape(item) for item in arg}
    except RecursionError:
        require_shallow(arg, "shape")
        raise
    if len(inner) > 1:
        raise SizeError(f"shape(): the items are ragged, with the shapes: {sorted(inner)}.")
    return (len(arg), *(inner.pop() if inner else ()))
