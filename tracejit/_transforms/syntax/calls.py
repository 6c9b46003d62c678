"""The run-time support that rewritten code calls, under the name `_tj_`.

A statement runs as plain Python for as long as its condition is a Python value. Only a mask sends
it on to the `Tracer`. Start at `Call`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal, TypeGuard, TypeVar, Unpack

from tracejit._ops.flat.base import ArrayBase
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.reduce import any as any_lane
from tracejit._ops.flat.scopes import symbolic_scope
from tracejit._ops.flat.trees import leaves
from tracejit._transforms.control.state import Unset, is_traced
from tracejit._transforms.syntax.tracing import (
    RESULT,
    Code,
    Mask,
    Options,
    Site,
    State,
    Tracer,
    cells,
    defer_error,
    deferring_errors,
    unassigned,
)
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import REDUCE, SINGLE

FIRST_CHECK = 64  # Iterations of a Python loop, before asking whether any lane is still in it.
MOST_UNROLLED = 4096  # Iterations inside symbolic code, where that cannot be asked.

iterator = iter  # The user's function may shadow the builtin.

T = TypeVar("T")


def is_mask(value: object) -> TypeGuard[ArrayBase]:
    return isinstance(value, ArrayBase) and value._dtype is BOOL and is_traced(value)


def splits(value: object) -> TypeGuard[ArrayBase]:
    """Whether `and`, `or` and `not` act by lane. A readable mask of one lane acts as a bool."""
    if not isinstance(value, ArrayBase):
        return False
    return is_mask(value) and (symbolic_scope() is not None or width(value) > 1)


def negate(value: object) -> Mask:
    return ~value if splits(value) else not value


def result(running: ArrayBase | Literal[False], value: T, where: str) -> T:
    """Returns `value`. Raises if some lanes have returned a value and others are `running`."""
    if running is not False and value is not None:
        message = (
            f"syntax(): some lanes return a value from the function at {where}, and others reach "
            "its end. End it with a return."
        )
        with deferring_errors(running):
            defer_error(running, RuntimeError(message))
    return value


def _truth(value: object, mode: str | None = None) -> Mask:
    """A mask as it is, unless `mode` is "scalar", and anything else as a Python bool."""
    return value if is_mask(value) and mode != "scalar" else bool(value)


def _is_reduced(test: Mask) -> bool:
    """Whether `test` is a readable mask of one lane that is computed from a reduction."""
    stack = [leaf._node for leaf in leaves(test)] if is_mask(test) and not splits(test) else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        if node.op is REDUCE:
            return True
        stack += (fresh := {each for each in node.operands if each.shape == SINGLE} - seen)
        seen |= fresh
    return False


class Call:
    """One call of a rewritten function. It costs little until there is something to trace."""

    _traces = False
    _evaluates = False  # Whether a statement with a jump in it has asked for that mode.

    def _snapshot_children(self) -> tuple[()]:
        """What a `Snapshot` should walk in place of this object: it has no user state."""
        return ()

    @cached_property
    def _tracer(self) -> Tracer:
        self._traces = True
        return Tracer()

    def read(self, name: str, value: T) -> T:
        """Returns a variable's `value`, and defers an error for lanes that have not assigned it."""
        if self._traces and is_mask(lanes := self._tracer.missing(name, value)):
            frame = sys._getframe(1)
            with deferring_errors(lanes):
                self._tracer.fail(lanes, unassigned(name, frame.f_code.co_filename, frame.f_lineno))
            del self._tracer.holes[name]
        return value

    def branch(
        self, site: Site, test: Mask, yes: Code, no: Code, **options: Unpack[Options]
    ) -> None:
        """An `if` statement, whose arms are `yes` and `no`."""
        mode = options.get("mode")
        if site.flags and mode is None and _is_reduced(test):
            mode = "scalar"  # What follows a test for convergence could not be symbolic.
        if is_mask(test := _truth(test, mode)):
            self._note_mode(site, options)
            self._tracer.split(self._tracer.state(site, (yes, no)), test, (yes, no), options)
        else:
            (yes if test else no)()

    def choose(
        self, site: Site, test: object, yes: Code | None, no: Code | None, is_test: bool
    ) -> object:
        """`yes() if test else no()`, where a missing arm stands for the test."""
        if not splits(test):
            truth = bool(test)
            arm = yes if truth else no
            return arm() if arm else truth if is_test else test
        state = self._tracer.state(site, [arm for arm in (yes, no) if arm])
        convert: Callable[[object], object] = _truth if is_test else lambda value: value
        arms = (lambda: convert(yes()) if yes else True), (lambda: convert(no()) if no else False)
        return self._tracer.split(state, test, arms, self._inherited())

    def guard(self, site: Site, running: Mask, rest: Code) -> None:
        """Runs the statements after a jump, for the lanes that are still `running`."""
        self._resume(site, [rest], running, rest, {})

    def iterate(self, site: Site, items: Iterator[object], body: Callable[[object], None]) -> None:
        """Runs the remaining iterations of a `for` loop that some lanes may leave."""
        exhausted = False

        def step() -> None:
            nonlocal exhausted
            item = next(items, Unset)
            if not (exhausted := item is Unset):
                body(item)

        for running in _iterations(site, body):
            self._resume(site, [body], running, step, {})
            if exhausted:
                return

    def loop(
        self, site: Site, first: object, test: Code, body: Code, **options: Unpack[Options]
    ) -> None:
        """Runs the rest of a `while` loop. `first` is its condition, unless lanes have left."""
        self._note_mode(site, options)
        mode, functions = options.get("mode"), [test, body]
        truth: Mask = False

        def retest(running: Mask) -> Mask:
            """The condition, which lanes that have left must neither pass nor run."""

            def run() -> Mask:
                nonlocal truth
                return (truth := _truth(test(), mode))

            if not is_mask(running):
                return running and run()
            if site.has_pure_test:
                return running & run()
            state = self._tracer.state(site, functions)
            return self._tracer.split(state, running, (run, lambda: False), self._inherited())

        def iteration() -> Mask:
            _reset_flags(state)
            body()
            return retest(state.place(site.guard).get() if site.guard else True)

        for count, running in enumerate(_iterations(site, body)):
            if count or running is not True:
                more = retest(running)
            else:
                more = truth = _truth(first, mode)
            # A Python condition ends a loop that is unrolled. If it never will, only lanes can.
            if is_mask(truth) or (is_mask(more) and site.endless and mode != "scalar"):
                state = self._tracer.state(site, functions)
                self._tracer.repeat(state, more, iteration, options)
                if site.endless:
                    _all_have_left(site, body)
                return
            if not truth:
                return
            self._resume(site, functions, running, body, options)

    def _resume(
        self,
        site: Site,
        functions: Sequence[Callable[..., object]],
        running: Mask,
        rest: Code,
        options: Options,
    ) -> None:
        """Runs `rest` for the lanes that have not jumped."""
        if not is_mask(running):
            if running:
                rest()
            return
        state = self._tracer.state(site, functions)

        def onward() -> None:
            _reset_flags(state)
            rest()

        def others() -> None:
            for name in set(site.cleared) & set(site.flags):
                state.place(name).set(False)

        inherited = self._inherited()
        inherited["strict"] &= options.get("strict", True)
        self._tracer.split(state, running, (onward, others), inherited)

    def _note_mode(self, site: Site, options: Options) -> None:
        if site.flags and options.get("mode") == "evaluated":
            self._evaluates = True

    def _inherited(self) -> Options:
        """The options of a branch that the source does not spell out."""
        evaluates = self._evaluates and not symbolic_scope()
        strict = all(strict for _, strict in self._tracer.open[-1:])
        return {"mode": "evaluated" if evaluates else None, "strict": strict}


def _iterations(site: Site, body: Callable[..., object]) -> Iterator[Mask]:
    """Yields the lanes that are still in a loop, for as long as there may be any."""
    cell, unrolled = cells(body)[site.guard] if site.guard else None, 0
    while (running := cell.cell_contents if cell else True) is not False:
        unrolled += running is not True
        if not symbolic_scope():
            is_due = unrolled >= FIRST_CHECK and unrolled.bit_count() == 1
            if is_due and not any_lane(running, axis=None):
                return _all_have_left(site, body)
        elif unrolled > MOST_UNROLLED:
            raise RuntimeError(
                f"syntax(): the loop at {site.where} has been unrolled {MOST_UNROLLED} times "
                "since lanes began to leave it. Write it as a while loop on a mask."
            )
        yield running


def _all_have_left(site: Site, body: Callable[..., object]) -> None:
    for name in site.cleared:
        cells(body)[name].cell_contents = False


def _reset_flags(state: State) -> None:
    """Starts a body: the lanes that run it have not jumped, and have no return value."""
    for name in state.site.flags:
        state.place(name).set(True)
    if RESULT in state.site.assigned:
        state.place(RESULT).set(Unset)
