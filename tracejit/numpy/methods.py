"""The array class: operators, methods, and the protocols that NumPy and Python know it by."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import GenericAlias, ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, ShapeLike, shown
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.nd.strided import Strided
from tracejit._ops.nd.views import completed_shape
from tracejit._typed.arrays.copying import Memo, separate
from tracejit._typed.arrays.methods import Exportable
from tracejit._typed.arrays.operators import atomic
from tracejit._typed.arrays.pickling import VERSION, check_version
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape
from tracejit.numpy import bits, coordinates, datatypes, elementwise, indexing, interop, views
from tracejit.numpy.contractions import matmul
from tracejit.numpy.core import (
    Array,
    ArrayState,
    asarray,
    boxed,
    copied,
    in_order,
    integers,
    moved,
    to_numpy,
    viewing,
)
from tracejit.numpy.eager import operators
from tracejit.numpy.eager.indexing import view_of
from tracejit.numpy.eager.operators import Method, scalar_class
from tracejit.numpy.elementwise import FUNCTIONS, store
from tracejit.numpy.host_views import HostValues, held, small_values
from tracejit.numpy.hosted import on_behalf_of
from tracejit.numpy.promotion import family_on
from tracejit.numpy.spelling import hosted
from tracejit.runtime.context import tracers
from tracejit.runtime.recorder import need_values

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_OPERANDS = (Shaped, ArrayBase, int, float, complex, np.ndarray, np.generic, list, tuple, range)


def _namespace() -> ModuleType:
    return import_module("tracejit.numpy")


def _method(name: str) -> Callable[..., Array]:
    """The public function `name` as a method. It is found late, as it may need this module."""

    def method(*arguments: object, **options: object) -> Array:
        return getattr(sys.modules["tracejit.numpy"], name)(*arguments, **options)

    method.__name__, method.__doc__ = name, f"See `tracejit.numpy.{name}`."
    return method


def _hosted(name: str) -> Callable[..., Any]:
    """NumPy's method of that name."""
    return hosted(getattr(np.ndarray, name))


def _operator(name: str) -> tuple[Method, Method, Method]:
    """The plain, reflected and in-place operators for the function `name`."""
    function = FUNCTIONS.get(name) or _method(name)
    find = getattr(function, "_recipes", {}).get

    def plain(self: Array, other: Any) -> Array:
        kind = type(other)
        recipe = find((self._signature, other._signature if kind is ndarray else kind))
        if recipe is not None and (result := recipe(self, other)) is not None:
            return result
        if kind is ndarray or kind is float:
            return function(self, other)
        if other is None and name in ("equal", "not_equal") and self.ndim:
            return _namespace().full(self.shape, name != "equal", device=self.device)
        if name == "multiply" and isinstance(other, np.matrix) and self.ndim:
            return _namespace().atleast_2d(self) @ other  # That is what `*` means for one.
        return function(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: Array, other: object) -> Array:
        recipe = find((type(other), self._signature))
        if recipe is not None and (result := recipe(other, self)) is not None:
            return result
        repeats = name == "multiply" and isinstance(other, list | tuple) and self._is_scalar
        if not isinstance(other, _OPERANDS) or (repeats and self.dtype.kind in "iu"):
            return NotImplemented  # Python then repeats the list, as it does for NumPy's integers.
        if name == "multiply" and isinstance(other, np.matrix) and self.ndim:
            return _namespace().matmul(other, _namespace().atleast_2d(self))
        return function(other, self)

    def in_place(self: Array, other: object) -> Array:
        result = function(self, other)
        if name == "matmul" and result.shape != self.shape:
            raise SizeError(
                f"matmul(): a product of shape {result.shape} cannot replace an array of shape "
                f"{self.shape}. Make a new array, as in x = x @ y."
            )
        return result if self._is_scalar else store(name, self, result)

    def locked(self: Array, other: object) -> Array:
        is_ready = isinstance(other, _OPERANDS)  # Another library's may wait for a thread of ours.
        return update(self, other if is_ready else asarray(other, device=self.device))

    update = atomic(in_place)
    return (
        operators.binary(name, plain),
        operators.binary(name, reflected, True),
        operators.in_place(name, locked),
    )


def _values(x: Array) -> HostValues:
    """The values of `x` on the host, to be read at once and not kept."""
    return to_numpy(x) if (values := small_values(x, computes=True)) is None else values


def _spread(arguments: tuple[object, ...]) -> object:
    """The one shape or list of axes, for methods that take `f(2, 3)` as well as `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


class ndarray(ArrayState, Exportable):
    """A lazy array of any rank. Make one with `asarray`, `zeros` and the like."""

    __slots__ = ("_shown",)
    __module__ = "tracejit.numpy"

    def __new__(cls, shape: ShapeLike, dtype: DTypeLike = float, *, order: str = "C") -> ndarray:
        """The same as `empty`."""
        return _namespace().empty(shape, dtype, order)

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floor_divide")
    __mod__, __rmod__, __imod__ = _operator("remainder")
    _power, __rpow__, __ipow__ = _operator("pow")
    __rmatmul__, __imatmul__ = _operator("matmul")[1:]
    __and__, __rand__, __iand__ = _operator("bitwise_and")
    __or__, __ror__, __ior__ = _operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operator("bitwise_right_shift")
    __eq__, __ne__ = _operator("equal")[0], _operator("not_equal")[0]  # type: ignore[assignment]
    __lt__, __le__ = _operator("less")[0], _operator("less_equal")[0]
    __gt__, __ge__ = _operator("greater")[0], _operator("greater_equal")[0]
    __neg__, __pos__ = FUNCTIONS["negative"], FUNCTIONS["positive"]
    __abs__, __invert__ = FUNCTIONS["abs"], FUNCTIONS["bitwise_invert"]
    __getitem__, __setitem__ = indexing.get_item, indexing.set_item
    __array_ufunc__, __array_function__ = interop.array_ufunc, interop.array_function

    all, any, sum, prod, min, max = map(_method, ("all", "any", "sum", "prod", "min", "max"))
    mean, var, std, argmin, argmax = map(_method, ("mean", "var", "std", "argmin", "argmax"))
    cumsum, cumprod, clip, round, dot = map(_method, ("cumsum", "cumprod", "clip", "round", "dot"))
    ravel, squeeze, swapaxes = map(_method, ("ravel", "squeeze", "swapaxes"))
    take, repeat, argsort = map(_method, ("take", "repeat", "argsort"))
    diagonal, trace, searchsorted = map(_method, ("diagonal", "trace", "searchsorted"))
    choose, compress, put, tofile = map(_hosted, ("choose", "compress", "put", "tofile"))
    partition, argpartition, tobytes = map(_hosted, ("partition", "argpartition", "tobytes"))
    __class_getitem__: Any = classmethod(GenericAlias)
    _typ = property(interop.kind_for_pandas)
    conj = conjugate = elementwise.conj
    nonzero = indexing.nonzero
    view = bits.view
    __copy__ = copied

    def __pow__(self, other: object) -> ndarray:
        # A shortcut to what `elementwise` does with squares, for loops over elements.
        is_square = type(other) is int and other == 2 and self.dtype.kind == "f"
        return self * self if is_square else self._power(other)

    def __matmul__(self, other: Any) -> ndarray:
        is_taken = type(other) is ndarray or isinstance(other, _OPERANDS)
        return matmul(self, other) if is_taken else NotImplemented

    def __divmod__(self, other: object) -> tuple[ndarray, ndarray]:
        return (self // other, self % other) if isinstance(other, _OPERANDS) else NotImplemented

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if isinstance(other, _OPERANDS) else NotImplemented

    def __round__(self, digits: int | None = None) -> Any:
        return round(unwatched(self.item)()) if digits is None else elementwise.round(self, digits)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError("An array can change, so it has no hash. Use tuple(x.tolist()).")
        return hash(self.item())

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool | None = None) -> ndarray:
        return _namespace().reshape(self, _spread(shape), order, copy=copy)

    def transpose(self, *axes: Axes) -> ndarray:
        return _namespace().transpose(self, _spread(axes) if axes else None)

    def copy(self, order: str = "C") -> ndarray:
        if order != "C":
            return in_order("copy", self, order, copy=True)
        return boxed(copied(self)) if self._is_boxed and not self.ndim else copied(self)

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
        *,
        device: str | None = None,
    ) -> ndarray:
        """See `tracejit.numpy.astype`."""
        if casting != "unsafe" and not datatypes.can_cast(self, dtype, casting):
            raise TypeError(
                f"astype(): the rule {casting!r} does not let {self.dtype} become "
                f"{np.dtype(dtype)}. Leave casting= out."
            )
        return datatypes.astype(self, dtype, order, copy=copy, device=device)

    def flatten(self, order: str = "C") -> ndarray:
        return copied(self.ravel(order))

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, **options: object) -> None:
        self[...] = _namespace().sort(self, axis, kind, **options)

    def to_device(self, device: str, /, *, stream: object = None) -> ndarray:
        """The same values on 'cpu' or 'cuda'."""
        if stream is not None:
            raise ValueError("to_device(): tracejit has one stream of its own. Leave stream= out.")
        return moved(self, family_on("to_device", device))

    @property
    def shape(self) -> Shape:
        view = self._strided
        return self._host.shape if view is None else view.shape

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        need_values("an assignment to an array's shape")
        wanted = completed_shape(self.shape, integers("shape", "the shape", shape))
        if (view := self._require_array("shape")._view.reshape(wanted)) is None:
            raise AttributeError(
                f"shape: this view needs a copy to become {wanted}. Use reshape(), which makes one."
            )
        self._strided, self._is_boxed = view, True
        self._host = self._guard = self._signature = None

    @property
    def strides(self) -> tuple[int, ...]:
        return views.strides_of(self)

    @property
    def flags(self) -> views.Flags:
        return views.Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        if write is not None:
            self.flags.writeable = write

    def resize(self, *shape: ShapeLike, refcheck: bool = True) -> None:
        """Cuts the array short or adds zeros, in place. Its views keep the old elements."""
        need_values("resize()")
        resized = _namespace().zeros(_spread(shape), self.dtype, device=self.device)
        count = min(self._require_array("resize").size, resized.size)
        resized.reshape(-1)[:count] = self.ravel()[:count]
        self._strided, self._host, self._guard, self._signature = resized._view, None, None, None

    @property
    def at(self) -> indexing.At:
        return indexing.At(self)

    @property
    def flat(self) -> coordinates.Flat:
        return coordinates.Flat(self)

    @flat.setter
    def flat(self, value: ArrayLike) -> None:
        self.flat[:] = value

    @property
    def T(self) -> ndarray:
        if not tracers and type(host := held(self)) is np.ndarray:
            return view_of(self, host, host.T)
        view = self._view
        return viewing(self, Strided(view.base, view.shape[::-1], view.strides[::-1], view.offset))

    @property
    def mT(self) -> ndarray:
        if self.ndim < 2:
            raise ValueError(f"mT: the shape is {self.shape}, which is not that of any matrix.")
        return viewing(self, self._view.move_axis(self.ndim - 1, self.ndim - 2))

    @property
    def real(self) -> ndarray:
        return elementwise.real(self)

    @real.setter
    def real(self, value: ArrayLike) -> None:
        self._require_array("real").real[...] = value

    @property
    def imag(self) -> ndarray:
        return elementwise.imag(self)

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"imag: an array of {self.dtype} has none to set. Use astype() first.")
        self._require_array("imag").imag[...] = value

    def _require_array(self, name: str) -> ndarray:
        if self._is_scalar:
            raise AttributeError(
                f"{name}: a scalar cannot change. Make an array of it with array()."
            )
        return self

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len(): this array has no dimensions. Use size.")
        return self.shape[0]

    def __iter__(self) -> Iterator[ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return isinstance(value, _OPERANDS) and bool((self == value).any())

    def item(self, *position: ShapeLike) -> Any:
        """The only element, or the one at a position, as a Python number."""
        source = self.reshape(-1) if len(position) == 1 else self
        chosen = source[position] if position else self
        if chosen.size != 1:
            raise ValueError(
                f"This array has {chosen.size} elements, so it is not one number or truth value. "
                "Pick one, or reduce it with all() or any()."
            )
        return _values(chosen).item()

    def tolist(self) -> Any:
        return _values(self).tolist()

    @unwatched
    def __bool__(self) -> bool:
        return bool(self.item())

    @unwatched
    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"An array of {self.dtype} and shape {self.shape} is not one integer.")
        return self.item()

    @unwatched
    def __repr__(self) -> str:
        text = repr(to_numpy(self))
        return text if self.device == "cpu" else f"{text[:-1]}, device='cuda')"

    @unwatched
    def __str__(self) -> str:
        return str(to_numpy(self))

    @unwatched
    def __format__(self, specification: str) -> str:
        values = to_numpy(self)
        with on_behalf_of("format", "Format one element, as in f'{x[0]:.3f}'."):
            return format(values, specification)

    def __deepcopy__(self, memo: Memo) -> ndarray:
        """As in NumPy, it shares no elements with another array that is copied along with it."""
        base = self._view.base.__copy__()
        # A tracked view stays one, since its gradient is kept for its base.
        stays = base._node.entry is not None and not _may_repeat(self.shape, self._view.strides)
        separate(base, memo, can_wait=stays)
        twin = self._over(base) if stays else copied(self._over(base))
        twin._is_boxed = self._is_boxed
        return twin

    def __reduce__(self) -> tuple[Callable[..., ndarray], tuple[int, HostArray, str]]:
        return from_pickle, (VERSION, np.array(to_numpy(self)), self.device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        converts = dtype is not None and np.dtype(dtype) != self.dtype
        if copy is False and (converts or self.device != "cpu"):
            raise ValueError(
                "asarray(): another type or device needs a copy. Leave copy=False out."
            )
        return np.array(to_numpy(self), dtype) if copy or converts else to_numpy(self, lasting=True)

    _placement, _unshareable = interop.placement, interop.unshareable

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(
                f"There is no version {shown(api_version)} here. Use one of {API_VERSIONS}."
            )
        return _namespace()


def _may_repeat(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether a view with this layout may show one element twice. True may be a false alarm."""
    span = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= span:
            return True
        span += stride * (extent - 1)
    return False


class Reinterpreted(ndarray):
    """What `view` gives for another type. Its base is renewed whenever it is looked at."""

    __slots__ = ("_origin",)

    _origin: bits.Origin

    @property
    def _view(self) -> Strided:
        self._origin.renew()
        return super()._view


def from_pickle(version: int, values: HostArray, device: str) -> Array:
    """Pickles name this, for ever. Without a GPU, an array from one opens on the CPU."""
    check_version("array", version, VERSION)
    return asarray(values, device="cpu" if family_on("load", device).device.obstacle() else device)


from_pickle.__module__, from_pickle.__qualname__ = "tracejit.numpy", "_from_pickle"
Array.public, Array.scalar, bits.Origin.public = ndarray, scalar_class(ndarray), Reinterpreted
