"""What an optimiser keeps for one name.

Every list has an entry for each flat array behind the parameter, so the rules never see nesting.

A learning rate. Changing it neither compiles a kernel nor records a frozen function again.

The format of pickles: a dict of plain values and arrays, with a version.

Any change to what is stored needs a new version, and a way to read the old ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tracejit as tj
from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, describe
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.gradients import map_stored
from tracejit._ops.flat.scopes import first_value
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays import pickling
from tracejit.opt import checks
from tracejit.runtime.interrupts import completely
from tracejit.runtime.recorder import is_recording


class LearningRate:
    """Its value never changes. A frozen function sees only the array that holds it."""

    __slots__ = ("_array", "_value")

    def __init__(self, operation: str, name: str, value: Any) -> None:
        self._value = checks.factor(operation, name, value)
        self._array = None
        tj.make_opaque(self._value)

    def store(self, like: Any) -> None:
        """Puts a number on the device of that array."""
        if self._array is None and isinstance(self._value, float):
            self._array = tj.opaque(tj.float64_array_t(like), self._value)

    def get(self) -> Any:
        return self._array if self._array is not None and is_recording() else self._value

    def _surveyed(self) -> tuple[Any, ...]:
        return (self._value if self._array is None else self._array,)


T = TypeVar("T")


def tracking_if(is_on: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function as if in `resume_grad()`, or else in `suspend_grad()`.

    A context manager would not do: Ctrl-C can strike as its `__exit__` begins.
    """
    before = tracking.thread.grad_mode
    try:
        tracking.thread.grad_mode = tracking.EVERYTHING if is_on else tracking.NOTHING
        return function(*arguments)
    finally:
        tracking.thread.grad_mode = before


def components(operation: str, key: Any, value: Any) -> tuple[Any, list[Any]]:
    """An untracked copy of a parameter, and the flat arrays behind it."""
    is_array = isinstance(value, ArrayBase | Shaped)
    if is_array and not all(value.shape):
        raise SizeError(
            f"{operation}(): {key!r} has the shape {value.shape}, so there is nothing to optimise."
            " Leave it out."
        )
    own = tj.detach(tj.copy(value)) if is_array else None  # A copy of a view has no other elements.
    arrays = leaves(own)
    if not arrays or not (tj.is_diff_v(arrays[0]) and tj.is_float_v(arrays[0])):
        raise OperandError(
            f"{operation}(): {key!r} is a {type(value).__module__}.{describe(value)}, which can "
            "have no gradient. Pass an array of floats from an `ad` module, such as "
            "tracejit.auto.ad.Float."
        )
    return own, arrays


def arranged(like: Any, arrays: Sequence[Any]) -> Any:
    """An array of the structure of `like`, made of copies of flat ones."""
    remaining = iter(arrays)
    return map_stored(lambda _: next(remaining).__copy__(), like)


def layout_of(value: Any) -> Any:
    """Moments are only kept for a new value of the same layout."""
    return type(value), value.shape, [(type(x), len(x)) for x in leaves(value)]


def wide_type(array: object) -> Any:
    """What a step computes in. The square of a small gradient would vanish in float16."""
    return tj.float32_array_t(array) if tj.is_half_v(array) else type(array)


def _identities(arrays: list[FlatBase]) -> list[int]:
    return [id(first_value(x._node)) for x in arrays]


class Parameter:
    __slots__ = ("count", "inputs", "layout", "moments", "rate", "shown", "values")

    shown: Any  # What the user is given.
    inputs: list[Any]  # What that was made of. Gradients arrive here even if it has been changed.
    layout: Any
    values: list[Any]  # Untracked, and float32 if float16 is promoted.
    moments: list[tuple[Any, ...]]  # Empty until the first step.
    count: Any  # Of steps: an int, or a `UInt32` once it has been frozen, or masked on the device.
    rate: LearningRate | None  # None for the optimiser's.

    def __init__(self) -> None:
        self.rate = self.layout = None
        self.inputs = []
        self.reset()

    def reset(self) -> None:
        self.moments, self.count = [], 0

    def draft(self) -> Parameter:
        """One with the same contents, in which to work out a change for `commit`."""
        draft = Parameter()
        draft._take(self)
        return draft

    def _take(self, other: Parameter) -> None:
        self.shown, self.inputs, self.layout = other.shown, other.inputs, other.layout
        self.values, self.moments, self.count = other.values, other.moments, other.count
        self.rate = other.rate

    def show(self, like: Any, arrays: Sequence[Any]) -> None:
        """Makes new inputs. `arrays` are the values, in the user's precision."""
        self.inputs = [array.__copy__() for array in arrays]
        tracking_if(True, tj.enable_grad, self.inputs)
        self.shown = arranged(like, self.inputs)

    def own_rate(self) -> Any:
        return None if self.rate is None else self.rate.get()

    def was_changed(self) -> bool:
        """Whether the user has changed `shown` in place."""
        return _identities(leaves(self.shown)) != _identities(self.inputs)

    def gradients(self) -> list[Any]:
        return [wide_type(x)(x.grad) for x in self.inputs]


def commit(parameters: dict[str, Parameter], drafts: dict[str, Parameter]) -> None:
    """Gives the parameters the contents of drafts with new inputs: all of them, even on Ctrl-C."""
    replaced = [x for key in drafts if key in parameters for x in parameters[key].inputs]

    def assign() -> None:
        for key, draft in drafts.items():
            parameters.setdefault(key, draft)._take(draft)
        tj.clear_grad(replaced)  # A pending gradient would keep the old value in memory.

    completely(assign)


VERSION = 1


def versioned(**contents: Any) -> dict[str, Any]:
    return {"version": VERSION, **contents}


def check_version(name: str, state: dict[str, Any]) -> None:
    pickling.check_version(name, state.get("version"), VERSION)


def packed(parameter: Parameter) -> dict[str, Any]:
    is_promoted = type(parameter.values[0]) is not type(parameter.inputs[0])
    gradients = [x.grad for x in parameter.inputs]
    are_zero = all(x.state is tj.VarState.Literal and x[0] == 0 for x in gradients)
    return {
        "value": parameter.shown,  # Itself, so that what else holds it will hold the new one.
        "promoted": parameter.values if is_promoted else None,
        "gradients": None if are_zero else gradients,
        "moments": parameter.moments,
        "count": parameter.count,
        "rate": parameter.own_rate(),
    }


def unpacked(stored: dict[str, Any]) -> Parameter:
    """It takes the stored value over, as the array that the user is given."""
    if scopes.thread.scope is not None:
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
