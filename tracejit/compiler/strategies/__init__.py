"""What the two kinds of machine share in turning a fusion into a kernel.

A `tiling.Tiling` deals the elements out, and each output gets a `sink.Sink`. Those that only suit
one kind of machine are in `compiler.cpu` and `compiler.gpu`.
"""
