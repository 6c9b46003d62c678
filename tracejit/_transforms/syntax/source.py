"""From a function to its syntax tree, and from the rewritten tree to a function again.

The new function has the old one's globals, cells and defaults, so nothing in its signature or its
decorators is evaluated twice. The tree comes from the whole file, so every position is true.
"""

from __future__ import annotations
import __future__

import ast
import linecache
import re
from functools import WRAPPER_ASSIGNMENTS, lru_cache
from types import CellType, CodeType, FunctionType

from tracejit._transforms.syntax import calls
from tracejit._transforms.syntax.analysis import Function
from tracejit._transforms.syntax.expressions import fill, replaced
from tracejit._transforms.syntax.statements import Module
from tracejit._transforms.syntax.tracing import Site, cells

ROOT = "_tj_function"
# The rest include the annotations in a form that Python 3.14 leaves unevaluated.
COPIED = ("__defaults__", "__kwdefaults__", *WRAPPER_ASSIGNMENTS)


def rewritten(
    function: FunctionType, recursive: bool, print_ast: bool, print_code: bool
) -> FunctionType:
    """The function that `@syntax` returns. A lambda is left as it is."""
    old = function.__code__
    if old.co_name == "<lambda>":
        return function
    linecache.checkcache(old.co_filename)
    text = "".join(linecache.getlines(old.co_filename, function.__globals__))
    code, sites, trees = _compiled(old, old.co_filename, old.co_qualname, text, recursive)
    for title, tree in zip(("Before", "After"), trees, strict=True):
        if print_ast:
            print(f"# {title} @syntax\n{ast.dump(tree, indent=2)}\n")
        if print_code:
            print(f"# {title} @syntax\n{ast.unparse(tree)}\n")
    free = cells(function) | {"_tj_": CellType(calls), "_tj_sites": CellType(sites)}
    closure = tuple(free[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, None, closure)
    for name in COPIED:
        setattr(result, name, getattr(function, name))
    vars(result).update(vars(function))
    return result


@lru_cache(maxsize=256)
def _compiled(
    old: CodeType, filename: str, qualname: str, text: str, recursive: bool
) -> tuple[CodeType, list[Site], tuple[Function, Function]]:
    """The rewritten code, its sites, and its trees before and after. `text` is the whole file."""
    found = _definition(_parsed(text), old, None)
    if found is None:
        raise RuntimeError(
            f"syntax(): the source of {qualname} is not at line {old.co_firstlineno} of "
            f"{filename}. Define it in a file or a notebook, or reload the file if it has "
            "changed. Without source, use while_loop() and if_stmt()."
        )
    before, owner = found
    module = Module(filename, recursive)
    after = module.function(before, owner)
    root = replaced(after, name=ROOT, type_params=[])
    # This is never run. It makes the same names free, and mangles private ones in the same way.
    free = ", ".join(sorted({*old.co_freevars, "_tj_", "_tj_sites"}))
    tree = fill(f"def _tj_outer({free}): BODY", before, BODY=[root])
    if owner:
        tree = fill(f"class {owner}: BODY", before, BODY=tree)
    flags = old.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module(tree, []), filename, "exec", flags, dont_inherit=True)
    for name in filter(None, (owner, "_tj_outer", ROOT)):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return _renamed(code, code.co_qualname, qualname, old.co_name), module.sites, (before, after)


@lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def _definition(
    node: ast.AST, code: CodeType, owner: str | None
) -> tuple[Function, str | None] | None:
    """The `def` that made `code`, and the name of the nearest class around it."""
    line = code.co_firstlineno
    if isinstance(node, Function) and node.name == code.co_name:
        parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        first = min(part.lineno for part in (node, *node.decorator_list))
        if first == line and len(parameters) == code.co_argcount + code.co_kwonlyargcount:
            return node, owner
    if isinstance(node, ast.ClassDef):
        owner = node.name
    for child in ast.iter_child_nodes(node):
        may_hold = not isinstance(child, ast.expr) and getattr(child, "end_lineno", line) >= line
        if may_hold and (found := _definition(child, code, owner)):
            return found
    return None


def _renamed(code: CodeType, prefix: str, qualname: str, outer: str) -> CodeType:
    """Restores the names, and gives a traced copy that of the function that it is a part of."""
    name = outer if code.co_name.startswith("_tj_") else code.co_name
    full = qualname + re.sub(r"\.<locals>\._tj_\w+", "", code.co_qualname.removeprefix(prefix))

    def constant(value: object) -> object:
        if isinstance(value, CodeType):
            return _renamed(value, prefix, qualname, name)
        # The body of a class holds its qualified name as a string.
        return full if isinstance(value, str) and value == code.co_qualname else value

    constants = tuple(map(constant, code.co_consts))
    return code.replace(co_name=name, co_qualname=full, co_consts=constants)
