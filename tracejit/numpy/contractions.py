"""Matrix products, and contractions over labelled axes such as `tensordot` and `einsum`.

A contraction that leaves axes of both operands becomes a `matmul`. Any other, such as a product
with a vector, is a sum of elementwise products, which fuses with what computes them. Start at
`matmul`, then `_contract`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from math import prod
from string import ascii_letters
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, ShapeLike, listed, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.formulas import COMPLEX, Complex
from tracejit._ops.nd import cublas, folds
from tracejit._ops.nd.axes import axes_of, axis_of
from tracejit._ops.nd.host import MOST_AXES
from tracejit._ops.nd.products import MatrixProduct, fill_with_product, multiply
from tracejit._ops.nd.strided import Strided, broadcast_shapes, coordinate
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT32
from tracejit.numpy.core import (
    Array,
    as_reals,
    as_type,
    asarray,
    common_type,
    converted,
    copied,
    each_part,
    flat_parts,
    from_flat,
    from_pairs,
    from_parts,
    gathered,
    integer,
    make,
    parts,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.elementwise import FUNCTIONS, conj, where
from tracejit.numpy.hosted import call
from tracejit.numpy.promotion import PARTS, Dtype, as_dtype, promote
from tracejit.numpy.recipes import with_recipes
from tracejit.numpy.reductions import sum
from tracejit.numpy.views import arrays_of

# Names an axis: one of einsum's subscripts, a number, or `...` until that is expanded.
Label = str | int | EllipsisType


@eager.product(MOST_AXES)
@with_recipes(2)
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column as needed."""
    if isinstance(x1, Array) and isinstance(x2, Array) and (found := _dot(x1, x2)) is not None:
        return found
    items, family = gathered("matmul", (x1, x2))
    dtype = common_type(items)
    a, b = (as_type("matmul", x, common_type([x]), family) for x in items)
    product = MatrixProduct(a._view, b._view)
    if product.needs_rule:
        return _by_parts(a, b, dtype)
    if dtype.kind == "c" and product.suits_blas(PARTS[dtype], is_complex=True):
        operands = converted(a, dtype), converted(b, dtype)
        if family.device.gpu:
            pairs = cublas.product(as_reals(operands[0]), as_reals(operands[1]), is_complex=True)
            return from_pairs(pairs.base, product.shape)
        return call("matmul", product.shape, dtype, fill_with_product, *operands)
    is_streamed = a.dtype == b.dtype and product.suits_blas(PARTS[dtype])
    if dtype in (np.float32, np.float64) and (is_streamed or not product.has_vector):
        return make(multiply(converted(a, dtype)._view, converted(b, dtype)._view))
    rows, columns = make(product.rows, a.dtype), make(product.columns, b.dtype)
    if product.has_vector:
        return sum_of_products(rows, columns, product.axis, dtype)
    return converted(each_part(product.sum, _products(rows, columns, dtype)), dtype)


def _dot(a: Array, b: Array) -> Array | None:
    """The fast path of `matmul`, for two vectors of one precision, 32 or 64 bits. Else None."""
    cls, shape = type(a._view.base), a._view.shape
    if len(shape) != 1 or b._view.shape != shape or type(b._view.base) is not cls:
        return None
    if cls._dtype not in (FLOAT32, FLOAT64):
        return None
    x, y = flat_parts(a), flat_parts(b)
    if len(x) == len(y) == 2:
        terms = list(COMPLEX["multiply"](Complex(*x), Complex(*y)))
    else:
        terms = [left * right for left in x for right in y]
    sums = folds.sum_together(*terms)
    return from_flat(sums, (), is_complex=len(terms) == 2)


def _by_parts(a: Array, b: Array, dtype: Dtype) -> Array:
    """`a @ b` from real products, which have derivatives. BLAS needs each part contiguous."""
    part = promote(PARTS[dtype].numpy, FLOAT32.numpy)
    rows, columns = (
        [converted(make(x.copy() if z.dtype.kind == "c" else x), part)._view for x in parts(z)]
        for z in (a, b)
    )
    terms = [make(multiply(x, y)) for x in rows for y in columns]
    if len(terms) == 4:
        terms = [terms[0] - terms[3], terms[1] + terms[2]]
    return converted(from_parts([x._view for x in terms]), dtype)


def _products(a: Array, b: Array, dtype: Dtype) -> Array:
    return FUNCTIONS["multiply"](a, b, dtype=np.float32 if dtype == np.float16 else None)


def sum_of_products(a: Array, b: Array, axis: Axes, dtype: Dtype) -> Array:
    """`sum(a * b, axis)` as `dtype`. Float16 is multiplied and added as float32."""
    products = _products(a, b, dtype)
    return converted(sum(products, axis, products.dtype), dtype)


class _Term(NamedTuple):
    """An array with a distinct label for each axis."""

    array: Array
    labels: list[Label]

    @property
    def extents(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))

    def arranged(self, labels: Sequence[Label]) -> Array:
        """A view with its axes in the order of `labels`. Any that the term lacks has extent 1."""
        view, extents = self.array._view, self.extents
        strides = dict(zip(self.labels, view.strides, strict=True))
        if list(labels) != self.labels:
            shape = tuple([extents.get(label, 1) for label in labels])
            steps = tuple([strides.get(label, 0) for label in labels])
            view = Strided(view.base, shape, steps, view.offset)
        return viewing(self.array, view)

    def summed(self, kept: Collection[Label]) -> _Term:
        """The term summed over every axis whose label is not in `kept`."""
        axes = tuple([axis for axis, label in enumerate(self.labels) if label not in kept])
        if not axes:
            return self
        return _Term(sum(self.array, axes, self.array.dtype), [x for x in self.labels if x in kept])


def _contract(a: _Term, b: _Term, kept: Collection[Label]) -> _Term:
    """The product of two terms, summed over every label that is not in `kept`."""
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels, extents = batch + rows + columns, a.extents | b.extents
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    if not rows or not columns:
        every = a.labels if rows else b.labels
        axes = tuple([every.index(label) for label in inner])
        total = sum_of_products(
            a.arranged(every), b.arranged(every), axes, common_type([a.array, b.array])
        )
        return _Term(total, [label for label in every if label in kept])

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Array:
        shape = [prod([extents[label] for label in group]) for group in (batch, first, second)]
        return term.arranged(batch + first + second).reshape(shape)

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(product.reshape([extents[label] for label in labels]), labels)


def _over_axes(operation: str, a: Array, b: Array, own: Axes, other: Axes) -> Array:
    """Sums products over the axes `own` of `a`, paired with the axes `other` of `b`."""
    own, other = axes_of(operation, own, a.ndim), axes_of(operation, other, b.ndim)
    if [a.shape[axis] for axis in own] != [b.shape[axis] for axis in other]:
        raise SizeError(
            f"{operation}(): axes {own} of the shape {a.shape} do not match axes {other} of the "
            f"shape {b.shape}. Those that are summed over must have equal extents."
        )
    first: list[Label] = list(range(a.ndim))
    second: list[Label] = [
        own[other.index(axis)] if axis in other else a.ndim + axis for axis in range(b.ndim)
    ]
    kept = [label for label in first + second if label not in own]
    return _contract(_Term(a, first), _Term(b, second), kept).arranged(kept)


def tensordot(
    x1: ArrayLike, x2: ArrayLike, /, axes: SupportsIndex | Sequence[ShapeLike] = 2
) -> Array:
    """Sums products over two sequences of axes, or the last `axes` of one and the other's first."""
    a, b = arrays_of("tensordot", (x1, x2))
    if not isinstance(axes, tuple | list):
        count = integer("tensordot", "axes", axes)
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ValueError(
                f"tensordot(): axes is {count}, and the shapes are {a.shape} and {b.shape}. Use a "
                f"count from 0 to {min(a.ndim, b.ndim)}."
            )
        axes = (range(-count, 0), range(count))
    if len(axes) != 2:
        raise ValueError(
            f"tensordot(): axes is {shown(axes)}. Give the axes of each of the two arrays."
        )
    own, other = (tuple(x) if isinstance(x, range) else x for x in axes)
    return _over_axes("tensordot", a, b, own, other)


@eager.product(2)
def dot(a: ArrayLike, b: ArrayLike, /) -> Array:
    """Sums products over the last axis of `a` and the last but one of `b`, or its only one."""
    a, b = arrays_of("dot", (a, b))
    return _over_axes("dot", a, b, -1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else a * b


def inner(a: ArrayLike, b: ArrayLike, /) -> Array:
    """Sums products over the last axis of each. Neither is conjugated."""
    a, b = arrays_of("inner", (a, b))
    return _over_axes("inner", a, b, -1, -1) if a.ndim and b.ndim else a * b


def vdot(a: ArrayLike, b: ArrayLike, /) -> Array:
    """The dot product of the flattened arrays, with the first conjugated."""
    a, b = arrays_of("vdot", (a, b))
    return _over_axes("vdot", conj(a).reshape(-1), b.reshape(-1), 0, 0)


def _last(operation: str, x: Array, axis: int) -> Array:
    """`x` with `axis` moved to the end."""
    return make(x._view.move_axis(axis_of(operation, axis, x.ndim), x.ndim - 1), x.dtype)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """Dot products along an axis, with the first array conjugated. The other axes broadcast."""
    a, b = (_last("vecdot", x, axis) for x in arrays_of("vecdot", (x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise SizeError(
            f"vecdot(): the vectors have {a.shape[-1]} and {b.shape[-1]} elements. Choose an axis "
            "along which they have as many."
        )
    broadcast_shapes("vecdot", a.shape, b.shape)
    return sum_of_products(conj(a) if a.dtype.kind == "c" else a, b, -1, common_type([a, b]))


def outer(a: ArrayLike, b: ArrayLike, /) -> Array:
    """The matrix of every product of an element of each."""
    a, b = arrays_of("outer", (a, b))
    return a.reshape(-1)[:, None] * b.reshape(-1)


def kron(a: ArrayLike, b: ArrayLike, /) -> Array:
    """The Kronecker product: a block for each element of `a`, which is `b` times that element."""
    a, b = arrays_of("kron", (a, b))
    ndim = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (ndim - x.ndim) + (...,)] for x in (a, b))
    products = a[(slice(None), None) * ndim] * b[(None, slice(None)) * ndim]
    return products.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


def cross(
    a: ArrayLike,
    b: ArrayLike,
    /,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """Cross products of vectors of 3 elements. `axis` sets their axis in all three arrays."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    a, b = arrays_of("cross", (a, b))
    a, b = _last("cross", a, axisa), _last("cross", b, axisb)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise SizeError(
            f"cross(): the vectors have {a.shape[-1]} and {b.shape[-1]} elements. Both need 3, so "
            "pad them or choose another axis."
        )
    ndim = len(broadcast_shapes("cross", a.shape, b.shape))
    x, y, z = (
        a[..., i, None] * b[..., j, None] - a[..., j, None] * b[..., i, None]
        for i, j in ((1, 2), (2, 0), (0, 1))
    )
    place = make(coordinate(a._family[INT32], (3,), 0))
    result = where(place == 0, x, where(place == 1, y, z))
    return make(result._view.move_axis(ndim - 1, axis_of("cross", axisc, ndim)), result.dtype)


def _diagonal(operation: str, x: Array, offset: int, axis1: int, axis2: int) -> Array:
    if x.ndim < 2:
        raise SizeError(
            f"{operation}(): the shape is {x.shape}. Pass a matrix, or a stack of them."
        )
    (row, column), view = axes_of(operation, (axis1, axis2), x.ndim), x._view
    offset = integer(operation, "offset", offset)
    down, right = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[row] - down, x.shape[column] - right), 0)
    start = down * view.strides[row] + right * view.strides[column] if length else 0
    rest = view.permute([axis for axis in range(x.ndim) if axis not in (row, column)])
    strides = (*rest.strides, view.strides[row] + view.strides[column])
    return viewing(x, Strided(view.base, (*rest.shape, length), strides, view.offset + start))


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A view of a diagonal, as the last axis. A positive offset is above the main one."""
    return _diagonal("diagonal", asarray(x), offset, axis1, axis2)


def trace(
    x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Array:
    """The sum of a `diagonal`."""
    return sum(_diagonal("trace", asarray(x), offset, axis1, axis2), -1, dtype)


def _letters(subscripts: str) -> list[Label]:
    """The labels of one operand in `einsum`'s string of subscripts."""
    labels: list[Label] = [
        ... if letter == "\0" else letter for letter in subscripts.replace("...", "\0")
    ]
    for label in labels:
        if isinstance(label, str) and label not in ascii_letters:
            raise ValueError(
                f"einsum(): {shown(subscripts)} has a {shown(label)}. Use letters and ..., with "
                "commas between operands and one -> before the output."
            )
    return labels


def _numbers(subscripts: object) -> list[Label]:
    """The labels in a list of integers, as strings that are padded to sort as the numbers do."""
    try:
        return [
            label if label is ... else str(integer("einsum", "each label", label)).rjust(20)
            for label in listed("einsum", "each list of labels", subscripts)
        ]
    except TypeError:
        raise OperandError(
            f"einsum(): the subscripts are {shown(subscripts)}. Start with a string, or follow "
            "each operand with a list of integers."
        ) from None


def _parsed(
    arguments: Sequence[object],
) -> tuple[Sequence[object], list[list[Label]], list[Label] | None]:
    """From `einsum`'s arguments: the operands, their labels, and the output's labels if given."""
    if arguments and isinstance(arguments[0], str):
        inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
        given = [_letters(subscripts) for subscripts in inputs.split(",")]
        if len(given) != len(arguments) - 1:
            raise ValueError(
                f"einsum(): {shown(arguments[0])} is for {len(given)} operands, and there are "
                f"{len(arguments) - 1}. Give subscripts for each."
            )
        return arguments[1:], given, _letters(output) if arrow else None
    if len(arguments) < 2:
        raise ValueError("einsum(): there is nothing to contract. Pass subscripts and operands.")
    given = [_numbers(subscripts) for subscripts in arguments[1::2]]
    return arguments[:-1:2], given, _numbers(arguments[-1]) if len(arguments) % 2 else None


def _expanded(labels: list[Label], ndim: int, what: str) -> list[Label]:
    """The labels of `ndim` axes, with `...` replaced by negative integers, which broadcast."""
    dots = labels.count(...)
    spare = ndim - len(labels) + dots
    if dots > 1 or spare < 0 or (spare and not dots):
        raise ValueError(
            f"einsum(): {what} has {ndim} dimensions, but {len(labels) - dots} subscripts and "
            f"{dots} ellipses. Label every axis, or let one ... stand for the rest."
        )
    place = labels.index(...) if dots else 0
    return [*labels[:place], *range(-spare, 0), *labels[place + dots :]]


def _extents(arrays: Sequence[Array], inputs: Sequence[list[Label]]) -> dict[Label, int]:
    """The extent of each label, once the operands are broadcast."""
    extents: dict[Label, int] = {}
    for x, labels in zip(arrays, inputs, strict=True):
        own: dict[Label, int] = {}
        for label, extent in zip(labels, x.shape, strict=True):
            known = own.get(label, extents.get(label, 1))
            if known != extent and (label in own or 1 not in (known, extent)):
                name = label.strip() if isinstance(label, str) else "..."
                raise SizeError(
                    f"einsum(): the subscript {name} has the extents {known} and {extent}. They "
                    "must be equal, or 1 in another operand."
                )
            own[label] = extent
        extents |= {label: n for label, n in own.items() if n != 1 or label not in extents}
    return extents


def _output(given: list[Label] | None, inputs: Sequence[list[Label]]) -> list[Label]:
    """The labels of the result: those `given`, or by default those that occur only once."""
    uses = Counter([label for labels in inputs for label in labels])
    letters = [label for label in uses if isinstance(label, str)]
    if given is None:
        given = [..., *sorted([label for label in letters if uses[label] == 1])]
    named = [label for label in given if isinstance(label, str)]
    for label in named:
        if label not in uses or named.count(label) > 1:
            raise ValueError(
                f"einsum(): the output has the subscript {label.strip()}. It must be there once, "
                "and in some operand."
            )
    return _expanded(given, len(named) + len(uses) - len(letters), "the output")


def _as_term(x: Array, labels: list[Label]) -> _Term:
    """An operand as a term, with a diagonal for a repeated label and no axes of extent 1."""
    view = x._view
    axes: dict[Label, tuple[int, int]] = {}
    for label, extent, stride in zip(labels, view.shape, view.strides, strict=True):
        if extent != 1:
            axes[label] = (extent, axes.get(label, (0, 0))[1] + stride)
    if len(axes) < x.ndim:
        shape, strides = (tuple([axis[field] for axis in axes.values()]) for field in (0, 1))
        view = Strided(view.base, shape, strides, view.offset)
    return _Term(viewing(x, view), list(axes))


def _cheapest_pair(
    terms: Sequence[_Term], output: list[Label], extents: dict[Label, int]
) -> tuple[int, int, set[Label]]:
    """The indices of the two terms that are cheapest to contract, and the labels to keep."""
    uses = Counter([*output, *[label for term in terms for label in term.labels]])
    choices = []
    for (i, a), (j, b) in combinations(enumerate(terms), 2):
        own = Counter(a.labels + b.labels)
        kept = {label for label in own if uses[label] > own[label]}
        cost = [prod([extents[label] for label in labels]) for labels in (own, kept)]
        choices.append((set(a.labels).isdisjoint(b.labels), cost, i, j, kept))
    return min(choices)[2:]


def einsum(
    *operands: ArrayLike | Sequence[Label], dtype: DTypeLike | None = None, optimize: object = False
) -> Array:
    """Sums products over the subscripts that the output lacks, as in `einsum("ij,jk->ik", a, b)`.

    With no `->`, the output has those that occur once, in alphabetical order. Operands are
    contracted two at a time, the cheapest first, whatever `optimize` says.
    """
    values, given, wanted = _parsed(operands)
    arrays = arrays_of("einsum", values)
    inputs = [
        _expanded(labels, x.ndim, f"operand {place}")
        for place, (x, labels) in enumerate(zip(arrays, given, strict=True))
    ]
    extents, output = _extents(arrays, inputs), _output(wanted, inputs)
    dtype = common_type(arrays) if dtype is None else as_dtype("einsum", dtype)
    if dtype.kind != "c" and common_type(arrays).kind == "c":
        raise OperandError(f"einsum(): dtype is {dtype}, and an operand is complex. Use its real.")
    terms = [
        _as_term(converted(x, dtype if x.dtype.kind == "c" else PARTS[dtype].numpy), labels)
        for x, labels in zip(arrays, inputs, strict=True)
    ]
    while len(terms) > 1:
        i, j, kept = _cheapest_pair(terms, output, extents)
        terms[i] = _contract(terms[i], terms.pop(j), kept)
    result = converted(terms[0].summed(output).arranged(output), dtype)
    # Only an operand that is rearranged gives a view. A sum does not, even of one element.
    is_sum = len(inputs) == 1 and (not output or set(inputs[0]) != set(output))
    return copied(result) if is_sum else result
