"""Finds where to split a kernel that is too large. LLVM's time grows faster than a kernel does.

Pieces of a repetitive program are mostly alike, and so share their code.
"""

from __future__ import annotations

import zlib
from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import accumulate

from tracejit.compiler.terms import Output, Term, reachable
from tracejit.ir import graph as g

# The weight at which a kernel is split, and the least of a piece: with many lanes, and with few.
_TOO_LONG, _PIECE = (8000, 4000), (2500, 600)
# Weights of a scalar and an input, which may each hold a register throughout, and the most for an
# operation.
_LEAF, _INPUT, _HEAVIEST = 2, 12, 16
_MOST_LIVE = 16  # For many lanes. Each value that passes between two pieces becomes an array.
_CONTEXT = 8  # So many terms before a cut are hashed, to choose between equally good cuts.
# The weight of outputs at which a kernel is split, and that of a group.
_TOO_WIDE, _GROUP = 192, 64
_SINK = 8  # The weight of any output but a plain store: it has loops or stages of its own.


def computed_by(terms: Sequence[Term], outputs: Sequence[int], stored: Container[int]) -> set[int]:
    """The outputs, and the terms that their kernel computes on the way."""
    return reachable(
        outputs, lambda x: [y for y in terms[x].operands if y not in stored and terms[y].operands]
    )


def long_cuts(
    terms: Sequence[Term], members: Sequence[int], storable: Container[int], is_small: bool
) -> list[tuple[int, int]]:
    """Where to cut a long kernel, as pairs of an operand to store and a user for a later kernel.

    `members` are the kernel's terms in order, and `is_small` says that it has few lanes.
    """
    places, seen, weights = {x: place for place, x in enumerate(members)}, set[int](), []
    last = list(range(len(members)))  # Where each is last used.
    for place, position in enumerate(members):
        term = terms[position]
        weights.append(len(term.attribute.terms) if term.op is g.REGION else _weight(term))
        for operand in term.operands:
            if operand in places:
                last[places[operand]] = place
            elif operand not in seen:
                seen.add(operand)
                weights[-1] += _LEAF if terms[operand].op in g.SCALARS else _INPUT
    if sum(weights) <= _TOO_LONG[is_small]:
        return []
    changes = [0] * len(members)
    for place, position in enumerate(members):
        count = int(not is_small) if position in storable else _MOST_LIVE + 1
        changes[place] += count
        changes[last[place]] -= count
    names = [zlib.crc32(terms[position].op.name.encode()) for position in members]
    contexts = [hash((*names[max(end - _CONTEXT, 0) : end + 1],)) for end in range(len(names))]
    pieces = _pieces(
        list(zip(accumulate(changes), contexts, strict=True)), weights, _PIECE[is_small]
    )
    return [
        (operand, position)
        for place, position in enumerate(members)
        for operand in terms[position].operands
        if operand in places and pieces[places[operand]] < pieces[place]
    ]


def _weight(term: Term) -> int:
    return min(max(term.cost, 1), _HEAVIEST)


def _pieces(ends: list[tuple[int, int]], weights: list[int], least: int) -> list[int]:
    """The number of the piece that each term goes to, for pieces that weigh at least `least`.

    `ends` has, for each term, how many values are live after it, and a hash of the terms before it.
    A piece ends at the least such pair within reach, so repeated code is cut into equal pieces.
    """
    totals, pieces = [0, *accumulate(weights)], list[int]()
    reach, number = least, 0
    while reach + least < totals[-1]:
        window = range(bisect_left(totals, reach) - 1, bisect_left(totals, reach + least))
        end = min(window, key=ends.__getitem__)
        if ends[end][0] > _MOST_LIVE:
            reach += least
            continue
        pieces += [number] * (end + 1 - len(pieces))
        reach, number = totals[end + 1] + least, number + 1
    return pieces + [number] * (len(weights) - len(pieces))


def wide_groups(
    terms: Sequence[Term], outputs: list[int], stored: Container[int], leaders: dict[int, int]
) -> list[list[int]]:
    """Splits a kernel's outputs into groups that run in turn, unless too much work would repeat.

    An output that is a key of `leaders` stays in the group of its leader.
    """
    weights = {
        x: 1 if terms[x].output is Output.STORE else _SINK for x in outputs if x not in leaders
    }
    if sum(weights.values()) <= _TOO_WIDE:
        return [outputs]
    numbers = {
        x: (end - 1) // _GROUP for x, end in zip(weights, accumulate(weights.values()), strict=True)
    }
    groups: dict[int, list[int]] = {number: [] for number in numbers.values()}
    for position in outputs:
        leader = position
        while leader in leaders:
            leader = leaders[leader]
        groups[numbers[leader]].append(position)
    room = 2 * len(computed_by(terms, outputs, stored))  # For the work that several repeat.
    for group in groups.values():
        if (room := room - len(computed_by(terms, group, stored))) < 0:
            return [outputs]
    return list(groups.values())
