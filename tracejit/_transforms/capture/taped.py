"""A `Function` together with its tape, so that inlining it gives tracked nodes.

`close` makes one from traced nodes, `TapedFunction.inline` applies it, and `Resolver` specialises
one with symbolic sizes to the sizes of a call.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tracejit._ops.flat import reads, tracking
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._typed.arrays.copying import ARGUMENT
from tracejit.ir import graph as g
from tracejit.ir.dtypes import DType
from tracejit.ir.function import Function, FunctionBuilder, Step
from tracejit.ir.graph import Node, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.lines import line_of, note_line, noted
from tracejit.runtime.symints import Encoded, ShapeEnv, SymInt, value_of

_Item = Node | TapeEntry


class TapeStep(NamedTuple):
    """A `TapeEntry` as plain data, with numbers for entries and the function's slots for nodes."""

    op: Op
    dtype: DType
    shape: g.Shape
    family: Family
    sources: tuple[int | None, ...]
    saved: tuple[int | None, ...]
    data: Any
    result: int | None  # -1 if the rule needs it, and has to compute it again.
    is_cut: bool
    line: g.Location | None


class TapedFunction(NamedTuple):
    """A function and its tape. Entries are numbered: the parameters' first, then the `tape`'s."""

    function: Function
    tape: list[TapeStep]
    entries: dict[int, int]  # For each slot of a tracked step, the number of its entry.
    lines: dict[int, g.Location]  # By slot, of the steps that were traced with one.

    def inline(self, arguments: Sequence[Node]) -> list[Node]:
        """The results, tracked as if the code had run on these."""
        nodes, _ = self.expand(arguments, [tracking.if_tracked(x.entry) for x in arguments])
        return [nodes[slot] for slot in self.function.results]

    def expand(
        self, arguments: Sequence[Node], sources: Sequence[TapeEntry | None]
    ) -> tuple[list[Node], list[TapeEntry | None]]:
        """The node in each slot and the entry with each number, given those of the arguments."""
        nodes, entries = self.function.inline(arguments, next(reads.timestamps)), list(sources)
        for slot, line in self.lines.items():
            note_line(nodes[slot], line)
        if any(sources):
            for step in self.tape:
                own = tuple([None if x is None else entries[x] for x in step.sources])
                entries.append(_entry(step, own, nodes) if any(own) else None)
            for slot, number in self.entries.items():
                nodes[slot].entry = entries[number]
        return nodes, entries

    def may_be_tracked(self, slot: int) -> bool:
        return slot in self.entries or slot < len(self.function.parameters)


def _entry(step: TapeStep, sources: tuple[TapeEntry | None, ...], nodes: list[Node]) -> TapeEntry:
    saved = tuple([None if x is None else nodes[x] for x in step.saved])
    like = make_node(step.op, step.dtype, step.shape)
    entry = tracking.make_entry(step.op, like, step.family, sources, saved, step.data)
    entry.is_cut = step.is_cut
    if step.line is not None:
        noted.put(entry, step.line)
    if step.result is not None:
        entry.result = weakref.ref(like if step.result < 0 else nodes[step.result])
    return entry


def close(
    parameters: Sequence[Node], results: Sequence[Node], oldest: int, captures: bool = True
) -> tuple[TapedFunction, list[Node]]:
    """The function from `parameters` to `results`, and the outside nodes that it captures.

    Captured nodes are those that do not depend on the parameters. They become further parameters,
    or without `captures`, part of the function. Tape entries from before the serial `oldest` are
    always outside it.
    """
    own: set[_Item] = {*parameters, *filter(None, [x.entry for x in parameters])}
    links = _links(results, own, oldest)
    inner = _dependent(links, own, oldest) if captures else set(links)
    used = dict.fromkeys([*results, *[x for user in links if user in inner for x in links[user]]])
    outer = [x for x in used if x not in inner and x not in own]
    captured = [x for x in outer if type(x) is Node and not _is_constant(x)]
    numbers: dict[Any, Any] = {x.entry: n for n, x in [*enumerate([*parameters, *captured])][::-1]}
    for entry in outer:
        if type(entry) is TapeEntry and entry not in numbers:  # Its value is never needed.
            numbers[entry] = len(parameters) + len(captured)
            captured.append(
                make_node(g.LITERAL, entry.dtype, entry.shape, (), bytes(entry.dtype.size))
            )
            captured[-1].entry = entry
    order = sorted([x for x in inner if type(x) is TapeEntry], key=lambda entry: entry.serial)
    count = len(parameters) + len(captured)
    numbers |= {entry: number for number, entry in enumerate(order, count)} | {None: None}
    builder = FunctionBuilder([*parameters, *captured], keeps_aliases=True)
    slots = builder.add(results)
    builder.add([x for entry in order for x in entry.saved if x is not None])
    tape = [_step(entry, numbers, builder.slots) for entry in order]
    entries = {n: numbers[x.entry] for x, n in builder.slots.items() if n >= count and x.entry}
    steps = builder.slots.items() if noted else ()
    lines = {n: line for x, n in steps if n >= count and (line := line_of(x))}
    return TapedFunction(builder.function(slots), tape, entries, lines), captured


def _links(results: Sequence[Node], own: set[_Item], oldest: int) -> dict[_Item, list[_Item]]:
    """For each node and new tape entry that the results need, the items that it holds."""
    links: dict[_Item, list[_Item]] = {}
    stack: list[_Item] = list(results)
    while stack:
        if (item := stack.pop()) in links or item in own:
            continue
        if not isinstance(item, TapeEntry):
            links[item] = list(filter(None, (*item.operands, item.entry)))
        elif item.serial >= oldest:
            links[item] = list(filter(None, (*item.sources, *item.saved)))
        stack += links.get(item, ())
    return links


def _dependent(links: dict[_Item, list[_Item]], own: set[_Item], oldest: int) -> set[_Item]:
    """The items that depend on the `own` parameters, or on the argument of an inner `grad`."""
    users = defaultdict(list)
    for user, held in links.items():
        for item in held:
            users[item].append(user)
    found: set[_Item] = {
        x for x in links if type(x) is TapeEntry and x.data is ARGUMENT and not any(x.sources)
    }
    stack = [*own, *found]
    while stack:
        stack += (fresh := set(users[stack.pop()]) - found)
        found |= fresh
    return found


def _is_constant(node: Node) -> bool:
    """Whether it is a number or a range. Those are cheap, and rules have shortcuts for them."""
    source = node.operands[0] if node.op is g.VIEW else node
    return node.entry is None and (node.op in g.SCALARS or source.op is g.IOTA)


def _step(entry: TapeEntry, numbers: dict[Any, Any], slots: dict[Any, int]) -> TapeStep:
    sources, saved = tuple(map(numbers.get, entry.sources)), tuple(map(slots.get, entry.saved))
    result = None if entry.result is None else slots.get(entry.result(), -1)
    head = entry.op, entry.dtype, entry.shape, entry.family
    return TapeStep(*head, sources, saved, entry.data, result, entry.is_cut, noted.find(entry))


class Resolver:
    """Call it with a shape or an attribute, to get the same with numbers for its symbolic ints."""

    def __init__(self, shape_env: ShapeEnv, sizes: Sequence[int]) -> None:
        self._shape_env, self._sizes = shape_env, sizes

    def step(self, step: Step) -> Step:
        data = step.data
        if type(data) is Encoded and data.size.shape_env is self._shape_env:
            data = step.dtype.encode(self(data.size))
        return step._replace(shape=self(step.shape), data=self(data))

    def taped(self, taped: TapedFunction) -> TapedFunction:
        function = taped.function
        parameters = [(dtype, self(shape)) for dtype, shape in function.parameters]
        function = Function(parameters, list(map(self.step, function.steps)), function.results)
        tape = [x._replace(shape=self(x.shape), data=self(x.data)) for x in taped.tape]
        return taped._replace(function=function, tape=tape)

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is SymInt:
            is_own = value.shape_env is self._shape_env
            return value_of(value.formula, self._sizes) if is_own else value.value
        if kind is tuple:
            return value if value is g.SINGLE else tuple(map(self, value))
        if kind in (g.AffineMap, g.Rotation, g.Fold):
            return kind(*map(self, value))
        if kind is g.Access:
            inner = [(access, self(shape)) for access, shape in value.inner]
            return replace(value, lanes=self(value.lanes), inner=inner)
        if kind is g.Region:
            updates = [(reference, self(access)) for reference, access in value.updates]
            return value._replace(access=self(value.access), updates=updates)
        return value
