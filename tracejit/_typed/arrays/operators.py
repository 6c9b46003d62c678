"""Python's operators on arrays. This is tracing's hot path, so the usual cases are written out.

Each operator rounds its own result. Only `fma` and `multiply_add` fuse a product with a sum.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, common_shape, rebind, record, wrap
from tracejit._ops.flat.convert import convert, encode
from tracejit._ops.flat.elementwise import (
    OPERANDS,
    apply,
    approximates,
    family_of,
    promoted_type,
    select,
)
from tracejit._ops.flat.scopes import await_release, births, lock, note_change, opened
from tracejit._ops.flat.tracking import track_pair
from tracejit._ops.flat.trees import leaves
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS
from tracejit.ir.graph import LITERAL, MEMORY, SINGLE, Node, make_node
from tracejit.ir.ops import MULADD, Op
from tracejit.runtime.settings import JitFlag, thread, ticks
from tracejit.runtime.unasked import checkpoint

Method = Callable[[Any, Any], Any]

_FAST_MATH = int(JitFlag.FastMath)
_new = object.__new__


def binary(name: str, op: Op, reflected: bool = False, in_place: bool = False) -> Method:
    """The method for an operator."""
    accepts = frozenset(op.accepts)
    # For each type of Python number, the array types that it adapts to.
    adapts = {int: accepts - {BOOL}, float: accepts & set(FLOATS)}
    is_plain, fast = not (in_place or op.compares), ops.FAST.get(op)

    def method(self: Any, other: Any) -> Any:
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
            return mixed(name, op, self, other, reflected, in_place)
        node.data = node.entry = None
        node.stamp = 0
        node.op = fast if fast and approximates(cls) else op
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
                result._birth = births.stamp
        if a.entry is not None or b.entry is not None:
            track_pair(node)
        result._node = node
        if next(ticks):
            checkpoint(cls._family.device, node)
        return result

    def locked(self: Any, other: Any) -> Any:
        with lock:
            if self._node.op is MEMORY:
                await_release(self)
            return method(self, other)

    return locked if in_place else method


def atomic(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that changes its array, so that no other thread's change is lost meanwhile."""

    @wraps(method)
    def locked(self: Any, *operands: Any) -> Any:
        with lock:
            for array in leaves(self):
                await_release(array)
            return method(self, *operands)

    return locked


def mixed(name: str, op: Op, self: Any, other: object, reflected: bool, in_place: bool) -> Any:
    """An operator of a flat array or a tensor. Only the first can be changed in place."""
    if isinstance(other, Nested) or not isinstance(other, OPERANDS):
        return NotImplemented
    result = operate(name, op, other, self) if reflected else operate(name, op, self, other)
    return _assign(self, result) if in_place else result


def operate(name: str, op: Op, a: Any, b: Any) -> ArrayBase:
    """An operator on any operands."""
    return (_with_mask if op is ops.AND or op is ops.OR else apply)(name, op, a, b)


def _assign(array: FlatBase, result: Any) -> FlatBase:
    """An in-place operator changes the object, unless promotion has changed the type."""
    if result._dtype is not array._dtype or result._family is not array._family:
        return result
    rebind(array, result._node)
    return array


def _with_mask(name: str, op: Op, x: Any, mask: Any) -> ArrayBase:
    """In `x & mask` and `x | mask`, the mask stands for all bits or none."""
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


def forms(name: str, op: Op) -> tuple[Method, Method, Method]:
    """The plain, reflected and in-place methods of an operator."""
    return binary(name, op), binary(name, op, reflected=True), binary(name, op, in_place=True)


def in_place(function: Method) -> Method:
    return atomic(lambda self, other: _assign(self, function(self, other)))
