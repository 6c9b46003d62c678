"""`@syntax`: Python's `if` and `while` on masks, by rewriting a function's source.

Each statement is kept as it was, for conditions that are Python values, beside a *traced* copy in
nested functions, for masks. Those share the function's variables through `nonlocal`.

Start at `statements`, which writes that code with the help of `expressions`, `names` and `flow`.
What it writes calls `calls`, and `tracing` then hands the `variables` to `control`.
"""
