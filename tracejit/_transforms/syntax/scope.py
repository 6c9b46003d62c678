"""What is known about the function being rewritten, and about a place in it."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracejit._transforms.syntax.flow import Live, Liveness, is_pinned, jumps
from tracejit._transforms.syntax.names import Function, Names, mangled, parameters
from tracejit._transforms.syntax.sites import RESULT, Site


class Level(NamedTuple):
    """The flags of a loop or of the function. One that nothing would clear is None."""

    running: str | None = None  # Cleared by leaving the loop or the function.
    onward: str | None = None  # Cleared by any jump. Without a `continue`, it is the same flag.


class Context(NamedTuple):
    levels: tuple[Level, ...]  # The function, and then the loops around this place.
    traced: bool = False
    excluded: frozenset[str] = frozenset()
    is_in_try: bool = False

    def cleared_by(self, kind: type) -> list[str]:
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
        targets = (self.levels[0 if kind is ast.Return else -1] for kind in jumps(nodes))
        return all(level.onward for level in targets) and not is_pinned(nodes)


class Scope:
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
        """Describes `nodes` for the running function, and returns the code that finds that."""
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
        """The variables that the traced copy of `nodes` assigns besides the function's own."""
        return {*flags, RESULT} if ast.Return in jumps(nodes) else set(flags)

    def declarations(self, assigned: set[str]) -> str:
        """What lets an inner function assign these variables."""
        kinds = {"global": assigned & self.names.globals, "nonlocal": assigned - self.names.globals}
        return "".join(f"{kind} {', '.join(sorted(of))}; " for kind, of in kinds.items() if of)

    def _mangled(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(mangled(name, self.owner) for name in names)
