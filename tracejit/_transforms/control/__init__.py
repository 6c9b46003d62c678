"""Loops and branches on arrays.

Start at `loops` and `branches`. They follow their PyTrees with `state`, trace their bodies under
`tracing`, and have `closing` turn those into one node of the graph.
"""
