"""Kernels as PTX text. Nothing here needs a CUDA package or a GPU.

Start at `module`, which lays out entries and control flow. `arithmetic` and `memory` have a rule
for each instruction, `entry` collects the text, and `machines` says what each architecture can do.
"""
