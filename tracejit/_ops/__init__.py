"""The operations that both front ends record with. Neither's spelling or promotion of axes is here.

- `flat` is the tracer: handles, the tape, scopes, and each operation on arrays of one dimension.
- `formulas` writes composite and complex functions with those.
- `nd` adds shapes: strided views, broadcasting, and reductions, products and keys along axes.
"""
