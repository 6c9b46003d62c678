"""Graphs as the compiler sees them: hashable, and free of sizes, scalars and buffers.

Whatever is not in here cannot affect a plan or a kernel, which is what makes caching them sound.
Start at `Term`. A `Graph` is the scheduler's input, and a `Fusion` is one kernel's part of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from tracejit.ir import graph as g
from tracejit.ir.dtypes import DType
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode

# From this many elements on, an array is not stored just to save a little arithmetic.
LARGE = 2**27
# From this many elements on, an index into an array needs 64 bits, and the array is never stored
# just because the user still holds it.
HUGE = 2**31
LONG_GRAPH = 400  # Terms. Only such a graph may be split to spare the compiler.
SMALL = 2**13  # Arrays of up to so many elements are then stored freely.
LOOP_COST = 1024  # What a loop adds to the cost of its body: too much ever to repeat.
PLAIN_STRIDES = (-1, 0, 1, 2)  # Reversed, broadcast, contiguous, and one part of complex numbers.
LONGEST_CHAIN = 64  # Scatters to one target in one kernel; more repeat that kernel.
LONGEST_RUN = 16  # Packets. A float sum over this many is about as accurate as a pairwise one.
TILE_SIDE = 64  # Of the result of a GPU's matrix product, for one task.
# The block length from which a reduction gives a block all lanes, by whether it is on a GPU.
SHORT_BLOCK = {False: 129, True: 33}


class Output(Enum):
    """What a kernel does to produce a stored term."""

    STORE = auto()
    REDUCE = auto()
    ROW_REDUCE = auto()
    SHORT_REDUCE = auto()
    COLUMN_REDUCE = auto()
    TALL_COLUMN_REDUCE = auto()
    DOT = auto()
    MATMUL = auto()
    NEST = auto()
    SCAN = auto()
    COLUMN_SCAN = auto()
    INTERLEAVE = auto()
    COMPRESS = auto()
    PLAIN_SCATTER = auto()
    ATOMIC_SCATTER = auto()
    SCATTER_TO_COPIES = auto()  # `ReduceMode.Expand`: one for each thread, or bins for each block.
    DETERMINISTIC_SCATTER = auto()
    FETCH = auto()
    UPDATE = auto()  # Of a target, by the statements of a region.


_OUTPUTS = {
    g.REDUCE: Output.REDUCE,
    g.SCAN: Output.SCAN,
    g.DOT: Output.DOT,
    g.MATMUL: Output.MATMUL,
    g.NEST: Output.NEST,
    g.COMPRESS: Output.COMPRESS,
    g.INTERLEAVE: Output.INTERLEAVE,
}
_SCATTERS = {
    ReduceMode.NoConflicts: Output.PLAIN_SCATTER,
    ReduceMode.Direct: Output.ATOMIC_SCATTER,
    ReduceMode.Local: Output.ATOMIC_SCATTER,
    ReduceMode.Expand: Output.SCATTER_TO_COPIES,
}


class Term(NamedTuple):
    """A graph node as plain data."""

    op: Op
    dtype: DType
    operands: tuple[int, ...]  # Positions in the same list of terms.
    single: bool  # It has exactly one element.
    attribute: Any = None  # One of the classes below, or which result or row it is.
    line: g.Location | None = None  # Where it was traced, if `JitFlag.Debug` was on.

    @property
    def indexed(self) -> int:
        """How many of the first operands are read at arbitrary indices, and not elementwise."""
        if self.op in (g.REDUCE, g.SCAN):
            return int(self.attribute.short or self.attribute.columns)
        if self.op is g.REGION:
            return self.attribute.indexed
        if self.op is g.MATVEC:
            return 2
        if self.op in (g.DOT, g.MATMUL, g.CALL, g.NEST):
            return len(self.operands)
        return int(self.op in (g.GATHER, g.VIEW, g.ROLL, g.MEMORY) or self.op in g.EFFECTS)

    @property
    def cost(self) -> int:
        """The work for one element, in the units of `Op.cost`."""
        if self.op is g.MATVEC:
            return self.attribute.rows * self.attribute.columns
        if self.is_outer:
            return self.attribute.outer * (len(self.operands) - 3 - self.attribute.outer)
        return self.attribute.cost if self.op is g.REGION else self.op.cost

    @property
    def is_outer(self) -> bool:
        """Whether it is a scatter that adds outer products. See `Access.outer`."""
        return self.op is g.SCATTER and self.attribute.outer > 0

    @property
    def row_length(self) -> int:
        """How many elements each index of a gather or an effect stands for."""
        if self.op is g.GATHER:
            return self.attribute.row_length
        return len(self.operands) - 3 if self.op is g.SCATTER and not self.is_outer else 1

    @property
    def output(self) -> Output:
        """The kind of sink that stores this term."""
        if self.op in g.EFFECTS and self.attribute.deterministic and self.attribute.combine:
            return Output.DETERMINISTIC_SCATTER
        if self.op is g.UPDATED:
            expands = self.attribute.mode is ReduceMode.Expand
            return Output.SCATTER_TO_COPIES if expands else Output.UPDATE
        if self.op in g.EFFECTS:
            return _SCATTERS[self.attribute.mode] if self.op is g.SCATTER else Output.FETCH
        if self.op is g.REDUCE and self.attribute.tall:
            return Output.TALL_COLUMN_REDUCE
        if self.op in (g.REDUCE, g.SCAN) and self.attribute.columns:
            return Output.COLUMN_REDUCE if self.op is g.REDUCE else Output.COLUMN_SCAN
        if self.op is g.REDUCE and self.attribute.blocked:
            return Output.SHORT_REDUCE if self.attribute.short else Output.ROW_REDUCE
        return _OUTPUTS.get(self.op, Output.STORE)


class ViewAttributes(NamedTuple):
    """The attribute of a view."""

    rank: int
    stride: int | None  # The last one, if it is among the `PLAIN_STRIDES`.
    huge: bool
    sparse: bool  # It has far fewer elements than its source.
    repeats: bool  # It has some element of its source several times.
    crosses: int | None  # If its last axis is strided, an outer axis that is nearly contiguous.
    is_transpose: bool  # It is the transpose of a matrix with contiguous rows.
    narrow: bool  # It is a broadcast whose packets each read within one packet of the source.
    is_long: bool  # Its last axis has many packets' worth of elements.
    has_runs: bool  # Its rows are best visited one by one. See `cpu.runs`.
    is_tall: bool = False  # It `crosses`, and the axes up to that one are long enough for a warp.
    like: int | None = None  # Set by the scheduler: the fusion's first view of the same extents.


class RollAttributes(NamedTuple):
    """The attribute of a roll. The fields are as for a view."""

    rank: int
    huge: bool
    is_long: bool
    has_runs: bool


class GatherAttributes(NamedTuple):
    """The attribute of a gather.

    It is `checked` if bad indices are reported, `huge` if they need 64 bits, and `sparse` if it has
    far fewer elements than its source. `Access` describes the other fields.
    """

    checked: bool
    huge: bool
    wraps: bool
    sparse: bool
    row_length: int
    column: int


class ScatterAttributes(NamedTuple):
    """The attribute of an effect. The first fields are as for a gather."""

    checked: bool
    huge: bool
    wraps: bool
    combine: Op | None
    mode: ReduceMode  # Never `Auto`.
    prefetches: bool  # Private copies of the target are too large for a core's cache.
    bin_bytes: int = 0  # The shared memory that `Expand` takes on a GPU.
    ordered: bool = False
    affine: bool = False  # Its index is a view of the target's own indices, so none is bad.
    slot: int = 0  # Which of a region's targets it is.
    # It has so many updates that a CPU can afford padded or further copies of the target.
    dense: bool = False
    narrow: bool = False  # These three are as in `Access`.
    outer: int = 0
    deterministic: bool = False
    # The scheduler sets these two.
    in_place: bool = False  # The target's buffer becomes the result's.
    like: int | None = None  # If it is dense, the fusion's first such effect of the same size.

    @property
    def strategy(self) -> tuple[object, ...]:
        """Scatters that agree in this can be run by one sink."""
        return self.combine, self.mode, self.prefetches, self.bin_bytes, self.deterministic


class FoldAttributes(NamedTuple):
    """The attribute of a reduction or scan."""

    op: Op
    counter: DType  # Wide enough for an index into the input.
    blocked: bool  # It starts afresh at each block of consecutive elements.
    short: bool  # A reduction whose blocks are so short that each lane takes one.
    exclusive: bool
    reverse: bool
    length: int | None  # That of a short block, if it is compiled in.
    columns: bool  # It runs down the columns of its blocks.
    deep: bool  # Its columns are too long to be summed in one run.
    tall: bool = False  # Its columns are long enough for all the warps of a GPU's task.
    deterministic: bool = False


class ProductAttributes(NamedTuple):
    """The attribute of a `MATMUL`."""

    huge: bool


class Block(NamedTuple):
    """An arm of a branch, or the body of a loop. The numbers are positions of terms."""

    condition: int  # The lanes that enter. Each active lane enters exactly one arm.
    mask: int  # A `PARAMETER`. Whatever must not leave the block depends on it.
    statements: tuple[int, ...]  # Effects, and reads of what they write, in program order.
    results: tuple[int, ...]  # Of a loop, its next state.


class Control(NamedTuple):
    """The attribute of a region. Its results are those of its blocks, and then the local rows.

    In a graph it has terms of its own. In a fusion, `placement.splice` has moved them before it.
    """

    label: str
    blocks: tuple[Block, ...]
    # For a loop, each `PARAMETER` with its first value. The first says whether a lane goes on.
    state: tuple[tuple[int, int], ...]
    locals: tuple[tuple[int, tuple[int, ...]], ...]  # Each `LOCAL`, with its first rows.
    memories: tuple[int, ...]  # The `MEMORY` of each target, if it is the outermost region.
    indexed: int  # See `Term.indexed`.
    cost: int
    loops: bool  # It is a loop, or has one inside.
    terms: tuple[Term, ...]
    inputs: tuple[int, ...]  # For each operand, the term that stands for it.


class Graph(NamedTuple):
    """What one evaluation has to compute. Terms are in no particular order."""

    terms: list[Term]
    # For each term, where the launch's list of sizes has each of the numbers in `ir.sizes`.
    sizes: list[tuple[int, ...]]
    roots: list[int]
    accesses: tuple[int, ...]  # Gathers and effects in program order, where that matters.
    named: frozenset[int]  # The terms that the user's program still holds, where that matters.
    again: frozenset[int]  # An earlier evaluation computed these too, and did not keep them.
    large: frozenset[int]  # The sizes that are at least `LARGE`, by position in the list of them.
    huge: frozenset[int]  # Those that are at least `HUGE`.
    small: frozenset[int] = frozenset()  # Those of at most `SMALL`, in a long graph.


class Fusion(NamedTuple):
    """What one kernel computes. Operands come before their users; inputs are `BUFFER` terms."""

    terms: tuple[Term, ...]
    outputs: tuple[int, ...]
    single: bool  # It runs on one lane.
    # Pairs of an access and the array whose size it is checked against. Accesses with one index
    # into arrays of one size all name the first of those, and so share a check.
    bounds: tuple[tuple[int, int], ...] = ()

    @property
    def cost(self) -> int:
        return sum(term.cost for term in self.terms if term.operands)

    @property
    def runs_backwards(self) -> bool:
        return any(self.terms[scan].attribute.reverse for scan in self.outputs_of(Output.SCAN))

    def outputs_of(self, *kinds: Output) -> list[int]:
        """The positions of the outputs of these kinds."""
        return [position for position in self.outputs if self.terms[position].output in kinds]

    def lanewise(self) -> list[int]:
        """The terms of full size that each lane needs at its own index."""
        wanted = set(self.outputs)
        for position in reversed(range(len(self.terms))):
            term = self.terms[position]
            if position in wanted or term.op is g.SCATTER:
                wanted.update(term.operands[term.indexed :])
        return [position for position in sorted(wanted) if not self.terms[position].single]

    def chain(self, position: int) -> list[int]:
        """The scatters to one target that end at a term, first to last, or just that term."""
        chain, terms = [position], self.terms
        while (
            terms[chain[0]].op is g.SCATTER and terms[terms[chain[0]].operands[0]].op is g.SCATTER
        ):
            chain.insert(0, terms[chain[0]].operands[0])
        return chain


def operands_first(
    terms: Sequence[Term], roots: list[int], weight: list[float] | None = None
) -> list[int]:
    """A topological order. Given weights, the heaviest operand goes first, to spare registers."""
    order, seen = [], [False] * len(terms)
    stack = roots[::-1]
    while stack:
        position = stack.pop()
        if position < 0:
            order.append(~position)
        elif not seen[position]:
            seen[position] = True
            stack.append(~position)
            operands = terms[position].operands[::-1]
            stack += operands if weight is None else sorted(operands, key=weight.__getitem__)
    return order


def reachable(roots: Iterable[int], operands_of: Callable[[int], Iterable[int]]) -> set[int]:
    """The roots, and all the terms that `operands_of` leads to from them."""
    stack = list(found := set(roots))
    while stack:
        for operand in operands_of(stack.pop()):
            if operand not in found:
                found.add(operand)
                stack.append(operand)
    return found
