"""The batching rules of `vmap`: for each step of a function, nodes that do it for all examples.

A *batched* value has one example's elements after another. The examples share any other value.
The derivative of a mapped call is the mapped derivative of one example.
Start at `mapped`, and then at `Batch._apply_rule`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from tracejit._ops.flat import reads, tracking
from tracejit._ops.flat.base import FlatBase, iota, record, wrap
from tracejit._ops.flat.convert import argument, cast, literal
from tracejit._ops.flat.custom_derivatives import Rule
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.nd import folds, views
from tracejit._ops.nd.strided import Strided, coordinate
from tracejit._transforms.autodiff.accumulator import Indexing
from tracejit._transforms.autodiff.replay import RegionInterpreter, SourceStandIn, TargetStandIn
from tracejit._transforms.capture.taped import TapedFunction
from tracejit._transforms.control.tapes import NeedsValues, RegionTape
from tracejit._transforms.functions.tracing import FunctionRule, Parameter, trace, with_rule_of
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64
from tracejit.ir.function import Function, Step, access_of, instantiate
from tracejit.ir.graph import Node, make_node
from tracejit.ir.reductions import identity
from tracejit.runtime.context import NOTHING
from tracejit.runtime.lines import note_line, on_line
from tracejit.runtime.recorder import TracingError

_Interpreted = tuple[Sequence[Node], list[FlatBase]]  # A region's results, and its targets.


def batched_slots(function: Function, arguments: Sequence[bool]) -> list[bool]:
    """Whether each slot is batched, given which arguments are. An empty value never is."""
    found = [
        x and shape != (0,) for x, (_, shape) in zip(arguments, function.parameters, strict=True)
    ]
    for step in function.steps:
        is_empty = step.shape == (0,) and step.op is not g.REGION
        found.append(not is_empty and any([found[slot] for slot in step.operands]))
    return found


class Batch:
    """Computes a function's values for `count` examples, on demand. Tracking must be off."""

    def __init__(
        self,
        taped: TapedFunction,
        count: int,
        family: Family,
        arguments: Sequence[FlatBase],
        are_batched: Sequence[bool],
    ) -> None:
        function, self._lines = taped.function, taped.lines
        self._count, self._family = count, family
        self._layouts, self._is_batched = function.layouts(), batched_slots(function, are_batched)
        self._steps: list[Any] = [*[None] * len(arguments), *function.steps]
        self._values: list[Any] = [x._node for x in arguments] + [None] * len(function.steps)
        self._uses = Counter([slot for step in function.steps for slot in step.operands])

    def _size(self, slot: int) -> int:
        return self._layouts[slot][1][0]

    def _array(self, node: Node) -> FlatBase:
        return wrap(self._family[node.dtype], node)

    def _value(self, root: int) -> Node:
        """The node of a slot, after those of its operands. It is batched only if the slot is."""
        values, stack = self._values, [root]
        while stack:
            slot = stack[-1]
            if values[slot] is None:
                if waiting := [x for x in self._steps[slot].operands if values[x] is None]:
                    stack += waiting
                    continue
                with on_line(self._lines.get(slot)):
                    values[slot] = self._apply_rule(slot, self._steps[slot])
            stack.pop()
        return values[root]

    def _view(self, slot: int, shape: g.Shape, strides: g.Shape, offset: int = 0) -> Strided:
        """A view of each example's value, with the examples as a new first axis."""
        step = self._size(slot) * self._is_batched[slot]
        base = self._array(self._value(slot))
        return Strided(base, (self._count, *shape), (step, *strides), offset)

    def _lanes(self, slot: int, lanes: int) -> Node:
        """A slot as an elementwise operand, broadcast to `lanes` for each example."""
        if self._size(slot) == 1 and not self._is_batched[slot]:
            return self._value(slot)
        return self._view(slot, (lanes,), (int(self._size(slot) == lanes),)).flat()._node

    def whole(self, slot: int) -> Node:
        """The batched value, even if the examples share it."""
        if not self._count * self._size(slot):
            return literal("vmap", self._layouts[slot][0], 0, (0,))
        return self._view(slot, (self._size(slot),), (1,)).flat()._node

    def _apply_rule(self, slot: int, step: Step) -> Node | _Interpreted:
        """The node for a step whose operands are known, or the pair from `_region`."""
        op, (size,) = step.op, step.shape
        if not size and op is not g.REGION:
            return literal("vmap", step.dtype, 0, (0,))
        if not self._is_batched[slot]:
            return self._node(step, [self._values[x] for x in step.operands], step.shape, step.data)
        if op is g.VIEW:
            return self._through_view(step)
        if op is g.GATHER or op in g.EFFECTS - {g.UPDATED}:
            return self._access(step)
        if op in (g.REDUCE, g.SCAN):
            return self._fold(step)
        if op is g.REGION:
            return self._region(step)
        if op is g.MATVEC:
            return self._matvec(step)
        if op in (g.RESULT, g.UPDATED) and type(found := self._values[step.operands[-1]]) is tuple:
            node = found[0][step.data] if op is g.RESULT else found[1][step.data.slot]._node
            return at_full_size(self._array(node), (self._count * size,))._node
        data = step.data
        if op is g.ROLL:
            data = g.Rotation((self._count, *data.extents), (0, *data.shifts))
        if op in (g.RESULT, g.FETCHED):
            operands = [self._values[x] for x in step.operands]
        elif op is g.CALL:
            operands = self._library_operands(step)
        elif op.reference is not None:
            operands = [self._lanes(x, size) for x in step.operands]
        else:
            operands = list(map(self.whole, step.operands))
        return self._node(step, operands, (self._count * size,), data)

    @staticmethod
    def _node(step: Step, operands: Sequence[Node], shape: g.Shape, data: object) -> Node:
        node = instantiate(step._replace(shape=shape, data=data), tuple(operands))
        if access := access_of(node):
            access.timestamp = next(reads.timestamps)
        note_line(node)
        return node

    def _library_operands(self, step: Step) -> list[Node]:
        """The operands of a library call, each shared by all examples or by none.

        The examples of an inner `vmap` count too.
        """
        result_size, *sizes = step.data.sizes
        inner_count, operands = step.shape[0] // result_size, []
        for slot, size in zip(step.operands, sizes, strict=True):
            is_inner = self._size(slot) != size
            if is_inner or self._is_batched[slot]:
                view = self._view(slot, (inner_count, size), (size * is_inner, 1))
                operands.append(view.flat()._node)
            else:
                operands.append(self._values[slot])
        return operands

    def _through_view(self, step: Step, source: FlatBase | None = None) -> Node:
        """Batches a view, whose last row may be incomplete. `source` replaces its operand."""
        (size,), (offset, strides, extents) = step.shape, step.data
        shape = (-(-size // prod(extents)), *extents)
        view = self._view(step.operands[0], shape, strides, offset)
        if source is not None:
            view = Strided(source, view.shape, (self._size(step.operands[0]), *strides), offset)
        flat = view.flat()
        return Strided(flat, (self._count, size), (prod(shape), 1)).flat()._node

    def _fold(self, step: Step) -> Node:
        """Batches a reduction or a scan. An incomplete last block is padded with the identity."""
        fold, (size,), length = step.data, step.shape, self._size(step.operands[0])
        rows = [Strided(self._array(self.whole(x)), (self._count, length)) for x in step.operands]
        if step.op is g.REDUCE and fold.block is None:
            totals = [folds.reduce_axis(x.base, fold.op, length, 1) for x in rows]
            columns = [Strided(x, (self._count, 1)) for x in totals]
            return (views.join("vmap", columns, 1).base if totals[1:] else totals[0])._node
        (x,), block = rows, fold.block or length
        if spare := -length % block:
            neutral = literal("vmap", x.base._dtype, identity(fold.op, x.base._dtype))
            filling = Strided(self._array(neutral), (self._count, spare), (0, 0))
            x = views.join("vmap", [x, filling], 1)
        each = size + spare * (step.op is g.SCAN)
        shape, data = (self._count * each,), fold._replace(block=block)
        folded = self._array(make_node(step.op, step.dtype, shape, (x.base._node,), data))
        note_line(folded._node)
        return Strided(folded, (self._count, size), (each, 1)).flat()._node

    def _matvec(self, step: Step) -> Node:
        (size,), shape = step.shape, (self._count * step.shape[0],)
        operands = [self._values[x] for x in step.operands[:2]]
        operands += [self._lanes(x, size) for x in step.operands[2:]]
        for n, slot in enumerate(step.operands[:2]):
            if self._is_batched[slot]:
                operands[n], operands[2 + n] = self._relocated(slot, shape, operands[2 + n])
        return self._node(step, operands, shape, step.data)

    def _relocated(self, slot: int, lanes: g.Shape, offset: Node) -> tuple[Node, Node]:
        """A batched array of weights, and each lane's offset of its example's matrix in it."""
        counter = self._family[INT64]
        example = coordinate(counter, (self._count, lanes[0] // self._count), 0).flat()
        first = example * argument(counter, self._size(slot)) + self._array(offset)
        return self._values[slot], first._node

    def _access(self, step: Step) -> Node:
        """Batches a gather or a scatter."""
        (array, *given), access = step.operands, step.data
        (lanes,) = access.lanes
        index, mask, *values = (self._lanes(x, lanes) for x in given)
        access = replace(access, lanes=(self._count * lanes,))
        shape = (self._count * step.shape[0],)
        if step.op is g.GATHER and not self._is_batched[array]:
            return self._node(step, [self._values[array], index, mask], shape, access)
        is_row = step.op is g.SCATTER and not access.outer
        length = access.row[0] if step.op is g.GATHER else len(values) if is_row else 1
        is_each = self._size(given[0]) == lanes and length == 1
        if (places := self._affine(given[0], array) if is_each else None) is None:
            where = self._within_example(Indexing(access, index, mask), array, length)
            access, places, mask = where
        return self._node(step, [self.whole(array), places, mask, *values], shape, access)

    def _affine(self, index: int, array: int) -> Node | None:
        """The batched index, if the index is a view of the array's own indices, and else None.

        The result is again such a view, which the compiler turns into affine addressing.
        """
        step = self._steps[index]
        source = self._steps[step.operands[0]] if step is not None and step.op is g.VIEW else None
        if source is None or source.op is not g.IOTA or source.dtype is not INT64:
            return None
        if source.shape[0] != self._size(array):
            return None
        every = iota(self._family[INT64], self._count * self._size(array))
        return self._through_view(step, every)

    def _within_example(self, where: Indexing, array: int, length: int) -> Indexing:
        """Turns indices of rows of `length` in each example's array into batched indices."""
        access, family, (rows, rest) = where.access, self._family, divmod(self._size(array), length)
        if rest:
            raise TracingError(
                f"vmap(): {access.operation}() reaches rows of {length} in an array of size "
                f"{self._size(array)}. Make the size a multiple of that."
            )
        counter = family.counter(self._count * rows)
        lanes, plain = [where.indices, where.mask], replace(access, row=(1, 0), combine=None)
        plain.timestamp = next(reads.timestamps)
        plain.guarded_row = max(length, plain.guarded_row)
        indices = iota(counter, rows)
        everywhere = record(family[BOOL], g.LITERAL, (rows,), (), BOOL.encode(True))
        # The first reports a bad index as the example would, and the second turns its lane off.
        local = reads.gathered(counter, indices, lanes[:], plain, False)
        inside = reads.gathered(
            family[BOOL], everywhere, lanes[:], replace(plain, location=None), False
        )
        each = (self._count, access.lanes[0] // self._count)
        first = coordinate(counter, each, 0).flat() * argument(counter, rows)
        unchecked = replace(access, location=None, wraps=False)
        return Indexing(unchecked, (first + local)._node, inside._node)

    def _region(self, step: Step) -> Node | _Interpreted:
        """Batches a loop or a branch, whose lanes become those of all examples.

        If it scatters, or gathers from a batched array, it is interpreted again. That gives the
        pair of its results and its targets in place of a node.
        """
        region, (lanes,) = step.data, step.shape
        count, indexed, shape = len(region.updates), region.control.indexed, (self._count * lanes,)
        arrays, operands = (
            step.operands[:indexed],
            [self._lanes(x, lanes) for x in step.operands[indexed:]],
        )
        if not count and not any(self._is_batched[x] for x in arrays):
            data = region._replace(access=replace(region.access, lanes=shape))
            return self._node(step, [*[self._values[x] for x in arrays], *operands], shape, data)
        targets = [self._array(self.whole(x)) for x in arrays[:count]]
        stand_ins: list[TargetStandIn | SourceStandIn | Node] = [
            TargetStandIn(partial(self._write, slot, target, replace(update, lanes=shape)))
            for slot, target, (_, update) in zip(arrays, targets, region.updates, strict=False)
        ]
        stand_ins += [
            SourceStandIn(partial(self._read, x, shape), partial(self._relocated, x, shape))
            if self._is_batched[x]
            else self._values[x]
            for x in arrays[count:]
        ]
        tape = RegionTape.untracked(region)
        body = RegionInterpreter(tape, self._family, [*stand_ins, *operands], keeps_scratch=True)
        body.conditions = [at_full_size(self._array(x), shape)._node for x in body.conditions]
        try:
            return body.run(), targets
        except NeedsValues:
            raise TracingError(
                "vmap(): a symbolic loop or branch reads an array that it scatters to, or uses "
                "what an atomic found. Use alloc_local(), or call the function for each example."
            ) from None

    def _read(self, slot: int, lanes: g.Shape, where: Indexing) -> Node:
        length, column = where.access.row
        where = self._within_example(
            where._replace(access=replace(where.access, lanes=lanes)), slot, length
        )
        return where.read(self._array(self._values[slot]), length, column)._node

    def _write(
        self,
        slot: int,
        target: FlatBase,
        update: g.Access,
        where: Indexing,
        row: Sequence[FlatBase],
    ) -> None:
        access = replace(where.access, lanes=update.lanes, deterministic=update.deterministic)
        length = 1 if access.outer else len(row)
        where = self._within_example(where._replace(access=access), slot, length)
        where.write(access.combine, target, row)

    def summed(self, slot: int) -> Node:
        """The sum of a float value over the examples. Their scatter-adds go to one array."""
        cls, size = self._family[self._layouts[slot][0]], self._size(slot)
        if not self._count * size:
            return literal("vmap", cls._dtype, 0, (size,))
        stack, terms, scatters = [slot], [], []
        while stack:
            step = self._steps[slot := stack.pop()]
            is_own = step is not None and self._uses[slot] < 2 and step.shape == (size,)
            if is_own and step.op is g.SCATTER and step.data.combine is ops.ADD:
                scatters.append(step)
                stack.append(step.operands[0])
            elif (
                is_own
                and step.op in (ops.ADD, ops.CAST)
                and self._layouts[step.operands[0]][0].is_float
            ):
                stack += step.operands
            elif self._is_batched[slot]:
                rows = Strided(self._array(self.whole(slot)), (self._count, self._size(slot)))
                terms.append(folds.reduce(rows, ops.ADD, [0]).flat())
            else:
                terms.append(self._array(self._value(slot)) * self._count)
        wide = self._family[FLOAT64] if scatters or terms[1:] else cls
        total = at_full_size(sum([cast(wide, x) for x in terms[1:]], cast(wide, terms[0])), (size,))
        for step in scatters:
            (lanes,) = step.data.lanes
            index, mask, *row = (self._array(self._lanes(x, lanes)) for x in step.operands[1:])
            access = replace(step.data, lanes=(self._count * lanes,))
            Indexing(access, index._node, mask._node).write(ops.ADD, total, row)
        return cast(cls, total)._node


class BatchAxes(NamedTuple):
    """The `in_axes` and `out_axes` of a call. A batched array has its examples end to end."""

    size: int
    family: Family
    arguments: list[bool]  # Whether each is batched. If not, the examples share it.
    results: list[bool]  # Whether each is batched. If not, it is summed over the examples.


def mapped(
    function: TapedFunction, arrays: Sequence[FlatBase], mapping: BatchAxes
) -> list[FlatBase]:
    """Applies `function` to a batch, with a derivative that is batched in turn."""
    family, slots = mapping.family, function.function.results
    with tracking.in_grad_mode(NOTHING):
        batch = Batch(function, mapping.size, family, arrays, mapping.arguments)
        pairs = zip(slots, mapping.results, strict=True)
        nodes = [
            batch.whole(slot) if is_batched else batch.summed(slot) for slot, is_batched in pairs
        ]
    results = [wrap(family[node.dtype], node) for node in nodes]
    return with_rule_of(function, results, arrays, _MappedRule(function, mapping))


class _MappedRule(Rule):
    def __init__(self, function: TapedFunction, mapping: BatchAxes) -> None:
        self._rule, self._mapping = FunctionRule(function), mapping
        layouts = function.function.layouts()
        self._arguments = [size for _, (size,) in function.function.parameters]
        self._results = [layouts[slot][1][0] for slot in function.function.results]

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
        given = zip(tangents, self._arguments, self._mapping.arguments, strict=True)
        return self._map(
            self._rule.forward, saved, list(given), self._results, self._mapping.results
        )

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase | None], wanted: list[bool]
    ) -> list[FlatBase | None]:
        def rule(arrays: list[FlatBase], seeds: list[FlatBase | None]) -> list[FlatBase | None]:
            return self._rule.backward(arrays, seeds, wanted)

        given = zip(cotangents, self._results, self._mapping.results, strict=True)
        return self._map(rule, saved, list(given), self._arguments, self._mapping.arguments)

    def _map(
        self,
        rule: Callable[[list[FlatBase], list[FlatBase | None]], list[FlatBase | None]],
        saved: list[FlatBase],
        given: list[tuple[FlatBase | None, int, bool]],
        sizes: list[int],
        are_batched: list[bool],
    ) -> list[FlatBase | None]:
        """Maps `rule`, the derivative of one example, over the batch.

        `given` has each incoming derivative, its size in one example, and whether it is batched.
        `sizes` and `are_batched` say the same of the outgoing ones.
        """
        present = [(x, size, is_batched) for x, size, is_batched in given if x is not None]
        found: list[FlatBase | None] = []

        def of_one_example(arrays: list[FlatBase]) -> list[FlatBase]:
            rest = iter(arrays[len(saved) :])
            found.extend(
                rule(arrays[: len(saved)], [None if x[0] is None else next(rest) for x in given])
            )
            return [
                at_full_size(x, (n,)) for x, n in zip(found, sizes, strict=True) if x is not None
            ]

        parameters = [*map(Parameter.like, saved, self._arguments)]
        parameters += [Parameter.like(x, size) for x, size, _ in present]
        function, captured = trace("vmap", of_one_example, parameters, self._mapping.family)
        arguments = [*self._mapping.arguments, *[x[2] for x in present], *[False] * len(captured)]
        results = [
            is_batched for is_batched, x in zip(are_batched, found, strict=True) if x is not None
        ]
        arrays = [*saved, *[x[0] for x in present], *captured]
        mapping = self._mapping._replace(arguments=arguments, results=results)
        rest = iter(mapped(function, arrays, mapping))
        return [None if x is None else next(rest) for x in found]
