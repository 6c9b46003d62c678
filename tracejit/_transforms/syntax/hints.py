"""Reads `hint(...)` around a condition. The call stays in the code, where it does nothing."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from tracejit._transforms.syntax.templates import fill, replaced

OPTIONS = ("mode", "label", "strict", "compress", "max_iterations")


class Hint(NamedTuple):
    condition: ast.expr
    options: tuple[ast.keyword, ...] = ()
    included: ast.expr | None = None
    excluded: frozenset[str] = frozenset()

    @property
    def is_scalar(self) -> bool:
        modes = (option.value for option in self.options if option.arg == "mode")
        return any(isinstance(mode, ast.Constant) and mode.value == "scalar" for mode in modes)

    def call(self, template: str, at: ast.expr) -> list[ast.stmt]:
        """A call, with the options added to it."""
        statement: Any = fill(template, at)[0]
        return [replaced(statement, value=replaced(statement.value, keywords=list(self.options)))]


def read_hint(test: ast.expr, file: str) -> Hint:
    match test:
        case ast.Call(ast.Name("hint") | ast.Attribute(attr="hint"), [condition], keywords):
            given = {keyword.arg: keyword.value for keyword in keywords}
            options = tuple(each for each in keywords if each.arg in (*OPTIONS, None))
            excluded = _variables(given["exclude"], file) if "exclude" in given else frozenset()
            return Hint(condition, options, given.get("include"), excluded)
    return Hint(test)


def _variables(node: ast.expr, file: str) -> frozenset[str]:
    if isinstance(node, ast.List | ast.Tuple):
        names = [item.id for item in node.elts if isinstance(item, ast.Name)]
        if len(names) == len(node.elts):
            return frozenset(names)
    raise SyntaxError(
        f"hint(): exclude={ast.unparse(node)} must be a list of variables, as in exclude=[x, y].",
        (file, node.lineno, node.col_offset + 1, None),
    )
