"""What loops and branches share: checking options, choosing a mode, and tracing with rollback.

Some facts only show once a body has run, such as the arrays that it scatters to. Each tracing is
therefore an `Attempt`, which can be undone and repeated with that knowledge.

`func` and `reorder_threads`, at the end, are hints that never change what code computes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.arguments import require_callable, shown
from tracejit._ops.flat.base import (
    FlatBase,
    Shaped,
    an_instance,
    common_shape,
    require_device_of_scope,
)
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._transforms.control.state import Tree, is_traced
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import MEMORY, Node, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.settings import flag

T = TypeVar("T")

_MODES = ("scalar", "symbolic", "evaluated")


def check_options(operation: str, mode: object, label: object, *functions: object) -> None:
    """Raises for a bad `mode` or `label`, or if one of `functions` is not callable."""
    if mode is not None and mode not in _MODES:
        raise ValueError(f"{operation}(): mode is {shown(mode)}. Use one of {_MODES}, or None.")
    if not isinstance(label, str | None):
        raise OperandError(f"{operation}(): the label is {shown(label)}. Pass a string.")
    for function in functions:
        require_callable(operation, function)


def condition_shape(condition: object) -> g.Shape:
    """Its shape, or () for a Python value. Unlike `shape`, this has no loop traced again."""
    if isinstance(condition, FlatBase):
        return condition._node.shape
    return getattr(condition, "shape", ())


def as_condition(operation: str, value: object) -> Any:
    """A condition as a flat mask, or as a Python bool if `value` is no traced array."""
    if isinstance(value, tuple | list) and any(is_traced(x) and x._dtype is BOOL for x in value):
        raise OperandError(
            f"{operation}(): the condition is {an_instance(value)} of masks, which would always be "
            "true. Pass one mask, or combine them with & or |."
        )
    if not is_traced(value):
        return bool(value)
    value = value._stored() if isinstance(value, Shaped) else value
    if not isinstance(value, FlatBase) or value._dtype is not BOOL:
        way_out = "Combine its components with all() or any()" if value._dtype is BOOL else ""
        raise OperandError(
            f"{operation}(): the condition must be a Bool, and is {an_instance(value)}. "
            f"{way_out or 'Compare it with something, as in x != 0'}."
        )
    return value


def is_symbolic(mode: str | None, default: JitFlag) -> bool:
    """Whether `mode`, or else the flag `default`, asks for symbolic execution."""
    return mode == "symbolic" or (mode is None and flag(default))


def start(
    operation: str, family: Family, mode: str | None, default: JitFlag, label: str | None
) -> Construct:
    """Begins a loop or a branch. Inside symbolic code it is always symbolic."""
    require_device_of_scope(operation, family, thread.scope)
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
    """A tracked elementwise node with the type of its last operand. Nothing is converted."""
    node = make_node(op, operands[-1].dtype, common_shape(operation, *operands), operands)
    tracking.track(node)
    return node


def running(condition: Node) -> Node:
    """`condition`, restricted to the lanes that are running in the current scope."""
    scope = thread.scope
    return condition if scope is None else scope.restrict(condition, condition.shape)


class Attempt:
    """One tracing of a construct's bodies, from the state `before`."""

    def __init__(self, construct: Construct, before: Tree) -> None:
        self.construct, self.before = construct, before
        self.scopes: list[Scope] = []
        around = scopes.symbolic_scope()
        self._followers = (around.root if around else construct).followers
        self._earlier_followers = len(self._followers)

    def scope(self, condition: Node) -> Scope:
        """A new scope for one body, which the lanes in `condition` enter."""
        self.scopes.append(Scope(self.construct, condition))
        return self.scopes[-1]

    def restore(self) -> None:
        """Undoes what the last body has done to the state, except for its scatters."""
        changed = self.scopes[-1].changed
        for leaf in self.before.leaves() if changed else ():
            if id(leaf.value) in changed and leaf.value._node.op is not MEMORY:
                leaf.value._node = changed[id(leaf.value)][1]
        self.before.restore()

    def undo(self) -> None:
        """Undoes all the bodies, and invalidates what they have traced."""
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
    """Yields an `Attempt`. If the block raises, all that it has traced or changed is undone."""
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
    """Raises if an operation took a loop parameter for invariant, and the loop changes it.

    `changing` has each parameter that changes, with a function that gives its name.
    """
    names = dict(changing) if scope.assumed else {}
    for parameter, operation, location in scope.assumed:
        if parameter in names:
            raise ScopeError(
                f"{operation}() at {at(location)} needs all of {names[parameter]()}, which "
                f"each lane changes for itself in {scope.construct}. Move the operation out, or "
                f"{scopes.OTHER_MODE}."
            )
