"""The table of rules. Each module of them adds its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit.ir.ops import Op


class Rules(NamedTuple):
    """Derivatives are flat arrays, of the full size or of size 1, or None for zero."""

    # From the tangents of the sources, of which there is at least one, the entry's own.
    forward: Callable[[TapeEntry, list[Any]], Any]
    # Sends the entry's cotangent on to the sources, of which at least one is wanted.
    backward: Callable[[TapeEntry, Any, Accumulator], None]
    # Whether the cotangent of a float16 may be a float32, which saves rounding it at every step.
    takes_wide: bool = False


class _Table(dict[Op, Rules]):
    def __missing__(self, op: Op) -> Rules:
        raise NotImplementedError(
            "scatter_exch() and scatter_cas() have no derivative, since their results depend on "
            "the order of the lanes. Use scatter() and gather(), or detach() the operands."
        )


RULES = _Table()
