"""Evaluation: finds or builds the kernels that a graph needs, and launches them.

Start at `evaluate`. It uses `walk` to get a key, `plans` to get launches for that key, and a
`device.Device` to run them. The compiler and LLVM are imported only when something must be built.
"""
