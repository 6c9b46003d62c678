"""Finds a nest's axes, and the indices at which it needs each term. Start at `find_requests`.

The outputs are requested at every index, and each term passes its requests on to its operands. A
term is *inline*, *local* (computed once for the row, and then read) or an *input*. The search
begins with one parallel axis, and starts again whenever it finds a new constraint: a view splits an
axis in two, or a value that is shared along a row axis makes that axis a sequential loop.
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
    AffineIndex,
    AxisFold,
    MisalignedError,
    Shapes,
    SplitNeededError,
    through,
)
from tracejit.compiler.terms import LONGEST_RUN, SHORT_BLOCK, reachable
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.kernel import Target
from tracejit.ir.nest import Order

NEVER_STORED = 32  # A broadcast of so many times its inputs is computed again by each kernel.
UNROLLED = 8  # The longest axis that is unrolled.
_MOST_COPIES = 64  # Of one term, by unrolling.
_MOST_TERMS, _MOST_FOLDS = 2000, 10  # With their copies. What is left goes to other kernels.
_MOST_ATTEMPTS = 64
_LOCAL_BYTES = 2**19  # For a packet, or a row. They should stay in a core's own cache.
_WORTH_LOCAL = 6  # The cost of the repeated work on an element.
_WORTH_SHARING = 16  # A costlier term is not computed by two kernels, or by two rows.
_LEAST_ROWS = 8  # For lanes that share a row.
_LEAST_PACKETS = 3  # Along a vector axis.
_OUTPUTS = "outputs"  # The name of the domain of the outputs.

# Names an axis across attempts: the flat range that it is part of, and its stride there.
Piece = tuple[Hashable, int]


class Loop(NamedTuple):
    """What is known of an axis besides its extent."""

    piece: Piece
    parent: int | None
    order: Order = Order.PLAIN


class Domain(NamedTuple):
    """A flat range as loops, and the offsets that unrolled axes add."""

    strides: tuple[tuple[int, int], ...]
    offsets: tuple[int, ...]

    def indices(self, start: AffineIndex, step: int = 1) -> list[AffineIndex]:
        strides = [(axis, stride * step) for axis, stride in self.strides]
        return [start.plus(offset * step, strides) for offset in self.offsets]


class Footprint(NamedTuple):
    """Evenly spaced elements of a term that one row needs, and their copy in a local array."""

    first: AffineIndex
    step: int
    length: int
    requests: tuple[AffineIndex, ...]
    # The loops that fill the local array, or None if it is transposed from an input.
    domain: Domain | None = None


@dataclass
class _Constraints:
    """What earlier attempts have found, and the next must respect."""

    # For each flat range, the strides at which it is split into axes.
    cuts: defaultdict[Hashable, set[int]] = field(default_factory=lambda: defaultdict(set))
    inputs: set[int] = field(default_factory=set)  # Terms that the nest cannot compute.
    serial: set[Piece] = field(default_factory=set)  # Axes of the outputs that are no row axes.
    blamed: int | None = None  # The term that last added to `serial`.


class _RetryError(Exception):
    """The attempt has added a constraint, and must start again."""


class _UnfitError(Exception):
    """No good nest has this arrangement of lanes."""


def find_requests(
    shapes: Shapes, roots: Sequence[int], stored: Collection[int], target: Target
) -> Requests | None:
    """The requests of a nest whose outputs are `roots`, or None if there is no good nest."""
    first = Requests.has_reuse(shapes, roots)
    cuts: defaultdict[Hashable, set[int]] = defaultdict(set)
    for is_across in (first, not first):
        constraints = _Constraints(cuts)
        for _ in range(_MOST_ATTEMPTS):
            try:
                found = Requests(shapes, roots, stored, target, is_across, constraints)
                return found if found.folds else None
            except _RetryError:
                continue
            except _UnfitError:
                if not is_across or constraints.blamed is None or constraints.blamed in roots:
                    break
                constraints = _Constraints(cuts, constraints.inputs | {constraints.blamed})
    return None


class Requests:
    """One attempt at laying out a nest, which the constructor makes.

    If it `is_across` rows, each lane has a row of its own. Otherwise the lanes share one.
    """

    def __init__(
        self,
        shapes: Shapes,
        roots: Sequence[int],
        stored: Collection[int],
        target: Target,
        is_across: bool,
        constraints: _Constraints,
    ) -> None:
        self.shapes, self.roots, self.target, self.is_across = shapes, roots, target, is_across
        self._stored, self._constraints = stored, constraints
        self.extents: list[int] = []
        self.loops: list[Loop] = []  # For each axis. The row axes come first.
        self.inputs: list[int] = []
        self.tabulated: list[int] = []
        self.footprints: defaultdict[int, list[Footprint]] = defaultdict(list)
        # For each inline term and index, the indices of its operands. A fold has several.
        self.passed: dict[int, dict[AffineIndex, list[AffineIndex]]] = {}
        # For each fold and index, its axes.
        self.folds: dict[tuple[int, AffineIndex], tuple[int, ...]] = {}
        self.asked: dict[int, dict[AffineIndex, None]] = {}  # For each term, where it is needed.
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
        found = reachable(roots, lambda x: shapes.operands(x) if shapes.level[x] else ())
        return any(x in shapes.folds and shapes.is_broadcast(shapes.operands(x)[0]) for x in found)

    # Axes

    def _pieces(self, name: Hashable, size: int) -> list[tuple[Piece, int]]:
        """The axes that a flat range has been split into, with their extents, outermost first."""
        strides = sorted({1, size, *self._constraints.cuts[name]}, reverse=True)
        return [((name, inner), outer // inner) for outer, inner in pairwise(strides)]

    def _axis(self, loop: Loop, extent: int) -> int:
        """Adds an axis, and gives its number."""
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
        """Makes each piece a loop, or unrolls it if it is short and `copies` are still few."""
        strides, offsets = [], [0]
        for piece, extent in pieces:
            if extent <= UNROLLED and copies * len(offsets) * extent <= _MOST_COPIES:
                offsets = [x + n * piece[1] for x in offsets for n in range(extent)]
            else:
                parent = self._axis(Loop(piece, parent, order), extent)
                strides.append((parent, piece[1]))
        return Domain(tuple(strides), tuple(offsets))

    def _lay_out_outputs(self) -> None:
        """Divides the outputs' range into the row axes, `row`, and the loops inside, `domain`."""
        pieces = self._pieces(_OUTPUTS, self.shapes.size[self.roots[0]])
        rows = [x for x in pieces if x[0] not in self._constraints.serial]
        least = _LEAST_PACKETS * self.target.lanes if self.is_across else UNROLLED + 1
        while len(rows) > 1 and rows[-1][1] < least:
            rows.pop()
        if not self._are_enough([extent for _, extent in rows]):
            raise _UnfitError
        self.row = AffineIndex(0, tuple([(self._axis(Loop(x, None), n), x[1]) for x, n in rows]))
        self.rows = len(rows)
        self.domain = self._domain([x for x in pieces if x not in rows])

    def _are_enough(self, extents: Sequence[int]) -> bool:
        if self.is_across:
            return max(extents, default=0) >= _LEAST_PACKETS * self.target.lanes
        return prod(extents) >= _LEAST_ROWS

    def _serialise(self, axes: Collection[int], blamed: int) -> None:
        """Makes loops of these row axes, and starts again, unless too few rows would be left."""
        if self._are_enough([self.extents[x] for x in range(self.rows) if x not in axes]):
            self._constraints.serial.update(self.loops[axis].piece for axis in axes)
            self._constraints.blamed = blamed
            raise _RetryError

    def _through(self, index: AffineIndex, view: g.AffineMap) -> AffineIndex:
        """An index mapped through a view. If an axis must be split first, the attempt restarts."""
        try:
            return through(index, view, self.extents)
        except SplitNeededError as split:
            name, stride = piece = self.loops[split.axis].piece
            self._constraints.cuts[name].add(stride * split.inner)
            if piece in self._constraints.serial:
                self._constraints.serial.add((name, stride * split.inner))
            raise _RetryError from None

    def _lacking(self, index: AffineIndex) -> set[int]:
        """The row axes on which an index does not depend."""
        return set(range(self.rows)).difference([axis for axis, _ in index.strides])

    def around(self, axis: int | None) -> list[int]:
        """An axis and the loops around it, innermost first."""
        return [] if axis is None else [axis, *self.around(self.loops[axis].parent)]

    def innermost(self, index: AffineIndex) -> int | None:
        """The innermost loop on which an index depends, or None if it only has row axes."""
        return index.strides[-1][0] if index.strides and index.strides[-1][0] >= self.rows else None

    def _evaluations(self, indices: Iterable[AffineIndex]) -> int:
        """How many elements each row computes, to have a term at these indices."""
        chains = [self.around(self.innermost(index)) for index in indices]
        return sum([prod([self.extents[axis] for axis in chain]) for chain in chains])

    # Terms

    def _ask(self, position: int, indices: Iterable[AffineIndex]) -> None:
        """Requests a term at some indices, and queues it for `_decide`."""
        if position not in self.asked:
            self.asked[position] = {}
            heapq.heappush(self._waiting, (-self.shapes.rank[position], position))
        self.asked[position].update(dict.fromkeys(indices))

    def is_uniform(self, position: int) -> bool:
        return self.shapes.size[position] == 1 or self.shapes.terms[position].op in g.SCALARS

    def _decide(self, position: int) -> None:
        """Makes a term an input, local or inline. All its users must have been decided."""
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
            self._constraints.inputs.add(position)
            raise _RetryError from None
        passes = shapes.folds[position].passes if position in shapes.folds else ()
        outside.update(dict.fromkeys((position, *passes), is_shared))
        return None

    def _is_input(self, position: int, indices: list[AffineIndex], is_shared: bool) -> bool:
        shapes, cost = self.shapes, self.shapes.cost[position]
        if not shapes.is_fusible(position) or position in self._constraints.inputs:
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

    def _pass_on(self, position: int, indices: list[AffineIndex]) -> None:
        """Requests the operands of a term that is computed at these indices."""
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
            self._ask(operand, [AffineIndex()] if self.is_uniform(operand) else wanted)

    def _fold(
        self, position: int, fold: AxisFold, index: AffineIndex, copies: int
    ) -> list[AffineIndex]:
        """The indices of a reduction's operand. Similar folds at one level share loops."""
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
        """The order in which a flat kernel would sum a fold, so that fusing it changes no bit."""
        fold, is_float = self.shapes.folds[position], self.shapes.terms[position].dtype.is_float
        if fold.op is not ops.ADD or not is_float or fold.length <= UNROLLED:
            return Order.PLAIN
        if fold.inner > 1:
            return Order.RUNS if fold.length > LONGEST_RUN else Order.PLAIN
        if fold.length < SHORT_BLOCK[self.target.gpu]:
            return Order.PLAIN if self.target.gpu else Order.LANES
        return Order.LANE_RUNS

    def _make_room_for_tile(self, position: int, fold: AxisFold, index: AffineIndex) -> None:
        """Makes a loop of a product's row axes, so that a register tile can reuse both factors."""
        if not self.is_across:
            raise _UnfitError
        views = [x for x in fold.operands if self.shapes.terms[x].op is g.VIEW]
        idle = [self._lacking(self._through(index, self.shapes.view(x))) for x in views]
        if len(idle) == 2 and all(idle):
            for axes in sorted(idle, key=lambda axes: prod([self.extents[x] for x in axes])):
                self._serialise(axes, position)

    # Local arrays

    def _footprints(self, indices: list[AffineIndex]) -> list[Footprint]:
        """The least footprints that cover the indices. Those with equal row strides share one."""
        groups: defaultdict[tuple[tuple[int, int], ...], list[AffineIndex]] = defaultdict(list)
        for index in indices:
            groups[tuple([x for x in index.strides if x[0] < self.rows])].append(index)
        footprints = []
        for strides, group in groups.items():
            inner = [AffineIndex(x.offset, x.strides[len(strides) :]) for x in group]
            bounds = [x.bounds(self.extents) for x in inner]
            low, high = min(bounds)[0], max([x for _, x in bounds])
            gaps = [x.offset - low for x in inner] + [y for x in inner for _, y in x.strides]
            step = gcd(*gaps) or 1
            length = (high - low) // step + 1
            footprints.append(Footprint(AffineIndex(low, strides), step, length, tuple(group)))
        return footprints

    def _reserve(self, position: int, footprint: Footprint) -> bool:
        """Takes local memory for a footprint if there is room, and says whether there was."""
        lanes = self.target.lanes if self.is_across else 1
        size = footprint.length * lanes * self.shapes.terms[position].dtype.size
        # A warp's lanes could not see each other's elements without waiting.
        if self._local_bytes + size > _LOCAL_BYTES or (self.target.gpu and not self.is_across):
            return False
        self._local_bytes += size
        return True

    def _keep_locally(self, position: int, indices: list[AffineIndex]) -> list[AffineIndex]:
        """Gives a term local arrays where that saves work. Gives the indices to compute it at."""
        computed: list[AffineIndex] = []
        for footprint in self._footprints(indices):
            repeats = self._evaluations(footprint.requests) / footprint.length - 1
            is_worthy = repeats * self.shapes.cost[position] >= _WORTH_LOCAL
            if is_worthy and self._reserve(position, footprint):
                domain = self._domain(self._pieces((position, footprint.length), footprint.length))
                self.footprints[position].append(footprint._replace(domain=domain))
                computed += domain.indices(footprint.first, footprint.step)
            elif is_worthy and repeats > 4:
                raise _UnfitError
            else:
                computed += footprint.requests
        return list(dict.fromkeys(computed))

    def _read(self, position: int, indices: list[AffineIndex]) -> None:
        """Makes a term an input, with a local copy where it is transposed or read often."""
        self.inputs.append(position)
        if not self.is_across or self.shapes.terms[position].op is g.IOTA:
            return
        for footprint in self._footprints(indices):
            first, step, length, requests, _ = footprint
            stride = dict(first.strides).get(self.rows - 1, 0)
            if stride not in (0, 1) and self._lacking(first):  # Other rows can share it then.
                self._serialise([self.rows - 1], position)
            evaluations = self._evaluations(requests)
            if self.target.gpu or not stride or length == 1 or length > 4 * evaluations:
                continue
            is_transposed = stride != 1 and step == 1
            if is_transposed or (evaluations >= 2 * length > 2 * UNROLLED):
                if not self._reserve(position, footprint):
                    raise _UnfitError
                pieces = self._pieces((position, length), length)
                domain = None if is_transposed else self._domain(pieces)
                self.footprints[position].append(footprint._replace(domain=domain))

    def vector_axes(self) -> set[int]:
        """The axes along which the lanes run."""
        if self.is_across:
            return {self.rows - 1}
        return set(range(self.rows, len(self.loops))) - {loop.parent for loop in self.loops}

    def _require_vectors(self) -> None:
        """Gives up unless lanes that share a row have long loops over contiguous memory."""
        vectors, terms = self.vector_axes(), self.shapes.terms
        indices = [x for p in self.inputs if terms[p].op is not g.IOTA for x in self.asked[p]]
        indices += self.domain.indices(self.row)
        indices += [x for each in self.footprints.values() for y in each for x in y.requests]
        is_strided = any(axis in vectors and x != 1 for y in indices for axis, x in y.strides)
        is_short = any(self.extents[x] < _LEAST_PACKETS * self.target.lanes for x in vectors)
        if not vectors or is_strided or is_short:
            raise _UnfitError
