"""Places the terms of a fusion in its loops and branches, and finds which are uniform.

This is global code motion and divergence analysis, for regions; loop *nests* are another matter. A
term is placed by what it depends on, whichever body traced it. So work that a loop does not change
is done before it, and work that only one arm of a branch needs is done in that arm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tracejit.compiler.terms import Block, Control, Fusion, Term
from tracejit.ir import graph as g

BlockId = tuple[int, int]  # A region's position, and which of its blocks.
Path = tuple[BlockId, ...]  # From the outermost inwards.

_OUTSIDE: BlockId = (2**62, 0)  # Of two nested blocks, the inner one's region comes first.


def splice(terms: list[Term], region: Term) -> Term:
    """Appends a region's body to `terms`, and gives the region's term with the new positions."""
    control: Control = region.attribute
    moved = dict(zip(control.inputs, region.operands, strict=True))

    def renumbered(positions: Iterable[int]) -> tuple[int, ...]:
        return tuple([moved[position] for position in positions])

    for position, term in enumerate(control.terms):
        if position not in moved:
            term = Term(term.op, term.dtype, renumbered(term.operands), region.single, *term[4:])
            terms.append(splice(terms, term) if term.op is g.REGION else term)
            moved[position] = len(terms) - 1
    blocks = tuple(
        Block(moved[condition], moved[mask], renumbered(statements), renumbered(results))
        for condition, mask, statements, results in control.blocks
    )
    control = control._replace(
        blocks=blocks,
        state=tuple((moved[parameter], moved[first]) for parameter, first in control.state),
        locals=tuple((moved[memory], renumbered(rows)) for memory, rows in control.locals),
        memories=renumbered(control.memories),
        cost=control.cost - sum(term.cost for term in control.terms if term.operands),
        terms=(),
        inputs=(),
    )
    inner = [p for block in blocks for p in (block.condition, *block.statements, *block.results)]
    return region._replace(operands=(*region.operands, *inner), attribute=control)


class Nesting:
    """The analysis of one fusion. Regions and other terms are given by their positions."""

    def __init__(self, fusion: Fusion) -> None:
        self._terms = terms = fusion.terms
        self._controls: dict[int, Control] = {
            position: term.attribute for position, term in enumerate(terms) if term.op is g.REGION
        }
        # For each region, the `RESULT` term of each slot that is used.
        self.results: defaultdict[int, dict[int, int]] = defaultdict(dict)
        # For each region, the slots that it must compute.
        self.slots: defaultdict[int, set[int]] = defaultdict(set)
        # For each region, the terms to compute before it is entered.
        self.before: defaultdict[int, list[int]] = defaultdict(list)
        # Of those, the terms that its blocks use.
        self.captured: defaultdict[int, list[int]] = defaultdict(list)
        self.outermost: list[int] = []  # The regions that are in no other, in order.
        # For each block, the terms that it computes itself.
        self.work: defaultdict[BlockId, list[int]] = defaultdict(list)
        self.homes: dict[int, Path] = {}  # For each live term, the blocks around it.
        roots = [link for position in fusion.outputs for link in fusion.chain(position)]
        self._live = self._find_live(roots)
        self._place(roots)
        self.varying = self.varying_with([])  # The terms that are not uniform.

    def _lanewise(self, position: int) -> tuple[int, ...]:
        """The operands that a term needs at its own index."""
        term = self._terms[position]
        return term.operands[term.indexed :]

    def _needs(self, region: int, slots: Iterable[int]) -> Iterator[tuple[int, int | None]]:
        """The terms behind some results of a region, each with the block that needs it, if any."""
        control = self._controls[region]
        for slot in slots:
            if control.state:
                yield control.state[slot][1], None
            for number, block in enumerate(control.blocks):
                yield block.results[slot], number

    def _always_needs(self, region: int) -> Iterator[tuple[int, int | None]]:
        """Like `_needs`, for what a region needs whichever of its results are used."""
        control = self._controls[region]
        for _, rows in control.locals:
            yield from ((row, None) for row in rows)
        for number, block in enumerate(control.blocks):
            yield block.condition, None
            yield from ((statement, number) for statement in block.statements)

    def _find_live(self, roots: list[int]) -> set[int]:
        """The terms that the roots need. Also fills in `results` and `slots`."""
        slot_of = {
            parameter: (region, slot)
            for region, control in self._controls.items()
            for slot, (parameter, _) in enumerate(control.state)
        }
        live, stack = set(), roots[:]
        while stack:
            position = stack.pop()
            if position in live:
                continue
            live.add(position)
            term = self._terms[position]
            if term.op is g.REGION:
                stack += [needed for needed, _ in self._always_needs(position)]
                stack += [parameter for parameter, _ in term.attribute.state[:1]]
                continue
            stack += self._lanewise(position)
            if term.op is g.RESULT and term.operands[0] in self._controls:
                region, slot = term.operands[0], term.attribute
                self.results[region][slot] = position
                if slot < len(self._controls[region].blocks[0].results):
                    slot_of[position] = region, slot
            if position in slot_of:
                region, slot = slot_of[position]
                self.slots[region].add(slot)
                stack += [needed for needed, _ in self._needs(region, [slot])]
        return live

    def _floors(self) -> list[BlockId]:
        """For each term, the innermost block that it cannot leave."""
        floors = [_OUTSIDE] * len(self._terms)
        for region, control in self._controls.items():
            for number, block in enumerate(control.blocks):
                floors[block.mask] = (region, number)
            for parameter, _ in control.state:
                floors[parameter] = (region, 0)
        for position, term in enumerate(self._terms):
            if term.operands:
                around = (floors[p] for p in term.operands if floors[p][0] > position)
                floors[position] = min(around, default=_OUTSIDE)
        return floors

    def _place(self, roots: list[int]) -> None:
        """Gives each live term its home, users first. Fills in `before`, `captured` and `work`."""
        floors, paths = self._floors(), dict[BlockId, Path]({_OUTSIDE: ()})
        uses: defaultdict[int, set[Path]] = defaultdict(set, {root: {()} for root in roots})
        for position in sorted(self._live, reverse=True):
            term, home = self._terms[position], paths[floors[position]]
            maker = self._terms[term.operands[0]] if term.op is g.RESULT else term
            if term.op.reference is not None or maker.op in (g.GATHER, g.MATVEC):
                home = self._sunk(home, uses[position])
            self.homes[position] = home
            for region in {path[len(home)][0] for path in uses[position] if len(path) > len(home)}:
                self.before[region].append(position)
                self.captured[region].append(position)
            if home:
                self.work[home[-1]].append(position)
            elif term.op is g.REGION:
                self.outermost.insert(0, position)
            if term.op is not g.REGION:
                for operand in self._lanewise(position):
                    uses[operand].add(home)
                continue
            for number in range(len(term.attribute.blocks)):
                paths[position, number] = (*home, (position, number))
            needs = (*self._always_needs(position), *self._needs(position, self.slots[position]))
            for needed, block in needs:
                uses[needed].add(home if block is None else paths[position, block])
                if block is None:
                    self.before[position].append(needed)

    def _sunk(self, home: Path, uses: set[Path]) -> Path:
        """The innermost arm inside `home` that holds all the `uses`, with no loop on the way."""
        for sites in list(zip(*uses, strict=False))[len(home) :]:
            if len(set(sites)) > 1 or self._controls[sites[0][0]].state:
                break
            home += sites[:1]
        return home

    def varying_with(self, given: Iterable[int]) -> set[int]:
        """The terms that may differ between active lanes, if the `given` ones are taken to."""
        feeds: defaultdict[int, list[int]] = defaultdict(list)
        stack = list(given)
        for position in self._live:
            term = self._terms[position]
            if term.op is g.REGION:
                for source, user in self._carried(position):
                    feeds[source].append(user)
            elif self._starts_varying(term):
                stack.append(position)
            else:
                for operand in self._lanewise(position):
                    feeds[operand].append(position)
        varying = set()
        while stack:
            position = stack.pop()
            if position not in varying:
                varying.add(position)
                stack += feeds[position]
        return varying

    def _starts_varying(self, term: Term) -> bool:
        if term.op is g.GATHER:
            return self._terms[term.operands[0]].op in g.SYMBOLS
        if term.op is g.RESULT and term.operands[0] in self._controls:
            return term.attribute >= len(self._controls[term.operands[0]].blocks[0].results)
        return term.op is g.FETCHED or (
            term.op in (g.BUFFER, g.IOTA, g.VIEW, g.ROLL) and not term.single
        )

    def _carried(self, region: int) -> Iterator[tuple[int, int]]:
        """A region's dependences, as pairs of terms: if the first varies, so does the second."""
        control = self._controls[region]
        for (parameter, first), following in zip(
            control.state, control.blocks[0].results, strict=False
        ):
            yield from ((first, parameter), (following, parameter))
        for slot, result in self.results[region].items():
            if slot < len(control.state):
                yield from ((control.state[0][0], result), (control.state[slot][0], result))
            elif slot < len(control.blocks[0].results):
                for block in control.blocks:
                    yield from ((block.condition, result), (block.results[slot], result))
