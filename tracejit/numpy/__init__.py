"""The Array API standard, with NumPy's semantics."""
