"""One rule for each instruction. A rule gives the text to the right of the `=`, if there is one.

Where LLVM leaves a result undefined and our operation does not, the rule adds the missing cases.
"""

from __future__ import annotations

from collections.abc import Callable

from tracejit.codegen_llvm.function import FunctionWriter, Text, mangled, scalar_type, vector_type
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, INT32, DType
from tracejit.ir.kernel import UNIFORM, Value
from tracejit.ir.ops import Op
from tracejit.ir.simplify import unsigned_bound

Rule = Callable[..., str]  # (function, value, *operands)
RULES: dict[Op, Rule] = {}

# For floats, signed integers, and unsigned integers or booleans.
_INSTRUCTIONS = {
    ops.ADD: ("fadd", "add", "add"),
    ops.SUB: ("fsub", "sub", "sub"),
    ops.MUL: ("fmul", "mul", "mul"),
    ops.DIV: ("fdiv", "", ""),
    ops.AND: ("", "and", "and"),
    ops.OR: ("", "or", "or"),
    ops.XOR: ("", "xor", "xor"),
    ops.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    ops.NE: ("fcmp une", "icmp ne", "icmp ne"),
    ops.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    ops.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    ops.GT: ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ops.GE: ("fcmp oge", "icmp sge", "icmp uge"),
}
_INTRINSICS = {
    ops.ABS: ("fabs", "abs", ""),
    ops.MIN: ("minimum", "smin", "umin"),
    ops.MAX: ("maximum", "smax", "umax"),
    ops.FMA: ("fma", "", ""),
    ops.SQRT: ("sqrt", "", ""),
    ops.COPYSIGN: ("copysign", "", ""),
    ops.FLOOR: ("floor", "", ""),
    ops.CEIL: ("ceil", "", ""),
    ops.TRUNC: ("trunc", "", ""),
    ops.ROUND: ("roundeven", "", ""),
    ops.POPCNT: ("", "ctpop", "ctpop"),
    ops.LZCNT: ("", "ctlz", "ctlz"),
    ops.TZCNT: ("", "cttz", "cttz"),
    ops.BREV: ("", "bitreverse", "bitreverse"),
}
_ATOMICS: dict[Op | None, tuple[str, str, str]] = {
    None: ("xchg", "xchg", "xchg"),
    ops.MIN: ("", "min", "umin"),
    ops.MAX: ("", "max", "umax"),
}
# By lanes, for integers and for floats.
_PERMUTES = {
    8: ("avx2.permd", "avx2.permps"),
    16: ("avx512.permvar.si.512", "avx512.permvar.sf.512"),
}
_NO_POISON = Text("i1", "false")


def _variant(names: tuple[str, str, str], dtype: DType) -> str:
    return names[0 if dtype.is_float else 1 if dtype.is_signed else 2]


def rule(*operations: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


@rule(*_INSTRUCTIONS)
def _instruction(f: FunctionWriter, value: Value, x: Text, y: Text) -> str:
    return f"{_variant(_INSTRUCTIONS[value.op], value.operands[0].dtype)} {x}, {y.name}"


@rule(*_INTRINSICS)
def _intrinsic(f: FunctionWriter, value: Value, *operands: Text) -> str:
    name = _variant(_INTRINSICS[value.op], value.dtype)
    extra = (_NO_POISON,) if name in ("abs", "ctlz", "cttz") else ()
    symbol = f"llvm.{name}.{mangled(value.dtype, f.lanes_of(value))}"
    return f.call(operands[0].type, symbol, *operands, *extra)


@rule(ops.NEG)
def _negate(f: FunctionWriter, value: Value, x: Text) -> str:
    return f"fneg {x}" if value.dtype.is_float else f"sub {f.constant(value, 0)}, {x.name}"


@rule(ops.NOT)
def _invert(f: FunctionWriter, value: Value, x: Text) -> str:
    ones = -1 if value.dtype.is_signed else value.dtype.highest
    return f"xor {x}, {f.constant(value, ones).name}"


@rule(ops.SELECT, k.CHOOSE)
def _select(f: FunctionWriter, value: Value, condition: Text, x: Text, y: Text) -> str:
    return f"select {condition}, {x}, {y}"


@rule(ops.SHL, ops.SHR)
def _shift(f: FunctionWriter, value: Value, x: Text, count: Text) -> str:
    name = "shl" if value.op is ops.SHL else "ashr" if value.dtype.is_signed else "lshr"
    most = f.constant(value, value.dtype.bits - 1)
    if unsigned_bound(value.operands[1]) < value.dtype.bits:
        return f"{name} {x}, {count.name}"
    fits = f.step("fits", f.type_of(value, BOOL), f"icmp ule {count}, {most.name}")
    if name == "ashr":
        return f"ashr {x}, {f.step('count', x.type, f'select {fits}, {count}, {most}').name}"
    shifted = f.step("shifted", x.type, f"{name} {x}, {count.name}")
    return f"select {fits}, {shifted}, {f.constant(value, 0)}"


@rule(ops.QUOTIENT)
def _quotient(f: FunctionWriter, value: Value, x: Text, y: Text) -> str:
    # Dividing by 0 traps, and so may dividing by -1. Multiplying by either gives what we want.
    one = f.constant(value, 1)
    if value.dtype.is_signed:
        name, probe = "sdiv", f.step("successor", y.type, f"add {y}, {one.name}")
    else:
        name, probe = "udiv", y
    traps = f.step("traps", f.type_of(value, BOOL), f"icmp ule {probe}, {one.name}")
    divisor = f.step("divisor", y.type, f"select {traps}, {one}, {y}")
    factor = f.step("factor", y.type, f"select {traps}, {y}, {one}")
    return f"mul {f.step('divided', x.type, f'{name} {x}, {divisor.name}')}, {factor.name}"


@rule(ops.MUL_HI)
def _mul_hi(f: FunctionWriter, value: Value, x: Text, y: Text) -> str:
    bits, lanes = value.dtype.bits, f.lanes_of(value)
    wide = vector_type(f"i{2 * bits}", lanes)
    extend = "sext" if value.dtype.is_signed else "zext"
    a, b = (f.step("wide", wide, f"{extend} {operand} to {wide}") for operand in (x, y))
    product = f.step("product", wide, f"mul {a}, {b.name}")
    count = bits if lanes is None else f"splat (i{2 * bits} {bits})"
    return f"trunc {f.step('high', wide, f'lshr {product}, {count}')} to {x.type}"


@rule(ops.BITCAST)
def _bitcast(f: FunctionWriter, value: Value, x: Text) -> str:
    return f"bitcast {x} to {f.type_of(value)}"


@rule(ops.CAST)
def _cast(f: FunctionWriter, value: Value, x: Text) -> str:
    (operand,), new, result = value.operands, value.dtype, f.type_of(value)
    old, half = operand.dtype, vector_type("half", f.lanes_of(value))
    if new is BOOL:
        return f"{_variant(_INSTRUCTIONS[ops.NE], old)} {x}, {f.constant(operand, 0).name}"
    if old is FLOAT16:
        return f"fpext {f.step('half', half, f'bitcast {x} to {half}')} to {result}"
    if new is FLOAT16:
        return f"bitcast {f.step('half', half, f'fptrunc {x} to {half}')} to {result}"
    if old.is_float and not new.is_float:
        return _saturate(f, value, x)
    if old.is_float:
        name = "fpext" if new.bits > old.bits else "fptrunc"
    elif new.is_float:
        name = "sitofp" if old.is_signed else "uitofp"
    elif old is BOOL or new.bits > old.bits:
        name = "sext" if old.is_signed else "zext"
    elif (old.bits, new.bits, f.lanes_of(value)) == (64, 32, 16):
        # One permutation of two registers, where `trunc` would narrow each and join them.
        words, evens = f.step("words", "<32 x i32>", f"bitcast {x} to <32 x i32>"), range(0, 32, 2)
        return f"shufflevector {words}, {words}, {result} <{', '.join(f'i32 {n}' for n in evens)}>"
    else:
        name = "trunc"
    return f"{name} {x} to {result}"


def _saturate(f: FunctionWriter, value: Value, x: Text) -> str:
    # `llvm.fptosi.sat` means the same, but x86 converts it lane by lane.
    (operand,), dtype, kind = value.operands, value.dtype, f.type_of(value)

    def test(stem: str, comparison: str, bound: float) -> Text:
        text = f"fcmp {comparison} {x}, {f.constant(operand, bound).name}"
        return f.step(stem, f.type_of(value, BOOL), text)

    result = f.step("truncated", kind, f"{'fptosi' if dtype.is_signed else 'fptoui'} {x} to {kind}")
    high = test("too_high", "oge", float(dtype.highest + 1))
    result = f.step("capped", kind, f"select {high}, {f.constant(value, dtype.highest)}, {result}")
    if not dtype.is_signed:
        return f"select {test('positive', 'ogt', 0)}, {result}, {f.constant(value, 0)}"
    low = test("too_low", "ole", dtype.lowest)
    result = f.step("capped", kind, f"select {low}, {f.constant(value, dtype.lowest)}, {result}")
    return f"select {test('is_number', 'ord', 0)}, {result}, {f.constant(value, 0)}"


@rule(k.SPLAT)
def _splat(f: FunctionWriter, value: Value, x: Text) -> str:
    return f.splat(x)


@rule(k.EXTRACT)
def _extract(f: FunctionWriter, value: Value, vector: Text, lane: Text) -> str:
    return f"extractelement {vector}, {lane}"


@rule(k.INSERT)
def _insert(f: FunctionWriter, value: Value, vector: Text, lane: Text, x: Text) -> str:
    return f"insertelement {vector}, {x}, {lane}"


@rule(k.SHUFFLE)
def _shuffle(f: FunctionWriter, value: Value, a: Text, b: Text) -> str:
    sources = ", ".join(f"i32 {source}" for source in value.attribute)
    return f"shufflevector {a}, {b}, {f.type_of(value, INT32)} <{sources}>"


@rule(k.PERMUTE)
def _permute(f: FunctionWriter, value: Value, x: Text, sources: Text) -> str:
    return f.call(x.type, f"llvm.x86.{_PERMUTES[f.lanes][value.dtype.is_float]}", x, sources)


@rule(k.BALLOT)
def _ballot(f: FunctionWriter, value: Value, mask: Text) -> str:
    bits = f"bitcast {mask} to i{f.lanes}"
    return bits if f.lanes == 32 else f"zext {f.step('bits', f'i{f.lanes}', bits)} to i32"


@rule(k.OFFSET)
def _offset(f: FunctionWriter, value: Value, pointer: Text, index: Text) -> str:
    return f"getelementptr {scalar_type(value.operands[0].dtype)}, {pointer}, {index}"


def _address(f: FunctionWriter, value: Value, pointer: Text, index: Text) -> Text:
    if index.name == "0":
        return pointer
    kind = vector_type("ptr", f.lanes_of(value.operands[1]))
    return f.step(f"{value.operands[0].name}.at", kind, _offset(f, value, pointer, index))


def _alignment(value: Value) -> Text:
    return Text("i32", str(value.operands[0].dtype.size))


@rule(k.LOAD)
def _load(f: FunctionWriter, value: Value, pointer: Text, index: Text, mask: Text) -> str:
    address, kind = _address(f, value, pointer, index), f.type_of(value)
    if value.operands[2].is_true:
        return f"load {kind}, {address}, align {value.dtype.size}"
    lanes = f.lanes_of(value) or 1
    if value.kind is UNIFORM:
        kind, mask = f"<1 x {kind}>", f.step("mask", "<1 x i1>", f"bitcast {mask} to <1 x i1>")
    symbol = f"llvm.masked.load.{mangled(value.dtype, lanes)}.p0"
    call = f.call(kind, symbol, address, _alignment(value), mask, Text(kind, "zeroinitializer"))
    return f"extractelement {f.step('loaded', kind, call)}, i32 0" if lanes == 1 else call


@rule(k.STORE)
def _store(f: FunctionWriter, value: Value, pointer: Text, index: Text, mask: Text, x: Text) -> str:
    address, dtype = _address(f, value, pointer, index), value.operands[0].dtype
    if value.operands[2].is_true:
        return f"store {x}, {address}, align {dtype.size}"
    symbol = f"llvm.masked.store.{mangled(dtype, f.lanes)}.p0"
    return f.call("void", symbol, x, address, _alignment(value), mask)


@rule(k.STREAM)
def _stream(f: FunctionWriter, value: Value, pointer: Text, index: Text, x: Text) -> str:
    alignment = min(64, f.lanes * value.operands[0].dtype.size)
    address = _address(f, value, pointer, index)
    return f"store {x}, {address}, align {alignment}, !nontemporal !{{i32 1}}"


@rule(k.GATHER)
def _gather(f: FunctionWriter, value: Value, pointer: Text, index: Text, mask: Text) -> str:
    addresses, zero = _address(f, value, pointer, index), f.constant(value, 0)
    symbol = f"llvm.masked.gather.{mangled(value.dtype, f.lanes)}.v{f.lanes}p0"
    return f.call(zero.type, symbol, addresses, _alignment(value), mask, zero)


@rule(k.SCATTER)
def _scatter(
    f: FunctionWriter, value: Value, pointer: Text, index: Text, mask: Text, x: Text
) -> str:
    symbol = f"llvm.masked.scatter.{mangled(value.operands[0].dtype, f.lanes)}.v{f.lanes}p0"
    return f.call("void", symbol, x, _address(f, value, pointer, index), _alignment(value), mask)


@rule(k.COMPRESS_STORE)
def _compress(
    f: FunctionWriter, value: Value, pointer: Text, index: Text, mask: Text, x: Text
) -> str:
    dtype, address = value.operands[0].dtype, _address(f, value, pointer, index)
    suffix = mangled(dtype, f.lanes)
    if dtype.size * f.lanes != 64:
        return f.call("void", f"llvm.masked.compressstore.{suffix}", x, address, mask)
    # Some CPUs take a hundred times as long to compress straight into memory.
    packed = f.call(x.type, f"llvm.x86.avx512.mask.compress.{suffix}", x, x, mask)
    return f"store {f.step('packed', x.type, packed)}, {address}, align {dtype.size}"


@rule(k.PREFETCH)
def _prefetch(f: FunctionWriter, value: Value, pointer: Text, index: Text) -> str:
    write, keep, data = (Text("i32", str(x)) for x in (int(value.attribute != "read"), 3, 1))
    return f.call("void", "llvm.prefetch.p0", _address(f, value, pointer, index), write, keep, data)


@rule(k.ATOMIC)
def _atomic(f: FunctionWriter, value: Value, pointer: Text, index: Text, x: Text) -> str:
    name = _variant(_ATOMICS.get(value.attribute) or _INSTRUCTIONS[value.attribute], value.dtype)
    return f"atomicrmw {name} {_address(f, value, pointer, index)}, {x} monotonic"


@rule(k.COMPARE_SWAP)
def _compare_swap(
    f: FunctionWriter, value: Value, pointer: Text, index: Text, old: Text, x: Text
) -> str:
    swap = f"cmpxchg {_address(f, value, pointer, index)}, {old}, {x} monotonic monotonic"
    return f"extractvalue {f.step('swap', f'{{{x.type}, i1}}', swap)}, 0"


@rule(k.ACQUIRE)
def _acquire(f: FunctionWriter, value: Value, pointer: Text, index: Text) -> str:
    address = _address(f, value, pointer, index)
    return f"load atomic {f.type_of(value)}, {address} acquire, align {value.dtype.size}"


@rule(k.RELEASE)
def _release(f: FunctionWriter, value: Value, pointer: Text, index: Text, x: Text) -> str:
    address = _address(f, value, pointer, index)
    return f"store atomic {x}, {address} release, align {value.operands[0].dtype.size}"


@rule(k.SLEEP)
def _sleep(f: FunctionWriter, value: Value, microseconds: Text) -> str:
    return f.call("void", "tracejit_sleep", microseconds)


@rule(k.POLL)
def _poll(f: FunctionWriter, value: Value, worker: Text) -> str:
    return f.call("i1", "tracejit_poll", worker)


@rule(k.COMMENT)
def _comment(f: FunctionWriter, value: Value) -> str:
    return f"; {value.attribute}"
