"""Scales a loss so that its gradients fit in float16. The host never waits for the device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import tracejit as tj
from tracejit._ops.flat.base import ArrayBase, Shaped, an_instance, require_size
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.gradients import map_stored
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays.flat import FlatArray
from tracejit.opt.checks import number
from tracejit.opt.optimizer import Optimizer
from tracejit.opt.parameter import check_version, versioned, wide_type

_LIMIT = 2.0**64  # A scale of zero or infinity would stay so for ever.


class GradScaler:
    """Call `backward(scaler.scale(loss))`, and then `scaler.step(opt)` in place of `opt.step()`.

    A step with a gradient that is not finite is skipped, and multiplies the scale by
    `backoff_factor`. After `growth_interval` good steps in a row, each further one multiplies it
    by `growth_factor`. With `debug`, each change is printed, which waits for the device.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        debug: bool = False,
    ) -> None:
        name = "GradScaler"
        # These two become arrays at first use, when the device is known.
        self.scale_factor: Any = number(name, "init_scale", init_scale, 1 / _LIMIT, _LIMIT)
        self._good_steps: FlatArray | int = 0
        self.growth_factor = number(name, "growth_factor", growth_factor, 1)
        self.backoff_factor = number(name, "backoff_factor", backoff_factor, below=1)
        self.growth_interval = require_size(name, "growth_interval", growth_interval)
        self.debug = bool(debug)
        # The scale of the last loss, which still holds for a second optimiser's step.
        self._applied: FlatArray | None = None

    def _factor(self, like: FlatArray) -> FlatArray:
        """The scale, after moving the scaler's state to the device of `like`."""
        single, counter = tj.float32_array_t(like), tj.uint64_array_t(like)
        state = single(self.scale_factor), counter(self._good_steps)
        self.scale_factor, self._good_steps = state
        if any(x.state is tj.VarState.Literal for x in state):
            tj.make_opaque(state)
        return self.scale_factor

    def _scaled(
        self, operation: str, arg: Any, combine: Callable[[FlatArray, FlatArray], FlatArray]
    ) -> Any:
        arrays = leaves(arg) if isinstance(arg, ArrayBase | Shaped) else []
        if not arrays or not tj.is_float_v(arrays[0]):
            raise OperandError(f"{operation}(): got {an_instance(arg)}. Pass an array of floats.")
        factor = wide_type(arrays[0])(self._factor(arrays[0]))
        if tj.is_half_v(arrays[0]):
            is_typed = isinstance(arg, ArrayBase)
            arg = tj.float32_array_t(arg)(arg) if is_typed else arg.astype("float32")
        return map_stored(lambda x: combine(x, factor), arg)

    def scale(self, arg: ArrayBase | Shaped, /) -> Any:
        """`arg` times the scale. Float16 becomes float32, which has room for it."""
        result = self._scaled("scale", arg, operator.mul)
        self._applied = self.scale_factor
        return result

    def unscale(self, arg: ArrayBase | Shaped, /) -> Any:
        """`arg` over the scale. `step` does this for the gradients."""
        return self._scaled("unscale", arg, operator.truediv)

    def step(self, opt: Optimizer, **kwargs: Any) -> None:
        """Steps `opt` with the unscaled gradients, and adapts the scale. It passes `kwargs` on."""
        if not isinstance(opt, Optimizer):
            raise OperandError(f"step(): got {an_instance(opt)}. Pass an optimiser, such as Adam.")
        gradients = [gradient for key in opt for gradient in opt._gradients(key)]
        if not gradients:
            return
        old = self._factor(gradients[0])
        finite = functools.reduce(operator.and_, [tj.all(tj.isfinite(x)) for x in gradients])
        growth = tj.select(self._good_steps >= self.growth_interval, self.growth_factor, 1.0)
        new = tj.clip(old * tj.select(finite, growth, self.backoff_factor), 1 / _LIMIT, _LIMIT)
        good_steps = tj.select(finite, self._good_steps + 1, 0)
        undo = 1 / (old if self._applied is None else self._applied)
        if (further := kwargs.pop("grad_scale", None)) is not None:
            undo = undo * further
        if (active := kwargs.pop("active", None)) is not None:
            finite = finite & active
        tj.schedule(new, good_steps)
        first = opt._parameters[next(iter(opt))]
        count = first.count
        try:
            opt.step(grad_scale=undo, active=finite, **kwargs)
            self.scale_factor, self._good_steps = new, good_steps
        except BaseException:
            if first.count is not count:  # Ctrl-C came too late to stop the step.
                self.scale_factor, self._good_steps = new, good_steps
            raise
        if self.debug and new.item() != old.item():
            print(f"GradScaler: the scale went from {old.item():g} to {new.item():g}.")

    def __getstate__(self) -> dict[str, object]:
        return versioned(attributes=dict(vars(self)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("GradScaler", state)
        vars(self).update(state["attributes"])
