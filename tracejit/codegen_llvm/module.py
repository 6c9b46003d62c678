"""A kernel as an LLVM module: a function for each stage, called once for each task.

Every function is `void (ptr %arguments, i64 %task, i64 %worker)`, and the arguments are the
kernel's parameters in slots of 8 bytes. Variables become phi nodes here, so that the text needs
none of LLVM's middle-end passes, which would triple the time to compile it.
"""

from __future__ import annotations

from tracejit.codegen_llvm import rows
from tracejit.codegen_llvm.function import FunctionWriter, Text, WideMaskWriter
from tracejit.codegen_llvm.spelling import RULES
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.kernel import Kernel, Value

# LLVM's time on a basic block grows faster than its length, and its stack use with the length.
_LONGEST_BLOCK = 250


def emit_module(kernel: Kernel) -> str:
    lines = [f"; tracejit kernel, {kernel.target.lanes} lanes wide"]
    definitions: dict[str, str] = {}
    new_function = WideMaskWriter if kernel.target.name == "avx2" else FunctionWriter
    for symbol, stage in zip(kernel.symbols, kernel.stages, strict=True):
        f = new_function(kernel.target.lanes, definitions)
        f.spread = {index: [] for index in rows.shared_indices(stage.body)}
        _block(f, stage.body)
        lines += ["", f"define void @{symbol}(ptr %arguments, i64 %task, i64 %worker) nounwind {{"]
        lines += ["entry:", *f.prologue, *[""] * bool(f.prologue), *f.lines, "  ret void", "}"]
    return "\n".join([*lines, "", *sorted(definitions.values()), ""])


def _block(f: FunctionWriter, block: list[Value]) -> None:
    for value in block:
        op = value.op
        if op is k.IF:
            _branch(f, value)
        elif op is k.LOOP:
            _loop(f, value)
        elif op in rows.RULES:
            rows.RULES[op](f, value)
        elif op is k.WRITE:
            f.texts[value.operands[0]] = f.carried(value.operands[1])
        elif op is k.VARIABLE or op is k.READ or _changes_nothing(f, value):
            f.texts[value] = f.carried(value.operands[0])
        else:
            text = RULES[op](f, value, *[f.operand(operand) for operand in value.operands])
            if op in k.STATEMENTS:
                f.line(text)
            else:
                f.define(value, text)
            if len(f.lines) - f.block_start > _LONGEST_BLOCK:
                _split(f)
        if value in f.spread:
            f.spread[value] = rows.spread(f, value)


def _split(f: FunctionWriter) -> None:
    """Starts a new basic block. LLVM would merge it with the last if the branch were plain."""
    label = f.names.fresh("part")
    f.line(f'callbr void asm "", ""() to label %{label} []')
    f.start_block(label)


def _changes_nothing(f: FunctionWriter, value: Value) -> bool:
    """Whether a cast needs no instruction, as between integers that differ only in sign."""
    return value.op in (ops.CAST, ops.BITCAST) and f.type_of(value) == f.type_of(value.operands[0])


def _assigned(f: FunctionWriter, statement: Value) -> list[Value]:
    """The outer variables that a branch or a loop writes to."""
    inside = (value for block in statement.blocks for value in k.instructions(block))
    written = dict.fromkeys(value.operands[0] for value in inside if value.op is k.WRITE)
    return [variable for variable in written if variable in f.texts]


def _phi(kind: str, sources: list[tuple[Text, str]]) -> str:
    return f"phi {kind} " + ", ".join(f"[{text.name}, %{label}]" for text, label in sources)


def _branch(f: FunctionWriter, value: Value) -> None:
    stem = f.names.fresh(f"if.{value.name}")
    variables, end = _assigned(f, value), f"{stem}.end"
    before, origin = [f.texts[variable] for variable in variables], f.label
    labels = [stem, f"{stem}.else" if value.blocks[1] else end]
    odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' if value.attribute == "rare" else ""
    f.line(f"br {f.operand(value.operands[0])}, label %{labels[0]}, label %{labels[1]}{odds}")
    arrivals = []
    f.indent += "  "
    for label, block in zip(labels, value.blocks, strict=True):
        f.texts.update(zip(variables, before, strict=True))
        if label != end:
            f.start_block(label)
            _block(f, block)
            f.line(f"br label %{end}")
        arrivals.append(([f.texts[v] for v in variables], origin if label == end else f.label))
    f.indent = f.indent[:-2]
    f.start_block(end)
    for slot, variable in enumerate(variables):
        sources = [(texts[slot], label) for texts, label in arrivals]
        f.texts[variable] = f.step(
            variable.name, before[slot].type, _phi(before[slot].type, sources)
        )


def _loop(f: FunctionWriter, value: Value) -> None:
    head, (block,) = f.names.fresh(f"loop.{value.name}"), value.blocks
    variables = _assigned(f, value)
    entering = [(f.texts[variable], f.label) for variable in variables]
    f.line(f"br label %{head}")
    f.indent += "  "
    f.start_block(head)
    first_phi = len(f.lines)
    for variable in variables:  # The phi nodes are finished below, once the body is known.
        f.texts[variable] = f.step(variable.name, f.texts[variable].type, "")
    test = next(place for place, inner in enumerate(block) if inner.op is k.WHILE)
    _block(f, block[:test])
    f.line(f"br {f.operand(block[test].operands[0])}, label %{head}.body, label %{head}.end")
    leaving = {variable: f.texts[variable] for variable in variables}
    f.start_block(f"{head}.body")
    _block(f, block[test + 1 :])
    f.line(f"br label %{head}")
    for slot, variable in enumerate(variables):
        repeating = (f.texts[variable], f.label)
        f.lines[first_phi + slot] += _phi(repeating[0].type, [entering[slot], repeating])
    f.texts.update(leaving)
    f.indent = f.indent[:-2]
    f.start_block(f"{head}.end")
