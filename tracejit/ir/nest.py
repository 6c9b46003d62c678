"""Loop nests: array programs with their axes made explicit. Start at `Nest`.

A nest's body runs once for each *row*, a point of its parallel axes. The body's statements have
sequential loops of their own, and so have the reductions in their expressions. Values that several
loops need are kept in *local* arrays, which last for one row.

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
FOLD = Op("fold", -1)  # a `Reduction`. It has one operand, or two for a dot product.


class Argument(NamedTuple):
    """An integer that is given at launch, by its position among the nest's arguments."""

    number: int


Integer = Argument | int


class Order(Enum):
    """The order in which a float sum adds its terms, which decides how it rounds."""

    PLAIN = "plain"  # One after another.
    RUNS = "runs"  # One after another in short runs, whose sums are added in float64.
    LANES = "lanes"  # Lane n of w adds terms n, n + w and so on. A tree then adds the lanes.
    LANE_RUNS = "lane runs"  # Like `LANES`, with each lane adding as for `RUNS`.


class Axis(NamedTuple):
    """A loop of the nest. Other parts refer to it by its position in `Nest.axes`."""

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
    """The element `base + offset + sum(axis * stride)` of one of the nest's flat arrays."""

    space: Space
    array: int  # Which of the inputs, outputs or local arrays.
    base: Integer
    offset: int
    strides: tuple[tuple[int, Integer], ...]  # Axes, each with a stride that is not zero.


class Reduction(NamedTuple):
    op: Op
    axis: int


class Expression(NamedTuple):
    """One operation. Its operands are positions in `Nest.expressions`."""

    op: Op
    dtype: DType
    operands: tuple[int, ...]
    loops: frozenset[int]  # The axes that it depends on, besides those of rows.
    attribute: Any = None


class Transfer(NamedTuple):
    """A transposing copy between a local array and memory, where each lane's row is contiguous.

    In `Nest.body` it fills the local array, and in `Statement.flushes` it writes that out.
    """

    local: int
    first: Element  # Where a lane's contiguous run starts.
    length: Integer
    is_dense: bool  # Each lane's run ends where the next one's begins.
    is_long: bool  # A run has at least as many elements as there are lanes.


class Statement(NamedTuple):
    """Stores expressions to elements, inside loops over the given axes, outermost first."""

    loops: tuple[int, ...]
    stores: tuple[tuple[Element, int], ...]  # Each with its expression.
    flushes: tuple[Transfer, ...] = ()  # These follow each `block` iterations of the first loop.
    block: Integer = 0


class Local(NamedTuple):
    dtype: DType
    length: Integer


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
