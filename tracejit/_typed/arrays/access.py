"""`gather` and the scatters, for flat arrays, nested ones and structures. Start at `gather`.

A vector or a structure is scattered leaf by leaf. So that it arrives whole when several lanes have
one index, `sole_writers` lets only one of them write. Outside symbolic code that is the last lane.
Inside, lanes run in no promised order: the first to come claims the index until the outermost
region ends, and the others are masked off.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

from tracejit._ops.flat import reads, scopes, writes
from tracejit._ops.flat.arguments import listed, require_few, shown
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    Nested,
    an_instance,
    common_shape,
    describe,
    record,
    require_array,
    require_device,
    require_member,
    require_size,
    require_type,
    wrap,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.create import copy, full, zeros
from tracejit._ops.flat.elementwise import as_mask
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.families import Dynamic, Family
from tracejit._ops.flat.reads import read_broadcasting, read_each, read_rows
from tracejit._ops.flat.trees import PyTree, children_of, is_tracked, leaves, map_leaves, pairs
from tracejit._ops.flat.writes import write, write_each
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, UINT64
from tracejit.ir.graph import Node, Shape
from tracejit.ir.reductions import COMBINE, DISTINCT, ReduceMode, ReduceOp
from tracejit.runtime.context import thread

T = TypeVar("T")


def lane_numbers(operation: str, scope: scopes.Scope, *arrays: FlatBase) -> FlatBase:
    """0, 1, 2, ... as `UInt64`, for the lanes of a symbolic scope and of these arrays."""
    shape = common_shape(operation, scope.mask, *[x._node for x in arrays])
    lane = record(scope.construct.family[UINT64], g.IOTA, shape, (), UINT64)
    lane._node.stamp = scope.mask.stamp  # As part of the body, it widens if the region does.
    return lane


def running_lanes(
    operation: str, family: Family, count: int, index: object, active: object
) -> tuple[FlatBase, FlatBase]:
    """`index` broadcast to at least `count` lanes, and `active` restricted by the scope's mask."""
    address, mask = reads.as_address(operation, family, index), as_mask(operation, family, active)
    shape = common_shape(operation, address._node, mask._node, zeros(family[BOOL], count)._node)
    if (scope := thread.scope) is not None:
        mask = wrap(type(mask), scope.restrict(mask._node, shape))
        shape = mask.shape
    return full(type(address), address, shape), mask


def _are_distinct(index: Node) -> bool:
    """True only if no two lanes can have one index, in any iteration."""
    if index.op is g.FETCHED:
        effect = index.operands[0]
        return effect.op is g.INCREMENT and effect.shape == g.SINGLE
    while index.dtype.bits >= 32 and not index.dtype.is_float:
        wide = [x for x in index.operands if x.shape != g.SINGLE]
        if index.op not in (ops.ADD, ops.SUB, ops.CAST) or len(wide) != 1:
            return index.op is g.IOTA and index.shape != g.SINGLE
        if any(x is not wide[0] and scopes.depth_of(x) for x in index.operands):
            break
        index = wide[0]
    return False


def sole_writers(
    operation: str, part: FlatBase, size: int, value: PyTree, index: ArrayLike, active: ArrayLike
) -> tuple[ArrayLike, ArrayLike]:
    """The index and mask for a scatter of `value` in which at most one lane writes to each element.

    The target has `size` elements, and `part` is one of its flat arrays. A lane with a bad index
    stays active, for the scatter itself to report.
    """
    family, scope = part._family, scopes.symbolic_scope()
    count = width(value)
    index = reads.as_address(operation, family, index)
    with scopes.lock:  # Another thread may be evaluating the index.
        if _are_distinct(index._node) or (count == 1 and scope is None):
            return index, active
    if scope is None:
        wide, active = running_lanes(operation, family, count, family[UINT64](index), active)
        return index, writes.last_lanes(operation, size, wide, active, wide._size, wraps=False)
    with scopes.lock:
        target = scopes.target_of(operation, scope, part)
    if target.owners is None:
        target.owners = zeros(scope.construct.family[UINT64], size)
        scopes.take_over(scope, target.owners, target.owners._node)
    mask = as_mask(operation, family, active)
    lane = lane_numbers(operation, scope, index, mask) + 1  # 0 stands for an unclaimed element.
    owner = writes.compare_swap(operation, target.owners, 0, lane, index, mask, checked=False)
    if not is_tracked(value, part):
        scope.root.targets[id(target.owners)].is_read = False  # Not by anything with a derivative.
    return index, mask & ((owner == 0) | (owner == lane))


def gather(
    dtype: type[T],
    source: PyTree,
    index: ArrayLike,
    active: ArrayLike = True,
    mode: ReduceMode = ReduceMode.Auto,
    shape: Sequence[int] | None = None,
) -> T:
    """`source[index]` where `active` holds, and zero elsewhere.

    A nested array or a structure is read leaf by leaf. From a flat source, a nested `dtype` reads
    rows: `gather(Array3f, source, 1)` is the elements 3 to 5. `shape[0]` is an `ArrayX`'s length.

    An index that is out of range raises `IndexError` when the result is evaluated, except that a
    source of size 1 broadcasts. Float indices are rounded down. `mode` is for the scatter that a
    derivative would make.
    """
    require_member("gather", ReduceMode, mode)
    shape = None if shape is None else tuple(listed("gather", "shape", shape))
    result: PyTree
    if type(source) is dtype and isinstance(source, FlatBase):
        result = read_broadcasting("gather", type(source), source, index, active)
    elif children_of(source) is None:
        result = _from_flat(dtype, source, index, active, shape)
    else:
        result = _from_tree(dtype, source, index, active)
    if shape is not None and isinstance(result, ArrayBase):
        axes = len(result._dims) if isinstance(result, Nested) else None
        if shape[:axes] != result.shape[:axes]:
            raise SizeError(
                f"gather(): shape is {shown(shape)}, and the result has {result.shape}. Make them "
                "agree."
            )
    return result  # type: ignore[return-value]


def _require_source(dtype: type[ArrayBase], source: ArrayBase) -> None:
    require_type("gather", dtype)
    if source._dtype is not dtype._dtype:
        raise OperandError(
            f"gather(): asked for {dtype.__name__} from a source of {describe(source)}. "
            "Gather in the source's type, and convert the result."
        )
    require_device("gather", dtype._family, source)


def _from_flat(
    dtype: Any, source: object, index: ArrayLike, active: ArrayLike, shape: Shape | None
) -> ArrayBase:
    """`gather` from a flat array: of elements, or for a nested `dtype`, of rows."""
    source = require_array("gather", "the source", source)
    _require_source(dtype, source)
    if not issubclass(dtype, Nested):
        require_type("gather", dtype, FlatBase)
        return read_broadcasting("gather", dtype, source, index, active)
    dims = dtype._dims
    if dims[0] == Dynamic:
        if not shape:
            raise OperandError(
                f"gather(): an {dtype.__name__} has no fixed length. Pass shape=(length, lanes)."
            )
        dims = (require_size("gather", "the length", shape[0]),)
        require_few("gather", "the length", dims[0])
    flat = dtype._family.flat[dtype._dtype]
    columns = read_rows("gather", flat, source, index, active, prod(dims)) if prod(dims) else []
    return _grouped(dtype, columns if dtype._family.is_traced else [x.item() for x in columns])


def _grouped(cls: type[Nested], columns: list[FlatBase | float]) -> Nested:
    """A nested array of these leaves, in row-major order."""
    if len(cls._dims) == 1:
        return cls._of(columns)
    step = prod(cls._dims[1:])
    starts = range(0, len(columns), step)
    return cls._of([_grouped(cls._value, columns[start : start + step]) for start in starts])


def _from_tree(dtype: Any, source: PyTree, index: ArrayLike, active: ArrayLike) -> PyTree:
    """`gather` from each leaf of a nested array or a structure."""
    if isinstance(source, Nested):
        _require_source(dtype, source)
        source = source if type(source) is dtype else convert("gather", dtype, source)
        if source._items and isinstance(source._items[0], FlatBase):
            return dtype._of(read_each("gather", source._items, index, active))
    elif not isinstance(dtype, type) or not isinstance(source, dtype):
        raise OperandError(
            f"gather(): asked for {getattr(dtype, '__name__', dtype)} from {an_instance(source)}. "
            "Name the source's own type, or convert it to an array first, as in Float(values)."
        )

    def read(array: FlatBase) -> FlatBase:
        cls = type(require_array("gather", "the source", array))
        return read_broadcasting("gather", cls, array, index, active)

    return map_leaves(read, source)


def _scatter_tree(
    operation: str,
    combine: ops.Op | None,
    target: PyTree,
    value: Any,
    index: Any,
    active: ArrayLike,
    mode: ReduceMode,
) -> None:
    """The body of all the scatters. `combine` joins old and new values, and None overwrites."""
    if isinstance(target, FlatBase) and not isinstance(value, Nested):
        return write(operation, combine, target, [value], index, active, mode)
    if combine and isinstance(target, Nested) and type(value) is type(target):
        family = target._family
        is_vector = len(target._dims) == 1 and family.is_traced and not family.is_algebra
        if is_vector and len(value._items) == len(target._items) > 0:
            return write_each(operation, combine, target._items, value._items, index, active, mode)
    if not (parts := leaves(target)):
        require_array(operation, "the target", None if isinstance(target, Nested) else target)
    # The target changes leaf by leaf, and these may be among its leaves.
    value, index, active = copy((value, index, active))
    if combine is None and require_member(operation, ReduceMode, mode) not in DISTINCT:
        row = len(leaves(value)) if isinstance(target, FlatBase) else 1
        if len(parts) * row > 1 and parts[0]._family.is_traced:
            size = max(x._size for x in parts) // row
            index, active = sole_writers(operation, parts[0], size, value, index, active)
    stack = [(target, value)]
    while stack:
        target, value = stack.pop()
        if (children := pairs(operation, target, value)) is not None:
            stack += reversed(children)
        elif isinstance(target, Nested):
            if target._family.is_traced:
                value = convert(operation, type(target), value)
                value._scatter(operation, combine, target, index, active, mode)
        elif isinstance(target, FlatBase) and isinstance(value, Nested):
            value._scatter(operation, combine, target, index, active, mode)
        elif isinstance(target, ArrayBase):
            write(operation, combine, target, [value], index, active, mode)
    return None


def scatter(
    target: PyTree,
    value: PyTree,
    index: ArrayLike,
    active: ArrayLike = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """`target[index] = value` where `active` holds. Of lanes with one index, any one wins.

    A nested array or a structure comes whole from that lane. To a flat target, a nested value
    writes rows, as `gather` reads them.
    """
    _scatter_tree("scatter", None, target, value, index, active, mode)


def scatter_add(
    target: PyTree,
    value: PyTree,
    index: ArrayLike,
    active: ArrayLike = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """`target[index] += value` where `active` holds. Lanes with one index all count."""
    _scatter_tree("scatter_add", ops.ADD, target, value, index, active, mode)


def scatter_reduce(
    op: ReduceOp,
    target: PyTree,
    value: PyTree,
    index: ArrayLike,
    active: ArrayLike = True,
    mode: ReduceMode = ReduceMode.Auto,
) -> None:
    """`target[index] = op(target[index], value)` where `active` holds, in some order."""
    combine = COMBINE.get(require_member("scatter_reduce", ReduceOp, op))
    for array in leaves(target):
        if combine is not None and array._dtype not in combine.accepts:
            usable = ", ".join(
                name.name for name, x in COMBINE.items() if array._dtype in x.accepts
            )
            raise OperandError(
                f"scatter_reduce(): {op.name} has no meaning for {describe(array)}. "
                f"Use one of {usable}, or a target of another type."
            )
    _scatter_tree("scatter_reduce", combine, target, value, index, active, mode)
