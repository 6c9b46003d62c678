"""Whether a function that was run again for its derivative gave the value that it gave before."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracejit.ir.dtypes import HostArray

# Atomic sums are added in another order each time. Doubles may have been computed from singles.
_TOLERANCE, _TOLERANCE_OF_HALVES = 5e-5, 1e-2


def difference(first: Sequence[HostArray], again: Sequence[HostArray]) -> str | None:
    """How the second result differs from the first by more than rounding, if it does."""
    if len(first) != len(again):
        return f"{len(again)} arrays in place of {len(first)}"
    return next(filter(None, map(_difference, first, again)), None)


def _difference(first: HostArray, again: HostArray) -> str | None:
    if (first.shape, first.dtype) != (again.shape, again.dtype):
        return f"{again.dtype}{list(again.shape)} in place of {first.dtype}{list(first.shape)}"
    first, again = first.ravel(), again.ravel()
    differs = first != again
    if first.dtype.kind == "f" and differs.any():
        sizes = np.where(np.isfinite(first), np.abs(first), 0).astype(float)
        # An element whose terms cancel is as far off as its typical neighbour.
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
        allowed = (sizes + typical) * (_TOLERANCE_OF_HALVES if first.itemsize == 2 else _TOLERANCE)
        with np.errstate(all="ignore"):
            differs &= ~((abs(first - again) <= allowed) | (np.isnan(first) & np.isnan(again)))
    if not differs.any():
        return None
    place = differs.argmax()
    return f"{again[place]:.7g} in place of {first[place]:.7g}"
