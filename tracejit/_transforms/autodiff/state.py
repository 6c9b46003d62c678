"""Turning derivatives on and off, for arrays and for blocks of code.

An *isolation* is a block whose reverse passes wait at the entries from outside it, until it ends:
`isolate_grad`, or the callback of a custom derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import (
    Shaped,
    rebind,
    require_typed,
)
from tracejit._ops.flat.convert import NUMBERS
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.gradients import detached, map_stored, plain_types
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit._typed.arrays.copying import replace_grad
from tracejit.runtime.context import EVERYTHING, NOTHING, GradMode, thread

T = TypeVar("T")


@dataclass(eq=False)
class Isolation:
    first_serial: int  # Older entries are outside.
    scope: scopes.Scope | None
    accumulator: Accumulator | None  # That of the pass whose custom rule is running.
    caught: frozenset[TapeEntry | None]  # That rule's inputs. Their gradients go to the pass.
    followers: list[Callable[[], None]] = field(default_factory=list)


@contextmanager
def isolated(
    accumulator: Accumulator | None = None, producer: TapeEntry | None = None
) -> Iterator[Isolation]:
    caught = frozenset(() if producer is None else producer.sources)
    isolation = Isolation(next(tracking.serials), thread.scope, accumulator, caught)
    thread.isolations.append(isolation)
    try:
        yield isolation
    finally:
        if isolation in thread.isolations:  # After Ctrl-C, someone else may have seen to it.
            thread.isolations.remove(isolation)
    for follower in isolation.followers:
        follower()


def innermost() -> Isolation | None:
    """The innermost isolation, unless a loop or a branch has begun inside it."""
    last = thread.isolations[-1] if thread.isolations else None
    return last if last is not None and last.scope is thread.scope else None


def catcher(entry: TapeEntry) -> Accumulator | None:
    """The accumulator of the running pass that takes what is added to this entry's gradient."""
    for isolation in reversed(thread.isolations):
        if isolation.accumulator is not None and entry in isolation.caught:
            return isolation.accumulator
    return None


def enable_grad(*args: PyTree) -> None:
    """Makes an input of each float array in `args` that is from an `ad` module and is untracked."""
    for array in leaves(args) if tracking.is_on() else ():
        if array._family.differentiable and array._dtype.is_float and not array._node.entry:
            rebind(array, tracking.fresh(array._node, array._family))


def disable_grad(*args: PyTree) -> None:
    """Detaches each array in `args`, in place."""
    for array in leaves(args):
        if array._node.entry is not None:
            rebind(array, tracking.alias(array._node))


def set_grad_enabled(arg: PyTree, value: bool, /) -> None:
    """`enable_grad` or `disable_grad`."""
    (enable_grad if value else disable_grad)(arg)


def grad_enabled(*args: PyTree) -> bool:
    """Whether derivatives are tracked for any array in `args`, and are not suspended."""
    return any(tracking.if_tracked(array._node.entry) for array in leaves(args))


def detach(arg: T, preserve_type: bool = True) -> T:
    """The same values, untracked. Without `preserve_type`, they leave their `ad` module."""
    result = map_stored(detached, arg)
    return result if preserve_type else plain_types(result)


def relative_grad(x: Any) -> Any:
    """Ones, with the derivative of `x / detach(x)`. Where `x` is zero, so is that."""
    if not isinstance(x, (Shaped, *NUMBERS)):
        require_typed("relative_grad", "x", x)
    is_zero, constant = x == 0, detach(x)
    return replace_grad(1, select(is_zero, 0, x / select(is_zero, 1, constant)))


@contextmanager
def _selective_grad_mode(args: PyTree, when: bool, counts: bool) -> Iterator[None]:
    grad_mode = thread.grad_mode
    named = {tracking.origin(x._node.entry).serial for x in leaves(args) if x._node.entry}
    if when and not args:
        grad_mode = EVERYTHING if counts else NOTHING
    elif when and named and (counts or tracking.is_on()):
        default, exceptions = grad_mode
        grad_mode = GradMode(
            default, exceptions - named if counts == default else exceptions | named
        )
    with tracking.in_grad_mode(grad_mode):
        yield


def suspend_grad(*args: PyTree, when: bool = True) -> AbstractContextManager[None]:
    """A `with` block whose operations take `args` for constants, or else all arrays."""
    return _selective_grad_mode(args, when, counts=False)


def resume_grad(*args: PyTree, when: bool = True) -> AbstractContextManager[None]:
    """A `with` block that undoes `suspend_grad`, for `args` or else for all arrays."""
    return _selective_grad_mode(args, when, counts=True)


@contextmanager
def isolate_grad(when: bool = True) -> Iterator[None]:
    """A `with` block whose reverse passes wait at the arrays from outside it, until it ends."""
    if not when:
        yield
        return
    with isolated():
        yield
