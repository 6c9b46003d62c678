"""`numpy.lib`. Only `stride_tricks` is ours."""

import numpy as np

from tracejit.numpy.lib import stride_tricks
from tracejit.numpy.spelling import mirror

__all__ = ["stride_tricks"]
__getattr__ = mirror(__name__, np.lib)
