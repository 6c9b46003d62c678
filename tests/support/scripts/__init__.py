"""Random scripts that mix both front ends. The same text runs on tracejit and on NumPy.

`grammar` has the statements, `drawing` picks some, `model` is the typed front end in NumPy, and
`running` compares the two. `state` has scripts of another kind, about Python objects.
"""
