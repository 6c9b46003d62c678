"""Vectors, matrices, complex numbers and quaternions, and the geometry that is done with them.

Each is a list of components, and records nothing itself. Start at `core`; `array` adds the methods,
`vectors` and `scalars` the fast paths, and `matrices` and `algebras` their own products. The
functions in `_ops` take all of them, through `_ops.flat.base.Nested`.
"""
