"""Scatter-multiplication of complex numbers, for which no machine has an atomic.

The updates are sorted by index and multiplied together, so that each element is written once. The
scratch memory is proportional to their number, whatever the size of the target.
"""

from __future__ import annotations

from functools import partial

from tracejit._ops.flat import evaluation, reads, writes
from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.convert import argument
from tracejit._ops.flat.create import arange, empty
from tracejit._ops.flat.elementwise import select
from tracejit._ops.formulas.complex_arithmetic import Complex, multiply
from tracejit._ops.nd import sorting
from tracejit._ops.nd.strided import Strided
from tracejit.ir.reductions import ReduceMode

_FACTORS_PER_PASS = 4
_read = partial(reads.read_unchecked, "scatter")


def grouped(
    index: FlatBase, factors: Complex, in_order: bool = False
) -> tuple[FlatBase, FlatBase, Complex]:
    """Multiplies together the factors that share an index.

    Returns the sorted indices, a mask of the last lane with each that is not negative, and products
    that are complete in those lanes. With `in_order`, all three are put back in the lanes' first
    order.
    """
    size = len(index)
    order = sorting.argsort(Strided(index, (size,)), 0).flat()
    index = _read(index, order)
    products = Complex(
        *[_read(Strided(x, (size,), (int(len(x) > 1),)).flat(), order) for x in factors]
    )
    counter = index._family.counter(size)
    lanes, reach = arange(counter, size), 1
    # Each lane holds the product of up to `reach` factors, ending with its own.
    while reach < size:
        evaluation.eval(index, *products)
        previous = products
        for step in range(1, _FACTORS_PER_PASS):
            other = lanes - argument(counter, min(step * reach, size))
            joins = (other >= 0) & (_read(index, other, other >= 0) == index)
            joined = multiply(Complex(*[_read(x, other, joins) for x in previous]), products)
            products = Complex(
                *[select(joins, a, b) for a, b in zip(joined, products, strict=True)]
            )
        reach *= _FACTORS_PER_PASS
    has_next = lanes < argument(counter, size - 1)
    is_last = ~has_next | (_read(index, lanes + 1, has_next) != index)
    results = [index, is_last & (index >= 0), *products]
    if in_order:
        mode, places = ReduceMode.Permute, empty(counter, size)
        node = writes.updated("scatter", None, places, [lanes], order, True, mode, checked=False)
        results = [_read(x, wrap(counter, node)) for x in results]
    return results[0], results[1], Complex(*results[2:])
