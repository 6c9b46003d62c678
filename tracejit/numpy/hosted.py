"""Work that NumPy does for us. It reads CPU arrays where they are, and GPU ones from a copy.

Derivatives for results that were not traced, such as those that NumPy computed.

A rule works on these arrays, complex ones included. Its backward half is the adjoint of its forward
half under `Re(vdot(a, b))`, so where one multiplies by a matrix, the other takes its conjugate
transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracejit._ops.flat import tracking
from tracejit._ops.flat.custom_derivatives import Refusal, with_rule
from tracejit._ops.flat.ranges import scale_for_squares
from tracejit._ops.flat.trees import is_tracked, leaves
from tracejit._ops.nd import folds, host
from tracejit._ops.nd import strided as nd
from tracejit._ops.nd.strided import Backward, Forward, Strided
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape
from tracejit.numpy.core import (
    Array,
    as_numpy_type,
    as_reals,
    converted,
    each_part,
    from_pairs,
    make,
)
from tracejit.numpy.elementwise import FUNCTIONS, lifted
from tracejit.numpy.promotion import PARTS, Dtype


@contextmanager
def on_behalf_of(operation: str, advice: str) -> Iterator[None]:
    """Around a call to NumPy. Its errors name the operation, and it does not warn of NaN."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (np.linalg.LinAlgError, ValueError, TypeError) as error:
        kind = next(
            k for k in (np.linalg.LinAlgError, ValueError, TypeError) if isinstance(error, k)
        )
        raise kind(f"{operation}(): {str(error).rstrip('.')}. {advice}") from None


def call(name: str, shape: Shape, dtype: Dtype, fill: Callable[..., object], *arrays: Array) -> Any:
    """`nd.host.call`, for arrays that may be complex."""
    cls, types = arrays[0]._family[PARTS[dtype]], [dtype, *[x.dtype for x in arrays]]

    def run(*reals: HostArray) -> None:
        fill(*map(as_numpy_type, reals, types))

    if dtype.kind != "c":
        return make(host.call(name, cls, shape, run, *map(as_reals, arrays)))
    return from_pairs(host.call(name, cls, (*shape, 2), run, *map(as_reals, arrays)).base, shape)


def _arrays(views: Sequence[Strided | None], dtypes: Sequence[Dtype]) -> list[Any]:
    """Undoes `as_reals`."""
    return [
        x and make(x.permute(range(len(x.shape) - (dtype.kind == "c"))), dtype)
        for x, dtype in zip(views, dtypes, strict=False)
    ]


def _reals(arrays: Sequence[Array | None], dtypes: Sequence[Dtype]) -> list[Strided | None]:
    pairs = zip(arrays, dtypes, strict=True)
    return [None if x is None else as_reals(converted(x, dtype)) for x, dtype in pairs]


def _summed_to(x: Any, shape: tuple[int, ...]) -> Any:
    """The cotangent of an array of that shape, from that of its broadcast."""
    if x is None or x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(padded) if extent == 1]
    return each_part(lambda part: folds.reduce(part, ops.ADD, axes), x).reshape(shape)


def with_derivative(
    outputs: Sequence[Array],
    inputs: Sequence[Array],
    forward: Forward,
    backward: Backward,
    keeps_outputs: bool = False,
) -> list[Any]:
    """As in `nd.derivatives`. What the rule returns is converted, and cotangents are summed."""
    ins, outs = [x.dtype for x in inputs], [x.dtype for x in outputs]

    def pushed(
        given: list[Strided], results: list[Strided], tangents: list[Strided | None]
    ) -> list[Strided | None]:
        found = forward(_arrays(given, ins), _arrays(results, outs), _arrays(tangents, ins))
        return _reals(found, outs)

    def pulled(
        given: list[Strided],
        results: list[Strided],
        seeds: list[Strided | None],
        wanted: list[bool],
    ) -> Any:
        arrays = _arrays(given, ins)
        found = backward(arrays, _arrays(results, outs), _arrays(seeds, outs), wanted)
        return _reals([_summed_to(x, y.shape) for x, y in zip(found, arrays, strict=True)], ins)

    results, given = ([as_reals(x) for x in arrays] for arrays in (outputs, inputs))
    return _arrays(nd.with_derivative(results, given, pushed, pulled, keeps_outputs), outs)


def moving_as(value: Array, other: Array) -> Any:
    """The values of one array, with the derivative of another that broadcasts to it."""
    return with_derivative(
        [value], [other], lambda _, __, given: given, lambda _, __, given, ___: given
    )[0]


def root_of_squares(x: Array, squares_of: Callable[[Any, bool], Any], keepdims: bool) -> Any:
    """The square root of a reduction of squares, which takes an array and `keepdims`.

    Tracked values are rescaled, since the slope is in range even where their squares are not.
    """
    if not is_tracked(x):
        return FUNCTIONS["sqrt"](squares_of(x, keepdims))
    scale = lifted("sqrt", scale_for_squares, [squares_of(x, True)])
    root = FUNCTIONS["sqrt"](squares_of(x * scale, keepdims))
    return root / scale.reshape(root.shape)


def refused(result: Array, sources: Any, message: str) -> Any:
    """The result, for which it is an error to ask for a derivative by anything in a structure."""
    flats = [x for x in leaves(sources) if tracking.counted(x._node.entry)]
    if not flats or result.dtype.kind not in "fc":
        return result
    return result._over(with_rule([result._stored()], flats, Refusal(message))[0])
