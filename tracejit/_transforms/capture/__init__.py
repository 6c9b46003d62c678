"""Captures a call of the user's code as a graph, which can then stand for like calls.

- `calls` traces one on stand-ins (`inputs`, `overlay`), and describes what it returns and changes
  (`treedefs`). `freeze` is built on that.
- `taped` has a `Function` together with its tape, which can be inlined any number of times.
- `memo` puts the two together, so that a loop or branch that comes up again is not traced again.
- `composites` does the like for library functions, such as texture lookups.
"""
