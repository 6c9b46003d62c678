"""`format`, `print` and the assertions. By default they show only lanes that are running.

Inside a symbolic loop or branch there are no values yet. There `capture` scatters them to small
buffers, and the text is written once the kernel has run. Start at `_report`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tracejit._ops.flat import evaluation, reduce, scopes, writes
from tracejit._ops.flat.arguments import require_short, shown
from tracejit._ops.flat.base import FlatBase, an_instance, describe, require_size, wrap
from tracejit._ops.flat.convert import argument, constant_view, convert, host_view, upload
from tracejit._ops.flat.create import arange, empty, full, zeros
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.tracking import detached
from tracejit._ops.flat.trees import PyTree, leaves, map_leaves
from tracejit._transforms.control import tracing
from tracejit._transforms.control.branches import if_stmt
from tracejit._transforms.control.messages import THREAD_ID, Message, arrays_of, lay_out, written
from tracejit._transforms.control.state import is_traced
from tracejit._typed.arrays import access
from tracejit._typed.arrays.access import lane_numbers
from tracejit._typed.arrays.flat import MOST_PRINTED, abridged
from tracejit._typed.tensors.core import TensorBase, make
from tracejit.ir.dtypes import BOOL, UINT64, HostArray
from tracejit.ir.graph import MEMORY, SINGLE
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.pending import add_follower
from tracejit.runtime.recorder import need_values
from tracejit.runtime.settings import flag, scoped_set_flag

_MODES = ("auto", "symbolic", "evaluated", "evaluate")

# Takes the number of visits by active lanes, the lanes that were kept, and each array's values.
Receiver = Callable[[int, HostArray, list[HostArray]], None]


def capture(
    operation: str,
    scope: scopes.Scope,
    arrays: Sequence[FlatBase],
    active: FlatBase,
    limit: int,
    to: Receiver,
) -> None:
    """Stores the values of `arrays` for the first `limit` visits by `active` lanes.

    The next evaluation passes them to `to`, sorted by lane and then by time, if there are any.
    """
    counter = scope.construct.family[UINT64]
    lane = lane_numbers(operation, scope, active, *arrays)
    count, columns = zeros(counter, 1), [empty(type(x), limit) for x in (lane, *arrays)]
    for target in (count, *columns):
        scopes.take_over(scope, target, target._node)
    slot = writes.scatter_inc(count, lane & 0, active)
    is_kept = active & (slot < argument(counter, limit))
    for column, value in zip(columns, (lane, *arrays), strict=True):
        access.scatter(column, wrap(type(value), detached(value._node)), slot, is_kept)
    scope.root.targets[id(count)].is_read = False  # Not by anything that has a derivative.

    def deliver() -> None:
        with scoped_set_flag(JitFlag.BoundsCheck, False):  # They may explain a bad index.
            if not (total := count.item()):
                return
            lanes, *found = (host_view(x, 0, min(total, limit)) for x in columns)
        order = np.argsort(lanes, kind="stable")
        to(total, lanes[order], [x[order] for x in found])

    scope.root.followers.append(lambda: add_follower(counter._family.device, count._node, deliver))


class _File(Protocol):
    def write(self, text: str, /) -> object: ...


class _Report(NamedTuple):
    text: str
    lanes: HostArray | None = None  # Those that it shows, if they were chosen.
    missing: int = 0  # How many more came by than there was room for.


def format(fmt: object, /, *args: PyTree, limit: int = MOST_PRINTED, **kwargs: PyTree) -> str:
    """Like `fmt.format(*args, **kwargs)`, with PyTrees laid out over several lines.

    `{x=}` repeats the name, and `{thread_id}` gives the numbers of the lanes. An axis of more than
    `limit` elements is abridged. Any `fmt` but a string is itself the value to format.
    """
    limit = require_size("format", "the limit", limit, 1)
    return _whole(lay_out("format", fmt, args, kwargs), limit)


def print(
    fmt: object,
    /,
    *args: PyTree,
    active: object = True,
    end: str = "\n",
    file: _File | None = None,
    limit: int = MOST_PRINTED,
    mode: str = "auto",
    **kwargs: PyTree,
) -> None:
    """Writes what `format` gives for the `active` lanes, and then `end`. No lanes, no text.

    Inside a symbolic loop or branch, or with `mode="symbolic"`, the kernel keeps the values of up
    to `limit` lanes, and the next evaluation writes them. `mode="evaluated"` forbids that, and
    unless `active` is a mask, it shows the arrays whole, with the lanes that are not running.
    """
    if mode not in _MODES:
        raise ValueError(f"print(): mode is {shown(mode)}. Use one of {_MODES[:3]}.")
    if not isinstance(end, str) or not (file is None or hasattr(file, "write")):
        raise OperandError(
            f"print(): end is {an_instance(end)} and file {an_instance(file)}. Pass a string, and "
            "something with a write() method."
        )
    limit, location = require_size("print", "the limit", limit, 1), user_location()
    message, mask = lay_out("print", fmt, args, kwargs), tracing.as_condition("print", active)

    def write(report: _Report) -> None:
        (sys.stdout if file is None else file).write(report.text + end)
        if report.missing:
            warning = (
                f"print(): only {limit} of {limit + report.missing} outputs were kept, and which "
                "ones is left to chance. Raise limit=, or choose lanes with active=."
            )
            warnings.warn_explicit(warning, RuntimeWarning, *location)

    scope = scopes.symbolic_scope()
    report = partial(_report, "print", message, mask, limit, write)
    if scope is None and mode == "symbolic" and (flats := _flats([mask, *arrays_of(message)])):
        everyone = full(flats[0]._family[BOOL], True, max(map(len, flats)))
        if_stmt((), everyone, report, lambda: None, mode="symbolic")
    elif scope is not None and mode in _MODES[2:]:
        later = scope.root.followers  # The body may yet be traced again, or raise.
        _report_now(message, mask, limit, lambda now: later.append(partial(write, now)))
    elif mode in _MODES[2:] and mask is True:
        _report_now(message, mask, limit, write)
    else:
        report()


def _flats(arrays: Sequence[object]) -> list[FlatBase]:
    return leaves([array for array in arrays if is_traced(array)])


def _whole(message: Message, limit: int) -> str:
    """The text of a message, with all lanes of its arrays."""
    arrays = arrays_of(message)
    widest = max(_flats(arrays), key=len, default=None)
    if any(array is THREAD_ID for array in arrays):
        if widest is None:
            raise OperandError("{thread_id} numbers the lanes of arrays, and there are none here.")
        lanes = arange(widest._family[UINT64], len(widest))
        arrays = [lanes if array is THREAD_ID else array for array in arrays]
    return written(message, arrays, limit)


def _cut_down(message: Message, lanes: FlatBase, parts: dict[int, FlatBase], limit: int) -> str:
    """The text of a message for some `lanes`. `parts` replaces flat arrays, by their ids."""

    def part(array: object) -> object:
        if not isinstance(array, TensorBase):
            return parts.get(id(array), array)
        flat = parts.get(id(array._array))
        return array if flat is None else make(flat, flat.shape)

    arrays = [lanes if x is THREAD_ID else map_leaves(part, x) for x in arrays_of(message)]
    return written(message, arrays, limit)


def _report(
    operation: str,
    message: Message,
    active: FlatBase | bool,
    limit: int,
    to: Callable[[_Report], None],
) -> None:
    """Calls `to` with the message's text, now or later, if any running lane is `active`."""
    scope = thread.scope
    if scope is None or active is False:
        return _report_now(message, active, limit, to)
    mask = scope.construct.family[BOOL]
    active = convert(operation, mask, active)
    if not scope.depth:
        return _report_now(message, wrap(mask, tracing.running(active._node)), limit, to)
    kept: list[FlatBase] = []
    whole: list[FlatBase] = []
    for array in _flats(arrays_of(message)):
        (kept if _is_lanewise(operation, scope, active, array) else whole).append(array)
    places = [(id(x), type(x)) for x in kept]

    def receive(total: int, lanes: HostArray, columns: list[HostArray]) -> None:
        parts = {key: upload(cls, x) for (key, cls), x in zip(places, columns, strict=True)}
        evaluation.eval(whole)
        with scoped_set_flag(JitFlag.BoundsCheck, False):  # Or a GPU would raise in mid-sentence.
            text = _cut_down(message, upload(mask._family[UINT64], lanes), parts, limit)
        to(_Report(text, lanes, total - len(lanes)))

    return capture(operation, scope, kept, active, limit, receive)


def _is_lanewise(operation: str, scope: scopes.Scope, active: FlatBase, array: FlatBase) -> bool:
    """Whether each lane has an element of `array`. If not, prepares to show it whole."""
    if array._node.op is MEMORY:
        raise ScopeError(
            f"{operation}(): {scope.root} is scattering to this array, so it has no one value. "
            f"Show what gather() reads from it, or {scopes.OTHER_MODE}."
        )
    shape = active._node.shape if scope.mask.shape == SINGLE else scope.mask.shape
    if array._node.shape in (SINGLE, shape) and array._family.device is active._family.device:
        return True
    if shape == SINGLE and scopes.depth_of(array._node):
        return True
    array._node = scopes.concrete(operation, array._node)
    return False


def _report_now(
    message: Message, active: FlatBase | bool, limit: int, to: Callable[[_Report], None]
) -> None:
    need_values("a print or an assertion")
    if isinstance(active, bool) or len(active) == 1:
        if active:
            to(_Report(_whole(message, limit)))
        return
    lanes = np.flatnonzero(constant_view(active))
    if len(lanes):
        chosen = [x for x in _flats(arrays_of(message)) if len(x) in (1, len(active))]
        evaluation.eval(chosen)
        parts = {
            id(x): upload(type(x), np.broadcast_to(constant_view(x), len(active))[lanes])
            for x in chosen
        }
        to(_Report(_cut_down(message, upload(active._family[UINT64], lanes), parts, limit), lanes))


def _failing(operation: str, cond: object, wanted: bool) -> FlatBase | bool:
    """The lanes in which any component of `cond` is not `wanted`, as a flat mask or a bool."""
    if is_traced(cond) and cond._dtype is BOOL:
        return reduce.any([~x if wanted else x for x in leaves(cond)])
    require_short(operation, cond)
    with suppress(ValueError):  # It is ragged.
        if not is_traced(cond) and (values := np.asarray(cond)).dtype == bool:
            return bool((values != wanted).any())
    raise OperandError(f"{operation}(): the condition must be boolean, not {describe(cond)}.")


def _require(
    operation: str,
    cond: object,
    wanted: bool,
    fmt: str | None,
    args: Sequence[PyTree],
    kwargs: dict[str, PyTree],
) -> None:
    place = at(user_location())
    limit = require_size(operation, "the limit", kwargs.pop("limit", MOST_PRINTED), 1)
    failing = _failing(operation, cond, wanted)
    failing = failing & tracing.as_condition(operation, kwargs.pop("active", True))

    def fail(report: _Report) -> None:
        text = f"{operation}() failed at {place}"
        if report.lanes is not None:
            lanes = np.unique(report.lanes)
            listed = abridged(lambda at, n: list(map(str, lanes[at : at + n])), len(lanes), limit)
            text += f", in lanes [{', '.join(listed)}]"
        if report.missing:
            text += f" and {report.missing} more times"
        raise AssertionError(f"{text}: {report.text}" if report.text else f"{text}.")

    message = [] if fmt is None else lay_out(operation, fmt, args, kwargs)
    _report(operation, message, failing, limit, fail)


def assert_true(cond: object, fmt: str | None = None, *args: PyTree, **kwargs: PyTree) -> None:
    """With `JitFlag.Debug` on, raises `AssertionError` unless `cond` holds in every running lane.

    The message is what `print` would give for the lanes that failed. Inside a symbolic loop or
    branch, the next evaluation raises it.
    """
    if flag(JitFlag.Debug):
        _require("assert_true", cond, True, fmt, args, kwargs)


def assert_false(cond: object, fmt: str | None = None, *args: PyTree, **kwargs: PyTree) -> None:
    """`assert_true` for a condition that must hold nowhere."""
    if flag(JitFlag.Debug):
        _require("assert_false", cond, False, fmt, args, kwargs)


def assert_equal(
    arg0: object, arg1: object, fmt: str | None = None, *args: PyTree, **kwargs: PyTree
) -> None:
    """`assert_true` for `arg0 == arg1`."""
    if flag(JitFlag.Debug):
        _require("assert_equal", arg0 == arg1, True, fmt, args, kwargs)
