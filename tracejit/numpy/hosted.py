"""Work that NumPy does for us. It reads CPU arrays where they are, and GPU ones from a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracejit.arrays.base import Family
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape
from tracejit.nd import host
from tracejit.numpy.core import from_pairs, make
from tracejit.numpy.dtypes import PARTS, Dtype


@contextmanager
def on_behalf_of(operation: str, advice: str) -> Iterator[None]:
    """Around a call to NumPy. Its errors name the operation, and it does not warn of NaN."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (np.linalg.LinAlgError, ValueError, TypeError) as error:
        kind = next(
            k for k in (np.linalg.LinAlgError, ValueError, TypeError) if isinstance(error, k)
        )
        raise kind(f"{operation}(): {str(error).rstrip('.')}. {advice}") from None


def written(shape: Shape, dtype: Dtype, family: Family, fill: Callable[[HostArray], object]) -> Any:
    """A new array, which `fill` is given to write."""
    cls = family[PARTS[dtype]]
    if dtype.kind != "c":
        return make(host.filled_on_host(cls, shape, fill))
    pairs = host.filled_on_host(cls, (*shape, 2), lambda out: fill(out.view(dtype)[..., 0]))
    return from_pairs(pairs.base, shape)
