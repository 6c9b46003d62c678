"""Axes as users name them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import plain_array, require_short
from tracejit._ops.flat.base import require_integer
from tracejit._ops.flat.errors import SizeError
from tracejit.ir.graph import Shape


class AxisError(SizeError, np.exceptions.AxisError):
    """An array has no such axis."""

    def __str__(self) -> str:
        return self.args[0]


def integers(operation: str, name: str, given: Any) -> tuple[int, ...]:
    """An integer, or a sequence or a vector of them, as a tuple."""
    if type(given) is int:
        return (given,)
    require_short(operation, given)
    is_sequence = isinstance(given, Sequence) or getattr(given, "ndim", 0) == 1
    if not is_sequence or isinstance(given, str | bytes):
        given = [given]
    elif not isinstance(given, Sequence):
        given = plain_array(operation, given).tolist()
    return tuple([require_integer(operation, name, x) for x in given])


def axis_of(operation: str, axis: object, ndim: int) -> int:
    """One checked axis of an array of rank `ndim`, counted from the start."""
    axis = axis if type(axis) is int else operator.index(require_integer(operation, "axis", axis))
    if not -ndim <= axis < ndim:
        way_out = f"Use one from {-ndim} to {ndim - 1}." if ndim else "Add one with expand_dims."
        raise AxisError(
            f"{operation}(): axis is {axis}, which is out of range for {ndim} axes. {way_out}"
        )
    return axis % ndim


def axes_of(operation: str, axis: object, ndim: int) -> tuple[int, ...]:
    """Checked, distinct axes from an integer or a sequence. None and `...` mean all of them."""
    if axis is None or axis is ...:
        return tuple(range(ndim))
    axes = tuple([axis_of(operation, one, ndim) for one in integers(operation, "axis", axis)])
    if len(set(axes)) < len(axes):
        raise AxisError(f"{operation}(): axis is {axis}, which names an axis twice. Name it once.")
    return axes


def kept(shape: Shape, axes: Collection[int]) -> Shape:
    """The shape of a reduction with `keepdims`."""
    return tuple([1 if axis in axes else extent for axis, extent in enumerate(shape)])
