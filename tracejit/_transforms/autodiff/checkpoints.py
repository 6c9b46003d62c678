"""Runs the iterations of a loop last to first, for any number of them, in a fixed amount of memory.

Write an iteration's position in base 16, say. Each lane keeps a checkpoint of its state at the
positions that are its own with the low digits cleared, or with the next digit lowered too: the last
few iterations, the last few multiples of 16, of 256, and so on. When it has gone back over one run
of iterations, it computes the run before from the nearest checkpoint. So `n` iterations take `n`
steps forwards for each digit that `n` has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.bits import tzcnt
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.families import Family
from tracejit._transforms.autodiff.factors import array_of
from tracejit._transforms.control.closing import Scratch, repeat
from tracejit.ir.dtypes import BOOL, UINT32, UINT64
from tracejit.ir.graph import Node

# The bits in a digit, and the digits. Beyond those, a lane starts again from its first state.
# They take 769, 97 and 29 slots. A CPU only pays for those that a loop gets as far as.
_AMPLE, _USUAL, _THRIFTY = (8, 3), (4, 6), (2, 7)
_FEW_COLUMNS, _MOST_COLUMNS = 24, 64  # For the first two.

Nodes = list[Node]


class _Checkpoints:
    """Each lane's saved states, in local memory, by the position of their iteration."""

    def __init__(self, family: Family, first: Sequence[Node]) -> None:
        # A second derivative has all of this memory in its state.
        if tracking.is_on() or len(first) > _MOST_COLUMNS:
            self._bits, self._digits = _THRIFTY
        else:
            is_ample = len(first) <= _FEW_COLUMNS and not family.device.gpu
            self._bits, self._digits = _AMPLE if is_ample else _USUAL
        self.radix = 1 << self._bits
        self._family = family
        self._memory = Scratch(family, [x.dtype for x in first], self._digits * self.radix + 1)

    def _lowest_digit(self, position: FlatBase) -> tuple[FlatBase, FlatBase]:
        """The low word, and how many bits are below the first digit that is not zero."""
        top = 1 << (self._bits * self._digits)
        low = cast(self._family[UINT32], position) & (top - 1)
        return low, tzcnt(low | top) & (32 - self._bits)

    def _slot(self, position: FlatBase) -> FlatBase:
        low, shift = self._lowest_digit(position)
        return shift * (self.radix // self._bits) + ((low >> shift) & (self.radix - 1))

    def read(self, position: FlatBase) -> Nodes:
        return self._memory.read(self._slot(position))

    def write(self, position: FlatBase, state: Nodes) -> None:
        self._memory.write(self._slot(position), state)

    def before(self, position: FlatBase) -> FlatBase:
        """The nearest earlier position that is still kept."""
        low, shift = self._lowest_digit(position)
        return select(low == 0, 0, position - cast(type(position), type(shift)(1) << shift))


def in_reverse(
    label: str,
    family: Family,
    lanes: Node,
    first: Nodes,
    step: Callable[[Nodes], Nodes],
    carried: Nodes,
    undo: Callable[[Nodes, Nodes], Nodes],
) -> Nodes:
    """Returns `carried` after `carried = undo(state, carried)` for each iteration, last first.

    The loop starts from the state `first`, and `step` gives each next one. A state's first node
    says whether a lane takes the iteration. `lanes` is a mask of all lanes.
    """
    yes, counter = family[BOOL](True)._node, family[UINT64]

    def one_run(outer: Nodes) -> Nodes:
        start, limit = array_of(family, outer[1]), array_of(family, outer[2])
        checkpoints = _Checkpoints(family, first[1:])

        def advance(inner: Nodes) -> Nodes:
            position = array_of(family, inner[1])
            checkpoints.write(position, inner[2:])
            going, *state = step([yes, *inner[2:]])
            position = position + 1
            return [(array_of(family, going) & (position < limit))._node, position._node, *state]

        def retreat(inner: Nodes) -> Nodes:
            position = array_of(family, inner[1]) - 1
            found = undo([yes, *checkpoints.read(position)], inner[2:])
            return [((position & (checkpoints.radix - 1)) != 0)._node, position._node, *found]

        state = [
            select(start == 0, array_of(family, a), array_of(family, b))._node
            for a, b in zip(first[1:], checkpoints.read(start), strict=True)
        ]
        end = repeat(f"{label}_again", family, yes, [yes, start._node, *state], advance)[1]
        _, left, *found = repeat(f"{label}_back", family, yes, [yes, end, *outer[3:]], retreat)
        position = array_of(family, left)
        return [(position != 0)._node, checkpoints.before(position)._node, left, *found]

    bounds = [counter(0)._node, counter(UINT64.highest)._node]
    return repeat(f"{label}_runs", family, lanes, [first[0], *bounds, *carried], one_run)[3:]
