"""The public functions of vectors, matrices and complex numbers, and after them those of rotations.

A rotation is a unit quaternion, a matrix or three Euler angles. Matrices act on column vectors.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from tracejit._ops.flat import tracking
from tracejit._ops.flat.arguments import MOST_STEPS, require_few
from tracejit._ops.flat.arithmetic import hypot, lerp, mulsign, rcp, rsqrt
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    Nested,
    an_instance,
    describe,
    plain,
    require_size,
    require_typed,
)
from tracejit._ops.flat.create import copy, ones_like, zeros_like
from tracejit._ops.flat.custom_derivatives import by_rule
from tracejit._ops.flat.elementwise import apply, promote, select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import SCALAR, TYPE_MODULES, Form
from tracejit._ops.flat.gradients import map_stored
from tracejit._ops.flat.ranges import scale_to_one
from tracejit._ops.flat.reduce import DIRECTION, dot, norm, squared_norm, sum
from tracejit._ops.flat.transcendental import asin, atan2, sin, sincos
from tracejit._ops.flat.trees import is_tracked
from tracejit._typed.arrays.constants import epsilon
from tracejit._typed.arrays.operators import multiply_add
from tracejit._typed.nested.algebras import Algebra, Complex, Quaternion
from tracejit._typed.nested.array import NestedArray
from tracejit._typed.nested.conversion import component
from tracejit._typed.nested.core import NestedBase, related
from tracejit._typed.nested.matrices import Matrix, determinant
from tracejit._typed.nested.products import rows_of
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32
from tracejit.runtime.context import NOTHING

Result = TypeVar("Result", bound=NestedArray[Any])

# Nearer than this, a small error in a quaternion would swing two of its Euler angles right round.
_NEAR_POLE = 4e-6


def _require(operation: str, value: Any, kind: str, *sizes: int) -> NestedArray[Any]:
    """Returns `value` if it is an array of that kind, with one of the `sizes` if any are given."""
    if isinstance(value, type):
        raise OperandError(
            f"{operation}(): got the class {value.__name__}. Pass an array, and not its type."
        )
    _require_class(operation, type(value), kind, *sizes)
    return value


def _require_class(operation: str, cls: object, kind: str, *sizes: int) -> None:
    """Raises unless `cls` is a class of that kind, with one of the `sizes` if any are given."""
    if not isinstance(cls, type):
        raise OperandError(f"{operation}(): dtype is {an_instance(cls)}. Pass a type.")
    form = cls._family.form if issubclass(cls, Nested) and hasattr(cls, "_dims") else None
    if form is None or form.kind != kind or (sizes and form.dims[0] not in sizes):
        wanted = " or ".join(f"{kind}{size}f" for size in sizes) or kind.lower()
        raise OperandError(f"{operation}(): this takes a type like {wanted}, not {cls.__name__}.")


def cross(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The cross product of two vectors of three components."""
    if type(a) is not type(b):
        a, b = promote("cross", a, b)
    if not (
        isinstance(a, NestedBase) and isinstance(b, Nested) and len(a._items) == len(b._items) == 3
    ):
        raise OperandError(
            f"cross(): this takes vectors of 3 components, not {describe(a)}. Use an Array3f."
        )
    (x, y, z), (u, v, w), op = a._items, b._items, ops.MULSUB
    items = [multiply_add(y, w, z * v, op), multiply_add(z, u, x * w, op)]
    return a._made([*items, multiply_add(x, v, y * u, op)])


def normalize(arg: Any, /) -> Any:
    """`arg / norm(arg)`."""
    if isinstance(arg, list | tuple | range):
        require_typed("normalize", "the vector", arg)
    if isinstance(arg, ArrayBase) and arg._dtype is FLOAT16:  # Its squares overflow from 256 on.
        unit = normalize(arg._family[FLOAT32](arg))
        return unit._family[FLOAT16](unit)
    if isinstance(arg, Nested) and (components := arg._float_components()):
        found = by_rule(DIRECTION, components, lambda: (arg * rsqrt(squared_norm(arg)))._items)
        return arg._of(found)
    # The slope may be in range where the squares are not.
    if is_tracked(arg) and not isinstance(arg, Matrix):
        with tracking.in_grad_mode(NOTHING):
            scale = map_stored(scale_to_one, sum(abs(plain(arg))))
        arg = arg * scale
    return arg * rsqrt(squared_norm(arg))


def unit_angle(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The angle between unit vectors. Unlike `acos(dot(a, b))`, it is accurate near 0 and pi."""
    cosine = dot(a, b)
    acute = 2 * asin(0.5 * norm(b - mulsign(a, cosine)))
    return select(cosine >= 0, acute, math.pi - acute)


def sphdir(theta: Any, phi: Any) -> Any:
    """The unit vector at the angle `theta` from the z axis, and `phi` round it from the x axis."""
    theta, phi = promote("sphdir", theta, phi)
    (sin_theta, cos_theta), (sin_phi, cos_phi) = sincos(theta), sincos(phi)
    if isinstance(theta, Nested) and len(theta._items) != len(phi._items):
        cos_theta = cos_theta * ones_like(cos_phi)  # The others have broadcast to its length.
    if isinstance(theta, ArrayBase):
        cls = related(theta, "Array", 3, *theta._family.form.dims)
    else:
        cls = TYPE_MODULES[SCALAR][Form("Array", (3,))][FLOAT32]
    return cls(cos_phi * sin_theta, sin_phi * sin_theta, cos_theta)


def det(arg: Nested, /) -> Any:
    """The determinant of a matrix."""
    matrix = _require("det", arg, "Matrix")
    return component("det", matrix._value, determinant(matrix))


def diag(arg: Nested, /) -> Any:
    """The diagonal of a matrix, or the matrix with a vector on its diagonal."""
    if isinstance(arg, Matrix):
        return arg._value([row[i] for i, row in enumerate(rows_of(arg))])
    vector = _require("diag", arg, "Array", 2, 3, 4)
    cls, every = related(vector, "Matrix", len(vector), *vector._dims), range(len(vector))
    return cls([[vector[i] if i == j else 0 for j in every] for i in every])


def trace(arg: Nested, /) -> Any:
    """The sum of a matrix's diagonal."""
    return sum(diag(_require("trace", arg, "Matrix")))


def frob(arg: Nested, /) -> Any:
    """The sum of the squares of a matrix's entries: the square of its Frobenius norm."""
    return sum(squared_norm(_require("frob", arg, "Matrix")))


def polar_decomp(arg: Result, it: int = 10) -> tuple[Result, Result]:
    """An orthogonal `Q` and a symmetric `P` with `arg = Q @ P`, by `it` scaled Newton steps."""
    q: Any = _require("polar_decomp", arg, "Matrix")
    steps = require_size("polar_decomp", "the number of steps", it)
    for _ in range(require_few("polar_decomp", "the number of steps", steps, MOST_STEPS)):
        dual = rcp(q).T
        scale = rsqrt(rsqrt(frob(dual) / frob(q)))
        q = type(q)(q.array * (0.5 * scale) + dual.array * (0.5 / scale))
    return +q, q.T @ arg


def real(arg: ArrayLike, /) -> Any:
    """The real part. Any other array or number is its own."""
    return arg.real if isinstance(arg, Algebra | complex) else arg


def imag(arg: ArrayLike, /) -> Any:
    """The imaginary part, which for a quaternion is a vector. It is zero for any other array."""
    return arg.imag if isinstance(arg, Algebra | complex) else zeros_like(arg)


def conj(arg: ArrayLike, /) -> Any:
    """The conjugate. Any other array or number is its own."""
    if isinstance(arg, Complex):
        return type(arg)(arg.real, -arg.imag)
    if isinstance(arg, Quaternion):
        return type(arg)(-arg.x, -arg.y, -arg.z, arg.w)
    return arg.conjugate() if isinstance(arg, complex) else copy(arg)


def arg(z: ArrayLike, /) -> Any:
    """The angle of a complex number, from -pi to pi. That of a real one is 0 or pi."""
    if isinstance(z, Complex | complex):
        return atan2(z.imag, z.real)
    return select(apply("arg", ops.GE, z, 0), zeros_like(z), math.pi)


def rotate(dtype: type[Result], axis: ArrayLike, angle: ArrayLike) -> Result:
    """The quaternion that turns by `angle` round the unit vector `axis`, by the right-hand rule."""
    _require_class("rotate", dtype, "Quaternion")
    sine, cosine = sincos(apply("rotate", ops.MUL, angle, 0.5))
    return dtype(*(related(dtype, "Array", 3)(axis) * sine), cosine)


def quat_apply(q: Nested, v: ArrayLike, /) -> Any:
    """The vector `v`, turned by the unit quaternion `q`."""
    q = _require("quat_apply", q, "Quaternion")
    axis, vector = promote("quat_apply", q.imag, v)
    along = axis * (2 * dot(axis, vector))
    return vector * (q.w * q.w - squared_norm(axis)) + (cross(axis, vector) * (2 * q.w) + along)


def slerp(a: ArrayLike, b: ArrayLike, t: ArrayLike) -> Any:
    """From the rotation `a` at `t = 0` to `b` at `t = 1`, at a steady rate and the shorter way."""
    a, b = (_require("slerp", x, "Quaternion") for x in promote("slerp", a, b))
    start, end = a.array, mulsign(b.array, dot(a, b))
    angle = unit_angle(start, end)
    t = promote("slerp", angle, t)[1] if isinstance(t, np.ndarray) else t
    rest = apply("slerp", ops.SUB, 1, t)
    arc = (start * sin(rest * angle) + end * sin(t * angle)) / sin(angle)
    result = select(angle < math.sqrt(epsilon(a)), normalize(lerp(start, end, t)), arc)
    return related(result, "Quaternion", 4)(result)


def quat_to_matrix(dtype: type[Result], q: Nested) -> Result:
    """The rotation of a unit quaternion, as a 3 by 3 or a 4 by 4 matrix."""
    _require_class("quat_to_matrix", dtype, "Matrix", 3, 4)
    x, y, z, w = _require("quat_to_matrix", q, "Quaternion")
    u, v, t = x + x, y + y, z + z
    xx, yy, zz, wx, wy, wz = x * u, y * v, z * t, w * u, w * v, w * t
    rows = [
        [1 - (yy + zz), x * v - wz, x * t + wy],
        [x * v + wz, 1 - (xx + zz), y * t - wx],
        [x * t - wy, y * t + wx, 1 - (xx + yy)],
    ]
    return dtype(related(dtype, "Matrix", 3, 3, *dtype._dims[2:])(rows))


def matrix_to_quat(arg: Nested, /) -> Any:
    """The unit quaternion of a 3 by 3 rotation, or of the one in a 4 by 4 matrix."""
    rows = _require("matrix_to_quat", arg, "Matrix", 3, 4)
    (a, b, c), (d, e, f), (g, h, i) = (list(rows[row])[:3] for row in range(3))
    cls = related(arg, "Quaternion", 4)
    # Each is the quaternion times four times one of its components, and a large one is chosen.
    by_x = cls(1 + a - e - i, b + d, c + g, h - f)
    by_y = cls(b + d, 1 - a + e - i, f + h, c - g)
    by_z = cls(c + g, f + h, 1 - a - e + i, d - b)
    by_w = cls(h - f, c - g, d - b, 1 + a + e + i)
    scaled = select(i < 0, select(a > e, by_x, by_y), select(a < -e, by_z, by_w))
    return scaled * rsqrt(squared_norm(scaled))


def euler_to_quat(arg: Nested, /) -> Any:
    """The rotation by these three angles: round the x axis first, then y, then z."""
    (sx, sy, sz), (cx, cy, cz) = sincos(_require("euler_to_quat", arg, "Array", 3) * 0.5)
    cc, cs, sc, ss = cy * cz, cy * sz, sy * cz, sy * sz
    cls = related(arg, "Quaternion", 4)
    return cls(sx * cc - cx * ss, cx * sc + sx * cs, cx * cs - sx * sc, cx * cc + sx * ss)


def quat_to_euler(arg: Nested, /) -> Any:
    """The inverse of `euler_to_quat`. Where the angle round y is a right one, that round x is 0."""
    x, y, z, w = _require("quat_to_euler", arg, "Quaternion")
    # These are the moduli and angles of two complex numbers, which stay accurate at the poles.
    north, south = hypot(w + y, z - x), hypot(w - y, z + x)
    half_gap, half_sum = atan2(z - x, w + y), atan2(z + x, w - y)
    at_pole = max(16 * epsilon(arg), _NEAR_POLE)
    half_gap = select(north < at_pole * south, half_sum, half_gap)
    half_sum = select(south < at_pole * north, half_gap, half_sum)
    pitch = atan2(2 * (w * y - x * z), north * south)
    roll, yaw = _wrapped(half_sum - half_gap), _wrapped(half_sum + half_gap)
    return related(arg, "Array", 3)(roll, pitch, yaw)


def _wrapped(angle: Any) -> ArrayBase | float:
    """An angle from -2 pi to 2 pi, as one from -pi to pi."""
    return select(abs(angle) > math.pi, angle - mulsign(2 * math.pi, angle), angle)


def transform_decompose(a: Nested, it: int = 10) -> tuple[Any, Any, Any]:
    """An affine 4 by 4 matrix as a symmetric 3 by 3 scale, a quaternion and a translation.

    A reflection goes into the scale. `it` is as for `polar_decomp`.
    """
    a = _require("transform_decompose", a, "Matrix", 4)
    rotation, scale = polar_decomp(related(a, "Matrix", 3, 3)(a), it)
    side = det(rotation)
    rotation, scale = (type(x)(mulsign(x.array, side)) for x in (rotation, scale))
    return scale, matrix_to_quat(rotation), related(a, "Array", 3)(a[0, 3], a[1, 3], a[2, 3])


def transform_compose(s: Nested, q: Nested, t: ArrayLike, /) -> Any:
    """The 4 by 4 matrix that scales by the matrix `s`, turns by `q`, and then moves by `t`."""
    _require("transform_compose", s, "Matrix", 3)
    _require("transform_compose", q, "Quaternion")
    linear = quat_to_matrix(related(q, "Matrix", 3, 3), q) @ s
    column, shifts = promote("transform_compose", linear[0], t)
    if (count := len(shifts)) != 3:
        raise SizeError(f"transform_compose(): the translation has {count} components. Give 3.")
    rows = [[*row, shift] for row, shift in zip(linear, shifts, strict=True)]
    return related(column, "Matrix", 4, 4)([*rows, [0, 0, 0, 1]])
