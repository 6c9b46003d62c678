"""Vectors, matrices, complex numbers and quaternions, and the geometry that is done with them.

Each is a list of components, and records nothing itself. Start at `core`; `array` adds the methods,
`vectors` the fast paths, and `matrices` and `algebras` their own products. The functions of
`tracejit.arrays` take all of them, through `flat.base.Nested`.
"""
