"""Captures a call of the user's code as a graph, which can then stand for like calls.

- `calls` traces a call on placeholders, which `overlay` shows to one thread alone. `treedefs`
  describes what the call returns and changes. `freeze` is built on these.
- `taped` has a `Function` together with its tape, which can be inlined any number of times.
- `memo` puts the two together, so that a loop or branch that comes up again is not traced again.
- `composites` does the like for library functions, such as texture lookups.
"""
