"""Functions of the top-level namespace that nothing else in the package needs."""
