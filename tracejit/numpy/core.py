"""The state of an array, and conversion to one. Start at `ArrayState`, then `asarray`.

An array is a strided view of a flat typed array, its *base*. `methods.ndarray` adds the methods, in
a subclass because they call the functions that are built on this module.

- A complex array's base holds real numbers in NumPy's layout, and its view is of the real parts.
  Until it is evaluated, its parts are computed apart and never interleaved.
- One class stands for both NumPy's scalars and its arrays. With no dimensions, an array is a scalar
  (immutable, like `np.float64(1)`) unless it is *boxed* (a 0-d array, like `np.array(1.0)`).
- A small array that NumPy has computed is *host-only*: it has no base until something asks for
  one. See `host_views`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import tracking
from tracejit._ops.flat.arguments import plain_array, require_short, shown
from tracejit._ops.flat.base import (
    MAX_SIZE,
    ArrayBase,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    record,
    require_integer,
    wrap,
)
from tracejit._ops.flat.convert import cast, literal, move
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import is_tracked, leaves, require_shallow
from tracejit._ops.nd import host
from tracejit._ops.nd.axes import integers as symbolic_integers
from tracejit._ops.nd.strided import Strided, interleave, inverse, merged_axes, row_major
from tracejit._ops.nd.views import join
from tracejit._typed.tensors.core import TensorBase, tensor_of, view_of
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, HostArray
from tracejit.ir.graph import BUFFER, VIEW, AffineMap, Shape
from tracejit.numpy import host_views
from tracejit.numpy.host_views import HOST_ONLY, Guard, HostValues
from tracejit.numpy.promotion import (
    DEFAULTS,
    FAMILIES,
    PARTS,
    REAL_SCALARS,
    Dtype,
    OperandType,
    as_dtype,
    device_name,
    family_on,
    promote,
)
from tracejit.runtime.auto_eval import LONG_CHAIN, LONGEST_CHAIN, after_chain
from tracejit.runtime.context import tracers

_COMPLEX64 = np.dtype("complex64")
_FLOATS = frozenset({float})
_PARTS_OF_PAIRS = (AffineMap(0, (2,)), AffineMap(1, (2,)))


class ArrayState(Shaped):
    """The state of an `ndarray`. Hot paths elsewhere fill these slots in as `make` does."""

    __slots__ = (
        "__weakref__",
        "_depth",
        "_displaced",
        "_guard",
        "_host",
        "_is_boxed",
        "_is_locked",
        "_key",
        "_signature",
        "_source",
        "_strided",
        "dtype",
    )  # fmt: skip

    public: ClassVar[type[Array]]  # Set by `methods`.
    scalar: ClassVar[type[Array]]  # See `eager.operators.scalar_class`.

    dtype: Dtype
    _strided: Strided | None  # The `_view`, or None until that is asked for.
    _host: Any  # NumPy's view of the elements, or its scalar. Valid only while the `_guard` holds.
    _guard: Guard | None
    _depth: int  # How many unevaluated operations lead to this array.
    _signature: object  # Caches `recipes.signature`, or is None.
    _is_boxed: bool  # Even with no dimensions, it is an array and not a scalar.
    _is_locked: bool  # It is read-only, since a write could not reach the array that it stands for.
    _origin: Origin | None = None  # Of a view as another dtype.
    # These are usually unset. See `eager.indexing`.
    _source: HostArray  # The host view that was indexed to give this array.
    _key: object  # The key that it was indexed with.
    _displaced: tuple[Array, object, Callable[[], object]]  # The first half of a swap of rows.

    @property
    def _view(self) -> Strided:
        return self._strided or host_views.strided_of(self)

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces and does not change."""
        return not self._is_boxed and not self.shape

    @property
    def shape(self) -> Shape:
        view = self._strided
        return self._host.shape if view is None else view.shape

    @property
    def ndim(self) -> int:
        view = self._strided
        return self._host.ndim if view is None else len(view.shape)

    @property
    def size(self) -> int:
        view = self._strided
        return self._host.size if view is None else prod(view.shape)

    @property
    def device(self) -> str:
        return device_name(self._family)

    @property
    def _family(self) -> Family:
        view = self._strided
        return FAMILIES["cpu"] if view is None else view.base._family

    def _stored(self) -> FlatBase:
        return self._view.base

    def _over(self, flat: FlatBase) -> Array:
        view = self._view
        array = make(Strided(flat, view.shape, view.strides, view.offset), self.dtype)
        array._is_boxed = self._is_boxed
        return array

    def _as_flat(self, operation: str) -> FlatBase:
        if self.ndim > 1 or self.dtype.kind == "c":
            raise OperandError(
                f"{operation}(): a typed array is flat and real, and this one is {self.dtype} of "
                f"shape {self.shape}. Use ravel(), real or imag first."
            )
        return self._view.flat()

    def _as_tensor(self, operation: str) -> TensorBase:
        if self.dtype.kind == "c":
            raise OperandError(
                f"{operation}(): a typed function takes real arrays, and this one is {self.dtype}. "
                "Use the function of tracejit.numpy, or real and imag."
            )
        return tensor_of(self._view)

    def _from_typed(self, array: ArrayBase) -> Array:
        return _from_typed(array)


# Every `ArrayState` is an `ndarray`. This name lets the modules below `methods` say so.
if TYPE_CHECKING:
    from tracejit.numpy.bits import Origin
    from tracejit.numpy.methods import ndarray

    Array: TypeAlias = ndarray
else:
    Array = ArrayState


class Elements:
    """The base class of `x.flat`, by which `asarray` knows it. See `coordinates.Flat`."""

    base: Array


_ON_A_DEVICE = (ArrayBase, Shaped, Elements)


def make(view: Strided, dtype: Dtype | None = None) -> Array:
    """The array over `view`. For a complex `dtype`, that is the view of the real parts."""
    array = object.__new__(Array.public)
    array._strided, array._depth, array._is_boxed, array._is_locked = view, 0, False, False
    array._host = array._guard = None
    array.dtype, array._signature = view.base._dtype.numpy if dtype is None else dtype, None
    return array


def host_only(values: HostValues) -> Array:
    """Takes over NumPy's scalar, or its array, which nothing else may refer to. A hot path."""
    if type(values) in REAL_SCALARS and not tracers:
        array = object.__new__(Array.scalar)
        array._host = values
        return array
    array = object.__new__(Array.public)
    array._host = values
    array._guard = HOST_ONLY
    array.dtype = values.dtype
    array._strided = array._signature = None
    array._is_boxed = array._is_locked = False
    array._depth = 0
    if tracers:  # Another thread's body or recording tells its own arrays from this by its base.
        host_views.strided_of(array)
    return array


def extended(result: Array, operands: Sequence[object]) -> Array:
    """Notes how many unevaluated operations lead to `result`, and evaluates it if they are many."""
    depth = 0
    for x in operands:
        if isinstance(x, Array) and x._depth > depth and x._view.base._node.operands:
            depth = x._depth
    result._depth = depth + 1
    if depth >= LONGEST_CHAIN:
        end_chain(result)
    return result


def before_shifting(x: Array) -> None:
    """Evaluates `x`, which is about to be sliced or rolled, if a long chain leads to it."""
    if x._depth >= LONG_CHAIN:
        end_chain(x)


def end_chain(x: Array) -> None:
    """Evaluates `x` if evaluation is allowed here, and then resets its depth."""
    base = x._view.base
    after_chain(base._family.device, base._node)
    x._depth *= bool(base._node.operands)


def made_from(x: Array, view: Strided) -> Array:
    """The real array over `view`, with the depth of `x`."""
    array = make(view)
    array._depth = x._depth
    return array


def viewing(x: Array, view: Strided, dtype: Dtype | None = None) -> Array:
    """The array over another `view` of the base of `x`. Of a scalar, it is a copy."""
    dtype = x.dtype if dtype is None else dtype
    is_scalar = not x._is_boxed and not x._view.shape
    if is_scalar:
        view = Strided(+view.base, view.shape, view.strides, view.offset)
    array = make(view, dtype) if x._origin is None else x._origin.array(view, dtype)
    array._is_locked, array._is_boxed, array._depth = x._is_locked, not is_scalar, x._depth
    return array


def boxed(x: Array) -> Array:
    """Marks a new array as a true array, which is no scalar even with no dimensions."""
    x._is_boxed = True
    if isinstance(x._host, np.generic):
        x._host, x._guard = (
            (np.array(x._host), HOST_ONLY) if x._guard is HOST_ONLY else (None, None)
        )
    return x


def parts(x: Array) -> list[Strided]:
    """Views of the real part, and of the imaginary one if there is any."""
    view = x._view
    if x.dtype.kind != "c":
        return [view]
    return [view, Strided(view.base, view.shape, view.strides, view.offset + 1)]


def flat_parts(x: Array) -> list[Any]:
    """The elements of the real part and of any imaginary part, each in row-major order."""
    view = x._view
    if x.dtype.kind != "c":
        return [view.flat()]
    cls, node = type(view.base), view.base._node
    if node.op is BUFFER and view.strides == (2,) and node.shape[0] == 2 * view.shape[0] > 2:
        # The usual case, quickly: all of an evaluated vector.
        return [record(cls, VIEW, view.shape, (node,), part) for part in _PARTS_OF_PAIRS]
    return [part.flat() for part in parts(x)]


def from_pairs(flat: FlatBase, shape: Shape) -> Array:
    """The complex array whose real and imaginary parts are interleaved in `flat`."""
    return make(Strided(flat, shape, row_major(shape, 2)), complex_type(flat))


def from_flat(flat: FlatBase, shape: Shape, is_complex: bool) -> Array:
    """The array whose elements `flat` has in row-major order, as pairs if it `is_complex`."""
    return from_pairs(flat, shape) if is_complex else make(Strided(flat, shape))


def complex_type(part: FlatBase) -> Dtype:
    """The complex dtype whose parts have the type of `part`."""
    return _COMPLEX64 if part._dtype is FLOAT32 else DEFAULTS[complex]


def from_parts(found: Sequence[Strided]) -> Array:
    """A real array from one part, or a complex one from two of the same shape."""
    if len(found) == 1:
        return make(found[0])
    real, imag = found
    return from_pairs(interleave(real.flat(), imag.flat(), real.size), real.shape)


def each_part(function: Callable[[Strided], Strided], x: Array) -> Array:
    """The array of `function` applied to the real part, and to any imaginary part."""
    return from_parts([function(part) for part in parts(x)])


def as_reals(x: Array) -> Strided:
    """A view of every real number in the array. Complex ones make a last axis of extent 2."""
    view = x._view
    if x.dtype.kind != "c":
        return view
    return Strided(view.base, (*view.shape, 2), (*view.strides, 1), view.offset)


def copied(x: Array) -> Array:
    """An independent, contiguous array. A large one is free until one of the two is changed."""
    if (values := host_views.small_values(x)) is not None:
        return host_only(values.copy() if values.ndim else values[()])
    if x.dtype.kind == "c" and as_reals(x).is_whole:
        return from_pairs(as_reals(x).flat(), x.shape)
    return each_part(Strided.copy, x)


def is_contiguous(x: Array, axes: Sequence[int]) -> bool:
    """Whether `x.transpose(axes)` is C-contiguous."""
    if x._strided is None:
        return x._host.transpose(axes).flags.c_contiguous
    view, step = x._view.permute(axes), 2 if x.dtype.kind == "c" else 1
    return not x.size or merged_axes(view.shape, view.strides) in ([], [(x.size, step)])


def axes_in(operation: str, order: object, ndim: int, like: Array | None = None) -> list[int]:
    """The axes from the slowest to the fastest, for `order=`. 'A' and 'K' need an array."""
    allowed, axes = ("C", "F", "A", "K")[: 2 if like is None else 4], list(range(ndim))
    letter = "C" if order is None else order.upper() if isinstance(order, str) else None
    if letter not in allowed:
        raise ValueError(f"{operation}(): order is {shown(order)}. Use one of {allowed}.")
    if like is None or letter in "CF" or like.ndim != ndim:
        return axes[::-1] if letter == "F" else axes
    if letter == "K":
        return like._view.memory_order()
    return axes[::-1] if is_contiguous(like, axes[::-1]) and not is_contiguous(like, axes) else axes


def laid_out(x: Array, axes: Sequence[int]) -> Array:
    """A copy of `x` whose `axes` lie in memory from the slowest to the fastest."""
    turned = copied(make(x._view.permute(axes), x.dtype))
    return boxed(make(turned._view.permute(inverse(axes)), x.dtype))


def in_order(operation: str, x: Array, order: object, copy: bool | None) -> Array:
    """`x` itself if it has that `order=` and `copy` allows it, and otherwise a copy."""
    axes = axes_in(operation, order or "K", x.ndim, x)
    if not copy and (order in (None, "A", "K") or is_contiguous(x, axes)):
        return x
    if copy is False:
        raise ValueError(f"{operation}(): order={shown(order)} needs a copy. Leave copy=False out.")
    return laid_out(x, axes)


def filled(operation: str, value: complex, shape: Shape, dtype: Dtype, family: Family) -> Array:
    """An array with one Python number everywhere. It takes no memory."""
    part, size = PARTS[dtype], require_shape(operation, shape)
    if isinstance(value, complex) and dtype.kind not in "cb":
        raise OperandError(
            f"{operation}(): {value} is not real. Use a complex type, or its real part."
        )
    numbers = (
        [value.real, value.imag] if dtype.kind == "c" else [bool(value) if part is BOOL else value]
    )
    flats = [wrap(family[part], literal(operation, part, x, (size,))) for x in numbers]
    return boxed(from_parts([Strided(flat, shape) for flat in flats]))


def require_shape(operation: str, shape: Shape) -> int:
    """The size of `shape`, which must be one that an array can have."""
    size = prod(shape)
    if size > MAX_SIZE or (shape and min(shape) < 0):
        raise SizeError(
            f"{operation}(): the shape is {shape}. No extent may be negative, nor their product "
            "above 2**56."
        )
    return size


def converted(x: Array, dtype: Dtype) -> Array:
    """`x` as `dtype`, or `x` itself if it has that. A real dtype drops the imaginary part."""
    if x.dtype == dtype:
        return x
    if (values := host_views.small_values(x)) is not None:
        return host_only(host_views.quietly(cast_on_host, values, dtype))
    view, cls = x._view, x._family[PARTS[dtype]]
    if view.strides is row_major(view.shape) and "c" not in (dtype.kind, x.dtype.kind):
        return made_from(x, Strided(cast(cls, view.flat()), view.shape, view.strides))
    order = view.memory_order()
    flats = [cast(cls, part.permute(order).flat()) for part in parts(x)]
    if dtype.kind == "c" and len(flats) == 1:
        flats.append(wrap(cls, literal("astype", cls._dtype, 0, (x.size,))))
    elif dtype.kind != "c" and len(flats) == 2:
        flats = [flats[0] | flats[1] if dtype.kind == "b" else flats[0]]
    result = from_parts([Strided(flat, x._view.permute(order).shape) for flat in flats])
    return make(result._view.permute(np.argsort(order).tolist()), dtype) if x.ndim > 1 else result


def cast_on_host(values: Any, dtype: Dtype) -> HostValues:
    """`converted`, for NumPy's array or scalar."""
    values = values.real if dtype.kind not in "cb" else values
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values[()].astype(dtype)
    result = np.empty_like(values, dtype)
    result[...] = ops.CAST.evaluate([np.atleast_1d(values)], PARTS[dtype]).reshape(values.shape)
    return result if result.ndim else result[()]


def to_numpy(x: Array, lasting: bool = False) -> HostArray:
    """The values, read-only. See `nd.host.to_host`."""
    return as_numpy_type(host.to_host(as_reals(x), lasting), x.dtype)


def as_numpy_type(reals: HostArray, dtype: Dtype) -> HostArray:
    """Undoes `as_reals` for NumPy's array: a last axis of pairs becomes a complex `dtype`."""
    if dtype.kind != "c":
        return reals
    reals = reals if reals.strides[-1] == reals.itemsize else np.array(reals, order="C")
    return reals.view(dtype)[..., 0]


def from_numpy(values: HostArray, family: Family) -> Array:
    """A copy of NumPy's array, on the device of `family`."""
    dtype = as_dtype("asarray", values.dtype)
    cls = family[PARTS[dtype]]
    if values.size <= host_views.MOST and host_views.is_eager(family):
        return host_only(np.array(values, dtype, order="C") if values.ndim else dtype.type(values))
    if dtype.kind != "c":
        return make(host.from_host(cls, values))
    pairs = np.ascontiguousarray(values, dtype).reshape(-1).view(cls._dtype.numpy)
    return from_pairs(host.from_host(cls, pairs).base, values.shape)


def moved(x: Array, family: Family) -> Array:
    """`x` on the device of `family`, or `x` itself if it is there."""
    if x._family is family:
        return x
    flat = move(family[BOOL], as_reals(x).flat())
    return from_flat(flat, x.shape, x.dtype.kind == "c")


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """The public `asarray`, except that a scalar stays one, as functions need of an operand."""
    if type(obj) is Array.public and dtype is order is device is None and not copy:
        return obj
    if order is not None:
        x = asarray(obj, dtype, device=device, copy=None if copy else copy)
        return in_order("asarray", x, order, copy)
    wanted = None if dtype is None else as_dtype("asarray", dtype)
    if isinstance(obj, ArrayBase | Shaped):
        x = obj if isinstance(obj, Array) else _from_typed(obj)
        result = x if device is None else moved(x, family_on("asarray", device))
        result = result if wanted is None else converted(result, wanted)
        if copy is False and result is not x:
            raise ValueError(
                "asarray(): another type or device needs a copy. Leave copy=False out."
            )
        return boxed(result) if result is not x else boxed(copied(x)) if copy else x
    if isinstance(obj, Elements):
        return asarray(copied(obj.base).reshape(-1), dtype, device=device)
    if copy is False:
        raise ValueError(f"asarray(): {an_instance(obj)} must be copied. Leave copy=False out.")
    family = family_on("asarray", device)
    is_short = type(obj) is list and wanted is None and len(obj) <= host_views.MOST
    if is_short and _FLOATS.issuperset(map(type, obj)) and host_views.is_eager(family):
        return host_only(np.array(obj))  # The usual case, quickly.
    if type(obj) in DEFAULTS:
        found = wanted or (np.asarray(obj).dtype if type(obj) is int else DEFAULTS[type(obj)])
        return filled("asarray", obj, (), as_dtype("asarray", found), family)
    if isinstance(obj, list | tuple) and _holds_tracked(obj):
        return _stacked(obj, wanted, device)
    is_numeric = isinstance(obj, np.ndarray | np.generic) and obj.dtype.kind in "biufc"
    values = host_array("asarray", obj, None if is_numeric else wanted)
    if wanted is not None and values.dtype.kind == "f" and wanted.kind in "iu":
        values = ops.CAST.evaluate([values.reshape(-1)], PARTS[wanted]).reshape(values.shape)
    values = values if wanted is None else values.astype(wanted, copy=False)
    return boxed(from_numpy(values, family))


def host_array(operation: str, obj: object, dtype: Dtype | None = None) -> HostArray:
    """`np.asarray` of a foreign value, with errors that name the operation."""
    require_short(operation, obj)
    try:
        return plain_array(operation, obj, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        if type(error) not in (TypeError, ValueError, OverflowError):
            raise
        raise type(error)(
            f"{operation}(): cannot make an array from {shown(obj)}: {str(error).rstrip('.')}. "
            "Pass numbers that fit the type, in rows of one length."
        ) from None


def _holds_tracked(items: Sequence[object]) -> bool:
    """Whether nested lists and tuples hold an array that has a derivative."""
    if not tracking.tape.references or set(map(type, items)) <= DEFAULTS.keys():
        return False
    try:
        return any(
            _holds_tracked(x) if isinstance(x, list | tuple) else is_tracked(x) for x in items
        )
    except RecursionError:
        require_shallow(items, "asarray")
        raise


def _stacked(items: Sequence[object], dtype: Dtype | None, device: str | None) -> Array:
    """Stacks a sequence on the device, since tracked arrays must not go through the host."""
    device = asarray(leaves(items)[0]).device if device is None else device
    try:
        rows = [asarray(x, dtype, device=device) for x in items]
    except RecursionError:
        require_shallow(items, "asarray")
        raise
    if len(shapes := {x.shape for x in rows}) > 1:
        raise SizeError(f"asarray(): the items have the shapes {shapes}. Pad them to one shape.")
    dtype = common_type(rows)
    views = [as_reals(converted(x, dtype)) for x in rows]
    reals = join("asarray", [x.reshaped((1, *x.shape)) for x in views], 0)
    return from_pairs(reals.base, reals.shape[:-1]) if dtype.kind == "c" else make(reals)


def _from_typed(obj: ArrayBase | Shaped) -> Array:
    """A typed array or tensor as an array of this module, with the same node."""
    if isinstance(obj, Nested):
        x = _from_typed(tensor_of(view_of("asarray", obj)))
        is_complex = obj._family.form.kind == "Complex"
        return from_parts([x[0, ...]._view, x[1, ...]._view]) if is_complex else x
    stored: Any = obj._stored() if isinstance(obj, Shaped) else obj
    family = next(f for f in FAMILIES.values() if f.device is stored._family.device)
    return make(Strided(wrap(family[stored._dtype], stored._node), tuple(obj.shape)))


def gathered(operation: str, values: Iterable[object]) -> tuple[list[Any], Family]:
    """The values as arrays on one device, and that device's family. Numbers stay numbers."""
    items = [
        asarray(x) if isinstance(x, _ON_A_DEVICE) and not isinstance(x, Array) else x
        for x in values
    ]
    devices = {x.device for x in items if isinstance(x, Array)}
    if len(devices) > 1:
        raise OperandError(
            f"{operation}(): arrays on 'cpu' and on 'cuda' cannot be mixed. Move one with "
            "to_device()."
        )
    device = devices.pop() if devices else None
    items = [
        x if isinstance(x, Array) or type(x) in DEFAULTS else asarray(x, device=device)
        for x in items
    ]
    return items, family_on(operation, device)


def operand_types(items: Iterable[object]) -> list[OperandType]:
    """The dtype of each array, and the class of each Python number."""
    return [x.dtype if isinstance(x, Array) else type(x) for x in items]


def common_type(items: Iterable[object]) -> Dtype:
    """The dtype that arrays and Python numbers promote to."""
    return promote(*operand_types(items))


def as_type(operation: str, item: Array | complex, dtype: Dtype, family: Family) -> Array:
    """An array or a Python number, as an array of `dtype`."""
    if isinstance(item, Array):
        return converted(item, dtype)
    return filled(operation, item, (), dtype, family)


def promoted(operation: str, *values: object) -> list[Array]:
    """The values as arrays of their common dtype, on one device."""
    items, family = gathered(operation, values)
    dtype = common_type(items)
    return [as_type(operation, item, dtype, family) for item in items]


def integer(operation: str, name: str, value: object) -> int:
    """`require_integer`, except that a size in a frozen function becomes a plain number."""
    return operator.index(require_integer(operation, name, value))


def integers(operation: str, name: str, value: object) -> tuple[int, ...]:
    """`integer` for each item of a sequence or a vector, or for a single integer."""
    return tuple(map(operator.index, symbolic_integers(operation, name, value)))
