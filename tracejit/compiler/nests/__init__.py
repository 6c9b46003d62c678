"""Fuses reductions along axes, and products, with what comes before and after them.

1. `shapes` reads the extents and strides of a graph's terms, and maps affine indices through views.
2. `requests` works out a nest's axes, and at which indices it needs each term.
3. `forming` chooses the terms that nests compute, and writes each nest out as an `ir.nest.Nest`.
4. `lowering` turns that into a kernel, for any machine.

The first three see real sizes, and run again for new ones. What they make has none, so it seldom
has to be compiled again. Start at `forming`.
"""
