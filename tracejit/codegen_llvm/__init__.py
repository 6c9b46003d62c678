"""Kernels as LLVM IR text. Nothing here needs LLVM itself.

`module` lays out functions and control flow, `spelling` has a rule for each instruction, and
`machines` says what each kind of CPU can do.
"""
