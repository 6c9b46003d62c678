"""`v[key]`, `v.x` and swizzles. One component is the array's own; several are copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit._ops.flat.arguments import shown, slice_error
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Nested, an_instance, describe, rebind
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.create import copy, full
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import ComponentError, OperandError
from tracejit._ops.flat.families import Dynamic
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays.operators import atomic
from tracejit._typed.nested.conversion import component
from tracejit._typed.nested.core import NestedBase, related
from tracejit.ir.dtypes import BOOL

if TYPE_CHECKING:
    from tracejit._typed.nested.array import NestedArray

NAMES = "xyzw"


def _is_mask(key: object) -> bool:
    return isinstance(key, bool | np.bool_) or (isinstance(key, ArrayBase) and key._dtype is BOOL)


def _position(array: NestedBase, key: object) -> int:
    """`key` as the index of a component. It raises if there is no such one."""
    if not isinstance(key, int | np.integer):
        raise OperandError(
            f"Cannot index {an_instance(array)} with {an_instance(key)}. Use an integer, a slice "
            "or a mask. To choose lanes, use gather()."
        )
    if not -len(array) <= key < len(array):
        raise IndexError(
            f"Index {key} is out of range for {an_instance(array)} of {len(array)} components."
        )
    return int(key)


def _sliced(array: NestedBase, key: slice) -> range:
    try:
        return range(len(array))[key]
    except (TypeError, ValueError):
        raise slice_error(f"{describe(array)}.__getitem__", key) from None


def _part_class(array: NestedBase, size: int) -> type[NestedArray[object]]:
    """The class that holds `size` of the array's components."""
    is_fixed = array._dims[0] != Dynamic and (size <= len(NAMES) or len(array._dims) > 1)
    return related(array, "Array", size if is_fixed else Dynamic, *array._dims[1:])


def _part(array: NestedBase, places: Sequence[int]) -> NestedBase:
    """A new array, of copies of the components at those places."""
    return _part_class(array, len(places))([array._items[place] for place in places])


def _set_one(array: NestedBase, place: int, value: object) -> None:
    """Replaces a component. The old one keeps its values, so `v.x, v.y = v.y, v.x` swaps."""
    if array._items[place] is not value:  # Or it is the second half of `v.x += y`.
        array._items[place] = component(f"{describe(array)}.__setitem__", type(array), value)


def _require_count(array: object, wanted: int, given: int) -> None:
    if given not in (1, wanted):
        raise ComponentError(
            f"Cannot assign {given} components to {wanted} of {an_instance(array)}. "
            "Give one value for each, or a single one for all."
        )


def _indexable(part: object, key: tuple[object, ...]) -> Any:
    """`part`, which the first indices of `key` have chosen. It raises for a number."""
    if not isinstance(part, ArrayBase):
        raise ComponentError(f"The key {shown(key)} has more indices than axes. Leave some out.")
    return part


def _set_part(array: NestedBase, places: Sequence[int], value: object) -> None:
    if isinstance(value, Nested | list | tuple):
        _require_count(array, len(places), len(value))  # type: ignore[arg-type]
    items = list(convert(f"{describe(array)}.__setitem__", _part_class(array, len(places)), value))
    _require_count(array, len(places), len(items))
    for place, item in zip(places, items * len(places) if len(items) == 1 else items, strict=True):
        _set_one(array, place, item)


def get_item(array: NestedBase, key: object) -> Any:
    if type(key) is int:
        try:
            return array._items[key]
        except IndexError:
            pass
    if isinstance(key, tuple):
        if any(isinstance(one, slice) for one in key[:-1]):
            raise OperandError(
                f"Only the last index of {an_instance(array)} may be a slice. Index each "
                "component, or convert it to a tensor."
            )
        for one in key:
            array = _indexable(array, key)[one]
        return array
    if isinstance(key, slice):
        return _part(array, _sliced(array, key))
    if _is_mask(key):
        return copy(array)  # So that `v[mask] += w` works.
    return array._items[_position(array, key)]


def set_item(array: NestedBase, key: object, value: ArrayLike) -> None:
    if isinstance(key, tuple) and key:
        first, rest = key[0], key[1:]
        if not rest:
            set_item(array, first, value)
        elif not isinstance(first, slice):
            _indexable(get_item(array, first), key)[rest] = value
        else:
            items = [array._items[place] for place in _sliced(array, first)]
            values = copy(value._items if isinstance(value, Nested) else [value] * len(items))
            _require_count(array, len(items), len(values))
            values *= len(items) if len(values) == 1 else 1
            for item, one in zip(items, values, strict=True):
                _indexable(item, key)[rest] = one
    elif isinstance(key, slice):
        places = _sliced(array, key)
        sizes = list(map(len, leaves(array._items[key])))
        _set_part(array, places, value)
        for leaf, size in zip(leaves(array._items[key]), sizes, strict=False):
            if len(leaf) == 1 < size:  # As on a flat array, assigning to a slice keeps the size.
                rebind(leaf, full(type(leaf), leaf, size)._node)
    elif _is_mask(key):
        _set_masked(array, key, _as_class_of(array, value))
    else:
        _set_one(array, _position(array, key), value)


def _as_class_of(array: NestedBase, value: object) -> NestedBase:
    cls = type(array)
    return value if type(value) is cls else convert(f"{cls.__name__}.__setitem__", cls, value)


@atomic
def _set_masked(array: NestedBase, mask: object, value: NestedBase) -> None:
    array._assign(_as_class_of(array, select(mask, value, array)))


def _missing(array: NestedBase, name: str) -> ComponentError:
    return ComponentError(
        f"A {describe(array)} of {len(array)} components does not have a .{name}. "
        f"Its own are {', '.join(NAMES[: len(array)]) or 'none'}."
    )


def named(place: int, name: str) -> Any:
    """The property for one component."""

    def get(self: NestedBase) -> object:
        try:
            return self._items[place]
        except IndexError:
            raise _missing(self, name) from None

    def set(self: NestedBase, value: ArrayLike) -> None:
        get(self)
        _set_one(self, place, value)

    return property(get, set)


def _places(array: NestedBase, name: str) -> list[int]:
    places = [NAMES.index(letter) for letter in name]
    if max(places) >= len(array):
        raise _missing(array, name)
    return places


def swizzled(array: NestedBase, name: str) -> NestedBase:
    """Copies of the components that a name such as `zyx` spells, as a new array."""
    return _part(array, _places(array, name))


def swizzle(name: str) -> property:
    """The property for a name such as `zyx`."""
    return property(
        lambda self: swizzled(self, name),
        lambda self, value: _set_part(self, _places(self, name), value),
    )
