"""Gathers, and the handling of indices and masks that scatters share with them.

The `lanes` of an access are its operands that have a value for each lane: the index, the mask, and
any values. Its `Access` says where the user asked for it, for reports of bad indices. Start at
`read`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import (
    A,
    FlatBase,
    an_instance,
    common_shape,
    iota,
    record,
    require_device,
    require_device_of_scope,
    wrap,
)
from tracejit._ops.flat.convert import convert, numpy_dtype
from tracejit._ops.flat.elementwise import OPERANDS, apply, as_mask, promoted_type, select
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Family
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64, UINT32
from tracejit.ir.graph import Node, make_node
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.lines import user_location

_BOUNDS_CHECK = int(JitFlag.BoundsCheck)
timestamps = itertools.count()


def new_access(operation: str, lanes: list[Node], checked: bool = True) -> g.Access:
    """The `Access` for a gather or a scatter that is being traced, with these lane operands."""
    location = user_location() if checked and thread.flags & _BOUNDS_CHECK else None
    return g.Access(operation, location, next(timestamps), common_shape(operation, *lanes))


def confine(access: g.Access, lanes: list[Node], scope: scopes.Scope, widens: bool = True) -> None:
    """Masks off the lanes of an access that are not running in `scope`. It changes `lanes[1]`."""
    lanes[1] = scope.restrict(lanes[1], access.lanes, widens)
    access.lanes = lanes[1].shape


def as_index(operation: str, family: Family, index: object) -> FlatBase:
    """Integer indices of any kind as a flat array. Floats are refused."""
    if isinstance(index, FlatBase) and index._dtype.is_integer:
        require_device(operation, family, index)
        return index
    dtype = promoted_type(operation, [index]) if isinstance(index, OPERANDS) else BOOL
    if not dtype.is_integer and not (isinstance(index, list | tuple) and not index):
        raise OperandError(
            f"{operation}(): indices must be integers, and these are {an_instance(index)}. "
            "Convert them first, as in UInt32(index)."
        )
    dtype = numpy_dtype(operation, index) if isinstance(index, np.ndarray) else INT64
    return convert(operation, family[dtype], index)


def as_address(operation: str, family: Family, index: object) -> FlatBase:
    """The index of a gather or a scatter. Floats are rounded down, and NaN is out of range."""
    if isinstance(index, FlatBase):
        dtype = index._dtype
    else:
        is_float = isinstance(index, OPERANDS) and promoted_type(operation, [index]).is_float
        dtype = FLOAT64 if is_float else INT64
    if not dtype.is_float:
        return as_index(operation, family, index)
    below = apply(operation, ops.FLOOR, convert(operation, family[dtype], index))
    return select(below == below, family[INT64](below), int(INT64.lowest))


def index_and_mask(operation: str, family: Family, index: object, active: object) -> list[Node]:
    return [as_address(operation, family, index)._node, as_mask(operation, family, active)._node]


def read(
    operation: str,
    cls: type[A],
    source: FlatBase,
    index: object,
    active: object = True,
    checked: bool = True,
    wraps: bool = False,
) -> A:
    """Gathers `source[index]` in the `active` lanes, and gives zero in the others.

    If `checked`, a bad index is reported. If it `wraps`, negative indices count from the end.
    """
    lanes = index_and_mask(operation, cls._family, index, active)
    access = new_access(operation, lanes, checked)
    access.wraps = wraps
    return gathered(cls, source, lanes, access, checked)


def read_unchecked(operation: str, source: A, index: FlatBase, active: FlatBase | bool = True) -> A:
    """`read` in the source's own class, at indices that are known to be in range."""
    return read(operation, type(source), source, index, active, checked=False)


def gathered(
    cls: type[A], source: FlatBase, lanes: list[Node], access: g.Access, checked: bool
) -> A:
    """Records a gather, confined to the running lanes if it is inside a loop or a branch."""
    node, scope = source._node, thread.scope if scopes.opened else None
    if scope is None:
        return record(cls, g.GATHER, access.lanes, (node, *lanes), access)
    if node.op is g.MEMORY:
        with scopes.lock:
            target = scopes.target_of(access.operation, scope, source)
        node = target.memory
        target.accesses.append(access)
        target.is_read = True
    elif node.op is not g.LOCAL:
        node = computed_outside(access.operation, node) if scope.depth else node
        # One that cannot fail, or has lanes of its own, is the same whoever is running.
        running = scope.mask.shape
        is_foreign = running != g.SINGLE and access.lanes not in (g.SINGLE, running)
        if not checked or is_foreign:
            return record(cls, g.GATHER, access.lanes, (node, *lanes), access)
    require_device_of_scope(access.operation, cls._family, scope)
    confine(access, lanes, scope, widens=node.op in g.SYMBOLS)
    result = record(cls, g.GATHER, access.lanes, (node, *lanes), access)
    if node.op in g.SYMBOLS:
        scope.statements.append(result._node)
    return result


def computed_outside(operation: str, root: Node) -> Node:
    """`scopes.concrete`, which also sees through arithmetic on what a body leaves unchanged."""
    found: dict[Node, Node] = {}
    stack = [root]
    while stack:
        node = stack[-1]
        is_alias = node.op is ops.CAST and node.operands and node.operands[0].dtype is node.dtype
        if node.op.reference is None or is_alias or not scopes.depth_of(node):
            found[stack.pop()] = scopes.concrete(operation, node)
        elif missing := [x for x in node.operands if x not in found]:
            stack += missing
        else:
            operands = tuple([found[x] for x in node.operands])
            found[stack.pop()] = twin = make_node(
                node.op, node.dtype, node.shape, operands, node.data
            )
            if node.entry is not None:
                with scopes.lifted():
                    tracking.track(twin, [x is not None for x in node.entry.sources])
    return found[root]


def read_broadcasting(
    operation: str, cls: type[A], source: FlatBase, index: object, active: object = True
) -> A:
    """`read`, except that a source of size 1 has its one value at every index."""
    if source._size != 1:
        return read(operation, cls, source, index, active)
    index, mask = index_and_mask(operation, cls._family, index, active)
    size = common_shape(operation, index, mask)
    if source._node.op is g.MEMORY:
        first = record(cls._family[UINT32], g.LITERAL, size, (), bytes(UINT32.size))
        return read(operation, cls, source, first, active)
    node = source._node
    node = computed_outside(operation, node) if scopes.symbolic_scope() else node
    everywhere = record(cls, g.VIEW, size, (node,), g.AffineMap(0, (0,)))
    return select(wrap(cls._family[BOOL], mask), everywhere, False)


def read_each(operation: str, sources: Sequence[A], index: object, active: object) -> list[A]:
    """`read_broadcasting` of several arrays of one class, which share the index and the mask."""
    cls = type(sources[0])
    if any(x._node.shape == g.SINGLE for x in sources):
        return [read_broadcasting(operation, cls, x, index, active) for x in sources]
    lanes = index_and_mask(operation, cls._family, index, active)
    first = new_access(operation, lanes)
    location, shape = first.location, first.lanes
    accesses = [
        first,
        *[g.Access(operation, location, next(timestamps), shape) for _ in sources[1:]],
    ]
    return [gathered(cls, x, lanes[:], y, True) for x, y in zip(sources, accesses, strict=True)]


def checked_index(
    operation: str, index: FlatBase, size: int, active: FlatBase | bool = True
) -> FlatBase:
    """The index itself, as a `UInt32`. One outside `range(size)` is reported, and gives zero."""
    cls = index._family[UINT32]
    return read(operation, cls, iota(cls, size), index, active)


def required(
    operation: str,
    value: A,
    is_bad: FlatBase | bool,
    problem: str,
    way_out: str,
    culprit: FlatBase | int = 0,
    kind: type[ValueError] = ValueError,
) -> A:
    """`value`, still lazy, whose evaluation raises a `kind` of error if any lane `is_bad`.

    A `{}` in the `problem` shows that lane's `culprit`, which is a `UInt32`.
    """
    masks, counter = value._family[BOOL], value._family[UINT32]
    # A bad lane reads past the end of an array, which kernels already report.
    lanes = index_and_mask(operation, value._family, counter(is_bad) * (culprit + 2), True)
    access = new_access(operation, lanes)
    access.complaint = kind, problem, way_out
    is_good = gathered(masks, record(masks, g.LITERAL, (2,), (), b"\1"), lanes, access, True)
    return select(is_good, value, 0)


def read_rows(
    operation: str, cls: type[A], source: FlatBase, index: object, active: object, length: int
) -> list[A]:
    """The `length` elements from `index * length` on, as an array for each."""
    if length == 1:
        return [read(operation, cls, source, index, active)]
    # One check serves every column: it reads a row's worth of True, and they take it as their mask.
    masks, index = cls._family[BOOL], as_address(operation, cls._family, index)
    rows = record(masks, g.LITERAL, (source._size // length,), (), b"\1")
    lanes, columns = [index._node, read(operation, masks, rows, index, active)._node], []
    lanes[1].data.guarded_row = length
    for column in range(length):
        access = g.Access(operation, None, next(timestamps), lanes[1].shape, row=(length, column))
        columns.append(gathered(cls, source, lanes[:], access, checked=False))
    return columns
