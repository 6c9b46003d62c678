"""Makes the array class for a module, a form and an element type."""

from __future__ import annotations

from struct import Struct

from tracejit._ops.flat.families import ANY_LENGTH, FLAT, Dynamic, Family, Form
from tracejit._ops.flat.traits import python_type
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.nested.algebras import Complex, Quaternion
from tracejit._typed.nested.array import NestedArray
from tracejit._typed.nested.cooperative import COOPERATIVE, CoopVec
from tracejit._typed.nested.matrices import Matrix
from tracejit._typed.nested.scalars import ScalarVector
from tracejit._typed.nested.vectors import Vector
from tracejit._typed.tensors.tensor import Tensor
from tracejit.ir.dtypes import DTYPES, DType

_BASES: dict[str, type] = {
    "Flat": FlatArray,
    "Tensor": Tensor,
    "Matrix": Matrix,
    "Complex": Complex,
    "Quaternion": Quaternion,
}
_FLAT_NAMES = "Bool Int8 UInt8 Int16 UInt16 Int UInt Int64 UInt64 Float16 Float Float64"
_ALL_SUFFIXES = "b i8 u8 i16 u16 i u i64 u64 f16 f f64"
_NAMES = dict(zip(DTYPES, _FLAT_NAMES.split(), strict=True))
_SUFFIXES = dict(zip(DTYPES, _ALL_SUFFIXES.split(), strict=True))


def class_name(form: Form, dtype: DType) -> str:
    """Such as `Float`, `Array3f` or `TensorXu`."""
    kind, dims = form
    if kind == "Flat":
        return _NAMES[dtype]
    if form == COOPERATIVE:
        return kind
    extents = "".join(map(str, dims[kind == "Matrix" :])).replace(str(Dynamic), "X") or "X"
    return kind + extents + _SUFFIXES[dtype]


def _meta(family: Family, dtype: DType) -> str:
    """The text of a class's `__meta__`, which lists its properties."""
    kind, dims = family.form
    facts = [f"type={dtype}"]
    if family.is_traced:
        facts += [f"backend={family.device.backend.name.lower()}", "is_jit=1"]
    if kind != "Flat" or not family.is_traced:
        facts.append(f"is_{'vector' if kind in ('Array', 'Flat') else kind.lower()}=1")
    facts += ["is_diff=1"] * family.differentiable
    extents = ["*" if extent == Dynamic else str(extent) for extent in dims]
    extents += ["*"] * (family.is_traced or family.is_flat)
    facts.append(f"shape=({'' if kind == 'Tensor' or 0 in dims else ', '.join(extents)})")
    return "ArrayMeta[\n  " + ",\n  ".join(facts) + "\n]"


def make_class(family: Family, dtype: DType) -> type:
    """A new class for one element type of a family. `Family` asks once, and keeps it."""
    (kind, dims), module = family.form, family.module
    if family.form == COOPERATIVE and not module.is_traced:
        return module[ANY_LENGTH][dtype]
    base = _BASES.get(kind, NestedArray)
    members: dict[str, object] = {
        "__slots__": (),
        "__module__": module.name,
        "__doc__": base.__doc__,
        "__meta__": _meta(family, dtype),
        "_dtype": dtype,
        "_family": family,
    }
    if dims:
        inner = module[Form("Array", dims[1:]) if len(dims) > 1 else FLAT][dtype]
        members["_dims"] = dims
        members["_value"] = inner if len(dims) > 1 or module.is_traced else python_type(dtype)
        is_vector = kind in ("Array", "CoopVec") and len(dims) == 1
        if is_vector and not module.is_traced and dtype.is_float:
            base, members["_layout"] = ScalarVector, Struct(f"={dims[0]}{dtype.numpy.char}")
        elif is_vector and module.is_traced:
            numbers = {python_type(dtype), int} if dtype.is_float else {python_type(dtype)}
            base = Vector if kind == "Array" else CoopVec
            members["_scalars"] = frozenset({inner, *numbers})
    form = ANY_LENGTH if family.is_flat and not family.is_traced else family.form
    return type(class_name(form, dtype), (base,), members)
