"""Kernels: the structured, typed programs that back ends spell.

A kernel is a list of stages that run one after another. A stage is a number of tasks, and a task
works on packets of `Target.lanes` elements. On a CPU, tasks are handed to workers in increasing
order. On a GPU a packet is a warp and a task is a block: its `Target.warps` warps each run the
stage's body, and tasks start in any order.

Invariants, which `verifier` checks:

- A value is assigned once, and is visible in the rest of its block and the blocks inside it.
  Whatever must outlive a block goes through a `VARIABLE`.
- A value is uniform (one for the packet), varying (one for each lane), a pointer or rows. The
  operands of an elementwise operation are all uniform or all varying.
- Control flow is uniform; lanes are turned off by masks. A masked-off lane reads as zero.
- Indices count elements and are signed. Memory holds no booleans, and float16 is only moved.

Start at the table of instructions, and then `Value` and `Kernel`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from tracejit.ir import ops
from tracejit.ir.dtypes import DType, Number
from tracejit.ir.ops import Op
from tracejit.ir.sizes import Size

if TYPE_CHECKING:
    from tracejit.ir.builder import Builder


@dataclass(frozen=True, eq=False)
class Target:
    """What a back end tells the compiler about a machine. The compiler expands what it lacks."""

    name: str
    lanes: int  # Elements in a packet: a power of two. A ballot has room for 32.
    atomics: frozenset[tuple[Op, DType]]  # The atomics that need no compare-and-swap loop.
    fma: bool = False  # `FMA` is one instruction.
    rounding: bool = False  # So are `FLOOR`, `CEIL`, `TRUNC` and `ROUND`.
    half_casts: bool = False  # `CAST` works between float16 and float32.
    permute: bool = False  # `PERMUTE` works: on a CPU, for 32-bit values.
    compress: bool = False  # `COMPRESS_STORE` works, on 32- and 64-bit values.
    divides: bool = False  # `QUOTIENT` on 32 bits is faster than dividing in float64.
    extremes: bool = True  # `MIN` and `MAX` of floats are as fast as comparing and selecting twice.
    reads_ahead: bool = False  # A CPU's own prefetcher keeps up with a short, plain loop.
    registers: int = 16  # How many vector registers a CPU has.
    task_size: int = 16384  # The most elements that a CPU's thread takes at a time.

    gpu: bool = False  # Each lane is a thread, with loads, stores and atomics of its own.
    warps: int = 1  # Warps in a task.
    most_partials: int = 4096  # Tasks in a GPU's reduction: enough to fill any card.
    lane_folds: frozenset[tuple[Op, DType]] = frozenset()  # What `FOLD_LANES` can do.
    adds_rows: bool = False  # A GPU can add a row of float32 atomically.
    may_misorder: bool = False  # Its assembler cannot be trusted with signed minima and maxima.


# Leaves. They stand in no block, and are visible everywhere.
CONSTANT = Op("constant", 0)  # attribute: the bytes of one element, or of every lane
TABLE = Op("table", 0)  # A pointer to constants. attribute: their bytes
PARAMETER = Op("parameter", 0)  # attribute: its position in `Kernel.parameters`
TASK = Op("task", 0)
WORKER = Op("worker", 0)  # Below `Kernel.workers`. Tasks that run at once have different ones.
LANE = Op("lane", 0)  # Each lane's number.
WARP = Op("warp", 0)  # The warp's number in its task.
SHARED = Op("shared", 0)  # A pointer to memory of this task's own. attribute: its size in bytes
PRIVATE = Op("private", 0)  # Like `SHARED`, for one lane. Only gathers and scatters reach it.

# Moving values between lanes.
SPLAT = Op("splat", 1)
EXTRACT = Op("extract", 2)  # vector, lane
INSERT = Op("insert", 3)  # vector, lane, value
SHUFFLE = Op("shuffle", 2)  # attribute: for each lane, its source in the two operands joined
PERMUTE = Op("permute", 2)  # vector, the source of each lane, modulo the number of lanes
BALLOT = Op("ballot", 1)  # A mask as the bits of a uint32.
MATCH = Op("match", 1)  # For each lane, the ballot of the lanes with the same integer.
FOLD_LANES = Op("fold_lanes", 1)  # attribute: the combining `Op`

APPROXIMATE = Op("approximate", -1)  # attribute: a fast `Op` other than `FAST_EXP`

CHOOSE = Op("choose", 3)  # A uniform condition and two pointers.
RETYPE = Op("retype", 1)  # A pointer to the same bytes, as elements of another type.

# Memory. The first two operands are a pointer and an index.
OFFSET = Op("offset", 2)
LOAD = Op("load", 3)  # ..., mask. A varying mask reads consecutive elements.
STORE = Op("store", 4)  # ..., mask, value
STREAM = Op("stream", 3)  # ..., value. A whole, aligned packet that need not stay in the cache.
# These two have the attribute "relaxed" where other warps may be writing the same elements.
GATHER = Op("gather", 3)  # ..., mask
SCATTER = Op("scatter", 4)  # ..., mask, value
# ..., mask, value. Packs the lanes of the mask, and may overwrite a whole packet.
COMPRESS_STORE = Op("compress_store", 4)
PREFETCH = Op("prefetch", 2)  # Any index is safe. attribute: "read", or None before a write

# A row is a few elements that one lane moves at once. On a GPU it is up to 16 bytes, and its index
# is a multiple of its length. On a CPU it is up to 4 elements, and every lane takes part, in order.
LOAD_ROWS = Op("load_rows", 2)  # attribute: the length
COLUMN = Op("column", 1)  # rows. attribute: which element of each
STORE_ROWS = Op("store_rows", -1)  # ..., mask, a value for each column
# Like `STORE_ROWS`, but adds: atomically on a GPU, and on a CPU also float32 to float64.
ADD_ROWS = Op("add_rows", -1)

# Memory that a GPU's lanes share. These are varying, and give the old value.
LANE_ATOMIC = Op("lane_atomic", 4)  # ..., mask, value. attribute: as for `ATOMIC`
LANE_SWAP = Op("lane_swap", 5)  # ..., mask, expected, value. Integers only.
BARRIER = Op("barrier", 0)  # Waits for every warp of the task, and shows each the others' writes.
WARP_BARRIER = Op("warp_barrier", 0)  # Like `BARRIER`, for the lanes of one warp.

# Memory that a CPU's workers share. All are uniform, and atomics give the old value.
ATOMIC = Op("atomic", 3)  # ..., value. attribute: the combining `Op`, or None to exchange
COMPARE_SWAP = Op("compare_swap", 4)  # ..., expected, value. Integers only.
ACQUIRE = Op("acquire", 2)
RELEASE = Op("release", 3)  # ..., value

# Structure.
VARIABLE = Op("variable", 1)  # initial value
READ = Op("read", 1)  # variable
WRITE = Op("write", 2)  # variable, value
IF = Op("if", 1)  # blocks: then, else. attribute: "rare" if the condition seldom holds
LOOP = Op("loop", 0)  # blocks: the body, which holds exactly one `WHILE`
WHILE = Op("while", 1)  # Leaves the loop unless its operand is true.
SLEEP = Op("sleep", 1)  # microseconds
POLL = Op("poll", 1)  # worker. False once the launch has been interrupted.
COMMENT = Op("comment", 0)  # attribute: the text

LEAVES = frozenset({CONSTANT, TABLE, PARAMETER, TASK, WORKER, LANE, WARP, SHARED, PRIVATE})
STATEMENTS = frozenset(
    {STORE, STREAM, SCATTER, COMPRESS_STORE, PREFETCH, STORE_ROWS, ADD_ROWS, RELEASE, SLEEP}
    | {BARRIER, WARP_BARRIER, WRITE, IF, LOOP, WHILE, COMMENT}
)
EFFECTS = STATEMENTS | {ATOMIC, COMPARE_SWAP, ACQUIRE, LANE_ATOMIC, LANE_SWAP, POLL}

# What only one kind of machine has.
CPU_ONLY = frozenset(
    {WORKER, INSERT, SHUFFLE, CHOOSE, STREAM, COMPRESS_STORE, PREFETCH}
    | {ATOMIC, COMPARE_SWAP, ACQUIRE, RELEASE, POLL}
)
GPU_ONLY = frozenset(
    {LANE, WARP, SHARED, MATCH, FOLD_LANES, RETYPE, LANE_ATOMIC, LANE_SWAP, PRIVATE}
    | {BARRIER, WARP_BARRIER, APPROXIMATE}
)
ROW_BYTES = 16
CPU_ROW = 4


class Kind(Enum):
    """Whether a value is one for the packet, one for each lane, an address, or a row for each."""

    UNIFORM = "uniform"
    VARYING = "varying"
    POINTER = "pointer"
    ROWS = "rows"


UNIFORM, VARYING, POINTER, ROWS = Kind


def _operator(op: Op, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    if reflected:
        return lambda self, other: self.builder.apply(op, other, self)
    return lambda self, other: self.builder.apply(op, self, other)


def _unary(op: Op) -> Callable[[Value], Value]:
    return lambda self: self.builder.apply(op, self)


class Value:
    """An instruction and its result. Operators build more of them; `==` is identity."""

    __slots__ = (
        "attribute", "blocks", "builder", "depth", "dtype", "kind", "line", "name", "op",
        "operands",
    )  # fmt: skip

    def __init__(
        self,
        builder: Builder,
        op: Op,
        dtype: DType,
        kind: Kind,
        operands: tuple[Value, ...] = (),
        attribute: object = None,
    ) -> None:
        self.builder = builder
        self.op = op
        self.dtype = dtype
        self.kind = kind
        self.operands = operands
        self.attribute: Any = attribute
        self.blocks: tuple[list[Value], ...] = ()
        self.depth = 0  # How many blocks enclose it.
        self.name = ""  # The stem of its name in listings.
        self.line = builder.line  # The user's source line, for comments in listings.

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, True)
    __truediv__, __rtruediv__ = _operator(ops.DIV), _operator(ops.DIV, True)
    __floordiv__, __mod__ = _operator(ops.QUOTIENT), _operator(ops.REMAINDER)
    __and__, __or__, __xor__ = _operator(ops.AND), _operator(ops.OR), _operator(ops.XOR)
    __lshift__, __rlshift__ = _operator(ops.SHL), _operator(ops.SHL, True)
    __rshift__ = _operator(ops.SHR)
    __neg__, __abs__, __invert__ = _unary(ops.NEG), _unary(ops.ABS), _unary(ops.NOT)
    __lt__, __le__ = _operator(ops.LT), _operator(ops.LE)
    __gt__, __ge__ = _operator(ops.GT), _operator(ops.GE)
    eq, ne = _operator(ops.EQ), _operator(ops.NE)

    def __bool__(self) -> bool:
        raise TypeError("A kernel value has no truth yet. Use Builder.select or Builder.when.")

    def cast(self, dtype: DType) -> Value:
        return self.builder.cast(self, dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self.builder.bitcast(self, dtype)

    def named(self, name: str) -> Value:
        """Sets the value's name for listings unless it has one, and gives the value."""
        self.name = self.name or name
        return self

    @property
    def number(self) -> Any:
        """The value as a Python number if it is the same constant in every lane, else None."""
        if self.op is CONSTANT and len(self.attribute) == self.dtype.size:
            return self.dtype.decode(self.attribute)
        return None

    @property
    def is_true(self) -> bool:
        """Whether a mask is known to have every lane."""
        return bool(self.number)


Operand = Value | Number


class Role(Enum):
    """Where a parameter's value comes from. A kernel's parameters are sorted in this order.

    The comments say what `Parameter.source` is.
    """

    SIZE = "size"  # a `Size`
    BUFFER = "buffer"  # the term whose elements it holds
    SCRATCH = "scratch"  # a `Size`: that many elements, undefined at the start
    # The terms that report bad indices. The buffer starts as zeros. Its first element flags any
    # fault; then each term has a flag and an index.
    FAULTS = "faults"
    # a term, and None or a function from its type and bytes to the parameter's bytes
    SCALAR = "scalar"


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    dtype: DType
    role: Role
    source: Any


@dataclass(slots=True)
class Stage:
    """A body that runs once for each task. All tasks finish before the next stage starts."""

    name: str
    tasks: Size | int
    body: list[Value] = field(default_factory=list)


@dataclass(slots=True)
class Kernel:
    target: Target
    parameters: list[Parameter]
    stages: list[Stage]
    workers: Size | int  # The most tasks that may run at once on a CPU.

    @property
    def symbols(self) -> list[str]:
        """The name of each stage's function."""
        return [f"stage{number}_{stage.name}" for number, stage in enumerate(self.stages)]


def instructions(block: list[Value]) -> Iterator[Value]:
    """Every instruction of a block and of the blocks inside it, in order."""
    for value in block:
        yield value
        for inner in value.blocks:
            yield from instructions(inner)
