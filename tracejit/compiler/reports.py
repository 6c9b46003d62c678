"""Tells the host of bad indices. `Role.FAULTS` describes the buffer."""

from __future__ import annotations

from tracejit.compiler.terms import GatherAttributes, ScatterAttributes, Term
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import INT64
from tracejit.ir.kernel import UNIFORM, Operand, Role, Value

# On a GPU, a branch keeps the loads after it from starting early. With no branch at all, the
# assembler would start so many that it ran out of registers.
_REPORTS_PER_BRANCH = 9


class Reports:
    def __init__(self, b: Builder, terms: tuple[Term, ...]) -> None:
        self._b, self._count = b, 0
        self._checked = tuple(
            position
            for position, term in enumerate(terms)
            if isinstance(term.attribute, GatherAttributes | ScatterAttributes)
            and term.attribute.checked
        )
        self.slots = {position: 1 + 2 * number for number, position in enumerate(self._checked)}

    def add(self, slot: Operand, index: Value, bad: Value) -> None:
        b = self._b
        faults, slot = (
            b.parameter("faults", INT64, Role.FAULTS, self._checked),
            b.coerce(slot, INT64),
        )
        self._count += 1
        if b.target.gpu and self._count % _REPORTS_PER_BRANCH:
            zero, one = b.constant(0, INT64), b.constant(1, INT64)
            for place, value in ((zero, one), (slot, one), (slot + 1, index.cast(INT64))):
                b.scatter(faults, place, value, bad)
            return

        def start() -> tuple[list[Value], Value]:
            with b.when(b.any(bad), "bad_index", rare=True) as block:
                lane = b.apply(ops.TZCNT, b.ballot(bad)) if bad.kind is not UNIFORM else 0
                culprit = b.extract(index, lane).cast(INT64)
                # If this store comes first, NVIDIA's assembler takes four times the registers.
                b.store(faults, 0, 1)
                return block, culprit

        # The columns of a row have one index, and so share the test.
        block, culprit = b.once(("report", bad, index), start)
        with b.within(block):
            b.store(faults, slot, 1)
            b.store(faults, slot + 1, culprit)
