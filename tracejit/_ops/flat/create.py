"""Making arrays. Except for `opaque`, none of this touches memory until it is evaluated."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

from tracejit._ops.flat import reads
from tracejit._ops.flat.arguments import require_number, shown
from tracejit._ops.flat.base import (
    A,
    ArrayBase,
    ArrayLike,
    FlatBase,
    Nested,
    Shaped,
    Typed,
    an_instance,
    iota,
    rebind,
    record,
    require_array,
    require_integer,
    require_size,
    require_type,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS, argument, cast, convert, encode, literal
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import make_opaque
from tracejit._ops.flat.trees import (
    PyTree,
    children_of,
    field_names,
    leaves,
    map_leaves,
    rebuilt,
    require_shallow,
    set_child,
)
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT32, UINT64

T = TypeVar("T")
Size = int | Sequence[int]
_PYTHON_TYPES = (bool, int, float)
_UNSET: Any = object()


def _shape(operation: str, shape: object) -> g.Shape:
    if isinstance(shape, tuple | list):
        if len(shape) != 1:
            raise SizeError(
                f"{operation}(): this type has one dimension, and the shape is {shape}. "
                "Pass the number of elements."
            )
        shape = shape[0]
    return (require_size(operation, "the size", shape),)


def view(array: A, offset: int, stride: int, size: int) -> A:
    """`size` elements of an array, `stride` apart from `offset` on. Nothing is checked."""
    mapping = g.AffineMap(offset, (stride,))
    return record(type(array), g.VIEW, (size,), (array._node,), mapping)


def _filled(operation: str, dtype: Any, value: object, shape: Size) -> Any:
    """Implements `full` and its kin, for array types, Python's number types and structures."""
    if any(dtype is plain for plain in _PYTHON_TYPES):
        return dtype(value)
    if isinstance(dtype, type) and field_names(dtype) is not None:
        return _filled_struct(operation, dtype, value, shape)
    require_type(operation, dtype)
    if not dtype._family.is_flat:
        if dtype._family.form.kind == "Matrix" and operation != "identity":
            every = dtype._family.module[dtype._family.form.plain][dtype._dtype]
            return dtype._of(_filled(operation, every, value, shape)._items)
        return convert(operation, dtype, value)._spread(operation, shape)
    shape = _shape(operation, shape)
    if isinstance(value, NUMBERS):
        return wrap(dtype, literal(operation, dtype._dtype, value, shape))
    array = convert(operation, dtype, value)
    node = array._node
    if node.shape not in (shape, g.SINGLE):
        raise SizeError(
            f"{operation}(): the value has size {len(array)}. It must have size {shape[0]}, or 1."
        )
    if node.op in g.SCALARS and node.entry is None:
        return record(dtype, node.op, shape, (), node.data)
    return array if node.shape == shape else view(array, 0, 0, shape[0])


def _filled_struct(operation: str, cls: Any, value: object, shape: Size) -> Any:
    def field(kind: object) -> object:
        origin = typing.get_origin(kind) or kind
        if origin is tuple and ... not in typing.get_args(kind):
            return tuple(map(field, typing.get_args(kind)))
        if not isinstance(origin, type) or origin in (types.UnionType, Any):
            return None
        is_known = issubclass(origin, ArrayBase) or origin in _PYTHON_TYPES
        if is_known or field_names(origin) is not None:
            return _filled(operation, origin, value, shape)
        return origin()

    if not hasattr(cls, "DRJIT_STRUCT"):
        kinds = typing.get_type_hints(cls)
        return cls(**{x.name: field(kinds[x.name]) for x in dataclasses.fields(cls) if x.init})
    result = cls()
    for name, kind in cls.DRJIT_STRUCT.items():
        set_child(result, name, field(kind))
    return result


def full(dtype: type[T], value: ArrayLike, shape: Size = 1) -> T:
    """An array with `value` in every element, or a dataclass or `DRJIT_STRUCT` of such arrays."""
    return _filled("full", dtype, value, shape)


def zeros(dtype: type[T], shape: Size = 1) -> T:
    """An array of zeros."""
    return _filled("zeros", dtype, 0, shape)


def ones(dtype: type[T], shape: Size = 1) -> T:
    """An array of ones."""
    return _filled("ones", dtype, 1, shape)


def identity(dtype: type[T], size: int = 1) -> T:
    """The identity of the type's multiplication, `size` times."""
    return _filled("identity", dtype, 1, size)


def empty(dtype: type[T], shape: Size = 1) -> T:
    """An array with undefined contents. Scattering into it skips the clearing that `zeros` does."""
    array = _filled("empty", dtype, 0, shape)
    for stored in leaves(array):
        if stored._node.op is g.LITERAL and not any(stored._node.data):
            node = g.make_node(g.UNDEFINED, stored._dtype, stored.shape, (), stored._node.data)
            rebind(stored, node)
    return array


def zeros_like(arg: PyTree, /) -> Any:
    """`zeros` with the type and size of each array or number in `arg`."""
    return _like(zeros, arg)


def ones_like(arg: PyTree, /) -> Any:
    """`ones` with the type and size of each array in `arg`."""
    return _like(ones, arg)


def empty_like(arg: PyTree, /) -> Any:
    """`empty` with the type and size of each array in `arg`."""
    return _like(empty, arg)


def _like(make: Callable[..., object], tree: PyTree) -> PyTree:
    def like(value: object) -> PyTree:
        if type(value) in _PYTHON_TYPES:
            return make(type(value))
        if isinstance(value, ArrayBase):
            return make(type(value), value.shape)
        if isinstance(value, Shaped):
            result = copy(value)
            result[...] = make(int)
            return result
        children = children_of(value)
        return value if children is None else rebuilt(value, [like(x) for _, x in children])

    if not leaves(tree) and not isinstance(tree, (ArrayBase, *_PYTHON_TYPES)):
        require_array(f"{make.__name__}_like", "the argument", tree)
    try:
        return like(tree)
    except RecursionError:
        require_shallow(tree)
        raise


def copy(arg: PyTree, /) -> Any:
    """A copy of an array, or of a structure of them. It costs nothing until one is changed."""
    return map_leaves(lambda array: array.__copy__(), arg)


def opaque(dtype: PyTree, value: ArrayLike = _UNSET, shape: Size = 1) -> Any:
    """Like `full`, but held in memory, so its value is never compiled into a kernel.

    With one argument, it gives such a copy of that array or structure.
    """
    if value is _UNSET and isinstance(dtype, type):
        raise OperandError("opaque(): a type needs a value too, as in opaque(Float, 1.5).")
    result = copy(dtype) if value is _UNSET else _filled("opaque", dtype, value, shape)
    make_opaque(result)
    return result


def _require_sequence(operation: str, cls: type[ArrayBase]) -> None:
    require_type(operation, cls)
    if issubclass(cls, Nested):
        require_type(operation, cls, FlatBase)


def arange(
    dtype: type[Typed],
    start: int = _UNSET,
    stop: int = _UNSET,
    step: int = 1,
    *,
    size: int = _UNSET,
) -> Typed:
    """The integers of `range(start, stop, step)`, or of `range(size)` given one number."""
    _require_sequence("arange", dtype)
    if size is not _UNSET and (start is not _UNSET or stop is not _UNSET):
        raise OperandError(
            "arange(): got size, and also start or stop. Give only one or the other."
        )
    if stop is _UNSET:
        start, stop = 0, start if size is _UNSET else size
    start, stop, step = (
        require_integer("arange", name, None if value is _UNSET else value)
        for name, value in (
            ("start", 0 if start is _UNSET else start),
            ("stop", stop),
            ("step", step),
        )
    )
    if step == 0:
        raise SizeError("arange(): the step is 0. Pass a positive or negative one.")
    if dtype._dtype is BOOL:
        raise OperandError("arange(): a Bool cannot count. Pass an integer or float type.")
    count = require_size("arange", "the number of elements", max(-((start - stop) // step), 0))
    ends = (start, start + (count - 1) * step) if count else (0, 0)
    counter = dtype._dtype
    if counter.is_float:
        counter = INT32 if max(map(abs, ends)) <= INT32.highest else INT64
    for end in ends:
        if not counter.lowest <= end <= counter.highest:
            encode("arange", counter, end)
    # The arithmetic wraps, and the ends fit, so a step that is out of range does no harm.
    result = iota(dtype._family.flat[counter], count)
    if step != 1:
        result = result * ((step - int(counter.lowest)) % 2**counter.bits + int(counter.lowest))
    return convert("arange", dtype, result + ends[0] if ends[0] else result)


def linspace(
    dtype: type[Typed], start: float, stop: float, num: int, endpoint: bool = True
) -> Typed:
    """`num` evenly spaced values, worked out in float64. The ends are exact."""
    _require_sequence("linspace", dtype)
    if not dtype._dtype.is_float:
        raise OperandError(
            f"linspace(): this takes a float type, not {dtype.__name__}. Use arange."
        )
    for name, end in (("start", start), ("stop", stop)):
        if not isinstance(end, NUMBERS):
            raise OperandError(f"linspace(): {name} must be a number, and is {an_instance(end)}.")
        require_number("linspace", name, end)
    family = dtype._family.flat
    count, wide = require_size("linspace", "num", num), family[FLOAT64]
    steps = max(count - (1 if endpoint else 0), 1)
    index = iota(family.counter(count), count)
    span = float(stop) - float(start)
    is_known = type(steps) is int  # And not symbolic.
    spacing = argument(wide, span / steps) if is_known else span / argument(wide, steps)
    offset = wide(index) * spacing
    result = cast(family[dtype._dtype], offset + float(start))
    result = select(index == argument(type(index), steps), float(stop), result)
    return convert("linspace", dtype, result)


def meshgrid(*args: ArrayBase, indexing: str = "xy") -> Any:
    """NumPy's `meshgrid`, with each result flattened. Given one array, it returns that array."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid(): indexing is {shown(indexing)}. It must be 'xy' or 'ij'.")
    arrays = [require_array("meshgrid", "each argument", arg) for arg in args]
    if len(arrays) < 2:
        return copy(arrays[0]) if arrays else ()
    axes = [1, 0, *range(2, len(arrays))] if indexing == "xy" else list(range(len(arrays)))
    sizes = [len(arrays[axis]) for axis in axes]
    total = require_size("meshgrid", "the number of elements", prod(sizes))
    counter = arrays[0]._family[UINT32 if total <= UINT32.highest else UINT64]
    index, results = iota(counter, total), []
    for array, axis in zip(arrays, axes, strict=True):
        stride, size = (
            argument(counter, min(n, total)) for n in (prod(sizes[axis + 1 :]), len(array))
        )
        results.append(reads.read_unchecked("meshgrid", array, index // stride % size))
    return tuple(results)
