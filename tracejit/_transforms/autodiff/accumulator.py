"""Adds up the cotangents that a reverse pass sends to each tape entry. Start at `Accumulator`.

An array of size 1 stands for that value in every lane, so each comes with its number of lanes.
Nothing is reduced or scattered until it is needed: an entry then takes one sum for each number of
lanes, and the columns of a gathered row go back as one row.

A running sum loses accuracy with each term, so a long one is kept in float64, and float16 is never
added as such. A value may therefore be of a wider type than its entry. Likewise, a stored gradient
that a loop or a branch adds to has a float64 sum beside it, until the outermost one ends.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tracejit._ops.flat import evaluation, reads, reduce, scopes, tracking, writes
from tracejit._ops.flat.base import FlatBase, common_shape, wrap
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.create import empty, zeros
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.factors import Derivative, at_least, at_most
from tracejit.compiler.terms import LONGEST_CHAIN
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT64, DType, working_type
from tracejit.ir.graph import Node, Shape, make_node
from tracejit.ir.reductions import DISTINCT, ReduceMode
from tracejit.runtime.context import thread
from tracejit.runtime.pending import add_effect

_FEW_TERMS = 64  # So many lose two or three bits of a running sum, and six at the worst.
_MOST_PATCHES = 16  # Each takes two more launches.
_LEAST_PATCHED = 2**16  # Converting a smaller array costs less than those.
_COPIED_PER_PATCH = 32  # So many elements are converted in the time that one is patched.


class Indexing(NamedTuple):
    """The indices and the mask of a gather or a scatter, for its derivative to use them again."""

    access: g.Access
    indices: Node
    mask: Node

    def _again(self, *lanes: Node, **changes: Any) -> g.Access:
        shape = common_shape(self.access.operation, self.indices, self.mask, *lanes)
        timestamp = next(reads.timestamps)
        return replace(self.access, timestamp=timestamp, lanes=shape, ordered=False, **changes)

    def is_distinct(self) -> bool:
        """Whether it is certain that no two lanes have one index."""
        indices = self.indices
        is_whole = indices.shape == self.access.lanes and not self.access.wraps
        return indices.op is g.IOTA and is_whole and indices.dtype.bits >= 32

    def read(self, source: FlatBase, length: int = 1, column: int = 0) -> FlatBase:
        """Gathers one column of rows of that `length` from the source."""
        access = self._again(row=(length, column), combine=None, mode=ReduceMode.Auto)
        access.deterministic = False
        if length > 1:
            access.location = None  # A whole row is checked at once, by whoever came first.
        return reads.gathered(type(source), source, [self.indices, self.mask], access, False)

    def read_row(self, source: FlatBase, length: int) -> list[FlatBase]:
        return [self.read(source, length, column) for column in range(length)]

    def write(
        self,
        combine: ops.Op | None,
        target: FlatBase,
        row: Sequence[Any],
        mode: ReduceMode = ReduceMode.Auto,
        chained: int = 1,
    ) -> None:
        """Scatters a row of values to the target. Inside a symbolic body, that must not be read."""
        cls = target._family[target._dtype]
        is_narrow = cls._dtype is FLOAT64 and all(x is None or x._dtype.size < 8 for x in row)
        if self.access.outer:
            cls = type(max(row, key=lambda x: x._dtype.size))
        row = [cls(0) if x is None else x if type(x) is cls else cast(cls, x) for x in row]
        if (scope := scopes.symbolic_scope()) is None:
            row[0] = at_full_size(row[0], self.access.lanes)
        else:
            claim(scope, target)
        nodes, old = [value._node for value in row], target._node
        access = self._again(*nodes, row=(1, 0), combine=combine, mode=mode, chained=chained)
        access.narrow = is_narrow and combine is ops.ADD
        access.deterministic &= combine is ops.ADD and mode not in DISTINCT
        operands = (old, self.indices, self.mask, *nodes)
        writes.commit(target, make_node(g.SCATTER, old.dtype, old.shape, operands, access))


@dataclass(slots=True)
class _Terms:
    """What one entry has been sent so far: whole arrays, pending scatters, and a sink."""

    dense: dict[Shape, FlatBase] = field(default_factory=dict)  # By the number of lanes.
    rows: dict[Hashable, tuple[Indexing, ReduceMode, list[Derivative]]] = field(
        default_factory=dict
    )
    sink: FlatBase | None = None
    terms: int = 0  # The most that any one element may have been sent.

    def sum_type(self, entry: TapeEntry) -> DType:
        if self.terms <= 1:
            return entry.dtype
        return working_type(entry.dtype) if self.terms <= _FEW_TERMS else FLOAT64

    def plus(self, entry: TapeEntry, partial: Derivative, value: FlatBase) -> FlatBase:
        """A partial sum plus a value, in a type that is wide enough for so many terms."""
        if partial is None:
            return value
        if self.terms > _FEW_TERMS or entry.dtype is FLOAT16:
            dtype = self.sum_type(entry)
            return at_least(dtype, partial) + at_least(dtype, value)
        return partial + value

    def scatter(self, target: FlatBase) -> FlatBase:
        """Applies the pending scatters to the target."""
        lanes = [indexing.access.lanes[0] for indexing, _, _ in self.rows.values()]
        for number, (indexing, mode, row) in enumerate(self.rows.values()):
            near = lanes[max(number - LONGEST_CHAIN, 0) : number + LONGEST_CHAIN]
            chained = min(near.count(lanes[number]), LONGEST_CHAIN)
            indexing.write(ops.ADD, target, row, mode, chained)
        return target

    def is_sparse(self, entry: TapeEntry) -> bool:
        """Whether `patch` costs less than converting the whole array."""
        if len(self.rows) > _MOST_PATCHES or entry.shape[0] < _LEAST_PATCHED or tracking.is_on():
            return False
        if any(indexing.access.outer for indexing, _, _ in self.rows.values()):
            return False
        updates = sum(
            indexing.access.lanes[0] * len(row) for indexing, _, row in self.rows.values()
        )
        return updates * _COPIED_PER_PATCH <= entry.shape[0]

    def patch(self, target: FlatBase) -> FlatBase:
        """`scatter`, by way of float64. Only the elements that are named go there and back."""
        wide = empty(target._family[FLOAT64], target.shape)
        self._copy(target, wide)
        self._copy(self.scatter(wide), target)
        return target

    def _copy(self, source: FlatBase, target: FlatBase) -> None:
        for indexing, _, row in self.rows.values():
            indexing.write(None, target, indexing.read_row(source, len(row)))


def _own(entry: TapeEntry, dtype: DType, value: FlatBase | None) -> FlatBase:
    """A full array that may be scattered to, of that type or a wider one. None is zero."""
    start = entry.family[dtype](0) if value is None else at_least(dtype, value)
    return wrap(type(start), at_full_size(start, entry.shape)._node)


class Accumulator:
    """The cotangents of one reverse pass. Those of entries that are not `wanted` are dropped.

    With a `sink`, the pass is inside a symbolic body, where each lane has its own values. Whatever
    is to be scattered then goes to the array that `sink` gives for the entry.
    """

    def __init__(
        self, wanted: Container[TapeEntry], sink: Callable[[TapeEntry], FlatBase] | None = None
    ) -> None:
        self.wanted, self._sink = wanted, sink
        self.is_lanewise = sink is not None
        self.scope = thread.scope
        self._terms: dict[TapeEntry, _Terms] = {}
        self._results: dict[TapeEntry, dict[int, FlatBase]] = {}
        if sink is not None and (scope := scopes.symbolic_scope()) is not None:
            expect_sums(scope)

    def _of(self, entry: TapeEntry) -> _Terms:
        return self._terms.get(entry) or self._terms.setdefault(entry, _Terms())

    def add(self, entry: TapeEntry | None, value: Derivative, lanes: Shape | None = None) -> None:
        """Adds a value that was computed for so many `lanes`, by default the entry's own."""
        if value is not None and entry is not None and entry in self.wanted:
            found = self._of(entry)
            found.terms += 1
            lanes = entry.shape if lanes is None or self.is_lanewise else lanes
            found.dense[lanes] = found.plus(entry, found.dense.get(lanes), value)

    def add_each(self, entry: TapeEntry | None, value: FlatBase) -> None:
        """`add` for a value of any size. One of size 1 is for each of the entry's lanes."""
        self.add(entry, value, None if value._size == 1 else value.shape)

    def add_at(
        self,
        entry: TapeEntry,
        indexing: Indexing,
        value: FlatBase,
        row: tuple[int, int] = (1, 0),
        mode: ReduceMode = ReduceMode.Auto,
    ) -> None:
        """Adds a value at indices. `row` is the length of the rows, and the value's column."""
        length, column = row
        key = (indexing.indices, indexing.mask, length, indexing.access.wraps)
        found = self._of(entry)
        values = found.rows.setdefault(key, (indexing, mode, [None] * length))[2]
        if found.terms <= _FEW_TERMS:
            found.terms += (
                1 if mode in DISTINCT or indexing.is_distinct() else indexing.access.lanes[0]
            )
        values[column] = found.plus(entry, values[column], value)

    def add_outer(
        self,
        entry: TapeEntry,
        offset: Node,
        left: list[FlatBase],
        right: list[FlatBase],
        lanes: Shape,
    ) -> None:
        """Every lane adds the outer product of two vectors to the matrix at an offset."""
        access = g.Access("matvec", None, 0, lanes, outer=len(left))
        indexing = Indexing(access, offset, entry.family[BOOL](True)._node)
        found = self._of(entry)
        found.rows[len(found.rows)] = indexing, ReduceMode.Auto, [*left, *right]
        found.terms += _FEW_TERMS + 1

    def add_result(self, producer: TapeEntry, slot: int, value: FlatBase) -> None:
        """Sets the cotangent of one result of a multi-output entry."""
        self._results.setdefault(producer, {})[slot] = value

    def sink(self, entry: TapeEntry) -> FlatBase:
        """An array that a loop or a branch may scatter to, in order to add to the entry."""
        if self._sink is not None:
            return self._sink(entry)
        found = self._of(entry)
        if found.sink is None:
            found.sink = zeros(entry.family[FLOAT64], entry.shape)
        return found.sink

    def _summed(self, entry: TapeEntry, found: _Terms, is_final: bool) -> FlatBase | None:
        """The sum of an entry's terms. If it `is_final`, a sparse one may skip float64."""
        value = None
        for lanes, term in found.dense.items():
            if lanes != entry.shape:
                term = reduce.sum(at_full_size(at_least(working_type(entry.dtype), term), lanes))
            value = found.plus(entry, value, term)
        if found.sink is not None:
            value = found.plus(entry, value, found.sink)
        if not found.rows:
            return value
        if self.is_lanewise:
            found.scatter(self.sink(entry))
            return value
        dtype = found.sum_type(entry)
        if is_final and dtype is FLOAT64 and found.is_sparse(entry):
            target = _own(entry, working_type(entry.dtype), value)
            return found.scatter(target) if target._dtype is dtype else found.patch(target)
        return found.scatter(_own(entry, dtype, value))

    def take(self, entry: TapeEntry) -> Any:
        """Removes and returns the entry's cotangent, or None. It has its type or `working_type`.

        That of a multi-output entry is a dictionary, by the result's slot.
        """
        if (found := self._terms.pop(entry, None)) is None:
            return self._results.pop(entry, None)
        value = self._summed(entry, found, is_final=True)
        if value is None or value._dtype is entry.dtype:
            return value
        return at_most(working_type(entry.dtype), value)

    def take_all(self, rounds: bool = True) -> Iterator[tuple[TapeEntry, FlatBase]]:
        """`take` for all entries that are left. If it `rounds`, each value has its entry's type."""
        for entry in list(self._terms):
            if (value := self.take(entry)) is not None:
                yield entry, at_most(entry.dtype, value) if rounds else value

    def evaluate(self) -> None:
        """Stores all that is outstanding, so that the work so far makes kernels of its own."""
        for entry in list(self._terms):
            found = self._terms.pop(entry)
            if (value := self._summed(entry, found, is_final=False)) is not None:
                self._terms[entry] = _Terms({entry.shape: value}, terms=found.terms)
        evaluation.eval([x.dense for x in self._terms.values()], self._results)


def claim(scope: scopes.Scope, target: FlatBase) -> None:
    """Makes an array a scatter target of the open region, with no need to trace the body again."""
    if id(target) not in scope.root.targets:
        scopes.take_over(scope, target, target._node)


class _SumDelivery:
    """Adds each float64 sum to its gradient, once a symbolic construct is closed."""

    def __init__(self, construct: scopes.Construct) -> None:
        self._sums = construct.sums

    def __call__(self) -> None:
        for entry, (_, wide) in self._sums.pairs():
            del self._sums[id(entry)]
            with scopes.lock:  # Another thread may have replaced the gradient by now.
                await_gradient(entry)
                entry.grad = cast(entry.cls, wide if entry.grad is None else wide + entry.grad)
            add_effect(entry.family.device, entry.grad._node)


def await_gradient(entry: TapeEntry) -> None:
    """Waits until no other thread's body is scattering to the gradient. Call it with the lock."""
    while (gradient := entry.grad) is not None:
        scopes.await_release(gradient)
        if entry.grad is gradient:
            return


def expect_sums(scope: scopes.Scope) -> None:
    """Has the sums delivered when the region closes, before any follower that is added later."""
    if not any(isinstance(x, _SumDelivery) for x in scope.root.followers):
        scope.root.followers.append(_SumDelivery(scope.root))


def sink_for(entry: TapeEntry) -> FlatBase:
    """What the present symbolic body scatters to, in order to add to a gradient of full size."""
    scope, gradient = scopes.symbolic_scope(), entry.grad
    assert scope is not None
    if gradient._dtype is FLOAT64:
        claim(scope, gradient)
        return gradient
    expect_sums(scope)
    if (found := scope.root.sums.find(entry)) is None:
        wide = zeros(gradient._family[FLOAT64], gradient.shape)
        found = scope.root.sums.put(entry, (gradient, wide))
        claim(scope, gradient)  # It is incomplete inside the body, so reading it there must raise.
    return found[1]


def added(entry: TapeEntry, value: FlatBase) -> FlatBase:
    """The entry's stored gradient plus a value. In an evaluated loop, a float64 sum is kept too."""
    gradient, scope = entry.grad, thread.scope
    if gradient is None or value is None:
        return value if gradient is None else gradient
    if scope is None or scope.depth or gradient._dtype is FLOAT64:
        return gradient + value
    sums = scope.outwards()[-1].construct.sums
    rounded, wide = sums.find(entry) or (None, None)
    wide = (wide if rounded is gradient else cast(entry.family[FLOAT64], gradient)) + value
    add_effect(entry.family.device, wide._node)
    return sums.put(entry, (cast(type(gradient), wide), wide))[0]
