"""Operations that are not traced: calls of NumPy, and hand-written derivatives for them.

`call` records a NumPy function as a node, which reads CPU arrays in place and GPU ones from a copy.
`with_derivative` attaches a JVP and a VJP rule to such a result, and `refused` attaches an error.

Rules work on `ndarray`s, complex ones included. The VJP is the adjoint of the JVP under
`Re(vdot(a, b))`, so where one multiplies by a matrix, the other takes its conjugate transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracejit._ops.flat import tracking
from tracejit._ops.flat.custom_derivatives import Refusal, with_rule
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._ops.nd import folds, host
from tracejit._ops.nd import strided as nd
from tracejit._ops.nd.strided import Strided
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
from tracejit.numpy.promotion import PARTS, Dtype

Arrays = list[Array]
Derivatives = Sequence[Array | None]  # None is zero.
# From the inputs, the outputs, and the tangents of the inputs, those of the outputs.
Forward = Callable[[Arrays, Arrays, list[Any]], Derivatives]
# From the inputs, the outputs, their cotangents, and which inputs are wanted, their cotangents.
Backward = Callable[[Arrays, Arrays, list[Any], list[bool]], Derivatives]


@contextmanager
def on_behalf_of(operation: str, advice: str) -> Iterator[None]:
    """A context for calling NumPy, in which errors name `operation` and NaN gives no warning."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (np.linalg.LinAlgError, ValueError, TypeError) as error:
        kind = next(
            k for k in (np.linalg.LinAlgError, ValueError, TypeError) if isinstance(error, k)
        )
        raise kind(f"{operation}(): {str(error).rstrip('.')}. {advice}") from None


def call(
    name: str, shape: Shape, dtype: Dtype, fill: Callable[..., object], *arrays: Array
) -> Array:
    """A lazy array that `fill(out, *arrays)` writes, given NumPy's arrays. Any may be complex."""
    cls, types = arrays[0]._family[PARTS[dtype]], [dtype, *[x.dtype for x in arrays]]

    def run(*reals: HostArray) -> None:
        fill(*map(as_numpy_type, reals, types))

    if dtype.kind != "c":
        return make(host.call(name, cls, shape, run, *map(as_reals, arrays)))
    return from_pairs(host.call(name, cls, (*shape, 2), run, *map(as_reals, arrays)).base, shape)


def _arrays(views: Sequence[Strided | None], dtypes: Sequence[Dtype]) -> list[Any]:
    """Undoes `as_reals` for each view. None, which is a zero derivative, stays None."""
    return [
        x and make(x.permute(range(len(x.shape) - (dtype.kind == "c"))), dtype)
        for x, dtype in zip(views, dtypes, strict=False)
    ]


def _reals(arrays: Derivatives, dtypes: Sequence[Dtype]) -> list[Strided | None]:
    pairs = zip(arrays, dtypes, strict=True)
    return [None if x is None else as_reals(converted(x, dtype)) for x, dtype in pairs]


def _summed_to(x: Array | None, shape: Shape) -> Array | None:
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
) -> list[Array]:
    """The `outputs`, differentiable in the `inputs` by the rules `forward` and `backward`.

    This is `nd.strided.with_derivative` for `ndarray`s. What a rule returns is converted to the
    dtype that it is for, and cotangents are summed over broadcast axes.
    """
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
    ) -> list[Strided | None]:
        arrays = _arrays(given, ins)
        found = backward(arrays, _arrays(results, outs), _arrays(seeds, outs), wanted)
        return _reals([_summed_to(x, y.shape) for x, y in zip(found, arrays, strict=True)], ins)

    results, given = ([as_reals(x) for x in arrays] for arrays in (outputs, inputs))
    return _arrays(nd.with_derivative(results, given, pushed, pulled, keeps_outputs), outs)


def moving_as(value: Array, other: Array) -> Array:
    """The values of `value`, with the derivative of `other`, which broadcasts to its shape."""
    return with_derivative(
        [value], [other], lambda _, __, given: given, lambda _, __, given, ___: given
    )[0]


def refused(result: Array, sources: PyTree, message: str) -> Array:
    """`result`, whose derivative by any array in `sources` raises an error with `message`."""
    flats = [x for x in leaves(sources) if tracking.if_tracked(x._node.entry)]
    if not flats or result.dtype.kind not in "fc":
        return result
    return result._over(with_rule([result._stored()], flats, Refusal(message))[0])
