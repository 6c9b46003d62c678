"""What can be told about indices from the terms that compute them.

An integer term is read as a sum of other terms, with constant factors, and a constant. That holds
modulo the range of its type, so nothing is assumed about overflow.

Tells the host of bad indices. `Role.FAULTS` describes the buffer.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from tracejit.compiler.terms import GatherAttributes, ScatterAttributes, Term
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import UNIFORM, Operand, Role, Value
from tracejit.ir.ops import Op

_DEEPEST = 8


class Sum(NamedTuple):
    factors: frozenset[tuple[int, int]]  # Terms, each with its factor.
    constant: int


class Indices:
    def __init__(self, terms: tuple[Term, ...], constants: Mapping[int, bytes]) -> None:
        self._terms, self._constants = terms, constants
        self._sums: dict[int, Sum] = {}

    @cached_property
    def firsts(self) -> list[int]:
        """For each term, the first that is computed in the same way."""
        seen: dict[Hashable, int] = {}
        firsts: list[int] = []
        for position, term in enumerate(self._terms):
            key: Hashable = position
            if position in self._constants:
                key = term.dtype, self._constants[position]
            elif term.op.reference is not None:
                key = term.op, term.dtype, *[firsts[operand] for operand in term.operands]
            firsts.append(seen.setdefault(key, position))
        return firsts

    def sum_of(self, position: int, depth: int = _DEEPEST) -> Sum:
        position = self.firsts[position]
        if position not in self._sums:
            self._sums[position] = self._expanded(position, depth) or _alone(position)
        return self._sums[position]

    def _expanded(self, position: int, depth: int) -> Sum | None:
        term = self._terms[position]
        if position in self._constants:
            return Sum(frozenset(), int(term.dtype.decode(self._constants[position])))
        is_renamed = term.op in (ops.CAST, ops.BITCAST) and (
            (old := self._terms[term.operands[0]].dtype).is_integer and old.bits == term.dtype.bits
        )
        if not depth or not (is_renamed or term.op in (ops.ADD, ops.SUB, ops.MUL, ops.FMA)):
            return None
        parts = [self.sum_of(operand, depth - 1) for operand in term.operands]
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
        return Sum(frozenset(x for x in factors.items() if x[1]), constant)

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
        found = [(terms[x], factor) for x, factor in self.sum_of(term.operands[1]).factors]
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
        factors = self.sum_of(self._terms[access].operands[1]).factors
        return [(self._terms[p].op, factor) for p, factor in factors if not self._is_shared(p)]

    def _is_shared(self, position: int) -> bool:
        return self._terms[position].single or self._terms[position].op in g.SCALARS


def _alone(position: int) -> Sum:
    return Sum(frozenset({(position, 1)}), 0)


# On a GPU, a branch keeps the loads after it from starting early, so several reports share one.
# With no branch at all, the assembler would start so many that it ran out of registers.
_REPORTS_PER_BRANCH = 8


class Reports:
    def __init__(self, b: Builder, terms: tuple[Term, ...]) -> None:
        self._b = b
        self._checked = tuple(
            position
            for position, term in enumerate(terms)
            if isinstance(term.attribute, GatherAttributes | ScatterAttributes)
            and term.attribute.checked
        )
        self.slots = {position: 1 + 2 * number for number, position in enumerate(self._checked)}

    @property
    def _faults(self) -> Value:
        return self._b.parameter("faults", INT64, Role.FAULTS, self._checked)

    def add(self, slot: Operand, index: Value, bad: Value) -> None:
        b, faults, slot = self._b, self._faults, self._b.coerce(slot, INT64)
        if b.target.gpu:
            waiting = b.deferred("reports", self._report_together)
            waiting.append((slot, index, bad))
            if len(waiting) == _REPORTS_PER_BRANCH:
                self._report_together(waiting)
            return

        def start() -> tuple[list[Value], Value]:
            with b.when(b.any(bad), "bad_index", rare=True) as block:
                lane = b.apply(ops.TZCNT, b.ballot(bad)) if bad.kind is not UNIFORM else 0
                culprit = b.extract(index, lane).cast(INT64)
                b.store(faults, 0, 1)
                return block, culprit

        # The columns of a row have one index, and so share the test.
        block, culprit = b.once(("report", bad, index), start)
        with b.within(block):
            b.store(faults, slot, 1)
            b.store(faults, slot + 1, culprit)

    def _report_together(self, waiting: list[tuple[Value, Value, Value]]) -> None:
        b, one = self._b, self._b.constant(1, INT64)
        is_any = functools.reduce(operator.or_, [x[2] for x in waiting], b.constant(False, BOOL))
        with b.when(b.any(is_any), "bad_index", rare=True):
            for slot, index, bad in waiting:
                b.scatter(self._faults, slot, one, bad)
                b.scatter(self._faults, slot + 1, index.cast(INT64), bad)
            b.store(self._faults, 0, 1)
        waiting.clear()
