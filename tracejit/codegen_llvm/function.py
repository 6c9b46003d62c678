"""How LLVM spells types and constants, and `FunctionWriter`, which collects one function's text.

Float16 is an `i16` everywhere, since LLVM would call library routines to move a `half` about on
CPUs that lack it, and MCJIT has no such library.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from tracejit.ir import kernel as k
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType, Number
from tracejit.ir.kernel import POINTER, VARYING, Value
from tracejit.ir.printer import Names

_NAMES = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
# LLVM searches a function's constants one by one for each new one, so further ones become globals.
_MOST_CONSTANTS = 1000


def scalar_type(dtype: DType) -> str:
    return _NAMES.get(dtype) or f"i{dtype.bits}"


def vector_type(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int | None) -> str:
    """A type as it appears in the name of an intrinsic."""
    element = f"f{dtype.bits}" if dtype in (FLOAT32, FLOAT64) else scalar_type(dtype)
    return element if lanes is None else f"v{lanes}{element}"


def _number(dtype: DType, data: bytes) -> str:
    if dtype is BOOL:
        return "true" if data[0] else "false"
    if dtype not in (FLOAT32, FLOAT64):
        return str((dtype if dtype.is_integer else dtype.unsigned).decode(data))
    value = dtype.decode(data)
    if math.isfinite(value):
        # LLVM's manual asks for exact digits, but its parser rounds to a double, as Python's does.
        digits, e, exponent = repr(value).partition("e")
        return f"{digits if '.' in digits else digits + '.0'}{e}{exponent}"
    if dtype is FLOAT32:  # Widened by hand, because the hardware would quieten a signalling NaN.
        bits = dtype.unsigned.decode(data)
        data = struct.pack("=Q", bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29)
    return f"0x{FLOAT64.unsigned.decode(data):016X}"


def elements(dtype: DType, data: bytes) -> str:
    """The typed constants in `data`, separated by commas."""
    pieces = (data[start : start + dtype.size] for start in range(0, len(data), dtype.size))
    return ", ".join(f"{scalar_type(dtype)} {_number(dtype, piece)}" for piece in pieces)


def constant(dtype: DType, data: bytes, lanes: int | None) -> str:
    """A scalar constant if `lanes` is None, and else a vector of one or of all lanes' elements."""
    if lanes is None:
        return _number(dtype, data)
    if not any(data):
        return "zeroinitializer"
    listed = elements(dtype, data)
    return f"splat ({listed})" if len(data) == dtype.size else f"<{listed}>"


class Text(NamedTuple):
    """An operand. It formats as LLVM's `type name`."""

    type: str
    name: str

    def __format__(self, spec: str) -> str:
        return f"{self.type} {self.name}"


class FunctionWriter:
    """The lines, names and operands of one function while it is being written."""

    def __init__(self, lanes: int, definitions: dict[str, str]) -> None:
        self.lanes = lanes
        self.definitions = definitions  # What the module must declare, by symbol.
        self.names = Names()
        self.texts: dict[Value, Text] = {}
        self.columns: dict[Value, list[Text]] = {}  # Of rows that have been loaded.
        self.spread: dict[Value, list[Text]] = {}  # Indices that several rows share, lane by lane.
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.indent = "  "
        self.label = self.names.fresh("entry")
        self.block_start = self._constants = 0
        self.names.fresh("arguments")
        for op in (k.TASK, k.WORKER):
            self.names.fresh(op.name)

    def lanes_of(self, value: Value) -> int | None:
        return self.lanes if value.kind is VARYING else None

    def type_of(self, value: Value, dtype: DType | None = None) -> str:
        """The type of `value`, or of one like it with other elements."""
        if value.kind is POINTER:
            return "ptr"
        return vector_type(scalar_type(dtype or value.dtype), self.lanes_of(value))

    def constant(self, like: Value, number: Number) -> Text:
        text = constant(like.dtype, like.dtype.encode(number), self.lanes_of(like))
        return Text(self.type_of(like), text)

    def operand(self, value: Value) -> Text:
        """The text of a value. A leaf is defined when it is first asked for."""
        if value not in self.texts:
            if value.op is k.CONSTANT and value.dtype is not BOOL and value.number:
                self._constants += 1
                if self._constants > _MOST_CONSTANTS:
                    return self._from_memory(value)
            self.texts[value] = Text(self.type_of(value), self._leaf(value))
        return self.texts[value]

    def carried(self, value: Value) -> Text:
        """The text of a value in the form that variables, and so phi nodes, hold."""
        return self.operand(value)

    def _from_memory(self, value: Value) -> Text:
        kind, symbol = scalar_type(value.dtype), f"@{value.dtype}.{value.attribute.hex()}"
        element = elements(value.dtype, value.attribute)
        self.definitions[symbol] = f"{symbol} = private global {element}"
        number = self.step("constant", kind, f"load {kind}, ptr {symbol}")
        if value.kind is VARYING:
            return self.step("constant", self.type_of(value), self.splat(number))
        return number

    def splat(self, x: Text) -> str:
        kind = vector_type(x.type, self.lanes)
        first = self.step("lane0", kind, f"insertelement {kind} poison, {x}, i32 0")
        return f"shufflevector {first}, {kind} poison, <{self.lanes} x i32> zeroinitializer"

    def _leaf(self, value: Value) -> str:
        if value.op is k.CONSTANT:
            return constant(value.dtype, value.attribute, self.lanes_of(value))
        if value.op is k.TABLE:
            return self._table(value)
        if value.op is not k.PARAMETER:
            return f"%{value.op.name}"
        name = "%" + self.names.of(value)
        self.prologue += [
            f"  {name}.slot = getelementptr i64, ptr %arguments, i64 {value.attribute}",
            f"  {name} = load {self.type_of(value)}, ptr {name}.slot",
        ]
        return name

    def _table(self, value: Value) -> str:
        kind = f"[{len(value.attribute) // value.dtype.size} x {scalar_type(value.dtype)}]"
        body = f"private constant {kind} [{elements(value.dtype, value.attribute)}]"
        symbol = f"@{value.name}"
        while self.definitions.setdefault(symbol, f"{symbol} = {body}") != f"{symbol} = {body}":
            symbol += "_"
        return symbol

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def define(self, value: Value, instruction: str) -> None:
        """Writes the instruction that gives `value`, under a new name."""
        result = self.texts[value] = Text(self.type_of(value), "%" + self.names.of(value))
        self.line(f"{result.name} = {instruction}")

    def step(self, stem: str, kind: str, instruction: str) -> Text:
        """Writes an intermediate instruction of a rule, and gives its result."""
        name = "%" + self.names.fresh(stem)
        self.line(f"{name} = {instruction}")
        return Text(kind, name)

    def call(self, result: str, function: str, *arguments: Text) -> str:
        """The text of a call. The callee is declared in the module."""
        kinds = ", ".join(argument.type for argument in arguments)
        self.definitions.setdefault(f"@{function}", f"declare {result} @{function}({kinds})")
        return f"call {result} @{function}({', '.join(map(format, arguments))})"

    def start_block(self, label: str) -> None:
        self.lines += ["", f"{self.indent[2:]}{label}:"]
        self.label, self.block_start = label, len(self.lines)


def _is_mask(value: Value) -> bool:
    return value.dtype is BOOL and value.kind is VARYING


class WideMaskWriter(FunctionWriter):
    """For AVX2: passes masks from one basic block to another as 32-bit integers.

    Left to itself, LLVM packs such a mask into 128 bits, and unpacks it for each use. Here a block
    that needs the mask tests the integers' signs, which is what a blend does anyway.
    """

    def __init__(self, lanes: int, definitions: dict[str, str]) -> None:
        super().__init__(lanes, definitions)
        self._made_on: dict[Value, int] = {}  # The line of each mask that an instruction gives.
        self._wide: dict[Value, Text] = {}
        self._narrow: dict[tuple[Text, str], Text] = {}  # By a wide mask and a block's label.

    def define(self, value: Value, instruction: str) -> None:
        if _is_mask(value):
            self._made_on[value] = len(self.lines)
        super().define(value, instruction)

    def operand(self, value: Value) -> Text:
        is_near = value.op is k.CONSTANT or self._made_on.get(value, -1) >= self.block_start
        if is_near or not _is_mask(value):
            return super().operand(value)
        wide = self.carried(value)
        if (wide, self.label) not in self._narrow:
            test = f"icmp slt {wide}, zeroinitializer"
            self._narrow[wide, self.label] = self.step("mask", self.type_of(value), test)
        return self._narrow[wide, self.label]

    def carried(self, value: Value) -> Text:
        if not _is_mask(value):
            return super().operand(value)
        kind = self.type_of(value, INT32)
        if value.op is k.CONSTANT:
            data = b"".join(INT32.encode(-is_on) for is_on in value.attribute)
            return Text(kind, constant(INT32, data, self.lanes))
        if value not in self._made_on:  # It comes from a variable, and is wide already.
            return self.texts[value]
        if value not in self._wide:
            mask, line = self.texts[value], self.lines[self._made_on[value]]
            wide = self._wide[value] = Text(kind, "%" + self.names.fresh(f"{mask.name[1:]}.wide"))
            indent = line[: line.index("%")]
            self.lines[self._made_on[value]] += f"\n{indent}{wide.name} = sext {mask} to {kind}"
        return self._wide[value]
