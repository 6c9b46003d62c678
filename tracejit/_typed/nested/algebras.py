"""Complex numbers and quaternions. A scalar is the real part, which a quaternion stores last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tracejit._ops.flat import reads, scopes, writes
from tracejit._ops.flat.arithmetic import hypot, rcp, sqrt
from tracejit._ops.flat.base import FlatBase, describe
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.elementwise import check_accepts, select
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.reduce import norm, squared_norm
from tracejit._ops.flat.transcendental import exp, log
from tracejit._ops.flat.trees import is_tracked
from tracejit._typed.arrays.access import running_lanes
from tracejit._typed.arrays.copying import replace_grad
from tracejit._typed.arrays.flat import abridged
from tracejit._typed.arrays.operators import multiply_add
from tracejit._typed.nested import indexing
from tracejit._typed.nested.array import Component, NestedArray
from tracejit._typed.nested.conversion import is_lanes
from tracejit._typed.nested.core import promoted_class, related
from tracejit._typed.nested.matrices import refuse_ordering
from tracejit._typed.nested.products import entrywise
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT64, HostArray, working_type
from tracejit.ir.ops import Op
from tracejit.ir.reductions import DISTINCT, ReduceMode
from tracejit.runtime.context import thread
from tracejit.runtime.faults import ScopeError

# How far `_off_real_line` steps aside. The cube of its reciprocal must be finite.
_NUDGE = {FLOAT32: 2.0**-40, FLOAT64: 2.0**-200}
_ANALYTIC = frozenset({
    ops.SQRT, ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.SIN, ops.COS, ops.TAN, ops.ASIN, ops.ACOS,
    ops.ATAN, ops.SINH, ops.COSH, ops.TANH, ops.ASINH, ops.ACOSH, ops.ATANH,
})  # fmt: skip


class Algebra(NestedArray[Component]):
    """The base class of `Complex` and `Quaternion`."""

    __slots__ = ()

    _units: tuple[str, ...]  # What is printed after each component.

    def _times(self, other: Self) -> Self:
        raise NotImplementedError

    def _over(self, other: Self) -> Self:
        raise NotImplementedError

    def _function(self, op: Op, *others: Self) -> Self:
        """The result of `op`: one of `_ANALYTIC`, or `POW` with the exponent in `others`."""
        raise NotImplementedError

    def _modulus(self) -> FlatBase | float:
        return norm(self)

    def _apply(self, operation: str, op: Op, values: Sequence[Any]) -> object:
        refuse_ordering(operation, op, self)
        if op is ops.ABS:
            return self._modulus()
        if op not in _ANALYTIC and op not in (ops.MUL, ops.DIV, ops.POW):
            return super()._apply(operation, op, values)
        cls = promoted_class(operation, values)
        check_accepts(operation, ops.DIV, cls)
        # A real factor only scales, where its zeros would turn infinities into NaN.
        factors = values if op is ops.MUL else values[1:] if op is ops.DIV else ()
        if any(isinstance(x, NUMBERS) or is_lanes(x) for x in factors):
            return entrywise(operation, op, values)
        first, *rest = [x if type(x) is cls else convert(operation, cls, x) for x in values]
        if op is ops.MUL:
            return first._times(*rest)
        return first._over(*rest) if op is ops.DIV else first._function(op, *rest)

    def _printed(self, shape: tuple[int, ...], lanes: int | None, limit: int) -> str:
        def number(lane: int) -> str:
            pairs = zip(self._lane(lane), self._units, strict=True)
            terms = [text + unit for text, unit in pairs if text not in ("0", "-0")]
            return "".join(x if x[0] == "-" else "+" + x for x in terms).removeprefix("+") or "0"

        if lanes is None:
            return number(0)
        listed = abridged(lambda start, n: list(map(number, range(start, start + n))), lanes, limit)
        return "[" + ",\n ".join(listed) + "]"

    def _scatter(
        self,
        operation: str,
        combine: Op | None,
        target: object,
        index: object,
        active: object,
        mode: ReduceMode,
    ) -> None:
        if combine is ops.MUL and isinstance(self, Complex):
            return _multiply_at(operation, self, target, index, active, mode)
        if combine not in (None, ops.ADD):
            raise OperandError(
                f"{operation}(): values of {describe(self)} cannot be combined by {combine}. To "
                "combine the components, use an array of vectors."
            )
        return super()._scatter(operation, combine, target, index, active, mode)


def _multiply_at(
    operation: str, value: Any, target: Any, index: object, active: object, mode: ReduceMode
) -> None:
    """`target[index] *= value` for complex numbers, which no atomic operation can do.

    Lanes with one index are multiplied together first. Each element is then read and written once.
    """
    from tracejit._ops import formulas
    from tracejit._ops.nd.grouping import grouped

    family = target._family.flat
    cls, flat = related(target, "Complex", 2), family[target._dtype]
    value = convert(operation, cls, value)
    if mode not in DISTINCT:
        if scopes.symbolic_scope() is not None:
            raise ScopeError(
                f"{operation}(): a product of complex numbers sorts its lanes, which a symbolic "
                "loop or branch cannot do. Move it out, or pass mode='evaluated' to that."
            )
        index, active = running_lanes(operation, family, width(value), index, active)
        keys = family[INT64](index)
        if index._dtype.is_signed or index._dtype is UINT64:
            # Grouping drops the lanes with negative keys, so this reports them.
            probe = target if isinstance(target, FlatBase) else target.real
            writes.write(operation, None, probe, [0], index, active & (keys < 0), mode)
        factors, is_masked = formulas.Complex(*value), thread.scope is not None
        index, active, products = grouped(select(active, keys, -1), factors, in_order=is_masked)
        value = cls(*products)
    if isinstance(target, FlatBase):
        old = reads.read_rows(operation, flat, target, index, active, 2)
    else:
        old = [reads.read(operation, flat, part, index, active) for part in target]
    (cls._of(old) * value)._scatter(operation, None, target, index, active, ReduceMode.NoConflicts)


class Complex(Algebra[Component]):
    """A complex number. Make one from its two parts, a real value, or Python's or NumPy's own."""

    __slots__ = ()

    _units = ("", "j")

    real = indexing.named(0, "real")
    imag = indexing.named(1, "imag")

    def __complex__(self) -> complex:
        return complex(self.numpy().item())

    def numpy(self) -> HostArray:
        """An independent copy, of a complex type."""
        real, imag = super().numpy()
        result = np.array(real, np.result_type(real, np.complex64))
        result.imag = imag
        return result

    def _modulus(self) -> FlatBase | float:
        return self._made([hypot(*self._items), 0])._items[0]

    def _times(self, other: Self) -> Self:
        (a, b), (c, d) = self._items, other._items
        return self._made([multiply_add(a, c, b * d, ops.MULSUB), multiply_add(a, d, b * c)])

    def _over(self, other: Self) -> Self:
        return self._function(ops.DIV, other)

    def _function(self, op: Op, *others: Self) -> Self:
        operands = (self, *others)
        if not self._family.is_traced:
            found = op.evaluate([np.array([complex(*x._items)]) for x in operands], self._dtype)
            return self._made([found[0].real, found[0].imag])
        from tracejit._ops import formulas  # Few programs need these, and they are slow to import.

        wide = self._family.flat[working_type(self._dtype)]
        pairs = [formulas.Complex(*map(wide, x._items)) for x in operands]
        return type(self)(*formulas.COMPLEX["divide" if op is ops.DIV else op.name](*pairs))


class Quaternion(Algebra[Component]):
    """A quaternion `xi + yj + zk + w`. Make one from those four, or from a real value."""

    __slots__ = ()

    _units = ("i", "j", "k", "")

    real = indexing.named(3, "real")

    @property
    def imag(self) -> Any:
        """A copy of x, y and z, as a vector."""
        return self.xyz

    def _times(self, other: Self) -> Self:
        (*u, s), (*v, t) = self._items, other._items
        items = []
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            across = multiply_add(u[j], v[k], u[k] * v[j], ops.MULSUB)
            items.append(multiply_add(s, v[i], multiply_add(t, u[i], across)))
        along = multiply_add(u[2], v[2], multiply_add(u[1], v[1], u[0] * v[0]))
        return self._made([*items, multiply_add(s, t, along, ops.MULSUB)])

    def _over(self, other: Self) -> Self:
        x, y, z, w = other._items
        return self * type(self)(-x, -y, -z, w) * rcp(squared_norm(other))

    def _function(self, op: Op, *others: Self) -> Self:
        """A quaternion and 1 span a copy of the complex plane, and the function stays in it."""
        if op is ops.POW:
            return exp(log(self) * others[0])
        axis = self.imag
        length = norm(axis)
        real, imag = related(self, "Complex", 2)(self.real, length)._function(op)
        # A real number lies in every such plane. As for complex numbers, it takes that of i.
        x, y, z = select(length == 0, type(axis)(1, 0, 0), axis / length) * imag
        result = type(self)(x, y, z, real)
        if not is_tracked(self):
            return result
        return replace_grad(
            result, select((length == 0) & (imag == 0), self._off_real_line(op), result)
        )

    def _off_real_line(self, op: Op) -> Self:
        """`_function` just off the real line, where the length of the axis has derivatives."""
        wide = self._family[working_type(self._dtype)](self)
        length = sqrt(squared_norm(wide.imag) + _NUDGE[wide._dtype] ** 2)
        real, imag = related(wide, "Complex", 2)(wide.real, length)._function(op)
        return type(self)(*(wide.imag * (imag / length)), real)
