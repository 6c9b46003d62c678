"""Where control can go, and which variables are live there.

Only live variables are merged after a branch or carried round a loop, so a temporary may have any
type on any path. The others are deleted: one that is wrongly taken for dead raises when it is read.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tracejit._transforms.syntax.names import Comprehension, Function, Names

Loop = ast.While | ast.For | ast.AsyncFor
Try = ast.Try | ast.TryStar
Jump = ast.Break | ast.Continue | ast.Return
Live = frozenset[str]

NOTHING: Live = frozenset()
SUSPENDING = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them, but for the bodies of functions and classes."""
    stack = list(nodes)
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, Function | ast.Lambda | ast.ClassDef):
            stack += ast.iter_child_nodes(node)


def jumps(nodes: Iterable[ast.AST]) -> set[type]:
    """The kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, Jump):
            found.add(type(node))
        elif isinstance(node, Loop):
            found |= (jumps(node.body) & {ast.Return}) | jumps(node.orelse)
        elif not isinstance(node, Function | ast.ClassDef | ast.expr):
            found |= jumps(ast.iter_child_nodes(node))
    return found


def is_pinned(nodes: Iterable[ast.AST]) -> bool:
    """Whether code must stay in its function: it suspends it, or a `finally` cancels a jump."""
    return any(
        isinstance(node, SUSPENDING)
        or (isinstance(node, ast.comprehension) and node.is_async)
        or (isinstance(node, Try) and jumps(node.finalbody))
        for node in walk(nodes)
    )


def falls_through(block: Sequence[ast.stmt]) -> bool:
    """False if the block is sure not to reach its end."""
    for node in block:
        if isinstance(node, Jump | ast.Raise):
            return False
        if isinstance(node, ast.If) and not any(map(falls_through, (node.body, node.orelse))):
            return False
    return True


def is_endless(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) and bool(test.value)


class Exits(NamedTuple):
    """What is live where each kind of jump lands, and where an exception would."""

    broken: Live = NOTHING
    continued: Live = NOTHING
    raised: Live = NOTHING

    def after(self, kinds: set[type]) -> Live:
        broken = self.broken if ast.Break in kinds else NOTHING
        return self.raised | broken | (self.continued if ast.Continue in kinds else NOTHING)


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.before: dict[ast.stmt, Live] = {}
        self.after: dict[ast.stmt, Live] = {}
        self.exits: dict[ast.stmt, Exits] = {}
        self.at_entry = self._block(body, NOTHING, Exits())

    def leaving(self, block: Sequence[ast.stmt]) -> Live:
        """What is live in some lane that has been through a block."""
        onward = self.after[block[-1]] if falls_through(block) else NOTHING
        return onward | self.exits[block[0]].after(jumps(block))

    def _block(self, block: Sequence[ast.stmt], live: Live, exits: Exits) -> Live:
        for node in reversed(block):
            self.after[node], self.exits[node] = live, exits
            live = self.before[node] = self._statement(node, live, exits) | exits.raised
        return live

    def _statement(self, node: Any, live: Live, exits: Exits) -> Live:
        if isinstance(node, Jump | ast.Raise):
            return _through([node], exits.after({type(node)}))
        if isinstance(node, ast.If):
            arms = self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
            return _through([node.test], arms)
        if isinstance(node, Loop):
            return self._loop(node, live, exits)
        if isinstance(node, ast.With | ast.AsyncWith):
            return _through(node.items, self._block(node.body, live, exits))
        if isinstance(node, Try):
            return self._try(node, live, exits)
        if isinstance(node, ast.Match):
            cases = [
                _through(
                    [case.pattern], _through([case.guard], self._block(case.body, live, exits))
                )
                for case in node.cases
            ]
            return _through([node.subject], live.union(*cases))
        return _through([node], live)

    def _loop(self, node: Loop, live: Live, exits: Exits) -> Live:
        done, head = self._block(node.orelse, live, exits), NOTHING
        # The second pass adds nothing to the head, but tells the body what is live there.
        for _ in range(2):
            body = self._block(node.body, head, Exits(live, head, exits.raised))
            if isinstance(node, ast.While):
                head = _through([node.test], body if is_endless(node.test) else body | done)
            else:
                head = _through([node.target], body) | done
        return head if isinstance(node, ast.While) else _through([node.iter], head)

    def _try(self, node: Try, live: Live, exits: Exits) -> Live:
        cleanup = self._block(node.finalbody, NOTHING, exits)
        live = self._block(node.finalbody, live | exits.after(jumps([node])), exits)
        exits = exits._replace(raised=exits.raised | cleanup)
        handlers = [
            _through([handler.type], self._block(handler.body, live, exits) - {handler.name})
            for handler in node.handlers
        ]
        live = self._block(node.orelse, live, exits)
        return self._block(node.body, live, exits._replace(raised=exits.raised.union(*handlers)))


def _through(nodes: Sequence[ast.AST | None], live: Live) -> Live:
    """What is live before some code without statements in it, given what is live after."""
    names, every = Names(nodes), list(walk(filter(None, nodes)))
    lazy = ast.BoolOp | ast.IfExp | ast.Assert | Comprehension
    if any(isinstance(node, lazy) or len(getattr(node, "ops", ())) > 1 for node in every):
        names.assigned -= {node.target.id for node in every if isinstance(node, ast.NamedExpr)}
    return (live - names.assigned) | names.read
