"""The mapping, the learning rates, and the part of a step that all rules share.

A step traces every parameter's update and evaluates them together, so that it fuses with the
pending gradients into one kernel for each size. Like an assignment, it is worked out in drafts of
the parameters, which are committed together once that has succeeded.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import tracejit as tj
from tracejit._ops.flat import arguments
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, an_instance, describe
from tracejit._ops.flat.convert import argument
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays.flat import FlatArray
from tracejit.opt import checks
from tracejit.opt.checks import Rate
from tracejit.opt.parameter import (
    Count,
    LearningRate,
    Moments,
    Parameter,
    Trainable,
    arranged,
    check_version,
    commit,
    components,
    layout_of,
    packed,
    tracking_if,
    unpacked,
    versioned,
    wide_type,
)
from tracejit.runtime.interrupts import completely

T = TypeVar("T")
Params = Mapping[str, Trainable] | Iterable[tuple[str, Trainable]]

_TRANSIENT = ("_parameters", "_rate", "_is_deferred")  # Not pickled as attributes.


class State(NamedTuple):
    """A copy of what an optimiser keeps for one parameter."""

    value: Any
    promoted: bool
    learning_rate: Any  # None if it has the default.
    moments: tuple[Any, ...]  # The number of steps, and then the rule's running averages.


@dataclass(slots=True)
class Update:
    """One parameter's step. A rule advances `moments`, and fills in `directions` and `gain`."""

    key: str
    parameter: Parameter
    gradients: list[FlatArray]
    moments: list[Moments]
    count: Count  # This step included.
    directions: list[FlatArray]
    gain: FlatArray | float = 1.0  # A factor of all the directions.


def _is_key(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


class Optimizer(MutableMapping[str, Any]):
    """A mapping that owns copies of its parameters, and tracks their derivatives.

    Read `opt[name]`, compute a loss, call `backward` on it, and then `opt.step()`.

    With `mask_updates`, an element whose gradient is zero keeps its value and its moments. With
    `promote_fp16`, a float16 parameter is kept in float32, so that small steps add up.
    """

    weight_decay = 0.0

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        self._rate = LearningRate(describe(self), "lr", lr)
        self.mask_updates, self.promote_fp16 = bool(mask_updates), bool(promote_fp16)
        self._is_deferred = False  # The last step has left its evaluation to the caller.
        self._parameters: dict[str, Parameter] = {}
        for key, value in as_mapping(describe(self), params).items():
            self[key] = value

    # What a rule defines.

    def _moment_count(self) -> int:
        """How many running averages the rule keeps for each element."""
        return 0

    def _propose(self, updates: list[Update]) -> None:
        """Works out each update's moments and directions from its gradients."""
        raise NotImplementedError(
            f"step(): {describe(self)} has no update rule. Use SGD, RMSProp, Adam, AdamW or Muon."
        )

    def _check(self, key: str, value: Trainable) -> None:
        """Raises if the rule cannot take this parameter."""

    # The mapping.

    __eq__, __hash__ = object.__eq__, object.__hash__  # A `Mapping` would compare the arrays.

    def __len__(self) -> int:
        return len(self._parameters)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __contains__(self, key: object, /) -> bool:
        return _is_key(key) and key in self._parameters

    def __getitem__(self, key: str, /) -> Any:
        """The tracked value. A step replaces it, so read it again after each."""
        return self._current("__getitem__", key).shown

    def __setitem__(self, key: str, value: Trainable, /) -> None:
        """Stores a copy, with no gradient. The moments stay, unless the shape or type changes."""
        draft = self._assigned(key, *self._checked(key, value))
        commit(self._parameters, {key: draft})

    def __delitem__(self, key: str, /) -> None:
        self._find("__delitem__", key)
        del self._parameters[key]

    def update(self, params: Params | None = None, **args: Trainable) -> None:  # type: ignore[override]
        """Assigns several parameters, or none if one of them is refused."""
        given = {**as_mapping("update", params), **args}
        checked = {key: self._checked(key, value) for key, value in given.items()}
        commit(self._parameters, {key: self._assigned(key, *x) for key, x in checked.items()})

    def _find(self, operation: str, key: str) -> Parameter:
        if key not in self:
            raise KeyError(
                f"{operation}(): there is no parameter {arguments.shown(key)}, only {list(self)}."
            )
        return self._parameters[key]

    def _current(self, operation: str, key: str) -> Parameter:
        """The parameter, after taking any change that the user made in place as an assignment."""
        parameter = self._find(operation, key)
        if parameter.was_changed():
            self[key] = parameter.shown
        return parameter

    def _checked(self, key: str, value: Trainable) -> tuple[Trainable, list[FlatArray]]:
        if not _is_key(key):
            raise OperandError(f"{describe(self)}(): {an_instance(key)} is no name. Use a string.")
        result = components(describe(self), key, value)
        self._check(key, value)
        return result

    def _assigned(self, key: str, value: Trainable, arrays: list[FlatArray]) -> Parameter:
        """A draft of the parameter with a new `value`, whose flat arrays are `arrays`."""
        parameter = self._parameters[key].draft() if key in self._parameters else Parameter()
        layout = layout_of(value)
        values = [x.__copy__() for x in arrays]
        if self.promote_fp16 and tj.is_half_v(arrays[0]):
            values = [wide_type(x)(x) for x in arrays]
            if layout == parameter.layout:
                # Or clipping after each step would round all the small ones away.
                pairs = zip(arrays, parameter.values, strict=True)
                values = [tj.select(x == type(x)(old), old, x) for x, old in pairs]
        # Left lazy, it would become part of the user's kernels, and have them compiled again.
        if self._is_deferred and layout == parameter.layout:
            tj.schedule(values, arrays)
        else:
            tj.make_opaque(values, arrays)
        if layout != parameter.layout:
            parameter.reset()
        parameter.values, parameter.layout = values, layout
        parameter.show(value, arrays)
        return parameter

    # Settings and state.

    @property
    def lr(self) -> Any:
        """The default learning rate: a float, or an array of the class that it was given in."""
        return self._rate.get()

    @lr.setter
    def lr(self, value: Rate) -> None:
        self._rate = LearningRate(describe(self), "lr", value)

    def learning_rate(self, key: str | None = None) -> Any:
        """The default rate, or with `key`, that parameter's own rate. That is None if unset."""
        return self.lr if key is None else self._find("learning_rate", key).own_rate()

    def set_learning_rate(
        self, value: Rate | Mapping[str, Rate | None] | None = None, /, **kwargs: Rate | None
    ) -> None:
        """Sets the default rate, or the named parameters' own rates. None unsets such a rate."""
        operation, default = "set_learning_rate", self._rate
        if isinstance(value, Mapping):
            kwargs = {**value, **kwargs}
        elif value is not None:
            default = LearningRate(operation, "the rate", value)
        changes = [
            (
                self._find(operation, key),
                rate if rate is None else LearningRate(operation, key, rate),
            )
            for key, rate in kwargs.items()
        ]

        def assign() -> None:
            self._rate = default
            for parameter, rate in changes:
                parameter.rate = rate

        completely(assign)

    def reset(self, key: str | None = None) -> None:
        """Forgets the moments and the number of steps, of one parameter or of all."""
        parameters = [self._find("reset", name) for name in (self if key is None else [key])]

        def forget() -> None:
            for parameter in parameters:
                parameter.reset()

        completely(forget)

    @property
    def state(self) -> dict[str, State]:
        """A copy of what is kept for each parameter."""
        return {key: self._state(self._current("state", key)) for key in self}

    def _state(self, parameter: Parameter) -> State:
        whole = functools.partial(arranged, parameter.shown)
        averages = map(whole, zip(*self._moments(parameter), strict=True))
        moments = (tj.copy(parameter.count), *averages)
        return State(whole(parameter.values), parameter.is_promoted, parameter.own_rate(), moments)

    def _moments(self, parameter: Parameter) -> list[Moments]:
        """The moments. New ones are zeros in memory, so that one kernel serves all steps."""
        count = self._moment_count()
        if not parameter.moments:
            parameter.moments = [() for _ in parameter.values]
        return [
            (*have[:count], *[tj.opaque(wide_type(x), 0, len(x)) for _ in range(len(have), count)])
            for x, have in zip(parameter.values, parameter.moments, strict=True)
        ]

    def _prepare_for_freezing(self) -> None:
        """Turns the rate and the step count into arrays, or each step would be recorded anew."""
        for parameter in self._parameters.values():
            like = parameter.values[0]
            (parameter.rate or self._rate).store(like)
            if type(parameter.count) is int:
                parameter.moments = self._moments(parameter)
                parameter.count = tj.opaque(tj.uint32_array_t(like), parameter.count)

    def __repr__(self) -> str:
        public = {"lr": self.lr} | {k: v for k, v in vars(self).items() if not k.startswith("_")}
        settings = "".join(f", {name}={value!r}" for name, value in public.items())
        shapes = {key: parameter.shown.shape for key, parameter in self._parameters.items()}
        return f"<{describe(self)} of {shapes}{settings}>"

    def __copy__(self) -> Self:
        """The copy has parameters of its own, since two optimisers cannot share one."""
        twin, state = object.__new__(type(self)), Optimizer.__getstate__(self)
        Optimizer.__setstate__(twin, state | {"parameters": copy.deepcopy(state["parameters"])})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        parameters = {key: packed(self._current("pickle", key)) for key in self}
        attributes = {"lr": self.lr} | {k: v for k, v in vars(self).items() if k not in _TRANSIENT}
        return versioned(attributes=attributes, parameters=parameters)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(describe(self), state)
        vars(self).update(state["attributes"], _is_deferred=False)
        self.lr = vars(self).pop("lr")
        self._parameters = {key: unpacked(x) for key, x in state["parameters"].items()}

    # A step.

    def step(
        self,
        *,
        eval: bool = True,
        grad_scale: Rate | None = None,
        active: ArrayBase | Shaped | bool | None = None,
    ) -> None:
        """Moves each parameter against its gradient, and clears that.

        The gradients are first multiplied by `grad_scale`. If `active`, a mask of one element, is
        false, they are only cleared. With `eval=False` the step is only scheduled, so that
        assignments, such as a clip, can share its kernel. If it raises, as on Ctrl-C, either every
        parameter has taken the step, or none has and each keeps its gradient.
        """
        scale = None if grad_scale is None else checks.factor("step", "grad_scale", grad_scale)
        mask = True if active is None else checks.single_mask("step", active)
        drafts = tracking_if(False, self._stepped, scale, mask, eval)
        self._is_deferred = not eval
        commit(self._parameters, drafts)

    def _stepped(
        self, scale: Rate | None, active: FlatBase | bool, eval: bool
    ) -> dict[str, Parameter]:
        """Drafts of all the parameters, after a step."""
        updates = [self._begin(key, scale) for key in self]
        self._propose(updates)
        results = [self._apply(update, active) for update in updates]
        pending = [
            (*arrays, x.moments, x.count) for x, arrays in zip(updates, results, strict=True)
        ]
        (tj.eval if eval else tj.schedule)(pending)
        drafts = {}
        for update, (values, shown) in zip(updates, results, strict=True):
            drafts[update.key] = draft = update.parameter.draft()
            draft.values, draft.moments, draft.count = values, update.moments, update.count
            draft.show(draft.shown, shown)
        return drafts

    def _gradients(self, key: str) -> list[FlatArray]:
        """A parameter's gradients. They survive a change in place that keeps its layout."""
        parameter = self._parameters[key]
        if parameter.was_changed():
            draft = self._assigned(key, *self._checked(key, parameter.shown))
            if draft.layout == parameter.layout:
                tracking_if(True, tj.set_grad, draft.inputs, parameter.gradients())
            commit(self._parameters, {key: draft})
        return parameter.gradients()

    def _begin(self, key: str, scale: Rate | None) -> Update:
        parameter = self._parameters[key]
        gradients = self._gradients(key)
        if scale is not None:
            scales = _spread(key, "grad_scale", scale, gradients)
            gradients = [x * by for x, by in zip(gradients, scales, strict=True)]
        parameter.moments = self._moments(parameter)
        return Update(key, parameter, gradients, parameter.moments, parameter.count + 1, [])

    def _apply(
        self, update: Update, active: FlatBase | bool
    ) -> tuple[list[FlatArray], list[FlatArray]]:
        """The new values, in the stored precision and in the user's.

        It also takes back the update's moments and count where the step is masked.
        """
        parameter, values, moments = update.parameter, [], []
        rate = (parameter.rate or self._rate).get()
        rates = _spread(update.key, "the learning rate", rate, update.gradients)
        gains = _spread(update.key, "the gain", update.gain, update.gradients)
        for i, old in enumerate(parameter.values):
            new = start = wide_type(old)(old)
            if self.weight_decay:
                new = tj.fma(start, -rates[i] * self.weight_decay, start)
            new = tj.fma(update.directions[i], -rates[i] * gains[i], new)
            moved = update.moments[i]
            if self.mask_updates or active is not True:
                taken = (update.gradients[i] != 0) & active if self.mask_updates else active
                new, moved = tj.select(taken, (new, moved), (start, parameter.moments[i]))
            values.append(type(old)(new))
            moments.append(moved)
        update.moments = moments
        if active is not True:
            counter = int if isinstance(active, bool) else tj.uint32_array_t(parameter.values[0])
            count = parameter.count
            if isinstance(count, int) and counter is not int:
                count = tj.opaque(counter, count)
            update.count = count + counter(active)
        return values, [type(x)(value) for x, value in zip(parameter.inputs, values, strict=True)]


def as_mapping(
    operation: str, params: Mapping[str, T] | Iterable[tuple[str, T]] | None
) -> dict[str, T]:
    try:
        return {} if params is None else dict(params)
    except (TypeError, ValueError):
        raise OperandError(
            f"{operation}(): the parameters are {an_instance(params)}. Pass a mapping from names "
            "to arrays, as in {'x': x}."
        ) from None


def _spread(key: str, name: str, factor: Any, arrays: list[FlatArray]) -> list[FlatArray]:
    """A factor for each of the flat `arrays`, in their type. It is never compiled in."""
    cls = type(arrays[0])
    if not leaves(factor):
        return [argument(cls, float(factor))] * len(arrays)
    found = [cls(x) for x in leaves(factor)]
    found *= len(arrays) if len(found) == 1 else 1
    if len(found) != len(arrays) or any(
        len(x) not in (1, len(array)) for x, array in zip(found, arrays, strict=True)
    ):
        raise SizeError(
            f"step(): {name} has the shape {factor.shape}, which does not suit {key!r}. Pass one "
            "value, or one for each component or element."
        )
    return found
