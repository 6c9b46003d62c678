"""Grids of coordinates, and access to elements by their index in the flattened array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import ShapeLike, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit.ir.dtypes import HostArray
from tracejit.numpy.core import (
    Array,
    Elements,
    asarray,
    converted,
    copied,
    integers,
    promoted,
    require_shape,
)
from tracejit.numpy.creation import arange, linspace, meshgrid
from tracejit.numpy.hosted import on_behalf_of
from tracejit.numpy.indexing import nonzero
from tracejit.numpy.joining import stack
from tracejit.numpy.promotion import DEFAULTS
from tracejit.numpy.rearranging import tile
from tracejit.numpy.views import arrays_of

_INDEX = DEFAULTS[int]


def _cycled(value: Array, size: int) -> Array:
    """The elements of `value`, repeated to fill a vector of `size`, as NumPy assigns to `flat`."""
    return tile(value.reshape(-1), -(-size // value.size))[:size]


def _comparison(name: str) -> Callable[[Elements, object], Any]:
    def compare(self: Elements, other: object) -> Array:
        other = asarray(other) if isinstance(other, Elements) else other
        return getattr(asarray(self), f"__{name}__")(other)

    return compare


class Flat(Elements):
    """`x.flat`: reads, assigns and iterates in row-major order, whatever the layout."""

    base: Array

    def __init__(self, x: Array) -> None:
        self.base, self.index = x, 0

    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> Array:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self.base[tuple(map(int, np.unravel_index(self.index - 1, self.base.shape)))]

    def __getitem__(self, key: object) -> Array:
        return copied(self.base.reshape(-1)[key])

    def __setitem__(self, key: object, value: ArrayLike) -> None:
        x = self.base
        flat = x.reshape(-1)
        if isinstance(value, list | tuple):
            value = asarray(value, x.dtype, device=x.device)
        if type(value) not in DEFAULTS:
            _, value = arrays_of("flat", (x, value))
            if not value.size:
                return
            if value.size == 1:
                value = value.reshape(())
            elif not (chosen := flat[key]).ndim:
                raise SizeError(f"flat: one element cannot hold {value.size} values. Give one.")
            else:
                value = _cycled(value, chosen.size).reshape(chosen.shape)
        flat[key] = value
        if flat._view.base is not x._view.base:
            x[...] = flat.reshape(x.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(asarray(self), dtype)

    def copy(self) -> Array:
        return asarray(self)


def fill_diagonal(a: Array, val: ArrayLike, wrap: bool = False) -> None:
    """Assigns where all the indices are equal. With `wrap`, a tall matrix starts over."""
    if not isinstance(a, Array):
        raise OperandError("fill_diagonal(): this changes a tracejit array. Use asarray() first.")
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise SizeError(f"fill_diagonal(): the shape is {a.shape}. Pass a matrix or a cube.")
    side = a.shape[1]
    end = None if wrap else side**a.ndim
    Flat(a)[: end : sum([side**power for power in range(a.ndim)])] = val


def ix_(*vectors: ArrayLike) -> tuple[Array, ...]:
    """Indices that broadcast to every combination. A mask is evaluated at once."""
    found = []
    for axis, x in enumerate(arrays_of("ix_", vectors)):
        if x.ndim != 1:
            raise SizeError(f"ix_(): argument {axis} has the shape {x.shape}. Pass vectors.")
        x = nonzero(x)[0] if x.dtype.kind == "b" else x if x.size else converted(x, _INDEX)
        found.append(x[(*[None] * axis, slice(None), *[None] * (len(vectors) - axis - 1))])
    return tuple(found)


def unravel_index(indices: ArrayLike, shape: ShapeLike, order: str = "C") -> tuple[Array, ...]:
    """The coordinates of indices into the flattened array. They are checked as any index is."""
    extents = integers("unravel_index", "the shape", shape)
    if order not in ("C", "F"):
        raise ValueError(f"unravel_index(): order is {shown(order)}. Use 'C' or 'F'.")
    size, index = require_shape("unravel_index", extents), asarray(indices)
    if index.dtype.kind not in "iu":
        raise OperandError(f"unravel_index(): the indices are {index.dtype}. Use integers.")
    if not isinstance(indices, Array):
        with on_behalf_of("unravel_index", "Pass places in an array of that shape."):
            np.unravel_index(np.asarray(indices), extents)  # Host data is checked at once.
    index, found = converted(index, _INDEX), []
    # Reading checks the range with no wait, once a negative index is past counting from the end.
    index = arange(size, device=index.device)[(index - size * (index < 0))[None]][0]
    for extent in extents if order == "F" else extents[::-1]:
        index, coordinate = divmod(index, extent)
        found.append(coordinate)
    return tuple(found if order == "F" else found[::-1])


class Grid:
    """Coordinates from slices. An imaginary step is a count, and then the stop is included."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def _vector(self, item: object) -> Array:
        if not isinstance(item, slice) or item.stop is None:
            name = "ogrid" if self._sparse else "mgrid"
            raise OperandError(f"{name}: got {shown(item)}. Use slices that have a stop.")
        start = 0 if item.start is None else item.start
        if isinstance(item.step, complex):
            return linspace(start, item.stop, int(abs(item.step)))
        return arange(start, item.stop, item.step)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if not isinstance(key, tuple) or not key:
            return self._vector(key)
        vectors = promoted("mgrid", *map(self._vector, key))
        grids = meshgrid(*vectors, indexing="ij", sparse=self._sparse)
        return tuple(grids) if self._sparse else stack(grids)


mgrid, ogrid = Grid(sparse=False), Grid(sparse=True)
