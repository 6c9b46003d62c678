"""Importing this fills the table of rules. It waits for the first pass, to keep start-up quick."""

from tracejit._transforms.autodiff import calls, elementwise, folds, indexing, matvec, regions

__all__ = ["calls", "elementwise", "folds", "indexing", "matvec", "regions"]
