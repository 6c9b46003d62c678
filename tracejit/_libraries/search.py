"""Binary search, in every lane at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracejit._ops.flat.arguments import require_callable
from tracejit._ops.flat.base import ArrayBase, FlatBase, an_instance, describe, require_integer
from tracejit._ops.flat.create import copy
from tracejit._ops.flat.elementwise import promote, promoted_type, select
from tracejit._ops.flat.errors import OperandError
from tracejit._transforms.control.loops import while_loop
from tracejit.ir.dtypes import BOOL, INT32, INT64


def binary_search(start: Any, end: Any, pred: Callable[[Any], object]) -> Any:
    """The first index in [start, end) for which `pred` is false, or `end` if there is none.

    `pred` must be true up to some index, and false from there on. It is only asked about that
    range. With numbers for bounds the steps are unrolled, and with arrays they make a loop.
    """
    require_callable("binary_search", pred)

    def narrow(last_true: FlatBase | int, count: FlatBase | int) -> tuple[Any, Any]:
        # The lanes of a range of one length stay in step, whatever `pred` says.
        rest = count >> 1
        probe = last_true + (count - rest)
        holds = pred(copy(probe))
        if promoted_type("binary_search", [holds]) is not BOOL:
            raise OperandError(
                f"binary_search(): pred gave {an_instance(holds)}. It must give a mask, as "
                "gather(Float, data, index) < x does."
            )
        if isinstance(holds, ArrayBase) and isinstance(probe, int):
            probe = holds._family[INT32 if max(-start, end) < INT32.highest else INT64](probe)
        return select(holds, probe, last_true), rest

    if isinstance(start, ArrayBase) or isinstance(end, ArrayBase):
        start, end = promote("binary_search", start, end)
        if not start._dtype.is_integer:
            raise OperandError(
                f"binary_search(): the bounds are {describe(start)}. Convert them to integers."
            )
        state = (start - 1, select(end > start, end - start, 0))
        return while_loop(state, lambda _, count: count > 0, narrow)[0] + 1
    start = require_integer("binary_search", "start", start)
    end = require_integer("binary_search", "end", end)
    last_true, count = start - 1, end - start
    while count > 0:
        last_true, count = narrow(last_true, count)
    return last_true + 1
