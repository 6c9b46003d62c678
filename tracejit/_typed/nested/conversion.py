"""How anything becomes a nested array.

A value with fewer axes is repeated in each component, and a sequence or another library's array
gives one item to each. An *explicit* conversion is a constructor's: it may change the device and
the size of a matrix, and does not stretch a single component.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import listed, plain_array, require_plain
from tracejit._ops.flat.base import FlatBase, Nested, Shaped, an_instance, describe, wrap
from tracejit._ops.flat.convert import NUMBERS, adopted, convert, is_foreign, rounded
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Dynamic


def is_lanes(value: object) -> bool:
    """Whether it is a traced flat array. Those of `tracejit.scalar` count as components."""
    return isinstance(value, FlatBase) and value._family.is_traced


def component(operation: str, cls: type[Nested], value: Any, explicit: bool = False) -> Any:
    """`value` as a new component for an array of the class `cls`."""
    inner = cls._value
    if len(cls._dims) > 1:
        return inner._of(components(operation, inner, value, explicit))
    if cls._family.is_traced:
        if type(value) is inner and value._node.entry is None:
            return wrap(inner, value._node)
        is_moved = explicit and isinstance(value, FlatBase | Shaped)
        return inner(value) if is_moved else convert(operation, inner, value)
    if is_foreign(value):
        value = adopted(operation, cls, value)
    if isinstance(value, np.ndarray | Shaped) and not value.shape:
        require_plain(operation, value)
        value = value.item()  # type: ignore[union-attr]
    if not isinstance(value, NUMBERS):
        raise OperandError(
            f"{operation}(): the components of a scalar {cls.__name__} are numbers, and this is a "
            f"{describe(value)}. Read one lane with slice(), or use a traced type."
        )
    return rounded(operation, cls._dtype, value)


def components(
    operation: str, cls: type[Nested], value: object, explicit: bool = False
) -> list[object]:
    """The new components of `cls(value)`."""
    if isinstance(value, Nested):
        return _from_nested(operation, cls, value, explicit)
    if (is_lanes(value) and cls._family.is_traced) or isinstance(value, NUMBERS):
        return _repeated(operation, cls, value, explicit)
    if isinstance(value, FlatBase):
        return _unpacked(operation, cls, list(value), explicit)  # type: ignore[call-overload]
    if isinstance(value, Shaped):
        return _from_axes(operation, cls, value, explicit)
    if is_foreign(value):
        return _from_axes(operation, cls, adopted(operation, cls, value), explicit)
    if hasattr(value, "__array__") or isinstance(value, memoryview | complex):
        return _from_axes(operation, cls, plain_array(operation, value), explicit)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return _unpacked(operation, cls, listed(operation, "the value", value), explicit)
    raise OperandError(
        f"{operation}(): cannot make a {cls.__name__} from {an_instance(value)}. Pass numbers, "
        "a sequence of components, or an array."
    )


def _repeated(operation: str, cls: type[Nested], value: object, explicit: bool) -> list[object]:
    """Components that all are `value`. In an algebra, those of that multiple of the identity."""
    kind, size = cls._family.form.kind, abs(cls._dims[0])
    if not cls._family.is_algebra:
        if len(cls._dims) == 1 and cls._family.is_traced:
            node = component(operation, cls, value, explicit)._node
            return [wrap(cls._value, node) for _ in range(size)]
        items = [value] * size
    elif kind == "Matrix":
        items = [[value if i == j else 0 for j in range(size)] for i in range(size)]
    else:
        items = [value, 0] if kind == "Complex" else [0, 0, 0, value]
    return [component(operation, cls, item, explicit) for item in items]


def _unpacked(
    operation: str, cls: type[Nested], items: Sequence[object], explicit: bool
) -> list[object]:
    """A component from each item. A matrix may also have an item for each entry."""
    size = cls._dims[0]
    if cls._family.form.kind == "Matrix" and len(items) == size * size:
        items = [items[start : start + size] for start in range(0, len(items), size)]
    if size not in (len(items), Dynamic):
        raise OperandError(
            f"{operation}(): a {cls.__name__} has {size} components, and got {len(items)}. Give "
            "one value for each, or a single one for all."
        )
    return [component(operation, cls, item, explicit) for item in items]


def _from_nested(operation: str, cls: type[Nested], value: Nested, explicit: bool) -> list[object]:
    dims, items = cls._dims, value._items
    theirs = (len(items), *value._dims[1:])
    is_matrix = cls._family.form.kind == "Matrix"
    if is_matrix and value._family.form.kind == "Matrix":
        if explicit and theirs[0] != dims[0]:
            kept = range(min(theirs[0], dims[0]))
            every = range(dims[0])
            items = [
                [items[i][j] if i in kept and j in kept else int(i == j) for j in every]
                for i in every
            ]
        items = [list(row) for row in items]  # So that a row is never taken for one entry.
    elif len(theirs) < len(dims):
        if theirs == dims[2 if is_matrix else -len(theirs) :]:
            return _repeated(operation, cls, value, explicit)
        if is_matrix and len(theirs) == 1:
            raise OperandError(
                f"{operation}(): {an_instance(value)} does not broadcast to a {cls.__name__}. "
                "For a diagonal matrix, use diag()."
            )
    elif theirs[0] == 1 and not explicit:
        items = items * abs(dims[0])
    return _unpacked(operation, cls, items, explicit)


def _from_axes(operation: str, cls: type[Nested], value: Any, explicit: bool) -> list[object]:
    """The components along the first axes of a NumPy array or a tensor, whose lanes are last."""
    if "complex" in str(getattr(value, "dtype", "")):
        if cls._family.form.kind != "Complex":
            raise OperandError(
                f"{operation}(): a {cls.__name__} cannot hold complex values. Use a Complex2f."
            )
        return _unpacked(operation, cls, [_number(value.real), _number(value.imag)], explicit)
    shape, dims = value.shape, cls._dims
    is_real_lanes = len(shape) == 1 and cls._family.form.kind == "Complex" and cls._family.is_traced
    if not shape or is_real_lanes:
        return _repeated(operation, cls, _number(value), explicit)
    lanes = len(shape) - len(dims)
    pairs = zip(dims, shape, strict=False)
    if not 0 <= lanes <= cls._family.is_traced or any(n not in (m, Dynamic) for n, m in pairs):
        wanted = ", ".join(["n" if n == Dynamic else str(n) for n in dims])
        raise OperandError(
            f"{operation}(): a {cls.__name__} has the shape ({wanted}"
            f"{', lanes' * cls._family.is_traced}), and this array has {shape}. If its axes are "
            "in the other order, pass flip_axes=True."
        )
    return [component(operation, cls, value[i], explicit) for i in range(shape[0])]


def _number(value: object) -> object:
    """A NumPy array with no axes as a scalar, and anything else as it is."""
    return value[()] if isinstance(value, np.ndarray) else value
