"""Reading and writing `x[key]` by NumPy's rules. A write rebinds the base, so all views see it.

A key is a list of integers, slices, None, `...`, and `Strided` arrays of integers or booleans.
`Key` turns its basic items into a view, and its arrays into a `Selection` to gather or scatter.
Start at `read` and `write`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import add, gt
from types import EllipsisType
from typing import Concatenate, NamedTuple, ParamSpec, TypeGuard

from tracejit._ops.flat import reads, writes
from tracejit._ops.flat.base import A, FlatBase, count_operation, iota, rebind, record, wrap
from tracejit._ops.flat.convert import argument, cast
from tracejit._ops.flat.create import arange
from tracejit._ops.flat.elementwise import apply, select
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.indexing import sliced
from tracejit._ops.flat.scan import extract
from tracejit._ops.flat.scopes import await_release, concrete, lock
from tracejit._ops.nd.strided import Strided, broadcast_shapes, broadcast_value
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.reductions import ReduceMode

P = ParamSpec("P")
KeyItem = int | slice | EllipsisType | Strided | None


class Selection(NamedTuple):
    """Elements of a base, in the row-major order of `shape`."""

    shape: g.Shape
    indices: FlatBase
    active: FlatBase | bool  # False where an index was bad.
    is_checked: bool  # If not, the access itself must check them, and they may be negative.


def is_mask(item: object) -> TypeGuard[Strided]:
    return isinstance(item, Strided) and item.base._dtype is BOOL


def _axes_taken(item: object) -> int:
    return len(item.shape) if is_mask(item) else int(item is not None and item is not ...)


def expanded(operation: str, shape: g.Shape, key: Sequence[KeyItem]) -> list[KeyItem]:
    """The key with an item for every axis. A `...` that stands for none is kept: it separates."""
    dots = [place for place, item in enumerate(key) if item is ...]
    spare = len(shape) - sum(map(_axes_taken, key))
    if spare < 0 or len(dots) > 1:
        problem = "more than one ..." if spare >= 0 else f"{len(shape) - spare} indices"
        raise IndexError(f"{operation}(): got {problem} for an array of shape {shape}.")
    place = dots[0] if dots else len(key)
    return [*key[:place], *[slice(None)] * spare, *key[place + bool(dots and spare) :]]


def axis_of(operation: str, shape: g.Shape, key: Sequence[KeyItem], item: Strided) -> int:
    """The axis that one of a key's arrays indexes."""
    items = expanded(operation, shape, key)
    place = next(place for place, other in enumerate(items) if other is item)
    return sum(map(_axes_taken, items[:place]))


def out_of_range(operation: str, index: int, axis: int, extent: int) -> IndexError:
    return IndexError(
        f"{operation}(): index {index} is out of range for axis {axis}, whose extent is {extent}."
    )


def nonzero(mask: Strided) -> list[FlatBase]:
    """For each axis, the coordinates of the true elements, as flat int64 arrays."""
    family = mask.base._family
    counter = family.counter(mask.size)
    (index,) = extract(mask.flat(), arange(counter, mask.size))
    found = []
    for extent in reversed(mask.shape[1:]):
        outer = index // max(extent, 1)
        found.append(index - outer * extent)
        index = outer
    return [cast(family[INT64], axis) for axis in (index, *reversed(found))]


def basic_view(x: Strided, key: Sequence[object]) -> Strided | None:
    """`x[key]` for a valid key of plain integers, slices and None, or else None. A fast path."""
    old_shape, old_strides, offset, axis = x.shape, x.strides, x.offset, 0
    shape: g.Shape = ()
    strides: g.Shape = ()
    try:
        for item in key:
            if item is None:
                shape += (1,)
                strides += (0,)
                continue
            extent, stride = old_shape[axis], old_strides[axis]
            axis += 1
            if type(extent) is not int:
                return None
            if type(item) is slice:
                chosen = range(extent)[item]
                count = len(chosen)
                shape += (count,)
                strides += (stride * chosen.step if count > 1 else stride,)
                offset += stride * chosen.start if count else 0
            elif type(item) is int:
                offset += stride * range(extent)[item]
            else:
                return None
    except (IndexError, TypeError, ValueError):
        return None
    return Strided(x.base, shape + old_shape[axis:], strides + old_strides[axis:], offset)


class Key:
    """A key applied to an array: `view` has its basic items applied, and `arrays` has the rest."""

    def __init__(self, operation: str, x: Strided, key: Sequence[KeyItem]) -> None:
        self._operation = operation
        self.arrays: list[tuple[Strided, int, int, bool]] = []  # index, extent, stride, is valid
        self._place: int | None = None  # Where the arrays' axes go among the view's.
        shape: list[int] = []
        strides: list[int] = []
        offset, axis, is_separated, was_index = x.offset, 0, False, False
        for item in expanded(operation, x.shape, key):
            is_index = isinstance(item, (int, Strided))
            if is_index and not was_index:
                is_separated, self._place = self._place is not None, len(shape)
            was_index = is_index
            if item is None:
                shape.append(1)
                strides.append(0)
            elif isinstance(item, slice):
                start, step, count = sliced(operation, x.shape[axis], item)
                shape.append(count)
                strides.append(x.strides[axis] * step)
                offset += x.strides[axis] * start if count else 0
            elif isinstance(item, int):
                if not -x.shape[axis] <= item < x.shape[axis]:
                    raise out_of_range(operation, item, axis, x.shape[axis])
                offset += x.strides[axis] * (item % x.shape[axis])
            elif is_mask(item):
                self._add_mask(item, x, axis)
            elif item is not ...:
                self.arrays.append((item, x.shape[axis], x.strides[axis], False))
            axis += _axes_taken(item)
        self._place = 0 if is_separated else self._place
        self.view = Strided(x.base, tuple(shape), tuple(strides), offset)

    def _add_mask(self, mask: Strided, x: Strided, axis: int) -> None:
        axes = slice(axis, axis + len(mask.shape))
        require_mask_shape(self._operation, mask, x.shape[axes])
        steps = list(zip(x.shape[axes], x.strides[axes], strict=True)) or [(1, 0)]
        for found, (extent, stride) in zip(nonzero(mask), steps, strict=True):
            self.arrays.append((Strided(found, (len(found),)), extent, stride, True))

    @property
    def is_distinct(self) -> bool:
        """Whether no element can be selected twice."""
        return all(is_valid or index.size == 1 for index, _, _, is_valid in self.arrays)

    def selection(self) -> Selection:
        """The elements of the base that the whole key selects."""
        view, place, family = self.view, self._place or 0, self.view.base._family
        try:
            inner = broadcast_shapes(self._operation, *[index.shape for index, *_ in self.arrays])
        except ValueError as error:
            raise IndexError(str(error)) from None
        shape = view.shape[:place] + inner + view.shape[place:]
        (index, extent, stride, is_valid), *others = self.arrays
        if (
            not others
            and view.size == 1
            and (view.offset, stride, extent) == (0, 1, len(view.base))
        ):
            return Selection(shape, index.flat(), True, is_valid)
        counter = family.counter(view.base._size)
        terms, active = [], None
        for index, extent, stride, is_valid in self.arrays:
            checked, inside = (index.flat(), None) if is_valid else self._checked(index, extent)
            step = Strided(cast(counter, checked) * argument(counter, stride), index.shape)
            terms.append(step.operand(inner))
            if inside is not None:
                inside = Strided(inside, index.shape).operand(inner)
                active = inside if active is None else active & inside
        total = functools.reduce(add, terms)
        padded = inner + (1,) * (len(view.shape) - place)
        strides = view.strides[:place] + (0,) * len(inner) + view.strides[place:]
        rest = Strided(view.base, shape, strides, view.offset).positions().flat()
        total = _spread(total, padded, shape) + cast(counter, rest)
        return Selection(
            shape, total, True if active is None else _spread(active, padded, shape), True
        )

    def _checked(self, index: Strided, extent: int) -> tuple[FlatBase, FlatBase]:
        """The indices counted from the start, and a mask of those in range.

        A gather from a range is free, and reports a bad index with its own axis's extent.
        """
        family, flat = index.base._family, index.flat()
        indices = iota(family[INT64], extent)
        everywhere = record(family[BOOL], g.LITERAL, (extent,), (), BOOL.encode(True))
        inside = read_from_end(self._operation, everywhere, flat, checked=False)
        return read_from_end(self._operation, indices, flat), inside


def _spread(flat: FlatBase, own: g.Shape, shape: g.Shape) -> FlatBase:
    return flat if len(flat) == 1 else Strided(flat, own).operand(shape)


def read_from_end(
    operation: str,
    source: A,
    index: FlatBase,
    active: FlatBase | bool = True,
    checked: bool = True,
) -> A:
    """A gather in which negative indices count from the end."""
    return reads.read(operation, type(source), source, index, active, checked, wraps=True)


def require_mask_shape(operation: str, mask: Strided, shape: g.Shape) -> None:
    if mask.shape != shape and any(a not in (b, 0) for a, b in zip(mask.shape, shape, strict=True)):
        raise IndexError(
            f"{operation}(): a mask of shape {mask.shape} cannot index axes of shape {shape}."
        )


def _atomic(
    function: Callable[Concatenate[str, Strided, P], None],
) -> Callable[Concatenate[str, Strided, P], None]:
    """Locks a write, so that threads that write to one base never start from the same version."""

    @functools.wraps(function)
    def locked(operation: str, x: Strided, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with lock:
            await_release(x.base)
            function(operation, x, *args, **kwargs)

    return locked


def _covering_mask(x: Strided, key: Sequence[KeyItem]) -> Strided | None:
    return key[0] if len(key) == 1 and is_mask(key[0]) and key[0].shape == x.shape else None


def _plain_selection(x: Strided, key: Sequence[KeyItem], step: int) -> Selection | None:
    """The fast path for one array of indices into all of a base, in rows of `step`, or None."""
    index = key[0] if len(key) == 1 else None
    if type(index) is not Strided or is_mask(index) or x.strides != (step,):
        return None
    is_whole = x.shape[0] * step == len(x.base)
    return Selection(index.shape, index.flat(), True, False) if is_whole else None


def read(operation: str, parts: Sequence[Strided], key: Sequence[KeyItem]) -> list[Strided]:
    """`part[key]` for parts of one base that differ only in their offsets. Views where possible."""
    x = parts[0]
    if (mask := _covering_mask(x, key)) is not None:
        chosen = extract(mask.flat(), *[part.flat() for part in parts])
        return [Strided(flat, (len(flat),)) for flat in chosen]
    applied, shifts = Key(operation, x, key), [part.offset - x.offset for part in parts]
    if not applied.arrays:
        view = applied.view
        return [Strided(x.base, view.shape, view.strides, view.offset + shift) for shift in shifts]
    shape, index, active, is_checked = applied.selection()
    indices = [index + shift if shift else index for shift in shifts]
    return [
        Strided(read_from_end(operation, x.base, i, active, not is_checked), shape) for i in indices
    ]


def _require_writable(operation: str, x: Strided) -> None:
    if x.repeats:
        raise SizeError(
            f"{operation}(): this array is broadcast, so its elements share memory and cannot be "
            "assigned. Make a copy() first."
        )


def _assign(operation: str, x: Strided, value: Strided, combine: ops.Op | None = None) -> None:
    """`x[...] = value`, or `x[...] = combine(x, value)`. The value has the type of `x`."""
    _require_writable(operation, x)
    layout = (x.shape, x.strides, x.offset)
    if (
        value.base is x.base
        and (value.shape, value.strides, value.offset) == layout
        and not combine
    ):
        return  # The second half of `x[key] += y`.
    flat = broadcast_value(operation, value, x.shape)
    if not all(map(gt, x.strides, (*x.strides[1:], 0))):  # It may lie in another order.
        order = x.memory_order()
        if order != sorted(order) and len(flat) > 1:
            value = value.reshaped(value.shape[max(len(value.shape) - len(x.shape), 0) :])
            flat = value.broadcast_to(x.shape).permute(order).flat()
        x = x.permute(order)
    if x.is_whole:
        flat = flat if combine is None else apply(operation, combine, x.flat(), flat)
        flat = flat if len(flat) == x.size else Strided(flat, (x.size,), (0,)).flat()
        rebind(x.base, flat._node)
    elif x.size:
        selection = Selection(x.shape, x.positions().flat(), True, True)
        _scatter(operation, x.base, selection, [flat], combine)


assign = _atomic(_assign)


@_atomic
def write(
    operation: str,
    x: Strided,
    key: Sequence[KeyItem],
    value: Strided,
    combine: ops.Op | None = None,
    distinct: bool = False,
    lanewise: bool = False,
) -> None:
    """`x[key] = value`, where the last of repeated indices wins, or with `combine`, all count.

    If `lanewise`, a key with arrays makes a scatter by the running lanes of a loop or a branch.
    """
    if (view := x if len(key) == 1 and key[0] is ... else basic_view(x, key)) is not None:
        return _assign(operation, view, value, combine)
    if (mask := _covering_mask(x, key)) is not None and value.size == 1 and len(value.shape) < 2:
        old, new = x.flat(), value.flat()
        new = new if combine is None else apply(operation, combine, old, new)
        return _assign(operation, x, Strided(select(mask.flat(), new, old), x.shape))
    if (selection := _plain_selection(x, key, 1)) is None:
        applied = Key(operation, x, key)
        if not applied.arrays:
            return _assign(operation, applied.view, value, combine)
        _require_writable(operation, x)
        selection, distinct = applied.selection(), distinct or applied.is_distinct
    if not lanewise:
        return _write_selected(operation, x.base, selection, [value], combine, distinct)
    shape, index, active, is_checked = selection
    values, mode = [broadcast_value(operation, value, shape)], ReduceMode.Auto
    checks = not is_checked
    return writes.write(
        operation, combine, x.base, values, index, active, mode, checked=checks, wraps=checks
    )


@_atomic
def write_pairs(
    operation: str, x: Strided, key: Sequence[Strided], parts: Sequence[Strided], distinct: bool
) -> None:
    """`write` for a key with arrays, where `x` and the element after each take two `parts`."""
    if (selection := _plain_selection(x, key, 2)) is None:
        _require_writable(operation, x)
        slots = iota(x.base._family[INT64], len(x.base) // 2)
        pairs = Strided(slots, x.shape, tuple([step // 2 for step in x.strides]), x.offset // 2)
        selection = Key(operation, pairs, key).selection()
    _write_selected(operation, x.base, selection, parts, None, distinct)


def _write_selected(
    operation: str,
    base: FlatBase,
    selection: Selection,
    parts: Sequence[Strided],
    combine: ops.Op | None,
    distinct: bool,
) -> None:
    values = [broadcast_value(operation, part, selection.shape) for part in parts]
    is_constant = combine is None and all(len(x) == 1 and not x._node.entry for x in values)
    is_harmless = distinct or len(selection.indices) == 1 or is_constant
    _scatter(operation, base, selection, values, combine, repeats=not is_harmless)


def _scatter(
    operation: str,
    base: FlatBase,
    selection: Selection,
    values: Sequence[FlatBase],
    combine: ops.Op | None,
    repeats: bool = False,
) -> None:
    shape, index, active, is_checked = selection
    if 0 in shape:
        return
    ordered = repeats and combine is None
    if ordered and base._family.device.gpu:
        size, ordered = len(base) // len(values), False
        active = writes.last_lanes(operation, size, index, active, len(index), wraps=True)
        repeats = False
    mode = ReduceMode.Auto if repeats else ReduceMode.NoConflicts
    old, checks = wrap(type(base), concrete(operation, base._node)), not is_checked
    options = {"checked": checks, "wraps": checks, "ordered": ordered}
    rebind(base, writes.updated(operation, combine, old, values, index, active, mode, **options))
    count_operation(base)
