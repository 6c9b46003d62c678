"""Another library's function inside a tracejit program.

The function runs once, in a `Guest`, which keeps what both modes of its derivative need. Start at
`call_guest`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.custom_derivatives import Refusal, Rule, with_rule
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import PyTree, is_tracked, leaves
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.arrays.importing import typed_family
from tracejit._typed.tensors.core import make
from tracejit._typed.tensors.tensor import Tensor
from tracejit.interop.packing import NUMPY, TYPED, Side, TreeDef, X, flat_like, split, tensor_from
from tracejit.ir.dtypes import FLOAT32
from tracejit.ir.graph import Shape
from tracejit.numpy.core import Array

Derivatives = list[FlatArray | None]
PARAMETERS = "parameters"  # The `data` of a tape entry that stands for a guest's parameters.
_NO_SECOND_DERIVATIVE = Refusal(
    "A PyTorch or JAX function that is wrapped for tracejit has no second derivative. Take the "
    "first one inside the function, and return it."
)


class Guest(ABC, Generic[X]):
    """One call, in the other library's arrays. Among derivatives, None stands for zeros."""

    side: Side[X]
    outputs: list[X]  # Without their derivatives.
    treedef: TreeDef  # Of the result.
    has_parameters = False  # The outputs depend on something else that collects gradients.

    @abstractmethod
    def __init__(
        self, function: Callable[[list[X]], PyTree], inputs: list[X], tracked: list[int]
    ) -> None:
        """Runs the function. `tracked` has the places of the inputs to differentiate by."""

    @staticmethod
    @abstractmethod
    def export(arrays: Sequence[Tensor]) -> list[X]:
        """Copies tensors to the other library."""

    @abstractmethod
    def push_forward(self, tangents: list[X | None]) -> list[X | None]:
        """The outputs' tangents, from those of the tracked inputs."""

    @abstractmethod
    def pull_back(self, cotangents: list[X | None]) -> list[X | None]:
        """The tracked inputs' cotangents, from those of the outputs."""


class _Crossing(Rule, Generic[X]):
    """The derivative of a guest's call.

    Its inputs are the tracked arguments, or else one array that stands for the guest's parameters.
    """

    def __init__(self, guest: Guest[X], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._guest, self._family = guest, outputs[0]._family.flat
        self._input_shapes, self._output_shapes = (
            [x.shape for x in xs] for xs in (inputs, outputs)
        )

    def _exported(self, flats: Derivatives, shapes: list[Shape]) -> list[X | None]:
        tensors = [make(x, shape) for x, shape in zip(flats, shapes, strict=False) if x is not None]
        found = iter(unwatched(self._guest.export)(tensors))
        return [None if x is None else next(found) for x in flats[: len(shapes)]]

    @staticmethod
    def _first_order_only(found: Derivatives, sources: Sequence[FlatArray | None]) -> Derivatives:
        """Makes the derivatives raise if they are differentiated by `sources`."""
        inputs = [x for x in sources if x is not None]
        return [
            None if x is None else with_rule([x], inputs, _NO_SECOND_DERIVATIVE)[0] for x in found
        ]

    def forward(self, saved: list[FlatArray], tangents: Derivatives) -> Derivatives:
        pushed = self._guest.push_forward(self._exported(tangents, self._input_shapes))
        found = [None if x is None else tensor_from(x, self._family).array for x in pushed]
        return self._first_order_only(found, [*saved, *tangents])

    def backward(
        self, saved: list[FlatArray], cotangents: Derivatives, wanted: list[bool]
    ) -> Derivatives:
        found: Derivatives = [None] * len(saved)
        gradients = self._guest.pull_back(self._exported(cotangents, self._output_shapes))
        for place, gradient in enumerate(gradients):
            if gradient is not None and wanted[place]:
                like = saved[place]
                found[place] = flat_like(like, tensor_from(gradient, like._family))
        return self._first_order_only(found, [*saved, *cotangents])


def _home(tensors: list[Tensor]) -> Family | None:
    """The family for the results: on the device of the first traced argument."""
    traced = [x for x in tensors if x._family.is_traced] or tensors
    return typed_family(bool(traced[0]._family.device.gpu)) if traced else None


def call_guest(
    kind: type[Guest[X]],
    function: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> PyTree:
    """Calls another library's function with tracejit's arrays, and puts the call on the tape."""
    tensors, treedef = split(TYPED, (args, kwargs))
    tracked = [place for place, x in enumerate(tensors) if is_tracked(x)]

    def of_arrays(arrays: list[X]) -> PyTree:
        positional, named = treedef.filled(kind.side, arrays)
        return function(*positional, **named)

    guest, home = kind(of_arrays, unwatched(kind.export)(tensors), tracked), _home(tensors)
    outputs = [tensor_from(x, home) for x in guest.outputs]
    inputs = [tensors[place] for place in tracked]
    sources = [x.array for x in inputs]
    if not sources and guest.has_parameters:
        anchor = zeros(outputs[0]._family.flat[FLOAT32])
        sources = [wrap(type(anchor), tracking.fresh(anchor._node, anchor._family))]
        sources[0]._node.entry.data = PARAMETERS
    if sources and outputs:
        flats = with_rule([x.array for x in outputs], sources, _Crossing(guest, inputs, outputs))
        outputs = [make(flat, x.shape) for flat, x in zip(flats, outputs, strict=True)]
    is_numpy = any(isinstance(x, Array) for x in leaves((args, kwargs), stored=False))
    return guest.treedef.filled(NUMPY if is_numpy else TYPED, outputs)
