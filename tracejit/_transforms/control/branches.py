"""`if_stmt`, `switch` and `dispatch`: each lane runs one of several arms.

Every arm is traced under its mask, and then undone. Their results are merged into one region node,
or in evaluated mode by selects. Start at `_attempt`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from tracejit._ops.flat import reads, reduce
from tracejit._ops.flat.arguments import as_integer, listed
from tracejit._ops.flat.base import ArrayLike, FlatBase, an_instance, count_operation
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.scopes import Construct
from tracejit._ops.flat.trees import PyTree
from tracejit._transforms.capture.memo import memoised
from tracejit._transforms.control import side_effects, tracing
from tracejit._transforms.control.closing import Body
from tracejit._transforms.control.side_effects import EffectMonitor, Managed
from tracejit._transforms.control.state import Merger, Tree, Unset, record_tree
from tracejit._transforms.control.tapes import NeedsValues
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, UINT32
from tracejit.ir.graph import Node
from tracejit.runtime.context import JitFlag
from tracejit.runtime.recorder import is_recording

Callee = Callable[..., PyTree]
Arm = tuple[FlatBase, Callee]  # A mask and a function. Each lane is in exactly one arm's mask.


def if_stmt(
    args: tuple[PyTree, ...] | list[Any],
    cond: object,
    true_fn: Callee,
    false_fn: Callee,
    arg_labels: Sequence[str] = (),
    rv_labels: Sequence[str] = (),
    label: str | None = None,
    mode: str | None = None,
    strict: bool = True,
) -> Any:
    """`true_fn(*args) if cond else false_fn(*args)`, for each lane by itself.

    With a mask, both are called, and their effects reach only their own lanes. In "symbolic" `mode`
    the kernel skips an arm that no lane of a packet takes; in "evaluated" mode the arms may read
    values. The other options are those of `while_loop`.
    """
    tracing.check_options("if_stmt", mode, label, true_fn, false_fn)
    if not isinstance(args, tuple | list):
        raise OperandError(f"if_stmt(): args is {an_instance(args)}. Pass a tuple, as in (x,).")
    shape = tracing.condition_shape(cond)
    mask = bool(cond) if mode == "scalar" else tracing.as_condition("if_stmt", cond)
    if isinstance(mask, bool):
        return (true_fn if mask else false_fn)(*args)
    labels, default = {"args": arg_labels, "result": rv_labels}, JitFlag.SymbolicConditionals

    def trace() -> PyTree:
        construct = tracing.start("if_stmt", mask._family, mode, default, label)
        construct.shape = shape
        return _branch(construct, [(mask, true_fn), (~mask, false_fn)], tuple(args), strict, labels)

    if type(true_fn) is Managed or not tracing.is_symbolic(mode, default):
        return trace()
    return memoised(trace, (true_fn, false_fn), (args, mask, shape, mode, strict, label))


def switch(
    index: ArrayLike, targets: Sequence[Callee | None], *args: PyTree, **kwargs: PyTree
) -> Any:
    """`targets[index](*args, **kwargs)`, for each lane by itself.

    A mask as the last argument, or as `active=`, turns lanes off: they give zeros, and the targets
    get True in its place. `mode` and `label` are those of `if_stmt`, and are not passed on.
    """
    return _switch("switch", index, listed("switch", "targets", targets), args, kwargs)


def _switch(
    operation: str,
    index: object,
    targets: Sequence[Callee | None],
    args: tuple[PyTree, ...],
    kwargs: dict[str, Any],
) -> PyTree:
    mode, label = kwargs.pop("mode", None), kwargs.pop("label", None)
    tracing.check_options(operation, mode, label, *filter(None, targets))
    active, args, kwargs = _without_mask(args, kwargs)
    if not isinstance(index, FlatBase) or mode == "scalar":
        number = _target_number(operation, index, len(targets))
        if isinstance(active, bool):
            target = targets[number]
            return target(*args, **kwargs) if active and target else None
        index = active._family[UINT32](number)
    if not index._dtype.is_integer or not any(targets):
        raise OperandError(
            f"{operation}(): got {an_instance(index)} and {len(targets)} targets. Pass integers as "
            "the index, and at least one function."
        )
    values = (operation, index, targets, args, kwargs, active, mode, label)
    if not tracing.is_symbolic(mode, JitFlag.SymbolicCalls):
        return _masked_switch(*values)
    return memoised(partial(_masked_switch, *values), list(filter(None, targets)), values)


def _masked_switch(
    operation: str,
    index: FlatBase,
    targets: Sequence[Callee | None],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    active: FlatBase | bool,
    mode: str | None,
    label: str | None,
) -> PyTree:
    """A branch with an arm for each target, and one more for the lanes that have none."""
    construct = tracing.start(operation, index._family, mode, JitFlag.SymbolicCalls, label)
    inside = (index >= 0) & (index <= min(len(targets) - 1, index._dtype.highest)) & active
    chosen = select(
        inside, reads.checked_index(operation, index, len(targets), active), len(targets)
    )
    # The lanes with a bad index depend on the check too, so that it spoils their zeros.
    arms = [(chosen == number, target) for number, target in enumerate(targets) if target]
    idle = [number for number, target in enumerate([*targets, None]) if not target]
    if not construct.symbolic and not is_recording():
        arms = [arm for arm in arms if reduce.any(arm[0])] or arms[:1]
    arms = [(mask, partial(_call, target)) for mask, target in arms]
    arms.append((reduce.any([chosen == number for number in idle]), lambda *_: Unset))
    return _branch(construct, arms, (args, kwargs), True, {"args": ("args", "kwargs")})


def _call(target: Callee, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
    return target(*args, **kwargs)


def _without_mask(
    args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[FlatBase | bool, tuple[PyTree, ...], dict[str, PyTree]]:
    """The mask among a call's arguments, and the arguments with True in its place."""
    mask = kwargs["active"] if "active" in kwargs else args[-1] if args else None
    if not isinstance(mask, bool) and not (isinstance(mask, FlatBase) and mask._dtype is BOOL):
        return True, args, kwargs
    true = True if isinstance(mask, bool) else mask._family[BOOL](True)
    if "active" in kwargs:
        return mask, args, kwargs | {"active": true}
    return mask, (*args[:-1], true), kwargs


def _target_number(operation: str, index: object, count: int) -> int:
    if (number := as_integer(index)) is None:
        raise OperandError(f"{operation}(): the index is {an_instance(index)}. Pass integers.")
    if not 0 <= number < count:
        raise IndexError(f"{operation}(): index {number} is out of range for {count} targets.")
    return number


class Instances:
    """For each lane, one of some Python objects: `objects[index]`. Those may include None.

    Calling a method calls it on each lane's object, through `dispatch`.
    """

    DRJIT_STRUCT: ClassVar = {"index": Any}

    def __init__(self, objects: Sequence[object], index: ArrayLike) -> None:
        self.objects, self.index = tuple(listed("Instances", "objects", objects)), index

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(
            hasattr(x, name) for x in self.__dict__.get("objects", ())
        ):
            raise AttributeError(f"None of these instances has a method {name!r}.")
        return partial(_call_methods, self, name)


def _call_methods(inst: Instances, name: str, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    methods = [None if x is None else getattr(x, name) for x in inst.objects]
    return _switch("dispatch", inst.index, methods, args, kwargs)


def dispatch(inst: Instances, target: Callee, *args: PyTree, **kwargs: PyTree) -> Any:
    """`target(object, *args, **kwargs)` with each lane's object, as `switch` would call it.

    Lanes whose object is None give zeros.
    """
    tracing.check_options("dispatch", None, None, target)
    if not isinstance(inst, Instances):
        raise OperandError(
            f"dispatch(): got {an_instance(inst)}. Pass tracejit.Instances(objects, index)."
        )
    targets = [None if x is None else partial(target, x) for x in inst.objects]
    return _switch("dispatch", inst.index, targets, args, kwargs)


def _branch(
    construct: Construct,
    arms: list[Arm],
    args: tuple[PyTree, ...],
    strict: bool,
    labels: dict[str, Sequence[str]],
) -> PyTree:
    """Runs a branch, and falls back on evaluated mode if its derivative needs values."""
    try:
        return _attempt(construct, arms, args, strict, labels)
    except NeedsValues as reason:
        construct = reason.give_way(construct)
    return _attempt(construct, arms, args, strict, labels)


def _attempt(
    construct: Construct,
    arms: list[Arm],
    args: tuple[PyTree, ...],
    strict: bool,
    labels: dict[str, Sequence[str]],
) -> PyTree:
    """Traces every arm once, and merges their results, arguments and side effects."""
    conditions = [tracing.running(mask._node) for mask, _ in arms]
    merger = Merger(construct, strict, labels)
    with tracing.attempt(construct, record_tree(args)) as attempt:
        runs = [_run(attempt, x, arm[1], strict) for x, arm in zip(conditions, arms, strict=True)]
        results, left, outside = zip(*runs, strict=True)
        side_effects.refuse_unmergeable(construct, outside)
        merger.changed.update(*[scope.changed for scope in attempt.scopes])
        merger.merge(left, ("args",))
        assigned = side_effects.merge(merger, outside)
        result = merger.merge(results, ("result",))
        if construct.symbolic:
            body = Body(construct, attempt.scopes[0].depth)
            for number, scope in enumerate(attempt.scopes):
                body.add_block(scope, [slot.nodes[number] for slot in merger.slots])
            merger.commit(body.close([slot.array._dtype for slot in merger.slots]))
        else:
            merger.commit([_selected(construct, conditions, x.nodes) for x in merger.slots])
        for place, value in assigned.items():
            place.set(value)
        construct.finish()
    for slot in merger.slots[:1]:
        count_operation(slot.array)
    return result


def _run(
    attempt: tracing.Attempt, condition: Node, function: Callee, strict: bool
) -> tuple[Tree, Tree, side_effects.Effects]:
    """Traces one arm, and gives its result, its arguments afterwards, and its side effects.

    The changes to the arguments and the side effects are undone again.
    """
    before = attempt.before
    monitor = EffectMonitor([function], before, strict)
    with attempt.scope(condition) as scope, monitor.running():
        arguments = list(before.leaves())
        scope.originals = {id(x.value): (x.value, x.value) for x in arguments}
        scope.arguments = {x.node.entry for x in arguments} - {None}
        result = record_tree(function(*before.value))
    left, outside = record_tree(before.value), monitor.finish(scope)
    attempt.restore()
    return result, left, outside


def _selected(construct: Construct, conditions: list[Node], nodes: list[Node]) -> Node:
    """For each lane, the node whose condition holds there."""
    result = nodes[-1]
    for condition, node in zip(conditions[:-1], nodes, strict=False):
        if node is not result:
            result = tracing.lanewise(construct.operation, ops.SELECT, condition, node, result)
    return result
