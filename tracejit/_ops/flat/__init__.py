"""The tracer, and the operations on arrays of one dimension.

An array is a mutable name for an immutable node. `base` defines that much, `elementwise` records
operations, `tracking` keeps the tape, and `scopes` follows loops and branches. The other modules
are groups of functions.

Tensors are defined elsewhere, and reach these functions through `base.Compound`. `apply`, `select`
and `convert` take them, and so does every function that is written with those.
"""
