"""A kernel as a PTX module: an entry for each stage, launched with one block for each task.

Every entry takes all of the kernel's parameters, in slots of 8 bytes. Control flow is the same
for the whole warp, so every shuffle and vote names all 32 lanes.
"""

from __future__ import annotations

from tracejit.codegen_ptx import arithmetic, entry, memory  # noqa: F401  They register rules.
from tracejit.codegen_ptx.entry import MOST_PARAMETERS, RULES, EntryWriter, parameter_names
from tracejit.codegen_ptx.machines import VERSIONS, capability_of
from tracejit.codegen_ptx.memory import ACCESSES, absorbed, address_of
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, UINT16
from tracejit.ir.kernel import Kernel, Value


def emit_module(kernel: Kernel) -> str:
    target, names = kernel.target, parameter_names(kernel)
    names = names if len(names) <= MOST_PARAMETERS else ["param_table"]
    parameters = ",\n".join(f"    .param .b64 {name}" for name in names)
    lines: list[str] = []
    tables: dict[str, str] = {}
    for symbol, stage in zip(kernel.symbols, kernel.stages, strict=True):
        e = EntryWriter(kernel, stage.body, tables)
        e.absorbed = absorbed(stage.body)
        _block(e, stage.body)
        lines += ["", f".visible .entry {symbol}(", parameters, ")"]
        lines += [f".reqntid {target.warps * target.lanes}", "{", *e.declarations(), ""]
        lines += [*e.prologue, "", *e.lines, "    ret;", "}"]
    version = VERSIONS[capability_of(target)]
    head = ["// tracejit kernel", f".version {version}", f".target {target.name}"]
    return "\n".join([*head, ".address_size 64", *tables.values(), *lines, ""])


def _block(e: EntryWriter, block: list[Value], end: str = "") -> None:
    for value in block:
        op = value.op
        if value in e.absorbed:
            continue
        if op is k.IF:
            _branch(e, value)
        elif op is k.LOOP:
            _loop(e, value)
        elif op is k.WHILE:
            e.emit("bra.uni", end, guard="!" + e.operand(value.operands[0]))
        elif op is k.COLUMN:
            e.texts[value] = e.texts[value.operands[0]].split()[value.attribute]
        elif _changes_nothing(value):
            e.texts[value] = e.operand(value.operands[0])
        else:
            operands = [address_of(e, value)] if op in ACCESSES else []
            operands += map(e.operand, value.operands[2 * len(operands) :])
            if op not in k.STATEMENTS and op not in memory.OWN_REGISTERS:
                e.texts[value] = e.register_for(value)
                operands.insert(0, e.texts[value])
            RULES[op](e, value, *operands)


def _changes_nothing(value: Value) -> bool:
    if value.op in (k.SPLAT, k.RETYPE):
        return True
    if value.op not in (ops.CAST, ops.BITCAST):
        return False
    old, new = value.operands[0].dtype, value.dtype
    if value.op is ops.BITCAST and {old, new} == {FLOAT16, UINT16}:
        return True
    if BOOL in (old, new) or old.is_float or new.is_float or entry.bits(old) != entry.bits(new):
        return False
    return new.bits >= 32 or (new.lowest <= old.lowest and old.highest <= new.highest)


def _nested(e: EntryWriter, block: list[Value], end: str = "") -> None:
    outside = e.indent, e.addresses
    e.indent, e.addresses = e.indent + "  ", e.addresses.new_child()
    _block(e, block, end)
    e.indent, e.addresses = outside


def _branch(e: EntryWriter, value: Value) -> None:
    stem, (then, otherwise) = f"if.{value.name}", value.blocks
    end = e.label(f"{stem}.end")
    skip = e.label(f"{stem}.else") if otherwise else end
    e.emit("bra.uni", skip, guard="!" + e.operand(value.operands[0]))
    _nested(e, then)
    if otherwise:
        e.line(f"  bra.uni {end};")
        e.line(f"{skip}:")
        _nested(e, otherwise)
    e.line(f"{end}:")


def _loop(e: EntryWriter, value: Value) -> None:
    head, end = e.label(f"loop.{value.name}"), e.label(f"loop.{value.name}.end")
    e.line(f"{head}:")
    e.line('  .pragma "nounroll";')  # The compiler has unrolled what is worth it.
    _nested(e, value.blocks[0], end)
    e.line(f"  bra.uni {head};")
    e.line(f"{end}:")
