"""From graphs to kernels. Every decision is made here, once for all back ends.

`terms` is the input: a graph as plain data. `schedule` cuts it into fusions, and `lower` turns
each fusion into a kernel, with the help of `strategies` (for whatever combines lanes) and
`expand` (for whatever the target lacks).
"""
