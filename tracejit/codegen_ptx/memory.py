"""The rules for instructions that reach memory.

A rule for one of the `ACCESSES` gets an address in place of its pointer and index. That is a
register and a displacement: the copies of an unrolled body differ by constants, and so share one
register for each array, which the assembler does not find by itself.
"""

from __future__ import annotations

from tracejit.codegen_ptx.entry import (
    EVERY_LANE,
    SPACES,
    EntryWriter,
    base_of,
    bits,
    exact,
    extended,
    register,
    rule,
)
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, INT64
from tracejit.ir.kernel import Value

ACCESSES = frozenset(
    {k.LOAD, k.STORE, k.GATHER, k.SCATTER, k.LOAD_ROWS, k.STORE_ROWS, k.ADD_ROWS}
    | {k.LANE_ATOMIC, k.LANE_SWAP}
)
_MOST_DISPLACED = 2**16  # Elements.
# The rules for these choose the registers of their results.
OWN_REGISTERS = frozenset({k.LOAD_ROWS, k.LANE_ATOMIC})
_LONGEST_VECTOR = 4  # Longer rows are moved as packed words.


def _is_small(value: Value) -> bool:
    return value.number is not None and 0 <= value.number < _MOST_DISPLACED


def _displaces(index: Value) -> bool:
    """Whether an index is a splat, or adds a small constant in 64 bits, where that cannot wrap."""
    if index.op is k.SPLAT:
        return True
    return index.op is ops.ADD and index.dtype is INT64 and _is_small(index.operands[1])


def absorbed(body: list[Value]) -> set[Value]:
    """The additions that only ever end up in displacements, and so need no instruction."""
    needed, unneeded = set(), set()
    for value in reversed(list(k.instructions(body))):
        if _displaces(value) and value not in needed:
            unneeded.add(value)
            continue
        for slot, operand in enumerate(value.operands):
            if slot != 1 or value.op not in ACCESSES:
                needed.add(operand)
    return unneeded


def add_index(e: EntryWriter, out: str, pointer: str, index: Value, size: int) -> None:
    """Writes `out = pointer + index * size`."""
    text = e.operand(index)
    if index.dtype.bits < 64:
        # The assembler makes one instruction of this and the sum, and four of a `mad.wide`.
        e.emit("mul.wide.s32", out, text, str(size))
    else:
        e.emit("shl.b64", out, text, str(size.bit_length() - 1))
    return e.emit("add.s64", out, out, pointer)


def address_of(e: EntryWriter, access: Value) -> str:
    """The address of an access, such as `%in0_at+512`."""
    array, index = access.operands[:2]
    size, elements = array.dtype.size, 0
    by_lane = access.op in (k.LOAD, k.STORE) and access.operands[2].kind is k.VARYING
    while _displaces(index):
        elements += 0 if index.op is k.SPLAT else index.operands[1].number
        index = index.operands[0]
    if _is_small(index) and not by_lane:
        register, elements = e.operand(array), elements + index.number
    elif (register := e.addresses.get((array, index, by_lane), "")) == "":
        register = e.addresses[array, index, by_lane] = e.register(f"{array.name}.at", "b64")
        add_index(e, register, e.operand(array), index, size)
        if by_lane:
            own = e.at_start("lane.bytes", "b64", "mul.wide.u32", e.lane(), str(size))
            e.emit("add.s64", register, register, own)
    return f"{register}+{elements * size}" if elements else register


def _space(value: Value, relaxed: bool = False) -> str:
    space = SPACES.get(base_of(value.operands[0]).op, "global")
    return f"relaxed.{'gpu' if space == 'global' else 'cta'}.{space}" if relaxed else space


def _load_from(e: EntryWriter, value: Value) -> str:
    """The load instruction. Memory that the stage never writes uses the read-only cache."""
    space = _space(value, value.attribute == "relaxed")
    read_only = space == "global" and base_of(value.operands[0]) not in e.written
    return f"ld.{space}{'.nc' * read_only}"


@rule(k.OFFSET)
def _offset(e: EntryWriter, value: Value, out: str, pointer: str, index: str) -> None:
    add_index(e, out, pointer, value.operands[1], value.dtype.size)


def _guard(value: Value, mask: str) -> str | None:
    return None if value.operands[2].is_true else mask


def _clear(e: EntryWriter, value: Value, out: str) -> None:
    """Zeroes the result's register before a masked access, since masked-off lanes read zero."""
    if not value.operands[2].is_true:
        e.emit(f"mov.{register(value.dtype)}", out, e.number(value.dtype, 0))


@rule(k.LOAD, k.GATHER)
def _load(e: EntryWriter, value: Value, out: str, address: str, mask: str) -> None:
    _clear(e, value, out)
    instruction = f"{_load_from(e, value)}.{exact(value.dtype)}"
    e.emit(instruction, out, f"[{address}]", guard=_guard(value, mask))


@rule(k.STORE, k.SCATTER)
def _store(e: EntryWriter, value: Value, address: str, mask: str, x: str) -> None:
    dtype, guard = value.operands[0].dtype, _guard(value, mask)
    if value.operands[2].kind is k.UNIFORM:
        assert guard is None
        guard = e.at_start("first_lane", "pred", "setp.eq.u32", e.lane(), "0")
    instruction = f"st.{_space(value, value.attribute == 'relaxed')}.{exact(dtype)}"
    e.emit(instruction, f"[{address}]", e.in_register(x, dtype), guard=guard)


def _vector(kind: str, registers: list[str]) -> tuple[str, str]:
    """The type and the operand of a vector access."""
    return f"v{len(registers)}.{kind}", f"{{{', '.join(registers)}}}"


@rule(k.LOAD_ROWS)
def _load_rows(e: EntryWriter, value: Value, address: str) -> None:
    dtype, length = value.dtype, value.attribute
    columns = [e.register_for(value) for _ in range(length)]
    e.texts[value] = " ".join(columns)
    count = length * dtype.size // 4 if length > _LONGEST_VECTOR else 0
    words = [e.register("packed", "b32") for _ in range(count)]
    kind, vector = _vector("b32", words) if words else _vector(exact(dtype), columns)
    e.emit(f"{_load_from(e, value)}.{kind}", vector, f"[{address}]")
    for number, column in enumerate(columns if words else ()):
        word, position = divmod(number * dtype.bits, 32)
        e.emit(f"bfe.{extended(dtype)}", column, words[word], str(position), str(dtype.bits))


@rule(k.STORE_ROWS)
def _store_rows(e: EntryWriter, value: Value, address: str, mask: str, *operands: str) -> None:
    dtype = value.operands[0].dtype
    kind, columns = exact(dtype), [e.in_register(x, dtype) for x in operands]
    if len(columns) > _LONGEST_VECTOR:
        kind, count = "b32", 4 // dtype.size
        columns = [_pack(e, columns[at : at + count]) for at in range(0, len(columns), count)]
    kind, vector = _vector(kind, columns)
    e.emit(f"st.{_space(value)}.{kind}", f"[{address}]", vector, guard=_guard(value, mask))


def _pack(e: EntryWriter, fields: list[str]) -> str:
    word, width = fields[0], 32 // len(fields)
    for number, field in enumerate(fields[1:], 1):
        word = e.step("packed", "b32", "bfi.b32", field, word, str(number * width), str(width))
    return word


@rule(k.ADD_ROWS)
def _add_rows(e: EntryWriter, value: Value, address: str, mask: str, *operands: str) -> None:
    dtype = value.operands[0].dtype
    kind, vector = _vector(exact(dtype), [e.in_register(x, dtype) for x in operands])
    e.emit(
        f"red.{_space(value, True)}.add.{kind}", f"[{address}]", vector, guard=_guard(value, mask)
    )


@rule(k.LANE_ATOMIC)
def _atomic(e: EntryWriter, value: Value, address: str, mask: str, x: str) -> None:
    op, dtype = value.attribute, value.dtype
    x = e.in_register(x, dtype)
    if dtype is FLOAT16:
        name, (address, x) = "add.noftz.f16x2", _as_pair(e, address, x)
    elif op is ops.ADD:
        name = f"add.{exact(dtype if dtype.is_float else dtype.unsigned)}"
    else:
        name = f"{op or 'exch'}.{exact(dtype) if op in (ops.MIN, ops.MAX) else bits(dtype)}"
    name, guard = f"{_space(value, True)}.{name}", _guard(value, mask)
    if op is not None and not e.users[value]:
        return e.emit(f"red.{name}", f"[{address}]", x, guard=guard)
    assert dtype is not FLOAT16
    out = e.texts[value] = e.register_for(value)
    _clear(e, value, out)
    return e.emit(f"atom.{name}", out, f"[{address}]", x, guard=guard)


def _as_pair(e: EntryWriter, address: str, x: str) -> tuple[str, str]:
    """Only pairs of float16 have an atomic in hardware. Adding -0 leaves the other one as it is."""
    base, _, displacement = address.partition("+")
    if displacement:
        base = e.step("at", "b64", "add.s64", base, displacement)
    low = e.step("low", "b32", "cvt.u32.u64", base)
    shift = e.step("shift", "b32", "shl.b32", e.step("odd", "b32", "and.b32", low, "2"), "3")
    pair = e.step("pair", "b32", "bfi.b32", x, "0x80008000", shift, "16")
    return e.step("pair.at", "b64", "and.b64", base, "-4"), pair


@rule(k.LANE_SWAP)
def _swap(e: EntryWriter, value: Value, out: str, address: str, mask: str, *xs: str) -> None:
    _clear(e, value, out)
    instruction = f"atom.{_space(value, True)}.cas.{bits(value.dtype)}"
    operands = [e.in_register(x, value.dtype) for x in xs]
    e.emit(instruction, out, f"[{address}]", *operands, guard=_guard(value, mask))


@rule(k.BARRIER)
def _barrier(e: EntryWriter, value: Value) -> None:
    e.emit("bar.sync", "0")


@rule(k.WARP_BARRIER)
def _warp_barrier(e: EntryWriter, value: Value) -> None:
    e.emit("bar.warp.sync", EVERY_LANE)


@rule(k.SLEEP)
def _sleep(e: EntryWriter, value: Value, microseconds: str) -> None:
    e.emit("nanosleep.u32", e.step("nanoseconds", "b32", "mul.lo.u32", microseconds, "1000"))
