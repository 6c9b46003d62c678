"""Real spherical harmonics, by recurrences that need neither angles nor divisions."""

from __future__ import annotations

from collections.abc import Iterator
from math import pi, sqrt
from typing import Any

from tracejit._ops.flat.arguments import MOST_STEPS, require_few
from tracejit._ops.flat.arithmetic import fma
from tracejit._ops.flat.base import FlatBase, an_instance, require_size
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.traits import is_float_v, is_vector_v

__all__ = ["sh_eval"]


def sh_eval(d: Any, order: int) -> list[Any]:
    """The `(order + 1) ** 2` real spherical harmonics at the unit vector `d`.

    That of degree `l` and `-l <= m <= l` is at `l * (l + 1) + m`. They are orthonormal, have the
    Condon-Shortley phase, and go with `sin(-m * phi)` for a negative `m`.
    """
    if not (is_vector_v(type(d)) and is_float_v(d) and len(d) == 3):
        raise OperandError(
            f"sh_eval(): the direction is {an_instance(d)}. Pass three floats, as in an Array3f."
        )
    order = require_size("sh_eval", "the order", order)
    require_few("sh_eval", "the number of harmonics", (order + 1) ** 2, MOST_STEPS)
    x, y, z = d
    harmonics: list[Any] = [None] * (order + 1) ** 2
    diagonal = sqrt(1 / (4 * pi))
    for degree, height in enumerate(_legendre(z, 0, order, diagonal)):
        harmonics[degree * (degree + 1)] = height if degree else type(z)(height)
    diagonal *= sqrt(2)
    cosine, sine = x, y  # The parts of (x + iy) ** m.
    for m in range(1, order + 1):
        if m > 1:
            cosine, sine = fma(x, cosine, -y * sine), fma(x, sine, y * cosine)
        diagonal *= -sqrt(1 + 1 / (2 * m))
        for degree, height in enumerate(_legendre(z, m, order, diagonal), m):
            middle = degree * (degree + 1)
            harmonics[middle - m], harmonics[middle + m] = sine * height, cosine * height
    return harmonics


def _legendre(z: FlatBase | float, m: int, order: int, first: float) -> Iterator[FlatBase | float]:
    """Normalised Legendre functions of the degrees `m` to `order`, over `sin(theta) ** m`."""
    before: FlatBase | float | None = None
    current: FlatBase | float = first
    factor = 0.0
    yield current
    for degree in range(m + 1, order + 1):
        old_factor, factor = factor, sqrt((4 * degree**2 - 1) / (degree**2 - m**2))
        if before is None:
            before, current = current, z * (factor * current)
        else:
            before, current = current, fma(z * factor, current, before * (-factor / old_factor))
        yield current
