"""Rewrites that need no analysis: folding, identities, and removing what nothing uses.

Every rewrite keeps a result's bits, NaN payloads aside. A scalar that is compiled in must give
what it gives as a launch argument, so there are no approximate rules here.
"""

from __future__ import annotations

import math

import numpy as np

from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op
from tracejit.ir.reductions import identity

_COMMUTING = frozenset({ops.ADD, ops.MUL, ops.AND, ops.OR, ops.XOR, ops.MIN, ops.MAX})
_RIGHT_ZERO = frozenset({ops.SUB, ops.SHL, ops.SHR})


def simplify(op: Op, dtype: DType, operands: tuple[Value, ...]) -> Value | None:
    """A simpler value equal to the elementwise `op` on `operands`, if there is one."""
    first, last = operands[0], operands[-1]
    if first.op is k.CONSTANT and all(operand.op is k.CONSTANT for operand in operands):
        arrays = [np.frombuffer(operand.attribute, operand.dtype.numpy) for operand in operands]
        return first.builder.constant_array(op.evaluate(arrays, dtype), dtype, last.kind)
    if op is ops.SELECT:
        if operands[1] is last:
            return last
        return None if first.number is None else operands[1 if first.number else 2]
    if len(operands) == 1:
        if op in (ops.CAST, ops.BITCAST) and first.dtype is dtype:
            return first
        if op is first.op and op in (ops.NOT, ops.NEG):
            return first.operands[0]
        if op is first.op is ops.BITCAST:
            return first.operands[0].bitcast(dtype)
    elif len(operands) == 2:
        if first is last and op in (ops.AND, ops.OR):
            return first
        if last.number is not None:
            return _with_constant(op, first, last)
        if first.number is not None and op in _COMMUTING:
            return _with_constant(op, last, first)
    return None


def _with_constant(op: Op, x: Value, constant: Value) -> Value | None:
    """A simpler value equal to `op(x, constant)`, if there is one."""
    dtype, number = x.dtype, constant.number
    if op in _COMMUTING and constant.attribute == dtype.encode(identity(op, dtype)):
        return x
    if op in _RIGHT_ZERO and not any(constant.attribute):
        return x
    if op in (ops.AND, ops.MUL) and number == 0 and not dtype.is_float:
        return constant
    if op is ops.OR and dtype is BOOL:
        return constant
    if op is ops.LT and dtype.is_integer and not dtype.is_signed and unsigned_bound(x) < number:
        return x.builder.constant(True, BOOL, constant.kind)  # Such as a check of local memory.
    if op is ops.DIV and abs(math.frexp(number)[0]) == 0.5 and 2**-126 <= abs(number) <= 2**126:
        return x * (1 / number)
    return None


def unsigned_bound(x: Value, depth: int = 4) -> int:
    """An upper bound on an integer's bits read as unsigned, from `depth` levels of operands."""
    everything, operands = 2**x.dtype.bits - 1, x.operands
    if x.number is not None:
        return x.number & everything
    if not depth or not operands or not operands[0].dtype.is_integer:
        return everything
    if x.op is ops.AND or (x.op is ops.MIN and not x.dtype.is_signed):
        return min([unsigned_bound(operand, depth - 1) for operand in operands])
    if x.op is k.SPLAT or (x.op in (ops.CAST, ops.SHR) and not operands[0].dtype.is_signed):
        shift = operands[1].number or 0 if x.op is ops.SHR else 0
        return min(unsigned_bound(operands[0], depth - 1) >> shift, everything)
    return everything


def remove_unused(block: list[Value], used: set[Value] | None = None) -> None:
    """Drops the instructions that have no effect and no user."""
    used = set() if used is None else used
    kept = []
    for value in reversed(block):
        for inner in value.blocks:
            remove_unused(inner, used)
        if value in used or value.op in k.EFFECTS:
            used.update(value.operands)
            kept.append(value)
    block[:] = reversed(kept)
