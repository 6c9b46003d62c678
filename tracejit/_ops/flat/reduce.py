"""Reductions, and the statistics, dot products and norms that are written with them.

A flat array gives an array of size 1, and fuses with whatever computes it. A tensor reduces along
`axis`, by default all of them, and gives a tensor. A nested array reduces its components by
default, and keeps its lanes. `tracejit.scalar` gives Python numbers. A list or tuple reduces over
its items, and a plain number is its own reduction. `mode` makes no difference, and nor does
`keepdims` to a flat array. Start at `reduced`.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from tracejit._ops.flat import tracking
from tracejit._ops.flat.arguments import Axis, as_integer, listed, shown
from tracejit._ops.flat.arithmetic import abs, rsqrt, sqrt, square
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    Compound,
    FlatBase,
    Nested,
    Shaped,
    Typed,
    describe,
    plain,
    record,
    require_array,
    require_member,
    require_size,
    require_typed,
)
from tracejit._ops.flat.convert import NUMBERS, argument, convert, rounded
from tracejit._ops.flat.create import arange, copy
from tracejit._ops.flat.custom_derivatives import Rule, by_rule
from tracejit._ops.flat.elementwise import (
    apply,
    check_accepts,
    exact_quotient,
    promote,
    select,
    takes_untyped,
    through_tensors,
)
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.ranges import scale_for_squares, scale_to_one
from tracejit._ops.flat.trees import is_tracked, leaves, map_arrays, map_leaves
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, UINT64
from tracejit.ir.reductions import COMBINE, ReduceOp, identity
from tracejit.runtime.context import NOTHING, JitFlag
from tracejit.runtime.settings import scoped_set_flag

T = TypeVar("T")
Reducible: TypeAlias = ArrayLike | Iterable[ArrayLike]


def combining(operation: str, op: ReduceOp) -> ops.Op:
    """The operation with which a `ReduceOp` combines two elements."""
    if require_member(operation, ReduceOp, op) not in COMBINE:
        raise OperandError(f"{operation}(): ReduceOp.{op.name} combines nothing. Use another.")
    return COMBINE[op]


def has_axis(operation: str, axis: Axis) -> bool:
    """Whether `axis` names a flat array's only axis. `()` names none, and other axes raise."""
    axes = axis if isinstance(axis, tuple) else (0 if axis is None or axis is ... else axis,)
    if builtins.any(as_integer(one) not in (0, -1) for one in axes):
        raise SizeError(f"{operation}(): axis is {shown(axis)}, and this array has only axis 0.")
    return bool(axes)


def _check_mode(operation: str, mode: str | None) -> None:
    if mode not in (None, "evaluated", "symbolic"):
        raise SizeError(
            f"{operation}(): mode is {shown(mode)}. Use 'evaluated', 'symbolic' or None."
        )


def reduced(
    operation: str,
    op: ops.Op,
    value: object,
    axis: Axis,
    mode: str | None = None,
    keepdims: bool = False,
) -> Any:
    """Reduces any value with `op`. This implements `sum`, `min` and their kin."""
    _check_mode(operation, mode)
    if isinstance(value, NUMBERS):
        return value
    if not isinstance(value, ArrayBase):
        if isinstance(value, Shaped):
            return through_tensors(
                operation, lambda x: reduced(operation, op, x, axis, mode, keepdims), [value]
            )
        return _reduce_items(operation, op, value, axis)
    if value._dtype is BOOL and op is ops.ADD:
        raise OperandError(f"{operation}(): a Bool cannot be added up. Use count().")
    check_accepts(operation, op, type(value))
    if isinstance(value, Compound):
        return value._reduced(operation, op, axis, keepdims)
    array: Any = value
    if not has_axis(operation, axis):
        return copy(array)
    total = record(type(array), g.REDUCE, g.SINGLE, (array._node,), g.Fold(op))
    return total if array._family.is_traced else total.item()


def _reduce_items(operation: str, op: ops.Op, value: object, axis: Axis) -> object:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | dict | Shaped):
        require_array(operation, "the value", value)
    items = listed(operation, "the value", value)
    if not has_axis(operation, axis):
        return copy(items)
    if axis is None:
        items = copy(items)  # It refuses a list that contains itself.
        items = [reduced(operation, op, x, None) if type(x) in (list, tuple) else x for x in items]
    if not items:
        return {ops.ADD: 0, ops.AND: True, ops.OR: False}.get(op, identity(op, FLOAT64))
    result = functools.reduce(functools.partial(_combine, operation, op), copy(items))
    return reduced(operation, op, result, None) if axis is None else result


def _combine(operation: str, op: ops.Op, a: object, b: object) -> object:
    if isinstance(a, int) and isinstance(b, int):  # These keep Python's unbounded arithmetic.
        exact = {ops.ADD: a + b, ops.MUL: a * b, ops.AND: a & b, ops.OR: a | b, ops.XOR: a ^ b}
        return exact.get(op, builtins.min(a, b) if op is ops.MIN else builtins.max(a, b))
    return apply(operation, op, a, b)


def reduce(
    op: ReduceOp,
    value: Reducible,
    axis: Axis = ...,
    mode: str | None = None,
    keepdims: bool = False,
) -> Any:
    """All elements combined by `op`. An empty array gives its identity."""
    return reduced("reduce", combining("reduce", op), value, axis, mode, keepdims)


def sum(value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False) -> Any:
    """The sum. For floats it is as accurate as a pairwise sum, and the same on every run."""
    return reduced("sum", ops.ADD, value, axis, mode, keepdims)


def prod(
    value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False
) -> Any:
    """The product."""
    return reduced("prod", ops.MUL, value, axis, mode, keepdims)


def min(value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False) -> Any:
    """The smallest element, or NaN if there is one."""
    return reduced("min", ops.MIN, value, axis, mode, keepdims)


def max(value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False) -> Any:
    """The largest element, or NaN if there is one."""
    return reduced("max", ops.MAX, value, axis, mode, keepdims)


def require_mask(operation: str, value: object) -> object:
    """Raises unless all arrays in `value` hold booleans. Returns it with its numbers as bools."""
    for array in [value] if isinstance(value, ArrayBase) else leaves(value):
        if array._dtype is not BOOL:
            raise OperandError(
                f"{operation}(): this takes a Bool, not {describe(array)}. Compare, as in x != 0."
            )
    if isinstance(value, list | tuple):
        return [bool(item) if isinstance(item, NUMBERS) else item for item in value]
    return bool(value) if isinstance(value, NUMBERS) else value


@takes_untyped
def all(value: Reducible, axis: Axis = ..., keepdims: bool = False) -> Any:
    """Whether every element of a mask is true."""
    return reduced("all", ops.AND, require_mask("all", value), axis, None, keepdims)


@takes_untyped
def any(value: Reducible, axis: Axis = ..., keepdims: bool = False) -> Any:
    """Whether some element of a mask is true."""
    return reduced("any", ops.OR, require_mask("any", value), axis, None, keepdims)


@takes_untyped
def none(value: Reducible, axis: Axis = ..., keepdims: bool = False) -> Any:
    """Whether no element of a mask is true."""
    result = reduced("none", ops.OR, require_mask("none", value), axis, None, keepdims)
    return apply("none", ops.NOT, result) if isinstance(result, ArrayBase) else not result


def counter_type(array: Typed) -> type[Typed]:
    """The narrowest of UInt32 and UInt64 that holds the array's size."""
    size = width(array) if isinstance(array, Nested) else math.prod(array.shape)
    return array._family[UINT32 if size <= UINT32.highest else UINT64]


@takes_untyped
def count(value: Reducible, axis: Axis = ..., keepdims: bool = False) -> Any:
    """How many elements of a mask are true: a UInt32, or a UInt64 if the mask is too long."""

    def counted(mask: ArrayBase) -> ArrayBase:
        return convert("count", counter_type(require_typed("count", "the mask", mask)), mask)

    counts = map_arrays(counted, require_mask("count", value))
    result = reduced("count", ops.ADD, counts, axis, None, keepdims)
    return int(result) if isinstance(result, bool) else result


def _widened(operation: str, value: ArrayBase) -> ArrayBase:
    """A float array, with float16 as float32, in which sums would overflow on the way to a mean."""
    if not value._dtype.is_float:
        check_accepts(operation, ops.SQRT, type(value))
    return convert(operation, value._family[FLOAT32], value) if value._dtype is FLOAT16 else value


def _narrowed(operation: str, result: object, like: ArrayBase) -> object:
    """Undoes `_widened`."""
    if not isinstance(result, ArrayBase):
        return rounded(operation, like._dtype, result)
    cls = result._family[like._dtype]
    return result if type(result) is cls else convert(operation, cls, result)


def _length(operation: str, value: Any, axis: Axis) -> int:
    """How many elements a reduction along `axis` makes into one."""
    if isinstance(value, Compound):
        return value._length(operation, axis)
    return value._size if has_axis(operation, axis) else 1


def _average(
    operation: str, value: ArrayBase, axis: Axis, mode: str | None, keepdims: bool, lost: int = 0
) -> Any:
    """The sum along `axis`, over the number of its terms less `lost`."""
    size = builtins.max(_length(operation, value, axis) - lost, 0)
    if isinstance(value, Nested) and not _is_outermost(value, axis):
        value = value._spread(operation, value.shape)  # A size of 1 counts once for each lane.
    total = reduced(operation, ops.ADD, value, axis, mode, keepdims)
    if isinstance(total, (*NUMBERS, Nested)) and not value._family.is_traced:
        return apply(operation, ops.DIV, total, size)
    divisor = argument(value._family.flat[value._dtype], size)
    is_tensor = isinstance(total, Shaped)
    return exact_quotient(total, type(total)(divisor, ()) if is_tensor else divisor)


@takes_untyped
def mean(
    value: ArrayLike, axis: Axis = ..., mode: str | None = None, keepdims: bool = False
) -> Any:
    """The average. That of an empty array is NaN."""
    if isinstance(value, NUMBERS):
        return value
    if isinstance(value, list | tuple | range):
        total = _reduce_items("mean", ops.ADD, value, 0)
        with scoped_set_flag(JitFlag.FastMath, False):
            result = apply("mean", ops.DIV, total, len(value))
        return mean(result) if has_axis("mean", axis) and axis is None else result
    array = require_typed("mean", "the value", value)
    average = _average("mean", _widened("mean", array), axis, mode, keepdims)
    return _narrowed("mean", average, array)


def _is_outermost(value: object, axis: Axis) -> bool:
    """Whether the reduction of a nested array broadcasts against it as it is."""
    return isinstance(value, Nested) and axis in (0, ..., None)


def _deviations(operation: str, value: ArrayBase, axis: Axis, mode: str | None) -> ArrayBase:
    wide = plain(_widened(operation, value))
    return wide - _average(operation, wide, axis, mode, not _is_outermost(wide, axis))


def _root(
    operation: str,
    value: ArrayBase,
    axis: Axis,
    keepdims: bool,
    squares_of: Callable[[ArrayBase, bool], ArrayBase],
) -> object:
    """The square root of `squares_of(value, keepdims)`, which is a reduction of squares.

    Tracked values are rescaled, since the slope is in range even where their squares are not. An
    inner axis of components cannot be kept, so no scale would broadcast along it.
    """
    squares = squares_of(value, keepdims)
    is_aligned = keepdims or isinstance(value, FlatBase) or _is_outermost(value, axis)
    is_inner = not is_aligned and isinstance(value, Nested) and len(value._dims) > 1
    if is_inner or not is_tracked(squares):
        return apply(operation, ops.SQRT, squares)
    scale = scale_for_squares(squares if is_aligned else squares_of(value, True))
    root = apply(operation, ops.SQRT, squares_of(plain(value) * scale, keepdims))
    return root / scale_for_squares(squares)


@takes_untyped
def var(
    value: ArrayBase | Shaped,
    axis: Axis = ...,
    mode: str | None = None,
    keepdims: bool = False,
    ddof: int = 0,
) -> Any:
    """The variance, in two passes. The divisor is the size less `ddof`."""
    value = require_typed("var", "the value", value)
    squares, lost = square(_deviations("var", value, axis, mode)), require_size("var", "ddof", ddof)
    return _narrowed("var", _average("var", squares, axis, mode, keepdims, lost), value)


@takes_untyped
def std(
    value: ArrayBase | Shaped,
    axis: Axis = ...,
    mode: str | None = None,
    keepdims: bool = False,
    ddof: int = 0,
) -> Any:
    """The square root of `var`."""
    value = require_typed("std", "the value", value)
    deviations, lost = _deviations("std", value, axis, mode), require_size("std", "ddof", ddof)

    def variance(x: ArrayBase, keeps: bool) -> ArrayBase:
        return _average("std", square(x), axis, mode, keeps, lost)

    return _narrowed("std", _root("std", deviations, axis, keepdims, variance), value)


def _position(operation: str, op: ops.Op, value: Any, axis: Axis, keepdims: bool) -> object:
    require_typed(operation, "the value", value)
    if isinstance(value, Nested):
        require_array(operation, "the value", value)
    value = value.array if axis is None else value
    if not _length(operation, value, axis):
        raise SizeError(f"{operation}(): the array is empty, so no element is the extreme one.")
    counter = counter_type(value)
    value = convert(operation, counter, value) if value._dtype is BOOL else value
    extreme = (value == reduced(operation, op, value, axis, keepdims=True)) | (value != value)
    if isinstance(value, Compound):
        places = value._places(operation, counter._dtype, axis)
    else:
        places, axis = arange(counter, value._size), 0
    return min(select(extreme, places, counter._dtype.highest), axis, keepdims=keepdims)


@takes_untyped
def argmin(value: ArrayBase | Shaped, /, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first smallest element, or of the first NaN. See `argmax` for `axis`."""
    return _position("argmin", ops.MIN, value, axis, keepdims)


@takes_untyped
def argmax(value: ArrayBase | Shaped, /, axis: int | None = None, keepdims: bool = False) -> Any:
    """The index of the first largest element, or of the first NaN.

    With no `axis`, it is a flat array that holds an index into `value.array`.
    """
    return _position("argmax", ops.MAX, value, axis, keepdims)


def _scaled(x: FlatBase, factor: FlatBase) -> FlatBase:
    """A product in which zero times anything is zero."""
    return apply("norm", ops.SCALE, x, factor)


def _total(terms: Sequence[FlatBase]) -> FlatBase:
    return functools.reduce(operator.add, terms)


def _direction(components: list[FlatBase]) -> tuple[list[FlatBase], FlatBase, FlatBase]:
    """The unit vector, or zeros, and two factors of the reciprocal of the length."""
    with tracking.in_grad_mode(NOTHING):
        scale = scale_to_one(_total([abs(x) for x in components]))
    components = [x * scale for x in components]
    inverse = rsqrt(_total([x * x for x in components]))
    return [_scaled(x, inverse) for x in components], inverse, scale


def _along(unit: list[FlatBase], values: list[FlatBase | None]) -> FlatBase:
    return _total([_scaled(x, u) for x, u in zip(values, unit, strict=True) if x is not None])


class _Length(Rule):
    """The derivative of a vector's length, which is in range even where the squares are not.

    As a rule, it is one tape entry, and only a derivative pass pays for the rescaling.
    """

    key = True

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase | None]) -> list[FlatBase]:
        return [_along(_direction(saved)[0], tangents)]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[FlatBase | None]:
        pairs = zip(_direction(saved)[0], wanted, strict=True)
        return [_scaled(cotangents[0], u) if is_wanted else None for u, is_wanted in pairs]


class _Direction(Rule):
    """The derivative of a normalised vector. Its Jacobian is symmetric, so both modes agree."""

    key = True

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase | None]) -> list[FlatBase]:
        unit, inverse, scale = _direction(saved)
        along = _along(unit, tangents)
        parts = [_scaled(along, u) for u in unit]
        across = [-y if x is None else x - y for x, y in zip(tangents, parts, strict=True)]
        return [_scaled(x, inverse) * scale for x in across]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase | None], wanted: list[bool]
    ) -> list[FlatBase | None]:
        pairs = zip(self.forward(saved, cotangents), wanted, strict=True)
        return [x if is_wanted else None for x, is_wanted in pairs]


LENGTH, DIRECTION = _Length(), _Direction()


def _products(operation: str, a: object, b: object) -> object:
    if not isinstance(a, list | tuple) or not isinstance(b, list | tuple):
        return apply(operation, ops.MUL, *promote(operation, a, b))
    if len(a) != len(b):
        raise SizeError(f"{operation}(): the lengths {len(a)} and {len(b)} do not match.")
    return [_combine(operation, ops.MUL, x, y) for x, y in zip(a, b, strict=True)]


def dot(a: ArrayLike, b: object, /) -> Any:
    """`sum(a * b, axis=0)`."""
    if isinstance(a, Nested):
        return a._dot("dot", a, b)
    if isinstance(b, Nested):
        return b._dot("dot", a, b)
    return reduced("dot", ops.ADD, _products("dot", a, b), 0)


def abs_dot(a: ArrayLike, b: ArrayLike, /) -> Any:
    """`abs(dot(a, b))`."""
    return abs(dot(a, b))


def squared_norm(
    value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False
) -> Any:
    """`sum(value * value)`."""
    if isinstance(value, Nested):
        if (axis is ... or axis == 0) and mode is None and not keepdims:
            return value._dot("squared_norm", value, value)
        value = value._plain()
    squares = _products("squared_norm", value, value)
    return reduced("squared_norm", ops.ADD, squares, axis, mode, keepdims)


def norm(
    value: Reducible, axis: Axis = ..., mode: str | None = None, keepdims: bool = False
) -> Any:
    """The square root of `squared_norm`."""
    if not isinstance(value, ArrayBase):
        return apply("norm", ops.SQRT, squared_norm(value, axis, mode))
    is_usual = axis is ... and mode is None and not keepdims
    if is_usual and isinstance(value, Nested) and (components := value._float_components()):
        return by_rule(LENGTH, components, lambda: [sqrt(value._dot("norm", value, value))])[0]
    wide = _widened("norm", value)
    root = _root("norm", wide, axis, keepdims, lambda x, keeps: squared_norm(x, axis, mode, keeps))
    return _narrowed("norm", root, value)


def each_array(operation: str, function: Callable[[FlatBase], FlatBase], value: T) -> T:
    """Maps `function` over a pytree, and raises unless that has arrays and all of them are flat."""
    if not leaves(value):
        require_array(operation, "the value", value)
    return map_leaves(lambda array: function(require_array(operation, "the value", array)), value)


def _blocks(operation: str, op: ops.Op, value: T, block_size: int, mode: str | None) -> T:
    _check_mode(operation, mode)
    block = require_size(operation, "block_size", block_size, least=1)

    def reduce_blocks(array: FlatBase) -> FlatBase:
        check_accepts(operation, op, type(array))
        shape = (-(-array._size // block),)
        fold = g.Fold(op, block if block < array._size or not array._size else None)
        return record(type(array), g.REDUCE, shape, (array._node,), fold)

    return each_array(operation, reduce_blocks, value)


def block_reduce(op: ReduceOp, value: T, block_size: int, mode: str | None = None) -> T:
    """Reduces each run of `block_size` elements to one. The last run may be shorter."""
    return _blocks("block_reduce", combining("block_reduce", op), value, block_size, mode)


def block_sum(value: T, block_size: int, mode: str | None = None) -> T:
    """`block_reduce` with `ReduceOp.Add`."""
    return _blocks("block_sum", ops.ADD, value, block_size, mode)
