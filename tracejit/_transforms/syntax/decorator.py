"""The public functions. The rewriter is imported when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import TypeVar, overload

from tracejit._ops.flat.base import an_instance
from tracejit._ops.flat.errors import OperandError

T = TypeVar("T")


@overload
def syntax(
    f: None = None, *, recursive: bool = False, print_ast: bool = False, print_code: bool = False
) -> Callable[[T], T]: ...


@overload
def syntax(
    f: T, *, recursive: bool = False, print_ast: bool = False, print_code: bool = False
) -> T: ...


def syntax(
    f: object = None, *, recursive: bool = False, print_ast: bool = False, print_code: bool = False
) -> object:
    """Lets a function's `if` and `while` statements take masks, and run for each lane.

    `break`, `continue`, `return`, `and`, `or`, `not` and conditional expressions follow suit.
    With `recursive`, so do the functions that are defined inside it. `print_ast` and `print_code`
    show the function before and after it is rewritten.
    """
    again = partial(syntax, recursive=recursive, print_ast=print_ast, print_code=print_code)
    if f is None:
        return again
    if isinstance(f, staticmethod | classmethod):
        return type(f)(again(f.__func__))
    if hasattr(f, "__wrapped__"):
        raise OperandError(
            f"syntax(): the decorators of {getattr(f, '__name__', f)} are in the wrong order. "
            "Put @syntax last, directly above the def."
        )
    if not isinstance(f, FunctionType):
        raise OperandError(
            f"syntax(): {an_instance(f)} is not a Python function. Put @syntax directly "
            "above a def."
        )
    from tracejit._transforms.syntax.source import rewritten

    return rewritten(f, bool(recursive), print_ast, print_code)


def hint(
    arg: T,
    /,
    *,
    mode: str | None = None,
    max_iterations: int | None = None,
    label: str | None = None,
    include: Sequence[object] | None = None,
    exclude: Sequence[object] | None = None,
    strict: bool = True,
    compress: bool | None = None,
) -> T:
    """Returns `arg`. Around the condition of an `if` or a `while`, it gives `@syntax` options.

    `include` and `exclude` are lists of variables to add to the state, or to leave out of it.
    The others are those of `while_loop` and `if_stmt`.
    """
    return arg
