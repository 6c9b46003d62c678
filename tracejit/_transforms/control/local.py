"""`Local`: a small array that each lane has for itself.

In the scope that created it, it is a list of ordinary arrays, a *row* for each index, and so can be
evaluated. A symbolic loop or branch that uses it moves the rows into real memory, and gives them
back at its end. Each flat array of the element type has its own `Column` of rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, Generic, TypeVar

from tracejit._ops.flat import reads, scopes, tracking, writes
from tracejit._ops.flat.arguments import as_integer
from tracejit._ops.flat.base import (
    ArrayLike,
    FlatBase,
    an_instance,
    describe,
    require_device_of_scope,
    require_size,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.create import copy, empty
from tracejit._ops.flat.elementwise import as_mask, select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import PyTree
from tracejit._transforms.control import tracing
from tracejit._transforms.control.state import Opaque, Tree, record_tree
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import Node, make_node
from tracejit.ir.reductions import ReduceMode
from tracejit.runtime.context import thread

T = TypeVar("T")

_MOST_ROWS = 2**16


class Column:
    """The memory for one flat array of the element type."""

    def __init__(self, cls: type[FlatBase], nodes: Sequence[Node], size: int = 0) -> None:
        """With a `size` and no nodes, it has no rows outside its region."""
        self.cls, self.size = cls, size or len(nodes)
        self.rows = [wrap(cls, node) for node in nodes]
        self.first: list[Node] = []  # While a region has it, the rows that it began with.

    def take_over(self, scope: scopes.Scope) -> None:
        """Moves the rows into the memory of a symbolic scope's region."""
        self.first = [row._node for row in self.rows]
        self.memory = make_node(g.LOCAL, self.cls._dtype, (self.size,), (), scope.construct)
        self.memory.stamp = -1 - scope.depth
        if any(row.entry for row in self.first):
            self.memory.entry = tracking.make_entry(g.LOCAL, self.memory, self.cls._family)

    def give_back(self, nodes: Sequence[Node]) -> None:
        """Sets the rows to `nodes`, once the region has ended."""
        for row, node in zip(self.rows, nodes, strict=True):
            row._node = node
        self.first = []


class Local(Opaque, Generic[T]):
    """An array that each lane has for itself, from `alloc_local`. Index it to read and write."""

    DRJIT_STRUCT: ClassVar = {"_rows": list}

    def __init__(self, other: Local[T]) -> None:
        """Copies another. Use `alloc_local` to make a new one."""
        if not isinstance(other, Local):
            raise OperandError(f"Local(): cannot copy {an_instance(other)}. Use alloc_local().")
        self._start(other._like.value, [other.read(index) for index in range(len(other))])

    def _start(self, like: PyTree, values: list[T]) -> None:
        self._like, self._size, self._home = record_tree(like), len(values), scopes.symbolic_scope()
        self._plain = [] if any(self._like.leaves()) else copy(values)  # For scalar types.
        parts = {id(value): value for value in values}
        nodes = {key: [x._node for x in self._parts(value)] for key, value in parts.items()}
        self.columns = [
            Column(type(leaf.value), [nodes[id(value)][number] for value in values])
            for number, leaf in enumerate(self._like.leaves())
        ]

    @property
    def _rows(self) -> list[list[FlatBase]]:
        """The children of this pytree. While a region has the rows, they can only be copied."""
        return [[wrap(c.cls, c.memory)] * c.size if c.first else c.rows for c in self.columns]

    @_rows.setter
    def _rows(self, columns: list[list[FlatBase]]) -> None:
        for column, rows in zip(self.columns, columns, strict=True):
            if rows[0]._node.op is not g.LOCAL:
                column.rows = rows

    def __len__(self) -> int:
        return self._size

    def __copy__(self) -> Local[T]:
        return Local(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Local[T]:
        twin = Local(self)
        twin._rows = deepcopy(twin._rows, memo)
        return twin

    def __repr__(self) -> str:
        return f"Local[{describe(self._like.value)}](size={self._size})"

    def _parts(self, value: object, like: Tree | None = None) -> list[FlatBase]:
        """The flat arrays of an element, converted to the types of the columns."""
        like = like or self._like
        if like.node is not None:
            return [convert("Local.write", type(like.value), value)]
        if like.keys is None:
            return []
        if isinstance(value, NUMBERS):
            value = convert("Local.write", type(like.value), value)
        given = record_tree(value)
        if given.keys != like.keys:
            raise OperandError(
                f"Local.write(): this memory holds {describe(like.value)}, and got a "
                f"{describe(value)}. Convert it first."
            )
        pairs = zip(given.children, like.children, strict=True)
        return [part for child, model in pairs for part in self._parts(child.value, model)]

    def _assembled(self, like: Tree, parts: list[FlatBase]) -> Any:
        """An element with the structure `like`, which takes its flat arrays from `parts`."""
        if like.keys is None:
            return like.value if like.node is None else parts.pop(0)
        return like.holding([self._assembled(child, parts) for child in like.children])

    def _move_to_memory(self) -> bool:
        """Gives the rows to the outermost region inside their own scope. False without one."""
        around = thread.scope.outwards() if thread.scope else []
        if self._home is not None and self._home not in around:
            raise self._home.construct.ended()
        depth = self._home.depth if self._home else 0
        owner = next((scope for scope in reversed(around) if scope.depth > depth), None)
        if owner is not None and not self.columns[0].first:
            owner.construct.locals[id(self)] = self
            for column in self.columns:
                column.take_over(owner)
        for scope in around:  # An evaluated loop evaluates it after each iteration.
            if not scope.depth and not depth:
                scope.construct.locals[id(self)] = self
        return owner is not None

    def _position(self, operation: str, index: object) -> int | None:
        """A Python index, checked against the size. None if `index` is an array."""
        if isinstance(index, FlatBase) and self.columns:
            return None
        if (position := as_integer(index)) is None:
            raise OperandError(f"{operation}(): the index is {an_instance(index)}. Pass integers.")
        if not 0 <= position < self._size:
            raise IndexError(
                f"{operation}(): index {index} is out of range for memory of size {self._size}."
            )
        return position

    def _mask(self, operation: str, active: ArrayLike) -> FlatBase | bool:
        if isinstance(active, bool):
            return active
        return as_mask(operation, self.columns[0].cls._family, active)

    def _masks(
        self, operation: str, index: ArrayLike, active: FlatBase | bool
    ) -> dict[int, FlatBase | bool]:
        """For each row that `index` may select, the mask of the lanes that select it."""
        if (position := self._position(operation, index)) is not None:
            return {position: active}
        index = reads.as_index(operation, self.columns[0].cls._family, index)
        checked = reads.checked_index(operation, index, self._size, active)
        masks: dict[int, Any] = {row: checked == row for row in range(self._size)}
        masks[0] = masks[0] & (index == 0) & active
        return masks

    def read(self, index: ArrayLike, active: ArrayLike = True) -> T:
        """The element at `index`, or zeros where `active` is off."""
        operation, position = "Local.read", self._position("Local.read", index)
        if position is not None and not self.columns:
            return copy(self._plain[position]) if active else self._like.value
        active = self._mask(operation, active)
        if self._move_to_memory():
            parts = [
                reads.read(operation, c.cls, wrap(c.cls, c.memory), index, active, position is None)
                for c in self.columns
            ]
            return self._assembled(self._like, parts)
        parts, masks = [], self._masks(operation, index, active)
        for column in self.columns:
            parts.append(column.cls(0))
            for row, mask in masks.items():
                parts[-1] = column.cls(select(mask, column.rows[row], parts[-1]))
        return self._assembled(self._like, parts)

    def write(self, value: T, index: ArrayLike, active: ArrayLike = True) -> None:
        """Sets the element at `index`, where `active` holds."""
        operation, position = "Local.write", self._position("Local.write", index)
        if position is not None and not self.columns:
            self._plain[position] = copy(value) if active else self._plain[position]
            return
        pairs = list(zip(self.columns, self._parts(value), strict=True))
        active = self._mask(operation, active)
        if self._move_to_memory():
            for column, part in pairs:
                target = wrap(column.cls, column.memory)
                writes.write(operation, None, target, [part], index, active, ReduceMode.Auto)
            return
        family, changes = self.columns[0].cls._family, []
        for row, mask in self._masks(operation, index, active).items():
            if thread.scope is not None and self._home is None:
                require_device_of_scope(operation, family, thread.scope)
                mask = wrap(family[BOOL], tracing.running(as_mask(operation, family, mask)._node))
            changes += [(c.rows[row], select(mask, part, c.rows[row])) for c, part in pairs]
        for array, new in changes:
            array._node = new._node

    __getitem__ = read

    def __setitem__(self, index: ArrayLike, value: T) -> None:
        self.write(value, index)


def alloc_local(dtype: type[T], size: int, value: T | None = None) -> Local[T]:
    """Gives each lane `size` elements of an array or PyTree type: `value`, or else undefined.

    Loops and branches may use it whether or not it is in their state.
    """
    if not 1 <= (size := require_size("alloc_local", "the size", size)) <= _MOST_ROWS:
        raise SizeError(
            f"alloc_local(): the size is {size}. It must be from 1 to {_MOST_ROWS}; for more, "
            "scatter to an array."
        )
    local: Local[T] = Local.__new__(Local)
    like = empty(dtype, 1)
    local._start(like, [like if value is None else value] * size)
    return local
