"""Takes the arrays out of a call's arguments or results, and puts other arrays in their places.

Only real arrays cross between libraries. Each library has a `Side`, which says how its arrays
become real ones of a type that tracejit has, and back. Start at `split`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tracejit._ops.flat.base import ArrayBase, Nested, Shaped, wrap
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import PyTree, children_of, rebuilt
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.arrays.importing import copy_in, home_of
from tracejit._typed.tensors.core import make, tensor_of, view_of
from tracejit._typed.tensors.tensor import Tensor
from tracejit.numpy.core import Array, as_reals, asarray, from_pairs

X = TypeVar("X")  # An array of one library.
Kinds = type | tuple[type, ...]  # For `isinstance`.


class Side(NamedTuple, Generic[X]):
    """How to find one library's arrays, and to make them real and complex again."""

    kinds: Kinds
    # Gives a real array, and whether a last axis has been added for complex parts.
    to_reals: Callable[[Any], tuple[X, bool]]
    from_reals: Callable[[X, bool], object]


class _Hole(NamedTuple):
    """Stands in a `TreeDef` for the array at `place` in the list that `split` gave."""

    place: int
    is_complex: bool


def _replaced(tree: PyTree, kinds: Kinds, function: Callable[[Any], object]) -> PyTree:
    """Maps the leaves of these `kinds`. A container with none of them stays the same object."""
    if isinstance(tree, kinds):
        return function(tree)
    children = (
        [] if isinstance(tree, ArrayBase) else [child for _, child in children_of(tree) or ()]
    )
    items = [_replaced(child, kinds, function) for child in children]
    is_same = all(new is old for new, old in zip(items, children, strict=True))
    return tree if is_same else rebuilt(tree, items)


class TreeDef(NamedTuple):
    """A pytree with holes in place of its arrays."""

    tree: PyTree

    def filled(self, side: Side[X], arrays: Sequence[X]) -> Any:
        """The pytree with these arrays in its holes."""
        return _replaced(self.tree, _Hole, lambda x: side.from_reals(arrays[x.place], x.is_complex))

    def summary(self) -> list[object]:
        """The structure and the plain values, for comparing. Other objects count by type."""
        found, stack = list[object](), [self.tree]
        while stack:
            x = stack.pop()
            if isinstance(x, np.ndarray) and not x.dtype.hasobject:
                found.append((x.shape, x.tobytes()))
            elif isinstance(x, (_Hole, *NUMBERS, complex, str, bytes)):
                found.append(repr(x))
            else:
                children = children_of(x) or []
                found.append((type(x).__name__, [key for key, _ in children]))
                stack += [child for _, child in children]
        return found

    def has_numbers(self) -> bool:
        """Whether any leaf is a Python number, or a number or array of NumPy's."""
        kinds = (_Hole, *NUMBERS, complex, np.ndarray)
        return (
            _replaced(self.tree, kinds, lambda x: x if type(x) is _Hole else None) is not self.tree
        )


def split(side: Side[X], tree: PyTree) -> tuple[list[X], TreeDef]:
    """The arrays of one library in a pytree, as real ones, and the rest of that pytree."""
    arrays: list[X] = []

    def taken(array: object) -> _Hole:
        reals, is_complex = side.to_reals(array)
        arrays.append(reals)
        return _Hole(len(arrays) - 1, is_complex)

    return arrays, TreeDef(_replaced(tree, side.kinds, taken))


def _to_tensor(array: object) -> tuple[Tensor, bool]:
    if isinstance(array, Nested) and array._family.form.kind == "Complex":
        array = asarray(array)
    if isinstance(array, Array):
        return tensor_of(as_reals(array)), array.dtype.kind == "c"
    return tensor_of(view_of("wrap", array)), False


def _from_tensor(tensor: Tensor, is_complex: bool) -> Shaped:
    flat = wrap(type(tensor.array), tensor.array._node)  # The user's writes go to another handle.
    return from_pairs(flat, tensor.shape[:-1]) if is_complex else make(flat, tensor.shape)


TYPED = Side((ArrayBase, Shaped), _to_tensor, _from_tensor)
NUMPY = TYPED._replace(from_reals=lambda *given: asarray(_from_tensor(*given)))


def tensor_from(array: object, family: Family | None = None) -> Tensor:
    """A copy of another library's real array, by default on the device that it is on."""
    copy = copy_in("wrap", array, home_of(array) if family is None else family)
    return make(copy.flat, copy.shape)


def flat_like(like: FlatArray, tensor: Tensor) -> FlatArray:
    """A tensor's elements in the class of the flat array `like`, even on another device."""
    is_here = tensor._family.device is like._family.device
    return convert("wrap", type(like), tensor.array) if is_here else type(like)(tensor.array)


def torch_side(torch: ModuleType) -> Side[Any]:
    def to_reals(x: Any) -> tuple[object, bool]:
        if x.is_complex():
            return torch.view_as_real(x.resolve_conj()), True
        return x.float() if x.dtype is torch.bfloat16 else x, False

    def from_reals(x: object, is_complex: bool) -> object:
        return torch.view_as_complex(x) if is_complex else x

    return Side(torch.Tensor, to_reals, from_reals)


def jax_side(jax: ModuleType) -> Side[Any]:
    def to_reals(x: Any) -> tuple[object, bool]:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise OperandError(
                "wrap(): tracejit has no random keys. Pass jax.random.key_data(key)."
            )
        if jax.numpy.iscomplexobj(x):
            return jax.numpy.stack([x.real, x.imag], -1), True
        return x.astype("float32") if x.dtype == jax.numpy.bfloat16 else x, False

    def from_reals(x: Any, is_complex: bool) -> object:
        return jax.lax.complex(x[..., 0], x[..., 1]) if is_complex else x

    return Side(jax.Array, to_reals, from_reals)
