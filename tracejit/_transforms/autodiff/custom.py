"""Operations whose derivatives users write: `CustomOp`.

`difference` is for rules that run a function again, and must check that it gave the same value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tracejit._ops.flat import escapes, scopes, tracking
from tracejit._ops.flat.arguments import bound_arguments, shown
from tracejit._ops.flat.base import FlatBase, an_instance, rebind, wrap
from tracejit._ops.flat.custom_derivatives import Refusal, Rule, with_rule
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.gradients import derivatives, detached, map_stored, matched
from tracejit._ops.flat.traits import diff_array_t
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._transforms.autodiff.factors import total
from tracejit._transforms.autodiff.state import detach
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import UNDEFINED, Node, make_node
from tracejit.runtime.context import thread


class CustomOp:
    """Derive from it, write `eval` and one or both of `forward` and `backward`, and use `custom`.

    `eval` gets its arguments detached, and may keep arrays in attributes for the other two.
    """

    @cached_property
    def _call(self) -> _Call:
        """While `eval`, `forward` or `backward` runs, an attribute hides this."""
        raise RuntimeError(
            f"{self.name()}: its gradients, inputs and outputs can only be reached from eval(), "
            "forward() and backward(). Start it with custom()."
        )

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        raise self._missing("eval")

    def forward(self) -> None:
        """Reads `grad_in`, and calls `set_grad_out`."""
        raise self._missing("forward")

    def backward(self) -> None:
        """Reads `grad_out`, and calls `set_grad_in`."""
        raise self._missing("backward")

    def name(self) -> str:
        """What errors call it."""
        return type(self).__name__

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name()} has no {method}(). Add that method to the class."
        )

    def grad_in(self, name: str | int, /) -> Any:
        """The tangent of an argument of `eval`. An integer is a place among its `*args`."""
        return self._call.read(self._call.argument("grad_in", name))

    def set_grad_in(self, name: str | int, value: PyTree, /) -> None:
        """Adds to the cotangent of an argument."""
        self._call.write("set_grad_in", self._call.argument("set_grad_in", name), value)

    def grad_out(self) -> Any:
        """The cotangent of the result."""
        return self._call.read(self._call.result)

    def set_grad_out(self, value: PyTree, /) -> None:
        """Adds to the tangent of the result."""
        self._call.write("set_grad_out", self._call.result, value)

    def add_input(self, arg: PyTree, /) -> None:
        """In `eval`: the result depends on these too. Use `grad` and `accum_grad` on them."""
        self._call.other_inputs += leaves(arg)

    def add_output(self, arg: PyTree, /) -> None:
        """In `eval`: these arrays are results too. Use `accum_grad` and `grad` on them."""
        self._call.other_outputs += leaves(arg)


def _skeleton(tree: Any) -> Any:
    """A copy with the same types and sizes, which keeps no values alive."""

    def blank(x: FlatBase) -> FlatBase:
        return wrap(type(x), make_node(UNDEFINED, x._dtype, x.shape, (), bytes(x._dtype.size)))

    return map_stored(blank, tree)


class _Call(Rule):
    """The rule of one call of a `CustomOp`.

    Its inputs are the arguments' arrays and then those from `add_input`. Likewise for its outputs.
    """

    def __init__(self, op: CustomOp, arguments: dict[str, Any]) -> None:
        self._op, self._arguments = op, _skeleton(arguments)
        self._grad_mode = thread.grad_mode
        self.other_inputs: list[FlatBase] = []
        self.other_outputs: list[FlatBase] = []
        self.kept: list[FlatBase] = []  # Arrays in its attributes that belong to a symbolic body.
        self.result: PyTree = None
        self._derivatives: dict[int, FlatBase | None] = {}  # By the ids of the skeletons' arrays.

    def argument(self, operation: str, name: str | int) -> PyTree:
        try:
            if isinstance(name, int):
                return next(x for x in self._arguments.values() if isinstance(x, tuple))[name]
            return self._arguments[name]
        except (LookupError, StopIteration, TypeError):
            raise OperandError(
                f"{operation}(): the eval() of {self._op.name()} has no argument {shown(name)}. "
                f"Name one of {list(self._arguments)}."
            ) from None

    def read(self, skeleton: PyTree) -> PyTree:
        return derivatives(skeleton, lambda x: self._derivatives.get(id(x)))

    def write(self, operation: str, skeleton: PyTree, value: PyTree) -> None:
        for array, part in matched(operation, skeleton, value):
            if 1 not in (array._size, part._size) and array._size != part._size:
                raise OperandError(
                    f"{operation}(): an array of size {array._size} cannot have a derivative of "
                    f"size {part._size}. Pass one of its own size, or of size 1."
                )
            self._derivatives[id(array)] = total((self._derivatives.get(id(array)), detached(part)))

    @contextmanager
    def _running(
        self, saved: list[FlatBase], shown: list[FlatBase], gradients: list[FlatBase | None]
    ) -> Iterator[None]:
        """A callback's block: its arrays have their `saved` values, the `shown` gradients."""
        arrays = [*self.other_inputs, *self.kept]
        nodes: list[Node] = [x._node for x in arrays]
        for array, value in zip(arrays, saved[len(saved) - len(arrays) :], strict=True):
            array._node = value._node
        entries = [x._node.entry and tracking.origin(x._node.entry) for x in shown]
        before = [entry and entry.grad for entry in entries]
        for entry, gradient in zip(entries, gradients, strict=True):
            if entry is not None:
                entry.grad = gradient
        self._op._call = self
        try:
            with tracking.in_grad_mode(self._grad_mode), escapes.excused():  # See `_taken`.
                yield
        finally:
            del self._op._call
            for entry, old in zip(entries, before, strict=True):
                if entry is not None:
                    entry.grad = old
            for array, node in zip(arrays, nodes, strict=True):
                array._node = node

    def _give(self, skeletons: PyTree, values: Sequence[FlatBase | None]) -> list[FlatBase | None]:
        """Starts a callback with the derivatives of the skeletons, and returns the rest."""
        arrays = leaves(skeletons)
        self._derivatives = dict(zip(map(id, arrays), values, strict=False))
        return list(values[len(arrays) :])

    def _taken(
        self, skeletons: PyTree, others: list[FlatBase | None], sources: Sequence[FlatBase | None]
    ) -> list[FlatBase | None]:
        """The derivatives that a callback has set. Differentiating them again raises."""
        found = [self._derivatives.get(id(x)) for x in leaves(skeletons)] + others
        self._derivatives = {}
        refusal = Refusal(
            f"{self._op.name()} is a CustomOp, and has no second derivative. Write it with "
            "ordinary operations to get one."
        )
        present = [x for x in sources if x is not None]
        return [None if x is None else with_rule([x], present, refusal)[0] for x in found]

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
        gradients = self._give(self._arguments, tangents) + [None] * len(self.other_outputs)
        with self._running(saved, [*self.other_inputs, *self.other_outputs], gradients):
            self._op.forward()
            others = [x._node.entry and x._node.entry.grad for x in self.other_outputs]
        return self._taken(self.result, others, saved + tangents)

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[FlatBase | None]:
        with self._running(saved, self.other_outputs, self._give(self.result, cotangents)):
            self._op.backward()
        return self._taken(self._arguments, [None] * len(self.other_inputs), saved + cotangents)


def _trackable(array: FlatBase) -> FlatBase:
    return wrap(diff_array_t(array), array._node)


def custom(op: type[CustomOp], /, *args: object, **kwargs: object) -> Any:
    """`op().eval(*args, **kwargs)`, with the derivatives that the class defines."""
    if not (isinstance(op, type) and issubclass(op, CustomOp)):
        raise OperandError(
            f"custom(): got {shown(op)}, {an_instance(op)}. Pass a subclass of CustomOp."
        )
    instance = op()
    bound = bound_arguments("custom", instance.eval, args, kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    inputs = leaves(map_stored(lambda x: wrap(type(x), x._node), arguments))
    instance._call = call = _Call(instance, arguments)
    try:
        with escapes.excused() as read:
            result = instance.eval(*detach(args), **detach(kwargs))
    finally:
        del instance._call
    result = map_stored(_trackable, result)
    call.result = _skeleton(result)
    if scopes.opened:
        call.kept = [x for x in leaves(vars(instance)) if scopes.depth_of(x._node)]
    outputs = [*leaves(result), *call.other_outputs]
    inputs += call.other_inputs
    if escapes.watches:
        fault = (
            f"is used by {instance.name()}.eval(), and is not one of its inputs, so its derivative "
            "would be lost. Pass it as an argument, name it with add_input(), or detach() it."
        )
        used = read + [x._node.entry for x in outputs]
        escapes.check(used, fault, ends=[x._node.entry for x in inputs])
    tracked = with_rule(outputs, inputs, call, call.kept)
    for array, new in zip(outputs, tracked, strict=True):
        rebind(array, new._node)
    return result


# Atomic sums are added in another order each time. Doubles may have been computed from singles.
_TOLERANCE, _TOLERANCE_OF_HALVES = 5e-5, 1e-2


def difference(first: Sequence[HostArray], again: Sequence[HostArray]) -> str | None:
    """How the second result differs from the first by more than rounding, if it does."""
    if len(first) != len(again):
        return f"{len(again)} arrays in place of {len(first)}"
    return next(filter(None, map(_difference, first, again)), None)


def _difference(first: HostArray, again: HostArray) -> str | None:
    if (first.shape, first.dtype) != (again.shape, again.dtype):
        return f"{again.dtype}{list(again.shape)} in place of {first.dtype}{list(first.shape)}"
    first, again = first.ravel(), again.ravel()
    differs = first != again
    if first.dtype.kind == "f" and differs.any():
        sizes = np.where(np.isfinite(first), np.abs(first), 0).astype(float)
        # An element whose terms cancel is as far off as its typical neighbour.
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
        allowed = (sizes + typical) * (_TOLERANCE_OF_HALVES if first.itemsize == 2 else _TOLERANCE)
        with np.errstate(all="ignore"):
            differs &= ~((abs(first - again) <= allowed) | (np.isnan(first) & np.isnan(again)))
    if not differs.any():
        return None
    place = differs.argmax()
    return f"{again[place]:.7g} in place of {first[place]:.7g}"
