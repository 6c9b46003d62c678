"""The pass that replaces terms by the outputs of loop nests. Start at `form_nests`.

Only a term that has to be stored anyway starts a nest, and only if flat kernels would store or
repeat something on the way to it. A term for which no good nest is found is left as it is.
`assemble` writes out the nest that some `Requests` describe, with arguments in place of sizes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from math import prod

from tracejit.compiler.nests.requests import (
    NEVER_STORED,
    UNROLLED,
    Footprint,
    Requests,
    find_requests,
)
from tracejit.compiler.nests.shapes import AffineIndex, Shapes
from tracejit.compiler.terms import Graph, Term, reachable
from tracejit.ir import graph as g
from tracejit.ir import nest as n
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.kernel import Target
from tracejit.ir.nest import Argument, Element, Expression, Nest, Part, Space, Statement, Transfer
from tracejit.ir.ops import Op
from tracejit.ir.reductions import identity

_ACCUMULATORS = 8  # So many keep two adders busy, and fit the registers of any machine.
_MOST_TILED_COST = 1500
_FLUSHED = 256  # About so many elements of each row are transposed into an output at a time.
_TASK_COST = 2**15
_MOST_OUTPUTS = 16


def has_axes(graph: Graph) -> bool:
    """Whether `form_nests` could change the graph, for any sizes."""
    reductions = [x.attribute for x in graph.terms if x.op in (g.REDUCE, g.DOT)]
    count = sum(x.blocked or x.columns for x in reductions)
    repeats = any(x.op is g.VIEW and x.attribute.repeats for x in graph.terms)
    return count + repeats > 1


def form_nests(graph: Graph, sizes: Sequence[int], target: Target) -> tuple[Graph, list[int]]:
    """The graph with nests in it, and their arguments, which the caller appends to `sizes`."""
    shapes, terms, slots = Shapes(graph, sizes), list(graph.terms), list(graph.sizes)
    stored = {*graph.roots, *_kept(graph, shapes)}
    needed, starts, numbers = set(graph.roots), {*stored, *shapes.folds}, list[int]()
    for position in reversed(shapes.order):
        if position not in needed:
            continue
        is_start = position in starts and terms[position].op is not g.NEST
        choices = _groups(graph, shapes, position) if is_start and shapes.gains[position] else ()
        for roots in choices:
            found = find_requests(shapes, roots, stored, target)
            if found is None or (len(roots) > 1 and _computed_terms(shapes, found.inputs) & stored):
                continue
            nest, arguments = assemble(found)
            first, inputs = len(sizes) + len(numbers), tuple(found.inputs)
            numbers += arguments
            for number, root in enumerate(roots):
                old = terms[root]
                terms[root] = Term(g.NEST, old.dtype, inputs, False, Part(nest, number), old.line)
                slots[root] = (slots[root][0], *range(first, first + len(arguments)))
            break
        needed.update(terms[position].operands)
        if terms[position].op in (g.NEST, g.MATMUL, g.CALL):
            starts.update(terms[position].operands)
    return graph._replace(terms=terms, sizes=slots), numbers


def _kept(graph: Graph, shapes: Shapes) -> list[int]:
    """The named terms with reductions behind them that every evaluation would compute again."""
    repeated, kept = set(graph.again), []
    for position in shapes.order if repeated else ():
        if position in repeated or not repeated.isdisjoint(shapes.terms[position].operands):
            is_worthy = shapes.level[position] and shapes.cost[position]
            is_worthy = is_worthy and not shapes.is_broadcast(position, NEVER_STORED)
            if is_worthy and position in graph.named:
                kept.append(position)
                repeated.discard(position)
            else:
                repeated.add(position)
    return kept


def _groups(graph: Graph, shapes: Shapes, position: int) -> list[list[int]]:
    """The sets of outputs to try for a nest, best first. Roots of one size may share their work."""
    rank, size = shapes.rank[position], shapes.size[position]
    others = [x for x in graph.roots if shapes.gains[x] and shapes.size[x] == size]
    others = [x for x in others if shapes.rank[x] < rank][:_MOST_OUTPUTS]
    if position not in graph.roots or not others:
        return [[position]]
    work = {
        x for x in _computed_terms(shapes, [position]) if shapes.cost[x] and shapes.size[x] >= size
    }
    group = [position, *[x for x in others if _computed_terms(shapes, [x]) & work]]
    return [group, [position]] if len(group) > 1 else [group]


def _computed_terms(shapes: Shapes, positions: Sequence[int]) -> set[int]:
    """These terms and all that they are computed from, without the leaves."""
    found = reachable(positions, lambda x: shapes.terms[x].operands)
    return {x for x in found if shapes.terms[x].operands}


def assemble(requests: Requests) -> tuple[Nest, list[int]]:
    """The nest, and the values of its arguments."""
    assembler = _Assembler(requests)
    return assembler.nest(), assembler.arguments


class _Assembler:
    def __init__(self, requests: Requests) -> None:
        self._requests, self._shapes = requests, requests.shapes
        self.arguments: list[int] = []
        self._numbers: dict[Hashable, Argument] = {}
        self._bases: dict[tuple[Space, int], list[int]] = {}
        self._expressions: dict[Expression, int] = {}
        self._loops: list[frozenset[int]] = []  # Of each expression.
        self._found: dict[
            tuple[int, AffineIndex], int
        ] = {}  # The expression for a term at an index.
        self._body: list[Statement | Transfer] = []
        self._locals: list[n.Local] = []

    def nest(self) -> Nest:
        r, shapes = self._requests, self._shapes
        extents = [self._argument(("extent", axis), x) for axis, x in enumerate(r.extents)]
        # By level, so that all the reductions of a loop find their local arrays filled.
        for position in sorted(r.asked, key=lambda x: (shapes.level[x], shapes.rank[x])):
            self._term(position)
        self._store_outputs()
        vectors, expressions = r.vector_axes(), tuple(self._expressions)
        axes = [
            n.Axis(extents[axis], x.parent, self._copies(axis), axis in vectors, x.order)
            for axis, x in enumerate(r.loops)
        ]
        tabulated = tuple([r.inputs.index(position) for position in r.tabulated])
        work = sum([(x.op.cost + 1) * self._iterations(x.loops) for x in expressions])
        grain = _TASK_COST * (1 if r.is_across else r.target.lanes) // work
        parts = tuple(self._body), tuple(self._locals), tabulated
        return Nest(tuple(axes), r.rows, expressions, *parts, self._argument("grain", grain or 1))

    def _iterations(self, loops: frozenset[int]) -> int:
        r = self._requests
        return prod([r.extents[axis] for axis in r.around(max(loops, default=None))])

    def _copies(self, axis: int) -> int:
        """How far to unroll a loop around innermost reductions, into a register tile."""
        r = self._requests
        parents = Counter(
            r.loops[x.attribute.axis].parent for x in self._expressions if x.op is n.FOLD
        )
        is_deep = any(r.loops[x].parent == axis for x in parents if x is not None)
        if not parents[axis] or is_deep or r.loops[axis].order not in (n.Order.PLAIN, n.Order.RUNS):
            return 1
        cost = sum([x.op.cost for x in self._expressions if axis in x.loops])
        copies = _ACCUMULATORS
        while copies > 1 and (
            copies > r.extents[axis]
            or copies * parents[axis] > 1.5 * _ACCUMULATORS
            or copies * cost > _MOST_TILED_COST
        ):
            copies //= 2
        return copies

    # Numbers

    def _argument(self, key: Hashable, value: int) -> Argument:
        if (key, value) not in self._numbers:
            self._numbers[key, value] = Argument(len(self.arguments))
            self.arguments.append(value)
        return self._numbers[key, value]

    def _count(self, key: Hashable, value: int) -> n.Integer:
        """A small count as a constant, and any other as an argument."""
        return value if value <= UNROLLED else self._argument(key, value)

    def _element(self, space: Space, array: int, index: AffineIndex) -> Element:
        """The `Element` at an index. Nearby ones, as of an unrolled axis, share a base."""
        bases = self._bases.setdefault((space, array), [] if space is Space.INPUT else [0])
        base = next((x for x in bases if 0 <= index.offset - x <= UNROLLED), None)
        if base is None:
            bases.append(base := index.offset)
        strides = [
            (axis, x if x == 1 else self._argument((space, array, axis), x))
            for axis, x in index.strides
        ]
        start = self._argument((space, array), base) if base or space is Space.INPUT else 0
        return Element(space, array, start, index.offset - base, tuple(strides))

    # Expressions

    def _add(
        self,
        op: Op,
        dtype: DType,
        operands: Sequence[int] = (),
        attribute: Element | n.Reduction | bytes | None = None,
        loops: frozenset[int] | None = None,
    ) -> int:
        """The number of an expression, which is added unless an equal one exists."""
        if loops is None:
            loops = frozenset[int]().union(*[self._loops[x] for x in operands])
        expression = Expression(op, dtype, tuple(operands), loops, attribute)
        if expression not in self._expressions:
            self._expressions[expression] = len(self._loops)
            self._loops.append(loops)
        return self._expressions[expression]

    def _read(self, space: Space, array: int, dtype: DType, index: AffineIndex) -> int:
        loops = frozenset([axis for axis, _ in index.strides if axis >= self._requests.rows])
        return self._add(n.READ, dtype, (), self._element(space, array, index), loops)

    def _term(self, position: int) -> None:
        """Adds the expressions for a term at each index where it is asked for."""
        footprints = self._requests.footprints.get(position, ())
        kept = {index for footprint in footprints for index in footprint.requests}
        for index in sorted(self._requests.asked[position].keys() - kept):
            self._found[position, index] = self._compute(position, index)
        for footprint in footprints:
            self._fill(position, footprint)

    def _compute(self, position: int, index: AffineIndex) -> int:
        r, term = self._requests, self._shapes.terms[position]
        if position not in r.passed:
            return self._read(Space.INPUT, r.inputs.index(position), term.dtype, index)
        operands = self._shapes.operands(position)
        rows = [
            [self._found[x, AffineIndex() if r.is_uniform(x) else each] for x in operands]
            for each in r.passed[position][index]
        ]
        if (fold := self._shapes.folds.get(position)) is not None:
            if not (axes := r.folds[position, index]) and r.order(position) is n.Order.LANES:
                rows = [[self._sum_by_lanes(term.dtype, [x for (x,) in rows])]]
            return self._fold(fold.op, term.dtype, rows, axes)
        return rows[0][0] if term.op is g.VIEW else self._add(term.op, term.dtype, rows[0])

    def _sum_by_lanes(self, dtype: DType, terms: list[int], stride: int = 1) -> int:
        """A sum in `Order.LANES`, unrolled, of the `terms` of lanes that are `stride` apart."""
        if len(terms) == 1:
            return terms[0]
        if stride == self._requests.target.lanes:
            parts = [self._sum_by_lanes(dtype, terms[:-1], stride), terms[-1]]
        else:
            parts = [self._sum_by_lanes(dtype, terms[x::2], 2 * stride) for x in (0, 1)]
        return self._add(ops.ADD, dtype, parts)

    def _fold(self, op: Op, dtype: DType, terms: list[list[int]], axes: Sequence[int]) -> int:
        """An expression that folds the unrolled `terms`, and then `axes`, innermost first."""
        r, combine = self._requests, ops.ADD if op is ops.MULADD else op
        operands = terms[0]
        if len(terms) > 1 or not axes:
            empty = dtype.encode(0 if combine is ops.ADD else identity(op, dtype))
            total = self._add(n.NUMBER, dtype, (), empty)
            for each in terms:
                total = self._add(op, dtype, [*each, total])
            operands, op = [total], combine
        for axis in reversed(axes):
            loops = frozenset(r.around(r.loops[axis].parent))
            operands = [self._add(n.FOLD, dtype, operands, n.Reduction(op, axis), loops)]
            op = combine
        return operands[0]

    # Statements

    def _local(self, dtype: DType, count: int) -> int:
        self._locals.append(n.Local(dtype, self._count(("local", len(self._locals)), count)))
        return len(self._locals) - 1

    def _transfer(self, local: int, first: Element, count: int, stride: int) -> Transfer:
        number = self._count(("transfer", local), count)
        is_dense = count == stride and count <= UNROLLED
        return Transfer(local, first, number, is_dense, count >= self._requests.target.lanes)

    def _fill(self, position: int, footprint: Footprint) -> None:
        """Adds a local array for a footprint, the statement that fills it, and its reads."""
        r, dtype = self._requests, self._shapes.terms[position].dtype
        first, step, length, requests, domain = footprint
        local = self._local(dtype, length)
        if domain is None:
            start = self._element(Space.INPUT, r.inputs.index(position), first)
            self._body.append(self._transfer(local, start, length, first.strides[-1][1]))
        else:
            pairs = zip(domain.indices(AffineIndex()), domain.indices(first, step), strict=True)
            stores = [
                (self._element(Space.LOCAL, local, own), self._compute(position, index))
                for own, index in pairs
            ]
            self._body.append(Statement(tuple([x for x, _ in domain.strides]), tuple(stores)))
        for index in sorted(requests):
            strides = [(axis, x // step) for axis, x in index.strides if axis >= r.rows]
            own = AffineIndex((index.offset - first.offset) // step, tuple(strides))
            self._found[position, index] = self._read(Space.LOCAL, local, dtype, own)

    def _store_outputs(self) -> None:
        """Adds the last statement, which transposes if each lane's row is contiguous."""
        r, loops = self._requests, self._requests.domain.strides
        width, indices = r.row.strides[-1][1], r.domain.indices(r.row)
        count = len(indices) * prod([r.extents[axis] for axis, _ in loops])
        is_transposed = r.is_across and not r.target.gpu and count == width > 1
        block = 0
        if is_transposed and loops and count == r.extents[loops[0][0]] * loops[0][1]:
            block = min(max(_FLUSHED // loops[0][1], _ACCUMULATORS), r.extents[loops[0][0]])
            count = block * loops[0][1]
        stores, flushes = list[tuple[Element, int]](), []
        for number, root in enumerate(r.roots):
            elements = [self._element(Space.OUTPUT, number, x) for x in indices]
            if is_transposed:
                local = self._local(self._shapes.terms[root].dtype, count)
                first = self._element(Space.OUTPUT, number, r.row)
                flushes.append(self._transfer(local, first, count, width))
                elements = [
                    self._element(Space.LOCAL, local, x) for x in r.domain.indices(AffineIndex())
                ]
            stores += zip(elements, [self._found[root, x] for x in indices], strict=True)
        axes, step = tuple([axis for axis, _ in loops]), block and self._argument("block", block)
        self._body.append(Statement(axes, tuple(stores), tuple(flushes), step))
