"""Converts the arrays in pytrees between the front ends, and to and from flat arrays.

A transformation traces flat arrays, and handles axes as `tracejit.numpy`'s `ndarray`. Its results
go back into the front end of a *model*: the user's array that each one stands for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import PyTree, children_of, map_leaves, rebuilt, require_shallow
from tracejit._ops.nd.strided import Strided
from tracejit._transforms.functions.tracing import Parameter
from tracejit._typed.tensors.core import tensor_of
from tracejit.ir.graph import Shape
from tracejit.numpy.core import Array, as_reals, asarray, from_flat, gathered
from tracejit.numpy.promotion import Dtype

Function = Callable[..., Any]  # The user's.
Leaf: TypeAlias = FlatBase | Shaped  # An array in a pytree. Nested arrays count as containers.

_INEXACT = (float, complex, np.ndarray, np.inexact)


def as_arrays(tree: PyTree, numbers: tuple[type, ...] = _INEXACT) -> Any:
    """The tree with an `ndarray` for each value of a class in `numbers`.

    Its own `ndarray`s are copied to be contiguous, so that no two of their elements share a
    derivative.
    """
    if isinstance(tree, numbers):
        return asarray(tree)
    if isinstance(tree, Shaped) and not isinstance(tree, ArrayBase):
        return asarray(tree, copy=True, order="C")
    children = None if isinstance(tree, ArrayBase) else children_of(tree)
    try:
        if children is None:
            return tree
        return rebuilt(tree, [as_arrays(x, numbers) for _, x in children])
    except RecursionError:
        require_shallow(tree)
        raise


def all_as_arrays(tree: PyTree) -> Any:
    """`as_arrays`, which also converts integers and booleans."""
    return as_arrays(tree, (*_INEXACT, int, np.generic))


def flatten(tree: PyTree) -> list[Leaf]:
    """The arrays in a tree, in order. One that occurs twice is listed twice."""
    found: list[Leaf] = []
    map_leaves(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def unflatten(tree: PyTree, arrays: Iterable[object]) -> Any:
    """A tree of the same structure, with `arrays` in place of what `flatten` gives."""
    rest = iter(arrays)
    return map_leaves(lambda _: next(rest), tree)


def family_of(operation: str, arrays: Sequence[Leaf]) -> Family:
    """The family of flat types on the device that all the arrays share."""
    return gathered(operation, arrays)[1]


def as_ndarray(x: object) -> Array:
    """`asarray`, except that a flat array of size 1 becomes a scalar."""
    return asarray(x).reshape(()) if isinstance(x, FlatBase) and len(x) == 1 else asarray(x)


def flat_of(x: Leaf) -> FlatBase:
    """The elements in row-major order. A complex number takes two."""
    return as_reals(asarray(x)).flat()


def flats_of(tree: PyTree) -> list[FlatBase]:
    """`flat_of` each array in a tree."""
    return list(map(flat_of, flatten(tree)))


def from_flats(tree: PyTree, flats: Sequence[FlatBase]) -> Any:
    """Undoes `flats_of`: a tree of arrays like those in `tree`, with the elements of `flats`."""
    pairs = zip(flatten(tree), flats, strict=True)
    return unflatten(tree, [like(x, Layout.of(x).over(flat)) for x, flat in pairs])


def row_parameter(x: Array) -> Parameter:
    """The parameter of a traced function that takes one slice of `x` along its first axis."""
    return Parameter.like(x._view.base, prod(as_reals(x).shape[1:]))


def rows_like(
    models: Sequence[Leaf], arrays: Sequence[Array], flats: Sequence[FlatBase]
) -> list[Leaf]:
    """The arguments for `row_parameter`s, as slices of the `arrays` in the models' front ends."""
    rows = zip(models, arrays, flats, strict=True)
    return [like(model, Layout(x.dtype, x.shape[1:]).over(flat)) for model, x, flat in rows]


def like(model: object, x: Array) -> Leaf:
    """`x` in the front end of `model`. For a flat model, two or more axes make a tensor."""
    if not isinstance(model, ArrayBase):
        return x
    flat = cast(model._family.flat[x._view.base._dtype], x._view.flat())
    return flat if isinstance(model, FlatBase) and x.ndim < 2 else tensor_of(Strided(flat, x.shape))


class Layout(NamedTuple):
    """What a flat array lacks to be an `ndarray`."""

    dtype: Dtype
    shape: Shape

    @classmethod
    def of(cls, x: object) -> Layout:
        x = as_ndarray(x)
        return cls(x.dtype, x.shape)

    def over(self, flat: Any, *leading: int) -> Array:
        """The array with the elements of `flat`, and with the `leading` extents in front."""
        shape, flat = (*leading, *self.shape), +flat
        return from_flat(flat, shape, self.dtype.kind == "c")
