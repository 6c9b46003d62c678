"""Which variables a piece of code reads and assigns, by Python's rules of scope."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [each.arg for each in (*every, arguments.vararg, arguments.kwarg) if each]


def mangled(name: str, owner: str | None) -> str:
    """What a name is compiled to inside the class `owner`."""
    prefix = (owner or "").lstrip("_")
    is_private = prefix and name.startswith("__") and not name.endswith("__")
    return f"_{prefix}{name}" if is_private else name


class Names:
    """The names in some nodes of one scope."""

    def __init__(self, nodes: Iterable[ast.AST | None]) -> None:
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.deleted: set[str] = set()
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.captured: set[str] = set()  # By functions, which may run at any later time.
        self.shared: set[str] = set()  # Those of them that such functions assign.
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

    def _definition(self, node: Any) -> None:
        body = node.body if isinstance(node.body, list) else [node.body]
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
