"""A tracejit function as another library sees it: from a list of real tensors to another."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tracejit.arrays import tracking
from tracejit.arrays.base import wrap
from tracejit.arrays.copying import as_argument
from tracejit.arrays.gradients import derivatives
from tracejit.autodiff import library, passes  # noqa: F401  The first fills the table of rules.
from tracejit.interop.guests import PARAMETERS
from tracejit.interop.packing import TYPED, Outline, flat_like, split
from tracejit.runtime.lines import user_location
from tracejit.tensors.core import make

Tensors = list[Any]
Mapping = Callable[[Tensors], Tensors]


class Flattened:
    """The user's function, with all arguments but the arrays fixed."""

    result: Outline  # Of its last run.

    def __init__(self, function: Callable[..., Any], arguments: Outline) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, tensors: Tensors) -> Tensors:
        args, kwargs = self._arguments.filled(TYPED, tensors)
        outputs, self.result = split(TYPED, self._function(*args, **kwargs))
        return outputs


def _identified(tensor: Any) -> Any:
    flat = tensor.array
    if not flat._dtype.is_float:
        return tensor
    node = as_argument(tracking.fresh(flat._node, flat._family))
    return make(wrap(type(flat), node), tensor.shape)


class Trace:
    """One tracked run. Its passes may be repeated, and are tracked if the caller is tracking.

    One that is such a pass has the inputs of its `parent` before its own `arguments`.
    """

    def __init__(self, function: Mapping, arguments: Tensors, parent: Trace | None = None) -> None:
        self._oldest: int = next(tracking.serials) if parent is None else parent._oldest
        with tracking.attending(tracking.EVERYTHING):
            own = list(map(_identified, arguments))
            self.inputs: Tensors = own if parent is None else parent.inputs + own
            self.outputs = function(own)

    @staticmethod
    def _seeds(tensors: Tensors, places: Sequence[int], given: Tensors) -> list[tuple[Any, Any]]:
        flats = [(tensors[place].array, x) for place, x in zip(places, given, strict=True)]
        return [(x._node.vertex, flat_like(x, d)) for x, d in flats if x._node.vertex and x._size]

    def pull_back(
        self, given: Sequence[int], wanted: Sequence[int], cotangents: Tensors
    ) -> Tensors:
        """From the cotangents of the outputs in some places, those of the inputs in others."""
        inputs = [self.inputs[place] for place in wanted]
        seeds = self._seeds(self.outputs, given, cotangents)
        found = passes.pull_back([x.array._node.vertex for x in inputs], seeds, self._oldest, None)
        return derivatives(inputs, lambda x: found.get(x._node.vertex))

    def push_forward(
        self, given: Sequence[int], wanted: Sequence[int], tangents: Tensors
    ) -> Tensors:
        """From the tangents of the inputs in some places, those of the outputs in others."""
        outputs = [self.outputs[place] for place in wanted]
        found = dict(self._seeds(self.inputs, given, tangents))
        ends = [x.array._node.vertex for x in outputs]
        passes.forward(passes.between(found, ends, self._oldest), found)
        return derivatives(outputs, lambda x: found.get(x._node.vertex))

    def warn_of_strays(self) -> None:
        """For a reverse pass, which stops short of tracked arrays that are not arguments."""
        inputs = filter(None, [x.array._node.vertex for x in self.inputs])
        behind = {source for vertex in inputs for source in vertex.sources}
        reached = passes.ancestors([x.array._node.vertex for x in self.outputs], self._oldest)
        if any(x.serial < self._oldest or x.data is PARAMETERS for x in reached - behind):
            message = (
                "wrap(): the function uses tracked arrays that are not among its arguments, and "
                "they get no gradient. Pass them in, or detach() them."
            )
            location = user_location()
            warnings.warn_explicit(message, RuntimeWarning, *location, registry=_warned)


_warned: dict[Any, Any] = {}
