"""Encodes the instructions of one kernel as the array that the engine runs."""

import re
from array import array

from tools.simulator import native
from tools.simulator.errors import SimulationError
from tools.simulator.opcodes import Opcode, decode, decode_vector_move, width
from tools.simulator.operands import SINK, Scope, parse_integer

OPERAND = re.compile(r"\{[^}]*\}|[^,]+")
ADDRESS = re.compile(r"\[([^-+\]]+)(?:\+?(-?\w+))?\]")
# Variables are kept apart, and away from address zero, so that an overrun hits nothing.
GAP = 256
# Stands for the address of dynamic shared memory until every static variable has been placed.
DYNAMIC_SHARED = -1


class Kernel:
    """A kernel under construction; `finish` makes it ready to launch."""

    def __init__(self, name: str, symbols: dict[str, tuple[int, int]]):
        self.name = name
        self.scope = Scope(symbols)
        self.parameters: dict[str, tuple[int, int]] = {}  # Offset and size.
        self.required_threads: int | None = None
        self.most_threads = 1024
        self.shared_bounds = array("Q")
        self.local_bounds = array("Q")
        self.opcodes: list[Opcode] = []
        self.code = array("i")
        self.constants = array("Q")
        self.positions: list[int] = []  # Of each instruction in the module's text.
        self._forms: dict[str | tuple, tuple[int, Opcode, bool]] = {}
        self._labels: dict[str, int] = {}
        self._branches: list[tuple[int, str]] = []
        self._offset = self._flag = 0  # Of the instruction being encoded.

    @property
    def shared_end(self) -> int:
        """Where the next shared variable, or else dynamic shared memory, starts."""
        return _next_free(self.shared_bounds)

    def add_parameter(self, name: str, size: int) -> None:
        offset = sum(next(reversed(self.parameters.values()), (0, 0)))
        self.parameters[name] = offset, size

    def add_shared(self, name: str, size: int, alignment: int) -> None:
        self.scope.symbols[name] = native.SHARED, _place(self.shared_bounds, size, alignment)

    def add_local(self, name: str, size: int, alignment: int) -> None:
        self.scope.symbols[name] = native.LOCAL, _place(self.local_bounds, size, alignment)

    def add_dynamic_shared(self, name: str) -> None:
        self.scope.symbols[name] = native.SHARED, DYNAMIC_SHARED

    def add_label(self, name: str) -> None:
        if name in self._labels:
            raise SimulationError(f"the label {name} is defined twice")
        self._labels[name] = len(self.positions)

    def add_instruction(self, position: int, guard: str | None, text: str, arguments: str) -> None:
        arguments = "".join(arguments.split())
        if "{" in arguments:
            tokens = OPERAND.findall(arguments)
            key = _vector_move(text, tokens) if text.startswith("mov") else text
        else:
            tokens = arguments.split(",") if arguments else []
            key = text
        form, opcode, plain = self._forms.get(key) or self._add_form(key)
        outputs, inputs, scope = opcode.outputs, opcode.inputs, self.scope
        if len(tokens) != len(outputs) + len(inputs):
            raise SimulationError(f"{text} takes {len(outputs) + len(inputs)} operands")
        self._offset = self._flag = 0
        if plain:
            operands = [scope.output(tokens[0], outputs[0]), *map(scope.input, tokens[1:], inputs)]
        else:
            operands = []
            for index, (token, word) in enumerate(zip(tokens, outputs + inputs, strict=True)):
                resolve = scope.output if index < len(outputs) else scope.input
                operands += self._encode(token, word, resolve, opcode.form)
        self.code.extend((form, self._guard(guard), self._offset, self._flag, *operands))
        self.code.frombytes(bytes(4 * (native.OPERANDS - len(operands))))
        self.positions.append(position)

    def finish(self, position: int) -> None:
        self.add_instruction(position, None, "ret", "")
        self.constants.extend(
            self.shared_end if bits == DYNAMIC_SHARED else bits for bits in self.scope.constants
        )
        for index, label in self._branches:
            if label not in self._labels:
                raise SimulationError(f"{self.name} branches to the undefined label {label}")
            self.code[index * native.INSTRUCTION_WORDS + 2] = self._labels[label]

    def _add_form(self, key: str | tuple) -> tuple[int, Opcode, bool]:
        opcode = decode(key) if isinstance(key, str) else decode_vector_move(*key)
        words = " ".join(opcode.outputs + opcode.inputs)
        plain = len(opcode.outputs) == 1 and not re.search(r"[*|!]|address|parameter", words)
        self._forms[key] = len(self.opcodes), opcode, plain
        self.opcodes.append(opcode)
        return self._forms[key]

    def _guard(self, guard: str | None) -> int:
        if guard is None:
            return native.NONE
        return 2 * self.scope.output(guard.removeprefix("!"), "pred") + guard.startswith("!")

    def _encode(self, token: str, word: str, resolve, form: native.Form) -> list[int]:
        if word == "address":
            return [self._address(token, form)]
        if word == "parameter":
            self._offset = self._parameter(token, form.size * form.count)
            return []
        if word == "label":
            self._branches.append((len(self.positions), token))
            return []
        if word == "barrier":
            # The number has no further effect, since a block must meet at one instruction.
            if not token.isdigit() or int(token) > 15:
                raise SimulationError(f"a barrier is a literal from 0 to 15, not {token}")
            return []
        if word == "!pred":
            self._flag = token.startswith("!")
            return [resolve(token.removeprefix("!"), "pred")]
        if word == "b32|pred":
            value, _, predicate = token.partition("|")
            return [resolve(value, "b32"), resolve(predicate, "pred") if predicate else SINK]
        kind, _, count = word.partition("*")
        parts = token[1:-1].split(",") if token.startswith("{") else [token]
        if len(parts) != int(count or 1):
            raise SimulationError(f"{token} should have {count or 1} elements")
        return [resolve(part, kind) for part in parts]

    def _address(self, token: str, form: native.Form) -> int:
        base, self._offset = _split_address(token)
        if base in self.scope.symbols:
            space, address = self.scope.symbols[base]
            if space != (native.GLOBAL if form.space == native.GENERIC else form.space):
                raise SimulationError(f"{base} is in another state space")
            return self.scope.constant(address)
        windowed = form.space in (native.SHARED, native.LOCAL)
        self._flag = windowed and width(self.scope.type_of(base) or "u64") == 32
        return self.scope.input(base, "u32" if self._flag else "u64")

    def _parameter(self, token: str, size: int) -> int:
        name, offset = _split_address(token)
        if name not in self.parameters:
            raise SimulationError(f"{name} is not a parameter of {self.name}")
        start, available = self.parameters[name]
        if not 0 <= offset <= available - size:
            raise SimulationError(f"out-of-bounds access to {name}, which has {available} bytes")
        if offset % size:
            raise SimulationError(f"misaligned access to {name}")
        return start + offset


def _next_free(bounds: array) -> int:
    end = bounds[-1] if bounds else 0
    return end + GAP + -end % GAP


def _place(bounds: array, size: int, alignment: int) -> int:
    """Add a variable, with no more alignment than it asks for, and return its address."""
    free = _next_free(bounds)
    start = free + -free % (2 * alignment) + alignment
    bounds.extend((start, start + size))
    return start


def _vector_move(text: str, tokens: list[str]) -> tuple[str, int, bool]:
    packs = not tokens[0].startswith("{")
    return text, tokens[-1 if packs else 0].count(",") + 1, packs


def _split_address(token: str) -> tuple[str, int]:
    match = ADDRESS.fullmatch(token)
    if not match:
        raise SimulationError(f"{token} is not an address")
    offset = parse_integer(match[2]) if match[2] else 0
    if not -(1 << 31) <= offset < 1 << 31:
        raise SimulationError(f"the offset in {token} does not fit in 32 bits")
    return match[1], offset
