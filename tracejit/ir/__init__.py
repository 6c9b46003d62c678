"""The intermediate representations, and the vocabulary that they share.

- `dtypes`, `ops` and `reductions` are the element types and the operations. Read them first.
- `graph` is what tracing records, and `function` closes a graph over parameters.
- `nest` is the loop-nest form in which reductions along axes are fused.
- `kernel` is what the compiler makes and a back end spells. `builder` and `simplify` construct
  kernels; `printer`, `verifier` and `interpreter` show, check and run them.

Nothing here imports from the rest of the package.
"""
