"""Builds syntax trees. Nothing changes a tree in place, since its parts are used many times."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)

_parse = lru_cache(maxsize=64)(ast.parse)


def replaced(node: N, **fields: Any) -> N:
    result = type(node).__new__(type(node))
    vars(result).update(vars(node), **fields)
    return result


def mapped(node: N, function: Callable[[Any], Any]) -> N:
    """A copy with `function` applied to each child. In a list, it may give a list to splice in."""
    fields: dict[str, Any] = {}
    for name, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            fields[name] = function(value)
        elif isinstance(value, list):
            items = fields[name] = []
            for item in value:
                new = function(item) if isinstance(item, ast.AST) else item
                items += new if isinstance(new, list) else [new]
    return replaced(node, **fields)


def fill(template: str, at: ast.stmt | ast.expr, **parts: Any) -> list[ast.stmt]:
    """Statements at the position of `at`, with expressions and blocks put in for named holes."""

    def substitute(node: Any) -> Any:
        inner = node.value if isinstance(node, ast.Expr) else node
        if isinstance(inner, ast.Name) and inner.id in parts:
            part = parts[inner.id]
            if inner is node or isinstance(part, list):
                return part
        if node._fields or node._attributes:
            node = mapped(node, substitute)
            vars(node).update(position)
        return node

    # A method call is reported at the line where it ends, which must not be a later one.
    end = at.end_col_offset if at.end_lineno == at.lineno else at.col_offset
    position = {"lineno": at.lineno, "end_lineno": at.lineno}
    position |= {"col_offset": at.col_offset, "end_col_offset": end or 0}
    return substitute(_parse(template)).body


def fill_expression(template: str, at: ast.stmt | ast.expr, **parts: Any) -> ast.expr:
    statement: Any = fill(template, at, **parts)[0]
    return statement.value
