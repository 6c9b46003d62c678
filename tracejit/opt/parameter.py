"""What an optimiser keeps for each parameter, and how that is pickled.

A `Parameter` has lists with an entry for each flat array behind the user's array, so the update
rules never see nesting. A change is worked out in a `draft`, and takes effect in `commit`.

Pickles are dicts of plain values and arrays. Any change to what they store needs a new `VERSION`,
and a way to read the old ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import tracejit as tj
from tracejit._ops.flat import scopes
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, describe
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.gradients import map_stored
from tracejit._ops.flat.scopes import first_value
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays import pickling
from tracejit._typed.arrays.flat import FlatArray
from tracejit.ir.graph import Shape
from tracejit.opt import checks
from tracejit.opt.checks import Rate
from tracejit.runtime.context import EVERYTHING, NOTHING, thread
from tracejit.runtime.interrupts import completely
from tracejit.runtime.recorder import is_recording

VERSION = 1

T = TypeVar("T")
Trainable = ArrayBase | Shaped
Moments = tuple[FlatArray, ...]  # A rule's running averages for one flat array.
Count = FlatArray | int


class Layout(NamedTuple):
    """What must stay the same in an assignment for a parameter to keep its moments."""

    cls: type
    shape: Shape
    flats: list[tuple[type, int]]  # The class and the size of each flat array.


class LearningRate:
    """An immutable learning rate.

    A frozen function sees only the array that holds the rate, so a new rate neither compiles a
    kernel nor records the function again.
    """

    __slots__ = ("_array", "_value")

    def __init__(self, operation: str, name: str, value: object) -> None:
        self._value = checks.factor(operation, name, value)
        self._array: FlatArray | None = None
        tj.make_opaque(self._value)

    def store(self, like: FlatArray) -> None:
        """If the rate is a number, puts it in an array on the device of `like`."""
        if self._array is None and isinstance(self._value, float):
            self._array = tj.opaque(tj.float64_array_t(like), self._value)

    def get(self) -> Rate:
        """The rate as it was given, or in a frozen function, the array that holds it."""
        return self._array if self._array is not None and is_recording() else self._value

    def _snapshot_children(self) -> tuple[Rate]:
        return (self._value if self._array is None else self._array,)


def tracking_if(is_on: bool, function: Callable[..., T], *arguments: object) -> T:
    """Calls a function as if in `resume_grad()`, or else in `suspend_grad()`.

    A context manager would not do: Ctrl-C can strike as its `__exit__` begins.
    """
    before = thread.grad_mode
    try:
        thread.grad_mode = EVERYTHING if is_on else NOTHING
        return function(*arguments)
    finally:
        thread.grad_mode = before


def components(operation: str, key: str, value: Trainable) -> tuple[Trainable, list[FlatArray]]:
    """Checks a new parameter. It gives an untracked copy, and the flat arrays behind that."""
    is_array = isinstance(value, ArrayBase | Shaped)
    if is_array and not all(value.shape):
        raise SizeError(
            f"{operation}(): {key!r} has the shape {value.shape}, so there is nothing to optimise."
            " Leave it out."
        )
    own = tj.detach(tj.copy(value)) if is_array else value  # A view's copy has no other elements.
    arrays = leaves(own) if is_array else []
    if not arrays or not (tj.is_diff_v(arrays[0]) and tj.is_float_v(arrays[0])):
        raise OperandError(
            f"{operation}(): {key!r} is a {type(value).__module__}.{describe(value)}, which can "
            "have no gradient. Pass an array of floats from an `ad` module, such as "
            "tracejit.auto.ad.Float."
        )
    return own, arrays


def arranged(like: Trainable, arrays: Sequence[FlatArray]) -> Trainable:
    """An array with the structure of `like`, made of copies of the flat `arrays`."""
    remaining = iter(arrays)
    return map_stored(lambda _: next(remaining).__copy__(), like)


def layout_of(value: Trainable) -> Layout:
    return Layout(type(value), value.shape, [(type(x), len(x)) for x in leaves(value)])


def wide_type(array: FlatArray) -> type[FlatArray]:
    """The class that a step computes in. A small gradient's square would vanish in float16."""
    return tj.float32_array_t(array) if tj.is_half_v(array) else type(array)


def _identities(arrays: Sequence[FlatBase]) -> list[int]:
    return [id(first_value(x._node)) for x in arrays]


class Parameter:
    """One entry of an optimiser."""

    __slots__ = ("count", "inputs", "layout", "moments", "rate", "shown", "values")

    shown: Trainable  # The tracked array that the user is given.
    inputs: list[FlatArray]  # Its flat arrays. Gradients arrive here even if it has been changed.
    layout: Layout | None
    values: list[FlatArray]  # Untracked, and float32 if float16 is promoted.
    moments: list[Moments]  # Empty until the first step.
    count: Count  # Of steps. It becomes a `UInt32` once it is frozen, or masked on the device.
    rate: LearningRate | None  # None for the optimiser's default.

    def __init__(self) -> None:
        self.rate, self.layout = None, None
        self.inputs = []
        self.reset()

    def reset(self) -> None:
        self.moments, self.count = [], 0

    def draft(self) -> Parameter:
        """A shallow copy, in which to work out a change for `commit`."""
        draft = Parameter()
        draft._take(self)
        return draft

    def _take(self, other: Parameter) -> None:
        self.shown, self.inputs, self.layout = other.shown, other.inputs, other.layout
        self.values, self.moments, self.count = other.values, other.moments, other.count
        self.rate = other.rate

    def show(self, like: Trainable, arrays: Sequence[FlatArray]) -> None:
        """Makes new tracked `inputs` and `shown` from the values in the user's precision."""
        self.inputs = [array.__copy__() for array in arrays]
        tracking_if(True, tj.enable_grad, self.inputs)
        self.shown = arranged(like, self.inputs)

    @property
    def is_promoted(self) -> bool:
        """Whether the user's float16 is kept in float32."""
        return type(self.values[0]) is not type(self.inputs[0])

    def own_rate(self) -> Rate | None:
        return None if self.rate is None else self.rate.get()

    def was_changed(self) -> bool:
        """Whether the user has changed `shown` in place."""
        return _identities(leaves(self.shown)) != _identities(self.inputs)

    def gradients(self) -> list[FlatArray]:
        return [wide_type(x)(x.grad) for x in self.inputs]


def commit(parameters: dict[str, Parameter], drafts: dict[str, Parameter]) -> None:
    """Copies each draft into its parameter. Ctrl-C cannot leave that half done."""
    replaced = [x for key in drafts if key in parameters for x in parameters[key].inputs]

    def assign() -> None:
        for key, draft in drafts.items():
            parameters.setdefault(key, draft)._take(draft)
        tj.clear_grad(replaced)  # A pending gradient would keep the old value in memory.

    completely(assign)


class Stored(TypedDict):
    """A parameter in a pickle."""

    value: Trainable
    promoted: list[FlatArray] | None
    gradients: list[FlatArray] | None  # None for zeros.
    moments: list[Moments]
    count: Count
    rate: Rate | None


def versioned(**contents: object) -> dict[str, object]:
    return {"version": VERSION, **contents}


def check_version(name: str, state: dict[str, Any]) -> None:
    pickling.check_version(name, state.get("version"), VERSION)


def packed(parameter: Parameter) -> Stored:
    gradients = [x.grad for x in parameter.inputs]
    are_zero = all(x.state is tj.VarState.Literal and x[0] == 0 for x in gradients)
    return {
        "value": parameter.shown,  # Itself, so that what else holds it will hold the new one.
        "promoted": parameter.values if parameter.is_promoted else None,
        "gradients": None if are_zero else gradients,
        "moments": parameter.moments,
        "count": parameter.count,
        "rate": parameter.own_rate(),
    }


def unpacked(stored: Stored) -> Parameter:
    """The inverse of `packed`. The stored value itself becomes the array that the user is given."""
    if thread.scope is not None:
        with scopes.lifted():  # A deep copy made in a loop or a branch has the original's inputs.
            tj.disable_grad(stored["value"])
            return unpacked(stored)
    parameter, value = Parameter(), stored["value"]
    tj.make_opaque(stored)  # An array of one element may come back as a literal.
    parameter.values = stored["promoted"] or leaves(tj.detach(value))
    tracking_if(True, tj.enable_grad, value)
    parameter.shown, parameter.layout = value, layout_of(value)
    parameter.inputs = [array.__copy__() for array in leaves(value)]
    parameter.moments, parameter.count = stored["moments"], stored["count"]
    if stored["rate"] is not None:
        parameter.rate = LearningRate("pickle", "the rate", stored["rate"])
    if stored["gradients"] is not None:
        tracking_if(True, tj.set_grad, parameter.inputs, stored["gradients"])
    return parameter
