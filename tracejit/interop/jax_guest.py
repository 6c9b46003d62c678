"""A JAX function inside tracejit. It is linearised as it runs, which serves both modes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from tracejit._ops.flat.trees import PyTree
from tracejit._typed.arrays.exporting import to_jax
from tracejit.interop.guests import Guest, call_guest
from tracejit.interop.packing import jax_side, split

jax = import_module("jax")


def _materialised(derivatives: list[Any], values: list[Any]) -> list[object]:
    """Each derivative in the type of its value, with zeros for None."""
    pairs = zip(derivatives, values, strict=True)
    return [jax.numpy.zeros_like(x) if d is None else d.astype(x.dtype) for d, x in pairs]


class JaxGuest(Guest[object]):
    side = jax_side(jax)
    export = staticmethod(to_jax)

    def __init__(
        self, function: Callable[[list[object]], PyTree], inputs: list[object], tracked: list[int]
    ) -> None:
        def of_tracked(*chosen: object) -> tuple[list[object], list[object]]:
            given = dict(zip(tracked, chosen, strict=True))
            result = function([given.get(place, x) for place, x in enumerate(inputs)])
            outputs, self.treedef = split(self.side, result)
            self._floats = [n for n, x in enumerate(outputs) if x.dtype.kind == "f"]
            return [outputs[place] for place in self._floats], outputs

        self._inputs = [inputs[place] for place in tracked]
        if tracked:
            _, linear, self.outputs = jax.linearize(of_tracked, *self._inputs, has_aux=True)
            # It holds the very NumPy arrays that the function used, and those may change.
            self._linear = jax.tree.map(
                lambda x: x if isinstance(x, jax.Array) else np.array(x), linear
            )
        else:
            _, self.outputs = of_tracked()

    def push_forward(self, tangents: list[object]) -> list[object]:
        found = dict(
            zip(self._floats, self._linear(*_materialised(tangents, self._inputs)), strict=True)
        )
        return [found.get(place) for place in range(len(self.outputs))]

    def pull_back(self, cotangents: list[object]) -> list[object]:
        given, outputs = ([xs[n] for n in self._floats] for xs in (cotangents, self.outputs))
        return list(
            jax.linear_transpose(self._linear, *self._inputs)(_materialised(given, outputs))
        )


call = partial(call_guest, JaxGuest)
