"""Runs the traced copy of a statement under `if_stmt` or `while_loop`.

That copy takes no arguments: it reads and assigns the function's variables itself. So `Tracer`
wraps it in a function that stores its arguments in the variables, collects their values at the end,
and puts the old ones back. An unbound variable holds `Unset`. Changes to other objects are found as
for any body, by `control.side_effects`.

A lane may read a variable that only other lanes have assigned. Which lanes do is unknown while
tracing, so they write to a small array, which is read once the outermost traced statement has
ended (`deferring_errors`). Start at `Tracer.split`.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import CellType
from typing import Any, NamedTuple, TypedDict

from tracejit._ops.flat.base import ArrayBase, FlatBase
from tracejit._ops.flat.scopes import symbolic_scope
from tracejit._ops.flat.trees import leaves
from tracejit._transforms.capture.memo import memoised
from tracejit._transforms.control.branches import if_stmt
from tracejit._transforms.control.loops import while_loop
from tracejit._transforms.control.side_effects import Managed
from tracejit._transforms.control.state import Unset
from tracejit._transforms.control.tracing import is_symbolic
from tracejit._transforms.reflection.accessors import Place
from tracejit._transforms.reflection.bytecode import GENERATED
from tracejit._typed.arrays.access import scatter
from tracejit.ir.dtypes import UINT32
from tracejit.runtime.context import JitFlag

RESULT = "_tj_result"  # The variable that a traced `return` assigns.
_LOOP_OPTIONS = ("compress", "max_iterations")

Mask = ArrayBase | bool
Code = Callable[[], object]
# For each variable that only some lanes have assigned: its value then, and the lanes without one.
Holes = dict[str, tuple[object, Mask]]


class Options(TypedDict, total=False):
    """The arguments of a `hint` that go on to `if_stmt` or `while_loop`."""

    mode: str | None
    label: str | None
    strict: bool
    compress: bool | None
    max_iterations: int | None


class Site(NamedTuple):
    """What the rewriter has found out about one branch or loop. Private names are mangled.

    A *flag* is a variable that is true in the lanes that have not jumped. Code only runs for lanes
    in which all flags are true, and a traced jump clears those of the blocks that it leaves.
    """

    where: str
    used: tuple[str, ...]  # Variables that are read, and so may be changed in place.
    assigned: tuple[str, ...]
    live: tuple[frozenset[str], frozenset[str]]  # After each arm; or in and after a loop.
    excluded: frozenset[str]
    own: frozenset[str]  # Variables that no other function can assign.
    checked: frozenset[str]  # Variables that may be read before they are assigned.
    is_in_try: bool
    flags: tuple[str, ...] = ()  # That jumps in here may clear.
    guard: str | None = None  # The flag of the lanes that run this.
    cleared: tuple[str, ...] = ()  # Flags that are false wherever the guard is.
    endless: bool = False  # Only a jump ends this loop.
    has_pure_test: bool = False  # So any lane may run it.


# An array that holds zero or one more than the index of an error, and the list of errors.
_deferred: ContextVar[tuple[FlatBase, list[Exception]] | None] = ContextVar("errors", default=None)


@contextmanager
def deferring_errors(mask: ArrayBase) -> Iterator[None]:
    """At its end, raises an error from `defer_error` if any lane has come to one.

    Only the outermost block has an effect, and only outside symbolic code.
    """
    if _deferred.get() or symbolic_scope():
        yield
        return
    culprit = mask._family.flat[UINT32](0)
    errors: list[Exception] = []
    token = _deferred.set((culprit, errors))
    try:
        yield
    finally:
        _deferred.reset(token)
    if errors and (number := culprit[0]):
        raise errors[number - 1]


def defer_error(lanes: Mask, error: Exception) -> None:
    """Arranges for `error` to be raised later, if any of these lanes gets here."""
    if (deferred := _deferred.get()) is None:
        error.add_note("This may not happen, but inside other symbolic code it cannot be checked.")
        raise error
    culprit, errors = deferred
    errors.append(error)
    scatter(culprit, len(errors), 0, getattr(lanes, "array", lanes))


def unassigned(name: str, file: str, line: int) -> Exception:
    return UnboundLocalError(
        f"syntax(): the variable {name!r} at {file}:{line} is read by lanes that have not assigned "
        "it. Give it a value before the if or the loop."
    )


class Variable(NamedTuple):
    """A variable of the user's function, with its part in one traced statement."""

    name: str
    place: Place
    initial: object
    is_input: bool
    is_output: bool
    live: tuple[bool, ...] = (True, True)  # See `Site.live`.

    @property
    def label(self) -> str:
        if self.name.startswith(GENERATED):
            return "return value" if self.name == RESULT else "active lanes"
        return self.name


class State:
    """The variables that a traced statement uses. `functions` are its arms, or test and body."""

    def __init__(self, site: Site, functions: Sequence[Any]) -> None:
        self.site, self.functions = site, functions
        self.namespace = functions[0].__globals__
        self.cells = {name: cell for each in functions for name, cell in cells(each).items()}
        found = map(self._variable, dict.fromkeys(site.assigned + site.used))
        self.variables = [each for each in found if each is not None]

    def place(self, name: str) -> Place:
        if name in self.cells:
            return Place(self.cells[name])
        return Place(self.namespace, name, is_item=True)

    def restore(self) -> None:
        for variable in self.variables:
            variable.place.set(variable.initial)

    def managed(
        self, run: Callable[..., object], code: Code, load: Callable[..., None] | None = None
    ) -> Managed:
        """`run`, which calls `code`, as a body for `if_stmt` or `while_loop`."""
        variables = frozenset(each.place for each in self.variables)
        excluded = frozenset(map(self.place, self.site.excluded))
        functions = [code] if code in self.functions else self.functions
        return Managed(run, functions, variables, excluded, load)

    def _variable(self, name: str) -> Variable | None:
        place, site = self.place(name), self.site
        value = place.get()
        if name in site.assigned:
            live = tuple(name in each for each in site.live)
            return Variable(
                name, place, value, name in site.used and value is not Unset, True, live
            )
        # Other threads may be reading a variable that is not the function's own.
        if name in site.own and leaves(value):
            return Variable(name, place, value, True, False)
        return None


def cells(function: Any) -> dict[str, CellType]:
    """The cells of a function's free variables, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


class Tracer:
    """Traces the masked statements of one call of a rewritten function."""

    def __init__(self) -> None:
        self.open: list[tuple[State, bool]] = []  # Traced statements, and whether each is strict.
        self.holes: Holes = {}
        # False in lanes that have read what they never assigned. They must not loop for ever.
        self.sound = CellType(True)

    def state(self, site: Site, functions: Sequence[Callable[..., object]]) -> State:
        state = State(site, functions)
        if site.checked:
            place = Place(self.sound)
            state.variables.append(Variable("_tj_sound", place, place.get(), False, True))
        return state

    def missing(self, name: str, value: object) -> Mask:
        """The lanes in which the variable `name`, which now holds `value`, is unassigned."""
        partial_value, lanes = self.holes.get(name, (Unset, True))
        return value is Unset or (value is partial_value and lanes)

    def fail(self, lanes: Mask, error: Exception) -> None:
        """Defers `error` for these lanes, and takes them out of the loops around."""
        defer_error(lanes, error)
        if self.open:
            self.sound.cell_contents = lanes is not True and self.sound.cell_contents & ~lanes

    def split(self, state: State, mask: ArrayBase, arms: Sequence[Code], options: Options) -> Any:
        """Runs both arms and merges the variables. Returns the merged values of the arms."""
        inputs = [each for each in state.variables if each.is_input]
        outputs = [each for each in state.variables if each.is_output and any(each.live)]
        checked = [each for each in outputs if each.name in state.site.checked]
        holes, changed = self.holes, set()
        passed: dict[str, Any] = {x: y for x, y in options.items() if x not in _LOOP_OPTIONS}

        def run(side: int, *arguments: object) -> tuple[object, ...]:
            self._load(state, holes, inputs, arguments)
            before = [each.place.get() for each in outputs]
            value, values = self._attempt(state, arms[side], Unset), []
            for each, old in zip(outputs, before, strict=True):
                new = each.place.get() if each.live[side] else Unset
                if each.live[side] and new is not old:
                    changed.add(id(each))
                # What no lane has a new value for stays the same object, and is not merged.
                values.append(new if id(each) in changed or all(each.live) else Unset)
            missing = [each.live[side] and self._missing_from(each) for each in checked]
            state.restore()
            return value, *values, *missing

        def trace() -> list[Any]:
            with self._tracing(state, mask, options):
                value, *merged = if_stmt(
                    tuple(each.initial for each in inputs),
                    mask,
                    state.managed(partial(run, 0), arms[0]),
                    state.managed(partial(run, 1), arms[1]),
                    arg_labels=_labels(inputs),
                    rv_labels=("value", *_labels(outputs + checked)),
                    **passed,
                )
            return [value, *_keep_unchanged(outputs, merged, changed)]

        # Arms that are not the user's own have state that only they know of.
        is_plain = tuple(arms) == tuple(state.functions)
        default = JitFlag.SymbolicConditionals
        value, *merged = (
            self._memoised(trace, state, mask, options, default) if is_plain else trace()
        )
        self._finish(state, outputs, merged[: len(outputs)])
        self._note_unassigned(checked, merged[len(outputs) :])
        return value

    def repeat(self, state: State, more: Any, iteration: Code, options: Options) -> None:
        """Runs a loop for the lanes in `more`. Each `iteration` returns the next condition."""
        carried = [each for each in state.variables if each.live[0]]
        checked = [each for each in carried if each.is_output and each.name in state.site.checked]
        holes = self.holes
        changed: set[int] = set()

        def load(*arguments: Any) -> None:
            self._load(state, holes, carried, arguments[: len(carried)])
            self._note_unassigned(checked, arguments[len(carried) :])

        def step(*arguments: object) -> tuple[object, ...]:
            nonlocal more
            values = arguments[: len(carried)]
            load(*arguments)
            self.sound.cell_contents = True
            more = self._attempt(state, iteration, False)
            if (sound := self.sound.cell_contents) is not True:
                more = more & sound
            news = [each.place.get() for each in carried]
            kept = [old if new is Unset else new for old, new in zip(values, news, strict=True)]
            rows = zip(carried, values, kept, strict=True)
            changed.update(id(each) for each, old, new in rows if new is not old)
            missing = [self._missing_from(each) for each in checked]
            state.restore()
            return *kept, *missing

        if isinstance(sound := self.sound.cell_contents, ArrayBase) or not sound:
            more = more & sound
        initial = *(each.initial for each in carried), *map(self._missing_from, checked)
        first = more

        def trace() -> list[object]:
            nonlocal more
            more, labels = first, _labels(carried + checked)
            with self._tracing(state, more, options):
                body = state.managed(step, iteration, load)
                final = while_loop(initial, lambda *_: more, body, labels, **options)
            return _keep_unchanged(carried, final, changed)

        final = self._memoised(trace, state, first, options, JitFlag.SymbolicLoops)
        self._finish(state, carried, final[: len(carried)])
        self._note_unassigned(checked, final[len(carried) :])

    def _memoised(
        self,
        trace: Callable[[], list[Any]],
        state: State,
        mask: ArrayBase,
        options: Options,
        default: JitFlag,
    ) -> list[Any]:
        """`trace()`, or its remembered result if the statement was traced in this very state."""
        if self.open or self.holes or state.site.checked or self.sound.cell_contents is not True:
            return trace()
        if not is_symbolic(options.get("mode"), default):
            return trace()
        own = [Place(x).get() for name, x in state.cells.items() if name.startswith(GENERATED)]
        values = [each.initial for each in state.variables]
        return memoised(trace, state.functions, (mask, options, own, values))

    def _attempt(self, state: State, code: Code, otherwise: object) -> Any:
        """`code()`, or `otherwise` if it reads an unbound variable, whose error is deferred."""
        try:
            return code()
        except NameError as error:
            if error.name not in state.site.checked:
                raise
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            self.fail(True, unassigned(error.name, frame.f_code.co_filename, line))
            return otherwise

    @contextmanager
    def _tracing(self, state: State, mask: ArrayBase, options: Options) -> Iterator[None]:
        """Wraps the tracing of one statement, and restores the variables afterwards."""
        holes = self.holes
        self.open.append((state, options.get("strict", True)))
        try:
            with deferring_errors(mask):
                yield
        except Exception as error:
            if not state.site.is_in_try or isinstance(error, RuntimeError):
                raise
            # A handler for it would run for every lane, and without what the statement had done.
            raise RuntimeError(
                f"syntax(): {error!r} was raised under the mask at {state.site.where}, and cannot "
                "be caught for some lanes alone. Move the try inside, or test with an if."
            ) from error
        finally:
            self.open.pop()
            self.holes = holes
            state.restore()

    def _load(
        self, state: State, holes: Holes, variables: list[Variable], values: Sequence[object]
    ) -> None:
        """Goes back to the start of a statement, and puts `values` in its input `variables`."""
        state.restore()
        self.holes = dict(holes)
        for each, value in zip(variables, values, strict=True):
            each.place.set(value)
            if each.name in holes and holes[each.name][0] is each.initial:
                self.holes[each.name] = value, holes[each.name][1]

    def _finish(self, state: State, variables: list[Variable], values: Sequence[object]) -> None:
        """Assigns a statement's results to `variables`, and deletes those that are dead."""
        for each in state.variables:
            if not any(each.live):
                each.place.set(Unset)
                self.holes.pop(each.name, None)
        for each, value in zip(variables, values, strict=True):
            each.place.set(value)
        if not self.open:
            self.sound.cell_contents = True

    def _note_unassigned(self, variables: list[Variable], missing: Sequence[Mask]) -> None:
        for each, lanes in zip(variables, missing, strict=True):
            self.holes[each.name] = each.place.get(), lanes

    def _missing_from(self, variable: Variable) -> Mask:
        return self.missing(variable.name, variable.place.get())


def _keep_unchanged(
    variables: list[Variable], values: Sequence[object], changed: set[int]
) -> list[object]:
    """`values`, but with the original object for each variable that no lane has assigned."""
    pairs = zip(variables, values, strict=False)
    return [*[x if id(v) in changed else v.initial for v, x in pairs], *values[len(variables) :]]


def _labels(variables: list[Variable]) -> tuple[str, ...]:
    return tuple(each.label for each in variables)
