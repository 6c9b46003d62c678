"""Scatters and atomic updates. Start at `write`, and then read `commit`.

A write never changes a node: it records a new version of the target, and rebinds the array to it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import (
    A,
    ArrayLike,
    FlatBase,
    an_instance,
    common_shape,
    count_operation,
    iota,
    record,
    require_array,
    require_device_of_scope,
    require_member,
    wrap,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import as_mask, check_accepts
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.reads import confine, index_and_mask, new_access, read, timestamps
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, UINT32
from tracejit.ir.graph import Node, make_node
from tracejit.ir.reductions import DISTINCT, ReduceMode
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.lines import note_line
from tracejit.runtime.pending import add_effect

_REDUCE_LOCAL, _DETERMINISTIC = int(JitFlag.ScatterReduceLocal), int(JitFlag.Deterministic)


def _effect(
    operation: str,
    op: ops.Op,
    target: Any,
    index: object,
    active: object,
    *values: object,
    checked: bool = True,
) -> g.Node:
    """The node for the target's next version. It has no effect until it is committed."""
    cls = type(require_array(operation, "the target", target))
    lanes = index_and_mask(operation, cls._family, index, active)
    lanes += [convert(operation, cls, value)._node for value in values]
    old = target._node
    return make_node(op, old.dtype, old.shape, (old, *lanes), new_access(operation, lanes, checked))


def _make_deterministic(family: Family, node: Node) -> None:
    """Only the order of float sums and products can change a scatter-reduce's result."""
    access = node.data
    if node.dtype.is_float and access.combine in (ops.ADD, ops.MUL) and access.mode not in DISTINCT:
        if access.combine is ops.MUL and family.device.gpu:
            raise NotImplementedError(
                f"{access.operation}(): under JitFlag.Deterministic, a GPU can add floats and "
                "cannot multiply them. Add their logarithms, or clear the flag for this call."
            )
        access.deterministic, access.mode = True, ReduceMode.Auto


def commit(target: FlatBase, node: Node) -> None:
    """Makes an effect the target's new value, on top of other threads' writes in the meantime."""
    if thread.flags & _DETERMINISTIC:
        _make_deterministic(target._family, node)
    with scopes.lock:
        scopes.await_release(target)
        if target._node is not node.operands[0]:
            node.operands = (target._node, *node.operands[1:])
        _commit(target, node)


def _commit(target: FlatBase, node: Node) -> None:
    if scopes.opened and (scope := thread.scope) is not None:
        require_device_of_scope(node.data.operation, target._family, scope)
        memory, *lanes = node.operands
        confine(node.data, lanes, scope)
        if scope.depth and memory.op is not g.LOCAL:
            known = scopes.target_of(node.data.operation, scope, target)
            known.accesses.append(node.data)
            known.is_read |= node.op is not g.SCATTER
            memory = known.memory
        node.operands = (memory, *lanes)
        if scope.depth:
            if any(tracking.if_tracked(x.entry) for x in (*memory.operands, *node.operands)):
                tracking.track_memory(memory, target._family)
                tracking.track(node)
            note_line(node)
            return scope.statements.append(node)
        scopes.note_write(target)
    target._node = _tracked(target._family, node)
    add_effect(target._family.device, node)
    return count_operation(target)


def _tracked(family: Family, node: Node) -> Node:
    """Tapes a scatter. If lanes race to write a tracked value, the last wins the derivative too."""
    for operand in node.operands:
        if operand.entry is not None:
            break
    else:
        return node
    (old, index, mask, *values), access = node.operands, node.data
    is_plain = node.op is g.SCATTER and access.combine is None and access.lanes != g.SINGLE
    if (
        is_plain
        and access.mode not in DISTINCT
        and any(tracking.if_tracked(x.entry) for x in values)
    ):
        lanes = wrap(family[index.dtype], index), wrap(family[BOOL], mask)
        size = old.shape[0] // len(values)
        last = last_lanes(access.operation, size, *lanes, access.lanes[0], access.wraps)
        node.operands = (old, index, last._node, *values)
        access.mode, access.ordered = ReduceMode.NoConflicts, False
    tracking.track(node)
    return node


def last_lanes(
    operation: str, size: int, index: FlatBase, active: FlatBase | bool, count: int, wraps: bool
) -> FlatBase:
    """A mask of the last of the `count` lanes with each index into an array of `size`.

    It touches only the elements that they name. A lane with a bad index stays on, for the access
    itself to report.
    """
    cls = index._family.counter(count)
    lanes = iota(cls, count)
    owners = record(cls, g.UNDEFINED, (size,), (), bytes(cls._dtype.size))
    for combine, mode in ((None, ReduceMode.NoConflicts), (ops.MAX, ReduceMode.Local)):
        node = updated(
            operation, combine, owners, [lanes], index, active, mode, checked=False, wraps=wraps
        )
        owners = wrap(cls, node)
    return (read(operation, cls, owners, index, active, False, wraps) <= lanes) & active


def _scatter_node(
    operation: str,
    combine: ops.Op | None,
    target: Any,
    values: Sequence[object],
    index: object,
    active: object,
    mode: ReduceMode,
    checked: bool,
    wraps: bool,
) -> Node:
    node = _effect(operation, g.SCATTER, target, index, active, *values, checked=checked)
    if combine is not None:
        check_accepts(operation, combine, type(target))
    node.data.combine, node.data.wraps = combine, wraps
    node.data.mode = require_member(operation, ReduceMode, mode)
    node.data.aggregate = bool(thread.flags & _REDUCE_LOCAL)
    return node


def updated(
    operation: str,
    combine: ops.Op | None,
    target: FlatBase,
    values: Sequence[FlatBase | int],
    index: object,
    active: object,
    mode: ReduceMode,
    *,
    checked: bool = True,
    wraps: bool = False,
    ordered: bool = False,
) -> Node:
    """The node for the target after a `write`. The target is unchanged, and nothing is pending."""
    node = _scatter_node(operation, combine, target, values, index, active, mode, checked, wraps)
    node.data.ordered = ordered
    if thread.flags & _DETERMINISTIC:
        _make_deterministic(target._family, node)
    return _tracked(target._family, node)


def write(
    operation: str,
    combine: ops.Op | None,
    target: Any,
    values: Sequence[object],
    index: object,
    active: object,
    mode: ReduceMode,
    *,
    checked: bool = True,
    wraps: bool = False,
) -> None:
    """Each lane writes its `values` side by side, from `index * len(values)` on."""
    node = _scatter_node(operation, combine, target, values, index, active, mode, checked, wraps)
    commit(target, node)


def write_each(
    operation: str,
    combine: ops.Op,
    targets: Sequence[A],
    values: Sequence[A],
    index: FlatBase,
    active: object,
    mode: ReduceMode,
) -> None:
    """`write` to several arrays of one class, which share the index and the mask.

    The operands are read before any target changes, so they may be among the targets.
    """
    first = _scatter_node(
        operation, combine, targets[0], values[:1], index, active, mode, True, False
    )
    nodes, like, lanes = [first], first.data, first.operands[1:3]
    for target, value in zip(targets[1:], values[1:], strict=True):
        old, shape = target._node, common_shape(operation, *lanes, value._node)
        access = g.Access(
            operation, like.location, next(timestamps), shape, combine, mode, like.aggregate
        )
        nodes.append(make_node(g.SCATTER, old.dtype, old.shape, (old, *lanes, value._node), access))
    for target, node in zip(targets, nodes, strict=True):
        commit(target, node)


def _fetch(target: A, node: Node) -> A:
    """Commits an atomic update, and returns what each lane found in the target."""
    fetched = make_node(g.FETCHED, node.dtype, node.data.lanes, (node,))
    node.data.fetched = weakref.ref(fetched)
    if scopes.opened and (scope := thread.scope) is not None:
        fetched.shape = scope.restrict(node.operands[2], fetched.shape).shape
    commit(target, node)
    tracking.track(fetched)
    return wrap(type(target), fetched)


def scatter_inc(target: A, index: ArrayLike, active: ArrayLike = True) -> A:
    """Adds 1 to `target[index]` atomically, and returns the count that each lane found."""
    node = _effect("scatter_inc", g.INCREMENT, target, index, active)
    if not target._dtype.is_integer:
        raise OperandError(
            f"scatter_inc(): the target must hold integers, and is {an_instance(target)}. "
            f"Use a {target._family[UINT32].__name__}, or scatter_add."
        )
    return _fetch(target, node)


def scatter_exch(target: A, value: ArrayLike, index: ArrayLike, active: ArrayLike = True) -> A:
    """Writes `value` to `target[index]` atomically, and returns what each lane replaced."""
    return _fetch(target, _effect("scatter_exch", g.EXCHANGE, target, index, active, value))


def compare_swap(
    operation: str,
    target: A,
    compare: ArrayLike,
    value: ArrayLike,
    index: ArrayLike,
    active: ArrayLike,
    checked: bool,
) -> A:
    node = _effect(
        operation, g.COMPARE_SWAP, target, index, active, value, compare, checked=checked
    )
    return _fetch(target, node)


def scatter_cas(
    target: A, compare: ArrayLike, value: ArrayLike, index: ArrayLike, active: ArrayLike = True
) -> tuple[A, Any]:
    """Writes `value` to `target[index]` atomically, if it holds the same bits as `compare`.

    Returns what each lane found, and a mask of the lanes that wrote.
    """
    cls = type(require_array("scatter_cas", "the target", target))
    family, expected = cls._family, convert("scatter_cas", cls, compare)._node
    mask = as_mask("scatter_cas", family, active)._node
    found = compare_swap("scatter_cas", target, compare, value, index, active, checked=True)
    bits = family[target._dtype.unsigned]
    change = ops.CAST if target._dtype is BOOL else ops.BITCAST
    seen, wanted = (
        record(bits, change, x.shape, (x,), bits._dtype) for x in (found._node, expected)
    )
    return found, (seen == wanted) & wrap(family[BOOL], mask)
