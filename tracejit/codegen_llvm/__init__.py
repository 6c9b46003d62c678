"""Kernels as LLVM IR text. Nothing here needs LLVM itself.

Start at `module`, which lays out functions and control flow. `spelling` and `rows` have a rule for
each instruction, `function` collects the text, and `machines` says what each kind of CPU can do.
"""
