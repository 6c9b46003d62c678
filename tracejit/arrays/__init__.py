"""The typed front end: `Float`, `UInt32` and the like, and the functions on them.

An array is a mutable name for an immutable node. `base` defines that much, `elementwise` records
operations, and `flat` assembles the classes. The other modules are groups of public functions.

Tensors are defined elsewhere, and reach these functions through `base.Compound`. `apply`, `select`
and `convert` take them, and so does every function that is written with those.
"""
