"""The rules of reductions and scans, and the partial derivatives that they share with scatters.

All three combine *groups* of elements. The partial derivative of a group's result by a member is a
sum of products, each of a factor of the member's `own` and one `common` to the group. The common
ones come from `tallies`, which the caller combines over each group.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat import reads, tracking
from tracejit._ops.flat.arithmetic import clip, round
from tracejit._ops.flat.base import FlatBase, record
from tracejit._ops.flat.checks import isfinite, isinf
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.create import arange, view
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.flat.ranges import MAX_EXPONENT, decompose, power_of_two
from tracejit._ops.flat.scan import as_flagged
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.transcendental import exp2, log2
from tracejit._ops.nd.folds import sum_together
from tracejit._transforms.autodiff.accumulator import Accumulator, Indexing
from tracejit._transforms.autodiff.factors import (
    Factor,
    at_least,
    at_most,
    result,
    saved,
    times,
    total,
)
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64, UINT32, DType, working_type
from tracejit.ir.ops import Op
from tracejit.ir.reductions import identity

# The exponents at the middles of the bands. Together those hold the product of any two float64.
_BANDS = (-1400, 0, 1400)
_BAND_WIDTH = 1400
_AGREEMENT = 2.0**-40  # Between two logarithms of one product.


class GroupPartials:
    """The partials of a sum; subclasses have the others. `y` is the result of the group of `x`.

    The factors are as `times` takes them, and may be of a wider type than the members.
    """

    needs_result = False

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def tallies(self, x: FlatBase, y: FlatBase | None) -> list[tuple[Op, FlatBase]]:
        """Pairs of an operation and the members' values that it is to combine over each group."""
        return []

    def own(self, x: FlatBase | None, y: FlatBase | None, is_forward: bool) -> Sequence[Factor]:
        """The factors that depend on the member."""
        return [1]

    def common(self, tallies: list[FlatBase], is_forward: bool) -> Sequence[Factor]:
        """The factors that depend on the group, from its combined tallies."""
        return [1]


def _count(mask: FlatBase) -> tuple[Op, FlatBase]:
    return ops.ADD, cast(mask._family[UINT32], mask)


class _Extreme(GroupPartials):
    """The partials of a minimum or a maximum. Members that tie get equal shares."""

    needs_result = True

    def tallies(self, x: FlatBase, y: FlatBase | None) -> list[tuple[Op, FlatBase]]:
        return [_count(self.own(x, y, True)[0])]

    def own(self, x: Any, y: FlatBase | None, is_forward: bool) -> list[FlatBase]:
        return [(x == y) | (x != x)]

    def common(self, tallies: list[FlatBase], is_forward: bool) -> Sequence[Factor]:
        (count,) = tallies
        return [1 / cast(count._family[working_type(self._dtype)], count)]


class _Unbounded(NamedTuple):
    """The number `fraction * 2**exponent`. With no exponent, it is the fraction itself."""

    fraction: FlatBase
    exponent: Any = None

    def factors(self, shift: int = 0) -> tuple[FlatBase, ...]:
        """Factors whose product is this number times `2**shift`. None undoes another's overflow."""
        if self.exponent is None:
            return (self.fraction,)
        cls, most = type(self.fraction), 2 * (MAX_EXPONENT[FLOAT64] - 1)
        exponent = clip(self.exponent + shift, -most, most)
        half = exponent >> 1
        return self.fraction, power_of_two(cls, half), power_of_two(cls, exponent - half)

    def value(self, shift: int = 0) -> FlatBase:
        return math.prod(self.factors(shift)[1:], start=self.fraction)

    def in_bands(self, is_first: bool) -> Sequence[Factor]:
        """One side of a product with another such number, as a factor for each band.

        The side that a derivative meets first is zero in all bands but one, where its exponent is
        taken from the middle. So it can be summed. The other side puts those middles back.
        """
        if self.exponent is None:
            return [self.fraction]
        if not is_first:
            return [self.factors(middle) for middle in _BANDS]
        lifted = clip(self.exponent, _BANDS[0], _BANDS[-1]) + _BAND_WIDTH // 2
        return [
            select((lifted >= middle) & (lifted < middle + _BAND_WIDTH), self.value(-middle), 0)
            for middle in _BANDS
        ]


class _Product(GroupPartials):
    """The product of the others is that of all *regular* members, less its own, times the rest.

    The rest are zeros, infinities and NaNs, which are counted and not multiplied. For higher
    derivatives, the sums of the zeros' first three powers are kept as well. They are zero, and yet
    give the slopes of the zeros' products: see `_symmetric`.

    A running product may leave the range and come back, so the regular members' logarithms are
    summed, in float64. Members of that type first give up their exponents, and what is left of
    them is also multiplied, which is exact more often.
    """

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype)
        self._is_tracked = tracking.is_on()

    def _size(self, x: FlatBase) -> _Unbounded:
        """The magnitude of a regular member, or 1."""
        size = select((x != 0) & isfinite(x), abs(at_least(FLOAT64, x)), 1)
        if self._dtype is not FLOAT64:
            return _Unbounded(size)
        exponent = decompose(size, math.sqrt(0.5))[1]
        return _Unbounded(_Unbounded(size, -exponent).value(), exponent)

    def tallies(self, x: FlatBase, y: FlatBase | None) -> list[tuple[Op, FlatBase]]:
        fraction, exponent = self._size(x)
        found = [*map(_count, (x == 0, x < 0, isinf(x), x != x)), (ops.ADD, log2(fraction))]
        if exponent is not None:
            found += [(ops.ADD, exponent), (ops.MUL, fraction)]
        if self._is_tracked:
            zero = select(x == 0, x, 0)
            found += [(ops.ADD, power) for power in (zero, zero * zero, zero * zero * zero)]
        return found

    def own(self, x: Any, y: FlatBase | None, is_forward: bool) -> Sequence[Factor]:
        (fraction, exponent), is_zero = self._size(x), x == 0
        sign = select(x < 0, type(fraction)(-1), 1)
        inverse = select(is_zero | ~isfinite(x), 0, sign / fraction)
        regular = _Unbounded(inverse, None if exponent is None else -exponent)
        factors = [*regular.in_bands(is_forward), select(isfinite(x), 0, sign), is_zero]
        if self._is_tracked:
            zero = select(is_zero, x, 0)
            factors += [-zero, zero * zero]
        return factors

    def _magnitude(self, logarithm: FlatBase, *others: FlatBase) -> _Unbounded:
        """The magnitude of the product of a group's regular members."""
        if self._dtype is not FLOAT64:
            return _Unbounded(exp2(logarithm))
        exponent, product = others[:2]
        whole = cast(exponent._family[INT64], round(logarithm))
        stayed_in_range = abs(log2(product) - logarithm) < _AGREEMENT
        exact, near = _Unbounded(product, -whole).value(), exp2(logarithm - round(logarithm))
        return _Unbounded(select(stayed_in_range, exact, near), exponent + whole)

    def common(self, tallies: list[FlatBase], is_forward: bool) -> Sequence[Factor]:
        zeros, negatives, infinities, nans, *others = tallies
        size, exponent = self._magnitude(*others)
        signed, cls = select((negatives & 1) != 0, -size, size), type(size)
        beyond = select(nans > 0, math.nan, select(infinities > 0, cls(math.inf), 1))
        whole = times(signed, beyond)
        less_one = select(infinities + nans > 1, whole, signed)

        def with_zeros(fraction: FlatBase, count: int) -> _Unbounded:
            """The fraction times the sum of all products of the zeros that leave `count` out."""
            if not self._is_tracked:
                return _Unbounded(select(zeros == count, fraction, 0), exponent)
            rest = times(fraction, _symmetric(zeros, count, *others[-3:]))
            return _Unbounded(select(zeros == count, fraction, rest), exponent)

        regular = with_zeros(whole, 0).in_bands(not is_forward)
        factors = [*regular, with_zeros(less_one, 0).value()]
        return factors + [
            with_zeros(whole, n).value() for n in range(1, 4 if self._is_tracked else 2)
        ]


def _symmetric(zeros: FlatBase, count: int, p1: FlatBase, p2: FlatBase, p3: FlatBase) -> FlatBase:
    """The elementary symmetric polynomial of degree `zeros - count`, from the zeros' power sums.

    It is zero if that degree is below 1. With more than three zeros, so are its first two
    derivatives, and the third is NaN: three power sums cannot tell it.
    """
    polynomials = [p1, (p1 * p1 - p2) * 0.5, (p1 * p1 * p1 - 3 * p1 * p2 + 2 * p3) * (1 / 6)]
    found = select(zeros > 3, times(p3, type(p3)(math.nan)), 0)
    for number, polynomial in enumerate(polynomials[: 3 - count], count + 1):
        found = select(zeros == number, polynomial, found)
    return found


def group_partials(op: Op, dtype: DType) -> GroupPartials:
    return (GroupPartials if op is ops.ADD else _Product if op is ops.MUL else _Extreme)(dtype)


class _Groups:
    """The groups of a reduction or a scan of one operand. A scan has one for each element."""

    def __init__(self, entry: TapeEntry) -> None:
        self._entry, self._fold = entry, entry.data
        self._source = next(filter(None, entry.sources))

    def collect(self, op: ops.Op, x: FlatBase, **changes: Any) -> FlatBase:
        """Combines values over each group, with the entry's fold but for `op` and the `changes`."""
        entry, node = self._entry, at_full_size(x, self._source.shape)._node
        fold = self._fold._replace(op=op, **changes)
        fold = as_flagged(fold) if entry.op is g.SCAN else fold
        return record(type(x), entry.op, entry.shape, (node,), fold)

    def spread(self, y: FlatBase) -> FlatBase:
        """Gives each member the value of its group: the transpose of collecting sums."""
        if self._entry.op is g.SCAN:
            return self.collect(ops.ADD, y, reverse=not self._fold.reverse)
        block, width = self._fold.block, self._fold.width
        if y._size == 1:
            return y
        if width is None:
            return _view(y, self._source.shape[0], (1, 0), (block,))
        rows = -(-block // width)
        padded = _view(y, y._size * rows, (width, 0, 1), (rows, width))
        if rows * width == block:
            return padded
        return _view(padded, self._source.shape[0], (rows * width, 1), (block,))

    def factors(self, is_forward: bool) -> list[tuple[Factor, Factor]]:
        """Pairs of an own factor and a common one."""
        rule, (x,) = group_partials(self._fold.op, self._entry.dtype), saved(self._entry)
        y = self.spread(result(self._entry)) if rule.needs_result else None
        tallies = [self.collect(op, values) for op, values in rule.tallies(x, y)]
        return list(zip(rule.own(x, y, is_forward), rule.common(tallies, is_forward), strict=True))

    def leaders(self) -> FlatBase:
        """For a running minimum or maximum, the index that each result comes from, or a bad one."""
        (x,) = saved(self._entry)
        cls = x._family.counter(x._size)
        leads = (x == self.collect(self._fold.op, x, exclusive=False)) | (x != x)
        latest = ops.MIN if self._fold.reverse else ops.MAX
        return self.collect(
            latest, select(leads, arange(cls, x._size), identity(latest, cls._dtype))
        )


def _view(x: FlatBase, size: int, strides: g.Shape, extents: g.Shape) -> FlatBase:
    return record(type(x), g.VIEW, (size,), (x._node,), g.AffineMap(0, strides, extents))


def _follows_leaders(entry: TapeEntry) -> bool:
    return entry.op is g.SCAN and entry.data.op in (ops.MIN, ops.MAX)


def _forward(entry: TapeEntry, tangents: list[FlatBase]) -> FlatBase:
    if len(tangents) > 1:
        shape = next(filter(None, entry.sources)).shape
        return sum_together(
            *[at_full_size(entry.cls(0) if x is None else x, shape) for x in tangents]
        )
    groups, (tangent,) = _Groups(entry), tangents
    if _follows_leaders(entry):
        source = at_full_size(tangent, entry.shape)
        return reads.read("scan", entry.cls, source, groups.leaders(), checked=False)
    if entry.data.op is not ops.ADD:
        tangent = at_least(working_type(entry.dtype), tangent)
    terms = [
        times(groups.collect(ops.ADD, times(tangent, own)), common)
        for own, common in groups.factors(is_forward=True)
    ]
    return at_most(entry.dtype, total(terms))


def _backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    if len(entry.sources) > 1:
        for place, source in enumerate(entry.sources):
            accumulator.add(
                source, cotangent if cotangent._size == 1 else view(cotangent, place, 1, 1)
            )
        return
    groups, (source,) = _Groups(entry), entry.sources
    assert source is not None
    if _follows_leaders(entry):
        access, everyone = g.Access("scan", None, 0, entry.shape), entry.family[BOOL](True)
        accumulator.add_at(
            source, Indexing(access, groups.leaders()._node, everyone._node), cotangent
        )
        return
    if entry.op is g.SCAN:
        cotangent = at_least(working_type(entry.dtype), cotangent)
    for own, common in groups.factors(is_forward=False):
        accumulator.add(source, times(groups.spread(times(cotangent, common)), own))


RULES[g.REDUCE] = RULES[g.SCAN] = Rules(_forward, _backward, takes_wide=True)
