"""Traced functions as values, with their derivatives. All arrays here are flat.

- `tracing` makes a `TapedFunction` from Python code.
- `rules` differentiate a call as a whole, by running it again. That is `checkpoint`, and the
  derivative of a frozen function.
- `batching` has the rule of `vmap` for each kind of node, and `mapping` adds its derivative.
"""
