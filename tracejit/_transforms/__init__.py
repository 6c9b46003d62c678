"""What traces a function and does something with it.

`autodiff` gives derivatives, `control` loops and branches, `syntax` writes those from Python's own,
and `freezing` replays launches. `reflection` finds the Python state that they must account for,
and `capture` turns a call into a graph that can be used again.
"""
