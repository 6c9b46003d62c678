"""How PTX spells types and constants, and `EntryWriter`, which collects one entry's text.

Registers have 32 or 64 bits, or are predicates. A narrower integer is kept extended to 32 bits as
its sign says, and a float16 is kept as a uint16.
"""

from __future__ import annotations

import textwrap
from collections import ChainMap, defaultdict
from collections.abc import Callable

from tracejit.codegen_ptx.machines import capability_of
from tracejit.ir import kernel as k
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT16, DType, Number
from tracejit.ir.kernel import Kernel, Value
from tracejit.ir.ops import Op
from tracejit.ir.printer import Names

EVERY_LANE = "0xffffffff"
# With more parameters than this, they are in device memory, and the only one is their address.
MOST_PARAMETERS = 512
# Registers that PTX has already, and that ours could be named like.
_RESERVED = ("clock", "gridid", "laneid", "smid", "tid", "warpid")

SPACES = {k.SHARED: "shared", k.PRIVATE: "local"}  # All other memory is global.

Rule = Callable[..., None]  # (entry, value, its register, *operands)
RULES: dict[Op, Rule] = {}


def bits(dtype: DType) -> str:
    """The untyped name of the register that holds a value."""
    return "pred" if dtype is BOOL else "b64" if dtype.bits == 64 else "b32"


def register(dtype: DType) -> str:
    """The type with which a value's register is declared."""
    return f"f{dtype.bits}" if dtype in (FLOAT32, FLOAT64) else bits(dtype)


def exact(dtype: DType) -> str:
    """The type at its own width, as memory has it."""
    dtype = UINT16 if dtype is FLOAT16 else dtype
    return f"{'f' if dtype.is_float else 's' if dtype.is_signed else 'u'}{dtype.bits}"


def extended(dtype: DType) -> str:
    """The type at its register's width, as arithmetic has it."""
    return exact(dtype)[0] + bits(dtype)[1:]


def constant(dtype: DType, data: bytes) -> str:
    if dtype in (FLOAT32, FLOAT64):
        prefix = "0f" if dtype is FLOAT32 else "0d"
        return f"{prefix}{dtype.unsigned.decode(data):0{2 * dtype.size}X}"
    number = int((UINT16 if dtype is FLOAT16 else dtype).decode(data))
    return str(number) if abs(number) < 2**31 else f"0x{number % 2 ** int(bits(dtype)[1:]):X}"


def identifier(name: str) -> str:
    return name.replace(".", "_")


def rule(*operations: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def base_of(pointer: Value) -> Value:
    """The parameter or the memory that a pointer is derived from."""
    while pointer.op in (k.OFFSET, k.RETYPE):
        pointer = pointer.operands[0]
    return pointer


def parameter_names(kernel: Kernel) -> list[str]:
    names = Names("_")
    return ["param_" + names.fresh(identifier(p.name)) for p in kernel.parameters]


class EntryWriter:
    """The lines, registers and operands of one entry while it is being written."""

    def __init__(self, kernel: Kernel, body: list[Value], tables: dict[str, str]) -> None:
        self.capability = capability_of(kernel.target)
        self.may_misorder = kernel.target.may_misorder
        self.tables = tables  # What the module must declare, by symbol.
        self.texts: dict[Value, str] = {}
        self.addresses: ChainMap[tuple[Value, Value, bool], str] = ChainMap()  # Those in scope.
        self.absorbed: set[Value] = set()  # See `memory.absorbed`.
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.indent = "    "
        self._names = Names("_")
        self._parameters = parameter_names(kernel)
        self._registers: dict[str, list[str]] = {}
        self._shared: list[str] = []
        self._once: dict[str, str] = {}
        instructions = list(k.instructions(body))
        self.users: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in instructions:
            for operand in value.operands:
                self.users[operand].append(value)
        writes = (value for value in instructions if value.op in k.EFFECTS and value.operands)
        self.written = {base_of(value.operands[0]) for value in writes}
        for name in _RESERVED:
            self._names.fresh(name)

    def declarations(self) -> list[str]:
        lines = self._shared[:]
        for kind, names in sorted(self._registers.items()):
            for piece in textwrap.wrap(", ".join(names), 84):
                lines.append(f"    .reg .{kind} {piece.rstrip(',')};")
        return lines

    def register(self, stem: str, kind: str) -> str:
        name = "%" + self._names.fresh(identifier(stem))
        self._registers.setdefault(kind, []).append(name)
        return name

    def register_for(self, value: Value) -> str:
        kind = "b64" if value.kind is k.POINTER else register(value.dtype)
        return self.register(value.name or value.op.name, kind)

    def label(self, stem: str) -> str:
        return "$" + self._names.fresh(identifier(stem))

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def emit(self, instruction: str, *operands: str, guard: str | None = None) -> None:
        prefix = f"@{guard} " if guard else ""
        self.line(f"{prefix}{instruction} {', '.join(operands)}".rstrip() + ";")

    def step(self, stem: str, kind: str, instruction: str, *operands: str) -> str:
        """Writes an intermediate instruction of a rule, and gives its new register."""
        name = self.register(stem, kind)
        self.emit(instruction, name, *operands)
        return name

    def at_start(self, stem: str, kind: str, instruction: str, *operands: str) -> str:
        """Like `step`, but only once, and where the whole entry can see it."""
        key = f"{instruction} {{}}, {', '.join(operands)};"
        if key not in self._once:
            self._once[key] = self.register(stem, kind)
            self.prologue.append("    " + key.format(self._once[key]))
        return self._once[key]

    def number(self, dtype: DType, number: Number) -> str:
        return constant(dtype, dtype.encode(number))

    def in_register(self, text: str, dtype: DType) -> str:
        """An operand as a register, for the places where PTX takes no constant."""
        kind = register(dtype)
        return text if text[0] == "%" else self.at_start("constant", kind, f"mov.{kind}", text)

    def lane(self) -> str:
        return self.at_start("lane", "b32", "mov.u32", "%laneid")

    def operand(self, value: Value) -> str:
        """The text of a value. A leaf is defined when it is first asked for."""
        if value not in self.texts:
            self.texts[value] = self._leaf(value)
        return self.texts[value]

    def _leaf(self, value: Value) -> str:
        if value.op is k.CONSTANT:
            text = constant(value.dtype, value.attribute)
            return self.in_register(text, BOOL) if value.dtype is BOOL else text
        if value.op is k.PARAMETER:
            return self._parameter(value)
        if value.op is k.LANE:
            return self.lane()
        if value.op is k.TASK:
            block = self.at_start("block_number", "b32", "mov.u32", "%ctaid.x")
            return self.at_start("task", "b64", "cvt.u64.u32", block)
        if value.op is k.WARP:
            thread = self.at_start("thread_number", "b32", "mov.u32", "%tid.x")
            own = self.at_start("own_warp", "b32", "shr.u32", thread, "5")
            # Only the shuffle shows the assembler that the lanes agree, and so never diverge.
            return self.at_start("warp", "b32", "shfl.sync.idx.b32", own, "0", "31", EVERY_LANE)
        symbol = identifier(value.name)
        if value.op in SPACES:
            self._shared.append(
                f"    .{SPACES[value.op]} .align 16 .b8 {symbol}[{value.attribute}];"
            )
        else:
            symbol = self._table(value, symbol)
        return self.at_start(value.name, "b64", "mov.u64", symbol)

    def _parameter(self, value: Value) -> str:
        is_pointer = value.kind is k.POINTER
        kind = "b64" if is_pointer else register(value.dtype)
        stored = "u64" if is_pointer else exact(value.dtype)
        if len(self._parameters) <= MOST_PARAMETERS:
            load, address = f"ld.param.{stored}", self._parameters[value.attribute]
        else:
            table = self.at_start("parameters", "b64", "ld.param.u64", "[param_table]")
            load, address = f"ld.global.nc.{stored}", f"{table}+{8 * value.attribute}"
        return self.at_start(value.name, kind, load, f"[{address}]")

    def _table(self, value: Value, symbol: str) -> str:
        dtype, data = value.dtype, value.attribute
        pieces = [data[start : start + dtype.size] for start in range(0, len(data), dtype.size)]
        numbers = ", ".join(constant(dtype, piece) for piece in pieces)
        body = "\n    ".join([f"[{len(pieces)}] = {{", *textwrap.wrap(numbers, 92)]) + "\n};"
        while True:
            text = f".global .align 8 .{exact(dtype)} {symbol}{body}"
            if self.tables.setdefault(symbol, text) == text:
                return symbol
            symbol += "_"
