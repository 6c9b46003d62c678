"""The rules for instructions that stay in registers.

Where PTX leaves a result undefined, or defines it differently, the rule adds the missing cases.
Float operations name their rounding, which keeps the assembler from fusing them.
"""

from __future__ import annotations

import math

from tracejit.codegen_ptx.entry import (
    EVERY_LANE,
    EntryWriter,
    bits,
    exact,
    extended,
    register,
    rule,
)
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, DType
from tracejit.ir.kernel import Value

# For floats, and for integers.
_INSTRUCTIONS = {
    ops.ADD: ("add.rn", "add"),
    ops.SUB: ("sub.rn", "sub"),
    ops.MUL: ("mul.rn", "mul.lo"),
    ops.DIV: ("div.rn", ""),
    ops.FMA: ("fma.rn", ""),
    ops.SQRT: ("sqrt.rn", ""),
}
# None of these flushes subnormals, and `div.approx` would give zero for a huge divisor.
_APPROXIMATE = {
    ops.FAST_DIV: "div.full",
    ops.FAST_RCP: "rcp.approx",
    ops.FAST_SQRT: "sqrt.approx",
    ops.FAST_RSQRT: "rsqrt.approx",
    ops.FAST_EXP2: "ex2.approx",
}
_ROUNDINGS = {ops.FLOOR: "rmi", ops.CEIL: "rpi", ops.TRUNC: "rzi", ops.ROUND: "rni"}
_COMPARISONS = (ops.EQ, ops.NE, ops.LT, ops.LE, ops.GT, ops.GE)
_BLIND_TO_NAN_SIGNS = frozenset({*_INSTRUCTIONS, *_ROUNDINGS, *_COMPARISONS})
_TOP_BIT = "0x80000000"


def _wrap(e: EntryWriter, out: str, dtype: DType) -> None:
    """Extends a narrow integer again, after an operation that may have carried out of it."""
    if dtype.is_integer and dtype.bits < 32:
        e.emit(f"bfe.{extended(dtype)}", out, out, "0", str(dtype.bits))


def _signed(dtype: DType) -> str:
    return exact(dtype) if dtype.is_float else "s" + bits(dtype)[1:]


@rule(*_INSTRUCTIONS)
def _instruction(e: EntryWriter, value: Value, out: str, *operands: str) -> None:
    name = _INSTRUCTIONS[value.op][value.dtype.is_integer]
    e.emit(f"{name}.{_signed(value.dtype)}", out, *operands)
    _wrap(e, out, value.dtype)


@rule(ops.NEG, ops.ABS)
def _sign(e: EntryWriter, value: Value, out: str, x: str) -> None:
    dtype = value.dtype
    if dtype.is_float and any(user.op not in _BLIND_TO_NAN_SIGNS for user in e.users[value]):
        # The float instructions are free as part of another, but leave a NaN's sign unspecified.
        top = 1 << dtype.bits - 1
        name, mask = ("xor", top) if value.op is ops.NEG else ("and", top - 1)
        return e.emit(f"{name}.{bits(dtype)}", out, x, hex(mask))
    if value.op is ops.ABS and dtype.is_integer and dtype.bits >= 32:
        # The assembler may take the result of `abs` for positive, and the lowest number's is not.
        width = bits(dtype)
        sign = e.step("sign", width, f"shr.{_signed(dtype)}", x, str(dtype.bits - 1))
        flipped = e.step("flipped", width, f"xor.{width}", x, sign)
        return e.emit(f"sub.{_signed(dtype)}", out, flipped, sign)
    e.emit(f"{value.op}.{_signed(dtype)}", out, x)
    return _wrap(e, out, dtype)


def _misorders(e: EntryWriter, dtype: DType) -> bool:
    """Whether minima and maxima of this type must be kept from the assembler."""
    return e.may_misorder and dtype.is_integer and dtype.is_signed and dtype.bits <= 32


def _biased(e: EntryWriter, *operands: str) -> list[str]:
    """Unsigned integers that are in the same order as the signed ones."""
    return [e.step("biased", "b32", "xor.b32", x, _TOP_BIT) for x in operands]


@rule(ops.MIN, ops.MAX)
def _extreme(e: EntryWriter, value: Value, out: str, x: str, y: str) -> None:
    dtype, kind = value.dtype, extended(value.dtype)
    if _misorders(e, dtype):
        e.emit(f"{value.op}.u32", out, *_biased(e, x, y))
        e.emit("xor.b32", out, out, _TOP_BIT)
        return
    keeps_nan = dtype is FLOAT32 and e.capability >= 80
    e.emit(f"{value.op}{'.NaN' * keeps_nan}.{kind}", out, x, y)
    if dtype.is_float and not keeps_nan:
        unordered = e.step("unordered", "pred", f"setp.nan.{kind}", x, y)
        e.emit(f"selp.{kind}", out, e.number(dtype, math.nan), out, unordered)


@rule(ops.COPYSIGN)
def _copysign(e: EntryWriter, value: Value, out: str, size: str, sign: str) -> None:
    e.emit(f"copysign.{exact(value.dtype)}", out, sign, size)


@rule(*_ROUNDINGS)
def _round(e: EntryWriter, value: Value, out: str, x: str) -> None:
    e.emit(f"cvt.{_ROUNDINGS[value.op]}.{exact(value.dtype)}.{exact(value.dtype)}", out, x)


@rule(ops.AND, ops.OR, ops.XOR, ops.NOT)
def _logic(e: EntryWriter, value: Value, out: str, *operands: str) -> None:
    e.emit(f"{value.op}.{bits(value.dtype)}", out, *operands)
    if value.op is ops.NOT:
        _wrap(e, out, value.dtype)


@rule(ops.SHL, ops.SHR)
def _shift(e: EntryWriter, value: Value, out: str, x: str, count: str) -> None:
    # PTX clamps the count to the width, as we do, but only looks at 32 bits of it.
    dtype, known = value.dtype, value.operands[1].number
    if known is not None:
        count = str(known if 0 <= known < 64 else 64)
    elif dtype.bits == 64:
        count = e.step(
            "count", "b32", "cvt.u32.u64", e.step("count", "b64", "min.u64", count, "64")
        )
    if value.op is ops.SHR:
        return e.emit(f"shr.{extended(dtype)}", out, x, count)
    e.emit(f"shl.{bits(dtype)}", out, x, count)
    return _wrap(e, out, dtype)


@rule(ops.QUOTIENT)
def _quotient(e: EntryWriter, value: Value, out: str, x: str, y: str) -> None:
    # Dividing by 0 is unspecified, and so is an overflow. Multiplying by 0 or -1 is what we want.
    dtype, kind, width = value.dtype, extended(value.dtype), bits(value.dtype)
    probe = e.step("successor", width, f"add.{kind}", y, "1") if dtype.is_signed else y
    special = e.step("special", "pred", f"setp.le.u{width[1:]}", probe, "1")
    divisor = e.step("divisor", width, f"selp.{width}", "1", y, special)
    e.emit(f"div.{kind}", out, x, divisor)
    e.emit(f"mul.lo.{kind}", out, x, y, guard=special)
    _wrap(e, out, dtype)


@rule(ops.MUL_HI)
def _mul_hi(e: EntryWriter, value: Value, out: str, x: str, y: str) -> None:
    dtype = value.dtype
    e.emit(f"mul.{'hi' if dtype.bits >= 32 else 'lo'}.{extended(dtype)}", out, x, y)
    if dtype.bits < 32:
        e.emit(f"shr.{extended(dtype)}", out, out, str(dtype.bits))


@rule(ops.POPCNT, ops.LZCNT, ops.TZCNT, ops.BREV)
def _count(e: EntryWriter, value: Value, out: str, x: str) -> None:
    op, dtype, width = value.op, value.dtype, bits(value.dtype)
    spare = max(32 - dtype.bits, 0)
    if spare and op is not ops.TZCNT:  # Moves the number's own bits to the top.
        x = e.step("top", width, "shl.b32", x, str(spare))
    if op is ops.BREV:
        e.emit(f"brev.{width}", out, x)
        return _wrap(e, out, dtype)
    if op is ops.TZCNT:
        x = e.step("reversed", width, f"brev.{width}", x)
    name = f"{'popc' if op is ops.POPCNT else 'clz'}.{width}"
    if dtype.bits == 64:
        return e.emit("cvt.u64.u32", out, e.step("count", "b32", name, x))
    e.emit(name, out, x)
    return e.emit("min.u32", out, out, str(dtype.bits)) if spare else None


def _is_vote(value: Value) -> bool:
    """Whether a comparison only asks if a ballot has any lane, which is one instruction."""
    return value.op is ops.NE and value.operands[0].op is k.BALLOT and value.operands[1].number == 0


@rule(*_COMPARISONS)
def _compare(e: EntryWriter, value: Value, out: str, x: str, y: str) -> None:
    dtype = value.operands[0].dtype
    if _is_vote(value):
        return e.emit(
            "vote.sync.any.pred", out, e.operand(value.operands[0].operands[0]), EVERY_LANE
        )
    if _misorders(e, dtype) and value.op not in (ops.EQ, ops.NE):
        compared = (operand for operand in value.operands if operand.number is None)
        if any(user.op is ops.SELECT for operand in compared for user in e.users[operand]):
            return e.emit(f"setp.{value.op}.u32", out, *_biased(e, x, y))
    if dtype is not BOOL:
        name = "neu" if value.op is ops.NE and dtype.is_float else value.op.name
        return e.emit(f"setp.{name}.{extended(dtype)}", out, x, y)
    e.emit("xor.pred", out, x, y)
    return e.emit("not.pred", out, out) if value.op is ops.EQ else None


@rule(ops.SELECT)
def _select(e: EntryWriter, value: Value, out: str, condition: str, x: str, y: str) -> None:
    if value.dtype is not BOOL:
        return e.emit(f"selp.{register(value.dtype)}", out, x, y, condition)
    e.emit("mov.pred", out, y)
    return e.emit("mov.pred", out, x, guard=condition)


@rule(ops.BITCAST)
def _bitcast(e: EntryWriter, value: Value, out: str, x: str) -> None:
    dtype = value.dtype
    if dtype.bits >= 32:
        return e.emit(f"mov.{bits(dtype)}", out, x)
    return e.emit(f"bfe.{extended(dtype)}", out, x, "0", str(dtype.bits))


@rule(ops.CAST)
def _cast(e: EntryWriter, value: Value, out: str, x: str) -> None:
    old, new = value.operands[0].dtype, value.dtype
    if new is BOOL:
        e.emit(f"setp.{'neu' if old.is_float else 'ne'}.{extended(old)}", out, x, e.number(old, 0))
    elif old is BOOL:
        e.emit(f"selp.{register(new)}", out, e.number(new, 1), e.number(new, 0), x)
    elif old is FLOAT16:
        e.emit("cvt.f32.f16", out, e.step("half", "b16", "cvt.u16.u32", x))
    elif new is FLOAT16:
        e.emit("cvt.u32.u16", out, e.step("half", "b16", "cvt.rn.f16.f32", x))
    elif new.is_float:
        rounding = "" if old.is_float and new.bits > old.bits else ".rn"
        e.emit(f"cvt{rounding}.{exact(new)}.{extended(old)}", out, x)
    elif old.is_float:
        _saturate(e, out, x, old, new)
    elif bits(old) == bits(new):
        e.emit(f"bfe.{extended(new)}", out, x, "0", str(new.bits))
    else:
        e.emit(f"cvt.{extended(old)[0]}{bits(new)[1:]}.{extended(old)}", out, x)
        _wrap(e, out, new)


def _saturate(e: EntryWriter, out: str, x: str, old: DType, new: DType) -> None:
    e.emit(f"cvt.rzi.{extended(new)}.{exact(old)}", out, x)
    if new.bits < 32:
        e.emit(f"min.{extended(new)}", out, out, str(new.highest))
        e.emit(f"max.{extended(new)}", out, out, str(new.lowest))
    if 64 in (old.bits, new.bits):  # These conversions turn NaN into the top bit.
        is_number = e.step("is_number", "pred", f"setp.num.{exact(old)}", x, x)
        e.emit(f"selp.{bits(new)}", out, out, "0", is_number)


@rule(k.VARIABLE, k.READ, k.WRITE)
def _move(e: EntryWriter, value: Value, out: str, x: str) -> None:
    e.emit(f"mov.{register(value.operands[0].dtype)}", out, x)


@rule(k.EXTRACT, k.PERMUTE)
def _shuffle(e: EntryWriter, value: Value, out: str, x: str, lane: str) -> None:
    x = e.in_register(x, value.dtype)
    if value.dtype is BOOL:
        ballot = e.step("bits", "b32", "vote.sync.ballot.b32", x, EVERY_LANE)
        own = e.step(
            "bit", "b32", "bfe.u32", ballot, e.step("lane", "b32", "and.b32", lane, "31"), "1"
        )
        return e.emit("setp.ne.u32", out, own, "0")
    if value.dtype.bits < 64:
        return e.emit("shfl.sync.idx.b32", out, x, lane, "31", EVERY_LANE)
    halves = e.register("low", "b32"), e.register("high", "b32")
    e.emit("mov.b64", f"{{{', '.join(halves)}}}", x)
    for half in halves:
        e.emit("shfl.sync.idx.b32", half, half, lane, "31", EVERY_LANE)
    return e.emit("mov.b64", out, f"{{{', '.join(halves)}}}")


@rule(k.BALLOT)
def _ballot(e: EntryWriter, value: Value, out: str, mask: str) -> None:
    if not all(map(_is_vote, e.users[value])):
        e.emit("vote.sync.ballot.b32", out, mask, EVERY_LANE)


@rule(k.APPROXIMATE)
def _approximate(e: EntryWriter, value: Value, out: str, *operands: str) -> None:
    e.emit(f"{_APPROXIMATE[value.attribute]}.f32", out, *operands)


@rule(k.MATCH)
def _match(e: EntryWriter, value: Value, out: str, x: str) -> None:
    dtype = value.operands[0].dtype
    e.emit(f"match.any.sync.{bits(dtype)}", out, e.in_register(x, dtype), EVERY_LANE)


@rule(k.FOLD_LANES)
def _fold_lanes(e: EntryWriter, value: Value, out: str, x: str) -> None:
    op, dtype = value.attribute, value.dtype
    kind = bits(dtype) if op in (ops.AND, ops.OR, ops.XOR) else extended(dtype)
    e.emit(f"redux.sync.{op}.{kind}", out, e.in_register(x, dtype), EVERY_LANE)


@rule(k.COMMENT)
def _comment(e: EntryWriter, value: Value) -> None:
    e.line(f"// {value.attribute}")
