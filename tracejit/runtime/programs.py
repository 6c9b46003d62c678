"""A fusion's kernel, and which of its scalars are compiled in."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from importlib import import_module

from tracejit.compiler.lower import lower
from tracejit.compiler.terms import Fusion
from tracejit.ir import graph as g
from tracejit.ir.kernel import Kernel, Parameter, Role
from tracejit.runtime.device import Device

# After this many kernels for one fusion, every scalar is an argument, and there are no more.
_MOST_VERSIONS = 6


def source_of(kernel: Kernel) -> str:
    generator = "codegen_ptx" if kernel.target.gpu else "codegen_llvm"
    return import_module(f"tracejit.{generator}.module").emit_module(kernel)


class Program:
    """A loaded kernel. It keeps what a launch needs, and lets the instructions go."""

    def __init__(self, device: Device, fusion: Fusion, constants: dict[int, bytes]) -> None:
        started = time.perf_counter()
        kernel = lower(fusion, constants, device.target())
        self.source = source_of(kernel)
        generated = time.perf_counter()
        self.executable = device.load(kernel, self.source)
        # Milliseconds, until a launch reports them.
        self.times: tuple[float, float] | None = (
            1e3 * (generated - started),
            1e3 * (time.perf_counter() - generated),
        )
        self.hash = hashlib.blake2b(self.source.encode(), digest_size=16).hexdigest()
        self.constants = constants
        self.parameters = {role: _with_role(kernel, role) for role in Role}
        self.tasks = [stage.tasks for stage in kernel.stages]
        self.workers = kernel.workers


def _with_role(kernel: Kernel, role: Role) -> list[Parameter]:
    return [parameter for parameter in kernel.parameters if parameter.role is role]


class Family:
    """The kernels of one fusion. Only the newest is kept, as it can do all that the others did."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self._newest: Program | None = None
        self._versions = 0

    def constants(self, scalars: Mapping[int, bytes]) -> dict[int, bytes]:
        """The scalar terms that have only ever had their present values."""
        if self._newest is None:
            terms = self.fusion.terms
            return {
                term: data for term, data in scalars.items() if terms[term].op is not g.ARGUMENT
            }
        known = self._newest.constants
        steady = {term: data for term, data in known.items() if scalars[term] == data}
        return steady if steady == known or self._versions < _MOST_VERSIONS - 1 else {}

    def program(self, device: Device, scalars: Mapping[int, bytes]) -> Program:
        constants = self.constants(scalars)
        if self._newest is None or constants != self._newest.constants:
            self._newest = Program(device, self.fusion, constants)
            self._versions += 1
        return self._newest
