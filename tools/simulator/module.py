"""Loaded modules, and launching their entries on the engine."""

import ctypes
from array import array
from collections import Counter

from tools.simulator import native
from tools.simulator.assembler import Kernel
from tools.simulator.errors import SimulationError
from tools.simulator.memory import POISON, Memory
from tools.simulator.parser import Parser, locate

MOST_SHARED_BYTES = 48 << 10


def _pointer(values: array) -> int:
    return values.buffer_info()[0]


class Module:
    """A parsed PTX module, whose variables live in `memory` until it is unloaded."""

    def __init__(self, ptx: str, memory: Memory):
        parser = Parser(ptx, memory)
        parser.parse()
        self.target: int = parser.target
        self.entries = {
            name: Entry(kernel, parser.text, memory) for name, kernel in parser.kernels.items()
        }
        self._memory = memory
        self._allocations = parser.allocations

    def unload(self) -> None:
        for entry in self.entries.values():
            entry.loaded = False
        while self._allocations:
            self._memory.free(self._allocations.pop())


class Entry:
    """A kernel that can be launched."""

    def __init__(self, kernel: Kernel, text: str, memory: Memory):
        self.name = kernel.name
        self.parameter_sizes = [size for _, size in kernel.parameters.values()]
        self.loaded = True
        self._kernel = kernel
        self._text = text
        self._memory = memory
        forms = [opcode.form for opcode in kernel.opcodes]
        self._forms = (native.Form * len(forms))(*forms)
        shared = [form for form in forms if form.space in (native.SHARED, native.GENERIC)]
        self._granule = min((form.size * form.count for form in shared), default=16)

    def launch(
        self,
        blocks: int,
        threads: int,
        parameters: list[bytes],
        seed: int = 0,
        shared_bytes: int = 0,
        resident: int = 4,
    ) -> Counter[str]:
        """Run the kernel, `resident` blocks at a time, in the order that `seed` decides.

        Returns how many lanes executed each opcode with their guard true.
        """
        self._check_launch(blocks, threads, parameters, shared_bytes, resident)
        kernel = self._kernel
        variables = kernel.shared_bounds[:]
        if shared_bytes:
            variables.extend((kernel.shared_end, kernel.shared_end + shared_bytes))
        packed = array("B", b"".join(parameters))
        counts = array("Q", bytes(8 * len(kernel.opcodes)))
        request = native.Request(
            forms=ctypes.addressof(self._forms),
            code=_pointer(kernel.code),
            constants=_pointer(kernel.constants),
            constant_count=len(kernel.constants),
            register_count=len(kernel.scope.register_names),
            parameters=_pointer(packed),
            variables=_pointer(variables),
            variable_count=len(variables) // 2,
            locals=_pointer(kernel.local_bounds),
            local_count=len(kernel.local_bounds) // 2,
            poison=POISON,
            counts=_pointer(counts),
            granule=self._granule,
            blocks=blocks,
            threads=threads,
            resident=resident,
            seed=seed,
        )
        self._run(request)
        executed: Counter[str] = Counter()
        for opcode, count in zip(kernel.opcodes, counts, strict=True):
            if count:
                executed[opcode.text] += count
        return executed

    def _run(self, request: native.Request) -> None:
        fault = native.Fault()
        with self._memory.lock:
            allocations = self._memory.bounds[:]
            request.allocations = _pointer(allocations)
            request.allocation_count = len(allocations) // 2
            outcome = native.library().run_launch(request, fault)
        if outcome == native.OUT_OF_MEMORY:
            raise MemoryError(f"no room for the registers of {self.name}")
        if outcome == native.FAULTED:
            raise SimulationError(self._explain(fault, request.seed))

    def _check_launch(self, blocks, threads, parameters, shared_bytes, resident) -> None:
        kernel = self._kernel
        sizes = [len(parameter) for parameter in parameters]
        shared = shared_bytes + sum(kernel.shared_bounds[1::2]) - sum(kernel.shared_bounds[::2])
        if not self.loaded:
            problem = "its module has been unloaded"
        elif sizes != self.parameter_sizes:
            problem = f"its parameters have {self.parameter_sizes} bytes, not {sizes}"
        elif not 0 < blocks < 1 << 31 or resident < 1:
            problem = f"{blocks} blocks, {resident} of them resident, is no grid"
        elif not 0 < threads <= kernel.most_threads:
            problem = f"a block has 1 to {kernel.most_threads} threads, not {threads}"
        elif kernel.required_threads not in (None, threads):
            problem = f".reqntid asks for {kernel.required_threads} threads, not {threads}"
        elif shared_bytes < 0 or shared > MOST_SHARED_BYTES:
            problem = f"a block has up to {MOST_SHARED_BYTES} bytes of shared memory, not {shared}"
        else:
            return
        raise SimulationError(f"cannot launch {self.name}: {problem}")

    def _explain(self, fault: native.Fault, seed: int) -> str:
        kernel = self._kernel
        message = fault.message.decode()
        if fault.operand != native.NONE:
            register = kernel.code[fault.pc * native.INSTRUCTION_WORDS + 4 + fault.operand]
            message += f": {kernel.scope.register_names[register]}"
        if fault.address:
            message += self._memory.describe(fault.address)
        message += f"\n  at {locate(self._text, kernel.positions[fault.pc])}"
        if fault.other_pc != native.NONE:
            message += f"\n  and {locate(self._text, kernel.positions[fault.other_pc])}"
        return (
            f"{message}\n  in {self.name}, block {fault.block}, thread {fault.thread}, seed {seed}"
        )
