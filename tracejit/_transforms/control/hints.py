"""Requests about how code should run, which never change what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, overload

from tracejit._ops.flat.create import copy
from tracejit._transforms.control.tracing import check_options

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")


@overload
def func(f: F, *, backend: object = None) -> F: ...
@overload
def func(f: None = None, *, backend: object = None) -> Callable[[F], F]: ...
def func(f: object = None, *, backend: object = None) -> object:
    """A decorator that returns the function as it is: every call is traced into its caller."""
    if f is None:
        return func
    check_options("func", None, None, f)
    return f


def reorder_threads(key: object, num_bits: int, value: T) -> T:
    """A copy of `value`. Only ray-tracing pipelines can reorder their threads."""
    return copy(value)
