"""Element types, promotion and devices. The types are NumPy's own."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

from tracejit import auto, cuda, llvm
from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import FLAT, Family
from tracejit.ir.dtypes import BY_NAME, FLOAT32, FLOAT64, DType

Dtype = np.dtype[Any]
# An operand's type. A Python number is weakly typed, and is given by its class.
OperandType: TypeAlias = Dtype | type

# For each supported dtype, the IR type of its real parts.
PARTS: dict[Dtype, DType] = {np.dtype(name): dtype for name, dtype in BY_NAME.items()}
PARTS |= {np.dtype("complex64"): FLOAT32, np.dtype("complex128"): FLOAT64}
FAMILIES: dict[str, Family] = {
    "cpu": llvm.ad.Float._family,
    "cuda": cuda.ad.Float._family.module.exact()[FLAT],  # For NumPy's accuracy.
}
# Python's numbers, from the lowest kind to the highest, and the type that each has by itself.
DEFAULTS: dict[type, Dtype] = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}
DEFAULTS[int] = np.dtype("int64")
NUMPY_NAMES = {"pow": "power", "atan2": "arctan2"}  # NumPy 1 lacks the standard's.
NUMPY_NAMES |= {f"bitwise_{side}_shift": f"{side}_shift" for side in ("left", "right")}
REAL_SCALARS = frozenset({x.type for x in PARTS if x.kind != "c"})  # NumPy's classes.
_CANONICAL: dict[object, Dtype] = {name: x for x in PARTS for name in (x, x.type)}
_CANONICAL.update(DEFAULTS.items())
_NAMING = frozenset(map(type, _CANONICAL))
_UNSUPPORTED = {
    "U": "strings", "S": "strings", "T": "strings", "O": "objects", "M": "dates", "m": "time spans",
    "V": "structured records", "f": "long doubles", "c": "long doubles",
}  # fmt: skip
_LEVELS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def as_dtype(operation: str, dtype: Any) -> Dtype:
    """The supported dtype, in native byte order, that a user's `dtype=` names."""
    if type(dtype) in _NAMING and (known := _CANONICAL.get(dtype)) is not None:
        return known
    try:
        found = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, OverflowError, RecursionError):
        found = None
    if found is None or found not in PARTS:
        held = _UNSUPPORTED.get(getattr(found, "kind", ""))
        raise OperandError(
            f"{operation}(): {shown(dtype)} is not a supported type. "
            + (
                f"Keep {held} in NumPy's own arrays, with `import numpy`. For numbers, use "
                if held
                else "Use "
            )
            + "bool, an integer type of 8 to 64 bits, a float type of 16 to 64, complex64 or "
            "complex128."
        )
    return np.dtype(found.name)


def device_name(family: Family) -> str:
    """'cpu' or 'cuda'."""
    return "cpu" if family.device is FAMILIES["cpu"].device else "cuda"


def family_on(operation: str, device: str | None) -> Family:
    """The typed classes of a device. The default is that of `tracejit.auto`."""
    if device is None:
        return FAMILIES[device_name(auto.ad.Float._family)]
    if not isinstance(device, str) or device not in FAMILIES:
        raise ValueError(f"{operation}(): there is no device {shown(device)}. Use 'cpu' or 'cuda'.")
    return FAMILIES[device]


@functools.cache
def promote(*kinds: OperandType) -> Dtype:
    """The common dtype, by NumPy 2's rule: a Python number adapts to arrays of its own kind."""
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    weak = [DEFAULTS[kind] for kind in kinds if isinstance(kind, type)]
    dtype = np.result_type(*(strong or weak))
    highest = max(weak, key=lambda found: _LEVELS[found.kind], default=dtype)
    if _LEVELS[highest.kind] <= _LEVELS[dtype.kind]:
        return dtype
    return np.promote_types(dtype, np.complex64) if dtype.kind == "f" else highest


def floating(dtype: Dtype) -> Dtype:
    """The narrowest float or complex dtype that holds `dtype`, as `np.sin` would give."""
    return np.promote_types(dtype, np.float16)
