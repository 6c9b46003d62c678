"""The format of pickles: a dict of plain values and arrays, with a version.

Any change to what is stored needs a new version, and a way to read the old ones.
"""

from __future__ import annotations

from typing import Any

import tracejit as tj
from tracejit._ops.flat import scopes
from tracejit._ops.flat.trees import leaves
from tracejit._typed.arrays import pickling
from tracejit.opt.parameter import Parameter, layout_of, tracking_if
from tracejit.opt.rates import LearningRate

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
