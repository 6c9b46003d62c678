"""Python's operators on typed arrays. Start at `define_operators`, which gives a class its set.

`binary` makes those of flat arrays. That is tracing's hot path, so its usual cases are written out.
Each operator rounds its own result. Only `fma` and `multiply_add` fuse a product with a sum.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, common_shape, record, wrap
from tracejit._ops.flat.convert import convert, encode
from tracejit._ops.flat.elementwise import (
    OPERANDS,
    apply,
    family_of,
    fast_form,
    promoted_type,
    select,
)
from tracejit._ops.flat.scopes import await_release, lock, note_change, opened
from tracejit._ops.flat.tracking import track_pair
from tracejit._ops.flat.trees import leaves
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS
from tracejit.ir.graph import LITERAL, MEMORY, SINGLE, Node, make_node
from tracejit.ir.ops import MULADD, Op
from tracejit.runtime.auto_eval import on_tick
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.settings import ticks

if TYPE_CHECKING:
    from tracejit._typed.arrays.flat import FlatArray
    from tracejit._typed.arrays.methods import CommonMethods

Array = TypeVar("Array", bound="CommonMethods")
Target = TypeVar("Target")
Result = TypeVar("Result")
P = ParamSpec("P")
Method = Callable[[Array, object], Any]  # Promotion decides the class of its result.

# By the name of the method, without its underscores.
_OPERATORS = {
    "add": ops.ADD, "sub": ops.SUB, "mul": ops.MUL, "truediv": ops.DIV,
    "floordiv": ops.QUOTIENT, "mod": ops.REMAINDER, "lshift": ops.SHL, "rshift": ops.SHR,
    "and": ops.AND, "or": ops.OR, "xor": ops.XOR,
    "eq": ops.EQ, "ne": ops.NE, "lt": ops.LT, "le": ops.LE, "gt": ops.GT, "ge": ops.GE,
}  # fmt: skip

_FAST_MATH = int(JitFlag.FastMath)
_new = object.__new__


def define_operators(
    cls: type[Array],
    make: Callable[[str, Op, bool], Method[Array]],
    make_in_place: Callable[[str, Op], Method[Array]] | None = None,
    names: Iterable[str] = tuple(_OPERATORS),
) -> None:
    """Gives a class the binary operators of these `names`, with their reflected and in-place forms.

    `make(name, op, reflected)` returns one method. Without `make_in_place`, `x += y` computes
    `x + y` and assigns the result.
    """
    for name in names:
        op = _OPERATORS[name]
        setattr(cls, f"__{name}__", method := make(name, op, False))
        if not op.compares:
            update = make_in_place(name, op) if make_in_place else in_place(method)
            setattr(cls, f"__r{name}__", make(name, op, True))
            setattr(cls, f"__i{name}__", update)


def binary(name: str, op: Op, reflected: bool = False, in_place: bool = False) -> Method[FlatArray]:
    """The method of flat arrays for one operator."""
    accepts = frozenset(op.accepts)
    # For each type of Python number, the array types that it adapts to.
    adapts = {int: accepts - {BOOL}, float: accepts & set(FLOATS)}
    is_plain, has_fast_form = not (in_place or op.compares), op in ops.FAST

    def method(self: FlatArray, other: Any) -> object:
        cls = type(self)
        a = self._node
        node = Node()
        node.dtype = dtype = a.dtype
        node.shape = shape = a.shape
        if type(other) is cls and dtype in accepts:
            b = other._node
            if shape is not b.shape and shape != b.shape:
                node.shape = common_shape(name, a, b)
        elif dtype in adapts.get(type(other), ()):
            b = Node()
            b.op = LITERAL
            b.dtype = dtype
            b.shape = SINGLE
            b.operands = ()
            b.stamp = 0
            b.entry = None
            try:
                b.data = dtype.pack(other)
            except (OverflowError, struct.error):
                b.data = encode(name, dtype, other)
        else:
            found = promoting(name, op, self, other, reflected)
            return _assigned(self, found) if in_place else found
        node.data = node.entry = None
        node.stamp = 0
        node.op = fast_form(op, cls) if has_fast_form else op
        node.operands = (b, a) if reflected else (a, b)
        if is_plain:
            result = _new(cls)
        elif in_place:
            result = self
        else:
            node.dtype = BOOL
            result = _new(cls._family[BOOL])
        if opened:
            if in_place:
                note_change(self)
            else:
                result._birth = thread.birth
        if a.entry is not None or b.entry is not None:
            track_pair(node)
        result._node = node
        if next(ticks):
            on_tick(cls._family.device, node)
        return result

    def locked(self: FlatArray, other: object) -> object:
        with lock:
            if self._node.op is MEMORY:
                await_release(self)
            return method(self, other)

    return locked if in_place else method


def atomic(
    method: Callable[Concatenate[Target, P], Result],
) -> Callable[Concatenate[Target, P], Result]:
    """Decorates a method that changes its array, so that no other thread's change is lost."""

    @wraps(method)
    def locked(self: Target, /, *operands: P.args, **options: P.kwargs) -> Result:
        with lock:
            for array in leaves(self):
                await_release(array)
            return method(self, *operands, **options)

    return locked


def in_place(function: Method[Array]) -> Method[Array]:
    """The in-place form of an operator's method."""
    return atomic(lambda self, other: _assigned(self, function(self, other)))


def _assigned(array: CommonMethods, result: object) -> object:
    """What an in-place operator returns: the array, changed, unless promotion gave another type."""
    if not isinstance(result, ArrayBase):
        return result
    if result._family is not array._family or result._dtype is not array._dtype:
        return result
    array._assign(result)
    return array


def promoting(name: str, op: Op, self: ArrayBase, other: object, reflected: bool) -> Any:
    """The general case of a flat array's or a tensor's operator. It defers to nested arrays."""
    if isinstance(other, Nested) or not isinstance(other, OPERANDS):
        return NotImplemented
    return operate(name, op, other, self) if reflected else operate(name, op, self, other)


def operate(name: str, op: Op, a: object, b: object) -> ArrayBase:
    """An operator on any operands, after promotion."""
    return (_with_mask if op is ops.AND or op is ops.OR else apply)(name, op, a, b)


def _with_mask(name: str, op: Op, x: Any, mask: object) -> ArrayBase:
    """`x & mask` or `x | mask`. Beside a number, a boolean stands for all bits or none."""
    family = family_of(name, x, mask)
    is_numeric = isinstance(x, ArrayBase) and x._dtype is not BOOL
    if family is None or not is_numeric or promoted_type(name, [mask]) is not BOOL:
        return apply(name, op, x, mask)
    mask = convert(name, family[BOOL], mask)
    if op is ops.AND:
        return select(mask, x, 0)
    if not family.is_flat:
        x = convert(name, family[x._dtype], x)
        return x._each(name, partial(_with_mask, name, op), (x, mask))
    cls, bits = family[x._dtype], x._dtype.unsigned
    pattern = wrap(family[bits], make_node(ops.BITCAST, bits, x._node.shape, (x._node,), bits))
    node = apply(name, op, pattern, select(mask, family[bits](bits.highest), 0))._node
    return wrap(cls, make_node(ops.BITCAST, x._dtype, node.shape, (node,), x._dtype))


def multiply_add(a: Any, b: Any, c: Any, op: Op = MULADD) -> Any:
    """`a * b + c`, or `a * b - c` for `MULSUB`. Floats are fused under `JitFlag.FastMath`."""
    cls = type(a)
    if type(b) is cls is type(c) and isinstance(a, FlatBase):
        x, y, z = a._node, b._node, c._node
        if (x.dtype is FLOAT32 or x.dtype is FLOAT64) and thread.flags & _FAST_MATH:
            shape = x.shape
            if shape != y.shape or shape != z.shape:
                shape = common_shape("multiply_add", x, y, z)
            return record(cls, op, shape, (x, y, z))
    return a * b + c if op is MULADD else a * b - c
