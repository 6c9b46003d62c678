"""Specialises a function to operands like earlier ones. This is tracing's hot path.

Promotion, broadcasting and checks depend only on the operands' types and layouts, and on the other
arguments. So a function that keeps being called alike is traced once on placeholders, and the
`Function` is written out as a *recipe*: generated Python that tests a few guards and then makes
the nodes. If a guard fails it returns None, and the function itself runs. Start at `Recipes`.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.scopes import opened
from tracejit._ops.nd.strided import Strided
from tracejit._ops.writing import WORTH_WRITING, Writer
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.function import Function, FunctionBuilder, Step, placeholder
from tracejit.ir.graph import LEAST_BROADCAST, Node
from tracejit.numpy import host_views
from tracejit.numpy.core import Array, end_chain, extended, filled, make
from tracejit.numpy.promotion import PARTS, Dtype
from tracejit.runtime.auto_eval import LONGEST_CHAIN, on_tick
from tracejit.runtime.context import EVERYTHING, JitFlag, thread
from tracejit.runtime.recorder import recordings
from tracejit.runtime.settings import ticks

F = TypeVar("F", bound=Callable[..., Array])
Recipe = Callable[..., Array | None]  # Maps the operands to the result, or to None to decline.
Key = tuple[object, ...]  # The keywords, each operand's signature or class, and the options.
NumberType = Callable[[Sequence[object]], Dtype | None]

_MOST_SIGNATURES = 1024  # For each function.
_FEW = 16  # With more recipes than this, a function is slower to get new ones.
_MOST_STEPS = 200
_NUMBERS = (int, float)
_PLAIN = frozenset({int, bool, str, type, type(None), *map(type, PARTS)})
_DECIDING = int(JitFlag.FastMath | JitFlag.Deterministic)  # These change what is traced.
_SIMPLIFIED = g.SCALARS | {g.INTERLEAVE}  # A view of one of these needs no node.


@functools.lru_cache(4096)
def _token(*layout: object) -> object:
    """One object for each layout, which hashes faster than the layout does."""
    return object()


def signature(x: Array) -> object:
    """A token, cached on `x`, that arrays share if they differ only in values and offset."""
    view = x._view
    cls: type = type(view.base)
    token = _token(cls, x.dtype, view.shape, view.strides, view.base._node.shape)
    x._signature = token
    return token


class Recipes:
    """The recipes of one function. They only repeat calls that succeeded, and so never raise.

    The first `arity` arguments are its operands. If `number_type` gives the type in which it takes
    the Python numbers among them, one recipe serves all of their values.
    """

    def __init__(
        self, function: Callable[..., Array], arity: int, number_type: NumberType | None = None
    ) -> None:
        self._function, self._arity, self._number_type = function, arity, number_type
        self.known: dict[Key, Recipe] = {}
        self._calls: dict[Key, int] = {}

    def applier(self) -> Callable[..., Array]:
        """A wrapper of the function, which uses a recipe when it has one."""
        arity, find, takes_numbers = self._arity, self.known.get, self._number_type is not None

        def apply(*args: object, **kwargs: object) -> Array:
            key: Key = (*kwargs,) if kwargs else ()
            if opened or recordings or len(args) < arity:
                return self._general(None, args, kwargs)
            for x in (operands := args[:arity]):
                if type(x) is Array.public or type(x) is Array.scalar:
                    key += (x._signature or signature(x),)
                elif takes_numbers and type(x) in _NUMBERS:
                    key += (type(x),)
                else:
                    return self._general(None, args, kwargs)
            for x in (*args[arity:], *kwargs.values()) if kwargs else args[arity:]:
                if type(x) is tuple:
                    for item in x:
                        if type(item) is not int:
                            return self._general(None, args, kwargs)
                elif type(x) not in _PLAIN:
                    return self._general(None, args, kwargs)
                key += (type(x), x)
            if (recipe := find(key)) is not None and (result := recipe(*operands)) is not None:
                return result
            return self._general(None if recipe else key, args, kwargs)

        return apply

    def _general(self, key: Key | None, args: Sequence[object], kwargs: dict[str, object]) -> Array:
        """Calls the function itself. With a `key`, the call counts towards a recipe."""
        result = self._function(*args, **kwargs)
        if key is not None:
            self._count(key, args, kwargs)
        return extended(result, args[: self._arity]) if isinstance(result, Array) else result

    def _count(self, key: Key, args: Sequence[object], kwargs: dict[str, object]) -> None:
        if len(self._calls) >= _MOST_SIGNATURES:
            self._calls.clear()
            self.known.clear()
        self._calls[key] = calls = self._calls.get(key, 0) + 1
        # Where sizes keep changing, most recipes would never repay their writing.
        if calls == WORTH_WRITING * (1 if len(self.known) < _FEW else 8):
            operands, rest = args[: self._arity], args[self._arity :]
            recipe = self._learn(operands, lambda *xs: self._function(*xs, *rest, **kwargs))
            if recipe is not None:
                self.known[key] = recipe

    def _learn(self, operands: Sequence[object], function: Callable[..., Array]) -> Recipe | None:
        """The recipe for operands like these, or None if the call cannot be repeated."""
        arrays = [x for x in operands if isinstance(x, Array)]
        models = arrays
        if len(arrays) < len(operands):
            dtype = self._number_type(operands) if arrays and self._number_type else None
            if dtype is None:
                return None
            number = filled("recipe", 0, (), dtype, arrays[0]._family)
            models = [x if isinstance(x, Array) else number for x in operands]
        plain, tracked = (_Trace(function, models, is_tracked) for is_tracked in (False, True))
        if not plain.can_be_repeated:
            return None
        follows_tape = tracked.follows_tape and tracked.function.steps == plain.function.steps
        return _RecipeWriter(plain, operands, follows_tape).recipe()


def with_recipes(arity: int = 1, number_type: NumberType | None = None) -> Callable[[F], F]:
    """Decorates a function that gives a new array, reads no values, and has no effects."""

    def decorate(function: F) -> F:
        return cast(F, functools.wraps(function)(Recipes(function, arity, number_type).applier()))

    return decorate


class _Trace:
    """One call on placeholders, which are laid out as the `models` are."""

    def __init__(
        self, function: Callable[..., Array], models: list[Array], is_tracked: bool
    ) -> None:
        self.arrays = [self._stand_in(x, is_tracked) for x in models]
        parameters = [x._view.base._node for x in self.arrays]
        with tracking.in_grad_mode(EVERYTHING), host_views.lazily():
            self.result = function(*self.arrays)
        builder = FunctionBuilder(parameters)
        self.function: Function = builder.function(builder.add([self.result._view.base._node]))
        # Whether tracking each node in turn gives the result its derivative.
        self.follows_tape = all(_is_tracked_as_usual(x) for x in builder.slots if x.operands)

    @staticmethod
    def _stand_in(x: Array, is_tracked: bool) -> Array:
        cls, view = type(x._view.base), x._view
        node = placeholder(cls._dtype, view.base._node.shape)
        if is_tracked and node.dtype.is_float:
            node.entry = tracking.make_entry(ops.CAST, node, cls._family, (None,))
        return make(Strided(wrap(cls, node), view.shape, view.strides, view.offset), x.dtype)

    @property
    def can_be_repeated(self) -> bool:
        """Not a gather or scatter, which names the user's line, nor a view of an operand."""
        steps = self.function.steps
        return (
            len(steps) <= _MOST_STEPS
            and not any(type(x.data) is g.Access or x.op in (g.BUFFER, g.REGION) for x in steps)
            and not any(self.result._view.base is x._view.base for x in self.arrays)
        )


def _is_tracked_as_usual(node: Node) -> bool:
    """Whether the node has the tape entry that `tracking.track` would give it."""
    sources = tuple([x.entry for x in node.operands])
    if not any(sources) or not node.dtype.is_float or node.op in tracking.PIECEWISE_CONSTANT:
        return node.entry is None
    return node.entry is not None and node.entry.op is node.op and node.entry.sources == sources


class _RecipeWriter(Writer):
    """Writes a trace as Python, in which operand k is `xk`, and the node in slot k is `nk`."""

    def __init__(self, trace: _Trace, operands: Sequence[object], follows_tape: bool) -> None:
        super().__init__()
        self._trace, self._steps, self._follows_tape = trace, trace.function.steps, follows_tape
        self._arrays = [slot for slot, x in enumerate(operands) if isinstance(x, Array)]
        self._count = len(operands)
        sizes = [x.size for x in (*trace.arrays, trace.result)]
        self._is_small = max(sizes) <= host_views.MOST and not trace.result._family.device.gpu

    def recipe(self) -> Recipe:
        c = self.constant
        flags = f"{c(thread)}.flags & {_DECIDING} != {thread.flags & _DECIDING}"
        self._give_up_if(f"{c(opened)} or {c(recordings)} or {flags}")
        self.lines.append("depth = 0")
        for slot in range(self._count):
            (self._read_array if slot in self._arrays else self._read_number)(slot)
        is_tracked = " or ".join(f"n{slot}.entry is not None" for slot in self._arrays)
        if self._follows_tape:
            self.lines.append(f"is_tracked = {is_tracked}")
        else:
            self._give_up_if(is_tracked)
        if self._is_small:  # If no operand is lazy or tracked, the result is computed at once.
            is_lazy = " or ".join(f"n{slot}.operands" for slot in self._arrays)
            self._give_up_if(f"not ({is_lazy} or {is_tracked}) and {c(host_views.is_eager)}()")
        for slot, step in enumerate(self._steps, self._count):
            self._make(slot, step)
        self._give_result()
        return self.function(", ".join(f"x{slot}" for slot in range(self._count)))

    def _give_up_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def _read_array(self, slot: int) -> None:
        """Reads an operand's node, with guards for all that the function would treat specially."""
        c, function, node = self.constant, self._trace.function, f"n{slot}"
        users = {step.op for step in self._steps if slot in step.operands}
        self.lines += [
            f"v{slot} = x{slot}._strided; {node} = v{slot}.base._node",
            f"if {node}.operands and x{slot}._depth > depth: depth = x{slot}._depth",
        ]
        if users != {g.VIEW} or slot in function.results:
            view = self._trace.arrays[slot]._view
            if not view.is_whole:
                self._give_up_if(f"v{slot}.offset != {view.offset}")
        if users & {g.VIEW, g.ROLL}:
            self._give_up_if(f"{node}.op in {c(_SIMPLIFIED)}")
        is_long = any(step.shape[0] >= LEAST_BROADCAST for step in self._steps)
        is_long = is_long or function.parameters[slot][1][0] >= LEAST_BROADCAST
        if any(x.op is g.CALL or (is_long and x.op is g.REDUCE) for x in self._steps):
            self._give_up_if(f"{node}.op is not {c(g.BUFFER)}")

    def _read_number(self, slot: int) -> None:
        dtype = self._trace.function.parameters[slot][0]
        self.lines += [
            f"try: data = {self.constant(dtype.pack)}(x{slot})",
            f"except {self.constant((OverflowError, struct.error))}: return None",
        ]
        self.node(f"n{slot}", g.LITERAL, dtype, g.SINGLE, [], "data")

    def _make(self, slot: int, step: Step) -> None:
        c, data = self.constant, self.constant(step.data)
        if step.op is g.VIEW and (source := step.operands[0]) in self._arrays:
            view = self._trace.arrays[source]._view
            if not view.is_whole:  # The slice may have moved.
                offset = f"v{source}.offset + {step.data.offset - view.offset}"
                fields = f"({offset}, {c(step.data.strides)}, {c(step.data.extents)})"
                data = f"{c(tuple.__new__)}({c(g.AffineMap)}, {fields})"
        name = f"n{slot}"
        self.node(name, step.op, step.dtype, step.shape, [f"n{x}" for x in step.operands], data)
        if step.operands and step.dtype.is_float and self._follows_tape:
            self.lines.append(f"if is_tracked: {c(tracking.track)}({name})")
        if step.operands and (step.op is not g.VIEW or slot in self._trace.function.results):
            device = c(self._trace.result._family.device)
            self.lines.append(f"if next({c(ticks)}): {c(on_tick)}({device}, {name})")

    def _give_result(self) -> None:
        c, result = self.constant, self._trace.result
        view, new, (slot,) = result._view, c(object.__new__), self._trace.function.results
        self.lines += [
            f"flat = {new}({c(type(view.base))}); flat._node = n{slot}",
            f"view = {new}({c(Strided)}); view.base = flat; view.offset = {view.offset}",
            f"view.shape = {c(view.shape)}; view.strides = {c(view.strides)}",
            f"x = {new}({c(Array.public)}); x._strided = view; x.dtype = {c(result.dtype)}",
            "x._host = x._guard = None",
            f"x._is_boxed = {result._is_boxed}; x._is_locked = False",
            f"x._signature = {c(signature(result))}; x._depth = depth + 1",
            f"if depth >= {LONGEST_CHAIN}: {c(end_chain)}(x)",
            "return x",
        ]
