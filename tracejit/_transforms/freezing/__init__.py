"""`freeze`: records a function once, and repeats its launches without running it.

A call is matched at three levels, and only a miss at one goes on to the slower one below:

1. A `Replay`: the launches for these very sizes.
2. The traced `Function`, for any sizes that pass its guards. It is evaluated as usual.
3. A new `Recording`: the Python function is traced, on stand-ins for the arrays that it can access.

Start at `function.py`.
"""
