"""What loops and branches share: choosing a mode, and tracing until there are no surprises.

Some things only show once a body has run, such as the arrays that it scatters to. It is then
undone, and traced again with that knowledge.

Requests about how code should run, which never change what it computes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.arguments import require_callable, shown
from tracejit._ops.flat.base import (
    Family,
    FlatBase,
    Shaped,
    common_shape,
    describe,
    require_device_of_scope,
)
from tracejit._ops.flat.create import copy
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._transforms.control.state import Tree, is_traced
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import MEMORY, Node, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.settings import JitFlag, flag

_MODES = ("scalar", "symbolic", "evaluated")


def check_options(operation: str, mode: Any, label: Any, *functions: Any) -> None:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"{operation}(): mode is {shown(mode)}. Use one of {_MODES}, or None.")
    if not isinstance(label, str | None):
        raise OperandError(f"{operation}(): the label is {shown(label)}. Pass a string.")
    for function in functions:
        require_callable(operation, function)


def as_condition(operation: str, value: Any) -> Any:
    """A flat mask, or a Python bool for anything that is no traced array."""
    if isinstance(value, tuple | list) and any(is_traced(x) and x._dtype is BOOL for x in value):
        raise OperandError(
            f"{operation}(): the condition is a {describe(value)} of masks, which would always be "
            "true. Pass one mask, or combine them with & or |."
        )
    if not is_traced(value):
        return bool(value)
    value = value._stored() if isinstance(value, Shaped) else value
    if not isinstance(value, FlatBase) or value._dtype is not BOOL:
        way_out = "Combine its components with all() or any()" if value._dtype is BOOL else ""
        raise OperandError(
            f"{operation}(): the condition must be a Bool, and is a {describe(value)}. "
            f"{way_out or 'Compare it with something, as in x != 0'}."
        )
    return value


def is_symbolic(mode: str | None, default: JitFlag) -> bool:
    """Outside every symbolic body."""
    return mode == "symbolic" or (mode is None and flag(default))


def start(
    operation: str, family: Family, mode: str | None, default: JitFlag, label: str | None
) -> Construct:
    require_device_of_scope(operation, family, scopes.thread.scope)
    around = scopes.symbolic_scope()
    if mode == "evaluated" and around is not None:
        raise ScopeError(
            f"{operation}(): mode='evaluated' cannot work inside {around.construct}, whose arrays "
            "have no values yet. Make that one evaluated too."
        )
    symbolic = around is not None or is_symbolic(mode, default)
    is_loop = default is JitFlag.SymbolicLoops
    location, serial = user_location(), next(tracking.serials)
    return Construct(operation, location, family, symbolic, is_loop, label, first_serial=serial)


def lanewise(operation: str, op: Op, *operands: Node) -> Node:
    node = make_node(op, operands[-1].dtype, common_shape(operation, *operands), operands)
    tracking.track(node)
    return node


def running(condition: Node) -> Node:
    """Those lanes of a mask that are running in the present scope."""
    scope = scopes.thread.scope
    return condition if scope is None else scope.restrict(condition, condition.shape)


class Attempt:
    """One tracing of a construct's bodies."""

    def __init__(self, construct: Construct, before: Tree) -> None:
        self.construct, self.before = construct, before
        self.scopes: list[Scope] = []
        around = scopes.symbolic_scope()
        self._followers = (around.root if around else construct).followers
        self._earlier_followers = len(self._followers)

    def scope(self, condition: Node) -> Scope:
        self.scopes.append(Scope(self.construct, condition))
        return self.scopes[-1]

    def restore(self) -> None:
        """Undoes what the last body has done to the state, but for scatters."""
        changed = self.scopes[-1].changed
        for leaf in self.before.leaves() if changed else ():
            if id(leaf.value) in changed and leaf.value._node.op is not MEMORY:
                leaf.value._node = changed[id(leaf.value)][1]
        self.before.restore()

    def undo(self) -> None:
        for scope in reversed(self.scopes):
            for array, node in scope.changed.values():
                if array._node.op is not MEMORY:
                    array._node = node
        self.before.restore()
        del self._followers[self._earlier_followers :]
        for scope in self.scopes:
            tracking.release(scope.entries)
        scopes.end([x for scope in self.scopes for x in scope.parameters], self.construct)


@contextmanager
def attempt(construct: Construct, before: Tree) -> Iterator[Attempt]:
    """If the block raises, all that it has recorded or changed is undone."""
    trial = Attempt(construct, before)
    try:
        yield trial
    except BaseException:
        for scope in trial.scopes[-1:]:
            scope.__exit__()
        targets = list(construct.targets.values()) if construct.symbolic else []
        scopes.release([(x.array, x.memory.operands[0]) for x in targets])
        trial.undo()
        if construct.symbolic:
            scopes.end([target.memory for target in targets], construct)
            for local in construct.locals.values():
                for column in local.columns:
                    column.give_back(column.first)
        raise


def check_assumptions(scope: Scope, changing: Sequence[tuple[Node, Callable[[], str]]]) -> None:
    """`changing` has each parameter that a loop changes, and a way to get its name."""
    names = dict(changing) if scope.assumed else {}
    for parameter, operation, location in scope.assumed:
        if parameter in names:
            raise ScopeError(
                f"{operation}() at {at(location)} needs all of {names[parameter]()}, which "
                f"each lane changes for itself in {scope.construct}. Move the operation out, or "
                f"{scopes.OTHER_MODE}."
            )


T = TypeVar("T")


def func(f: Callable[..., Any] | None = None, *, backend: Any = None) -> Any:
    """A decorator that returns the function as it is: every call is traced into its caller."""
    if f is None:
        return func
    check_options("func", None, None, f)
    return f


def reorder_threads(key: Any, num_bits: int, value: T) -> T:
    """A copy of `value`. Only ray-tracing pipelines can reorder their threads."""
    return copy(value)
