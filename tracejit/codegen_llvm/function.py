"""The text of one LLVM function while it is being written: its lines, names and operands.

How LLVM writes types and constants.

Float16 is an `i16` everywhere, since LLVM would call library routines to move a `half` about on
CPUs that lack it, and MCJIT has no such library.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from tracejit.ir import kernel as k
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, Number
from tracejit.ir.kernel import POINTER, VARYING, Value
from tracejit.ir.printer import Names

_NAMES = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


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
    pieces = (data[start : start + dtype.size] for start in range(0, len(data), dtype.size))
    return ", ".join(f"{scalar_type(dtype)} {_number(dtype, piece)}" for piece in pieces)


def constant(dtype: DType, data: bytes, lanes: int | None) -> str:
    if lanes is None:
        return _number(dtype, data)
    if not any(data):
        return "zeroinitializer"
    listed = elements(dtype, data)
    return f"splat ({listed})" if len(data) == dtype.size else f"<{listed}>"


# LLVM searches a function's constants one by one for each new one, so further ones become globals.
_MOST_CONSTANTS = 1000


class Text(NamedTuple):
    """An operand. It formats as LLVM's `type name`."""

    type: str
    name: str

    def __format__(self, spec: str) -> str:
        return f"{self.type} {self.name}"


class Function:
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
        if value not in self.texts:
            if value.op is k.CONSTANT and value.dtype is not BOOL and value.number:
                self._constants += 1
                if self._constants > _MOST_CONSTANTS:
                    return self._from_memory(value)
            self.texts[value] = Text(self.type_of(value), self._leaf(value))
        return self.texts[value]

    def carried(self, value: Value) -> Text:
        """The form in which a variable holds it."""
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
        result = self.texts[value] = Text(self.type_of(value), "%" + self.names.of(value))
        self.line(f"{result.name} = {instruction}")

    def step(self, stem: str, kind: str, instruction: str) -> Text:
        """An intermediate result, for a rule that takes several instructions."""
        name = "%" + self.names.fresh(stem)
        self.line(f"{name} = {instruction}")
        return Text(kind, name)

    def call(self, result: str, function: str, *arguments: Text) -> str:
        kinds = ", ".join(argument.type for argument in arguments)
        self.definitions.setdefault(f"@{function}", f"declare {result} @{function}({kinds})")
        return f"call {result} @{function}({', '.join(map(format, arguments))})"

    def start_block(self, label: str) -> None:
        self.lines += ["", f"{self.indent[2:]}{label}:"]
        self.label, self.block_start = label, len(self.lines)
