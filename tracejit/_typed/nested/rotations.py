"""Rotations as unit quaternions, matrices and Euler angles. Matrices act on column vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit._ops.flat.arithmetic import hypot, lerp, mulsign, rsqrt
from tracejit._ops.flat.base import Typed
from tracejit._ops.flat.elementwise import apply, promote, select
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.reduce import dot, squared_norm
from tracejit._ops.flat.transcendental import atan2, sin, sincos
from tracejit._typed.arrays.constants import epsilon
from tracejit._typed.nested.core import related
from tracejit._typed.nested.geometry import (
    cross,
    det,
    normalize,
    polar_decomp,
    require,
    require_class,
    unit_angle,
)
from tracejit.ir import ops

# Nearer than this, a small error in a quaternion would swing two of its Euler angles right round.
_NEAR_POLE = 4e-6


def rotate(dtype: type[Typed], axis: Any, angle: Any) -> Typed:
    """The quaternion that turns by `angle` round the unit vector `axis`, by the right-hand rule."""
    cls = require_class("rotate", dtype, "Quaternion")
    sine, cosine = sincos(apply("rotate", ops.MUL, angle, 0.5))
    return cls(*(related(cls, "Array", 3)(axis) * sine), cosine)


def quat_apply(q: Any, v: Any, /) -> Any:
    """The vector `v`, turned by the unit quaternion `q`."""
    axis, v = promote("quat_apply", require("quat_apply", q, "Quaternion").imag, v)
    along = axis * (2 * dot(axis, v))
    return v * (q.w * q.w - squared_norm(axis)) + (cross(axis, v) * (2 * q.w) + along)


def slerp(a: Any, b: Any, t: Any) -> Any:
    """From the rotation `a` at `t = 0` to `b` at `t = 1`, at a steady rate and the shorter way."""
    a, b = (require("slerp", x, "Quaternion") for x in promote("slerp", a, b))
    start, end = a.array, mulsign(b.array, dot(a, b))
    angle = unit_angle(start, end)
    t = promote("slerp", angle, t)[1] if isinstance(t, np.ndarray) else t
    rest = apply("slerp", ops.SUB, 1, t)
    arc = (start * sin(rest * angle) + end * sin(t * angle)) / sin(angle)
    result = select(angle < math.sqrt(epsilon(a)), normalize(lerp(start, end, t)), arc)
    return related(result, "Quaternion", 4)(result)


def quat_to_matrix(dtype: type[Typed], q: Any) -> Typed:
    """The rotation of a unit quaternion, as a 3 by 3 or a 4 by 4 matrix."""
    cls = require_class("quat_to_matrix", dtype, "Matrix", 3, 4)
    x, y, z, w = require("quat_to_matrix", q, "Quaternion")
    u, v, t = x + x, y + y, z + z
    xx, yy, zz, wx, wy, wz = x * u, y * v, z * t, w * u, w * v, w * t
    rows = [
        [1 - (yy + zz), x * v - wz, x * t + wy],
        [x * v + wz, 1 - (xx + zz), y * t - wx],
        [x * t - wy, y * t + wx, 1 - (xx + yy)],
    ]
    return cls(related(cls, "Matrix", 3, 3, *cls._dims[2:])(rows))


def matrix_to_quat(arg: Any, /) -> Any:
    """The unit quaternion of a 3 by 3 rotation, or of the one in a 4 by 4 matrix."""
    rows = require("matrix_to_quat", arg, "Matrix", 3, 4)
    (a, b, c), (d, e, f), (g, h, i) = (list(rows[row])[:3] for row in range(3))
    cls = related(arg, "Quaternion", 4)
    # Each is the quaternion times four times one of its components, and a large one is chosen.
    by_x = cls(1 + a - e - i, b + d, c + g, h - f)
    by_y = cls(b + d, 1 - a + e - i, f + h, c - g)
    by_z = cls(c + g, f + h, 1 - a - e + i, d - b)
    by_w = cls(h - f, c - g, d - b, 1 + a + e + i)
    scaled = select(i < 0, select(a > e, by_x, by_y), select(a < -e, by_z, by_w))
    return scaled * rsqrt(squared_norm(scaled))


def euler_to_quat(arg: Any, /) -> Any:
    """The rotation by these three angles: round the x axis first, then y, then z."""
    (sx, sy, sz), (cx, cy, cz) = sincos(require("euler_to_quat", arg, "Array", 3) * 0.5)
    cc, cs, sc, ss = cy * cz, cy * sz, sy * cz, sy * sz
    cls = related(arg, "Quaternion", 4)
    return cls(sx * cc - cx * ss, cx * sc + sx * cs, cx * cs - sx * sc, cx * cc + sx * ss)


def quat_to_euler(arg: Any, /) -> Any:
    """The inverse of `euler_to_quat`. Where the angle round y is a right one, that round x is 0."""
    x, y, z, w = require("quat_to_euler", arg, "Quaternion")
    # These are the moduli and angles of two complex numbers, which stay accurate at the poles.
    north, south = hypot(w + y, z - x), hypot(w - y, z + x)
    half_gap, half_sum = atan2(z - x, w + y), atan2(z + x, w - y)
    at_pole = max(16 * epsilon(arg), _NEAR_POLE)
    half_gap = select(north < at_pole * south, half_sum, half_gap)
    half_sum = select(south < at_pole * north, half_gap, half_sum)
    pitch = atan2(2 * (w * y - x * z), north * south)
    roll, yaw = _wrapped(half_sum - half_gap), _wrapped(half_sum + half_gap)
    return related(arg, "Array", 3)(roll, pitch, yaw)


def _wrapped(angle: Any) -> Any:
    return select(abs(angle) > math.pi, angle - mulsign(2 * math.pi, angle), angle)


def transform_decompose(a: Any, it: int = 10) -> tuple[Any, Any, Any]:
    """An affine 4 by 4 matrix as a symmetric 3 by 3 scale, a quaternion and a translation.

    A reflection goes into the scale. `it` is as for `polar_decomp`.
    """
    require("transform_decompose", a, "Matrix", 4)
    rotation, scale = polar_decomp(related(a, "Matrix", 3, 3)(a), it)
    side = det(rotation)
    rotation, scale = (type(x)(mulsign(x.array, side)) for x in (rotation, scale))
    return scale, matrix_to_quat(rotation), related(a, "Array", 3)(a[0, 3], a[1, 3], a[2, 3])


def transform_compose(s: Any, q: Any, t: Any, /) -> Any:
    """The 4 by 4 matrix that scales by the matrix `s`, turns by `q`, and then moves by `t`."""
    require("transform_compose", s, "Matrix", 3)
    require("transform_compose", q, "Quaternion")
    linear = quat_to_matrix(related(q, "Matrix", 3, 3), q) @ s
    column, t = promote("transform_compose", linear[0], t)
    if len(t) != 3:
        raise SizeError(f"transform_compose(): the translation has {len(t)} components. Give 3.")
    rows = [[*row, shift] for row, shift in zip(linear, t, strict=True)]
    return related(column, "Matrix", 4, 4)([*rows, [0, 0, 0, 1]])
