"""The text of one LLVM function while it is being written: its lines, names and operands."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.codegen_llvm import syntax
from tracejit.ir import kernel as k
from tracejit.ir.dtypes import DType, Number
from tracejit.ir.kernel import POINTER, VARYING, Value
from tracejit.ir.printer import Names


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
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.indent = "  "
        self.label = self.names.fresh("entry")
        self.block_start = 0
        self.names.fresh("arguments")
        for op in (k.TASK, k.WORKER):
            self.names.fresh(op.name)

    def lanes_of(self, value: Value) -> int | None:
        return self.lanes if value.kind is VARYING else None

    def type_of(self, value: Value, dtype: DType | None = None) -> str:
        """The type of `value`, or of one like it with other elements."""
        if value.kind is POINTER:
            return "ptr"
        return syntax.vector_type(syntax.scalar_type(dtype or value.dtype), self.lanes_of(value))

    def constant(self, like: Value, number: Number) -> Text:
        text = syntax.constant(like.dtype, like.dtype.encode(number), self.lanes_of(like))
        return Text(self.type_of(like), text)

    def operand(self, value: Value) -> Text:
        if value not in self.texts:
            self.texts[value] = Text(self.type_of(value), self._leaf(value))
        return self.texts[value]

    def _leaf(self, value: Value) -> str:
        if value.op is k.CONSTANT:
            return syntax.constant(value.dtype, value.attribute, self.lanes_of(value))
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
        kind = f"[{len(value.attribute) // value.dtype.size} x {syntax.scalar_type(value.dtype)}]"
        body = f"private constant {kind} [{syntax.elements(value.dtype, value.attribute)}]"
        symbol = f"@{value.name}"
        while self.definitions.setdefault(symbol, f"{symbol} = {body}") != f"{symbol} = {body}":
            symbol += "_"
        return symbol

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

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
