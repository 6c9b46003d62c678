"""Eager execution: NumPy computes what is too small for a kernel, on host views (see `host_views`).

Each function here wraps a lazy one, and falls back to it for large, lazy or tracked operands, for
unusual options, and whenever NumPy raises. So only the lazy function reports errors. Elementwise
results have the same bits either way. Long sums and products may be rounded differently.
"""
