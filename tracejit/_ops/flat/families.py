"""How the array classes are related: each is a type module, a form and an element type.

`module[form][dtype]` is the class, and is made when it is first asked for. So a result may have a
class that no module lists, such as the integers that count an `Array33b`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tracejit.ir.dtypes import BOOL, INT32, INT64, DType
from tracejit.runtime.device import Device

if TYPE_CHECKING:
    from tracejit._ops.flat.base import ArrayBase, FlatBase

Dynamic = -1  # An extent that is known only at run time.
SCALAR = "tracejit.scalar"
TYPE_MODULES: dict[str, TypeModule] = {}


class Form(NamedTuple):
    """How a class arranges its elements."""

    kind: str  # "Flat", "Tensor", "Array", "CoopVec", "Matrix", "Complex" or "Quaternion".
    dims: tuple[int, ...] = ()  # Of the components, without the lanes.

    @property
    def is_algebra(self) -> bool:
        """Whether `*` is the product of matrices, complex numbers or quaternions."""
        return self.kind in ("Matrix", "Complex", "Quaternion")

    @property
    def plain(self) -> Form:
        """The same components, with elementwise operations."""
        return Form("Array", self.dims) if self.is_algebra else self


FLAT, TENSOR, ANY_LENGTH = Form("Flat"), Form("Tensor"), Form("Array", (Dynamic,))


class Family(dict[DType, Any]):
    """The classes of one form in one type module, by element type."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __init__(self, module: TypeModule, form: Form) -> None:
        self.module, self.form = module, form
        self.device = module.device
        self.differentiable = module.differentiable
        self.is_traced, self.approximates = module.is_traced, module.approximates
        self.is_flat, self.is_algebra = form == FLAT, form.is_algebra
        self.flat: Family = self if self.is_flat else module[FLAT]

    @cached_property
    def tensors(self) -> Family:
        return self.module[TENSOR]

    def counter(self, most: int) -> type[FlatBase]:
        """The flat class of int32, or of int64 if that is needed to count up to `most`."""
        return self.flat[INT32 if most <= INT32.highest else INT64]

    def __missing__(self, dtype: DType) -> Any:
        if dtype is BOOL and self.is_algebra:
            return self.setdefault(dtype, self.module[self.form.plain][dtype])
        return self.setdefault(dtype, self.module.make_class(self, dtype))


class TypeModule(dict[Form, Family]):
    """The families of one module, such as `tracejit.llvm.ad`.

    In `tracejit.scalar`, which is not traced, the flat classes go by the name of `ArrayX`.
    """

    def __init__(
        self, name: str, device: Device, make_class: Callable[[Family, DType], type[ArrayBase]]
    ) -> None:
        self.name, self.device, self.make_class = name, device, make_class
        self.is_traced = name != SCALAR
        self.differentiable = name.endswith(".ad")
        self.rank = self.is_traced + self.differentiable  # The higher wins a promotion.
        self.approximates = device.gpu  # Under `JitFlag.FastMath`.
        TYPE_MODULES.setdefault(name, self)

    def exact(self) -> TypeModule:
        """A module of the same name with classes of its own, which never approximate."""
        twin = TypeModule(self.name, self.device, self.make_class)
        twin.approximates = False
        return twin

    def __missing__(self, form: Form) -> Family:
        is_flat = form == ANY_LENGTH and not self.is_traced
        return self.setdefault(form, self[FLAT] if is_flat else Family(self, form))


def _extent(a: int, b: int) -> int | None:
    """What two extents broadcast to, or None if they do not."""
    if Dynamic in (a, b):
        return Dynamic
    return a if b in (a, 1) else b if a == 1 else None


def _joined_form(a: Form, b: Form) -> Form | None:
    if a == b or FLAT in (a, b):
        return b if a == FLAT else a
    if TENSOR in (a, b) or (a.kind != b.kind and a.is_algebra and b.is_algebra):
        return None
    if (len(b.dims), b.is_algebra) > (len(a.dims), a.is_algebra):
        a, b = b, a
    added = len(a.dims) - len(b.dims)
    if a.is_algebra or b.is_algebra:
        same = a.dims[: len(b.dims)] if a.kind == b.kind else a.dims[added:]
        fits = a.is_algebra and (b.dims == same or b == ANY_LENGTH)
        return a if fits else None
    dims = [_extent(x, y) for x, y in zip(a.dims[added:], b.dims, strict=True)]
    if None in dims or (added and tuple(dims) != a.dims[added:] and b != ANY_LENGTH):
        return None
    return a if added else Form("Array", tuple([extent or 0 for extent in dims]))


def joined(a: Family, b: Family) -> Family | None:
    """The family of the result of an elementwise operation, or None if the two cannot be mixed."""
    module = b.module if b.module.rank > a.module.rank else a.module
    forms = [a.form, b.form]
    if TENSOR not in forms:
        forms = [ANY_LENGTH if x.is_flat and not x.is_traced else x.form for x in (a, b)]
    form = _joined_form(*forms)
    return None if form is None else module[form]
