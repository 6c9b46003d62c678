"""The names of the types, the constants, and questions about types and devices."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from math import e, inf, nan, pi
from typing import Any

import numpy as np
from numpy import (
    bool_,
    complex64,
    complex128,
    dtype,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    intp,
    uint8,
    uint16,
    uint32,
    uint64,
)
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped
from tracejit.numpy.core import Array, asarray, boxed, converted, copied, in_order, moved
from tracejit.numpy.hosted import on_behalf_of
from tracejit.numpy.promotion import (
    DEFAULTS,
    FAMILIES,
    PARTS,
    Dtype,
    OperandType,
    as_dtype,
    device_name,
    family_on,
    promote,
)
from tracejit.numpy.recipes import with_recipes

__all__ = [
    "bool", "bool_", "int8", "int16", "int32", "int64", "intp", "uint8", "uint16", "uint32",
    "uint64", "float16", "float32", "float64", "complex64", "complex128", "dtype",
    "e", "inf", "nan", "pi", "newaxis",
    "astype", "can_cast", "errstate", "finfo", "iinfo", "isdtype", "result_type", "seterr",
    "__array_namespace_info__",
]  # fmt: skip

bool = bool_
newaxis = None

Kind = DTypeLike | tuple[DTypeLike, ...]  # A string may also name a kind, as 'integral' does.

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _type_of(operation: str, given: object) -> Dtype:
    """The dtype of an array, or the dtype that `given` names."""
    if isinstance(given, ArrayBase | Shaped):
        return asarray(given).dtype
    return as_dtype(operation, given.dtype if isinstance(given, np.ndarray | np.generic) else given)


def astype(
    x: ArrayLike,
    dtype: DTypeLike,
    /,
    order: str = "K",
    *,
    copy: builtins.bool = True,
    device: str | None = None,
) -> Array:
    """The values in another type. With `copy=False`, it is `x` itself if nothing changes."""
    x = asarray(x)
    if x.ndim and order == "K" and copy and device is None:
        return _cast(x, dtype)
    result = converted(x, as_dtype("astype", dtype))
    result = result if device is None else moved(result, family_on("astype", device))
    if not x.ndim:  # A scalar stays one, and so does an array.
        result = copied(result) if copy else result
        return result if x._is_scalar else boxed(result)
    if result is not x and order == "K":
        return result
    return in_order("astype", result, order, copy or result is not x or None)


@with_recipes()
def _cast(x: Array, dtype: DTypeLike) -> Array:
    result = converted(x, as_dtype("astype", dtype))
    return in_order("astype", x, "K", copy=True) if result is x else result


def _require_quiet(operation: str, settings: Mapping[str, object]) -> None:
    for name, setting in settings.items():
        if isinstance(setting, str) and setting in ("raise", "call"):
            raise ValueError(
                f"{operation}(): {name} is {shown(setting)}, and kernels do not report that. Test "
                "the result with isfinite()."
            )


def errstate(**settings: Any) -> np.errstate:
    """NumPy's `errstate`, for what runs on the host. Kernels never warn, and cannot raise."""
    _require_quiet("errstate", settings)
    return np.errstate(**settings)


def seterr(all: Any = None, **settings: Any) -> Any:
    """NumPy's `seterr`, with the limits of `errstate`. It returns the old settings."""
    _require_quiet("seterr", {"all": all, **settings})
    try:
        return np.seterr(all, **settings)
    except (TypeError, ValueError) as error:
        raise type(error)(f"seterr(): {error}. Pass settings such as divide='ignore'.") from None


def can_cast(
    from_: ArrayLike | DTypeLike, to: DTypeLike, /, casting: Any = "safe"
) -> builtins.bool:
    """Whether NumPy's rule of that name allows the conversion."""
    types = _type_of("can_cast", from_), as_dtype("can_cast", to)
    with on_behalf_of("can_cast", "Name one of NumPy's rules, such as 'safe'."):
        return np.can_cast(*types, casting)


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> Dtype:
    """The type that these arrays, types and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type(): got nothing. Pass at least one array or type.")
    kinds: list[OperandType] = [
        type(x) if type(x) in DEFAULTS else _type_of("result_type", x) for x in arrays_and_dtypes
    ]
    return promote(*kinds)


def isdtype(dtype: DTypeLike, kind: Kind) -> builtins.bool:
    """Whether a type is of a kind: a type, a name such as 'integral', or any in a tuple of them."""
    found = as_dtype("isdtype", dtype)
    if isinstance(kind, tuple):
        return any([isdtype(found, one) for one in kind])
    if not isinstance(kind, str):
        return found == as_dtype("isdtype", kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype(): there is no kind {shown(kind)}. Use one of {tuple(_KINDS)}.")
    return found.kind in _KINDS[kind]


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    epsneg: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    resolution: float
    precision: int
    nmant: int
    minexp: int
    maxexp: int
    dtype: Dtype


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: Dtype


def finfo(type: ArrayLike | DTypeLike, /) -> FloatLimits:
    """The limits of a float type, or of a complex one's parts, as Python numbers."""
    found = _type_of("finfo", type)
    if found.kind not in "fc":
        raise ValueError(f"finfo(): {found} is not a float type. For integers, use iinfo().")
    limits = np.finfo(found)
    values = {
        name: np.asarray(getattr(limits, name)).item()
        for name in FloatLimits.__dataclass_fields__
        if name != "dtype"
    }
    return FloatLimits(**values, dtype=limits.dtype)


def iinfo(type: ArrayLike | DTypeLike, /) -> IntegerLimits:
    """The limits of an integer type."""
    found = _type_of("iinfo", type)
    if found.kind not in "iu":
        raise ValueError(f"iinfo(): {found} is not an integer type. For floats, use finfo().")
    limits = np.iinfo(found)
    return IntegerLimits(limits.bits, limits.max, limits.min, found)


class NamespaceInfo:
    """What the namespace can do. Every device has the same types."""

    def capabilities(self) -> dict[str, int]:
        # Only NumPy limits the rank, when it is handed the values.
        rank = 32 if np.lib.NumpyVersion(np.__version__).major < 2 else 64
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": rank}

    def default_device(self) -> str:
        return device_name(family_on("default_device", None))

    def devices(self) -> list[str]:
        """The names of the devices that this machine can use."""
        return [name for name, family in FAMILIES.items() if not family.device.obstacle()]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, Dtype]:
        family_on("default_dtypes", device)
        return {
            "real floating": DEFAULTS[float],
            "complex floating": DEFAULTS[complex],
            "integral": DEFAULTS[int],
            "indexing": DEFAULTS[int],
        }

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, Dtype]:
        """The standard's types, by name. It does not have float16."""
        family_on("dtypes", device)
        standard = [found for found in PARTS if found != float16]
        return {found.name: found for found in standard if kind is None or isdtype(found, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The standard's way to ask about devices, types and capabilities."""
    return NamespaceInfo()
