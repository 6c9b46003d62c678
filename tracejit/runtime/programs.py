"""A fusion's kernel, and which of its scalars are compiled in."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence

from tracejit.compiler.lower import lower
from tracejit.compiler.terms import Fusion
from tracejit.ir import graph as g
from tracejit.ir.kernel import Kernel, Parameter, Role, Target
from tracejit.runtime import timing
from tracejit.runtime.device import Device, Executable
from tracejit.runtime.lines import at, user_location

Uses = Sequence[Mapping[int, bytes]]  # For each launch, the values of the scalar terms.

# After this many kernels for one fusion, every scalar is an argument, and there are no more.
_MOST_VERSIONS = 6
_INPUTS = {
    g.BUFFER: "in memory",
    g.LITERAL: "a literal",
    g.ARGUMENT: "opaque",
    g.UNDEFINED: "undefined",
    g.IOTA: "a range",
}


def source_of(kernel: Kernel) -> str:
    if kernel.target.gpu:
        from tracejit.codegen_ptx.module import emit_module
    else:
        from tracejit.codegen_llvm.module import emit_module
    return emit_module(kernel)


class Program:
    """A kernel. It keeps what a launch needs, and lets the instructions go."""

    executable: Executable

    def __init__(self, kernel: Kernel, source: str, constants: dict[int, bytes], reason: str):
        self.source, self.constants = source, constants
        self.reason = reason  # Why it had to be made.
        # The milliseconds of writing and of compiling it, until a launch reports them.
        self.times: tuple[float, float] | None = None
        self.hash = hashlib.blake2b(source.encode(), digest_size=16).hexdigest()
        self.parameters = {role: _with_role(kernel, role) for role in Role}
        self.tasks = [stage.tasks for stage in kernel.stages]
        self.workers = kernel.workers


def _with_role(kernel: Kernel, role: Role) -> list[Parameter]:
    return [parameter for parameter in kernel.parameters if parameter.role is role]


class Variants:
    """The kernels of one fusion. Only the newest is kept, as it can do all that the others did."""

    def __init__(self, fusion: Fusion, relative: Variants | None) -> None:
        """A `relative` has the same `outline`, and tells users why this one had to be compiled."""
        self.fusion = fusion
        self._novelty = _difference(relative.fusion, fusion) if relative else "new operations"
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

    def serves(self, scalars: Mapping[int, bytes]) -> bool:
        """Whether the newest program has these values for all scalars that it has compiled in."""
        newest = self._newest
        return newest is not None and all(scalars[x] == y for x, y in newest.constants.items())

    def program(self, device: Device, scalars: Mapping[int, bytes]) -> Program:
        if not self.serves(scalars):
            build(device, {self: [scalars]})
        assert self._newest is not None
        return self._newest

    def draft(self, target: Target, uses: Uses) -> tuple[Kernel, Program]:
        """A kernel and its program that serve all these uses. It has yet to be loaded."""
        constants, *others = map(self.constants, uses)
        for other in others:
            constants = {x: data for x, data in constants.items() if other.get(x) == data}
        kernel = lower(self.fusion, constants, target)
        reason = self._reason(next(x for x in uses if not self.serves(x)))
        return kernel, Program(kernel, source_of(kernel), constants, reason)

    def adopt(self, program: Program) -> None:
        self._newest = program
        self._versions += 1

    def _reason(self, scalars: Mapping[int, bytes]) -> str:
        if self._newest is None:
            return self._novelty
        term, before = next(x for x in self._newest.constants.items() if scalars[x[0]] != x[1])
        dtype = self.fusion.terms[term].dtype
        old, new = (dtype.numpy.type(dtype.decode(x)) for x in (before, scalars[term]))
        return f"a Python scalar changed from {old!s} to {new!s}, and is an argument from now on"


@timing.phase("compiling")
def build(device: Device, wanted: Mapping[Variants, Uses]) -> None:
    """Compiles a new program for each fusion, side by side where the device can."""
    programs, written, started = [], [], time.perf_counter()

    def drafts() -> Iterator[tuple[Kernel, str]]:
        for variants, uses in wanted.items():
            begun = time.perf_counter()
            kernel, program = variants.draft(device.target(), uses)
            programs.append(program)
            written.append(time.perf_counter() - begun)
            yield kernel, program.source

    executables = device.load(drafts(), len(wanted))
    rest = (time.perf_counter() - started - sum(written)) / sum(len(x.source) for x in programs)
    for variants, program, executable, own in zip(
        wanted, programs, executables, written, strict=True
    ):
        program.executable = executable
        program.times = 1e3 * own, 1e3 * rest * len(program.source)
        variants.adopt(program)
        if (watch := timing.stopwatch()) is not None:
            watch.compilations.append((at(user_location()), program.reason))


def outline(fusion: Fusion) -> int:
    """Equal for fusions that a user would take for the same computation."""
    return hash(tuple([(t.op, t.operands) if t.operands else None for t in fusion.terms]))


def _difference(earlier: Fusion, fusion: Fusion) -> str:
    for a, b in zip(earlier.terms, fusion.terms, strict=False):
        if a.dtype is not b.dtype:
            return f"the same operations, on {b.dtype} where there was {a.dtype}"
        if a.op is not b.op:
            return f"the same operations, on an input that is now {_INPUTS.get(b.op, b.op)}"
        if a.single != b.single:
            return "the same operations, but a size has become 1, or is so no longer"
    if earlier.outputs != fusion.outputs:
        return "the same operations, with other results to store"
    if any(a.line != b.line for a, b in zip(earlier.terms, fusion.terms, strict=False)):
        return "the same operations, with other source lines"
    return "the same operations, with another strategy for these sizes, modes or flags"
