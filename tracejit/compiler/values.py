"""Emits the code that computes a fusion's terms at given indices. Start at `Values.at`.

A view or a gather is never a copy: it asks for its source at other indices, and so on down to the
loads. That is all there is to fusing them. Indices from the user are bounds-checked on the way, and
`FaultReports` tells the host of the bad ones.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from tracejit.compiler import expand, neighbours, rows
from tracejit.compiler.indices import IndexAnalysis
from tracejit.compiler.lanes import common_value
from tracejit.compiler.placement import Nesting
from tracejit.compiler.places import Pieces, Place, Ramp, RollMap, ViewMap, piece, through, window
from tracejit.compiler.terms import Fusion, GatherAttributes, Output, ScatterAttributes, Term
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from tracejit.ir.graph import Location
from tracejit.ir.kernel import UNIFORM, VARYING, Operand, Role, Value
from tracejit.ir.sizes import EXTENTS, OFFSET, STRIDES, Size, size_of

if TYPE_CHECKING:
    from tracejit.compiler.products import Products
    from tracejit.compiler.regions import Regions


_NOT_READING = (g.FETCHED, g.MEMORY)  # These name their operand, and read none of its elements.
# On a GPU, a branch keeps the loads after it from starting early, so several reports share one.
# With no branch at all, the assembler would start so many that it ran out of registers.
_REPORTS_PER_BRANCH = 8


class Values:
    """The state of one fusion's lowering, which the tiling and all sinks share."""

    def __init__(self, b: Builder, fusion: Fusion, constants: Mapping[int, bytes]) -> None:
        self.b = b
        self.fusion = fusion
        self.terms = terms = fusion.terms
        self.lines = _lines_of(terms)
        self._constants, self._bounds = constants, dict(fusion.bounds)
        self.indices = IndexAnalysis(terms, constants)
        self.read_ahead = 0  # How far beyond a packet's own elements its loads prefetch.
        self.loop_depth = 0  # Of the symbolic loops around the code that is being written.
        self._uniform: dict[int, Value] = {}
        inputs = [p for p, term in enumerate(terms) if term.op is g.BUFFER]
        self._names = {p: f"in{n}" for n, p in enumerate(inputs)}
        self._names.update({p: f"out{n}" for n, p in enumerate(fusion.outputs)})
        # `nesting` and `regions` are None without regions, and `products` without products.
        self.nesting = Nesting(fusion) if any(term.op is g.REGION for term in terms) else None
        self.regions: Regions = None  # type: ignore[assignment]
        self.products: Products = None  # type: ignore[assignment]
        # For a region's targets and the effects on them, the `UPDATED` output that has the buffer.
        self.owners: dict[int, int] = {}
        for position, term in enumerate(terms):
            if term.op is g.UPDATED:
                memories = terms[term.operands[1]].attribute.memories
                self.owners[memories[term.attribute.slot]] = position
        for position, term in enumerate(terms):
            if term.op in g.EFFECTS and term.operands[0] in self.owners:
                self.owners[position] = self.owners[term.operands[0]]
        self.reports = FaultReports(b, terms)
        self.neighbours = neighbours.find(self)

    def pointer(self, position: int) -> Value:
        """The kernel's parameter for the buffer of an input or an output."""
        position = self.owners.get(position, position)
        dtype = self.terms[position].dtype.stored
        return self.b.parameter(self._names[position], dtype, Role.BUFFER, position)

    def size(self, position: int) -> Value:
        """How many elements a term has, as a uniform value."""
        if self.terms[position].op is g.LOCAL:
            return self.b.constant(self.terms[position].attribute, INT64)
        position = self.owners.get(position, position)
        if self.terms[position].op is g.SCATTER and self.terms[position].attribute.like is not None:
            position = self.terms[position].attribute.like
        return self.b.size(f"{self._names.get(position, 'source')}.size", size_of(position))

    def hoist_broadcasts(self, users: Iterable[int] | None = None) -> None:
        """Computes here, once for all packets, the one-element operands of `users` or of all terms.

        They are reused at every place until `forget_broadcasts`, which must come before the stage
        ends.
        """
        origin = Place(self.b.constant(0, INT64), self.b.constant(True, BOOL))
        # Set already, since a one-element term may read a longer term that broadcasts another.
        self._uniform = origin.known
        for term in self.terms if users is None else [self.terms[x] for x in users]:
            one_lane = self.fusion.single if term.op in g.BARRIERS else term.single
            for slot, operand in enumerate(term.operands):
                indexed = slot < term.indexed
                is_target = (indexed and term.op in g.EFFECTS) or term.op in _NOT_READING
                is_target = is_target or self.terms[operand].op in g.SYMBOLS
                if self.terms[operand].single and (indexed or not one_lane) and not is_target:
                    self.at(operand, origin)

    def forget_broadcasts(self) -> None:
        self._uniform = {}

    def at(self, position: int, place: Place) -> Value:
        """The value of a term at a place. Emits whatever it needs that `place.known` lacks."""
        known, missing, stack = place.known, set(), [position]
        while stack:
            wanted = stack.pop()
            if wanted in self._uniform:
                known[wanted] = self._uniform[wanted]
            elif wanted not in known and wanted not in missing:
                missing.add(wanted)
                term = self.terms[wanted]
                if term.op is g.REGION:
                    stack += self.regions.needs(wanted)
                elif wanted in self.neighbours:
                    stack += self.neighbours[wanted].needs
                else:
                    stack += term.operands[term.indexed :]
        outer = self.b.line
        for wanted in sorted(missing):
            self.b.line = self.lines[wanted]
            known[wanted] = self._compute(wanted, place)
        self.b.line = outer
        return known[position]

    def _compute(self, position: int, place: Place) -> Value:
        """Emits one term, whose elementwise operands are known at `place`."""
        b, term = self.b, self.terms[position]
        op = term.op
        if op.reference is None:
            return self._structural(position, place)
        operands = tuple([place.known[operand] for operand in term.operands])
        if op in (ops.QUOTIENT, ops.REMAINDER) and self.terms[term.operands[1]].op in g.SCALARS:
            x, divisor = operands
            multiplier = self.scalar(term.operands[1], "multiplier", expand.multiplier_for)
            shift = self.scalar(term.operands[1], "shift", expand.shift_for)
            quotient = expand.divide(x, divisor, multiplier, shift)
            result = quotient if op is ops.QUOTIENT else expand.remainder(x, divisor, quotient)
            return result.named(op.name)
        if op.cost < ops.SIN.cost:
            return b.elementwise(op, term.dtype, operands)
        b.comment(op.name)
        return b.elementwise(op, term.dtype, operands).named(op.name)

    def _structural(self, position: int, place: Place) -> Value:
        """Emits a term that is not elementwise. One with several results gives them by slot."""
        term = self.terms[position]
        if term.op in g.SCALARS:
            return self.scalar(position)
        if term.op is g.IOTA:
            return place.index_as(term.dtype).named("index")
        if term.op is g.BUFFER:
            pointer = self.pointer(position)
            if self.read_ahead and not term.single:
                place.prefetch(pointer, self.read_ahead)
            return place.load(pointer).named(f"{pointer.name}.value").cast(term.dtype)
        if term.op is g.REGION:
            return self.regions.run(position, place)  # type: ignore[return-value]
        if term.op is g.RESULT:
            return place.known[term.operands[0]].get(term.attribute)  # type: ignore[attr-defined]
        if term.op is g.MATVEC:
            return self.products.matvec(position, place)  # type: ignore[return-value]
        if position in place.sources:
            return self.at(term.operands[0], place.sources[position])
        if term.op is g.VIEW:
            return self.at(term.operands[0], self.through_view(position, place))
        if term.op is g.ROLL:
            return self.at(term.operands[0], self._through_roll(position, place))
        assert term.op is g.GATHER
        return self._gather(position, place)

    def _gather(self, position: int, place: Place) -> Value:
        """Emits a gather by the widest loads that its indices allow. Masked lanes read zero."""
        b, term = self.b, self.terms[position]
        if (near := self.neighbours.get(position)) is not None:
            key = (near.members[0].position, place)
            return b.once(key, lambda: neighbours.NeighbourLoads(self, near, place)).read(position)
        source, where = term.operands[0], self.checked_place(position, place)
        if self.terms[source].op is g.BUFFER and source not in self._uniform:
            pointer, where = self.pointer(source), self.as_ramp(position, place, where)
            if term.row_length == 1 and where.ramp is None and self.may_agree(where):
                value = self._load_agreed(pointer, where, place.mask)
            else:
                value = rows.load(pointer, where, term.row_length, term.attribute.column)
            return value.named(f"{pointer.name}.value").cast(term.dtype)
        value = self.at(source, rows.element(where, term.row_length, term.attribute.column))
        return b.select(where.mask, value, 0)

    def may_agree(self, where: Place) -> bool:
        """Whether to test if a CPU's lanes are at one index, as in a loop over a shared list."""
        return self.loop_depth > 0 and not self.b.target.gpu and where.index.kind is VARYING

    def _load_agreed(self, pointer: Value, where: Place, running: Value) -> Value:
        """A gather that becomes one scalar load whenever the `running` lanes have one index."""
        b, (index, agree) = self.b, common_value(where.index, running)
        value = b.variable("value", b.constant(0, pointer.dtype, VARYING))
        is_used = b.any(where.mask)
        b.branch(
            agree,
            "one_index",
            lambda: value.set(b.select(where.mask, b.load(pointer, index, is_used), 0)),
            lambda: value.set(where.load(pointer)),
        )
        return value.get()

    def as_ramp(self, position: int, place: Place, where: Place) -> Place:
        """`where`, the target of an access at `place`, with a `ramp` if it is likely contiguous."""
        b, is_certain = self.b, self.indices.counts_up(position)
        if (
            b.target.gpu
            or place.start is None
            or not (is_certain or self.indices.has_rows(position))
        ):
            return where
        start, holds = b.extract(where.index, 0), b.constant(True, BOOL)
        if not is_certain:
            holds = ~b.any(where.index.ne(start + b.lane_numbers(start.dtype)) & where.mask)
        return Place(where.index, where.mask, Ramp(start.cast(INT64).named("first"), 1, holds))

    def scalar(
        self,
        position: int,
        name: str = "scalar",
        derive: Callable[[DType, bytes], bytes] | None = None,
    ) -> Value:
        """A scalar term, as a constant or a parameter. The host applies `derive` to its bytes."""
        dtype = self.terms[position].dtype
        result = dtype if derive is None else dtype.unsigned
        data = self._constants.get(position)
        if data is not None:
            return self.b.constant(data if derive is None else derive(dtype, data), result)
        source = (position, derive)
        return self.b.parameter(name, result.stored, Role.SCALAR, source).cast(result)

    def extents(self, position: int) -> list[Size]:
        """The extents of a view's axes but the first.

        Views of one shape get the same formulas, so that their indices are unravelled only once.
        """
        view = self.terms[position].attribute
        return [size_of(view.like, STRIDES + view.rank + axis) for axis in range(view.rank - 1)]

    def _map(self, position: int) -> ViewMap:
        b, view = self.b, self.terms[position].attribute
        strides = [
            b.constant(view.stride, INT64)
            if axis == view.rank - 1 and view.stride is not None
            else b.size("stride", size_of(position, STRIDES + axis))
            for axis in range(view.rank)
        ]
        offset, counter = b.size("offset", size_of(position, OFFSET)), INT64 if view.huge else INT32
        return ViewMap(offset, strides, self.extents(position), view.stride, counter)

    def _roll(self, position: int) -> RollMap:
        rank, is_huge, *_ = self.terms[position].attribute
        sizes = [size_of(position, EXTENTS + number) for number in range(2 * rank)]
        return RollMap(sizes[:rank], sizes[rank:], INT64 if is_huge else INT32)

    def crossing_views(self) -> list[int]:
        """The transposed views that the outputs read, if the order of visiting is free."""
        fusion, terms = self.fusion, self.terms
        if len(fusion.outputs_of(Output.STORE, Output.INTERLEAVE)) < len(fusion.outputs):
            return []
        views = (position for position in fusion.lanewise() if terms[position].op is g.VIEW)
        return [position for position in views if terms[position].attribute.crosses is not None]

    def locator(self, position: int) -> Callable[[Value], tuple[Value, Value]]:
        """A function from an index into a view or a roll to its source's: see `Pieces.locate`."""
        if self.terms[position].op is g.ROLL:
            return self._roll(position).piece
        return partial(piece, m=self._map(position))

    def through_view(self, position: int, place: Place) -> Place:
        """The place in a view's source that corresponds to `place` in the view."""
        b, term, m = self.b, self.terms[position], self._map(position)
        result, view = through(b, place, m), term.attribute
        if view.narrow and place.start is not None and b.target.permute and not b.target.gpu:
            result.window = window(place.start, m, self.size(term.operands[0]))
        elif view.stride == 1 and view.rank > 1 and term.dtype.size < 4:  # Nothing gathers those.
            self._offer_pieces(position, place, result)
        return result

    def _through_roll(self, position: int, place: Place) -> Place:
        result = self._roll(position).through(self.b, place)
        self._offer_pieces(position, place, result)
        return result

    def _offer_pieces(self, position: int, place: Place, result: Place) -> None:
        term = self.terms[position]
        if term.attribute.is_long and place.start is not None:
            result.pieces = Pieces(place.start, self.locator(position), self.size(term.operands[0]))

    def checked_place(self, position: int, place: Place, array: int | None = None) -> Place:
        """The place that a gather or an effect indexes, checked against its operand or `array`.

        Lanes with a bad index are reported, and masked off in the result.
        """
        term = self.terms[position]
        index = self.at(term.operands[1], place)
        active = self.at(term.operands[2], place)
        # One lane can read for all.
        is_shared = term.op is g.GATHER and index.kind is UNIFORM and active.kind is UNIFORM
        active = active if is_shared and place.is_occupied else active & place.mask
        # Negative indices become huge, so one unsigned comparison checks both ends.
        bits = UINT64 if term.attribute.huge or index.dtype.bits == 64 else UINT32
        unsigned = index.cast(bits)
        size = self.size(self._bounds.get(position, term.operands[0] if array is None else array))
        size = size if term.row_length == 1 else size // term.row_length
        if term.attribute.wraps and index.dtype.is_signed:
            unsigned = self.b.select(index < 0, unsigned + size.cast(bits), unsigned)
        inside = (unsigned < size.cast(bits)).named("in_range")
        if term.attribute.checked:
            self.reports.add(self.reports.slots[position], index, (active & ~inside).named("bad"))
        return Place(unsigned.bitcast(INT64 if bits is UINT64 else INT32), active & inside)


def _lines_of(terms: Sequence[Term]) -> list[Location | None]:
    """Each term's source line. A term that has none, such as a load, takes its first user's."""
    lines = [term.line for term in terms]
    for position in reversed(range(len(terms) if any(lines) else 0)):
        for operand in terms[position].operands:
            lines[operand] = terms[operand].line or lines[position]
    return lines


class FaultReports:
    """Emits the code that tells the host of bad indices, in the buffer of `Role.FAULTS`."""

    def __init__(self, b: Builder, terms: tuple[Term, ...]) -> None:
        self._b = b
        self._checked = tuple(
            position
            for position, term in enumerate(terms)
            if isinstance(term.attribute, GatherAttributes | ScatterAttributes)
            and term.attribute.checked
        )
        # Where each checked term has its flag in the buffer.
        self.slots = {position: 1 + 2 * number for number, position in enumerate(self._checked)}

    @property
    def _faults(self) -> Value:
        return self._b.parameter("faults", INT64, Role.FAULTS, self._checked)

    def add(self, slot: Operand, index: Value, bad: Value) -> None:
        """Reports at `slot` the `index` of one of the lanes in `bad`, if there are any."""
        b, faults, slot = self._b, self._faults, self._b.coerce(slot, INT64)
        if b.target.gpu:
            waiting = b.deferred("reports", self._report_together)
            waiting.append((slot, index, bad))
            if len(waiting) == _REPORTS_PER_BRANCH:
                self._report_together(waiting)
            return

        def start() -> tuple[list[Value], Value]:
            with b.when(b.any(bad), "bad_index", rare=True) as block:
                lane = b.apply(ops.TZCNT, b.ballot(bad)) if bad.kind is not UNIFORM else 0
                culprit = b.extract(index, lane).cast(INT64)
                b.store(faults, 0, 1)
                return block, culprit

        # The columns of a row have one index, and so share the test.
        block, culprit = b.once(("report", bad, index), start)
        with b.within(block):
            b.store(faults, slot, 1)
            b.store(faults, slot + 1, culprit)

    def _report_together(self, waiting: list[tuple[Value, Value, Value]]) -> None:
        b, one = self._b, self._b.constant(1, INT64)
        is_any = reduce(operator.or_, [x[2] for x in waiting], b.constant(False, BOOL))
        with b.when(b.any(is_any), "bad_index", rare=True):
            for slot, index, bad in waiting:
                b.scatter(self._faults, slot, one, bad)
                b.scatter(self._faults, slot + 1, index.cast(INT64), bad)
            b.store(self._faults, 0, 1)
        waiting.clear()
