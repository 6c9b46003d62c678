"""`@syntax`: Python's `if` and `while` on masks, by rewriting a function's source.

Each statement is kept as it was, for conditions that are Python values, beside a *traced* copy in
nested functions, for masks. Those share the function's variables through `nonlocal`.

When a function is decorated, `source` finds its syntax tree, and `statements` and `expressions`
rewrite it, using the names and liveness from `analysis`. When it runs, the new code calls into
`calls`, and for masks `tracing` hands the variables to `if_stmt` and `while_loop`.
Start at `statements`.
"""
