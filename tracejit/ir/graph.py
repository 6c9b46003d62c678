"""The graph that tracing records: `Node`, its structural operations, and the classes of its `data`.

Invariants:

- A node's value never changes. Evaluating it only swaps its operands for its buffer.
- Nodes have no finalisers and form no cycles, so a graph dies with its last handle.
- A node is flat. An array of higher rank is a handle that knows how to read one.
- The operands of an elementwise node have its shape or a single element, and so have the lane
  operands (all but the first) of a gather or an effect. Other broadcasts are `VIEW`s.
- Nodes that depend on one of the `SYMBOLS` last only while a body is traced (`_ops.flat.scopes`).
- `data` is None exactly when the operation and operands say everything about a node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracejit.ir.dtypes import DType
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode

Shape = tuple[int, ...]
SINGLE: Shape = (1,)
Location = tuple[str, int]  # A file and a line.

# Leaves. The comments give operands, then `data`.
BUFFER = Op("buffer", 0)  # a `Buffer`
LITERAL = Op("literal", 0)  # the bytes of every element; compiled in until seen to change
ARGUMENT = Op("argument", 0)  # the bytes of every element; always a launch argument
UNDEFINED = Op("undefined", 0)  # zero bytes, though any would do
IOTA = Op("iota", 0)  # the dtype. Each element is its own flat index.

VIEW = Op("view", 1, cost=4)  # source; an `AffineMap`
ROLL = Op("roll", 1, cost=4)  # source; a `Rotation`
GATHER = Op("gather", 3, cost=4)  # source, index, mask; an `Access`

# Effects. Each is a new version of its first operand, and its `data` is an `Access`.
# A scatter's operands are target, index, mask and value. With n values for each lane, its index
# counts rows of n elements, unless they are the factors of an outer product: see `Access.outer`.
SCATTER = Op("scatter", -1)
INCREMENT = Op("increment", 3)  # target, index, mask
EXCHANGE = Op("exchange", 4)  # target, index, mask, value
COMPARE_SWAP = Op("compare_swap", 5)  # target, index, mask, value, expected
FETCHED = Op("fetched", 1)  # one of the three above. Each lane's old element of the target.

# value; a `Fold`. With no blocks it may take several values, and has an element for each.
REDUCE = Op("reduce", -1)
SCAN = Op("scan", 1)  # value; a `Fold`
# Two factors of one size; a `Fold` of columns. Each sum is one chain of multiply-adds.
DOT = Op("dot", 2)
# Two stacks of matrices; a `Product`. A pair gives a matrix for each of its parts. GPU only.
MATMUL = Op("matmul", 2)
CALL = Op("call", -1)  # The arrays that a library reads; a `Routine`
NEST = Op("nest", -1)  # Only the compiler makes these: see `ir.nest`.
# The values that a mask chooses, in order, and then undefined ones.
COMPRESS = Op("compress", 2)  # mask, value; the dtype
INTERLEAVE = Op("interleave", 2)  # two values of one size, whose elements alternate; the dtype

# A matrix times each lane's vector, plus a bias. The arrays that hold the matrix and the bias,
# where each starts in its array, and the elements of the vector; a `Matrix`.
MATVEC = Op("matvec", -1)

# A loop or a branch. Its body is closed, and its operands are whatever that uses of the outside:
# the targets of its scatters, the sources of its gathers, and then the values of each lane.
REGION = Op("region", -1)  # a `Region`
RESULT = Op("result", 1)  # a region or a `MATVEC`; which of its results
UPDATED = Op("updated", 2)  # An effect. target, region; an `Access`
# Placeholders in a body that is being traced, which are never evaluated. The operand is the value
# on entry to the body, and `data` says which body that is.
PARAMETER = Op("parameter", 1)  # State, an argument, or the mask of the lanes that are running.
MEMORY = Op("memory", 1)  # A target, with whatever has been written to it so far.
LOCAL = Op("local", 0)  # Memory that each lane has for itself.

SYMBOLS = frozenset({PARAMETER, MEMORY, LOCAL})
SEVERAL_RESULTS = frozenset({REGION, MATVEC})  # These have no value but their `RESULT`s.
SCALARS = frozenset({LITERAL, ARGUMENT, UNDEFINED})
EFFECTS = frozenset({SCATTER, INCREMENT, EXCHANGE, COMPARE_SWAP, UPDATED})
# No element of these is known until their whole kernel has run.
BARRIERS = EFFECTS | {REDUCE, SCAN, DOT, MATMUL, CALL, NEST, COMPRESS, INTERLEAVE}
FOLDS = frozenset({REDUCE, SCAN, DOT})
LEAST_BROADCAST, _EXPANSION = 2**16, 8  # See `is_broadcast`.


class Node:
    """One operation of the graph. It has no `__init__`, for speed: see `make_node`.

    `stamp` is a mark that saves graph walks a set of visited nodes. Its ranges mean:

    - 0: unmarked.
    - From the current evaluation's base up: that base plus the node's number in `runtime.walk`.
    - From 1 to below that base: an earlier evaluation has computed the node.
    - -1: the node is known to depend on no open loop or branch.
    - `-1 - depth`: it depends on the loop or branch at that depth, and so cannot be evaluated.
    """

    __slots__ = ("__weakref__", "data", "dtype", "entry", "op", "operands", "shape", "stamp")

    op: Op
    dtype: DType
    shape: Shape
    operands: tuple[Node, ...]
    data: Any  # The operation's attribute: see the comments on the operations above.
    stamp: int
    entry: Any  # Its tape entry, if derivatives are tracked: see `_ops.flat.tracking`.


def make_node(
    op: Op, dtype: DType, shape: Shape, operands: tuple[Node, ...] = (), data: object = None
) -> Node:
    node = Node()
    node.op = op
    node.dtype = dtype
    node.shape = shape
    node.operands = operands
    node.data = data
    node.stamp = 0
    node.entry = None
    return node


def is_broadcast(node: Node) -> bool:
    """Whether a node has many elements, and many more than any array that it is computed from."""
    size, stack, seen = node.shape[0], [node], {node}
    if size < LEAST_BROADCAST or not (node.operands or node.op in SCALARS):
        return False
    while stack:
        for operand in stack.pop().operands:
            if operand.shape[0] * _EXPANSION > size and operand not in seen:
                if not operand.operands and operand.op not in SCALARS:
                    return False
                seen.add(operand)
                stack.append(operand)
    return True


Reference = Callable[[], Node | None]  # A weak reference.


class AffineMap(NamedTuple):
    """The element at `point` is the source's element `offset + dot(point, strides)`.

    Points are in row-major order. The first axis is as long as the view's size makes it.
    """

    offset: int
    strides: tuple[int, ...]
    extents: tuple[int, ...] = ()  # Of the other axes.


class Rotation(NamedTuple):
    """A `ROLL`: the element at `point` is the source's at `(point + shifts) % extents`."""

    extents: Shape
    shifts: tuple[int, ...]  # Each is below its extent, and not negative.


class Fold(NamedTuple):
    """The `data` of a reduction or a scan, which combines elements by `op`."""

    op: Op
    block: int | None = None  # Start afresh after this many elements.
    exclusive: bool = False
    reverse: bool = False
    # If set, a block is read as rows of this width, and each of its columns is folded apart.
    # A scan's blocks are whole rows, and the input is whole blocks.
    width: int | None = None
    deterministic: bool = False  # A scan of floats, under `JitFlag.Deterministic`.


class Product(NamedTuple):
    """The `data` of a `MATMUL`: (rows, length) matrices times (length, columns) ones."""

    rows: int
    length: int  # Of the inner axis, which is cut into about equal `parts`.
    columns: int
    parts: int


class Matrix(NamedTuple):
    """The `data` of a `MATVEC`: the matrix's row-major shape, and whether it is transposed."""

    rows: int
    columns: int
    is_transposed: bool

    @property
    def inputs(self) -> int:
        return self.rows if self.is_transposed else self.columns

    @property
    def outputs(self) -> int:
        return self.columns if self.is_transposed else self.rows


class Routine(NamedTuple):
    """The `data` of a `CALL`. It is no part of a plan's key, so it may hold any sizes."""

    name: str
    run: Callable[..., object]  # Takes flat NumPy arrays: the result to fill, and the operands.
    # The element counts of the result and of each operand. Under `vmap` they are those of one
    # example, except for an operand that all examples share.
    sizes: tuple[int, ...]
    is_on_card: bool = False  # Then `run` gets spans of a GPU's memory, and only queues its work.


@dataclass(slots=True)
class Access:
    """The `data` of a gather or an effect: how it reaches memory, and who asked for it.

    The first four fields are always given. Each later group applies to some operations only.
    """

    operation: str  # The public function's name, for error messages.
    location: Location | None  # The user's line, or None if bad indices go unreported.
    timestamp: float  # A timestamp, which keeps accesses in program order.
    lanes: Shape  # The shape to which the index, the mask and the values broadcast.

    # Effects.
    combine: Op | None = None  # How a value joins the target's element. None overwrites it.
    mode: ReduceMode = ReduceMode.Auto
    aggregate: bool = True  # Whether `Auto` may combine the lanes of a packet.
    ordered: bool = False  # Of a plain scatter's lanes with one index, the last wins. CPU only.
    # It adds float32 values to float64, and may first sum a packet of them as float32.
    narrow: bool = False
    # If set, a scatter's values are a vector of this length and another, of any one float type. It
    # adds their outer product to the row-major matrix that starts at its index, unchecked.
    outer: int = 0
    deterministic: bool = False  # It combines floats, under `JitFlag.Deterministic`.
    chained: int = 1  # How many scatters like it are known to share its kernel and its target.
    fetched: Reference | None = None  # Its `FETCHED` node, if it has one.

    # Gathers and effects.
    wraps: bool = False  # Negative indices count from the end.

    # Gathers.
    # For a gather of one column from rows: the length of a row, and the column. The columns may
    # share one bounds check, a *guard*, as their mask. That is a gather from a literal with a True
    # for each row.
    row: tuple[int, int] = (1, 0)
    guarded_row: int = 1  # Of such a guard, the length of the rows.
    # Of a gather that only checks values: the exception for a bad lane, its text and its advice.
    complaint: tuple[type[Exception], str, str] | None = None

    # Regions.
    slot: int = 0  # Of an `UPDATED`: which of its region's targets it is.
    inner: Sequence[CheckedAccess] = ()  # Of a region: the checked accesses of its body, in order.


CheckedAccess = tuple[Access, Shape]  # With the shape of the array that it reaches into.


class Region(NamedTuple):
    """The `data` of a `REGION`."""

    control: Any  # A `compiler.terms.Control`, which has the body.
    access: Access
    results: list[Reference]  # The `RESULT`s to store when it runs, if they are still alive.
    updates: list[tuple[Reference, Access]]  # The `UPDATED` node of each target, and its `data`.
    inner: dict[int, Region]  # The regions nested in its body, by the positions of their terms.
