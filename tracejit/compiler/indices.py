"""Analyses the indices of gathers and scatters, to find those that touch consecutive elements.

An integer term is read as a `LinearForm` of other terms. That holds modulo the range of its type,
so nothing is assumed about overflow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from tracejit.compiler.terms import Term
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.ops import Op

_DEEPEST = 8


class LinearForm(NamedTuple):
    """`constant + sum(term * factor)`."""

    factors: frozenset[tuple[int, int]]  # Terms, each with its factor.
    constant: int


class IndexAnalysis:
    """Answers questions about a fusion's terms. An `access` is a gather's or scatter's position."""

    def __init__(self, terms: tuple[Term, ...], constants: Mapping[int, bytes]) -> None:
        self._terms, self._constants = terms, constants
        self._forms: dict[int, LinearForm] = {}

    @cached_property
    def value_numbers(self) -> list[int]:
        """For each term, the position of the first term that is sure to have the same value."""
        seen: dict[Hashable, int] = {}
        value_numbers: list[int] = []
        for position, term in enumerate(self._terms):
            key: Hashable = position
            if position in self._constants:
                key = term.dtype, self._constants[position]
            elif term.op.reference is not None:
                key = term.op, term.dtype, *[value_numbers[operand] for operand in term.operands]
            value_numbers.append(seen.setdefault(key, position))
        return value_numbers

    def linear_form(self, position: int, depth: int = _DEEPEST) -> LinearForm:
        """An integer term as a sum of others, looking through `depth` levels of arithmetic."""
        position = self.value_numbers[position]
        if position not in self._forms:
            self._forms[position] = self._expanded(position, depth) or _alone(position)
        return self._forms[position]

    def _expanded(self, position: int, depth: int) -> LinearForm | None:
        """The linear form of a constant, a sum or a multiple, and None for any other term."""
        term = self._terms[position]
        if position in self._constants:
            return LinearForm(frozenset(), int(term.dtype.decode(self._constants[position])))
        is_reinterpreted = term.op in (ops.CAST, ops.BITCAST) and (
            (old := self._terms[term.operands[0]].dtype).is_integer and old.bits == term.dtype.bits
        )
        if not depth or not (is_reinterpreted or term.op in (ops.ADD, ops.SUB, ops.MUL, ops.FMA)):
            return None
        parts = [self.linear_form(operand, depth - 1) for operand in term.operands]
        weights = [1, -1 if term.op is ops.SUB else 1]
        if term.op in (ops.MUL, ops.FMA):
            scale = next((x for x in parts[:2] if not x.factors), None)
            if scale is None:
                return None
            parts.remove(scale)
            weights[0] = scale.constant
        factors, constant = Counter[int](), 0
        for part, weight in zip(parts, weights, strict=False):
            factors.update({other: factor * weight for other, factor in part.factors})
            constant += part.constant * weight
        return LinearForm(frozenset(x for x in factors.items() if x[1]), constant)

    def _is_plain(self, access: Term) -> bool:
        is_wide = self._terms[access.operands[1]].dtype.bits >= 32
        is_special = access.attribute.wraps or access.attribute.huge
        return is_wide and access.row_length == 1 and not is_special

    def counts_up(self, access: int) -> bool:
        """Whether the index of a gather or a scatter is the lane's own, plus one number for all."""
        return self._is_plain(self._terms[access]) and self._varying(access) == [(g.IOTA, 1)]

    def has_rows(self, access: int) -> bool:
        """Whether a gather's index mostly counts up, as where whole rows of a matrix are taken."""
        term, terms = self._terms[access], self._terms
        if term.op is not g.GATHER or term.row_length != 1:
            return False
        found = [(terms[x], factor) for x, factor in self.linear_form(term.operands[1]).factors]
        found = [(terms[x.operands[0]] if x.op is ops.CAST else x, factor) for x, factor in found]
        moving = [(x, n) for x, n in found if x.op is not g.VIEW or x.attribute.stride != 0]
        if len(moving) != 1 or moving[0][0].op is not g.VIEW:
            return False
        view, factor = moving[0]
        is_range = terms[view.operands[0]].op is g.IOTA and view.attribute.stride == factor == 1
        return is_range and not view.attribute.narrow

    def is_scattered(self, access: int) -> bool:
        """Whether each lane of a gather or a scatter needs an address of its own."""
        return bool(self._varying(access)) and not (self.counts_up(access) or self.has_rows(access))

    def _varying(self, access: int) -> list[tuple[Op, int]]:
        """The operation and the factor of each part of an index that differs between lanes."""
        factors = self.linear_form(self._terms[access].operands[1]).factors
        return [(self._terms[p].op, factor) for p, factor in factors if not self._is_shared(p)]

    def _is_shared(self, position: int) -> bool:
        return self._terms[position].single or self._terms[position].op in g.SCALARS


def _alone(position: int) -> LinearForm:
    return LinearForm(frozenset({(position, 1)}), 0)
