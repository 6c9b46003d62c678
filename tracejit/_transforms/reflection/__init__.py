"""Finds the Python state that a function can read or write, and detects changes to that state.

Tracing runs a function once, and its graph then stands for many calls, iterations or lanes. That
is right only if the function's globals, closure and arguments are accounted for. So `freeze`, the
loops and the branches take a `Snapshot`: a walk of the object graph, which yields the arrays in it,
a cache key, and what is needed to notice and undo side effects.

- `bytecode` finds a function's `Usage`: the variables and attributes that its code names.
- `libraries` says whose bytecode is analysed, and lists the pure functions among the rest.
- `accessors` reads and writes each kind of container.
- `policy` accumulates the usage of all code met so far, and picks the accessors for each type.
- `snapshot` is the walk, and `changes` compares its result with a later moment.
- `obstacles` stops a traced call just before it uses what no key can describe, such as a clock.

The walk has no limit of size or depth. It skips only what none of the code can access.
Start at `snapshot.py`.
"""
