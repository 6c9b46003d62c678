"""Questions about types, and maps between them. Each takes a class or an instance, of anything."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from math import prod
from typing import Any

from tracejit._ops.flat.arguments import listed, require_few, shown
from tracejit._ops.flat.base import ArrayBase, Nested, require_integer, require_member
from tracejit._ops.flat.elementwise import family_of, promoted_type
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import FLAT, SCALAR, TENSOR, TYPE_MODULES, Dynamic, Form
from tracejit.ir import dtypes
from tracejit.ir.dtypes import BOOL, BY_NAME, DType
from tracejit.runtime.settings import JitBackend


class VarType(Enum):
    Void = 0
    Bool = 1
    Int8 = 3
    UInt8 = 4
    Int16 = 5
    UInt16 = 6
    Int32 = 7
    UInt32 = 8
    Int64 = 9
    UInt64 = 10
    Pointer = 11
    Float16 = 13
    Float32 = 14
    Float64 = 15


_VAR_TYPES = {BY_NAME[x.name.lower()]: x for x in VarType if x.name.lower() in BY_NAME}


def _class(arg: object) -> Any:
    return arg if isinstance(arg, type) else type(arg)


def _array(arg: object) -> type[ArrayBase] | None:
    """The concrete array class that `arg` is or is an instance of, or else None."""
    cls = _class(arg)
    return cls if issubclass(cls, ArrayBase) and hasattr(cls, "_dtype") else None


def _kind(arg: object) -> str | None:
    return cls._family.form.kind if (cls := _array(arg)) else None


def python_type(dtype: DType) -> type:
    return bool if dtype is BOOL else float if dtype.is_float else int


def is_array_v(arg: object, /) -> bool:
    """Whether it is a typed array of any kind."""
    return issubclass(_class(arg), ArrayBase)


def is_jit_v(arg: object, /) -> bool:
    """Whether it is traced, unlike the types of `tracejit.scalar`."""
    return bool((cls := _array(arg)) and cls._family.is_traced)


def is_diff_v(arg: object, /) -> bool:
    """Whether it is from an `ad` module."""
    return bool((cls := _array(arg)) and cls._family.differentiable)


def is_dynamic_v(arg: object, /) -> bool:
    """Whether some extent is known only at run time."""
    return is_jit_v(arg) or _kind(arg) in ("Flat", "Tensor")


def is_tensor_v(arg: object, /) -> bool:
    """Whether it is a `TensorX`."""
    return _kind(arg) == "Tensor"


def is_vector_v(arg: object, /) -> bool:
    """Whether its name starts with `Array`."""
    return _kind(arg) == "Array" or (_kind(arg) == "Flat" and not is_jit_v(arg))


def is_matrix_v(arg: object, /) -> bool:
    """Whether it is a matrix."""
    return _kind(arg) == "Matrix"


def is_complex_v(arg: object, /) -> bool:
    """Whether it is a complex array."""
    return _kind(arg) == "Complex"


def is_quaternion_v(arg: object, /) -> bool:
    """Whether it is a quaternion."""
    return _kind(arg) == "Quaternion"


def is_special_v(arg: object, /) -> bool:
    """Whether it has a product of its own: a matrix, a complex number or a quaternion."""
    return bool((cls := _array(arg)) and cls._family.is_algebra)


def is_struct_v(arg: object, /) -> bool:
    """Whether it has a `DRJIT_STRUCT`."""
    return isinstance(getattr(_class(arg), "DRJIT_STRUCT", None), dict)


def is_mask_v(arg: object, /) -> bool:
    """Whether it holds booleans."""
    return scalar_t(arg) is bool


def is_float_v(arg: object, /) -> bool:
    """Whether it holds floats."""
    return scalar_t(arg) is float


def is_half_v(arg: object, /) -> bool:
    """Whether it is an array of float16."""
    return type_v(arg) is VarType.Float16


def is_integral_v(arg: object, /) -> bool:
    """Whether it holds integers."""
    return scalar_t(arg) is int


def is_arithmetic_v(arg: object, /) -> bool:
    """Whether it holds integers or floats."""
    return scalar_t(arg) in (int, float)


def is_signed_v(arg: object, /) -> bool:
    """Whether it holds floats or signed integers."""
    return cls._dtype.is_signed if (cls := _array(arg)) else is_arithmetic_v(arg)


def is_unsigned_v(arg: object, /) -> bool:
    """Whether it holds booleans or unsigned integers."""
    return not cls._dtype.is_signed if (cls := _array(arg)) else is_mask_v(arg)


def _extents(cls: type[ArrayBase]) -> tuple[int, ...]:
    family = cls._family
    has_lanes = family.form != TENSOR and (family.is_traced or family.is_flat)
    return family.form.dims + (Dynamic,) * has_lanes


def size_v(arg: object, /) -> int:
    """The type's first extent, which may be `Dynamic`. 0 for a tensor, and 1 for a plain value."""
    return (*_extents(cls), 0)[0] if (cls := _array(arg)) else 1


def depth_v(arg: object, /) -> int:
    """The number of the type's axes, the lanes included. 0 for a tensor or a plain value."""
    return len(_extents(cls)) if (cls := _array(arg)) else 0


def type_v(arg: object, /) -> VarType:
    """The element type of an array, and `Void` for anything else."""
    return _VAR_TYPES[cls._dtype] if (cls := _array(arg)) else VarType.Void


def backend_v(arg: object, /) -> JitBackend:
    """The back end of a traced array, and `Invalid` for anything else."""
    return _class(arg)._family.device.backend if is_jit_v(arg) else JitBackend.Invalid


def _require_array(operation: str, arg: object) -> type[ArrayBase]:
    if (cls := _array(arg)) is None:
        raise OperandError(f"{operation}(): this takes an array or its type, not {shown(arg)}.")
    return cls


def itemsize_v(arg: object, /) -> int:
    """The bytes of one element."""
    return _require_array("itemsize_v", arg)._dtype.size


def scalar_t(arg: object, /) -> type:
    """The Python type of an element. For what is not an array, its own type."""
    return python_type(cls._dtype) if (cls := _array(arg)) else _class(arg)


def value_t(arg: object, /) -> Any:
    """The type of a component. For a flat array or a tensor, that of an element."""
    return cls._value if (cls := _array(arg)) and issubclass(cls, Nested) else scalar_t(arg)


def mask_t(arg: object, /) -> Any:
    """The type that a comparison gives."""
    return cls._family[BOOL] if (cls := _array(arg)) else bool


def _in_form(cls: type[ArrayBase], form: Form) -> type[ArrayBase]:
    return cls._family.module[form][cls._dtype]


def array_t(arg: object, /) -> Any:
    """The type of `.array`: elementwise for an algebra, and flat for a tensor."""
    cls = _class(arg)
    if is_tensor_v(cls):
        return _in_form(cls, FLAT)
    return _in_form(cls, cls._family.form.plain) if is_special_v(cls) else cls


def leaf_t(arg: object, /) -> Any:
    """The innermost array type."""
    cls = array_t(arg)
    while depth_v(cls) > 1:
        cls = cls._value
    return cls


def tensor_t(arg: object, /) -> Any:
    """The tensor type with an array's elements, and None for anything else."""
    return _in_form(cls, TENSOR) if (cls := _array(arg)) else None


def matrix_t(arg: object, /) -> Any:
    """The matrix type of a vector's size, or with a nested array's entries, or else None."""
    cls = _class(arg)
    if is_matrix_v(cls):
        return cls
    if _kind(cls) != "Array" or cls._dims[0] < 2 or not cls._dtype.is_float:
        return None
    return _in_form(cls, Form("Matrix", (cls._dims[0], cls._dims[0], *cls._dims[2:])))


def _example(arg: object) -> object:
    if not isinstance(arg, type):
        return arg
    return object.__new__(arg) if _array(arg) else arg() if arg in (bool, int, float) else None


def expr_t(*args: object) -> Any:
    """The type of an arithmetic expression on these."""
    classes = list(map(_class, args))
    if len(set(classes)) == 1:
        return classes[0]
    try:
        values = list(map(_example, args))
        dtype, family = promoted_type("expr_t", values), family_of("expr_t", *values)
    except TypeError:
        names = ", ".join(cls.__name__ for cls in classes)
        raise OperandError(f"expr_t(): incompatible types have no one result: {names}.") from None
    return python_type(dtype) if family is None else family[dtype]


def _in_module(arg: object, suffix: str) -> type[ArrayBase]:
    cls = _class(arg)
    if not is_jit_v(cls) or is_diff_v(cls) == bool(suffix):
        return cls
    module = TYPE_MODULES[cls._family.module.name.removesuffix(".ad") + suffix]
    return module[cls._family.form][cls._dtype]


def detached_t(arg: object, /) -> Any:
    """The same type outside the `ad` module."""
    return _in_module(arg, "")


def diff_array_t(arg: object, /) -> Any:
    """The same type in the `ad` module."""
    return _in_module(arg, ".ad")


def _holding(arg: object, dtype: DType) -> type:
    return cls._family[dtype] if (cls := _array(arg)) else python_type(dtype)


def replace_type_t(arg: object, vt: VarType, /) -> Any:
    """The same array type with other elements."""
    dtype = BY_NAME.get(require_member("replace_type_t", VarType, vt).name.lower())
    if dtype is None:
        raise OperandError(f"replace_type_t(): no array holds VarType.{vt.name}. Use another.")
    return _holding(arg, dtype) if _array(arg) else _class(arg)


def reinterpret_array_t(arg: object, vt: VarType, /) -> Any:
    """`replace_type_t`, except that a plain value gives the Python type for `vt`."""
    if _array(arg):
        return replace_type_t(arg, vt)
    return scalar_t(replace_type_t(TYPE_MODULES[SCALAR][FLAT][BOOL], vt))


def replace_shape_t(arg: object, shape: tuple[int, ...], kind: str | None = None, /) -> Any:
    """The type with the same elements and that shape, which ends in `Dynamic` for the lanes.

    `kind` is "array", "matrix", "complex" or "quaternion", and by default stays as it is.
    """
    kind = kind or (str(_kind(arg)) if is_special_v(arg) else "array")
    cls = _require_array("replace_shape_t", arg)
    name = kind.capitalize() if isinstance(kind, str) else ""
    extents = listed("replace_shape_t", "the shape", shape)
    dims = tuple([require_integer("replace_shape_t", "each extent", n) for n in extents])
    has_lanes = dims[-1:] == (Dynamic,)
    dims = dims[:-1] if cls._family.is_traced else dims
    require_few("replace_shape_t", "the number of components", prod(dims))
    fits = {
        "Array": all(n > 0 for n in dims[1:]) and (dims == (Dynamic,) or min(dims, default=0) >= 0),
        "Matrix": len(dims) > 1 and dims[0] == dims[1] and min(dims) > 0,
        "Complex": dims == (2,),
        "Quaternion": dims == (4,),
    }
    if not fits.get(name) or not (has_lanes if cls._family.is_traced else dims):
        raise OperandError(
            f"replace_shape_t(): no {shown(kind)} type of {cls.__module__} has the shape "
            f"{shown(shape)}."
        )
    return _in_form(cls, Form(name, dims) if dims else FLAT)


def _same_width(operation: str, arg: object, kind: str) -> type:
    bits = cls._dtype.bits if (cls := _array(arg)) else 32
    if f"{kind}{bits}" not in BY_NAME:
        raise OperandError(f"{operation}(): no {kind} has {bits} bits. Name the width.")
    return _holding(arg, BY_NAME[f"{kind}{bits}"])


def int_array_t(arg: object, /) -> Any:
    """The same type with signed integers of the same width."""
    return _same_width("int_array_t", arg, "int")


def uint_array_t(arg: object, /) -> Any:
    """The same type with unsigned integers of the same width."""
    return _same_width("uint_array_t", arg, "uint")


def float_array_t(arg: object, /) -> Any:
    """The same type with floats of the same width."""
    return _same_width("float_array_t", arg, "float")


def _map_to(dtype: DType) -> Callable[[object], Any]:
    def mapped(arg: object, /) -> type:
        return _holding(arg, dtype)

    mapped.__name__ = mapped.__qualname__ = f"{dtype}_array_t"
    mapped.__doc__ = f"The same type with elements of {dtype}."
    return mapped


int8_array_t, uint8_array_t = _map_to(dtypes.INT8), _map_to(dtypes.UINT8)
int32_array_t, uint32_array_t = _map_to(dtypes.INT32), _map_to(dtypes.UINT32)
int64_array_t, uint64_array_t = _map_to(dtypes.INT64), _map_to(dtypes.UINT64)
float16_array_t, float32_array_t, float64_array_t = map(_map_to, dtypes.FLOATS)
