"""Kernels as PTX text. Nothing here needs a CUDA package or a GPU.

`module` lays out entries and control flow. `arithmetic` and `memory` have a rule for each
instruction, and `machines` says what each architecture can do.
"""
