"""Requests about how code should run, which never change what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tracejit._ops.flat.create import copy
from tracejit._transforms.control import tracing

T = TypeVar("T")


def func(f: Callable[..., Any] | None = None, *, backend: Any = None) -> Any:
    """A decorator that returns the function as it is: every call is traced into its caller."""
    if f is None:
        return func
    tracing.check_options("func", None, None, f)
    return f


def reorder_threads(key: Any, num_bits: int, value: T) -> T:
    """A copy of `value`. Only ray-tracing pipelines can reorder their threads."""
    return copy(value)
