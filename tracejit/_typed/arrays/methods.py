"""The methods that all typed arrays share. `tracejit.numpy` has those of `Exportable` too."""

from __future__ import annotations

import math
from importlib import import_module
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.arithmetic import power
from tracejit._ops.flat.base import ArrayBase, ArrayLike, require_integer
from tracejit._ops.flat.create import zeros_like
from tracejit._ops.flat.elementwise import apply
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.gradients import grad, set_grad
from tracejit._typed.arrays.copying import deep_copy
from tracejit._typed.arrays.labels import label_of, set_label
from tracejit._typed.arrays.operators import in_place
from tracejit._typed.arrays.pickling import reduced
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray

if TYPE_CHECKING:
    from tracejit._typed.arrays.exporting import Placement


def exporting() -> Any:
    """The module of that name, which `import tracejit` does not load."""
    return import_module("tracejit._typed.arrays.exporting")


class Exportable:
    """The protocols and methods that give an array to other libraries.

    A subclass needs the slot `_shown`, where `exporting.cuda_interface` keeps its copies alive.
    """

    __slots__ = ()

    _family: Any  # Of the class, or in `tracejit.numpy` of each array.

    if TYPE_CHECKING:

        def item(self) -> Any: ...

    def _placement(self, compact: bool) -> Placement:
        """Where the elements are. With `compact`, they fill a flat array in row-major order."""
        raise NotImplementedError

    def _unshareable(self) -> str | None:
        """Why its memory cannot be shared, as words for an error message. None if it can."""
        return None

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shared memory is read-only. PyTorch ignores that, so by default it gets a copy."""
        for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if pair is not None and not (is_pair and all(isinstance(x, Integral) for x in pair)):
                raise OperandError(f"__dlpack__(): {name} is {shown(pair)}. Pass two integers.")
        if stream is not None:
            stream = require_integer("__dlpack__", "stream", stream)
        return exporting().to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting().device_of(self._family.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if not self._family.device.gpu:
            raise AttributeError("An array on the CPU has no __cuda_array_interface__. Use DLPack.")
        return exporting().cuda_interface(self)

    # Without these two, `math` would call `__float__`, which `grad` refuses.

    @unwatched
    def __floor__(self) -> int:
        return math.floor(self.item())

    @unwatched
    def __ceil__(self) -> int:
        return math.ceil(self.item())

    def jax(self) -> Any:
        """An independent JAX array on the same device, or on the CPU if JAX has no GPU."""
        return exporting().to_jax([self])[0]

    def torch(self) -> Any:
        """An independent PyTorch tensor on the same device, or on the CPU if it has no GPU."""
        return exporting().to_torch([self])[0]

    def memview(self) -> memoryview:
        """A read-only view of the memory that `np.asarray` gives."""
        return np.asarray(self).data.toreadonly()


class CommonMethods(ArrayBase, Exportable):
    """What flat arrays, nested ones and tensors do in the same way."""

    __slots__ = ()

    if TYPE_CHECKING:  # `define_operators` adds these, beside those that `ArrayBase` declares.
        __rlshift__ = __rrshift__ = ArrayBase.__add__

        def __hash__(self) -> int: ...

    def _assign(self, value: Any) -> None:
        """Changes the array in place. `value` has its type, and nothing else refers to that."""
        raise NotImplementedError

    def numpy(self) -> HostArray:
        raise NotImplementedError

    def to_numpy(self) -> HostArray:
        """The same as `numpy`."""
        return self.numpy()

    @property
    def real(self) -> Any:
        """The array itself, unless it is a complex number or a quaternion."""
        return self

    @property
    def imag(self) -> Any:
        """Zeros, unless the array is a complex number or a quaternion."""
        return zeros_like(self)

    @property
    def grad(self) -> Self:
        """See `grad` and `set_grad`."""
        return grad(self)

    @grad.setter
    def grad(self, value: ArrayLike) -> None:
        set_grad(self, value)

    @property
    def label(self) -> str | None:
        """See `set_label`."""
        return label_of(self)

    @label.setter
    def label(self, text: str | None) -> None:
        set_label(self, text)

    __pow__, __ipow__ = power, in_place(power)

    def __rpow__(self, base: ArrayLike) -> Any:
        return power(base, self)

    def __neg__(self) -> Self:
        return apply("neg", ops.NEG, self)

    def __abs__(self) -> Self:
        return apply("abs", ops.ABS, self)

    def __invert__(self) -> Self:
        return apply("invert", ops.NOT, self)

    def __float__(self) -> float:
        return float(self.item())

    @unwatched
    def __int__(self) -> int:
        return int(self.item())

    __reduce__, __deepcopy__ = reduced, deep_copy
