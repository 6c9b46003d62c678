"""The methods that every typed array class has in the same words."""

from __future__ import annotations

import math
from importlib import import_module
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.arithmetic import power
from tracejit._ops.flat.base import require_integer
from tracejit._ops.flat.create import zeros_like
from tracejit._ops.flat.elementwise import apply
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.gradients import grad, set_grad
from tracejit._typed.arrays.copying import deep_copy, label_of, set_label
from tracejit._typed.arrays.pickling import reduced
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray

if TYPE_CHECKING:
    from tracejit._typed.arrays.exporting import Placement


def exporting() -> Any:
    return import_module("tracejit._typed.arrays.exporting")


class Exportable:
    """What other libraries know an array by. Its class has a slot `_shown`, for `exporting`."""

    __slots__ = ()

    _family: Any  # Of the class, or in `tracejit.numpy` of each array.

    def _placement(self, compact: bool) -> Placement:
        """A `compact` one is all of its flat array, in row-major order."""
        raise NotImplementedError

    def _unshareable(self) -> str | None:
        """What keeps its memory from being shared, if anything does."""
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
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._family.device.gpu:
            raise AttributeError("An array on the CPU has no __cuda_array_interface__. Use DLPack.")
        return exporting().cuda_interface(self)

    # Or `math` would call `__float__`, which `grad` refuses.

    @unwatched
    def __floor__(self: Any) -> int:
        return math.floor(self.item())

    @unwatched
    def __ceil__(self: Any) -> int:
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


class CommonMethods(Exportable):
    __slots__ = ()

    def item(self) -> Any:
        raise NotImplementedError

    def numpy(self) -> HostArray:
        raise NotImplementedError

    @property
    def real(self) -> Any:
        """Only complex numbers and quaternions have another real part than themselves."""
        return self

    @property
    def imag(self) -> Any:
        return zeros_like(self)

    @property
    def grad(self) -> Self:
        """See `grad` and `set_grad`."""
        return grad(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        set_grad(self, value)

    @property
    def label(self) -> str | None:
        """See `set_label`."""
        return label_of(self)

    @label.setter
    def label(self, text: str | None) -> None:
        set_label(self, text)

    def __rpow__(self, base: Any) -> Any:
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
