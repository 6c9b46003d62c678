"""Static analysis for the rewriter: the variables that code uses, its jumps, and liveness.

Only live variables are merged after a branch or carried round a loop, so a temporary may have any
type on any path. The others are deleted: one that is wrongly taken for dead raises when it is read.

`Scope` has the results for one function, and `Context` describes a position inside it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tracejit._transforms.syntax.tracing import RESULT, Site

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.While | ast.For | ast.AsyncFor
Try = ast.Try | ast.TryStar
Jump = ast.Break | ast.Continue | ast.Return
Live = frozenset[str]
NOTHING: Live = frozenset()
SUSPENDING = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)


def parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [each.arg for each in (*every, arguments.vararg, arguments.kwarg) if each]


def mangled(name: str, owner: str | None) -> str:
    """What a name is compiled to inside the class `owner`."""
    prefix = (owner or "").lstrip("_")
    is_private = prefix and name.startswith("__") and not name.endswith("__")
    return f"_{prefix}{name}" if is_private else name


class Names:
    """The variables that some nodes of one scope read, assign and declare, by Python's rules."""

    def __init__(self, nodes: Iterable[ast.AST | None]) -> None:
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.deleted: set[str] = set()
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.captured: set[str] = set()  # Used by nested functions, which may run at any time.
        self.shared: set[str] = set()  # Assigned by nested functions.
        self._visit_all(nodes)

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            if isinstance(node, Function | ast.Lambda | ast.ClassDef):
                self._definition(node)
            elif isinstance(node, Comprehension):
                self._comprehension(node)
            elif not (isinstance(node, ast.AnnAssign) and node.value is None):
                self._note(node)
                self._visit_all(ast.iter_child_nodes(node))

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                self.read.add(name)
            case ast.Name(name, ast.Del()):
                for names in (self.read, self.assigned, self.deleted):
                    names.add(name)
            case (
                ast.Name(name)
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                self.assigned.add(name)
            case ast.alias(name, alias):
                self.assigned.add(alias or name.partition(".")[0])
            case ast.Global(declared):
                self.globals.update(declared)
            case ast.Nonlocal(declared):
                self.nonlocals.update(declared)

    def _definition(self, node: Function | ast.Lambda | ast.ClassDef) -> None:
        body: Sequence[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else node.body
        self._visit_all(child for child in ast.iter_child_nodes(node) if child not in body)
        if not isinstance(node, ast.Lambda):
            self.assigned.add(node.name)
        inner = Names(body)
        own = set()
        if not isinstance(node, ast.ClassDef):
            own = {*inner.assigned, *parameters(node.args)} - inner.nonlocals
        free = (inner.read | inner.nonlocals) - own
        self.read |= free
        self.captured |= free
        self.shared |= (inner.nonlocals | inner.shared) - own

    def _comprehension(self, node: Comprehension) -> None:
        self._visit_all([node.generators[0].iter])
        inner = Names(ast.iter_child_nodes(node))
        own = Names(generator.target for generator in node.generators).assigned
        self.read |= inner.read - own
        self.assigned |= inner.assigned - own
        self.captured |= inner.captured - own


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
    """Whether code cannot move to a nested function: it suspends, or jumps in a `finally`."""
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
        """The variables that are live after a jump of any of these kinds, or an exception."""
        broken = self.broken if ast.Break in kinds else NOTHING
        return self.raised | broken | (self.continued if ast.Continue in kinds else NOTHING)


class Liveness:
    """Backward liveness analysis: the live variables before and after each statement."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.before: dict[ast.stmt, Live] = {}
        self.after: dict[ast.stmt, Live] = {}
        self.exits: dict[ast.stmt, Exits] = {}
        self.at_entry = self._block(body, NOTHING, Exits())

    def leaving(self, block: Sequence[ast.stmt]) -> Live:
        """The variables that are live in any lane that leaves a block, by its end or a jump."""
        onward = self.after[block[-1]] if falls_through(block) else NOTHING
        return onward | self.exits[block[0]].after(jumps(block))

    def _block(self, block: Sequence[ast.stmt], live: Live, exits: Exits) -> Live:
        for node in reversed(block):
            self.after[node], self.exits[node] = live, exits
            live = self.before[node] = self._statement(node, live, exits) | exits.raised
        return live

    def _statement(self, node: ast.stmt, live: Live, exits: Exits) -> Live:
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


class Level(NamedTuple):
    """The flag variables of a loop or of the function. None where no jump would clear one."""

    running: str | None = None  # Cleared by leaving the loop or the function.
    onward: str | None = None  # Cleared by any jump. Without a `continue`, it is the same flag.


class Context(NamedTuple):
    """The position of the code that is being rewritten."""

    levels: tuple[Level, ...]  # The function, and then the loops around this place.
    traced: bool = False  # It is inside the copy for masks.
    excluded: frozenset[str] = frozenset()  # By the hints around it.
    is_in_try: bool = False

    def cleared_by(self, kind: type) -> list[str]:
        """The flags that a `break`, `continue` or `return` here clears."""
        innermost = self.levels[-1]
        flags: Iterable[str | None] = [innermost.onward]
        if kind is not ast.Continue:
            flags = itertools.chain(*self.levels) if kind is ast.Return else innermost
        return list(dict.fromkeys(filter(None, flags)))

    def cleared_by_any(self, kinds: set[type]) -> tuple[str, ...]:
        return tuple(sorted({flag for kind in kinds for flag in self.cleared_by(kind)}))

    def cleared_by_all(self, kinds: set[type]) -> tuple[str, ...]:
        flags = self.cleared_by_any(kinds)
        return tuple(f for f in flags if all(f in self.cleared_by(kind) for kind in kinds))

    def can_trace(self, nodes: Sequence[ast.AST]) -> bool:
        """Whether `nodes` can get a traced copy: each jump has a flag, and nothing is pinned."""
        targets = (self.levels[0 if kind is ast.Return else -1] for kind in jumps(nodes))
        return all(level.onward for level in targets) and not is_pinned(nodes)


class Scope:
    """The analysis of the function that is being rewritten. `owner` is the class around it."""

    def __init__(
        self, node: Function, body: list[ast.stmt], owner: str | None, file: str, sites: list[Site]
    ) -> None:
        self.owner, self.file, self.sites = owner, file, sites
        self.parameters = parameters(node.args)
        self.names = names = Names(body)
        self.liveness = Liveness(body)
        self.numbers = itertools.count(1)
        outer = names.globals | names.nonlocals
        self.always_live = frozenset(names.captured | outer)
        if names.read & {"locals", "eval", "exec"}:
            self.always_live |= names.assigned
        self.own = (names.assigned | set(self.parameters)) - outer - names.shared
        unbound = self.liveness.at_entry - set(self.parameters)
        self.checked = ((unbound & names.assigned) | names.deleted) - outer

    def site(
        self,
        at: ast.stmt | ast.expr,
        context: Context,
        nodes: Sequence[ast.AST],
        entering: Live | None = None,
        live: tuple[Live, Live] = (frozenset(), frozenset()),
        **fields: Any,
    ) -> str:
        """Adds a `Site` for `nodes`, and returns the expression that finds it at run time.

        `entering` has the variables that are live before them, and `live` is as in `Site`.
        """
        names = Names(nodes)
        used = names.read if entering is None else names.read & (entering | self.always_live)
        hidden = self.hidden(nodes, fields.get("flags", ()))
        first, second = (self._mangled(each | self.always_live | hidden) for each in live)
        site = Site(
            f"{self.file}:{at.lineno}",
            tuple(sorted(self._mangled(used - context.excluded))),
            tuple(sorted(self._mangled((names.assigned - context.excluded) | hidden))),
            (first, second),
            self._mangled(context.excluded),
            self._mangled(self.own),
            self._mangled(self.checked),
            context.is_in_try,
            **fields,
        )
        self.sites.append(site)
        return f"_tj_sites[{len(self.sites) - 1}]"

    def hidden(self, nodes: Sequence[ast.AST], flags: Iterable[str]) -> set[str]:
        """The generated variables that the traced copy of `nodes` assigns."""
        return {*flags, RESULT} if ast.Return in jumps(nodes) else set(flags)

    def declarations(self, assigned: set[str]) -> str:
        """The `global` and `nonlocal` statements that let a nested function assign these."""
        kinds = {"global": assigned & self.names.globals, "nonlocal": assigned - self.names.globals}
        return "".join(f"{kind} {', '.join(sorted(of))}; " for kind, of in kinds.items() if of)

    def _mangled(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(mangled(name, self.owner) for name in names)
