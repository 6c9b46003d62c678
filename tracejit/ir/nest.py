"""Loop nests: array programs with their axes made explicit.

A nest runs once for each *row*, a point of its parallel axes. It works through its statements,
which have loops of their own, and so have the reductions in their expressions. What several loops
need is kept in *local* arrays, which last for one row.

Invariants:

- A nest has no sizes. Each extent, offset and stride is an `Argument` of the launch, or else so
  small that it is part of the code. Short axes have been unrolled.
- Expressions come after their operands, and statements after those that fill their local arrays.
- The loops of an expression are one `Axis` and some of those around it.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from tracejit.ir.dtypes import DType
from tracejit.ir.ops import Op

# The operations of expressions, besides the elementwise ones. The comments give the attribute.
NUMBER = Op("number", 0)  # its bytes
READ = Op("read", 0)  # an `Element`
FOLD = Op("fold", -1)  # a `Reduction`. A dot product has two operands, and any other one.


class Argument(NamedTuple):
    number: int


Number = Argument | int


class Order(Enum):
    """That in which a float sum adds its terms. It decides how the sum rounds."""

    PLAIN = "plain"  # One after another.
    RUNS = "runs"  # The same in short runs, whose sums are added in float64.
    LANES = "lanes"  # Each lane takes every so-manyth term, and a tree then adds up the lanes.
    LANE_RUNS = "lane runs"  # The same, in runs.


class Axis(NamedTuple):
    extent: Argument
    parent: int | None = None  # The loop around it. A row axis has none.
    copies: int = 1  # It is unrolled into a register tile of so many iterations.
    is_vector: bool = False  # The lanes run along it.
    order: Order = Order.PLAIN


class Space(Enum):
    INPUT = "in"
    OUTPUT = "out"
    LOCAL = "local"


class Element(NamedTuple):
    """That at `base + offset + sum(axis * stride)` of a flat array."""

    space: Space
    array: int
    base: Number
    offset: int
    strides: tuple[tuple[int, Number], ...]  # Axes, each with a stride that is not zero.


class Reduction(NamedTuple):
    op: Op
    axis: int


class Expression(NamedTuple):
    op: Op
    dtype: DType
    operands: tuple[int, ...]
    loops: frozenset[int]  # The axes that it depends on, besides those of rows.
    attribute: Any = None


class Transfer(NamedTuple):
    """Transposes between a local array and memory in which each lane has a run of its own."""

    local: int
    first: Element  # Of the run.
    length: Number
    is_dense: bool  # Each lane's run ends where the next one's begins.
    is_long: bool  # It has a packet or more.


class Statement(NamedTuple):
    loops: tuple[int, ...]
    stores: tuple[tuple[Element, int], ...]  # Each with its expression.
    flushes: tuple[Transfer, ...] = ()  # These follow each `block` iterations of the first loop.
    block: Number = 0


class Local(NamedTuple):
    dtype: DType
    length: Number


class Nest(NamedTuple):
    axes: tuple[Axis, ...]
    rows: int  # How many of the first axes are parallel. Only the last of those may be a vector.
    expressions: tuple[Expression, ...]
    body: tuple[Statement | Transfer, ...]
    locals: tuple[Local, ...]
    tabulated: tuple[int, ...]  # Inputs that are computed beforehand, if they are not in memory.
    grain: Argument  # How many rows, or packets of them, make a task.

    @property
    def is_across_rows(self) -> bool:
        """Whether each lane has a row of its own. Otherwise the lanes share one."""
        return self.axes[self.rows - 1].is_vector


class Part(NamedTuple):
    """The attribute of a term that is one of a nest's outputs. Its operands are the inputs."""

    nest: Nest
    output: int
