"""What CPUs and GPUs share in turning a flat fusion into a kernel.

A `tiling.Tiling` emits the loops over elements, and each output gets a `sink.Sink`. Read those two
first. Tilings and sinks that only suit one kind of machine are in `compiler.cpu` and
`compiler.gpu`.
"""
