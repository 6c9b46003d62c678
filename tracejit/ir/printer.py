"""Kernels as text, for people. The names it gives are the ones that back ends use."""

from __future__ import annotations

import numpy as np

from tracejit.ir import kernel as k
from tracejit.ir.kernel import Kernel, Kind, Value


class Names:
    """Gives each value a distinct name: its hint or its operation, numbered from the second."""

    def __init__(self, separator: str = ".") -> None:
        self._separator = separator
        self._uses: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """A name that has not been given out yet: `stem`, with a number if need be."""
        uses = self._uses[stem] = self._uses.get(stem, 0) + 1
        return stem if uses == 1 else self.fresh(f"{stem}{self._separator}{uses}")

    def of(self, value: Value) -> str:
        if value.name:
            return self.fresh(value.name)
        if value.op is k.SPLAT and value.operands[0].name:
            return self.fresh(f"{value.operands[0].name}.splat")
        return self.fresh(value.op.name)


def _type(value: Value) -> str:
    marks = {Kind.UNIFORM: "", Kind.VARYING: "[]", Kind.POINTER: "*", Kind.ROWS: "[][]"}
    return f"{value.dtype}{marks[value.kind]}"


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = Names()
        self._known: dict[Value, str] = {}

    def _operand(self, value: Value) -> str:
        if value.op is k.CONSTANT:
            numbers = np.frombuffer(value.attribute, value.dtype.numpy)
            return str(numbers[0]) if len(numbers) == 1 else f"<{' '.join(map(str, numbers))}>"
        if value not in self._known:
            self._known[value] = "%" + self._names.of(value)
        return self._known[value]

    def block(self, block: list[Value], indent: str) -> None:
        for value in block:
            if value.op is k.COMMENT:
                self.lines.append(f"{indent}# {value.attribute}")
                continue
            text = value.op.name if value.attribute is None else f"{value.op}<{value.attribute}>"
            text = f"{text} {', '.join(map(self._operand, value.operands))}".rstrip()
            if value.op not in k.STATEMENTS:
                text = f"{self._operand(value)}: {_type(value)} = {text}"
            self.lines.append(indent + text + (":" if value.blocks else ""))
            for position, inner in enumerate(value.blocks):
                if position and inner:
                    self.lines.append(f"{indent}else:")
                self.block(inner, indent + "  ")


def print_kernel(kernel: Kernel) -> str:
    lines = [f"kernel of {kernel.target.lanes} lanes"]
    for parameter in kernel.parameters:
        lines.append(f"  {parameter.role.value} %{parameter.name}: {parameter.dtype}")
    for stage in kernel.stages:
        printer = _Printer()
        printer.block(stage.body, "  ")
        lines += [f"stage {stage.name}, in {stage.tasks} tasks:", *printer.lines]
    return "\n".join(lines) + "\n"
