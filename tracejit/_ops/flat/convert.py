"""Conversions between flat arrays and numbers, sequences or other libraries' arrays.

Data is always copied on the way in. Start at `convert` for that way, and at `host_view` for the way
out.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from tracejit._ops.flat import escapes, tracking
from tracejit._ops.flat.arguments import listed, plain_array
from tracejit._ops.flat.base import (
    A,
    ArrayBase,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    describe,
    record,
    require_device,
    wrap,
)
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.errors import OperandError, RangeError
from tracejit._ops.flat.trees import is_tracked
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, BY_NAME, DType, HostArray, Number
from tracejit.ir.graph import SINGLE, Node, make_node
from tracejit.runtime import evaluate
from tracejit.runtime.symints import Encoded, SymInt

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_PYTHON_NUMBERS = frozenset({bool, int, float})
_FAMILIAR = (ArrayBase, tuple, list, *NUMBERS, np.ndarray, Shaped)


def encode(operation: str, dtype: DType, value: Any) -> bytes:
    """The bytes of a number as an element of `dtype`. Floats become integers as in a cast."""
    if isinstance(value, np.generic):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float) and dtype.is_integer and math.isfinite(value):
        value = int(value)
    try:
        return dtype.encode(value)
    except OverflowError as error:
        raise RangeError(f"{operation}(): {error}") from None


def rounded(operation: str, dtype: DType, value: object) -> Number:
    """A number, rounded to what an element of `dtype` can hold."""
    return dtype.decode(encode(operation, dtype, value))


def literal(operation: str, dtype: DType, value: object, shape: g.Shape = SINGLE) -> Node:
    """A node with one number in every element. This is a hot path, so `make_node` is inlined."""
    kind = type(value)
    if kind is SymInt:
        return _measured(operation, dtype, value, shape)
    node = Node()
    try:
        node.data = (
            dtype.pack(value) if kind in _PYTHON_NUMBERS else encode(operation, dtype, value)
        )
    except (OverflowError, struct.error):
        node.data = encode(operation, dtype, value)
    node.op = g.LITERAL
    node.dtype = dtype
    node.shape = shape
    node.operands = ()
    node.stamp = 0
    node.entry = None
    return node


def argument(cls: type[A], value: Number | SymInt) -> A:
    """A scalar array that is a launch argument, never compiled in. For numbers from sizes."""
    if isinstance(value, SymInt):
        return wrap(cls, _measured("size", cls._dtype, value, SINGLE))
    return record(cls, g.ARGUMENT, SINGLE, (), cls._dtype.encode(value))


def _measured(operation: str, dtype: DType, size: Any, shape: g.Shape) -> Node:
    """A node for a symbolic size, which each call of a frozen function works out again.

    It is a plain literal if the recording has ended, or if the size does not fit `dtype`.
    """
    if not size.is_live or (dtype.is_integer and not dtype.lowest <= size <= dtype.highest):
        return literal(operation, dtype, int(size), shape)
    data = Encoded(encode(operation, dtype, size.value))
    data.size = size
    return make_node(g.ARGUMENT, dtype, shape, (), data)


def cast(cls: type[A], array: FlatBase) -> A:
    """A new array with the elements of another on the same device, converted to `cls`."""
    node = array._node
    if node.entry is not None:
        node = tracking.copied(node, cls._family)
    if node.dtype is cls._dtype:
        return wrap(cls, node)
    return record(cls, ops.CAST, node.shape, (node,), cls._dtype)


def upload(cls: type[A], values: HostArray) -> A:
    """A new array with a copy of NumPy's `values`, which are converted as C would convert them."""
    with np.errstate(all="ignore"):
        buffer = cls._family.device.upload(values, cls._dtype)
    return record(cls, g.BUFFER, values.shape, (), buffer)


def is_foreign(value: object) -> bool:
    """Whether a value is a DLPack or CUDA array of a library other than NumPy."""
    if isinstance(value, _FAMILIAR):
        return False
    return hasattr(type(value), "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def adopted(operation: str, cls: type[ArrayBase], value: object) -> Any:
    """Another library's array as a tensor, from which to make a `cls`."""
    return import_module("tracejit._typed.arrays.importing").as_tensor(operation, value, cls)


def convert(operation: str, cls: Any, value: object) -> Any:
    """What `cls(value)` gives, except that nothing moves between devices."""
    if not cls._family.is_flat:
        return cls._converted(operation, value)
    if isinstance(value, FlatBase):
        if value._family.device is not cls._family.device:
            if value._family.is_traced:
                require_device(operation, cls._family, value)
            value = move(cls, value)
        return cast(cls, value)
    if isinstance(value, NUMBERS):
        return wrap(cls, literal(operation, cls._dtype, value))
    if isinstance(value, Shaped):
        return convert(operation, cls, value._as_flat(operation))
    if isinstance(value, Nested):
        if not value._family.is_traced:
            return _from_numbers(operation, cls, value._items)
        raise OperandError(
            f"{operation}(): a {cls.__name__} cannot hold {an_instance(value)}. Pass one "
            "component, or flatten it with ravel()."
        )
    if is_foreign(value):
        tensor = adopted(operation, cls, value)
        _require_flat(operation, cls, tensor.shape)
        return cast(cls, tensor.array)
    if hasattr(value, "__array__") or isinstance(value, memoryview):
        return _from_numpy(operation, cls, plain_array(operation, value))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return _from_numbers(operation, cls, listed(operation, "the value", value))
    raise OperandError(
        f"{operation}(): cannot make a {cls.__name__} from {an_instance(value)}. Pass numbers, "
        "a sequence of them, or an array."
    )


def numpy_dtype(operation: str, values: HostArray) -> DType:
    if values.dtype.name not in BY_NAME:
        raise OperandError(
            f"{operation}(): NumPy arrays of {values.dtype} are not supported. Convert it with "
            "astype() to booleans, integers or floats."
        )
    return BY_NAME[values.dtype.name]


def _require_flat(operation: str, cls: type[FlatBase], shape: g.Shape) -> None:
    if len(shape) > 1:
        raise OperandError(
            f"{operation}(): a {cls.__name__} has one dimension, and this array has the shape "
            f"{shape}. Flatten it with ravel()."
        )


def _from_numpy(operation: str, cls: type[A], values: HostArray) -> A:
    _require_flat(operation, cls, values.shape)
    values = values.reshape(-1)
    if numpy_dtype(operation, values).is_float and cls._dtype.is_integer:
        values = ops.CAST.evaluate([values], cls._dtype)
    return upload(cls, values)


def _from_numbers(operation: str, cls: type[A], items: list[Any]) -> A:
    dtype = cls._dtype
    if not set(map(type, items)) <= {bool, int, float}:
        numbers = _from_numbers(operation, cls, [_number(operation, cls, item) for item in items])
        return _gathered_from(operation, numbers, items)
    if not dtype.is_float and float in map(type, items):
        raise OperandError(
            f"{operation}(): a {cls.__name__} cannot hold the floats in this sequence. "
            f"To truncate them, write {cls.__name__}(Float64(values))."
        )
    if dtype.is_float:
        try:
            return upload(cls, np.array(items, np.float64))
        except OverflowError:
            raise RangeError(f"{operation}(): an integer here is too big for any float.") from None
    if items and dtype is not BOOL:
        for extreme in (min(items), max(items)):
            encode(operation, dtype, extreme)
    return upload(cls, np.array(items, dtype.numpy))


def _gathered_from(operation: str, numbers: A, items: Sequence[object]) -> A:
    """`numbers`, which holds the values of the items, with the derivatives of the tracked items."""
    places = [place for place, item in enumerate(items) if is_tracked(item)]
    if not places or not numbers._family.differentiable:
        return numbers
    cls = type(numbers)
    inputs = [cls(as_flat(operation, items[place])) for place in places]
    return with_rule([numbers], inputs, _Elements(places, len(items)))[0]


class _Elements(Rule):
    """The derivative of an array that is made from a list, with tracked scalars at `places`."""

    def __init__(self, places: list[int], size: int) -> None:
        self._places, self._size = places, size

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase]) -> list[FlatBase]:
        given = {n: x for n, x in zip(self._places, tangents, strict=True) if x is not None}
        return [type(saved[0])([given.get(place, 0) for place in range(self._size)])]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[FlatBase]:
        cls, nodes = type(saved[0]), (cotangents[0]._node,)
        return [record(cls, g.VIEW, SINGLE, nodes, g.AffineMap(n, (1,))) for n in self._places]


def as_flat(operation: str, array: object) -> Any:
    """The elements of a tensor or an array of `tracejit.numpy`. Other values are unchanged."""
    return array._as_flat(operation) if isinstance(array, Shaped) else array


def _number(operation: str, cls: type[FlatBase], item: object) -> Number:
    if isinstance(item, FlatBase | Shaped) and item.shape in (SINGLE, ()):
        view = constant_view if cls._family.differentiable else host_view  # See `_gathered_from`.
        return view(as_flat(operation, item)).item()
    if isinstance(item, float | np.floating):
        return float(item)
    if isinstance(item, NUMBERS):
        return int(item)
    raise OperandError(
        f"{operation}(): the elements of a {cls.__name__} are numbers, and one of these is a "
        f"{describe(item)}. Pass a flat sequence."
    )


def host_view(array: FlatBase, start: int = 0, count: int | None = None) -> HostArray:
    """`count` elements from `start` on, as a NumPy array not to be written to. It may evaluate."""
    if escapes.watches:
        escapes.check_read([array])
    return constant_view(array, start, count)


def constant_view(array: FlatBase, start: int = 0, count: int | None = None) -> HostArray:
    """`host_view`, without the check that reading the values loses no derivative."""
    node = array._node
    count = math.prod(node.shape) if count is None else count
    if node.op in g.SCALARS:
        if type(node.data) is Encoded:
            int(node.data.size)  # The recording now depends on it.
        return np.broadcast_to(np.frombuffer(node.data, node.dtype.numpy), count)
    return evaluate.read(array._family.device, node, start, count)


def host_copy(array: FlatBase) -> HostArray:
    values = host_view(array)
    return values if values.flags.owndata else values.copy()


def move(cls: type[A], array: FlatBase) -> FlatBase:
    """A copy of `array` in the family of `cls`, which is on another device. It keeps its dtype."""
    twin, node = cls._family[array._dtype], array._node
    if node.op in g.SCALARS:
        moved = wrap(twin, tracking.detached(node))
    else:
        moved = upload(twin, constant_view(array))
    return with_rule([moved], [array], _Move(twin))[0] if twin._family.differentiable else moved


class _Move(Rule):
    def __init__(self, cls: type[FlatBase]) -> None:
        self._cls = cls

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase]) -> list[FlatBase]:
        return [move(self._cls, tangents[0])]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[FlatBase]:
        return [move(type(saved[0]), cotangents[0])]
