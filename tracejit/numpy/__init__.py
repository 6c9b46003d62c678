"""Lazy arrays of any rank, with NumPy's rules and the Array API standard's names."""

from tracejit.numpy.array import from_pickle, ndarray
from tracejit.numpy.core import asarray
from tracejit.numpy.elementwise import FUNCTIONS, angle, clip, conj, imag, isclose, real, where
from tracejit.numpy.elementwise import round as _round
from tracejit.numpy.indexing import nonzero
from tracejit.numpy.products import matmul
from tracejit.numpy.shapes import reshape, transpose
from tracejit.numpy.reductions import (
    all, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, max,
    mean, min, prod, std, sum, var,
)

globals().update(FUNCTIONS)
round = _round
__array_api_version__ = "2024.12"
