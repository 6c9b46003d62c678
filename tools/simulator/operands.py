"""Resolves operands to register numbers and constants, checking their types."""

import re
import struct

from tools.simulator import native
from tools.simulator.errors import SimulationError
from tools.simulator.opcodes import width

INTEGER = re.compile(r"(-?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)U?")
FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
DECIMAL = re.compile(r"-?(\d+\.\d*([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
REGISTER_TYPE = re.compile(r"pred|[bus](8|16|32|64)|f(16|16x2|32|64)")
SINK = 0


def parse_integer(token: str) -> int:
    match = INTEGER.fullmatch(token)
    if not match:
        raise SimulationError(f"{token} is not an integer or a declared name")
    sign, digits = match.groups()
    value = int(sign + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    if abs(value) >= 1 << 64:
        raise SimulationError(f"{token} does not fit in 64 bits")
    return value


def literal_bits(token: str, kind: str) -> int:
    """The bits of a literal that is used with the type `kind`."""
    if FLOAT_BITS.fullmatch(token):
        bits = 4 * (len(token) - 2)
        if kind in (f"f{bits}", f"b{bits}"):
            return int(token[2:], 16)
        (value,) = struct.unpack(">f" if bits == 32 else ">d", bytes.fromhex(token[2:]))
    elif DECIMAL.fullmatch(token):
        value = float(token)
    else:
        value = parse_integer(token)
        if kind[0] != "f":
            return int(value != 0) if kind == "pred" else value % (1 << width(kind))
    if kind not in ("f32", "f64") or isinstance(value, int):
        raise SimulationError(f"the literal {token} cannot have the type .{kind}")
    return int.from_bytes(struct.pack(">f" if kind == "f32" else ">d", value), "big")


def _fits(declared: str, wanted: str) -> bool:
    kind = wanted.rstrip("+")
    if "pred" in (declared, kind):
        return declared == kind
    integers = declared[0] in "us" and kind[0] in "us"
    if not (declared == kind or "b" in (declared[0], kind[0]) or integers):
        return False
    return width(declared) == width(kind) or (wanted != kind and width(declared) > width(kind))


class Scope:
    """The names that one kernel can see. A register gets its number when it is first used."""

    def __init__(self, symbols: dict[str, tuple[int, int]]):
        self.symbols = dict(symbols)  # The space and address of each variable.
        self.register_names = list(native.SPECIALS)
        self.constants: dict[int, int] = {}
        self._types: dict[str, str] = dict.fromkeys(native.SPECIALS[1:], "u32")
        self._ranges: dict[str, tuple[str, int]] = {}
        self._numbers = {name: number for number, name in enumerate(native.SPECIALS)}
        self._hidden: list[list[tuple[str, str | None, int | None]]] = []
        self._fitting: set[tuple[str, str]] = set()
        self._literals: dict[tuple[str, str], int] = {}

    def enter(self) -> None:
        self._hidden.append([])

    def leave(self) -> None:
        for name, *outer in self._hidden.pop():
            for table, value in zip((self._types, self._numbers), outer, strict=True):
                table.pop(name, None)
                if value is not None:
                    table[name] = value

    def declare(self, kind: str, names: list[str]) -> None:
        if not REGISTER_TYPE.fullmatch(kind):
            raise SimulationError(f"unknown register type .{kind}")
        for name in names:
            if name.endswith(">") and not self._hidden:
                prefix, count = name[:-1].split("<")
                self._ranges[prefix] = kind, int(count)
                continue
            if self._hidden:
                self._hidden[-1].append(
                    (name, self._types.get(name), self._numbers.pop(name, None))
                )
            elif name in self._types:
                raise SimulationError(f"{name} is declared twice")
            self._types[name] = kind

    def type_of(self, name: str) -> str | None:
        """The type of a register, or None if `name` is not one."""
        if kind := self._types.get(name):
            return kind
        prefix = name.rstrip("0123456789")
        kind, count = self._ranges.get(prefix, (None, 0))
        if prefix == name or int(name[len(prefix) :]) >= count:
            return None
        self._types[name] = kind
        return kind

    def input(self, token: str, wanted: str) -> int:
        declared = self._types.get(token) or self.type_of(token)
        if declared is None:
            operand = self._literals.get((token, wanted))
            if operand is None:
                operand = self._literals[token, wanted] = self._literal(token, wanted.rstrip("+"))
            return operand
        if (declared, wanted) not in self._fitting:
            if not _fits(declared, wanted):
                raise SimulationError(f"{token} is .{declared}, not .{wanted.rstrip('+')}")
            self._fitting.add((declared, wanted))
        number = self._numbers.get(token)
        if number is None:
            number = self._numbers[token] = len(self.register_names)
            self.register_names.append(token)
        return number

    def output(self, token: str, wanted: str) -> int:
        if token == "_":
            return SINK
        number = self.input(token, wanted)
        if number < len(native.SPECIALS):
            raise SimulationError(f"{token} is not a register that can be written")
        return number

    def constant(self, bits: int) -> int:
        return ~self.constants.setdefault(bits, len(self.constants))

    def _literal(self, token: str, kind: str) -> int:
        if token in self.symbols:
            return self.constant(self.symbols[token][1])
        return self.constant(literal_bits(token, kind))
