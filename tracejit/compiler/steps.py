"""Writes out the kernels that `schedule` has decided on, each with the reason for its cut."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.compiler.placement import splice
from tracejit.compiler.terms import Fusion, Graph, Term, reachable
from tracejit.ir import graph as g
from tracejit.ir.sizes import STRIDES

_NOUNS = {
    g.REDUCE: "reduction",
    g.SCAN: "scan",
    g.DOT: "matrix product",
    g.MATMUL: "matrix product",
    g.CALL: "library call",
    g.NEST: "loop nest",
    g.COMPRESS: "compress",
    g.INTERLEAVE: "complex array's interleaving",
}


class Decisions(NamedTuple):
    """The scheduler's results. `schedule._Scheduler` describes its fields of the same names."""

    terms: list[Term]
    stored: set[int]
    follows: dict[int, int]
    after: dict[int, list[int]]
    reasons: dict[int, str]
    rank: dict[int, int]  # Each term's place in the order of the code.


class ScheduledKernel(NamedTuple):
    """One kernel of a schedule, and how its terms relate to the graph's."""

    fusion: Fusion
    # For each of the fusion's terms, its position in the graph, or its region's.
    members: tuple[int, ...]
    domain: int  # A position in the launch's list of sizes.
    cut: str | None  # Why it is not fused with an earlier step. None for the first.


def make_step(
    graph: Graph, decisions: Decisions, stored: list[int], domain: int, is_first: bool
) -> ScheduledKernel:
    """The step that stores the terms in `stored`, with every inline term that they need."""
    own = set(stored)

    def is_input(position: int) -> bool:
        return position in decisions.stored and position not in own

    needed = reachable(own, lambda x: () if is_input(x) else decisions.terms[x].operands)
    inputs = set(filter(is_input, needed))
    members: list[int] = []
    local: dict[int, int] = {}
    terms: list[Term] = []
    views: dict[tuple[int, ...], int] = {}  # By their extents.
    targets: dict[int, int] = {}  # By their sizes.
    for position in sorted(needed, key=decisions.rank.__getitem__):
        op, dtype, operands, single, attribute, line = decisions.terms[position]
        if position in inputs:
            op, operands, attribute, line = g.BUFFER, (), None, None
        elif op is g.VIEW:
            extents = graph.sizes[position][STRIDES + attribute.rank :]
            attribute = attribute._replace(like=views.setdefault(extents, len(terms)))
        elif op is g.SCATTER and attribute.dense:
            size = graph.sizes[position][0]
            attribute = attribute._replace(like=targets.setdefault(size, len(terms)))
        term = Term(op, dtype, tuple([local[p] for p in operands]), single, attribute, line)
        terms.append(splice(terms, term) if op is g.REGION else term)
        members += [position] * (len(terms) - len(members))
        local[position] = len(terms) - 1
    outputs = tuple(
        local[position]
        for position in stored
        if position not in decisions.follows
        and decisions.terms[position].op not in g.SEVERAL_RESULTS
    )
    cut = None if is_first else _cut(decisions, stored, inputs)
    bounds = _shared_bounds(terms, [graph.sizes[position][0] for position in members])
    return ScheduledKernel(
        Fusion(tuple(terms), outputs, domain == 0, bounds), tuple(members), domain, cut
    )


def _shared_bounds(terms: list[Term], sizes: list[int]) -> tuple[tuple[int, int], ...]:
    """`Fusion.bounds`, given each term's size.

    Only accesses with one index are matched, since their arrays are seldom of one size by chance,
    which would make the kernel depend on it.
    """
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for position, term in enumerate(terms):
        if term.op is g.GATHER or term.op is g.SCATTER:
            array = whole = term.operands[0]
            if terms[array].op is g.MEMORY:
                whole = terms[array].operands[0]
            if terms[array].op is not g.LOCAL:
                groups.setdefault((term.operands[1], sizes[whole]), []).append((position, array))
    shared = [group for group in groups.values() if len({array for _, array in group}) > 1]
    return tuple([(position, group[0][1]) for group in shared for position, _ in group])


def _cut(decisions: Decisions, stored: list[int], inputs: set[int]) -> str:
    """Why these terms are not in an earlier kernel."""
    last = max(inputs, key=decisions.rank.__getitem__, default=None)
    awaited = [p for position in stored for p in decisions.after.get(position, ())]
    for position in (last, *awaited):
        if position in decisions.reasons:
            return decisions.reasons[position]
    if last is not None and (op := decisions.terms[last].op) in g.BARRIERS:
        kind = _NOUNS.get(op, "scatter")
        return f"it needs the finished result of a {kind}"
    if set(awaited) - set(stored):
        return "it updates an array in place, which an earlier kernel has to read first"
    if last is None:
        return "it runs over another size, or along another axis"
    return "it reads an earlier kernel's result at other indices, or broadcasts it"
