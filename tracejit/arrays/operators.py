"""Python's operators on arrays. This is tracing's hot path, so the usual cases are written out.

Under `JitFlag.FastMath`, `a * b + c` becomes a fused multiply-add when the product is a temporary,
as C contracts within an expression. Deciding that here, once, means that a node has the same bits
in every kernel, and that a product with a name is never rounded in one use and not in another.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount
from typing import Any

from tracejit.arrays.base import ArrayBase, common_shape, wrap
from tracejit.arrays.convert import convert, literal
from tracejit.arrays.elementwise import OPERANDS, apply, family_of, select
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tracejit.ir.graph import Node, make_node
from tracejit.ir.ops import MUL, MULADD, Op
from tracejit.runtime.checkpoint import checkpoint, countdown
from tracejit.runtime.settings import JitFlag, thread

Method = Callable[[Any, Any], Any]

_FAST_MATH = int(JitFlag.FastMath)
_CONTRACTED = (FLOAT32, FLOAT64)
_new = object.__new__


class _Probe:
    def __add__(self, other: object) -> int:
        return getrefcount(other)


_TEMPORARY = _Probe() + _Probe()  # How many references an operand has when nothing names it.


def binary(name: str, op: Op, reflected: bool = False, in_place: bool = False) -> Method:
    accepts, compares = frozenset(op.accepts), op.compares
    contracts, subtracts = op in (ops.ADD, ops.SUB), op is ops.SUB
    general = _with_masks if op in (ops.AND, ops.OR, ops.XOR) else apply

    def method(self: Any, other: Any) -> Any:
        cls, a = type(self), self._node
        dtype, kind = a.dtype, type(other)
        if kind is cls and dtype in accepts:
            b = other._node
        elif (kind is float and dtype.is_float and dtype in accepts) or (
            kind is int and dtype is not BOOL and dtype in accepts
        ):
            b = literal(name, dtype, other)
        elif not isinstance(other, OPERANDS):
            return NotImplemented
        else:
            result = general(name, op, other, self) if reflected else general(name, op, self, other)
            return _assign(self, result) if in_place else result
        node = Node()
        shape = a.shape
        node.shape = shape if shape is b.shape else common_shape(name, a, b)
        node.op = op
        node.operands = (b, a) if reflected else (a, b)
        node.dtype = dtype
        node.data = None
        node.stamp = 0
        if contracts and (a.op is MUL or b.op is MUL):
            if subtracts and a.op is b.op:
                pass  # Rounding only one product would make a * b - b * a nonzero.
            elif b.op is MUL and getrefcount(other) == _TEMPORARY:
                _contract(node, b, a, subtracts, not reflected)
            elif a.op is MUL and getrefcount(self) == _TEMPORARY:
                _contract(node, a, b, subtracts, reflected)
        if compares:
            node.dtype, cls = BOOL, cls._family[BOOL]
        result = self if in_place else _new(cls)
        result._node = node
        countdown.operations -= 1
        if countdown.operations < 0:
            checkpoint(cls._family.device, node)
        return result

    return method


def _contract(node: Node, product: Node, addend: Node, subtracts: bool, is_second: bool) -> None:
    factors = product.operands  # Empty if another thread has just evaluated it.
    if factors and thread.flags & _FAST_MATH and node.dtype in _CONTRACTED:
        x, y = factors
        if subtracts and is_second:
            x = make_node(ops.NEG, x.dtype, x.shape, (x,))
        elif subtracts:
            addend = make_node(ops.NEG, addend.dtype, addend.shape, (addend,))
        node.op = MULADD
        node.operands = (x, y, addend)


def _assign(array: ArrayBase, result: Any) -> Any:
    """An in-place operator changes the object, unless promotion has changed the type."""
    if result._dtype is not array._dtype or result._family is not array._family:
        return result
    array._node = result._node
    return array


def _with_masks(name: str, op: Op, a: Any, b: Any) -> Any:
    """A mask beside numbers stands for all bits or none."""
    masks = [isinstance(x, bool) or getattr(x, "_dtype", None) is BOOL for x in (a, b)]
    x, mask = (b, a) if masks[0] else (a, b)
    family = family_of(a, b)
    if masks[0] == masks[1] or not isinstance(x, ArrayBase) or family is None:
        return apply(name, op, a, b)
    mask = convert(name, family[BOOL], mask)
    if op is ops.AND:
        return select(mask, x, 0)
    cls, bits = family[x._dtype], x._dtype.unsigned
    pattern = wrap(family[bits], make_node(ops.BITCAST, bits, x._node.shape, (x._node,), bits))
    node = apply(name, op, pattern, select(mask, family[bits](bits.highest), 0))._node
    return wrap(cls, make_node(ops.BITCAST, x._dtype, node.shape, (node,), x._dtype))


def forms(name: str, op: Op) -> tuple[Method, Method, Method]:
    """The plain, reflected and in-place methods of an operator."""
    return binary(name, op), binary(name, op, reflected=True), binary(name, op, in_place=True)


def in_place(function: Method) -> Method:
    return lambda self, other: _assign(self, function(self, other))
