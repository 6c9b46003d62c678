"""The two intermediate representations, and the vocabulary they share.

Read `dtypes` and `ops` first. `graph` is what tracing records; `kernel` is what the compiler
makes of it and what a back end spells. Nothing here imports from the rest of the package.
"""
