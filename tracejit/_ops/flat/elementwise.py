"""Records an elementwise operation on anything: arrays of mixed types, numbers or sequences.

Promotion is C's: the type that comes latest in `DTYPES` wins. Python numbers and sequences are
weakly typed: they adapt to the arrays beside them, unless they are of a higher kind (a float beside
integers). Start at `apply` and `select`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from tracejit._ops.flat.arguments import require_short, shown
from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    common_shape,
    describe,
    record,
)
from tracejit._ops.flat.convert import NUMBERS, convert, literal, numpy_dtype
from tracejit._ops.flat.errors import OperandError, RangeError
from tracejit._ops.flat.families import Family, joined
from tracejit._ops.flat.scopes import opened
from tracejit._ops.flat.tracking import track
from tracejit._ops.flat.trees import PyTree, map_leaves, map_pairs, require_shallow
from tracejit.ir import ops
from tracejit.ir.dtypes import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    UINT32,
    DType,
    Number,
)
from tracejit.ir.graph import SINGLE, Node
from tracejit.ir.ops import Op
from tracejit.runtime.auto_eval import on_tick
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.settings import scoped_set_flag, ticks

F = TypeVar("F", bound=Callable[..., object])

_RANK = {dtype: rank for rank, dtype in enumerate(DTYPES)}
_WAYS_OUT = {
    ops.DIV: "Use // for integers, or convert an operand to a float type.",
    ops.QUOTIENT: "For floats, use floor(a / b).",
    ops.REMAINDER: "For floats, use a - b * floor(a / b).",
}
_FAST_MATH = int(JitFlag.FastMath)
_new = object.__new__
_CHOICES = (ArrayBase, *NUMBERS, np.ndarray)
OPERANDS = (ArrayBase, *NUMBERS, np.ndarray, list, tuple, range)


def family_of(operation: str, *values: object) -> Family | None:
    """The family of the result of an operation on `values`, or None if none is a typed array."""
    family = None
    for value in values:
        if isinstance(value, ArrayBase) and (own := value._family) is not family:
            family = own if family is None else joined(family, own)
            if family is None:
                names = " and ".join(describe(x) for x in values if isinstance(x, ArrayBase))
                raise OperandError(
                    f"{operation}(): the shapes of {names} do not fit together. Convert them to "
                    "one type first."
                )
    return family


def most_nested(values: Sequence[object]) -> Nested | None:
    """The nested array among `values` that decides what an operation means, if there is one."""
    found = None
    for value in values:
        if isinstance(value, Nested) and (found is None or value._family.is_algebra):
            found = value
    return found


def has_untyped(values: Sequence[object]) -> bool:
    """Whether `values` has arrays of `tracejit.numpy`, and no typed arrays."""
    found = False
    for value in values:
        if isinstance(value, ArrayBase):
            return False
        found = found or isinstance(value, Shaped)
    return found


def through_tensors(
    operation: str, function: Callable[..., object], values: Sequence[object]
) -> Any:
    """Calls a typed function on arrays of `tracejit.numpy`, converting to tensors and back."""
    result = function(*[x._as_tensor(operation) if isinstance(x, Shaped) else x for x in values])
    model = next(x for x in values if isinstance(x, Shaped))
    return model._from_typed(result) if isinstance(result, ArrayBase) else result


def takes_untyped(function: F) -> F:
    """Lets a typed function take an array of `tracejit.numpy` as its first argument."""

    @wraps(function)
    def general(*arguments: object, **options: object) -> object:
        if not has_untyped(arguments[:1]):
            return function(*arguments, **options)
        return through_tensors(
            function.__name__, lambda x: function(x, *arguments[1:], **options), arguments[:1]
        )

    return cast(F, general)


def _least_type(operation: str, value: object) -> tuple[DType, bool]:
    """A value's element type, and whether that is weak: a kind of type, of any width."""
    if isinstance(value, ArrayBase):
        return value._dtype, False
    if isinstance(value, np.ndarray):
        if operation == "mul" and isinstance(value, np.matrix):
            raise OperandError(
                "mul(): for a numpy.matrix, * is the matrix product. Write @ for that, or pass "
                "np.asarray(m) to multiply element by element."
            )
        return numpy_dtype(operation, value), False
    if isinstance(value, bool | np.bool_):
        return BOOL, True
    if isinstance(value, NUMBERS):
        return FLOAT32 if isinstance(value, float | np.floating) else INT32, True
    if isinstance(value, complex):
        return FLOAT32, True
    if isinstance(value, list | tuple | range):
        require_short(operation, value)
        kinds = {type(item): item for item in value}
        items = [item for item in kinds.values() if isinstance(item, OPERANDS)]
        if not all(isinstance(item, NUMBERS) for item in items):  # Rows, or components.
            items = [item for item in value if isinstance(item, OPERANDS)]
        try:
            types = [_least_type(operation, item)[0] for item in items]
        except RecursionError:
            require_shallow(value, operation)
            raise
        return max(types, key=_RANK.__getitem__, default=BOOL), True
    raise OperandError(
        f"{operation}(): {an_instance(value)} is not a number or an array. Pass a tracejit array, "
        "a NumPy array, a number or a list of numbers."
    )


def promoted_type(operation: str, values: Sequence[object]) -> DType:
    """The element type of the result of an operation on `values`."""
    strong = weak = BOOL
    for value in values:
        dtype, is_weak = _least_type(operation, value)
        if is_weak:
            weak = max(weak, dtype, key=_RANK.__getitem__)
        else:
            strong = max(strong, dtype, key=_RANK.__getitem__)
    return weak if strong is BOOL or (weak.is_float and not strong.is_float) else strong


def promote(operation: str, *values: object) -> list[Any]:
    """The values as arrays of one class. If none is a typed array, they are left as they are."""
    family = family_of(operation, *values)
    if family is None:
        return list(values)
    cls = family[promoted_type(operation, values)]
    return [value if type(value) is cls else convert(operation, cls, value) for value in values]


def require_operands(operation: str, *values: object) -> None:
    """Raises for a value that is no operand, before Python's operators give a vaguer error."""
    for value in values:
        if not isinstance(value, (ArrayBase, *NUMBERS, complex)):
            _least_type(operation, value)


def check_accepts(operation: str, op: Op, cls: type[ArrayBase]) -> None:
    """Raises unless `op` takes the elements of `cls`."""
    if cls._dtype not in op.accepts:
        kinds = {BOOL: "booleans", INT32: "integers", FLOAT32: "floats"}
        takes = " or ".join(name for dtype, name in kinds.items() if dtype in op.accepts)
        example = "Float" if FLOAT32 in op.accepts else "UInt32"
        raise OperandError(
            f"{operation}(): this takes {takes}, not {cls.__name__}. "
            + _WAYS_OUT.get(op, f"Convert the operands first, as in {example}(x).")
        )


def fast_form(op: Op, cls: type[ArrayBase]) -> Op:
    """The operation that arrays of `cls` record for `op`, given `JitFlag.FastMath`.

    With the flag, `FMA` may round twice, and a GPU approximates the `ops.FAST` of float32.
    """
    if op is ops.FMA:
        return ops.MULADD if thread.flags & _FAST_MATH else op
    if cls._family.approximates and cls._dtype is FLOAT32 and thread.flags & _FAST_MATH:
        return ops.FAST.get(op, op)
    return op


def approximates(cls: type[ArrayBase]) -> bool:
    """Whether arrays of `cls` now take the approximate operations, such as `FAST_RCP`."""
    return fast_form(ops.DIV, cls) is not ops.DIV


def exact_quotient(a: ArrayBase | float, b: ArrayBase) -> Any:
    """`a / b`, correctly rounded whatever the flags."""
    with scoped_set_flag(JitFlag.FastMath, False):
        return a / b


def _record_uniform(
    operation: str, op: Op, cls: type[FlatBase], values: tuple[Any, ...], nodes: list[Node]
) -> FlatBase | None:
    """Records `op` if each value is a `cls` or a Python number that adapts to it, or gives None.

    `nodes` has any operands that come before the values, which must not be tracked. This is a hot
    path, so `record` is inlined.
    """
    dtype, shape, is_tracked = cls._dtype, nodes[0].shape if nodes else SINGLE, False
    for value in values:
        kind = type(value)
        if kind is cls:
            nodes.append(operand := value._node)
            if shape is SINGLE:
                shape = operand.shape
            elif shape != operand.shape:
                shape = common_shape(operation, *nodes)
            if operand.entry is not None:
                is_tracked = True
        elif (kind is float and dtype.is_float) or (kind is int and dtype is not BOOL):
            nodes.append(literal(operation, dtype, value))
        else:
            return None
    if dtype not in op.accepts:
        check_accepts(operation, op, cls)
    if op.compares:
        cls, dtype = cls._family[BOOL], BOOL
    elif op in ops.FAST:
        op = fast_form(op, cls)
    array, node = _new(cls), Node()
    node.op = op
    node.dtype = dtype
    node.shape = shape
    node.operands = tuple(nodes)
    node.data = node.entry = None
    node.stamp = 0
    array._node = node
    if opened:
        array._birth = thread.birth
    if is_tracked:
        track(node)
    if next(ticks):
        on_tick(cls._family.device, node)
    return array


def apply(operation: str, op: Op, *values: object) -> Any:
    """Records `op` on the promoted `values`, or computes it if all of them are numbers."""
    model = values[0] if isinstance(values[0], FlatBase) else values[-1]
    if isinstance(model, FlatBase):
        result = _record_uniform(operation, op, type(model), values, [])
        if result is not None:
            return result
    if (nested := most_nested(values)) is not None:
        return nested._apply(operation, op, values)
    if has_untyped(values):
        return through_tensors(operation, partial(apply, operation, op), values)
    arrays = promote(operation, *values)
    cls = type(arrays[0])
    if issubclass(cls, FlatBase):
        return _record_uniform(operation, op, cls, tuple(arrays), [])
    if not issubclass(cls, ArrayBase):
        return _on_numbers(operation, op, values)
    check_accepts(operation, op, cls)
    return arrays[0]._each(operation, partial(apply, operation, op), arrays)


def _on_numbers(operation: str, op: Op, values: Sequence[Any]) -> Number:
    """Computes `op` at once. Floats count as float64, and for bit operations integers as 32-bit."""
    for value in values:
        if not isinstance(value, NUMBERS):
            raise OperandError(
                f"{operation}(): got {an_instance(value)} and no tracejit array. Convert it "
                "first, as in Float(values)."
            )
    if op.accepts == FLOATS or promoted_type(operation, values).is_float:
        dtype = FLOAT64
    elif op.accepts == INTEGERS:
        dtype = INT32 if min(values) < 0 else UINT32
    else:
        dtype = INT64
    if dtype not in op.accepts:
        raise OperandError(f"{operation}(): this takes integers, and got {values}.")
    try:
        operands = [np.frombuffer(dtype.encode(value), dtype.numpy) for value in values]
    except OverflowError as error:
        raise RangeError(f"{operation}(): {error}") from None
    return op.evaluate(operands, dtype).item()


def as_mask(operation: str, family: Family, value: object) -> Any:
    """Booleans or integers as the `Bool` class of `family`."""
    if type(value) is family[BOOL]:
        return value
    if value is not True and (
        not isinstance(value, OPERANDS) or _least_type(operation, value)[0].is_float
    ):
        raise OperandError(
            f"{operation}(): the mask must hold booleans or integers, and is {an_instance(value)}. "
            "Compare it with something, as in x != 0."
        )
    return convert(operation, family[BOOL], value)


def _is_numbers(value: object) -> bool:
    if isinstance(value, range):
        return True
    return isinstance(value, list | tuple) and all(isinstance(item, NUMBERS) for item in value)


def _select_leaves(condition: object, a: object, b: object) -> object:
    """`select` for two leaves of pytrees. Plain values that agree stay as they are."""
    if a is b and not isinstance(a, ArrayBase):
        return a
    if isinstance(a, _CHOICES) or isinstance(b, _CHOICES):
        is_same = type(a) is type(b) and isinstance(a, NUMBERS) and a == b
        return a if is_same else select(condition, a, b)
    if a != b:
        raise OperandError(
            f"select(): lanes cannot choose between {shown(a)} and {shown(b)}. Pass arrays, "
            "numbers, or structures of them."
        )
    return a


def select(condition: Any, a: PyTree, b: PyTree, /) -> Any:
    """`a` where `condition` holds, and `b` elsewhere. Both are computed, and may be structures."""
    cls = type(a if isinstance(a, FlatBase) else b)
    if issubclass(cls, FlatBase) and type(condition) is cls._family[BOOL]:
        result = _record_uniform("select", ops.SELECT, cls, (a, b), [condition._node])
        if result is not None:
            return result
    if isinstance(a, Nested):
        return a._select(condition, a, b)
    if isinstance(condition, Shaped) and has_untyped((condition, a, b)):
        return through_tensors("select", select, (condition, a, b))
    if not isinstance(a, _CHOICES) and not isinstance(b, _CHOICES):
        if isinstance(condition, bool | np.bool_):
            return map_leaves(copy, a if condition else b)
        if not _is_numbers(a) or not _is_numbers(b):
            return map_pairs("select", partial(_select_leaves, condition), a, b)
    if (nested := most_nested((b, condition))) is not None:
        return nested._select(condition, a, b)
    family = family_of("select", condition, a, b)
    if family is None and isinstance(condition, bool | np.bool_):
        return map_leaves(copy, a if condition else b)
    if family is None:
        raise OperandError(
            f"select(): the condition must be a bool or a Bool array, and is a "
            f"{describe(condition)}. Compare it with something, as in x != 0."
        )
    cls = family[promoted_type("select", (a, b))]
    mask = as_mask("select", family, condition)
    a, b = convert("select", cls, a), convert("select", cls, b)
    if not family.is_flat:
        return cls._each("select", select, (mask, a, b))
    nodes = (mask._node, a._node, b._node)
    return record(cls, ops.SELECT, common_shape("select", *nodes), nodes)
