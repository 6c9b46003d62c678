"""Rewrites expressions: the operators that ask for a truth value, and reads that need a check.

Lambdas and comprehensions are left as they are, so a mask raises there as it does anywhere else.
New syntax trees come from source templates, through `fill`. Nothing changes a tree in place, since
its parts are used many times. `read_hint` parses `hint(...)` around a condition; that call stays in
the code, where it does nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from tracejit._transforms.syntax.analysis import (
    Comprehension,
    Context,
    Scope,
    is_pinned,
    mangled,
    walk,
)

OPTIONS = ("mode", "label", "strict", "compress", "max_iterations")

N = TypeVar("N", bound=ast.AST)

_parse = lru_cache(maxsize=64)(ast.parse)


def replaced(node: N, **fields: object) -> N:
    """A shallow copy of a node, with some fields changed."""
    result = type(node).__new__(type(node))
    vars(result).update(vars(node), **fields)
    return result


def mapped(node: N, function: Callable[[ast.AST], object]) -> N:
    """A copy with `function` applied to each child. In a list, it may give a list to splice in."""
    fields: dict[str, object] = {}
    for name, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            fields[name] = function(value)
        elif isinstance(value, list):
            items = fields[name] = list[object]()
            for item in value:
                new = function(item) if isinstance(item, ast.AST) else item
                items += new if isinstance(new, list) else [new]
    return replaced(node, **fields)


def fill(
    template: str, at: ast.stmt | ast.expr, **parts: ast.AST | list[ast.stmt]
) -> list[ast.stmt]:
    """Parses `template`, with `parts` in place of the names that they are passed under.

    The new nodes get the source position of `at`.
    """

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


def fill_expression(template: str, at: ast.stmt | ast.expr, **parts: ast.AST) -> ast.expr:
    statement: Any = fill(template, at, **parts)[0]
    return statement.value


class Expressions:
    """Rewrites the expressions at one position. Without `per_lane`, it only adds checks."""

    def __init__(self, scope: Scope, context: Context, per_lane: bool = True) -> None:
        self.scope, self.context, self.per_lane = scope, context, per_lane

    def rewrite(self, node: Any, is_test: bool = False) -> Any:
        """The rewritten copy of `node`. With `is_test`, only its truth value matters."""
        match node:
            case ast.Lambda():
                return node
            case _ if isinstance(node, Comprehension):
                return self._comprehension(node)
            case ast.Name(name, ast.Load()) if name in self.scope.checked:
                compiled = mangled(name, self.scope.owner)
                return fill_expression(f"_tj_call.read({compiled!r}, {name})", node)
            case ast.Call(ast.Name("super"), [], []) if self.context.traced and self.scope.owner:
                return fill_expression(f"super(__class__, {self.scope.parameters[0]})", node)
        return (self.per_lane and self._logical(node, is_test)) or mapped(node, self.rewrite)

    def _comprehension(self, node: Comprehension) -> ast.expr:
        """Only its first iterable belongs to our scope, and that may not hold a `:=`."""
        first, *rest = node.generators
        items = Expressions(self.scope, self.context, per_lane=False).rewrite(first.iter)
        return replaced(node, generators=[replaced(first, iter=items), *rest])

    def _logical(self, node: ast.AST, is_test: bool) -> ast.expr | None:
        """Rewrites `not`, `and`, `or`, `x if c else y` or `a < b < c`. None for other nodes."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return fill_expression("_tj_.negate(X)", node, X=self.rewrite(operand, True))
            case ast.IfExp(test, body, orelse) if _can_defer([body, orelse]):
                return self._choice(node, test, body, orelse, is_test)
            case ast.BoolOp(op, [first, *rest]) if _can_defer(rest):
                second = replaced(node, values=rest) if rest[1:] else rest[0]
                yes, no = (second, None) if isinstance(op, ast.And) else (None, second)
                return self._choice(node, first, yes, no, is_test)
            case ast.Compare(left, [op, *ops], [middle, *rest]) if ops and _can_defer(rest):
                name = f"_tj_middle{next(self.scope.numbers)}"
                kept = fill_expression(f"({name} := X)", middle, X=middle)
                first = replaced(node, left=left, ops=[op], comparators=[kept])
                second = replaced(
                    node, left=fill_expression(name, middle), ops=ops, comparators=rest
                )
                return self._choice(node, first, second, None, is_test)
        return None

    def _choice(
        self, at: ast.expr, test: ast.expr, yes: ast.expr | None, no: ast.expr | None, is_test: bool
    ) -> ast.expr:
        """`yes if test else no`, where a missing arm stands for the value of the test."""
        site = self.scope.site(at, self.context, [arm for arm in (yes, no) if arm])
        traced = Expressions(self.scope, self.context._replace(traced=True))
        parts = {"TEST": self.rewrite(test, is_test or bool(yes and no))}
        if yes:
            parts["YES"] = traced.rewrite(yes, is_test)
        if no:
            parts["NO"] = traced.rewrite(no, is_test)
        arms = f"{yes and 'lambda: YES'}, {no and 'lambda: NO'}, {is_test}"
        if self.context.traced:
            return fill_expression(f"_tj_call.choose({site}, TEST, {arms})", at, **parts)
        for name, arm, truth in (("THEN", yes, "True"), ("ELSE", no, "False")):
            missing = fill_expression(truth if is_test else "_tj_test", at)
            parts[name] = self.rewrite(arm, is_test) if arm else missing
        template = (
            f"_tj_call.choose({site}, _tj_test, {arms}) if _tj_.splits(_tj_test := TEST) "
            "else THEN if _tj_test else ELSE"
        )
        return fill_expression(template, at, **parts)


def _can_defer(nodes: list[ast.expr]) -> bool:
    """Whether the operands mean the same inside a lambda."""
    return not is_pinned(nodes) and not any(isinstance(n, ast.NamedExpr) for n in walk(nodes))


class Hint(NamedTuple):
    """A condition, and the arguments of the `hint(...)` around it, if there is one."""

    condition: ast.expr
    options: tuple[ast.keyword, ...] = ()
    included: ast.expr | None = None
    excluded: frozenset[str] = frozenset()

    @property
    def is_scalar(self) -> bool:
        modes = (option.value for option in self.options if option.arg == "mode")
        return any(isinstance(mode, ast.Constant) and mode.value == "scalar" for mode in modes)

    def call(self, template: str, at: ast.expr) -> list[ast.stmt]:
        """The call statement in `template`, with the hint's options as its keywords."""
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
