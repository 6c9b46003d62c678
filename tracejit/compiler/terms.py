"""Graphs as the compiler sees them: hashable, and free of sizes, scalars and buffers.

Whatever is not in here cannot affect a plan or a kernel, which is what makes caching them sound.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tracejit.ir import graph as g
from tracejit.ir.dtypes import DType
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode

# From this many elements on, an array is not stored just to save a little arithmetic.
LARGE = 2**27
# From this many elements on, an index into an array needs 64 bits, and a name alone never
# gets the array stored.
HUGE = 2**31


class Term(NamedTuple):
    op: Op
    dtype: DType
    operands: tuple[int, ...]  # Positions in the same list of terms.
    single: bool  # It has exactly one element.
    attribute: Any = None  # One of the four classes below.

    @property
    def is_indexed(self) -> bool:
        """Whether the term reaches its first operand anywhere, and not lane by lane."""
        if self.op is g.REDUCE:
            return bool(self.attribute.short)
        return self.op in (g.GATHER, g.VIEW) or self.op in g.EFFECTS


class Viewing(NamedTuple):
    """The attribute of a view."""

    contiguous: bool
    sparse: bool  # It has far fewer elements than its source.


class Reading(NamedTuple):
    """The attribute of a gather."""

    checked: bool
    huge: bool
    sparse: bool


class Writing(NamedTuple):
    """The attribute of an effect."""

    checked: bool
    huge: bool
    combine: Op | None
    mode: ReduceMode  # Never `Auto`.
    prefetches: bool
    in_place: bool = False  # Set by the scheduler: the target's buffer becomes the result's.


class Folding(NamedTuple):
    """The attribute of a reduction or scan."""

    op: Op
    counter: DType  # Wide enough for an index into the input.
    blocked: bool
    short: bool  # A reduction whose blocks are too short to fill packets.
    exclusive: bool
    reverse: bool


class Graph(NamedTuple):
    """What one evaluation has to compute. Terms are in no particular order."""

    terms: list[Term]
    # For each term, where the launch's list of sizes has its element count, and then the lane
    # count of an effect, the block size of a fold, or the offset and stride of a view.
    sizes: list[tuple[int, ...]]
    roots: list[int]
    accesses: tuple[int, ...]  # Gathers and effects in program order, where that matters.
    named: frozenset[int]  # Visible from outside the graph, as far as it matters.
    again: frozenset[int]  # An earlier evaluation computed these too, and did not keep them.
    large: frozenset[int]  # Positions in the list of sizes.
    huge: frozenset[int]


class Fusion(NamedTuple):
    """What one kernel computes. Operands come before their users; inputs are `BUFFER` terms."""

    terms: tuple[Term, ...]
    outputs: tuple[int, ...]
    single: bool  # It runs on one lane.

    def chain(self, position: int) -> list[int]:
        """The scatters to one target that end at a term, first to last, or just that term."""
        chain, terms = [position], self.terms
        while (
            terms[chain[0]].op is g.SCATTER and terms[terms[chain[0]].operands[0]].op is g.SCATTER
        ):
            chain.insert(0, terms[chain[0]].operands[0])
        return chain
