"""From graphs to kernels. Every decision is made here, above the back ends.

`terms` is the input: a graph as plain data. `schedule` cuts it into fusions, and `lower` turns
each fusion into a kernel, with the help of `expand` (for whatever the target lacks) and of the
strategies for whatever combines lanes: `cpu`, `gpu`, and what they share in `strategies`.
"""
