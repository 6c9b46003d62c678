"""Finds a nest's axes, and the indices at which it needs each term. Start at `find_requests`.

The outputs are asked for at every index, and each term passes its requests on to its operands. A
term is *inline*, *local* (computed once for the row, and then read) or an *input*. The search
begins with one parallel axis, and starts again whenever it learns more: a view splits an axis in
two, and a value that is shared along a row axis makes that axis a loop.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

from tracejit.compiler.nests.shapes import (
    FOLD_COST,
    AxisFold,
    Index,
    MisalignedError,
    Shapes,
    SplitNeededError,
    through,
)
from tracejit.compiler.terms import LONGEST_RUN, SHORT_BLOCK
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.kernel import Target
from tracejit.ir.nest import Order

NEVER_STORED = 32  # A broadcast of so many times its inputs is computed again by each kernel.
UNROLLED = 8  # The longest axis that is.
_MOST_COPIES = 64  # Of one term, by unrolling.
_MOST_TERMS, _MOST_FOLDS = 2000, 10  # With their copies. What is left goes to other kernels.
_MOST_ATTEMPTS = 64
_LOCAL_BYTES = 2**19  # For a packet, or a row. They should stay in a core's own cache.
_WORTH_LOCAL = 6  # The cost of the repeated work on an element.
_WORTH_SHARING = 16  # A costlier term is not computed by two kernels, or by two rows.
_LEAST_ROWS = 8  # For lanes that share a row.
_LEAST_PACKETS = 3  # Along a vector axis.
_OUTPUTS = "outputs"  # The name of the domain of the outputs.

Piece = tuple[Hashable, int]  # An axis that outlasts an attempt: its domain and its stride there.


class Loop(NamedTuple):
    piece: Piece
    parent: int | None
    order: Order = Order.PLAIN


class Domain(NamedTuple):
    """A flat range as loops, and the offsets that unrolled axes add."""

    strides: tuple[tuple[int, int], ...]
    offsets: tuple[int, ...]

    def indices(self, start: Index, step: int = 1) -> list[Index]:
        strides = [(axis, stride * step) for axis, stride in self.strides]
        return [start.plus(offset * step, strides) for offset in self.offsets]


class Run(NamedTuple):
    """Evenly spaced elements of a term that one row needs, and their copy in a local array."""

    first: Index
    step: int
    length: int
    requests: tuple[Index, ...]
    domain: Domain | None = None  # That fills it. Without one, it is transposed from an input.


@dataclass
class _Lessons:
    """What earlier attempts have found."""

    cuts: defaultdict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))
    inputs: set[int] = field(default_factory=set)
    serial: set[Piece] = field(default_factory=set)  # Axes of the outputs that are no row axes.
    blamed: int | None = None  # The term that last added to those.


class _RetryError(Exception):
    pass


class _UnfitError(Exception):
    pass


def find_requests(
    shapes: Shapes, roots: Sequence[int], stored: Collection[int], target: Target
) -> Requests | None:
    """For a nest with these outputs, or None if there is no good one."""
    first = Requests.has_reuse(shapes, roots)
    cuts: defaultdict[Hashable, set[int]] = defaultdict(set)
    for is_across in (first, not first):
        lessons = _Lessons(cuts)
        for _ in range(_MOST_ATTEMPTS):
            try:
                found = Requests(shapes, roots, stored, target, is_across, lessons)
                return found if found.folds else None
            except _RetryError:
                continue
            except _UnfitError:
                if not is_across or lessons.blamed is None or lessons.blamed in roots:
                    break
                lessons = _Lessons(cuts, lessons.inputs | {lessons.blamed})
    return None


class Requests:
    """One attempt. If it `is_across` rows, each lane has its own, and otherwise they share one."""

    def __init__(
        self,
        shapes: Shapes,
        roots: Sequence[int],
        stored: Collection[int],
        target: Target,
        is_across: bool,
        lessons: _Lessons,
    ) -> None:
        self.shapes, self.roots, self.target, self.is_across = shapes, roots, target, is_across
        self._stored, self._lessons = stored, lessons
        self.extents: list[int] = []
        self.loops: list[Loop] = []  # For each axis. The row axes come first.
        self.inputs: list[int] = []
        self.tabulated: list[int] = []
        self.runs: defaultdict[int, list[Run]] = defaultdict(list)
        # For each inline term and index, the indices of its operands. A fold has several.
        self.passed: dict[int, dict[Index, list[Index]]] = {}
        self.folds: dict[tuple[int, Index], tuple[int, ...]] = {}  # The axes of each.
        self.asked: dict[int, dict[Index, None]] = {}
        self._waiting: list[tuple[int, int]] = []
        self._shared: dict[Hashable, Domain] = {}
        self._is_needed_outside: dict[int, bool] = {}  # For the terms that it computes.
        self._local_bytes = self._copies = self._fold_count = 0
        self._lay_out_outputs()
        for root in roots:
            self._ask(root, self.domain.indices(self.row))
        while self._waiting:
            self._decide(heapq.heappop(self._waiting)[1])
        if not is_across:
            self._require_vectors()

    @staticmethod
    def has_reuse(shapes: Shapes, roots: Sequence[int]) -> bool:
        """Whether some reduction reads its inputs many times, which repays transposing them."""
        seen, stack = set(roots), list(roots)
        while stack:
            position = stack.pop()
            if position in shapes.folds and shapes.is_broadcast(shapes.operands(position)[0]):
                return True
            if shapes.level[position]:
                stack += (fresh := set(shapes.operands(position)) - seen)
                seen |= fresh
        return False

    # Axes

    def _pieces(self, name: Hashable, size: int) -> list[tuple[Piece, int]]:
        """The axes that a flat range has been split into, with their extents, outermost first."""
        strides = sorted({1, size, *self._lessons.cuts[name]}, reverse=True)
        return [((name, inner), outer // inner) for outer, inner in pairwise(strides)]

    def _axis(self, loop: Loop, extent: int) -> int:
        self.loops.append(loop)
        self.extents.append(extent)
        return len(self.loops) - 1

    def _domain(
        self,
        pieces: Sequence[tuple[Piece, int]],
        copies: int = 1,
        parent: int | None = None,
        order: Order = Order.PLAIN,
    ) -> Domain:
        """For code that has so many `copies` already."""
        strides, offsets = [], [0]
        for piece, extent in pieces:
            if extent <= UNROLLED and copies * len(offsets) * extent <= _MOST_COPIES:
                offsets = [x + n * piece[1] for x in offsets for n in range(extent)]
            else:
                parent = self._axis(Loop(piece, parent, order), extent)
                strides.append((parent, piece[1]))
        return Domain(tuple(strides), tuple(offsets))

    def _lay_out_outputs(self) -> None:
        pieces = self._pieces(_OUTPUTS, self.shapes.size[self.roots[0]])
        rows = [x for x in pieces if x[0] not in self._lessons.serial]
        least = _LEAST_PACKETS * self.target.lanes if self.is_across else UNROLLED + 1
        while len(rows) > 1 and rows[-1][1] < least:
            rows.pop()
        if not self._are_enough([extent for _, extent in rows]):
            raise _UnfitError
        self.row = Index(0, tuple([(self._axis(Loop(x, None), n), x[1]) for x, n in rows]))
        self.rows = len(rows)
        self.domain = self._domain([x for x in pieces if x not in rows])

    def _are_enough(self, extents: Sequence[int]) -> bool:
        if self.is_across:
            return max(extents, default=0) >= _LEAST_PACKETS * self.target.lanes
        return prod(extents) >= _LEAST_ROWS

    def _serialise(self, axes: Collection[int], blamed: int) -> None:
        """Makes loops of these row axes, and starts again, unless too few rows would be left."""
        if self._are_enough([self.extents[x] for x in range(self.rows) if x not in axes]):
            self._lessons.serial.update(self.loops[axis].piece for axis in axes)
            self._lessons.blamed = blamed
            raise _RetryError

    def _through(self, index: Index, view: g.AffineMap) -> Index:
        try:
            return through(index, view, self.extents)
        except SplitNeededError as split:
            name, stride = piece = self.loops[split.axis].piece
            self._lessons.cuts[name].add(stride * split.inner)
            if piece in self._lessons.serial:
                self._lessons.serial.add((name, stride * split.inner))
            raise _RetryError from None

    def _lacking(self, index: Index) -> set[int]:
        """The row axes along which it does not move."""
        return set(range(self.rows)).difference([axis for axis, _ in index.strides])

    def around(self, axis: int | None) -> list[int]:
        """A loop, and those that it is in."""
        return [] if axis is None else [axis, *self.around(self.loops[axis].parent)]

    def innermost(self, index: Index) -> int | None:
        return index.strides[-1][0] if index.strides and index.strides[-1][0] >= self.rows else None

    def _evaluations(self, indices: Iterable[Index]) -> int:
        """How many elements a row computes for these."""
        chains = [self.around(self.innermost(index)) for index in indices]
        return sum([prod([self.extents[axis] for axis in chain]) for chain in chains])

    # Terms

    def _ask(self, position: int, indices: Iterable[Index]) -> None:
        if position not in self.asked:
            self.asked[position] = {}
            heapq.heappush(self._waiting, (-self.shapes.rank[position], position))
        self.asked[position].update(dict.fromkeys(indices))

    def is_uniform(self, position: int) -> bool:
        return self.shapes.size[position] == 1 or self.shapes.terms[position].op in g.SCALARS

    def _decide(self, position: int) -> None:
        """All of its users have been decided."""
        shapes, indices = self.shapes, list(self.asked[position])
        outside = self._is_needed_outside
        is_shared = position not in self.roots and (
            position in self._stored or any(outside.get(x, True) for x in shapes.users[position])
        )
        if position not in self.roots and self._is_input(position, indices, is_shared):
            return self._read(position, indices)
        try:
            if shapes.terms[position].op is not g.VIEW:
                indices = self._keep_locally(position, indices)
            self._pass_on(position, indices)
        except MisalignedError:
            if position in self.roots:
                raise _UnfitError from None
            self._lessons.inputs.add(position)
            raise _RetryError from None
        passes = shapes.folds[position].passes if position in shapes.folds else ()
        outside.update(dict.fromkeys((position, *passes), is_shared))
        return None

    def _is_input(self, position: int, indices: list[Index], is_shared: bool) -> bool:
        shapes, cost = self.shapes, self.shapes.cost[position]
        if not shapes.is_open(position) or position in self._lessons.inputs:
            return True
        if position in self._stored or len(indices) > 4 * _MOST_COPIES:
            return True
        if shapes.terms[position].op is g.VIEW:
            return False
        is_costly = cost > _WORTH_SHARING or position in shapes.folds
        is_full = self._copies > _MOST_TERMS or self._fold_count >= _MOST_FOLDS
        if ((is_shared and is_costly) or is_full) and not shapes.is_broadcast(
            position, NEVER_STORED
        ):
            return True
        lacking = set().union(*map(self._lacking, indices))
        if len(lacking) < self.rows and not (lacking and is_costly):
            return False
        # A reduction of little weight is better stored than made to change the whole nest.
        work = shapes.size[shapes.operands(position)[0]] * max(cost // FOLD_COST, 1)
        if 0 not in lacking or 4 * work > shapes.size[self.roots[0]]:
            self._serialise(lacking, position)
        self.tabulated.append(position)
        return True

    def _pass_on(self, position: int, indices: list[Index]) -> None:
        shapes = self.shapes
        if shapes.terms[position].op is g.VIEW:
            view = shapes.view(position)
            passed = {index: [self._through(index, view)] for index in indices}
        elif (fold := shapes.folds.get(position)) is not None:
            passed = {index: self._fold(position, fold, index, len(indices)) for index in indices}
            self._fold_count += 1
        else:
            passed = {index: [index] for index in indices}
        self.passed[position] = passed
        wanted = [x for each in passed.values() for x in each]
        self._copies += len(indices)
        for operand in shapes.operands(position):
            self._ask(operand, [Index()] if self.is_uniform(operand) else wanted)

    def _fold(self, position: int, fold: AxisFold, index: Index, copies: int) -> list[Index]:
        """Reductions share a loop if they are alike, and neither can need the other."""
        first, parent = self._through(index, fold.first), self.innermost(index)
        order = self.order(position)
        name = (self.shapes.level[position], fold.length, fold.inner > 1, fold.op is ops.MULADD)
        if (key := (name, parent, order)) not in self._shared:
            pieces = self._pieces(name, fold.length)
            self._shared[key] = self._domain(pieces, copies, parent, order)
        domain = self._shared[key]
        self.folds[position, index] = tuple([axis for axis, _ in domain.strides])
        indices = domain.indices(first, fold.inner)
        if fold.op is ops.MULADD:
            self._make_room_for_tile(position, fold, indices[0])
        return indices

    def order(self, position: int) -> Order:
        """A row is summed as a flat kernel would, so that fusing it changes no bit."""
        fold, is_float = self.shapes.folds[position], self.shapes.terms[position].dtype.is_float
        if fold.op is not ops.ADD or not is_float or fold.length <= UNROLLED:
            return Order.PLAIN
        if fold.inner > 1:
            return Order.RUNS if fold.length > LONGEST_RUN else Order.PLAIN
        if fold.length < SHORT_BLOCK[self.target.gpu]:
            return Order.PLAIN if self.target.gpu else Order.LANES
        return Order.LANE_RUNS

    def _make_room_for_tile(self, position: int, fold: AxisFold, index: Index) -> None:
        """A product reuses one factor along its rows, and the other along a loop."""
        if not self.is_across:
            raise _UnfitError
        views = [x for x in fold.operands if self.shapes.terms[x].op is g.VIEW]
        idle = [self._lacking(self._through(index, self.shapes.view(x))) for x in views]
        if len(idle) == 2 and all(idle):
            for axes in sorted(idle, key=lambda axes: prod([self.extents[x] for x in axes])):
                self._serialise(axes, position)

    # Local arrays

    def _runs(self, indices: list[Index]) -> list[Run]:
        """The least that cover the indices. Those that move alike from row to row share one."""
        groups: defaultdict[tuple[tuple[int, int], ...], list[Index]] = defaultdict(list)
        for index in indices:
            groups[tuple([x for x in index.strides if x[0] < self.rows])].append(index)
        runs = []
        for strides, group in groups.items():
            inner = [Index(x.offset, x.strides[len(strides) :]) for x in group]
            bounds = [x.bounds(self.extents) for x in inner]
            low, high = min(bounds)[0], max([x for _, x in bounds])
            gaps = [x.offset - low for x in inner] + [y for x in inner for _, y in x.strides]
            step = gcd(*gaps) or 1
            runs.append(Run(Index(low, strides), step, (high - low) // step + 1, tuple(group)))
        return runs

    def _reserve(self, position: int, run: Run) -> bool:
        lanes = self.target.lanes if self.is_across else 1
        size = run.length * lanes * self.shapes.terms[position].dtype.size
        # A warp's lanes could not see each other's elements without waiting.
        if self._local_bytes + size > _LOCAL_BYTES or (self.target.gpu and not self.is_across):
            return False
        self._local_bytes += size
        return True

    def _keep_locally(self, position: int, indices: list[Index]) -> list[Index]:
        """The indices at which the term is computed."""
        computed: list[Index] = []
        for run in self._runs(indices):
            repeats = self._evaluations(run.requests) / run.length - 1
            is_worthy = repeats * self.shapes.cost[position] >= _WORTH_LOCAL
            if is_worthy and self._reserve(position, run):
                domain = self._domain(self._pieces((position, run.length), run.length))
                self.runs[position].append(run._replace(domain=domain))
                computed += domain.indices(run.first, run.step)
            elif is_worthy and repeats > 4:
                raise _UnfitError
            else:
                computed += run.requests
        return list(dict.fromkeys(computed))

    def _read(self, position: int, indices: list[Index]) -> None:
        self.inputs.append(position)
        if not self.is_across or self.shapes.terms[position].op is g.IOTA:
            return
        for run in self._runs(indices):
            stride = dict(run.first.strides).get(self.rows - 1, 0)
            if stride not in (0, 1) and self._lacking(run.first):  # Other rows can share it then.
                self._serialise([self.rows - 1], position)
            evaluations = self._evaluations(run.requests)
            if self.target.gpu or not stride or run.length == 1 or run.length > 4 * evaluations:
                continue
            is_transposed = stride != 1 and run.step == 1
            if is_transposed or (evaluations >= 2 * run.length > 2 * UNROLLED):
                if not self._reserve(position, run):
                    raise _UnfitError
                pieces = self._pieces((position, run.length), run.length)
                domain = None if is_transposed else self._domain(pieces)
                self.runs[position].append(run._replace(domain=domain))

    def vector_axes(self) -> set[int]:
        if self.is_across:
            return {self.rows - 1}
        return set(range(self.rows, len(self.loops))) - {loop.parent for loop in self.loops}

    def _require_vectors(self) -> None:
        """Lanes that share a row need long loops over contiguous memory."""
        vectors, terms = self.vector_axes(), self.shapes.terms
        indices = [x for p in self.inputs if terms[p].op is not g.IOTA for x in self.asked[p]]
        indices += self.domain.indices(self.row)
        indices += [x for runs in self.runs.values() for run in runs for x in run.requests]
        is_strided = any(axis in vectors and x != 1 for y in indices for axis, x in y.strides)
        is_short = any(self.extents[x] < _LEAST_PACKETS * self.target.lanes for x in vectors)
        if not vectors or is_strided or is_short:
            raise _UnfitError
