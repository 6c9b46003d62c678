"""Reading and writing through keys. A write rebinds the base, so that every view sees it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tracejit.arrays import memory
from tracejit.arrays.base import count_operation, wrap
from tracejit.arrays.create import arange, empty
from tracejit.arrays.elementwise import apply, select
from tracejit.arrays.errors import SizeError
from tracejit.arrays.scan import extract
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64
from tracejit.ir.reductions import ReduceMode
from tracejit.nd.keys import Key, Selection, is_mask
from tracejit.nd.strided import Strided, broadcast_value


def _covering_mask(x: Strided, key: Sequence[Any]) -> Strided | None:
    return key[0] if len(key) == 1 and is_mask(key[0]) and key[0].shape == x.shape else None


def read(operation: str, parts: Sequence[Strided], key: Sequence[Any]) -> list[Strided]:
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
    cls = type(x.base)
    return [
        Strided(memory.read(operation, cls, x.base, i, active, not is_checked), shape)
        for i in indices
    ]


def assign(operation: str, x: Strided, value: Strided, combine: ops.Op | None = None) -> None:
    """`x[...] = value`, or `x[...] = combine(x, value)`. The value has the type of `x`."""
    if any(extent > 1 and not stride for extent, stride in zip(x.shape, x.strides, strict=True)):
        raise SizeError(
            f"{operation}(): this array is broadcast, so its elements share memory and cannot be "
            "assigned. Make a copy() first."
        )
    layout = (x.shape, x.strides, x.offset)
    if (
        value.base is x.base
        and (value.shape, value.strides, value.offset) == layout
        and not combine
    ):
        return  # The second half of `x[key] += y`.
    flat = broadcast_value(operation, value, x.shape)
    order = x.memory_order()
    if order != sorted(order) and len(flat) > 1:
        value = value.reshaped(value.shape[max(len(value.shape) - len(x.shape), 0) :])
        flat = value.broadcast_to(x.shape).permute(order).flat()
    x = x.permute(order)
    if x.is_whole:
        flat = flat if combine is None else apply(operation, combine, x.flat(), flat)
        x.base._node = (
            flat if len(flat) == x.size else Strided(flat, (x.size,), (0,)).flat()
        )._node
    elif x.size:
        _scatter(
            operation, x.base, Selection(x.shape, x.positions().flat(), True, True), flat, combine
        )


def write(
    operation: str,
    x: Strided,
    key: Sequence[Any],
    value: Strided,
    combine: ops.Op | None = None,
    distinct: bool = False,
) -> None:
    """`x[key] = value`, where the last of repeated indices wins, or with `combine`, all count."""
    if (mask := _covering_mask(x, key)) is not None and value.size == 1 and len(value.shape) < 2:
        old, new = x.flat(), value.flat()
        new = new if combine is None else apply(operation, combine, old, new)
        return assign(operation, x, Strided(select(mask.flat(), new, old), x.shape))
    applied = Key(operation, x, key)
    if not applied.arrays:
        return assign(operation, applied.view, value, combine)
    selection = applied.selection()
    flat = broadcast_value(operation, value, selection.shape)
    is_harmless = distinct or applied.is_distinct or (combine is None and len(flat) == 1)
    return _scatter(operation, x.base, selection, flat, combine, repeats=not is_harmless)


def _scatter(
    operation: str,
    base: Any,
    selection: Selection,
    value: Any,
    combine: ops.Op | None,
    repeats: bool = False,
) -> None:
    _, index, active, is_checked = selection
    if not prod(selection.shape):
        return
    ordered = repeats and combine is None
    if ordered and base._family.device.gpu:
        active, ordered = _last_lanes(operation, base, index, active), False
    mode = ReduceMode.Auto if repeats else ReduceMode.NoConflicts
    base._node = memory.updated(
        operation, combine, base, value, index, active, mode, not is_checked
    )
    base._node.data.ordered = ordered
    count_operation(base)


def _last_lanes(operation: str, base: Any, index: Any, active: Any) -> Any:
    """Of the lanes with one index, the last. Only the entries that they name are touched.

    A lane with a bad index stays on, for the access itself to report.
    """
    cls = base._family[INT32 if len(index) <= INT32.highest else INT64]
    lanes, owners = arange(cls, len(index)), empty(cls, len(base))
    for combine, mode in ((None, ReduceMode.NoConflicts), (ops.MAX, ReduceMode.Local)):
        owners = wrap(
            cls, memory.updated(operation, combine, owners, lanes, index, active, mode, False)
        )
    return (memory.read(operation, cls, owners, index, active, checked=False) <= lanes) & active
