"""The update rules. Each turns gradients into directions, and `Optimizer` takes the step.

All are elementwise but Muon, which makes each matrix's direction nearly orthogonal.
"""

from __future__ import annotations

import functools
import math

import tracejit as tj
from tracejit._ops.flat.base import ArrayBase, Shaped, an_instance, describe, require_size
from tracejit._ops.flat.errors import OperandError
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.tensors.tensor import Tensor
from tracejit.ir.graph import Shape
from tracejit.opt.checks import Rate, SettingError, number
from tracejit.opt.optimizer import Optimizer, Params, Update, as_mapping
from tracejit.opt.parameter import Count, Moments, Trainable

# Muon's coefficients of x, x**3 and x**5. Applied to the singular values again and again,
# this polynomial soon takes all but the tiniest to between 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


def _average(old: FlatArray, sample: FlatArray, keep: float) -> FlatArray:
    """One step of an exponential moving average, which keeps the share `keep` of `old`."""
    return tj.fma(old, keep, sample * (1 - keep))


def _normalised(x: FlatArray, square: FlatArray, epsilon: float) -> FlatArray:
    """`x` over the root of its mean `square`. With no epsilon, 0 over 0 is taken as 0."""
    if epsilon * epsilon < tj.smallest(type(x)):
        return tj.select(square == 0, 0, x / (tj.sqrt(square) + epsilon))
    return x * tj.rsqrt(square + epsilon * epsilon)


class SGD(Optimizer):
    """Gradient descent. With `momentum`, it follows the velocity `v = momentum * v + g`.

    With `nesterov` too, it follows `g + momentum * v`.
    """

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)
        self.momentum, self.nesterov = number("SGD", "momentum", momentum), bool(nesterov)
        if nesterov and not momentum:
            raise SettingError("SGD(): nesterov is set, and momentum is 0. Pass one, such as 0.9.")

    def _moment_count(self) -> int:
        return 1 if self.momentum else 0

    def _propose(self, updates: list[Update]) -> None:
        for update in updates:
            update.directions = gradients = update.gradients
            if self.momentum:
                pairs = zip(update.moments, gradients, strict=True)
                update.directions = velocities = [tj.fma(v, self.momentum, g) for (v,), g in pairs]
                update.moments = [(v,) for v in velocities]
                if self.nesterov:
                    ahead = zip(velocities, gradients, strict=True)
                    update.directions = [tj.fma(v, self.momentum, g) for v, g in ahead]


class RMSProp(Optimizer):
    """Divides each gradient by its root mean square, of which each step keeps the share `alpha`."""

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        alpha: float = 0.99,
        epsilon: float = 1e-8,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)
        self.alpha = number("RMSProp", "alpha", alpha, below=1)
        self.epsilon = number("RMSProp", "epsilon", epsilon)

    def _moment_count(self) -> int:
        return 1

    def _propose(self, updates: list[Update]) -> None:
        for update in updates:
            moments: list[Moments] = []
            for (old,), g in zip(update.moments, update.gradients, strict=True):
                square = _average(old, g * g, self.alpha)
                moments.append((square,))
                update.directions.append(_normalised(g, square, self.epsilon))
            update.moments = moments


class Adam(Optimizer):
    """Follows the gradient's running mean over its root mean square, both corrected for bias.

    With `amsgrad`, an element's mean square is the largest that it has had. With `uniform`, all
    elements of a parameter take the largest among them, so a step keeps the mean's direction.
    """

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        mask_updates: bool = False,
        promote_fp16: bool = True,
        uniform: bool = False,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)
        self.beta_1 = number(describe(self), "beta_1", beta_1, below=1)
        self.beta_2 = number(describe(self), "beta_2", beta_2, below=1)
        self.epsilon = number(describe(self), "epsilon", epsilon)
        self.uniform, self.amsgrad = bool(uniform), bool(amsgrad)

    def _moment_count(self) -> int:
        return 3 if self.amsgrad else 2

    def _propose(self, updates: list[Update]) -> None:
        for update in updates:
            pairs = zip(update.moments, update.gradients, strict=True)
            update.moments = [self._moved(moments, g) for moments, g in pairs]
            squares = [moments[-1] for moments in update.moments]
            if self.uniform:
                squares = [functools.reduce(tj.maximum, map(tj.max, squares))] * len(squares)
            update.directions = [
                _normalised(moments[0], square, self.epsilon)
                for moments, square in zip(update.moments, squares, strict=True)
            ]
            update.gain = self._correction(update.count)

    def _moved(self, moments: Moments, gradient: FlatArray) -> Moments:
        mean = _average(moments[0], gradient, self.beta_1)
        square = _average(moments[1], gradient * gradient, self.beta_2)
        return (mean, square, *[tj.maximum(peak, square) for peak in moments[2:]])

    def _correction(self, count: Count) -> FlatArray | float:
        """The bias correction. It is in float64, since the powers start close to 1."""
        if isinstance(count, int):
            return math.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        steps = tj.float64_array_t(count)(count)
        return tj.sqrt(1 - self.beta_2**steps) / (1 - self.beta_1**steps)


class AdamW(Adam):
    """`Adam`, with each step also taking the share `lr * weight_decay` off the parameters."""

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        mask_updates: bool = False,
        promote_fp16: bool = True,
        uniform: bool = False,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(
            lr,
            params,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            mask_updates=mask_updates,
            promote_fp16=promote_fp16,
            uniform=uniform,
            amsgrad=amsgrad,
        )
        self.weight_decay = number("AdamW", "weight_decay", weight_decay)


def _is_matrix(value: object) -> bool:
    is_complex = getattr(getattr(value, "dtype", None), "kind", None) == "c"
    return isinstance(value, Shaped) and len(value.shape) == 2 and not is_complex


def _orthogonalised(matrices: Tensor, steps: int) -> Tensor:
    """The Newton-Schulz iteration, on a stack of matrices."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # The products are then of the shorter side.
    x = x / (tj.sqrt(tj.sum(x * x, axis=(1, 2), keepdims=True)) + _LEAST_NORM)
    for _ in range(steps):
        gram = tj.matmul(x, x, Bt=True)
        x = _LINEAR * x + (_CUBIC * gram + _QUINTIC * (gram @ gram)) @ x
    return x.mT if is_tall else x


class Muon(Optimizer):
    """For a network's weight matrices: tensors of two axes.

    It follows the gradient's running mean, with all its singular values brought close to 1 by
    `ns_steps` iterations. `update` passes over other arrays, which are left to another optimiser.
    """

    def __init__(
        self,
        lr: Rate,
        params: Params | None = None,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        weight_decay: float = 0.0,
        mask_updates: bool = False,
        promote_fp16: bool = True,
    ) -> None:
        super().__init__(lr, params, mask_updates=mask_updates, promote_fp16=promote_fp16)
        self.momentum, self.nesterov = number("Muon", "momentum", momentum, below=1), bool(nesterov)
        self.ns_steps = require_size("Muon", "ns_steps", ns_steps)
        self.weight_decay = number("Muon", "weight_decay", weight_decay)

    def update(self, params: Params | None = None, **args: Trainable) -> None:  # type: ignore[override]
        given = {**as_mapping("update", params), **args}
        super().update(
            {
                key: value
                for key, value in given.items()
                if _is_matrix(value) or key in self or not isinstance(value, ArrayBase | Shaped)
            }
        )

    def _check(self, key: str, value: Trainable) -> None:
        if not _is_matrix(value):
            raise OperandError(
                f"Muon(): {key!r} is {an_instance(value)} of shape {value.shape}, and not a real "
                "tensor of two axes. Give it to another optimiser, such as AdamW."
            )

    def _moment_count(self) -> int:
        return 1

    def _propose(self, updates: list[Update]) -> None:
        alike: dict[tuple[type, Shape], list[Update]] = {}  # A group shares its matrix products.
        for update in updates:
            [(old,)], [gradient] = update.moments, update.gradients
            mean = _average(old, gradient, self.momentum)
            update.moments = [(mean,)]
            update.directions = [_average(mean, gradient, self.momentum) if self.nesterov else mean]
            alike.setdefault((type(mean), update.parameter.shown.shape), []).append(update)
        for (cls, (rows, columns)), group in alike.items():
            flat = tj.concat([update.directions[0] for update in group])
            stack = tj.tensor_t(cls)(flat, shape=(len(group), rows, columns))
            for update, matrix in zip(group, _orthogonalised(stack, self.ns_steps), strict=True):
                update.directions = [matrix.array]
                update.gain = math.sqrt(max(rows / columns, 1))
