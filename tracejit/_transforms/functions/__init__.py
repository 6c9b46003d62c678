"""Traced functions as values, with their derivatives. All arrays here are flat.

- `tracing` makes a `TapedFunction` from Python code. Its `FunctionRule` differentiates a call as a
  whole, by running it again: that is `checkpoint`, and the derivative of a frozen function.
- `batching` has the rule of `vmap` for each kind of node, and the derivative of a mapped call.
"""
