"""Rewrites statements. In outline, `if TEST: BODY` becomes

    if is_mask(test := TEST):
        def yes(): nonlocal ...; BODY, traced
        call.branch(site, test, yes)
    elif test:
        BODY

Inside traced code only the call is written, so the output does not double with each level. A traced
jump clears flags (see `Site`), and the statements after it are *guarded*: they run as the arm of a
branch on the innermost flag. Jumps outside traced code stay as they are, since all lanes take them.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from tracejit._transforms.syntax.analysis import (
    Context,
    Function,
    Jump,
    Level,
    Live,
    Loop,
    Names,
    Scope,
    Try,
    is_endless,
    is_pinned,
    jumps,
)
from tracejit._transforms.syntax.expressions import (
    Expressions,
    Hint,
    fill,
    fill_expression,
    mapped,
    read_hint,
    replaced,
)
from tracejit._transforms.syntax.tracing import RESULT, Site

Block = list[ast.stmt]


class Module:
    """Rewrites a function, and any inside it, into code that shares one list of sites."""

    def __init__(self, file: str, recursive: bool) -> None:
        self.file, self.recursive = file, recursive
        self.sites: list[Site] = []

    def function(self, node: Function, owner: str | None) -> Function:
        """The rewritten definition. `owner` is the name of the class around it."""
        start = int(ast.get_docstring(node) is not None)
        body = node.body[start:]
        nested = jumps(each for each in body if not isinstance(each, Jump))
        flag = "_tj_running" if nested and not is_pinned(body) else None
        scope = Scope(node, body, owner, self.file, self.sites)
        block = Statements(self, scope).block(body, Context((Level(flag, flag),)))
        if flag:
            merged = f"_tj_.result({flag}, {RESULT}, {f'{self.file}:{node.lineno}'!r})"
            ending = f"return None if {flag} is True else {merged}"
            template = f"{flag} = True; {RESULT}: object; BODY; {ending}"
            block = fill(template, node, BODY=block)
        declarations = scope.declarations(scope.names.globals | scope.names.nonlocals)
        block = fill(f"{declarations}_tj_call = _tj_.Call(); BODY", node, BODY=block)
        return replaced(node, body=node.body[:start] + block)

    def inner(self, node: ast.AST, owner: str | None) -> Any:
        """Rewrites the functions in a definition."""
        if isinstance(node, Function):
            return self.function(node, owner)
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        return mapped(node, lambda child: self.inner(child, owner))


class Statements:
    """Rewrites the statements of one function."""

    def __init__(self, module: Module, scope: Scope) -> None:
        self.module, self.scope, self.liveness = module, scope, scope.liveness

    def block(self, block: Block, context: Context, earlier: Sequence[ast.stmt] = ()) -> Block:
        """Rewrites a block. What follows a jump, in it or in `earlier`, is guarded by a flag."""
        result: Block = []
        run: Block = []
        kinds = jumps(earlier)
        for node in block:
            run.append(node)
            if (found := jumps([node])) or node is block[-1]:
                if kinds and (flag := context.levels[-1].onward):
                    left = self.liveness.exits[node].after(kinds)
                    result += self._guarded(run, context, flag, left, context.cleared_by_all(kinds))
                else:
                    result += [new for old in run for new in self._statement(old, context)]
                run, kinds = [], kinds | found
        return result

    def _guarded(
        self, block: Block, context: Context, flag: str, left: Live, cleared: tuple[str, ...]
    ) -> Block:
        """`block` for the lanes where `flag` is true. `left` is what is live in the others."""
        flags, at = context.cleared_by_any(jumps(block)), block[0]
        live = self.liveness.leaving(block), left
        entering = self.liveness.before[at]
        site = self.scope.site(
            at, context, block, entering, live, flags=flags, guard=flag, cleared=cleared
        )
        traced = self._arm("_tj_rest()", at, block, context, block, flags)
        traced += fill(f"_tj_call.guard({site}, {flag}, _tj_rest)", at)
        if context.traced:
            return traced
        template = f"if {flag} is True: PLAIN\nelif {flag} is not False: TRACED"
        return fill(template, at, PLAIN=self.block(block, context), TRACED=traced)

    def _arm(
        self,
        signature: str,
        at: ast.stmt | ast.expr,
        block: Block,
        context: Context,
        whole: Sequence[ast.AST],
        flags: Sequence[str],
        first: Sequence[ast.stmt] = (),
    ) -> Block:
        """Defines a function that runs `first` and `block` traced, and may assign as `whole`."""
        assigned = Names(whole).assigned | self.scope.hidden(whole, flags)
        body = [*first, *self.block(block, context._replace(traced=True))] or fill("pass", at)
        return fill(f"def {signature}: {self.scope.declarations(assigned)}BODY", at, BODY=body)

    def _statement(self, node: ast.stmt, context: Context) -> Block:
        rewrite = Expressions(self.scope, context).rewrite
        match node:
            case ast.If():
                return self._if(node, context)
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(node, context)
            case ast.Return(value) if context.traced:
                value = rewrite(value) if value else fill_expression("None", node)
                return fill(f"{RESULT} = X", node, X=value) + _clear(node, context)
            case ast.Break() | ast.Continue() if context.traced:
                return _clear(node, context)
            case ast.Global() | ast.Nonlocal():
                return fill("pass", node)  # They have moved to the top.
            case ast.AnnAssign(target, _, value) if context.traced:
                # A variable that is declared nonlocal cannot be annotated.
                plain = ast.Assign([target], value) if value else ast.Pass()
                return self._statement(ast.copy_location(plain, node), context)
            case ast.AnnAssign(value=value):
                return [replaced(node, value=value and rewrite(value))]
            case ast.AugAssign(ast.Name(name)) if name in self.scope.checked:
                check = fill("X", node, X=rewrite(fill_expression(name, node)))
                return [*check, mapped(node, rewrite)]
            case ast.Assert():
                return [Expressions(self.scope, context, per_lane=False).rewrite(node)]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [
                    self.module.inner(node, self.scope.owner) if self.module.recursive else node
                ]
            case ast.With() | ast.AsyncWith():
                items = list(map(rewrite, node.items))
                return [replaced(node, items=items, body=self.block(node.body, context))]
            case ast.Match(subject, cases):
                cases = [self._case(case, context) for case in cases]
                return [replaced(node, subject=rewrite(subject), cases=cases)]
            case ast.Try() | ast.TryStar():
                return [self._try(node, context)]
        return [rewrite(node)]

    def _case(self, case: ast.match_case, context: Context) -> ast.match_case:
        guard = case.guard and Expressions(self.scope, context, per_lane=False).rewrite(case.guard)
        return replaced(case, guard=guard, body=self.block(case.body, context))

    def _try(self, node: Try, context: Context) -> ast.stmt:
        watched = context._replace(is_in_try=True) if node.handlers else context
        return replaced(
            node,
            body=self.block(node.body, watched),
            handlers=[
                replaced(handler, body=self.block(handler.body, context, node.body))
                for handler in node.handlers
            ],
            orelse=self.block(node.orelse, context, node.body),
            finalbody=self.block(node.finalbody, context),
        )

    def _test(self, node: ast.If | ast.While, hint: Hint, context: Context) -> ast.expr:
        expressions = Expressions(self.scope, context, per_lane=not hint.is_scalar)
        test = expressions.rewrite(hint.condition, is_test=True)
        return test if hint.condition is node.test else replaced(node.test, args=[test])

    def _if(self, node: ast.If, context: Context) -> Block:
        hint, arms = read_hint(node.test, self.scope.file), node.body + node.orelse
        test, at = self._test(node, hint, context), node.test
        context = context._replace(excluded=context.excluded | hint.excluded)

        def plain(test: ast.expr) -> Block:
            body, orelse = self.block(node.body, context), self.block(node.orelse, context)
            return [replaced(node, test=test, body=body, orelse=orelse)]

        if hint.is_scalar or not context.can_trace(arms):
            return plain(test)
        flags, liveness = context.cleared_by_any(jumps(arms)), self.liveness
        skipped = liveness.after[node] | liveness.exits[node].raised
        live = (
            liveness.leaving(node.body),
            liveness.leaving(node.orelse) if node.orelse else skipped,
        )
        included = fill("if False: X", at, X=hint.included) if hint.included else []
        entering = liveness.before[node] | Names([at]).assigned
        site = self.scope.site(at, context, [*included, *arms], entering, live, flags=flags)
        traced = self._arm("_tj_yes()", at, node.body, context, arms, flags, included)
        traced += self._arm("_tj_no()", at, node.orelse, context, arms, flags)
        traced += hint.call(f"_tj_call.branch({site}, _tj_test, _tj_yes, _tj_no)", at)
        if context.traced:
            return fill("_tj_test = TEST", at, TEST=test) + traced
        template = "if _tj_.is_mask(_tj_test := TEST): TRACED\nelse: PLAIN"
        return fill(
            template, at, TEST=test, TRACED=traced, PLAIN=plain(fill_expression("_tj_test", at))
        )

    def _loop(self, node: Loop, context: Context) -> Block:
        file, kinds = self.scope.file, jumps(node.body)
        hint = read_hint(node.test, file) if isinstance(node, ast.While) else Hint(node.iter)
        level, can_trace = Level(), context.can_trace([node])
        if can_trace:
            number = next(self.scope.numbers)
            running = f"_tj_running{number}" if kinds - {ast.Continue} else None
            level = Level(running, f"_tj_onward{number}" if ast.Continue in kinds else running)
        inner = context._replace(
            levels=(*context.levels, level), excluded=context.excluded | hint.excluded
        )
        start = fill(f"{level.running} = True", node) if level.running else []
        if isinstance(node, ast.While) and (start or (can_trace and not hint.is_scalar)):
            return start + self._while(node, hint, context, inner)
        if isinstance(node, ast.For) and start:
            return start + self._for(node, context, inner)
        rewrite = Expressions(self.scope, context).rewrite
        if isinstance(node, ast.While):
            header = {"test": self._test(node, hint, context)}
        else:
            header = {"target": rewrite(node.target), "iter": rewrite(node.iter)}
        body = _restart(node, level) + self.block(node.body, inner)
        return [replaced(node, **header, body=body, orelse=self.block(node.orelse, context))]

    def _loop_site(
        self, node: ast.While | ast.For, header: ast.expr, inner: Context, **fields: Any
    ) -> tuple[str, tuple[str, ...]]:
        """The site of a loop, and the flags that outlast an iteration."""
        level, liveness = inner.levels[-1], self.liveness
        kinds = jumps(node.body) - {ast.Continue}
        outside = inner._replace(levels=(*inner.levels[:-1], Level(level.running)))
        flags, exits = outside.cleared_by_any(kinds), liveness.exits[node.body[0]]
        left = exits.after(kinds)
        live = exits.continued | left
        if isinstance(node, ast.While):
            # The state is taken after the test, which may assign.
            done = liveness.before[node.orelse[0]] if node.orelse else liveness.after[node]
            live |= Names([header]).assigned & (liveness.before[node.body[0]] | done)
        fields |= {"flags": flags, "guard": level.running, "cleared": outside.cleared_by_all(kinds)}
        site = self.scope.site(header, inner, [header, *node.body], live, (live, left), **fields)
        return site, flags

    def _else(self, node: ast.While | ast.For, context: Context, inner: Context) -> Block:
        """The `else` of a loop, for the lanes that did not jump out of it."""
        running = inner.levels[-1].running
        if not (running and node.orelse):
            return self.block(node.orelse, context)
        kinds = jumps(node.body) - {ast.Continue}
        left = self.liveness.exits[node.body[0]].after(kinds)
        return self._guarded(node.orelse, context, running, left, inner.cleared_by_all(kinds))

    def _while(self, node: ast.While, hint: Hint, context: Context, inner: Context) -> Block:
        level, at, whole = inner.levels[-1], node.test, [node.test, *node.body]
        effects = ast.Call | ast.Subscript | ast.NamedExpr
        is_pure = not any(isinstance(part, effects) for part in ast.walk(hint.condition))
        endless = is_endless(hint.condition)
        site, flags = self._loop_site(node, at, inner, endless=endless, has_pure_test=is_pure)
        test = fill("return X", at, X=self._test(node, hint, inner._replace(traced=True)))
        traced = self._arm("_tj_more()", at, [], inner, whole, flags, test)
        traced += self._arm("_tj_body()", at, node.body, inner, whole, flags, _restart(node, level))
        first = "_tj_more()" if context.traced else "_tj_test"
        traced += hint.call(f"_tj_call.loop({site}, {first}, _tj_more, _tj_body)", at)
        orelse = self._else(node, context, inner)
        if context.traced:
            return traced + orelse
        more, last = "not _tj_.is_mask(_tj_test := TEST) and _tj_test", "_tj_test"
        if level.running:
            more = f"{level.running} is True and {more}"
            last += f" if {level.running} is True else {level.running}"
        return fill(
            f"while {more}: BODY\nelse:\n if _tj_.is_mask({last}): TRACED\n ELSE",
            at,
            TEST=self._test(node, hint, inner),
            BODY=_restart(node, level) + self.block(node.body, inner),
            TRACED=traced,
            ELSE=orelse,
        )

    def _for(self, node: ast.For, context: Context, inner: Context) -> Block:
        level, at, whole = inner.levels[-1], node.iter, [node.target, *node.body]
        site, flags = self._loop_site(node, node.target, inner)
        target = Expressions(self.scope, inner._replace(traced=True)).rewrite(node.target)
        first = fill("X = _tj_item", node.target, X=target) + _restart(node, level)
        items = f"_tj_items{next(self.scope.numbers)}"
        rewrite = Expressions(self.scope, context).rewrite
        start = fill(f"{items} = _tj_.iterator(X)", at, X=rewrite(at))
        traced = self._arm("_tj_body(_tj_item)", at, node.body, inner, whole, flags, first)
        traced += fill(f"_tj_call.iterate({site}, {items}, _tj_body)", at)
        traced += self._else(node, context, inner)
        if context.traced:
            return start + traced
        # The `else` runs outside the loop, since its own jumps belong to the one around it.
        template = f"""
for TARGET in {items}:
    BODY
    if {level.running} is not True: break
else: ELSE
if {level.running} is not True: TRACED
del {items}"""
        return start + fill(
            template,
            at,
            TARGET=rewrite(node.target),
            BODY=_restart(node, level) + self.block(node.body, inner),
            ELSE=self.block(node.orelse, context),
            TRACED=traced,
        )


def _clear(jump: ast.stmt, context: Context) -> Block:
    """The statement that a traced jump becomes: it clears flags."""
    return fill(" = ".join([*context.cleared_by(type(jump)), "False"]), jump)


def _restart(loop: ast.stmt, level: Level) -> Block:
    """The statement that starts an iteration, by bringing back the lanes that took `continue`."""
    return fill(f"{level.onward} = True", loop) if level.onward != level.running else []
