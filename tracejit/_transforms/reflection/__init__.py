"""Finds the Python state that a function can reach, and sees what has changed in it.

Tracing runs a function once, and its graph then stands for many calls, iterations or lanes. That
is right only if the function's Python state is accounted for. `freeze` and the loops and branches
both ask a `Snapshot`, which walks that state:

- `bytecode` finds a function's `usage`: the variables and attributes that it names.
- `libraries` says whose code is read, and what is known of the rest.
- `facets` read and write each kind of container.
- `reach` chooses the facets for each type, as the code that has been met demands.
- `trail` names what a walk has found, and `changes` compares it with a later moment.
- `tripwire` stops code just before it does what a snapshot cannot account for.

The walk has no limit of size or depth. It leaves out only what no code that it has met can get at.
Start at `snapshot.py`.
"""
