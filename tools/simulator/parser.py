"""Reads the statements of a PTX module. Instructions go to `assembler`; variables into memory."""

import math
import re

import numpy as np

from tools.simulator import native
from tools.simulator.assembler import Kernel
from tools.simulator.errors import SimulationError
from tools.simulator.memory import Memory
from tools.simulator.opcodes import width
from tools.simulator.operands import literal_bits, parse_integer

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
SPACE = re.compile(r"[\s\0]*")
HEADER = re.compile(r"\.version\s+\d+\.\d+\s+\.target\s+sm_(\d+)[af]?\s+\.address_size\s+64\b")
ENTRY = re.compile(r"(?:\.visible\s+)?\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
TUNING = re.compile(
    r'\s*(?:\.(reqntid|maxntid|minnctapersm|maxnreg)\s([\d\s,]+)|\.pragma\s*"\w+";)'
)
DIRECTIVE = re.compile(r"[^;]*;")
STATEMENT = re.compile(
    r"\s*(?:(?P<label>[\w$]+)\s*:|(?:@(?P<guard>\S+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<rest>[^;]*);"
    r"|(?P<directive>\.[^;]*);|(?P<brace>[{}]))"
)
VARIABLE = re.compile(
    r"(?:\.(?P<linkage>visible|extern)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.(?P<kind>[bus](?:8|16|32|64)|f(?:32|64))\s+"
    r"(?:\.ptr\s+(?:\.global\s+)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^{}]*)\}?\s*)?"
)


def locate(text: str, position: int) -> str:
    """The number and text of the line at `position`."""
    start = text.rfind("\n", 0, position) + 1
    line = text[start : start + 200].partition("\n")[0]
    number = text.count("\n", 0, position) + 1
    return f"line {number}: {' '.join(line.split())}"


def _declaration(text: str) -> re.Match:
    match = VARIABLE.fullmatch(text.strip())
    if not match:
        raise SimulationError("unknown directive")
    return match


def _size(variable: re.Match) -> int:
    return width(variable["kind"]) // 8 * int(variable["count"] or 1)


class Parser:
    def __init__(self, ptx: str, memory: Memory):
        self.text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") or " ", ptx)
        self.target = 0
        self.kernels: dict[str, Kernel] = {}
        self.allocations: list[int] = []
        self._memory = memory
        self._symbols: dict[str, tuple[int, int]] = {}
        self._shared: list[re.Match] = []
        self._position = 0  # Of the statement being read.

    def parse(self) -> None:
        try:
            self._module()
        except SimulationError as error:
            for address in self.allocations:
                self._memory.free(address)
            position = SPACE.match(self.text, self._position).end()
            raise SimulationError(f"{error}\n  at {locate(self.text, position)}") from None

    def _match(self, pattern: re.Pattern) -> re.Match | None:
        self._position = SPACE.match(self.text, self._position).end()
        return pattern.match(self.text, self._position)

    def _module(self) -> None:
        header = self._match(HEADER)
        if not header:
            raise SimulationError("expected .version, .target and .address_size 64")
        self.target = int(header[1])
        self._position = header.end()
        while True:
            if entry := self._match(ENTRY):
                self._entry(entry)
            elif directive := self._match(DIRECTIVE):
                self._variable(_declaration(directive[0][:-1]))
                self._position = directive.end()
            elif self._position == len(self.text):
                return
            else:
                raise SimulationError("expected an entry or a variable")

    def _variable(self, variable: re.Match) -> None:
        if variable["space"] == "shared":
            self._shared.append(variable)
            return
        if variable["space"] == "local":
            raise SimulationError(f"{variable['name']} is local, so it belongs inside an entry")
        if variable["space"] == "param" or variable["linkage"] == "extern":
            raise SimulationError(f"{variable['name']} has no definition in this module")
        kind = variable["kind"]
        tokens = variable["values"].split(",") if variable["values"] else []
        values = [literal_bits(token.strip(), kind) for token in tokens]
        count = len(values) if variable["count"] == "" else int(variable["count"] or 1)
        if len(values) > count:
            raise SimulationError(f"{variable['name']} has too many initial values")
        dtype = np.dtype(f"uint{width(kind)}")
        address = self._memory.allocate(count * dtype.itemsize)
        self.allocations.append(address)
        contents = self._memory.array(address, dtype, count)
        contents[:] = 0
        contents[: len(values)] = np.array(values, dtype)
        self._symbols[variable["name"]] = native.GLOBAL, address

    def _entry(self, entry: re.Match) -> None:
        name, parameters, tuning = entry.groups()
        if name in self.kernels:
            raise SimulationError(f"the entry {name} is defined twice")
        kernel = self.kernels[name] = Kernel(name, self._symbols)
        for text in parameters.split(",") if parameters and parameters.strip() else []:
            parameter = _declaration(text)
            kernel.add_parameter(parameter["name"], _size(parameter))
        if unknown := TUNING.sub("", tuning).strip():
            raise SimulationError(f"unknown directive {unknown}")
        for directive, numbers in TUNING.findall(tuning):
            threads = math.prod(map(parse_integer, numbers.replace(",", " ").split()))
            if directive == "reqntid":
                kernel.required_threads = threads
            elif directive == "maxntid":
                kernel.most_threads = min(threads, kernel.most_threads)
        for variable in self._shared:
            _add_variable(kernel, variable)
        self._position = entry.end()
        self._body(kernel)

    def _body(self, kernel: Kernel) -> None:
        depth = 0
        while statement := STATEMENT.match(self.text, self._position):
            label, guard, opcode, rest, directive, brace = statement.groups()
            if opcode:
                kernel.add_instruction(statement.start("opcode"), guard, opcode, rest)
            elif label:
                kernel.add_label(label)
            elif directive:
                _directive(kernel, directive)
            elif brace == "{":
                depth += 1
                kernel.scope.enter()
            elif depth:
                depth -= 1
                kernel.scope.leave()
            else:
                kernel.finish(statement.start("brace"))
                self._position = statement.end()
                return
            self._position = statement.end()
        raise SimulationError("expected a statement")


def _add_variable(kernel: Kernel, variable: re.Match) -> None:
    if variable["space"] not in ("shared", "local") or variable["values"] is not None:
        raise SimulationError("unknown directive")
    alignment = int(variable["alignment"] or width(variable["kind"]) // 8)
    if variable["space"] == "local":
        kernel.add_local(variable["name"], _size(variable), alignment)
    elif variable["linkage"] == "extern":
        kernel.add_dynamic_shared(variable["name"])
    else:
        kernel.add_shared(variable["name"], _size(variable), alignment)


def _directive(kernel: Kernel, text: str) -> None:
    if registers := re.match(r"\.reg\s*\.(\w+)\s", text):
        kernel.scope.declare(registers[1], "".join(text[registers.end() :].split()).split(","))
    elif not re.fullmatch(r'\.pragma\s*"nounroll"\s*', text):
        _add_variable(kernel, _declaration(text))
