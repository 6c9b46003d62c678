"""What every layer and network is: a function, a pytree, and a mapping of its parameters.

Nothing about the parameters is cached, so a module's attributes may be changed freely. Pickles name
a module's class and its attributes, so those names must stay.

A built-in `Layer` describes its work on a vector as a `Stage`: a formula on flat arrays. Successive
stages become one composite, with one node and one tape entry, so a warm call costs the same however
wide and deep the network is. A user's own module is called as it is, between such runs.
"""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    Shaped,
    an_instance,
    describe,
    rebind,
    require_size,
    require_type,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import has_untyped, through_tensors
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import children_of, leaves, require_shallow, set_child
from tracejit._transforms.capture.composites import composite
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.nested.cooperative import CoopVec, vector_of
from tracejit.nn.views import MatrixView, Vector, components
from tracejit.opt import Optimizer
from tracejit.opt.optimizer import as_mapping
from tracejit.opt.parameter import Trainable
from tracejit.random.generator import Generator, given_or_seeded
from tracejit.runtime.interrupts import completely

UNKNOWN = -1  # A number of features that `alloc` is to find.
_SEED = 2**32  # Not `rng`'s default, from which a network's inputs are likely to be drawn.

# From options, a vector's components and parameters, to the next vector's components.
Formula = Callable[[Any, Sequence[FlatArray], Sequence[FlatArray]], list[FlatArray]]
Chain = tuple[tuple[Formula, Hashable, int], ...]  # Each with the number of its parameters.


class _Member(NamedTuple):
    """An array or a view, with the container that holds it and its key there."""

    value: Any
    holder: object
    key: object

    def assign(self, value: Trainable) -> None:
        """Replaces the value. A packed buffer changes in place, since several views share it."""
        if isinstance(self.holder, MatrixView | tuple):
            for old, new in zip(leaves(self.value), leaves(value), strict=True):
                rebind(old, new._node)
        else:
            set_child(self.holder, self.key, value)


def _members(holder: object, path: str = "") -> Iterator[tuple[str, _Member]]:
    """Every array and view in a pytree, with its dotted path."""
    for key, child in children_of(holder) or ():
        if isinstance(child, ArrayBase | Shaped | MatrixView):
            yield f"{path}{key}", _Member(child, holder, key)
        else:
            yield from _members(child, f"{path}{key}.")


def require_features(operation: str, name: str, count: int) -> int:
    """Checks a number of features, which may be `UNKNOWN`."""
    if not (count := int(require_size(operation, name, count, UNKNOWN))):
        raise SizeError(f"{operation}(): {name} is 0. Pass 1 or more, or -1 to leave it open.")
    return count


class Module(MutableMapping[str, Any]):
    """The base class of layers and networks. Call one with a `CoopVec`, or with a tensor.

    It maps paths such as "layers.0.weights" to its parameters, or once it is packed, "weights" to
    their buffer. `opt.update(net)` gives them to an optimiser, and `net.update(opt)` takes them
    back after each step.

    A subclass defines `__call__`, and names the attributes with its parameters and layers in
    `DRJIT_STRUCT`. If it has weights or changes the number of features, it also defines `_alloc`.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # A `Mapping` would compare the arrays.

    def __call__(self, arg: Any, /) -> Any:
        raise NotImplementedError(f"A {describe(self)} computes nothing. Give it a __call__.")

    def _alloc(self, dtype: type[ArrayBase], size: int, rng: Generator, /) -> tuple[Self, int]:
        """A module with weights for `size` inputs, and the number of its outputs."""
        return self, size

    def alloc(self, dtype: type[ArrayBase], size: int = -1, rng: Generator | None = None) -> Self:
        """A copy with random weights, which are tensors of the type `dtype`.

        `size` is the number of inputs, which is only needed if the first layers leave it open.
        Without `rng`, the seed is 2**32.
        """
        require_type("alloc", dtype)
        rng = given_or_seeded("alloc", rng, _SEED)
        return self._alloc(dtype, require_features("alloc", "size", size), rng)[0]

    def _members_by_path(self) -> dict[str, _Member]:
        try:
            return dict(_members(self))
        except RecursionError:
            require_shallow(self, describe(self))
            raise

    def _parameters(self) -> dict[str, _Member]:
        """The parameters by name. Of several packed buffers, each has its first view's path."""
        found: dict[str, _Member] = {}
        buffers: dict[int, str] = {}
        for path, member in self._members_by_path().items():
            if not isinstance(member.value, MatrixView):
                found[path] = member
            elif buffers.setdefault(id(member.value.buffer), path) == path:
                found[path] = _Member(member.value.buffer, member.value, "buffer")
        if len(buffers) == 1 and "weights" not in found:
            found["weights"] = found.pop(*buffers.values())
        prefix = getattr(self, "prefix", "")
        return {f"{prefix}.{path}": x for path, x in found.items()} if prefix else found

    def _share_like(self, original: Module) -> None:
        """For a module rebuilt from `original`: views that shared a buffer there do so again."""
        before = original._members_by_path()
        shared: dict[int, FlatArray] = {}
        for path, (new, _, _) in self._members_by_path().items():
            old = before[path].value if path in before else None
            if isinstance(old, MatrixView) and isinstance(new, MatrixView) and new is not old:
                new.buffer = shared.setdefault(id(old.buffer), new.buffer)

    def _find(self, operation: str, parameters: dict[str, _Member], key: object) -> _Member:
        if not isinstance(key, str) or key not in parameters:
            raise KeyError(
                f"{operation}(): this {describe(self)} has no parameter {shown(key)}, only "
                f"{list(parameters)}."
            )
        return parameters[key]

    def __len__(self) -> int:
        return len(self._parameters())

    def __bool__(self) -> bool:
        """True, even with no parameters."""
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters())

    def __getitem__(self, key: str, /) -> Any:
        return self._find("__getitem__", self._parameters(), key).value

    def __setitem__(self, key: str, value: ArrayLike, /) -> None:
        """Replaces a parameter with an array of its shape, which is converted to its type."""
        member = self._find("__setitem__", self._parameters(), key)
        member.assign(_fitted("__setitem__", key, member.value, value))

    def __delitem__(self, key: str, /) -> None:
        raise OperandError(
            f"__delitem__(): {an_instance(self)} needs all its parameters. Make one without that."
        )

    def update(self, params: Any = None, /, **named: ArrayLike) -> None:
        """Assigns several parameters, or none if one of them is refused.

        From an optimiser, which may serve other modules too, it takes only the names that it has.
        """
        parameters = self._parameters()
        given: Mapping[str, ArrayLike] = {}
        if isinstance(params, Optimizer):
            given = {key: params[key] for key in parameters if key in params}
        given = {**(given or as_mapping("update", params)), **named}
        members = [self._find("update", parameters, key) for key in given]
        values = [_fitted("update", key, parameters[key].value, x) for key, x in given.items()]

        def assign() -> None:
            for member, value in zip(members, values, strict=True):
                member.assign(value)

        completely(assign)

    def __repr__(self) -> str:
        return f"{describe(self)}()"


def _fitted(operation: str, key: str, old: Trainable, value: Any) -> Trainable:
    """Converts `value` to the type of the parameter `old`, whose shape it must have."""
    if type(value) is not type(old) and isinstance(old, ArrayBase):
        value = convert(operation, type(old), value)
    if type(value) is not type(old):
        raise OperandError(f"{operation}(): {key!r} is {an_instance(old)}. Pass another of those.")
    if value.shape != old.shape:
        raise SizeError(
            f"{operation}(): {key!r} has the shape {old.shape}, and the value has {value.shape}. "
            "For a network of other sizes, call alloc()."
        )
    return value


class Stage(NamedTuple):
    """A layer's work on a vector: `formula(options, components, parameters)`."""

    formula: Formula
    options: Hashable  # With floats as their `hex()`, since 0.0 equals -0.0.
    parameters: Sequence[FlatArray] = ()


def _chained(chain: Chain, arrays: Sequence[FlatArray]) -> list[FlatArray]:
    """Applies a chain. `arrays` has the vector's components, and then each stage's parameters."""
    start = len(arrays) - sum([count for _, _, count in chain])
    values = list(arrays[:start])
    for formula, options, count in chain:
        values = formula(options, values, arrays[start : start + count])
        start += count
    return values


def _run(operation: str, stages: Sequence[Stage], vector: Vector) -> Vector:
    """Applies the stages to a vector, as one composite."""
    chain = tuple([(formula, options, len(own)) for formula, options, own in stages])
    arrays = [*components(operation, vector), *[x for stage in stages for x in stage.parameters]]
    return vector_of(composite(_chained, chain, arrays))


class Layer(Module):
    """A built-in layer."""

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {}

    def _stage(self) -> Stage | None:
        """The layer's work on a `CoopVec`, or None if that has to go through `_on_array`."""
        raise NotImplementedError

    def _on_array(self, x: ArrayBase) -> ArrayBase:
        """Applies the layer to any typed array, one operation at a time."""
        raise NotImplementedError

    def __call__(self, arg: Any, /) -> Any:
        name = describe(self)
        if isinstance(arg, CoopVec) and (stage := self._stage()) is not None:
            return _run(name, [stage], arg)
        if has_untyped([arg]):
            return through_tensors(name, self._on_array, [arg])
        if not isinstance(arg, ArrayBase):
            raise OperandError(f"{name}(): got {an_instance(arg)}. Pass an nn.CoopVec or a tensor.")
        return self._on_array(arg)


def _stage_of(module: Module) -> Stage | None:
    """The stage of a built-in layer, unless a subclass has replaced its `__call__`."""
    if isinstance(module, Layer) and type(module).__call__ is Layer.__call__:
        return module._stage()
    return None


class Sequential(Module):
    """Calls its `layers` one after the other. A `prefix` and a dot start each parameter's name."""

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"layers": tuple}

    def __init__(self, *args: Module, prefix: str = "") -> None:
        for layer in args:
            if not isinstance(layer, Module):
                raise OperandError(
                    f"Sequential(): {shown(layer)} is not a layer. Pass instances of nn.Module, "
                    "such as nn.ReLU(), each as an argument of its own."
                )
        if not isinstance(prefix, str):
            raise OperandError(f"Sequential(): the prefix is {shown(prefix)}. Pass a string.")
        self.layers, self.prefix = args, prefix

    def _flattened(self) -> Iterator[Module]:
        for layer in self.layers:
            if isinstance(layer, Sequential) and type(layer).__call__ is Sequential.__call__:
                yield from layer._flattened()
            else:
                yield layer

    def __call__(self, arg: Any, /) -> Any:
        waiting: list[Stage] = []
        for layer in self._flattened():
            if isinstance(arg, CoopVec) and (stage := _stage_of(layer)):
                waiting.append(stage)
            else:
                arg, waiting = layer(_run("Sequential", waiting, arg) if waiting else arg), []
        return _run("Sequential", waiting, arg) if waiting else arg

    def _alloc(self, dtype: type[ArrayBase], size: int, rng: Generator, /) -> tuple[Self, int]:
        layers = []
        for layer in self.layers:
            allocated, size = layer._alloc(dtype, size, rng)
            layers.append(allocated)
        result = copy.copy(self)
        result.layers = tuple(layers)
        return result, size

    def __repr__(self) -> str:
        lines = [*map(repr, self.layers), *[f"prefix={self.prefix!r}"] * bool(self.prefix)]
        body = textwrap.indent("".join(f"{line},\n" for line in lines), "    ")
        return f"{describe(self)}(\n{body})"
