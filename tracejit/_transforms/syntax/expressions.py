"""Rewrites expressions: the operators that ask for a truth value, and what needs a check.

Lambdas and comprehensions are left as they are, so a mask raises there as it does anywhere else.
"""

from __future__ import annotations

import ast
from typing import Any

from tracejit._transforms.syntax.flow import is_pinned, walk
from tracejit._transforms.syntax.names import Comprehension, mangled
from tracejit._transforms.syntax.scope import Context, Scope
from tracejit._transforms.syntax.templates import fill_expression, mapped, replaced


class Expressions:
    def __init__(self, scope: Scope, context: Context, per_lane: bool = True) -> None:
        self.scope, self.context, self.per_lane = scope, context, per_lane

    def rewrite(self, node: Any, is_test: bool = False) -> Any:
        """With `is_test`, only the truth of the result matters."""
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
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return fill_expression("_tj_.negate(X)", node, X=self.rewrite(operand, True))
            case ast.IfExp(test, body, orelse) if _can_wait([body, orelse]):
                return self._choice(node, test, body, orelse, is_test)
            case ast.BoolOp(op, [first, *rest]) if _can_wait(rest):
                second = replaced(node, values=rest) if rest[1:] else rest[0]
                yes, no = (second, None) if isinstance(op, ast.And) else (None, second)
                return self._choice(node, first, yes, no, is_test)
            case ast.Compare(left, [op, *ops], [middle, *rest]) if ops and _can_wait(rest):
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


def _can_wait(nodes: list[ast.expr]) -> bool:
    """Whether the operands mean the same inside a lambda."""
    return not is_pinned(nodes) and not any(isinstance(n, ast.NamedExpr) for n in walk(nodes))
