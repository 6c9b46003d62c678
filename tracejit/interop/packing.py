"""Takes the arrays out of a call's arguments or results, as real ones, and puts others back.

How PyTorch's and JAX's arrays become real ones of a type that tracejit has, and back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit._ops.flat.base import ArrayBase, Family, Nested, Shaped, wrap
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.trees import children_of, rebuilt
from tracejit._typed.arrays.importing import copy_in, home_of
from tracejit._typed.tensors.core import make, tensor_of, view_of
from tracejit.numpy.core import Array, as_reals, asarray, from_pairs


class Side(NamedTuple):
    """A library's arrays."""

    kinds: Any  # For `isinstance`.
    # An array as one that can cross, and whether a last axis has been added for its complex parts.
    to_reals: Callable[[Any], tuple[Any, bool]]
    from_reals: Callable[[Any, bool], Any]


class _Hole(NamedTuple):
    place: int
    is_complex: bool


def _replaced(tree: object, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """A container with nothing to replace in it stays the very same object."""
    if isinstance(tree, kinds):
        return function(tree)
    children = (
        [] if isinstance(tree, ArrayBase) else [child for _, child in children_of(tree) or ()]
    )
    items = [_replaced(child, kinds, function) for child in children]
    is_same = all(new is old for new, old in zip(items, children, strict=True))
    return tree if is_same else rebuilt(tree, items)


class TreeDef(NamedTuple):
    """A PyTree without its arrays."""

    tree: Any

    def filled(self, side: Side, arrays: Sequence[Any]) -> Any:
        return _replaced(self.tree, _Hole, lambda x: side.from_reals(arrays[x.place], x.is_complex))

    def summary(self) -> list[Any]:
        """Its structure, and the plain values in it. Other objects count by their types."""
        found, stack = list[Any](), [self.tree]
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
        """Whether there are any of Python's or NumPy's in it."""
        kinds = (_Hole, *NUMBERS, complex, np.ndarray)
        return (
            _replaced(self.tree, kinds, lambda x: x if type(x) is _Hole else None) is not self.tree
        )


def split(side: Side, tree: Any) -> tuple[list[Any], TreeDef]:
    arrays: list[Any] = []

    def taken(array: Any) -> _Hole:
        reals, is_complex = side.to_reals(array)
        arrays.append(reals)
        return _Hole(len(arrays) - 1, is_complex)

    return arrays, TreeDef(_replaced(tree, side.kinds, taken))


def _to_tensor(array: object) -> tuple[Any, bool]:
    if isinstance(array, Nested) and array._family.form.kind == "Complex":
        array = asarray(array)
    if isinstance(array, Array):
        return tensor_of(as_reals(array)), array.dtype.kind == "c"
    return tensor_of(view_of("wrap", array)), False


def _from_tensor(tensor: Any, is_complex: bool) -> Shaped:
    flat = wrap(type(tensor.array), tensor.array._node)  # The user's writes go to another handle.
    return from_pairs(flat, tensor.shape[:-1]) if is_complex else make(flat, tensor.shape)


TYPED = Side((ArrayBase, Shaped), _to_tensor, _from_tensor)
NUMPY = TYPED._replace(from_reals=lambda *given: asarray(_from_tensor(*given)))


def tensor_from(array: Any, family: Family | None = None) -> Any:
    """A copy of another library's real array, by default on the device that it is on."""
    copy = copy_in("wrap", array, home_of(array) if family is None else family)
    return make(copy.flat, copy.shape)


def flat_like(like: Any, tensor: Any) -> Any:
    """The elements of a derivative in the class of a flat array, even one on another device."""
    is_here = tensor._family.device is like._family.device
    return convert("wrap", type(like), tensor.array) if is_here else type(like)(tensor.array)


def torch_side(torch: Any) -> Side:
    def to_reals(x: Any) -> tuple[Any, bool]:
        if x.is_complex():
            return torch.view_as_real(x.resolve_conj()), True
        return x.float() if x.dtype is torch.bfloat16 else x, False

    def from_reals(x: Any, is_complex: bool) -> Any:
        return torch.view_as_complex(x) if is_complex else x

    return Side(torch.Tensor, to_reals, from_reals)


def jax_side(jax: Any) -> Side:
    def to_reals(x: Any) -> tuple[Any, bool]:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise OperandError(
                "wrap(): tracejit has no random keys. Pass jax.random.key_data(key)."
            )
        if jax.numpy.iscomplexobj(x):
            return jax.numpy.stack([x.real, x.imag], -1), True
        return x.astype("float32") if x.dtype == jax.numpy.bfloat16 else x, False

    def from_reals(x: Any, is_complex: bool) -> Any:
        return jax.lax.complex(x[..., 0], x[..., 1]) if is_complex else x

    return Side(jax.Array, to_reals, from_reals)
