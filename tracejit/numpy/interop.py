"""How NumPy's own functions, and DLPack, take our arrays."""

from __future__ import annotations

from typing import Any


def array_ufunc(x: Any, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
    return NotImplemented


def array_function(x: Any, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    return NotImplemented


def to_dlpack(x: Any, **options: Any) -> Any:
    raise NotImplementedError


def dlpack_device(x: Any) -> tuple[int, int]:
    raise NotImplementedError
