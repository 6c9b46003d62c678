"""Fuses reductions along axes, and products, with what comes before and after them.

1. `shapes` reads the extents and strides of a graph's terms, and takes `affine` indices through.
2. `forming` chooses the terms that are computed by nests, and rewrites the graph.
3. `requests` works out a nest's axes, and at which indices it needs each term.
4. `assembling` turns those into an `ir.nest.Nest`.
5. `lowering` and `transposing` turn that into a kernel, for any machine.

The first four see real sizes, and run again for new ones. What they make has none, so it seldom
has to be compiled again. Start at `forming`.
"""
