"""The tensor types, and the functions on shapes.

A tensor is a flat array in row-major order and a shape. Start at `core`; `tensor` adds the methods.
The functions in `_ops` take tensors as they are, through `_ops.flat.base.Compound`.
"""
