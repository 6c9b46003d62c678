"""Taking lanes out of arrays and structures."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from tracejit._ops.flat import evaluation
from tracejit._ops.flat.base import ArrayBase, ArrayLike, FlatBase, Nested
from tracejit._ops.flat.create import copy
from tracejit._ops.flat.families import SCALAR, TYPE_MODULES
from tracejit._ops.flat.trees import PyTree, map_arrays, map_leaves


def _lane(array: object, index: int | np.integer) -> object:
    """One lane of an array, as a Python number or a `tracejit.scalar` array."""
    if isinstance(array, Nested) and array._family.is_traced:
        scalar = TYPE_MODULES[SCALAR][array._family.form][array._dtype]
        return scalar([_lane(item, index) for item in array._items])
    if not isinstance(array, FlatBase):
        return copy(array)
    return array[index if len(array) != 1 else 0]  # type: ignore[index]


def slice(value: PyTree, index: ArrayLike | builtins.slice = 0) -> Any:
    """One lane of an array or a structure, as Python numbers and `tracejit.scalar` types.

    Several indices give arrays of the same types as before. Arrays of size 1 broadcast, and
    tensors are left whole.
    """
    if isinstance(index, int | np.integer):
        evaluation.eval(value)
        return map_arrays(lambda array: _lane(array, index), value)

    def lanes(array: Any) -> ArrayBase:
        if array.shape == (1,) and isinstance(index, builtins.slice):
            return copy(array)
        return array[index] if array._family.is_flat else copy(array)

    return map_leaves(lanes, value)
