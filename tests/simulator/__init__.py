"""A warp-accurate PTX simulator, for testing generated code without a GPU.

`parser` turns PTX into instruction arrays, with `opcodes` and `operands`; `module` launches them
on the C++ interpreter in `engine/`, which `native` builds on first use. A seed fixes the order of
blocks, warps, divergent lanes and conflicting accesses. Whatever the ISA leaves undefined and the
simulator can see raises `SimulationError`, and so does every opcode that it does not know.

It cannot show:
- weak memory ordering, torn vector accesses or too narrow a scope. Memory is sequentially
  consistent, except that a weak global load which a warp keeps repeating goes stale;
- races in global memory, other than by their effect on the result;
- synchronisation through shared memory: only barriers order accesses to it;
- the fusing of a `mul` and an `add` that lack `.rn`; they always round separately;
- whether the assembler accepts a module for its target, or how fast a kernel is.
"""

from tests.simulator.errors import SimulationError
from tests.simulator.memory import Memory
from tests.simulator.module import Entry, Module

__all__ = ["Entry", "Memory", "Module", "SimulationError"]
