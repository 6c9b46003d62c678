"""The table of derivative rules, by operation."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit.ir.ops import Op

# Each of these adds its rows. They are loaded by the first pass, to keep the import quick.
_MODULES = ("calls", "elementwise", "folds", "indexing", "matvec", "regions")


class Rules(NamedTuple):
    """The JVP and the VJP of one operation.

    A derivative is a flat array, of the full size or of size 1, or None for zero. That of an entry
    with several results is a dictionary of those, by the result's slot.
    """

    # From the tangents of the entry's sources, of which at least one is not None, to its own.
    forward: Callable[[TapeEntry, list[Any]], Any]
    # Adds the entry's cotangent to those of its sources, of which at least one is wanted.
    backward: Callable[[TapeEntry, Any, Accumulator], None]
    # Whether the cotangent of a float16 may be a float32, which saves rounding it at every step.
    takes_wide: bool = False


class _Table(dict[Op, Rules]):
    def __missing__(self, op: Op) -> Rules:
        for name in _MODULES:
            import_module(f"{__package__}.{name}")
        if op not in self:
            raise NotImplementedError(
                "scatter_exch() and scatter_cas() have no derivative, since their results depend "
                "on the order of the lanes. Use scatter() and gather(), or detach() the operands."
            )
        return self[op]


RULES = _Table()
